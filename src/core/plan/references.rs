//! The other namespaces that a pipeline or a view reads and writes.
//!
//! A plain mongod joins with its own part of a collection and says nothing, so these must all be
//! known before a pipeline is forwarded.

use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, Table};
use crate::core::wire::{Doc, Value};

#[derive(Default)]
pub struct References {
    pub read: Vec<Namespace>,
    pub written: Option<Namespace>,
}

impl References {
    pub fn all(&self) -> impl Iterator<Item = &Namespace> {
        self.read.iter().chain(&self.written)
    }
}

pub fn references<'a>(stages: impl IntoIterator<Item = Doc<'a>>, database: &str) -> Result<References> {
    let mut found = References::default();
    stages.into_iter().try_for_each(|stage| collect_stage(stage, database, &mut found))?;
    Ok(found)
}

fn collect(pipeline: Doc, database: &str, found: &mut References) -> Result<()> {
    pipeline.docs().try_for_each(|stage| collect_stage(stage, database, found))
}

fn collect_stage(stage: Doc, database: &str, found: &mut References) -> Result<()> {
    for stage in stage {
        let spec = stage.value.as_doc().unwrap_or(Doc::EMPTY);
        // mongod reads the last of a repeated field in some stages, and the first in others.
        let every = |name: &'static str| {
            spec.iter().filter(move |field| field.name == name.as_bytes()).map(|field| field.value)
        };
        let named = |value| name_in(value, database);
        match stage.name {
            b"$lookup" | b"$graphLookup" => found.read.extend(every("from").filter_map(named)),
            b"$unionWith" if spec.is_empty() => found.read.extend(named(stage.value)),
            b"$unionWith" => found
                .read
                .extend(named(stage.value).into_iter().chain(every("coll").skip(1).filter_map(named))),
            b"$out" | b"$merge" => {
                let output = named(spec.get("into").unwrap_or(stage.value));
                found.written =
                    Some(output.ok_or_else(|| {
                        Error::new(Code::FAILED_TO_PARSE, "$out and $merge need a collection")
                    })?);
            }
            b"$facet" => spec
                .values()
                .filter_map(Value::as_array)
                .try_for_each(|facet| collect(facet, database, found))?,
            b"$rankFusion" | b"$scoreFusion" => {
                let inputs = spec.doc("input").and_then(|input| input.doc("pipelines")).unwrap_or(Doc::EMPTY);
                inputs
                    .values()
                    .filter_map(Value::as_array)
                    .try_for_each(|input| collect(input, database, found))?;
            }
            _ => {}
        }
        if matches!(stage.name, b"$lookup" | b"$unionWith") {
            every("pipeline")
                .filter_map(Value::as_array)
                .try_for_each(|inner| collect(inner, database, found))?;
        }
    }
    Ok(())
}

/// Reads a namespace that is given as `"name"` or as `{db, coll}`.
fn name_in(value: Value, database: &str) -> Option<Namespace> {
    match value.as_doc() {
        Some(spec) => Some(Namespace::new(spec.str("db").unwrap_or(database), spec.str("coll")?)),
        None => Some(Namespace::new(database, value.as_str()?)),
    }
}

/// A namespace and, if it is a view, everything that it reads, through other views too.
pub fn reached_from(table: &Table, namespace: &Namespace) -> Result<Vec<Namespace>> {
    let mut reached = vec![namespace.clone()];
    let mut next = 0;
    while let Some(namespace) = reached.get(next) {
        if let Some(view) = table.view(namespace) {
            let mut read = references(view.array("pipeline").docs(), namespace.database())?.read;
            read.push(Namespace::new(namespace.database(), view.str("viewOn").unwrap_or_default()));
            read.retain(|namespace| !reached.contains(namespace));
            reached.extend(read);
        }
        next += 1;
    }
    Ok(reached)
}

//! Which top-level fields a stage reads and writes. Where that is unclear, it counts as using them all.

use std::collections::BTreeSet;

use super::stage::{self, is_exclusion, name, operand, root, spec};
use crate::core::wire::{Builder, Doc, DocBuf, Value};

#[derive(Default)]
pub struct Roots<'a>(BTreeSet<&'a [u8]>);

/// A `$project` that drops what `stages` never look at, if their output doesn't show it either.
/// It keeps the path `also`.
pub fn trimming(stages: &[DocBuf], also: Option<&str>) -> Option<DocBuf> {
    let mut roots = Roots::default();
    also.into_iter().try_for_each(|path| roots.add(path.as_bytes()))?;
    roots.add_pipeline(stages.iter().map(DocBuf::doc))?;
    let mut projection = Builder::new();
    projection.put("_id", roots.0.is_empty() || roots.0.contains(&b"_id"[..]));
    for root in roots.0.iter().filter(|root| **root != b"_id") {
        projection.put(root, true);
    }
    Some(raw! { "$project" => projection.finish() })
}

impl<'a> Roots<'a> {
    pub fn read_by(stage: &'a DocBuf) -> Option<Self> {
        let mut roots = Roots::default();
        roots.add_stage(name(stage), operand(stage))?;
        Some(roots)
    }

    pub fn of(paths: impl IntoIterator<Item = &'a str>) -> Self {
        Roots(paths.into_iter().map(|path| root(path.as_bytes())).collect())
    }

    /// Whether these fields come out of `stage` as they went in.
    pub fn survive(&self, stage: &DocBuf) -> bool {
        let is_other = |path: &[u8]| !self.0.contains(root(path));
        let names_other = |value: Value| {
            value.as_text().is_some_and(|path| is_other(path.strip_prefix(b"$").unwrap_or(path)))
        };
        let spec = spec(stage);
        match name(stage) {
            "$project" if !is_exclusion(spec) => self.0.iter().all(|&kept| {
                let mut fields = spec.iter().filter(|field| root(field.name) == kept);
                fields.next().map_or(kept == b"_id", |field| {
                    field.name == kept && stage::is_flag(field.value) && stage::is_set(field.value)
                })
            }),
            "$project" | "$set" | "$addFields" => spec.iter().all(|field| is_other(field.name)),
            "$unset" => match operand(stage).as_array() {
                Some(paths) => paths.values().all(names_other),
                None => names_other(operand(stage)),
            },
            "$lookup" | "$graphLookup" => {
                spec.iter().filter(|field| field.name == b"as").all(|field| names_other(field.value))
            }
            "$unwind" => {
                names_other(spec.get("path").unwrap_or(operand(stage)))
                    && spec.get("includeArrayIndex").is_none_or(names_other)
            }
            "$sort" => true,
            _ => false,
        }
    }

    /// Adds the fields that a pipeline reads. `None` if they are unknown, or if no stage replaces the
    /// documents, since the client then sees every field.
    fn add_pipeline(&mut self, stages: impl Iterator<Item = Doc<'a>>) -> Option<()> {
        for stage in stages {
            let first = stage.first()?;
            let name = str::from_utf8(first.name).ok()?;
            self.add_stage(name, first.value)?;
            match name {
                "$project" if is_exclusion(first.value.as_doc()?) => {}
                "$project" => return self.add(b"_id"),
                "$group" | "$count" | "$sortByCount" | "$bucket" | "$bucketAuto" | "$replaceRoot"
                | "$replaceWith" | "$facet" => return Some(()),
                _ => {}
            }
        }
        None
    }

    /// Adds the fields that a stage reads, and those that it writes, since an overwritten field keeps its
    /// position.
    fn add_stage(&mut self, name: &str, operand: Value<'a>) -> Option<()> {
        let spec = operand.as_doc().unwrap_or(Doc::EMPTY);
        match name {
            "$skip" | "$limit" | "$sample" | "$count" | "$unset" | "$unionWith" => Some(()),
            "$match" => self.add_filter(operand.as_doc()?),
            "$sort" => self.add_names(operand.as_doc()?),
            "$project" | "$set" | "$addFields" => self.add_names(spec).and(self.add_expression(operand)),
            "$group" | "$sortByCount" | "$bucket" | "$bucketAuto" | "$replaceRoot" | "$replaceWith" => {
                self.add_expression(operand)
            }
            "$setWindowFields" => self.add_names(spec.doc("output")?).and(self.add_expression(operand)),
            "$facet" => spec.values().try_for_each(|facet| self.add_pipeline(facet.as_array()?.docs())),
            "$unwind" if spec.is_empty() => self.add_expression(operand),
            "$unwind" | "$lookup" | "$graphLookup" => spec.iter().try_for_each(|field| match field.name {
                b"as" | b"localField" | b"includeArrayIndex" => self.add(field.value.as_text()?),
                b"path" | b"let" | b"startWith" => self.add_expression(field.value),
                _ => Some(()),
            }),
            _ => None,
        }
    }

    fn add_filter(&mut self, filter: Doc<'a>) -> Option<()> {
        filter.iter().try_for_each(|field| match field.name {
            b"$and" | b"$or" | b"$nor" => {
                field.value.as_array()?.docs().try_for_each(|clause| self.add_filter(clause))
            }
            b"$expr" => self.add_expression(field.value),
            path => self.add(path),
        })
    }

    fn add_expression(&mut self, expression: Value<'a>) -> Option<()> {
        if let Some(path) = expression.as_text().and_then(|text| text.strip_prefix(b"$")) {
            return match root(path) {
                b"$ROOT" | b"$CURRENT" => None,
                variable if variable.starts_with(b"$") => Some(()),
                _ => self.add(path),
            };
        }
        let inner = expression.as_doc().or(expression.as_array()).unwrap_or(Doc::EMPTY);
        inner.iter().try_for_each(|field| match (field.name, field.value.as_doc()) {
            (b"$literal", _) => Some(()),
            (b"$rand", _) => None,
            // This operator takes a path without the `$`.
            (b"$_internalFindAllValuesAtPath", _) => self.add(field.value.as_text()?),
            (b"$getField", spec) if spec.is_none_or(|spec| !spec.has("input")) => None,
            (b"sortBy", Some(sort)) => self.add_names(sort).and(self.add_expression(field.value)),
            _ => self.add_expression(field.value),
        })
    }

    fn add_names(&mut self, spec: Doc<'a>) -> Option<()> {
        spec.iter().try_for_each(|field| self.add(field.name))
    }

    fn add(&mut self, path: &'a [u8]) -> Option<()> {
        let root = root(path);
        self.0.insert(root);
        (!root.is_empty() && !root.starts_with(b"$") && !root.contains(&0)).then_some(())
    }
}

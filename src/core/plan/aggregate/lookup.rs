//! Reads a `$lookup` or a `$graphLookup` that joins by equal fields.

use super::stage::{self, field_path, filter, is_plain_path, name, spec};
use crate::core::key::KeyPattern;
use crate::core::wire::{Doc, DocBuf};

pub struct Lookup<'a> {
    pub from: &'a str,
    pub output: &'a str,
    pub stages: Vec<DocBuf>,
    /// Every match passes all of these.
    pub equalities: Vec<Equality>,
}

pub struct Equality {
    pub local: String,
    pub foreign: String,
    /// The variable that has the local value, with its `$$`, if `$expr` compares the two.
    pub variable: Option<String>,
}

impl<'a> Lookup<'a> {
    /// `None` for any other stage, and for one that mongod might reject.
    pub fn of(stage: &'a DocBuf) -> Option<Self> {
        let spec = spec(stage);
        let known = ["from", "as", "localField", "foreignField", "let", "pipeline"];
        if name(stage) != "$lookup" || !has_only(spec, &known) || (spec.has("let") && !spec.has("pipeline")) {
            return None;
        }
        let stages = spec.get("pipeline").map_or(Some(Vec::new()), stage::stages)?;
        let mut equalities = Vec::new();
        if spec.has("localField") || spec.has("foreignField") {
            let (local, foreign) =
                (path(spec, "localField")?.to_owned(), path(spec, "foreignField")?.to_owned());
            equalities.push(Equality { local, foreign, variable: None });
        }
        for (foreign, variable) in stages.iter().map_while(filter).flat_map(required_equalities) {
            let local = spec.doc("let").and_then(|given| field_path(given.get(variable.get(2..)?)?));
            equalities.extend(local.map(|local| Equality {
                local: local.to_owned(),
                foreign: foreign.to_owned(),
                variable: Some(variable.to_owned()),
            }));
        }
        Some(Lookup { from: spec.str("from")?, output: path(spec, "as")?, stages, equalities })
    }

    /// The local paths that each field of a match's key may equal.
    pub fn sources_of(&self, key: &KeyPattern) -> Vec<Vec<&str>> {
        let sources = |path: &str| {
            self.equalities.iter().filter(|own| own.foreign == path).map(|own| own.local.as_str()).collect()
        };
        key.fields().iter().map(|field| sources(&field.path)).collect()
    }
}

/// Whether each field is known, and comes once.
pub fn has_only(spec: Doc, known: &[&str]) -> bool {
    known.iter().filter(|name| spec.has(name)).count() == spec.iter().count()
}

pub fn path<'a>(spec: Doc<'a>, field: &str) -> Option<&'a str> {
    spec.str(field).filter(|path| is_plain_path(path))
}

/// Each path that a filter requires to equal a variable, with that variable.
pub fn required_equalities(filter: Doc<'_>) -> Vec<(&str, &str)> {
    fn in_expression(expression: Doc<'_>) -> Vec<(&str, &str)> {
        let operator = expression.first().filter(|_| expression.iter().count() == 1);
        let Some((name, operands)) = operator.and_then(|own| Some((own.name, own.value.as_array()?))) else {
            return Vec::new();
        };
        match (name, &operands.values().collect::<Vec<_>>()[..]) {
            (b"$and", _) => operands.docs().flat_map(in_expression).collect(),
            (b"$eq", &[a, b]) => Vec::from_iter([(a, b), (b, a)].into_iter().find_map(|(path, variable)| {
                // Users' variables start in lower case, and the server's don't.
                let is_users = |name: &str| name.starts_with(|first: char| first.is_ascii_lowercase());
                let variable = variable.as_str().filter(|text| text.strip_prefix("$$").is_some_and(is_users));
                field_path(path).zip(variable)
            })),
            _ => Vec::new(),
        }
    }
    let own = filter.doc("$expr").into_iter().flat_map(in_expression);
    own.chain(filter.array("$and").docs().flat_map(required_equalities)).collect()
}

//! What works today, and would be refused under a key.

use super::facts::Facts;
use crate::cluster::traffic::samples::by_shape;
use crate::core::key::KeyPattern;
use crate::core::routing::index::unenforceable;
use crate::core::shell;
use crate::core::wire::Doc;

/// The unique indexes that would make sharding by this key fail, each as a message.
pub fn of_indexes(facts: &Facts, pattern: &KeyPattern) -> Vec<String> {
    let refusal = |index: Doc| {
        unenforceable(index, pattern, !index.has("collation"))?;
        let key = shell::show(index.get("key")?);
        Some(format!(
            "The unique index {key} can't be enforced across shards. Choose a key whose fields it has, or drop it if nothing relies on it."
        ))
    };
    facts.indexes.iter().filter_map(|index| refusal(index.doc())).collect()
}

pub fn of_traffic(facts: &Facts, pattern: &KeyPattern) -> Vec<String> {
    let mut refusals = Vec::new();
    for shape in
        by_shape(facts.operations.iter().map(|operation| &operation.sample)).iter().map(|share| share.shape)
    {
        let mut paths = pattern.fields().iter().map(|field| field.path.as_str());
        if let Some(path) = paths.find(|path| *path != "_id" && shape.changes(path)) {
            refusals.push(format!(
                "`{}` changes {path}, and fails whenever the new value belongs on another shard.",
                shape.text()
            ));
        }
    }
    refusals
}

//! What the application's constraints would cost under a key, and which couldn't be kept.

use super::facts::Facts;
use crate::cluster::traffic::samples::by_shape;
use crate::core::key::KeyPattern;
use crate::core::routing::index::{global_among, unenforceable};
use crate::core::shell;
use crate::core::wire::{Doc, kind};

/// The unique indexes that would make sharding by this key fail, each as a message.
pub fn refusals(facts: &Facts, pattern: &KeyPattern) -> Vec<String> {
    let refusal = |index: Doc| {
        unenforceable(index, pattern, !index.has("collation"))?;
        let key = shell::show(index.get("key")?);
        Some(format!(
            "The unique index {key} can't be enforced across shards. Choose a key whose fields it has, or drop it if nothing relies on it."
        ))
    };
    facts.indexes.iter().filter_map(|index| refusal(index.doc())).collect()
}

/// The writes that would need a transaction, each kind as a message.
pub fn costs(facts: &Facts, pattern: &KeyPattern) -> Vec<String> {
    let mut costs = Vec::new();
    for index in global_among(&facts.indexes, pattern) {
        let key = index.doc().get("key").map(shell::show).unwrap_or_default();
        let cost = "each insert and each change of its fields would take a transaction, and need every shard";
        costs.push(format!("The unique index {key} would span the shards, so {cost}."));
    }
    for share in by_shape(facts.operations.iter().map(|operation| &operation.sample)) {
        let mut paths = pattern.fields().iter().map(|field| field.path.as_str());
        if let Some(path) = paths.find(|path| *path != "_id" && share.shape.changes(path)) {
            let cost = "takes a transaction on two shards whenever the new value belongs on another";
            costs.push(format!("`{}` changes {path}, and {cost}.", share.shape.text()));
        }
    }
    costs
}

/// What keeping `_id` unique would cost, and whether the collection could do without. `None` if it is free.
pub fn of_ids(facts: &Facts, pattern: &KeyPattern) -> Option<String> {
    let is_object_id = |own: Doc| own.get("_id").is_some_and(|id| id.kind == kind::OBJECT_ID);
    let is_upserted = facts
        .operations
        .iter()
        .map(|own| &own.sample.shape)
        .any(|own| own.is("upsert") && own.filter().has("_id"));
    let advice = match facts.documents.iter().all(|own| is_object_id(own.doc())) {
        _ if pattern.is_within_id() || facts.documents.is_empty() => return None,
        _ if is_upserted => {
            "Upserts name it, so each takes a transaction. Keep uniqueIds on, or two could make the same document."
        }
        true => {
            "All sampled are ObjectIds, which cost nothing if the driver has just made them. Turning uniqueIds off is safe if the application never inserts an _id a second time."
        }
        false => {
            "The application chooses it, so each insert takes a transaction and needs every shard. Turn uniqueIds off only if no _id can be chosen twice, as with random UUIDs."
        }
    };
    Some(advice.to_owned())
}

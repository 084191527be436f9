//! Merges shards' documents in the order of a hinted index, by the key under which each shard found them.

use std::sync::Arc;

use crate::cluster::backend::Server;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::SORT_KEY;
use crate::core::wire::{Doc, List, Value};

/// Per field of the index's keys, whether it descends. `server` has just read `namespace` with this `hint`.
pub async fn index_directions(hint: Value<'_>, server: &Arc<Server>, namespace: &str) -> Result<Vec<bool>> {
    let name = match hint.as_str() {
        None => return Ok(directions(hint.as_doc().unwrap_or(Doc::EMPTY))),
        Some("_id_") => return Ok(vec![false]),
        Some(name) => name,
    };
    let (database, collection) = namespace.split_once('.').unwrap_or_default();
    let listed = server.run(database, raw! { "listIndexes" => collection }).await?;
    let index = listed.doc().cursor_batch().docs().find(|index| index.str("name") == Some(name));
    index.and_then(|index| index.doc("key")).map(directions).ok_or_else(|| {
        Error::new(Code::PLAN_KILLED, format!("the index {name} of {namespace} was dropped under this query"))
    })
}

fn directions(pattern: Doc) -> Vec<bool> {
    let mut all = Vec::new();
    for field in pattern {
        // A wildcard index's key has the path before the value.
        all.extend(field.name.ends_with(b"$**").then_some(false));
        all.push(field.value.as_f64().is_some_and(|direction| direction < 0.0));
    }
    all
}

/// A document's index key, in the form of a sort key. Under `returnKey` the document is that key. mongod
/// gives none for a lookup of one `_id` either, where any order will do.
pub fn index_key(document: Doc) -> List {
    let key = document.doc(SORT_KEY).unwrap_or(document);
    key.values().chain(key.is_empty().then_some(Value::NULL)).collect()
}

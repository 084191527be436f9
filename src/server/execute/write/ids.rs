//! Gives an `_id` to the inserts that lack one, where the shard key depends on it.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use bson::oid::ObjectId;

use super::choice::amend_note;
use crate::cluster::session::Caller;
use crate::core::error::{Error, Result};
use crate::core::plan::{Route, WritePlan, place};
use crate::core::wire::{Builder, DocBuf};
use crate::server::authorization::Rules;

/// The eight bytes after the time in the next `_id`. Unlike `ObjectId::new`, this can reserve a run of them.
static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| rand::random::<u64>().into());

/// Gives each such insert an `_id` and a route, and returns the new documents by their position.
pub async fn give(caller: &Caller<'_>, plan: &mut WritePlan<'_>) -> Result<BTreeMap<usize, DocBuf>> {
    let mut identified = BTreeMap::new();
    if !plan.statements.iter().any(|statement| matches!(statement.route, Route::NeedsId)) {
        return Ok(identified);
    }
    let first = match caller.command.is_retryable_write() {
        true => Some(Box::pin(agree_on_first(caller, plan)).await?),
        false => None,
    };
    for (index, statement) in plan.statements.iter_mut().enumerate() {
        if let Route::NeedsId = statement.route {
            let id = first.map_or_else(ObjectId::new, |first| advanced(first, index));
            let doc = Builder::new().put("_id", id).extend(statement.doc).finish();
            statement.route = place(&plan.collection, doc.doc())
                .map_or_else(Route::Refused, |(_, shard)| Route::Owner(shard));
            identified.insert(index, doc);
        }
    }
    Ok(identified)
}

/// An original still in transit and its retry must draw the same `_id`s, or two shards could each store one.
async fn agree_on_first(caller: &Caller<'_>, plan: &WritePlan<'_>) -> Result<ObjectId> {
    let command = caller.command;
    // The note is written under the proxy's account, before any shard has seen the user.
    if let Some(user) = caller.user {
        Rules { user, privileges: &user.privileges.load(), command }
            .on("insert", plan.collection.namespace())?;
    }
    // The parts of a `bulkWrite` share its `txnNumber`, so the first `stmtId` tells their notes apart.
    let part = command.body.array("stmtIds").values().next().or(command.body.get("stmtId"));
    let part = part.and_then(|part| part.as_int());
    let id = raw! { "session" => command.session(), "number" => command.txn_number, "idsFrom" => part };
    let mut drawn = ObjectId::new().bytes();
    drawn[4..]
        .copy_from_slice(&NEXT.fetch_add(plan.statements.len() as u64, Ordering::Relaxed).to_be_bytes());
    let fields = raw! { "first" => ObjectId::from_bytes(drawn), "made" => bson::DateTime::now() };
    let note = amend_note(caller, &id, raw! { "$setOnInsert" => fields }).await?;
    let first = note.doc().get("first").and_then(|first| first.bytes.try_into().ok());
    first.map(ObjectId::from_bytes).ok_or_else(|| Error::internal("the note of an insert's _ids is damaged"))
}

fn advanced(first: ObjectId, by: usize) -> ObjectId {
    let mut wide = [0; 16];
    wide[4..].copy_from_slice(&first.bytes());
    let [_, _, _, _, sum @ ..] = (u128::from_be_bytes(wide) + by as u128).to_be_bytes();
    ObjectId::from_bytes(sum)
}

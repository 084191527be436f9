//! Builds the commands that store an intent, and those that read documents by their `_id`s.

use crate::cluster::fence::ledger::{Intent, LEDGER, SWITCH};
use crate::core::command::majority;
use crate::core::error::Result;
use crate::core::routing::{Namespace, OWN_DATABASE};
use crate::core::wire::{Doc, DocBuf, List, Sequence, ValueBuf, batches};

/// An intent's changes are cut into pieces of this size, each in a record of its own.
const PIECE_BYTES: usize = 8 << 20;
const COMMAND_BYTES_MAX: usize = 4 << 20;
pub const COMMAND_ENTRIES_MAX: usize = 10_000;

/// The `update` commands that store an intent, with their statements. While a reader has asked commits to wait,
/// the very first statement fails with `TypeMismatch`, unless the commit `insists`.
pub fn intent_commands(intent: &Intent, changes: &[u8], insists: bool) -> Result<Vec<(DocBuf, Sequence)>> {
    let upsert =
        |id: &str, update: DocBuf| raw! { "q" => raw! { "_id" => id }, "u" => update, "upsert" => true };
    let pieces = Vec::from_iter(changes.chunks(PIECE_BYTES));
    let head = intent.record()?.doc().with("changes", pieces.first().copied().unwrap_or_default());
    let switch = upsert(SWITCH, raw! { if insists { "$set" } else { "$inc" } => raw! { "paused" => 0 } });
    let mut commands = vec![vec![switch, upsert(&intent.id, head.doc().with("pieces", pieces.len() as i32))]];
    for (number, piece) in pieces.iter().enumerate().skip(1) {
        commands.push(vec![upsert(&piece_id(&intent.id, number), raw! { "changes" => piece })]);
    }
    let body = raw! { "update" => LEDGER, "writeConcern" => majority(), "$db" => OWN_DATABASE };
    Ok(commands
        .iter()
        .map(|own| (body.clone(), Sequence::new("updates", own.iter().map(DocBuf::doc))))
        .collect())
}

pub fn piece_id(commit: &str, number: usize) -> String {
    format!("{commit}.{number}")
}

/// Cuts items into as many as one command takes.
pub fn commandfuls<T>(items: &[T], size: impl Fn(&T) -> usize + Copy) -> impl Iterator<Item = &[T]> {
    items.chunks(COMMAND_ENTRIES_MAX).flat_map(move |items| batches(items, COMMAND_BYTES_MAX, size))
}

/// The `find` commands that read the documents with these `_id`s, each of them at least once.
pub fn finds(namespace: &Namespace, ids: &[ValueBuf]) -> Vec<DocBuf> {
    let find = |ids: &[ValueBuf]| {
        let filter = match ids {
            [id] => raw! { "$eq" => id },
            _ => raw! { "$in" => ids.iter().collect::<List>() },
        };
        raw! { "find" => namespace.collection(), "filter" => raw! { "_id" => filter }, "batchSize" => ids.len() as i32 + 1 }
    };
    commandfuls(ids, |id| id.value().bytes.len() + 8).map(find).collect()
}

/// The command for the batch after this reply's, if there is one.
pub fn get_more(namespace: &Namespace, reply: Doc) -> Option<DocBuf> {
    (reply.cursor_id() != 0)
        .then(|| raw! { "getMore" => reply.cursor_id(), "collection" => namespace.collection() })
}

//! Keeps the steps by which a document changes shards out of change streams, and likewise the probes that a
//! transaction inserts and deletes again.
//!
//! The transaction deletes the document on the old shard, inserts it on the new one, and then runs the client's update there.
//! Only that update is an event. The insert carries a mark, which an update then removes. A delete can carry
//! nothing, so the update before it sets a mark that says how many deletes follow.

use std::ops::RangeInclusive;

use super::SPECIAL;
use super::token::place_of;
use crate::core::wire::{Doc, DocBuf, Timestamp, Value};

const MARK: &str = "shardgateRelocating";
const MARKING: &str = "updateDescription.updatedFields.shardgateRelocating";

/// The deletes that one shard's stream is passing over, by their places.
#[derive(Default)]
pub struct Departures(Option<RangeInclusive<(Timestamp, u64)>>);

/// The statement that must come just before this many deletes. `id` is that of one of their documents.
pub fn marking(id: Value, count: usize) -> DocBuf {
    raw! { "q" => raw! { "_id" => raw! { "$eq" => id } }, "u" => raw! { "$set" => raw! { MARK => count as i64 } } }
}

/// The document as its new shard is to insert it.
pub fn marked(document: Doc) -> DocBuf {
    document.with(MARK, true)
}

/// The statement that must follow the inserts of the documents which match the filter.
pub fn unmarking(filter: DocBuf) -> DocBuf {
    raw! { "q" => filter, "u" => raw! { "$unset" => raw! { MARK => true } }, "multi" => true }
}

/// A filter that drops the events of the inserts, and of the updates that follow them.
pub(super) fn without_arrivals() -> DocBuf {
    let is_insert = raw! { "$and" => list![raw! { "$eq" => list!["$operationType", "insert"] }, format!("$fullDocument.{MARK}")] };
    let is_unmarking = raw! { "$eq" => list!["$updateDescription.removedFields", list![MARK]] };
    let is_arrival = raw! { "$and" => list!["$lsid", raw! { "$or" => list![is_insert, is_unmarking] }] };
    raw! { "$expr" => raw! { "$not" => list![is_arrival] } }
}

/// A filter that the event of a [`marking`] passes.
pub(super) fn markings() -> DocBuf {
    raw! { MARKING => raw! { "$exists" => true } }
}

/// An expression that gives a marking's event in the form for [`Departures`], and `other` for any other event.
pub(super) fn marking_or(other: DocBuf) -> DocBuf {
    let count = format!("${MARKING}");
    let brief = raw! { "_id" => "$_id", SPECIAL => raw! { MARK => &count } };
    raw! { "$cond" => list![raw! { "$and" => list!["$lsid", &count] }, brief, other] }
}

impl Departures {
    /// Whether the event is a marking, or one of its deletes. It must be given each of the shard's events in turn.
    pub fn hides(&mut self, event: Doc) -> bool {
        let place = || place_of(event.doc("_id")?);
        if let Some(count) = event.doc(SPECIAL).and_then(|special| special.int(MARK)) {
            self.0 = place().map(|(time, at)| (time, at)..=(time, at.saturating_add_signed(count)));
        }
        self.0.take_if(|hidden| place().is_none_or(|place| !hidden.contains(&place)));
        self.0.is_some()
    }
}

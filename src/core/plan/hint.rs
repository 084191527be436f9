//! The order that a read asks for without sorting by a field: that of a hinted index, or the stored one.

use super::find::{directions, is_near};
use crate::core::command::Command;
use crate::core::error::{Error, Result};
use crate::core::wire::{Doc, ValueBuf};

/// The hint of the index in whose order several shards' documents must be merged, if there is one.
///
/// `options` has the read's `sort` and `hint`; the shards reject what is malformed. If it `picks` some
/// of its matches by their order, an order that can't be kept is refused.
pub fn ordering_index(command: &Command, options: Doc, filter: Doc, picks: bool) -> Result<Option<ValueBuf>> {
    let (sort, hint) = (options.doc("sort"), options.get("hint"));
    let pattern = hint.and_then(|hint| hint.as_doc());
    let names_index =
        hint.is_some_and(|hint| hint.as_str().is_some()) || pattern.is_some_and(|own| !own.is_empty());
    let cause = match sort.into_iter().chain(pattern).any(|order| order.has("$natural")) {
        _ if !directions(sort).is_empty() || is_near(filter) => return Ok(None),
        true => "$natural can't pick documents from several shards, since they share no stored order",
        false if !names_index => return Ok(None),
        // All statements of a transaction must be equally strict, and an index's keys aren't in the Stable API.
        false if command.in_transaction && command.is_strict() => {
            "in a transaction with apiStrict, a hint can't pick documents from several shards in its index's order"
        }
        false => return Ok(hint.map(|hint| hint.to_buf())),
    };
    let cure = "sort by a field, or name the shard key so that one shard answers";
    if picks { Err(Error::unsupported(format!("{cause}; {cure}"))) } else { Ok(None) }
}

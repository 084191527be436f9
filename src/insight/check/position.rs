//! Where a check goes on. Clients carry it as bytes, since an `_id` may not survive their decoding.

use super::unsharded::can_be_misplaced;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Doc, Value, ValueBuf, kind};

/// The stages of a check, in their order. Databases and collections are taken in the order of their names.
#[derive(Debug, PartialEq)]
pub enum Position {
    Chunks,
    /// Finds the first database.
    FirstDatabase,
    Database(Namespace),
    /// A repair goes through each misplaced collection, from after this `_id`.
    MisplacedCollection(Namespace, ShardId, Option<ValueBuf>),
    Schema(Namespace),
    /// Checks a collection's documents, from after this `_id`.
    Documents(Namespace, Option<ValueBuf>),
    /// Goes through the saved documents, from after the one with this id.
    Saved(String),
}

impl Position {
    pub fn parse(token: Value) -> Result<Position> {
        let read = || {
            let token = Doc::at(token.as_binary()?.1).filter(|token| token.validate().is_ok())?;
            let collection = || Namespace::parse(token.str("ns")?).ok();
            let after = token.get("after").map(Value::to_buf);
            Some(match token.str("stage")? {
                "survey" => Position::FirstDatabase,
                "unsharded" => Position::Database(Namespace::of_database(
                    token.str("ns").filter(|name| Namespace::check_database(name).is_ok())?,
                )),
                "schema" => Position::Schema(collection()?),
                "documents" => Position::Documents(collection()?, after),
                "stray" => Position::MisplacedCollection(
                    collection().filter(can_be_misplaced)?,
                    ShardId(token.int("shard")?.try_into().ok()?),
                    after,
                ),
                "saved" => Position::Saved(token.str("after")?.to_owned()),
                _ => return None,
            })
        };
        read().ok_or_else(|| Error::new(Code::BAD_VALUE, "resume must be as the last reply gave it"))
    }

    pub fn token(&self) -> ValueBuf {
        let (shard, after) = match self {
            Position::Documents(_, after) => (None, after.clone()),
            Position::MisplacedCollection(_, shard, after) => (Some(i32::from(shard.0)), after.clone()),
            Position::Saved(after) => (None, Some(ValueBuf::new(after))),
            _ => (None, None),
        };
        let token = raw! { "stage" => self.stage(), "ns" => self.namespace().map(Namespace::as_str), "shard" => shard, "after" => after };
        let bytes = [&(token.bytes().len() as i32).to_le_bytes()[..], &[0], token.bytes()].concat();
        Value { kind: kind::BINARY, bytes: &bytes }.to_buf()
    }

    pub fn stage(&self) -> &'static str {
        match self {
            Position::Chunks => "chunks",
            Position::FirstDatabase => "survey",
            Position::Database(_) => "unsharded",
            Position::MisplacedCollection(..) => "stray",
            Position::Saved(_) => "saved",
            Position::Schema(_) => "schema",
            Position::Documents(..) => "documents",
        }
    }

    pub fn namespace(&self) -> Option<&Namespace> {
        match self {
            Position::Chunks | Position::FirstDatabase | Position::Saved(_) => None,
            Position::Database(name)
            | Position::Schema(name)
            | Position::Documents(name, _)
            | Position::MisplacedCollection(name, ..) => Some(name),
        }
    }
}

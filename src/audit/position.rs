//! Where a check goes on. Clients carry it as bytes, since an `_id` may not survive their decoding.

use crate::error::{Code, Error, Result};
use crate::routing::Namespace;
use crate::wire::{Doc, Value, ValueBuf, kind};

/// In the order of a check. Databases and collections go by name.
#[derive(Debug, PartialEq)]
pub enum Position {
    Chunks,
    /// Finds the first database.
    Survey,
    Database(Namespace),
    Schema(Namespace),
    /// From after this `_id`.
    Documents(Namespace, Option<ValueBuf>),
}

impl Position {
    pub fn parse(token: Value) -> Result<Position> {
        let read = || {
            let token = Doc::at(token.as_binary()?.1).filter(|token| token.validate().is_ok())?;
            let collection = || Namespace::parse(token.str("ns")?).ok();
            Some(match token.str("stage")? {
                "survey" => Position::Survey,
                "unsharded" => Position::Database(Namespace::of_database(
                    token.str("ns").filter(|name| Namespace::check_database(name).is_ok())?,
                )),
                "schema" => Position::Schema(collection()?),
                "documents" => Position::Documents(collection()?, token.get("after").map(Value::to_buf)),
                _ => return None,
            })
        };
        read().ok_or_else(|| Error::new(Code::BAD_VALUE, "resume must be as the last reply gave it"))
    }

    pub fn token(&self) -> ValueBuf {
        let after = if let Position::Documents(_, after) = self { after.as_ref() } else { None };
        let token = raw! { "stage" => self.stage(), "ns" => self.namespace().map(Namespace::as_str), "after" => after };
        let bytes = [&(token.bytes().len() as i32).to_le_bytes()[..], &[0], token.bytes()].concat();
        Value { kind: kind::BINARY, bytes: &bytes }.to_buf()
    }

    pub fn stage(&self) -> &'static str {
        match self {
            Position::Chunks => "chunks",
            Position::Survey => "survey",
            Position::Database(_) => "unsharded",
            Position::Schema(_) => "schema",
            Position::Documents(..) => "documents",
        }
    }

    pub fn namespace(&self) -> Option<&Namespace> {
        match self {
            Position::Chunks | Position::Survey => None,
            Position::Database(name) | Position::Schema(name) | Position::Documents(name, _) => Some(name),
        }
    }
}

//! The fields that many replies share.

use super::{Doc, DocBuf, Element, Encode, Timestamp, Value};

impl<'a> Doc<'a> {
    /// The id of the reply's cursor. It is zero if there is none, or if the cursor has ended.
    pub fn cursor_id(self) -> i64 {
        self.doc("cursor").and_then(|cursor| cursor.int("id")).unwrap_or(0)
    }

    pub fn cursor_batch(self) -> Doc<'a> {
        let batch =
            self.doc("cursor").and_then(|cursor| cursor.get("firstBatch").or(cursor.get("nextBatch")));
        batch.and_then(|batch| batch.as_array()).unwrap_or(Doc::EMPTY)
    }

    pub fn operation_time(self) -> Option<Timestamp> {
        self.get("operationTime")?.as_timestamp()
    }

    /// The member's election term. Plain writes and `hello` report it, and other commands do if they are sent
    /// with `$replData: 1`.
    pub fn term(self) -> Option<i64> {
        self.iter().find_map(Element::term)
    }
}

impl Element<'_> {
    /// The election term, if this field of a reply gives it.
    pub fn term(self) -> Option<i64> {
        match self.name {
            b"electionId" => Some(term_of_election(self.value.bytes.try_into().ok()?)),
            b"$replData" => self.value.as_doc()?.int("term"),
            _ => None,
        }
    }
}

pub fn term_of_election([_, _, _, _, term @ ..]: [u8; 12]) -> i64 {
    i64::from_be_bytes(term)
}

/// The reply to the command that opens a cursor, or to a `getMore`.
pub fn cursor_reply(
    namespace: &str,
    id: i64,
    is_first: bool,
    batch: impl Encode,
    time: Option<Timestamp>,
) -> DocBuf {
    let name = if is_first { "firstBatch" } else { "nextBatch" };
    raw! { "cursor" => Fields(&[(name, &batch), ("id", &id), ("ns", &namespace)]), "ok" => 1.0, "operationTime" => time }
}

/// A nested document that is written in place, which saves a copy of a large batch.
struct Fields<'a>(&'a [(&'a str, &'a dyn Encode)]);

impl Encode for Fields<'_> {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        let start = out.len();
        out.extend_from_slice(&[0; 4]);
        self.0.iter().for_each(|(name, value)| super::build::put(out, name.as_bytes(), value));
        out.push(0);
        let length = (out.len() - start) as i32;
        out[start..start + 4].copy_from_slice(&length.to_le_bytes());
        Some(super::kind::DOCUMENT)
    }
}

/// The `_id`s of the documents that a write's reply reports as upserted.
pub fn upserted(reply: Doc<'_>) -> impl Iterator<Item = Value<'_>> {
    let one = reply.doc("lastErrorObject").and_then(|outcome| outcome.get("upserted"));
    reply.array("upserted").docs().filter_map(|entry| entry.get("_id")).chain(one)
}

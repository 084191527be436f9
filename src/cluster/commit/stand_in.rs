//! The session in which a transaction runs on all of its shards but the first.
//!
//! In the client's own session, its next transaction would abort a part whose commit has been decided. A
//! stand-in is made from the client's session and a *salt*, which it carries in the upper half of its
//! `txnNumber`. So a change event's `lsid` and `txnNumber` can be turned back into the client's.

use bson::Uuid;

use crate::core::own_session::is_implicit;
use crate::core::wire::{Doc, DocBuf};

/// Marks the `txnNumber` of a stand-in. No driver counts that far.
const MARK: i64 = 1 << 62;
const SALT_BITS: u32 = 30;
const CLIENT_BITS: u32 = 32;
pub const CLIENT_NUMBER_MAX: i64 = (1 << CLIENT_BITS) - 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Salt(i32);

impl Salt {
    pub fn random() -> Salt {
        Salt::of(rand::random())
    }

    pub fn of(number: i64) -> Salt {
        Salt((number & ((1 << SALT_BITS) - 1)) as i32)
    }

    /// The salt that a stand-in's `txnNumber` carries.
    pub fn within(number: i64) -> Salt {
        Salt::of(number >> CLIENT_BITS)
    }

    pub fn number(self) -> i32 {
        self.0
    }

    /// The stand-in for a client's session and `txnNumber`.
    pub fn apply(self, session: Uuid, number: i64) -> (Uuid, i64) {
        (self.mask(session), MARK | i64::from(self.0) << CLIENT_BITS | number & CLIENT_NUMBER_MAX)
    }

    /// Masking twice gives the session back. The bytes that say what kind of UUID it is stay.
    fn mask(self, session: Uuid) -> Uuid {
        let mut bytes = session.bytes();
        let mask = (self.0 | 1 << SALT_BITS).to_be_bytes();
        bytes[12..].iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
        Uuid::from_bytes(bytes)
    }
}

/// Whether a `txnNumber` is a stand-in's.
pub fn is_number(number: i64) -> bool {
    number >= MARK
}

/// The client's session and `txnNumber`, if these are a stand-in's.
pub fn original(session: Uuid, number: i64) -> Option<(Uuid, i64)> {
    is_number(number).then(|| (Salt::within(number).mask(session), number & CLIENT_NUMBER_MAX))
}

/// Gives a change event with its client's session in place of a stand-in, or with none in place of an implicit
/// transaction's. Gives `None` if it has neither.
pub fn unmasked(event: Doc) -> Option<DocBuf> {
    let (number, lsid) = (event.int("txnNumber")?, event.doc("lsid"));
    let session = lsid.and_then(|lsid| lsid.get("id")?.as_uuid());
    if session.is_some_and(is_implicit) {
        return Some(event.without(&["lsid", "txnNumber"]).finish());
    }
    let (original, number) = original(session.unwrap_or(Uuid::from_bytes([0; 16])), number)?;
    let lsid = lsid.map(|lsid| lsid.with("id", session.and(Some(original))));
    Some(event.with("txnNumber", number).doc().with("lsid", lsid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stand_in_differs_from_its_session_and_leads_back_to_it() {
        let session = Uuid::from_bytes([7; 16]);
        for salt in [0, 1, -1, 123_456_789].map(Salt::of) {
            let (stand_in, number) = salt.apply(session, 41);
            assert_ne!(stand_in, session);
            assert!(salt.apply(session, 42).1 > number);
            assert_eq!(original(stand_in, number), Some((session, 41)));
        }
        assert_eq!(original(session, 41), None);
    }
}

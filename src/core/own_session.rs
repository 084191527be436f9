//! Tells the proxy's own sessions from those of clients.

use bson::Uuid;

use crate::core::wire::DocBuf;

/// Starts the id of each of our own sessions, so that change events tell our writes from clients'.
const SESSION_MARK: [u8; 6] = *b"shardg";
/// Starts the id of a session in which we run a client's write as a transaction. That write counts as the client's.
const IMPLICIT_MARK: [u8; 6] = *b"shardi";

/// Whether a client must not use this session, since it would pass for one of ours.
pub fn is_reserved(id: Uuid) -> bool {
    id.bytes().starts_with(&SESSION_MARK) || is_implicit(id)
}

pub fn is_implicit(id: Uuid) -> bool {
    id.bytes().starts_with(&IMPLICIT_MARK)
}

/// An expression that is true if the expression `id` gives the id of one of the proxy's own sessions.
pub fn is_own(id: &str) -> DocBuf {
    let (low, high) =
        (raw! { "$gte" => list![id, marked([0; 16])] }, raw! { "$lte" => list![id, marked([0xff; 16])] });
    raw! { "$and" => list![low, high] }
}

/// Makes an id for one of the proxy's own sessions from any bytes.
pub fn marked(bytes: [u8; 16]) -> Uuid {
    with_mark(SESSION_MARK, bytes)
}

/// Makes an id for the session of implicit transactions from any bytes.
pub fn implicit(bytes: [u8; 16]) -> Uuid {
    with_mark(IMPLICIT_MARK, bytes)
}

fn with_mark(mark: [u8; 6], mut bytes: [u8; 16]) -> Uuid {
    bytes[..mark.len()].copy_from_slice(&mark);
    Uuid::from_bytes(bytes)
}

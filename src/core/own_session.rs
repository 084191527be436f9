//! Tells the proxy's own sessions from those of clients.

use bson::Uuid;

use crate::core::wire::DocBuf;

/// Starts the id of each of our own sessions, so that change events tell our writes from clients'.
const SESSION_MARK: [u8; 6] = *b"shardg";

/// Whether the mover would take this session's writes for its own.
pub fn is_reserved(id: Uuid) -> bool {
    id.bytes().starts_with(&SESSION_MARK)
}

/// An expression that is true if the expression `id` gives the id of one of the proxy's own sessions.
pub fn is_own(id: &str) -> DocBuf {
    let (low, high) =
        (raw! { "$gte" => list![id, marked([0; 16])] }, raw! { "$lte" => list![id, marked([0xff; 16])] });
    raw! { "$and" => list![low, high] }
}

/// Makes an id for one of the proxy's own sessions from any bytes.
pub fn marked(mut bytes: [u8; 16]) -> Uuid {
    bytes[..SESSION_MARK.len()].copy_from_slice(&SESSION_MARK);
    Uuid::from_bytes(bytes)
}

//! Decides whether a shard's replay of a retried write may reach the client.
//!
//! A late write from a proxy whose lease was revoked leaves history like any other, but it may have landed
//! in a range that had moved on, where a range deletion removes it. Replaying it would acknowledge a lost write.
//! The same goes for a write that the redo of a transaction may have overwritten.

use super::delivery::{Replay, Request};
use crate::cluster::fence::ledger::Overwrite;
use crate::core::error::{Code, Error, Result};
use crate::core::wire::Doc;

pub fn was_replayed(reply: Doc) -> bool {
    reply.iter().any(|field| matches!(field.name, b"retriedStmtIds" | b"retriedStmtId"))
}

pub async fn check(request: &impl Request, Replay { has_written_more, is_batch }: Replay) -> Result<()> {
    let mut quarantines = request.fence().quarantines(request.shard().id).await?;
    // A redo may have overwritten the first statements of a batch whose last one ran after it.
    let span = |own: &Overwrite| (own.from, Some(own.until).filter(|_| !is_batch));
    quarantines.extend(request.shard().sweeps.doubts().overwrites.iter().map(span));
    if quarantines.is_empty() {
        return Ok(());
    }
    let last = request.last_write_time().await?;
    // If this attempt has written too, the session's last write says nothing of when the others ran.
    // Nor does it if the session has gone on to its next write.
    let is_late = |&(from, until): &(_, Option<_>)| {
        last.is_none_or(|last| last > from && (has_written_more || until.is_none_or(|until| last <= until)))
    };
    if quarantines.iter().any(is_late) {
        let cause = "the first attempt at this write ran while a proxy was cut off from the shard or the shard was recovering a transaction, so its outcome is unknown";
        return Err(Error::new(
            Code::INCOMPLETE_HISTORY,
            format!("{cause}; read the documents to see whether it took effect"),
        ));
    }
    Ok(())
}

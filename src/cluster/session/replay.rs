//! Decides whether a shard's replay of a retried write may reach the client.
//!
//! A struck proxy's late write leaves history like any other, but it may have landed in a range
//! that had moved on, and is then swept away. Replaying it would acknowledge a lost write.

use super::Caller;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Doc;

pub fn was_replayed(reply: Doc) -> bool {
    reply.iter().any(|field| matches!(field.name, b"retriedStmtIds" | b"retriedStmtId"))
}

pub async fn check(caller: &Caller<'_>, shard: ShardId, reply: Doc<'_>) -> Result<()> {
    let namespace = caller.command.namespace();
    let is_sharded =
        caller.pin.zip(namespace).is_some_and(|(pin, namespace)| pin.table.collection(&namespace).is_some());
    let quarantines = if is_sharded { caller.cluster.quarantines(shard).await? } else { Vec::new() };
    if quarantines.is_empty() {
        return Ok(());
    }
    let find = raw! { "find" => "transactions", "filter" => raw! { "_id.id" => caller.command.session() } };
    let sessions = caller.cluster.backend(shard)?.read("config", find).await?;
    let last = sessions
        .iter()
        .filter_map(|session| session.doc().doc("lastWriteOpTime")?.get("ts")?.as_timestamp())
        .max();
    // Then the session's last write is this attempt's, and says nothing of when the others ran.
    let has_written_more = reply.int("n") > Some(reply.array("retriedStmtIds").iter().count() as i64);
    let is_late = |&(from, until): &(_, Option<_>)| {
        last > Some(from) && (has_written_more || until.is_none() || last <= until)
    };
    if quarantines.iter().any(is_late) {
        let cause = "the first attempt at this write ran while a proxy was cut off from the shard, so its outcome is unknown";
        return Err(Error::new(
            Code::INCOMPLETE_HISTORY,
            format!("{cause}; read the documents to see whether it took effect"),
        ));
    }
    Ok(())
}

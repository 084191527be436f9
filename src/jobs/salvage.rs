//! Saves what a direct client wrote to a collection between a job's last look at it and the drop or the
//! swap that followed. No hold stops such a client, and by now only the oplog has its writes.

use std::collections::BTreeMap;

use super::changes::{Changes, Operation, Written};
use crate::catalog::Origin;
use crate::error::{Code, Result};
use crate::fence::Fence;
use crate::routing::{Namespace, ShardId};
use crate::wire::{DocBuf, Timestamp, ValueBuf};

/// It fails only for a cause that may pass, since its job can't go back.
pub async fn save_last_writes(
    fence: &Fence,
    namespace: &Namespace,
    shard: ShardId,
    since: Timestamp,
) -> Result<()> {
    let (backend, mut writes) = (fence.backend(shard)?, Vec::new());
    let changes = Changes::since(backend.clone(), namespace.clone(), since).with_contents();
    let may_pass = [Code::INTERRUPTED, Code::CURSOR_NOT_FOUND, Code::CURSOR_KILLED];
    match read(changes, &mut writes).await {
        Err(error) if error.is_transient() || may_pass.iter().any(|&code| error.is(code)) => {
            return Err(error);
        }
        Err(error) => {
            let reason =
                format!("{} can't show what was last written there around the proxy: {error}", backend.name);
            tracing::error!(%namespace, "{reason}");
            fence.catalog.log_decision("savedDocuments.error", namespace, &reason).await?;
        }
        Ok(()) => {}
    }
    writes.retain(|written| written.time > since);
    let last: BTreeMap<&ValueBuf, usize> = writes.iter().map(|written| &written.id).zip(0..).collect();
    let entries = writes.iter().zip(0..).filter_map(|(written, at)| entry(written, last[&written.id] == at));
    fence.catalog.save(namespace, &backend.name, &Vec::from_iter(entries)).await
}

/// Reads up to the drop or the swap. Later writes went to the collection that has the name now.
async fn read(mut changes: Changes, writes: &mut Vec<Written>) -> Result<()> {
    changes.mark().await?;
    loop {
        let events = changes.read().await?;
        let is_earlier = |written: &Written| events.replaced.is_none_or(|end| written.time < end);
        writes.extend(events.documents.into_iter().filter(is_earlier));
        if events.replaced.is_some() || events.has_marker {
            return Ok(());
        }
    }
}

/// An inserted document that was written again is not to be put back as it was.
fn entry(written: &Written, is_last: bool) -> Option<(Origin, DocBuf)> {
    let event = written.event.as_ref()?;
    let change = raw! { "_id" => &written.id, "clusterTime" => written.time };
    Some(match (written.operation, event.doc().doc("fullDocument")) {
        (Operation::Insert, Some(document)) if is_last => (Origin::Inserted, event.share(document)),
        (_, Some(document)) => (Origin::Updated, event.share(document)),
        (Operation::Delete, None) => (Origin::Deleted, change),
        (_, None) => {
            (Origin::Change, change.doc().with("updateDescription", event.doc().get("updateDescription")))
        }
    })
}

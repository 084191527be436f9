//! Adds up the shards' counts.

use futures_util::future::join_all;

use crate::cluster::jobs::orphan_count_changes;
use crate::cluster::session::Caller;
use crate::core::error::{Result, succeeded};
use crate::core::plan::Count;
use crate::core::routing::ShardId;
use crate::core::wire::{DocBuf, ValueBuf, cursor_reply};

pub async fn run(caller: &Caller<'_>, count: Count) -> Result<DocBuf> {
    let on_shard = async |(shard, body): &(ShardId, DocBuf)| -> Result<_> {
        let reply = succeeded(caller.read_part(*shard, body.doc()).await?.reply)?;
        let row = reply.doc().cursor_batch().docs().next().unwrap_or(reply.doc());
        let mut documents = row.int("n").unwrap_or(0);
        let orphaned: Vec<_> = count.orphaned.iter().filter(|(holder, ..)| holder == shard).collect();
        if !orphaned.is_empty() {
            let changes = orphan_count_changes(&*caller.cluster.backend(*shard)?, &count.namespace).await?;
            documents -=
                orphaned.iter().map(|(_, id, initial)| initial + changes.get(id).unwrap_or(&0)).sum::<i64>();
        }
        Ok((documents.max(0) as u64, reply.doc().operation_time()))
    };
    let counts = join_all(count.parts.iter().map(on_shard)).await.into_iter().collect::<Result<Vec<_>>>()?;
    let time = counts.iter().filter_map(|(_, time)| *time).max();
    let total: u64 = counts.iter().map(|(documents, _)| documents).sum();
    let total = total.saturating_sub(count.skip).min(count.limit.unwrap_or(u64::MAX));
    let number = ValueBuf::narrow(total as i64);
    Ok(match &count.row {
        None => raw! { "n" => number, "ok" => 1.0, "operationTime" => time },
        Some((row, name)) => {
            let rows = list![(total > 0).then(|| row.doc().with(name, number))];
            cursor_reply(count.namespace.as_str(), 0, true, rows, time)
        }
    })
}

//! Commands that go to several shards at once.

use futures_util::future::join_all;

use crate::cluster::session::{Caller, Purpose};
use crate::core::error::{Error, Result, succeeded};
use crate::core::routing::{ShardId, ShardSet};
use crate::core::wire::DocBuf;

async fn ask_each(
    caller: &Caller<'_>,
    shards: &ShardSet,
    purpose: Purpose<'_>,
) -> Result<Vec<(ShardId, DocBuf)>> {
    let ask = async |shard| Ok((shard, caller.ask(shard, caller.command.body, purpose).await?));
    join_all(shards.iter().map(ask)).await.into_iter().collect()
}

/// Each shard's reply to its own command, or the first failure once all have answered.
pub async fn ask_parts(caller: &Caller<'_>, parts: &[(ShardId, DocBuf)]) -> Result<Vec<DocBuf>> {
    let ask = async |(shard, body): &(ShardId, DocBuf)| {
        succeeded(caller.read_part(*shard, body.doc()).await?.reply)
    };
    join_all(parts.iter().map(ask)).await.into_iter().collect()
}

pub async fn broadcast(caller: &Caller<'_>, shards: &ShardSet) -> Result<DocBuf> {
    let replies = ask_each(caller, shards, Purpose::Release).await?;
    replies.into_iter().next().map(|(_, reply)| reply).ok_or_else(|| Error::internal("there is no shard"))
}

//! Ends a transaction that another proxy has run, for a driver that sends no recovery token.
//!
//! Only the first shard has such a transaction in the client's own session, and that shard decides it. So it has
//! committed if any shard says so, and never will once every shard has denied that.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::Caller;
use super::recovery::{ABORT_WAIT, Recovery, abort_part};
use super::transaction::{aborted, may_lack_token};
use crate::cluster::commit::stand_in::{self, CLIENT_NUMBER_MAX, Salt};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::DocBuf;

/// A driver repeats a commit for two minutes, and the rest allows for clocks that differ.
const RETRY_TIME: Duration = Duration::from_secs(300);

pub fn is_needed(caller: &Caller) -> bool {
    may_lack_token(caller) && !caller.command.body.has("recoveryToken")
}

pub async fn commit(caller: &Caller<'_>) -> Result<DocBuf> {
    // The first shard may be one that this proxy has yet to hear of.
    let shards = Vec::from_iter(caller.in_time(caller.cluster.reload()).await?.shard_ids().iter());
    let mut answers: FuturesUnordered<_> =
        shards.iter().map(|shard| outcome_if_first(caller, *shard)).collect();
    let mut doubt = None;
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(reply) => return Ok(reply),
            Err(error) if error.is(Code::NO_SUCH_TRANSACTION) => {}
            Err(error) => doubt = Some(error),
        }
    }
    if let Some(doubt) = doubt {
        return Err(doubt);
    }
    let _ = timeout(ABORT_WAIT, join_all(shards.iter().map(|shard| abort_stand_ins(caller, *shard)))).await;
    if caller.in_time(caller.cluster.catalog.has_removed_shard_within(RETRY_TIME)).await? {
        let cause = "the transaction's outcome is unknown, since a shard that may have decided it has just been removed";
        return Err(Error::new(Code::HOST_UNREACHABLE, format!("{cause}; read its documents to find out")));
    }
    Err(aborted())
}

pub async fn abort(caller: &Caller<'_>) -> Result<DocBuf> {
    match commit(caller).await {
        Ok(_) => Err(Error::new(Code::TRANSACTION_COMMITTED, "the transaction has been committed")),
        Err(error) if error.is(Code::NO_SUCH_TRANSACTION) => Ok(raw! { "ok" => 1.0 }),
        Err(error) => Err(error),
    }
}

async fn outcome_if_first(caller: &Caller<'_>, shard: ShardId) -> Result<DocBuf> {
    Recovery::assuming(caller, shard).outcome().await
}

/// The salt isn't known, so the stand-in is looked for among the shard's open transactions.
async fn abort_stand_ins(caller: &Caller<'_>, shard: ShardId) -> Result<()> {
    let meant = caller.command.session().zip(caller.command.txn_number);
    let filter = raw! { "transaction.parameters.txnNumber" => raw! { "$gt" => CLIENT_NUMBER_MAX } };
    let salt_of = |operation: &DocBuf| {
        let session = operation.doc().doc("lsid")?.get("id")?.as_uuid()?;
        let number = operation.doc().doc("transaction")?.doc("parameters")?.int("txnNumber")?;
        (stand_in::original(session, number)? == meant?).then(|| Salt::within(number))
    };
    let open = caller.cluster.backend(shard)?.primary().await?.operations(filter).await?;
    for salt in Vec::from_iter(open.iter().filter_map(salt_of)) {
        abort_part(caller, shard, Some(salt)).await?;
    }
    Ok(())
}

//! The retryable writes whose history or receipts a shard has, for when their data leaves it.

use bson::Uuid;

use crate::cluster::backend::Backend;
use crate::cluster::context::RECEIPTS;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::OWN_DATABASE;
use crate::core::routing::records::RETRY_WINDOW_MS;
use crate::core::wire::DocBuf;

/// This many sessions fit one catalog record.
pub const SESSIONS_MAX: usize = 600_000;

/// Each recent session on the shard, with the number of its last retryable write.
pub async fn recent_sessions(shard: &Backend) -> Result<Vec<(Uuid, i64)>> {
    let is_recent =
        |time: &str| raw! { "$gt" => list![time, raw! { "$subtract" => list!["$$NOW", RETRY_WINDOW_MS] }] };
    let find = |name: &str, filter: DocBuf, projection: DocBuf| {
        raw! { "find" => name, "filter" => filter, "projection" => projection, "batchSize" => 1_000_000 }
    };
    let filter =
        raw! { "$expr" => is_recent("$lastWriteDate"), "_id.txnUUID" => raw! { "$exists" => false } };
    let (histories, receipts) = tokio::try_join!(
        shard.read("config", find("transactions", filter, raw! { "txnNum" => 1 })),
        shard.read(
            OWN_DATABASE,
            find(RECEIPTS, raw! { "$expr" => is_recent("$made") }, raw! { "number" => 1 })
        )
    )?;
    let session = |row: &DocBuf, id: &str, number: &str| {
        Some((row.doc().doc("_id")?.get(id)?.as_uuid()?, row.doc().int(number)?))
    };
    let histories = histories.iter().filter_map(|row| session(row, "id", "txnNum"));
    Ok(histories.chain(receipts.iter().filter_map(|row| session(row, "session", "number"))).collect())
}

/// Like [`recent_sessions`], but fails if they don't fit one record.
pub async fn sessions_to_record(shard: &Backend) -> Result<Vec<(Uuid, i64)>> {
    let sessions = recent_sessions(shard).await?;
    if sessions.len() > SESSIONS_MAX {
        let message = format!(
            "{} has over {SESSIONS_MAX} recent sessions, too many to protect their retries; let clients reuse their sessions",
            shard.name
        );
        return Err(Error::new(Code::OPERATION_FAILED, message));
    }
    Ok(sessions)
}

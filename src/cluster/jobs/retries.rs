//! The retryable writes whose history or receipts a shard has, for when their data leaves it.

use bson::Uuid;

use crate::cluster::backend::Backend;
use crate::cluster::context::RECEIPTS;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::OWN_DATABASE;
use crate::core::routing::records::RETRY_WINDOW_MS;
use crate::core::wire::Doc;

/// This many sessions fit one catalog record.
pub const SESSIONS_MAX: usize = 600_000;

/// Each recent session on the shard, with the number of its last retryable write.
pub async fn recent_sessions(shard: &Backend) -> Result<Vec<(Uuid, i64)>> {
    let is_recent =
        |time: &str| raw! { "$gt" => list![time, raw! { "$subtract" => list!["$$NOW", RETRY_WINDOW_MS] }] };
    let filter =
        raw! { "$expr" => is_recent("$lastWriteDate"), "_id.txnUUID" => raw! { "$exists" => false } };
    let find = raw! { "find" => "transactions", "filter" => filter, "projection" => raw! { "txnNum" => 1 }, "batchSize" => 1_000_000 };
    let stages = list![
        raw! { "$match" => raw! { "$expr" => is_recent("$made") } },
        raw! { "$group" => raw! { "_id" => raw! { "id" => "$_id.session" }, "txnNum" => raw! { "$max" => "$number" } } },
    ];
    let group = raw! {
        "aggregate" => RECEIPTS, "pipeline" => stages, "cursor" => raw! { "batchSize" => 1_000_000 },
        "readConcern" => raw! { "level" => "local" }, "hint" => "_id_",
    };
    let (histories, receipts) =
        tokio::try_join!(shard.read("config", find), shard.read(OWN_DATABASE, group))?;
    let session = |row: Doc| Some((row.doc("_id")?.get("id")?.as_uuid()?, row.int("txnNum")?));
    Ok(histories.iter().chain(&receipts).filter_map(|row| session(row.doc())).collect())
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

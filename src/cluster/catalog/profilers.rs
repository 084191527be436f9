//! The profilers that a leader has turned on, so that they are turned off after its crash too.

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::core::command::majority;
use crate::core::error::Result;
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::{DocBuf, read_record};

const PROFILERS: &str = "profilers";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProfilerRecord {
    pub shard: ShardId,
    /// The member's address.
    pub member: String,
    pub database: String,
    /// Whether `system.profile` was there before, and so must stay.
    pub had_collection: bool,
    /// The proxy that turned it on.
    pub proxy: String,
}

impl Catalog {
    pub async fn profilers(&self) -> Result<Vec<ProfilerRecord>> {
        let records = self.backend().read(OWN_DATABASE, raw! { "find" => PROFILERS }).await?;
        records.iter().map(|record| Ok(read_record(record.bytes())?)).collect()
    }

    pub async fn put_profiler(&self, record: &ProfilerRecord) -> Result<()> {
        let fields = DocBuf::from(bson::serialize_to_raw_document_buf(record)?);
        let updates = list![raw! { "q" => record.filter(), "u" => fields, "upsert" => true }];
        let command = raw! { "update" => PROFILERS, "updates" => updates, "writeConcern" => majority() };
        self.durably(|| async { self.backend().run(OWN_DATABASE, command.clone()).await }).await.map(drop)
    }

    /// Uses `w: 1`. If a failover brings the record back, the profiler is only turned off once more.
    pub async fn forget_profiler(&self, record: &ProfilerRecord) -> Result<()> {
        let deletes = list![raw! { "q" => record.filter().doc().with("proxy", &record.proxy), "limit" => 1 }];
        let command =
            raw! { "delete" => PROFILERS, "deletes" => deletes, "writeConcern" => raw! { "w" => 1 } };
        self.backend().run(OWN_DATABASE, command).await.map(drop)
    }
}

impl ProfilerRecord {
    fn filter(&self) -> DocBuf {
        raw! { "_id" => format!("{} {}", self.member, self.database) }
    }
}

//! What proxies note in the catalog for operators to see. No routing depends on it.

use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Document, doc};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::{Catalog, UNLIMITED, by_id};
use crate::core::error::Result;
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Namespace, OWN_DATABASE};
use crate::core::wire::{DocBuf, List, batches};

pub const TRAFFIC_KEPT: Duration = Duration::from_secs(3600);
const LOG_ENTRIES_MAX: u64 = 50_000;
/// A proxy that hasn't pinged for this long is taken for gone.
const PING_AGE_MAX_MS: i64 = 60_000;
const INSERT_BYTES_MAX: usize = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BalancerState {
    /// Whether the balancer has jobs, or may be about to queue one.
    pub is_in_round: bool,
    pub rounds: i64,
    /// The collections that are being evened out to within one chunk size.
    pub evening: Vec<Namespace>,
    /// When the balancer's last round ended.
    pub at: Option<bson::DateTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProgressRecord {
    #[serde(rename = "_id")]
    pub job: ObjectId,
    pub step: String,
    pub documents: i64,
    pub bytes: i64,
    /// An estimate of the bytes to copy.
    pub total: Option<i64>,
    /// An old layout has all that was written before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caught_up: Option<bson::DateTime>,
    /// When an old layout last failed to catch up, and why. The time also keeps this record from expiring.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<(bson::DateTime, String)>,
}

impl Catalog {
    pub async fn balancer_state(&self) -> Result<BalancerState> {
        Ok(self.records_in("balancer", doc! {}).await?.pop().unwrap_or_default())
    }

    pub async fn put_balancer_state(&self, state: &BalancerState) -> Result<()> {
        let states = self.database().collection::<BalancerState>("balancer");
        states.replace_one(doc! { "_id": "state" }, state).upsert(true).await?;
        Ok(())
    }

    pub async fn log_round(&self, details: Document) -> Result<()> {
        let entry =
            doc! { "time": bson::DateTime::now(), "what": "balancer.round", "ns": "", "details": details };
        self.collection("actionlog").insert_one(entry).await?;
        Ok(())
    }

    /// Adds a changelog entry for a decision that changes no routing by itself.
    pub async fn log_decision(&self, what: &str, namespace: &Namespace, reason: &str) -> Result<()> {
        let entry = doc! { "time": bson::DateTime::now(), "what": what, "ns": namespace.as_str(), "details": { "reason": reason } };
        self.collection("changelog").insert_one(entry).await?;
        Ok(())
    }

    pub async fn has_removed_shard_within(&self, time: Duration) -> Result<bool> {
        let since =
            bson::DateTime::from_millis(bson::DateTime::now().timestamp_millis() - time.as_millis() as i64);
        let removal = doc! { "time": { "$gt": since }, "what": "removeShard" };
        Ok(self.collection("changelog").find_one(removal).max_time(UNLIMITED).await?.is_some())
    }

    /// The error of the last balancer round that failed after `since`, unless a later round moved chunks.
    pub async fn balancer_failure(&self, since: bson::DateTime) -> Result<Option<String>> {
        let telling = [doc! { "details.errorOccurred": true }, doc! { "details.chunksMoved": { "$gt": 0 } }];
        let log = self.collection("actionlog");
        let last = log
            .find_one(doc! { "time": { "$gt": since }, "$or": telling.to_vec() })
            .max_time(UNLIMITED)
            .sort(doc! { "time": -1 })
            .await?;
        Ok(last.and_then(|last| Some(last.get_document("details").ok()?.get_str("errmsg").ok()?.to_owned())))
    }

    /// Stores traffic samples with `w: 1`, since a lost sample does no harm.
    pub async fn put_traffic(&self, records: Vec<DocBuf>) -> Result<()> {
        for records in batches(&records, INSERT_BYTES_MAX, |record| record.bytes().len()) {
            let documents: List = records.iter().collect();
            let insert = raw! { "insert" => "traffic", "documents" => documents, "ordered" => false, "writeConcern" => raw! { "w" => 1 } };
            self.backend().run(OWN_DATABASE, insert).await?;
        }
        Ok(())
    }

    pub async fn live_proxies(&self) -> Result<usize> {
        let since = bson::DateTime::from_millis(bson::DateTime::now().timestamp_millis() - PING_AGE_MAX_MS);
        Ok(self
            .collection("mongos")
            .count_documents(doc! { "ping": { "$gt": since } })
            .max_time(UNLIMITED)
            .await? as usize)
    }

    /// The addresses of the running proxies that can't read the present format.
    pub async fn older_proxies(&self) -> Result<Vec<String>> {
        let is_live = doc! { "$gt": ["$ping", { "$subtract": ["$$NOW", PING_AGE_MAX_MS] }] };
        let older = doc! { "format": { "$not": { "$gte": CATALOG_FORMAT } }, "$expr": is_live };
        let proxies = self.collection("mongos");
        let found: Vec<_> =
            proxies.find(older).hint(by_id()).max_time(UNLIMITED).await?.try_collect().await?;
        Ok(found.iter().filter_map(|own| Some(own.get_str("_id").ok()?.to_owned())).collect())
    }

    /// Deletes the oldest entries of a log that has grown too long.
    pub async fn trim_logs(&self) -> Result<()> {
        for log in ["changelog", "actionlog"].map(|name| self.collection(name)) {
            if let Some(newest_surplus) = log
                .find_one(doc! {})
                .max_time(UNLIMITED)
                .sort(doc! { "time": -1 })
                .skip(LOG_ENTRIES_MAX)
                .await?
            {
                log.delete_many(doc! { "time": { "$lte": newest_surplus.get("time") } }).await?;
            }
        }
        Ok(())
    }

    pub async fn put_progress(&self, progress: &ProgressRecord) -> Result<()> {
        let mut record = bson::serialize_to_document(progress)?;
        record.insert("at", bson::DateTime::now());
        self.collection("progress").replace_one(doc! { "_id": progress.job }, record).upsert(true).await?;
        Ok(())
    }

    pub async fn progress_of(&self, jobs: Vec<ObjectId>) -> Result<Vec<ProgressRecord>> {
        self.records_in("progress", doc! { "_id": { "$in": jobs } }).await
    }

    /// Lists a running proxy in `config.mongos`.
    pub async fn put_proxy(&self, address: &str, mut fields: Document) -> Result<()> {
        fields.insert("format", CATALOG_FORMAT);
        let update = doc! { "$set": fields, "$currentDate": { "ping": true } };
        self.collection("mongos").update_one(doc! { "_id": address }, update).upsert(true).await?;
        Ok(())
    }

    pub async fn forget_proxy(&self, address: &str) -> Result<()> {
        self.collection("mongos").delete_one(doc! { "_id": address }).await?;
        Ok(())
    }
}

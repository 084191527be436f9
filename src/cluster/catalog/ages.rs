//! How old the routing versions are. Only the catalog's own clock is asked, since proxies' may differ.

use bson::doc;

use super::{Catalog, UNLIMITED, by_id};
use crate::core::error::Result;
use crate::core::routing::records::RETRY_WINDOW_MS;

impl Catalog {
    /// Notes that this version has been committed by now.
    pub async fn note_age(&self, version: i64) -> Result<()> {
        let note = vec![doc! { "$set": { "at": { "$ifNull": ["$at", "$$NOW"] } } }];
        self.collection("ages").update_one(doc! { "_id": version }, note).upsert(true).await?;
        Ok(())
    }

    /// The highest version that was noted more than the retry window ago.
    pub async fn newest_expired(&self) -> Result<Option<i64>> {
        let is_old = doc! { "$expr": { "$lt": ["$at", { "$subtract": ["$$NOW", RETRY_WINDOW_MS] }] } };
        let ages = self.collection("ages");
        let newest = ages.find_one(is_old).sort(doc! { "_id": -1 }).hint(by_id()).max_time(UNLIMITED).await?;
        Ok(newest.and_then(|age| age.get_i64("_id").ok()))
    }

    /// Deletes what no proxy reads once the routing says that this version has expired.
    pub async fn delete_expired(&self, expired: i64) -> Result<()> {
        let old = doc! { "$lte": expired };
        // The record of a dropped name also has a minimum cluster time, and expires by its own TTL index.
        self.collection("retries").delete_many(doc! { "version": &old, "retired": null }).await?;
        for name in ["sessions", "removals"] {
            self.collection(name).delete_many(doc! { "version": &old }).await?;
        }
        self.collection("ages").delete_many(doc! { "_id": old }).await?;
        Ok(())
    }
}

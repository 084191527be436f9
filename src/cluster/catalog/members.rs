//! The proxies that drivers see as a replica set, and which of them is its primary.
//!
//! Every proxy serves every request, so no guarantee rests on this record. It only keeps a driver on one proxy.

use std::time::Duration;

use bson::{Bson, Document, doc};
use mongodb::options::ReturnDocument;
use serde::Deserialize;

use super::{Catalog, UNLIMITED};
use crate::core::error::{Error, Result};

/// A primary that hasn't reported for this long may be replaced.
pub const MEMBER_LAPSE: Duration = Duration::from_secs(5);
/// A driver forgets a member that isn't listed. A stopped proxy stays listed, so that drivers find it again even
/// if the others stop just as it returns.
const LISTED_MS: i64 = 3_600_000;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Members {
    pub members: Vec<Listed>,
    pub primary: String,
    /// Drivers ignore a primary whose term is below one that they have seen. It starts from the time of day, so
    /// that it also rises if the record is lost.
    pub term: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Listed {
    pub host: String,
}

impl Catalog {
    /// Lists `host` as a member. It becomes the primary if there is none, or if `may_replace` one that has lapsed.
    pub async fn report_member(&self, set: &str, host: &str, may_replace: bool) -> Result<Members> {
        let (own, ago) = (doc! { "$literal": host }, |ms: i64| doc! { "$subtract": ["$$NOW", ms] });
        let is_other =
            doc! { "$and": [{ "$ne": ["$$this.host", &own] }, { "$gt": ["$$this.ping", ago(LISTED_MS)] }] };
        let others = doc! { "$filter": { "input": { "$ifNull": ["$members", []] }, "cond": is_other } };
        let has_lapsed = doc! { "$lt": ["$beat", ago(MEMBER_LAPSE.as_millis() as i64)] };
        let is_vacant = doc! { "$or": [{ "$not": ["$primary"] }, { "$and": [may_replace, has_lapsed] }] };
        let next_term = doc! { "$max": [{ "$add": ["$term", 1] }, { "$toLong": "$$NOW" }] };
        let report = vec![
            doc! { "$set": {
                "members": { "$concatArrays": [others, [{ "host": &own, "ping": "$$NOW" }]] },
                "primary": { "$cond": [&is_vacant, &own, "$primary"] },
                "term": { "$cond": [&is_vacant, next_term, "$term"] },
            } },
            doc! { "$set": { "beat": { "$cond": [{ "$eq": ["$primary", &own] }, "$$NOW", "$beat"] } } },
        ];
        let sets = self.database().collection::<Members>("members");
        let reporting =
            sets.find_one_and_update(self.set_named(set), report).upsert(true).max_time(UNLIMITED);
        let found = reporting.return_document(ReturnDocument::After).await?;
        let mut found = found.ok_or_else(|| Error::internal("the catalog kept no record of the members"))?;
        found.members.sort();
        Ok(found)
    }

    /// Lets another member become the primary at once, if `host` is that.
    pub async fn step_down_member(&self, set: &str, host: &str) -> Result<()> {
        let mut own = self.set_named(set);
        own.insert("primary", host);
        self.collection("members").update_one(own, doc! { "$set": { "primary": Bson::Null } }).await?;
        Ok(())
    }

    /// The id includes the cluster's, so that a copy of the catalog never sends drivers to the original's proxies.
    fn set_named(&self, set: &str) -> Document {
        doc! { "_id": format!("{}.{set}", self.cluster_id) }
    }
}

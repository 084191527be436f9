//! Reads the ordering points that change streams need, and caches the recent ones.

use std::time::Duration;

use bson::{RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::options::ReadConcern;
use tokio::sync::Mutex;

use super::{Catalog, UNLIMITED, records};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::OrderingPoint;

pub const ORDERING_POINTS_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
/// A proxy caches the ordering points of this many routing versions.
const RECENT_VERSIONS: i64 = 1000;

/// The cached ordering points, after the version in the first field and up to that in the second. Without
/// them, each open stream would query the catalog at each routing change.
#[derive(Default)]
pub struct Recent(Mutex<(i64, i64, Vec<OrderingPoint>)>);

impl Catalog {
    /// The ordering points after the version `known` and up to `wanted`, in order.
    pub async fn ordering_points(&self, known: i64, wanted: i64) -> Result<Vec<OrderingPoint>> {
        if known < wanted - RECENT_VERSIONS {
            return self.read_ordering_points(known, wanted, bson::DateTime::MIN).await;
        }
        let (after, until, recent) = &mut *self.recent_ordering_points.0.lock().await;
        if !(*after..=*until).contains(&known) {
            (*after, *until, *recent) = (known, known, Vec::new());
        }
        if wanted > *until {
            recent.extend(self.read_ordering_points(*until, wanted, bson::DateTime::MIN).await?);
            (*after, *until) = ((*after).max(wanted - RECENT_VERSIONS), wanted);
            recent.retain(|ordering_point| ordering_point.version > *after);
        }
        Ok(recent.iter().filter(|own| (known + 1..=wanted).contains(&own.version)).cloned().collect())
    }

    pub async fn read_ordering_points(
        &self,
        known: i64,
        wanted: i64,
        since: bson::DateTime,
    ) -> Result<Vec<OrderingPoint>> {
        let pipeline = [
            doc! { "$match": { "version": { "$gt": known, "$lte": wanted }, "at": { "$gte": since } } },
            doc! { "$sort": { "version": 1 } },
            doc! { "$replaceWith": { "junctures": "$$ROOT" } },
            doc! { "$unionWith": { "coll": "routing", "pipeline": [{ "$project": { "version": 1 } }] } },
        ];
        let ordering_points = self.collection("junctures");
        let rows =
            ordering_points.aggregate(pipeline).max_time(UNLIMITED).read_concern(ReadConcern::snapshot());
        let rows: Vec<RawDocumentBuf> = rows.batch_size(100_000).with_type().await?.try_collect().await?;
        // A new primary's snapshot may be older than one that we have seen.
        if rows.last().and_then(|routing| routing.get_i64("version").ok()) < Some(wanted) {
            return Err(Error::new(Code::HOST_UNREACHABLE, "the catalog is catching up after a failover"));
        }
        records(&rows, "junctures")
    }
}

//! Translates a client's read concern into one shard's time.
//!
//! Each replica set has its own clock and signing keys, so a client's `afterClusterTime`, which may
//! be from any of them, is never passed on.

use crate::cluster::backend::Backend;
use crate::core::error::{Code, Error, Result};
use crate::core::wire::{Doc, DocBuf, Timestamp};
use crate::support::future::boxed;

#[derive(Default)]
pub struct ShardConcern {
    pub read_concern: Option<DocBuf>,
    pub cluster_time: Option<DocBuf>,
}

/// `min_cluster_time` is the time before which the shard's data doesn't agree with the routing.
pub async fn translate(
    concern: Option<Doc<'_>>,
    is_primary: bool,
    min_cluster_time: Option<Timestamp>,
    shard: &Backend,
) -> Result<ShardConcern> {
    let given = concern.unwrap_or(Doc::EMPTY);
    if let Some(time) = given.get("atClusterTime").and_then(|time| time.as_timestamp()) {
        check_snapshot(time, min_cluster_time)?;
        let cluster_time =
            if is_primary { None } else { boxed(|| shard.cluster_time_reaching(time)).await? };
        return Ok(ShardConcern { read_concern: concern.map(Doc::to_buf), cluster_time });
    }
    let after = match given.str("level") {
        // These levels see all that the primary has acknowledged.
        Some("local" | "available") if is_primary => None,
        None if is_primary && (concern.is_none() || !shard.defaults_to_majority()) => None,
        // These can't wait for a time, and the shard says so if the client asked to.
        Some("linearizable") => {
            return Ok(ShardConcern { read_concern: concern.map(Doc::to_buf), cluster_time: None });
        }
        _ if given.has("afterClusterTime") => Some(boxed(|| shard.latest_time()).await?),
        _ => min_cluster_time,
    };
    let Some(after) = after else {
        let read_concern = concern.map(|concern| concern.without(&["afterClusterTime"]).finish());
        return Ok(ShardConcern { read_concern, cluster_time: None });
    };
    // `available` is `local` on a plain replica set, except that it can't wait.
    let level = given.get("level").filter(|level| level.as_str() != Some("available"));
    Ok(ShardConcern {
        read_concern: Some(given.with("level", level).doc().with("afterClusterTime", after)),
        cluster_time: boxed(|| shard.cluster_time_reaching(after)).await?,
    })
}

pub fn check_snapshot(time: Timestamp, min_cluster_time: Option<Timestamp>) -> Result<()> {
    if Some(time) < min_cluster_time {
        return Err(Error::new(
            Code::SNAPSHOT_TOO_OLD,
            "a chunk has moved since that time; read a newer snapshot",
        ));
    }
    Ok(())
}

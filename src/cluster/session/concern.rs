//! Fits a client's read concern to one shard.

use crate::cluster::context::Shard;
use crate::core::error::{Code, Error, Result};
use crate::core::wire::{Doc, DocBuf, Timestamp};
use crate::support::future::boxed;

/// `min_cluster_time` is the time before which the shard's data doesn't agree with the routing.
pub async fn translate(
    concern: Option<Doc<'_>>,
    is_primary: bool,
    min_cluster_time: Option<Timestamp>,
    shard: &Shard,
) -> Result<Option<DocBuf>> {
    let given = concern.unwrap_or(Doc::EMPTY);
    if let Some(time) = time_in(given, "atClusterTime") {
        return check_snapshot(time, min_cluster_time).and(Ok(concern.map(Doc::to_buf)));
    }
    let after = match (given.str("level"), time_in(given, "afterClusterTime")) {
        // These levels see all that the primary has acknowledged.
        (Some("local" | "available"), _) if is_primary => None,
        (None, _) if is_primary && (concern.is_none() || !shard.backend.defaults_to_majority()) => None,
        // These can't wait for a time, and the shard says so if the client asked to.
        (Some("linearizable"), _) => return Ok(concern.map(Doc::to_buf)),
        // A commit that the session has seen on its decider lands here later than that time.
        (_, Some(_)) if shard.may_have_intents() => Some(boxed(|| shard.backend.latest_time()).await?),
        // The time may be another shard's, which this one would reach only with its next write. It has nothing
        // between its last write and that time, so the read waits for the earlier of the two.
        (_, Some(time)) if time > shard.backend.gossip().reached() => {
            Some(time.min(boxed(|| shard.backend.latest_time()).await?)).max(min_cluster_time)
        }
        (_, time) => time.max(min_cluster_time),
    };
    let Some(after) = after else {
        return Ok(concern.map(|concern| concern.without(&["afterClusterTime"]).finish()));
    };
    // `available` is `local` on a plain replica set, except that it can't wait.
    let level = given.get("level").filter(|level| level.as_str() != Some("available"));
    Ok(Some(given.with("level", level).doc().with("afterClusterTime", after)))
}

pub fn time_in(concern: Doc, field: &str) -> Option<Timestamp> {
    concern.get(field)?.as_timestamp()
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

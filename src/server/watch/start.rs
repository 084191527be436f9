//! Where a stream starts on each shard.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::feed::Feed;
use super::merge::Merge;
use super::tap::Request;
use super::{News, Watch};
use crate::cluster::catalog::JUNCTURES_KEPT;
use crate::cluster::fence::Fence;
use crate::cluster::session::Caller;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::watch::token::{Position, Token, time_of};
use crate::core::plan::watch::{Order, Start};
use crate::core::routing::{Juncture, Passage, ShardId, Table};
use crate::core::wire::Timestamp;

/// By how much the clocks of the proxies and the shards may differ.
const SKEW_MS: i64 = 3600 * 1000;

impl Watch {
    pub async fn open(caller: &Caller<'_>, order: Order) -> Result<Watch> {
        let request = Arc::new(Request::new(caller, order)?);
        loop {
            let merge = place(caller.fence, &request.order).await?;
            let mut watch = Watch {
                request: request.clone(),
                merge,
                fetches: FuturesUnordered::new(),
                news: News::Writes,
            };
            watch.open_feeds(caller).await?;
            watch.learn(caller).await?;
            // Each shard had its own "now", so a write before a move might show, and the one after it not.
            if !matches!(request.order.start, Start::Now) || watch.merge.junctures_seen == 0 {
                return Ok(watch);
            }
        }
    }

    async fn open_feeds(&mut self, caller: &Caller<'_>) -> Result<()> {
        for at in 0..self.merge.feeds.len() {
            let shard = self.merge.feeds[at].shard;
            let down =
                caller.fence.backend(shard).ok().filter(|own| !own.has_primary() && !self.merge.needs(shard));
            let feed = &mut self.merge.feeds[at];
            if let Some(down) = &down
                && feed.position.is_none()
            {
                let last_heard =
                    down.cluster_time().and_then(|own| own.doc().get("clusterTime")?.as_timestamp());
                feed.position = last_heard.map(Position::just_after);
            }
            if feed.is_hungry() && (down.is_none() || feed.position.is_none()) {
                self.fetches.push(tokio::spawn(feed.fetch(caller.fence, &self.request, 0, Duration::ZERO)));
            }
        }
        while let Some(fetched) = self.fetches.next().await {
            let (shard, result) = fetched.map_err(Error::internal)?;
            self.receive((shard, Ok(result?)))?;
        }
        Ok(())
    }
}

async fn place(fence: &Arc<Fence>, order: &Order) -> Result<Merge> {
    let mut table = fence.table();
    let (feeds, junctures) = match &order.start {
        Start::Now => (table.shard_ids().iter().map(|shard| Feed::new(shard, None)).collect(), Vec::new()),
        Start::Token(Token { version, positions, .. }) => {
            if *version > table.version {
                table = fence.reload().await?;
            }
            let feeds = positions.iter().map(|(shard, position)| Feed::new(*shard, Some(position.clone())));
            let junctures = match *version {
                version if version > table.version => return Err(lost("its token is from another cluster")),
                version if version == table.version => Vec::new(),
                version => {
                    positions.iter().try_for_each(|(_, position)| check_age(position.time()))?;
                    fence.catalog.junctures(version, table.version).await?
                }
            };
            (feeds.collect(), junctures)
        }
        Start::Time(time) => {
            table = fence.reload().await?;
            from_time(fence, &table, *time).await?
        }
        Start::Plain(token, resumes) => {
            table = fence.reload().await?;
            let time = time_of(token.doc()).unwrap_or(Timestamp { time: 0, increment: 0 });
            let (mut feeds, junctures) = from_time(fence, &table, time).await?;
            // One that joined after the token starts from there, whatever its clock said then.
            for juncture in junctures.iter().filter(|own| own.time_on(ShardId::FIRST) >= Some(time)) {
                feeds
                    .retain(|feed| !matches!(juncture.event, Passage::Join { shard } if shard == feed.shard));
            }
            let first = feeds.first_mut().filter(|feed| feed.shard == ShardId::FIRST);
            let first =
                first.ok_or_else(|| lost("its token is from a replica set that is not in the cluster"))?;
            (first.position, first.resumes) = (Some(Position::After(token.clone())), *resumes);
            (feeds, junctures)
        }
    };
    let mut merge = Merge::new(order.scope.clone(), table.clone(), feeds);
    merge.learn(table.clone(), junctures);
    let staying = merge.feeds.iter().filter(|feed| feed.left.is_none()).map(|feed| feed.shard);
    if !staying.eq(table.shard_ids().iter()) {
        return Err(lost("its token names other shards than the cluster had"));
    }
    merge.is_plain = table.shard_ids().only() == Some(ShardId::FIRST)
        && merge.junctures_seen == 0
        && fence.catalog.last_former_shard().await?.is_none();
    Ok(merge)
}

/// Within a second, shards count their writes each for itself.
async fn from_time(fence: &Fence, table: &Table, time: Timestamp) -> Result<(Vec<Feed>, Vec<Juncture>)> {
    let since = bson::DateTime::from_millis(i64::from(time.time) * 1000 - SKEW_MS);
    let junctures = fence.catalog.read_junctures(0, table.version, since).await?;
    let mut shards = table.shard_ids();
    shards.extend(junctures.iter().filter_map(|juncture| match juncture.event {
        Passage::Leave { shard, .. } => Some(shard),
        _ => None,
    }));
    let time = match shards.only() {
        Some(ShardId::FIRST) if fence.catalog.last_former_shard().await?.is_none() => time,
        _ => check_age(time).and(Ok(Timestamp { increment: 0, ..time }))?,
    };
    Ok((shards.iter().map(|shard| Feed::new(shard, Some(Position::From(time)))).collect(), junctures))
}

fn check_age(time: Timestamp) -> Result<()> {
    let age_ms = bson::DateTime::now().timestamp_millis() - i64::from(time.time) * 1000;
    match age_ms + SKEW_MS > JUNCTURES_KEPT.as_millis() as i64 {
        true => Err(lost("the cluster remembers its moves for 30 days, and that point is older")),
        false => Ok(()),
    }
}

fn lost(cause: &str) -> Error {
    let cure = "read the documents again, and start a new stream";
    Error::new(Code::HISTORY_LOST, format!("the change stream can't start there: {cause}; {cure}"))
}

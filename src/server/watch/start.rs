//! Where a stream starts on each shard.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::merge::Merge;
use super::reader::Request;
use super::shard_events::ShardEvents;
use super::{News, Tails, Watch};
use crate::cluster::catalog::ORDERING_POINTS_KEPT;
use crate::cluster::commit::snapshot::answering;
use crate::cluster::context::{Cluster, LiveLedgers};
use crate::cluster::session::Caller;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::watch::token::{Position, Token, time_of};
use crate::core::plan::watch::{Order, Start};
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{OrderingEvent, OrderingPoint, ShardId, Table};
use crate::core::wire::Timestamp;

/// By how much the clocks of the proxies and the shards may differ.
const SKEW_MS: i64 = 3600 * 1000;

impl Watch {
    pub async fn open(caller: &Caller<'_>, order: Order, tails: Arc<Tails>) -> Result<Watch> {
        let request = Arc::new(Request::new(caller, order)?);
        let merge = place(caller.cluster, &request.order).await?;
        let mut watch = Watch { request, merge, tails, fetches: FuturesUnordered::new(), news: News::Writes };
        watch.open_shard_events(caller).await?;
        watch.follow_tails(caller.cluster)?;
        watch.learn(caller).await.and(Ok(watch))
    }

    async fn open_shard_events(&mut self, caller: &Caller<'_>) -> Result<()> {
        for at in 0..self.merge.sources.len() {
            let shard = self.merge.sources[at].shard;
            let is_down =
                caller.cluster.backend(shard).is_ok_and(|own| !own.has_primary()) && !self.merge.needs(shard);
            let shard_events = &mut self.merge.sources[at];
            if shard_events.is_hungry() && !is_down {
                self.fetches.push(tokio::spawn(shard_events.fetch(
                    caller.cluster,
                    &self.request,
                    0,
                    Duration::ZERO,
                )));
            }
        }
        while let Some(fetched) = self.fetches.next().await {
            let (shard, result) = fetched.map_err(Error::internal)?;
            self.receive((shard, Ok(result?)))?;
        }
        Ok(())
    }
}

async fn place(cluster: &Arc<Cluster>, order: &Order) -> Result<Merge> {
    let mut table = cluster.table();
    let (sources, ordering_points) = match &order.start {
        Start::Now => {
            let start = if table.shards().len() > 1 { Some(present(cluster).await) } else { None };
            (
                table.shard_ids().iter().map(|shard| ShardEvents::new(shard, start.clone())).collect(),
                Vec::new(),
            )
        }
        Start::Token(Token { version: None, cut, positions, .. }) => {
            table = cluster.reload().await?;
            let earliest =
                positions.iter().map(|(_, position)| position.time()).fold(cut.time, Timestamp::min);
            let (mut sources, ordering_points) = from_time(cluster, &table, earliest).await?;
            if cut.event.as_ref().is_some_and(|(shard, _)| sources.iter().all(|own| own.shard != *shard)) {
                return Err(lost("its token names other shards than the cluster had"));
            }
            for source in &mut sources {
                let apart =
                    positions.iter().find(|(shard, _)| *shard == source.shard).map(|(_, own)| own.clone());
                source.exception = apart.as_ref().map(Position::time);
                source.start_at(apart.unwrap_or_else(|| cut.position_of(source.shard)));
            }
            (sources, ordering_points)
        }
        Start::Token(Token { version: Some(version), positions, .. }) => {
            if *version > table.version {
                table = cluster.reload().await?;
            }
            let sources = positions.iter().map(|(shard, position)| {
                let mut source = ShardEvents::new(*shard, Some(position.clone()));
                source.exception = Some(position.time());
                source
            });
            let ordering_points = match *version {
                version if version > table.version => return Err(lost("its token is from another cluster")),
                version if version == table.version => Vec::new(),
                version => {
                    positions.iter().try_for_each(|(_, position)| check_age(position.time()))?;
                    cluster.catalog.ordering_points(version, table.version).await?
                }
            };
            (sources.collect(), ordering_points)
        }
        Start::Time(time) => {
            table = cluster.reload().await?;
            from_time(cluster, &table, *time).await?
        }
        Start::Plain(token, resumes) => {
            table = cluster.reload().await?;
            let time = time_of(token.doc()).unwrap_or(Timestamp { time: 0, increment: 0 });
            let (mut sources, ordering_points) = from_time(cluster, &table, time).await?;
            // A shard that joined after the token starts from its joining, whatever its clock said then.
            for ordering_point in
                ordering_points.iter().filter(|own| own.time_on(ShardId::FIRST) >= Some(time))
            {
                sources
                    .retain(|shard_events| !matches!(ordering_point.event, OrderingEvent::Join { shard } if shard == shard_events.shard));
            }
            let first = sources.first_mut().filter(|shard_events| shard_events.shard == ShardId::FIRST);
            let first =
                first.ok_or_else(|| lost("its token is from a replica set that is not in the cluster"))?;
            first.start_at(Position::After(token.clone()));
            (first.resumes, first.exception) = (*resumes, Some(time));
            (sources, ordering_points)
        }
    };
    let mut merge = Merge::new(order.scope.clone(), table.clone(), sources);
    merge.learn(table.clone(), ordering_points);
    if let Start::Token(Token { version: None, cut, .. }) = &order.start {
        merge.cut = cut.clone();
    }
    let staying = merge
        .sources
        .iter()
        .filter(|shard_events| shard_events.left.is_none())
        .map(|shard_events| shard_events.shard);
    if !staying.eq(table.shard_ids().iter()) {
        return Err(lost("its token names other shards than the cluster had"));
    }
    merge.is_plain = table.shard_ids().only() == Some(ShardId::FIRST)
        && merge.ordering_points_seen == 0
        && cluster.catalog.last_former_shard().await?.is_none();
    Ok(merge)
}

/// A position after every write that has been acknowledged, and before every write that is yet to be sent.
async fn present(cluster: &Arc<Cluster>) -> Position {
    answering(&LiveLedgers(cluster)).await;
    let now = cluster.clock.now();
    // The second round takes that time to the shards, so that their next writes are later through any proxy.
    answering(&LiveLedgers(cluster)).await;
    Position::just_after(now)
}

/// Starts each shard at `time`. Before the shards shared a clock, each numbered the writes within a second by
/// itself, so a stream from then starts at the beginning of that second.
async fn from_time(
    cluster: &Cluster,
    table: &Table,
    time: Timestamp,
) -> Result<(Vec<ShardEvents>, Vec<OrderingPoint>)> {
    let since = bson::DateTime::from_millis(i64::from(time.time) * 1000 - SKEW_MS);
    let ordering_points = cluster.catalog.read_ordering_points(0, table.version, since).await?;
    let mut shards = table.shard_ids();
    shards.extend(ordering_points.iter().filter_map(|ordering_point| match ordering_point.event {
        OrderingEvent::Leave { shard, .. } => Some(shard),
        _ => None,
    }));
    let is_upgrade = |own: &&OrderingPoint| own.version == table.upgraded;
    let upgraded =
        ordering_points.iter().filter(is_upgrade).flat_map(|own| &own.times).map(|(_, time)| *time).max();
    let is_clocked = table.format >= CATALOG_FORMAT && upgraded < Some(time);
    let time = match shards.only() {
        Some(ShardId::FIRST) if cluster.catalog.last_former_shard().await?.is_none() => time,
        _ => check_age(time).and(Ok(if is_clocked { time } else { Timestamp { increment: 0, ..time } }))?,
    };
    Ok((
        shards.iter().map(|shard| ShardEvents::new(shard, Some(Position::From(time)))).collect(),
        ordering_points,
    ))
}

fn check_age(time: Timestamp) -> Result<()> {
    let age_ms = bson::DateTime::now().timestamp_millis() - i64::from(time.time) * 1000;
    match age_ms + SKEW_MS > ORDERING_POINTS_KEPT.as_millis() as i64 {
        true => Err(lost("the cluster remembers its moves for 30 days, and that point is older")),
        false => Ok(()),
    }
}

fn lost(cause: &str) -> Error {
    let cure = "read the documents again, and start a new stream";
    Error::new(Code::HISTORY_LOST, format!("the change stream can't start there: {cause}; {cure}"))
}

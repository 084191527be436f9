//! Measures a collection's chunks, a few at a time, and remembers what it found.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bson::Uuid;
use futures_util::future::try_join_all;
use tokio::time::Instant;

use crate::cluster::context::Cluster;
use crate::cluster::jobs::{KeyIndex, Size, owned_and_orphans};
use crate::core::error::Result;
use crate::core::key::{Key, KeyRange};
use crate::core::routing::{Collection, ShardId};

/// If a shard has more documents or bytes than this, its chunks are measured by their index alone.
const EXACT_MAX: Size = Size { documents: 250_000, bytes: 1 << 30 };
/// How long one call goes on measuring, on each shard.
const BUDGET: Duration = Duration::from_secs(1);
/// Measuring chunks again takes about `1 / DUTY` of a shard's time.
const DUTY: u32 = 20;
const AGE_MIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Sizes {
    /// The last measurement of each range, by its lower bound.
    measured: BTreeMap<Key, Measured>,
    skips_chunks: bool,
    /// The same for the collections that are co-located with this one.
    others: HashMap<Uuid, Sizes>,
}

#[derive(Clone)]
struct Measured {
    max: Key,
    size: Size,
    /// The size of all that the shard owned at the time of the measurement.
    whole: Size,
    at: Instant,
    cost: Duration,
    /// Whether the count had changed since the previous measurement. Without one, true for the last range.
    is_growing: bool,
}

impl Sizes {
    /// Sizes for a single report. They skip the chunks during a move, since a client that waits for the move
    /// asks again and again, and measuring would slow it.
    pub fn for_look_at(collection: &Collection) -> Self {
        Sizes { skips_chunks: collection.recipients().next().is_some(), ..Sizes::default() }
    }

    /// Gives, for each member of a group, the size of each range as far as it is known. Also gives the bytes that each
    /// shard owns of them all.
    pub async fn measure_group(
        &mut self,
        cluster: &Cluster,
        group: &[&Collection],
        ranges: &[(KeyRange, ShardId)],
        limit: i64,
    ) -> Result<(Vec<Vec<Option<Size>>>, BTreeMap<ShardId, i64>)> {
        self.others.retain(|uuid, _| group.iter().any(|own| own.record.uuid == *uuid));
        let (mut sizes, mut totals, skips_chunks) = (Vec::new(), BTreeMap::new(), self.skips_chunks);
        for (at, member) in group.iter().enumerate() {
            let known = match at {
                0 => &mut *self,
                _ => self
                    .others
                    .entry(member.record.uuid)
                    .or_insert_with(|| Sizes { skips_chunks, ..Sizes::default() }),
            };
            let (own, bytes) = known.measure(cluster, member, ranges, limit / group.len() as i64).await?;
            bytes.into_iter().for_each(|(shard, bytes)| *totals.entry(shard).or_default() += bytes);
            sizes.push(own);
        }
        Ok((sizes, totals))
    }

    async fn measure(
        &mut self,
        cluster: &Cluster,
        collection: &Collection,
        ranges: &[(KeyRange, ShardId)],
        limit: i64,
    ) -> Result<(Vec<Option<Size>>, BTreeMap<ShardId, i64>)> {
        let on = async |shard| {
            let own: Vec<&KeyRange> =
                ranges.iter().filter(|(_, owner)| *owner == shard).map(|(range, _)| range).collect();
            let (whole, measured) = self.measure_on(cluster, collection, shard, &own, limit).await?;
            Ok::<_, crate::core::error::Error>((shard, whole, own.len() as i64, measured))
        };
        let parts = try_join_all(collection.chunks.owners().iter().map(on)).await?;
        let (mut totals, mut shares) = (BTreeMap::new(), BTreeMap::new());
        self.measured.clear();
        for (shard, whole, count, measured) in parts {
            // The collection's own size includes orphans, and is inexact while they come and go.
            let is_exact = measured.len() as i64 == count && is_measured_exactly(whole);
            totals.insert(
                shard,
                if is_exact { measured.iter().map(|(_, one)| one.size.bytes).sum() } else { whole.bytes },
            );
            shares.extend(is_small(whole, limit).then(|| (shard, whole.share(whole.documents / count))));
            self.measured.extend(measured);
        }
        let size = |(range, shard): &(KeyRange, ShardId)| {
            self.known(range).map(|known| known.size).or(shares.get(shard).copied())
        };
        Ok((ranges.iter().map(size).collect(), totals))
    }

    async fn measure_on(
        &self,
        cluster: &Cluster,
        collection: &Collection,
        shard: ShardId,
        ranges: &[&KeyRange],
        limit: i64,
    ) -> Result<(Size, Vec<(Key, Measured)>)> {
        let whole = owned_and_orphans(cluster, collection, shard).await?.0;
        if is_small(whole, limit) {
            return Ok((whole, Vec::new()));
        }
        // A collection that has just been sharded may be one huge chunk.
        if let ([range], true) = (ranges, collection.orphaned.is_empty()) {
            let (max, at) = (range.max.clone(), Instant::now());
            let all = Measured { max, size: whole, whole, at, cost: Duration::ZERO, is_growing: true };
            return Ok((whole, vec![(range.min.clone(), all)]));
        }
        let mut known: Vec<Option<Measured>> =
            ranges.iter().map(|range| self.known(range).cloned()).collect();
        let cost = |is_wanted: fn(&&Measured) -> bool| {
            known.iter().flatten().filter(is_wanted).map(|one| one.cost).sum::<Duration>()
        };
        let (all, growing) = (cost(|_| true), cost(|one| one.is_growing));
        let is_due = |one: &Measured| {
            one.whole != whole
                && one.at.elapsed() >= (if one.is_growing { growing } else { all } * DUTY).max(AGE_MIN)
        };
        let mut due: Vec<usize> =
            (0..ranges.len()).filter(|&index| known[index].as_ref().is_none_or(is_due)).collect();
        due.sort_by_key(|&index| known[index].as_ref().map(|one| one.at));
        if !due.is_empty() && !self.skips_chunks {
            let (index, backend, began) =
                (KeyIndex::on(cluster, collection, shard).await?, cluster.backend(shard)?, Instant::now());
            for at in due.into_iter().take_while(|_| began.elapsed() < BUDGET) {
                let start = Instant::now();
                let size = index
                    .measure(&backend, ranges[at], collection.uuid_on(shard)?, !is_measured_exactly(whole))
                    .await?;
                let is_growing = known[at]
                    .as_ref()
                    .map_or(ranges[at].is_last(), |old| old.size.documents != size.documents);
                known[at] = Some(Measured {
                    max: ranges[at].max.clone(),
                    size,
                    whole,
                    at: Instant::now(),
                    cost: start.elapsed(),
                    is_growing,
                });
            }
        }
        Ok((
            whole,
            ranges.iter().zip(known).filter_map(|(range, one)| Some((range.min.clone(), one?))).collect(),
        ))
    }

    fn known(&self, range: &KeyRange) -> Option<&Measured> {
        self.measured.get(&range.min).filter(|known| known.max == range.max)
    }
}

fn is_measured_exactly(whole: Size) -> bool {
    whole.documents <= EXACT_MAX.documents && whole.bytes <= EXACT_MAX.bytes
}

/// No decision depends on how so few bytes are shared among the chunks.
fn is_small(whole: Size, limit: i64) -> bool {
    whole.bytes <= limit / 2
}

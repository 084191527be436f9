//! Builds the policy's [`Picture`] of a collection, from the routing and the shards.

use std::sync::Arc;

use super::load::Heat;
use super::policy::{Picture, Piece};
use super::sizes::Sizes;
use crate::cluster::catalog::{Balancing, JobRecord};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::Size;
use crate::cluster::traffic::samples::{Traffic, Window};
use crate::core::error::Result;
use crate::core::key::{KeyRange, RangeMap};
use crate::core::routing::zones::Zones;
use crate::core::routing::{Chunk, Collection, ShardId, Table};
use crate::core::task::Task;

/// How long the bounds that a user has chosen are safe from merges.
const KEPT_MS: i64 = 3600 * 1000;

pub struct Measurements {
    pub picture: Picture,
    /// The key range of each piece of `picture`.
    pub ranges: Vec<KeyRange>,
    /// The size of each range in the whole group, and in each of its members.
    pub sizes: Vec<Option<Size>>,
    pub members: Vec<(Arc<Collection>, Vec<Option<Size>>)>,
    /// The traffic samples, which are empty unless the collection is balanced by load.
    pub traffic: Traffic,
}

/// Measures a collection together with its group. The moves among `jobs` count as done.
pub async fn measure_collection(
    cluster: &Cluster,
    table: &Table,
    collection: &Collection,
    settings: &Balancing,
    jobs: &[JobRecord],
    known: &mut Sizes,
) -> Result<Measurements> {
    let zones = Zones::new(table.zones_of(collection.namespace()), &collection.pattern)?;
    let parts = |chunk: &Chunk| {
        chunk.range.cut_at(&zones.cuts_in(&chunk.range)).into_iter().zip(std::iter::repeat(chunk.shard))
    };
    let ranges: Vec<(KeyRange, ShardId)> = collection.chunks.all().flat_map(parts).collect();
    let (limit, now) =
        (settings.chunk_bytes_of(&collection.record), bson::DateTime::now().timestamp_millis());
    let group = table.group(collection);
    let (each, totals) = known.measure_group(cluster, &group, &ranges, limit).await?;
    let sizes =
        Vec::from_iter((0..ranges.len()).map(|at| each.iter().map(|own| own[at]).sum::<Option<Size>>()));
    let piece = |((range, shard), size): (&(KeyRange, ShardId), &Option<Size>)| {
        let (chunk, bytes) = (collection.chunks.containing(&range.min), size.map(|size| size.bytes));
        let is_too_large = settings.splits && !chunk.marks.is_jumbo && bytes > Some(limit);
        let due_ranges =
            group.iter().flat_map(|own| &own.orphaned).filter(|orphaned| orphaned.range.overlaps(range));
        Piece {
            zone: zones.of(&range.min).map(str::to_owned),
            span: zones.span_of(&range.min),
            is_jumbo: chunk.marks.is_jumbo,
            is_kept: chunk.marks.split_at.is_some_and(|at| now - at.timestamp_millis() < KEPT_MS),
            is_to_split: is_too_large || chunk.range != *range,
            barred: due_ranges.map(|orphaned| orphaned.record.shard).collect(),
            ..Piece::new(*shard, bytes)
        }
    };
    let mut picture = Picture {
        limit,
        shards: table
            .shards()
            .iter()
            .map(|shard| (shard.clone(), totals.get(&shard.number).copied().unwrap_or(0)))
            .collect(),
        pieces: ranges.iter().zip(&sizes).map(piece).collect(),
        is_evening: false,
        is_defragmenting: collection.record.defragment_collection,
        moves_jumbo: settings.moves_jumbo,
    };
    for job in jobs {
        let member = group.iter().find(|own| job.scope == *own.namespace());
        let (Task::Move(spec), Some(member)) = (&job.task, member) else { continue };
        let moving: RangeMap<ShardId> = spec.key_ranges(member).collect();
        for (index, (range, _)) in ranges.iter().enumerate() {
            moving.get(&range.min).inspect(|&&to| picture.apply(index, to));
        }
    }
    let ranges: Vec<_> = ranges.into_iter().map(|(range, _)| range).collect();
    let (mut traffic, mut members) = (Traffic::default(), Vec::new());
    for (member, sizes) in group.iter().zip(each) {
        members.push((table.sharded(member.namespace())?.clone(), sizes));
        if collection.record.balance_by_load {
            let own =
                Traffic::read(&cluster.catalog, member.namespace(), Some(member), Window::PRESENT).await?;
            traffic.samples.extend(own.samples);
            traffic.seconds = traffic.seconds.max(own.seconds);
        }
    }
    traffic.samples.sort_by_key(|sample| sample.at);
    Heat::new(&traffic, &ranges).inspect(|heat| heat.restrain(&mut picture));
    Ok(Measurements { picture, ranges, sizes, members, traffic })
}

//! Turns the policy's decisions for one collection into jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::load::{Cause, Decision, Heat};
use super::measurements::Measurements;
use super::passes::Limit;
use super::policy::{Move, Reason};
use super::sizes::Sizes;
use crate::cluster::catalog::Balancing;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{KeyIndex, Size, stripes};
use crate::cluster::traffic::samples::{Window, ago};
use crate::core::error::{Error, Result};
use crate::core::key::{Key, KeyRange};
use crate::core::routing::layout::hash_cuts_within;
use crate::core::routing::{Chunk, Collection, Namespace, ShardSet, Table};
use crate::core::shell;
use crate::core::task::{CollectionOptions, MoveSpec, Rechunk, Setting, Task};

/// The most splits or merges in one catalog transaction.
const EDITS_MAX: usize = 1000;
/// How long a round looks for split points before it acts on those that it has.
const SEARCH_BUDGET: Duration = Duration::from_secs(2);

const WINDOW_CHUNKS_MAX: usize = 32;
/// For how long a pass copies at most, if its rate is limited.
const SLOW_PASS: Duration = Duration::from_secs(600);
/// A pass with at most this many documents for a recipient is never cut into stripes.
const STRIPE_MIN: i64 = 4000;
/// Each pass reads the whole donor, so stripes don't pay if each moves under `1 / READINGS_MAX` of the
/// collection.
const READINGS_MAX: i64 = 12;
/// A chunk this many times the chunk size is cut by hash values if possible, since a scan would take long.
const HUGE: i64 = 8;

/// What the balancer keeps of a collection between rounds.
#[derive(Default)]
pub struct Memory {
    pub sizes: Sizes,
    /// The bytes of each jumbo chunk when it was last found indivisible.
    jumbo: BTreeMap<Key, i64>,
    /// The cause that the changelog last gave for why no move can even the collection's load.
    futile: Option<Cause>,
    /// The most chunks that the next pass may take. It is set once a pass has failed.
    pass_chunks: Option<usize>,
}

impl Memory {
    /// Halves the next pass after a failure, and lets it double after a success. This isolates a chunk that
    /// can't move, or finds a size of pass that finishes between interruptions.
    pub fn note_pass(&mut self, chunks: usize, has_moved: bool) {
        self.pass_chunks = match has_moved {
            true => self.pass_chunks.map(|most| most.max(chunks * 2)),
            false => Some(chunks.div_ceil(2)),
        };
    }
}

pub type Job = (Namespace, Task);

pub struct Advisor<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Balancing,
    pub collection: &'a Collection,
    pub measurements: Measurements,
}

impl Advisor<'_> {
    /// Cuts at the bounds of zones, and of chunks that have grown too large. One that can't be cut is
    /// marked jumbo, and is tried again each time that it has grown by a chunk size.
    pub async fn splits(&mut self, memory: &mut Memory) -> Result<Vec<Job>> {
        let (collection, limit, began) = (self.collection, self.measurements.picture.limit, Instant::now());
        let (mut cuts, mut marks) = (Vec::new(), Vec::new());
        for (index, range) in self.measurements.ranges.iter().enumerate() {
            let chunk = collection.chunks.containing(&range.min);
            if chunk.range != *range {
                cuts.push(range.min.clone());
                continue;
            }
            let Some(size) = self.measurements.sizes[index].filter(|_| self.settings.splits) else {
                continue;
            };
            let has_grown = memory.jumbo.get(&range.min).is_none_or(|&old| size.bytes > old + limit);
            let mark = |is_jumbo| Rechunk::Jumbo { bounds: collection.bounds(range), is_jumbo };
            if size.bytes <= limit {
                marks.extend(chunk.marks.is_jumbo.then(|| mark(false)));
            } else if (!chunk.marks.is_jumbo || has_grown)
                && cuts.len() < EDITS_MAX
                && began.elapsed() < SEARCH_BUDGET
            {
                let found = self.cuts(chunk, index, size).await?;
                if found.is_empty() {
                    memory.jumbo.insert(range.min.clone(), size.bytes);
                    marks.extend((!chunk.marks.is_jumbo).then(|| mark(true)));
                }
                self.measurements.picture.pieces[index].is_to_split |= !found.is_empty();
                cuts.extend(found);
            }
        }
        let at: Vec<_> = cuts.iter().map(|key| collection.pattern.bound_doc(key)).collect();
        let cut = (!at.is_empty()).then_some(Rechunk::Cut { at, is_by_hand: false });
        Ok(cut.into_iter().chain(marks).map(|edit| self.rechunk(edit)).collect())
    }

    /// The keys that divide a chunk into pieces of half the chunk size. In a group, they go by its largest member.
    async fn cuts(&self, chunk: &Chunk, at: usize, size: Size) -> Result<Vec<Key>> {
        let members =
            self.measurements.members.iter().filter_map(|(member, sizes)| Some((&**member, sizes[at]?)));
        let (collection, own) = members.max_by_key(|(_, own)| own.bytes).unwrap_or((self.collection, size));
        let limit = self.measurements.picture.limit;
        if size.bytes >= HUGE * limit {
            let pieces = ((size.bytes * 2 / limit) as usize).min(EDITS_MAX);
            let cuts = hash_cuts_within(&collection.pattern, &chunk.range, pieces);
            if !cuts.is_empty() {
                return Ok(cuts);
            }
        }
        let (index, backend) =
            (KeyIndex::on(self.cluster, collection, chunk.shard).await?, self.cluster.backend(chunk.shard)?);
        let documents =
            (i128::from(own.documents) * i128::from(limit / 2) / i128::from(size.bytes)).max(1) as i64;
        index.cuts(&backend, &chunk.range, collection.uuid_on(chunk.shard)?, documents, EDITS_MAX).await
    }

    /// The move jobs to queue. Their shards are added to `busy`.
    pub async fn moves(&self, memory: &Memory, busy: &mut ShardSet) -> Result<Vec<Job>> {
        let (Measurements { picture, ranges, .. }, collection) = (&self.measurements, self.collection);
        if picture.violation().is_none() {
            return Ok(Vec::new());
        }
        // A pass that is stopped loses all its work, so it must fit well within a window.
        let chunks = if self.settings.window.is_some() { WINDOW_CHUNKS_MAX } else { MoveSpec::CHUNKS_MAX };
        let bytes =
            self.settings.bytes_per_second.map_or(i64::MAX, |rate| (rate * SLOW_PASS.as_secs_f64()) as i64);
        let limit = Limit { chunks: chunks.min(memory.pass_chunks.unwrap_or(chunks)), bytes };
        // With many chunks, planning takes long enough to delay lease renewals, so it gets its own thread.
        let (shared, mut taken) = (picture.clone(), busy.clone());
        let planning = tokio::task::spawn_blocking(move || (shared.passes(&mut taken, limit), taken));
        let mut passes;
        (passes, *busy) = planning.await.map_err(Error::internal)?;
        for pass in &mut passes {
            pass.truncate(pass.len().div_ceil(self.stripes_of(pass).await? as usize));
        }
        let job = |pass: Vec<Move>| {
            let chunks = pass.iter().map(|one| (ranges[one.piece].clone(), one.to)).collect();
            let spec = MoveSpec {
                is_by_balancer: true,
                bytes: pass.iter().filter_map(|one| picture.pieces[one.piece].bytes).reduce(|a, b| a + b),
                reason: Some(explain(pass.first()?.reason).to_owned()),
                ..MoveSpec::of_chunks(collection, chunks)?
            };
            Some((collection.namespace().clone(), Task::Move(spec)))
        };
        Ok(passes.into_iter().filter_map(job).collect())
    }

    /// Into how many passes this one is best cut, so that no recipient's inserts range over more of the key's
    /// index than its cache holds.
    async fn stripes_of(&self, pass: &[Move]) -> Result<i64> {
        let (Measurements { picture, sizes, .. }, mut incoming) = (&self.measurements, BTreeMap::new());
        for one in pass {
            let route = (picture.pieces[one.piece].shard, one.to);
            *incoming.entry(route).or_default() += sizes[one.piece].map_or(0, |size| size.documents);
        }
        let mut stripes = 1;
        for (&(from, to), &documents) in incoming.iter().filter(|(_, documents)| **documents > STRIPE_MIN) {
            let entries = stripes::stripe_entries(self.cluster, self.collection, from, to).await?;
            stripes = stripes.max(stripes::parts(documents, entries));
        }
        let all: i64 = sizes.iter().flatten().map(|size| size.documents).sum();
        Ok(if incoming.values().sum::<i64>() * READINGS_MAX >= all * stripes { stripes } else { 1 })
    }

    /// The split and the moves that take load off the hottest shard. Their two shards are added to `busy`.
    pub async fn cooling(&self, table: &Table, memory: &mut Memory, busy: &mut ShardSet) -> Result<Vec<Job>> {
        let (Measurements { picture, ranges, traffic, .. }, collection) =
            (&self.measurements, self.collection);
        let is_current = traffic.samples.last().is_some_and(|last| last.at > ago(Window::PRESENT.least));
        let heat = Heat::new(traffic, ranges)
            .filter(|_| is_current && picture.violation().is_none_or(|reason| reason == Reason::Imbalance));
        let log = async |what, reason: &str| {
            self.cluster.catalog.log_decision(what, collection.namespace(), reason).await
        };
        match heat.and_then(|heat| heat.decide(picture, table, |key| shell::key(&collection.pattern, key))) {
            Some(Decision::Move { cuts, ranges, from, to, reason })
                if !busy.contains(from) && !busy.contains(to) =>
            {
                log("balanceByLoad.move", &reason).await?;
                busy.extend([from, to]);
                memory.futile = None;
                let at: Vec<_> = cuts.iter().map(|key| collection.pattern.bound_doc(key)).collect();
                let cut = (!at.is_empty()).then(|| self.rechunk(Rechunk::Cut { at, is_by_hand: false }));
                let spec = |range| MoveSpec {
                    is_by_balancer: true,
                    reason: Some(reason.clone()),
                    ..MoveSpec::new(collection.record.uuid, collection.bounds(range), to)
                };
                return Ok(cut
                    .into_iter()
                    .chain(
                        ranges.iter().map(|range| (collection.namespace().clone(), Task::Move(spec(range)))),
                    )
                    .collect());
            }
            Some(Decision::Futile(cause, reason)) if memory.futile != Some(cause) => {
                log("balanceByLoad.stay", &reason).await?;
                memory.futile = Some(cause);
            }
            _ => {}
        }
        Ok(Vec::new())
    }

    /// A job that merges chunks or ends a defragmentation, for a collection that needs nothing else.
    pub fn tidying(&self) -> Option<Job> {
        let (Measurements { picture, ranges, .. }, collection) = (&self.measurements, self.collection);
        let may_merge = self.settings.merges
            && collection.record.enable_auto_merge != Some(false)
            && picture.violation().is_none();
        let bounds = |run: std::ops::Range<usize>| {
            collection.bounds(&KeyRange {
                min: ranges[run.start].min.clone(),
                max: ranges[run.end - 1].max.clone(),
            })
        };
        let merges: Vec<_> = picture.merges().into_iter().take(EDITS_MAX).map(bounds).collect();
        if !merges.is_empty() {
            return (may_merge || picture.is_defragmenting).then(|| self.rechunk(Rechunk::Merge(merges)));
        }
        let is_known =
            picture.pieces.iter().all(|piece| piece.bytes.is_some()) && collection.orphaned.is_empty();
        let is_done = picture.is_defragmenting && is_known && picture.defragment().is_none();
        let options = CollectionOptions { defragments: Some(false), ..CollectionOptions::default() };
        is_done.then(|| Setting::Collection { namespace: collection.namespace().clone(), options }.job())
    }

    fn rechunk(&self, edit: Rechunk) -> Job {
        (self.collection.namespace().clone(), Task::Rechunk { uuid: self.collection.record.uuid, edit })
    }
}

/// The reason for a move, as the changelog gives it.
fn explain(reason: Reason) -> &'static str {
    match reason {
        Reason::Draining => "its shard is draining",
        Reason::Zone => "its shard is not in its zone",
        Reason::Defragmenting => "it can merge with its neighbour there",
        Reason::Imbalance => "its shard has more of the collection's bytes",
    }
}

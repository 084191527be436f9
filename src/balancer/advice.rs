//! Turns the policy's decisions for one collection into jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::load::{Cause, Decision, Heat};
use super::policy::{Move, Reason};
use super::sizes::Sizes;
use super::survey::Survey;
use crate::catalog::{Balancing, CollectionOptions, MoveSpec, Rechunk, Setting, Task};
use crate::error::Result;
use crate::fence::Fence;
use crate::jobs::KeyIndex;
use crate::key::{Key, KeyRange};
use crate::observe::traffic::{Window, ago};
use crate::routing::{Collection, Namespace, ShardSet, Table};
use crate::shell;

/// For one catalog transaction.
const EDITS_MAX: usize = 1000;
/// How long a round looks for split points before it acts on those that it has.
const SEARCH_BUDGET: Duration = Duration::from_secs(2);

/// What the balancer keeps of a collection between rounds.
#[derive(Default)]
pub struct Memory {
    pub sizes: Sizes,
    /// The bytes of each jumbo chunk when it was last found indivisible.
    jumbo: BTreeMap<Key, i64>,
    /// Why no move could even its load, as the changelog last said.
    futile: Option<Cause>,
}

pub type Job = (Namespace, Task);

pub struct Advisor<'a> {
    pub fence: &'a Fence,
    pub settings: &'a Balancing,
    pub collection: &'a Collection,
    pub survey: Survey,
}

impl Advisor<'_> {
    /// Cuts at the bounds of zones, and of chunks that have grown too large. One that can't be cut is
    /// marked jumbo, and is tried again each time that it has grown by a chunk size.
    pub async fn splits(&mut self, memory: &mut Memory) -> Result<Vec<Job>> {
        let (collection, limit, began) = (self.collection, self.survey.picture.limit, Instant::now());
        let (mut cuts, mut marks) = (Vec::new(), Vec::new());
        for (index, range) in self.survey.ranges.iter().enumerate() {
            let chunk = collection.chunks.containing(&range.min);
            if chunk.range != *range {
                cuts.push(range.min.clone());
                continue;
            }
            let Some(size) = self.survey.sizes[index].filter(|_| self.settings.splits) else { continue };
            let has_grown = memory.jumbo.get(&range.min).is_none_or(|&old| size.bytes > old + limit);
            let mark = |is_jumbo| Rechunk::Jumbo { bounds: collection.bounds(range), is_jumbo };
            if size.bytes <= limit {
                marks.extend(chunk.marks.is_jumbo.then(|| mark(false)));
            } else if (!chunk.marks.is_jumbo || has_grown)
                && cuts.len() < EDITS_MAX
                && began.elapsed() < SEARCH_BUDGET
            {
                let (key_index, backend) = (
                    KeyIndex::on(self.fence, collection, chunk.shard).await?,
                    self.fence.backend(chunk.shard)?,
                );
                let documents = (i128::from(size.documents) * i128::from(limit / 2) / i128::from(size.bytes))
                    .max(1) as i64;
                let found = key_index
                    .cuts(&backend, range, collection.uuid_on(chunk.shard)?, documents, EDITS_MAX)
                    .await?;
                if found.is_empty() {
                    memory.jumbo.insert(range.min.clone(), size.bytes);
                    marks.extend((!chunk.marks.is_jumbo).then(|| mark(true)));
                }
                self.survey.picture.pieces[index].is_to_split |= !found.is_empty();
                cuts.extend(found);
            }
        }
        let at: Vec<_> = cuts.iter().map(|key| collection.pattern.bound_doc(key)).collect();
        let cut = (!at.is_empty()).then_some(Rechunk::Cut { at, is_by_hand: false });
        Ok(cut.into_iter().chain(marks).map(|edit| self.rechunk(edit)).collect())
    }

    /// Adds their shards to `busy`.
    pub fn moves(&mut self, busy: &mut ShardSet) -> Vec<Job> {
        let (Survey { picture, ranges, .. }, collection, mut jobs) =
            (&mut self.survey, self.collection, Vec::new());
        while let Some(Move { piece, to, reason }) = picture.next_move(busy) {
            let (bytes, bounds) = (picture.pieces[piece].bytes, collection.bounds(&ranges[piece]));
            let reason = Some(explain(reason).to_owned());
            busy.extend([picture.pieces[piece].shard, to]);
            picture.apply(piece, to);
            let spec = MoveSpec {
                is_by_balancer: true,
                bytes,
                reason,
                ..MoveSpec::new(collection.record.uuid, bounds, to)
            };
            jobs.push((collection.namespace().clone(), Task::Move(spec)));
        }
        jobs
    }

    /// A split and the moves that take load off the hottest shard, which are added to `busy`.
    pub async fn cooling(&self, table: &Table, memory: &mut Memory, busy: &mut ShardSet) -> Result<Vec<Job>> {
        let (Survey { picture, ranges, traffic, .. }, collection) = (&self.survey, self.collection);
        let is_current = traffic.samples.last().is_some_and(|last| last.at > ago(Window::PRESENT.least));
        let heat = Heat::new(traffic, ranges)
            .filter(|_| is_current && picture.violation().is_none_or(|reason| reason == Reason::Imbalance));
        let log = async |what, reason: &str| {
            self.fence.catalog.log_decision(what, collection.namespace(), reason).await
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

    /// For a collection with nothing else to do.
    pub fn tidying(&self) -> Option<Job> {
        let (Survey { picture, ranges, .. }, collection) = (&self.survey, self.collection);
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
            picture.pieces.iter().all(|piece| piece.bytes.is_some()) && collection.foreign.is_empty();
        let is_done =
            picture.is_defragmenting && is_known && picture.defragment(&ShardSet::default()).is_none();
        let options = CollectionOptions { defragments: Some(false), ..CollectionOptions::default() };
        is_done.then(|| Setting::Collection { namespace: collection.namespace().clone(), options }.job())
    }

    fn rechunk(&self, edit: Rechunk) -> Job {
        (self.collection.namespace().clone(), Task::Rechunk { uuid: self.collection.record.uuid, edit })
    }
}

/// For the changelog.
fn explain(reason: Reason) -> &'static str {
    match reason {
        Reason::Draining => "its shard is draining",
        Reason::Zone => "its shard is not in its zone",
        Reason::Defragmenting => "it can merge with its neighbour there",
        Reason::Imbalance => "its shard has more of the collection's bytes",
    }
}

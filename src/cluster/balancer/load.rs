//! Which range to move so that the shards' load evens out, or why none would help. No I/O and no clock.

use std::collections::BTreeMap;

use crate::cluster::traffic::evidence::{Load, Trend};
use crate::cluster::traffic::percent;
use crate::cluster::traffic::samples::{Kind, Sample, Traffic, weight_of};
use crate::core::key::{Key, KeyRange};
use crate::core::routing::{ShardId, Table};

use super::policy::Picture;

/// A shard with more than this multiple of its fair share of the load is relieved.
const HOT: f64 = 1.25;
/// Evening the sizes takes no shard above this multiple of its fair share, so that it and balancing by load
/// never undo each other's moves.
const WARM: f64 = 1.1;
const SAMPLES_MIN: f64 = 200.0;
/// A load of fewer statements per second than this isn't worth a move.
const RATE_MIN: f64 = 5.0;
/// The least that a move must take off the hot shard, as a fraction of a shard's fair share.
const GAIN_MIN: f64 = 0.1;
const SPAN_MIN_MS: i64 = 5000;
const PIECES_MAX: usize = 16;

/// A collection's load, laid over the pieces of a [`Picture`].
pub struct Heat<'a> {
    traffic: &'a Traffic,
    ranges: &'a [KeyRange],
    load: Load<'a>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Cut at these keys, and move the ranges.
    Move { cuts: Vec<Key>, ranges: Vec<KeyRange>, from: ShardId, to: ShardId, reason: String },
    /// The load is uneven for this kind of cause, which the text explains.
    Futile(Cause, String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    RisingKey,
    HotValue,
    NoRange,
}

/// A sampled key, its share of the load, and the index of its piece.
type Spot<'a> = (&'a Key, f64, usize);

impl<'a> Heat<'a> {
    /// Returns `None` if there is too little traffic to judge by.
    pub fn new(traffic: &'a Traffic, ranges: &'a [KeyRange]) -> Option<Self> {
        let load = Load::of(&traffic.samples);
        (load.worth >= SAMPLES_MIN && load.total / traffic.seconds.max(1.0) >= RATE_MIN).then_some(Heat {
            traffic,
            ranges,
            load,
        })
    }

    /// Keeps the evening of sizes from moving a busy piece to a shard that it would make hot.
    pub fn restrain(&self, picture: &mut Picture) {
        let (shards, mut pieces) = (self.by_shard(picture), BTreeMap::<usize, f64>::new());
        self.spots().for_each(|(_, share, piece)| *pieces.entry(piece).or_default() += share);
        for (piece, share) in pieces {
            let too_busy = shards.iter().filter(|(_, own)| **own + share > WARM / shards.len() as f64);
            picture.pieces[piece].too_hot_for = too_busy.map(|(shard, _)| *shard).collect();
        }
    }

    /// Returns `None` if the load is even enough, or is changing. `show` formats a key for the explanation.
    pub fn decide(
        &self,
        picture: &Picture,
        table: &Table,
        show: impl Fn(&Key) -> String,
    ) -> Option<Decision> {
        let mut shards = Vec::from_iter(self.by_shard(picture));
        shards.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (fair, (from, share)) = (1.0 / shards.len() as f64, shards.pop()?);
        if share < (fair * HOT).max(fair + self.load.noise(fair)) {
            return None;
        }
        let has = format!("{} has {} of the load", table.shard_name(from), percent(share));
        let own = || {
            self.traffic.samples.iter().filter(|sample| {
                sample.key.as_ref().is_some_and(|key| picture.pieces[self.piece_at(key)].shard == from)
            })
        };
        if !self.has_lasted(own(), share) {
            return None;
        }
        let inserts =
            own().filter(|sample| sample.kind == Kind::Insert).map(|sample| sample.weight).sum::<f64>()
                / self.load.total;
        // Heat that follows new documents would be somewhere else after the move.
        if Trend::of_keys(own()).is_steady()
            || (Trend::of_inserts(&self.traffic.samples).is_steady() && share - inserts < fair * HOT)
        {
            return Some(Decision::Futile(
                Cause::RisingKey,
                format!(
                    "{has}, since the key rises or falls with time; no move can help, but resharding can"
                ),
            ));
        }
        if let Some((key, share)) = self
            .load
            .hottest_key()
            .filter(|(key, share)| *share >= fair * HOT && picture.pieces[self.piece_at(key)].shard == from)
        {
            return Some(Decision::Futile(
                Cause::HotValue,
                format!("{has}, and the one value {} has {}; no move can help", show(key), percent(share)),
            ));
        }
        let spots: Vec<Spot> = self.spots().collect();
        for (to, other) in shards {
            let amount = (share - fair).min(fair - other);
            let Some((run, moved)) = best_run(picture, &spots, (from, to), amount, share - other)
                .filter(|(_, moved)| moved.min(share - other - moved) >= fair * GAIN_MIN)
            else {
                continue;
            };
            let (cuts, ranges) = self.bounds(&spots, run);
            let (first, last, name) =
                (show(&ranges[0].min), show(&ranges[ranges.len() - 1].max), table.shard_name(to));
            let reason = format!(
                "{has}, and {name} {}; the keys from {first} to {last} have {}",
                percent(other),
                percent(moved)
            );
            return Some(Decision::Move { cuts, ranges, from, to, reason });
        }
        Some(Decision::Futile(
            Cause::NoRange,
            format!(
                "{has}, but none of its busy ranges may go to a cooler shard now; zones or pending range deletions keep them in place"
            ),
        ))
    }

    /// Whether the later half of the time gives these samples the same share as the whole. A burst, such as an
    /// import, makes heat that is gone before a move ends, and hides what kind of heat there is.
    fn has_lasted(&self, own: impl Iterator<Item = &'a Sample>, share: f64) -> bool {
        let (all, time) = (&self.traffic.samples, |sample: &Sample| sample.at.timestamp_millis());
        let (first, last) = (all.first().map_or(0, time), all.last().map_or(0, time));
        let is_late = |sample: &&Sample| time(sample) >= first.midpoint(last);
        let late = Load::of(all.iter().filter(is_late));
        let late_share = weight_of(own.filter(is_late)) / late.total;
        last - first >= SPAN_MIN_MS
            && late.worth >= SAMPLES_MIN / 4.0
            && (late_share - share).abs() <= late.noise(0.5)
    }

    /// The cuts and the ranges for moving a run. Its first and last piece are cut only where some of their
    /// load stays behind.
    fn bounds(&self, spots: &[Spot], run: std::ops::Range<usize>) -> (Vec<Key>, Vec<KeyRange>) {
        let (first, last) = (spots[run.start].2, spots[run.end - 1].2);
        let (mut ranges, mut cuts) = (self.ranges[first..=last].to_vec(), Vec::new());
        if run.start > 0 && spots[run.start - 1].2 == first {
            ranges[0].min = spots[run.start].0.clone();
            cuts.push(ranges[0].min.clone());
        }
        if let Some((next, ..)) = spots.get(run.end).filter(|next| next.2 == last && !next.0.is_max()) {
            ranges[last - first].max = (*next).clone();
            cuts.push((*next).clone());
        }
        (cuts, ranges)
    }

    fn spots(&self) -> impl Iterator<Item = Spot<'a>> {
        self.load.keys.iter().map(|(key, weight)| (*key, weight / self.load.total, self.piece_at(key)))
    }

    fn piece_at(&self, key: &Key) -> usize {
        self.ranges[1..].partition_point(|range| range.min <= *key)
    }

    /// The share of the load on each shard that isn't draining.
    fn by_shard(&self, picture: &Picture) -> BTreeMap<ShardId, f64> {
        let open = picture.shards.iter().filter(|(shard, _)| !shard.draining);
        let mut shares: BTreeMap<_, _> = open.map(|(shard, _)| (shard.number, 0.0)).collect();
        for (_, share, piece) in self.spots() {
            shares.entry(picture.pieces[piece].shard).and_modify(|own| *own += share);
        }
        shares
    }
}

/// The neighbouring spots whose share is nearest to `amount` and below `gap`, among those that may move together.
fn best_run(
    picture: &Picture,
    spots: &[Spot],
    (from, to): (ShardId, ShardId),
    amount: f64,
    gap: f64,
) -> Option<(std::ops::Range<usize>, f64)> {
    let may_go = |piece: usize| picture.may_take(piece, from, to);
    let (mut start, mut sum, mut best) = (0, 0.0, None);
    for (end, &(key, share, piece)) in spots.iter().enumerate() {
        if !may_go(piece) || key.is_max() {
            (start, sum) = (end + 1, 0.0);
            continue;
        }
        if start < end && (piece - spots[end - 1].2 > PIECES_MAX || !(spots[end - 1].2..piece).all(may_go)) {
            (start, sum) = (end, 0.0);
        }
        sum += share;
        while start < end && (sum - spots[start].1 / 2.0 > amount || piece - spots[start].2 >= PIECES_MAX) {
            (sum, start) = (sum - spots[start].1, start + 1);
        }
        // Among runs that are about equally good, prefer the one that needs the fewest cuts.
        let cuts = [start.wrapping_sub(1), end + 1].into_iter().zip([spots[start].2, piece]);
        let cuts =
            cuts.filter(|(beside, piece)| spots.get(*beside).is_some_and(|spot| spot.2 == *piece)).count();
        let miss = (sum - amount).abs() + cuts as f64 * amount / 20.0;
        if sum < gap && best.as_ref().is_none_or(|(least, _, _)| miss < *least) {
            best = Some((miss, start..end + 1, sum));
        }
    }
    best.map(|(_, run, sum)| (run, sum))
}

#[cfg(test)]
mod tests;

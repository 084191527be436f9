//! Which chunks of one collection to split, merge and move. No I/O, no clock and no keys.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::core::routing::records::ShardRecord;
use crate::core::routing::{ShardId, ShardSet};

/// By how many chunk sizes two shards must differ for evening to start.
pub const START_GAP: i64 = 3;
/// A forecast cuts a chunk into no more pieces than this.
const FORECAST_PIECES_MAX: i64 = 500;

#[derive(Clone, Debug)]
pub struct Picture {
    /// The chunk size, in bytes.
    pub limit: i64,
    /// Every shard, with the bytes that it owns.
    pub shards: Vec<(ShardRecord, i64)>,
    /// The collection's pieces, in key order.
    pub pieces: Vec<Piece>,
    /// Evening has started, and goes on until the shards are within one chunk size.
    pub is_evening: bool,
    pub is_defragmenting: bool,
    pub moves_jumbo: bool,
}

/// A chunk, or its part on one side of a zone's bound.
#[derive(Clone, Debug)]
pub struct Piece {
    pub shard: ShardId,
    /// The size, or `None` until it has been measured.
    pub bytes: Option<i64>,
    pub zone: Option<String>,
    /// Neighbours with the same `span` have no zone boundary between them.
    pub span: usize,
    pub is_jumbo: bool,
    /// Whether a user has recently chosen its bounds, which protects it from merges.
    pub is_kept: bool,
    pub is_to_split: bool,
    pub is_moving: bool,
    /// The shards that can't take this piece just now.
    pub barred: ShardSet,
    /// The shards that this piece's load would make hot. Only the evening of sizes avoids them.
    pub too_hot_for: ShardSet,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub piece: usize,
    pub to: ShardId,
    pub reason: Reason,
}

/// Why a chunk moves, the most urgent reason first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Draining,
    Zone,
    Defragmenting,
    Imbalance,
}

impl Picture {
    /// The most urgent reason to move a chunk, even if no move is possible right now.
    pub fn violation(&self) -> Option<Reason> {
        let misplaced = || self.pieces.iter().filter_map(|piece| self.misplacement(piece));
        let may_help =
            |piece: &Piece, gap| piece.is_to_split || piece.bytes.is_none() || self.narrows(piece, gap);
        let has_help = |&(from, to, gap): &(ShardId, ShardId, i64)| {
            self.candidates(from, to).any(|(_, piece)| may_help(piece, gap))
        };
        misplaced()
            .min_by_key(|reason| *reason != Reason::Draining)
            .or(self.is_defragmenting.then_some(Reason::Defragmenting))
            .or_else(|| self.gaps().iter().any(has_help).then_some(Reason::Imbalance))
    }

    /// The next move. Pass it to [`Picture::apply`] before asking for another.
    pub fn next_move(&self) -> Option<Move> {
        match self.violation()? {
            Reason::Draining | Reason::Zone => self.place(),
            Reason::Defragmenting => self.defragment(),
            Reason::Imbalance => self.even(),
        }
    }

    pub fn apply(&mut self, piece: usize, to: ShardId) {
        let piece = &mut self.pieces[piece];
        for (shard, bytes) in &mut self.shards {
            *bytes += piece.bytes.unwrap_or(0)
                * (i64::from(shard.number == to) - i64::from(shard.number == piece.shard));
        }
        (piece.shard, piece.is_moving) = (to, true);
    }

    /// Whether the piece is on `from`, and nothing keeps it from moving to `to`.
    pub fn may_take(&self, piece: usize, from: ShardId, to: ShardId) -> bool {
        let (piece, mut shards) = (&self.pieces[piece], self.shards.iter());
        let is_taken = shards.any(|(shard, _)| shard.number == to && shard.takes(piece.zone.as_deref()));
        piece.shard == from
            && is_taken
            && piece.is_free()
            && !piece.barred.contains(to)
            && (self.moves_jumbo || !piece.is_jumbo)
    }

    /// The runs of neighbours to merge, each at most half the chunk size. Defragmenting fills whole chunks
    /// instead, and also merges across bounds that a user chose.
    pub fn merges(&self) -> Vec<Range<usize>> {
        let limit = if self.is_defragmenting { self.limit } else { self.limit / 2 };
        let size = |piece: &Piece| {
            let is_free = !(piece.is_jumbo || piece.is_moving || piece.is_to_split);
            piece.bytes.filter(|_| is_free && (self.is_defragmenting || !piece.is_kept))
        };
        let (mut runs, mut total): (Vec<Range<usize>>, Option<i64>) = (Vec::new(), None);
        for (index, piece) in self.pieces.iter().enumerate() {
            let joined = total.zip(size(piece)).map(|(a, b)| a + b).filter(|&sum| sum <= limit);
            match (runs.last_mut(), joined) {
                (Some(run), Some(_))
                    if (self.pieces[run.start].shard, self.pieces[run.start].span)
                        == (piece.shard, piece.span) =>
                {
                    (run.end, total) = (index + 1, joined);
                }
                _ => {
                    runs.push(index..index + 1);
                    total = size(piece);
                }
            }
        }
        runs.retain(|run| run.len() > 1);
        runs
    }

    /// The bytes that would go from shard to shard, if nothing were written meanwhile.
    pub fn forecast(mut self) -> BTreeMap<(ShardId, ShardId), i64> {
        self.guess_unmeasured();
        let split = |piece: &Piece| {
            let bytes = piece.bytes.unwrap_or(0);
            let count = if piece.is_jumbo || bytes <= self.limit {
                1
            } else {
                (bytes * 2 / self.limit).min(FORECAST_PIECES_MAX)
            };
            let part = Piece {
                bytes: Some(bytes / count),
                is_to_split: false,
                is_moving: false,
                barred: ShardSet::default(),
                ..piece.clone()
            };
            std::iter::repeat_n(part, count as usize)
        };
        (self.pieces, self.is_defragmenting) = (self.pieces.iter().flat_map(split).collect(), false);
        let mut flows = BTreeMap::new();
        while let Some(Move { piece, to, reason }) = self.next_move() {
            *flows.entry((self.pieces[piece].shard, to)).or_default() +=
                self.pieces[piece].bytes.unwrap_or(0);
            self.apply(piece, to);
            self.pieces[piece].is_moving = false;
            self.is_evening |= reason == Reason::Imbalance;
        }
        flows
    }

    /// Gives each unmeasured piece an equal part of its shard's bytes that the measured pieces don't explain.
    pub(super) fn guess_unmeasured(&mut self) {
        for (shard, bytes) in &self.shards {
            let own = || self.pieces.iter().filter(|piece| piece.shard == shard.number);
            let rest = (bytes - own().filter_map(|piece| piece.bytes).sum::<i64>()).max(0);
            let share = rest.checked_div(own().filter(|piece| piece.bytes.is_none()).count() as i64);
            let own = self.pieces.iter_mut().filter(|piece| piece.shard == shard.number);
            own.for_each(|piece| piece.bytes = piece.bytes.or(share));
        }
    }

    fn misplacement(&self, piece: &Piece) -> Option<Reason> {
        let (shard, _) = self.shards.iter().find(|(shard, _)| shard.number == piece.shard)?;
        let reason = if shard.draining { Reason::Draining } else { Reason::Zone };
        (!shard.takes(piece.zone.as_deref())).then_some(reason)
    }

    /// Moves a chunk off a draining shard, or into its zone. It goes to the emptiest shard that takes it, or
    /// to a nearly as empty one that has a neighbouring chunk, since fewer runs make cheaper ownership
    /// filters.
    fn place(&self) -> Option<Move> {
        let free = self.pieces.iter().enumerate().filter(|(_, piece)| piece.is_free());
        free.filter_map(|(index, piece)| Some((index, piece, self.misplacement(piece)?))).find_map(
            |(index, piece, reason)| {
                let takers = self.shards.iter().filter(|(shard, _)| {
                    shard.takes(piece.zone.as_deref()) && !piece.barred.contains(shard.number)
                });
                let least = takers.clone().map(|(_, bytes)| *bytes).min()?;
                let near = takers.filter(|(_, bytes)| {
                    *bytes + piece.bytes.unwrap_or(0) <= least + self.limit || *bytes == least
                });
                let (to, _) =
                    near.min_by_key(|(shard, bytes)| (!self.touches(index, shard.number), *bytes))?;
                Some(Move { piece: index, to: to.number, reason })
            },
        )
    }

    /// A small chunk goes to a neighbour on another shard that it can merge with.
    pub fn defragment(&self) -> Option<Move> {
        if self.pieces.iter().any(|piece| piece.is_moving) || !self.merges().is_empty() {
            return None;
        }
        (1..self.pieces.len()).flat_map(|index| [(index - 1, index), (index, index - 1)]).find_map(
            |(index, other)| {
                let (piece, other) = (&self.pieces[index], &self.pieces[other]);
                let (own, theirs) = (piece.bytes?, other.bytes?);
                let fits = own <= theirs.min(self.limit / 4)
                    && own + theirs <= self.limit
                    && piece.span == other.span;
                let is_free = [piece, other].iter().all(|piece| piece.is_free() && !piece.is_jumbo);
                let found = Move { piece: index, to: other.shard, reason: Reason::Defragmenting };
                (fits && is_free && piece.shard != other.shard && !piece.barred.contains(other.shard))
                    .then_some(found)
            },
        )
    }

    /// Picks a move from the fullest shard to the emptiest. While a split or a measurement may yet give that
    /// pair a better move, another pair may only move a chunk that would have to move anyway.
    fn even(&self) -> Option<Move> {
        let open = || self.shards.iter().filter(|(shard, _)| !shard.draining).map(|(_, bytes)| *bytes);
        let (mean, mut is_first) = (open().sum::<i64>() / open().count().max(1) as i64, true);
        for (from, to, gap) in self.gaps() {
            let Some(piece) = self.best_piece(from, to, gap) else {
                // What is about to be split, or hasn't been measured, may be the better move.
                is_first &=
                    !self.candidates(from, to).any(|(_, piece)| piece.is_to_split || piece.bytes.is_none());
                continue;
            };
            let bytes = self.pieces[piece].bytes.unwrap_or(0);
            if is_first || (self.bytes_on(from) - bytes >= mean && self.bytes_on(to) + bytes <= mean) {
                return Some(Move { piece, to, reason: Reason::Imbalance });
            }
        }
        None
    }

    /// Picks the largest piece that leaves the donor the fuller shard, or else the smallest piece. Among
    /// pieces of about that size it prefers one beside the recipient's own, since fewer runs make cheaper
    /// ownership filters, and then one from which a new run has the most room to grow.
    fn best_piece(&self, from: ShardId, to: ShardId, gap: i64) -> Option<usize> {
        let usable = self
            .candidates(from, to)
            .filter(|(_, piece)| piece.is_free() && !piece.barred.contains(to) && self.narrows(piece, gap));
        let sizes = usable.map(|(index, piece)| (index, piece.bytes.unwrap_or(0)));
        let fitting = sizes.clone().filter(|(_, bytes)| *bytes <= gap / 2);
        let Some(largest) = fitting.clone().map(|(_, bytes)| bytes).max() else {
            return sizes.min_by_key(|(_, bytes)| *bytes).map(|(index, _)| index);
        };
        let large = fitting.filter(|(_, bytes)| *bytes >= largest / 2).map(|(index, _)| index);
        large.clone().find(|&index| self.touches(index, to)).or_else(|| {
            let others = Vec::from_iter((0..self.pieces.len()).filter(|&at| self.pieces[at].shard != from));
            let room = |index: usize| {
                let after = others.partition_point(|&at| at < index);
                let nearest = [after.wrapping_sub(1), after].into_iter().filter_map(|at| others.get(at));
                nearest.map(|at| at.abs_diff(index)).min().unwrap_or(usize::MAX)
            };
            large.min_by_key(|&index| Reverse(room(index)))
        })
    }

    fn touches(&self, piece: usize, shard: ShardId) -> bool {
        [piece.wrapping_sub(1), piece + 1]
            .iter()
            .any(|&at| self.pieces.get(at).is_some_and(|other| other.shard == shard))
    }

    fn narrows(&self, piece: &Piece, gap: i64) -> bool {
        (self.moves_jumbo || !piece.is_jumbo) && piece.bytes.is_some_and(|bytes| 0 < bytes && bytes < gap)
    }

    fn candidates(&self, from: ShardId, to: ShardId) -> impl Iterator<Item = (usize, &Piece)> + Clone {
        let taker = self.shards.iter().map(|(shard, _)| shard).find(|shard| shard.number == to);
        let is_taken = move |piece: &Piece| taker.is_some_and(|taker| taker.takes(piece.zone.as_deref()));
        self.pieces.iter().enumerate().filter(move |(_, piece)| {
            piece.shard == from && is_taken(piece) && !piece.too_hot_for.contains(to)
        })
    }

    /// The pairs of shards that differ too much, the widest first.
    fn gaps(&self) -> Vec<(ShardId, ShardId, i64)> {
        let least = if self.is_evening { self.limit + 1 } else { self.limit * START_GAP };
        let pairs = self
            .shards
            .iter()
            .flat_map(|from| self.shards.iter().map(move |to| (from.0.number, to.0.number, from.1 - to.1)));
        let mut gaps: Vec<_> = pairs.filter(|(_, _, gap)| *gap >= least).collect();
        gaps.sort_by_key(|(_, _, gap)| Reverse(*gap));
        gaps
    }

    fn bytes_on(&self, id: ShardId) -> i64 {
        self.shards.iter().find(|(shard, _)| shard.number == id).map_or(0, |(_, bytes)| *bytes)
    }
}

impl Piece {
    pub fn new(shard: ShardId, bytes: Option<i64>) -> Self {
        Piece {
            shard,
            bytes,
            zone: None,
            span: 0,
            is_jumbo: false,
            is_kept: false,
            is_to_split: false,
            is_moving: false,
            barred: ShardSet::default(),
            too_hot_for: ShardSet::default(),
        }
    }

    fn is_free(&self) -> bool {
        !self.is_moving && !self.is_to_split
    }
}

impl Reason {
    /// The name that `balancerCollectionStatus` gives this reason.
    pub fn name(self) -> &'static str {
        match self {
            Reason::Draining => "draining",
            Reason::Zone => "zoneViolation",
            Reason::Defragmenting => "defragmentingChunks",
            Reason::Imbalance => "chunksImbalance",
        }
    }
}

#[cfg(test)]
mod tests;

//! Groups the policy's moves into passes: all that one donor has to give, copied in one reading. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::policy::{Move, Picture, Reason};
use crate::core::routing::{ShardId, ShardSet};

/// The most moves that are planned at a time.
const HORIZON: usize = 2048;
/// This many measured chunks are enough to plan from.
const MEASURED_ENOUGH: usize = 1024;

/// The most that one pass may move. A pass always takes at least one chunk.
#[derive(Clone, Copy)]
pub struct Limit {
    pub chunks: usize,
    pub bytes: i64,
}

impl Picture {
    /// Plans passes between shards that aren't in `busy`, and adds their shards to it. No two share a shard.
    pub fn passes(&self, busy: &mut ShardSet, limit: Limit) -> Vec<Vec<Move>> {
        let (plan, mut passes) = (self.clone().plan(), Vec::new());
        let donor = |one: &Move| self.pieces[one.piece].shard;
        let recipients = plan.iter().map(|one| one.to).collect::<ShardSet>().len();
        // A donor that took every recipient would keep the other donors waiting.
        let fair_share = recipients.div_ceil(plan.iter().map(donor).collect::<ShardSet>().len().max(1));
        for from in plan.iter().map(donor) {
            if busy.contains(from) {
                continue;
            }
            let own = plan.iter().filter(|one| donor(one) == from && !busy.contains(one.to));
            let mut counts: BTreeMap<ShardId, usize> = BTreeMap::new();
            own.clone().for_each(|one| *counts.entry(one.to).or_default() += 1);
            let mut takers = Vec::from_iter(counts.keys().copied());
            takers.sort_by_key(|to| Reverse(counts[to]));
            takers.truncate(fair_share);
            let mut bytes = 0;
            let fitting =
                own.filter(|one| takers.contains(&one.to)).take(limit.chunks.max(1)).take_while(|one| {
                    let has_room = bytes < limit.bytes.max(1);
                    bytes += self.pieces[one.piece].bytes.unwrap_or(0);
                    has_room
                });
            let pass = Vec::from_iter(fitting.copied());
            busy.extend(pass.iter().flat_map(|one| [from, one.to]));
            passes.extend((!pass.is_empty()).then_some(pass));
        }
        passes
    }

    /// Whether so much is yet to be measured that a pass now would leave most of the work for another.
    pub fn is_unmeasured(&self) -> bool {
        let measured = self.pieces.iter().filter(|piece| piece.bytes.is_some()).count();
        measured < MEASURED_ENOUGH && measured * 8 < self.pieces.len() * 7
    }

    /// Whether so much is about to be split that a pass now would leave much of the work for another.
    pub fn is_unsplit(&self) -> bool {
        let splitting = self.pieces.iter().filter(|piece| piece.is_to_split).filter_map(|piece| piece.bytes);
        splitting.sum::<i64>() * 4 > self.shards.iter().map(|(_, bytes)| bytes).sum()
    }

    /// The moves that would mend the most urgent kind of violation, in the policy's order.
    fn plan(mut self) -> Vec<Move> {
        let mut plan: Vec<Move> = Vec::new();
        // These chunks move whatever their size, and mustn't all look light enough for one shard.
        if matches!(self.violation(), Some(Reason::Draining | Reason::Zone)) {
            self.guess_unmeasured();
        }
        while plan.len() < HORIZON
            && let Some(next) = self.next_move()
            && plan.first().is_none_or(|first| first.reason.is_placing() == next.reason.is_placing())
        {
            self.apply(next.piece, next.to);
            plan.push(next);
        }
        plan
    }
}

impl Reason {
    fn is_placing(self) -> bool {
        matches!(self, Reason::Draining | Reason::Zone)
    }
}

//! What a proxy knows of the unfinished commits on one shard, and so which writes may go there.
//!
//! A transaction's locks keep other writes off its documents until it commits. If the shard loses the
//! transaction after its commit was decided, nothing does until a redo has written them. So a proxy reads the
//! shard's ledger every second, which is a *sweep*, and keeps writes from the collections of an intent that may
//! have lost its locks: one from an earlier election term, or one that has been open for [`BLOCKS_AFTER`].

use std::collections::BTreeMap;
use std::time::Duration;

use super::ledger::{Decision, Intent, Ledger, Overwrite};
use crate::core::wire::Timestamp;
use crate::support::clock::Moment;

/// Every proxy holds back the writes to an intent's collections once it is this old, or else has stopped writing.
pub const BLOCKS_AFTER: Duration = Duration::from_secs(5);
/// For this long, a sweep that found a shard unused shows that no commit with an intent there has been decided.
/// Every proxy of a cluster must agree on it.
pub const UNUSED_FOR: Duration = Duration::from_millis(1500);
/// A commit may take this long, before other proxies take its own for dead.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct Doubts {
    term: i64,
    /// When the last sweep began, unless it was the first to see this term.
    swept: Option<Moment>,
    /// Until then every write may go, as far as the last sweep tells.
    quiet_until: Moment,
    /// Rises with each sweep that ends after a time in which some write had to wait.
    disturbances: u64,
    time: Option<Timestamp>,
    open: Vec<Doubt>,
    /// When each record that only awaits its removal was first seen, by its commit's id.
    leftovers: BTreeMap<String, Moment>,
    decisions: Vec<Decision>,
    pub overwrites: Vec<Overwrite>,
    pub is_used: bool,
}

#[derive(Clone)]
struct Doubt {
    intent: Intent,
    seen: Moment,
    blocks_from: Moment,
}

/// What was known when a write went out.
#[derive(Clone, Copy)]
pub struct Ticket {
    disturbances: u64,
    time: Option<Timestamp>,
}

/// Why a write has to wait.
pub enum Obstacle<'a> {
    /// No recent sweep was in the member's term.
    Unswept,
    Commit(&'a Intent),
}

impl Doubts {
    /// The state after a sweep that began at `asked`.
    pub fn after(&self, ledger: Ledger, asked: Moment, now: Moment) -> Doubts {
        let is_same_term = ledger.term == self.term;
        let doubt = |intent: Intent| {
            let known = self.open.iter().find(|doubt| doubt.intent.id == intent.id);
            // An intent that the last sweep didn't show is younger than that sweep.
            let first = self.swept.map_or(Moment::default(), |swept| swept + BLOCKS_AFTER);
            let (seen, blocks_from) = known.map_or((now, first), |known| (known.seen, known.blocks_from));
            let blocks_from = if intent.term == ledger.term { blocks_from } else { Moment::default() };
            Doubt { intent, seen, blocks_from }
        };
        let done = ledger.marked.into_iter().map(|intent| intent.id);
        let done =
            done.chain(ledger.decisions.iter().map(|decision| decision.id.clone())).chain(ledger.strays);
        let leftovers = done.map(|id| (self.leftovers.get(&id).copied().unwrap_or(now), id));
        let open = Vec::from_iter(ledger.open.into_iter().map(doubt));
        // A reply's term is from after the read, so it proves nothing unless an earlier reply had it too.
        let swept = is_same_term.then_some(asked);
        let fresh_until = swept.map_or(Moment::default(), |swept| swept + BLOCKS_AFTER);
        Doubts {
            term: ledger.term,
            swept,
            quiet_until: open.iter().map(|doubt| doubt.blocks_from).fold(fresh_until, Moment::min),
            disturbances: self.disturbances + u64::from(!is_same_term || now >= self.quiet_until),
            time: ledger.time,
            open,
            leftovers: leftovers.map(|(seen, id)| (id, seen)).collect(),
            decisions: ledger.decisions,
            overwrites: ledger.overwrites,
            is_used: ledger.is_used,
        }
    }

    /// The state after a sign that the shard may have aborted its transactions without an election.
    pub fn shaken(&self) -> Doubts {
        let open = self.open.iter().map(|doubt| Doubt { blocks_from: Moment::default(), ..doubt.clone() });
        Doubts { swept: None, quiet_until: Moment::default(), open: open.collect(), ..self.clone() }
    }

    pub fn is_quiet(&self, now: Moment) -> bool {
        now < self.quiet_until
    }

    pub fn is_swept(&self) -> bool {
        self.swept.is_some()
    }

    /// Whether a recent sweep that began at `since` or later has found the shard unused.
    pub fn is_unused(&self, since: Moment, now: Moment) -> bool {
        !self.is_used && self.swept.is_some_and(|swept| since <= swept && now < swept + UNUSED_FOR)
    }

    /// Lets a write go to a member that is the primary of `term`. `touches` says if it concerns an intent.
    pub fn permit(
        &self,
        term: i64,
        now: Moment,
        touches: impl Fn(&Intent) -> bool,
    ) -> Result<Ticket, Obstacle<'_>> {
        // A primary of an earlier term has no majority, so nothing that it writes lasts.
        if term > self.term {
            return Err(Obstacle::Unswept);
        }
        if !self.is_quiet(now) {
            self.swept.filter(|swept| now < *swept + BLOCKS_AFTER).ok_or(Obstacle::Unswept)?;
            if let Some(doubt) =
                self.open.iter().find(|doubt| doubt.blocks_from <= now && touches(&doubt.intent))
            {
                return Err(Obstacle::Commit(&doubt.intent));
            }
        }
        Ok(Ticket { disturbances: self.disturbances, time: self.time })
    }

    /// Whether no write has had to wait since this ticket was given, so that no redo can undo its write.
    pub fn honours(&self, ticket: Ticket, term: i64, now: Moment) -> bool {
        term <= self.term && self.is_quiet(now) && ticket.disturbances == self.disturbances
    }

    /// Whether a redo may have undone the write that went out under this ticket.
    pub fn may_have_undone(&self, ticket: Ticket) -> bool {
        self.overwrites.iter().any(|own| Some(own.until) > ticket.time)
    }

    /// The intents that their own proxies should have finished, or can't, with the time for which each is known.
    pub fn overdue(&self, now: Moment) -> impl Iterator<Item = (&Intent, Duration)> {
        let open = self.open.iter().map(move |doubt| (&doubt.intent, now.since(doubt.seen)));
        open.filter(|(intent, age)| intent.term != self.term || *age >= PATIENCE)
    }

    /// The decisions that should have gone by now, with the time for which each is known.
    pub fn overdue_decisions(&self, now: Moment) -> impl Iterator<Item = (&Decision, Duration)> {
        let aged = self
            .decisions
            .iter()
            .filter_map(move |own| Some((own, now.since(*self.leftovers.get(&own.id)?))));
        aged.filter(|(_, age)| *age >= PATIENCE)
    }

    /// Whether the proxy of this commit should have removed its records by now.
    pub fn is_abandoned(&self, id: &str, now: Moment) -> bool {
        self.leftovers.get(id).is_some_and(|seen| now.since(*seen) >= PATIENCE)
    }

    pub fn has_abandoned(&self, now: Moment) -> bool {
        self.leftovers.keys().any(|id| self.is_abandoned(id, now))
    }

    pub fn time(&self) -> Option<Timestamp> {
        self.time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_sweep_under_the_present_lease_shows_a_shard_to_be_unused() {
        let at = |ms| Moment::default() + Duration::from_millis(ms);
        let swept =
            |is_used| Doubts::default().after(Ledger { is_used, ..Ledger::default() }, at(1000), at(1400));
        assert!(swept(false).is_unused(at(900), at(2400)));
        assert!(!swept(false).is_unused(at(900), at(1000) + UNUSED_FOR));
        assert!(!swept(false).is_unused(at(1100), at(1500)));
        assert!(!swept(true).is_unused(at(900), at(1500)));
        assert!(!Doubts::default().is_unused(at(0), at(0)));
    }
}

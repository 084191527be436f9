//! Sweeps a shard's ledger, and makes writes and barriers wait for the commits that are in their way.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::access::{LedgerView, ShardAccess};
use super::doubts::{Doubts, Obstacle, Ticket};
use super::ledger::Intent;
use super::{LeasedShard, Pin};
use crate::cluster::backend::Lane;
use crate::core::error::{Code, Error, Result};
use crate::support::clock::Clock;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// While writes wait, sweeps follow each other this closely at first.
const HURRIED_PERIOD: Duration = Duration::from_millis(10);
const HURRIED_PERIOD_MAX: Duration = Duration::from_millis(200);
const POLL_PAUSE_MIN: Duration = Duration::from_millis(1);

/// One proxy's view of one shard's ledger.
#[derive(Default)]
pub struct Sweeps {
    doubts: ArcSwap<Doubts>,
    changed: watch::Sender<()>,
    wanted: Notify,
    shaken: Notify,
    /// The `_id`s of this proxy's own records that are no longer needed.
    pub spent: Mutex<Vec<String>>,
}

impl Sweeps {
    pub fn doubts(&self) -> Guard<Arc<Doubts>> {
        self.doubts.load()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Has the next sweep begin at once.
    pub fn hurry(&self) {
        self.wanted.notify_one();
    }

    /// Call this when the shard has interrupted a write for a change of state. A step-down that fails aborts
    /// all transactions and keeps the term, so the write's retry must wait for every open intent.
    pub fn shake(&self) {
        self.doubts.rcu(|doubts| doubts.shaken());
        self.shaken.notify_one();
    }
}

impl<S: ShardAccess> LeasedShard<S> {
    /// Runs for as long as it is polled.
    pub(super) async fn keep_sweeping(&self) {
        let (sweeps, clock, mut hurried) = (&self.sweeps, self.clock(), HURRIED_PERIOD);
        loop {
            let (asked, before) = (clock.now(), sweeps.doubts.load_full());
            let pause = match Lane::Barrier.carry(self.read_ledger(LedgerView::Local)).await {
                Ok(ledger) => {
                    let after = Arc::new(before.after(ledger, asked, clock.now()));
                    // A sweep that began before the state was shaken doesn't count.
                    sweeps.doubts.compare_and_swap(&before, after);
                    sweeps.changed.send_replace(());
                    match sweeps.doubts() {
                        doubts if doubts.is_quiet(clock.now()) => SWEEP_PERIOD,
                        doubts if doubts.is_swept() => hurried,
                        _ => continue,
                    }
                }
                Err(_) => hurried,
            };
            hurried =
                if pause == SWEEP_PERIOD { HURRIED_PERIOD } else { HURRIED_PERIOD_MAX.min(hurried * 2) };
            let woken = async {
                tokio::select! {
                    biased;
                    () = sweeps.shaken.notified() => {}
                    () = sweeps.wanted.notified() => {}
                }
            };
            clock.timeout(pause, woken).await;
        }
    }

    /// How the names of all this proxy's registrations begin.
    pub fn name_prefix(&self) -> String {
        self.lease.load().name_prefix()
    }

    /// Whether the shard has had no intent, as far as any read that has arrived by now can tell. A first commit
    /// waits only for the proxies that the gate lists, so a sweep from before this lease doesn't count.
    pub fn is_known_unused(&self) -> bool {
        let now = self.clock().now();
        let since = self.lease.load().permit(now).and_then(|registration| registration.first_renewal);
        since.is_some_and(|since| self.sweeps.doubts().is_unused(since, now))
    }

    /// Gives a ticket if a write under this pin may go to the primary of `term` now.
    pub fn ticket(&self, term: i64, pin: Option<&Pin>) -> Option<Ticket> {
        self.sweeps.doubts().permit(term, self.clock().now(), |intent| is_touched(intent, pin)).ok()
    }

    /// Whether a write that went out under this ticket, and ran in `term`, needs no further check.
    pub fn honours(&self, ticket: Ticket, term: i64) -> bool {
        self.sweeps.doubts().honours(ticket, term, self.clock().now())
    }

    /// Waits until [`LeasedShard::ticket`] would give one. Unless it `is_patient`, it waits only for a sweep,
    /// and fails if a commit is in the way. The error names the cause, and leaves it to the caller to say more.
    pub async fn await_ticket(
        &self,
        term: i64,
        pin: Option<&Pin>,
        is_patient: bool,
        wait: Duration,
    ) -> Result<(), String> {
        let (name, mut changes) = (self.name(), self.sweeps.changes());
        let check = || match self
            .sweeps
            .doubts()
            .permit(term, self.clock().now(), |intent| is_touched(intent, pin))
        {
            Ok(_) => Ok(Ok(())),
            Err(Obstacle::Unswept) => {
                Err(format!("this proxy can't read the unfinished commits on the shard {name}"))
            }
            Err(Obstacle::Commit(intent)) => {
                let cause = format!(
                    "a transaction that wrote to {:?} has yet to finish on the shard {name} (see `shardgate status`)",
                    intent.namespaces
                );
                if is_patient { Err(cause) } else { Ok(Err(cause)) }
            }
        };
        self.sweeps.hurry();
        let waiting = async {
            while check().is_err() {
                let _ = changes.changed().await;
            }
        };
        self.clock().timeout(wait, waiting).await;
        check().and_then(|outcome| outcome)
    }

    /// Decides whether a write that the ticket doesn't cover may be acknowledged. It may have come between a
    /// transaction's loss and its redo, which then overwrites it.
    pub async fn vouch_for(
        &self,
        ticket: Ticket,
        term: i64,
        pin: Option<&Pin>,
        in_transaction: bool,
        wait: Duration,
    ) -> Result<()> {
        // A transaction's write keeps its lock, so the redo would wait for it and not the other way round.
        if let Err(cause) = self.await_ticket(term, pin, !in_transaction, wait).await {
            return Err(Error::new(
                Code::HOST_UNREACHABLE,
                format!("{cause}, so this write's outcome is unknown"),
            ));
        }
        if !in_transaction && self.sweeps.doubts().may_have_undone(ticket) {
            let cause = format!(
                "the shard {} has had a transaction redone, which may have undone this write",
                self.name()
            );
            return Err(Error::new(
                Code::INCOMPLETE_HISTORY,
                format!("{cause}; read the documents to see whether it took effect"),
            ));
        }
        Ok(())
    }

    /// Waits until the intents that are here now, and that `is_awaited` picks, are aborted or have committed
    /// with a majority. The proxies that sweep the shard see to that, if the intents' own don't.
    pub async fn await_commits(&self, is_awaited: impl Fn(&Intent) -> bool) -> Result<()> {
        let first = self.read_ledger(LedgerView::Local).await?;
        let awaited = first.open.into_iter().chain(first.marked).filter(is_awaited);
        self.outlast(awaited.map(|intent| intent.id).collect(), LedgerView::Linearizable).await
    }

    /// Waits until `view` shows none of these intents as open.
    pub async fn outlast(&self, mut awaited: Vec<String>, view: LedgerView) -> Result<()> {
        let began = self.clock().now();
        while !awaited.is_empty() {
            let ledger = self.read_ledger(view).await?;
            awaited.retain(|id| ledger.open_intent(id).is_some());
            if !awaited.is_empty() {
                let waited = self.clock().now().since(began);
                self.clock().sleep((waited / 4).clamp(POLL_PAUSE_MIN, HURRIED_PERIOD_MAX)).await;
            }
        }
        Ok(())
    }
}

fn is_touched(intent: &Intent, pin: Option<&Pin>) -> bool {
    pin.is_none_or(|pin| intent.touches(&pin.namespaces()))
}

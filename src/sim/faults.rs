//! What goes wrong, and when.
//!
//! Faults at random times would nearly all hit an idle cluster. So most begin, and pauses also end,
//! when some proxy reaches a named step.

use std::rc::Rc;

use tokio::sync::oneshot;

use super::clients::queue_move;
use super::executor::{MILLISECOND, SECOND, Time};
use super::proxy::Proxy;
use super::rivals::check_values;
use super::world::{Family, World};
use crate::cluster::fence::ledger::Ledger;
use crate::core::wire::DocBuf;

/// No fault lasts longer.
pub const FAULT_MAX: Time = 25 * SECOND;

const MOVE_STEPS: [&str; 19] = [
    "announce",
    "barrier",
    "begin",
    "copy",
    "batch",
    "mark",
    "read changes",
    "sync",
    "save",
    "resume",
    "hold",
    "conclude",
    "commit",
    "await readers",
    "check quarantine",
    "claim",
    "delete",
    "finish",
    "settle",
];
const REVOCATION_STEPS: [&str; 3] = ["revoke", "expel", "stamp"];
/// The steps at which a transaction is nearest to being lost count twice.
const COMMIT_STEPS: [&str; 12] = [
    "read writes",
    "store intent",
    "write marker",
    "commit decider",
    "commit decider",
    "commit participant",
    "commit participant",
    "forget",
    "end decider",
    "redo",
    "commit redo",
    "pick time",
];
const PROBE_STEPS: [&str; 5] = ["probe", "probe", "confirm term", "commit implicit", "refresh"];

#[derive(Clone, Copy, Debug)]
enum Fault {
    Pause,
    Crash,
    Shutdown,
    /// One proxy is cut off from one replica set.
    Cut,
    /// One request is held up.
    Delay,
    /// A set's replication stands still.
    Stall,
    /// The old primary steps down at once.
    Failover,
    /// The old primary goes on for a while, and some proxies see only that one.
    Split,
    /// The primary steps down and is elected again, and its connections stay open.
    Reelection,
    /// The primary aborts all transactions and keeps its term, by `killSessions` or a step-down that fails.
    KillSessions,
    /// A proxy dies or pauses, and the replication of its commit's decider stands still for long. So nobody
    /// can resolve the intents.
    Strand,
}

/// Some safeguards matter only after a coincidence that free faults bring about once in thousands of
/// schedules. So some schedules have only the faults that lead there.
#[derive(Clone, Copy, PartialEq)]
pub enum Focus {
    /// The leader finds a shard's new primary at once, and the other proxies go on seeing the old one.
    MisledProxies,
    /// The leader is paused as it writes a batch, and is slow to hear of its successor when it wakes.
    StaleMover,
    /// A participant loses its transaction in an election, as its commit is decided.
    LostTransaction,
    /// An intent stays open until its transaction reaches the lifetime limit.
    StrandedIntent,
    /// The same, with clients that commit only near that limit.
    LateCommit,
    /// The same, with one client only. No other request then waits for the intent, and holds up a move by its pin.
    StrandedMove,
    /// A participant aborts its transaction of its own accord, and the redo is often late.
    KilledTransaction,
}

impl Focus {
    pub fn of(seed: u64) -> Option<Focus> {
        match (Family::of(seed) == Family::Transactions, seed % 16) {
            (false, 4) => Some(Focus::MisledProxies),
            (false, 8) => Some(Focus::StaleMover),
            (true, 1 | 9) => Some(Focus::LostTransaction),
            (true, 2) => Some(Focus::StrandedIntent),
            (true, 10) => Some(Focus::StrandedMove),
            (true, 4) => Some(Focus::LateCommit),
            (true, 3 | 11) => Some(Focus::KilledTransaction),
            _ => None,
        }
    }

    fn aim(self, world: &World) -> (Fault, &'static str) {
        match self {
            Focus::MisledProxies => (Fault::Split, *world.pick(&["prepare", "begin", "batch", "hold"])),
            Focus::StaleMover => (Fault::Pause, *world.pick(&["sync", "batch"])),
            Focus::LostTransaction => (
                *world.pick(&[Fault::Failover, Fault::Split, Fault::Reelection, Fault::Reelection]),
                *world.pick(&[
                    "write marker",
                    "commit decider",
                    "commit participant",
                    "commit participant",
                    "forget",
                ]),
            ),
            Focus::StrandedIntent | Focus::LateCommit | Focus::StrandedMove => {
                (Fault::Strand, "commit participant")
            }
            Focus::KilledTransaction => (
                *world.pick(&[Fault::KillSessions, Fault::KillSessions, Fault::Reelection]),
                *world.pick(&["store intent", "commit participant", "commit participant"]),
            ),
        }
    }
}

pub fn any_step(world: &World) -> &'static str {
    let steps: &[&str] = match world.roll(0..100) {
        ..15 => &REVOCATION_STEPS,
        35.. if world.family == Family::Transactions => &COMMIT_STEPS,
        55.. if world.family == Family::Values => &PROBE_STEPS,
        _ => &MOVE_STEPS,
    };
    world.pick::<&str>(steps)
}

/// Each schedule has its own few kinds of fault, since some kinds hide what others would show.
pub async fn inject(world: Rc<World>) {
    use Fault::*;
    let mut all = vec![Pause, Pause, Pause, Crash, Shutdown, Cut, Delay, Stall, Failover, Split, Split];
    if world.family == Family::Transactions {
        all.extend([Failover, Reelection, KillSessions, Strand]);
    }
    if world.family == Family::Values {
        all.extend([Crash, Stall, Failover, Reelection, KillSessions]);
    }
    let kinds: Vec<Fault> = (0..world.roll(1..5)).map(|_| *world.pick(&all)).collect();
    world.weather.lost.set(*world.pick(&[0, 0, 2, 20]));
    world.weather.slow.set(*world.pick(&[0, 0, 2, 20]));
    note!(world, "the faults are {kinds:?}");
    while !world.is_calm.get() {
        let step = match world.roll(0..10) {
            _ if world.family == Family::Transactions && world.chance(60) => any_step(&world),
            0..3 => "write",
            3 => "read",
            4 => "batch",
            _ => any_step(&world),
        };
        let (fault, step) =
            world.focus.map_or_else(|| (*world.pick(&kinds), step), |focus| focus.aim(&world));
        let (shared, (sender, begun)) = (world.clone(), oneshot::channel());
        world.trap(step, 4 * SECOND, move |proxy| {
            let proxy = proxy
                .filter(|_| is_exact(&shared) || shared.chance(80))
                .cloned()
                .unwrap_or_else(|| shared.any_proxy());
            let (world, is_in_step) = (shared.clone(), !is_exact(&shared) && shared.chance(40));
            let begin = move || {
                begin(&world, fault, proxy);
                let _ = sender.send(());
            };
            if is_in_step {
                shared.at(shared.now() + shared.roll(0..10 * MILLISECOND), begin)
            } else {
                begin()
            }
        });
        let _ = begun.await;
        let has_transactions = world.family == Family::Transactions;
        if !world.is_calm.get() && world.chance(if has_transactions { 15 } else { 50 }) {
            queue_move(&world, world.any_chunk().start);
        }
        world.sleep(MILLISECOND << world.roll(6..if has_transactions { 13 } else { 14 })).await;
    }
}

/// A commit's steps are so short that a fault which is aimed at one must hit its very moment, proxy and shard.
fn is_exact(world: &World) -> bool {
    world.family == Family::Transactions && world.focus.is_some()
}

fn begin(world: &Rc<World>, fault: Fault, proxy: Rc<Proxy>) {
    if world.is_calm.get() || !proxy.process.is_alive() {
        return;
    }
    let set = if is_exact(world) || world.chance(80) { proxy.target.get() } else { world.catalog_set };
    // A deposed primary can mislead a proxy only if it lingers for longer than it takes to revoke a lease.
    let least = if matches!(fault, Fault::Split) && world.chance(50) { 10 * SECOND } else { 0 };
    let (link, span) = (proxy.links[set].clone(), least + world.roll(0..12 * SECOND));
    note!(world, "*** {fault:?} at {proxy} and rs{set}");
    if !matches!(fault, Fault::Pause | Fault::Crash | Fault::Shutdown) {
        world.faults_end.set(world.faults_end.get().max(world.now() + span + SECOND));
    }
    match fault {
        Fault::Pause => pause(world, proxy),
        Fault::Crash => {
            world.count("crashes");
            proxy.crash(*world.pick(&[0, span]));
            replace(world, proxy);
        }
        Fault::Shutdown => {
            proxy.spawn(async |proxy| proxy.shutdown().await);
            replace(world, proxy);
        }
        Fault::Cut => link.cut_until.set(link.cut_until.get().max(world.now() + span)),
        Fault::Delay => link.next_delay.set(span),
        Fault::Stall => world.sets[set].primary().stalled_until.set(world.now() + span / 2),
        Fault::Failover => fail_over(world, set, 0, &proxy),
        Fault::Split => fail_over(world, set, span, &proxy),
        Fault::Reelection => {
            world.sets[set].elect_again();
            announce_primary(world, set, 0, &proxy);
        }
        Fault::KillSessions => {
            let exposed = world.sets[set].primary().kill_sessions(world.chance(50));
            exposed.into_iter().for_each(|id| world.history.borrow_mut().expose(id));
        }
        Fault::Strand => strand(world, set, proxy),
    }
    // A redo that comes at once leaves other writes no time to get ahead of it.
    if matches!(fault, Fault::Reelection | Fault::KillSessions | Fault::Failover) && world.chance(50) {
        link.next_delay.set(world.roll(0..2 * SECOND));
    }
}

fn strand(world: &Rc<World>, set: usize, proxy: Rc<Proxy>) {
    let (latest, until) =
        (world.sets[set].primary().latest(), world.now() + world.roll(5 * SECOND..FAULT_MAX));
    let ledger = Ledger::new(0, None, latest.data.ledger.values().map(DocBuf::doc))
        .expect("the model damages no record");
    for intent in ledger.open {
        world.sets[usize::from(intent.decider.shard.0)].primary().stalled_until.set(until);
        world.faults_end.set(world.faults_end.get().max(until));
    }
    if let Some(id) = world.any_intended().filter(|_| world.chance(80)) {
        queue_move(world, id);
    }
    begin(world, *world.pick(&[Fault::Crash, Fault::Crash, Fault::Pause]), proxy);
}

fn pause(world: &Rc<World>, proxy: Rc<Proxy>) {
    if !proxy.process.pause() {
        return;
    }
    world.count("pauses");
    let is_stale_mover = world.focus == Some(Focus::StaleMover);
    let seconds = if is_stale_mover { 14 } else { *world.pick(&[0, 3, 9, 10, 14]) };
    let (shared, least) = (world.clone(), seconds * SECOND);
    world.at(world.now() + least, move || {
        let world = shared.clone();
        shared.trap(any_step(&shared), shared.roll(0..FAULT_MAX - least), move |_| {
            note!(world, "*** {proxy} wakes");
            if is_stale_mover {
                proxy.links[world.catalog_set].cut_until.set(world.now() + 200 * MILLISECOND);
            }
            proxy.process.resume();
        });
    });
}

fn replace(world: &Rc<World>, old: Rc<Proxy>) {
    let shared = world.clone();
    world.at(world.now() + world.roll(0..4 * SECOND), move || {
        let index = shared.proxies.borrow().iter().position(|proxy| Rc::ptr_eq(proxy, &old));
        if let Some(index) = index {
            shared.proxies.borrow_mut()[index] = Proxy::start(&shared);
        }
    });
}

fn fail_over(world: &Rc<World>, set: usize, lingering: Time, aimed_at: &Rc<Proxy>) {
    let lost = world.sets[set].fail_over(lingering);
    note!(world, "*** {} is the primary, and lacks {lost} writes", world.sets[set].primary());
    check_values(world);
    announce_primary(world, set, lingering, aimed_at);
}

/// Each proxy hears of a new primary in its own time.
fn announce_primary(world: &Rc<World>, set: usize, lingering: Time, aimed_at: &Rc<Proxy>) {
    let new = world.sets[set].primary();
    world.count("failovers");
    for proxy in world.proxies.borrow().iter() {
        let blind = match world.focus {
            Some(Focus::MisledProxies) if Rc::ptr_eq(proxy, aimed_at) => {
                proxy.links[set].known.replace(new.clone());
                continue;
            }
            Some(Focus::MisledProxies) => lingering,
            _ if world.chance(50) => world.roll(0..lingering + SECOND),
            _ => world.roll(0..20 * MILLISECOND),
        };
        let (shared, proxy, new) = (world.clone(), proxy.clone(), new.clone());
        world.at(world.now() + blind, move || {
            let known = &proxy.links[set].known;
            if known.borrow().term < new.term {
                note!(shared, "{proxy} hears of {new}");
                proxy.hear_of_change(new.commit_time());
                known.replace(new);
            }
        });
    }
}

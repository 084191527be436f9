//! What goes wrong, and when.
//!
//! Faults at random times would nearly all hit an idle cluster. So most begin, and pauses also end,
//! when some proxy reaches a named step.

use std::rc::Rc;

use tokio::sync::oneshot;

use super::clients::queue_move;
use super::executor::{MILLISECOND, SECOND, Time};
use super::proxy::Proxy;
use super::world::World;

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
    "flip",
    "await readers",
    "check quarantine",
    "claim",
    "delete",
    "finish",
    "settle",
];
const REVOCATION_STEPS: [&str; 3] = ["strike", "expel", "stamp"];

#[derive(Clone, Copy, Debug)]
enum Fault {
    Pause,
    Crash,
    Shutdown,
    /// Of one proxy from one replica set.
    Cut,
    /// Of one request.
    Delay,
    /// Of a set's replication.
    Stall,
    /// The old primary steps down at once.
    Failover,
    /// The old primary goes on for a while, and some proxies see only that one.
    Split,
}

pub fn any_step(world: &World) -> &'static str {
    let steps: &[&str] = if world.chance(15) { &REVOCATION_STEPS } else { &MOVE_STEPS };
    world.pick::<&str>(steps)
}

/// Each schedule has its own few kinds of fault, since some kinds hide what others would show.
pub async fn inject(world: Rc<World>) {
    use Fault::*;
    let all = [Pause, Pause, Pause, Crash, Shutdown, Cut, Delay, Stall, Failover, Split, Split];
    let kinds: Vec<Fault> = (0..world.roll(1..5)).map(|_| *world.pick(&all)).collect();
    world.weather.lost.set(*world.pick(&[0, 0, 2, 20]));
    world.weather.slow.set(*world.pick(&[0, 0, 2, 20]));
    note!(world, "the faults are {kinds:?}");
    while !world.is_calm.get() {
        let step = match world.roll(0..10) {
            0..3 => "write",
            3 => "read",
            4 => "batch",
            _ => any_step(&world),
        };
        let (fault, shared, (sender, begun)) = (*world.pick(&kinds), world.clone(), oneshot::channel());
        world.trap(step, 4 * SECOND, move |proxy| {
            let proxy = proxy.filter(|_| shared.chance(80)).cloned().unwrap_or_else(|| shared.any_proxy());
            let (world, is_in_step) = (shared.clone(), shared.chance(40));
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
        if !world.is_calm.get() && world.chance(50) {
            queue_move(&world, world.any_chunk().start);
        }
        world.sleep(MILLISECOND << world.roll(6..14)).await;
    }
}

fn begin(world: &Rc<World>, fault: Fault, proxy: Rc<Proxy>) {
    if world.is_calm.get() || !proxy.process.is_alive() {
        return;
    }
    let set = if world.chance(80) { proxy.target.get() } else { world.catalog_set };
    let (link, span) = (&proxy.links[set], world.roll(0..12 * SECOND));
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
        Fault::Failover => fail_over(world, set, 0),
        Fault::Split => fail_over(world, set, span),
    }
}

fn pause(world: &Rc<World>, proxy: Rc<Proxy>) {
    if !proxy.process.pause() {
        return;
    }
    world.count("pauses");
    let (shared, least) = (world.clone(), *world.pick(&[0, 3, 8, 8, 13]) * SECOND);
    world.at(world.now() + least, move || {
        let world = shared.clone();
        shared.trap(any_step(&shared), shared.roll(0..FAULT_MAX - least), move |_| {
            note!(world, "*** {proxy} wakes");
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

fn fail_over(world: &Rc<World>, set: usize, lingering: Time) {
    let lost = world.sets[set].fail_over(lingering);
    let new = world.sets[set].primary();
    note!(world, "*** {new} is the primary, and lacks {lost} writes");
    world.count("failovers");
    for proxy in world.proxies.borrow().iter() {
        let is_cut_off = world.chance(50);
        let blind = world.roll(0..if is_cut_off { lingering + SECOND } else { 20 * MILLISECOND });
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

//! A deterministic simulator of proxies that move chunks, commit transactions and keep values unique under faults.
//! See `docs/safety.md`.

#[macro_use]
mod world;

mod checks;
mod clients;
mod executor;
mod faults;
mod history;
mod model;
mod proxy;
mod rivals;
mod tests;
mod transfers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use executor::SECOND;
use faults::Focus;
use proxy::Proxy;
use world::{Family, Report, Safeguard, Violation, World};

/// Runs the schedule of `seed`: faults for a while, and then none.
fn simulate(seed: u64, off: Option<Safeguard>, is_tracing: bool) -> Report {
    let shared = World::new(seed, off, is_tracing);
    let world = shared.clone();
    let schedule = shared.outside.spawn(async move {
        *world.proxies.borrow_mut() = (0..world.roll(2..4)).map(|_| Proxy::start(&world)).collect();
        start_clients(&world);
        world.outside.spawn(clients::move_chunks(world.clone()));
        world.outside.spawn(faults::inject(world.clone()));
        let is_short = match world.family {
            Family::Moves | Family::Rewrites => false,
            Family::Transactions => world.focus != Some(Focus::LateCommit),
            Family::Values => world.focus.is_none(),
        };
        let seconds = if is_short { 4..14 } else { 10..30 };
        world.sleep(world.roll(seconds.start * SECOND..seconds.end * SECOND)).await;
        note!(world, "*** no more faults begin");
        world.is_calm.set(true);
        world.weather.calm();
        if let Err(detail) = checks::recovery(&world).await {
            world.violate(Violation::NoProgress, detail);
        }
    });
    if catch_unwind(AssertUnwindSafe(|| shared.run(schedule))).is_err() {
        shared.violate(Violation::NoProgress, "a task panicked".to_owned());
    }
    shared.end()
}

fn start_clients(world: &Rc<World>) {
    if world.family == Family::Values {
        for _ in 0..4 {
            world.outside.spawn(rivals::race(world.clone()));
        }
        return;
    }
    let (users, intruders, transferrers) = match (world.family, world.focus) {
        (_, Some(Focus::StrandedMove)) => (0, 0, 1),
        (Family::Transactions, _) => (1, 3, 3),
        _ => (4, 0, 0),
    };
    for client in 0..users {
        world.outside.spawn(clients::use_cluster(world.clone(), client));
    }
    for client in users..users + intruders {
        world.outside.spawn(clients::intrude(world.clone(), client));
    }
    for session in 1..=transferrers {
        world.outside.spawn(transfers::transfer(world.clone(), session));
    }
    if transferrers > 0 {
        world.outside.spawn(transfers::keep_auditing(world.clone()));
    }
}

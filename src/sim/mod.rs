//! A deterministic simulator of proxies that move chunks under faults. See `docs/safety.md`.

#[macro_use]
mod world;

mod checks;
mod clients;
mod executor;
mod faults;
mod history;
mod model;
mod proxy;
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};

use executor::SECOND;
use proxy::Proxy;
use world::{Report, Safeguard, Violation, World};

const CLIENTS: u8 = 4;

/// Runs the schedule of `seed`: faults for a while, and then none.
fn simulate(seed: u64, off: Option<Safeguard>, is_tracing: bool) -> Report {
    let shared = World::new(seed, off, is_tracing);
    let world = shared.clone();
    let schedule = shared.outside.spawn(async move {
        *world.proxies.borrow_mut() = (0..world.roll(2..4)).map(|_| Proxy::start(&world)).collect();
        for client in 0..CLIENTS {
            world.outside.spawn(clients::use_cluster(world.clone(), client));
        }
        world.outside.spawn(clients::move_chunks(world.clone()));
        world.outside.spawn(faults::inject(world.clone()));
        world.sleep(world.roll(10 * SECOND..30 * SECOND)).await;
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

//! Applications that race for the few values of a global index, and the checks of those values.

use std::rc::Rc;

use super::clients::{ask_at, ask_within, attempt, hesitate};
use super::executor::{SECOND, Time};
use super::history::Write;
use super::model::{Id, Value, holders_of, owner_of};
use super::proxy::{Proxy, Take, Taken};
use super::world::{CHUNK_KEYS, Family, SHARDS, Violation, World};
use crate::core::error::Result;

const VALUES: Value = 3;
/// The documents from the start are this far apart, and no rival deletes one.
const PRELOADED_STEP: Id = CHUNK_KEYS / 2;

/// One client, with one request at a time. It gives values up nearly as often as it takes them, or few would be free.
pub async fn race(world: Rc<World>) {
    loop {
        hesitate(&world).await;
        if world.is_calm.get() {
            return;
        }
        let (value, chunk, proxy) =
            (world.roll(0..VALUES as u64) as Value, world.any_chunk(), world.any_proxy());
        // Only even `_id`s are used, so that no document has a twin.
        let new = chunk.start + 2 * world.roll(0..CHUNK_KEYS as u64 / 2) as Id;
        let is_new = !world.history.borrow().knows(new);
        let (write, value) = match (owned_holders(&world, value).first().copied(), world.roll(0..10)) {
            (Some(id), 0..4) if id % PRELOADED_STEP != 0 => (Write::Delete(id), None),
            (Some(id), 0..5) => (Write::Increment(id), None),
            (Some(id), 5) => (Write::Increment(id), Some((value + 1) % VALUES)),
            _ if is_new && world.chance(50) => (Write::Insert(new), Some(value)),
            _ => (Write::Increment(new - new % PRELOADED_STEP), Some(value)),
        };
        let (own, racing) = (begin(&world, write, value), world.racing.clone());
        let request = async move |world: &World, proxy: &Rc<Proxy>| {
            let _racing = racing;
            match own.write {
                Write::Delete(_) => attempt(world, proxy, own.write.clone(), own.mark, None).await,
                _ => take(world, proxy, &own).await.map(drop),
            }
        };
        ask_at(&world, proxy, request).await;
    }
}

/// No two documents have one value on their owners' true primaries. Only a commit, a roll-back or a migration commit
/// can change that for the worse, so each is followed by this check.
pub fn check_values(world: &World) {
    for value in (0..VALUES).filter(|_| world.family == Family::Values) {
        let holders = owned_holders(world, value);
        if holders.len() > 1 {
            world.violate(
                Violation::DoubledValue,
                format!("the documents {holders:?} have the value {value}"),
            );
        }
    }
}

/// Once the faults have stopped, each value can be given up, and then be taken in any chunk.
pub async fn take_each_value(world: &Rc<World>) -> Result<(), String> {
    for value in 0..VALUES {
        let releases = owned_holders(world, value).into_iter().map(|id| (id, None));
        for (id, wanted) in releases.chain([(world.chunk_at_random().start, Some(value))]) {
            let own = begin(world, Write::Increment(id), wanted);
            let request = async move |world: &World, proxy: &Rc<Proxy>| take(world, proxy, &own).await;
            let answer = ask_within(world, world.any_proxy(), 60 * SECOND, request).await;
            if !matches!(answer, Some(Ok(Taken::After(_)))) {
                return Err(format!("the value {value} stays blocked: {answer:?}"));
            }
        }
    }
    Ok(())
}

fn begin(world: &World, write: Write, value: Option<Value>) -> Take {
    let mark = world.history.borrow_mut().begin(write.clone());
    note!(world, "a client asks for w{mark}: {write:?} with the value {value:?}");
    Take { write, mark, value }
}

/// Whatever the proxy answers counts as a promise, even if the client no longer listens.
async fn take(world: &World, proxy: &Rc<Proxy>, take: &Take) -> Result<Taken> {
    // As on one replica set, a deposed primary may refuse a value that was held when it was deposed.
    let since = proxy.links.iter().map(|link| link.known.borrow().deposed.get()).fold(world.now(), Time::min);
    let (answer, marks) = (proxy.take(take).await, take.mark..take.mark + 1);
    note!(world, "{proxy} answers w{}: {answer:?}", take.mark);
    let mut history = world.history.borrow_mut();
    match (&answer, take.value) {
        (Ok(Taken::After(earlier)), value) => {
            history.acknowledge(take.mark, since, world.now());
            history.end_claims(earlier, world.now());
            world.count(if value.is_some() { "values taken" } else { "values unset" });
        }
        (Ok(Taken::Duplicate), Some(value)) => {
            history.begin_transaction(marks.clone());
            history.abort(&marks);
            world.count("duplicates refused");
            if !history.may_have_held(value, since) {
                let detail = format!("w{} was refused the free value {value}", take.mark);
                world.violate(Violation::FalseDuplicate, detail);
            }
        }
        _ => {}
    }
    answer
}

fn owned_holders(world: &World, value: Value) -> Vec<Id> {
    let (table, mut holders) = (world.table(), Vec::new());
    for (shard, set) in world.sets[..SHARDS].iter().enumerate() {
        let latest = set.primary().latest();
        let is_owned = |id: &Id| usize::from(owner_of(&table, *id).0) == shard;
        holders.extend(holders_of(&latest.data.documents, value).filter(is_owned));
    }
    holders
}

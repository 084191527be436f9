//! Applications that write on several shards in one transaction, and an auditor who reads all at one time.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use super::clients::{ask_at, ask_within, hesitate};
use super::executor::{SECOND, Time};
use super::faults::{Focus, any_step};
use super::history::Write;
use super::model::{Id, Mark, Name};
use super::proxy::{Proxy, Transaction};
use super::world::{Violation, World};
use crate::core::error::Result;

const COMMITS_MAX: usize = 4;

/// One session, with one transaction at a time.
pub async fn transfer(world: Rc<World>, session: i64) {
    let mut last = None;
    for number in 1.. {
        let step = if world.focus == Some(Focus::KilledTransaction) {
            "commit participant"
        } else {
            any_step(&world)
        };
        world.wait_for_step(step, world.roll(0..SECOND)).await;
        if world.is_calm.get() {
            return;
        }
        let transaction = Transaction::new(&world.any_proxy(), Name { session, number }, last.take());
        run(&world, &transaction, any_writes(&world)).await;
        last = Some(transaction);
    }
}

/// Begins one to three writes of different documents.
fn any_writes(world: &World) -> Vec<(Write, Mark)> {
    let mut writes: Vec<(Write, Mark)> = Vec::new();
    for _ in 0..*world.pick(&[1, 2, 2, 3, 3]) {
        let chunk = world.chunk_at_random();
        let known = world.history.borrow().ids_in(chunk.clone());
        let (id, new) = (*world.pick(&known), chunk.start + world.roll(0..chunk.len() as u64) as Id);
        let intruding = if world.focus == Some(Focus::KilledTransaction) { 90 } else { 30 };
        let write = match (world.any_intended(), world.roll(0..12)) {
            (Some(intended), _) if world.chance(intruding) => Write::Increment(intended),
            (_, 0..2) if !known.contains(&new) => Write::Insert(new),
            // The first document stays, as it does for the other clients.
            (_, 2) if id != known[0] => Write::Delete(id),
            _ => Write::Increment(id),
        };
        if writes.iter().all(|(other, _)| other.ids() != write.ids()) {
            writes.push((write.clone(), world.history.borrow_mut().begin(write)));
        }
    }
    writes
}

/// Gives true if the client hears that the transaction has committed.
pub async fn run(world: &Rc<World>, transaction: &Rc<Transaction>, writes: Vec<(Write, Mark)>) -> bool {
    let (marks, own) = (writes[0].1..writes[0].1 + writes.len(), transaction.clone());
    note!(world, "a client begins {:?} on {}: {writes:?}", own.name, own.proxy);
    world.history.borrow_mut().begin_transaction(marks.clone());
    let has_taken_over =
        world.any_intended().is_some_and(|id| writes.iter().any(|(write, _)| write.ids().start == id));
    let statements = async move |_: &World, _: &Rc<Proxy>| {
        for (write, mark) in writes {
            if !own.write(write, mark).await? {
                return Ok(false);
            }
        }
        Ok(true)
    };
    if !matches!(ask_within(world, transaction.proxy.clone(), 4 * SECOND, statements).await, Some(Ok(true))) {
        world.history.borrow_mut().abort(&marks);
        transaction.clone().abandon_after(Duration::ZERO);
        return false;
    }
    // Some clients come to their commit only near the lifetime limit.
    let dawdling = match world.focus {
        Some(Focus::LateCommit) => 80,
        Some(Focus::KilledTransaction) if has_taken_over => 70,
        _ => 2,
    };
    if !world.is_calm.get() && world.chance(dawdling) {
        world.sleep(world.lifetime - world.roll(0..3 * SECOND)).await;
    }
    for attempt in 0..COMMITS_MAX {
        let proxy = if attempt == 0 { transaction.proxy.clone() } else { world.any_proxy() };
        let (own, marks) = (transaction.clone(), marks.clone());
        let request = async move |world: &World, proxy: &Rc<Proxy>| commit(world, proxy, &own, marks).await;
        if let Some(Ok(has_committed)) = ask_at(world, proxy, request).await {
            return has_committed;
        }
        // A client that gives up leaves the commit to the proxies.
        if !world.is_calm.get() && world.chance(20) {
            break;
        }
        hesitate(world).await;
    }
    false
}

/// Whatever the proxy answers counts as a promise, even if the client no longer listens.
async fn commit(
    world: &World,
    proxy: &Rc<Proxy>,
    transaction: &Transaction,
    marks: Range<Mark>,
) -> Result<bool> {
    let outcome = match Rc::ptr_eq(proxy, &transaction.proxy) {
        true => transaction.commit().await,
        false => proxy.recover(transaction).await,
    };
    note!(world, "{proxy} answers the commit of {:?}: {outcome:?}", transaction.name);
    let mut history = world.history.borrow_mut();
    match outcome {
        Ok(true) => marks.for_each(|mark| _ = history.acknowledge(mark, world.now(), world.now())),
        Ok(false) => history.abort(&marks),
        Err(_) => {}
    }
    outcome
}

pub async fn keep_auditing(world: Rc<World>) {
    while !world.is_calm.get() {
        hesitate(&world).await;
        // A shard that is slow to answer makes a snapshot old, so only the documents from the start are due.
        audit(&world, 1).await;
        world.sleep(world.roll(0..SECOND)).await;
    }
}

/// One snapshot session reads each collection through any proxy. It must find each write that was
/// acknowledged before `as_of`. Gives false if a read fails.
pub async fn audit(world: &Rc<World>, as_of: Time) -> bool {
    let (mut time, mut found) = (None, Vec::new());
    for collection in 0..world.collections {
        let read = async move |_: &World, proxy: &Rc<Proxy>| proxy.read_snapshot(collection, time).await;
        let Some(Ok((own, documents))) = ask_within(world, world.any_proxy(), 15 * SECOND, read).await else {
            return false;
        };
        time = Some(own);
        found.extend(documents);
    }
    world.count("checked snapshots");
    world.check(0..Id::MAX, &found, as_of);
    world.check_transactions(&found, Violation::TornSnapshot);
    true
}

//! The checks that look into the cluster. Those of clients' answers are in [`super::history`].

use std::ops::Range;
use std::rc::Rc;

use super::clients::{attempt, queue_move, read};
use super::executor::{MILLISECOND, SECOND, Time};
use super::faults::FAULT_MAX;
use super::history::Write;
use super::model::{Id, KEYS, Marks, Name, owner_of};
use super::proxy::{Level, Transaction};
use super::world::{CHUNK_KEYS, Family, Violation, World};
use super::{rivals, transfers};
use crate::cluster::fence::ledger::SWITCH;
use crate::core::routing::Table;
use crate::core::routing::records::ChunkRecord;
use crate::core::wire::DocBuf;

/// For the last faults to pass, and for the jobs that have queued up behind them.
const RECOVERY_MAX: Time = FAULT_MAX + 60 * SECOND;

impl World {
    pub fn check(&self, ids: Range<Id>, found: &[(Id, Marks)], as_of: Time) {
        let violations = self.history.borrow().check(ids, found, as_of);
        violations.into_iter().for_each(|(violation, detail)| self.violate(violation, detail));
    }

    pub fn check_transactions(&self, found: &[(Id, Marks)], partial: Violation) {
        let violations = self.history.borrow().check_transactions(found, partial);
        violations.into_iter().for_each(|(violation, detail)| self.violate(violation, detail));
    }
}

/// At a migration commit, no proxy that may use the donor would still send it the chunk's requests.
pub fn one_owner(world: &World, before: &Table, committed: &ChunkRecord) {
    let chunk = |table: &Table| {
        table.collection(&committed.ns)?.chunks.all().find(|chunk| chunk.id == committed.id).cloned()
    };
    let old = chunk(before).expect("a migration commit keeps the chunk's id");
    for proxy in world.proxies.borrow().iter().filter(|proxy| proxy.is_serving()) {
        let table = proxy.table();
        let is_blocked = table
            .critical_sections_on(&committed.ns)
            .any(|section| section.range.as_ref().is_some_and(|held| held.contains(&old.range.min)));
        if !is_blocked
            && proxy.has_lease(old.shard)
            && chunk(&table).is_some_and(|own| own.shard == old.shard)
        {
            let detail =
                format!("{proxy} still routes {:?} to {:?}, by v{}", old.range, old.shard, table.version);
            world.violate(Violation::TwoOwners, detail);
        }
    }
}

/// Once the faults have stopped: all work ends, a move and requests succeed, and the data is right.
pub async fn recovery(world: &Rc<World>) -> Result<(), String> {
    come_to_rest(world).await?;
    if world.family == Family::Transactions {
        transact(world).await?;
    }
    if world.family == Family::Values {
        rivals::take_each_value(world).await?;
    }
    let id = world.hot.start;
    let to = queue_move(world, id);
    come_to_rest(world).await?;
    if to != Some(owner_of(&world.table(), id)) {
        return Err("a move failed after the faults had stopped".to_owned());
    }
    let proxies = world.proxies.borrow().clone();
    for proxy in proxies {
        let mark = world.history.borrow_mut().begin(Write::Increment(id));
        let requests = async {
            attempt(world, &proxy, Write::Increment(id), mark, None).await?;
            read(world, &proxy, 0..KEYS, Level::Local).await
        };
        let result = world.outside.timeout(std::time::Duration::from_secs(60), requests).await;
        if !matches!(result, Some(Ok(()))) {
            return Err(format!("{proxy} doesn't serve: {result:?}"));
        }
    }
    let (table, mut stored) = (world.table(), Vec::new());
    for (shard, set) in world.sets.iter().enumerate() {
        for (id, marks) in set.primary().latest().data.documents_in(0..Id::MAX) {
            if usize::from(owner_of(&table, id).0) != shard {
                return Err(format!("rs{shard} is left with a copy of document {id}"));
            }
            stored.push((id, marks));
        }
    }
    world.check(0..Id::MAX, &stored, Time::MAX);
    world.check_transactions(&stored, Violation::PartialTransaction);
    Ok(())
}

/// A transaction on every chunk commits, and a snapshot can be read. A client's last request may get in the way.
async fn transact(world: &Rc<World>) -> Result<(), String> {
    for number in 1..=3 {
        let writes = (0..world.chunks).map(|chunk| Write::Increment(chunk * CHUNK_KEYS));
        let writes = writes.map(|write| (write.clone(), world.history.borrow_mut().begin(write))).collect();
        let transaction = Transaction::new(&world.any_proxy(), Name { session: 0, number }, None);
        let has_succeeded =
            transfers::run(world, &transaction, writes).await && transfers::audit(world, world.now()).await;
        come_to_rest(world).await?;
        if has_succeeded {
            return Ok(());
        }
    }
    Err("transactions or snapshots fail after the faults have stopped".to_owned())
}

async fn come_to_rest(world: &World) -> Result<(), String> {
    let deadline = world.now() + RECOVERY_MAX;
    while let Some(work) = unfinished(world) {
        if world.now() > deadline {
            return Err(format!("{work} after {} s without a new fault", RECOVERY_MAX / SECOND));
        }
        world.sleep(250 * MILLISECOND).await;
    }
    Ok(())
}

fn unfinished(world: &World) -> Option<&'static str> {
    let (latest, table) = (world.sets[world.catalog_set].primary().latest(), world.table());
    let primaries = || world.sets.iter().map(|set| set.primary());
    // The record of an overwrite stays for as long as a write may be retried.
    let is_left = |(id, record): (&String, &DocBuf)| id != SWITCH && !record.doc().has("overwrite");
    let states = [
        (world.now() < world.faults_end.get(), "a fault goes on"),
        (Rc::strong_count(&world.racing) > 1, "a request for a value hasn't ended"),
        (!latest.data.catalog().jobs.is_empty(), "a job hasn't ended"),
        (!table.critical_sections.is_empty(), "a range is on hold"),
        (
            table.collections().any(|collection| collection.record.may_have_orphans),
            "a collection is unsettled",
        ),
        (table.temporary_collections().next().is_some(), "a draft is left"),
        (world.proxies.borrow().iter().any(|proxy| !proxy.is_healthy()), "a proxy has no lease"),
        (primaries().any(|member| member.has_open_transaction()), "a transaction is open"),
        (world.proxies.borrow().iter().any(|proxy| proxy.pins_a_write()), "a write keeps its pin"),
        (primaries().any(|member| member.latest().data.ledger.iter().any(is_left)), "a ledger has records"),
    ];
    states.into_iter().find(|(is_so, _)| *is_so).map(|(_, state)| state)
}

//! Applications, and an operator who moves chunks.

use std::ops::Range;
use std::rc::Rc;

use tokio::sync::oneshot;

use super::executor::{MILLISECOND, SECOND, Time};
use super::faults::{FAULT_MAX, any_step};
use super::history::Write;
use super::model::{Event, Id, KEYS, Mark, key_of, namespace_of, twin_of};
use super::proxy::{Level, Proxy, Retry};
use super::world::{Family, SHARDS, Violation, World};
use crate::core::error::{Code, Result};
use crate::core::routing::{Namespace, ShardId};
use crate::core::task::{MoveSpec, ReshardSpec, Task};
use crate::core::wire::Value;

const ATTEMPTS_MAX: usize = 4;

/// One session, with one request at a time.
pub async fn use_cluster(world: Rc<World>, client: u8) {
    let mut number = 0;
    while !world.is_calm.get() {
        hesitate(&world).await;
        number += 1;
        let chunk = world.any_chunk();
        let known = world.history.borrow().ids_in(chunk.clone());
        let (id, new) = (*world.pick(&known), chunk.start + world.roll(0..chunk.len() as u64) as Id);
        let retry = Some(Retry { client, number });
        let whole = id / KEYS * KEYS..(id / KEYS + 1) * KEYS;
        let many = if world.chance(70) { whole } else { chunk };
        let level = *world.pick(&[Level::Local, Level::Local, Level::Lagging, Level::Linearizable]);
        match world.roll(0..20) {
            0..2 if !known.contains(&new) => write(&world, Write::Insert(new), retry).await,
            // The first document stays, so that the chunk always has one whose loss would show.
            2 if id != known[0] => write(&world, Write::Delete(id), retry).await,
            0..11 => write(&world, Write::Increment(id), retry).await,
            11..13 => write(&world, Write::IncrementAll(many), None).await,
            13..17 => {
                drop(ask(&world, async move |world, proxy| read(world, proxy, id..id + 1, level).await).await)
            }
            _ => drop(ask(&world, async move |world, proxy| read(world, proxy, many, level).await).await),
        }
    }
}

/// Writes to the documents of commits under way. Few writes would meet one in the moment that matters, unless
/// they looked for it.
pub async fn intrude(world: Rc<World>, client: u8) {
    let mut number = 0;
    while !world.is_calm.get() {
        let step = *world.pick(&["commit decider", "commit participant", "commit participant", "redo"]);
        world.wait_for_step(step, world.roll(0..2 * SECOND)).await;
        world.sleep(world.roll(0..MILLISECOND << world.roll(0..9))).await;
        if let Some(id) = world.any_intended() {
            number += 1;
            let takes_value = !world.history.borrow().knows(twin_of(id)) && world.chance(30);
            let intrusion = if takes_value { Write::Insert(twin_of(id)) } else { Write::Increment(id) };
            write(&world, intrusion, Some(Retry { client, number })).await;
        }
    }
}

/// Most requests would miss the short steps of a move, unless they waited for one.
pub async fn hesitate(world: &World) {
    world.wait_for_step(any_step(world), world.roll(0..2 * SECOND)).await;
    world.sleep(world.roll(0..10 * MILLISECOND)).await;
}

async fn write(world: &Rc<World>, write: Write, retry: Option<Retry>) {
    let mark = world.history.borrow_mut().begin(write.clone());
    note!(world, "a client asks for w{mark}: {write:?}");
    for _ in 0..if retry.is_some() { ATTEMPTS_MAX } else { 1 } {
        let write = write.clone();
        let attempt =
            async move |world: &World, proxy: &Rc<Proxy>| attempt(world, proxy, write, mark, retry).await;
        if ask(world, attempt).await.is_some_and(|result| !result.is_err_and(|error| error.is_transient())) {
            return;
        }
        // The first attempt may be stuck in a paused proxy. Some retries wait for it to land, and for a move after that.
        let is_any_paused =
            world.proxies.borrow().iter().any(|proxy| proxy.is_serving() && !proxy.process.is_awake());
        if is_any_paused && retry.is_some() && world.chance(40) {
            world.wait_for_step("late write", FAULT_MAX).await;
            world.wait_for_step("await readers", 6 * SECOND).await;
        }
        hesitate(world).await;
    }
}

/// Whatever the proxy answers counts as a promise, even if the client no longer listens.
pub async fn attempt(
    world: &World,
    proxy: &Rc<Proxy>,
    write: Write,
    mark: Mark,
    retry: Option<Retry>,
) -> Result<()> {
    let began = world.now();
    let written = proxy.write(&write, mark, retry).await.inspect_err(|error| {
        note!(world, "{proxy} fails w{mark}: {error}");
        if error.is(Code::DUPLICATE_KEY) && !world.history.borrow().knows(twin_of(write.ids().start)) {
            world.violate(Violation::DoubledWrite, format!("w{mark} clashed with an attempt of its own"));
        }
    })?;
    let as_of = written.deposed.map_or(began, |deposed| deposed.min(began));
    if written.has_matched || matches!(write, Write::IncrementAll(_)) {
        note!(world, "{proxy} acknowledges w{mark}");
        if world.history.borrow_mut().acknowledge(mark, as_of, world.now()) {
            world.count("acknowledged writes");
        }
    } else {
        note!(world, "{proxy} finds no document for w{mark}");
        world.check(write.ids(), &[], as_of);
    }
    Ok(())
}

/// As on one replica set, a member that lags or is deposed may lack what was written since.
pub async fn read(world: &World, proxy: &Rc<Proxy>, ids: Range<Id>, level: Level) -> Result<()> {
    let began = world.now();
    note!(world, "{proxy} begins a {level:?} read of {ids:?} by v{}", proxy.table().version);
    let (found, as_of) = proxy.find(ids.clone(), level).await?;
    world.count("checked reads");
    world.check(ids, &found, as_of.min(began));
    Ok(())
}

/// Sends a request to any proxy. `None` if the client hears no answer.
async fn ask(
    world: &Rc<World>,
    request: impl AsyncFnOnce(&World, &Rc<Proxy>) -> Result<()> + 'static,
) -> Option<Result<()>> {
    ask_at(world, world.any_proxy(), request).await
}

/// Waits for the answer as long as some client would.
pub async fn ask_at<T: 'static>(
    world: &Rc<World>,
    proxy: Rc<Proxy>,
    request: impl AsyncFnOnce(&World, &Rc<Proxy>) -> Result<T> + 'static,
) -> Option<Result<T>> {
    let patience = *world.pick(&[10 * MILLISECOND, SECOND, 4 * SECOND, 15 * SECOND]);
    ask_within(world, proxy, patience, request).await.filter(|_| world.chance(85))
}

pub async fn ask_within<T: 'static>(
    world: &Rc<World>,
    proxy: Rc<Proxy>,
    patience: Time,
    request: impl AsyncFnOnce(&World, &Rc<Proxy>) -> Result<T> + 'static,
) -> Option<Result<T>> {
    let proxy = Some(proxy).filter(|proxy| proxy.is_serving())?;
    let ((sender, answer), shared) = (oneshot::channel(), world.clone());
    let transit: Time = if world.chance(3) { world.roll(0..3 * SECOND) } else { 0 };
    proxy.spawn(async move |proxy| {
        shared.sleep(transit).await;
        let _ = sender.send(request(&shared, &proxy).await);
    });
    tokio::select! {
        biased;
        answer = answer => answer.ok(),
        () = world.sleep(patience) => None,
    }
}

pub async fn move_chunks(world: Rc<World>) {
    while !world.is_calm.get() {
        let id = world.any_chunk().start;
        if world.rewrites && world.chance(60) {
            queue_rewrite(&world, id / KEYS);
        } else {
            queue_move(&world, id);
        }
        // A move takes as long to simulate as several transactions.
        world.sleep(world.roll(0..if world.family == Family::Transactions { 14 } else { 6 } * SECOND)).await;
    }
}

/// Moves the chunk of `id` to another shard, which it gives, unless the queue is long. Other chunks of
/// its donor may move in the same pass.
pub fn queue_move(world: &World, id: Id) -> Option<ShardId> {
    let (member, table, scope) =
        (world.sets[world.catalog_set].primary(), world.table(), namespace_of(id / KEYS));
    if member.latest().data.catalog().jobs.len() >= 3 {
        return None;
    }
    let collection = table.sharded(&scope).unwrap();
    let chunk = collection.chunks.containing(&key_of(id));
    let any_other = || ShardId((chunk.shard.0 + world.roll(1..SHARDS as u64) as u16) % SHARDS as u16);
    let (to, mut chunks) = (any_other(), Vec::new());
    for other in collection.chunks.all().filter(|other| other.shard == chunk.shard) {
        match other.id == chunk.id {
            true => chunks.push((other.range.clone(), to)),
            false => chunks.extend(world.chance(60).then(|| (other.range.clone(), any_other()))),
        }
    }
    note!(world, "the operator moves {chunks:?}");
    let task = Task::Move(MoveSpec::of_chunks(collection, chunks.into_iter().collect())?);
    queue(world, scope, task);
    Some(to)
}

/// Reshards a collection into any chunks on any shards, or brings it all to one shard.
fn queue_rewrite(world: &World, collection: Id) {
    if world.sets[world.catalog_set].primary().latest().data.catalog().jobs.len() >= 2 {
        return;
    }
    let any_shard = || ShardId(world.roll(0..SHARDS as u64) as u16);
    let task = if world.chance(70) {
        let cuts = (1..8).filter(|_| world.chance(40)).map(|cut| raw! { "k" => cut * 50 });
        let ranges =
            [raw! { "k" => Value::MIN_KEY }].into_iter().chain(cuts).map(|min| (min, any_shard())).collect();
        Task::Reshard(ReshardSpec {
            key: raw! { "k" => 1 },
            chunks: None,
            zones: None,
            shards: Vec::new(),
            ranges,
            old_layout: Default::default(),
        })
    } else {
        Task::Gather { to: any_shard(), is_sharded: true }
    };
    note!(world, "the operator asks for {task:?} of db.{collection}");
    queue(world, namespace_of(collection), task);
}

/// Cancels the job that is running on a collection, if there is one.
pub fn cancel_job(world: &World, scope: &Namespace) {
    let member = world.sets[world.catalog_set].primary();
    member.write(Event::Nothing, |data| {
        let jobs = Rc::make_mut(&mut data.catalog_mut().jobs).iter_mut();
        jobs.filter(|job| job.started && job.scope == *scope).for_each(|job| job.cancelled = true);
    });
    world.count("cancellations");
    world.announce_change(&member);
}

/// Moves the chunk of a late write back to the shard on which it landed, where a retry then finds its history.
pub fn queue_return(world: &World, id: Id, to: ShardId) {
    let (table, scope) = (world.table(), namespace_of(id / KEYS));
    let collection = table.sharded(&scope).unwrap();
    let chunk = (collection.chunks.containing(&key_of(id)).range.clone(), to);
    if let Some(spec) = MoveSpec::of_chunks(collection, [chunk].into_iter().collect()) {
        note!(world, "the operator moves the chunk of document {id} back to {to:?}");
        queue(world, scope, Task::Move(spec));
    }
}

fn queue(world: &World, scope: Namespace, task: Task) {
    world.queue(&world.sets[world.catalog_set].primary(), scope, task);
}

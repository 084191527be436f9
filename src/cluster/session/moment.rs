//! Has a transaction or a read see one moment of the whole cluster.
//!
//! Picking a time for all shards costs a few round trips, so a transaction normally opens on each shard as that
//! shard is then. If it only changes documents, its locks keep what it saw true until it commits. Otherwise a
//! time is picked afterwards, and its reads are checked against that. Transactions of a kind that has lately
//! needed the check open at a picked time from the start, and can't fail it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::try_join_all;

use super::concern::{check_snapshot, time_in};
use super::footprint::Read;
use super::{Caller, Transaction};
use crate::cluster::backend::Backend;
use crate::cluster::commit::commands::finds;
use crate::cluster::commit::snapshot::{Snapshot, answering};
use crate::cluster::context::LiveLedgers;
use crate::cluster::fence::access::{LedgerView, ShardAccess};
use crate::cluster::fence::ledger::{LEDGER, Ledger};
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{Access, and};
use crate::core::routing::{Namespace, OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf, List, Timestamp, ValueBuf, pack, unpack};
use crate::support::clock::Moment;

const KINDS: usize = 4096;
/// For how many transactions a kind keeps picking a time first, after one has needed the check or failed it.
const AFTER_CHECK: u8 = 16;
const AFTER_FAILURE: u8 = u8::MAX;
/// With more writes or versions than this to look at, the check fails.
pub(super) const WRITES_MAX: usize = 10_000;
const VERSIONS_MAX: usize = 32;

/// For each kind of transaction, how many more are to pick a time first.
pub(super) struct Habits {
    counts: Box<[AtomicU8]>,
    hasher: RandomState,
}

impl Default for Habits {
    fn default() -> Self {
        Habits { counts: (0..KINDS).map(|_| AtomicU8::new(0)).collect(), hasher: RandomState::new() }
    }
}

impl Habits {
    pub fn kind_of(&self, first: &Command) -> usize {
        self.hasher.hash_one((first.name, first.database, first.subject.bytes)) as usize % KINDS
    }

    fn raise(&self, kind: usize, count: u8) {
        self.counts[kind].fetch_max(count, Relaxed);
    }

    /// Whether the next transaction of this kind is to pick a time first.
    fn take(&self, kind: usize) -> bool {
        self.counts[kind].fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    }
}

impl Caller<'_> {
    /// Gives the time at which a read with the concern `snapshot`, outside a transaction, reads every shard.
    pub async fn pick_time(&self, access: &Access) -> Result<Timestamp> {
        let named = self.command.read_concern.and_then(|concern| time_in(concern, "atClusterTime"));
        let (ledgers, scopes, began) =
            (LiveLedgers(self.cluster), self.scopes(&access.namespaces), Moment::now());
        loop {
            let snapshot = self.snapshot_at(named).await?;
            let may_choose_again =
                named.is_none() && Moment::now().since(began) < self.cluster.failover_wait();
            match self.in_time(snapshot.check(&ledgers, &access.shards, &scopes)).await {
                // The choice leaves out a shard that is slow or has no primary, and drivers don't retry this error.
                Err(error) if error.is(Code::SNAPSHOT_UNAVAILABLE) && may_choose_again => {}
                checked => return checked.and(Ok(snapshot.time)),
            }
        }
    }

    /// What a read of these names may see. One that the catalog doesn't list may be a view on any collection
    /// of its database.
    fn scopes(&self, namespaces: &[Namespace]) -> Vec<Namespace> {
        let table = self.cluster.table();
        let scope = |name: &Namespace| match table.collection(name) {
            Some(_) => name.clone(),
            None => Namespace::of_database(name.database()),
        };
        namespaces.iter().map(scope).collect()
    }

    async fn snapshot_at(&self, named: Option<Timestamp>) -> Result<Arc<Snapshot>> {
        let (ledgers, clock) = (LiveLedgers(self.cluster), &self.cluster.clock);
        let Some(time) = named else {
            return self.in_time(async { Ok(self.cluster.snapshots.latest(&ledgers).await) }).await;
        };
        // The time may be from another proxy.
        if time > clock.now() {
            answering(&ledgers).await;
        }
        if time > clock.now() {
            let cause =
                format!("the atClusterTime {time} is ahead of the cluster time, which is {}", clock.now());
            return Err(Error::new(Code::INVALID_OPTIONS, cause));
        }
        Ok(self.cluster.snapshots.at(time))
    }

    /// A session that has seen a commit on its decider must see it on the other shards too. So a read after
    /// `time` waits for the commits that may have been decided by then.
    pub async fn await_commits(&self, access: &Access, time: Timestamp, allows_partial: bool) -> Result<()> {
        let scopes = self.scopes(&access.namespaces);
        let await_on = async |id| {
            let shard = self.cluster.shard(id)?;
            let open = shard.read_ledger(LedgerView::Local).await?.open.into_iter();
            let earlier = open.filter(|intent| intent.time < time && intent.touches(&scopes));
            let outlasting = shard.outlast(earlier.map(|intent| intent.id).collect(), LedgerView::Local);
            tokio::time::timeout(self.cluster.failover_wait(), outlasting).await.unwrap_or_else(|_| {
                let cause = format!("a transaction has yet to finish on the shard {}", shard.name());
                Err(Error::new(Code::EXCEEDED_TIME_LIMIT, format!("{cause}; see `shardgate status`")))
            })
        };
        let may_have_intents = |id: &ShardId| self.cluster.shard(*id).is_ok_and(|own| own.may_have_intents());
        let unless_down =
            async |id| match self.unless_absent(allows_partial, id, Box::pin(await_on(id))).await {
                Err(error) if allows_partial && error.is(Code::NO_SUCH_MEMBER) => Ok(()),
                outcome => outcome,
            };
        self.in_time(try_join_all(access.shards.iter().filter(may_have_intents).map(unless_down)))
            .await
            .map(drop)
    }
}

impl Transaction {
    fn level(&self) -> Option<&str> {
        self.read_concern.as_ref()?.doc().str("level")
    }

    /// Call this before each statement, with what it touches.
    pub(super) async fn open(&self, caller: &Caller<'_>, access: &Access, habits: &Habits) -> Result<()> {
        let table = self.table();
        if let Some(time) = self.named_time() {
            // Only the first statement on a shard names the time, but any may read a collection that has moved since.
            let copies = access
                .namespaces
                .iter()
                .filter_map(|name| table.collection(name))
                .flat_map(|own| &own.record.shard_copies);
            let used = copies.filter(|shard_copy| access.shards.contains(shard_copy.shard));
            check_snapshot(time, used.filter_map(|shard_copy| shard_copy.min_cluster_time).max())?;
        }
        if table.shards().len() == 1 {
            return Ok(());
        }
        // A shard refuses other levels, and creates nothing at a picked time.
        let can_pick = matches!(self.level(), None | Some("local" | "majority" | "snapshot"))
            && !matches!(caller.command.id, CommandId::Create | CommandId::CreateIndexes);
        let reads_several = access.shards.len() > 1 && !access.writes;
        if caller.command.starts_transaction
            && can_pick
            && (self.named_time().is_some() || reads_several || habits.take(self.kind))
        {
            let snapshot = Box::pin(caller.snapshot_at(self.named_time())).await?;
            self.state.lock().snapshot = Some(snapshot);
        }
        let Some(snapshot) = self.state.lock().snapshot.clone() else { return Ok(()) };
        let (ledgers, scopes) = (LiveLedgers(caller.cluster), caller.scopes(&access.namespaces));
        caller.in_time(Box::pin(snapshot.check(&ledgers, &access.shards, &scopes))).await
    }

    /// With the concern `snapshot`, no reply may show two moments, whether or not the transaction commits.
    pub(super) fn is_checked_each_time(&self) -> bool {
        self.level() == Some("snapshot")
    }

    /// One shard by itself may lack its part of a commit, and yet have a write that followed from another part.
    pub(super) fn may_see_half(&self, caller: &Caller) -> bool {
        let state = self.state.lock();
        let is_used = |shard| caller.cluster.shard(shard).is_ok_and(|own| own.may_have_intents());
        state.snapshot.is_none()
            && state.footprint.loose_reads().next().is_some()
            && state.first.is_some_and(is_used)
    }

    /// Whether a commit was under way on what it has read, when it opened on its first shard.
    async fn sees_intent(&self, caller: &Caller<'_>) -> Result<bool> {
        let unread = {
            let state = self.state.lock();
            state.first.filter(|_| state.open_intents.is_none())
        };
        if let Some(shard) = unread {
            let find = raw! { "find" => LEDGER, "projection" => raw! { "changes" => 0 }, "hint" => "_id_", "batchSize" => i32::MAX };
            let ledger = Namespace::new(OWN_DATABASE, LEDGER);
            let Some(records) = self.read(caller, shard, &ledger, vec![find]).await? else { return Ok(true) };
            self.state.lock().open_intents =
                Some(Ledger::new(0, None, records.iter().map(DocBuf::doc))?.open);
        }
        let state = self.state.lock();
        let scopes =
            caller.scopes(&Vec::from_iter(state.footprint.loose_reads().map(|read| read.scope.clone())));
        Ok(state.open_intents.iter().flatten().any(|intent| intent.touches(&scopes)))
    }

    /// Fails unless all that the transaction has seen was true at one moment.
    pub(super) async fn check_moment(&self, caller: &Caller<'_>, habits: &Habits) -> Result<()> {
        let is_alone = self.state.lock().participants.len() < 2;
        if is_alone && !(self.may_see_half(caller) && Box::pin(self.sees_intent(caller)).await?) {
            return Ok(());
        }
        let mut unchecked: BTreeMap<(ShardId, Timestamp), Vec<Read>> = BTreeMap::new();
        let known = {
            let state = self.state.lock();
            if state.footprint.loose_reads().next().is_none() {
                return Ok(());
            }
            for read in state.footprint.loose_reads().filter(|read| !read.is_checked) {
                if let Some(sees) = state.participants.get(&read.shard).and_then(|own| own.sees) {
                    unchecked.entry((read.shard, sees)).or_default().push(read.clone());
                }
            }
            state.snapshot.clone()
        };
        habits.raise(self.kind, AFTER_CHECK);
        if unchecked.is_empty() {
            return Ok(());
        }
        let checking = async {
            let snapshot = match known {
                Some(known) => known,
                None => caller.snapshot_at(None).await?,
            };
            let (shards, namespaces) =
                (unchecked.keys().map(|(shard, _)| *shard).collect(), caller.scopes(&self.namespaces()));
            snapshot.check(&LiveLedgers(caller.cluster), &shards, &namespaces).await?;
            let check = |(&(shard, sees), reads): (&(ShardId, Timestamp), &Vec<Read>)| {
                Check { transaction: self, caller, shard, sees, time: snapshot.time }.holds(reads.clone())
            };
            let checks = Vec::from_iter(unchecked.iter().map(check));
            let holds = try_join_all(checks).await?.into_iter().all(|holds| holds);
            Ok::<_, Error>(holds.then_some(snapshot))
        };
        let Some(snapshot) = Box::pin(checking).await? else {
            habits.raise(self.kind, AFTER_FAILURE);
            let cause =
                "another write changed what this transaction had read, while it went from shard to shard";
            return Err(Error::new(Code::NO_SUCH_TRANSACTION, format!("{cause}; start it again")));
        };
        let mut state = self.state.lock();
        state.snapshot = Some(snapshot);
        state.footprint.mark_checked();
        Ok(())
    }
}

/// Compares what a transaction sees on one shard with that shard at `time`.
struct Check<'a> {
    transaction: &'a Transaction,
    caller: &'a Caller<'a>,
    shard: ShardId,
    /// The transaction sees every write up to this time, and some of those after it.
    sees: Timestamp,
    time: Timestamp,
}

type Versions = BTreeMap<ValueBuf, DocBuf>;

impl Check<'_> {
    async fn holds(self, mut reads: Vec<Read>) -> Result<bool> {
        let backend = self.caller.cluster.backend(self.shard)?;
        widen_views(&backend, &mut reads).await?;
        let scopes = Vec::from_iter(BTreeSet::from_iter(reads.iter().map(|read| read.scope.clone())));
        let Some(writes) = backend.writes_after(self.sees, &scopes, WRITES_MAX).await? else {
            return Ok(false);
        };
        let mut written: BTreeMap<Namespace, BTreeMap<ValueBuf, Vec<Timestamp>>> = BTreeMap::new();
        for write in writes.into_iter().filter(|write| write.time <= self.time) {
            if !self.transaction.state.lock().footprint.is_locked(&write.namespace, &write.id) {
                written.entry(write.namespace).or_default().entry(write.id).or_default().push(write.time);
            }
        }
        let mut versions_left = VERSIONS_MAX;
        for (namespace, written) in &written {
            let Some(ids) = self.relevant(namespace, Vec::from_iter(written.keys().cloned()), &reads).await?
            else {
                return Ok(false);
            };
            let Some(seen) = self.seen(namespace, finds(namespace, &ids)).await? else { return Ok(false) };
            let true_then = self.at(self.time, namespace, finds(namespace, &ids)).await?;
            let mut doubtful: BTreeMap<Timestamp, Vec<ValueBuf>> = BTreeMap::new();
            for id in ids.iter().filter(|id| seen.get(id) != true_then.get(id)) {
                let found = self
                    .transaction
                    .state
                    .lock()
                    .write_sets
                    .get(&self.shard)
                    .and_then(|set| set.found(namespace, id));
                match found {
                    Some(found) if found.as_ref() == true_then.get(id) => continue,
                    Some(_) => return Ok(false),
                    None => {}
                }
                for &time in written.get(id).into_iter().flatten() {
                    doubtful.entry(time).or_default().push(id.clone());
                }
            }
            // Either the transaction has changed each of these documents, or it still sees one of the older versions.
            for (time, ids) in doubtful {
                let before = self.at(unpack(pack(time) - 1), namespace, finds(namespace, &ids)).await?;
                if ids.iter().any(|id| before.get(id) == seen.get(id)) || versions_left == 0 {
                    return Ok(false);
                }
                versions_left -= 1;
            }
        }
        Ok(true)
    }

    /// Those of the `ids` that some read matches, in the transaction or at the time.
    async fn relevant(
        &self,
        namespace: &Namespace,
        ids: Vec<ValueBuf>,
        reads: &[Read],
    ) -> Result<Option<Vec<ValueBuf>>> {
        let (among, mut relevant) =
            (raw! { "_id" => raw! { "$in" => ids.iter().collect::<List>() } }, BTreeSet::new());
        for read in reads.iter().filter(|read| read.scope.overlaps(namespace)) {
            let Some(query) = read.query.as_ref().map(DocBuf::doc) else { return Ok(Some(ids)) };
            let query = query.with("filter", and(query.doc("filter").unwrap_or(Doc::EMPTY), among.doc()));
            let find = raw! { "find" => namespace.collection(), "projection" => raw! { "_id" => 1 } };
            let find = find.into_builder().extend(query.doc()).finish();
            let Some(seen) = self.seen(namespace, vec![find.clone()]).await? else { return Ok(None) };
            relevant
                .extend(seen.into_keys().chain(self.at(self.time, namespace, vec![find]).await?.into_keys()));
        }
        Ok(Some(relevant.into_iter().collect()))
    }

    async fn seen(&self, namespace: &Namespace, finds: Vec<DocBuf>) -> Result<Option<Versions>> {
        Ok(self.transaction.read(self.caller, self.shard, namespace, finds).await?.map(by_id))
    }

    async fn at(&self, time: Timestamp, namespace: &Namespace, finds: Vec<DocBuf>) -> Result<Versions> {
        let (backend, mut found) = (self.caller.cluster.backend(self.shard)?, Vec::new());
        for find in finds {
            let find =
                find.doc().with("readConcern", raw! { "level" => "snapshot", "atClusterTime" => time });
            found.extend(backend.read(namespace.database(), find).await?);
        }
        Ok(by_id(found))
    }
}

fn by_id(documents: Vec<DocBuf>) -> Versions {
    documents.into_iter().filter_map(|own| Some((own.doc().get("_id")?.to_buf(), own))).collect()
}

/// A view may show any collection of its database, and a filter on it says nothing of those.
async fn widen_views(backend: &Backend, reads: &mut [Read]) -> Result<()> {
    for database in BTreeSet::from_iter(reads.iter().map(|read| read.scope.database().to_owned())) {
        let list = raw! { "listCollections" => 1, "nameOnly" => true, "filter" => raw! { "type" => "view" } };
        let views = backend.read(&database, list).await?;
        let views = Vec::from_iter(
            views.iter().filter_map(|view| Some(Namespace::new(&database, view.doc().str("name")?))),
        );
        for read in reads.iter_mut().filter(|read| views.contains(&read.scope)) {
            (read.scope, read.query) = (Namespace::of_database(&database), None);
        }
    }
    Ok(())
}

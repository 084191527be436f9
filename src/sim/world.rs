//! All that one schedule has: the replica sets, the proxies, and the record of what happened.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, Range};
use std::rc::Rc;
use std::sync::Arc;

use bson::oid::ObjectId;
use tokio::sync::oneshot;

use super::executor::{Executor, Process, SECOND, Time};
use super::faults::Focus;
use super::history::History;
use super::model::{Catalog, Concern, Data, Id, KEYS, ReplicaSet, Weather, namespace_of, owner_of};
use super::proxy::Proxy;
use crate::cluster::catalog::LeaderRecord;
use crate::core::routing::Table;
use crate::core::routing::fixture::MemoryCatalog;

pub const SHARDS: usize = 3;
/// The schedules from this seed on also reshard and gather collections.
pub const REWRITING: u64 = 1_000_000_000;
/// Those from this seed on have transactions, and only a few of them reshard.
pub const TRANSACTING: u64 = 2 * REWRITING;
/// Those from this seed on have clients that race for the values of a global index.
pub const RACING: u64 = 3 * REWRITING;
/// The keys of each chunk. The last one goes on to `MaxKey`.
pub const CHUNK_KEYS: Id = 100;

/// Adds a line to the trace, if one is kept.
macro_rules! note {
    ($world:expr, $($format:tt)+) => {
        if $world.is_tracing() {
            $world.note(format_args!($($format)+));
        }
    };
}

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Moves,
    Rewrites,
    Transactions,
    Values,
}

impl Family {
    pub fn of(seed: u64) -> Family {
        match seed {
            ..REWRITING => Family::Moves,
            REWRITING..TRANSACTING => Family::Rewrites,
            TRANSACTING..RACING => Family::Transactions,
            RACING.. => Family::Values,
        }
    }
}

/// A part of the protocol that a run can leave out, to show that the checks then fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    LeaseCheckOnReply,
    WaitAfterRevocation,
    Token,
    OwnershipFilter,
    RetryRecord,
    Quarantine,
    LinearizableRenewal,
    RenewalAfterCommit,
    DrainBeforeSwitch,
    FreshScanAfterSync,
    ChangesSinceCheckpoint,
    StartedDecider,
    MajorityForIntent,
    MarkerAfterIntent,
    LifetimeMargin,
    MajorityForDecision,
    MajorityForParticipant,
    EndingTheDecider,
    LinearizableLedger,
    Redo,
    RedoOnce,
    SparingTransactions,
    DeletingIntruders,
    TermCheck,
    BlockingOnOverdueIntents,
    VouchingOnReply,
    OverwriteRecord,
    ReplayCheckAfterRedo,
    BarrierAwaitsIntents,
    OneClock,
    TornCheck,
    RoutingCheckAfterTime,
    Probe,
    ProbeAfterWrite,
    ProbedTerm,
    LinearizableConfirmation,
    GuardedPlan,
    ClearingOrphans,
    DoubtingCopies,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    TwoOwners,
    /// A read, or the data at the end, lacks an acknowledged write.
    MissingWrite,
    DoubledWrite,
    DoubledDocument,
    /// The data at the end has only some writes of a transaction.
    PartialTransaction,
    /// A snapshot has only some.
    TornSnapshot,
    /// Either has a write of a transaction that its client was told had aborted.
    AbortedWrite,
    /// A redo couldn't write a document, though its shard had aborted no transaction of its own accord.
    NeedlessConflict,
    /// Two documents have the same value of the global index, each on its owner.
    DoubledValue,
    /// A write was refused a value that no document can have held.
    FalseDuplicate,
    NoProgress,
}

#[derive(Default)]
pub struct Report {
    pub violations: Vec<(Violation, String)>,
    pub counts: BTreeMap<&'static str, u64>,
    pub trace: Option<Vec<String>>,
}

pub struct World {
    pub executor: Rc<Executor>,
    /// Runs the clients, the faults and mongod's own work, and is never stopped.
    pub outside: Rc<Process>,
    /// The shards by number, and then the catalog if it has a set of its own.
    pub sets: Vec<Rc<ReplicaSet>>,
    pub catalog_set: usize,
    pub weather: Rc<Weather>,
    /// The latest run of each proxy.
    pub proxies: RefCell<Vec<Rc<Proxy>>>,
    pub collections: Id,
    pub chunks: Id,
    /// The chunk that gets most of the requests and moves, so that they meet.
    pub hot: Range<Id>,
    pub hold_limit_ms: u64,
    pub family: Family,
    pub rewrites: bool,
    /// The shards' `transactionLifetimeLimitSeconds`.
    pub lifetime: Time,
    pub focus: Option<Focus>,
    /// Otherwise those reads are lost, and requests wait for a renewal.
    pub reads_min_times: bool,
    pub history: RefCell<History>,
    /// Each request of a rival keeps a clone of this until it ends, or its proxy dies.
    pub racing: Rc<()>,
    /// This is set once no more faults begin.
    pub is_calm: Cell<bool>,
    /// When the last fault of a known length is over.
    pub faults_end: Cell<Time>,
    pub report: RefCell<Report>,
    off: Option<Safeguard>,
    serial: Cell<u64>,
    traps: RefCell<Vec<(&'static str, Trap)>>,
}

type Trap = Rc<Cell<Option<Box<dyn FnOnce(Option<&Rc<Proxy>>)>>>>;

impl World {
    pub fn new(seed: u64, off: Option<Safeguard>, is_tracing: bool) -> Rc<Self> {
        let (executor, family) = (Executor::new(seed), Family::of(seed));
        let (collections, chunks) = (executor.roll(1..3) as Id, executor.roll(2..5) as Id);
        // The model's shards have one global index for all their documents.
        let collections = if family == Family::Values { 1 } else { collections };
        let cuts: Vec<String> = (1..chunks).map(|cut| format!(r#"{{"k": {}}}"#, cut * CHUNK_KEYS)).collect();
        let cuts: Vec<&str> = cuts.iter().map(String::as_str).collect();
        let (mut routing, mut history) = (MemoryCatalog::new(), History::default());
        let catalog_set = *executor.pick(&[0, SHARDS]);
        let mut data = vec![Data::default(); SHARDS.max(catalog_set + 1)];
        for collection in 0..collections {
            routing.shard(namespace_of(collection).as_str(), r#"{"k": 1}"#, &cuts, |record| {
                if family == Family::Values {
                    let index = raw! { "key" => raw! { "v" => 1 }, "name" => "v_1", "unique" => true, "sparse" => true };
                    (record.global_indexes, record.has_receipts) = (vec![index], true);
                }
            });
            for key in (0..chunks * CHUNK_KEYS).step_by(CHUNK_KEYS as usize / 2) {
                let id = collection * KEYS + key;
                let owner = usize::from(owner_of(&routing.table, id).0);
                Rc::make_mut(&mut data[owner].documents).insert(id, [history.preload(id)].into());
            }
        }
        let catalog =
            Catalog { routing: routing.into(), leader: LeaderRecord::default(), jobs: Rc::default() };
        data[catalog_set].catalog = Some(catalog.into());
        let sets =
            data.into_iter().enumerate().map(|(set, data)| ReplicaSet::new(&executor, set, data).into());
        let hot = executor.roll(0..chunks as u64) as Id * CHUNK_KEYS;
        Rc::new(World {
            outside: Process::new(&executor),
            sets: sets.collect(),
            catalog_set,
            weather: Rc::default(),
            proxies: RefCell::default(),
            collections,
            chunks,
            hot: hot..hot + CHUNK_KEYS,
            hold_limit_ms: *executor.pick(&[100, 500]),
            family,
            rewrites: family == Family::Rewrites || (family == Family::Transactions && seed % 8 == 5),
            lifetime: *executor.pick(&[9, 10, 14]) * SECOND,
            focus: Focus::of(seed),
            reads_min_times: matches!(seed % 4, 0 | 3),
            history: history.into(),
            racing: Rc::default(),
            is_calm: Cell::new(false),
            faults_end: Cell::new(0),
            report: RefCell::new(Report { trace: is_tracing.then(Vec::new), ..Report::default() }),
            off,
            serial: Cell::new(0),
            traps: RefCell::default(),
            executor,
        })
    }

    pub fn has(&self, safeguard: Safeguard) -> bool {
        self.off != Some(safeguard)
    }

    /// The concern of a write that this safeguard has wait for a majority.
    pub fn majority_for(&self, safeguard: Safeguard) -> Concern {
        if self.has(safeguard) { Concern::Majority } else { Concern::Local }
    }

    /// Stands in for a random id.
    pub fn serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    /// These rise as real ones do, but are the same in each run of a seed.
    pub fn object_id(&self) -> ObjectId {
        let mut bytes = [0; 12];
        bytes[4..].copy_from_slice(&self.serial().to_be_bytes());
        ObjectId::from_bytes(bytes)
    }

    /// The routing on the catalog's true primary.
    pub fn table(&self) -> Arc<Table> {
        self.sets[self.catalog_set].primary().latest().data.catalog().routing.table.clone()
    }

    pub fn any_proxy(&self) -> Rc<Proxy> {
        self.pick(&self.proxies.borrow()).clone()
    }

    pub fn any_chunk(&self) -> Range<Id> {
        if self.chance(60) { self.hot.clone() } else { self.chunk_at_random() }
    }

    pub fn chunk_at_random(&self) -> Range<Id> {
        let collection = self.roll(0..self.collections as u64) as Id;
        let first = collection * KEYS + self.roll(0..self.chunks as u64) as Id * CHUNK_KEYS;
        first..first + CHUNK_KEYS
    }

    /// A document that a commit under way has yet to write.
    pub fn any_intended(&self) -> Option<Id> {
        let latest = Vec::from_iter(self.sets.iter().map(|set| set.primary().latest()));
        let ids = Vec::from_iter(latest.iter().flat_map(|entry| entry.data.intended()));
        (!ids.is_empty()).then(|| *self.pick(&ids))
    }

    /// Runs `spring` when a proxy next reaches a step of this name, or else after `patience`.
    pub fn trap(
        &self,
        step: &'static str,
        patience: Time,
        spring: impl FnOnce(Option<&Rc<Proxy>>) + 'static,
    ) {
        let trap: Trap = Rc::new(Cell::new(Some(Box::new(spring))));
        self.traps.borrow_mut().push((step, trap.clone()));
        self.at(self.now() + patience, move || trap.take().map_or((), |spring| spring(None)));
    }

    pub async fn wait_for_step(&self, step: &'static str, patience: Time) {
        let (sender, receiver) = oneshot::channel();
        self.trap(step, patience, move |_| sender.send(()).unwrap_or_default());
        let _ = receiver.await;
    }

    pub fn spring_traps(&self, step: &'static str, proxy: &Rc<Proxy>) {
        let sprung: Vec<_> = self.traps.borrow_mut().extract_if(.., |trap| trap.0 == step).collect();
        sprung.iter().filter_map(|(_, trap)| trap.take()).for_each(|spring| spring(Some(proxy)));
    }

    pub fn count(&self, what: &'static str) {
        *self.report.borrow_mut().counts.entry(what).or_default() += 1;
    }

    pub fn violate(&self, violation: Violation, detail: String) {
        note!(self, "!!! {violation:?}: {detail}");
        self.report.borrow_mut().violations.push((violation, detail));
    }

    pub fn is_tracing(&self) -> bool {
        self.report.borrow().trace.is_some()
    }

    pub fn note(&self, line: fmt::Arguments) {
        let line = format!("{:3}.{:06} {line}", self.now() / SECOND, self.now() % SECOND);
        self.report.borrow_mut().trace.get_or_insert_default().push(line);
    }

    /// Breaks the cycles of references.
    pub fn end(&self) -> Report {
        self.executor.clear();
        drop((self.traps.take(), self.proxies.take()));
        self.report.take()
    }
}

impl Deref for World {
    type Target = Executor;

    fn deref(&self) -> &Executor {
        &self.executor
    }
}

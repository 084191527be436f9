//! A replica set: a line of primaries, each with its own copy of the oplog.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::{Data, Id, Marks, Transactions, store};
use crate::core::error::{Code, Error, Result};
use crate::core::wire::Timestamp;
use crate::sim::executor::{Executor, MILLISECOND, SECOND, Time};

/// Cluster time runs ten times too fast. A barrier waits 10 s of it for a revoked proxy's writes to expire,
/// and at the true rate few pauses would last long enough to land a late write.
const CLUSTER_SECOND: Time = SECOND / 10;
pub const FIRST_TIME: Timestamp = Timestamp { time: 0, increment: 1 };

pub struct ReplicaSet {
    /// A member's term is its index here. Only the last one can reach a majority.
    pub members: RefCell<Vec<Rc<Member>>>,
}

/// The primary of one term.
pub struct Member {
    pub set: usize,
    pub term: usize,
    /// The first term of its process, which may have been elected again since.
    pub node: usize,
    /// When it lost its majority. It goes on as if it were the primary until `steps_down`.
    pub deposed: Cell<Time>,
    pub steps_down: Cell<Time>,
    /// No write reaches a majority before this.
    pub stalled_until: Cell<Time>,
    /// Set if it had nothing to roll back, so that its cursors go on into the next term.
    pub follows: RefCell<Option<Rc<Member>>>,
    pub transactions: Transactions,
    pub executor: Rc<Executor>,
    /// The highest cluster time that a request has carried.
    heard: Cell<Timestamp>,
    log: RefCell<Vec<Rc<Entry>>>,
    /// By how much its wall clock is ahead.
    skew: Time,
    sockets: Rc<RefCell<Vec<Weak<Socket>>>>,
    operations: RefCell<Vec<Weak<Operation>>>,
}

pub struct Entry {
    pub time: Timestamp,
    pub event: Event,
    /// All the data after this write.
    pub data: Data,
    pub election: i64,
    pub written: Time,
    committed: Time,
}

/// What a change stream tells of a write.
pub enum Event {
    Nothing,
    Changed(Vec<Id>),
    /// A client's transaction or a redo has changed these.
    Committed(Vec<Id>),
    Marker(u64),
}

/// A connection for clients' requests. It is open while the proxy or a request in transit has it.
pub struct Socket {
    pub member: Rc<Member>,
    pub name: Arc<str>,
}

/// Work that lasts, and so can be killed: an update of many documents, or a write that waits for a lock.
pub struct Operation {
    name: Arc<str>,
    pub is_killed: Cell<bool>,
}

impl ReplicaSet {
    pub fn new(executor: &Rc<Executor>, set: usize, data: Data) -> Self {
        let first =
            Entry { time: FIRST_TIME, event: Event::Nothing, data, election: 1, written: 0, committed: 0 };
        ReplicaSet { members: RefCell::new(vec![Member::new(executor, set, 0, vec![Rc::new(first)]).into()]) }
    }

    pub fn primary(&self) -> Rc<Member> {
        self.members.borrow().last().unwrap().clone()
    }

    /// The new primary has all that a majority had, and perhaps more. Gives how many writes it lacks.
    pub fn fail_over(&self, lingering: Time) -> usize {
        let old = self.primary();
        let (executor, mut log) = (&old.executor, old.log.borrow().clone());
        let kept = executor.roll(old.committed() as u64..log.len() as u64 + 1) as usize;
        let lost = log.split_off(kept).len();
        let new = self.install(Member::new(executor, old.set, old.term + 1, log), lingering);
        *old.follows.borrow_mut() = (lost == 0 && lingering == 0).then_some(new);
        lost
    }

    /// The primary steps down and wins the next election. It keeps its connections, and loses its transactions.
    pub fn elect_again(&self) {
        let old = self.primary();
        let new = Member::new(&old.executor, old.set, old.term + 1, old.log.borrow().clone());
        let new = Member { node: old.node, sockets: old.sockets.clone(), skew: old.skew, ..new };
        old.follows.replace(Some(self.install(new, 0)));
    }

    fn install(&self, new: Member, lingering: Time) -> Rc<Member> {
        let (old, new) = (self.primary(), Rc::new(new));
        new.write(Event::Nothing, |_| {});
        old.deposed.set(old.executor.now());
        old.steps_down.set(old.executor.now() + lingering);
        self.members.borrow_mut().push(new.clone());
        new
    }
}

impl Member {
    fn new(executor: &Rc<Executor>, set: usize, term: usize, log: Vec<Rc<Entry>>) -> Self {
        Member {
            set,
            term,
            node: term,
            transactions: Transactions::default(),
            heard: Cell::new(FIRST_TIME),
            deposed: Cell::new(Time::MAX),
            steps_down: Cell::new(Time::MAX),
            stalled_until: Cell::new(0),
            follows: RefCell::default(),
            executor: executor.clone(),
            log: RefCell::new(log),
            skew: executor.roll(0..3 * SECOND),
            sockets: Rc::default(),
            operations: RefCell::default(),
        }
    }

    /// What its process is now.
    pub fn current(self: &Rc<Self>) -> Rc<Member> {
        let next = self.follows.borrow().clone().filter(|next| next.node == self.node);
        next.map_or_else(|| self.clone(), |next| next.current())
    }

    pub fn hear(&self, time: Timestamp) {
        self.heard.set(self.heard.get().max(time));
    }

    pub fn cluster_time(&self) -> Timestamp {
        self.latest().time.max(self.heard.get())
    }

    /// Its term as replies give it. mongod counts from 1.
    pub fn election(&self) -> i64 {
        self.term as i64 + 1
    }

    pub fn is_deposed(&self) -> bool {
        self.executor.now() >= self.deposed.get()
    }

    pub fn has_stepped_down(&self) -> bool {
        self.executor.now() >= self.steps_down.get()
    }

    /// What a read with the concern `local` sees.
    pub fn latest(&self) -> Rc<Entry> {
        self.log.borrow().last().unwrap().clone()
    }

    /// When a majority has the latest write, unless this member is deposed first.
    pub fn commit_time(&self) -> Time {
        self.latest().committed
    }

    /// Gives when a majority has a write that is made now.
    pub fn next_commit_time(&self) -> Time {
        let sent = self.executor.now().max(self.stalled_until.get());
        self.commit_time().max(sent + self.executor.roll(MILLISECOND..6 * MILLISECOND))
    }

    /// The time that the next write gets.
    pub fn next_time(&self) -> Timestamp {
        let (last, seconds) =
            (self.cluster_time(), ((self.executor.now() + self.skew) / CLUSTER_SECOND) as u32);
        Timestamp { increment: last.increment + 1, ..last }.max(Timestamp { time: seconds, increment: 1 })
    }

    pub fn write(&self, event: Event, change: impl FnOnce(&mut Data)) -> Timestamp {
        let (mut data, time) = (self.latest().data.clone(), self.next_time());
        change(&mut data);
        let entry = Entry {
            time,
            event,
            data,
            election: self.election(),
            written: self.executor.now(),
            committed: self.next_commit_time(),
        };
        self.log.borrow_mut().push(Rc::new(entry));
        time
    }

    /// One atomic write of documents, and of whatever else `also` changes. `None` deletes.
    pub fn put(&self, documents: Vec<(Id, Option<Marks>)>, also: impl FnOnce(&mut Data)) -> Timestamp {
        self.write(Event::Changed(documents.iter().map(|(id, _)| *id).collect()), |data| {
            store(&mut data.documents, documents);
            also(data);
        })
    }

    /// What a majority had `lag` ago, but no earlier than `after`. Also gives the time of the first
    /// write that this lacks.
    pub fn majority(&self, after: Option<Timestamp>, lag: Time) -> Result<(Rc<Entry>, Time)> {
        let (log, until) = (self.log.borrow(), self.executor.now().saturating_sub(lag));
        let committed = &log[..self.committed()];
        let lagging = committed.partition_point(|entry| entry.committed <= until) - 1;
        let index = lagging.max(committed.partition_point(|entry| Some(entry.time) < after));
        let entry = committed.get(index).ok_or_else(|| refusal(Code::EXCEEDED_TIME_LIMIT))?;
        let next = log.get(index + 1).map_or(Time::MAX, |next| next.written);
        Ok((entry.clone(), next.min(self.deposed.get())))
    }

    /// The snapshot at a time that a majority has reached.
    pub fn at(&self, time: Timestamp) -> Result<Rc<Entry>> {
        self.majority(Some(time), 0)?;
        let log = self.log.borrow();
        Ok(log[log.partition_point(|entry| entry.time <= time) - 1].clone())
    }

    /// All of its writes after `time`.
    pub fn oplog_after(&self, time: Timestamp) -> Vec<Rc<Entry>> {
        let log = self.log.borrow();
        log[log.partition_point(|entry| entry.time <= time)..].to_vec()
    }

    /// The writes after `time` that a majority has.
    pub fn events_after(&self, time: Timestamp) -> Vec<Rc<Entry>> {
        let committed = &self.log.borrow()[..self.committed()];
        committed[committed.partition_point(|entry| entry.time <= time)..].to_vec()
    }

    pub fn accept(self: &Rc<Self>, name: &Arc<str>) -> Rc<Socket> {
        let socket = Rc::new(Socket { member: self.clone(), name: name.clone() });
        self.sockets.borrow_mut().push(Rc::downgrade(&socket));
        socket
    }

    pub fn is_connected(&self, name: &str) -> bool {
        self.sockets.borrow().iter().filter_map(Weak::upgrade).any(|socket| *socket.name == *name)
    }

    pub fn start(&self, name: &Arc<str>) -> Rc<Operation> {
        let operation = Rc::new(Operation { name: name.clone(), is_killed: Cell::new(false) });
        self.operations.borrow_mut().push(Rc::downgrade(&operation));
        operation
    }

    pub fn kill_operations(&self, name: &str) {
        let operations = self.operations.borrow();
        let named = operations.iter().filter_map(Weak::upgrade).filter(|operation| *operation.name == *name);
        named.for_each(|operation| operation.is_killed.set(true));
        self.kill_transactions(name);
    }

    /// How many entries a majority has.
    fn committed(&self) -> usize {
        let until = self.executor.now().min(self.deposed.get());
        self.log.borrow().partition_point(|entry| entry.committed <= until)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rs{}/{}", self.set, self.term)
    }
}

/// An error that a member answers with.
pub fn refusal(code: Code) -> Error {
    Error::from_shard(raw! { "ok" => 0.0, "code" => code.0, "errmsg" => code.1 })
}

//! A member's open transactions. Each reads a snapshot and locks what it writes, and none outlives the term.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::{
    Concern, Data, Event, INTERRUPTED_BY_STEP_DOWN, Id, Marks, Member, Reply, has_duplicate, refusal, store,
    twin_of, values_in,
};
use crate::cluster::commit::access::Ended;
use crate::cluster::fence::ledger::commit_of;
use crate::core::error::{Code, Error, Result};
use crate::core::wire::DocBuf;
use crate::sim::executor::{MILLISECOND, Time};

const LOCK_PAUSE_MAX: Time = 100 * MILLISECOND;

/// An `lsid` and a `txnNumber`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Name {
    pub session: i64,
    pub number: i64,
}

#[derive(Default)]
pub struct Transactions {
    /// The open ones, by session.
    open: RefCell<BTreeMap<i64, Open>>,
    /// The last number that each session has started in this term.
    started: RefCell<BTreeMap<i64, i64>>,
    failed_step_downs: Cell<u64>,
}

pub struct Open {
    pub snapshot: Data,
    /// What it has written. `None` deletes.
    pub documents: BTreeMap<Id, Option<Marks>>,
    pub records: BTreeMap<String, Option<DocBuf>>,
    /// The `appName` of its last statement, unless it is a redo.
    pub app: Option<Arc<str>>,
    number: i64,
    expires: Time,
}

/// A commit or an abort, with what its answer waits for.
#[derive(Clone, Copy)]
pub struct Ending {
    pub commits: bool,
    pub if_committed: Concern,
    pub otherwise: Concern,
}

impl Ending {
    /// Only an answer that it has committed proves anything.
    pub const COMMIT: Ending =
        Ending { commits: true, if_committed: Concern::Majority, otherwise: Concern::Local };
    pub const ABORT: Ending =
        Ending { commits: false, if_committed: Concern::Local, otherwise: Concern::Local };
}

impl Open {
    pub fn document(&self, id: Id) -> Option<&Marks> {
        self.documents.get(&id).map_or(self.snapshot.documents.get(&id), Option::as_ref)
    }

    pub fn insert_record(&mut self, record: DocBuf) -> Result<()> {
        let id = record.doc().str("_id").expect("a record has an _id").to_owned();
        if self.snapshot.ledger.contains_key(&id) {
            return Err(refusal(Code::DUPLICATE_KEY));
        }
        self.records.insert(id, Some(record));
        Ok(())
    }
}

impl Member {
    /// Starts a transaction, and aborts the session's last one.
    pub fn begin(&self, name: Name, lifetime: Time) -> Result<()> {
        if self.last_number(name.session) >= Some(name.number) {
            return Err(refusal(Code::TRANSACTION_TOO_OLD));
        }
        let open = Open {
            snapshot: self.latest().data.clone(),
            documents: BTreeMap::new(),
            records: BTreeMap::new(),
            app: None,
            number: name.number,
            expires: self.executor.now() + lifetime,
        };
        self.transactions.started.borrow_mut().insert(name.session, name.number);
        self.open().insert(name.session, open);
        Ok(())
    }

    /// Runs a statement. An error aborts the transaction, as does a write of what another has locked or changed.
    pub fn within<T>(&self, name: Name, statement: impl FnOnce(&mut Open) -> Result<T>) -> Result<T> {
        let mut open = self.take(name).ok_or_else(|| transient(Code::NO_SUCH_TRANSACTION))?;
        let (result, old, new) = (statement(&mut open)?, &open.snapshot, &self.latest().data);
        let is_changed = |id: Id| old.documents.get(&id) != new.documents.get(&id);
        if open.documents.keys().any(|id| self.is_locked(*id) || is_changed(*id) || is_changed(twin_of(*id)))
            || open
                .records
                .keys()
                .any(|id| self.is_record_locked(id) || old.ledger.get(id) != new.ledger.get(id))
        {
            return Err(transient(Code::WRITE_CONFLICT));
        }
        let is_duplicate = has_duplicate(&old.documents, &open.documents);
        if self.is_any_value_locked(&open.documents)
            || (!is_duplicate && has_duplicate(&new.documents, &open.documents))
        {
            return Err(transient(Code::WRITE_CONFLICT));
        }
        if is_duplicate {
            return Err(refusal(Code::DUPLICATE_KEY));
        }
        self.open().insert(name.session, open);
        Ok(result)
    }

    /// Whether an open transaction has written a value of the global index that these writes have too.
    pub fn is_any_value_locked(&self, writes: &BTreeMap<Id, Option<Marks>>) -> bool {
        values_in(writes)
            .any(|value| self.open().values().any(|open| values_in(&open.documents).any(|own| own == value)))
    }

    /// A lock on a document also covers its unique value.
    pub fn is_locked(&self, id: Id) -> bool {
        self.open()
            .values()
            .any(|open| open.documents.contains_key(&id) || open.documents.contains_key(&twin_of(id)))
    }

    pub fn is_record_locked(&self, id: &str) -> bool {
        self.open().values().any(|open| open.records.contains_key(id))
    }

    pub fn has_open_transaction(&self) -> bool {
        !self.open().is_empty()
    }

    /// A write outside a transaction waits for a lock, however the lock ends.
    pub async fn await_lock(&self, is_locked: impl Fn() -> bool) -> Result<()> {
        let (step_downs, mut pause) = (&self.transactions.failed_step_downs, MILLISECOND);
        let before = step_downs.get();
        while is_locked() {
            self.executor.sleep(pause).await;
            pause = LOCK_PAUSE_MAX.min(pause * 2);
            if self.has_stepped_down() || step_downs.get() != before {
                return Err(refusal(INTERRUPTED_BY_STEP_DOWN));
            }
        }
        Ok(())
    }

    /// Aborts all transactions without an election. A step-down that fails also interrupts the writes that wait.
    /// Gives the documents of the clients' transactions that had stored their intents.
    pub fn kill_sessions(&self, is_step_down: bool) -> Vec<Id> {
        self.transactions.failed_step_downs.update(|count| count + u64::from(is_step_down));
        let (killed, ledger) = (std::mem::take(&mut *self.open()), &self.latest().data.ledger);
        let has_intent = |open: &Open| {
            open.app.is_some() && open.records.keys().any(|id| ledger.contains_key(commit_of(id)))
        };
        killed.into_values().filter(has_intent).flat_map(|open| open.documents.into_keys()).collect()
    }

    pub(super) fn kill_transactions(&self, app: &str) {
        self.open().retain(|_, open| open.app.as_deref() != Some(app));
    }

    fn end(&self, name: Name, commits: bool) -> Ended {
        if self.last_number(name.session) > Some(name.number) {
            return Ended::Superseded;
        }
        if self.latest().data.commits.get(&name.session) == Some(&name.number) {
            // A repeated commit writes a note, which its majority must have.
            if commits {
                self.write(Event::Nothing, |_| {});
            }
            return Ended::Committed;
        }
        let Some(open) = self.take(name).filter(|_| commits) else { return Ended::Aborted };
        self.write(Event::Committed(open.documents.keys().copied().collect()), |data| {
            store(&mut data.documents, open.documents);
            store(&mut data.ledger, open.records);
            Rc::make_mut(&mut data.commits).insert(name.session, name.number);
        });
        Ended::Committed
    }

    fn last_number(&self, session: i64) -> Option<i64> {
        self.transactions
            .started
            .borrow()
            .get(&session)
            .max(self.latest().data.commits.get(&session))
            .copied()
    }

    fn take(&self, name: Name) -> Option<Open> {
        let mut all = self.open();
        all.get(&name.session).filter(|open| open.number == name.number)?;
        all.remove(&name.session)
    }

    /// Those that have yet to reach the lifetime limit.
    fn open(&self) -> RefMut<'_, BTreeMap<i64, Open>> {
        let mut all = self.transactions.open.borrow_mut();
        all.retain(|_, open| open.expires > self.executor.now());
        all
    }
}

impl Reply<Ended> {
    pub fn end(self, name: Name, ending: Ending) {
        let ended = (!self.member.has_stepped_down()).then(|| self.member.end(name, ending.commits));
        let concern = if ended == Some(Ended::Committed) { ending.if_committed } else { ending.otherwise };
        self.run_as_primary(concern, |_| Ok(ended.expect("only a primary runs the command")));
    }
}

/// An error after which a transaction may be tried again.
pub fn transient(code: Code) -> Error {
    Error::from_shard(refusal(code).to_reply().doc().with("errorLabels", list!["TransientTransactionError"]))
}

//! What a client's session means across shards: its transaction, and its place in time.

mod caller;
mod commit;
mod concern;
pub mod delivery;
mod footprint;
mod joint;
mod moment;
mod outgoing;
mod overload;
mod partial;
mod probe;
mod receipt;
mod recovery;
mod replay;
mod scans;
mod search;
mod statement;
mod transaction;
mod trial;
mod write_set;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::join_all;
use parking_lot::Mutex;

pub use caller::{Answer, Caller, Purpose};
pub use concern::time_in;
use moment::Habits;
pub use overload::Effects;
pub use partial::is_left_out;
pub use receipt::{Receipt, Settled};
pub use replay::was_replayed;
pub use transaction::{Transaction, rerouted};
pub use trial::lenient;

use crate::cluster::auth::User;
use crate::cluster::commit::stand_in::Salt;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::Access;
use crate::core::routing::Table;
use crate::support::clock::Moment;
use crate::support::future::boxed;

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(30 * 60);

const ENVELOPE_BYTES_MAX: usize = 1024;
const TRANSACTIONS_MAX: usize = 100_000;

/// Each user has sessions of its own, whatever ids others use.
type SessionKey = (u64, Uuid);

/// Picks sessions by their user and their id. A cursor may have no session.
pub type Selection<'a> = &'a (dyn Fn(Option<&Arc<User>>, Option<Uuid>) -> bool + Sync);

/// Only sessions with a transaction are kept; other requests never come here.
#[derive(Default)]
pub struct Sessions {
    transactions: Mutex<HashMap<SessionKey, Arc<Transaction>>>,
    /// Their sessions have moved on, but a commit may still be on its way, so they keep their pins.
    in_doubt: Mutex<Vec<Arc<Transaction>>>,
    habits: Habits,
}

impl Sessions {
    /// Replaces the session's last transaction, which is aborted if it was still open.
    pub async fn begin(&self, caller: &Caller<'_>) -> Result<Arc<Transaction>> {
        let (session, number) = identify(caller)?;
        // Each new salt makes a new session on the shards, so the last one is kept if it can be.
        let salt =
            self.transactions.lock().get(&session).filter(|last| last.has_ended()).map(|last| last.salt);
        let (salt, kind) = (salt.unwrap_or_else(Salt::random), self.habits.kind_of(caller.command));
        let transaction = Arc::new(Transaction::new(caller, number, salt, kind));
        if transaction.envelope.bytes().len()
            + transaction.read_concern.as_ref().map_or(0, |own| own.bytes().len())
            > ENVELOPE_BYTES_MAX
        {
            return Err(Error::new(
                Code::INVALID_LENGTH,
                "a transaction's lsid and readConcern must fit 1 KiB",
            ));
        }
        let last = {
            let mut transactions = self.transactions.lock();
            if transactions.len() >= TRANSACTIONS_MAX {
                // A repeated commit of one that has ended is answered as another proxy would.
                transactions
                    .retain(|_, transaction| transaction.is_pinning() || Arc::strong_count(transaction) > 1);
            }
            if transactions.len() >= TRANSACTIONS_MAX {
                let cause =
                    format!("this proxy has {TRANSACTIONS_MAX} open transactions, which is its limit");
                return Err(Error::new(Code::OUT_OF_MEMORY, format!("{cause}; commit or abort some")));
            }
            // A driver sends a first statement that was shed again under the same number.
            let is_taken = |last: &&Arc<Transaction>| {
                last.number > number || (last.number == number && !last.has_reached_no_shard())
            };
            if let Some(last) = transactions.get(&session).filter(is_taken) {
                let code = if last.number == number {
                    Code::CONFLICTING_OPERATION
                } else {
                    Code::TRANSACTION_TOO_OLD
                };
                let message =
                    format!("can't start transaction {number}: this session has started {}", last.number);
                return Err(Error::new(code, message));
            }
            transactions.insert(session, transaction.clone())
        };
        if let Some(last) = last {
            self.forget(caller.cluster, last).await;
        }
        Ok(transaction)
    }

    /// The transaction that a command continues, if this proxy has run it.
    pub fn find(&self, caller: &Caller) -> Result<Option<Arc<Transaction>>> {
        let (session, number) = identify(caller)?;
        match self.transactions.lock().get(&session) {
            Some(last) if last.number > number => Err(Error::new(
                Code::TRANSACTION_TOO_OLD,
                format!("can't continue transaction {number}: this session has started {}", last.number),
            )),
            last => Ok(last.filter(|last| last.number == number).cloned()),
        }
    }

    pub async fn resume(&self, caller: &Caller<'_>) -> Result<Arc<Transaction>> {
        if let Some(transaction) = self.find(caller)? {
            return Ok(transaction);
        }
        // This driver isn't tied to one proxy, and could yet commit on the first without this statement.
        if search::is_needed(caller) {
            let _ = boxed(|| search::abort(caller)).await;
        }
        Err(Error::new(
            Code::NO_SUCH_TRANSACTION,
            "this proxy has no such transaction in progress; start it again",
        ))
    }

    /// Readies a transaction for a statement that touches `access`.
    pub async fn before_statement(
        &self,
        caller: &Caller<'_>,
        transaction: &Transaction,
        access: &Access,
    ) -> Result<()> {
        transaction.open(caller, access, &self.habits).await
    }

    /// Fails if the statement's reply must not reach the client.
    pub async fn after_statement(&self, caller: &Caller<'_>, transaction: &Transaction) -> Result<()> {
        if transaction.is_checked_each_time() {
            transaction.check_moment(caller, &self.habits).await
        } else {
            Ok(())
        }
    }

    pub async fn end(&self, cluster: &Arc<Cluster>, is_ended: Selection<'_>) {
        let is_ended =
            |(_, id): &SessionKey, own: &mut Arc<Transaction>| is_ended(own.user.as_ref(), Some(*id));
        let ended: Vec<_> = self.transactions.lock().extract_if(is_ended).collect();
        join_all(ended.into_iter().map(|(_, transaction)| self.forget(cluster, transaction))).await;
    }

    pub fn has_open_transaction(&self) -> bool {
        self.transactions.lock().values().any(|transaction| transaction.is_pinning())
    }

    async fn forget(&self, cluster: &Arc<Cluster>, transaction: Arc<Transaction>) {
        if transaction.is_pinning() {
            self.in_doubt.lock().push(transaction.clone());
        }
        transaction.abandon(cluster).await;
    }

    /// Aborts the open transactions that keep a critical section of this table waiting, if it insists.
    pub async fn make_way(&self, cluster: &Arc<Cluster>, table: &Table) {
        let is_in_the_way = |transaction: &&Arc<Transaction>| {
            let mut insisting = table.critical_sections.iter().filter(|section| section.record.insists);
            insisting.any(|section| transaction.holds_up(&section.record.scope, table.version))
        };
        let in_the_way: Vec<_> = self.transactions.lock().values().filter(is_in_the_way).cloned().collect();
        join_all(in_the_way.iter().map(|transaction| transaction.abandon(cluster))).await;
    }

    /// Lets go of the transactions that their shards have timed out, and forgets idle sessions.
    pub async fn expire(&self, cluster: &Arc<Cluster>) {
        let now = Moment::now();
        let open: Vec<_> = {
            let mut transactions = self.transactions.lock();
            transactions.retain(|_, transaction| {
                transaction.is_pinning() || now.since(transaction.began) < SESSION_TIMEOUT
            });
            transactions.values().filter(|transaction| transaction.is_pinning()).cloned().collect()
        };
        join_all(open.iter().map(|transaction| transaction.expire(cluster, now))).await;
        self.in_doubt.lock().retain(|transaction| transaction.is_pinning());
        let in_doubt = self.in_doubt.lock().clone();
        join_all(in_doubt.iter().map(|transaction| transaction.abandon(cluster))).await;
    }
}

fn identify(caller: &Caller) -> Result<(SessionKey, i64)> {
    let (command, user) = (caller.command, User::serial_of(caller.user));
    let identity =
        command.session().map(|id| (user, id)).zip(command.txn_number).filter(|_| command.in_transaction);
    identity.ok_or_else(|| {
        Error::new(Code::INVALID_OPTIONS, "a transaction needs lsid, txnNumber and autocommit: false")
    })
}

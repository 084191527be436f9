//! What finishing a commit needs from the world. `LiveLedgers` has it for mongod, and the simulator for its model.

use std::time::Duration;

use super::change::Change;
use crate::cluster::catalog::Origin;
use crate::cluster::fence::Fence;
use crate::cluster::fence::access::ShardAccess;
use crate::cluster::fence::ledger::{Branch, Intent};
use crate::core::error::{Error, Result};
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{DocBuf, Timestamp, ValueBuf};

/// What a shard says of a transaction that it was asked to commit or abort.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ended {
    Committed,
    /// The shard has aborted it, or has never had it.
    Aborted,
    /// Its session has gone on to a later one.
    Superseded,
}

/// A write to one of an intent's collections, made after the intent.
pub struct Rewrite {
    pub namespace: Namespace,
    pub id: ValueBuf,
    pub term: i64,
    /// The time between the intent and this write, by the shard's wall clock.
    pub delay: Duration,
    pub is_insert: bool,
    /// Whether a client's transaction or another redo has made it.
    pub in_transaction: bool,
}

pub enum Put {
    /// Hides the delete that follows from change streams.
    Mark(ValueBuf),
    Delete(ValueBuf),
    Update(DocBuf),
    Insert(DocBuf),
}

/// One proxy's way to all the shards' ledgers and transactions.
pub trait Ledgers {
    type Shard: ShardAccess;
    type Redo: RedoTransaction;

    fn fence(&self) -> &Fence<Self::Shard>;

    /// Loads the routing that the catalog has now.
    async fn reload(&self) -> Result<()>;

    /// The cluster time.
    fn now(&self) -> Timestamp;

    /// A named gap between two steps of a commit, at which tests aim their faults.
    async fn reach(&self, step: &'static str, shard: ShardId, namespaces: &[Namespace]);

    /// Waits for a majority. A transaction that has committed before does so again.
    async fn commit(&self, branch: &Branch) -> Result<Ended>;

    async fn abort(&self, branch: &Branch) -> Result<Ended>;

    /// Deletes records. It deletes the intents first, since one without its marker would be redone.
    async fn forget(&self, shard: ShardId, record_ids: &[String]) -> Result<()>;

    /// Starts a transaction that deletes the intent and writes its marker, and reads the intent's changes.
    /// Gives `None` if the intent has gone or has a marker. So of all redos and the original, one can commit.
    async fn begin_redo(&self, intent: &Intent) -> Result<Option<(Self::Redo, Vec<Change>)>>;

    /// Gives `None` if the shard can't tell any more.
    async fn rewrites(&self, intent: &Intent) -> Result<Option<Vec<Rewrite>>>;

    /// Keeps versions of documents for the operator, and returns once a majority has them.
    async fn save(&self, shard: ShardId, namespace: &Namespace, versions: &[(Origin, DocBuf)]) -> Result<()>;

    /// Counts an event, for the metrics.
    fn count(&self, outcome: &'static str);
}

/// An error ends the transaction.
pub trait RedoTransaction {
    /// The documents with these `_id`s.
    async fn read(&mut self, namespace: &Namespace, ids: &[ValueBuf]) -> Result<Vec<DocBuf>>;

    /// If the shard refuses one of the documents, gives its position and the error.
    async fn write(&mut self, namespace: &Namespace, puts: &[Put]) -> Result<Option<(usize, Error)>>;

    /// Commits with a majority. `record` goes into the ledger with it.
    async fn commit(self, record: Option<DocBuf>) -> Result<()>;
}

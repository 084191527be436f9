//! Fences the mover itself.
//!
//! Each of its batches is a transaction that also writes a fencing token on that shard, and
//! commits only if the token is still its own. Tokens only rise and are never deleted, so a mover
//! that was paused and replaced can write nothing when it wakes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;

use super::pace::is_overload;
use super::scan::read_after;
use crate::cluster::backend::{Backend, ControlSession};
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, Namespace, OWN_DATABASE};
use crate::core::wire::{Builder, Doc, DocBuf, Sequence, Timestamp};

const TOKENS: &str = "tokens";
/// This is enough to halve a batch down to one document, and to give that more time.
const TRIES_MAX: u32 = 20;

/// A shard has a fencing token for each collection and role, since the roles can work side by side.
#[derive(Clone, Copy)]
pub enum Role {
    Copy,
    RangeDeletion,
    Rename,
}

/// By how many documents each orphan range has grown.
pub type Counts = BTreeMap<ObjectId, i64>;

/// Writes a shard's orphan ranges, in batches, for as long as it has the fencing token.
pub struct FencedSession {
    session: ControlSession,
    database: String,
    /// Matches the token document while the token is ours.
    filter: DocBuf,
    /// A majority has all that was written under this token, or an earlier one, by this time.
    pub time: Timestamp,
}

impl FencedSession {
    pub async fn claim(
        backend: Arc<Backend>,
        collection: &Collection,
        role: Role,
        token: i64,
    ) -> Result<Self> {
        let (session, namespace) = (ControlSession::new(backend.clone()), collection.namespace());
        let time = raise(&backend, collection, role, token, Some(&session.lsid)).await?;
        let filter = raw! { "_id" => id(namespace, role), "token" => token };
        Ok(FencedSession { session, database: namespace.database().to_owned(), filter, time })
    }

    /// The token's document as the claim left it, with its `counts` and its `checkpoint`.
    pub async fn stored(&self, backend: &Backend) -> Result<DocBuf> {
        let find =
            raw! { "find" => TOKENS, "filter" => &self.filter, "readConcern" => read_after(self.time) };
        backend.read(OWN_DATABASE, find).await?.pop().ok_or_else(taken_over)
    }

    /// A statement of the current batch. An error ends the batch, with nothing written.
    pub async fn run(&mut self, command: DocBuf, sequences: &[Sequence]) -> Result<DocBuf> {
        self.session.run(&self.database, command, sequences).await
    }

    pub async fn abort(&mut self) {
        self.session.abort().await;
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.commit_counting(&Counts::new(), None).await
    }

    /// The time limit is for the write of the token, and not for the commit.
    pub async fn commit_counting(&mut self, counts: &Counts, time_limit_ms: Option<i64>) -> Result<()> {
        // An update that changed nothing wouldn't conflict with a raise.
        let mut increments = Builder::new();
        increments.put("batches", 1i64);
        counts.iter().for_each(|(range, change)| _ = increments.put(format!("counts.{range}"), change));
        self.commit_with(raw! { "$inc" => increments.finish() }, time_limit_ms).await
    }

    /// Stores how far a copy has come. A mover that was replaced must not, since its successor may
    /// have gone on from an earlier point.
    pub async fn save(&mut self, checkpoint: DocBuf) -> Result<()> {
        let update =
            raw! { "$inc" => raw! { "batches" => 1i64 }, "$set" => raw! { "checkpoint" => checkpoint } };
        self.commit_with(update, None).await
    }

    async fn commit_with(&mut self, update: DocBuf, time_limit_ms: Option<i64>) -> Result<()> {
        let command = raw! {
            "update" => TOKENS, "updates" => list![raw! { "q" => &self.filter, "u" => update }],
            "maxTimeMS" => time_limit_ms,
        };
        self.time = commit_under_token(&mut self.session, command).await?;
        Ok(())
    }
}

/// The open transaction of a batch.
pub trait BatchTransaction {
    /// An update of the token's document that matches only while the fencing token is ours.
    type TokenUpdate;

    /// Gives whether the update matched.
    async fn write_token(&mut self, update: Self::TokenUpdate) -> Result<bool>;

    async fn abort_batch(&mut self);

    /// Gives the time of the commit, which a majority has.
    async fn commit_batch(&mut self) -> Result<Timestamp>;
}

impl BatchTransaction for ControlSession {
    type TokenUpdate = DocBuf;

    async fn write_token(&mut self, command: DocBuf) -> Result<bool> {
        Ok(self.run(OWN_DATABASE, command, &[]).await?.doc().int("n") == Some(1))
    }

    async fn abort_batch(&mut self) {
        self.abort().await;
    }

    async fn commit_batch(&mut self) -> Result<Timestamp> {
        self.commit().await
    }
}

/// Commits a batch only if the fencing token is still ours.
pub async fn commit_under_token<T: BatchTransaction>(
    batch: &mut T,
    update: T::TokenUpdate,
) -> Result<Timestamp> {
    // An update that matched nothing would still let the transaction commit.
    if !batch.write_token(update).await? {
        batch.abort_batch().await;
        return Err(taken_over());
    }
    batch.commit_batch().await.map_err(|error| {
        // The shard's own error could be taken for a failure that wrote nothing.
        Error::new(Code::HOST_UNREACHABLE, format!("a batch may or may not have been committed: {error}"))
    })
}

fn taken_over() -> Error {
    Error::new(Code::CONFLICTING_OPERATION, "another mover has taken over the range")
}

/// Ends every lower token, and gives the time of that. `holder` is the session that will use this one.
pub async fn raise(
    backend: &Backend,
    collection: &Collection,
    role: Role,
    token: i64,
    holder: Option<&DocBuf>,
) -> Result<Timestamp> {
    let id = id(collection.namespace(), role);
    let old =
        backend.read(OWN_DATABASE, raw! { "find" => TOKENS, "filter" => raw! { "_id" => &id } }).await?;
    let old = old.first().map_or(Doc::EMPTY, DocBuf::doc);
    // A paused mover's open transaction would block the raise.
    if let Some(session) = old.doc("session").filter(|_| old.int("token") < Some(token)) {
        backend.run("admin", raw! { "killSessions" => list![session] }).await?;
    }
    let mut gone = Builder::new();
    let kept: Vec<String> = collection.record.orphaned.iter().map(|orphaned| orphaned.id.to_hex()).collect();
    for count in old.doc("counts").unwrap_or(Doc::EMPTY) {
        if !kept.iter().any(|id| id.as_bytes() == count.name) {
            gone.put([b"counts.", count.name].concat(), 1);
        }
    }
    let updates = list![
        raw! { "q" => raw! { "_id" => &id }, "u" => raw! { "$setOnInsert" => raw! { "token" => 0i64 } }, "upsert" => true },
        raw! {
            "q" => raw! { "_id" => &id, "token" => raw! { "$lt" => token } },
            "u" => raw! { "$set" => raw! { "token" => token, "session" => holder }, "$unset" => gone.finish() },
        },
    ];
    let command = raw! { "update" => TOKENS, "updates" => updates, "writeConcern" => majority() };
    let reply = backend.run(OWN_DATABASE, command).await?;
    reply.doc().operation_time().ok_or_else(|| Error::internal("a write reports no time"))
}

/// Gives by how many documents each orphan range on a shard has grown since it was recorded.
pub async fn orphan_count_changes(
    backend: &Backend,
    namespace: &Namespace,
) -> Result<HashMap<ObjectId, i64>> {
    let ids = raw! { "$in" => list![id(namespace, Role::Copy), id(namespace, Role::RangeDeletion)] };
    let mut changes = HashMap::new();
    for token in
        backend.read(OWN_DATABASE, raw! { "find" => TOKENS, "filter" => raw! { "_id" => ids } }).await?
    {
        for count in token.doc().doc("counts").unwrap_or(Doc::EMPTY) {
            let range = ObjectId::parse_str(String::from_utf8_lossy(count.name))?;
            *changes.entry(range).or_default() += count.value.as_int().unwrap_or(0);
        }
    }
    Ok(changes)
}

fn id(namespace: &Namespace, role: Role) -> String {
    match role {
        Role::Copy => format!("copy {namespace}"),
        Role::RangeDeletion => format!("sweep {namespace}"),
        Role::Rename => format!("rename {namespace}"),
    }
}

/// Gives the pause before a batch that has failed `tries` times is tried again. Gives `None` if it may have
/// written something, or can't succeed.
pub fn retry_pause(error: &Error, tries: u32) -> Option<Duration> {
    let is_worth_retrying = error.is_from_shard() && (error.is_transient() || is_overload(error));
    (is_worth_retrying && tries < TRIES_MAX).then(|| Duration::from_millis(1 << tries.min(7)))
}

//! The proxy's own commands on a replica set. Unlike clients' requests, these need no lease.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bson::Uuid;

use super::{Backend, Identity, Lane, Pooled, ReadPreference, Server, around_notablescan, lifted_time_limit};
use crate::cluster::auth::User;
use crate::core::command::{Command, majority};
use crate::core::error::{Error, Result, fully_succeeded};
use crate::core::own_session::marked;
use crate::core::wire::{Doc, DocBuf, List, Sequence, Timestamp};

const LIFETIME: &str = "transactionLifetimeLimitSeconds";

static APP_NAME: LazyLock<Arc<str>> = LazyLock::new(|| "shardgate".into());

fn identity<'a>(user: Option<&'a Arc<User>>, command: Doc<'a>) -> Identity<'a> {
    Identity { app_name: &APP_NAME, user, command }
}

async fn exchange(connection: &mut Pooled, mut command: DocBuf, sequences: &[Sequence]) -> Result<DocBuf> {
    if let Some(limit) = lifted_time_limit(command.doc()) {
        command = command.doc().with("maxTimeMS", limit);
    }
    let reply = connection.exchange_with_backoff(command.clone(), sequences).await?;
    match around_notablescan(command.doc(), reply.doc()) {
        Some(hinted) => connection.exchange_with_backoff(hinted, sequences).await,
        None => Ok(reply),
    }
}

impl Backend {
    /// Runs a command on the primary. A write error or a write concern error is an error too.
    pub async fn run(&self, database: &str, command: DocBuf) -> Result<DocBuf> {
        Ok(self.run_with(database, command, &[], None).await?.1)
    }

    /// `request` is the client's command that this one stands for.
    async fn run_with(
        &self,
        database: &str,
        command: DocBuf,
        sequences: &[Sequence],
        request: Option<Doc<'_>>,
    ) -> Result<(Arc<Server>, DocBuf)> {
        let command = command.doc().with("$db", database);
        let identity = identity(None, request.unwrap_or(command.doc()));
        let mut connection = self.connect(ReadPreference::PRIMARY, Lane::current(), identity).await?;
        let reply = exchange(&mut connection, command, sequences).await?;
        self.hear_majority(reply.doc(), false);
        Ok((connection.server.clone(), fully_succeeded(reply)?))
    }

    /// Runs a command on `admin`. A command about a user's session must run as that `user`, since a shard
    /// identifies a session by its id and its user.
    pub async fn run_in(&self, lane: Lane, user: Option<&Arc<User>>, command: DocBuf) -> Result<DocBuf> {
        let command = command.doc().with("$db", "admin");
        let mut connection =
            self.connect(ReadPreference::PRIMARY, lane, identity(user, command.doc())).await?;
        let reply = exchange(&mut connection, command, &[]).await?;
        self.hear_majority(reply.doc(), false);
        fully_succeeded(reply)
    }

    pub async fn primary(&self) -> Result<Arc<Server>> {
        let identity = identity(None, Doc::EMPTY);
        Ok(self.connect(ReadPreference::PRIMARY, Lane::current(), identity).await?.server.clone())
    }

    /// Opens a cursor. A `find` without a read concern gets `local`, whatever the set's default is.
    pub async fn open(&self, database: &str, mut command: DocBuf) -> Result<ControlCursor> {
        if command.doc().has("find") && !command.doc().has("readConcern") {
            command = command.doc().with("readConcern", raw! { "level" => "local" });
        }
        let lsid = command.doc().doc("lsid").map(Doc::to_buf);
        let (server, reply) = self.run_with(database, command, &[], None).await?;
        Ok(ControlCursor::new(server, reply, lsid))
    }

    /// Runs a cursor command, and returns all its documents.
    pub async fn read(&self, database: &str, command: DocBuf) -> Result<Vec<DocBuf>> {
        self.open(database, command).await?.collect().await
    }

    /// The time of the primary's latest write.
    pub async fn latest_time(&self) -> Result<Timestamp> {
        let reply = self.run("admin", raw! { "ping" => 1 }).await?;
        reply.doc().operation_time().ok_or_else(|| Error::internal(format!("{} reports no time", self.name)))
    }

    /// Reads the set's settings that the proxy acts on. The last ones stay if it doesn't answer.
    pub async fn learn_settings(&self) {
        let (defaults, limit) = tokio::join!(
            self.run("admin", raw! { "getDefaultRWConcern" => 1, "inMemory" => true }),
            self.run("admin", raw! { "getParameter" => 1, LIFETIME => 1 })
        );
        if let Ok(reply) = defaults {
            let level = reply.doc().doc("defaultReadConcern").and_then(|concern| concern.str("level"));
            self.defaults_to_majority.store(level == Some("majority"), Relaxed);
            let members = reply.doc().doc("defaultWriteConcern").and_then(|concern| concern.str("w"));
            self.writes_to_majority.store(members == Some("majority"), Relaxed);
        }
        if let Some(seconds) = limit.ok().and_then(|reply| reply.doc().int(LIFETIME)) {
            self.transaction_lifetime.store(seconds.unsigned_abs(), Relaxed);
        }
    }

    /// Learns from a write's reply how far a majority has got, and gives the reply's term.
    pub fn hear_write(&self, concern: Option<Doc>, reply: Doc) -> Option<i64> {
        let has_waited = match concern {
            Some(concern) => concern.str("w") == Some("majority"),
            None => self.writes_to_majority.load(Relaxed),
        };
        self.hear_majority(reply, has_waited)
    }

    fn hear_majority(&self, reply: Doc, mut has_waited: bool) -> Option<i64> {
        let (mut own, mut committed, mut term) = (None, None, None);
        for field in reply {
            match field.name {
                b"opTime" => own = field.value.as_doc(),
                b"writeConcernError" => has_waited = false,
                b"$replData" => committed = field.value.as_doc().and_then(|data| data.doc("lastOpCommitted")),
                _ => {}
            }
            term = term.or_else(|| field.term());
        }
        let time = committed.or(own.filter(|_| has_waited)).and_then(|own| own.get("ts")?.as_timestamp());
        time.inspect(|time| self.gossip().hear_majority(*time));
        term
    }

    /// The age at which the set aborts a transaction.
    pub fn transaction_lifetime(&self) -> Duration {
        Duration::from_secs(self.transaction_lifetime.load(Relaxed))
    }

    pub fn defaults_to_majority(&self) -> bool {
        self.defaults_to_majority.load(Relaxed)
    }
}

impl Server {
    /// Runs a command on this member, whether or not it is the primary.
    pub async fn run(self: &Arc<Self>, database: &str, command: DocBuf) -> Result<DocBuf> {
        self.run_as(None, database, command).await
    }

    pub async fn run_as(
        self: &Arc<Self>,
        user: Option<&Arc<User>>,
        database: &str,
        command: DocBuf,
    ) -> Result<DocBuf> {
        let mut body = command.doc().without(&[]);
        let body = body.put("$db", database).put("$readPreference", raw! { "mode" => "nearest" }).finish();
        let mut connection = self.clone().connect(Lane::current(), identity(user, body.doc()), false).await?;
        fully_succeeded(exchange(&mut connection, body, &[]).await?)
    }

    /// Makes only one attempt, since mongod times the cursor out if that fails.
    pub fn kill_cursor(
        self: &Arc<Self>,
        namespace: &str,
        id: i64,
        lsid: Option<&DocBuf>,
    ) -> impl Future<Output = ()> + use<> {
        let (database, collection) = namespace.split_once('.').unwrap_or_default();
        let command = raw! { "killCursors" => collection, "cursors" => list![id], "lsid" => lsid };
        let (server, database) = (self.clone(), database.to_owned());
        async move { drop(tokio::time::timeout(super::CONNECT_TIMEOUT, server.run(&database, command)).await) }
    }

    /// The operations, idle connections and idle transactions on this member that match `filter`.
    pub async fn operations(self: &Arc<Self>, filter: DocBuf) -> Result<Vec<DocBuf>> {
        let pipeline = list![
            raw! { "$currentOp" => raw! { "allUsers" => true, "idleConnections" => true, "idleSessions" => true } },
            raw! { "$match" => filter },
            raw! { "$project" => raw! { "opid" => 1, "appName" => 1, "client" => 1, "lsid" => 1, "transaction.parameters" => 1 } },
        ];
        self.aggregate(pipeline).await
    }

    /// All results of a pipeline that reads no collection.
    pub async fn aggregate(self: &Arc<Self>, pipeline: List) -> Result<Vec<DocBuf>> {
        let reply =
            self.run("admin", raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => raw! {} }).await?;
        ControlCursor::new(self.clone(), reply, None).collect().await
    }

    /// Aborts the transactions among these [`Server::operations`].
    pub async fn kill_transactions(self: &Arc<Self>, operations: &[DocBuf]) -> Result<()> {
        let transactions =
            operations.iter().map(DocBuf::doc).filter(|operation| operation.has("transaction"));
        let sessions: List =
            transactions.filter_map(|operation| Some(raw! { "lsid" => operation.doc("lsid")? })).collect();
        // An empty list would kill every session.
        if !sessions.is_empty() {
            self.run("admin", raw! { "killAllSessionsByPattern" => sessions }).await?;
        }
        Ok(())
    }
}

/// A cursor for one of the proxy's own commands. Dropping it kills the cursor on the server.
pub struct ControlCursor {
    pub server: Arc<Server>,
    lsid: Option<DocBuf>,
    namespace: String,
    id: i64,
    first: Option<DocBuf>,
    /// For a change stream, its position after the last batch.
    pub token: Option<DocBuf>,
}

impl ControlCursor {
    fn new(server: Arc<Server>, reply: DocBuf, lsid: Option<DocBuf>) -> Self {
        let namespace =
            reply.doc().doc("cursor").and_then(|cursor| cursor.str("ns")).unwrap_or_default().to_owned();
        ControlCursor {
            server,
            lsid,
            namespace,
            id: reply.doc().cursor_id(),
            first: Some(reply),
            token: None,
        }
    }

    /// The next batch, or `None` after the last. `options` go into the `getMore`.
    pub async fn next(&mut self, options: Doc<'_>) -> Result<Option<Vec<DocBuf>>> {
        let reply = match self.first.take() {
            Some(reply) => reply,
            None if self.id == 0 => return Ok(None),
            None => {
                let (database, collection) = self.namespace.split_once('.').unwrap_or_default();
                let command = raw! { "getMore" => self.id, "collection" => collection, "lsid" => &self.lsid };
                self.server.run(database, command.doc().without(&[]).extend(options).finish()).await?
            }
        };
        self.id = reply.doc().cursor_id();
        self.token =
            reply.doc().doc("cursor").and_then(|cursor| cursor.doc("postBatchResumeToken")).map(Doc::to_buf);
        Ok(Some(reply.doc().cursor_batch().docs().map(|doc| reply.share(doc)).collect()))
    }

    async fn collect(mut self) -> Result<Vec<DocBuf>> {
        let mut all = Vec::new();
        while let Some(batch) = self.next(Doc::EMPTY).await? {
            all.extend(batch);
        }
        Ok(all)
    }
}

impl Drop for ControlCursor {
    fn drop(&mut self) {
        if self.id != 0
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.server.kill_cursor(&self.namespace, self.id, self.lsid.as_ref()));
        }
    }
}

/// A session for the proxy's own transactions, which it runs one after another.
pub struct ControlSession {
    backend: Arc<Backend>,
    pub lsid: DocBuf,
    number: i64,
    is_open: bool,
    request: Option<DocBuf>,
}

impl ControlSession {
    pub fn new(backend: Arc<Backend>) -> Self {
        ControlSession::named(backend, marked(Uuid::new().bytes()), 1)
    }

    /// Moves and change streams take the writes of this session for a client's. `first` numbers its first
    /// transaction.
    pub fn named(backend: Arc<Backend>, id: Uuid, first: i64) -> Self {
        ControlSession {
            backend,
            lsid: raw! { "id" => id },
            number: first - 1,
            is_open: false,
            request: None,
        }
    }

    /// Marks the statements as work for a client's command, which can make them slow. When connections are
    /// scarce, they then wait only behind statements for the same collection.
    pub fn for_request(mut self, command: &Command) -> Self {
        self.request = Some(raw! { command.name => command.subject, "$db" => command.database });
        self
    }

    /// Runs a statement, starting a transaction if none is open. An error ends the transaction.
    pub async fn run(&mut self, database: &str, command: DocBuf, sequences: &[Sequence]) -> Result<DocBuf> {
        let starts = !std::mem::replace(&mut self.is_open, true);
        self.number += i64::from(starts);
        let command = self.envelop(command).doc().with("startTransaction", starts.then_some(true));
        let request = self.request.as_ref().map(DocBuf::doc);
        let result = self.backend.run_with(database, command, sequences, request).await;
        if result.is_err() {
            self.abort().await;
        }
        Ok(result?.1)
    }

    /// Commits with a majority write concern, and returns the time of the commit.
    pub async fn commit(&mut self) -> Result<Timestamp> {
        self.is_open = false;
        let command = self.envelop(raw! { "commitTransaction" => 1, "writeConcern" => majority() });
        let reply = self.backend.run("admin", command).await?;
        reply.doc().operation_time().ok_or_else(|| Error::internal("a commit reports no time"))
    }

    /// Ignores a failure to abort, since a transaction that nobody commits has no effect.
    pub async fn abort(&mut self) {
        if !std::mem::take(&mut self.is_open) {
            return;
        }
        let command = self.envelop(raw! { "abortTransaction" => 1, "writeConcern" => raw! { "w" => 1 } });
        let _ = self.backend.run("admin", command).await;
    }

    fn envelop(&self, command: DocBuf) -> DocBuf {
        command
            .doc()
            .without(&[])
            .put("lsid", &self.lsid)
            .put("txnNumber", self.number)
            .put("autocommit", false)
            .finish()
    }
}

impl Drop for ControlSession {
    fn drop(&mut self) {
        let (backend, sessions) = (self.backend.clone(), list![&self.lsid]);
        let name = if self.is_open { "killSessions" } else { "endSessions" };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { backend.run("admin", raw! { name => sessions }).await });
        }
    }
}

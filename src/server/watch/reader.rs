//! The I/O of one shard's stream. It pins nothing, so it also reads a replica set that has left.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::orphans::{Check, Expiring};
use crate::cluster::auth::User;
use crate::cluster::backend::{Backend, Identity, Lane, ReadPreference, Server};
use crate::cluster::context::Cluster;
use crate::cluster::session::Caller;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::plan::watch::Order;
use crate::core::plan::watch::token::{Position, time_of};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, List};

static APP_NAME: LazyLock<Arc<str>> = LazyLock::new(|| "shardgate-watch".into());

/// The client's `aggregate`, for as long as its stream lasts.
pub struct Request {
    pub order: Order,
    command: DocBuf,
    /// The fields of the `aggregate` that each `getMore` repeats.
    envelope: DocBuf,
    preference: ReadPreference,
    user: Option<Arc<User>>,
}

/// A shard's cursor, which is killed on drop.
pub struct StreamReader {
    /// Keeps the replica set monitored, even if the shard has been removed.
    _backend: Arc<Backend>,
    server: Arc<Server>,
    namespace: String,
    id: i64,
    expiring: Expiring,
}

pub struct Fetch {
    pub cluster: Arc<Cluster>,
    pub request: Arc<Request>,
    pub shard: ShardId,
    /// The shard's address, if it has left the cluster.
    pub former: Option<String>,
    pub position: Option<Position>,
    pub resumes: bool,
    pub size: usize,
    pub wait: Duration,
}

pub struct Fetched {
    /// The reader, or `None` once the shard has ended its cursor.
    pub reader: Option<StreamReader>,
    pub events: Vec<DocBuf>,
    /// The shard's resume token after these events.
    pub token: DocBuf,
    /// Whether the shard has read its oplog to the end, so that it has no more events of that token's time.
    pub is_at_end: bool,
}

impl Request {
    pub fn new(caller: &Caller, order: Order) -> Result<Request> {
        let command = caller.command;
        // A stream starts after all that its client has seen, and an idle shard would only wait for that time.
        let concern = command.read_concern.map(|concern| concern.without(&["afterClusterTime"]).finish());
        Ok(Request {
            order,
            command: command
                .body
                .without(&["$clusterTime", "readConcern"])
                .put("readConcern", concern)
                .finish(),
            envelope: command.derive(raw! {}).finish(),
            preference: ReadPreference::parse(command.read_preference)?,
            user: caller.user.cloned(),
        })
    }

    /// The memory that the request uses. Its pipeline is kept in three forms.
    pub fn size(&self) -> usize {
        3 * self.command.bytes().len()
    }

    /// The command that runs the client's stages on one event, or `None` if the client has no stages.
    pub fn command_for(&self, event: Doc) -> Option<DocBuf> {
        let (stages, given) = (&self.order.pipeline.afterwards, self.command.doc());
        let source = raw! { "$documents" => raw! { "$literal" => list![event] } };
        (!stages.is_empty()).then(|| {
            raw! {
                "aggregate" => 1, "pipeline" => [&source].into_iter().chain(stages).collect::<List>(), "cursor" => raw! {},
                "let" => given.get("let"), "collation" => given.get("collation"), "$db" => given.get("$db"),
            }
        })
    }
}

impl Fetch {
    pub async fn run(self, reader: Option<StreamReader>) -> Result<Fetched> {
        let goes_on = reader.is_some();
        let (mut reader, reply) = match (reader, &self.former) {
            (Some(reader), _) => self.go_on(reader).await?,
            (None, None) => self.open(self.cluster.backend(self.shard).map_err(|_| has_just_left())?).await?,
            (None, Some(seed)) if seed.is_empty() => return Err(has_been_lost()),
            (None, Some(seed)) => self.open_former(seed).await?,
        };
        let mut events = reply.doc().cursor_batch().docs().map(|event| reply.share(event)).collect();
        // With the lease, our routing has every change that a barrier on this shard has waited for.
        if let Ok(shard) = self.cluster.shard(self.shard) {
            shard.admit(None, self.cluster.failover_wait()).await?;
            let check = Check { cluster: &self.cluster, shard: self.shard, scope: &self.request.order.scope };
            check.drop_false_deletes(&mut events, &mut reader.expiring).await?;
        }
        let token = reply.doc().doc("cursor").and_then(|cursor| cursor.doc("postBatchResumeToken"));
        // A stream that has just started gives its start as its position, even if that is still to come.
        let has_scanned = token.and_then(time_of) <= reply.doc().operation_time();
        Ok(Fetched {
            is_at_end: goes_on && has_scanned && reply.doc().cursor_batch().is_empty(),
            reader: Some(reader).filter(|reader| reader.id != 0),
            events,
            token: token
                .ok_or_else(|| Error::internal("a shard's change stream gives no position"))?
                .to_buf(),
        })
    }

    async fn open(&self, backend: Arc<Backend>) -> Result<(StreamReader, DocBuf)> {
        let Request { order, command, preference, .. } = &*self.request;
        let command =
            command.doc().with("pipeline", order.pipeline.starting(self.position.as_ref(), self.resumes));
        let command = command.doc().with("cursor", raw! { "batchSize" => self.size as i64 });
        let mut connection = backend.connect(preference, Lane::Tail, self.identity()).await?;
        let reply = succeeded(connection.exchange_with_backoff(command, &[]).await?)?;
        let namespace =
            reply.doc().doc("cursor").and_then(|cursor| cursor.str("ns")).unwrap_or_default().to_owned();
        let reader = StreamReader {
            _backend: backend,
            server: connection.server.clone(),
            namespace,
            id: reply.doc().cursor_id(),
            expiring: Expiring::default(),
        };
        Ok((reader, reply))
    }

    async fn open_former(&self, seed: &str) -> Result<(StreamReader, DocBuf)> {
        let backend = Arc::new(Backend::from_seed(seed, &self.cluster.settings).await?);
        self.open(backend).await.map_err(|error| {
            let cause =
                format!("the removed shard {seed} may have events that this stream hasn't given ({error})");
            let cure = "start that replica set again, or read the documents again and start a new stream";
            Error::new(Code::HISTORY_LOST, format!("{cause}; {cure}"))
        })
    }

    async fn go_on(&self, mut reader: StreamReader) -> Result<(StreamReader, DocBuf)> {
        let command = raw! {
            "getMore" => reader.id, "collection" => reader.namespace.split_once('.').unwrap_or_default().1,
            "batchSize" => self.size as i64, "maxTimeMS" => self.wait.as_millis() as i64,
        };
        let command = command.doc().without(&[]).extend(self.request.envelope.doc()).finish();
        let mut connection = reader.server.clone().connect(Lane::Tail, self.identity(), false).await?;
        let reply = succeeded(connection.exchange_with_backoff(command, &[]).await?)?;
        reader.id = reply.doc().cursor_id();
        Ok((reader, reply))
    }

    fn identity(&self) -> Identity<'_> {
        Identity { user: self.request.user.as_ref(), ..Identity::own(&APP_NAME) }
    }
}

fn has_been_lost() -> Error {
    let cause = "a shard has been lost since that point, with its last events";
    Error::new(Code::HISTORY_LOST, format!("{cause}; read the data again, and open a new stream"))
}

fn has_just_left() -> Error {
    Error::new(Code::HOST_UNREACHABLE, "a shard has just been removed; resume the stream")
}

impl Drop for StreamReader {
    fn drop(&mut self) {
        if self.id != 0
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.server.kill_cursor(&self.namespace, self.id, None));
        }
    }
}

//! Clients' cursors. They belong to a session, not to a connection, and pin their routing.

mod merge;
mod remote;
mod stream;
mod table;
mod workspace;

pub use merge::{MergeSpec, OWNED, SORT_KEY, compare_sort_keys, sort_key};
pub use remote::Remote;
pub use stream::Stream;
pub use table::Cursors;
pub use workspace::{Workspace, sweep_workspaces};

use crate::backend::Lane;
use crate::error::{Code, Error, Result};
use crate::fence::Pin;
use crate::routing::{Namespace, ShardId, Table};
use crate::session::Caller;
use crate::wire::{DocBuf, Timestamp};

pub struct Cursor {
    /// As the client knows it.
    pub namespace: String,
    pub source: Source,
    pub pin: Option<Pin>,
}

pub enum Source {
    /// One shard's replies pass through as they are.
    Whole(Remote, Lifetime),
    Merged(Box<Stream>),
}

/// How long a cursor on one shard goes on.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Lifetime {
    #[default]
    Finite,
    /// On a capped collection.
    Tailing,
    /// A change stream on a collection, a database or, without a namespace, everything. It pins
    /// nothing, and ends if its shard stops having all of that. See [`arrival`].
    Watching { scope: Option<Namespace>, arrived: Option<Timestamp> },
}

impl Cursor {
    /// Answers a `getMore` under the id that the client knows. The cursor has ended if the reply's id is 0.
    async fn more(&mut self, caller: &Caller<'_>, id: i64) -> Result<DocBuf> {
        self.check_collections()?;
        let reply = self.next_batch(caller, id).await?;
        // A shard looks up a joined collection by its name each time.
        self.check_collections().and(Ok(reply))
    }

    fn check_collections(&self) -> Result<()> {
        match self.pin.as_ref().and_then(Pin::lost_collection) {
            None => Ok(()),
            Some(namespace) => Err(Error::new(
                Code::PLAN_KILLED,
                format!(
                    "{namespace} was dropped, renamed or resharded under this cursor; run the query again"
                ),
            )),
        }
    }

    async fn next_batch(&mut self, caller: &Caller<'_>, id: i64) -> Result<DocBuf> {
        let caller = &Caller { pin: self.pin.as_ref(), deadline: None, ..*caller };
        let body = caller.command.body;
        match &mut self.source {
            Source::Whole(remote, lifetime) => {
                let options =
                    raw! { "batchSize" => body.get("batchSize"), "maxTimeMS" => body.get("maxTimeMS") };
                let lane = if *lifetime == Lifetime::Finite { Lane::Client } else { Lane::Tail };
                let reply = remote.more(caller, options.doc(), lane).await?;
                // Checked afterwards, since these events may be the ones of a move.
                if let (Lifetime::Watching { scope, arrived }, table) = (lifetime, caller.fence.table())
                    && (sole_shard(&table, scope.as_ref()) != Some(remote.shard)
                        || arrival(&table, scope.as_ref(), remote.shard) > *arrived)
                {
                    let message = "what this change stream watches is no longer on one shard, and a change stream \
                                   over sharded data is not supported";
                    return Err(Error::new(Code::CHANGE_STREAM_FATAL, message));
                }
                Ok(relabel(reply, id, &self.namespace))
            }
            Source::Merged(stream) => {
                let size = body.int("batchSize").filter(|&size| size > 0).map(|size| size as usize);
                let (batch, is_last) = stream.next(caller, size).await?;
                if let Some(pin) = &self.pin {
                    pin.narrow(stream.open_shards());
                }
                Ok(stream.reply(&self.namespace, if is_last { 0 } else { id }, false, batch))
            }
        }
    }

    pub async fn kill(self) {
        match self.source {
            Source::Whole(remote, _) => remote.kill().await,
            Source::Merged(stream) => stream.kill().await,
        }
    }
}

/// The shard that has all of a collection, a database or the cluster, if one does.
pub fn sole_shard(table: &Table, scope: Option<&Namespace>) -> Option<ShardId> {
    let is_sharded =
        |scope: &Namespace| table.collections().any(|collection| collection.namespace().overlaps(scope));
    match scope {
        Some(scope) if !is_sharded(scope) => Some(table.primary(scope.database())),
        _ => table.shard_ids().only(),
    }
}

/// When a collection or a database has lately come to be all on this shard. Before that, the shard's
/// events show the mover's writes, and lack those that clients made elsewhere.
pub fn arrival(table: &Table, scope: Option<&Namespace>, shard: ShardId) -> Option<Timestamp> {
    table.retired().floor(scope?, shard)
}

/// Gives a shard's reply the cursor id and namespace that the client knows. Mostly it has them.
pub fn relabel(reply: DocBuf, id: i64, namespace: &str) -> DocBuf {
    let Some(cursor) = reply.doc().doc("cursor") else { return reply };
    let given = cursor.int("id").unwrap_or(0);
    if (given == 0 || given == id) && cursor.str("ns") == Some(namespace) {
        return reply;
    }
    reply.doc().with("cursor", cursor.with("id", if given == 0 { 0 } else { id }).doc().with("ns", namespace))
}

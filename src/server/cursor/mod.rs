//! Clients' cursors. They belong to a session, not to a connection, and pin their routing.

mod ahead;
mod index_order;
mod merge;
mod ownership_filter;
mod remote;
mod shelf;
mod spool;
mod stream;
mod table;
mod workspace;

pub use index_order::{index_directions, index_key};
pub use merge::{compare_sort_keys, sort_key};
pub use ownership_filter::OwnershipFilter;
pub use remote::Remote;
pub use shelf::Shelf;
pub use stream::Stream;
pub use table::Cursors;
pub use workspace::{Workspace, drop_abandoned_workspaces};

use crate::cluster::backend::Lane;
use crate::cluster::fence::Pin;
use crate::cluster::session::Caller;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::Lifetime;
use crate::core::wire::DocBuf;
use crate::server::watch::{Finder, Watch};
use ahead::Reader;

pub struct Cursor {
    /// The cursor's namespace as the client knows it.
    pub namespace: String,
    pub source: Source,
    pub pin: Option<Pin>,
}

pub enum Source {
    /// One shard's replies pass through as they are.
    Whole(Remote, Lifetime),
    Merged(Box<Stream>),
    Changes(Box<Watch>),
}

impl Cursor {
    /// Answers a `getMore` under the id that the client knows. The cursor has ended if the reply's id is 0,
    /// unless the reply says that the `getMore` was shed. An error always ends it.
    async fn more(&mut self, caller: &Caller<'_>, finder: &dyn Finder, id: i64) -> Result<DocBuf> {
        self.check_collections()?;
        let reply = self.next_batch(caller, finder, id).await?;
        // Check again, since a shard looks up a joined collection by name each time, and may have read
        // another.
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

    async fn next_batch(&mut self, caller: &Caller<'_>, finder: &dyn Finder, id: i64) -> Result<DocBuf> {
        let caller = &Caller { pin: self.pin.as_ref(), deadline: None, ..*caller };
        let body = caller.command.body;
        match &mut self.source {
            Source::Whole(remote, lifetime) => {
                let options =
                    raw! { "batchSize" => body.get("batchSize"), "maxTimeMS" => body.get("maxTimeMS") };
                let lane = if *lifetime == Lifetime::Finite { Lane::Client } else { Lane::Tail };
                Ok(relabel(remote.more(caller, options.doc(), lane).await?, id, &self.namespace))
            }
            Source::Changes(watch) => Box::pin(watch.more(caller, finder, &self.namespace, id)).await,
            Source::Merged(stream) => {
                let size = body.int("batchSize").filter(|&size| size > 0).map(|size| size as usize);
                let room = caller.cluster.merge_memory.room(None);
                let (batch, is_last) = match stream.more(&Caller { room: Some(&room), ..*caller }, size).await
                {
                    Err(error) if error.is_shed() => return Ok(error.to_reply()),
                    result => result?,
                };
                if let Some(pin) = &self.pin {
                    pin.narrow(stream.open_shards());
                }
                Ok(stream.reply(&self.namespace, if is_last { 0 } else { id }, false, batch))
            }
        }
    }

    /// Starts to read ahead on each shard where a move waits for this cursor.
    fn make_way(&mut self, reader: impl Fn() -> Reader) {
        let Some(pin) = &self.pin else { return };
        let remotes = match &mut self.source {
            Source::Whole(remote, Lifetime::Finite) => std::slice::from_mut(remote),
            Source::Merged(stream) => stream.remotes_mut(),
            Source::Whole(_, Lifetime::Tailing) | Source::Changes(_) => return,
        };
        let recipients = pin.recipients_held_up();
        for remote in
            remotes.iter_mut().filter(|remote| remote.is_open() && recipients.contains(remote.shard))
        {
            let own = pin.clone();
            own.narrow([remote.shard].into_iter().collect());
            remote.read_ahead(reader(), own);
        }
        pin.shield(&recipients);
    }

    pub async fn kill(self) {
        match self.source {
            Source::Whole(remote, _) => remote.kill().await,
            Source::Merged(stream) => stream.kill().await,
            Source::Changes(_) => {}
        }
    }

    fn buffered_bytes(&self) -> usize {
        match &self.source {
            Source::Whole(..) => 0,
            Source::Merged(stream) => stream.buffered_bytes(),
            Source::Changes(watch) => watch.buffered_bytes(),
        }
    }

    /// Whether the cursor has an end, unlike a tailable cursor or a change stream.
    fn is_finite(&self) -> bool {
        matches!(self.source, Source::Merged(_) | Source::Whole(_, Lifetime::Finite))
    }
}

/// Gives a shard's reply the cursor id and namespace that the client knows. Most replies already have them.
pub fn relabel(reply: DocBuf, id: i64, namespace: &str) -> DocBuf {
    let Some(cursor) = reply.doc().doc("cursor") else { return reply };
    let given = cursor.int("id").unwrap_or(0);
    if (given == 0 || given == id) && cursor.str("ns") == Some(namespace) {
        return reply;
    }
    reply.doc().with("cursor", cursor.with("id", if given == 0 { 0 } else { id }).doc().with("ns", namespace))
}

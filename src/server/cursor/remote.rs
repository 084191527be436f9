//! A cursor on one shard.

use std::sync::Arc;

use super::ahead::{Ahead, Reader};
use crate::cluster::backend::{Lane, Server};
use crate::cluster::fence::Pin;
use crate::cluster::session::{Answer, Caller, Purpose, lenient};
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf};

/// An open cursor on one shard, which is killed on drop.
pub struct Remote {
    pub shard: ShardId,
    pub id: i64,
    pub namespace: String,
    pub(super) server: Arc<Server>,
    lsid: Option<DocBuf>,
    /// Whether it was opened in a transaction. A pipeline's merge part runs outside its client's transaction.
    in_transaction: bool,
    /// Whether the proxy's own account opened it. Only the account that opened a cursor can continue it.
    is_elevated: bool,
    /// Whether it was opened without its client's `apiStrict`, which each `getMore` must match.
    pub(super) is_lenient: bool,
    /// Once the cursor is being read ahead, this owns the cursor on the shard.
    ahead: Option<Box<Ahead>>,
}

impl Remote {
    pub fn new(caller: &Caller, shard: ShardId, answer: &Answer) -> Self {
        let cursor = answer.reply.doc().doc("cursor").unwrap_or(Doc::EMPTY);
        Remote {
            shard,
            id: cursor.int("id").unwrap_or(0),
            namespace: cursor.str("ns").unwrap_or_default().to_owned(),
            server: answer.server.clone(),
            lsid: caller.command.lsid.map(Doc::to_buf),
            in_transaction: caller.command.in_transaction,
            is_elevated: caller.is_elevated,
            is_lenient: false,
            ahead: None,
        }
    }

    pub fn is_open(&self) -> bool {
        self.id != 0
    }

    /// `options` go into the `getMore`. The reply may be the shard's error.
    pub async fn more(&mut self, caller: &Caller<'_>, options: Doc<'_>, lane: Lane) -> Result<DocBuf> {
        let Some(ahead) = &mut self.ahead else { return self.ask(caller, options, lane).await };
        let reply = Box::pin(ahead.more(caller, options, &self.namespace, self.id)).await?;
        if reply.doc().flag("ok") {
            self.id = reply.doc().cursor_id();
        }
        Ok(reply)
    }

    /// Hands the shard's cursor to a task that reads it to its end, and then drops `pin`.
    pub(super) fn read_ahead(&mut self, reader: Reader, pin: Pin) {
        let (namespace, server, lsid) = (self.namespace.clone(), self.server.clone(), self.lsid.clone());
        let remote = Remote { namespace, server, lsid, ahead: None, ..*self };
        self.ahead = Some(Box::new(Ahead::start(reader, remote, pin)));
    }

    /// Sends the `getMore` to the shard.
    pub(super) async fn ask(&mut self, caller: &Caller<'_>, options: Doc<'_>, lane: Lane) -> Result<DocBuf> {
        let (database, collection) = self.namespace.split_once('.').unwrap_or_default();
        let body = caller
            .command
            .derive(raw! { "getMore" => self.id, "collection" => collection })
            .extend(options)
            .finish();
        let left_out: &[&str] =
            if self.in_transaction { &["$db"] } else { &["$db", "txnNumber", "autocommit"] };
        let body = body.doc().without(left_out).put("$db", database).finish();
        let body = if self.is_lenient { lenient(&body) } else { body };
        // In the transaction, the `getMore` could go in a stand-in session, which doesn't own this cursor.
        let transaction = caller.transaction.filter(|_| self.in_transaction);
        let caller = Caller { is_elevated: self.is_elevated, transaction, ..*caller };
        let reply = caller.send(self.shard, body.doc(), &[], Purpose::More(&self.server, lane)).await?.reply;
        if reply.doc().flag("ok") {
            self.id = reply.doc().cursor_id();
        }
        Ok(reply)
    }

    /// Kills the cursor as dropping it would, but waits until that is done.
    pub async fn kill(mut self) {
        let mut id = std::mem::take(&mut self.id);
        if let Some(ahead) = self.ahead.take() {
            id = Box::pin(ahead.stop()).await.map_or(0, |mut remote| std::mem::take(&mut remote.id));
        }
        if id != 0 {
            self.server.kill_cursor(&self.namespace, id, self.lsid.as_ref()).await;
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if self.is_open()
            && self.ahead.is_none()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.server.kill_cursor(&self.namespace, self.id, self.lsid.as_ref()));
        }
    }
}

//! Notes the `_id`s that a transaction may have deleted, so that it can insert them on another shard.
//!
//! A probe meets the lock of that delete, and couldn't otherwise tell it from a rival's.

use super::statement::Statement;
use super::write_set::Tracker;
use super::{Answer, Caller, Transaction};
use crate::core::command::CommandId;
use crate::core::error::Result;
use crate::core::key::Key;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Doc, Sequence, Value};

/// Whether a write's command can delete documents.
pub(super) fn deletes(body: Doc) -> bool {
    match CommandId::of_body(body) {
        CommandId::FindAndModify => body.flag("remove"),
        command => command == CommandId::Delete,
    }
}

impl Tracker<'_> {
    /// Sends a command that [`deletes`]. `is_tracked` is whether the write set needs it too.
    pub(super) async fn delete(
        self,
        body: Doc<'_>,
        sequences: &[Sequence],
        is_tracked: bool,
    ) -> Result<Answer> {
        let (transaction, shard) = (self.transaction, self.shard);
        let id = match Statement::all(CommandId::of_body(body), body, sequences)[..] {
            [only] if !is_tracked => only.id(),
            _ => None,
        };
        let (answer, ids) = if let Some(id) = id {
            let answer = self.caller.exchange(shard, body, sequences, super::Purpose::Write).await?;
            let has_matched =
                answer.reply.doc().doc("lastErrorObject").unwrap_or(answer.reply.doc()).flag("n");
            (answer, Vec::from_iter(has_matched.then(|| Key::of(id))))
        } else {
            let caller = &Caller { notes_writes: true, ..*self.caller };
            let answer = Tracker { caller, transaction, shard, namespace: self.namespace.clone() }
                .send(body, sequences)
                .await?;
            // If there are too many to note, a probe takes their locks for a rival's.
            let touched = transaction.take_touched(shard).unwrap_or_default();
            (answer, touched.keys().map(|id| Key::of(id.value())).collect())
        };
        transaction.state.lock().freed.entry((shard, self.namespace)).or_default().extend(ids);
        Ok(answer)
    }
}

impl Transaction {
    /// Whether it has deleted this `_id` on the shard, given that it doesn't see it there.
    pub fn has_freed(&self, shard: ShardId, namespace: &Namespace, id: Value) -> bool {
        let state = self.state.lock();
        state.freed.get(&(shard, namespace.clone())).is_some_and(|ids| ids.contains(&Key::of(id)))
    }
}

//! Keeps the ownership filter from turning a read that `notablescan` allows into one that it refuses.

use super::{Answer, Caller, Purpose};
use crate::cluster::backend::around_notablescan;
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::wire::Doc;
use crate::support::future::boxed;

impl Caller<'_> {
    /// Sends one shard its part of a read of several.
    pub async fn read_part(&self, shard: ShardId, body: Doc<'_>) -> Result<Answer> {
        let answer = self.send(shard, body, &[], Purpose::Read).await?;
        match around_notablescan(body, answer.reply.doc()).filter(|_| self.has_only_our_filter()) {
            Some(hinted) => boxed(|| self.send(shard, hinted.doc(), &[], Purpose::Read)).await,
            None => Ok(answer),
        }
    }

    fn has_only_our_filter(&self) -> bool {
        let body = self.command.body;
        let first_match = body.array("pipeline").docs().next().and_then(|stage| stage.doc("$match"));
        let own = body.doc("filter").or(body.doc("query")).or(first_match);
        let collection =
            self.pin.zip(self.command.namespace()).and_then(|(pin, name)| pin.table.collection(&name));
        own.is_none_or(Doc::is_empty)
            && collection.is_some_and(|collection| collection.record.may_have_orphans)
    }
}

//! Has a shard check a client's command by planning it, where the shards will run another in its place.

use super::{Caller, Purpose};
use crate::core::command::{Command, generic};
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf};

impl Caller<'_> {
    /// Explains a command outside any transaction. `options` go into the `explain`.
    pub async fn plan_only(&self, shard: ShardId, command: Doc<'_>, options: Doc<'_>) -> Result<()> {
        let explain = raw! { "explain" => command.without(&generic::NOT_IN_TRIAL).finish(), "verbosity" => "queryPlanner" };
        let body = explain.into_builder().extend(options).put("$db", self.command.database).finish();
        let outside = Command { read_concern: None, read_preference: None, ..*self.command };
        let caller = Caller { command: &outside, transaction: None, ..*self };
        caller.ask(shard, body.doc(), Purpose::Read).await.map(drop)
    }

    /// Fails if the client's read leaves the Stable API. Call it before a command goes without `apiStrict`,
    /// for a field of ours that isn't in that API.
    pub async fn check_strictness(&self, shard: ShardId) -> Result<()> {
        let body = self.command.body;
        let options = raw! { "apiVersion" => body.get("apiVersion"), "apiStrict" => true };
        self.plan_only(shard, body, options.doc()).await
    }
}

pub fn lenient(command: &DocBuf) -> DocBuf {
    command.doc().without(&["apiStrict"]).finish()
}

//! A client's transaction in the protocol for commits on several shards.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Caller, Purpose, Transaction};
use crate::cluster::commit::change::Change;
use crate::cluster::commit::commands::intent_commands;
use crate::cluster::commit::protocol::{Commit, Statements};
use crate::cluster::fence::ledger::{Branch, Decision, Intent, LEDGER, marker_id};
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::routing::{OWN_DATABASE, ShardId, ShardSet};
use crate::core::wire::{Doc, DocBuf};
use crate::support::clock::Moment;

/// A commit that has been prepared.
pub(super) struct Joint {
    pub commit: Commit,
    pub intents: Vec<Intent>,
}

pub(super) struct LiveStatements<'a> {
    pub transaction: &'a Transaction,
    /// The client's `commitTransaction`.
    pub caller: &'a Caller<'a>,
    pub decider: ShardId,
}

/// Every proxy gives a commit the same id. `envelope` is the decider's, as the proxy's account names it.
pub(super) fn commit_id(envelope: Doc) -> String {
    let lsid = envelope.doc("lsid").unwrap_or(Doc::EMPTY);
    let name =
        raw! { "id" => lsid.get("id"), "uid" => lsid.get("uid"), "number" => envelope.int("txnNumber") };
    hex::encode(&Sha256::digest(name.bytes())[..16])
}

impl LiveStatements<'_> {
    pub fn commit(&self, writers: &ShardSet) -> Commit {
        let branch = |shard| Branch { shard, envelope: self.transaction.envelope_on(shard, true) };
        let decider = branch(self.decider);
        Commit {
            id: commit_id(decider.envelope.doc()),
            decider,
            participants: writers.iter().filter(|shard| *shard != self.decider).map(branch).collect(),
            namespaces: self.transaction.namespaces(),
        }
    }

    /// Inserts a record in the transaction, under the proxy's account, and gives the shard's term.
    async fn insert(&self, shard: ShardId, record: DocBuf) -> Result<i64> {
        let body = self
            .transaction
            .own_command(OWN_DATABASE, raw! { "insert" => LEDGER, "documents" => list![record] });
        let answer = self.caller.elevated().send(shard, body.doc(), &[], Purpose::Record).await?;
        term_in(&fully_succeeded(answer.reply)?)
    }
}

impl Statements for LiveStatements<'_> {
    async fn read_changes(&self, shard: ShardId) -> Result<(Vec<Change>, i64)> {
        self.transaction.changes(self.caller, shard).await
    }

    async fn store_intent(&self, intent: &Intent, changes: &[u8], insists: bool) -> Result<Option<i64>> {
        let (outside, mut term) = (Caller { transaction: None, ..self.caller.elevated() }, None);
        for (body, updates) in intent_commands(intent, changes, insists)? {
            let answer = outside.send(intent.own.shard, body.doc(), &[updates], Purpose::Record).await?;
            let stored = match fully_succeeded(answer.reply) {
                Err(error) if error.is(Code::TYPE_MISMATCH) && !insists => return Ok(None),
                result => term_in(&result?)?,
            };
            // A piece that went to another primary fails the comparison with the transaction's term.
            term = term.filter(|earlier| *earlier != intent.term).or(Some(stored));
        }
        Ok(term)
    }

    async fn write_marker(&self, intent: &Intent) -> Result<i64> {
        self.insert(intent.own.shard, raw! { "_id" => marker_id(&intent.id) }).await
    }

    async fn write_decision(&self, decision: &Decision) -> Result<()> {
        self.insert(self.decider, decision.record()?).await.map(drop)
    }

    fn lifetime_left(&self, shard: ShardId) -> Duration {
        let state = self.transaction.state.lock();
        state.participants.get(&shard).map_or(Duration::ZERO, |own| own.expires.since(Moment::now()))
    }

    async fn commit_decider(&self) -> Result<()> {
        self.transaction.check_leases(self.caller, self.decider).await?;
        let body = self.caller.command.body.with("writeConcern", super::commit::with_majority(self.caller));
        fully_succeeded(self.caller.send(self.decider, body.doc(), &[], Purpose::Release).await?.reply)
            .map(drop)
    }
}

fn term_in(reply: &DocBuf) -> Result<i64> {
    reply.doc().term().ok_or_else(|| Error::internal("a shard's reply to a write names no election"))
}

//! What stands in for a shard's history, when a retryable write runs as implicit transactions.
//!
//! Each such transaction covers the statements from some position on, and stores its reply under that position. A
//! session's later writes reuse its receipts, so there are about as many as there are sessions.

use bson::DateTime;

use super::joint::commit_id;
use super::{Caller, Purpose, Transaction};
use crate::cluster::commit::resolver;
use crate::cluster::context::{LiveLedgers, RECEIPTS};
use crate::cluster::fence::access::{LedgerView, ShardAccess};
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::{DOCUMENT_BYTES_MAX, DocBuf};

/// Leaves room for the receipt's other fields.
const REPLY_BYTES_MAX: usize = DOCUMENT_BYTES_MAX - 1024;

pub struct Receipt<'a> {
    /// The client's write.
    caller: &'a Caller<'a>,
    id: DocBuf,
    number: i64,
}

/// What became of some consecutive statements.
pub struct Settled {
    pub count: usize,
    pub reply: DocBuf,
}

impl<'a> Receipt<'a> {
    /// The receipt that begins at this `stmtId`. Gives `None` unless the write is retryable.
    pub fn new(caller: &'a Caller<'a>, statement: i32) -> Option<Self> {
        let command = caller.command;
        let number = command.txn_number.filter(|_| command.is_retryable_write())?;
        let user = caller.user.map(|user| user.digest());
        let id = raw! { "session" => command.session()?, "user" => user.as_ref().map(|own| &own[..]), "statement" => statement };
        Some(Receipt { caller, id, number })
    }

    /// Writes it in the transaction that `within` is in. Gives false if another attempt has left one.
    pub async fn write(
        &self,
        within: &Caller<'_>,
        transaction: &Transaction,
        shard: ShardId,
        settled: &Settled,
    ) -> Result<bool> {
        let reply = Some(&settled.reply.bytes()[..]).filter(|reply| reply.len() <= REPLY_BYTES_MAX);
        let commit = commit_id(transaction.envelope_on(shard, true).doc());
        let update = raw! {
            "q" => raw! { "_id" => &self.id, "number" => raw! { "$lt" => self.number } },
            "u" => raw! { "number" => self.number, "count" => settled.count as i64, "reply" => reply, "commit" => commit, "made" => DateTime::now() },
            "upsert" => true,
        };
        let body =
            transaction.own_command(OWN_DATABASE, raw! { "update" => RECEIPTS, "updates" => list![update] });
        match fully_succeeded(within.elevated().send(shard, body.doc(), &[], Purpose::Record).await?.reply) {
            Err(error) if error.is(Code::DUPLICATE_KEY) => Ok(false),
            result => result.and_then(|_| transaction.wrote_on(shard)).and(Ok(true)),
        }
    }

    /// Whether an earlier attempt seems to have left one. This waits for nothing, so only [`Receipt::read`] is sure.
    pub async fn exists(&self, shard: ShardId) -> Result<bool> {
        let backend = self.caller.cluster.backend(shard)?;
        Ok(!self.caller.in_time(backend.read(OWN_DATABASE, self.find("local"))).await?.is_empty())
    }

    fn find(&self, level: &str) -> DocBuf {
        raw! {
            "find" => RECEIPTS, "filter" => raw! { "_id" => &self.id, "number" => raw! { "$gte" => self.number } },
            "readConcern" => raw! { "level" => level },
        }
    }

    /// What an earlier attempt has left on the shard. That attempt has then committed on all its shards.
    pub async fn read(&self, shard: ShardId) -> Result<Option<Settled>> {
        let (cluster, own) = (self.caller.cluster, self.caller.cluster.shard(shard)?);
        let find = self.find("linearizable");
        let Some(found) = self.caller.in_time(own.backend.read(OWN_DATABASE, find)).await?.pop() else {
            return Ok(None);
        };
        let found = found.doc();
        if found.int("number") != Some(self.number) {
            return Err(Error::new(Code::TRANSACTION_TOO_OLD, "this session has gone on to a later write"));
        }
        let completing = async {
            let (ledgers, ledger) = (LiveLedgers(cluster), own.read_ledger(LedgerView::Local).await?);
            let Some(decision) = ledger.decision(found.str("commit").unwrap_or_default()) else {
                return Ok(());
            };
            resolver::patiently(&ledgers, || resolver::complete(&ledgers, shard, decision)).await
        };
        self.caller.in_time(completing).await?;
        let reply = found.get("reply").and_then(|reply| DocBuf::at(reply.as_binary()?.1.to_vec().into()));
        let cause = "an earlier attempt at this write has taken effect, and its reply was too large to keep";
        let reply = reply.ok_or_else(|| Error::new(Code::INCOMPLETE_HISTORY, cause))?;
        Ok(Some(Settled { count: found.int("count").unwrap_or(1) as usize, reply }))
    }
}

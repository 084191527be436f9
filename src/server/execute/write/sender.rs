//! Sends some of a write's statements to a shard, under the ids that they have in the whole.

use super::deferral::Deferral;
use crate::cluster::session::{Caller, Purpose};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::plan::{WriteKind, WritePlan, and};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, List, Sequence, Value, batches, kind};

/// Leaves room in a message for the ids, and for the filters that we add.
const PIECE_BYTES_MAX: usize = 32 * 1024 * 1024;
/// The bytes of one entry of `stmtIds`, in a batch of up to a thousand.
const ID_BYTES: usize = 9;

const RETRY_OF_AN_UPSERT: Code = Code(40608, "Location40608");

pub struct Sender<'a> {
    pub caller: &'a Caller<'a>,
    pub plan: &'a WritePlan<'a>,
    pub deferral: Option<Deferral>,
    /// The client's own `stmtIds`.
    ids: Vec<i32>,
    first_id: i32,
}

impl<'a> Sender<'a> {
    pub fn new(caller: &'a Caller<'a>, plan: &'a WritePlan<'a>) -> Result<Self> {
        let body = caller.command.body;
        let ids: Vec<i32> =
            body.array("stmtIds").values().filter_map(|id| id.as_int()).map(|id| id as i32).collect();
        if body.has("stmtIds") && ids.len() != plan.statements.len() {
            return Err(Error::new(Code::INVALID_LENGTH, "stmtIds must hold one number for each statement"));
        }
        Ok(Sender {
            caller,
            plan,
            deferral: Deferral::of(caller, plan),
            ids,
            first_id: body.int("stmtId").unwrap_or(0) as i32,
        })
    }

    pub fn statement_id(&self, index: usize) -> i32 {
        self.ids.get(index).copied().unwrap_or(self.first_id.saturating_add(index as i32))
    }

    /// Sends a batch to a shard. A reply with `ok: 0` is an error. Statements that can change a document go through
    /// `unique::send`.
    pub async fn send(&self, shard: ShardId, batch: &[(usize, Doc<'_>)]) -> Result<DocBuf> {
        let (kind, body) = (self.plan.kind, self.caller.command.body);
        let Some(deferral) = &self.deferral else { return self.send_as(kind, body, shard, batch).await };
        let reply =
            self.send_as(kind, body.with("writeConcern", raw! { "w" => 1 }).doc(), shard, batch).await?;
        deferral.note(shard, reply.doc()).and(Ok(reply))
    }

    /// A [`Sender::probe`] for an insert, which doesn't wait for the client's write concern.
    pub async fn probe_at_once(&self, shard: ShardId, batch: &[(usize, Doc<'_>)]) -> Result<DocBuf> {
        self.probe_inserts(shard, batch, Some(raw! { "w" => 1 }.doc())).await
    }

    /// Probes with deletes. An insert can't be made to do nothing, but a delete with its `stmtId` is replayed
    /// too.
    async fn probe_inserts(
        &self,
        shard: ShardId,
        batch: &[(usize, Doc<'_>)],
        concern: Option<Doc<'_>>,
    ) -> Result<DocBuf> {
        let command = self.caller.command;
        let fields = raw! { "delete" => command.subject, "ordered" => false, "writeConcern" => concern };
        let body = command.derive(fields).put("txnNumber", command.txn_number).finish();
        // The user may only be allowed to insert, so the proxy's account asks, in the user's session.
        let lsid = command.lsid.map(|lsid| {
            lsid.with("uid", self.caller.user.map(|user| user.digest()).as_ref().map(|own| &own[..]))
        });
        let caller = self.caller.elevated();
        let sender = Sender { caller: &caller, deferral: None, ids: self.ids.clone(), ..*self };
        sender.send_as(WriteKind::Delete, body.doc().with("lsid", lsid).doc(), shard, batch).await
    }

    /// Reads the shard's history of a retryable write. The statements match nothing, so those that
    /// it ran before are replayed, and the others do nothing.
    pub async fn probe(&self, shard: ShardId, batch: &[(usize, Doc<'_>)]) -> Result<DocBuf> {
        let command = self.caller.command;
        let reply = match self.plan.kind {
            WriteKind::FindAndModify => match self.send(shard, batch).await {
                // The earlier attempt inserted, which mongod replays only to an upsert. So send one that
                // can't insert, since its `_id` is an array.
                Err(error) if error.is(RETRY_OF_AN_UPSERT) && command.body.flag("upsert") => {
                    let mut upsert = batch[0].1.without(&["update", "arrayFilters"]);
                    upsert.put("upsert", true).put("update", raw! { "$set" => raw! { "_id" => list![] } });
                    self.send(shard, &[(0, upsert.finish().doc())]).await?
                }
                result => result?,
            },
            WriteKind::Insert => self.probe_inserts(shard, batch, command.write_concern).await?,
            kind => self.send_as(kind, command.body.with("ordered", false).doc(), shard, batch).await?,
        };
        // Any other write error is the statement's own, and comes again when it runs.
        let mut errors =
            reply.doc().array("writeErrors").docs().map(|error| Error::from_shard(error.to_buf()));
        match errors.find(|error| {
            error.is(Code::INCOMPLETE_HISTORY) || error.is(Code::MAX_TIME_EXPIRED) || error.is_transient()
        }) {
            Some(error) => Err(error),
            None => Ok(reply.clone()),
        }
    }

    pub async fn send_as(
        &self,
        kind: WriteKind,
        body: Doc<'_>,
        shard: ShardId,
        batch: &[(usize, Doc<'_>)],
    ) -> Result<DocBuf> {
        if let (WriteKind::FindAndModify, [(_, command)]) = (kind, batch) {
            return self.caller.ask(shard, *command, Purpose::Write).await;
        }
        let mut body = body.without(&[kind.batch_field(), "stmtIds", "stmtId"]);
        if self.caller.command.is_retryable_write() {
            let mut ids = List::new();
            ids.reserve(batch.len() * ID_BYTES);
            ids.extend(batch.iter().map(|(index, _)| self.statement_id(*index)));
            body.put("stmtIds", ids);
        }
        let sequence = Sequence::new(kind.batch_field(), batch.iter().map(|(_, statement)| *statement));
        succeeded(self.caller.send(shard, body.finish().doc(), &[sequence], Purpose::Write).await?.reply)
    }

    /// A statement that the shard still checks and answers, but that changes nothing.
    pub fn never_matching(&self, statement: Doc) -> DocBuf {
        match self.plan.kind {
            WriteKind::Insert => raw! { "q" => nothing(), "limit" => 1 },
            _ => self.narrowed(statement.without(&["upsert"]).finish().doc(), nothing().doc()),
        }
    }

    pub fn narrowed(&self, statement: Doc, condition: Doc) -> DocBuf {
        let field = self.plan.kind.filter_field();
        statement.with(field, and(statement.doc(field).unwrap_or(Doc::EMPTY), condition))
    }
}

/// A filter for a document that was read with its `_id` and shard key.
pub fn identity(sender: &Sender, document: Doc, with_key: bool) -> DocBuf {
    let key =
        sender.plan.collection.pattern.fields().iter().map(|field| field.path.as_str()).filter(|_| with_key);
    let tests = key.chain(["_id"]).map(|path| {
        let root = Value { kind: kind::DOCUMENT, bytes: document.bytes() };
        let value = path.split('.').try_fold(root, |parent, name| parent.as_doc()?.get(name));
        raw! { path => raw! { "$eq" => value.unwrap_or(Value::NULL) } }
    });
    raw! { "$and" => tests.collect::<List>() }
}

/// The owner of a document that is an orphan on this shard, or `None` if it is in no orphaned range here.
pub fn owner_of_copy(sender: &Sender, shard: ShardId, document: Doc) -> Option<ShardId> {
    let collection = &sender.plan.collection;
    let key = collection.pattern.key_of(document).ok()?;
    let mut here = collection.orphaned.iter().filter(|orphaned| orphaned.record.shard == shard);
    here.any(|orphaned| orphaned.range.contains(&key)).then(|| collection.chunks.owner(&key))
}

/// A filter that no document matches.
pub fn nothing() -> DocBuf {
    raw! { "_id" => raw! { "$in" => list![] } }
}

/// Cuts a batch into pieces that fit a message.
pub fn pieces<'b, 'd>(batch: &'b [(usize, Doc<'d>)]) -> Vec<&'b [(usize, Doc<'d>)]> {
    batches(batch, PIECE_BYTES_MAX, |(_, statement)| statement.bytes().len()).collect()
}

//! Takes documents to the shards of their new keys, within a transaction.
//!
//! Each is deleted, and inserted unchanged on its new shard. The client's statement then runs there, so mongod
//! itself applies and checks the update, answers for it, and logs it as one event.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use super::sender::{Sender, identity, nothing, owner_of_copy};
use super::unique::{self, Guard};
use crate::cluster::jobs::range_deletion::save_if_written;
use crate::cluster::jobs::with_ids;
use crate::cluster::session::{Caller, Purpose, Transaction};
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::key::equality;
use crate::core::plan::watch::relocation::{marked, marking, unmarking};
use crate::core::plan::{Access, Part, WriteKind, and, place};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, List, Sequence, Value, ValueBuf, batches};

const LEAVERS_MAX: i64 = 50_000;
/// The most documents that arrive together. Their statement's filter names each.
const ARRIVALS_MAX: usize = 200;
const ARRIVAL_BYTES_MAX: usize = 2 << 20;

/// Documents that have left one shard, and have yet to reach another.
pub struct Departure<'a> {
    sender: &'a Sender<'a>,
    transaction: &'a Transaction,
    from: ShardId,
    to: ShardId,
    documents: Vec<DocBuf>,
}

/// Deletes the matches that the statement would give another shard's key. `only` is the `_id` and the filter of the
/// one match to consider. Outside a transaction, such a match is an error and nothing is deleted.
pub async fn take_leavers<'a>(
    sender: &'a Sender<'a>,
    part: &Part,
    only: Option<(Value<'_>, Doc<'_>)>,
) -> Result<Vec<Departure<'a>>> {
    let leavers = find_leavers(sender, part, only).await?;
    let (collection, from) = (&sender.plan.collection, part.shard);
    let Some(transaction) = sender.caller.transaction.filter(|_| collection.record.has_receipts) else {
        return if leavers.is_empty() { Ok(Vec::new()) } else { Err(needs_transaction(sender)) };
    };
    // An earlier write here may be to the same document, and its event could come after that of the new shard.
    if !leavers.is_empty() && transaction.is_implicit() && transaction.has_written_on(from) {
        return Err(needs_transaction(sender));
    }
    let mut departures = Vec::new();
    for (to, ids) in leavers {
        let found = transaction.read_ids(sender.caller, from, collection.namespace(), &ids).await?;
        let parts = found
            .chunks(ARRIVALS_MAX)
            .flat_map(|part| batches(part, ARRIVAL_BYTES_MAX, |own| own.bytes().len()));
        for documents in Vec::from_iter(parts) {
            let departure = Departure { sender, transaction, from, to, documents: documents.to_vec() };
            departure.delete(from, &ids_of(documents)).await?;
            departures.push(departure);
        }
    }
    Ok(departures)
}

/// The error of a statement that can't go on without a transaction of its own, and has written nothing.
pub fn needs_transaction(sender: &Sender) -> Error {
    match sender.plan.collection.record.has_receipts {
        true => Error::new(Code::WOULD_CHANGE_SHARD, "the update would take a document to another shard"),
        false => Error::new(
            Code::INVALID_OPTIONS,
            "an update can take a document to another shard only once every proxy has been upgraded, so nothing was \
             changed; upgrade or stop the older proxies, which `shardgate status` lists",
        ),
    }
}

/// Whether the statement names an `_id` whose document may be changing shards.
pub fn may_travel(sender: &Sender, index: usize, parts: &[Part]) -> bool {
    let filter = sender.plan.statements[index].doc.doc(sender.plan.kind.filter_field()).unwrap_or(Doc::EMPTY);
    sender.plan.collection.record.has_receipts
        && parts.len() > 1
        && equality(filter, "_id").is_some()
        && !is_random(filter)
}

/// Whether a statement has missed its document, by coming to the new shard too early and to the old one too late.
/// Only a snapshot can tell.
pub async fn has_passed_by(sender: &Sender<'_>, index: usize, parts: &[Part]) -> Result<bool> {
    let (caller, plan) = (sender.caller, sender.plan);
    // A client's transaction has a snapshot already, and an upsert's probe meets the document.
    let is_safe =
        caller.transaction.is_some_and(|own| !own.is_implicit()) || plan.statements[index].doc.flag("upsert");
    if is_safe || !may_travel(sender, index, parts) {
        return Ok(false);
    }
    let (namespaces, shards) =
        ([plan.collection.namespace().clone()].into(), parts.iter().map(|own| own.shard).collect());
    let time = caller.pick_time(&Access { namespaces, shards, ..Access::default() }).await?;
    let has_match = async |part: &Part| {
        let find = raw! {
            "find" => caller.command.subject, "filter" => &part.filter, "projection" => raw! { "_id" => 1 }, "limit" => 1,
            "singleBatch" => true, "readConcern" => raw! { "level" => "snapshot", "atClusterTime" => time },
        };
        // The shards have accepted the filter from this user, who may not be allowed to read.
        let find =
            find.into_builder().extend(part.options.doc()).put("$db", caller.command.database).finish();
        let reply = Caller { transaction: None, ..caller.elevated() }
            .ask(part.shard, find.doc(), Purpose::Look)
            .await?;
        Ok::<_, Error>(!reply.doc().cursor_batch().is_empty())
    };
    match try_join_all(Vec::from_iter(parts.iter().map(has_match))).await?.contains(&true) {
        true if caller.transaction.is_some() => {
            Err(Error::new(Code::WRITE_CONFLICT, "the document has just changed shards"))
        }
        is_there => Ok(is_there),
    }
}

/// The leavers' `_id`s, by their new shards.
async fn find_leavers(
    sender: &Sender<'_>,
    part: &Part,
    only: Option<(Value<'_>, Doc<'_>)>,
) -> Result<BTreeMap<ShardId, Vec<ValueBuf>>> {
    let (caller, collection, mut leavers) = (sender.caller, &sender.plan.collection, BTreeMap::new());
    let Some(stages) = &part.leavers else { return Ok(leavers) };
    let filter = only.map_or(part.filter.clone(), |(_, filter)| and(part.filter.doc(), filter));
    let limit = if caller.transaction.is_some() { LEAVERS_MAX + 1 } else { 1 };
    let mut pipeline: List = list![raw! { "$match" => filter }];
    pipeline.extend(stages);
    pipeline.push(raw! { "$limit" => if only.is_some() { 1 } else { limit } });
    let aggregate = raw! { "aggregate" => caller.command.subject, "pipeline" => pipeline, "cursor" => raw! { "batchSize" => limit + 1 } };
    let aggregate = caller.command.derive(aggregate).extend(part.options.doc()).finish();
    let reply = caller.ask(part.shard, aggregate.doc(), Purpose::Look).await?;
    let found = reply.doc().cursor_batch().docs();
    if reply.doc().cursor_id() != 0 || found.clone().count() as i64 > LEAVERS_MAX {
        let cause =
            format!("a transaction can take at most {LEAVERS_MAX} documents off a shard by one statement");
        return Err(Error::new(Code::TRANSACTION_TOO_BIG, format!("{cause}; update fewer at once")));
    }
    for leaver in found {
        let id = only.map(|(id, _)| id).or(leaver.get("_id")).unwrap_or(Value::NULL);
        let key = collection.pattern.key_from_values(&Vec::from_iter(leaver.array("key").values()));
        let to = key.map_err(|error| error.to_string()).and_then(|key| match collection.chunks.owner(&key) {
            to if to == part.shard => {
                Err("the pipeline must keep _id, which is part of the shard key".to_owned())
            }
            to => Ok(to),
        });
        let refuse = |cause| {
            Error::new(Code::NOT_SINGLE_VALUE, format!("the document {id:?} can't have its new key: {cause}"))
        };
        leavers.entry(to.map_err(refuse)?).or_insert_with(Vec::new).push(id.to_buf());
    }
    Ok(leavers)
}

impl Departure<'_> {
    /// Runs the statement on the documents, on their new shard. The inner result is the statement's.
    pub async fn arrive(self, index: usize) -> Result<Result<DocBuf>> {
        let Departure { sender, transaction, from, to, .. } = self;
        let (ids, collection, guard) =
            (ids_of(&self.documents), &sender.plan.collection, Guard { sender, transaction });
        let view = (to, transaction.view_of(sender.caller, to)?);
        self.delete_copies(&ids).await?;
        if let Err(error) = self.insert(&ids).await {
            let sources = Vec::from_iter(self.documents.iter().map(DocBuf::doc));
            if error.is(Code::DUPLICATE_KEY) {
                Transaction::check_not_own(sender.caller, view, collection.namespace(), &sources).await?;
            }
            return guard.doubt(to, error.to_reply().doc(), &sources).await.and(Err(error));
        }
        let reply = match unique::send(sender, to, &[(index, self.statement(index).doc())]).await {
            Ok(reply) if !reply.doc().has("writeErrors") => reply,
            failed => return Ok(failed),
        };
        let arrived = transaction.read_ids(sender.caller, to, collection.namespace(), &ids).await?;
        let arrived = Vec::from_iter(arrived.iter().map(DocBuf::doc));
        let matched = reply.doc().doc("lastErrorObject").unwrap_or(reply.doc()).int("n");
        let is_placed = |own: &Doc| place(collection, *own).is_ok_and(|(_, owner)| owner == to);
        if matched != Some(ids.len() as i64) || !arrived.iter().all(is_placed) {
            let cause = "the update gave a document another shard key than it did a moment before";
            return Err(Error::new(Code::WRITE_CONFLICT, format!("{cause}; run it again")));
        }
        // A rival's probes may have come too early for the new shard, and too late for the old one.
        match guard.probe_arrivals(&[from, to], &arrived).await? {
            Some((_, error)) => Err(Error::from_shard(error.to_reply())),
            None => Ok(Ok(reply)),
        }
    }

    /// The client's statement, for just these documents. It keeps its filter, which positional operators refer to.
    fn statement(&self, index: usize) -> DocBuf {
        let (sender, field) = (self.sender, self.sender.plan.kind.filter_field());
        let statement = sender.plan.statements[index].doc.without(&["upsert"]).finish();
        let each: List = self.documents.iter().map(|own| identity(sender, own.doc(), true)).collect();
        match statement.doc().doc(field).is_some_and(is_random) {
            true => statement.doc().with(field, raw! { "$or" => each }),
            false => sender.narrowed(statement.doc(), raw! { "$or" => each }.doc()),
        }
    }

    /// A move may have brought copies of the documents to their new shard, or left some there.
    async fn delete_copies(&self, ids: &[ValueBuf]) -> Result<()> {
        let (caller, collection) = (self.sender.caller, &self.sender.plan.collection);
        if !collection.is_orphaned_on(self.to) {
            return Ok(());
        }
        let mut copies = self.transaction.read_ids(caller, self.to, collection.namespace(), ids).await?;
        copies.retain(|own| owner_of_copy(self.sender, self.to, own.doc()).is_some());
        if copies.is_empty() {
            return Ok(());
        }
        self.delete(self.to, &ids_of(&copies)).await?;
        save_if_written(caller.cluster, collection, self.to, &copies).await.map(drop)
    }

    async fn delete(&self, shard: ShardId, ids: &[ValueBuf]) -> Result<()> {
        let filter = match ids {
            [id] => raw! { "_id" => raw! { "$eq" => id } },
            _ => with_ids(ids),
        };
        self.write(shard, WriteKind::Update, &[marking(ids[0].value(), ids.len())], 1).await?;
        self.write(shard, WriteKind::Delete, &[raw! { "q" => filter, "limit" => 0 }], ids.len()).await?;
        self.transaction.note_relocated(shard, self.sender.plan.collection.namespace(), ids, true);
        Ok(())
    }

    async fn insert(&self, ids: &[ValueBuf]) -> Result<()> {
        let documents = Vec::from_iter(self.documents.iter().map(|own| marked(own.doc())));
        if documents.iter().any(|own| own.doc().values().any(Value::is_empty_timestamp)) {
            // An insert would fill in an empty timestamp; an upsert by pipeline doesn't.
            let upsert = |own: &DocBuf| raw! { "q" => nothing(), "u" => list![raw! { "$replaceWith" => raw! { "$literal" => own } }], "upsert" => true };
            self.write(self.to, WriteKind::Update, &Vec::from_iter(documents.iter().map(upsert)), ids.len())
                .await?;
        } else {
            self.write(self.to, WriteKind::Insert, &documents, ids.len()).await?;
        }
        self.transaction.note_relocated(self.to, self.sender.plan.collection.namespace(), ids, false);
        self.write(self.to, WriteKind::Update, &[unmarking(with_ids(ids))], ids.len()).await
    }

    /// Writes exactly `count` documents under the proxy's account, since the user may only be allowed to update.
    async fn write(
        &self,
        shard: ShardId,
        kind: WriteKind,
        statements: &[DocBuf],
        count: usize,
    ) -> Result<()> {
        let caller = Caller { notes_writes: false, ..self.sender.caller.elevated() };
        let name = match kind {
            WriteKind::Insert => "insert",
            WriteKind::Delete => "delete",
            _ => "update",
        };
        let fields = raw! { name => caller.command.subject, "bypassDocumentValidation" => (kind != WriteKind::Delete).then_some(true) };
        let statements = Sequence::new(kind.batch_field(), statements.iter().map(DocBuf::doc));
        let answer = caller
            .send(shard, caller.command.derive(fields).finish().doc(), &[statements], Purpose::Write)
            .await?;
        match fully_succeeded(answer.reply)?.doc().int("n") == Some(count as i64) {
            true => Ok(()),
            false => Err(Error::internal("a document that was changing shards has gone")),
        }
    }
}

fn is_random(filter: Doc) -> bool {
    ["$rand", "$sampleRate"].iter().any(|name| filter.mentions(name))
}

fn ids_of(documents: &[DocBuf]) -> Vec<ValueBuf> {
    documents.iter().filter_map(|own| Some(own.doc().get("_id")?.to_buf())).collect()
}

//! Learns which documents a transaction changes on a shard that isn't its first, and what they were before.
//!
//! mongod doesn't tell, so the documents that a statement can change are read just before it. A statement that
//! could pick any of several is then narrowed to the one that was read.

use std::collections::{BTreeMap, BTreeSet};

use bson::oid::ObjectId;
use tokio::sync::OwnedSemaphorePermit;

use super::statement::{Statement, batch_field, entries};
use super::transaction::aborted;
use super::{Answer, Caller, Purpose, Transaction};
use crate::cluster::backend::Lane;
use crate::cluster::commit::change::Change;
use crate::cluster::commit::commands::{finds, get_more};
use crate::core::command::{CommandId, majority};
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::plan::and;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, List, Sequence, ValueBuf, upserted};

/// A redo writes all of a shard's part in one transaction, which must fit the shard's cache and lifetime limit.
const DOCUMENTS_MAX: usize = 50_000;
const BYTES_MAX: usize = 32 << 20;
/// A filter with one of these may match other documents each time that it runs.
const UNSTEADY: [&str; 6] = ["$rand", "$sampleRate", "$where", "$function", "$$NOW", "$$CLUSTER_TIME"];

#[derive(Default)]
pub(super) struct WriteSet {
    /// Each document as the transaction found it.
    found: BTreeMap<Namespace, BTreeMap<ValueBuf, Option<DocBuf>>>,
    /// The collections that its inserts could have created, with the UUIDs that they had outside the transaction.
    uuids: BTreeMap<Namespace, Option<ValueBuf>>,
    documents: usize,
    bytes: usize,
    room: Vec<OwnedSemaphorePermit>,
    term: i64,
    /// Each document as the present statement found it, if its caller notes writes.
    touched: BTreeMap<ValueBuf, Option<DocBuf>>,
    /// The documents that it has deleted only to take them to another shard.
    relocated: BTreeSet<(Namespace, ValueBuf)>,
    /// Why the set is incomplete. That matters only if the transaction writes on another shard too.
    refusal: Option<Error>,
}

/// The writes of one command to one shard.
pub(super) struct Tracker<'a> {
    pub caller: &'a Caller<'a>,
    pub transaction: &'a Transaction,
    pub shard: ShardId,
    pub namespace: Namespace,
}

impl WriteSet {
    /// The document as the transaction found it, if it is in the set.
    pub fn found(&self, namespace: &Namespace, id: &ValueBuf) -> Option<Option<DocBuf>> {
        self.found.get(namespace)?.get(id).cloned()
    }

    fn refuse(&mut self, error: Error) {
        *self = WriteSet { refusal: self.refusal.take().or(Some(error)), ..WriteSet::default() };
    }
}

impl Tracker<'_> {
    pub async fn send(&self, body: Doc<'_>, sequences: &[Sequence]) -> Result<Answer> {
        let command = CommandId::of_body(body);
        if batch_field(command).is_none() && command != CommandId::FindAndModify {
            let cause = "a transaction that writes on several shards can create collections and indexes only on its first";
            self.refuse(Error::unsupported(format!(
                "{cause}; create {} beforehand, or first",
                self.namespace
            )));
        }
        if self.with_set(|set| set.refusal.is_some()) {
            return self.exchange(body, sequences).await;
        }
        if command == CommandId::Insert {
            return self.insert(body, sequences).await;
        }
        let statements = Statement::all(command, body, sequences);
        if statements.iter().any(|statement| statement.is_upsert()) {
            self.ensure_collection().await?;
        }
        match statements.iter().map(|statement| Some(statement.id()?.to_buf())).collect::<Option<Vec<_>>>() {
            Some(mut ids) => {
                if !self.caller.notes_writes {
                    self.with_set(|set| ids.retain(|id| set.found(&self.namespace, id).is_none()));
                }
                let Some(reader) = statements.first().and_then(|first| self.reader(command, *first)) else {
                    return self.exchange(body, sequences).await;
                };
                for find in finds(&self.namespace, &ids) {
                    if let Err(failed) = self.read(&reader, find).await? {
                        return Ok(failed);
                    }
                }
                self.exchange(body, sequences).await
            }
            None => self.one_by_one(command, body, &statements).await,
        }
    }

    async fn insert(&self, body: Doc<'_>, sequences: &[Sequence]) -> Result<Answer> {
        self.ensure_collection().await?;
        let given = entries("documents", body, sequences);
        let id_of = |document: &Doc| {
            document.get("_id").map_or_else(|| ValueBuf::new(ObjectId::new()), |id| id.to_buf())
        };
        let ids = Vec::from_iter(given.iter().map(id_of));
        let answer = if given.iter().all(|document| document.has("_id")) {
            self.exchange(body, sequences).await?
        } else {
            let identify = |(document, id): (&Doc, &ValueBuf)| match document.has("_id") {
                true => document.to_buf(),
                false => Builder::new().put("_id", id).extend(*document).finish(),
            };
            let identified = Vec::from_iter(given.iter().zip(&ids).map(identify));
            let documents = Sequence::new("documents", identified.iter().map(DocBuf::doc));
            self.exchange(body.without(&["documents"]).finish().doc(), &[documents]).await?
        };
        // An error that leaves the transaction open has inserted nothing.
        if answer.reply.doc().flag("n") {
            self.add(ids.into_iter().map(|id| (id, None)), 0);
        }
        Ok(answer)
    }

    /// Each statement may match what the last one has changed, so each is read for just before it runs.
    async fn one_by_one(
        &self,
        command: CommandId,
        body: Doc<'_>,
        statements: &[Statement<'_>],
    ) -> Result<Answer> {
        let Some(field) = batch_field(command) else {
            return self.narrowed(command, body, statements[0]).await;
        };
        let body = body.without(&[field]).finish();
        let (mut matched, mut modified, mut inserted, mut last) = (0, 0, List::new(), None);
        for (index, statement) in statements.iter().enumerate() {
            let Answer { reply, server, term } = self.narrowed(command, body.doc(), *statement).await?;
            let count = |name| reply.doc().int(name).unwrap_or(0) as i32;
            (matched, modified) = (matched + count("n"), modified + count("nModified"));
            let renumber = |entry: Doc| entry.with("index", index as i32);
            inserted.extend(reply.doc().array("upserted").docs().map(renumber));
            let errors: List = reply.doc().array("writeErrors").docs().map(renumber).collect();
            if !reply.doc().flag("ok") {
                // The client must not be told that nothing ran, if an earlier statement has.
                return if index == 0 { Ok(Answer { reply, server, term }) } else { Err(self.failed(reply)) };
            }
            if errors.is_empty() && index + 1 < statements.len() {
                continue;
            }
            let mut whole =
                raw! { "n" => matched, "nModified" => (command == CommandId::Update).then_some(modified) }
                    .into_builder();
            whole.put("upserted", Some(&inserted).filter(|own| !own.is_empty()));
            whole.put("writeErrors", Some(errors).filter(|own| !own.is_empty()));
            whole.extend(reply.doc().without(&["n", "nModified", "upserted", "writeErrors"]).finish().doc());
            last = Some(Answer { reply: whole.finish(), server, term });
            break;
        }
        last.ok_or_else(|| Error::internal("a write has no statement"))
    }

    fn failed(&self, reply: DocBuf) -> Error {
        self.caller.note_effect();
        Error::from_shard(reply)
    }

    /// Runs one statement on the documents that a read just before it has found.
    async fn narrowed(&self, command: CommandId, body: Doc<'_>, statement: Statement<'_>) -> Result<Answer> {
        let send = async |doc: Doc<'_>| match batch_field(command) {
            Some(field) => self.exchange(body, &[Sequence::new(field, [doc])]).await,
            None => self.exchange(doc, &[]).await,
        };
        let Some(reader) = self.reader(command, statement) else { return send(statement.doc).await };
        let find = |filter: Doc, limit: usize| {
            let mut find = raw! { "find" => self.namespace.collection(), "limit" => limit as i64, "batchSize" => limit as i64 }.into_builder();
            find.put("sort", statement.doc.get("sort")).put("hint", statement.doc.get("hint"));
            find.extend(statement.query(body).doc().with("filter", filter).doc()).finish()
        };
        let limit = if statement.is_single() { 1 } else { DOCUMENTS_MAX + 1 };
        let ids = match self.read(&reader, find(statement.filter(), limit)).await? {
            Ok(ids) => ids,
            Err(failed) => return Ok(as_statement_error(command, failed)),
        };
        let is_unsteady = UNSTEADY.iter().any(|text| {
            statement.filter().mentions(text) || body.doc("let").is_some_and(|own| own.mentions(text))
        });
        let is_free = ids.is_empty() && statement.is_upsert();
        if is_free || !(statement.is_single() || is_unsteady) || self.with_set(|set| set.refusal.is_some()) {
            let answer = send(statement.doc).await?;
            let outcome = answer.reply.doc().doc("lastErrorObject").unwrap_or(answer.reply.doc());
            if is_free && outcome.flag("n") && upserted(answer.reply.doc()).next().is_none() {
                self.refuse(Error::unsupported(
                    "an upsert's filter matched at random; give it a filter that doesn't",
                ));
            }
            return Ok(answer);
        }
        let filter =
            and(statement.filter(), raw! { "_id" => raw! { "$in" => ids.iter().collect::<List>() } }.doc());
        // Under the statement's collation, other `_id`s may equal these.
        if statement.doc.has("collation")
            && let Err(failed) = self.read(&reader, find(filter.doc(), DOCUMENTS_MAX + 1)).await?
        {
            return Ok(as_statement_error(command, failed));
        }
        send(statement.doc.with(statement.filter_field(), filter).doc()).await
    }

    /// Who may run a statement's filter. The proxy's account does for a user who may write and not read, since
    /// an error in a filter can show a document.
    fn reader(&self, command: CommandId, statement: Statement) -> Option<Caller<'_>> {
        let Some(privileges) = self.caller.shard_user().map(|user| user.privileges.load()) else {
            return Some(*self.caller);
        };
        let action =
            if command == CommandId::Delete || statement.doc.flag("remove") { "remove" } else { "update" };
        if privileges.allow_on("find", &self.namespace) {
            Some(*self.caller)
        } else if command != CommandId::FindAndModify && privileges.allow_on(action, &self.namespace) {
            Some(self.caller.elevated())
        } else {
            // The shard will refuse the statement, unless the user has just been granted more.
            self.refuse(Error::new(
                Code::UNAUTHORIZED,
                format!("the user may not write to {}", self.namespace),
            ));
            None
        }
    }

    /// Adds the documents of a `find` to the set, and gives their `_id`s. The inner error is the shard's.
    async fn read(&self, reader: &Caller<'_>, find: DocBuf) -> Result<Result<Vec<ValueBuf>, Answer>> {
        let (mut next, mut ids) = (Some(find), Vec::new());
        while let Some(command) = next.take().filter(|_| self.with_set(|set| set.refusal.is_none())) {
            let body = self.transaction.own_command(self.namespace.database(), command);
            let answer = reader.exchange(self.shard, body.doc(), &[], Purpose::Record).await?;
            if !answer.reply.doc().flag("ok") {
                return Ok(Err(answer));
            }
            let keyed = |found: Doc| Some((found.get("_id")?.to_buf(), Some(answer.reply.share(found))));
            let found = Vec::from_iter(answer.reply.doc().cursor_batch().docs().filter_map(keyed));
            ids.extend(found.iter().map(|(id, _)| id.clone()));
            self.add(found.into_iter(), answer.reply.bytes().len());
            next = get_more(&self.namespace, answer.reply.doc());
        }
        Ok(Ok(ids))
    }

    async fn exchange(&self, body: Doc<'_>, sequences: &[Sequence]) -> Result<Answer> {
        let answer = self.caller.exchange(self.shard, body, sequences, Purpose::Write).await?;
        self.add(upserted(answer.reply.doc()).map(|id| (id.to_buf(), None)), 0);
        self.with_set(|set| set.term = answer.term.unwrap_or(set.term));
        Ok(answer)
    }

    /// A transaction that creates a collection can fail at its commit, which this shard's must not.
    async fn ensure_collection(&self) -> Result<()> {
        let is_known = self.transaction.table().collection(&self.namespace).is_some();
        if is_known || self.with_set(|set| set.found.get(&self.namespace).is_some_and(|own| !own.is_empty()))
        {
            return Ok(());
        }
        let mut uuid = self.uuid().await?;
        // The transaction would not see a collection that is newer than its snapshot of the shard.
        let would_see = {
            let state = self.transaction.state.lock();
            state.snapshot.is_none() && !state.participants.contains_key(&self.shard)
        };
        if uuid.is_none() && would_see {
            match self.create().await {
                Ok(()) => uuid = self.uuid().await?,
                Err(error) if error.is_transient() => return Err(error),
                // The statement itself gives the error for a bad name or a missing privilege.
                Err(error) => self.refuse(error),
            }
        }
        self.with_set(|set| set.uuids.insert(self.namespace.clone(), uuid));
        Ok(())
    }

    async fn uuid(&self) -> Result<Option<ValueBuf>> {
        let list =
            raw! { "listCollections" => 1, "filter" => raw! { "name" => self.namespace.collection() } };
        let backend = self.caller.cluster.backend(self.shard)?;
        let listed = self.caller.in_time(backend.read(self.namespace.database(), list)).await?;
        Ok(listed.first().and_then(|entry| Some(entry.doc().doc("info")?.get("uuid")?.to_buf())))
    }

    /// Creates the collection outside the transaction, as the user.
    async fn create(&self) -> Result<()> {
        let (database, name) = (self.namespace.database(), self.namespace.collection());
        let create = raw! { "create" => name, "writeConcern" => majority(), "$db" => database };
        let outside = Caller { transaction: None, lane: Lane::Transaction, ..*self.caller };
        match fully_succeeded(outside.exchange(self.shard, create.doc(), &[], Purpose::Record).await?.reply) {
            Err(error) if !error.is(Code::NAMESPACE_EXISTS) => Err(error.without_labels()),
            _ => Ok(()),
        }
    }

    /// Only the first sight of a document counts. `held` is the size of the reply that the documents lie in.
    fn add(&self, found: impl Iterator<Item = (ValueBuf, Option<DocBuf>)>, held: usize) {
        let budget = &self.caller.cluster.write_set_memory;
        self.with_set(|set| {
            let (own, mut kept) = (set.found.entry(self.namespace.clone()).or_default(), 0);
            for (id, document) in found.filter(|_| set.refusal.is_none()) {
                if self.caller.notes_writes {
                    set.touched.entry(id.clone()).or_insert_with(|| document.clone());
                }
                let id_bytes = id.value().bytes.len();
                own.entry(id).or_insert_with(|| {
                    (set.documents, kept) = (set.documents + 1, kept + id_bytes);
                    set.bytes += document.as_ref().map_or(id_bytes, |document| document.bytes().len());
                    document
                });
            }
            if set.documents > DOCUMENTS_MAX || set.bytes > BYTES_MAX {
                return set.refuse(too_large());
            }
            if kept == 0 {
                return;
            }
            match budget.clone().try_acquire_many_owned((kept + held).div_ceil(1024) as u32) {
                Ok(room) => set.room.push(room),
                Err(_) => set.refuse(Error::new(
                    Code::EXCEEDED_TIME_LIMIT,
                    "this proxy's open transactions have used up max_buffered_mb; try again, or raise it",
                )),
            }
        });
    }

    fn refuse(&self, error: Error) {
        self.with_set(|set| set.refuse(error));
    }

    fn with_set<T>(&self, work: impl FnOnce(&mut WriteSet) -> T) -> T {
        work(self.transaction.state.lock().write_sets.entry(self.shard).or_default())
    }
}

impl Transaction {
    /// A command of the proxy's own in this transaction.
    pub(super) fn own_command(&self, database: &str, fields: DocBuf) -> DocBuf {
        fields.into_builder().extend(self.envelope.doc()).put("$db", database).finish()
    }

    /// Reads documents as the transaction sees them, under the proxy's account. Gives `None` if they are too large.
    pub(super) async fn read(
        &self,
        caller: &Caller<'_>,
        shard: ShardId,
        namespace: &Namespace,
        finds: Vec<DocBuf>,
    ) -> Result<Option<Vec<DocBuf>>> {
        let (reader, mut found, mut bytes) =
            (Caller { transaction: Some(self), ..caller.elevated() }, Vec::new(), 0);
        for find in finds {
            let mut next = Some(find);
            while let Some(command) = next {
                let reply = reader
                    .ask(shard, self.own_command(namespace.database(), command).doc(), Purpose::Record)
                    .await?;
                for document in reply.doc().cursor_batch().docs() {
                    bytes += document.bytes().len();
                    found.push(reply.share(document));
                }
                if bytes > BYTES_MAX {
                    return Ok(None);
                }
                next = get_more(namespace, reply.doc());
            }
        }
        Ok(Some(found))
    }

    /// The documents that the last write on the shard may have changed, as it found them. Its caller must have
    /// noted writes.
    pub fn take_touched(&self, shard: ShardId) -> Result<BTreeMap<ValueBuf, Option<DocBuf>>> {
        let mut state = self.state.lock();
        let set = state.write_sets.entry(shard).or_default();
        let touched = set.refusal.clone().map_or(Ok(std::mem::take(&mut set.touched)), Err);
        // The first shard's set lacks the writes that weren't noted.
        if !state.has_stand_in_on(shard) {
            state.write_sets.remove(&shard);
        }
        touched.map_err(|error| if error.is(Code::TRANSACTION_TOO_BIG) { too_many_touched() } else { error })
    }

    /// Notes whether the deletes of these documents are no events, in case they must be redone.
    pub fn note_relocated(&self, shard: ShardId, namespace: &Namespace, ids: &[ValueBuf], have_left: bool) {
        let mut state = self.state.lock();
        let Some(set) = state.write_sets.get_mut(&shard) else { return };
        for name in ids.iter().map(|id| (namespace.clone(), id.clone())) {
            if have_left {
                set.relocated.insert(name)
            } else {
                set.relocated.remove(&name)
            };
        }
    }

    /// Reads the documents with these `_id`s, as the transaction sees them.
    pub async fn read_ids(
        &self,
        caller: &Caller<'_>,
        shard: ShardId,
        namespace: &Namespace,
        ids: &[ValueBuf],
    ) -> Result<Vec<DocBuf>> {
        self.read(caller, shard, namespace, finds(namespace, ids)).await?.ok_or_else(too_many_touched)
    }

    /// What the transaction has changed on a shard, and the term in which it did.
    pub(super) async fn changes(&self, caller: &Caller<'_>, shard: ShardId) -> Result<(Vec<Change>, i64)> {
        let set = self.state.lock().write_sets.remove(&shard).ok_or_else(aborted)?;
        let (mut changes, mut bytes) = (Vec::new(), 0);
        set.refusal.map_or(Ok(()), Err)?;
        for (namespace, found) in &set.found {
            let mut finds = finds(namespace, &Vec::from_iter(found.keys().cloned()));
            match (set.uuids.get(namespace), finds.first_mut()) {
                // The shard refuses this if the transaction has made a collection of its own.
                (Some(Some(uuid)), Some(first)) => *first = first.doc().with("collectionUUID", uuid),
                (Some(None), Some(_)) => {
                    Tracker { caller, transaction: self, shard, namespace: namespace.clone() }
                        .create()
                        .await?;
                    let cause =
                        format!("{namespace} had to be created outside the transaction; start it again");
                    return Err(Error::new(Code::NO_SUCH_TRANSACTION, cause));
                }
                _ => {}
            }
            let now = self.read(caller, shard, namespace, finds).await?.ok_or_else(too_large)?;
            bytes += now.iter().map(|document| document.bytes().len()).sum::<usize>();
            if bytes > BYTES_MAX {
                return Err(too_large());
            }
            let mut now = BTreeMap::from_iter(
                now.into_iter().filter_map(|own| Some((own.doc().get("_id")?.to_buf(), own))),
            );
            for (id, old) in found {
                let change = Change::between(namespace, id, old.as_ref().map(DocBuf::doc), now.remove(id));
                let is_relocated = set.relocated.contains(&(namespace.clone(), id.clone()));
                changes.extend(change.map(|change| change.relocated(is_relocated)));
            }
        }
        Ok((changes, set.term))
    }
}

/// A write reports a bad filter as an error of its statement, and the read before it as one of the command.
fn as_statement_error(command: CommandId, failed: Answer) -> Answer {
    let error = Error::from_shard(failed.reply.clone());
    if command == CommandId::FindAndModify || error.is_transient() || failed.reply.doc().has("errorLabels") {
        return failed;
    }
    Answer {
        reply: raw! { "n" => 0, "writeErrors" => list![error.to_write_error(0)], "ok" => 1.0 },
        ..failed
    }
}

fn too_large() -> Error {
    Error::new(
        Code::TRANSACTION_TOO_BIG,
        format!(
            "a transaction that writes on several shards may write {DOCUMENTS_MAX} documents and {} MiB on each shard \
             but its first, so this one was aborted and nothing was committed; split it into smaller ones",
            BYTES_MAX >> 20
        ),
    )
}

fn too_many_touched() -> Error {
    Error::new(
        Code::TRANSACTION_TOO_BIG,
        format!(
            "a transaction that can change shard keys, or the fields of a unique index across shards, may write {DOCUMENTS_MAX} \
             documents and {} MiB on each shard, so this one was aborted and nothing was committed; write fewer at once",
            BYTES_MAX >> 20
        ),
    )
}

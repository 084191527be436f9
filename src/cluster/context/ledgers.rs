//! The commands by which commits are finished on mongod.

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;

use super::{Cluster, LiveShard};
use crate::cluster::backend::oplog::LoggedWrite;
use crate::cluster::backend::{ControlSession, Lane};
use crate::cluster::catalog::Origin;
use crate::cluster::commit::access::{Ended, Ledgers, Put, RedoTransaction, Rewrite};
use crate::cluster::commit::change::Change;
use crate::cluster::commit::commands::{COMMAND_ENTRIES_MAX, commandfuls, finds, get_more, piece_id};
use crate::cluster::commit::snapshot::Pauses;
use crate::cluster::commit::stand_in::{self, Salt};
use crate::cluster::fence::Fence;
use crate::cluster::fence::ledger::{Branch, Intent, LEDGER, SWITCH, commit_of, marker_id};
use crate::cluster::hooks::Step;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::watch::relocation;
use crate::core::routing::{Namespace, OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf, List, Sequence, Timestamp, ValueBuf};

/// With more writes than this since an intent, all are taken for acknowledged.
const REWRITES_MAX: usize = 1_000_000;
const REDO_IDLE_SECONDS_MIN: i64 = 3;

#[derive(Clone, Copy)]
pub struct LiveLedgers<'a>(pub &'a Arc<Cluster>);

pub struct LiveRedo(ControlSession);

impl LiveLedgers<'_> {
    /// A redo whose proxy has died would keep the intent locked until the lifetime limit. The patience grows with
    /// the intent's age, so that slow redos can't end each other for ever.
    async fn end_stalled_redos(&self, intent: &Intent, original: (Uuid, i64)) -> Result<()> {
        let age = i64::from(self.now().time.saturating_sub(intent.time.time));
        let idle = raw! { "$gt" => REDO_IDLE_SECONDS_MIN.max(age / 4) * 1_000_000 };
        let primary = self.0.backend(intent.own.shard)?.primary().await?;
        let mut stalled = primary.operations(raw! { "transaction.timeInactiveMicros" => idle }).await?;
        let own = session_in(intent.own.envelope.doc(), intent.own.envelope.doc());
        stalled.retain(|operation| {
            let parameters = operation.doc().doc("transaction").and_then(|own| own.doc("parameters"));
            let session = parameters.and_then(|parameters| session_in(operation.doc(), parameters));
            session != own
                && session.and_then(|(id, number)| stand_in::original(id, number)) == Some(original)
        });
        primary.kill_transactions(&stalled).await
    }

    async fn end(&self, name: &str, branch: &Branch, done: Ended) -> Result<Ended> {
        let command = raw! { name => 1, "writeConcern" => majority(), "$replData" => 1 }
            .into_builder()
            .extend(branch.envelope.doc())
            .finish();
        match self.0.backend(branch.shard)?.run_in(Lane::Release, None, command).await {
            Ok(_) => Ok(done),
            Err(error) if error.is(Code::TRANSACTION_COMMITTED) => Ok(Ended::Committed),
            Err(error) if error.is(Code::NO_SUCH_TRANSACTION) => Ok(Ended::Aborted),
            Err(error) if error.is(Code::TRANSACTION_TOO_OLD) => Ok(Ended::Superseded),
            // mongod has aborted a transaction whose commit failed for a reason of its own.
            Err(error) if error.is(Code::WRITE_CONFLICT) => Ok(Ended::Aborted),
            Err(error) => Err(error),
        }
    }
}

/// The session in the `lsid` of one document, with the `txnNumber` of another.
fn session_in(named: Doc, numbered: Doc) -> Option<(Uuid, i64)> {
    named.doc("lsid")?.get("id")?.as_uuid().zip(numbered.int("txnNumber"))
}

impl Ledgers for LiveLedgers<'_> {
    type Shard = LiveShard;
    type Redo = LiveRedo;

    fn fence(&self) -> &Fence<LiveShard> {
        &self.0.fence
    }

    async fn reload(&self) -> Result<()> {
        self.0.reload().await.map(drop)
    }

    fn now(&self) -> Timestamp {
        self.0.clock.now()
    }

    async fn reach(&self, step: &'static str, _: ShardId, namespaces: &[Namespace]) {
        for namespace in namespaces.iter().filter(|_| cfg!(feature = "hooks")) {
            self.0.hooks.reach(namespace, Step::Before(step)).await;
        }
    }

    async fn commit(&self, branch: &Branch) -> Result<Ended> {
        self.end("commitTransaction", branch, Ended::Committed).await
    }

    async fn abort(&self, branch: &Branch) -> Result<Ended> {
        self.end("abortTransaction", branch, Ended::Aborted).await
    }

    async fn forget(&self, shard: ShardId, record_ids: &[String]) -> Result<()> {
        let (intents, others): (Vec<_>, Vec<_>) = record_ids.iter().partition(|id| commit_of(id) == *id);
        let delete = |ids: &[&String]| raw! { "q" => raw! { "_id" => raw! { "$in" => ids.iter().collect::<List>() } }, "limit" => 0 };
        let deletes: List = intents
            .chunks(COMMAND_ENTRIES_MAX)
            .chain(others.chunks(COMMAND_ENTRIES_MAX))
            .map(delete)
            .collect();
        let command = raw! { "delete" => LEDGER, "deletes" => deletes, "writeConcern" => raw! { "w" => 1 } };
        self.0.backend(shard)?.run(OWN_DATABASE, command).await.map(drop)
    }

    async fn begin_redo(&self, intent: &Intent) -> Result<Option<(LiveRedo, Vec<Change>)>> {
        // With another stand-in for the same session, the redo's change events name the client's transaction.
        let envelope = intent.own.envelope.doc();
        let original = session_in(envelope, envelope).and_then(|(id, number)| stand_in::original(id, number));
        let original = original.ok_or_else(|| Error::internal("an intent names no session"))?;
        let (id, number) = Salt::random().apply(original.0, original.1);
        let mut session = ControlSession::named(self.0.backend(intent.own.shard)?, id, number);
        let (mut bytes, mut pieces, mut number) = (Vec::new(), 1, 0);
        while number < pieces {
            let id = if number == 0 { intent.id.clone() } else { piece_id(&intent.id, number) };
            let take = raw! { "findAndModify" => LEDGER, "query" => raw! { "_id" => id }, "remove" => true };
            let reply = session.run(OWN_DATABASE, take, &[]).await;
            if reply.as_ref().is_err_and(|error| error.is(Code::WRITE_CONFLICT)) {
                self.end_stalled_redos(intent, original).await?;
            }
            let reply = reply?;
            let Some(record) = reply.doc().doc("value") else {
                session.abort().await;
                return Ok(None);
            };
            bytes.extend_from_slice(
                record.get("changes").and_then(|piece| piece.as_binary()).unwrap_or_default().1,
            );
            (pieces, number) = (record.int("pieces").map_or(pieces, |count| count as usize), number + 1);
        }
        let marker =
            raw! { "insert" => LEDGER, "documents" => list![raw! { "_id" => marker_id(&intent.id) }] };
        match session.run(OWN_DATABASE, marker, &[]).await {
            Err(error) if error.is(Code::DUPLICATE_KEY) => Ok(None),
            result => result.and(Ok(Some((LiveRedo(session), Change::decode(bytes.into())?)))),
        }
    }

    async fn rewrites(&self, intent: &Intent) -> Result<Option<Vec<Rewrite>>> {
        let (backend, ledger) = (self.0.backend(intent.own.shard)?, Namespace::new(OWN_DATABASE, LEDGER));
        let scopes = Vec::from_iter(intent.namespaces.iter().chain([&ledger]).cloned());
        let writes = backend.writes_after(intent.time, &scopes, REWRITES_MAX).await?.unwrap_or_default();
        let is_intent =
            |own: &LoggedWrite| own.namespace == ledger && own.id.value().as_str() == Some(&intent.id);
        let mut writes = writes.into_iter().skip_while(|own| !is_intent(own));
        let Some(stored) = writes.next() else { return Ok(None) };
        let rewrite = |own: LoggedWrite| Rewrite {
            delay: Duration::from_millis((own.wall_ms - stored.wall_ms).max(0) as u64),
            namespace: own.namespace,
            id: own.id,
            term: own.term,
            is_insert: own.is_insert,
            in_transaction: own.in_transaction,
        };
        Ok(Some(writes.map(rewrite).collect()))
    }

    async fn save(&self, shard: ShardId, namespace: &Namespace, versions: &[(Origin, DocBuf)]) -> Result<()> {
        self.0.catalog.save(namespace, self.0.table().shard_name(shard), versions).await
    }

    fn count(&self, outcome: &'static str) {
        self.0.metrics.commit_recovered(outcome);
    }
}

impl Pauses for LiveLedgers<'_> {
    async fn pause_commits(&self, shard: ShardId, is_paused: bool) -> Result<()> {
        let paused = if is_paused { ValueBuf::new("for a snapshot") } else { ValueBuf::new(0) };
        let update =
            raw! { "q" => raw! { "_id" => SWITCH }, "u" => raw! { "$set" => raw! { "paused" => paused } } };
        let command =
            raw! { "update" => LEDGER, "updates" => list![update], "writeConcern" => raw! { "w" => 1 } };
        self.0.backend(shard)?.run(OWN_DATABASE, command).await.map(drop)
    }

    async fn reach_time(&self, shard: ShardId, time: Timestamp) -> Result<()> {
        let backend = self.0.backend(shard)?;
        backend.check_clock()?;
        backend.reach(time).await
    }
}

impl RedoTransaction for LiveRedo {
    async fn read(&mut self, namespace: &Namespace, ids: &[ValueBuf]) -> Result<Vec<DocBuf>> {
        let mut found = Vec::new();
        for find in finds(namespace, ids) {
            let mut reply = self.0.run(namespace.database(), find, &[]).await?;
            loop {
                found.extend(reply.doc().cursor_batch().docs().map(|document| reply.share(document)));
                let Some(more) = get_more(namespace, reply.doc()) else { break };
                reply = self.0.run(namespace.database(), more, &[]).await?;
            }
        }
        Ok(found)
    }

    async fn write(&mut self, namespace: &Namespace, puts: &[Put]) -> Result<Option<(usize, Error)>> {
        let by_id = |id| raw! { "_id" => raw! { "$eq" => id } };
        let statement = |put: &Put| match put {
            Put::Mark(id) => (["update", "updates"], relocation::marking(id.value(), 1)),
            Put::Delete(id) => (["delete", "deletes"], raw! { "q" => by_id(Some(id.clone())), "limit" => 1 }),
            // mongod logs a pipeline's result as an update of the fields that differ, as it did the client's.
            Put::Update(new) => {
                let pipeline = list![raw! { "$replaceWith" => raw! { "$literal" => new } }];
                (
                    ["update", "updates"],
                    raw! { "q" => by_id(new.doc().get("_id").map(|id| id.to_buf())), "u" => pipeline },
                )
            }
            Put::Insert(new) => (["insert", "documents"], new.clone()),
        };
        let (statements, mut done) = (Vec::from_iter(puts.iter().map(statement)), 0);
        let alike = statements.chunk_by(|a, b| a.0 == b.0);
        for batch in Vec::from_iter(alike.flat_map(|alike| commandfuls(alike, |(_, own)| own.bytes().len())))
        {
            let [name, field] = batch[0].0;
            let command = raw! { name => namespace.collection(), "bypassDocumentValidation" => (name != "delete").then_some(true) };
            let sequence = Sequence::new(field, batch.iter().map(|(_, statement)| statement.doc()));
            match self.0.run(namespace.database(), command, &[sequence]).await {
                Ok(_) => done += batch.len(),
                Err(error) => {
                    let at = error.statement().filter(|_| !error.is_transient() && is_lasting(&error));
                    return at.map_or(Err(error.clone()), |at| Ok(Some((done + at, error))));
                }
            }
        }
        Ok(None)
    }

    async fn commit(mut self, record: Option<DocBuf>) -> Result<()> {
        if let Some(record) = record {
            self.0.run(OWN_DATABASE, raw! { "insert" => LEDGER, "documents" => list![record] }, &[]).await?;
        }
        self.0.commit().await.map(drop)
    }
}

/// Whether a statement's error is about its document, and not about the state that the shard is in.
fn is_lasting(error: &Error) -> bool {
    let passing = [
        Code::WRITE_CONFLICT,
        Code::TRANSACTION_TOO_LARGE,
        Code::INTERRUPTED,
        Code::MAX_TIME_EXPIRED,
        Code::OUT_OF_MEMORY,
    ];
    !passing.iter().any(|code| error.is(*code))
}

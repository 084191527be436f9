//! Starts and ends the enforcement of a collection's global indexes, and of its unique `_id`s.

use std::time::Duration;

use bson::Uuid;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::super::collections::{id_of, indexes, with_ids};
use super::super::key_index::check_format;
use super::super::retries::sessions_to_record;
use super::builds::is_named;
use super::{Script, ok};
use crate::cluster::backend::ControlSession;
use crate::cluster::fence::Awaited;
use crate::cluster::hooks::Step;
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::plan::unique::{Collision, Probe, are_indexed_alike};
use crate::core::routing::index::global_among;
use crate::core::routing::records::{CATALOG_FORMAT, CollectionRecord};
use crate::core::routing::{Change, Collection, ShardId};
use crate::core::wire::{Doc, DocBuf};

const CONFLICT_PAUSE: Duration = Duration::from_millis(20);

/// A change of what is enforced, which the job must commit before it ends its critical section.
pub(super) struct Enforcement {
    added: Vec<DocBuf>,
    removed: Vec<DocBuf>,
    unique_ids: Option<bool>,
    has_receipts: bool,
    /// A write's retry may now run in the other way, with a receipt or with a history, and must look for both.
    sessions: Vec<(ShardId, Vec<(Uuid, i64)>)>,
}

impl Enforcement {
    /// Gives the record with the change.
    pub fn apply(&self, change: &mut Change, mut record: CollectionRecord) -> CollectionRecord {
        self.sessions.iter().for_each(|(shard, sessions)| change.put_retries(record.uuid, *shard, sessions));
        record.global_indexes.retain(|index| !self.removed.contains(index));
        record.global_indexes.extend(self.added.iter().cloned());
        record
            .unchecked_indexes
            .retain(|name| record.global_indexes.iter().any(|index| name_of(index) == name));
        CollectionRecord { unique_ids: self.unique_ids, has_receipts: self.has_receipts, ..record }
    }
}

/// Whether some writes of such a collection run as implicit transactions. A key change needs one once no proxy of
/// format 1 is left, which is when a collection gets its `unique_ids`.
pub(super) fn needs_receipts(
    global_indexes: &[DocBuf],
    pattern: &KeyPattern,
    unique_ids: Option<bool>,
) -> bool {
    !global_indexes.is_empty() || (unique_ids.is_some() && !pattern.is_within_id())
}

fn name_of(index: &DocBuf) -> &str {
    index.doc().str("name").unwrap_or_default()
}

impl Script<'_> {
    /// The collection's indexes that are global under this key.
    pub(super) async fn global_under(
        &self,
        collection: &Collection,
        pattern: &KeyPattern,
    ) -> Result<Vec<DocBuf>> {
        let backend = self.cluster.backend(collection.record.shard_copies[0].shard)?;
        let global = global_among(&indexes(&backend, collection.namespace()).await?, pattern);
        check_format(&self.cluster.table(), &global).and(Ok(global))
    }

    /// Whether the collection is to keep `_id` unique, given what the client has `asked` for.
    pub(super) fn unique_ids(&self, collection: &Collection, asked: Option<bool>) -> Option<bool> {
        let default =
            (self.cluster.table().format >= CATALOG_FORMAT).then_some(self.cluster.settings.unique_ids);
        asked.or(collection.record.unique_ids).or(default)
    }

    pub(super) async fn set_unique_ids(&self, asked: Option<bool>) -> Result<()> {
        // Release the last try's critical section, since that try may have failed on a shard that is down.
        if self.is_started() {
            self.release().await?;
        }
        let collection = self.cluster.table().sharded(self.namespace)?.clone();
        let (indexes, unique_ids) = (&collection.record.global_indexes, self.unique_ids(&collection, asked));
        let enforcement =
            self.enforcement_under(&collection, indexes, &collection.pattern, unique_ids).await?;
        self.finish(ok(), |change| {
            let record = enforcement.apply(change, change.table.sharded(self.namespace)?.record.clone());
            change.put_collection(record);
            change.log("setUniqueIds", self.namespace.as_str(), raw! { "uniqueIds" => unique_ids });
            Ok(())
        })
        .await
    }

    async fn enforcement(&self, collection: &Collection, wanted: &[DocBuf]) -> Result<Enforcement> {
        self.enforcement_under(collection, wanted, &collection.pattern, collection.record.unique_ids).await
    }

    /// Readies the change to these global indexes and this key. If writes are to run in another way, it begins a
    /// critical section.
    pub(super) async fn enforcement_under(
        &self,
        collection: &Collection,
        wanted: &[DocBuf],
        pattern: &KeyPattern,
        unique_ids: Option<bool>,
    ) -> Result<Enforcement> {
        let has_receipts = collection.record.has_receipts || needs_receipts(wanted, pattern, unique_ids);
        let guards_ids = unique_ids == Some(true) && !pattern.is_within_id();
        let is_alike =
            (has_receipts, guards_ids) == (collection.record.has_receipts, collection.guards_ids());
        let (present, shards) = (&collection.record.global_indexes, collection.shards_with_copy());
        let lacking = |all: &[DocBuf], from: &[DocBuf]| {
            Vec::from_iter(all.iter().filter(|own| !from.contains(own)).cloned())
        };
        let (added, removed, mut sessions) = (lacking(wanted, present), lacking(present, wanted), Vec::new());
        if !(added.is_empty() && removed.is_empty() && is_alike) {
            // A dead proxy or a long write is waited for before the critical section makes any request wait.
            self.drain(std::slice::from_ref(self.namespace), &shards, Awaited::Writes).await?;
            self.freeze(std::slice::from_ref(self.namespace), &shards, Awaited::Writes).await?;
            let read = async |shard| {
                Ok::<_, Error>((shard, sessions_to_record(&*self.cluster.backend(shard)?).await?))
            };
            sessions = try_join_all(shards.iter().map(read)).await?;
        }
        Ok(Enforcement { added, removed, unique_ids, has_receipts, sessions })
    }

    /// Follows a `createIndexes` that every shard has built. From its first step on no duplicate can be written,
    /// and its second finds those that already were. After any error of its own, the new indexes are gone.
    pub(super) async fn enforce_new(&self, command: Doc<'_>) -> Result<()> {
        let collection = self.cluster.table().sharded(self.namespace)?.clone();
        let (record, is_meant) = (&collection.record, |index: &DocBuf| {
            let mut given =
                command.array("indexes").docs().flat_map(|own| [own.get("name"), own.get("key")]).flatten();
            given.any(|name| is_named(index.doc(), name))
        });
        let backend = self.cluster.backend(record.shard_copies[0].shard)?;
        let mut new = global_among(&indexes(&backend, self.namespace).await?, &collection.pattern);
        new.retain(|index| {
            let is_checked = record.global_indexes.contains(index)
                && !record.unchecked_indexes.iter().any(|name| name == name_of(index));
            is_meant(index) && !is_checked && !record.unsplittable
        });
        if new.is_empty() {
            return Ok(());
        }
        match self.adopt_indexes(&collection, &new).await {
            Err(error) if !error.is_transient() => {
                for index in &new {
                    self.drop_everywhere(&collection, name_of(index)).await?;
                }
                self.stop_enforcing_dropped().await.and(Err(error))
            }
            result => result,
        }
    }

    async fn drop_everywhere(&self, collection: &Collection, name: &str) -> Result<()> {
        let command = raw! { "dropIndexes" => self.namespace.collection(), "index" => name };
        for shard_copy in &collection.record.shard_copies {
            match self.run_on(shard_copy, command.doc()).await {
                Err(error) if !error.is(Code::INDEX_NOT_FOUND) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    async fn adopt_indexes(&self, collection: &Collection, new: &[DocBuf]) -> Result<()> {
        check_format(&self.cluster.table(), new)?;
        let mut wanted = collection.record.global_indexes.clone();
        wanted.retain(|index| !new.contains(index));
        wanted.extend_from_slice(new);
        self.drain(std::slice::from_ref(self.namespace), &collection.shards_with_copy(), Awaited::Writes)
            .await?;
        // A late write from a proxy whose lease was revoked would not probe.
        self.freeze_without_quarantine(&collection.shards_with_copy()).await?;
        let enforcement = self.enforcement(collection, &wanted).await?;
        let with_unchecked = |change: &mut Change, is_unchecked: bool| {
            let mut record = change.table.sharded(self.namespace)?.record.clone();
            record.unchecked_indexes.retain(|name| new.iter().all(|index| name_of(index) != name));
            record
                .unchecked_indexes
                .extend(new.iter().filter(|_| is_unchecked).map(|index| name_of(index).to_owned()));
            Ok::<_, Error>(record)
        };
        let table = self
            .commit(|change| {
                let record = with_unchecked(change, true)?;
                let record = enforcement.apply(change, record);
                change.put_collection(record);
                change.release(self.id);
                Ok(())
            })
            .await?;
        self.leader.hooks.reach(self.namespace, Step::Before("find duplicates")).await;
        self.signals.report("verify");
        self.find_duplicates(table.sharded(self.namespace)?).await?;
        let checked = self
            .commit(|change| with_unchecked(change, false).map(|record| change.adjust_collection(record)));
        checked.await.map(drop)
    }

    /// Follows anything that may have dropped indexes.
    pub(super) async fn stop_enforcing_dropped(&self) -> Result<()> {
        let collection = self.cluster.table().sharded(self.namespace)?.clone();
        let mut wanted = collection.record.global_indexes.clone();
        if wanted.is_empty() {
            return Ok(());
        }
        let left = self.global_under(&collection, &collection.pattern).await?;
        wanted.retain(|index| left.contains(index));
        if wanted.len() == collection.record.global_indexes.len() {
            return Ok(());
        }
        let enforcement = self.enforcement(&collection, &wanted).await?;
        let stop = |change: &mut Change| {
            let record = enforcement.apply(change, change.table.sharded(self.namespace)?.record.clone());
            change.put_collection(record);
            change.release(self.id);
            Ok(())
        };
        self.commit(stop).await.map(drop)
    }

    /// Probes each shard's documents on every later shard, and fails with the first duplicate.
    async fn find_duplicates(&self, collection: &Collection) -> Result<()> {
        let owners = Vec::from_iter(collection.chunks.owners().iter());
        let term = async |shard: ShardId| self.cluster.shard(shard)?.confirm_term().await;
        let terms = || try_join_all(collection.chunks.owners().iter().map(term));
        let before = terms().await?;
        for (at, &shard) in owners.iter().enumerate().take(owners.len() - 1) {
            let is_owned = collection.ownership(shard, collection.is_simple(None));
            let filter = collection
                .record
                .may_have_orphans
                .then_some(is_owned)
                .transpose()?
                .map(|own| raw! { "$expr" => own });
            let size = raw! { "batchSize" => 1000 };
            let find = raw! { "find" => self.namespace.collection(), "filter" => filter, "hint" => raw! { "$natural" => 1 } };
            let mut cursor = self.cluster.backend(shard)?.open(self.namespace.database(), find).await?;
            while let Some(batch) = cursor.next(size.doc()).await? {
                let documents = Vec::from_iter(batch.iter().map(DocBuf::doc));
                let judge = |other: ShardId| self.judge(collection, shard, other, &documents);
                try_join_all(Vec::from_iter(owners[at + 1..].iter().copied().map(judge))).await?;
            }
        }
        match terms().await? == before {
            true => Ok(()),
            // What a deposed primary has shown may have been rolled back.
            false => Err(Error::new(Code::HOST_UNREACHABLE, "a shard has a new primary")),
        }
    }

    async fn judge(
        &self,
        collection: &Collection,
        shard: ShardId,
        other: ShardId,
        mut documents: &[Doc<'_>],
    ) -> Result<()> {
        let own = self.cluster.shard(shard)?;
        // A commit may be passing the value from this document to the other.
        let read = async |document: Doc<'_>| {
            own.await_commits(|_| true).await?;
            let ids = Vec::from_iter(id_of(&document.to_buf()));
            let find = raw! { "find" => self.namespace.collection(), "filter" => with_ids(&ids) };
            Ok::<_, Error>(own.backend.read(self.namespace.database(), find).await?.pop())
        };
        while let Some((at, _)) = self.probe(collection, other, documents).await? {
            let mut version = read(documents[at]).await?;
            while let Some(before) = version.take()
                && let Some((_, error)) = self.probe(collection, other, &[before.doc()]).await?
            {
                version = read(before.doc()).await?;
                if version
                    .as_ref()
                    .is_some_and(|after| are_indexed_alike(collection, before.doc(), after.doc()))
                {
                    return Err(error);
                }
            }
            documents = &documents[at + 1..];
        }
        Ok(())
    }

    async fn probe(
        &self,
        collection: &Collection,
        shard: ShardId,
        documents: &[Doc<'_>],
    ) -> Result<Collision> {
        let (mut session, database) =
            (ControlSession::new(self.cluster.backend(shard)?), self.namespace.database());
        for (first, probe) in Probe::all(collection, documents, false) {
            let mut obstacles = Vec::new();
            loop {
                let (body, copies) = probe.insertion(false);
                let probing = async {
                    if let Some(clearing) = probe.clearing(shard, &obstacles)? {
                        session.run(database, clearing, &[]).await?;
                    }
                    session.run(database, body, &[copies]).await
                };
                let failure = probing.await.err();
                session.abort().await;
                let Some(error) = failure else { break };
                match error.statement().filter(|_| error.is(Code::DUPLICATE_KEY)) {
                    Some(_) if probe.note_obstacle(shard, &error, &mut obstacles) => {}
                    Some(at) => return Ok(Some((first + at, error))),
                    None if error.is(Code::WRITE_CONFLICT) => sleep(CONFLICT_PAUSE).await,
                    None => return Err(error),
                }
            }
        }
        Ok(None)
    }
}

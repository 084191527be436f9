//! `createIndexes`, `dropIndexes` and `collMod`, on every shard that has the collection.

use futures_util::future::{join_all, try_join_all};
use tokio::time::timeout;

use super::super::collections::indexes;
use super::builds::{BUILD_ABORTED, Ender, is_named};
use super::{Script, ok};
use crate::cluster::fence::{Awaited, Barrier};
use crate::cluster::hooks::Step;
use crate::cluster::session::lenient;
use crate::core::command::{CommandId, majority};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::index::{is_key_index, unenforceable};
use crate::core::routing::records::ShardCopyRecord;
use crate::core::routing::{Collection, OrderingEvent, Table};
use crate::core::wire::{Doc, DocBuf, List, Value};

impl Script<'_> {
    pub(super) async fn alter(&self, command: Doc<'_>) -> Result<()> {
        // The last try may have left its critical section, and then failed on a shard that is down.
        if self.cluster.table().critical_sections.iter().any(|section| section.record.job == self.id) {
            self.release().await?;
        }
        let table = self.cluster.table();
        let collection = table.collection(self.namespace).ok_or_else(|| self.no_longer_sharded())?;
        self.check_uuid(self.namespace, command.get("collectionUUID")).await?;
        // The first copy is the one on the database's primary shard, whose reply stands for all.
        let shard_copies = &collection.record.shard_copies;
        let before = try_join_all(shard_copies.iter().map(|shard_copy| self.indexes_on(shard_copy))).await?;
        let is_keyed = !collection.record.unsplittable;
        let command =
            if is_keyed { keep_key_index(collection, command, &before[0])? } else { command.to_buf() };
        let command = command.doc();
        // Do a dry run first: a shard with duplicates refuses, and the others couldn't undo their conversion.
        if command.doc("index").is_some_and(|index| index.flag("unique")) && !command.flag("dryRun") {
            let results = self.run_despite_orphans(shard_copies, command.with("dryRun", true).doc()).await;
            results.into_iter().try_for_each(|result| result.map(drop))?;
        }
        let is_resumed = self.is_started();
        // A change stream must give the writes that make a unique index possible before it gives that index.
        self.order_events(self.namespace, &collection.shards_with_copy()).await?;
        if is_resumed {
            self.outlast_old_leader(shard_copies).await?;
        }
        self.leader.hooks.reach(self.namespace, Step::Before("alter")).await;
        let id = CommandId::of_body(command);
        // An index that is listed as enforced, though it has gone, would not be checked when it is built again.
        if id == CommandId::CreateIndexes {
            self.stop_enforcing_dropped().await?;
        }
        let running = self.run_despite_orphans(shard_copies, command);
        let (mut results, ender) = match id == CommandId::CreateIndexes {
            true => self.unless_dropped(collection, command, running).await,
            false => (running.await, None),
        };
        // A shard that finished at the last moment may have lost the index all the same.
        if ender.is_some() {
            let cause =
                format!("the index build was aborted, since {} or the index was dropped", self.namespace);
            results.insert(0, Err(Error::new(BUILD_ABORTED, cause)));
        }

        // An index that some shard lacks is as good as dropped there.
        let may_be_missing = is_resumed || results.iter().any(Result::is_ok);
        let is_failure =
            |error: &&Error| !(may_be_missing && error.is(Code::INDEX_NOT_FOUND) && id != CommandId::CollMod);
        let mut failures = results.iter().filter_map(|result| result.as_ref().err()).filter(is_failure);
        let mut reply = match failures.clone().find(|error| error.is_transient()).or(failures.next()) {
            // Also for a build that was killed, which must not start again.
            Some(error) if !error.is_transient() && id == CommandId::CreateIndexes => {
                self.undo_indexes(shard_copies, command).await?;
                error.to_reply()
            }
            Some(error) => return Err(error.clone()),
            None => results.iter().find_map(|result| result.clone().ok()).unwrap_or_else(ok),
        };
        // A build that has failed leaves the indexes that an earlier try had completed.
        if id == CommandId::CreateIndexes {
            match self.enforce_new(command).await {
                Err(error) if !error.is_transient() => reply = error.to_reply(),
                result => result?,
            }
        } else if id != CommandId::CollMod {
            self.stop_enforcing_dropped().await?;
        }
        let times = self.mark(Vec::from_iter(collection.shards_with_copy().iter())).await?;
        self.finish(reply, |change| {
            change.put_ordering_point(self.namespace, times, OrderingEvent::Data {});
            // Mark the `dropIndexes` job as started, so that it treats a missing index as dropped.
            if let Some(Ender::DropIndexes(job)) = ender {
                change.start(job);
            }
            Ok(())
        })
        .await
    }

    /// Waits until an earlier leader can no longer write. If that leader was only paused, it could send this
    /// command after a later one has changed the same thing.
    async fn outlast_old_leader(&self, shard_copies: &[ShardCopyRecord]) -> Result<()> {
        let version = self.cluster.table().version;
        let on = |shard_copy: &ShardCopyRecord| Barrier {
            shard: shard_copy.shard,
            version,
            namespaces: Vec::new(),
            awaited: Awaited::Writes,
        };
        self.cluster.fence.pass(&Vec::from_iter(shard_copies.iter().map(on))).await
    }

    /// Runs the command on every shard. Orphans can fail an index that the owned documents allow, so if only
    /// shards with orphans refuse, they are asked again after their range deletions.
    async fn run_despite_orphans(
        &self,
        shard_copies: &[ShardCopyRecord],
        command: Doc<'_>,
    ) -> Vec<Result<DocBuf>> {
        let has_orphans = |table: &Table, shard_copy: &ShardCopyRecord| {
            let collection = table.collection(self.namespace);
            collection.is_some_and(|own| {
                own.record.orphaned.iter().any(|orphaned| orphaned.shard == shard_copy.shard)
            })
        };
        let before = self.cluster.table();
        let mut results =
            join_all(shard_copies.iter().map(|shard_copy| self.run_on(shard_copy, command))).await;
        let is_in_doubt = |(shard_copy, result): (&ShardCopyRecord, &Result<DocBuf>)| match result {
            Ok(_) => true,
            Err(error) => has_orphans(&before, shard_copy) && !error.is_transient() && !is_killed(error),
        };
        if !results.iter().any(Result::is_ok) || !shard_copies.iter().zip(&results).all(is_in_doubt) {
            return results;
        }
        for (shard_copy, result) in shard_copies.iter().zip(&mut results) {
            let Err(error) = &result else { continue };
            let without_orphans = self.cluster.routes.wait_for(|table| !has_orphans(table, shard_copy));
            *result = match timeout(self.cluster.failover_wait(), without_orphans).await {
                Ok(_) => self.run_on(shard_copy, command).await,
                Err(_) => Err(Error::new(
                    Code::CONFLICTING_OPERATION,
                    format!(
                        "the shard {} still has copies of moved documents, which may be the cause of this; \
                         try again when they are deleted: {error}",
                        before.shard_name(shard_copy.shard)
                    ),
                )),
            };
        }
        results
    }

    /// Drops the new indexes that some shard couldn't build, since a single replica set would have built
    /// none.
    async fn undo_indexes(&self, shard_copies: &[ShardCopyRecord], command: Doc<'_>) -> Result<()> {
        let after = try_join_all(shard_copies.iter().map(|shard_copy| self.indexes_on(shard_copy))).await?;
        for name in command.array("indexes").docs().filter_map(|index| index.get("name")) {
            let has_it =
                |indexes: &Vec<DocBuf>| indexes.iter().any(|index| index.doc().get("name") == Some(name));
            for (shard_copy, _) in shard_copies
                .iter()
                .zip(&after)
                .filter(|(_, indexes)| has_it(indexes) && !after.iter().all(has_it))
            {
                self.run_on(
                    shard_copy,
                    raw! { "dropIndexes" => self.namespace.collection(), "index" => name }.doc(),
                )
                .await?;
            }
        }
        Ok(())
    }

    pub(super) async fn run_on(&self, shard_copy: &ShardCopyRecord, command: Doc<'_>) -> Result<DocBuf> {
        // `collectionUUID` isn't in the Stable API. The proxy that queued the job checked the client's
        // fields.
        let command =
            lenient(&command.with("collectionUUID", shard_copy.uuid)).doc().with("writeConcern", majority());
        self.leader.term.confirm_lead(shard_copy.shard).await?;
        self.cluster.backend(shard_copy.shard)?.run(self.namespace.database(), command).await
    }

    async fn indexes_on(&self, shard_copy: &ShardCopyRecord) -> Result<Vec<DocBuf>> {
        indexes(&*self.cluster.backend(shard_copy.shard)?, self.namespace).await
    }
}

fn is_killed(error: &Error) -> bool {
    error.is(Code::INTERRUPTED) || error.is(BUILD_ABORTED)
}

/// The command to run, or a refusal if it would break what sharding rests on. As on mongos, a
/// ranged key keeps an index, while a hashed one may lose it: no query needs that, and moves rebuild it.
fn keep_key_index(collection: &Collection, command: Doc, indexes: &[DocBuf]) -> Result<DocBuf> {
    let pattern = &collection.pattern;
    // The key may have changed while the job was in the queue.
    collection.check_new_indexes(command)?;
    let indexes = || indexes.iter().map(DocBuf::doc);
    let key_indexes: Vec<Doc> =
        indexes().filter(|&index| is_key_index(index, pattern) && !pattern.is_hashed()).collect();
    let is_last =
        |name: Value| !key_indexes.is_empty() && key_indexes.iter().all(|&index| is_named(index, name));
    let needed = format!(
        "the shard key {:?} needs this index; create another that starts with the key first",
        pattern.doc()
    );
    match (command.first().map(|first| first.name), command.get("index")) {
        (Some(b"collMod"), Some(change)) => {
            let change = change.as_doc().unwrap_or(Doc::EMPTY);
            let name = change.get("name").or(change.get("keyPattern")).unwrap_or(Value::NULL);
            if change.flag("hidden") && is_last(name) {
                return Err(Error::new(Code::INVALID_OPTIONS, needed));
            }
            let index = indexes()
                .find(|&index| is_named(index, name))
                .filter(|_| change.flag("unique") || change.flag("prepareUnique"));
            match index.and_then(|index| {
                unenforceable(index.with("prepareUnique", true).doc(), pattern, !index.has("collation"))
            }) {
                Some(cause) => Err(Error::new(Code::INVALID_OPTIONS, cause)),
                None => Ok(command.to_buf()),
            }
        }
        (_, Some(name)) if name.as_str() == Some("*") && !key_indexes.is_empty() => {
            let others =
                indexes().filter(|&index| index != key_indexes[0] && index.str("name") != Some("_id_"));
            Ok(command.with("index", others.map(|index| index.get("name")).collect::<List>()))
        }
        (_, Some(name)) if is_last(name) && key_indexes[0].str("name") != Some("_id_") => {
            Err(Error::new(Code::CANNOT_DROP_KEY_INDEX, needed))
        }
        _ => Ok(command.to_buf()),
    }
}

//! What a drop does to an index build. As on one replica set, it ends the build instead of waiting.
//!
//! The build's own job does the ending, so that it alone knows what to undo. The drop then has its turn.

use std::time::Duration;

use bson::oid::ObjectId;
use futures_util::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Script;
use crate::cluster::catalog::JobRecord;
use crate::core::command::CommandId;
use crate::core::error::{Code, Error, Result};
use crate::core::key::compare;
use crate::core::routing::index::is_key_index;
use crate::core::routing::records::ShardCopyRecord;
use crate::core::routing::{Collection, Table};
use crate::core::task::Task;
use crate::core::wire::{Doc, DocBuf, List, Value, kind};

pub const BUILD_ABORTED: Code = Code(276, "IndexBuildAborted");
/// The wait before the first look for a drop, by which time most builds are over, and between aborts.
const PAUSE: Duration = Duration::from_millis(200);
/// The catalog's notifier announces new jobs, so this polling only covers a note that was lost.
const LOOK_PERIOD: Duration = Duration::from_secs(1);

/// The job for which a build was ended.
#[derive(Clone, Copy)]
pub enum Ender {
    Drop,
    DropIndexes(ObjectId),
}

/// The job's command, if it is one that [`are_apart`] may let run beside another.
pub fn index_command(job: &JobRecord, table: &Table) -> Option<DocBuf> {
    let (Task::Alter { command }, collection) = (&job.task, table.collection(&job.scope)?) else {
        return None;
    };
    // `dropIndexes` would count an unfinished index as one that can support the shard key.
    let mut built = command.doc().array("indexes").docs();
    (!built.any(|index| is_key_index(index, &collection.pattern))).then(|| command.clone())
}

/// Whether one command drops only indexes that the other doesn't build.
pub fn are_apart(one: Doc, other: Doc) -> bool {
    let spares = |drop: Doc, build: Doc| {
        let Some(wish) = drop.get("index").filter(|_| drops_indexes(drop)) else { return false };
        // A text index is listed under a different key than it was created with, so it can't be matched.
        let is_text = wish.kind == kind::DOCUMENT && wish.as_doc().is_some_and(|key| key.has("_fts"));
        let is_wide = is_text || wish.as_str() == Some("*");
        CommandId::of_body(build) == CommandId::CreateIndexes
            && !is_wide
            && !build.array("indexes").docs().any(|index| is_named(index, wish))
    };
    spares(one, other) || spares(other, one)
}

fn drops_indexes(command: Doc) -> bool {
    CommandId::of_body(command) == CommandId::DropIndexes
}

/// Whether `name`, which may be a key or a list of names too, means this index.
pub fn is_named(index: Doc, name: Value) -> bool {
    let is_key =
        name.kind == kind::DOCUMENT && index.get("key").is_some_and(|key| compare(key, name).is_eq());
    is_key
        || index.get("name") == Some(name)
        || name.as_array().is_some_and(|names| names.values().any(|name| index.get("name") == Some(name)))
}

impl Script<'_> {
    /// Runs `build`, and ends it on every shard if a job in the queue drops what it is building.
    pub(super) async fn unless_dropped<T>(
        &self,
        collection: &Collection,
        command: Doc<'_>,
        build: impl Future<Output = T>,
    ) -> (T, Option<Ender>) {
        let over = CancellationToken::new();
        let build = async {
            let _over = over.clone().drop_guard();
            build.await
        };
        // Only the waits are cut short: a command that was given up could land after the job.
        let watch = async {
            let mut changes = self.cluster.catalog.job_changes();
            over.run_until_cancelled(sleep(PAUSE)).await?;
            let ender = loop {
                if let Ok(Some(ender)) = self.find_ender(collection, command, &over).await {
                    break ender;
                }
                let _ = over.run_until_cancelled(timeout(LOOK_PERIOD, changes.changed())).await?;
            };
            // Abort repeatedly, since a shard may not have begun its build yet.
            while !over.is_cancelled() {
                join_all(
                    collection
                        .record
                        .shard_copies
                        .iter()
                        .map(|shard_copy| self.abort_on(shard_copy, command)),
                )
                .await;
                over.run_until_cancelled(sleep(PAUSE)).await;
            }
            Some(ender)
        };
        tokio::join!(build, Box::pin(watch))
    }

    async fn find_ender(
        &self,
        collection: &Collection,
        command: Doc<'_>,
        over: &CancellationToken,
    ) -> Result<Option<Ender>> {
        let (catalog, shard_copies) = (&self.cluster.catalog, &collection.record.shard_copies);
        let Some(jobs) = over.run_until_cancelled(catalog.unfinished_jobs()).await else { return Ok(None) };
        for job in jobs?.into_iter().filter(|job| job.scope == *self.namespace && !job.cancelled) {
            let (uuid, wish) = match &job.task {
                Task::Drop { uuid } => (uuid.map(Some), None),
                Task::Alter { command: drop }
                    if drops_indexes(drop.doc()) && !are_apart(drop.doc(), command) =>
                {
                    let Some(wish) = drop.doc().get("index") else { continue };
                    (drop.doc().get("collectionUUID").map(|uuid| uuid.as_uuid()), Some(wish))
                }
                _ => continue,
            };
            if uuid.is_some_and(|uuid| uuid != Some(shard_copies[0].uuid))
                || catalog.unfinished_job(job.id).await?.is_none()
            {
                continue;
            }
            let Some(wish) = wish else { return Ok(Some(Ender::Drop)) };
            if wish.as_str() == Some("*") {
                return Ok(Some(Ender::DropIndexes(job.id)));
            }
            let building =
                try_join_all(shard_copies.iter().map(|shard_copy| self.building_on(shard_copy, command)))
                    .await?;
            let building = building.into_iter().max_by_key(Vec::len).unwrap_or_default();
            let named = building.iter().filter(|index| is_named(index.doc(), wish)).count();
            if named == 0 {
                continue;
            }
            if named == building.len() && named == wish.as_array().map_or(1, |names| names.iter().count()) {
                return Ok(Some(Ender::DropIndexes(job.id)));
            }
            self.refuse_part(job.id, &building).await?;
        }
        Ok(None)
    }

    /// Fails a `dropIndexes` that names only some indexes of a build. mongod also aborts them all or none.
    async fn refuse_part(&self, job: ObjectId, building: &[DocBuf]) -> Result<()> {
        let names = Vec::from_iter(building.iter().filter_map(|index| index.doc().str("name")));
        let cause = format!(
            "the indexes {names:?} are being built; name exactly these to end the build, or wait for it"
        );
        let reply = Error::new(Code::INDEX_BUILD_RUNNING, cause).to_reply();
        let refuse = self.leader.commit(|change| {
            change.finish(job, reply);
            Ok(())
        });
        refuse.await.map(drop)
    }

    async fn abort_on(&self, shard_copy: &ShardCopyRecord, command: Doc<'_>) -> Result<()> {
        let building = self.building_on(shard_copy, command).await?;
        let names: List = building.iter().map(|index| index.doc().get("name")).collect();
        if !names.is_empty() {
            self.run_on(
                shard_copy,
                raw! { "dropIndexes" => self.namespace.collection(), "index" => names }.doc(),
            )
            .await?;
        }
        Ok(())
    }

    /// Those of the command's indexes that the shard is building.
    async fn building_on(&self, shard_copy: &ShardCopyRecord, command: Doc<'_>) -> Result<Vec<DocBuf>> {
        let list = raw! { "listIndexes" => self.namespace.collection(), "includeBuildUUIDs" => true };
        let listed = self.cluster.backend(shard_copy.shard)?.read(self.namespace.database(), list).await?;
        let is_own =
            |index: &Doc| command.array("indexes").docs().any(|own| own.get("name") == index.get("name"));
        let building = listed.iter().filter(|row| row.doc().has("buildUUID"));
        Ok(building.filter_map(|row| row.doc().doc("spec")).filter(is_own).map(Doc::to_buf).collect())
    }
}

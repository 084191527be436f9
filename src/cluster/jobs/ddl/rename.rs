//! `renameCollection` of a sharded collection, or onto one, within a database. Resharding ends
//! with one too.
//!
//! The rename on the primary shard decides: before it the job may fail, and after it the job only
//! goes on. On each shard the rename replaces a collection whose UUID it names, an empty placeholder
//! if need be. That UUID is then gone for good, so a paused leader's rename can't take effect later,
//! even if the collection has got its old name back.

use std::collections::HashMap;
use std::sync::Arc;

use bson::Uuid;
use bson::oid::ObjectId;
use futures_util::future::try_join_all;

use super::super::collections::{Listed, is_empty};
use super::super::fencing_token::{self, FencedSession, Role, orphan_count_changes};
use super::super::range_deletion::{self, machine::Problem};
use super::staging::check_alike;
use super::{Script, ok};
use crate::cluster::fence::Awaited;
use crate::cluster::hooks::Step;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{CollectionRecord, ZoneRecord};
use crate::core::routing::{Change, Collection, Namespace, OrderingEvent, ShardId, ShardSet};
use crate::core::wire::{Doc, DocBuf, Timestamp, kind};

/// The field that the validator of a placeholder names.
const PLACEHOLDER: &str = "placeholderOfRename";

#[derive(Clone, Copy)]
pub(super) struct Rename<'a> {
    pub script: &'a Script<'a>,
    pub from: &'a Namespace,
    pub to: &'a Namespace,
    pub command: Doc<'a>,
    pub source: Option<&'a Arc<Collection>>,
    pub target: Option<&'a Arc<Collection>>,
    /// The source if the catalog lists it, and otherwise the target.
    pub sharded: &'a Collection,
    pub primary: ShardId,
    /// A rename that can't be refused once this one is done, and so is checked with it.
    pub next: Option<&'a Rename<'a>>,
}

/// What the catalog needs to know of a shard on which the rename is done.
pub(super) struct Renamed {
    shard: ShardId,
    time: Option<Timestamp>,
    /// The changes to the counts of its orphaned ranges, which its fencing tokens keep under the old name.
    changes: HashMap<ObjectId, i64>,
    problems: Vec<Problem>,
}

impl Script<'_> {
    pub(super) async fn rename(&self, to: &Namespace, command: Doc<'_>) -> Result<()> {
        let (table, from) = (self.cluster.table(), self.namespace);
        let (source, target) = (table.collection(from), table.collection(to));
        let sharded = source.or(target).ok_or_else(|| self.no_longer_sharded())?;
        let primary = table.primary(from.database());
        let rename = Rename { script: self, from, to, command, source, target, sharded, primary, next: None };
        // Report every error as transient. Any other would end the job and its critical sections half-way.
        rename.run().await.map_err(|error| match self.is_started() {
            true => Error::new(Code::HOST_UNREACHABLE, error.to_string()),
            false => error,
        })
    }
}

/// Whether a collection with these options is the placeholder of some rename.
pub fn is_placeholder(options: Doc) -> bool {
    options.doc("validator").is_some_and(|validator| validator.has(PLACEHOLDER))
}

/// A collection's record, once the shards have renamed it.
pub(super) fn after(mut record: CollectionRecord, renamed: &[Renamed]) -> CollectionRecord {
    for Renamed { shard, time, changes, problems } in renamed {
        time.iter().for_each(|&time| record.raise_min_cluster_time(*shard, time));
        for orphaned in record.orphaned.iter_mut().filter(|orphaned| orphaned.shard == *shard) {
            orphaned.documents += changes.get(&orphaned.id).unwrap_or(&0);
            let id = orphaned.id;
            problems
                .iter()
                .filter(|own| own.range == id)
                .for_each(|own| own.block(&record.namespace, orphaned));
            (orphaned.former, orphaned.id) = (Some(orphaned.first_id()), ObjectId::new());
            // Earlier writes under the new name were to another collection.
            orphaned.untouched = time.unwrap_or(orphaned.untouched);
            orphaned.left = orphaned.left.and(*time);
        }
    }
    record
}

impl Rename<'_> {
    async fn run(&self) -> Result<()> {
        let script = self.script;
        script.freeze(&[self.from.clone(), self.to.clone()], &self.shards(), Awaited::Commands).await?;
        let database = Namespace::of_database(self.from.database());
        script.order_events(&database, &self.shards()).await?;
        let renamed = match self.everywhere().await? {
            Ok(renamed) => renamed,
            Err(refusal) => return script.finish(refusal.to_reply(), |_| Ok(())).await,
        };
        let retired =
            try_join_all(self.source.iter().chain(&self.target).map(|own| script.retirement(own))).await?;
        let times = script.mark(Vec::from_iter(self.shards().iter())).await?;
        script.cluster.catalog.doubt_saved(self.to).await?;
        script.cluster.catalog.rename_saved(self.from, self.to).await?;
        script
            .finish(ok(), |change| {
                change.put_ordering_point(&database, times, OrderingEvent::Data {});
                self.record(change, &renamed).map(|()| change.retire(retired.concat()))
            })
            .await
    }

    pub fn shards(&self) -> ShardSet {
        self.source
            .iter()
            .chain(&self.target)
            .flat_map(|own| &own.record.shard_copies)
            .map(|shard_copy| shard_copy.shard)
            .collect()
    }

    /// Renames on every shard. The inner error is the reason why no shard has renamed, or will.
    pub async fn everywhere(&self) -> Result<Result<Vec<Renamed>>> {
        match self.decide().await? {
            Some(refusal) => Ok(Err(refusal)),
            None => self.complete().await.map(Ok),
        }
    }

    /// Renames on every shard, after an earlier rename has decided that this one follows.
    pub async fn without_refusal(&self) -> Result<Vec<Renamed>> {
        self.rename_on(self.primary).await?;
        self.complete().await
    }

    /// Has the other shards follow the primary shard.
    async fn complete(&self) -> Result<Vec<Renamed>> {
        let (script, shards) = (self.script, self.shards());
        // A rename that a failover could still undo decides nothing.
        let first = self.conclude(self.primary).await?;
        script.leader.hooks.reach(script.namespace, Step::HalfRenamed).await;
        script.leader.hooks.reach(script.namespace, Step::Before("rename the rest")).await;
        let others = shards.iter().filter(|&shard| shard != self.primary);
        try_join_all(others.map(async |shard| match self.target.and_then(|target| target.copy_on(shard)) {
            Some(shard_copy) if self.source_uuid(shard).is_none() => {
                script.drop_shard_copy(self.to, shard_copy).await
            }
            _ => self.rename_on(shard).await,
        }))
        .await?;
        let holders = self.source.map_or(&[][..], |source| &source.record.shard_copies[1..]);
        let mut renamed =
            try_join_all(holders.iter().map(|shard_copy| self.conclude(shard_copy.shard))).await?;
        renamed.push(first);
        script.leader.hooks.reach(script.namespace, Step::Renamed).await;
        script.leader.hooks.reach(script.namespace, Step::Before("record")).await;
        Ok(renamed)
    }

    /// Renames on the primary shard, or gives the reason why nothing is renamed.
    async fn decide(&self) -> Result<Option<Error>> {
        if self.is_done(self.primary, self.found(self.primary).await?.as_ref()) {
            return Ok(None);
        }
        let may_pass = |error: &Error| error.is_transient() || error.is(Code::INTERRUPTED);
        let refusal = match self.check_with_next().await {
            Err(error) if may_pass(&error) => return Err(error),
            Err(error) => error,
            Ok(()) => {
                // Only a leader gets past this, so every later one checks the same state.
                self.script.commit(|_| Ok(())).await?;
                match self.rename_on(self.primary).await {
                    Ok(()) => return Ok(None),
                    Err(error) if may_pass(&error) || error.is(Code::INDEX_BUILD_RUNNING) => {
                        return Err(error);
                    }
                    Err(error) => error,
                }
            }
        };
        if let Some(placeholder) = self.found(self.primary).await?.filter(|found| self.is_placeholder(found))
        {
            let drop = raw! { "drop" => self.to.collection(), "collectionUUID" => placeholder.uuid()? };
            self.run_on(self.primary, self.to.database(), drop).await?;
        }
        // Drop the temporary collection, so that a paused leader's rename can't land after the refusal.
        if let Some(temporary) = self.source.filter(|source| source.record.temporary.is_some()) {
            self.script.drop_shard_copy(self.from, &temporary.record.shard_copies[0]).await?;
        }
        // An earlier leader's rename may have landed in the meantime. Raising the fencing token makes sure
        // that the answer doesn't come from a deposed primary, which wouldn't have seen it.
        let (backend, token) = (self.script.cluster.backend(self.primary)?, self.script.leader.draw_token());
        fencing_token::raise(&backend, self.sharded, Role::Rename, token, None).await?;
        Ok((!self.is_done(self.primary, self.found(self.primary).await?.as_ref())).then_some(refusal))
    }

    async fn check_with_next(&self) -> Result<()> {
        self.check().await?;
        match self.next {
            Some(next) => next.check().await,
            None => Ok(()),
        }
    }

    pub async fn check(&self) -> Result<()> {
        let (script, from, to) = (self.script, self.from, self.to);
        let exists = |message: String| Err(Error::new(Code::NAMESPACE_EXISTS, message));
        script.check_uuid(from, self.command.get("collectionUUID")).await?;
        script.check_uuid(to, self.command.get("dropTarget").filter(|uuid| uuid.kind != kind::BOOL)).await?;
        let source = Listed::read(&*script.cluster.backend(self.primary)?, from).await?;
        source
            .ok_or_else(|| Error::new(Code::NAMESPACE_NOT_FOUND, format!("{from} does not exist")))?
            .uuid()?;
        match self.found(self.primary).await?.filter(|found| !self.is_placeholder(found)) {
            Some(found) if found.kind() != "collection" => {
                return exists(format!("{to} is a view or a time-series collection; choose another name"));
            }
            Some(_) if !self.command.flag("dropTarget") => {
                return exists(format!("{to} exists; choose another name, or set dropTarget to destroy it"));
            }
            _ => {}
        }
        if self.command.flag("keepsDefinition") {
            let (source, target) = (self.source.map(Arc::as_ref), self.target.map(Arc::as_ref));
            check_alike(&*script.cluster.backend(self.primary)?, source, target, to).await?;
        }
        for shard_copy in self.source.iter().flat_map(|source| &source.record.shard_copies[1..]) {
            let backend = script.cluster.backend(shard_copy.shard)?;
            if Listed::existing(&backend, from).await?.uuid()? != shard_copy.uuid {
                let message = format!("{from} was replaced on the shard {}, around the proxy", backend.name);
                return Err(Error::new(Code::OPERATION_FAILED, message));
            }
            if self.target.is_none_or(|target| target.copy_on(shard_copy.shard).is_none())
                && let Some(existing) = self.found(shard_copy.shard).await?
                && (existing.kind() != "collection" || !is_empty(&backend, to).await?)
            {
                return exists(format!(
                    "the shard {} has a {to} that didn't come through a proxy; rename it there, which keeps what it holds",
                    backend.name
                ));
            }
        }
        Ok(())
    }

    async fn rename_on(&self, shard: ShardId) -> Result<()> {
        let Script { leader, cluster, .. } = self.script;
        let backend = cluster.backend(shard)?;
        let mut session =
            FencedSession::claim(backend.clone(), self.sharded, Role::Rename, leader.draw_token()).await?;
        let replaced = match self.found(shard).await? {
            Some(found) if self.is_done(shard, Some(&found)) => return Ok(()),
            Some(found) => found,
            None => {
                let create = raw! {
                    "create" => self.to.collection(), "validator" => self.mark(), "readConcern" => raw! { "level" => "local" },
                };
                session.run(create, &[]).await?;
                session.commit().await?;
                Listed::existing(&backend, self.to).await?
            }
        };
        let uuid = match self.source_uuid(shard) {
            Some(uuid) => uuid,
            None => Listed::existing(&backend, self.from).await?.uuid()?,
        };
        // This proves that no later leader has been here, so the UUIDs are from within the critical section.
        session.commit().await?;
        leader.hooks.reach(self.script.namespace, Step::BeforeRename).await;
        leader.hooks.reach(self.script.namespace, Step::Before("rename")).await;
        let rename = raw! {
            "renameCollection" => self.from.as_str(), "to" => self.to.as_str(),
            "collectionUUID" => uuid, "dropTarget" => replaced.uuid()?, "stayTemp" => self.command.get("stayTemp"),
        };
        self.run_on(shard, "admin", rename).await.map(drop)
    }

    /// Waits until a majority has the rename, whoever ran it, and raises the old name's fencing tokens.
    async fn conclude(&self, shard: ShardId) -> Result<Renamed> {
        let backend = self.script.cluster.backend(shard)?;
        fencing_token::raise(&backend, self.sharded, Role::Rename, self.script.leader.draw_token(), None)
            .await?;
        let found = self.found(shard).await?.filter(|found| self.is_done(shard, Some(found)));
        let uuid = found.ok_or_else(|| Error::internal("a shard has rolled the rename back"))?.uuid()?;
        let no_change = raw! { "collMod" => self.to.collection(), "collectionUUID" => uuid };
        let time = self.run_on(shard, self.to.database(), no_change).await?.doc().operation_time();
        let mut problems = Vec::new();
        if let Some(source) = self.source {
            problems =
                range_deletion::problems_before_rename(self.script.cluster, source, shard, self.to).await?;
            let due_ranges = source.record.orphaned.iter().filter(|orphaned| orphaned.shard == shard);
            // The range deletion would raise an aborted mover's fencing token only under the new name.
            if let Some(token) = due_ranges.filter_map(|due_range| due_range.token).max() {
                fencing_token::raise(&backend, source, Role::Copy, token + 1, None).await?;
            }
            // Otherwise a paused range deletion could go on if the collection got its old name back.
            fencing_token::raise(
                &backend,
                source,
                Role::RangeDeletion,
                self.script.leader.draw_token(),
                None,
            )
            .await?;
        }
        Ok(Renamed { shard, time, changes: orphan_count_changes(&backend, self.from).await?, problems })
    }

    fn record(&self, change: &mut Change, renamed: &[Renamed]) -> Result<()> {
        let (from, to) = (self.from, self.to);
        if let Some(target) = self.target {
            change.forget_collection(target.record.uuid);
        }
        if self.source.is_some() {
            change.rename_collection(after(change.table.sharded(from)?.record.clone(), renamed), to);
        } else if change.table.collections_in(to.database()).count() == 1 {
            change.put_views(to.database(), Vec::new());
        }
        let zones =
            change.table.zones_of(from).map(|zone| ZoneRecord { id: ObjectId::new(), ..zone.clone() });
        change.put_zones(to, zones.collect());
        change.put_zones(from, Vec::new());
        let details = raw! { "source" => from.as_str(), "destination" => to.as_str() };
        change.log("renameCollection.end", from.as_str(), details);
        Ok(())
    }

    /// What a shard has under the new name.
    async fn found(&self, shard: ShardId) -> Result<Option<Listed>> {
        Listed::read(&*self.script.cluster.backend(shard)?, self.to).await
    }

    fn is_done(&self, shard: ShardId, found: Option<&Listed>) -> bool {
        let Some(found) = found.filter(|found| !self.is_placeholder(found)) else { return false };
        found.uuid().is_ok_and(|uuid| match self.source_uuid(shard) {
            Some(source) => uuid == source,
            None => self.sharded.copy_on(shard).is_some_and(|target| uuid != target.uuid),
        })
    }

    fn source_uuid(&self, shard: ShardId) -> Option<Uuid> {
        Some(self.source?.copy_on(shard)?.uuid)
    }

    /// The validator by which this job knows its placeholders.
    fn mark(&self) -> DocBuf {
        raw! { PLACEHOLDER => self.script.id }
    }

    fn is_placeholder(&self, listed: &Listed) -> bool {
        listed.options().doc("validator") == Some(self.mark().doc())
    }

    async fn run_on(&self, shard: ShardId, database: &str, command: DocBuf) -> Result<DocBuf> {
        self.script
            .cluster
            .backend(shard)?
            .run(database, command.doc().with("writeConcern", majority()))
            .await
    }
}

//! Adding, listing and removing shards, and their zones.

use super::{Request, ok};
use crate::cluster::backend::Backend;
use crate::cluster::balancer;
use crate::cluster::jobs::{Remains, catalog_target, check_backend, movable_collections};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{Bounds, ShardRecord};
use crate::core::routing::{Namespace, OWN_DATABASE, ShardId};
use crate::core::task::{Setting, Task};
use crate::core::wire::{DocBuf, List, Value};

impl Request<'_> {
    pub(super) async fn add_shard(&self) -> Result<DocBuf> {
        let (seed, name) =
            (self.subject()?.to_owned(), self.optional("name", Value::as_str)?.map(str::to_owned));
        // Check the address before it is stored, since a URI given by mistake may have a password.
        let set = Backend::split_seed(&seed)?.0;
        if !self.is_dry_run() {
            let is_meant =
                |own: &&ShardRecord| own.set() == set && own.name == name.as_deref().unwrap_or(set);
            if let Some(shard) = self.table.shards().iter().find(is_meant) {
                return self.correct_address(shard, &seed).await;
            }
            return self.job(Namespace::of_database(OWN_DATABASE), Task::AddShard { seed, name }).await;
        }
        let backend = Backend::from_seed(&seed, &self.cluster.settings).await?;
        let host = check_backend(&backend).await;
        backend.close().await;
        let new = ShardRecord::new(name.as_deref().unwrap_or(&backend.name), host?.host, ShardId::CATALOG);
        let is_new = self.table.shard_named(&new.name).is_err();
        Ok(self
            .preview_balancing(|picture| picture.shards.extend(is_new.then(|| (new.clone(), 0))))
            .await?
            .reply())
    }

    pub(super) fn list_shards(&self) -> DocBuf {
        let wanted = self.body.doc("filter").and_then(|filter| filter.get("draining")).map(Value::is_truthy);
        let row = |shard: &ShardRecord| {
            raw! {
                "_id" => &shard.name, "host" => &shard.host, "state" => shard.state,
                "tags" => (!shard.tags.is_empty()).then(|| shard.tags.iter().collect::<List>()), "draining" => shard.draining.then_some(true),
            }
        };
        let shards =
            self.table.shards().iter().filter(|shard| wanted.is_none_or(|wanted| shard.draining == wanted));
        raw! { "shards" => shards.map(row).collect::<List>(), "ok" => 1.0 }
    }

    /// The first call starts the draining, later ones report on it, and the last removes the shard.
    pub(super) async fn remove_shard(&self) -> Result<DocBuf> {
        let shard = self.table.shard(self.shard()?)?;
        if self.is_dry_run() {
            return self.preview_removal(shard.number).await;
        }
        if !shard.draining {
            self.set_draining(true).await?;
            let remains = Remains::on(self.cluster, &self.cluster.table(), shard.number).await?;
            return self.draining_report(shard, "started", "draining started successfully", &remains).await;
        }
        let remains = Remains::on(self.cluster, &self.table, shard.number).await?;
        if !remains.is_empty() {
            return self.draining_report(shard, "ongoing", "draining ongoing", &remains).await;
        }
        match self.commit_removal().await {
            Err(error) if error.is(Code::CONFLICTING_OPERATION) => self.draining_report(shard, "ongoing", "draining ongoing", &remains).await,
            result => result.and(Ok(raw! { "msg" => "removeshard completed successfully", "state" => "completed", "shard" => &shard.name, "ok" => 1.0 })),
        }
    }

    pub(super) async fn set_draining(&self, is_draining: bool) -> Result<DocBuf> {
        self.configure(Setting::Draining { shard: self.shard()?, is_draining }).await
    }

    pub(super) async fn draining_status(&self) -> Result<DocBuf> {
        let shard = self.draining_shard()?;
        let remains = Remains::on(self.cluster, &self.table, shard.number).await?;
        let (state, message) = if remains.is_empty() {
            ("drainingComplete", "draining completed successfully")
        } else {
            ("ongoing", "draining ongoing")
        };
        self.draining_report(shard, state, message, &remains).await
    }

    pub(super) async fn commit_removal(&self) -> Result<DocBuf> {
        let shard = self.draining_shard()?;
        if !Remains::on(self.cluster, &self.table, shard.number).await?.is_empty() {
            return Err(Error::new(
                Code::CONFLICTING_OPERATION,
                format!("{} isn't drained yet; see shardDrainingStatus", shard.name),
            ));
        }
        self.job(Namespace::of_database(OWN_DATABASE), Task::RemoveShard { shard: shard.number }).await
    }

    pub(super) async fn move_catalog(&self) -> Result<DocBuf> {
        // This also keeps a URI that was given by mistake, perhaps with a password, out of the catalog.
        let to = catalog_target(&self.table, self.subject()?)?;
        self.job(Namespace::of_database(OWN_DATABASE), Task::MoveCatalog { to }).await
    }

    pub(super) async fn set_zone(&self, is_member: bool) -> Result<DocBuf> {
        let (shard, zone) = (self.shard()?, self.required("zone", Value::as_str)?.to_owned());
        self.configure(Setting::ShardZone { shard, zone, is_member }).await
    }

    /// `zone: null` removes the range.
    pub(super) async fn set_zone_range(&self) -> Result<DocBuf> {
        let namespace = self.namespace()?;
        let bounds = Bounds {
            min: self.required("min", Value::as_doc)?.to_buf(),
            max: self.required("max", Value::as_doc)?.to_buf(),
        };
        let is_removal = self.body.get("zone") == Some(Value::NULL);
        let zone =
            (!is_removal).then(|| self.required("zone", Value::as_str)).transpose()?.map(str::to_owned);
        self.configure(Setting::ZoneRange { namespace, bounds, zone }).await.and(Ok(ok()))
    }

    fn shard(&self) -> Result<ShardId> {
        self.table.shard_named(self.subject()?)
    }

    fn draining_shard(&self) -> Result<&ShardRecord> {
        match self.table.shard(self.shard()?)? {
            shard if shard.draining => Ok(shard),
            shard => Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!("{} isn't draining; run removeShard on it first", shard.name),
            )),
        }
    }

    async fn draining_report(
        &self,
        shard: &ShardRecord,
        state: &str,
        message: &str,
        remains: &Remains,
    ) -> Result<DocBuf> {
        let remaining = raw! {
            "chunks" => remains.chunks, "dbs" => remains.databases.len() as i64, "jumboChunks" => remains.jumbo_chunks,
            "collectionsToMove" => remains.collections.len() as i64, "rangeDeletions" => remains.copies,
        };
        let notes = self.obstacles(shard.number, remains).await?;
        Ok(raw! {
            "msg" => message, "state" => state, "shard" => &shard.name, "remaining" => remaining,
            "note" => (!notes.is_empty()).then(|| notes.join("; ")),
            "dbsToMove" => remains.databases.iter().collect::<List>(),
            "collectionsToMove" => remains.collections.iter().map(Namespace::as_str).collect::<List>(), "ok" => 1.0,
        })
    }

    /// Notes for the operator on what won't leave the shard by itself.
    async fn obstacles(&self, shard: ShardId, remains: &Remains) -> Result<Vec<String>> {
        let (settings, mut notes) = (self.cluster.catalog.balancing().await?, Vec::new());
        let mut note = |applies: bool, text: &str| notes.extend(applies.then(|| text.to_owned()));
        note(!remains.databases.is_empty(), "run movePrimary on each database in dbsToMove");
        note(!remains.collections.is_empty(), "run moveCollection on each collection in collectionsToMove");
        note(remains.chunks > 0 && !settings.is_on, "the balancer is stopped; start it to drain the chunks");
        note(
            remains.chunks > 0 && !balancer::is_in_window(&settings),
            "the chunks wait for the balancer's activeWindow",
        );
        for collection in self.table.collections() {
            let (record, has_chunks) = (
                &collection.record,
                collection.chunks.owners().contains(shard) && !collection.record.unsplittable,
            );
            let disabled =
                format!("balancing or migrations are disabled for {}; enable them", record.namespace);
            note(has_chunks && (record.no_balance || !record.may_move()), &disabled);
            record
                .orphaned
                .iter()
                .filter(|left| left.shard == shard)
                .filter_map(|left| left.blockage())
                .for_each(|text| note(true, &text));
        }
        Ok(notes)
    }

    /// The dry run of `removeShard`. Unsharded data counts as going to `to`, or else to the oldest shard that
    /// stays.
    async fn preview_removal(&self, shard: ShardId) -> Result<DocBuf> {
        Remains::check_drainable(&self.table, shard)?;
        let drain = |picture: &mut balancer::policy::Picture| {
            picture.shards.iter_mut().for_each(|(own, _)| own.draining |= own.number == shard)
        };
        let (mut preview, remains) =
            (self.preview_balancing(drain).await?, Remains::on(self.cluster, &self.table, shard).await?);
        let staying = self
            .table
            .shards()
            .iter()
            .find(|own| own.number != shard && !own.draining)
            .map_or(shard, |own| own.number);
        let to = if self.optional("to", Some)?.is_some() { self.recipient("to")? } else { staying };
        let mut namespaces = remains.collections;
        for database in &remains.databases {
            namespaces.extend(movable_collections(self.cluster, &self.table, database, to).await?);
        }
        for namespace in &namespaces {
            self.preview_gathering(&mut preview, namespace, to).await?;
        }
        Ok(preview.reply())
    }
}

//! `setColocation`: a collection joins a group by ordinary moves, or leaves one.
//!
//! The job has the whole group for itself, so the group's chunks stay as they are until the collection has the same.

use std::collections::BTreeSet;

use bson::oid::ObjectId;

use super::chunks::cut;
use super::{Script, ok};
use crate::cluster::jobs::size_of;
use crate::core::error::{Code, Error, Result};
use crate::core::key::Key;
use crate::core::routing::records::CollectionRecord;
use crate::core::routing::{Change, Chunk, Collection, Marks, Namespace, ShardId, colocation};

/// The most splits in one catalog transaction.
const CUTS_MAX: usize = 1000;

impl Script<'_> {
    pub(super) async fn colocate(&self, with: Option<&Namespace>) -> Result<()> {
        let (table, namespace) = (self.cluster.table(), self.namespace);
        let own = table.sharded(namespace)?;
        if own.record.unsplittable {
            return Err(Error::new(Code::NOT_SHARDED, format!("{namespace} has been unsharded meanwhile")));
        }
        let Some(with) = with else {
            self.leave_group().await?;
            return self.finish(ok(), |_| Ok(())).await;
        };
        let model = colocation::model(&table, namespace, &own.pattern, with)?;
        if own.is_colocated_with(model) {
            return self.finish(ok(), |_| Ok(())).await;
        }
        colocation::check_zones(&table, model, namespace, &own.pattern)?;
        self.resume_parts().await?;
        self.leave_group().await?;
        let bounds = model.chunks.all().map(|chunk| &chunk.range.min);
        let lacking = Vec::from_iter(bounds.filter(|min| own.chunks.containing(min).range.min != **min));
        for keys in lacking.chunks(CUTS_MAX) {
            let keys: BTreeSet<Key> = keys.iter().copied().cloned().collect();
            self.commit(|change| {
                cut(change, change.table.sharded(namespace)?, keys, Marks::default());
                Ok(())
            })
            .await?;
        }
        let home = |chunk: &Chunk| model.chunks.owner(&chunk.range.min);
        self.expect_to_place(&home).await?;
        self.place(namespace, home).await?;
        self.finish(ok(), |change| {
            join(change, change.table.sharded(namespace)?, change.table.sharded(with)?)
        })
        .await
    }

    pub(super) async fn leave_group(&self) -> Result<()> {
        if self.cluster.table().collection(self.namespace).is_none_or(|own| own.record.colocation.is_none()) {
            return Ok(());
        }
        let leave = |change: &mut Change| {
            let record = change.table.sharded(self.namespace)?.record.clone();
            change.adjust_collection(CollectionRecord { colocation: None, ..record });
            change.log("setColocation", self.namespace.as_str(), raw! {});
            Ok(())
        };
        self.commit(leave).await.map(drop)
    }

    async fn expect_to_place(&self, home: &(impl Fn(&Chunk) -> ShardId + Sync)) -> Result<()> {
        let (own, mut total) = (self.cluster.table().sharded(self.namespace)?.clone(), 0);
        for shard in own.chunks.owners().iter() {
            let bytes = size_of(&*self.cluster.backend(shard)?, self.namespace).await?.bytes;
            let held = own.chunks.all().filter(|chunk| chunk.shard == shard);
            total += bytes * held.clone().filter(|chunk| home(chunk) != shard).count() as i64
                / held.count() as i64;
        }
        let mut progress = self.signals.progress.lock();
        progress.total = Some(progress.bytes + total);
        Ok(())
    }
}

/// Gives a collection the model's very chunks, and its group, zones and settings. No document changes its owner.
fn join(change: &mut Change, own: &Collection, model: &Collection) -> Result<()> {
    for chunk in model.chunks.all() {
        let parts = Vec::from_iter(own.chunks.within(&chunk.range));
        let is_tiled = parts.first().is_some_and(|first| first.range.min == chunk.range.min);
        if !is_tiled || parts.iter().any(|part| part.shard != chunk.shard) {
            let cause = format!("the chunks of {} have changed meanwhile; try again", model.namespace());
            return Err(Error::new(Code::CONFLICTING_OPERATION, cause));
        }
        // Equal bounds may still differ in their types.
        if own.bounds(&parts[0].range) != own.bounds(&chunk.range) || parts[0].marks != chunk.marks {
            change.forget_chunks(parts[1..].iter().map(|part| part.id));
            change.put_chunk(&own.record, parts[0].id, own.bounds(&chunk.range), chunk.shard, chunk.marks);
        }
    }
    let colocation = model.record.colocation.or_else(|| Some(ObjectId::new()));
    let CollectionRecord { permit_migrations, allow_direct_clients, .. } = own.record;
    let record = own.record.clone().with_settings_of(&model.record);
    change.adjust_collection(CollectionRecord {
        colocation,
        permit_migrations,
        allow_direct_clients,
        ..record
    });
    change.adjust_collection(CollectionRecord { colocation, ..model.record.clone() });
    change.put_zones(
        own.namespace(),
        colocation::zones_like(change.table, model, own.namespace(), &own.pattern),
    );
    change.log(
        "setColocation",
        own.namespace().as_str(),
        raw! { "colocateWith" => model.namespace().as_str() },
    );
    Ok(())
}

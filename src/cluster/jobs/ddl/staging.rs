//! Makes the staging collection of an `$out` like the collection that it is to replace.

use bson::oid::ObjectId;

use super::super::collections::{Listed, as_spec, create, create_indexes, indexes};
use super::Script;
use crate::cluster::backend::Backend;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::layout::Layout;
use crate::core::routing::records::{CollectionRecord, ZoneRecord};
use crate::core::routing::{Change, Collection, Namespace, Table};
use crate::core::wire::{Doc, DocBuf, List};

impl Script<'_> {
    /// Creates the job's collection on its primary shard, with the model's options and indexes.
    pub(super) async fn create_like(&self, primary: &Backend, model: &Namespace) -> Result<()> {
        if Listed::read(primary, self.namespace).await?.is_none() {
            create(primary, self.namespace, Listed::existing(primary, model).await?.options()).await?;
        }
        let (own, listed) =
            tokio::try_join!(Listed::existing(primary, self.namespace), indexes(primary, model))?;
        let specs: List = listed
            .iter()
            .map(DocBuf::doc)
            .filter(|own| own.str("name") != Some("_id_") && !own.flag("clustered"))
            .map(as_spec)
            .collect();
        create_indexes(primary, self.namespace, own.uuid()?, specs).await
    }

    /// Gives the record with the model's settings, and gives its collection the model's zones.
    pub(super) fn settle_like(
        &self,
        change: &mut Change,
        record: CollectionRecord,
        model: &Namespace,
    ) -> Result<CollectionRecord> {
        let own = |zone: &ZoneRecord| ZoneRecord {
            id: ObjectId::new(),
            ns: self.namespace.clone(),
            ..zone.clone()
        };
        change.put_zones(self.namespace, change.table.zones_of(model).map(own).collect());
        Ok(record.with_settings_of(&change.table.sharded(model)?.record))
    }
}

/// The model's ranges on the model's shards, unless one of those is being drained.
pub(super) fn layout_like(table: &Table, model: &Collection, own: &Collection) -> Result<Layout> {
    if !model.pattern.is_shaped_like(&own.pattern) {
        return Err(changed(model.namespace()));
    }
    let spare = table.shards().iter().find(|shard| !shard.draining).map(|shard| shard.number);
    let chunks = Vec::from_iter(model.chunks.all());
    let runs = chunks.chunk_by(|a, b| a.shard == b.shard).map(|run| {
        let (mut range, shard) = (run[0].range.clone(), run[0].shard);
        range.max = run[run.len() - 1].range.max.clone();
        (range, spare.filter(|_| table.check_open(shard).is_err()).unwrap_or(shard))
    });
    Ok(runs.collect())
}

/// Fails if the rename would undo a change that was made to the target while the pipeline ran.
pub(super) async fn check_alike(
    primary: &Backend,
    staging: Option<&Collection>,
    target: Option<&Collection>,
    name: &Namespace,
) -> Result<()> {
    let (Some(staging), Some(target)) = (staging, target) else { return Err(changed(name)) };
    let definition = async |own: &Collection| {
        let (listed, indexes) =
            tokio::try_join!(Listed::existing(primary, own.namespace()), indexes(primary, own.namespace()))?;
        let mut parts = Vec::from_iter(indexes.iter().map(|index| sorted(index.doc())));
        parts.sort();
        Ok::<_, Error>((sorted(listed.options()), parts, own.record.key.clone(), own.record.unique_ids))
    };
    match tokio::try_join!(definition(staging), definition(target))? {
        (a, b) if a == b && !target.record.unsplittable => Ok(()),
        _ => Err(changed(name)),
    }
}

fn sorted(fields: Doc) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut all = Vec::from_iter(fields.iter().map(|own| (own.name.to_vec(), own.value.bytes.to_vec())));
    all.sort();
    all
}

fn changed(name: &Namespace) -> Error {
    let cause = format!(
        "the indexes, options or shard key of {name} have changed during $out, so it hasn't been replaced"
    );
    Error::new(Code::CONFLICTING_OPERATION, format!("{cause}; run the pipeline again"))
}

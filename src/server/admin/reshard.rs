//! `reshardCollection`.

use bson::oid::ObjectId;

use super::preview::Preview;
use super::{Request, ok};
use crate::cluster::jobs::reshard::{self, steps::Reshard};
use crate::core::command::mistyped;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{KeyPattern, KeyRange};
use crate::core::routing::colocation;
use crate::core::routing::records::ZoneRecord;
use crate::core::routing::{Namespace, ShardId};
use crate::core::task::{OldLayout, ReshardSpec, Task};
use crate::core::wire::{Doc, DocBuf, Value};

impl Request<'_> {
    pub(super) async fn reshard(&self) -> Result<DocBuf> {
        let order = Reshard { job: ObjectId::new(), namespace: self.namespace()? };
        let (original, pattern) = (order.original(&self.table)?, self.pattern()?);
        if self.body.flag("unique") {
            return Err(Error::new(
                Code::BAD_VALUE,
                "reshardCollection can't make a key unique; create a unique index on it afterwards",
            ));
        }
        self.check_no_rewrite(&order.namespace).await?;
        let (shards, ranges) = self.distribution(&pattern)?;
        let (key, zones) = (pattern.doc().to_buf(), self.new_zones(&order.namespace)?);
        let (chunks, old_layout) = (self.initial_chunks()?, OldLayout::Drop);
        let mut spec = ReshardSpec { key, chunks, zones, shards, ranges, old_layout };
        let model = self.model(&order.namespace, &pattern)?;
        if let Some(model) = model {
            let chunks = Vec::from_iter(model.chunks.all());
            let runs = chunks.chunk_by(|a, b| a.shard == b.shard);
            spec.ranges = runs.map(|run| (pattern.bound_doc(&run[0].range.min), run[0].shard)).collect();
            spec.shards = spec.ranges.iter().map(|(_, shard)| *shard).collect();
            spec.zones = Some(colocation::zones_like(&self.table, model, &order.namespace, &pattern));
            if self.table.zones_of(&order.namespace).next().is_some()
                && spec.zones.as_ref().is_some_and(Vec::is_empty)
            {
                let cure = format!("give {} zones first, or remove them", model.namespace());
                return Err(Error::new(
                    Code::INVALID_OPTIONS,
                    format!("{} has zones, and a group shares its zones; {cure}", order.namespace),
                ));
            }
        }
        let is_forced = self.body.flag("forceRedistribution");
        let is_needless = original.pattern == pattern && !is_forced;
        spec.old_layout = self.old_layout_wish(original, is_needless, model.is_some())?;
        if !is_forced && !is_needless {
            self.check_fields(&order.namespace, &pattern, "--force, or forceRedistribution: true").await?;
        }
        let mut preview = Preview::default();
        match (is_needless, self.is_dry_run()) {
            (true, _) if model.is_some() => return self.set_colocation().await,
            (true, false) => return Ok(ok()),
            (false, false) => {
                let reply = self.job(order.namespace.clone(), Task::Reshard(spec)).await?;
                return self.then_colocate(reply, order.namespace, model).await;
            }
            (true, true) => {}
            (false, true) => {
                let plan = reshard::plan(self.cluster, &self.table, original, &spec).await?;
                for key in &plan.sample {
                    let (_, to) = plan.layout
                        [plan.layout.partition_point(|(range, _)| range.min <= *key).saturating_sub(1)];
                    preview.add_named(
                        &order.namespace,
                        None,
                        self.table.shard_name(to),
                        plan.size.bytes / plan.sample.len() as i64,
                    );
                }
            }
        }
        Ok(preview.reply())
    }

    fn new_zones(&self, namespace: &Namespace) -> Result<Option<Vec<ZoneRecord>>> {
        let zone = |entry: Value| {
            let entry = entry.as_doc()?;
            let (min, max, tag) =
                (entry.doc("min")?.to_buf(), entry.doc("max")?.to_buf(), entry.str("zone")?.to_owned());
            Some(ZoneRecord { id: ObjectId::new(), ns: namespace.clone(), min, max, tag })
        };
        self.optional("zones", |zones| zones.as_array()?.values().map(zone).collect())
    }

    /// `shardDistribution` names shards, either all with their ranges or all without.
    #[expect(clippy::type_complexity, reason = "the two fields of the spec")]
    fn distribution(&self, pattern: &KeyPattern) -> Result<(Vec<ShardId>, Vec<(DocBuf, ShardId)>)> {
        let (mut shards, mut ranges) = (Vec::new(), Vec::new());
        let invalid =
            |cause: String| Error::new(Code::INVALID_OPTIONS, format!("shardDistribution is wrong: {cause}"));
        for entry in self.optional("shardDistribution", Value::as_array)?.unwrap_or(Doc::EMPTY).values() {
            let entry = entry.as_doc().unwrap_or(Doc::EMPTY);
            let shard =
                self.table.shard_named(entry.str("shard").ok_or_else(|| mistyped("shardDistribution"))?)?;
            self.table.check_open(shard)?;
            shards.push(shard);
            if entry.has("min") || entry.has("max") {
                let bound = |name| {
                    pattern
                        .parse_bound(entry.doc(name).unwrap_or(Doc::EMPTY))
                        .map_err(|error| invalid(error.to_string()))
                };
                ranges.push((KeyRange { min: bound("min")?, max: bound("max")? }, shard));
            }
        }
        ranges.sort_by(|a, b| a.0.min.cmp(&b.0.min));
        if let (Some((first, _)), Some((last, _))) = (ranges.first(), ranges.last()) {
            let is_tiled = ranges.windows(2).all(|pair| pair[0].0.max == pair[1].0.min)
                && ranges.iter().all(|(range, _)| range.min < range.max);
            if !(is_tiled && first.min.is_min() && last.is_last() && ranges.len() == shards.len()) {
                return Err(invalid(
                    "give every entry a min and a max, from MinKey to MaxKey with no gap or overlap"
                        .to_owned(),
                ));
            }
        }
        Ok((shards, ranges.iter().map(|(range, shard)| (pattern.bound_doc(&range.min), *shard)).collect()))
    }
}

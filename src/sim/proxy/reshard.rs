//! Makes, swaps and drops the modelled shards' temporary resharding collections.

use std::rc::Rc;

use bson::Uuid;
use futures_util::future::try_join_all;

use super::leader::Leader;
use crate::cluster::catalog::JobRecord;
use crate::cluster::fence::{Awaited, Barrier};
use crate::cluster::jobs::Size;
use crate::cluster::jobs::reshard::ReshardAccess;
use crate::cluster::jobs::reshard::steps::Reshard;
use crate::cluster::jobs::reshard::temporary::Plan;
use crate::cluster::jobs::signals::Signals;
use crate::core::error::Result;
use crate::core::routing::{Change, Collection, Marks, ShardId, ShardSet, Table};
use crate::core::task::ReshardSpec;
use crate::sim::model::{Concern, Data, Event, KEYS, Member, collection_of};

/// Gives the number under which the shards store a temporary resharding collection, or `None` for any other.
pub fn temporary_number(collection: &Collection) -> Option<i64> {
    let (_, version) = collection.namespace().as_str().rsplit_once('.')?;
    collection.record.temporary.and(version.parse().ok())
}

fn number(temporary: &Collection) -> i64 {
    temporary_number(temporary).expect("a temporary resharding collection is named for a version")
}

impl ReshardAccess for Leader {
    async fn plan_chunks(&self, _: &Table, original: &Collection, spec: &ReshardSpec) -> Result<Plan> {
        let pattern = original.pattern.clone();
        let cuts =
            Vec::from_iter(spec.ranges[1..].iter().map(|(min, _)| pattern.parse_bound(min.doc()).unwrap()));
        let ranges = pattern.full_range().cut_at(&cuts);
        let layout = ranges.into_iter().zip(spec.ranges.iter().map(|(_, shard)| *shard)).collect();
        Ok(Plan { pattern, layout, marks: Marks::default(), size: Size::default(), sample: Vec::new() })
    }

    async fn create_temporary(&self, _: &Collection, temporary: &Collection) -> Result<Vec<(ShardId, Uuid)>> {
        let (number, mut shards) = (number(temporary), temporary.chunks.owners().clone());
        let create = move |data: &mut Data| {
            _ = Rc::make_mut(&mut data.temporary_collections).entry(number).or_default()
        };
        self.write_on(&shards, create).await?;
        shards.insert(ShardId::FIRST);
        Ok(shards.iter().map(|shard| (shard, Uuid::from_bytes([shard.0 as u8; 16]))).collect())
    }

    /// Stands in for the rename in `jobs::ddl`. A shard without the temporary collection drops the original.
    /// The model's shards refuse no rename.
    async fn check_switch(&self, _: &JobRecord, _: &Signals, _: &Reshard) -> Result<()> {
        Ok(())
    }

    async fn switch(&self, _: &JobRecord, _: &Signals, order: &Reshard, _: &ReshardSpec) -> Result<()> {
        let (proxy, table) = (&self.proxy, self.proxy.table());
        let (temporary, original) = (order.temporary(&table)?, table.sharded(&order.namespace)?);
        let (number, collection, mut record) =
            (number(temporary), collection_of(&order.namespace), temporary.record.clone());
        let rename = move |member: &Rc<Member>| {
            Ok(member.write(Event::Nothing, |data| {
                if data.generations.get(&collection) < Some(&number) {
                    let (documents, copies) = (
                        Rc::make_mut(&mut data.documents),
                        Rc::make_mut(&mut data.temporary_collections).remove(&number),
                    );
                    documents.retain(|id, _| id / KEYS != collection);
                    documents.extend(copies.unwrap_or_default());
                    Rc::make_mut(&mut data.generations).insert(collection, number);
                }
            }))
        };
        let on = |shard| Barrier {
            shard,
            version: table.version,
            namespaces: vec![order.namespace.clone()],
            awaited: Awaited::Commands,
        };
        proxy.fence.pass(&original.shards_with_copy().iter().map(on).collect::<Vec<_>>()).await?;
        let (mut shards, mut sessions) = (original.shards_with_copy(), table.sessions_elsewhere(original));
        shards.extend(temporary.shards_with_copy().iter());
        for shard in shards.iter() {
            proxy.reach("batch", shard).await;
            record.raise_min_cluster_time(shard, proxy.link(shard).run(Concern::Majority, rename).await?);
        }
        for shard in original.shards_with_copy().iter() {
            sessions.push((shard, proxy.sessions_on(shard).await?));
        }
        let finish = |change: &mut Change| {
            change.finish(order.job, raw! {});
            order.replace(change, record, &sessions)
        };
        self.term.commit(finish).await.map(|_| proxy.world.count("reshardings"))
    }
}

impl Leader {
    /// Stands in for the script that drops an abandoned temporary resharding collection.
    pub(super) async fn discard(&self, job: &JobRecord) {
        let temporary = self.proxy.table().collection(&job.scope).cloned();
        if let Some(temporary) = &temporary {
            let number = number(temporary);
            let drop =
                move |data: &mut Data| _ = Rc::make_mut(&mut data.temporary_collections).remove(&number);
            // After a failure, the runner starts the job again.
            let Ok(()) = self.write_on(temporary.chunks.owners(), drop).await else { return };
            self.proxy.world.count("discarded drafts");
        }
        let finish = |change: &mut Change| {
            temporary.inspect(|temporary| change.forget_collection(temporary.record.uuid));
            change.finish(job.id, raw! {});
            Ok(())
        };
        self.term.commit(finish).await.unwrap();
    }

    async fn write_on(
        &self,
        shards: &ShardSet,
        change: impl FnOnce(&mut Data) + Copy + 'static,
    ) -> Result<()> {
        let write = move |member: &Rc<Member>| Ok(member.write(Event::Nothing, change));
        try_join_all(shards.iter().map(|shard| self.proxy.link(shard).run(Concern::Majority, write)))
            .await
            .map(drop)
    }
}

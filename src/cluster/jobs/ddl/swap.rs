//! The last step of resharding: each shard renames the temporary collection over the original.
//!
//! If the old layout is to be kept, a first rename sets the original aside on every shard. That one then decides, and
//! the second only goes on.

use std::sync::Arc;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;

use super::super::collections::indexes;
use super::super::last_writes::save_last_writes;
use super::super::reshard::steps::Reshard;
use super::super::reshard::steps::ReshardStep::Abandon;
use super::rename::{Rename, Renamed, after};
use super::unique::needs_receipts;
use super::{Script, ok};
use crate::cluster::fence::Awaited;
use crate::cluster::hooks::Step;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::index::global_among;
use crate::core::routing::records::{CollectionRecord, RetriesRecord};
use crate::core::routing::{Change, Collection, OrderingEvent, ShardId, zones};
use crate::core::task::{OldLayout, ReshardSpec};
use crate::core::wire::{DocBuf, Timestamp};

impl Script<'_> {
    /// The original has been in a critical section since before the catalog chose the temporary collection.
    pub(super) async fn switch(&self, order: &Reshard, spec: &ReshardSpec) -> Result<()> {
        let (table, to, command) = (self.cluster.table(), self.namespace, raw! { "dropTarget" => true });
        let (temporary, original) = (order.temporary(&table)?, table.sharded(to)?);
        let (primary, keeps) = (table.primary(to.database()), spec.old_layout == OldLayout::Keep);
        let swap = self.swap(temporary, original, primary, &command);
        // From here, each proxy ends the cursors that might read across the swap.
        self.drain(std::slice::from_ref(to), &original.shards_with_copy(), Awaited::Commands).await?;
        let renamed =
            if keeps { set_aside_and_swap(order, original, &swap).await } else { swap.everywhere().await };
        let renamed = match renamed? {
            Ok(renamed) => renamed,
            Err(refusal) => {
                let abandon = Abandon { reply: Some(refusal.to_reply()) };
                return self.leader.commit(|change| order.apply(abandon, change)).await.map(drop);
            }
        };
        let copied = &temporary.record.copied;
        let saves = copied.iter().map(|&(shard, since)| save_last_writes(self.cluster, to, shard, since));
        let (records, _) = tokio::try_join!(self.retirement(original), try_join_all(Vec::from_iter(saves)))?;
        let times = self.mark(Vec::from_iter(swap.shards().iter())).await?;
        let global_indexes =
            global_among(&indexes(&*self.cluster.backend(primary)?, to).await?, &temporary.pattern);
        let unique_ids = self.unique_ids(original, None);
        let has_receipts =
            original.record.has_receipts || needs_receipts(&global_indexes, &temporary.pattern, unique_ids);
        let record =
            CollectionRecord { global_indexes, unique_ids, has_receipts, ..temporary.record.clone() };
        self.leader.hooks.reach(to, Step::Before("end the swap")).await;
        self.finish(ok(), |change| {
            if keeps {
                order.keep_old_layout(change, times_before_swap(temporary, &times))?;
            }
            change.put_ordering_point(to, times, OrderingEvent::Data {});
            let sessions = first_sessions(change, records);
            let zones = spec.zones.clone().unwrap_or_else(|| change.table.zones_of(to).cloned().collect());
            // A zone that was defined for the old key in the meantime is dropped with that key.
            change.put_zones(
                to,
                zones.iter().filter_map(|zone| zones::completed(zone, &temporary.pattern).ok()).collect(),
            );
            order.replace(change, after(record, &renamed), &sessions)
        })
        .await
    }

    /// Fails if the shards would refuse the swap.
    pub(super) async fn check_switch(&self, order: &Reshard) -> Result<()> {
        let (table, command) = (self.cluster.table(), raw! { "dropTarget" => true });
        let (original, primary) = (table.sharded(self.namespace)?, table.primary(self.namespace.database()));
        self.swap(order.temporary(&table)?, original, primary, &command).check().await
    }

    fn swap<'s>(
        &'s self,
        temporary: &'s Arc<Collection>,
        original: &'s Arc<Collection>,
        primary: ShardId,
        command: &'s DocBuf,
    ) -> Rename<'s> {
        Rename {
            script: self,
            from: temporary.namespace(),
            to: self.namespace,
            command: command.doc(),
            source: Some(temporary),
            target: Some(original),
            sharded: temporary,
            primary,
            next: None,
        }
    }

    /// This job has its turn only when the keeper has ended, and gives the operator that job's outcome.
    pub(super) async fn report_undo(&self, keeper: ObjectId) -> Result<()> {
        if self.cluster.table().collection(self.namespace).is_some_and(|own| own.record.made_by == keeper) {
            return self.finish(ok(), |_| Ok(())).await;
        }
        let gone =
            || Error::new(Code::ABORTED, format!("the old layout of {} is no longer kept", self.namespace));
        self.finish(self.cluster.catalog.reply_of(keeper).await?.ok_or_else(gone)?, |_| Ok(())).await
    }
}

/// The inner error is the reason why no shard has renamed anything, or will.
async fn set_aside_and_swap(
    order: &Reshard,
    original: &Arc<Collection>,
    swap: &Rename<'_>,
) -> Result<Result<Vec<Renamed>>> {
    let (to, source) = (&order.old_layout_name(), Some(original));
    let aside =
        Rename { from: swap.to, to, source, target: None, sharded: original, next: Some(swap), ..*swap };
    if let Err(refusal) = aside.everywhere().await? {
        return Ok(Err(refusal));
    }
    // With a target, it would drop the original by its UUID. A paused leader's drop could then land after an undo.
    Rename { target: None, ..*swap }.without_refusal().await.map(Ok)
}

/// For each shard of the new layout, a time before it had the name, since a direct client can write from then on.
/// `later` has times from after the swap, which are upper bounds even on a shard whose clock has been left behind.
fn times_before_swap(temporary: &Collection, later: &[(ShardId, Timestamp)]) -> Vec<(ShardId, Timestamp)> {
    let copied = &temporary.record.copied;
    let earliest = copied.iter().map(|(_, time)| *time).min();
    let before = |&(shard, later): &(ShardId, Timestamp)| {
        let own = copied.iter().find(|(own, _)| *own == shard).map(|(_, time)| *time);
        (shard, own.or(earliest).map_or(later, |time| time.min(later)))
    };
    later.iter().filter(|(shard, _)| temporary.copy_on(*shard).is_some()).map(before).collect()
}

/// Gives the sessions of each shard's first record. Those beyond it are refused their retries, as after a drop.
fn first_sessions(
    change: &mut Change,
    records: Vec<RetriesRecord>,
) -> Vec<(ShardId, Vec<(bson::Uuid, i64)>)> {
    let (mut sessions, mut surplus): (Vec<(ShardId, _)>, _) = (Vec::new(), Vec::new());
    for record in records {
        match sessions.iter().any(|(shard, _)| *shard == record.shard) {
            true => surplus.push(record),
            false => sessions.push((record.shard, record.sessions().collect())),
        }
    }
    change.retire(surplus);
    sessions
}

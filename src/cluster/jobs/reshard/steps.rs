//! What each step of resharding changes in the catalog.

use std::sync::Arc;

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::mover::steps::check_may_move;
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::routing::layout::Layout;
use crate::core::routing::records::{
    CollectionRecord, CriticalSectionRecord, ReshardingState, ShardCopyRecord,
};
use crate::core::routing::{Change, Collection, Edit, Marks, Namespace, ShardId, TEMPORARY_PREFIX, Table};
use crate::core::task::{OldLayout, ReshardSpec, Task};
use crate::core::wire::{DocBuf, Timestamp};

#[derive(Clone, Debug)]
pub struct Reshard {
    pub job: ObjectId,
    pub namespace: Namespace,
}

#[derive(Debug)]
pub enum ReshardStep {
    /// Lists the temporary resharding collection before any shard has it, so that nothing is left behind
    /// unknown.
    ListTemporary {
        pattern: KeyPattern,
        layout: Layout,
        marks: Marks,
    },
    /// Records the shards' copies of the temporary collection, the primary shard's first.
    Place(Vec<(ShardId, Uuid)>),
    /// Ends the critical section, and raises the temporary collection's version, which is the fencing token of
    /// its copy.
    Resume,
    EnterCriticalSection {
        insists: bool,
    },
    /// Chooses the temporary collection over the original. After this the job can't go back.
    Choose,
    /// With a reply the job ends. Without one, it starts again.
    Abandon {
        reply: Option<DocBuf>,
    },
    /// Ends the critical section, and fails the job that asked for an undo. The old layout stays.
    Decline {
        request: ObjectId,
        reply: DocBuf,
    },
}

impl Reshard {
    /// Gives the temporary resharding collection of the present attempt.
    pub fn temporary<'t>(&self, table: &'t Table) -> Result<&'t Arc<Collection>> {
        let is_own = |own: &&Arc<Collection>| {
            own.record.made_by == self.job && own.record.temporary != Some(ReshardingState::Abandoned)
        };
        table.temporary_collections().find(is_own).ok_or_else(|| Error::internal("resharding has no draft"))
    }

    /// Whether the shards have the temporary resharding collection, and so perhaps a checkpoint of its copy.
    pub fn is_placed(&self, table: &Table) -> bool {
        self.temporary(table).is_ok_and(|temporary| !temporary.record.shard_copies.is_empty())
    }

    pub fn is_chosen(&self, table: &Table) -> bool {
        self.temporary(table)
            .is_ok_and(|temporary| temporary.record.temporary == Some(ReshardingState::Chosen))
    }

    /// The name under which this job sets the original aside, if it keeps the old layout.
    pub fn old_layout_name(&self) -> Namespace {
        Namespace::new(self.namespace.database(), &format!("{TEMPORARY_PREFIX}old.{}", self.job))
    }

    pub fn is_in_critical_section(&self, table: &Table) -> bool {
        table.critical_sections.iter().any(|section| section.record.job == self.job)
    }

    /// The collection, if it is still one to reshard.
    pub fn original<'t>(&self, table: &'t Table) -> Result<&'t Arc<Collection>> {
        let original =
            table.collection(&self.namespace).filter(|own| !own.record.unsplittable).ok_or_else(|| {
                let cause = format!("{} is not sharded; run shardCollection on it instead", self.namespace);
                Error::new(Code::NAMESPACE_NOT_FOUND, cause)
            })?;
        check_may_move(original).and(Ok(original))
    }

    pub fn apply(&self, step: ReshardStep, change: &mut Change) -> Result<()> {
        let table = change.table;
        match step {
            ReshardStep::ListTemporary { pattern, layout, marks } => {
                layout.iter().try_for_each(|(_, shard)| table.check_open(*shard))?;
                // No name is used twice, so a paused leader can't harm a later attempt.
                let name = format!("{TEMPORARY_PREFIX}draft.{}.{}", self.job, change.version);
                let name = Namespace::new(self.namespace.database(), &name);
                let record = CollectionRecord {
                    temporary: Some(ReshardingState::Filling),
                    default_collation: self.original(table)?.record.default_collation.clone(),
                    ..CollectionRecord::new(name, pattern.doc().to_buf(), change.stamp(), self.job)
                };
                change.lay_out(record, &pattern, &layout, marks);
                change.log(
                    "reshardCollection.start",
                    self.namespace.as_str(),
                    raw! { "key" => pattern.doc() },
                );
                change.start(self.job);
            }
            ReshardStep::Place(shard_copies) => {
                let shard_copies = shard_copies
                    .into_iter()
                    .map(|(shard, uuid)| ShardCopyRecord { shard, uuid, min_cluster_time: None })
                    .collect();
                change.put_collection(CollectionRecord {
                    shard_copies,
                    ..self.temporary(table)?.record.clone()
                });
            }
            ReshardStep::Resume => {
                self.mark(change, ReshardingState::Filling)?;
                change.release(self.job);
            }
            ReshardStep::EnterCriticalSection { insists } => {
                change.put_critical_section(CriticalSectionRecord {
                    job: self.job,
                    scope: self.namespace.clone(),
                    range: None,
                    insists,
                });
            }
            ReshardStep::Choose => self.choose(change, Vec::new())?,
            ReshardStep::Abandon { reply } => self.abandon(change, reply),
            ReshardStep::Decline { request, reply } => {
                change.release(self.job);
                change.finish(request, reply);
            }
        }
        Ok(())
    }

    /// `copied` has the time of the last marker on each of the original's shards.
    pub fn choose(&self, change: &mut Change, copied: Vec<(ShardId, Timestamp)>) -> Result<()> {
        if !self.is_in_critical_section(change.table) {
            return Err(Error::internal("a collection that isn't on hold can't be replaced"));
        }
        let temporary = self.original(change.table).and(self.temporary(change.table))?.record.clone();
        change.put_collection(CollectionRecord {
            temporary: Some(ReshardingState::Chosen),
            copied,
            ..temporary
        });
        Ok(())
    }

    pub fn abandon(&self, change: &mut Change, reply: Option<DocBuf>) {
        // The job may not have got as far as a temporary resharding collection.
        let _ = self.mark(change, ReshardingState::Abandoned);
        let Some(reply) = reply else { return change.release(self.job) };
        change.log(
            "reshardCollection.error",
            self.namespace.as_str(),
            raw! { "errmsg" => reply.doc().get("errmsg") },
        );
        change.finish(self.job, reply);
    }

    /// Call this once every shard has put the temporary resharding collection in the original's place. `record`
    /// is that collection's, with the minimum cluster times of the swap, and `sessions` are those of the
    /// original's shards.
    pub fn replace(
        &self,
        change: &mut Change,
        record: CollectionRecord,
        sessions: &[(ShardId, Vec<(Uuid, i64)>)],
    ) -> Result<()> {
        let old = &change.table.sharded(&self.namespace)?.record;
        change.forget_collection(old.uuid);
        sessions.iter().for_each(|(shard, sessions)| change.put_retries(record.uuid, *shard, sessions));
        change.log(
            "reshardCollection.end",
            self.namespace.as_str(),
            raw! { "oldKey" => &old.key, "key" => &record.key },
        );
        let record = CollectionRecord { temporary: None, old_layout_of: None, copied: Vec::new(), ..record }
            .with_settings_of(old);
        change.rename_collection(record, &self.namespace);
        Ok(())
    }

    /// Call this with [`Reshard::replace`], once every shard has set the original aside. It lists the original as
    /// the temporary collection of a new job, which follows each of the new layout's shards from its time in `copied`.
    pub fn keep_old_layout(&self, change: &mut Change, copied: Vec<(ShardId, Timestamp)>) -> Result<()> {
        let (table, keeper) = (change.table, ObjectId::new());
        let old = table.sharded(&self.namespace)?;
        let record = CollectionRecord {
            temporary: Some(ReshardingState::Filling),
            old_layout_of: Some(self.namespace.clone()),
            copied,
            unique: old.record.unique,
            default_collation: old.record.default_collation.clone(),
            shard_copies: old.record.shard_copies.clone(),
            ..CollectionRecord::new(self.old_layout_name(), old.record.key.clone(), change.stamp(), keeper)
        };
        for chunk in old.chunks.all() {
            change.put_chunk(&record, ObjectId::new(), old.bounds(&chunk.range), chunk.shard, chunk.marks);
        }
        change.put_collection(record);
        let task = Task::Reshard(ReshardSpec {
            key: old.record.key.clone(),
            chunks: None,
            zones: Some(table.zones_of(&self.namespace).cloned().collect()),
            shards: Vec::new(),
            ranges: Vec::new(),
            old_layout: OldLayout::Follow,
        });
        let task = bson::serialize_to_raw_document_buf(&task)?.into();
        change.edits.push(Edit::Successor { job: keeper, scope: self.namespace.clone(), task });
        Ok(())
    }

    /// Ends the job that keeps an old layout, which the leader then drops.
    pub fn release_old_layout(&self, change: &mut Change) {
        // A recovery may have abandoned it already.
        let _ = self.mark(change, ReshardingState::Abandoned);
        change.log("reshardCollection.release", self.namespace.as_str(), raw! {});
        let cause = format!("the old layout of {} was released, so it keeps its key", self.namespace);
        change.finish(self.job, Error::new(Code::ABORTED, cause).to_reply());
    }

    fn mark(&self, change: &mut Change, state: ReshardingState) -> Result<()> {
        change.put_collection(CollectionRecord {
            temporary: Some(state),
            ..self.temporary(change.table)?.record.clone()
        });
        Ok(())
    }
}

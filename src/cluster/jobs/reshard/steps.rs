//! What each step of resharding changes in the catalog.

use std::sync::Arc;

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::mover::steps::check_may_move;
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::routing::layout::Layout;
use crate::core::routing::records::{CollectionRecord, DraftState, HoldRecord, HomeRecord};
use crate::core::routing::{Change, Collection, Marks, Namespace, ShardId, TEMPORARY_PREFIX, Table};
use crate::core::wire::{DocBuf, Timestamp};

#[derive(Clone, Debug)]
pub struct Reshard {
    pub job: ObjectId,
    pub namespace: Namespace,
}

#[derive(Debug)]
pub enum Step {
    /// Lists the draft before any shard has it, so that nothing is left behind unknown.
    Draft {
        pattern: KeyPattern,
        layout: Layout,
        marks: Marks,
    },
    /// Its collections on the shards, the primary shard's first.
    Place(Vec<(ShardId, Uuid)>),
    /// Releases the hold, and raises the draft's version, which is the token of its copy.
    Resume,
    Hold {
        insists: bool,
    },
    /// From here the job only goes on.
    Choose,
    /// With a reply the job ends; without, it starts again.
    Abandon {
        reply: Option<DocBuf>,
    },
}

impl Reshard {
    /// The draft of the present attempt.
    pub fn draft<'t>(&self, table: &'t Table) -> Result<&'t Arc<Collection>> {
        let is_own = |own: &&Arc<Collection>| {
            own.record.made_by == self.job && own.record.draft != Some(DraftState::Abandoned)
        };
        table.drafts().find(is_own).ok_or_else(|| Error::internal("resharding has no draft"))
    }

    /// Whether the shards have the draft, and so perhaps a checkpoint of its copy.
    pub fn is_placed(&self, table: &Table) -> bool {
        self.draft(table).is_ok_and(|draft| !draft.record.homes.is_empty())
    }

    pub fn is_holding(&self, table: &Table) -> bool {
        table.holds.iter().any(|hold| hold.record.job == self.job)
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

    pub fn apply(&self, step: Step, change: &mut Change) -> Result<()> {
        let table = change.table;
        match step {
            Step::Draft { pattern, layout, marks } => {
                layout.iter().try_for_each(|(_, shard)| table.check_open(*shard))?;
                // No name is used twice, so a paused leader can't harm a later attempt.
                let name = format!("{TEMPORARY_PREFIX}draft.{}.{}", self.job, change.version);
                let name = Namespace::new(self.namespace.database(), &name);
                let record = CollectionRecord {
                    draft: Some(DraftState::Filling),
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
            Step::Place(homes) => {
                let homes =
                    homes.into_iter().map(|(shard, uuid)| HomeRecord { shard, uuid, floor: None }).collect();
                change.put_collection(CollectionRecord { homes, ..self.draft(table)?.record.clone() });
            }
            Step::Resume => {
                self.mark(change, DraftState::Filling)?;
                change.release(self.job);
            }
            Step::Hold { insists } => {
                change.put_hold(HoldRecord {
                    job: self.job,
                    scope: self.namespace.clone(),
                    range: None,
                    insists,
                });
            }
            Step::Choose => self.choose(change, Vec::new())?,
            Step::Abandon { reply } => self.abandon(change, reply),
        }
        Ok(())
    }

    /// `copied` has the time of the last marker on each of the original's shards.
    pub fn choose(&self, change: &mut Change, copied: Vec<(ShardId, Timestamp)>) -> Result<()> {
        if !self.is_holding(change.table) {
            return Err(Error::internal("a collection that isn't on hold can't be replaced"));
        }
        let draft = self.original(change.table).and(self.draft(change.table))?.record.clone();
        change.put_collection(CollectionRecord { draft: Some(DraftState::Chosen), copied, ..draft });
        Ok(())
    }

    pub fn abandon(&self, change: &mut Change, reply: Option<DocBuf>) {
        // It may not have got as far as a draft.
        let _ = self.mark(change, DraftState::Abandoned);
        let Some(reply) = reply else { return change.release(self.job) };
        change.log(
            "reshardCollection.error",
            self.namespace.as_str(),
            raw! { "errmsg" => reply.doc().get("errmsg") },
        );
        change.finish(self.job, reply);
    }

    /// Once every shard has put the draft in the original's place. `record` is the draft's, with the
    /// floors of that, and `sessions` are those of the original's shards.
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
        let record = CollectionRecord {
            draft: None,
            copied: Vec::new(),
            no_balance: old.no_balance,
            allow_direct_clients: old.allow_direct_clients,
            balance_by_load: old.balance_by_load,
            permit_migrations: old.permit_migrations,
            max_chunk_size_bytes: old.max_chunk_size_bytes,
            enable_auto_merge: old.enable_auto_merge,
            ..record
        };
        change.rename_collection(record, &self.namespace);
        Ok(())
    }

    fn mark(&self, change: &mut Change, state: DraftState) -> Result<()> {
        change.put_collection(CollectionRecord {
            draft: Some(state),
            ..self.draft(change.table)?.record.clone()
        });
        Ok(())
    }
}

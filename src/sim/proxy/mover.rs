//! Prepares the modelled shards of a move, and stands in for the script that gathers a collection.

use std::rc::Rc;

use bson::Uuid;

use super::leader::Leader;
use crate::cluster::catalog::JobRecord;
use crate::cluster::jobs::mover::steps::{Move, abandon_copies};
use crate::cluster::jobs::mover::{self, MoveAccess};
use crate::cluster::jobs::next_part;
use crate::cluster::jobs::signals::Signals;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::routing::{Change, Collection, ShardId};
use crate::core::wire::Timestamp;
use crate::sim::model::{Concern, Member, collection_of, ids_of};

impl MoveAccess for Leader {
    async fn check_donor(&self, _: &Collection, _: ShardId) -> Result<()> {
        Ok(())
    }

    async fn prepare_recipient(
        &self,
        order: &Move,
        collection: &Collection,
        _: ShardId,
        to: ShardId,
    ) -> Result<(ShardId, Uuid, Timestamp)> {
        let (time, mut ranges) = (self.proxy.latest_time(to).await?, Vec::new());
        for (bounds, _) in order.spec.ranges().filter(|(_, shard)| *shard == to) {
            ranges.push(ids_of(collection_of(&order.namespace), &bounds.range(&collection.pattern)?));
        }
        let find = |member: &Rc<Member>| {
            Ok(ranges.into_iter().find_map(|ids| member.latest().data.documents_in(ids).next()))
        };
        match self.proxy.link(to).run(Concern::Local, find).await? {
            None => Ok((to, Uuid::from_bytes([to.0 as u8; 16]), time)),
            Some((id, _)) => {
                Err(Error::new(Code::OPERATION_FAILED, format!("the recipient already has {id}")))
            }
        }
    }

    fn count_move(&self, has_succeeded: bool) {
        self.proxy.world.count(if has_succeeded { "moves" } else { "failed moves" });
    }
}

impl Leader {
    /// Runs the moves by which collections and databases are unsharded or moved, and none of the DDL around them.
    pub(super) async fn gather(&self, job: &JobRecord, to: ShardId, signals: &Signals) {
        let resume = |change: &mut Change| {
            change.release(job.id);
            change.start(job.id);
            Ok(())
        };
        self.term.commit(resume).await.unwrap();
        loop {
            let Some((_, spec)) = next_part(self.proxy.table().sharded(&job.scope).unwrap(), |_| to) else {
                self.proxy.world.count("gathered collections");
                break;
            };
            let order = Move { job: job.id, namespace: job.scope.clone(), spec, is_part: true };
            if !matches!(mover::run(self, order, signals).await.map(succeeded), Some(Ok(_))) {
                break;
            }
        }
        let finish = |change: &mut Change| {
            abandon_copies(change, job.id);
            change.finish(job.id, raw! {});
            Ok(())
        };
        self.term.commit(finish).await.unwrap();
    }
}

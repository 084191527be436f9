//! Which jobs can't run side by side.

use super::ddl::builds;
use crate::cluster::catalog::JobRecord;
use crate::core::routing::{Namespace, ShardSet, Table};
use crate::core::task::Task;
use crate::core::wire::DocBuf;

/// What a job needs for itself.
#[derive(Default)]
pub struct Claim {
    scopes: Vec<Namespace>,
    /// A move needs its collection only on these shards.
    shards: Option<ShardSet>,
    /// An index command needs only its own indexes.
    indexes: Option<DocBuf>,
    is_keeper: bool,
    /// It changes nothing of a collection that is sharded already, and so can run beside a keeper of its old layout.
    only_declares: bool,
    pub rank: Rank,
}

/// A job goes before those of a later rank, and asks them to make way.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    #[default]
    Ddl,
    UsersMove,
    BalancersMove,
}

impl Rank {
    pub fn of(task: &Task) -> Rank {
        match task {
            Task::Move(spec) if spec.is_by_balancer => Rank::BalancersMove,
            Task::Move(_) => Rank::UsersMove,
            _ => Rank::Ddl,
        }
    }
}

impl Claim {
    pub fn of(job: &JobRecord, table: &Table) -> Claim {
        let mut scopes = vec![job.scope.clone()];
        match &job.task {
            // A job that is cancelled in the queue needn't wait for its turn.
            _ if job.cancelled && !job.started => scopes.clear(),
            Task::Rename { to, .. } => scopes.push(to.clone()),
            Task::Move(_) | Task::Split { .. } | Task::Rechunk { .. } => {
                scopes = table.group_names(&job.scope)
            }
            Task::Colocate { with: Some(model) } => scopes.extend(table.group_names(model)),
            // They read the database's views into the catalog.
            Task::Shard(_) | Task::View { .. } | Task::Gather { is_sharded: false, .. } => {
                scopes.push(job.scope.views())
            }
            Task::RemoveShard { shard } => {
                let all = table.collections().chain(table.temporary_collections());
                scopes.extend(
                    all.filter(|own| own.copy_on(*shard).is_some()).map(|own| own.namespace().clone()),
                );
            }
            _ => {}
        }
        Claim {
            scopes,
            shards: shards_of_move(job, table),
            indexes: builds::index_command(job, table),
            is_keeper: job.task.is_keeper(),
            only_declares: matches!(job.task, Task::Shard(_) | Task::PlaceDatabase { .. }),
            rank: Rank::of(&job.task),
        }
    }

    pub fn scopes(&self) -> &[Namespace] {
        &self.scopes
    }

    pub fn clashes(&self, other: &Claim) -> bool {
        let are_apart = self.shards.as_ref().zip(other.shards.as_ref());
        let are_apart = are_apart.is_some_and(|(own, other)| !own.iter().any(|shard| other.contains(shard)));
        let commands = self.indexes.as_ref().zip(other.indexes.as_ref());
        let are_apart =
            are_apart || commands.is_some_and(|(own, other)| builds::are_apart(own.doc(), other.doc()));
        let are_apart =
            are_apart || (self.is_keeper && other.only_declares) || (other.is_keeper && self.only_declares);
        !are_apart && self.scopes.iter().any(|own| other.scopes.iter().any(|other| own.overlaps(other)))
    }
}

/// The donor and the recipients. Only a job that has the donor can take a chunk from it.
pub fn shards_of_move(job: &JobRecord, table: &Table) -> Option<ShardSet> {
    let (Task::Move(spec), collection) = (&job.task, table.collection(&job.scope)?) else { return None };
    let donor = collection.chunks.owner(&spec.bounds.range(&collection.pattern).ok()?.min);
    Some(spec.recipients().iter().chain([donor]).collect())
}

//! The sharding commands. They check what they can at once, and leave the changes to jobs.

mod address;
mod advice;
mod balancing;
mod chunks;
mod collections;
mod colocation;
mod direct;
mod fields;
mod jobs;
mod moves;
mod old_layout;
mod placement;
mod preview;
mod reports;
mod request;
mod reshard;
mod restore_point;
mod saved;
mod shards;
mod waits;

use std::sync::Arc;

pub use reports::rows;
use request::Request;

use crate::cluster::auth::User;
use crate::cluster::context::Cluster;
use crate::core::command::{Command, CommandId as Id};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::task::Task;
use crate::core::wire::DocBuf;
use crate::insight::{check, outage};

/// Runs a sharding command that has been authorized. `repairCluster` inserts its documents through `client`.
pub async fn run(
    cluster: &Arc<Cluster>,
    command: &Command<'_>,
    user: Option<&Arc<User>>,
    client: Option<&dyn check::Client>,
) -> Result<DocBuf> {
    if command.database != "admin" && !command.spec().allows_any_database {
        let message = format!("{} may only be run against the admin database", command.name);
        return Err(Error::new(Code::UNAUTHORIZED, message));
    }
    match command.id {
        Id::CheckMetadataConsistency => return check::metadata::run(cluster, command).await,
        Id::CheckCluster => return check::run(cluster, command, None).await,
        Id::RepairCluster => return check::run(cluster, command, client).await,
        Id::ListDirectClients => return direct::list(cluster).await,
        Id::DiagnoseCluster => return advice::diagnose(cluster).await,
        Id::ListMoves => return jobs::list_moves(cluster, user.map(Arc::as_ref)).await,
        Id::ClusterStatus if command.body.flag("commitsOnly") => {
            return Ok(reports::commits_in_doubt(cluster));
        }
        Id::ClusterStatus if command.body.flag("allowPartialResults") => {
            let loaded = outage::reload(cluster).await;
            let request = Request { cluster, command, body: command.body, table: cluster.table() };
            request.check_dry_run()?;
            return request.partial_status(loaded).await;
        }
        _ => {}
    }
    // The table is reloaded, so that the command sees a change that another proxy has just reported done.
    let request = Request { cluster, command, body: command.body, table: cluster.reload().await? };
    request.check_dry_run()?;
    colocation::authorize(command, user.map(Arc::as_ref))?;
    match command.id {
        Id::AddShard => request.add_shard().await,
        Id::ListShards => Ok(request.list_shards()),
        Id::RemoveShard => request.remove_shard().await,
        Id::StartShardDraining => request.set_draining(true).await,
        Id::StopShardDraining => request.set_draining(false).await,
        Id::ShardDrainingStatus => request.draining_status().await,
        Id::CommitShardRemoval => request.commit_removal().await,
        Id::MoveCatalog => request.move_catalog().await,
        Id::AddShardToZone => request.set_zone(true).await,
        Id::RemoveShardFromZone => request.set_zone(false).await,
        Id::UpdateZoneKeyRange => request.set_zone_range().await,
        Id::EnableSharding => request.enable_sharding().await,
        Id::ShardCollection => request.shard_collection().await,
        Id::RefineCollectionShardKey => request.refine().await,
        Id::ReshardCollection => request.reshard().await,
        Id::UndoReshardCollection => request.undo_reshard().await,
        Id::ReleaseOldLayout => request.release_old_layout().await,
        Id::UnshardCollection => request.unshard().await,
        Id::MoveCollection => request.move_collection().await,
        Id::MovePrimary => request.move_primary().await,
        Id::AbortReshardCollection | Id::AbortUnshardCollection | Id::AbortMoveCollection => {
            request.abort().await
        }
        Id::CommitReshardCollection => request.rewrite().await.and(Ok(ok())),
        // There is nothing to do, since the leader drops an abandoned temporary resharding collection.
        Id::CleanupReshardCollection => request.namespace().and(Ok(ok())),
        Id::Split => request.split().await,
        Id::SplitVector => request.split_vector().await,
        Id::MergeChunks => request.merge().await,
        Id::MergeAllChunksOnShard => request.merge_on_shard().await,
        Id::ClearJumboFlag => request.clear_jumbo().await,
        Id::MoveChunk => request.move_chunk().await,
        Id::MoveRange => request.move_range().await,
        Id::CleanupOrphaned => request.await_orphans().await,
        Id::CancelMove => request.cancel_move().await,
        Id::KillOp => request.kill_job().await,
        Id::ResumeDelete => request.resume_delete().await,
        Id::ListSavedDocuments => request.list_saved().await,
        Id::DiscardSavedDocuments => request.discard_saved().await,
        Id::BalancerStart => request.start_balancer().await,
        Id::BalancerStop => request.stop_balancer().await,
        Id::BalancerStatus => request.balancer_status().await,
        Id::BalancerCollectionStatus => request.compliance().await,
        Id::ConfigureCollectionBalancing => request.configure_balancing().await,
        Id::SetAllowMigrations => request.allow_migrations().await,
        Id::SetColocation => request.set_colocation().await,
        Id::SetUniqueIds => request.set_unique_ids().await,
        Id::SetAllowDirectClients => request.allow_direct_clients().await,
        Id::Update => request.set_no_balance().await,
        Id::AdviseShardKey => request.advise().await,
        Id::ClusterStatus => request.cluster_status().await,
        Id::PickSnapshotTime => request.pick_snapshot_time().await,
        Id::CreateRestorePoint => request.create_restore_point().await,
        Id::FlushRouterConfig => Ok(raw! { "flushed" => true, "ok" => 1.0 }),
        _ => Err(Error::new(Code::COMMAND_NOT_FOUND, format!("no such command: '{}'", command.name))),
    }
}

/// Runs a job, and returns its reply only once this proxy has loaded the routing that the job left.
pub async fn run_job(cluster: &Arc<Cluster>, scope: Namespace, task: Task) -> Result<DocBuf> {
    cluster.check_catalog()?;
    let reply = cluster.catalog.run_job(scope, task).await?;
    cluster.reload().await.and(Ok(reply))
}

fn ok() -> DocBuf {
    raw! { "ok" => 1.0 }
}

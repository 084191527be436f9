//! The sharding commands. They check what they can at once, and leave the changes to jobs.

mod address;
mod advice;
mod balancing;
mod chunks;
mod collections;
mod direct;
mod fields;
mod jobs;
mod moves;
mod placement;
mod preview;
mod reports;
mod request;
mod reshard;
mod saved;
mod shards;
mod waits;

use std::sync::Arc;

pub use reports::rows;
use request::Request;

use crate::cluster::auth::User;
use crate::cluster::context::Cluster;
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::task::Task;
use crate::core::wire::DocBuf;
use crate::insight::check;

/// A repair inserts as `client`.
pub async fn run(
    cluster: &Arc<Cluster>,
    command: &Command<'_>,
    user: Option<&Arc<User>>,
    client: Option<&dyn check::Client>,
) -> Result<DocBuf> {
    match command.name {
        "update" | "splitVector" => {}
        "checkMetadataConsistency" => return crate::insight::check::metadata::run(cluster, command).await,
        _ if command.database != "admin" => {
            return Err(Error::new(
                Code::UNAUTHORIZED,
                format!("{} may only be run against the admin database", command.name),
            ));
        }
        "checkCluster" => return check::run(cluster, command, None).await,
        "repairCluster" => return check::run(cluster, command, client).await,
        "listDirectClients" => return direct::list(cluster).await,
        "diagnoseCluster" => return advice::diagnose(cluster).await,
        "listMoves" => return jobs::list_moves(cluster, user.map(Arc::as_ref)).await,
        _ => {}
    }
    // What another proxy has just reported done must be seen here.
    let request = Request { cluster, command, body: command.body, table: cluster.reload().await? };
    request.check_dry_run()?;
    match command.name {
        "addShard" | "addshard" => request.add_shard().await,
        "listShards" | "listshards" => Ok(request.list_shards()),
        "removeShard" | "removeshard" => request.remove_shard().await,
        "startShardDraining" => request.set_draining(true).await,
        "stopShardDraining" => request.set_draining(false).await,
        "shardDrainingStatus" => request.draining_status().await,
        "commitShardRemoval" => request.commit_removal().await,
        "addShardToZone" => request.set_zone(true).await,
        "removeShardFromZone" => request.set_zone(false).await,
        "updateZoneKeyRange" => request.set_zone_range().await,
        "enableSharding" | "enablesharding" => request.enable_sharding().await,
        "shardCollection" | "shardcollection" => request.shard_collection().await,
        "refineCollectionShardKey" => request.refine().await,
        "reshardCollection" => request.reshard().await,
        "unshardCollection" => request.unshard().await,
        "moveCollection" => request.move_collection().await,
        "movePrimary" | "moveprimary" => request.move_primary().await,
        "abortReshardCollection" | "abortUnshardCollection" | "abortMoveCollection" => request.abort().await,
        "commitReshardCollection" => request.rewrite().await.and(Ok(ok())),
        // The leader drops what an attempt has left.
        "cleanupReshardCollection" => request.namespace().and(Ok(ok())),
        "split" => request.split().await,
        "splitVector" => request.split_vector().await,
        "mergeChunks" => request.merge().await,
        "mergeAllChunksOnShard" => request.merge_on_shard().await,
        "clearJumboFlag" => request.clear_jumbo().await,
        "moveChunk" | "movechunk" => request.move_chunk().await,
        "moveRange" => request.move_range().await,
        "cleanupOrphaned" => request.await_orphans().await,
        "cancelMove" => request.cancel_move().await,
        "killOp" => request.kill_job().await,
        "resumeDelete" => request.resume_delete().await,
        "listSavedDocuments" => request.list_saved().await,
        "discardSavedDocuments" => request.discard_saved().await,
        "balancerStart" => request.start_balancer().await,
        "balancerStop" => request.stop_balancer().await,
        "balancerStatus" => request.balancer_status().await,
        "balancerCollectionStatus" => request.compliance().await,
        "configureCollectionBalancing" => request.configure_balancing().await,
        "setAllowMigrations" => request.allow_migrations().await,
        "setAllowDirectClients" => request.allow_direct_clients().await,
        "update" => request.set_no_balance().await,
        "adviseShardKey" => request.advise().await,
        "clusterStatus" => request.cluster_status().await,
        "flushRouterConfig" | "flushrouterconfig" => Ok(raw! { "flushed" => true, "ok" => 1.0 }),
        name => Err(Error::new(Code::COMMAND_NOT_FOUND, format!("no such command: '{name}'"))),
    }
}

/// The job's reply, once this proxy routes by what the job did.
pub async fn run_job(cluster: &Arc<Cluster>, scope: Namespace, task: Task) -> Result<DocBuf> {
    cluster.check_catalog()?;
    let reply = cluster.catalog.run_job(scope, task).await?;
    cluster.reload().await.and(Ok(reply))
}

fn ok() -> DocBuf {
    raw! { "ok" => 1.0 }
}

//! `listMoves`, `cancelMove` and `resumeDelete`.

use std::sync::Arc;

use bson::oid::ObjectId;

use super::run_job;
use crate::catalog::{JobRecord, Task};
use crate::command::Command;
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::routing::{Collection, Table};
use crate::wire::{DocBuf, List, kind};

/// The moves that haven't ended, and the copies that are yet to be deleted.
pub async fn list(fence: &Arc<Fence>) -> Result<DocBuf> {
    let jobs = fence.catalog.unfinished_jobs().await?;
    // After the jobs, so that a move which flips in between shows as its delete.
    let table = fence.reload().await?;
    let mut moves: List = jobs.iter().filter_map(|job| describe(job, &table)).collect();
    let mut collections: Vec<_> = table.collections().collect();
    collections.sort_by_key(|collection| collection.namespace());
    for collection in collections {
        for leftover in collection.record.foreign.iter().filter(|foreign| foreign.job.is_none()) {
            moves.push(raw! {
                "id" => leftover.id, "ns" => collection.namespace().as_str(),
                "min" => &leftover.bounds.min, "max" => &leftover.bounds.max,
                "from" => table.shard_name(leftover.shard),
                "state" => if leftover.problem.is_some() { "blocked" } else { "deleting" },
                "cancelled" => false, "problem" => &leftover.problem,
            });
        }
    }
    Ok(raw! { "moves" => moves, "ok" => 1.0 })
}

fn describe(job: &JobRecord, table: &Table) -> Option<DocBuf> {
    let Task::Move(spec) = &job.task else { return None };
    let owner = table.collection(&job.scope).and_then(|collection| {
        Some(collection.chunks.owner(&spec.bounds.range(&collection.pattern).ok()?.min))
    });
    let state = match job.started {
        _ if table.holds.iter().any(|hold| hold.record.job == job.id) => "holding",
        true => "copying",
        false => "queued",
    };
    Some(raw! {
        "id" => job.id, "ns" => job.scope.as_str(), "min" => &spec.bounds.min, "max" => &spec.bounds.max,
        "from" => owner.map(|owner| table.shard_name(owner)), "to" => table.shard_name(spec.to),
        "state" => state, "cancelled" => job.cancelled,
    })
}

/// Replies when the move has ended. It may have flipped, or failed, before the leader heard of this.
pub async fn cancel(fence: &Fence, command: &Command<'_>) -> Result<DocBuf> {
    let id = id(command)?;
    let reply = fence.catalog.cancel_move(id).await?.ok_or_else(|| {
        Error::new(
            Code::BAD_VALUE,
            format!("there is no move {id}, or it has flipped; take the id of a queued or running one from listMoves"),
        )
    })?;
    Ok(raw! { "cancelled" => reply.doc().int("code") == Some(Code::INTERRUPTED.0.into()), "ok" => 1.0 })
}

pub async fn resume_delete(fence: &Arc<Fence>, command: &Command<'_>, table: &Table) -> Result<DocBuf> {
    let id = id(command)?;
    let blocked = |collection: &Arc<Collection>| {
        let leftover =
            collection.record.foreign.iter().find(|left| left.id == id && left.problem.is_some())?;
        Some((collection.namespace().clone(), leftover.shard))
    };
    let (namespace, shard) = table.collections().find_map(blocked).ok_or_else(|| {
        Error::new(
            Code::BAD_VALUE,
            format!("there is no blocked delete {id}; take the id of one from listMoves"),
        )
    })?;
    let accepted = fence.backend(shard)?.latest_time().await?;
    run_job(fence, namespace, Task::ResumeDelete { range: id, accepted }).await
}

fn id(command: &Command) -> Result<ObjectId> {
    let bytes = command.subject.bytes.try_into().ok().filter(|_| command.subject.kind == kind::OBJECT_ID);
    bytes.map(ObjectId::from_bytes).ok_or_else(|| {
        Error::new(Code::TYPE_MISMATCH, format!("{} takes an ObjectId, as listMoves gives it", command.name))
    })
}

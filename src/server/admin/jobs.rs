//! Lists and stops the jobs and deletes that are under way.

use std::sync::Arc;

use bson::oid::ObjectId;

use super::waits::Namer;
use super::{Request, ok};
use crate::cluster::auth::User;
use crate::cluster::catalog::{JobRecord, Queue, UnreadableJob};
use crate::cluster::context::Cluster;
use crate::cluster::context::waits::{incoming, old_copies};
use crate::cluster::jobs::direct;
use crate::cluster::jobs::reshard::old_layout::{in_the_way, ways_out};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::JOB_OPERATION;
use crate::core::routing::{Collection, Namespace, Table};
use crate::core::task::{MoveSpec, Task};
use crate::core::wire::{DocBuf, List, kind};

const DIRECT_CLIENTS: &str = "clients that use the collection directly, which `shardgate status` names";
const OLDER_WORK: &str = "cursors, transactions or commands from before the move";

/// The moves that haven't ended, and the copies that are yet to be deleted.
pub async fn list_moves(cluster: &Arc<Cluster>, user: Option<&User>) -> Result<DocBuf> {
    let Queue { jobs, unreadable } = cluster.catalog.queue().await?;
    // Load the routing after the jobs, so that a move which commits in between shows as its range deletion.
    let table = cluster.reload().await?;
    let mut namer = Namer::new(cluster, &table, user).await?;
    let mut moves: List = jobs.iter().filter_map(|job| describe_with_wait(job, &table, &mut namer)).collect();
    moves.extend(unreadable.iter().map(describe_unreadable));
    let mut collections: Vec<_> = table.eventful().collect();
    collections.sort_by_key(|collection| collection.namespace());
    for collection in collections {
        for range in collection.orphaned.iter().filter(|orphaned| orphaned.record.job.is_none()) {
            let (due_range, held_up_by) = (&range.record, namer.held_up_by(&[(collection, range)]));
            moves.push(raw! {
                "id" => due_range.id, "ns" => collection.namespace().as_str(),
                "min" => &due_range.bounds.min, "max" => &due_range.bounds.max,
                "from" => table.shard_name(due_range.shard),
                "state" => if due_range.problem.is_some() { "blocked" } else { "deleting" },
                "cancelled" => false, "problem" => &due_range.problem,
                "waitsFor" => held_up_by.as_ref().map(|_| OLDER_WORK), "heldUpBy" => held_up_by,
            });
        }
    }
    Ok(raw! { "moves" => moves, "ok" => 1.0 })
}

/// A larger job, such as `moveCollection`, has a row only while one of its moves waits.
fn describe_with_wait(job: &JobRecord, table: &Table, namer: &mut Namer) -> Option<DocBuf> {
    let (row, incoming) = (describe(job, table), incoming(job, table));
    if let Some(row) = row.as_ref().filter(|_| direct::is_used(table, &job.scope)) {
        return Some(row.doc().with("state", "waiting").doc().with("waitsFor", DIRECT_CLIENTS));
    }
    if let (Some((collection, first)), Some(held_up_by)) = (incoming.first(), namer.held_up_by(&incoming)) {
        let row = row.unwrap_or_else(|| {
            raw! {
                "id" => job.id, "ns" => collection.namespace().as_str(),
                "min" => &first.record.bounds.min, "max" => &first.record.bounds.max,
                "from" => table.shard_name(collection.chunks.owner(&first.range.min)),
                "to" => table.shard_name(first.record.shard), "cancelled" => job.cancelled,
            }
        });
        let mut row = row.doc().without(&["state"]);
        return Some(
            row.put("state", "waiting").put("waitsFor", OLDER_WORK).put("heldUpBy", held_up_by).finish(),
        );
    }
    let copies = old_copies(job, table);
    let Some((_, old)) = copies.first() else { return row };
    let delete =
        format!("the delete {} of an old copy on {}", old.record.id, table.shard_name(old.record.shard));
    Some(row?.into_builder().put("waitsFor", delete).put("heldUpBy", namer.held_up_by(&copies)).finish())
}

fn describe_unreadable(job: &UnreadableJob) -> DocBuf {
    raw! {
        "id" => job.id, "ns" => job.scope.as_ref().map_or("", Namespace::as_str), "min" => raw! {}, "max" => raw! {},
        "state" => "unreadable", "cancelled" => job.cancelled, "problem" => &job.problem,
    }
}

fn unreadable_operation(job: &UnreadableJob) -> DocBuf {
    raw! {
        "type" => "op", "shard" => "config", "opid" => format!("{JOB_OPERATION}{}", job.id), "desc" => &job.kind,
        "op" => "command", "active" => true, "ns" => job.scope.as_ref().map_or("", Namespace::as_str),
        "command" => raw! {}, "msg" => &job.problem, "step" => "unreadable", "killPending" => job.cancelled,
        "documentsCopied" => 0i64, "bytesCopied" => 0i64,
    }
}

fn describe(job: &JobRecord, table: &Table) -> Option<DocBuf> {
    let Task::Move(spec) = &job.task else { return None };
    let state = match job.started {
        _ if table.critical_sections.iter().any(|section| section.record.job == job.id) => "holding",
        true => "copying",
        false => "queued",
    };
    let others = spec.others.iter();
    let others: List = others
        .map(|(own, to)| raw! { "min" => &own.min, "max" => &own.max, "to" => table.shard_name(*to) })
        .collect();
    Some(raw! {
        "id" => job.id, "ns" => job.scope.as_str(), "min" => &spec.bounds.min, "max" => &spec.bounds.max,
        "from" => donor(job, spec, table), "to" => table.shard_name(spec.to),
        "otherRanges" => (!others.is_empty()).then_some(others), "state" => state, "cancelled" => job.cancelled,
    })
}

impl Request<'_> {
    /// Replies when the move has ended. It may have committed, or failed, before the leader heard of this.
    pub(super) async fn cancel_move(&self) -> Result<DocBuf> {
        let id = self.id()?;
        let reply = self.cluster.catalog.cancel_job(id).await?.ok_or_else(|| {
            Error::new(
                Code::BAD_VALUE,
                format!("there is no move {id}, or it has already committed; take the id of a queued or running one from listMoves"),
            )
        })?;
        Ok(raw! { "cancelled" => was_cancelled(&reply), "ok" => 1.0 })
    }

    pub(super) async fn kill_job(&self) -> Result<DocBuf> {
        let op = self.body.str("op").unwrap_or_default();
        let id = ObjectId::parse_str(op.trim_start_matches(JOB_OPERATION));
        let id = id.map_err(|_| {
            Error::new(Code::BAD_VALUE, format!("{op:?} names no job; give the opid as currentOp shows it"))
        })?;
        self.cluster.catalog.mark_cancelled(id).await?;
        Ok(raw! { "info" => "attempting to kill op", "ok" => 1.0 })
    }

    /// The job that is resharding, unsharding or moving the collection. It commits as soon as it can.
    pub(super) async fn rewrite(&self) -> Result<JobRecord> {
        let (namespace, jobs) = (self.namespace()?, self.cluster.catalog.unfinished_jobs().await?);
        jobs.into_iter()
            .find(|job| job.scope == namespace && is_rewrite(job))
            .ok_or_else(|| no_rewrite(&namespace))
    }

    pub(super) async fn abort(&self) -> Result<DocBuf> {
        let too_late = |namespace: &Namespace, more: &str| {
            let cause = format!("it is too late: the work on {namespace} is done{more}");
            Err(Error::new(Code(345, "ReshardCollectionCommitted"), cause))
        };
        let namespace = self.namespace()?;
        if self.table.old_layout_of(&namespace).is_some() {
            return too_late(&namespace, &format!(", but its old layout is kept; {}", ways_out(&namespace)));
        }
        let id = self.rewrite().await?.id;
        match self.cluster.catalog.cancel_job(id).await?.ok_or_else(|| no_rewrite(&namespace))? {
            reply if reply.doc().flag("ok") => too_late(&namespace, ""),
            _ => Ok(ok()),
        }
    }

    /// Fails if the collection is being resharded, unsharded or moved, since a second job would undo the
    /// first.
    pub(super) async fn check_no_rewrite(&self, namespace: &Namespace) -> Result<()> {
        if self.table.old_layout_of(namespace).is_some() {
            return Err(in_the_way(namespace));
        }
        if self
            .cluster
            .catalog
            .unfinished_jobs()
            .await?
            .iter()
            .any(|job| job.scope == *namespace && is_rewrite(job))
        {
            let cause = format!("{namespace} is already being resharded, unsharded or moved");
            return Err(Error::new(
                Code(338, "ReshardCollectionInProgress"),
                format!("{cause}; wait, or run abortReshardCollection"),
            ));
        }
        Ok(())
    }

    pub(super) async fn resume_delete(&self) -> Result<DocBuf> {
        let id = self.id()?;
        let blocked = |collection: &Arc<Collection>| {
            let due_range =
                collection.record.orphaned.iter().find(|left| left.id == id && left.problem.is_some())?;
            Some((collection.namespace().clone(), due_range.shard))
        };
        let (namespace, shard) = self.table.collections().find_map(blocked).ok_or_else(|| {
            Error::new(
                Code::BAD_VALUE,
                format!("there is no blocked delete {id}; take the id of one from listMoves"),
            )
        })?;
        let accepted = self.cluster.backend(shard)?.latest_time().await?;
        self.job(namespace, Task::ResumeDelete { range: id, accepted }).await
    }

    fn id(&self) -> Result<ObjectId> {
        let Command { name, subject, .. } = self.command;
        let bytes = subject.bytes.try_into().ok().filter(|_| subject.kind == kind::OBJECT_ID);
        bytes.map(ObjectId::from_bytes).ok_or_else(|| {
            Error::new(Code::TYPE_MISMATCH, format!("{name} takes an ObjectId, as listMoves gives it"))
        })
    }
}

fn no_rewrite(namespace: &Namespace) -> Error {
    Error::new(Code::NO_RESHARDING, format!("{namespace} is not being resharded, unsharded or moved"))
}

fn is_rewrite(job: &JobRecord) -> bool {
    matches!(job.task, Task::Reshard(_) | Task::Gather { .. }) && !job.task.is_keeper()
}

fn was_cancelled(reply: &DocBuf) -> bool {
    [Code::INTERRUPTED, Code::ABORTED].iter().any(|code| reply.doc().int("code") == Some(code.0.into()))
}

/// The unfinished jobs that copy documents, as `currentOp` shows them.
pub async fn operations(cluster: &Cluster) -> Result<List> {
    let (Queue { jobs, unreadable }, table) = (cluster.catalog.queue().await?, cluster.table());
    let reports = cluster.catalog.progress_of(jobs.iter().map(|job| job.id).collect()).await?;
    let row = |job: &JobRecord| {
        let worker = if let Task::UndoReshard { keeper } = job.task { keeper } else { job.id };
        let (command, progress) =
            (command_of(job, &table)?, reports.iter().find(|report| report.job == worker));
        let millis =
            (bson::DateTime::now().timestamp_millis() - job.id.timestamp().timestamp_millis()).max(0);
        let step =
            progress.map_or(if job.started { "starting" } else { "queued" }, |progress| &progress.step);
        let (bytes, total) =
            (progress.map_or(0, |progress| progress.bytes), progress.and_then(|progress| progress.total));
        let left = total
            .filter(|_| bytes > 0)
            .map(|total| (millis as f64 / 1000.0 * (total - bytes).max(0) as f64 / bytes as f64) as i64);
        let name = String::from_utf8_lossy(command.doc().first()?.name).into_owned();
        Some(raw! {
            "type" => "op", "shard" => "config", "opid" => format!("{JOB_OPERATION}{}", job.id), "desc" => &name, "op" => "command",
            "active" => true, "ns" => job.scope.as_str(), "command" => &command, "originatingCommand" => &command,
            "msg" => format!("{name}: {step}"), "step" => step, "killPending" => job.cancelled,
            "secs_running" => millis / 1000, "microsecs_running" => millis * 1000, "totalOperationTimeElapsedSecs" => millis / 1000,
            "documentsCopied" => progress.map_or(0, |progress| progress.documents), "bytesCopied" => bytes,
            "approxBytesToCopy" => total, "remainingOperationTimeEstimatedSecs" => left,
        })
    };
    Ok(jobs.iter().filter_map(row).chain(unreadable.iter().map(unreadable_operation)).collect())
}

fn command_of(job: &JobRecord, table: &Table) -> Option<DocBuf> {
    let name = job.scope.as_str();
    Some(match &job.task {
        Task::Move(spec) => raw! {
            "moveChunk" => name, "min" => &spec.bounds.min, "max" => &spec.bounds.max,
            "fromShard" => donor(job, spec, table), "toShard" => table.shard_name(spec.to), "byBalancer" => spec.is_by_balancer,
        },
        // A script that kills long operations would otherwise release an old layout.
        task if task.is_keeper() => return None,
        Task::UndoReshard { .. } => raw! { "undoReshardCollection" => name },
        Task::Reshard(spec) => raw! { "reshardCollection" => name, "key" => &spec.key },
        Task::Colocate { with } => {
            raw! { "setColocation" => name, "colocateWith" => with.as_ref().map(Namespace::as_str) }
        }
        Task::Gather { to, is_sharded: true } => {
            raw! { "unshardCollection" => name, "toShard" => table.shard_name(*to) }
        }
        Task::Gather { to, .. } => raw! { "moveCollection" => name, "toShard" => table.shard_name(*to) },
        Task::MoveCatalog { to } => raw! { "moveCatalog" => to },
        Task::MovePrimary { to, .. } => raw! { "movePrimary" => name, "to" => table.shard_name(*to) },
        _ => return None,
    })
}

fn donor<'t>(job: &JobRecord, spec: &MoveSpec, table: &'t Table) -> Option<&'t str> {
    let collection = table.collection(&job.scope)?;
    Some(table.shard_name(collection.chunks.owner(&spec.bounds.range(&collection.pattern).ok()?.min)))
}

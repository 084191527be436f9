//! Decides from a command and the routing table what to send where, or refuses the command.
//! Planning does no I/O and reads no clock.

mod access;
mod aggregate;
mod bulk_write;
mod commands;
mod config;
mod count;
mod cursor;
mod ddl;
mod distinct;
mod explain;
mod find;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod golden;
mod guards;
mod hint;
mod key_change;
mod operations;
mod planner;
mod rare;
mod references;
mod reports;
mod slice;
mod statistics;
pub mod unique;
mod view;
pub mod watch;
mod write;

pub use access::Access;
pub use aggregate::{
    Aggregation, Assignment, Cut, Ending, Flow, Held, Lookup, MergeInto, MergePart, NOW, Narrowing, Paged,
    Pairing, Preparation, ROW_FIELD, Rule, on_documents,
};
pub use bulk_write::{BulkWrite, Run};
pub use count::Count;
pub use cursor::{Lifetime, MergeSpec, OWNED, SORT_KEY};
pub use distinct::Distinct;
pub use explain::Explain;
pub use find::{FIRST_BATCH, can_be_filtered_by_proxy, merge_order};
pub use guards::Guards;
pub use operations::JOB_OPERATION;
use planner::Planner;
pub use planner::{REPAIR_COMMENT, and};
pub use references::{reached_from, references};
pub use reports::{ORPHAN_COUNT_CHANGES, ROWS, Rows};
pub use slice::{SLICE, Slice};
pub use statistics::{Statistics, Summary};
pub use write::{LEAVES, Part, Route, Search, Statement, WriteKind, WritePlan, place};

use crate::core::command::Command;
use crate::core::error::Result;
use crate::core::routing::{Namespace, ShardId, ShardSet, Table};
use crate::core::task::Task;
use crate::core::wire::{Doc, DocBuf, Timestamp};
use watch::Order;

/// Gives the oldest wire version among the shards. Few plans need it, so it is found on demand.
type WireVersion<'t> = &'t dyn Fn() -> Option<i32>;
/// Tells whether no document of the collection can have the `_id` of one of these.
type AreNew<'t> = &'t dyn Fn(&Namespace, &mut dyn Iterator<Item = Doc>) -> bool;

pub fn plan<'a>(command: &Command<'a>, table: &Table, wire_version: WireVersion) -> Result<Planned<'a>> {
    plan_with(command, table, wire_version, &|_, _| false)
}

/// Like [`plan`], for a caller that can spare some inserts their probes.
pub fn plan_with<'a>(
    command: &Command<'a>,
    table: &Table,
    wire_version: WireVersion,
    are_new: AreNew,
) -> Result<Planned<'a>> {
    let mut planner = Planner::new(command, table, wire_version, are_new);
    let plan = planner.command()?;
    planner.finish(plan)
}

pub struct Planned<'a> {
    pub plan: Plan<'a>,
    /// What to pin while the plan runs.
    pub access: Access,
    /// Whether the plan touches data in a critical section. The caller then plans again with the next table.
    pub is_blocked: bool,
    /// Each shard's minimum cluster time. A read that may lag waits for it, to see what the table describes.
    pub min_cluster_times: Vec<(ShardId, Timestamp)>,
}

#[derive(Debug)]
pub enum Plan<'a> {
    Forward(Forward),
    Scatter(Scatter),
    Count(Count),
    Distinct(Distinct),
    Aggregate(Box<Aggregation>),
    Write(WritePlan<'a>),
    BulkWrite(BulkWrite),
    Explain(Explain),
    /// Send the command unchanged to each of these shards. The first one's reply stands for all.
    Broadcast(ShardSet),
    Statistics(Statistics),
    /// Ask the shards how many orphans this collection has, then plan again with those counts.
    CountOrphans(Namespace),
    /// Queue a job for the leader. A job waits for older pins, so this plan runs without one.
    Job(Namespace, Task),
    /// Drop these collections by jobs, then plan again.
    DropFirst(Vec<Namespace>),
    /// Forward, and then take the database out of the catalog.
    DropListedDatabase(Forward),
    /// Forward, and then copy users and roles to the other shards.
    ChangeUsers(Forward),
    /// Open a change stream, which pins no routing table.
    Watch(Box<Order>),
    /// Hand the command to the admin module.
    Admin,
    AnalyzeKey,
    /// Run a pipeline that ends with `$out` to this sharded collection.
    Replace(Namespace),
    /// Read a GridFS file from this sharded collection of chunks, and hash it.
    FileDigest(Namespace),
    /// Gather what only the proxy knows, then plan again with it.
    GatherRows(Rows),
}

/// One shard answers, and its reply passes through.
#[derive(Debug)]
pub struct Forward {
    pub shard: ShardId,
    /// The body to send in place of the client's, if the planner has changed it.
    pub body: Option<DocBuf>,
    pub writes: bool,
    pub lifetime: Lifetime,
    /// The namespace that the client must see in the cursor, if it differs from the one on the shard.
    pub cursor_namespace: Option<Namespace>,
}

/// Several shards open cursors, which we merge.
#[derive(Debug)]
pub struct Scatter {
    pub namespace: Namespace,
    pub parts: Vec<(ShardId, DocBuf)>,
    pub merge: MergeSpec,
    pub first_batch: usize,
    pub is_single_batch: bool,
    pub allows_partial: bool,
}

impl Forward {
    fn to(shard: ShardId, writes: bool) -> Self {
        Forward { shard, body: None, writes, lifetime: Lifetime::Finite, cursor_namespace: None }
    }
}

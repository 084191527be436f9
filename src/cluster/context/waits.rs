//! What moves and deletes wait for, seen from outside the jobs. No safety depends on it.
//!
//! The routing says which barriers are due, and the gates say which proxies are in their way. Each proxy
//! lists its own cursors and transactions in the catalog, so that the gates, which leases read, stay small.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use bson::DateTime;
use bson::oid::ObjectId;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::Cluster;
use crate::cluster::catalog::JobRecord;
use crate::cluster::fence::gate::{Gate, GateStore, OldPins};
use crate::cluster::fence::lease::incarnation_of;
use crate::cluster::fence::{Awaited, Barrier};
use crate::core::error::Result;
use crate::core::routing::{Collection, Namespace, OWN_DATABASE, OrphanRange, ShardId, Table};
use crate::core::task::Task;
use crate::core::wire::{DocBuf, read_record};

const REPORT_PERIOD: Duration = Duration::from_millis(500);
/// A report needs no majority, so one that hasn't changed is still written again.
const REPEAT_PERIOD: Duration = Duration::from_secs(10);
/// An older report is from a proxy that has died.
const REPORT_KEPT_MS: i64 = 600_000;
/// How many holders a proxy lists for one barrier, the oldest first, and how many in all.
const HOLDERS_MAX: usize = 5;
const REPORT_HOLDERS_MAX: usize = 1000;
/// Every move is at its barrier for a moment. A record's id tells its age only in whole seconds.
const STALL_MS: u64 = 2000;

/// One proxy's document in `holders`.
#[derive(Serialize, Deserialize)]
struct Report {
    #[serde(rename = "_id")]
    incarnation: String,
    at: DateTime,
    holders: Vec<Listed>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Listed {
    holder: DocBuf,
    shard: ShardId,
    pins: Vec<OldPins>,
}

/// The gates of the shards on which a barrier is due, less those that are out of reach.
pub struct Waits {
    gates: HashMap<ShardId, Gate>,
    reports: Vec<Report>,
}

pub enum Obstacle<'a> {
    /// A cursor or a transaction, as its proxy describes it.
    Holder(&'a DocBuf),
    /// The registration of a proxy that is in the way and has named nothing.
    Proxy(&'a str),
}

/// A range on a shard that doesn't own it.
pub type Range<'t> = (&'t Collection, &'t OrphanRange);

impl Waits {
    pub async fn read(cluster: &Cluster, table: &Table) -> Waits {
        let shards: BTreeSet<_> = all_barriers(table).iter().map(|barrier| barrier.shard).collect();
        let read = async |shard: ShardId| {
            let backend = cluster.backend(shard).ok().filter(|backend| backend.has_primary())?;
            let store = GateStore { backend: &backend, cluster_id: cluster.catalog.cluster_id };
            Some((shard, store.read("local").await.ok()?.0))
        };
        let gates = join_all(shards.into_iter().map(read)).await.into_iter().flatten().collect();
        Waits { gates, reports: Vec::new() }
    }

    /// Adds the proxies' reports. Without them, every obstacle is a whole proxy.
    pub async fn with_holders(mut self, cluster: &Cluster) -> Result<Waits> {
        if !self.gates.is_empty() {
            let found = cluster.catalog.backend().read(OWN_DATABASE, raw! { "find" => "holders" }).await?;
            let parse = |report: &DocBuf| read_record(report.bytes()).ok();
            self.reports = found.iter().filter_map(parse).collect();
        }
        Ok(self)
    }

    /// What keeps these ranges from being copied in, or from being deleted.
    pub fn obstacles(&self, ranges: &[Range]) -> Vec<Obstacle<'_>> {
        let (mut holders, mut proxies) = (Vec::new(), BTreeMap::new());
        for barrier in barriers(ranges.iter().copied()) {
            let entries = self.gates.get(&barrier.shard).into_iter().flat_map(|gate| &gate.proxies);
            for (name, _) in entries.filter(|(_, entry)| !barrier.is_cleared_by(entry)) {
                let report = self.reports.iter().find(|report| report.incarnation == incarnation_of(name));
                let listed = report.into_iter().flat_map(|report| &report.holders);
                let own: Vec<_> = listed
                    .filter(|own| own.shard == barrier.shard && barrier.is_held_up_by(&own.pins))
                    .map(|own| &own.holder)
                    .collect();
                if own.is_empty() {
                    proxies.insert(incarnation_of(name), name.as_str());
                }
                holders.extend(own);
            }
        }
        let mut seen = HashSet::new();
        holders.retain(|holder| seen.insert((holder.doc().str("proxy"), holder.doc().str("id"))));
        holders.into_iter().map(Obstacle::Holder).chain(proxies.into_values().map(Obstacle::Proxy)).collect()
    }

    /// The moves that copy nothing for now: they wait for cursors or direct clients, for an old copy's delete, or in the
    /// queue of a collection whose move does.
    pub fn stalled(&self, jobs: &[JobRecord], table: &Table) -> HashSet<ObjectId> {
        let now = DateTime::now().timestamp_millis();
        let is_old =
            |(_, range): &Range| now.abs_diff(range.record.id.timestamp().timestamp_millis()) >= STALL_MS;
        let waits = |job: &&JobRecord| match incoming(job, table) {
            _ if table
                .collection(&job.scope)
                .is_some_and(|own| table.group(own).iter().any(|own| own.has_direct_clients())) =>
            {
                true
            }
            ranges if ranges.is_empty() => !old_copies(job, table).is_empty(),
            ranges => ranges.iter().any(is_old) && !self.obstacles(&ranges).is_empty(),
        };
        let moves = || jobs.iter().filter(|job| matches!(job.task, Task::Move(_)));
        let waiting: Vec<_> = moves().filter(waits).collect();
        let is_stalled = |job: &&JobRecord| {
            waiting.iter().any(|own| own.id == job.id || (!job.started && own.scope == job.scope))
        };
        moves().filter(is_stalled).map(|job| job.id).collect()
    }
}

/// Gives the ranges that a job has announced, and whose migration it has yet to commit.
pub fn incoming<'t>(job: &JobRecord, table: &'t Table) -> Vec<Range<'t>> {
    let collections = table.eventful().filter(|own| job.scope.database() == own.namespace().database());
    collections.flat_map(|own| ranges_of(own)).filter(|(_, range)| range.record.job == Some(job.id)).collect()
}

/// What must leave the recipients before a move can begin.
pub fn old_copies<'t>(job: &JobRecord, table: &'t Table) -> Vec<Range<'t>> {
    let (Task::Move(spec), Some(collection)) = (&job.task, table.collection(&job.scope)) else {
        return Vec::new();
    };
    let of = |member: &'t Collection| {
        spec.of_member(member).copies_in_the_way(member).into_iter().map(move |old| (member, old))
    };
    table.group(collection).into_iter().flat_map(of).filter(|(_, old)| old.record.job.is_none()).collect()
}

fn ranges_of(collection: &Collection) -> impl Iterator<Item = Range<'_>> {
    collection.orphaned.iter().map(move |range| (collection, range))
}

fn all_barriers(table: &Table) -> Vec<Barrier> {
    barriers(table.eventful().flat_map(|collection| ranges_of(collection)))
}

/// Gives the barriers that the mover and the range deletion pass for these ranges. Of two alike, the later
/// covers the earlier.
fn barriers<'t>(ranges: impl Iterator<Item = Range<'t>>) -> Vec<Barrier> {
    let mut versions: BTreeMap<(&Namespace, ShardId, Awaited), i64> = BTreeMap::new();
    for (collection, OrphanRange { record, range }) in ranges {
        let due: &[_] = match record.job {
            Some(_) => {
                &[(record.shard, Awaited::Unfiltered), (collection.chunks.owner(&range.min), Awaited::Writes)]
            }
            None if record.token.is_none() && record.problem.is_none() => &[(record.shard, Awaited::Any)],
            None => &[],
        };
        for &(shard, awaited) in due {
            let version = versions.entry((collection.namespace(), shard, awaited)).or_default();
            *version = record.since.max(*version);
        }
    }
    let barrier = |((namespace, shard, awaited), version): ((&Namespace, _, _), _)| Barrier {
        shard,
        version,
        namespaces: vec![namespace.clone()],
        awaited,
    };
    versions.into_iter().map(barrier).collect()
}

impl Cluster {
    /// Keeps this proxy's report current, for as long as it is polled. It writes only while a job waits for it.
    pub(super) async fn report_holders(&self) {
        let (mut reported, mut at) = (Vec::new(), Instant::now());
        loop {
            sleep(REPORT_PERIOD).await;
            let holders = self.holders_in_the_way();
            let is_due = holders != reported || (!holders.is_empty() && at.elapsed() >= REPEAT_PERIOD);
            if is_due && self.put_report(holders.clone()).await.is_ok() {
                (reported, at) = (holders, Instant::now());
            }
        }
    }

    fn holders_in_the_way(&self) -> Vec<Listed> {
        let (barriers, mut listed) = (all_barriers(&self.table()), Vec::new());
        for shard in barriers.iter().map(|barrier| barrier.shard).collect::<BTreeSet<_>>() {
            let mut holders = self.routes.holders(shard);
            holders.sort_by_key(|(holder, _)| holder.began);
            for barrier in barriers.iter().filter(|barrier| barrier.shard == shard) {
                let own = holders.iter().filter(|(_, pins)| barrier.is_held_up_by(pins)).take(HOLDERS_MAX);
                listed.extend(own.map(|(holder, pins)| Listed {
                    holder: holder.describe(),
                    shard,
                    pins: pins.clone(),
                }));
            }
        }
        listed.truncate(REPORT_HOLDERS_MAX);
        listed
    }

    async fn put_report(&self, holders: Vec<Listed>) -> Result<()> {
        let report = Report { incarnation: self.incarnation.clone(), at: DateTime::now(), holders };
        let own = raw! { "_id" => &report.incarnation };
        let command = if report.holders.is_empty() {
            let old = DateTime::from_millis(report.at.timestamp_millis() - REPORT_KEPT_MS);
            let filter = raw! { "$or" => list![own, raw! { "at" => raw! { "$lt" => old } }] };
            raw! { "delete" => "holders", "deletes" => list![raw! { "q" => filter, "limit" => 0, "hint" => "_id_" }] }
        } else {
            let report = DocBuf::from(bson::serialize_to_raw_document_buf(&report)?);
            raw! { "update" => "holders", "updates" => list![raw! { "q" => own, "u" => report, "upsert" => true }] }
        };
        let command = command.doc().with("writeConcern", raw! { "w" => 1 });
        self.catalog.backend().run(OWN_DATABASE, command).await.map(drop)
    }
}

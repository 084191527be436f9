//! Faults of the balancer and the moves.

use std::time::Duration;

use indicatif::HumanBytes;

use super::{Examined, Finding, capitalized};
use crate::cluster::balancer::{self, policy::Reason, policy::START_GAP};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::orphan_count_changes;
use crate::cluster::traffic::samples::ago;
use crate::core::error::Result;
use crate::core::routing::Table;
use crate::core::routing::records::OrphanRangeRecord;
use crate::core::routing::zones::Zones;
use crate::core::shell;
use crate::core::task::Task;
use crate::insight::sampling::documents::Source;

/// How far back the doctor looks for the balancer's last round or failure. This is several times both its
/// longest pause and its delay before it retries a failed move.
const SILENCE_MAX: Duration = Duration::from_secs(120);
const MOVE_WAIT_MAX: Duration = Duration::from_secs(60);
const DELETE_WAIT_MAX: Duration = Duration::from_secs(10);

pub async fn of_cluster(cluster: &Cluster, table: &Table, sharded: usize) -> Result<Vec<Finding>> {
    let finding = |kind, problem: &str, evidence: String, cure: &str| Finding {
        kind,
        ns: None,
        problem: problem.to_owned(),
        evidence,
        cure: cure.to_owned(),
    };
    let mut findings = Vec::new();
    if sharded == 0 || table.shards().len() < 2 {
        return Ok(findings);
    }
    if !cluster.catalog.balancing().await?.is_on {
        let problem = "The balancer is stopped, so chunks neither split nor move.";
        findings.push(finding(
            "balancer-stopped",
            problem,
            "It is off in config.settings.".to_owned(),
            "Unless that is meant, run `shardgate balancer start`.",
        ));
    } else if let Some((evidence, cure)) = obstacle(cluster).await? {
        findings.push(finding("balancer-stuck", "The balancer is on, but gets nowhere.", evidence, cure));
    }
    Ok(findings)
}

async fn obstacle(cluster: &Cluster) -> Result<Option<(String, &'static str)>> {
    let catalog = &cluster.catalog;
    if let Some(error) = catalog.balancer_failure(ago(SILENCE_MAX)).await? {
        return Ok(Some((
            format!("Its last try failed on {error}."),
            "Mend that; it tries again within 30 s.",
        )));
    }
    // A move that is only waiting for its turn isn't stuck, so old moves are judged by their step.
    let jobs = catalog.unfinished_jobs().await?;
    let old = jobs
        .iter()
        .filter(|job| matches!(job.task, Task::Move(_)) && job.id.timestamp() < ago(MOVE_WAIT_MAX));
    let progress = catalog.progress_of(old.map(|job| job.id).collect()).await?;
    if let Some(waiting) =
        progress.iter().find(|own| own.bytes == 0 && ["barrier", "await delete"].contains(&own.step.as_str()))
    {
        let evidence = format!(
            "The move {} has copied nothing in over a minute, and is at the step \"{}\".",
            waiting.job, waiting.step
        );
        return Ok(Some((
            evidence,
            "It waits for an old cursor or transaction; end that, or cancel it with `shardgate moves`.",
        )));
    }
    let last = catalog.balancer_state().await?.at.filter(|at| *at < ago(SILENCE_MAX));
    Ok(last.map(|at| {
        (
            format!("Its last round ended at {at}."),
            "See the log of the proxy that leads the jobs, or restart that proxy.",
        )
    }))
}

pub async fn uneven_shards(
    examined: &Examined<'_>,
    cluster: &Cluster,
    source: &Source<'_>,
) -> Result<Option<Finding>> {
    let (table, record, settings) =
        (examined.table, &examined.collection.record, cluster.catalog.balancing().await?);
    let bytes =
        |number| source.parts.iter().find(|(shard, _)| *shard == number).map_or(0, |(_, size)| size.bytes);
    let sizes =
        table.shards().iter().filter(|shard| !shard.draining).map(|shard| (bytes(shard.number), &shard.name));
    let Some(((most, fullest), (least, emptiest))) = sizes.clone().max().zip(sizes.min()) else {
        return Ok(None);
    };
    let limit = settings.chunk_bytes_of(record);
    if most - least < START_GAP * limit {
        return Ok(None);
    }
    let can_even = balancer::picture(cluster, table, examined.collection, &[]).await?.violation()
        == Some(Reason::Imbalance);
    let cure = match () {
        // The imbalance is intended if zones or balancing by load cause it.
        () if !can_even && (record.balance_by_load || table.zones_of(&record.namespace).next().is_some()) => {
            return Ok(None);
        }
        () if !can_even => format!("Its large chunks can't be split. {}", examined.advise()),
        () if record.no_balance || !record.may_move() => {
            "Balancing or moves are disabled for it; run sh.enableBalancing and sh.enableMigrations."
                .to_owned()
        }
        () if !settings.is_on => "Run `shardgate balancer start`.".to_owned(),
        () if !balancer::is_in_window(&settings) => {
            "The balancer waits for its window; widen that if it is too short.".to_owned()
        }
        () => "The balancer is on; `shardgate balancer wait` follows its work.".to_owned(),
    };
    let [most, least, limit] = [most, least, limit].map(|bytes| HumanBytes(bytes.unsigned_abs()));
    let evidence = format!("{fullest} has {most} and {emptiest} {least}, with a chunk size of {limit}.");
    Ok(Some(examined.finding("uneven-shards", "Its data is spread unevenly.", evidence, cure)))
}

pub fn zone_violations(examined: &Examined) -> Result<Option<Finding>> {
    let (table, collection) = (examined.table, examined.collection);
    let zones = Zones::new(table.zones_of(collection.namespace()), &collection.pattern)?;
    let mut misplaced = collection.chunks.all().filter_map(|chunk| {
        let (shard, cuts) = (table.shard(chunk.shard).ok()?, zones.cuts_in(&chunk.range));
        let mut starts = [&chunk.range.min].into_iter().chain(&cuts);
        starts.find_map(|start| {
            Some((
                start.clone(),
                zones.of(start).filter(|zone| shard.tags.iter().all(|tag| tag != zone))?,
                shard,
            ))
        })
    });
    let Some((start, zone, shard)) = misplaced.next() else { return Ok(None) };
    let (start, zone, count) =
        (shell::key(&collection.pattern, &start), shell::string(zone), misplaced.count() + 1);
    Ok(Some(examined.finding(
        "zone-violation",
        "Some of its data is outside its zone.",
        format!("The keys from {start} belong in {zone}, but are on {}; {count} of {} chunks are outside their zones.", shard.name, collection.chunks.count()),
        "The balancer moves them first of all, if it is on, in its window, and enabled for the collection.".to_owned(),
    )))
}

pub async fn orphans(examined: &Examined<'_>, cluster: &Cluster) -> Result<Vec<Finding>> {
    let (record, mut findings) = (&examined.collection.record, Vec::new());
    for shard in examined.collection.holders().iter() {
        let left: Vec<&OrphanRangeRecord> =
            record.orphaned.iter().filter(|range| range.shard == shard && range.job.is_none()).collect();
        let Some(oldest) = left.iter().map(|range| range.id.timestamp()).min() else { continue };
        let changes = orphan_count_changes(&*cluster.backend(shard)?, &record.namespace).await?;
        let change = |range: &OrphanRangeRecord| changes.get(&range.id).copied().unwrap_or(0);
        // The range of an aborted copy has a fencing token, and its deletion waits for no reader.
        let is_waiting = oldest < ago(DELETE_WAIT_MAX)
            && left.iter().all(|range| range.token.is_none() && change(range) == 0);
        let cure = match left.iter().find_map(|range| range.blockage()) {
            Some(blockage) => capitalized(&blockage),
            None if is_waiting => "The delete waits for cursors and transactions from before the move; read those to their end, or close them. `shardgate moves` names them.".to_owned(),
            None => continue,
        };
        let (documents, name) = (
            left.iter().map(|range| range.documents + change(range)).sum::<i64>(),
            examined.table.shard_name(shard),
        );
        let evidence =
            format!("{name} has kept {documents} documents that it no longer owns, since {oldest}.");
        findings.push(examined.finding(
            "waiting-orphans",
            "Moved documents aren't being deleted, so queries pay for a filter.",
            evidence,
            cure,
        ));
    }
    Ok(findings)
}

//! The metrics that are read off the proxy's present state.

use metrics::gauge;

use crate::insight::commits::{InDoubt, in_doubt};
use crate::server::execute::Router;

pub fn set(router: &Router, connections: usize) {
    let (cluster, table) = (&router.cluster, router.cluster.table());
    let (cursors, buffered) = router.cursors.usage();
    let orphaned = || table.collections().flat_map(|collection| &collection.record.orphaned);
    for (name, value) in [
        ("shardgate_client_connections", connections),
        ("shardgate_client_connections_max", cluster.settings.max_connections),
        ("shardgate_pool_connections_max", cluster.settings.pool_size),
        ("shardgate_cursors", cursors),
        ("shardgate_cursor_bytes", buffered),
        ("shardgate_routing_version", table.version as usize),
        ("shardgate_holds", table.critical_sections.len()),
        ("shardgate_held_requests", cluster.metrics.held_requests()),
        ("shardgate_moves_running", orphaned().filter(|range| range.job.is_some()).count()),
        ("shardgate_deletes_waiting", orphaned().filter(|range| range.job.is_none()).count()),
        ("shardgate_deletes_blocked", orphaned().filter(|range| range.problem.is_some()).count()),
    ] {
        gauge!(name).set(value as f64);
    }
    let direct = |shard, host: &str, app_name: &str| {
        let (shard, host, app_name) =
            (table.shard_name(shard).to_owned(), host.to_owned(), app_name.to_owned());
        gauge!("shardgate_direct_clients", "shard" => shard, "host" => host, "app_name" => app_name)
    };
    for client in table.collections().flat_map(|collection| &collection.record.direct_clients) {
        direct(client.shard, &client.host, client.app_name.as_deref().unwrap_or_default()).increment(1);
    }
    let doubts = in_doubt(cluster);
    for record in table.shards() {
        // The series must exist while there is no such client.
        direct(record.number, "", "").set(0);
        let Ok(shard) = cluster.shard(record.number) else { continue };
        let (busy, idle) = shard.backend.pool_usage();
        let doubts = doubts.iter().filter(|own| own.shard == record.name);
        for (name, value) in [
            ("shardgate_shard_has_primary", f64::from(shard.backend.has_primary())),
            ("shardgate_shard_lag_seconds", shard.backend.lag().as_secs_f64()),
            ("shardgate_shard_clock_lead_seconds", shard.backend.gossip().wall_lead() as f64),
            ("shardgate_shard_clock_skewed", f64::from(shard.backend.check_clock().is_err())),
            ("shardgate_commits_in_doubt", doubts.clone().map(InDoubt::commits).sum::<usize>() as f64),
            (
                "shardgate_commit_doubt_seconds",
                doubts.map(|own| own.age).max().unwrap_or_default().as_secs_f64(),
            ),
            ("shardgate_lease_seconds", shard.lease_left().as_secs_f64()),
            ("shardgate_pool_connections_busy", busy as f64),
            ("shardgate_pool_connections_idle", idle as f64),
        ] {
            gauge!(name, "shard" => record.name.clone()).set(value);
        }
    }
}

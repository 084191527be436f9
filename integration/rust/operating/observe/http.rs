//! Metrics and health checks. The page itself is tested in a browser.

use std::collections::HashMap;

use bson::doc;
use shardgate::{Proxy, Step};
use tokio::net::TcpStream;

use super::{find, ordinary, populate, send};
use crate::harness::{Cluster, eventually, http_get, run};

pub async fn get(proxy: &Proxy, path: &str, headers: &str) -> (u16, String) {
    let url = proxy.page_url().unwrap();
    http_get(TcpStream::connect(url.split('/').nth(2).unwrap()).await.unwrap(), path, headers).await
}

pub async fn metrics(proxy: &Proxy) -> HashMap<String, f64> {
    let (_, text) = get(proxy, "/metrics", "").await;
    let series = text.lines().filter_map(|line| line.strip_prefix("shardgate_")?.rsplit_once(' '));
    series.map(|(name, value)| (name.replace('"', ""), value.parse().unwrap())).collect()
}

#[test]
fn metrics_and_checks_follow_requests_a_move_and_an_outage() {
    run(async {
        let cluster =
            Cluster::start_with(&[1, 1, 1], |settings| settings.http = Some(([127, 0, 0, 1], 0).into()))
                .await;
        let (db, proxy) = (cluster.db("app").await, &cluster.proxy);
        populate(&db, "c", ordinary).await;
        let before = metrics(proxy).await;
        send(&db, 5, |_| find("c", 1500)).await;
        send(&db, 3, |_| doc! { "count": "c", "query": { "other": 1 } }).await;
        for name in ["made-up", "another"] {
            db.reply(doc! { name: 1 }).await;
        }
        let _cursor =
            db.collection("c").find(doc! { "k": { "$gt": 2500, "$lt": 2900 } }).batch_size(1).await.unwrap();
        let stop = proxy.stop_at("app.c", Step::BeforeCommit);
        let moving = db.start(doc! { "moveChunk": "app.c", "find": { "k": 0 }, "to": "rs1" });
        stop.reached().await;
        let during = metrics(proxy).await;
        let gained = |now: &HashMap<String, f64>, name: &str| now[name] - before.get(name).unwrap_or(&0.0);
        for (name, expected) in [
            ("request_seconds_count{command=find,shards=one}", 6.0),
            ("request_seconds_count{command=count,shards=many}", 3.0),
            ("request_failures_total{command=other}", 2.0),
            ("shard_request_seconds_count{shard=rs1}", 8.0),
            ("cursors", 1.0),
            ("holds", 1.0),
            ("moves_running", 1.0),
        ] {
            assert_eq!(gained(&during, name), expected, "{name} in {during:#?}");
        }
        assert!(during["pool_connections_idle{shard=rs1}"] >= 1.0 && during["copied_bytes_total"] > 0.0);
        let mut held = find("c", 0);
        let waiting = db.start_here(held.clone());
        eventually("the request waits", async || metrics(proxy).await["held_requests"] == 1.0).await;
        held.insert("maxTimeMS", 100);
        db.expect_codes(&db.name, [(50, held)]).await;
        assert_eq!(metrics(proxy).await["hold_wait_seconds_count"], before["hold_wait_seconds_count"] + 1.0);
        drop(stop);
        waiting.await.unwrap();
        moving.await.unwrap();
        eventually("the move is counted", async || {
            gained(&metrics(proxy).await, "moves_total{outcome=moved}") == 1.0
        })
        .await;

        let dashboard: serde_json::Value = include_str!("../../../../config/grafana.json").parse().unwrap();
        let rules = format!("{}{dashboard}", include_str!("../../../../config/alerts.yml"));
        for name in rules
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter_map(|word| word.strip_prefix("shardgate_"))
        {
            assert!(during.keys().any(|series| series.split('{').next() == Some(name)), "{name}");
        }
        let mut silent = Vec::new();
        for _ in 0..100 {
            silent.push(
                TcpStream::connect(proxy.page_url().unwrap().split('/').nth(2).unwrap()).await.unwrap(),
            );
        }
        assert_eq!(get(proxy, "/healthz", "").await.0, 200);
        drop(silent);
        assert_eq!(get(proxy, "/", "Host: some.site\r\n").await.0, 403);
        assert_eq!(get(proxy, "/readyz", "").await, (200, "ready for 3 of 3 shards\n".to_owned()));
        cluster.shards.sets[2].members()[0].kill();
        eventually("the lease has lapsed", async || {
            get(proxy, "/readyz", "").await == (200, "ready for 2 of 3 shards\n".to_owned())
        })
        .await;
        let (status, page) = get(proxy, "/", "Host: localhost\r\n").await;
        assert!(
            status == 200
                && page.contains("shard-down")
                && metrics(proxy).await["lease_seconds{shard=rs2}"] == 0.0,
            "{page}"
        );
        cluster.shards.sets.iter().for_each(|set| set.members()[0].kill());
        eventually("it is unready", async || get(proxy, "/readyz", "").await.0 == 503).await;
        assert_eq!(get(proxy, "/healthz", "").await.0, 200);
    });
}

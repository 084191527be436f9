//! Balancing by load.

use std::time::Duration;

use bson::{Document, doc};
use futures_util::TryStreamExt;
use tokio::time::sleep;

use super::{BALANCER, KEYS, find, hot_key, ordinary, scattered, watched};
use crate::harness::{Db, eventually, number, run};
use crate::operating::operator::says;

/// About a second each, so that several periods' samples come in.
const QUIET_ROUNDS: usize = 7;

async fn log(db: &Db, name: &str, what: &str) -> Vec<Document> {
    db.config("changelog", doc! { "ns": db.ns(name), "what": what, "details.reason": { "$exists": true } })
        .await
}

async fn reads_by_shard(db: &Db) -> Vec<i64> {
    let mut counts = Vec::new();
    for shard in 0..3 {
        let pipeline = [
            doc! { "$collStats": { "latencyStats": {} } },
            doc! { "$project": { "n": "$latencyStats.reads.ops" } },
        ];
        let mut rows = db.direct(shard).collection::<Document>("range").aggregate(pipeline).await.unwrap();
        counts.push(number(&rows.try_next().await.unwrap().unwrap(), "n"));
    }
    counts
}

/// Around the proxy, or the balancer would first wait for this burst to leave its samples.
async fn fill(db: &Db, name: &str) {
    db.ranged(name, "k", &[KEYS / 3, KEYS * 2 / 3]).await;
    for shard in 0..3 {
        let own = (0..600).filter(|turn| scattered(*turn) * 3 / KEYS == shard as i64).map(ordinary);
        db.direct(shard).collection(name).insert_many(own).await.unwrap();
    }
}

async fn keep_busy(db: &Db) {
    let mut socket = db.socket().await;
    for turn in 0.. {
        for read in 0..3 {
            socket.ok(&db.name, find("range", hot_key(turn * 3 + read))).await;
        }
        socket.ok(&db.name, find("value", if turn % 5 == 0 { scattered(turn) } else { 7 })).await;
        socket
            .ok(
                &db.name,
                doc! { "insert": "rising", "documents": [{ "k": KEYS + turn }], "writeConcern": { "w": 1 } },
            )
            .await;
        sleep(Duration::from_millis(10)).await;
    }
}

#[test]
fn a_hot_range_is_spread_and_moves_stop_where_none_can_help() {
    run(async {
        let (db, _on) = (watched().await.db("heat").await, BALANCER.read().await);
        tokio::join!(fill(&db, "range"), fill(&db, "value"), db.ranged("rising", "k", &[100, 200]));
        for name in ["range", "value", "rising"] {
            says(&db, &format!("balancer --by-load heat.{name}"), 0, &format!("heat.{name}")).await;
        }
        let watch = async {
            eventually("a range has moved", async || !log(&db, "range", "moveChunk.from").await.is_empty())
                .await;
            let reads = loop {
                let (decisions, before) =
                    (log(&db, "range", "balanceByLoad.move").await.len(), reads_by_shard(&db).await);
                let moves = log(&db, "range", "moveChunk.from").await.len();
                let is_still = async || {
                    (
                        log(&db, "range", "balanceByLoad.move").await.len(),
                        log(&db, "range", "moveChunk.from").await.len(),
                    ) == (decisions, moves)
                };
                assert!(decisions <= 6, "the moves don't stop");
                let mut quiet = 0;
                while quiet < QUIET_ROUNDS && is_still().await {
                    db.await_round().await;
                    quiet += 1;
                }
                if is_still().await {
                    break Vec::from_iter(
                        reads_by_shard(&db).await.iter().zip(before).map(|(after, before)| after - before),
                    );
                }
            };
            assert!(reads.iter().all(|own| own * 100 <= reads.iter().sum::<i64>() * 45), "{reads:?}");
            for (name, words) in [("value", r#"the one value {k: Long("7")}"#), ("rising", "the key rises")] {
                eventually("it has said why it stays", async || {
                    !log(&db, name, "balanceByLoad.stay").await.is_empty()
                })
                .await;
                let said = log(&db, name, "balanceByLoad.stay").await;
                assert!(said.len() == 1 && said[0].to_string().contains(words), "{said:?}");
                assert_eq!(
                    (db.owners(name).await, log(&db, name, "balanceByLoad.move").await),
                    (vec![0, 1, 2], vec![])
                );
            }
        };
        tokio::select! {
            () = watch => {}
            () = keep_busy(&db) => {}
        }
        assert!(log(&db, "range", "moveChunk.from").await[0].to_string().contains("rs0 has"));
        assert_eq!(db.find("range", doc! {}).await.len(), 600);
    });
}

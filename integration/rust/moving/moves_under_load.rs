//! Chunks go back and forth while clients increment and scan.

use bson::doc;

use crate::harness::{Db, Traffic, run, shared};

const MOVES: usize = 20;

#[test]
fn ranged_chunks_move_unnoticed() {
    run(async {
        let db = shared().await.db("load_ranged").await;
        db.ranged("c", "k", &[100, 200]).await;
        let mut traffic = Traffic::new(&db).await;
        traffic.add_retrying_clients(&db);
        traffic.add_strict_clients(&db).await;
        shuffle(&[&db], &mut traffic).await;
        traffic.verify(&db).await;
    });
}

#[test]
#[ignore = "takes minutes, so `make test-long` runs it"]
fn hashed_chunks_move_unnoticed_through_two_proxies() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("load_hashed").await;
        let second = cluster.another_proxy().await;
        let other = cluster.shards.db(&second, &db.name).await;
        db.shard("c", doc! { "k": "hashed" }).await;
        let mut traffic = Traffic::new(&db).await;
        traffic.add_retrying_clients(&db);
        traffic.add_strict_clients(&other).await;
        shuffle(&[&db, &other], &mut traffic).await;
        traffic.verify(&db).await;
        second.shutdown().await;
    });
}

/// Sends one chunk after another to the next shard and back, asking each proxy in turn.
async fn shuffle(proxies: &[&Db], traffic: &mut Traffic) {
    let chunks = proxies[0].chunks("c").await;
    for trip in 0..MOVES / 2 {
        let (db, index) = (proxies[trip % proxies.len()], trip % chunks.len());
        let home = Db::owner(&chunks[index]);
        for to in [(home + 1) % 3, home] {
            db.move_chunk("c", &chunks[index], to, trip % 2 == 0).await;
            assert_eq!(db.owners("c").await[index], to);
            traffic.progress().await;
        }
    }
}

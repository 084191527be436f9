//! The subcommands that an operator runs against a live proxy.

use bson::doc;
use serde_json::Value;
use tokio::process::Command;

use crate::harness::{Db, Shards, run};

/// Its exit code, its stdout and its stderr.
pub async fn output(uri: &str, line: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardgate"));
    let output = command.args(line.split(' ')).env("SHARDGATE_URI", uri).output().await.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

/// Its exit code, and its stdout or, after a failure, its stderr.
pub async fn shardgate(db: &Db, line: &str) -> (i32, String) {
    let (code, stdout, stderr) = output(&format!("mongodb://{}/", db.address), line).await;
    (code, if matches!(code, 0 | 3) { stdout } else { stderr })
}

pub async fn says(db: &Db, line: &str, code: i32, words: &str) {
    let (found, text) = shardgate(db, line).await;
    assert!(found == code && text.contains(words), "`{line}` gave {found}: {text}");
}

pub async fn json(db: &Db, line: &str) -> Value {
    let (code, text) = shardgate(db, &format!("{line} --json")).await;
    assert_eq!(code, 0, "`{line}`: {text}");
    serde_json::from_str(&text).unwrap()
}

/// The megabytes that a dry run would move, rounded.
async fn would_move(db: &Db, line: &str) -> i64 {
    let (before, preview) = (json(db, "status").await, json(db, &format!("{line} --dry-run")).await);
    assert_eq!(json(db, "status").await["collections"], before["collections"], "`{line}` changed something");
    (preview["moves"].as_array().unwrap().iter().map(|flow| flow["bytes"].as_f64().unwrap()).sum::<f64>()
        / 1e6)
        .round() as i64
}

#[test]
fn a_set_grows_into_a_cluster_and_back_from_the_terminal() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let mut settings = shards.settings();
        settings.backend += "&timeoutMS=5000&socketTimeoutMS=5000&compressors=zstd,snappy";
        let proxy = shardgate::Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, "shop").await;
        db.fill("orders", 0..4000).await;
        db.fill("notes", 0..1000).await;
        says(&db, "status", 0, "No collection is sharded").await;
        says(
            &db,
            "balancer stop --chunk-size 1 --window 23:00-6:00 --max-rate 50",
            0,
            "stopped. Chunk size: 1.00 MiB. Window: 23:00-06:00. Limit: 50.00 MiB/s",
        )
        .await;
        says(&db, "balancer --window 25:00-6:00", 2, "23:00-06:00").await;
        says(&db, "balancer --window always", 0, "1.00 MiB. Limit").await;
        says(&db, &format!("add-shard {}", shards.sets[1].seed()), 0, "Added the shard rs1").await;

        says(&db, "shard shop.orders --key k:-1", 2, "1 or hashed").await;
        for slip in ["shop.ordres", "shpo.orders", "shop.Orders"] {
            says(&db, &format!("shard {slip} --key k"), 1, "did you mean shop.orders?").await;
        }
        says(&db, "shard shop.orders --key paddnig", 1, r#"did you mean "padding"?"#).await;
        says(&db, "shard shop.ordres --key k --force --dry-run", 0, "no data would move").await;
        assert_eq!(db.names_on(0).await, ["notes", "orders"]);
        says(&db, "shard shop.orders --key k --dry-run", 0, "It needs an index first").await;
        says(&db, "shard shop.orders --key k", 1, "no index for the shard key").await;
        db.ok(doc! { "createIndexes": "orders", "indexes": [{ "key": { "k": 1 }, "name": "k" }] }).await;
        assert_eq!(would_move(&db, "shard shop.orders --key k:1").await, 2);
        says(&db, r#"shard shop.orders --key {"k":1} --wait"#, 1, "balancer is stopped").await;
        assert_eq!(would_move(&db, "balancer start").await, 2);
        says(&db, "balancer start", 0, "on").await;
        says(&db, "balancer wait", 0, "on").await;
        db.admin(doc! { "cleanupOrphaned": db.ns("orders") }).await;
        assert!(db.counts("orders").await[1] >= 1400);
        says(&db, "balancer stop", 0, "stopped").await;
        says(&db, "status", 0, "shop.orders").await;

        assert_eq!(would_move(&db, "reshard shop.orders --key k:hashed").await, 4);
        says(&db, "reshard shop.orders --key K:hashed", 1, r#"did you mean "k"?"#).await;
        says(&db, "reshard shop.orders --key K:hashed --force --dry-run", 0, "would move").await;
        db.admin(doc! { "addShardToZone": "rs1", "zone": "eu" }).await;
        db.admin(doc! { "updateZoneKeyRange": db.ns("orders"), "min": { "k": 0 }, "max": { "k": 9 }, "zone": "eu" }).await;
        says(&db, "reshard shop.orders --key _id", 1, "--zones").await;
        let zones = "[{zone:'eu',min:{_id:{$minKey:1}},max:{_id:{$maxKey:1}}}]";
        says(&db, &format!("reshard shop.orders --key _id --zones {zones}"), 0, "is sharded").await;
        assert_eq!(db.counts("orders").await, [0, 4000]);
        says(&db, "reshard shop.orders --key k:hashed --chunks 8 --zones []", 0, "hashed").await;
        assert_eq!(json(&db, "status").await["collections"][0]["shards"][1]["chunks"], 4);
        says(&db, "reshard shop.orders --abort", 1, "not being resharded").await;
        says(&db, "move shop.orders --to rs1", 1, "--find").await;
        says(&db, r#"move shop.orders --to rs1 --find {"k":7}"#, 0, "is on rs1").await;
        says(&db, "move shop.orders --to rs0 --find {k:7}", 0, "is on rs0").await;
        db.admin(doc! { "cleanupOrphaned": db.ns("orders") }).await;
        let leftover = format!("mongodb://{}/?replicaSet=rs0&socketTimeoutMS=9000", db.address);
        says(&db, &format!("status --uri {leftover}"), 0, "shop.orders").await;
        assert_eq!(would_move(&db, "move shop.notes --to rs1").await, 1);
        says(&db, "move shop --to rs1", 0, "The database shop is on rs1").await;
        says(&db, "unshard shop.orders", 0, "no longer sharded").await;
        assert_eq!((db.counts("orders").await, db.counts("notes").await), (vec![0, 4000], vec![0, 1000]));

        crate::harness::eventually("nothing is listed", async || {
            db.config("collections", doc! {}).await.is_empty()
        })
        .await;
        assert_eq!(would_move(&db, "remove-shard rs1").await, 5);
        says(&db, "remove-shard rs1", 0, "Removed the shard rs1").await;
        assert_eq!((db.counts("orders").await, db.counts("notes").await), (vec![4000, 0], vec![1000, 0]));
        says(&db, "remove-shard rs0", 1, "last shard").await;
    });
}

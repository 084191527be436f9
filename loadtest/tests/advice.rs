//! The advisor's forecasts, against what sharding by those keys then measures.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use mongodb::Client;
use shardgate::dev::ReplicaSet;
use shardgate::{Proxy, Settings};
use tokio::process::Command;
use tokio::time::timeout;

const LOADED: i64 = 3000;

/// Each event ends a period of sampling, so the first parts the loading from the run.
async fn run(proxy: &Proxy, workload: &str, key: &str, rate: u32) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardgate-load"));
    command.args([
        "run",
        workload,
        "--uri",
        &proxy.uri(),
        "--key",
        key,
        "--database",
        workload,
        "--connections=4",
    ]);
    command.args(["--warm-up=0", "--seconds=3", &format!("--documents={LOADED}"), &format!("--rate={rate}")]);
    command
        .args((0..3).map(|second| format!(r#"--event={second}s {{"diagnoseCluster": 1}}"#)))
        .kill_on_drop(true);
    let output = timeout(Duration::from_secs(240), command.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// How many requests of this command have gone to one shard, and how many to several.
fn fan_outs(proxy: &Proxy, command: &str) -> [f64; 2] {
    let (mut stream, mut text) =
        (TcpStream::connect(proxy.page_url().unwrap().split('/').nth(2).unwrap()).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut text).unwrap();
    ["one", "many"].map(|shards| {
        let name = format!(r#"shardgate_request_seconds_count{{command="{command}",shards="{shards}"}} "#);
        text.lines().find_map(|line| line.strip_prefix(&name)).map_or(0.0, |count| count.parse().unwrap())
    })
}

/// The shards' shares of a sum over their documents, the largest first.
async fn spread(sets: &[ReplicaSet], workload: &str, summand: Document) -> Vec<f64> {
    let mut sums = Vec::new();
    for set in sets {
        let documents = Client::with_uri_str(set.tool_uri())
            .await
            .unwrap()
            .database(workload)
            .collection::<Document>("documents");
        let sum = doc! { "$group": { "_id": 0, "sum": { "$sum": { "$toDouble": &summand } } } };
        let row = documents.aggregate([sum]).await.unwrap().try_next().await.unwrap();
        sums.push(row.map_or(0.0, |row| row.get_f64("sum").unwrap()));
    }
    sums.sort_by(|a, b| b.total_cmp(a));
    sums.iter().map(|own| own / sums.iter().sum::<f64>()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn forecasts_come_within_ten_points() {
    let sets = try_join_all(["rs0", "rs1", "rs2"].map(|name| ReplicaSet::start(name, 1))).await.unwrap();
    let mut settings = Settings::new(sets[0].uri());
    settings.listen.set_port(0);
    settings.http = Some(settings.listen);
    let proxy = Proxy::start(settings).await.unwrap();
    let admin = Client::with_uri_str(proxy.uri()).await.unwrap().database("admin");
    for set in &sets[1..] {
        admin.run_command(doc! { "addShard": set.seed() }).await.unwrap();
    }
    for (workload, rate, keys) in [
        ("readings", 150, [("device:hashed", doc! { "device": "hashed" }), ("time:1", doc! { "time": 1 })]),
        (
            "orders",
            300,
            [("tenant:1,_id:1", doc! { "tenant": 1, "_id": 1 }), ("_id:hashed", doc! { "_id": "hashed" })],
        ),
    ] {
        // A key that tells nothing of the others.
        run(&proxy, workload, "text:hashed", rate).await;
        let patterns = Vec::from_iter(keys.iter().map(|(_, pattern)| pattern));
        let ask =
            doc! { "adviseShardKey": format!("{workload}.documents"), "keys": patterns, "lastSeconds": 3 };
        let advice = admin.run_command(ask).await.unwrap();
        for (key, pattern) in keys {
            let mut ratings = advice.get_array("keys").unwrap().iter().filter_map(Bson::as_document);
            let rating = ratings.find(|rating| rating.get_document("pattern").unwrap() == &pattern).unwrap();
            let before = ["find", "update"].map(|command| fan_outs(&proxy, command));
            run(&proxy, workload, key, rate).await;
            let [reads, updates] = [("find", before[0]), ("update", before[1])].map(|(command, before)| {
                let after = fan_outs(&proxy, command);
                [after[0] - before[0], after[1] - before[1]]
            });
            let is_new = doc! { "$gte": ["$_id", LOADED] };
            let bytes =
                spread(&sets, workload, doc! { "$cond": [&is_new, 0, { "$bsonSize": "$$ROOT" }] }).await;
            let writes = spread(&sets, workload, doc! { "$add": ["$n", { "$toInt": &is_new }] }).await;
            // Each inserted document goes to one shard, and so must each update here.
            assert_eq!(updates[1], 0.0);
            for (name, measured) in [
                ("bytesSpread", bytes),
                ("writesSpread", writes),
                ("singleShardReads", vec![reads[0] / (reads[0] + reads[1])]),
                ("singleShardWrites", vec![1.0]),
            ] {
                let told = rating.get_array(name).cloned().unwrap_or_else(|_| vec![rating[name].clone()]);
                let told = Vec::from_iter(told.iter().map(|share| share.as_f64().unwrap()));
                println!("{workload} by {key}, {name}: forecast {told:.2?}, measured {measured:.2?}");
                assert!(
                    told.len() == measured.len()
                        && told.iter().zip(&measured).all(|(a, b)| (a - b).abs() <= 0.1)
                );
            }
        }
    }
}

//! Sets that guard themselves against costly queries, with the account that the manual gives.

use std::time::Duration;

use bson::{Document, doc};
use futures_util::{StreamExt, TryStreamExt};
use mongodb::Client;
use shardgate::Step;
use tokio::time::timeout;

use super::{Secured, Sets, admin, log_in, outcome};
use crate::harness::{eventually, number, rows, run};

const DOCUMENTS: i64 = 5000;

/// Shards, moves, reshards, renames and drops a collection, and uses it in between.
async fn go_through_a_life(guard: impl AsyncFn(&Client) -> bool) {
    let sets = Sets::start(&[1, 1]).await;
    for index in 0..2 {
        if !guard(&log_in(&sets.uri(index), "root").await).await {
            return;
        }
    }
    let cluster = Secured::start(sets).await;
    let (root, app) = (&cluster.root, cluster.root.database("app"));
    let step = async |command: Document| {
        timeout(Duration::from_secs(90), admin(root, command.clone()))
            .await
            .unwrap_or_else(|_| panic!("{command} hangs"))
    };
    step(doc! { "addShard": cluster.sets.sets[1].seed() }).await;
    step(doc! { "balancerStop": 1 }).await;
    let c = app.collection::<Document>("c");
    step(doc! { "shardCollection": "app.c", "key": { "k": 1 } }).await;
    c.insert_many((0..DOCUMENTS).map(|k| doc! { "_id": k, "k": k, "j": -k })).await.unwrap();
    step(doc! { "split": "app.c", "find": { "k": 0 } }).await;
    step(doc! { "split": "app.c", "middle": { "k": DOCUMENTS - 100 } }).await;
    for k in [DOCUMENTS - 101, DOCUMENTS] {
        step(doc! { "moveChunk": "app.c", "find": { "k": k }, "to": "rs1", "_waitForDelete": true }).await;
    }
    let stop = cluster.proxy.stop_at("app.c", Step::Copied);
    let moving =
        step(doc! { "moveChunk": "app.c", "find": { "k": DOCUMENTS }, "to": "rs0", "_waitForDelete": true });
    let reading = async {
        stop.reached().await;
        // The shards get the ownership filter, which no index serves.
        assert_eq!(c.count_documents(doc! {}).await.unwrap(), DOCUMENTS as u64);
        assert_eq!(c.find(doc! {}).await.unwrap().map(Result::unwrap).count().await, DOCUMENTS as usize);
        drop(stop);
    };
    tokio::join!(moving, reading);

    let create = doc! { "createIndexes": "c", "indexes": [{ "key": { "j": 1 }, "name": "j" }] };
    assert_eq!(outcome(&app, create).await, 0);
    let keyless = c.update_one(doc! { "j": 1 }, vec![doc! { "$set": { "k": { "$add": ["$j", 1] } } }]);
    assert!(keyless.upsert(true).await.unwrap().upserted_id.is_some());
    let chunks = root.database("config").collection::<Document>("chunks");
    let moved: Vec<_> = chunks.find(doc! { "shard": "rs1" }).await.unwrap().try_collect().await.unwrap();
    assert_eq!(moved.len(), 1);
    assert_eq!(rows(&step(doc! { "checkCluster": 1 }).await, "findings"), []);
    for report in
        [doc! { "clusterStatus": 1 }, doc! { "diagnoseCluster": 1 }, doc! { "adviseShardKey": "app.c" }]
    {
        step(report).await;
    }

    step(doc! { "reshardCollection": "app.c", "key": { "j": 1 }, "numInitialChunks": 2 }).await;
    step(doc! { "renameCollection": "app.c", "to": "app.d" }).await;
    assert_eq!(number(&app.run_command(doc! { "count": "d" }).await.unwrap(), "n"), DOCUMENTS + 1);
    assert_eq!(outcome(&app, doc! { "drop": "d" }).await, 0);
    let listed = root.database("config").collection::<Document>("collections");
    eventually("it is unlisted", async || listed.find_one(doc! {}).await.unwrap().is_none()).await;
}

#[test]
fn the_proxys_own_work_goes_on_under_notablescan() {
    run(go_through_a_life(async |set| {
        admin(set, doc! { "setParameter": 1, "notablescan": true }).await;
        true
    }));
}

/// `root` is exempt from the limit, and the proxy's account is not.
#[test]
fn the_proxys_own_work_goes_on_under_a_default_time_limit() {
    run(go_through_a_life(async |set| {
        let has_limit = number(&admin(set, doc! { "hello": 1 }).await, "maxWireVersion") >= 25;
        if has_limit {
            admin(set, doc! { "setClusterParameter": { "defaultMaxTimeMS": { "readOperations": 1 } } }).await;
        }
        has_limit
    }));
}

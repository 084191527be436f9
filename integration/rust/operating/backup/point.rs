//! `shardgate restore-point`, and a new cluster from copies of the replica sets.

use bson::{Document, Timestamp, doc};
use shardgate::dev::ReplicaSet;
use shardgate::{Proxy, Recovery};

use super::{assert_balanced, open_bank, under_transfers};
use crate::harness::socket::batch;
use crate::harness::{Cluster, Shards, Socket, ids, run};
use crate::operating::operator::{json, says};

/// Copies what a replica set had at a time, as a dump and its oplog would.
async fn restore(from: &ReplicaSet, to: &ReplicaSet, time: Timestamp) {
    let (mut from, mut to) = (
        Socket::connect(from.members()[0].address()).await,
        Socket::connect(to.members()[0].address()).await,
    );
    for database in ["_shardgate", "bank"] {
        for listed in from
            .query(database, doc! { "listCollections": 1, "filter": { "name": { "$ne": "system.views" } } })
            .await
        {
            let (name, options) = (listed.get_str("name").unwrap(), listed.get_document("options").unwrap());
            to.ok(database, Document::from_iter(doc! { "create": name }.into_iter().chain(options.clone())))
                .await;
            if options.contains_key("viewOn") || options.contains_key("capped") {
                continue;
            }
            let indexes = from.query(database, doc! { "listIndexes": name }).await;
            to.ok(database, doc! { "createIndexes": name, "indexes": indexes }).await;
            let documents = from
                .query(
                    database,
                    doc! { "find": name, "readConcern": { "level": "snapshot", "atClusterTime": time } },
                )
                .await;
            if !documents.is_empty() {
                to.ok(database, doc! { "insert": name, "documents": documents }).await;
            }
        }
    }
}

#[test]
fn copies_of_the_sets_at_a_restore_point_become_a_cluster_under_new_names() {
    run(async {
        let start = async |name| ReplicaSet::start(name, 1).await.unwrap();
        let (original, first, second) =
            tokio::join!(Cluster::start(&[1, 1]), start("stage0"), start("stage1"));
        let (bank, copies) = (original.db("bank").await, Shards::of(vec![first, second]).await);
        open_bank(&bank).await;
        // An open cursor keeps the orphans of a move, one of which is then outdated.
        bank.shard("cards", doc! { "_id": 1 }).await;
        bank.insert("cards", (1..=3).map(|id| doc! { "_id": id })).await;
        assert_ne!(batch(&bank.ok(doc! { "find": "cards", "batchSize": 1 }).await).1, 0);
        bank.admin(doc! { "moveChunk": bank.ns("cards"), "find": { "_id": 1 }, "to": "rs1" }).await;
        bank.ok(doc! { "delete": "cards", "deletes": [{ "q": { "_id": 2 }, "limit": 1 }] }).await;

        let point = under_transfers(&bank, json(&bank, "restore-point")).await;
        let part = |name: &str| point["clusterTime"][name].as_u64().unwrap() as u32;
        let time = Timestamp { time: part("t"), increment: part("i") };
        assert_eq!(point["oplogLimit"], format!("{}:{}", time.time, time.increment + 1));
        restore(&original.shards.sets[0], &copies.sets[0], time).await;
        restore(&original.shards.sets[1], &copies.sets[1], time).await;

        let (settings, restore_point) = (copies.settings(), point["name"].as_str().unwrap().parse().ok());
        let shards = vec![format!("rs1={}", copies.sets[1].seed())];
        let recovery = Recovery { shards, restore_point, ..Recovery::default() };
        let (mut swapped, mut originals) = (settings.clone(), settings.clone());
        (swapped.catalog, swapped.backend) = (Some(copies.sets[0].uri()), copies.sets[1].uri());
        originals.backend = original.shards.sets[0].uri();
        for (wrong, settings, words) in [
            (
                Recovery { shards: Vec::new(), ..recovery.clone() },
                &settings,
                "rs1 is not at the restore point",
            ),
            (
                Recovery { restore_point: None, ..recovery.clone() },
                &originals,
                "only in a copy of the whole cluster",
            ),
            (recovery.clone(), &swapped, "both give the address of rs1"),
        ] {
            let refusal = format!("{:#}", wrong.run(settings).await.unwrap_err());
            assert!(refusal.contains(words), "{refusal}");
        }
        assert_eq!(recovery.run(&settings).await.unwrap().outcome, "Recovered. Start the proxies.");

        assert!(
            recovery.run(&settings).await.unwrap_err().to_string().contains("is not at the restore point")
        );

        let proxy = Proxy::start(settings).await.unwrap();
        let copy = copies.db(&proxy, "bank").await;
        assert_balanced(&copy).await;
        assert_eq!(ids(&copy.find("cards", doc! {}).await), [1, 3]);
        copy.await_settled("cards").await;
        assert_eq!(copy.placement("cards").await, [vec![], vec![1, 3]]);
        copy.move_key("accounts", doc! { "branch": 0 }, 1).await;
        assert_balanced(&copy).await;
        says(&copy, "check", 0, "").await;
        assert_balanced(&bank).await;
    });
}

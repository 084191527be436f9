//! `shardgate advise`, on collections that aren't sharded yet.

use bson::oid::ObjectId;
use bson::{Document, doc};
use futures_util::TryStreamExt;
use serde_json::Value;

use super::{scattered, send, watched};
use crate::harness::{Cluster, Db, eventually, rows, run};
use crate::operating::operator::{json, says};

fn order(number: i64) -> Document {
    let mut order = doc! {
        "customer": format!("secret-{}", scattered(number) % 400), "placed": number, "status": number % 3,
        "tenant": if number % 2 == 0 { 0 } else { scattered(number) }, "tags": ["a", "b"],
    };
    order.extend((number % 2 == 0).then(|| ("coupon".to_owned(), scattered(number).into())));
    order
}

async fn shop(name: &str) -> Db {
    let db = watched().await.db(name).await;
    db.direct(0).collection("orders").insert_many((0..1500).map(order)).await.unwrap();
    db
}

fn by_customer(turn: i64) -> Document {
    doc! { "customer": order(turn).get("customer") }
}

async fn rate(db: &Db, key: &str) -> Value {
    json(db, &format!("advise {} --key {key}", db.ns("orders"))).await["keys"][0].take()
}

#[test]
fn it_names_each_keys_fault_and_its_commands_shard_by_the_best() {
    run(async {
        let db = shop("advise_shop").await;
        send(&db, 400, |turn| match turn % 4 {
            0 => doc! { "insert": "orders", "documents": [order(1500 + turn)] },
            1 => doc! { "update": "orders", "updates": [{ "q": by_customer(turn), "u": { "$set": { "status": 1 } } }] },
            _ => doc! { "find": "orders", "filter": by_customer(turn), "sort": { "placed": -1 } },
        })
        .await;
        for (key, verdict, words) in [
            ("placed:1", "poor", "It rises with time"),
            ("status:1", "poor", "only 3 values"),
            ("status:1", "poor", "changes [status]` changes status"),
            ("tenant:hashed", "poor", "{tenant: Long(\\\"0\\\")} has 53%"),
            ("coupon:1", "poor", "47% of the documents lack it"),
            ("tags:1", "impossible", "an array"),
            ("_id:hashed", "poor", "100% of the reads would go to several shards"),
            ("customer:1,placed:1", "good", r#""faults":[]"#),
        ] {
            let rating = rate(&db, key).await;
            assert!(rating["verdict"] == verdict && rating.to_string().contains(words), "{key}: {rating:#}");
        }
        says(&db, "advise advise_shop.orders --shards 4", 0, "50%  find {customer: ?} sort {placed: -1}")
            .await;

        let advice = json(&db, "advise advise_shop.orders").await;
        assert_eq!(
            (&advice["doubts"], &advice["keys"][0]["singleShardReads"]),
            (&serde_json::json!([]), &1.0.into()),
            "{advice:#}"
        );
        let key = advice["keys"][0]["key"].as_str().unwrap();
        let commands = [
            format!(r#"db.getSiblingDB("advise_shop").getCollection("orders").createIndex({key})"#),
            format!(r#"sh.shardCollection("advise_shop.orders", {key})"#),
        ];
        assert!(
            key.starts_with("{customer: ") && advice["commands"] == serde_json::json!(commands),
            "{advice:#}"
        );
        assert_eq!(db.listing("orders").await, None);

        let catalog = watched().await.shards.direct[0]
            .database("_shardgate")
            .collection::<bson::RawDocumentBuf>("traffic");
        let stored: Vec<_> =
            catalog.find(doc! { "ns": db.ns("orders") }).await.unwrap().try_collect().await.unwrap();
        assert!(
            !stored.is_empty()
                && stored.iter().all(|record| !String::from_utf8_lossy(record.as_bytes()).contains("secret"))
        );

        let pattern = bson::serialize_to_document(&advice["keys"][0]["pattern"]).unwrap();
        db.ok(doc! { "createIndexes": "orders", "indexes": [{ "key": &pattern, "name": "key" }] }).await;
        db.shard("orders", pattern).await;
        says(&db, "advise advise_shop.orders", 0, "Keep the present key").await;
    });
}

#[test]
fn it_counts_a_unique_index_and_transactions_on_several_shards_as_costs() {
    run(async {
        let db = shop("advise_refusals").await;
        db.ok(doc! { "createIndexes": "orders", "indexes": [{ "key": { "placed": 1 }, "name": "placed", "unique": true }] }).await;
        let mut session = db.client.start_session().await.unwrap();
        for turn in 0..30 {
            session.start_transaction().await.unwrap();
            for status in [0, 1] {
                let mut filter = by_customer(turn);
                filter.insert("status", status);
                db.collection("orders")
                    .update_one(filter, doc! { "$inc": { "n": 1 } })
                    .session(&mut session)
                    .await
                    .unwrap();
            }
            session.commit_transaction().await.unwrap();
        }
        let (together, apart) = (rate(&db, "customer:hashed").await, rate(&db, "status:1").await);
        let has = |rating: &Value, words| rating["refusals"].to_string().contains(words);
        assert!(
            together["verdict"] == "fair"
                && together["faults"].to_string().contains("The unique index {placed: 1}"),
            "{together:#}"
        );
        assert_eq!(together["singleShardTransactions"], 1.0, "{together:#}");
        let cost = "100% of the transactions would write on several shards";
        assert!(apart["faults"].to_string().contains(cost) && !has(&apart, "transaction"), "{apart:#}");
        says(&db, "advise advise_refusals.orders --key status:1", 0, "of writes, 0% of transactions").await;
        assert!(!rate(&db, "placed:hashed").await.to_string().contains("unique index"));
        assert!(together["ids"].to_string().contains("uniqueIds"), "{together:#}");
        assert_eq!(rate(&db, "_id:hashed").await["ids"], Value::Null);
    });
}

#[test]
fn it_says_when_the_evidence_is_thin_or_there_is_none() {
    run(async {
        let db = shop("advise_thin").await;
        says(&db, "advise advise_thin.orders", 0, "The evidence is thin:\n  No reads were sampled").await;
        assert_eq!(rate(&db, "placed:1").await["trend"], "rises");
        let mut socket = db.socket().await;
        for id in [doc! { "$eq": { "$oid": "unparsed" } }, doc! { "$eq": bson::Bson::Undefined }] {
            socket.command(&db.name, doc! { "find": "orders", "filter": { "_id": id } }).await;
        }
        assert_eq!(rate(&db, "placed:1").await["trend"], "rises");
        db.ok(doc! { "create": "empty" }).await;
        db.ok(doc! { "create": "view", "viewOn": "orders" }).await;
        for (line, code, words) in [
            ("advise_thin.empty", 1, "is empty"),
            ("advise_thin.view", 1, "it is a view"),
            ("advise_thin.absent", 1, "does not exist"),
            ("advise_thin", 0, "A plan for"),
            ("advise_thin.orders --key a:hashed,b:hashed", 1, "hash at most one"),
            ("advise_thin.orders --key nowhere", 0, "None of these keys"),
            ("advise_thin.orders --shards 1", 2, "2..=1000"),
        ] {
            says(&db, &format!("advise {line}"), code, words).await;
        }
    });
}

#[test]
fn it_plans_a_whole_database_by_its_joins_transactions_and_queues() {
    run(async {
        // No other test shares these samples.
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let db = cluster.db("advise_all").await;
        let (user, text) = (|turn: i64| scattered(turn) % 500, "x".repeat(200));
        db.insert("users", (0..500).map(|id| doc! { "_id": id })).await;
        db.insert("orders", (0..1500).map(|id| doc! { "_id": id, "user": user(id), "text": &text })).await;
        db.insert("payments", (0..1500).map(|id| doc! { "_id": id, "payer": user(id), "text": &text })).await;
        db.insert("jobs", (0..1500).map(|id| doc! { "_id": id, "due": scattered(id), "text": &text })).await;
        db.insert("settings", [doc! { "_id": 1 }]).await;
        // The import's samples would outweigh those of the application.
        json(&db, "advise advise_all.settings").await;
        cluster.shards.direct[0]
            .database("_shardgate")
            .collection::<Document>("traffic")
            .delete_many(doc! {})
            .await
            .unwrap();

        let join = doc! { "$lookup": { "from": "orders", "localField": "_id", "foreignField": "user", "as": "orders" } };
        send(&db, 120, |turn| match turn % 2 {
            0 => doc! { "aggregate": "users", "pipeline": [{ "$match": { "_id": user(turn) } }, &join], "cursor": {} },
            _ => doc! { "findAndModify": "jobs", "query": { "taken": null }, "sort": { "due": 1 }, "update": { "$set": { "taken": 1 } } },
        })
        .await;
        let mut session = db.client.start_session().await.unwrap();
        for turn in 0..40 {
            session.start_transaction().await.unwrap();
            for (name, field) in [("users", "_id"), ("payments", "payer")] {
                db.collection(name)
                    .update_one(doc! { field: user(turn) }, doc! { "$inc": { "n": 1 } })
                    .session(&mut session)
                    .await
                    .unwrap();
            }
            session.commit_transaction().await.unwrap();
        }
        db.find("jobs", doc! { "_id": 1 }).await;

        let plan = json(&db, "advise advise_all").await;
        let of = |name: &str| {
            plan["collections"].as_array().unwrap().iter().find(|own| own["ns"] == db.ns(name)).unwrap()
        };
        let anchors = ["users", "orders", "payments"]
            .map(|name| of(name)["colocateWith"].as_str().map_or(db.ns(name), str::to_owned));
        assert!(anchors.iter().all(|own| *own == anchors[0]), "{plan:#}");
        let keys = ["users", "orders", "payments", "jobs", "settings"].map(|name| of(name)["key"].as_str());
        assert_eq!(
            keys,
            [
                Some(r#"{_id: "hashed"}"#),
                Some(r#"{user: "hashed"}"#),
                Some(r#"{payer: "hashed"}"#),
                None,
                None
            ],
            "{plan:#}"
        );
        assert!(
            of("jobs").to_string().contains("as in a queue")
                && of("settings").to_string().contains("too little"),
            "{plan:#}"
        );
        says(&db, "advise advise_all", 0, "colocateWith: ").await;
        says(&db, "advise advise_all.orders", 0, "join from users {user: ?}").await;
        says(&db, "advise advise_all.jobs --key _id:hashed", 0, "? of reads").await;
    });
}

#[test]
fn a_reference_to_the_newest_parents_rises() {
    run(async {
        let db = watched().await.db("advise_parents").await;
        let parents = Vec::from_iter((0..300).map(|_| ObjectId::new()));
        // The old documents are stored in no order, and the new ones go to the last few parents in no order.
        db.direct(0)
            .collection("orders")
            .insert_many((0..900).map(|turn| doc! { "parent": parents[scattered(turn) as usize % 300] }))
            .await
            .unwrap();
        send(&db, 200, |turn| doc! { "insert": "orders", "documents": [{ "_id": turn, "parent": parents[292 + scattered(turn) as usize % 8] }] }).await;
        assert_eq!(rate(&db, "parent:1").await["trend"], "rises");

        db.ranged("sick", "parent", &[parents[100], parents[200]]).await;
        eventually("the doctor names the key", async || {
            send(&db, 200, |turn| doc! { "insert": "sick", "documents": [{ "parent": parents[292 + scattered(turn) as usize % 8] }] }).await;
            let findings = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
            findings.iter().any(|own| own.get_str("ns").is_ok_and(|ns| ns == db.ns("sick")) && own.get_str("kind").unwrap() == "rising-key")
        })
        .await;
    });
}

//! The one order of events on all shards.

use bson::{Document, doc};

use super::{Stream, fixture, summary};
use crate::harness::{Cluster, Transaction, eventually, run};

fn data(event: &Document) -> &str {
    event.get_document("_id").unwrap().get_str("_data").unwrap()
}

#[test]
fn events_come_as_the_client_made_them_and_a_restart_from_any_time_loses_none() {
    run(async {
        let db = fixture("stream_one_order").await;
        let mut stream = Stream::of(&db, doc! {}).await;
        for id in 0..40 {
            // Most writes go to one shard, whose own clock would run ahead of the other's.
            db.insert("c", [doc! { "_id": id, "k": if id % 5 == 4 { 1 } else { -1 } }]).await;
        }
        let (events, expected) =
            (stream.take(40).await, Vec::from_iter((0..40).map(|id| format!("insert {id}"))));
        assert_eq!(Vec::from_iter(events.iter().map(summary)), expected);
        assert!(events.is_sorted_by(|a, b| data(a) < data(b)), "the tokens must sort");
        for (at, event) in events.iter().enumerate().step_by(3) {
            let mut stream = Stream::of(&db, doc! { "startAtOperationTime": event.get("clusterTime") }).await;
            assert_eq!(stream.summary(40 - at).await, expected[at..]);
        }
    });
}

#[test]
fn a_transactions_events_on_all_shards_name_its_session() {
    run(async {
        let db = fixture("stream_transaction").await;
        db.await_settled("c").await;
        let (mut stream, mut transaction) = (Stream::of(&db, doc! {}).await, Transaction::new());
        for (id, k) in [(1, -1), (2, 1)] {
            transaction.ok(&db, doc! { "insert": "c", "documents": [{ "_id": id, "k": k }] }).await;
        }
        transaction.commit(&db).await;
        db.insert("c", [doc! { "_id": 3, "k": -1 }]).await;
        let events = stream.take(3).await;
        assert_eq!(Vec::from_iter(events.iter().map(summary)), ["insert 1", "insert 2", "insert 3"]);
        for event in &events[..2] {
            assert_eq!(event.get_document("lsid").unwrap().get("id"), transaction.lsid.get("id"));
            assert_eq!(event.get_i64("txnNumber").unwrap(), transaction.number);
        }
    });
}

#[test]
fn an_idle_stream_sends_its_shards_nothing() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("stream_idle").await;
        db.ranged("c", "k", &[0]).await;
        db.await_settled("c").await;
        let mut stream = Stream::of(&db, doc! {}).await;
        let reads = async || {
            let profile = db.direct(1).collection::<Document>("system.profile");
            profile.count_documents(doc! { "appName": "shardgate-watch" }).await.unwrap()
        };
        db.direct(1).run_command(doc! { "profile": 2 }).await.unwrap();
        eventually("a run of getMores reaches no shard", async || {
            let before = reads().await;
            for _ in 0..10 {
                assert_eq!(stream.batch(1).await, []);
            }
            reads().await == before
        })
        .await;
        let before = reads().await;
        db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;
        assert_eq!(stream.summary(1).await, ["insert 1"]);
        assert!(reads().await > before);
    });
}

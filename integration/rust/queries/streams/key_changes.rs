//! A document that changes shards gives the event that it would on one replica set.

use bson::{Document, doc};
use shardgate::Step;

use super::{Stream, fixture};
use crate::harness::{Cluster, Db, only, run, shared};

fn update(filter: Document, change: Document, multi: bool) -> Document {
    doc! { "update": "c", "updates": [{ "q": filter, "u": change, "multi": multi }] }
}

async fn play(db: &Db) {
    db.ok(update(doc! { "_id": 1 }, doc! { "$set": { "k": 5, "a.b": 1 }, "$unset": { "gone": 1 } }, false))
        .await;
    db.ok(update(doc! { "_id": 1 }, doc! { "k": -5 }, false)).await;
    db.ok(update(doc! { "_id": { "$gt": 1 } }, doc! { "$mul": { "k": -1 } }, true)).await;
    db.ok(doc! { "delete": "c", "deletes": [{ "q": { "_id": 1 }, "limit": 1 }] }).await;
}

fn contents(events: &[Document]) -> Vec<Document> {
    let fields = [
        "operationType",
        "documentKey",
        "updateDescription",
        "fullDocument",
        "fullDocumentBeforeChange",
        "lsid",
    ];
    events.iter().map(|event| only(event, &fields)).collect()
}

#[test]
fn a_key_change_is_one_event_under_any_pipeline_and_from_any_token() {
    run(async {
        let (db, plain) = (fixture("stream_keys").await, shared().await.db("stream_keys_plain").await);
        let images = doc! { "fullDocument": "required", "fullDocumentBeforeChange": "required" };
        let deletes = [
            doc! { "$match": { "operationType": { "$in": ["delete", "insert"] } } },
            doc! { "$project": { "documentKey": 1 } },
        ];
        let mut seen = Vec::new();
        for db in [&plain, &db] {
            db.insert("c", (1..5).map(|id| doc! { "_id": id, "k": -id, "gone": true })).await;
            db.ok(doc! { "collMod": "c", "changeStreamPreAndPostImages": { "enabled": true } }).await;
            let mut all = Stream::of(db, images.clone()).await;
            let mut filtered = Stream::open(db.address, &db.name, "c", doc! {}, &deletes).await;
            play(db).await;
            // Batches of one event end between a mark and its deletes.
            let mut events = Vec::new();
            for _ in 0..6 {
                events.extend(all.take(1).await);
            }
            assert_eq!(contents(&filtered.take(1).await), [doc! { "documentKey": { "_id": 1 } }]);
            assert_eq!(filtered.batch(10).await, []);
            seen.push(events);
        }
        assert_eq!(contents(&seen[1]), contents(&seen[0]));
        for (at, event) in seen[1][..5].iter().enumerate() {
            let mut options = images.clone();
            options.insert("resumeAfter", &event["_id"]);
            assert_eq!(
                contents(&Stream::of(&db, options).await.take(5 - at).await),
                contents(&seen[0][at + 1..])
            );
        }
    });
}

#[test]
fn a_delete_that_the_old_shard_has_to_redo_is_no_event() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("stream_keys_redo").await;
        db.ranged("c", "k", &[0]).await;
        db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;
        let mut stream = Stream::of(&db, doc! {}).await;
        let committing = cluster.proxy.stop_at(&db.ns("c"), Step::Before("commit participant"));
        let fault = async {
            committing.reached().await;
            cluster.shards.direct[1].database("admin").run_command(doc! { "killAllSessions": [] }).await.ok();
            drop(committing);
        };
        // The receipt makes rs0 the deciding shard.
        let mut write = update(doc! { "_id": 1 }, doc! { "$set": { "k": -1 } }, false);
        write.extend(doc! { "lsid": crate::harness::socket::session(), "txnNumber": 1_i64 });
        tokio::join!(db.ok(write), fault);
        db.insert("c", [doc! { "_id": 2, "k": 2 }]).await;
        assert_eq!(stream.summary(2).await, ["update 1", "insert 2"]);
        assert_eq!(db.placement("c").await, [[1], [2]]);
    });
}

//! How proxies hear of the catalog's changes.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Client;

use crate::harness::{Cluster, eventually, number, run};

async fn await_tailing(set: &Client) {
    let pipeline = [
        doc! { "$currentOp": { "allUsers": true, "idleCursors": true } },
        doc! { "$match": { "cursor.tailable": true } },
    ];
    eventually("both proxies tail the notes, and nothing else", async || {
        let cursors = set.database("admin").aggregate(pipeline.clone()).await.unwrap();
        let cursors: Vec<Document> = cursors.try_collect().await.unwrap();
        cursors.len() == 2 && cursors.iter().all(|own| own.get_str("ns").unwrap() == "_shardgate.bell")
    })
    .await;
}

/// Waits until both proxies have told the gate that they have the catalog's version.
async fn await_both(set: &Client) {
    let record = async |name| {
        set.database("_shardgate").collection::<Document>(name).find_one(doc! {}).await.unwrap().unwrap()
    };
    let version = number(&record("routing").await, "version");
    eventually("both proxies have the routing", async || {
        let gate = record("gate").await;
        let entries = gate.get_document("proxies").unwrap().values();
        let acknowledged = entries.map(|entry| entry.as_document().unwrap().get_document("acknowledged"));
        acknowledged.filter(|own| number(own.as_ref().unwrap(), "loaded") >= version).count() == 2
    })
    .await;
}

#[test]
fn proxies_tail_only_their_own_notes_and_not_the_first_shards_writes() {
    run(async {
        let cluster = Cluster::start(&[1]).await;
        let (other, set) = (cluster.another_proxy().await, &cluster.shards.direct[0]);
        cluster.db("app").await.shard("c", doc! { "k": 1 }).await;
        await_both(set).await;

        let bell = set.database("_shardgate").collection::<Document>("bell");
        for subject in ["routing", "jobs"] {
            eventually("it is noted", async || {
                bell.find_one(doc! { subject: true }).await.unwrap().is_some()
            })
            .await;
        }
        await_tailing(set).await;
        other.shutdown().await;
    });
}

#[test]
fn a_change_without_a_note_is_found_and_a_spoilt_bell_is_made_again() {
    run(async {
        let cluster = Cluster::start(&[1]).await;
        let (other, set) = (cluster.another_proxy().await, &cluster.shards.direct[0]);
        let own = set.database("_shardgate");
        // As from a leader that died between its commit and its note.
        let raise = doc! { "$inc": { "version": 1_i64 } };
        own.collection::<Document>("routing").update_one(doc! {}, raise).await.unwrap();
        await_both(set).await;

        // As when a note is written after a drop.
        own.collection::<Document>("plain").insert_one(doc! {}).await.unwrap();
        let rename =
            doc! { "renameCollection": "_shardgate.plain", "to": "_shardgate.bell", "dropTarget": true };
        set.database("admin").run_command(rename).await.unwrap();
        let db = cluster.shards.db(&other, "app").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.split("c", doc! { "k": 0 }).await;
        assert_eq!(db.chunks("c").await.len(), 2);
        await_both(set).await;
        let capped = doc! { "name": "bell", "options.capped": true };
        eventually("it is capped again", async || {
            !own.list_collection_names().filter(capped.clone()).await.unwrap().is_empty()
        })
        .await;
        await_tailing(set).await;
        other.shutdown().await;
    });
}

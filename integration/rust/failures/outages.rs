//! A shard that is paused or dead holds up only the requests that need it.

use std::time::Duration;

use bson::{Document, doc};
use tokio::time::timeout;

use crate::harness::socket::batch;
use crate::harness::{Cluster, Db, code, ids, run};

/// The collection `c` has the document 1 on rs0, and 100 on rs1. No wait for a shard ends by itself.
async fn start() -> (Cluster, Db) {
    let cluster = Cluster::start_with(&[1, 1], |own| own.failover_wait_ms = 3_600_000).await;
    let db = cluster.db("app").await;
    db.ranged("c", "k", &[100]).await;
    db.insert("c", [1, 100].map(|id| doc! { "_id": id, "k": id })).await;
    (cluster, db)
}

/// Fails the test if it hangs.
async fn answered<T>(request: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(90), request).await.expect("it waits for a shard that it doesn't need")
}

#[test]
fn partial_results_leave_out_a_shard_that_is_paused_or_dead() {
    run(async {
        let (cluster, db) = start().await;
        let find = |options: Document| {
            let mut find = doc! { "find": "c", "sort": { "k": 1 }, "allowPartialResults": true };
            find.extend(options);
            find
        };
        let found = async |command| {
            let reply = answered(db.ok(command)).await;
            (
                ids(&batch(&reply).0),
                reply.get_document("cursor").unwrap().contains_key("partialResultsReturned"),
            )
        };
        assert_eq!(found(find(doc! {})).await, (vec![1, 100], false));
        let too_slow = find(doc! { "filter": { "$where": "sleep(5000) || true" }, "maxTimeMS": 100 });
        assert_eq!(code(&db.reply(too_slow).await), Some(50));
        let (_, id) = batch(&db.ok(find(doc! { "batchSize": 0 })).await);

        cluster.shards.set_paused(1, true);
        let all = tokio::join!(
            found(find(doc! { "maxTimeMS": 4000 })),
            found(find(doc! {})),
            found(doc! { "getMore": id, "collection": "c" })
        );
        assert_eq!(<[_; 3]>::from(all).to_vec(), vec![(vec![1], true); 3]);
        assert_eq!(code(&db.reply(doc! { "find": "c", "maxTimeMS": 100 }).await), Some(50));
        cluster.shards.sets[1].members()[0].kill();
        assert_eq!(found(find(doc! {})).await, (vec![1], true));
        let causal = doc! { "afterClusterTime": db.ok(find(doc! {})).await.get("operationTime") };
        assert_eq!(found(find(doc! { "readConcern": causal })).await, (vec![1], true));
    });
}

#[test]
fn a_shell_can_connect_while_the_catalogs_set_is_paused() {
    run(async {
        let (cluster, db) = start().await;
        let before = db.admin(doc! { "buildInfo": 1 }).await;
        cluster.shards.set_paused(0, true);
        let version = doc! { "getParameter": 1, "featureCompatibilityVersion": 1 };
        let (info, version) =
            answered(async { tokio::join!(db.admin(doc! { "buildInfo": 1 }), db.admin(version)) }).await;
        assert_eq!(info.get_str("version").unwrap(), before.get_str("version").unwrap());
        assert!(version.contains_key("featureCompatibilityVersion"));
    });
}

#[test]
fn ddl_goes_on_without_a_paused_shard_that_has_no_chunk_left() {
    run(async {
        let (cluster, db) = start().await;
        let index =
            |field: &str| doc! { "createIndexes": "c", "indexes": [{ "key": { field: 1 }, "name": field }] };
        db.ok(index("old")).await;
        db.ranged("gone", "k", &[100]).await;
        for collection in ["c", "gone"] {
            db.move_key(collection, doc! { "k": 100 }, 0).await;
        }

        cluster.shards.set_paused(1, true);
        answered(async { tokio::join!(db.ok(index("new")), db.ok(doc! { "drop": "gone" })) }).await;
        answered(db.ok(doc! { "dropIndexes": "c", "index": "old" })).await;
        assert_eq!(db.names_on(0).await, ["c"]);

        cluster.shards.set_paused(1, false);
        db.move_key("c", doc! { "k": 100 }, 1).await;
        for shard in 0..2 {
            let mut names = db.direct(shard).collection::<Document>("c").list_index_names().await.unwrap();
            names.sort();
            assert_eq!(names, ["_id_", "k_1", "new"]);
        }
        assert_eq!(db.placement("c").await, [[1], [100]]);
        crate::operating::audit::expect(&db, &[]).await;
    });
}

#[test]
fn a_collection_that_missed_its_drop_is_not_served_by_a_new_primary_shard() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.shards.db(&cluster.proxy, "missed").await;
        let leave_behind = async |shard| db.direct(shard).create_collection("c").await.unwrap();
        leave_behind(1).await;
        let place = doc! { "enableSharding": "missed", "primaryShard": "rs1" };
        db.expect_codes("admin", [(48, place)]).await;
        db.insert("other", [doc! { "_id": 1 }]).await;
        let move_primary = doc! { "movePrimary": "missed", "to": "rs1" };
        db.expect_codes("admin", [(20, move_primary.clone())]).await;
        db.direct(1).collection::<Document>("c").drop().await.unwrap();
        db.admin(move_primary).await;

        // A dropped database would go back to the oldest shard.
        leave_behind(0).await;
        db.ok(doc! { "dropDatabase": 1 }).await;
        assert_eq!(db.database().list_collection_names().await.unwrap(), [""; 0]);
    });
}

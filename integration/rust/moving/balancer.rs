//! The balancer, with chunks of 1 MB. The tests share a cluster on which it is on.

use bson::{Document, doc};
use tokio::sync::OnceCell;

use crate::harness::{Cluster, Db, Traffic, code, eventually, number, run};

async fn balanced_db(name: &str) -> Db {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    let db = CLUSTER.get_or_init(|| Cluster::start(&[1, 1, 1])).await.db(name).await;
    db.admin(doc! { "balancerStart": 1 }).await;
    db.shard("c", doc! { "k": 1 }).await;
    db
}

async fn moves(db: &Db) -> Vec<Document> {
    db.config("changelog", doc! { "ns": db.ns("c"), "what": "moveChunk.from", "details.note": "success" })
        .await
}

async fn allow_balancing(db: &Db, is_allowed: bool) -> Document {
    let update = doc! { "q": { "_id": db.ns("c") }, "u": { "$set": { "noBalance": !is_allowed } } };
    db.socket().await.ok("config", doc! { "update": "collections", "updates": [update] }).await
}

#[test]
fn it_splits_and_spreads_a_collection_under_writers_and_then_rests() {
    run(async {
        let db = balanced_db("spread").await;
        let mut traffic = Traffic::new(&db).await.resting(std::time::Duration::from_millis(50));
        db.collection("c")
            .update_many(doc! {}, doc! { "$set": { "padding": "x".repeat(20_000) } })
            .await
            .unwrap();
        traffic.add_retrying_clients(&db);
        db.set_chunk_size("c", 1).await;
        db.await_balance("c").await;
        traffic.verify(&db).await;

        let (counts, chunks, moved) = (db.counts("c").await, db.chunks("c").await.len(), moves(&db).await);
        assert!(
            counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 53,
            "over 1 MB apart: {counts:?}"
        );
        assert!((6..=13).contains(&chunks), "{chunks} chunks");
        assert!(
            moved
                .iter()
                .all(|entry| entry.get_document("details").unwrap().get_str("from").unwrap() == "rs0")
        );
        db.await_round().await;
        assert_eq!(moves(&db).await.len(), moved.len());
    });
}

#[test]
fn a_gap_under_three_chunks_stays_and_emptied_chunks_merge_unless_a_user_split_them() {
    run(async {
        let db = balanced_db("merging").await;
        db.split("c", doc! { "k": -5 }).await;
        db.set_chunk_size("c", 1).await;
        db.fill("c", 0..2600).await;
        eventually("the chunk has split", async || db.chunks("c").await.len() >= 5).await;
        db.await_round().await;
        assert_eq!((db.violation("c").await, db.counts("c").await), (None, vec![2600, 0, 0]));

        let split = db.chunks("c").await.len();
        db.collection("c").delete_many(doc! {}).await.unwrap();
        eventually("chunks have merged", async || db.chunks("c").await.len() < split).await;
        db.await_round().await;
        assert_eq!(db.chunks("c").await[1].get_document("min").unwrap(), &doc! { "k": -5 });

        db.admin(doc! { "configureCollectionBalancing": db.ns("c"), "defragmentCollection": true }).await;
        eventually("it is defragmented", async || {
            !db.listing("c").await.unwrap().contains_key("defragmentCollection")
        })
        .await;
        assert_eq!(db.chunks("c").await.len(), 1);
    });
}

#[test]
fn a_jumbo_chunk_is_marked_and_left_until_it_is_forced() {
    run(async {
        let db = balanced_db("jumbo").await;
        db.fill("c", (0..1200).chain([500; 3200])).await;
        db.set_chunk_size("c", 1).await;
        db.await_balance("c").await;
        let jumbo = || db.config("chunks", doc! { "ns": db.ns("c"), "jumbo": true });
        let [chunk] = &jumbo().await[..] else { panic!("{:?}", db.chunks("c").await) };
        assert_eq!((chunk.get_document("min").unwrap(), Db::owner(chunk)), (&doc! { "k": 500_i64 }, 0));
        assert_eq!(db.counts("c").await[0], 3201);

        assert_eq!(number(&allow_balancing(&db, false).await, "nModified"), 1);
        let command = doc! { "moveChunk": db.ns("c"), "find": { "k": 500 }, "to": "rs1" };
        assert_eq!(code(&db.admin_reply(command.clone()).await), Some(153));
        db.admin(command.into_iter().chain([("forceJumbo".into(), true.into())]).collect()).await;
        assert_eq!(Db::owner(&jumbo().await[0]), 1);
        db.admin(doc! { "clearJumboFlag": db.ns("c"), "find": { "k": 500 } }).await;
        assert_eq!(jumbo().await, []);
    });
}

#[test]
fn no_balance_and_disabled_migrations_keep_chunks_in_place() {
    run(async {
        let db = balanced_db("pinned").await;
        allow_balancing(&db, false).await;
        db.set_chunk_size("c", 1).await;
        db.fill("c", 0..3500).await;
        db.await_round().await;
        assert_eq!(
            (db.chunks("c").await.len(), db.violation("c").await.as_deref()),
            (1, Some("chunksImbalance"))
        );

        db.admin(doc! { "setAllowMigrations": db.ns("c"), "allowMigrations": false }).await;
        allow_balancing(&db, true).await;
        eventually("the chunk has split", async || db.chunks("c").await.len() > 1).await;
        db.await_round().await;
        assert_eq!(db.counts("c").await, [3500, 0, 0]);
        db.expect_codes("admin", [(117, doc! { "moveChunk": db.ns("c"), "find": { "k": 1 }, "to": "rs1" })])
            .await;

        db.admin(doc! { "setAllowMigrations": db.ns("c"), "allowMigrations": true }).await;
        db.await_balance("c").await;
        assert!(!db.counts("c").await.contains(&0));
    });
}

#[test]
fn a_chunk_that_cannot_move_is_logged_and_holds_up_no_other() {
    run(async {
        let db = balanced_db("clashing").await;
        db.split("c", doc! { "k": 100_000 }).await;
        db.split("c", doc! { "k": 200_000 }).await;
        db.move_key("c", doc! { "k": 100_000 }, 1).await;
        db.move_key("c", doc! { "k": 200_000 }, 2).await;
        db.insert("c", [0, 100_000, 200_000].map(|key| doc! { "_id": 1, "k": key })).await;
        db.insert("c", [3599, 100_001, 200_001].map(|key| doc! { "_id": 2, "k": key })).await;
        db.fill("c", 0..3600).await;
        db.set_chunk_size("c", 1).await;
        db.await_balance("c").await;
        assert!(db.counts("c").await.iter().all(|&count| count > 400));
        let failures = doc! { "what": "balancer.round", "details.errorOccured": true, "details.errmsg": { "$regex": "^clashing.c: .*clashes" } };
        assert!(!db.config("actionlog", failures).await.is_empty());
    });
}

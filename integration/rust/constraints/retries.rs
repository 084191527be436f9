//! Retryable writes, which a receipt answers where a shard's history otherwise would.

use bson::{Document, doc};

use super::{create, delete, fixture, insert, mails, retryable, update, user};
use crate::harness::{Db, code, only, run, shared};

/// Each would have another effect or reply if it ran again. They are for the keys 1 and 101, and add 2 and 102.
fn writes() -> [Document; 4] {
    let extend = |suffix| vec![doc! { "$set": { "mail": { "$concat": ["$mail", suffix] } } }];
    let mut unordered = insert([user(2, "c"), user(3, "c"), user(102, "d")]);
    unordered.insert("ordered", false);
    [
        update(doc! { "k": 1 }, extend("1")),
        update(doc! { "_id": 101 }, extend("2")),
        doc! { "findAndModify": "c", "query": { "mail": { "$regex": "^b" } }, "update": extend("3"), "new": true },
        unordered,
    ]
    .map(retryable)
}

async fn replies(db: &Db, writes: &[Document]) -> Vec<Document> {
    let mut replies = Vec::new();
    for write in writes {
        replies.push(only(&db.reply(write.clone()).await, &["ok", "n", "nModified", "value", "writeErrors"]));
    }
    replies
}

#[test]
fn a_retry_gets_the_first_reply_on_any_proxy_after_a_move_and_once_the_index_has_gone() {
    run(async {
        let cluster = shared().await;
        let (db, writes) = (fixture(cluster, "receipts").await, writes());
        db.insert("c", [user(1, "a"), user(101, "b")]).await;
        let first = replies(&db, &writes).await;
        db.ok(delete(2)).await;
        let proxy = cluster.another_proxy().await;
        assert_eq!(replies(&cluster.shards.db(&proxy, &db.name).await, &writes).await, first);
        proxy.shutdown().await;
        db.move_key("c", doc! { "k": 1 }, 2).await;
        assert_eq!(replies(&db, &writes).await, first);
        db.ok(doc! { "dropIndexes": "c", "index": "u" }).await;
        assert_eq!(replies(&db, &writes).await, first);
        assert_eq!(mails(&db).await, ["a1", "b23", "d"]);
    });
}

#[test]
fn a_write_from_before_the_index_is_not_run_again() {
    run(async {
        let (db, writes) = (shared().await.db("receipts_before").await, writes());
        db.ranged("c", "k", &[100, 200]).await;
        db.insert("c", [user(1, "a"), user(101, "b")]).await;
        let first = replies(&db, &writes).await;
        db.ok(delete(3)).await;
        db.ok(create(doc! { "key": { "mail": 1 } })).await;
        assert_eq!(replies(&db, &writes).await, first);
        assert_eq!(mails(&db).await, ["a1", "c", "b23", "d"]);
    });
}

#[test]
fn attempts_that_run_at_once_take_effect_once_and_an_older_one_is_refused() {
    run(async {
        let db = fixture(shared().await, "receipts_at_once").await;
        db.insert("c", [user(1, "a"), user(101, "b")]).await;
        let mut writes = writes();
        let all = futures_util::future::join_all((0..4).map(|_| replies(&db, &writes))).await;
        assert!(all.iter().all(|own| *own == all[0]), "{all:?}");
        assert_eq!(mails(&db).await, ["a1", "c", "b23", "d"]);
        let older = writes[0].clone();
        writes[0].insert("txnNumber", 2_i64);
        db.ok(writes[0].clone()).await;
        assert_eq!(code(&db.reply(older).await), Some(225));
        assert_eq!(mails(&db).await[0], "a11");
    });
}

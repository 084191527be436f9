//! Transactions that reuse an `_id` of which a move has left a copy.

use bson::doc;
use shardgate::Step;

use super::fixture;
use crate::harness::{Transaction, has_label, number, rows, run, shared};

#[test]
fn an_orphan_gives_a_transaction_no_false_duplicate_key_error() {
    run(async {
        let cluster = shared().await;
        let db = fixture(cluster, "transaction_orphans").await;
        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 101 }, "to": "rs0" });
        stop.reached().await;
        let insert = doc! { "insert": "c", "documents": [{ "_id": 101, "k": 2 }] };
        let upsert = doc! { "findAndModify": "c", "query": { "_id": 101, "k": 2 }, "update": { "$set": { "n": 0 } }, "upsert": true };
        let delete = doc! { "delete": "c", "deletes": [{ "q": { "_id": 101 }, "limit": 1 }] };
        let duplicate = Transaction::new().reply(&db, insert.clone()).await;
        assert_eq!(number(&rows(&duplicate, "writeErrors")[0], "code"), 11000);

        for write in [&insert, &upsert] {
            let mut transaction = Transaction::new();
            transaction.ok(&db, delete.clone()).await;
            let reply = transaction.reply(&db, write.clone()).await;
            assert!(has_label(&reply, "TransientTransactionError"), "{reply}");
            assert_eq!(db.stored(0, "c").await.len(), 2, "the copy of a live document has gone");
        }

        // Once the document has really been deleted, one attempt clears the way for the next.
        db.ok(delete).await;
        let reply = Transaction::new().reply(&db, insert.clone()).await;
        assert!(has_label(&reply, "TransientTransactionError"), "{reply}");
        let mut transaction = Transaction::new();
        transaction.ok(&db, insert).await;
        transaction.commit(&db).await;
        drop(stop);
        moving.await.unwrap();
        assert_eq!(db.find("c", doc! { "_id": 101 }).await, [doc! { "_id": 101, "k": 2 }]);
    });
}

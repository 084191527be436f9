//! Routing and writes.

use bson::{Bson, Document, bson, doc};

use super::{by_string, ranged};
use crate::harness::socket::session;
use crate::harness::{Db, code, ids, number, rows, run};

async fn reset(db: &Db, documents: &[Document]) {
    db.collection("c").delete_many(doc! {}).await.unwrap();
    db.insert("c", documents.to_vec()).await;
}

#[test]
fn the_key_is_recognised_however_it_is_spelled() {
    run(async {
        let db = ranged("hard_spellings", [doc! { "_id": 1, "k": 5, "n": 0 }]).await;
        let filters = [
            doc! { "$and": [{ "k": 5 }, { "k": 5 }] },
            doc! { "k": { "$eq": 5 } },
            doc! { "k": { "$in": [5] } },
        ];
        for (n, filter) in (1..).zip(filters) {
            let command =
                doc! { "findAndModify": "c", "query": filter, "update": { "$inc": { "n": 1 } }, "new": true };
            let (asked, reply) = db.asked(command).await;
            assert_eq!((asked, number(reply.get_document("value").unwrap(), "n")), (vec![0], n));
        }
    });
}

#[test]
fn a_list_of_keys_reaches_every_owner() {
    run(async {
        let documents = [doc! { "_id": 1, "k": 1 }, doc! { "_id": 2, "k": 101 }, doc! { "_id": 3 }];
        let db = ranged("hard_lists", documents.clone()).await;
        db.shard("h", doc! { "k": "hashed" }).await;
        db.insert("h", documents).await;
        let cases: [(_, &[i64]); _] = [
            (doc! { "k": { "$in": [1, 101] } }, &[1, 2]),
            (doc! { "$or": [{ "k": 1 }, { "_id": 2 }] }, &[1, 2]),
            (doc! { "k": { "$ne": 1 } }, &[2, 3]),
            (doc! { "k": null }, &[3]),
            (doc! { "k": { "$in": [] } }, &[]),
            (doc! { "k": 101_i64 }, &[2]),
            (doc! { "k": 101.0 }, &[2]),
            (doc! { "k": Bson::Decimal128("101".parse().unwrap()) }, &[2]),
        ];
        for collection in ["c", "h"] {
            for (filter, expected) in cases.iter().cycle().take(20 * cases.len()) {
                assert_eq!(
                    ids(&db.find(collection, filter.clone()).await),
                    *expected,
                    "{collection}: {filter}"
                );
            }
        }
    });
}

#[test]
fn a_batch_insert_is_split_not_broadcast() {
    run(async {
        let batch = [doc! { "_id": 1, "k": 1 }, doc! { "_id": 2, "k": 101 }, doc! { "_id": 3, "k": 2 }];
        let db = ranged("hard_batch", [batch[1].clone()]).await;
        for (ordered, on_first) in [(true, vec![1]), (false, vec![1, 3])] {
            reset(&db, &batch[1..2]).await;
            let reply = db.reply(doc! { "insert": "c", "documents": &batch[..], "ordered": ordered }).await;
            let errors = rows(&reply, "writeErrors");
            assert_eq!(number(&reply, "n") as usize, on_first.len());
            assert_eq!(
                Vec::from_iter(errors.iter().map(|e| (number(e, "index"), number(e, "code")))),
                [(1, 11000)]
            );
            assert_eq!(db.placement("c").await, [on_first, vec![2], vec![]]);
        }
    });
}

#[test]
fn single_writes_work_without_the_key() {
    run(async {
        let pair = [doc! { "_id": 1, "k": 1, "t": 0 }, doc! { "_id": 2, "k": 101, "t": 0 }];
        let db = ranged("hard_save", pair.clone()).await;
        let c = db.collection("c");
        assert_eq!(
            c.update_one(doc! { "t": 0 }, doc! { "$set": { "t": 1 } }).await.unwrap().modified_count,
            1
        );
        assert_eq!(db.find("c", doc! { "t": 1 }).await.len(), 1);
        reset(&db, &pair).await;
        assert_eq!(c.delete_one(doc! { "t": 0 }).await.unwrap().deleted_count, 1);
        assert_eq!(c.delete_many(doc! {}).await.unwrap().deleted_count, 1);

        let save =
            async |v| c.replace_one(doc! { "_id": 7 }, doc! { "k": 105, "v": v }).upsert(true).await.unwrap();
        assert_eq!(save(1).await.upserted_id, Some(7.into()));
        assert_eq!(save(2).await.matched_count, 1);
        assert_eq!(db.placement("c").await, [vec![], vec![7], vec![]]);
        assert_eq!(db.find("c", doc! {}).await, [doc! { "_id": 7, "k": 105, "v": 2 }]);
    });
}

#[test]
fn a_changed_key_is_found_on_its_owner() {
    run(async {
        let (low, high) = (doc! { "_id": 1, "k": 5, "other": 105 }, doc! { "_id": 1, "k": 105 });
        let db = ranged("hard_key_change", [low.clone()]).await;
        let update = async |before: &Document, change: Bson| {
            reset(&db, std::slice::from_ref(before)).await;
            let updates = [doc! { "q": { "k": before.get("k") }, "u": change }];
            db.reply(doc! { "update": "c", "updates": &updates[..], "lsid": session(), "txnNumber": 1_i64 })
                .await
        };
        let crossings = [
            (&low, bson!({ "$set": { "k": 105 } }), bson!(105)),
            (&low, bson!({ "$inc": { "k": 100 } }), bson!(105)),
            (&high, bson!({ "$unset": { "k": 1 } }), Bson::Null),
            (&low, bson!({ "$rename": { "other": "k" } }), bson!(105)),
            (&low, bson!([{ "$set": { "k": "$other" } }]), bson!(105)),
            (&low, bson!({ "k": 105 }), bson!(105)),
        ];
        for (before, change, key) in crossings {
            let reply = update(before, change).await;
            assert_eq!((code(&reply), number(&reply, "nModified")), (None, 1), "{reply}");
            assert_eq!(ids(&db.find("c", doc! { "k": key }).await), [1]);
            assert_eq!(db.placement("c").await.concat(), [1]);
        }

        for (change, key) in [(bson!({ "$set": { "k": 5 } }), 5), (bson!({ "$inc": { "k": 1 } }), 6)] {
            let reply = update(&low, change).await;
            assert_eq!(
                (code(&reply), number(&reply, "n")),
                (None, 1),
                "a key that stays on its shard: {reply}"
            );
            assert_eq!(ids(&db.find("c", doc! { "k": key }).await), [1]);
        }
        assert!(code(&update(&low, bson!({ "$set": { "k": [1, 101] } })).await).is_some());
        assert_eq!(db.find("c", doc! {}).await, [low]);
    });
}

#[test]
fn a_unique_index_with_a_collation_holds_across_shards() {
    run(async {
        let db = by_string("hard_unique").await;
        let index = doc! { "key": { "s": 1 }, "name": "unique", "unique": true, "collation": { "locale": "en", "strength": 2 } };
        db.ok(doc! { "delete": "u", "deletes": [{ "q": {}, "limit": 0 }] }).await;
        db.ok(doc! { "createIndexes": "u", "indexes": [index] }).await;
        db.insert("u", [doc! { "s": "BOB" }]).await;
        db.expect_codes(&db.name, [(11000, doc! { "insert": "u", "documents": [{ "s": "bob" }] })]).await;
    });
}

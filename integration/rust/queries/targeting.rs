//! Which shards a command reaches, as their profilers tell.

use bson::{Bson, Document, doc};

use crate::harness::socket::batch;
use crate::harness::{Db, run, shared, sorted_ids};

/// Checks, for each filter, the shards that a find asks and the `_id`s that it gives.
async fn expect(db: &Db, cases: &[(Document, &[usize], &[i64])]) {
    for (filter, shards, found) in cases {
        let (asked, reply) = db.asked(doc! { "find": "c", "filter": filter }).await;
        assert_eq!((&asked[..], &sorted_ids(&batch(&reply).0)[..]), (*shards, *found), "{filter}");
    }
}

/// `_id` 0, 1 and 2 have `k` 5, 105 and 205, on the shard of their number.
async fn fixture(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[100, 200]).await;
    db.insert("c", (0..3).map(|id| doc! { "_id": id, "k": id * 100 + 5 })).await;
    db
}

#[test]
fn a_ranged_key_is_targeted_by_equality_lists_and_ranges() {
    run(async {
        let db = fixture("target_ranged").await;
        db.insert("c", [doc! { "_id": 3 }, doc! { "_id": 4, "k": "text" }]).await;
        let cases: &[(_, &[_], &[_])] = &[
            (doc! { "k": 105 }, &[1], &[1]),
            (doc! { "k": { "$eq": 105.0 }, "other": null }, &[1], &[1]),
            (doc! { "k": 100 }, &[1], &[]),
            (doc! { "k": null }, &[0], &[3]),
            (doc! { "k": { "$in": [5, 205] } }, &[0, 2], &[0, 2]),
            (doc! { "k": { "$gte": 100, "$lt": 199 } }, &[1], &[1]),
            (doc! { "k": { "$gt": 150 } }, &[1, 2], &[2]),
            (doc! { "k": { "$lte": 100 } }, &[0, 1], &[0]),
            (doc! { "$and": [{ "k": { "$gt": 101 } }, { "k": { "$lt": 110 } }] }, &[1], &[1]),
            (doc! { "$or": [{ "k": 5 }, { "k": { "$gt": 200 } }] }, &[0, 2], &[0, 2]),
            (doc! { "$or": [{ "k": 5 }, { "_id": 1 }] }, &[0, 1, 2], &[0, 1]),
            (doc! { "k": { "$ne": 5 } }, &[0, 1, 2], &[1, 2, 3, 4]),
            (doc! { "k": { "$not": { "$gt": 100 } } }, &[0, 1, 2], &[0, 3, 4]),
            (doc! { "_id": 1 }, &[0, 1, 2], &[1]),
        ];
        expect(&db, cases).await;
    });
}

#[test]
fn every_kind_of_command_is_targeted() {
    run(async {
        let db = fixture("target_commands").await;
        let (key, set) = (doc! { "k": 105 }, doc! { "$set": { "v": 1 } });
        let commands = [
            doc! { "count": "c", "query": &key },
            doc! { "distinct": "c", "key": "v", "query": &key },
            doc! { "aggregate": "c", "pipeline": [{ "$match": &key }, { "$count": "n" }], "cursor": {} },
            doc! { "insert": "c", "documents": [{ "k": 106 }, { "k": 107 }] },
            doc! { "update": "c", "updates": [{ "q": &key, "u": &set }] },
            doc! { "update": "c", "updates": [{ "q": &key, "u": &set, "multi": true }] },
            doc! { "findAndModify": "c", "query": &key, "update": &set },
            doc! { "delete": "c", "deletes": [{ "q": &key, "limit": 1 }] },
            doc! { "delete": "c", "deletes": [{ "q": { "k": 106 }, "limit": 0 }] },
        ];
        for command in commands {
            assert_eq!(db.asked(command.clone()).await.0, [1], "{command}");
        }
    });
}

#[test]
fn a_hashed_key_is_targeted_by_equality_alone() {
    run(async {
        let db = shared().await.db("target_hashed").await;
        db.shard("c", doc! { "k": "hashed" }).await;
        let keys: Vec<Bson> = (0..20).map(Bson::from).chain(["a".into(), 2.5.into(), Bson::Null]).collect();
        db.insert("c", (0..).zip(&keys).map(|(id, key)| doc! { "_id": id, "k": key })).await;
        let placement = db.placement("c").await;
        for (shard, ids) in placement.iter().enumerate() {
            for &id in ids {
                expect(&db, &[(doc! { "k": &keys[id as usize] }, &[shard], &[id])]).await;
            }
        }
        let mut pair = [placement[0][0], placement[2][0]];
        pair.sort_unstable();
        let cases: &[(_, &[_], &[_])] = &[
            (doc! { "k": { "$in": pair.map(|id| &keys[id as usize]).to_vec() } }, &[0, 2], &pair),
            (doc! { "k": { "$gt": 17 } }, &[0, 1, 2], &[18, 19]),
        ];
        expect(&db, cases).await;
    });
}

#[test]
fn a_compound_dotted_key_is_targeted_by_its_prefix() {
    run(async {
        let db = shared().await.db("target_compound").await;
        db.shard("c", doc! { "a.b": 1, "j": 1 }).await;
        for (to, middle) in [(1, doc! { "a.b": 1, "j": 50 }), (2, doc! { "a.b": 3, "j": 0 })] {
            db.split("c", middle.clone()).await;
            db.move_key("c", middle, to).await;
        }
        let keys = [(1, 0), (1, 50), (2, 0), (4, 0)];
        db.insert("c", (0..).zip(keys).map(|(id, (b, j))| doc! { "_id": id, "a": { "b": b }, "j": j })).await;
        db.insert("c", [doc! { "_id": 4, "a": 7, "j": 0 }]).await;
        let cases: &[(_, &[_], &[_])] = &[
            (doc! { "a.b": 1, "j": 50 }, &[1], &[1]),
            (doc! { "a.b": 1, "j": { "$lt": 40 } }, &[0], &[0]),
            (doc! { "a.b": 1 }, &[0, 1], &[0, 1]),
            (doc! { "a.b": 2 }, &[1], &[2]),
            (doc! { "a.b": { "$gte": 4 } }, &[2], &[3]),
            (doc! { "a.b": null }, &[0], &[4]),
            (doc! { "j": 0 }, &[0, 1, 2], &[0, 2, 3, 4]),
        ];
        expect(&db, cases).await;
        let arrays = [doc! { "a": [{ "b": 1 }], "j": 0 }, doc! { "a": { "b": [1] }, "j": 0 }];
        db.expect_codes(&db.name, arrays.map(|array| (61, doc! { "insert": "c", "documents": [array] })))
            .await;
    });
}

#[test]
fn a_hashed_field_may_follow_a_ranged_one() {
    run(async {
        let db = shared().await.db("target_mixed").await;
        db.insert("c", (0..40).map(|id| doc! { "_id": id, "region": id % 2, "user": id })).await;
        let key = doc! { "region": 1, "user": "hashed" };
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": &key, "name": "key" }] }).await;
        db.shard("c", key).await;
        db.split("c", doc! { "region": 1, "user": i64::MIN }).await;
        db.split("c", doc! { "region": 1, "user": 0_i64 }).await;
        for (to, chunk) in db.chunks("c").await.iter().enumerate() {
            db.move_chunk("c", chunk, to, true).await;
        }
        let placement = db.placement("c").await;
        expect(&db, &[(doc! { "region": 0 }, &[0], &Vec::from_iter((0..40).step_by(2)))]).await;
        for shard in [1, 2] {
            let id = placement[shard][0];
            expect(&db, &[(doc! { "region": 1, "user": id }, &[shard], &[id])]).await;
        }
    });
}

//! Joins, and answers that are put together from several shards.

use bson::{Document, doc};

use super::{by_string, ranged};
use crate::harness::{Db, ids, rows, run, shared, sorted_ids};

#[test]
fn a_join_sees_the_whole_of_a_sharded_collection() {
    run(async {
        let both = [doc! { "_id": 1, "k": 1, "t": "x" }, doc! { "_id": 2, "k": 101, "t": "x" }];
        let db = ranged("hard_lookup", both).await;
        db.insert("o", [doc! { "_id": 1, "t": "x" }]).await;
        let lookup =
            |from| doc! { "$lookup": { "from": from, "localField": "t", "foreignField": "t", "as": "m" } };
        db.ok(doc! { "create": "of_c", "viewOn": "c", "pipeline": [] }).await;
        db.ok(doc! { "create": "joined", "viewOn": "o", "pipeline": [lookup("c")] }).await;
        let matches =
            |found: Vec<Document>| Vec::from_iter(found.iter().map(|row| sorted_ids(&rows(row, "m"))));

        assert_eq!(matches(db.aggregate("o", &[lookup("c")]).await), [[1, 2]]);
        assert_eq!(matches(db.aggregate("c", &[lookup("o")]).await), [[1], [1]]);
        assert_eq!(matches(db.aggregate("o", &[lookup("of_c")]).await), [[1, 2]]);
        assert_eq!(matches(db.find("joined", doc! {}).await), [[1, 2]]);
        let facet = db.aggregate("o", &[doc! { "$facet": { "f": [lookup("c")] } }]).await;
        assert_eq!(matches(rows(&facet[0], "f")), [[1, 2]]);
        for (from, with) in [("o", "c"), ("c", "o")] {
            assert_eq!(sorted_ids(&db.aggregate(from, &[doc! { "$unionWith": with }]).await), [1, 1, 2]);
        }
    });
}

#[test]
fn arrays_nulls_and_mixed_types_merge_in_the_servers_order() {
    run(async {
        let documents = [
            doc! { "_id": 1, "k": 1, "v": [1, 9] },
            doc! { "_id": 2, "k": 101, "v": 5 },
            doc! { "_id": 3, "k": 2, "v": null },
            doc! { "_id": 4, "k": 102, "v": [] },
            doc! { "_id": 5, "k": 3, "v": "a" },
            doc! { "_id": 6, "k": 103 },
        ];
        let db = ranged("hard_order", documents).await;
        for (direction, expected) in [(1, [4, 3, 6, 1, 2, 5]), (-1, [5, 1, 2, 3, 6, 4])] {
            let sort = doc! { "v": direction, "_id": 1 };
            assert_eq!(ids(&db.query(doc! { "find": "c", "sort": &sort }).await), expected);
            assert_eq!(ids(&db.aggregate("c", &[doc! { "$sort": sort }]).await), expected);
        }
    });
}

fn ignoring_case() -> Document {
    doc! { "locale": "en", "strength": 2 }
}

async fn names_merge_ignoring_case(db: &Db, options: Document) {
    db.ranged("c", "k", &[100]).await;
    let names = [(1, "a"), (101, "B"), (2, "C"), (102, "c")];
    db.insert("c", (1..).zip(names).map(|(id, (k, n))| doc! { "_id": id, "k": k, "n": n })).await;
    let with = |command: Document| command.into_iter().chain(options.clone()).collect();

    assert_eq!(ids(&db.query(with(doc! { "find": "c", "sort": { "n": 1, "_id": 1 } })).await), [1, 2, 3, 4]);
    assert_eq!(db.ok(with(doc! { "distinct": "c", "key": "n" })).await.get_array("values").unwrap().len(), 3);
    let group = doc! { "aggregate": "c", "pipeline": [{ "$group": { "_id": "$n" } }], "cursor": {} };
    assert_eq!(db.query(with(group)).await.len(), 3);
}

#[test]
fn the_merge_obeys_the_commands_collation() {
    run(async {
        let db = by_string("hard_collation").await;
        names_merge_ignoring_case(&db, doc! { "collation": ignoring_case() }).await;
        db.insert("u", [doc! { "_id": 1, "s": "BOB" }]).await;
        let find = doc! { "find": "u", "filter": { "s": "bob" }, "collation": ignoring_case() };
        assert_eq!(ids(&db.query(find).await), [1]);
    });
}

#[test]
fn the_merge_obeys_the_collections_collation() {
    run(async {
        let db = shared().await.db("hard_default_collation").await;
        db.ok(doc! { "create": "c", "collation": ignoring_case() }).await;
        names_merge_ignoring_case(&db, doc! {}).await;
    });
}

#[test]
fn averages_are_finished_before_they_are_sorted_and_limited() {
    run(async {
        let values = [(1, "x", 0), (1, "x", 0), (1, "x", 0), (2, "y", 4), (101, "x", 12), (102, "y", 4)];
        let db = ranged("hard_average", values.map(|(k, g, v)| doc! { "k": k, "g": g, "v": v })).await;
        let pipeline = [
            doc! { "$group": { "_id": "$g", "a": { "$avg": "$v" } } },
            doc! { "$sort": { "a": 1 } },
            doc! { "$limit": 1 },
        ];
        assert_eq!(db.aggregate("c", &pipeline).await, [doc! { "_id": "x", "a": 3.0 }]);
        db.insert("c", [doc! { "k": 3, "g": "x", "v": "text" }]).await;
        assert_eq!(db.aggregate("c", &pipeline).await, [doc! { "_id": "x", "a": 3.0 }]);
    });
}

#[test]
fn partial_results_may_be_larger_than_a_command() {
    run(async {
        let large =
            |id: i32| doc! { "_id": id, "k": id % 2 * 100, "text": format!("{id}{}", "x".repeat(500_000)) };
        let db = ranged("hard_large_partials", (0..20).map(large)).await;
        db.insert("c", (20..40).map(large)).await;
        let pipeline = [doc! { "$group": { "_id": "$text" } }, doc! { "$count": "groups" }];
        assert_eq!(db.aggregate("c", &pipeline).await, [doc! { "groups": 40 }]);
        assert_eq!(db.database().list_collection_names().await.unwrap(), ["c"]);
        db.ok(doc! { "drop": "c" }).await;
    });
}

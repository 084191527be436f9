//! Reads and writes that take their order from a hinted index, or from `$natural`.

use bson::{Document, doc};

use super::ranged;
use crate::harness::{Db, only, run};

/// Even `_id`s are on rs0, and odd ones on rs1.
fn documents() -> impl Iterator<Item = Document> {
    (0..12).map(|id| {
        let name = format!("{}{id:02}", ["a", "B", "c"][id as usize % 3]);
        doc! { "_id": id, "k": id % 2 * 100, "a": id % 3, "b": id, "list": [id * 5 % 12, 30 - id], "name": name }
    })
}

/// `plain` is an unsharded twin of `c`.
async fn twins(name: &str) -> Db {
    let db = ranged(name, documents()).await;
    db.insert("plain", documents()).await;
    let indexes = [
        doc! { "key": { "a": 1, "b": -1 }, "name": "mixed" },
        doc! { "key": { "list": -1 }, "name": "multikey" },
        doc! { "key": { "name": 1 }, "name": "collated", "collation": { "locale": "en" } },
        doc! { "key": { "b": "hashed" }, "name": "hashed" },
    ];
    for collection in ["c", "plain"] {
        db.ok(doc! { "createIndexes": collection, "indexes": &indexes[..] }).await;
    }
    db
}

fn on(name: &str, collection: &str, options: &Document) -> Document {
    let mut command = doc! { name: collection };
    command.extend(options.clone());
    command
}

#[test]
fn a_hinted_index_gives_its_order_across_shards() {
    run(async {
        let db = twins("hard_hints").await;
        let aggregate = |stages: Vec<Document>| doc! { "pipeline": stages, "hint": "mixed", "cursor": { "batchSize": 2 } };
        let ends = doc! { "_id": null, "first": { "$first": "$b" }, "last": { "$last": "$b" } };
        for (name, options) in [
            ("find", doc! { "hint": "_id_", "limit": 4 }),
            ("find", doc! { "hint": "_id_", "filter": { "_id": 3 }, "projection": { "_id": 0, "b": 1 } }),
            ("find", doc! { "hint": "mixed", "skip": 2, "limit": 7, "batchSize": 2 }),
            (
                "find",
                doc! { "hint": { "a": 1, "b": -1 }, "min": { "a": 1, "b": 7 }, "projection": { "a": 0 } },
            ),
            ("find", doc! { "hint": "mixed", "returnKey": true, "limit": 5 }),
            ("find", doc! { "hint": "multikey", "filter": { "list": { "$lt": 12 } }, "limit": 5 }),
            ("find", doc! { "hint": "collated", "limit": 7 }),
            ("find", doc! { "hint": "hashed", "limit": 7 }),
            ("aggregate", aggregate(vec![])),
            (
                "aggregate",
                aggregate(vec![
                    doc! { "$match": { "a": 1 } },
                    doc! { "$project": { "b": 1 } },
                    doc! { "$limit": 3 },
                ]),
            ),
            ("aggregate", aggregate(vec![doc! { "$group": ends }])),
        ] {
            let expected = db.query(on(name, "plain", &options)).await;
            assert_eq!(db.query(on(name, "c", &options)).await, expected, "{options}");
        }
        for _ in 0..3 {
            let take = doc! { "query": {}, "remove": true, "hint": "mixed" };
            let taken =
                async |collection| only(&db.ok(on("findAndModify", collection, &take)).await, &["value"]);
            assert_eq!(taken("c").await, taken("plain").await);
        }
    });
}

#[test]
fn the_stored_order_picks_no_documents_across_shards() {
    run(async {
        let (db, latest) = (ranged("hard_natural", documents()).await, doc! { "$natural": -1 });
        db.ok(doc! { "create": "view", "viewOn": "c" }).await;
        let refused = [
            doc! { "find": "c", "sort": &latest, "limit": 1 },
            doc! { "find": "c", "hint": &latest, "skip": 1 },
            doc! { "find": "view", "sort": &latest, "limit": 1 },
            doc! { "aggregate": "c", "pipeline": [{ "$limit": 1 }], "hint": &latest, "cursor": {} },
            doc! { "aggregate": "c", "pipeline": [{ "$facet": { "a": [{ "$limit": 1 }] } }], "hint": &latest, "cursor": {} },
            doc! { "findAndModify": "c", "sort": &latest, "remove": true },
            doc! { "delete": "c", "deletes": [{ "q": {}, "limit": 1, "hint": &latest }] },
        ];
        db.expect_codes(&db.name, refused.map(|command| (115, command))).await;
        assert_eq!(db.query(doc! { "find": "c", "sort": &latest }).await.len(), 12);
        let on_one_shard = doc! { "find": "c", "filter": { "k": 0 }, "sort": &latest, "limit": 1 };
        assert_eq!(db.query(on_one_shard).await, Vec::from_iter(documents().nth(10)));
    });
}

//! The ways to write, and what a client sees of the proxy's own part in them.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use shardgate::Step;

use super::{create, delete, error_in, fixture, insert, is_duplicate, mails, set_mail, update, user};
use crate::harness::{Transaction, code, number, only, run, shared};

#[test]
fn the_error_is_mongods_own_and_a_value_is_free_once_its_document_gives_it_up() {
    run(async {
        let db = fixture(shared().await, "unique_basics").await;
        db.insert("c", [user(1, "a"), user(101, "b")]).await;
        let reply = db.reply(insert([user(102, "c"), user(201, "a"), user(2, "d")])).await;
        let expected =
            doc! { "index": 1, "code": 11000, "keyPattern": { "mail": 1 }, "keyValue": { "mail": "a" } };
        assert_eq!(only(&error_in(&reply), &["index", "code", "keyPattern", "keyValue"]), expected);
        assert!(
            error_in(&reply)
                .get_str("errmsg")
                .unwrap()
                .starts_with("E11000 duplicate key error collection: unique_basics.c index: u")
        );
        assert_eq!((number(&reply, "n"), mails(&db).await), (1, vec!["a".into(), "b".into(), "c".into()]));
        db.ok(set_mail(1, "z")).await;
        db.ok(delete(101)).await;
        db.insert("c", [user(201, "a"), user(2, "b")]).await;
        assert!(is_duplicate(&db, set_mail(102, "z")).await);
    });
}

#[test]
fn a_statement_that_touches_no_indexed_field_goes_to_its_shard_alone() {
    run(async {
        let db = fixture(shared().await, "unique_untouched").await;
        db.insert("c", [user(101, "a")]).await;
        db.await_settled("c").await;
        assert_eq!(db.asked(update(doc! { "k": 101 }, doc! { "$inc": { "visits": 1 } })).await.0, [1]);
        assert_eq!(db.asked(delete(101)).await.0, [1]);
    });
}

#[test]
fn a_transaction_can_swap_values_and_its_probes_give_no_events() {
    run(async {
        let db = fixture(shared().await, "unique_events").await;
        let mut events = db.collection("c").watch().await.unwrap().with_type::<Document>();
        db.insert("c", [user(1, "a")]).await;
        db.insert("c", [user(101, "b")]).await;
        let mut transaction = Transaction::new();
        for (k, mail) in [(1, "spare"), (101, "a"), (1, "b")] {
            transaction.ok(&db, set_mail(k, mail)).await;
        }
        transaction.commit(&db).await;
        db.ok(delete(1)).await;
        let mut seen = Vec::new();
        while seen.len() < 6 {
            let event = events.try_next().await.unwrap().unwrap();
            let id = event.get_document("documentKey").unwrap().get("_id").unwrap();
            seen.push(format!(
                "{} {id} {}",
                event.get_str("operationType").unwrap(),
                event.contains_key("txnNumber")
            ));
        }
        assert_eq!(
            seen,
            [
                "insert 1 false",
                "insert 101 false",
                "update 1 true",
                "update 1 true",
                "update 101 true",
                "delete 1 false"
            ]
        );
        assert_eq!(
            (mails(&db).await, db.placement("c").await),
            (vec!["a".to_owned()], vec![vec![], vec![101], vec![]])
        );
    });
}

#[test]
fn an_update_of_many_documents_changes_each_once_or_stops_at_a_duplicate() {
    run(async {
        let db = fixture(shared().await, "unique_many").await;
        db.insert("c", (0..900).map(|id| doc! { "_id": id, "k": id % 300, "mail": format!("m{id}") })).await;
        let many = |filter: Document, mail| doc! { "update": "c", "updates": [{ "q": filter, "u": [{ "$set": { "mail": mail } }], "multi": true }] };
        let reply = db.ok(many(doc! { "mail": { "$gt": "" } }, doc! { "$concat": ["z", "$mail"] })).await;
        assert_eq!((number(&reply, "n"), number(&reply, "nModified")), (900, 900));
        assert_eq!(mails(&db).await, Vec::from_iter((0..900).map(|id| format!("zm{id}"))));
        assert!(
            is_duplicate(&db, many(doc! { "_id": { "$in": [1, 101] } }, doc! { "$literal": "same" })).await
        );
        assert!(db.find("c", doc! { "mail": "same" }).await.len() < 2);
        let upsert = |mail| doc! { "update": "c", "updates": [{ "q": { "new": true }, "u": { "$set": { "mail": mail } }, "multi": true, "upsert": true }] };
        assert!(is_duplicate(&db, upsert("zm299")).await);
        assert!(db.ok(upsert("x")).await.contains_key("upserted"));
        assert_eq!(
            only(&db.ok(upsert("y")).await, &["n", "nModified", "upserted"]),
            doc! { "n": 1, "nModified": 1 }
        );
    });
}

#[test]
fn an_orphan_is_no_duplicate_in_an_index_that_starts_with_the_key() {
    run(async {
        let cluster = shared().await;
        let db = fixture(cluster, "unique_local").await;
        db.ok(create(doc! { "key": { "k": 1, "seat": 1 }, "name": "seat" })).await;
        db.insert("c", [user(1, "a")]).await;
        db.split("c", doc! { "k": 50 }).await;
        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Committed);
        let writing = async {
            stop.reached().await;
            db.ok(delete(1)).await;
            db.ok(
                doc! { "insert": "c", "documents": [{ "_id": 2, "k": 1, "mail": "b" }], "maxTimeMS": 20_000 },
            )
            .await;
            drop(stop);
        };
        tokio::join!(db.move_key("c", doc! { "k": 1 }, 1), writing);
        assert_eq!(db.placement("c").await, [vec![], vec![2], vec![]]);
    });
}

#[test]
fn merge_answers_as_on_one_replica_set() {
    run(async {
        let cluster = shared().await;
        let (db, plain) = (fixture(cluster, "unique_merge").await, cluster.db("unique_merge_plain").await);
        plain.ok(create(doc! { "key": { "mail": 1 } })).await;
        let add = vec![doc! { "$set": { "n": { "$add": [{ "$ifNull": ["$n", 0] }, "$$step", "$$new.k"] } } }];
        let merges = [
            (vec![user(1, "a"), user(101, "b")], doc! {}),
            (vec![user(201, "a")], doc! {}),
            (vec![user(1, "b")], doc! { "whenMatched": "replace" }),
            (vec![user(1, "c"), user(201, "a")], doc! { "whenMatched": "replace" }),
            (
                vec![doc! { "mail": "b", "seen": true }, doc! { "mail": "x" }],
                doc! { "on": "mail", "whenNotMatched": "discard" },
            ),
            (vec![user(2, "b"), user(202, "d")], doc! { "on": "mail", "whenMatched": "keepExisting" }),
            (vec![user(3, "d")], doc! { "on": "mail", "whenMatched": "fail" }),
            (vec![doc! { "_id": 1, "k": 150, "mail": "g" }], doc! { "whenMatched": "fail" }),
            (vec![user(4, "e")], doc! { "whenNotMatched": "fail" }),
            (vec![doc! { "k": 5 }], doc! { "on": "mail" }),
            (
                vec![user(6, "b"), user(106, "f")],
                doc! { "on": "mail", "let": { "step": { "$multiply": ["$k", 2] } }, "whenMatched": add },
            ),
        ];
        for (documents, mut spec) in merges {
            spec.insert("into", "c");
            let merge = doc! { "aggregate": 1, "pipeline": [{ "$documents": documents }, { "$merge": &spec }], "cursor": {} };
            assert_eq!(code(&db.reply(merge.clone()).await), code(&plain.reply(merge).await), "{spec}");
            assert_eq!(db.find("c", doc! {}).await, plain.find("c", doc! {}).await, "{spec}");
        }
    });
}

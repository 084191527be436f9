//! `$out` and `$merge`.

use bson::doc;
use shardgate::Step;

use super::{Twins, aggregate, by_id, thirty};
use crate::harness::{Db, code, eventually, number, run, shared};

async fn assert_each_is_on_its_owner(db: &Db) {
    for shard in 0..3 {
        for document in db.stored(shard, "d").await {
            let key = if document.contains_key("k") { number(&document, "k") } else { 0 };
            assert_eq!(key as usize / 100, shard, "{document}");
        }
    }
}

#[test]
fn merging_into_a_sharded_collection_matches_by_id_on_any_shard() {
    run(async {
        let twins = Twins::new("agg_merge").await;
        twins.insert("c", thirty()).await;
        let merge = |matched: bson::Bson, not_matched: &str| {
            doc! { "$merge": { "into": "d", "whenMatched": matched, "whenNotMatched": not_matched } }
        };
        let add = bson::bson!([{ "$set": { "n": { "$add": ["$n", "$$new.n"] } } }]);
        let keyless = doc! { "$project": { "n": { "$literal": 1 } } };
        let pipelines = [
            vec![doc! { "$match": { "g": 0 } }, merge("fail".into(), "insert")],
            vec![doc! { "$match": { "g": { "$lt": 2 } } }, merge("replace".into(), "insert")],
            vec![keyless.clone(), merge("merge".into(), "discard")],
            vec![doc! { "$match": { "g": { "$lt": 3 } } }, keyless, merge("keepExisting".into(), "insert")],
            // The first of each `_id` is inserted, and the others find it whatever their own key.
            vec![by_id(), doc! { "$set": { "_id": { "$add": ["$g", 100] } } }, merge(add, "insert")],
        ];
        for pipeline in pipelines {
            twins.agree("c", &pipeline).await;
            assert!(!twins.agree("d", &[by_id()]).await.is_empty());
            assert_each_is_on_its_owner(&twins.db).await;
        }
        twins.fail_alike(aggregate("c", &[doc! { "$unset": "k" }, merge("fail".into(), "insert")])).await;
        twins
            .fail_alike(aggregate("c", &[doc! { "$set": { "_id": 500 } }, merge("merge".into(), "fail")]))
            .await;
    });
}

#[test]
fn a_merge_matches_ids_under_the_targets_collation() {
    run(async {
        let twins = Twins::new("agg_merge_collation").await;
        twins.both(doc! { "create": "e", "collation": { "locale": "en", "strength": 2 } }).await;
        twins.db.ranged("e", "k", &[100, 200]).await;
        twins.insert("e", [doc! { "_id": "bob", "k": 200, "n": 1 }]).await;
        let names = [("BOB", 0), ("ann", 1), ("ANN", 100)];
        twins.insert("c", names.map(|(name, k)| doc! { "name": name, "k": k, "n": 1 })).await;
        let merge = doc! { "into": "e", "whenMatched": [{ "$set": { "n": { "$add": ["$n", 1] } } }] };
        let stages =
            [doc! { "$sort": { "k": 1 } }, doc! { "$set": { "_id": "$name" } }, doc! { "$merge": merge }];
        let mut command = super::aggregate("c", &stages);
        // 8.3 refuses unless the command has the target's collation.
        let hello = twins.plain.run_command(doc! { "hello": 1 }).await.unwrap();
        if hello.get_i32("maxWireVersion").unwrap() > 25 {
            command.insert("collation", doc! { "locale": "en", "strength": 2 });
        }
        twins.agree_on(command).await;
        assert_eq!(twins.agree("e", &[by_id()]).await.len(), 2);
    });
}

#[test]
fn a_merge_takes_documents_to_the_shards_of_their_new_keys() {
    for unique_ids in [false, true] {
        run(async {
            let twins = Twins::new(&format!("agg_merge_keys_{unique_ids}")).await;
            twins.db.admin(doc! { "setUniqueIds": twins.db.ns("d"), "uniqueIds": unique_ids }).await;
            twins.insert("c", thirty()).await;
            let shift = doc! { "$set": { "k": { "$mod": [{ "$add": ["$k", 100] }, 300] } } };
            for pipeline in [
                vec![doc! { "$match": { "g": { "$lt": 3 } } }, doc! { "$merge": "d" }],
                vec![shift.clone(), doc! { "$merge": "d" }],
                vec![
                    doc! { "$match": { "g": 1 } },
                    doc! { "$merge": { "into": "d", "whenMatched": [shift] } },
                ],
                vec![doc! { "$merge": { "into": "d", "whenMatched": "replace" } }],
            ] {
                twins.agree("c", &pipeline).await;
                twins.agree("d", &[by_id()]).await;
                assert_each_is_on_its_owner(&twins.db).await;
            }
            let array = [doc! { "$set": { "_id": 99, "k": [1, 150] } }, doc! { "$merge": "d" }];
            twins.db.expect_codes(&twins.db.name, [(61, aggregate("d", &array))]).await;
        });
    }
}

#[test]
fn out_replaces_a_sharded_collection_wholly_or_not_at_all_and_keeps_its_definition() {
    run(async {
        let twins = Twins::new("agg_out_sharded").await;
        let db = &twins.db;
        twins.insert("c", thirty()).await;
        twins.insert("d", [doc! { "_id": -1, "k": 150, "u": -1 }]).await;
        twins.both(doc! { "collMod": "d", "validator": { "u": { "$type": "number" } } }).await;
        twins.both(doc! { "createIndexes": "d", "indexes": [{ "key": { "u": 1 }, "name": "u", "unique": true }] }).await;
        let out = |u: bson::Bson| [doc! { "$set": { "u": u } }, doc! { "$out": "d" }];
        let definition = async || {
            let indexes = db.query(doc! { "listIndexes": "d" }).await;
            (indexes.len(), db.owners("d").await, db.listing("d").await.unwrap()["key"].clone())
        };
        let before = definition().await;
        twins.agree("c", &out("$_id".into())).await;
        twins.agree("d", &[doc! { "$match": { "g": { "$ne": 0 } } }, doc! { "$out": "d" }]).await;
        for refused in ["$g", "text"] {
            twins.fail_alike(aggregate("c", &out(refused.into()))).await;
        }
        assert_eq!(twins.agree("d", &[by_id()]).await.len(), 22);
        assert_each_is_on_its_owner(db).await;
        assert_eq!(definition().await, before);
        let taken = db.find("d", doc! { "k": { "$lt": 100 } }).await[0]["u"].clone();
        let refused = db.reply(doc! { "insert": "d", "documents": [{ "k": 250, "u": taken }] }).await;
        assert_eq!(code(&refused), Some(11000), "{refused}");
        for shard in 0..3 {
            assert!(db.names_on(shard).await.iter().all(|name| !name.starts_with("tmp.")));
        }
    });
}

#[test]
fn out_does_not_undo_an_index_that_is_made_while_it_runs() {
    run(async {
        let db = Twins::new("agg_out_raced").await.db;
        db.insert("c", thirty()).await;
        // The pipeline's collection is in a critical section for as long as the stop lasts.
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Before("rekey"));
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "g": 1 }, "name": "both" }] })
            .await;
        let refining = db.start(doc! { "refineCollectionShardKey": db.ns("c"), "key": { "k": 1, "g": 1 } });
        stop.reached().await;
        let out = db.start_here(aggregate("c", &[doc! { "$out": "d" }]));
        eventually("the staging collection is made", async || {
            db.names_on(2).await.iter().any(|name| name.starts_with("tmp."))
        })
        .await;
        db.ok(doc! { "createIndexes": "d", "indexes": [{ "key": { "g": 1 }, "name": "g" }] }).await;
        drop(stop);
        assert_eq!((code(&refining.await.unwrap()), code(&out.await.unwrap())), (None, Some(117)));
        assert_eq!(db.find("d", doc! {}).await, []);
    });
}

#[test]
fn output_reaches_a_database_on_another_shard() {
    run(async {
        let db = Twins::new("agg_out").await.db;
        db.insert("c", thirty()).await;
        let cluster = shared().await;
        let other = cluster.shards.db(&cluster.proxy, "agg_out_other").await;
        other.admin(doc! { "enableSharding": &other.name, "primaryShard": "rs1" }).await;
        let into = doc! { "db": &other.name, "coll": "copy" };
        db.aggregate("c", &[doc! { "$sortByCount": "$g" }, doc! { "$out": &into }]).await;
        assert_eq!(other.placement("copy").await, [vec![], vec![0, 1, 2, 3], vec![]]);

        db.aggregate("c", &[doc! { "$merge": { "into": into } }]).await;
        assert_eq!(other.stored(1, "copy").await.len(), 30);

        let mut unsatisfiable = aggregate("c", &[doc! { "$merge": "d" }]);
        unsatisfiable.insert("writeConcern", doc! { "w": 2, "wtimeout": 1 });
        let reply = db.reply(unsatisfiable).await;
        assert!(code(&reply).is_some() || reply.contains_key("writeConcernError"), "{reply}");
    });
}

//! Reads whose split is easy to get wrong.

use bson::{Bson, Document, doc};
use shardgate::Step;

use super::{Twins, aggregate, by_id, thirty};
use crate::harness::socket::session;
use crate::harness::{number, run, shared};

#[test]
fn sums_keep_their_types_when_only_a_part_overflows() {
    run(async {
        let twins = Twins::new("agg_sums").await;
        let decimal = Bson::Decimal128("0.10".parse().unwrap());
        let groups: [[Bson; 4]; 7] = [
            [i32::MAX.into(), i32::MAX.into(), i32::MIN.into(), i32::MIN.into()],
            [i32::MAX.into(), 1.into(), 1.into(), "text".into()],
            [i64::MAX.into(), i64::MAX.into(), i64::MIN.into(), (-5_i64).into()],
            [i64::MAX.into(), 1.into(), i64::MAX.into(), 1.into()],
            [1_i64.into(), 2.into(), 0.5.into(), Bson::Null],
            [decimal, 2_i64.into(), 3.into(), vec![4].into()],
            [Bson::Null, "text".into(), Bson::Null, true.into()],
        ];
        for (group, values) in (0..).zip(groups) {
            let keyed = values.into_iter().zip([0, 1, 100, 101]);
            twins.insert("c", keyed.map(|(v, k)| doc! { "k": k, "g": group, "v": v })).await;
        }
        let group = doc! { "$group": { "_id": "$g", "sum": { "$sum": "$v" }, "mean": { "$avg": "$v" } } };
        let sums = twins.agree("c", &[group, by_id()]).await;
        assert_eq!((sums[0].get_i32("sum").unwrap(), sums[2].get_i64("sum").unwrap()), (-2, i64::MAX - 6));
    });
}

#[test]
fn the_first_and_last_follow_a_sort_whose_path_passes_through_arrays() {
    run(async {
        let twins = Twins::new("agg_ends").await;
        twins.insert("c", [doc! { "_id": 1, "k": 1, "v": 3 }, doc! { "_id": 2, "k": 101, "v": [] }]).await;
        let ends = doc! { "_id": null, "first": { "$first": "$_id" }, "last": { "$last": "$_id" } };
        let pipeline = [doc! { "$sort": { "v.z": -1, "_id": -1 } }, doc! { "$group": ends }];
        assert_eq!(twins.agree("c", &pipeline).await, [doc! { "_id": null, "first": 2, "last": 1 }]);
    });
}

#[test]
fn text_scores_reach_the_merge_part_and_stay_out_of_the_documents() {
    run(async {
        let twins = Twins::new("agg_scores").await;
        let text = |id: i32| doc! { "_id": id, "k": id * 70 % 300, "t": format!("a1 {}", "b2 ".repeat(id as usize)) };
        twins.insert("c", (0..9).map(text)).await;
        twins.both(doc! { "createIndexes": "c", "indexes": [{ "key": { "t": "text" }, "name": "t" }] }).await;
        let (search, score) =
            (doc! { "$match": { "$text": { "$search": "a1" } } }, doc! { "$meta": "textScore" });
        let best = doc! { "$sort": { "score": &score, "_id": 1 } };
        let endings = [
            vec![doc! { "$limit": 4 }],
            vec![doc! { "$project": { "t": 0, "score": &score } }],
            vec![
                doc! { "$replaceWith": { "all": "$$ROOT" } },
                doc! { "$project": { "all": 1, "score": &score } },
            ],
            vec![
                doc! { "$group": { "_id": null, "all": { "$push": { "doc": "$$ROOT", "score": &score } } } },
            ],
            vec![
                doc! { "$facet": { "scored": [{ "$set": { "score": &score } }], "plain": [{ "$skip": 7 }] } },
            ],
        ];
        for ending in endings {
            assert!(
                !twins.agree("c", &[vec![search.clone(), best.clone()], ending].concat()).await.is_empty()
            );
        }
        let inner = [search, best, doc! { "$project": { "own": "$$own", "score": &score } }];
        let lookup = doc! { "$lookup": { "from": "c", "let": { "own": "$_id" }, "pipeline": inner.to_vec(), "as": "m" } };
        assert_eq!(twins.agree("c", &[by_id(), lookup]).await.len(), 9);
    });
}

#[test]
fn every_shard_sees_the_same_time_and_variables() {
    run(async {
        let twins = Twins::new("agg_now").await;
        twins.insert("c", thirty()).await;
        let mut command =
            aggregate("c", &[doc! { "$project": { "_id": 0, "now": "$$NOW", "luck": "$$luck" } }]);
        command.insert("let", doc! { "luck": { "$rand": {} } });
        let answer = twins.db.query(command).await;
        assert!(answer[0].get_datetime("now").is_ok() && answer[0].get_f64("luck").is_ok());
        assert_eq!(answer, vec![answer[0].clone(); 30]);
    });
}

#[test]
fn a_sample_favours_no_shard() {
    run(async {
        let twins = Twins::new("agg_sample").await;
        twins
            .db
            .insert("c", (0..2000).map(|id| doc! { "_id": id, "k": if id < 100 { 0 } else { 100 } }))
            .await;
        let sample = twins.db.aggregate("c", &[doc! { "$sample": { "size": 80 } }]).await;
        // 4 are expected from the small shard, and 30 or more about once in 10^18 runs.
        assert_eq!(sample.len(), 80);
        assert!(sample.iter().filter(|document| number(document, "k") == 0).count() < 30);
    });
}

#[test]
fn a_join_keeps_documents_that_share_an_id() {
    run(async {
        let db = Twins::new("agg_repeats").await.db;
        db.insert("c", [0, 100, 200].map(|k| doc! { "_id": 1, "k": k })).await;
        db.insert("u", [doc! { "r": 1 }]).await;
        let lookup = doc! { "$lookup": { "from": "c", "localField": "r", "foreignField": "_id", "as": "m" } };
        let graph = doc! { "$graphLookup": {
            "from": "c", "startWith": "$r", "connectFromField": "none", "connectToField": "_id", "as": "m",
        } };
        for join in [lookup, graph] {
            let keys = doc! { "$project": { "_id": 0, "keys": { "$sum": "$m.k" }, "ids": "$m._id" } };
            assert_eq!(db.aggregate("u", &[join, keys]).await, [doc! { "keys": 300, "ids": [1, 1, 1] }]);
        }
    });
}

#[test]
fn a_join_fetches_only_what_matches() {
    run(async {
        let db = Twins::new("agg_narrow").await.db;
        db.insert("c", thirty()).await;
        db.insert("u", [doc! { "_id": 0, "r": [2, 6] }]).await;
        db.direct(1).run_command(doc! { "profile": 2 }).await.unwrap();
        let lookup = doc! { "$lookup": { "from": "c", "localField": "r", "foreignField": "_id", "as": "m" } };
        assert_eq!(db.aggregate("u", &[lookup]).await[0].get_array("m").unwrap().len(), 2);
        let profile = db.direct(1).collection::<Document>("system.profile");
        let fetch = profile.find_one(doc! { "command.aggregate": "c" }).await.unwrap().unwrap();
        assert_eq!((number(&fetch, "docsExamined"), db.stored(1, "c").await.len()), (2, 10));
    });
}

#[test]
fn an_unsharded_collections_collation_applies_to_what_it_joins() {
    run(async {
        let twins = Twins::new("agg_collation").await;
        twins.both(doc! { "create": "u", "collation": { "locale": "en", "strength": 2 } }).await;
        twins.insert("u", [doc! { "_id": 0, "name": "bob" }]).await;
        twins
            .insert(
                "c",
                [doc! { "_id": 0, "k": 0, "name": "BOB" }, doc! { "_id": 1, "k": 100, "name": "Bob" }],
            )
            .await;
        let lookup = doc! { "from": "c", "localField": "name", "foreignField": "name", "pipeline": [by_id()], "as": "m" };
        assert_eq!(twins.agree("u", &[doc! { "$lookup": lookup }]).await[0].get_array("m").unwrap().len(), 2);

        twins.both(doc! { "create": "v", "viewOn": "c", "pipeline": [] }).await;
        twins.fail_alike(aggregate("u", &[doc! { "$unionWith": "v" }])).await;
        twins.fail_alike(doc! { "find": "v", "collation": { "locale": "en" } }).await;
    });
}

#[test]
fn malformed_pipelines_fail_as_on_one_replica_set() {
    run(async {
        let twins = Twins::new("agg_malformed").await;
        twins.insert("c", thirty()).await;
        let stages = [
            doc! {},
            doc! { "$nope": 1 },
            doc! { "$match": 1 },
            doc! { "$limit": 0 },
            doc! { "$skip": -1 },
            doc! { "$sort": {} },
            doc! { "$sort": { "n": 2 } },
            doc! { "$project": {} },
            doc! { "$count": "a.b" },
            doc! { "$sample": { "size": -1 } },
            doc! { "$group": { "n": { "$sum": 1 } } },
            doc! { "$group": { "_id": 1, "n": { "$sum": [1, 2] } } },
            doc! { "$group": { "_id": { "a": 1 }, "n": { "$addToSet": "$n" } } },
            doc! { "$bucket": { "groupBy": "$n", "boundaries": [0, 1] } },
            doc! { "$facet": {} },
            doc! { "$facet": { "a": [{ "$limit": 1 }, { "$facet": { "b": [] } }] } },
            doc! { "$facet": { "a": [{ "$out": "u" }] } },
            doc! { "$lookup": { "from": "d", "as": "m" } },
            doc! { "$lookup": { "from": "d", "localField": "n", "foreignField": "n" } },
            doc! { "$lookup": { "from": "d", "pipeline": [{ "$merge": "u" }], "as": "m" } },
            doc! { "$graphLookup": { "from": "d", "as": "m" } },
            doc! { "$merge": { "into": "d", "on": "n" } },
            doc! { "$merge": { "into": "d", "whenMatched": "never" } },
        ];
        for stage in stages {
            twins.fail_alike(aggregate("c", std::slice::from_ref(&stage))).await;
            twins.fail_alike(aggregate("c", &[by_id(), stage])).await;
        }
    });
}

/// Each plans in another way.
fn pipelines() -> Vec<Vec<Document>> {
    let lookup =
        doc! { "from": "c", "localField": "g", "foreignField": "g", "pipeline": [by_id()], "as": "m" };
    let graph = doc! {
        "from": "c", "startWith": "$up", "connectFromField": "up", "connectToField": "_id", "as": "m", "depthField": "depth",
    };
    let page = doc! { "page": [{ "$skip": 4 }, { "$limit": 3 }], "total": [{ "$count": "n" }], "none": [{ "$skip": 99 }, { "$limit": 1 }] };
    vec![
        vec![doc! { "$sort": { "n": -1 } }, doc! { "$skip": 3 }, doc! { "$project": { "_id": 0, "g": 1 } }],
        vec![
            by_id(),
            doc! { "$group": { "_id": "$g", "first": { "$first": "$n" }, "sum": { "$sum": "$n" } } },
            by_id(),
        ],
        vec![doc! { "$sort": { "n": 1 } }, doc! { "$facet": page }],
        vec![by_id(), doc! { "$lookup": lookup }],
        vec![by_id(), doc! { "$graphLookup": graph }, doc! { "$set": { "m": { "$sum": "$m.depth" } } }],
    ]
}

#[test]
fn pipelines_meet_each_document_once_in_the_middle_of_a_move() {
    run(async {
        let twins = Twins::new("agg_move").await;
        twins.insert("c", thirty()).await;
        for (step, to) in [(Step::Copied, 1), (Step::Committed, 0)] {
            let stop = shared().await.proxy.stop_at(&twins.db.ns("c"), step);
            let db = twins.db.clone();
            let moving = tokio::spawn(async move { db.move_key("c", doc! { "k": 0 }, to).await });
            stop.reached().await;
            assert!(twins.db.placement("c").await.concat().len() > 30, "there should be copies to leave out");
            for pipeline in pipelines() {
                assert!(!twins.agree("c", &pipeline).await.is_empty());
            }
            twins
                .agree("c", &[doc! { "$set": { "n": { "$add": ["$n", 1] } } }, doc! { "$merge": "c" }])
                .await;
            drop(stop);
            moving.await.unwrap();
            assert_eq!(twins.agree("c", &[by_id()]).await.len(), 30);
        }
    });
}

#[test]
fn a_transactions_pipelines_see_its_own_writes() {
    run(async {
        let twins = Twins::new("agg_transaction").await;
        twins.insert("c", thirty()).await;
        twins.db.ok(doc! { "create": "u" }).await;
        twins.db.await_settled("c").await;
        let envelope = doc! { "lsid": session(), "txnNumber": 1_i64, "autocommit": false };
        let within = |mut command: Document| {
            command.extend(envelope.clone());
            command
        };
        let insert = doc! { "insert": "u", "documents": [{ "_id": 1 }], "startTransaction": true };
        twins.db.ok(within(insert)).await;
        let graph = doc! { "from": "u", "startWith": "$g", "connectFromField": "none", "connectToField": "_id", "as": "m" };
        let mut command = aggregate("c", &[doc! { "$graphLookup": graph }, doc! { "$unwind": "$m" }]);
        assert_eq!(twins.db.query(command.clone()).await.len(), 0);
        command.insert("cursor", doc! { "batchSize": 2 });
        assert_eq!(twins.db.query(within(command)).await.len(), 8);
        twins.db.admin(within(doc! { "commitTransaction": 1 })).await;

        twins.db.ok(doc! { "create": "both", "viewOn": "u", "pipeline": [{ "$unionWith": "c" }] }).await;
        let mut barred = within(doc! { "find": "both", "startTransaction": true });
        barred.insert("txnNumber", 2_i64);
        twins.db.expect_codes(&twins.db.name, [(263, barred)]).await;
    });
}

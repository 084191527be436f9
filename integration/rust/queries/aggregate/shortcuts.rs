//! Joins and groups that need no temporary collection, and the values for which they fall back.

use bson::{Bson, Decimal128, Document, Regex, bson, doc};

use super::{Twins, aggregate, by_id, thirty};
use crate::harness::socket::batch;
use crate::harness::{Db, number, run};

fn lookup(local: &str, foreign: &str, stages: &[Document]) -> Document {
    doc! { "$lookup": { "from": "d", "localField": local, "foreignField": foreign, "pipeline": stages, "as": "j" } }
}

fn walk(start: &str, next: &str, to: &str) -> Document {
    doc! { "$graphLookup": { "from": "d", "startWith": start, "connectFromField": next, "connectToField": to, "depthField": "depth", "as": "j" } }
}

/// Matches come in no order.
fn sorting_matches() -> Document {
    doc! { "$set": { "j": { "$sortArray": { "input": "$j", "sortBy": { "_id": 1 } } } } }
}

/// How many documents the shards give from `d` for a pipeline, and whether they store any.
async fn cost(db: &Db, twins: &Twins, pipeline: &[Document]) -> (i64, bool) {
    for shard in 0..3 {
        db.direct(shard).run_command(doc! { "profile": 0 }).await.unwrap();
        db.direct(shard).collection::<Document>("system.profile").drop().await.unwrap();
        db.direct(shard).run_command(doc! { "profile": 2 }).await.unwrap();
    }
    twins.agree("c", pipeline).await;
    let (mut given, mut has_stored) = (0, false);
    for shard in 0..3 {
        for entry in db.stored(shard, "system.profile").await {
            let is_read =
                entry.get_str("ns").is_ok_and(|ns| ns == db.ns("d")) && entry.contains_key("nreturned");
            given += if is_read { number(&entry, "nreturned") } else { 0 };
            has_stored |= entry.get_str("op").is_ok_and(|op| op == "insert");
        }
    }
    (given, has_stored)
}

#[test]
fn a_join_fetches_only_its_matches_level_by_level() {
    run(async {
        let twins = Twins::new("shortcut_levels").await;
        twins.insert("c", thirty()).await;
        twins
            .insert("d", (0..3000).map(|id| doc! { "_id": id, "k": id % 300, "up": id / 2, "n": id % 7 }))
            .await;
        let one = doc! { "$match": { "_id": 29 } };
        let newest = [doc! { "$sort": { "n": -1, "_id": 1 } }, doc! { "$skip": 1 }, doc! { "$limit": 2 }];
        let by_expression = doc! { "$lookup": { "from": "d", "let": { "own": "$n" }, "as": "a.j", "pipeline": [
            { "$match": { "$expr": { "$and": [{ "$eq": ["$up", "$$own"] }, { "$gte": ["$n", 0] }] } } }, by_id(), { "$project": { "n": 1 } },
        ] } };
        for (stages, most) in [
            (vec![lookup("k", "k", &[]), sorting_matches()], 10),
            (vec![lookup("_id", "up", &[by_id(), lookup("up", "_id", &[lookup("n", "_id", &[])])])], 5),
            (vec![walk("$up", "up", "_id"), sorting_matches()], 5),
            (vec![lookup("g", "n", &newest)], 3),
            (vec![lookup("k", "k", &newest)], 0),
            (vec![lookup("k", "k", &[doc! { "$group": { "_id": null, "n": { "$sum": "$n" } } }])], 10),
            (vec![by_expression], 2),
        ] {
            let pipeline = [vec![one.clone()], stages.clone()].concat();
            let (given, has_stored) = cost(&twins.db, &twins, &pipeline).await;
            assert!(given <= most && !has_stored, "{pipeline:?} took {given} documents");
            twins.agree("c", &[vec![by_id()], stages].concat()).await;
        }
    });
}

#[test]
fn odd_values_join_as_on_one_replica_set() {
    run(async {
        let regex = Regex { pattern: "a".try_into().unwrap(), options: "".try_into().unwrap() };
        let values = [
            bson!(1),
            bson!(1.0),
            bson!("a"),
            bson!(null),
            bson!([]),
            bson!([1, 2, 2]),
            bson!([null]),
            bson!([[1]]),
            bson!({ "x": 1 }),
            bson!([{ "x": 1 }, { "x": [2] }]),
            bson!([{ "x": 2 }, {}]),
            bson!([3, { "x": null }]),
            regex.into(),
        ];
        let document = |(id, value): (usize, Option<&Bson>)| {
            let mut own = doc! { "_id": id as i32, "k": id as i32 * 70 % 300 };
            own.extend(value.map(|value| ("v".to_owned(), value.clone())));
            own
        };
        let all = Vec::from_iter(values.iter().map(Some).chain([None]).enumerate().map(document));
        let twins = Twins::new("shortcut_values").await;
        twins.insert("c", all.clone()).await;
        twins.insert("d", all.clone()).await;
        let by_expression = doc! { "$lookup": { "from": "d", "let": { "own": "$v" }, "as": "j", "pipeline": [{ "$match": { "$expr": { "$eq": ["$v", "$$own"] } } }] } };
        // One odd match makes the whole join fall back, so each pair of values is also tried by itself.
        for own in 0..all.len() as i32 {
            let one = doc! { "$match": { "_id": own } };
            for join in [by_expression.clone(), walk("$v.x", "none", "_id")] {
                twins.agree("c", &[one.clone(), join, sorting_matches()]).await;
            }
            for other in 0..all.len() as i32 {
                let only = [doc! { "$match": { "_id": other } }];
                let mut graph = walk("$v", "v", "v");
                graph
                    .get_document_mut("$graphLookup")
                    .unwrap()
                    .insert("restrictSearchWithMatch", doc! { "_id": other });
                for join in [lookup("v", "v", &only), lookup("v.x", "v.x", &only), graph] {
                    twins.agree("c", &[one.clone(), join]).await;
                }
            }
        }
    });
}

#[test]
fn every_accumulator_has_a_partial_form_that_agrees() {
    run(async {
        let twins = Twins::new("shortcut_groups").await;
        twins
            .insert(
                "c",
                thirty().chain([
                    doc! { "_id": 30, "k": 5, "g": 1 },
                    doc! { "_id": 31, "k": 250, "g": 9, "n": "text" },
                ]),
            )
            .await;
        let by = doc! { "n": -1, "_id": 1 };
        let group = doc! { "$group": {
            "_id": "$g", "all": { "$push": "$n" }, "first": { "$firstN": { "n": 2, "input": "$n" } }, "last": { "$lastN": { "n": 2, "input": "$up" } },
            "top": { "$topN": { "n": 3, "sortBy": &by, "output": "$n" } }, "bottom": { "$bottomN": { "n": 3, "sortBy": &by, "output": ["$_id", "$n"] } },
            "least": { "$minN": { "n": 2, "input": "$n" } }, "most": { "$maxN": { "n": 2, "input": "$n" } },
            "spread": { "$stdDevPop": "$n" }, "sampled": { "$stdDevSamp": "$n" }, "none": { "$stdDevPop": { "$literal": 0.1 } },
        } };
        let rounding = doc! { "$set": { "spread": { "$round": ["$spread", 9] }, "sampled": { "$round": ["$sampled", 9] } } };
        let pipeline = [doc! { "$sort": { "up": -1, "_id": 1 } }, group, rounding, by_id()];
        let explained =
            twins.db.ok(doc! { "explain": aggregate("c", &pipeline), "verbosity": "queryPlanner" }).await;
        let on_shards =
            explained.get_document("splitPipeline").unwrap().get("shardsPart").unwrap().to_string();
        assert!(on_shards.contains("$topN"), "{on_shards}");
        twins.agree("c", &pipeline).await;
        // An array as a sort key, and a partial result that outgrows a document.
        twins.insert("c", [doc! { "_id": 32, "k": 150, "g": 1, "n": [100, -1] }]).await;
        twins.agree("c", &pipeline).await;
        twins.agree("c", &[doc! { "$set": { "m": "$n" } }, doc! { "$sort": { "m": 1, "_id": 1 } }]).await;
        let large = doc! { "$group": { "_id": null, "all": { "$push": { "$range": [0, 150_000] } } } };
        twins.agree("c", &[large, doc! { "$project": { "n": { "$size": "$all" } } }]).await;
    });
}

#[test]
fn large_merges_and_joins_go_by_pages() {
    run(async {
        let twins = Twins::new("shortcut_pages").await;
        twins.insert("c", (0..300).map(|id| doc! { "_id": id, "k": id })).await;
        twins
            .insert("d", (0..300).map(|id| doc! { "_id": id, "k": id * 7 % 300, "text": "x".repeat(200) }))
            .await;
        let many =
            |count: i32| [doc! { "$set": { "n": { "$range": [0, count] } } }, doc! { "$unwind": "$n" }];
        let summary = |of: &str| doc! { "$group": { "_id": null, "count": { "$sum": 1 }, "sum": { "$sum": of }, "most": { "$max": of } } };
        // Some groups are on one shard only. With the padding, their parts are too many to sort at once.
        for padding in [0, 700] {
            let id = doc! { "n": { "$mod": [{ "$add": [{ "$multiply": ["$k", 100] }, "$n"] }, 17_000] }, "pad": "x".repeat(padding) };
            let group = doc! { "$group": { "_id": id, "k": { "$sum": "$k" } } };
            assert!(!cost(&twins.db, &twins, &[&many(100)[..], &[group, summary("$k")]].concat()).await.1);
        }
        // The result is too large to stay in memory.
        let joined = [
            by_id(),
            many(80)[0].clone(),
            many(80)[1].clone(),
            lookup("n", "_id", &[]),
            doc! { "$unwind": "$j" },
        ];
        assert!(!cost(&twins.db, &twins, &joined).await.1);
        twins
            .agree(
                "c",
                &[&joined[..], &[doc! { "$group": { "_id": "$j.k", "last": { "$last": "$_id" } } }, by_id()]]
                    .concat(),
            )
            .await;
    });
}

#[test]
fn stages_by_the_key_run_whole_unless_equal_keys_hash_apart() {
    run(async {
        let twins = Twins::new("shortcut_whole").await;
        let db = &twins.db;
        db.admin(doc! { "shardCollection": db.ns("h"), "key": { "k": "hashed" }, "numInitialChunks": 12 })
            .await;
        db.admin(
            doc! { "shardCollection": db.ns("i"), "key": { "k": "hashed" }, "colocateWith": db.ns("h") },
        )
        .await;
        for name in ["c", "h", "i"] {
            twins.insert(name, (0..900).map(|id| doc! { "_id": id, "k": id * 7 % 300 })).await;
        }
        let group = doc! { "$group": { "_id": "$k", "n": { "$sum": 1 } } };
        let window = doc! { "$setWindowFields": { "partitionBy": "$k", "sortBy": { "_id": 1 }, "output": { "place": { "$rank": {} } } } };
        let join = doc! { "$lookup": { "from": "i", "localField": "k", "foreignField": "k", "as": "j" } };
        let counting = doc! { "$project": { "n": { "$size": "$j" } } };
        for (name, stage) in [("c", &group), ("h", &group), ("c", &window), ("h", &window), ("h", &join)] {
            let explained = db.ok(doc! { "explain": aggregate(name, std::slice::from_ref(stage)), "verbosity": "queryPlanner" }).await;
            let merging = explained.get_document("splitPipeline").unwrap().get_array("mergerPart").unwrap();
            assert!(!Bson::from(merging).to_string().contains(stage.keys().next().unwrap()), "{explained}");
        }
        twins.agree("c", std::slice::from_ref(&window)).await;
        twins.agree("h", std::slice::from_ref(&window)).await;

        let halves = |id: i32| {
            [
                doc! { "_id": id, "k": f64::from(id) + 0.5 },
                doc! { "_id": -id, "k": format!("{id}.5").parse::<Decimal128>().unwrap() },
            ]
        };
        for name in ["h", "i"] {
            twins.insert(name, (1001..1020).step_by(2).flat_map(halves)).await;
        }
        twins.agree("h", &[group, doc! { "$sortByCount": "$n" }]).await;
        // With such keys a hashed index gives no complete answer even on one replica set, so only the rows are counted.
        let odd = doc! { "$match": { "$expr": { "$gt": [{ "$abs": "$_id" }, 1000] } } };
        assert_eq!(db.aggregate("h", &[odd, join.clone()]).await.len(), 20);

        // Behind the first batch, such a key is an error that names a cure.
        let (mut socket, pipeline) = (db.socket().await, [doc! { "$skip": 0 }, join, counting]);
        let id = batch(&socket.ok(&db.name, aggregate("h", &pipeline[1..])).await).1;
        let reply = socket.command(&db.name, doc! { "getMore": id, "collection": "h" }).await;
        assert!(reply.get_str("errmsg").unwrap().contains("{$skip: 0}"), "{reply}");
        assert_eq!(db.aggregate("h", &pipeline).await.len(), 920);
    });
}

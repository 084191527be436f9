//! A consumer that rebuilds a collection from its stream.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use bson::{Document, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Stream;
use crate::harness::{Cluster, Program, eventually, number, run};

const KEYS: i64 = 60;
const END: i64 = -1;

#[test]
fn a_copy_built_through_moves_and_proxy_restarts_is_exact() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let db = cluster.db("rebuilt").await;
        db.ranged("c", "k", &[20, 40]).await;
        let (start, is_done, writes) =
            (Stream::of(&db, doc! {}).await.token, AtomicBool::new(false), AtomicI64::new(0));
        let write = async |seed| {
            let (mut random, c) = (StdRng::seed_from_u64(seed), db.collection("c"));
            while !is_done.load(SeqCst) {
                // Upserts of one key could clash, as on any server.
                let key = random.random_range(0..KEYS / 2) * 2 + seed as i64 % 2;
                let (own, step) = (doc! { "_id": key, "k": key }, doc! { "$inc": { "n": 1 } });
                match random.random_range(0..10) {
                    0 => drop(c.delete_one(own).await.unwrap()),
                    1 => drop(c.update_many(doc! { "k": { "$mod": [7, key % 7] } }, step).await.unwrap()),
                    _ => drop(c.update_one(own, step).upsert(true).await.unwrap()),
                }
                writes.fetch_add(1, SeqCst);
            }
        };
        let operate = async {
            for round in 0..12 {
                let target = writes.load(SeqCst) + 40;
                eventually("the writers go on", async || writes.load(SeqCst) >= target).await;
                let (find, to) = (doc! { "k": round % 3 * 20 }, format!("rs{}", (round + round / 3 + 1) % 3));
                db.admin(doc! { "moveChunk": db.ns("c"), "find": find, "to": to }).await;
            }
            db.admin(doc! { "reshardCollection": db.ns("c"), "key": { "_id": "hashed" } }).await;
            let target = writes.load(SeqCst) + 40;
            eventually("the writers go on", async || writes.load(SeqCst) >= target).await;
            is_done.store(true, SeqCst);
        };
        let produce = async {
            tokio::join!(write(1), write(2), operate);
            // A move puts all that any shard has done before it ahead of this.
            db.admin(doc! { "unshardCollection": db.ns("c") }).await;
            db.insert("c", [doc! { "_id": END }]).await;
        };
        let consume = async {
            let (mut copy, mut token, mut restarts) = (BTreeMap::<i64, Document>::new(), start, 0);
            while !copy.contains_key(&END) {
                let mut program = Program::serve(&cluster.shards, &[]).await;
                let mut stream =
                    Stream::open(program.address, &db.name, "c", doc! { "resumeAfter": &token }, &[]).await;
                let mut applied = 0;
                while applied < 200 << restarts && !copy.contains_key(&END) {
                    let events = stream.batch(25).await;
                    events.iter().for_each(|event| apply(&mut copy, event));
                    applied += events.len();
                }
                token = stream.token;
                match restarts {
                    0 => drop(program),
                    _ => program.terminate().await,
                }
                restarts += 1;
            }
            assert!(restarts > 2, "{restarts}");
            copy
        };
        let (copy, ()) = tokio::join!(consume, produce);
        assert_eq!(Vec::from_iter(copy.into_values()), db.find("c", doc! {}).await);
    });
}

/// Fails on an event that is missing, repeated or early.
fn apply(copy: &mut BTreeMap<i64, Document>, event: &Document) {
    let id = number(event.get_document("documentKey").unwrap(), "_id");
    match event.get_str("operationType").unwrap() {
        "insert" => {
            assert_eq!(copy.insert(id, event.get_document("fullDocument").unwrap().clone()), None, "{event}")
        }
        "delete" => assert!(copy.remove(&id).is_some(), "{event}"),
        _ => {
            let fields =
                event.get_document("updateDescription").unwrap().get_document("updatedFields").unwrap();
            let document = copy.get_mut(&id).unwrap_or_else(|| panic!("{event}"));
            assert_eq!(number(fields, "n"), number(document, "n") + 1, "{event}");
            document.extend(fields.clone());
        }
    }
}

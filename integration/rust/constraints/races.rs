//! Clients that want the same values, through two proxies.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bson::doc;
use futures_util::future::join_all;

use super::{create, delete, fixture, insert, is_duplicate, mails, set_mail, user};
use crate::harness::socket::session;
use crate::harness::socket::{body, message};
use crate::harness::{Cluster, Db, Program, Transaction, code, connect, has_label, number, run, shared};

#[test]
fn a_value_has_one_holder_at_a_time_while_chunks_move() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (fixture(cluster, "unique_lock").await, cluster.another_proxy().await);
        let dbs = [db.clone(), cluster.shards.db(&proxy, &db.name).await];
        let (is_held, is_over) = (AtomicBool::new(false), AtomicBool::new(false));
        let take = async |db: &Db, k: i32| {
            if k % 2 == 0 {
                let mut write = insert([user(k, "lock")]);
                write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
                return !is_duplicate(db, write).await;
            }
            let mut transaction = Transaction::new();
            let reply = transaction.reply(db, insert([user(k, "lock")])).await;
            assert!(
                matches!(code(&reply), None | Some(11000)) || has_label(&reply, "TransientTransactionError"),
                "{reply}"
            );
            code(&reply).is_none() && transaction.outcome(db).await
        };
        let compete = async |(db, k): (&Db, i32)| {
            let mut turns = 0;
            while !is_over.load(Relaxed) || turns == 0 {
                if take(db, k).await {
                    assert!(!is_held.swap(true, Relaxed), "two clients hold the value");
                    assert_eq!(mails(db).await, ["lock"]);
                    is_held.store(false, Relaxed);
                    assert_eq!(number(&db.ok(delete(k)).await, "n"), 1);
                    turns += 1;
                }
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        let moving = async {
            for to in [2, 0, 1] {
                db.move_key("c", doc! { "k": 100 }, to).await;
            }
            is_over.store(true, Relaxed);
        };
        tokio::join!(join_all(dbs.iter().cycle().zip([2, 102, 202, 1, 101, 204]).map(compete)), moving);
        proxy.shutdown().await;
    });
}

#[test]
fn racing_upserts_of_a_value_leave_one_document_that_each_has_updated() {
    run(async {
        let db = fixture(shared().await, "unique_upserts").await;
        for round in 0..10 {
            let upsert = |k: i32| {
                let change = doc! { "$inc": { "n": 1 }, "$setOnInsert": { "k": k } };
                db.ok(doc! { "update": "c", "updates": [{ "q": { "mail": round }, "u": change, "upsert": true }] })
            };
            join_all([1, 101, 201, 2, 102, 202].map(upsert)).await;
        }
        let found = db.find("c", doc! {}).await;
        let counts = BTreeMap::from_iter(found.iter().map(|own| (number(own, "mail"), number(own, "n"))));
        assert_eq!((found.len(), counts), (10, (0..10).map(|round| (round, 6)).collect()));
    });
}

#[test]
fn a_value_that_a_dead_proxy_was_writing_is_soon_free() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "unique_dead").await;
        db.insert("c", [user(101, "b")]).await;
        db.await_settled("c").await;
        let flags = [format!("--freeze-at={}=commit implicit", db.ns("c"))];
        let mut victim = Program::serve(&cluster.shards, &flags).await;
        let mut write = insert([user(1, "a")]);
        write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
        let mut socket = Db::new(victim.address, &db.name, &cluster.shards).await.socket().await;
        socket.send(&message(0, &[body(&db.name, write.clone())])).await;
        victim.frozen().await;
        drop(victim);
        // The shard itself would keep the locks for a minute.
        let mut rival = set_mail(101, "a");
        rival.insert("maxTimeMS", 40_000);
        db.ok(rival).await;
        assert!(is_duplicate(&db, write).await);
    });
}

#[test]
fn a_probe_does_not_rely_on_a_delete_that_no_majority_has() {
    run(async {
        let cluster = Cluster::start(&[1, 3]).await;
        let db = cluster.db("unique_unsure").await;
        db.ranged("c", "k", &[100]).await;
        db.ok(create(doc! { "key": { "mail": 1 } })).await;
        db.insert("c", [user(101, "a")]).await;
        let hello = db.direct(1).run_command(doc! { "hello": 1 }).await.unwrap();
        let hosts = hello.get_array("hosts").unwrap().iter().filter(|host| **host != hello["primary"]);
        let uris = hosts.map(|host| format!("mongodb://{}/?directConnection=true", host.as_str().unwrap()));
        let secondaries = join_all(uris.map(async |uri| connect(&uri).await)).await;
        for secondary in &secondaries {
            secondary.database("admin").run_command(doc! { "fsync": 1, "lock": true }).await.unwrap();
        }
        let (mut unsure, mut taking) = (delete(101), insert([user(1, "a")]));
        unsure.insert("writeConcern", doc! { "w": 1 });
        db.ok(unsure).await;
        taking.extend(doc! { "writeConcern": { "w": 1 }, "maxTimeMS": 1000 });
        assert_eq!(code(&db.reply(taking).await), Some(50));
        assert_eq!(db.stored(0, "c").await, []);
        for secondary in &secondaries {
            secondary.database("admin").run_command(doc! { "fsyncUnlock": 1 }).await.unwrap();
        }
        db.insert("c", [user(1, "a")]).await;
    });
}

//! An ordered insert over several shards waits for its write concern once on each, and stays exact.

use bson::{Document, doc};
use shardgate::Proxy;

use crate::harness::socket::session;
use crate::harness::{Db, Shards, Socket, code, eventually, has_label, number, rows, run, shared};

/// The even `_id`s go to rs0, and the odd ones to rs1.
fn document(id: i64) -> Document {
    doc! { "_id": id, "k": id % 2 }
}

fn insert(count: i64) -> Document {
    doc! { "insert": "c", "documents": Vec::from_iter((0..count).map(document)), "lsid": session(), "txnNumber": 1_i64 }
}

async fn stored(db: &Db) -> Vec<i64> {
    let mut ids = db.placement("c").await.concat();
    ids.sort_unstable();
    ids
}

#[test]
fn nothing_follows_an_error_also_on_a_retry() {
    run(async {
        let db = shared().await.db("ordered_errors").await;
        db.ranged("c", "k", &[1]).await;
        // The concern is also awaited after each thousand.
        for (count, failing) in [(20, 0), (20, 7), (20, 19), (1010, 999), (1010, 1003)] {
            db.collection("c").delete_many(doc! {}).await.unwrap();
            db.insert("c", [document(failing)]).await;
            let command = insert(count);
            for _attempt in 0..2 {
                let reply = db.reply(command.clone()).await;
                let indexes =
                    Vec::from_iter(rows(&reply, "writeErrors").iter().map(|error| number(error, "index")));
                assert_eq!(
                    (code(&reply), number(&reply, "n"), indexes),
                    (Some(11000), failing, vec![failing])
                );
                assert_eq!(stored(&db).await, Vec::from_iter(0..=failing));
            }
        }
    });
}

#[test]
fn the_clients_concern_is_awaited_and_its_failure_reported() {
    run(async {
        let db = shared().await.db("ordered_concerns").await;
        db.ranged("c", "k", &[1]).await;
        let with = |concern: Document| {
            Document::from_iter(insert(8).into_iter().chain([("writeConcern".to_owned(), concern.into())]))
        };
        assert_eq!(number(&db.reply(with(doc! { "w": "majority", "speed": 1 })).await, "ok"), 0);
        assert_eq!(stored(&db).await, [0; 0]);

        db.direct(1).run_command(doc! { "profile": 2 }).await.unwrap();
        let reply = db.reply(with(doc! { "w": 5 })).await;
        assert_eq!(
            (number(&reply, "n"), number(reply.get_document("writeConcernError").unwrap(), "code")),
            (8, 100)
        );
        assert_eq!(stored(&db).await, Vec::from_iter(0..8));
        let runs = db.direct(1).collection::<Document>("system.profile");
        assert_eq!(
            runs.count_documents(doc! { "op": "insert", "command.writeConcern.w": 1 }).await.unwrap(),
            4
        );
    });
}

async fn set_fail_point(socket: &mut Socket, name: &str, mode: &str) -> i64 {
    number(&socket.ok("admin", doc! { "configureFailPoint": name, "mode": mode }).await, "count")
}

#[test]
fn a_run_that_a_failover_rolls_back_is_never_acknowledged() {
    run(async {
        // The catalog is on rs0, and rs1 fails over.
        let shards = Shards::start_with(&[1, 3], &["--setParameter", "enableTestCommands=1"]).await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let (mended, spoilt) = (shards.db(&proxy, "mended").await, shards.db(&proxy, "spoilt").await);
        shards.add_to(&mended.client).await;
        // A transaction on rs0 stops each insert at its last document.
        let mut blockers = Vec::new();
        for db in [&mended, &spoilt] {
            db.admin(doc! { "enableSharding": &db.name, "primaryShard": "rs0" }).await;
            db.ranged("c", "k", &[1]).await;
            let mut blocker = shards.direct[0].start_session().await.unwrap();
            blocker.start_transaction().await.unwrap();
            db.direct(0).collection("c").insert_one(document(4)).session(&mut blocker).await.unwrap();
            db.find("c", doc! {}).await;
            blockers.push(blocker);
        }
        let (set, mut secondaries) = (&shards.sets[1], Vec::new());
        let primary = set.primary().await.unwrap();
        for member in set.members().iter().filter(|member| member.address() != primary.address()) {
            secondaries.push(Socket::connect(member.address()).await);
        }
        for secondary in &mut secondaries {
            set_fail_point(secondary, "stopReplProducer", "alwaysOn").await;
        }
        let commands = [insert(5), insert(5)];
        let fail_over = async {
            for db in [&mended, &spoilt] {
                eventually("the first runs are written", async || db.stored(1, "c").await.len() == 2).await;
            }
            primary.kill();
            for secondary in &mut secondaries {
                set_fail_point(secondary, "stopReplProducer", "off").await;
            }
            set.primary().await.unwrap();
            for blocker in &mut blockers {
                blocker.abort_transaction().await.unwrap();
            }
        };
        let (first, second, ()) =
            tokio::join!(mended.reply(commands[0].clone()), spoilt.reply(commands[1].clone()), fail_over);
        for (db, reply) in [(&mended, first), (&spoilt, second)] {
            assert!(
                has_label(&reply, "RetryableWriteError") && reply.to_string().contains("changed its primary"),
                "{reply}"
            );
            assert_eq!(stored(db).await, [0, 2, 4]);
        }

        assert_eq!(number(&mended.ok(commands[0].clone()).await, "n"), 5);
        assert_eq!(stored(&mended).await, [0, 1, 2, 3, 4]);
        // "Document 1 is a duplicate" would tell the client that 2 and 4 aren't stored.
        spoilt.insert("c", [document(1)]).await;
        assert_eq!(code(&spoilt.reply(commands[1].clone()).await), Some(217));
        proxy.shutdown().await;
    });
}

#[test]
fn a_gap_is_found_also_where_only_a_later_thousand_follow_it() {
    run(async {
        let db = shared().await.db("ordered_gap").await;
        db.ranged("c", "k", &[1]).await;
        // What a missed concern and a roll-back on rs1 leave of a first attempt: 999 is gone, and 1000 stays.
        let mut first = insert(0);
        let positions = Vec::from_iter((0..999_i32).chain([1000]));
        first.insert("documents", Vec::from_iter(positions.iter().map(|&at| document(i64::from(at)))));
        let mut retry = first.clone();
        first.insert("stmtIds", positions);
        db.ok(first).await;
        db.insert("c", [document(999)]).await;
        retry.insert("documents", Vec::from_iter((0..1010).map(document)));
        assert_eq!(code(&db.reply(retry).await), Some(217));
    });
}

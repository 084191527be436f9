//! A plain write that is still on its way to the donor when its range moves.

use bson::{Document, doc};
use shardgate::dev::{Interception, ReplicaSet};

use crate::harness::socket::{body, message, session};
use crate::harness::{Db, Program, Shards, Socket, connect, eventually, number, rows, run};

const MARK: &str = "sent long ago";

/// Two shards, and a proxy that reaches rs0 through a relay.
async fn start() -> (Shards, Program, Db) {
    let (first, second) = tokio::join!(ReplicaSet::start_relayed("rs0", 1, &[]), ReplicaSet::start("rs1", 1));
    let shards = Shards::of(vec![first.unwrap(), second.unwrap()]).await;
    let program = Program::serve(&shards, &[]).await;
    shards.add_to(&connect(&format!("mongodb://{}/", program.address)).await).await;
    let db = Db::new(program.address, "app", &shards).await;
    db.admin(doc! { "enableSharding": "app", "primaryShard": "rs0" }).await;
    db.shard("c", doc! { "k": 1 }).await;
    db.insert("c", [doc! { "_id": 0, "k": 0 }]).await;
    (shards, program, db)
}

/// Sends an insert, which stays in the relay until the second value is dropped.
async fn delayed_insert(shards: &Shards, db: &Db) -> (Socket, Interception) {
    let (mut client, delay) = (db.socket().await, shards.sets[0].relays()[0].intercept(MARK));
    let insert = doc! { "insert": "c", "documents": [{ "_id": 1, "k": 5, "note": MARK }] };
    client.send(&message(0, &[body("app", insert)])).await;
    delay.caught().await;
    (client, delay)
}

async fn moves(db: &Db) -> Vec<Document> {
    rows(&db.admin(doc! { "listMoves": 1 }).await, "moves")
}

#[test]
fn a_move_waits_for_the_write_of_a_client_that_has_left_and_outlives_its_own_client() {
    run(async {
        let (shards, _program, db) = start().await;
        let (client, delay) = delayed_insert(&shards, &db).await;
        drop(client);

        let (mut operator, command) =
            (db.socket().await, doc! { "moveChunk": "app.c", "find": { "k": 5 }, "to": "rs1" });
        operator.send(&message(0, &[body("admin", command)])).await;
        eventually("the move has begun", async || {
            moves(&db).await.iter().any(|row| row.get("state") == Some(&"waiting".into()))
        })
        .await;
        drop(operator);
        assert_eq!(db.owners("c").await, [0]);
        drop(delay);

        eventually("the move has ended", async || moves(&db).await.is_empty()).await;
        assert_eq!(db.placement("c").await, [vec![], vec![0, 1]]);
    });
}

#[test]
fn the_write_of_a_killed_proxy_that_lands_after_the_migration_commit_ends_up_nowhere() {
    run(async {
        let (shards, program, db) = start().await;
        let (_client, delay) = delayed_insert(&shards, &db).await;
        drop(program);

        let program = Program::serve(&shards, &[]).await;
        let db = Db::new(program.address, "app", &shards).await;
        db.admin(doc! { "moveChunk": "app.c", "find": { "k": 5 }, "to": "rs1" }).await;
        eventually("the donor is swept once", async || db.stored(0, "c").await.is_empty()).await;
        assert_eq!(moves(&db).await.len(), 1, "the range should be in quarantine");
        let mut landings = db.direct(0).collection::<Document>("c").watch().await.unwrap();
        drop(delay);
        futures_util::StreamExt::next(&mut landings).await.unwrap().unwrap();

        eventually("the quarantine has ended", async || {
            assert_eq!(db.find("c", doc! {}).await, [doc! { "_id": 0, "k": 0 }]);
            moves(&db).await.is_empty()
        })
        .await;
        assert_eq!(db.placement("c").await, [vec![], vec![0]]);
    });
}

#[test]
fn a_late_write_that_could_harm_what_the_donor_still_owns_is_refused_there() {
    run(async {
        let (shards, program, db) = start().await;
        db.split("c", doc! { "k": 5 }).await;
        db.insert("c", [doc! { "_id": 1, "k": 1 }, doc! { "_id": 7, "k": 7, "open": true }]).await;
        let retried = doc! {
            "findAndModify": "c", "query": { "open": true }, "update": { "$inc": { "n": 1 } },
            "lsid": session(), "txnNumber": 1_i64,
        };
        let update = |q: Document, u: Document, multi| doc! { "update": "c", "updates": [{ "q": q, "u": u, "multi": multi }] };
        // Only the command that writes has the note in one piece.
        let changed = doc! { "$set": { "k": 8, "note": { "$concat": ["late", " 4"] } } };
        let merge = [doc! { "$match": { "k": 1 } }, changed, doc! { "$merge": "c" }];
        let mut writes = vec![
            retried.clone(),
            update(doc! { "k": 0 }, doc! { "$set": { "k": 9 } }, false),
            update(doc! {}, doc! { "$inc": { "n": 10 } }, true),
            doc! { "delete": "c", "deletes": [{ "q": { "k": { "$lt": 9 } }, "limit": 1 }] },
        ];
        for (write, index) in writes.iter_mut().zip(0..) {
            write.insert("comment", format!("late {index}"));
        }
        writes.push(doc! { "aggregate": "c", "pipeline": merge.to_vec(), "cursor": {} });
        let mut held = Vec::new();
        for (write, mark) in writes.into_iter().zip(["late 0", "late 1", "late 2", "late 3", "late 4"]) {
            let (mut client, delay) = (db.socket().await, shards.sets[0].relays()[0].intercept(mark));
            client.send(&message(0, &[body("app", write)])).await;
            tokio::select! {
                () = delay.caught() => {}
                reply = client.receive() => panic!("{mark} gave {:?}", reply.map(|reply| reply.document())),
            }
            held.push((client, delay));
        }
        drop(program);

        let program = Program::serve(&shards, &[]).await;
        let db = Db::new(program.address, "app", &shards).await;
        db.admin(doc! { "moveChunk": "app.c", "find": { "k": 5 }, "to": "rs1" }).await;
        db.ok(retried).await;
        // The first attempt would now find this document, on the shard that it was sent to.
        db.insert("c", [doc! { "_id": 2, "k": 2, "open": true }]).await;
        let before = db.find("c", doc! {}).await;
        assert_eq!(before[3], doc! { "_id": 7, "k": 7, "open": true, "n": 1 });
        drop(held);
        eventually("the quarantine has ended", async || moves(&db).await.is_empty()).await;
        assert_eq!(db.find("c", doc! {}).await, before);
    });
}

#[test]
fn a_write_that_expires_under_a_living_proxy_is_sent_again_and_runs_once() {
    run(async {
        let (shards, _program, db) = start().await;
        let (mut client, delay) = (db.socket().await, shards.sets[0].relays()[0].intercept(MARK));
        let statement =
            doc! { "q": {}, "u": [{ "$set": { "n": { "$sum": ["$n", "$$step"] } } }], "multi": true };
        let update = doc! { "update": "c", "updates": [&statement, &statement], "let": { "step": 2 }, "comment": MARK };
        client.send(&message(0, &[body("app", update)])).await;
        delay.caught().await;
        let clock = async || {
            let hello = db.direct(0).run_command(doc! { "hello": 1 }).await.unwrap();
            hello.get_timestamp("operationTime").unwrap().time
        };
        let limit = clock().await + 10;
        eventually("it has expired", async || clock().await >= limit).await;
        let second = shards.sets[0].relays()[0].intercept(MARK);
        drop(delay);
        second.caught().await;
        drop(second);
        assert_eq!(number(&client.receive().await.unwrap().document(), "nModified"), 2);
        assert_eq!(db.find("c", doc! {}).await, [doc! { "_id": 0, "k": 0, "n": 4 }]);
    });
}

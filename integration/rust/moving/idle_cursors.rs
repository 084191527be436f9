//! Cursors from before a move: it passes them, or names them, and other collections go on.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bson::spec::BinarySubtype;
use bson::{Binary, Document, Uuid, doc};
use shardgate::Proxy;
use tokio::task::JoinHandle;

use crate::harness::socket::{batch, session};
use crate::harness::{Cluster, Db, Socket, code, eventually, number, rows, run, shared};
use crate::moving::moves::fixture;
use crate::operating::operator::{json, says};

/// A cursor on `c`, with the documents that it has given so far.
struct Open {
    socket: Socket,
    database: String,
    lsid: Document,
    id: i64,
    seen: Vec<Document>,
}

impl Open {
    async fn new(db: &Db, mut command: Document) -> Open {
        let (mut socket, lsid) = (db.socket().await, session());
        socket.ok("admin", doc! { "hello": 1, "client": { "application": { "name": "report" } } }).await;
        command.extend(doc! { "lsid": &lsid, "apiVersion": "1" });
        let (seen, id) = batch(&socket.ok(&db.name, command.clone()).await);
        assert_ne!(id, 0, "{command} left no cursor");
        Open { socket, database: db.name.clone(), lsid, id, seen }
    }

    async fn more(&mut self, size: i32) {
        let more = doc! { "getMore": self.id, "collection": "c", "batchSize": size, "lsid": &self.lsid, "apiVersion": "1" };
        let (documents, id) = batch(&self.socket.ok(&self.database, more).await);
        assert!(documents.len() <= size as usize && [0, self.id].contains(&id));
        self.seen.extend(documents);
        self.id = id;
    }

    async fn finish(mut self) -> Vec<Document> {
        while self.id != 0 {
            self.more(170).await;
        }
        self.seen
    }
}

/// `v` is indexed and runs across the keys, so that what a move brings lies ahead of a cursor in any order.
async fn fill(db: &Db, padding: usize) {
    db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "v": 1 }, "name": "v" }] }).await;
    let document = |k: i32| {
        let (v, letter) = ((k + 50) * 37 % 601, if k % 2 == 0 { "a" } else { "A" });
        doc! { "_id": k, "k": k, "v": v, "name": format!("{letter}{v}"), "padding": "x".repeat(padding) }
    };
    db.insert("c", (-50..550).map(document)).await;
    db.await_settled("c").await;
}

/// A proxy that doesn't lead, with so much room to read ahead.
async fn follower(db: &Db, megabytes: usize) -> (Proxy, Db) {
    let shards = &shared().await.shards;
    let mut settings = shards.settings();
    settings.max_read_ahead_mb = megabytes;
    let proxy = Proxy::start(settings).await.unwrap();
    let through = shards.db(&proxy, &db.name).await;
    (proxy, through)
}

fn start_move(db: &Db, to: &str) -> JoinHandle<Document> {
    db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": to })
}

async fn await_move(moving: JoinHandle<Document>) {
    eventually("the move has ended", async || moving.is_finished()).await;
    let reply = moving.await.unwrap();
    assert_eq!(code(&reply), None, "{reply}");
}

/// Waits until a row in this state names so many of a kind and nothing else, and gives them.
async fn named(db: &Db, state: &str, kind: &str, count: usize) -> Vec<Document> {
    let mut named = Vec::new();
    eventually(&format!("a row that is {state} names {count} of the kind {kind}"), async || {
        let moves = rows(&db.admin(doc! { "listMoves": 1 }).await, "moves");
        let is_meant = |row: &&Document| {
            row.get_str("ns").unwrap() == db.ns("c") && row.get_str("state").unwrap() == state
        };
        named = moves.iter().find(is_meant).map(|row| rows(row, "heldUpBy")).unwrap_or_default();
        named.len() == count && named.iter().all(|own| own.get_str("kind").unwrap() == kind)
    })
    .await;
    named
}

/// Opens each command through each proxy, moves a chunk, and expects the answers from before.
async fn pass_cursors(
    db: &Db,
    proxies: &[&Db],
    commands: &[Document],
    moving: impl FnOnce() -> JoinHandle<Document>,
) {
    let mut cursors = Vec::new();
    for command in commands {
        let expected = db.query(command.clone()).await;
        for proxy in proxies {
            cursors.push((command, expected.clone(), Open::new(proxy, command.clone()).await));
        }
    }
    await_move(moving()).await;
    for (command, expected, cursor) in cursors {
        let seen = cursor.finish().await;
        assert!(
            seen == expected,
            "{command} gave {} documents for {}, or others",
            seen.len(),
            expected.len()
        );
    }
    db.admin(doc! { "cleanupOrphaned": db.ns("c") }).await;
    eventually("the shards' cursors are closed", async || db.open_cursors("c").await == 0).await;
}

fn find(options: Document) -> Document {
    let mut command = doc! { "find": "c", "batchSize": 10 };
    command.extend(options);
    command
}

#[test]
fn a_move_passes_idle_cursors_of_every_shape_on_any_proxy() {
    run(async {
        let db = fixture("idle_shapes").await;
        fill(&db, 500).await;
        db.insert("names", [doc! { "_id": 7 }]).await;
        let (proxy, other) = follower(&db, 64).await;
        let aggregate = |stages: &[Document]| doc! { "aggregate": "c", "pipeline": stages, "cursor": { "batchSize": 10 } };
        let join =
            doc! { "$lookup": { "from": "names", "localField": "v", "foreignField": "_id", "as": "n" } };
        let commands = [
            find(doc! {}),
            find(doc! { "projection": { "v": 1 } }),
            find(doc! { "projection": { "k": 0 }, "sort": { "v": -1 }, "skip": 5 }),
            find(doc! { "projection": { "k": { "$literal": 100 }, "v": 1 }, "sort": { "v": 1 } }),
            find(doc! { "filter": { "k": { "$gte": 90 } }, "sort": { "v": 1 }, "limit": 450 }),
            find(doc! { "sort": { "v": 1 }, "skip": 20, "limit": 500, "batchSize": 0 }),
            find(
                doc! { "sort": { "name": 1 }, "limit": 400, "collation": { "locale": "en", "strength": 2 } },
            ),
            find(doc! { "sort": { "v": 1 }, "returnKey": true }),
            find(doc! { "filter": { "k": { "$gte": 100 } }, "projection": { "v": 1 } }),
            aggregate(&[doc! { "$sort": { "v": 1 } }, doc! { "$project": { "name": 1 } }]),
            aggregate(&[join, doc! { "$sort": { "v": 1 } }]),
        ];
        pass_cursors(&db, &[&db, &other], &commands, || start_move(&db, "rs1")).await;
        proxy.shutdown().await;
    });
}

#[test]
fn a_pipeline_that_one_shard_answers_is_read_ahead_too() {
    run(async {
        let db = fixture("idle_forwarded").await;
        fill(&db, 500).await;
        db.insert("names", [doc! { "_id": 7 }]).await;
        let join =
            doc! { "$lookup": { "from": "names", "localField": "v", "foreignField": "_id", "as": "n" } };
        let pipeline = [doc! { "$match": { "k": { "$lt": 100 } } }, join];
        let commands =
            [doc! { "aggregate": "c", "pipeline": pipeline.to_vec(), "cursor": { "batchSize": 10 } }];
        let moving = || db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 100 }, "to": "rs0" });
        pass_cursors(&db, &[&db], &commands, moving).await;
    });
}

#[test]
fn a_find_that_shows_its_key_needs_no_room_to_be_passed() {
    run(async {
        let commands = [
            find(doc! {}),
            find(doc! { "sort": { "v": -1 }, "skip": 30, "batchSize": 0 }),
            find(doc! { "sort": { "v": 1 }, "projection": { "_id": 0, "k": 1 } }),
            find(doc! { "projection": { "padding": 0 }, "collation": { "locale": "en" } }),
        ];
        let ranged = fixture("idle_sieve").await;
        let hashed = shared().await.db("idle_sieve_hashed").await;
        hashed.shard("c", doc! { "k": "hashed" }).await;
        for db in [ranged, hashed] {
            fill(&db, 10).await;
            let (proxy, other) = follower(&db, 0).await;
            let to =
                if db.stored(1, "c").await.iter().any(|own| number(own, "k") == 0) { "rs0" } else { "rs1" };
            pass_cursors(&db, &[&other], &commands, || start_move(&db, to)).await;
            proxy.shutdown().await;
        }
    });
}

#[test]
fn a_cursor_that_is_read_during_the_move_keeps_its_order() {
    run(async {
        let db = fixture("idle_slow").await;
        fill(&db, 12_000).await;
        let command = find(doc! { "projection": { "k": 0 }, "sort": { "v": 1 } });
        let (expected, mut cursor) = (db.query(command.clone()).await, Open::new(&db, command).await);
        let moving = start_move(&db, "rs1");
        while !moving.is_finished() && cursor.seen.len() < 400 {
            cursor.more(3).await;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        await_move(moving).await;
        assert!(cursor.finish().await == expected);
    });
}

#[test]
fn a_cursor_too_large_to_read_ahead_is_named_and_so_is_one_that_delays_the_delete() {
    run(async {
        let db = fixture("idle_named").await;
        fill(&db, 12_000).await;
        let (proxy, other) = follower(&db, 1).await;
        let command = find(doc! { "projection": { "k": 0 }, "sort": { "v": 1 } });
        let expected = db.query(command.clone()).await;
        let (mut read, killed) = (Open::new(&other, command.clone()).await, Open::new(&other, command).await);
        let sifted = Open::new(&db, find(doc! {})).await;
        let moving = start_move(&db, "rs1");

        let cursors = named(&db, "waiting", "cursor", 2).await;
        let client = read.socket.ok("admin", doc! { "whatsmyuri": 1 }).await;
        let cursor = cursors.iter().find(|own| own.get_str("id").unwrap() == read.id.to_string()).unwrap();
        assert_eq!(
            ["ns", "proxy", "client", "appName"].map(|field| cursor.get_str(field).unwrap()),
            [&db.ns("c"), &proxy.address().to_string(), client.get_str("you").unwrap(), "report"]
        );
        assert!(number(cursor, "idleSeconds") <= number(cursor, "ageSeconds"));
        says(&db, "moves", 0, &format!("{{killCursors: \"c\", cursors: [Long(\"{}\")]}}", killed.id)).await;
        let listing = json(&db, "moves").await;
        let row = listing["moves"].as_array().unwrap().iter().find(|row| row["ns"] == db.ns("c")).unwrap();
        assert!(row["state"] == "waiting" && row["heldUpBy"][0]["appName"] == "report", "{row}");

        other.ok(doc! { "killCursors": "c", "cursors": [killed.id] }).await;
        named(&db, "waiting", "cursor", 1).await;
        assert!(read.finish().await == expected);
        await_move(moving).await;

        let back = start_move(&db, "rs0");
        for state in ["deleting", "queued"] {
            let cursor = named(&other, state, "cursor", 1).await.remove(0);
            assert_eq!(cursor.get_str("id").unwrap(), sifted.id.to_string());
        }
        assert_eq!(sifted.finish().await.len(), 600);
        await_move(back).await;
        eventually("the shards' cursors are closed", async || db.open_cursors("c").await == 0).await;
        proxy.shutdown().await;
    });
}

#[test]
fn a_transaction_in_the_way_is_named_with_the_command_that_ends_it() {
    run(async {
        let db = fixture("idle_transaction").await;
        db.await_settled("c").await;
        let (proxy, other) = follower(&db, 64).await;
        let envelope =
            doc! { "lsid": session(), "txnNumber": 1_i64, "autocommit": false, "startTransaction": true };
        other.ok(find(envelope)).await;
        let moving = start_move(&db, "rs1");
        let transaction = named(&db, "waiting", "transaction", 1).await.remove(0);
        assert_eq!(transaction.get_str("proxy").unwrap(), proxy.address().to_string());

        let cure: Vec<_> = transaction.get_str("cure").unwrap().split('"').collect();
        assert!(cure[0].contains("killAllSessionsByPattern"));
        let uid = Binary { subtype: BinarySubtype::Generic, bytes: BASE64_STANDARD.decode(cure[3]).unwrap() };
        let lsid = doc! { "id": Uuid::parse_str(cure[1]).unwrap(), "uid": uid };
        other.admin(doc! { "killAllSessionsByPattern": [{ "lsid": lsid }] }).await;
        await_move(moving).await;
        proxy.shutdown().await;
    });
}

#[test]
fn the_balancer_moves_other_collections_while_moves_wait() {
    run(async {
        let cluster = Cluster::start_with(&[1, 1], |settings| settings.max_read_ahead_mb = 0).await;
        let (barred, returning, free) = (cluster.db("a").await, cluster.db("b").await, cluster.db("c").await);
        let mut cursors = Vec::new();
        for db in [&barred, &returning] {
            db.ranged("c", "k", &[100]).await;
            db.split("c", doc! { "k": 0 }).await;
        }
        for (db, projection) in [(&barred, doc! { "v": 1 }), (&returning, doc! {})] {
            fill(db, 10).await;
            cursors.push(Open::new(db, find(doc! { "projection": projection })).await);
        }
        await_move(start_move(&returning, "rs1")).await;
        let waiting = [start_move(&barred, "rs1"), start_move(&returning, "rs0")];
        named(&barred, "waiting", "cursor", 1).await;
        named(&returning, "queued", "cursor", 1).await;

        free.shard("c", doc! { "k": 1 }).await;
        free.fill("c", 0..5000).await;
        free.set_chunk_size("c", 1).await;
        free.admin(doc! { "balancerStart": 1 }).await;
        eventually("the balancer has moved a chunk", async || free.owners("c").await.contains(&1)).await;
        assert!(!waiting.iter().any(JoinHandle::is_finished));
        for (cursor, moving) in cursors.into_iter().zip(waiting) {
            assert_eq!(cursor.finish().await.len(), 600);
            await_move(moving).await;
        }
    });
}

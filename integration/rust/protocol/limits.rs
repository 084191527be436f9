//! Each limit gives a clear refusal, and no kind of bad client starves a good one.

use std::time::Duration;

use bson::{Document, doc};
use mongodb::error::ErrorKind;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardgate::{Proxy, Settings};

use crate::harness::socket::{OP_MSG, body, frame, message, session};
use crate::harness::{
    Db, Program, Shards, Socket, code, connect, eventually, has_label, number, run, shared,
};

async fn limited(name: &str, adjust: impl FnOnce(&mut Settings)) -> (Proxy, Db) {
    let shards = &shared().await.shards;
    let mut settings = shards.settings();
    adjust(&mut settings);
    let proxy = Proxy::start(settings).await.unwrap();
    let db = shards.db(&proxy, name).await;
    (proxy, db)
}

#[track_caller]
fn assert_names(reply: &Document, setting: &str) {
    assert!(
        reply.get_str("errmsg").is_ok_and(|message| message.contains(setting)),
        "{:.500}",
        reply.to_string()
    );
}

#[test]
fn connections_requests_and_cursors_beyond_their_limits_are_refused_until_there_is_room() {
    run(async {
        let (proxy, db) = limited("limit_counts", |own| {
            (own.max_connections, own.max_requests, own.max_cursors) = (8, 1, 2)
        })
        .await;
        db.client.clone().shutdown().await;
        let mut socket = db.socket().await;
        socket.ok(&db.name, doc! { "insert": "c", "documents": [{ "_id": 1 }, { "_id": 2 }] }).await;
        let mut idle = Vec::new();
        let refusal = loop {
            let mut next = db.socket().await;
            match next.command("admin", doc! { "hello": 1 }).await {
                reply if code(&reply).is_some() => break reply,
                _ => idle.push(next),
            }
        };
        assert_names(&refusal, "max_connections");
        assert!(idle.len() <= 7);
        idle.clear();
        eventually("there is room", async || code(&db.admin_reply(doc! { "ping": 1 }).await).is_none()).await;

        let open = doc! { "find": "c", "batchSize": 1 };
        socket.ok(&db.name, open.clone()).await;
        let watch = socket
            .ok(&db.name, doc! { "aggregate": "c", "pipeline": [{ "$changeStream": {} }], "cursor": {} })
            .await;
        assert_names(&socket.command(&db.name, open.clone()).await, "max_cursors");
        socket.ok(&db.name, doc! { "find": "c" }).await;

        let (id, mut waiting) = (number(watch.get_document("cursor").unwrap(), "id"), db.socket().await);
        let wait = async {
            let more = doc! { "getMore": id, "collection": "c", "maxTimeMS": 600_000 };
            while code(&waiting.command(&db.name, more.clone()).await) == Some(262) {}
        };
        let crowd = async {
            let write = doc! { "delete": "c", "deletes": [{ "q": { "_id": 0 }, "limit": 1 }], "lsid": session(), "txnNumber": 1i64 };
            let mut reply = doc! { "ok": 1 };
            while code(&reply).is_none() {
                reply = socket.command(&db.name, write.clone()).await;
            }
            assert_names(&reply, "max_requests");
            assert!(has_label(&reply, "RetryableWriteError"));
            socket.ok(&db.name, doc! { "killCursors": "c", "cursors": [id] }).await;
        };
        tokio::join!(wait, crowd);
        socket.ok(&db.name, open).await;
        proxy.shutdown().await;
    });
}

#[test]
fn stalled_messages_give_up_their_memory_and_unread_cursors_are_bounded() {
    run(async {
        let (proxy, db) = limited("limit_bytes", |own| own.max_buffered_mb = 96).await;
        db.ranged("c", "_id", &[0]).await;
        let mut stalled = [db.socket().await, db.socket().await];
        for socket in &mut stalled {
            let mut start = frame(OP_MSG, &vec![0; 20 << 20]);
            start[..4].copy_from_slice(&48_000_000i32.to_le_bytes());
            socket.send(&start).await;
        }
        let large = (-6..6).map(|id| doc! { "_id": id, "text": "x".repeat(1 << 20) });
        let insert = doc! { "insert": "c", "documents": Vec::from_iter(large) };
        eventually("a large message finds room", async || code(&db.reply(insert.clone()).await) != Some(146))
            .await;
        let [first, second] = &mut stalled;
        tokio::select! {
            closed = first.receive() => assert!(closed.is_none()),
            closed = second.receive() => assert!(closed.is_none()),
        }

        let (mut socket, mut opened) = (db.socket().await, 0);
        let refusal = loop {
            match socket.command(&db.name, doc! { "find": "c", "sort": { "_id": 1 }, "batchSize": 3 }).await {
                reply if code(&reply).is_some() => break reply,
                _ => opened += 1,
            }
            assert!(opened < 100);
        };
        assert_names(&refusal, "max_buffered_mb");
        assert_eq!(
            db.query(doc! { "find": "c", "projection": { "_id": 1 }, "batchSize": 2 }).await.len(),
            12
        );
        proxy.shutdown().await;
    });
}

#[test]
fn listening_beyond_loopback_without_authentication_takes_a_flag() {
    run(async {
        let mut settings = shared().await.shards.settings();
        settings.listen.set_ip([0, 0, 0, 0].into());
        assert!(Proxy::start(settings).await.err().unwrap().to_string().contains("--allow-unauthenticated"));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn ten_thousand_idle_connections_and_bad_frames_leave_a_client_served_under_a_memory_cap() {
    const CAP_KIB: u64 = 400 << 10;
    run(async {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
        let shards = Shards::start(&[1]).await;
        let mut program = Program::serve(&shards, &["--max-buffered-mb".into(), "96".into()]).await;
        let address = program.address;
        let c = connect(&format!("mongodb://{address}/?retryWrites=false"))
            .await
            .database("d")
            .collection::<Document>("c");
        c.insert_one(doc! { "_id": -1, "text": "x".repeat(8 << 20) }).await.unwrap();
        let mut idle = Vec::new();
        for _ in 0..10_000 {
            let mut socket = Socket::connect(address).await;
            socket.ok("admin", doc! { "ping": 1 }).await;
            idle.push(socket);
        }

        let mut random = StdRng::seed_from_u64(6);
        let sound =
            message(0, &[body("d", doc! { "find": "c", "filter": { "_id": { "$in": [1, "a", [2.5]] } } })]);
        for round in 0..2000 {
            let (mut socket, mut bytes) = (Socket::connect(address).await, sound.clone());
            match round % 100 {
                // The start of the largest message, and then silence.
                0..5 => bytes = [&48_000_000i32.to_le_bytes()[..], &[0; 40_000]].concat(),
                // A large reply that is never read.
                5 => bytes = message(0, &[body("d", doc! { "find": "c", "filter": { "_id": -1 } })]),
                _ => (0..random.random_range(1..6))
                    .for_each(|_| bytes[random.random_range(0..sound.len())] = random.random()),
            }
            socket.send(&bytes).await;
            if round % 100 < 10 {
                idle.push(socket);
            }
            if round % 10 == 0 {
                c.insert_one(doc! { "_id": round }).await.unwrap();
                assert!(c.find_one(doc! { "_id": round }).await.unwrap().is_some());
            }
        }
        idle[0].ok("d", doc! { "count": "c" }).await;
        assert_eq!(program.process.exit_status().unwrap(), None);
        let peak = program.peak_memory_kib();
        assert!(peak < CAP_KIB, "{peak} KiB");
    });
}

#[test]
fn a_rolling_restart_fails_no_sent_request_even_without_retries() {
    run(async {
        let shards = Shards::start(&[1]).await;
        let addresses = [(); 2].map(|()| shardgate::dev::free_address().unwrap());
        let mut programs = Vec::new();
        for address in addresses {
            programs.push(Program::serve_at(&shards, address, &[]).await);
        }
        // A connection that a driver opens at the very moment of the signal is refused, so each has one already.
        let options = "retryWrites=false&heartbeatFrequencyMS=500&minPoolSize=2&localThresholdMS=10000";
        let client = connect(&format!("mongodb://{},{}/?{options}", addresses[0], addresses[1])).await;
        let (c, stop) =
            (client.database("d").collection::<Document>("c"), tokio_util::sync::CancellationToken::new());
        let restarts = [0, 1, 0];
        let write = async {
            let (mut written, mut unsent) = (0, 0);
            while !stop.is_cancelled() {
                let round = async {
                    c.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).upsert(true).await?;
                    written += 1;
                    c.find_one(doc! {}).await
                };
                match round.await {
                    Ok(found) => assert_eq!(number(&found.unwrap(), "n"), written),
                    // The driver heard of the stop between choosing the proxy and taking a connection.
                    Err(error) if matches!(*error.kind, ErrorKind::ConnectionPoolCleared { .. }) => {
                        unsent += 1
                    }
                    Err(error) => panic!("{error}"),
                }
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            assert!(unsent <= restarts.len(), "{unsent} requests were not sent");
        };
        let await_use = async |address| {
            eventually("the driver uses the proxy", async || {
                let status = Socket::connect(address).await.ok("admin", doc! { "serverStatus": 1 }).await;
                number(status.get_document("opcounters").unwrap(), "update") > 20
            })
            .await
        };
        let restart = async {
            for index in restarts {
                tokio::join!(await_use(addresses[0]), await_use(addresses[1]));
                programs[index].terminate().await;
                programs[index] = Program::serve_at(&shards, addresses[index], &[]).await;
            }
            stop.cancel();
        };
        tokio::join!(write, restart);
    });
}

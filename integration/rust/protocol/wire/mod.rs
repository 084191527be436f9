//! The wire protocol, byte by byte.

mod broken;
mod handshake;
mod sizes;

use bson::doc;

use crate::harness::socket::{CHECKSUM, EXHAUST, MORE_TO_COME, batch, body, message, sequence, session};
use crate::harness::{Db, eventually, ids, number, run, shared};

/// Collection `c` is spread over all shards by `k`; `plain` is unsharded, and so takes the other path.
async fn fixture(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.shard("c", doc! { "k": "hashed" }).await;
    db
}

#[test]
fn sections_come_in_any_order_with_or_without_a_checksum() {
    run(async {
        let db = fixture("wire_sections").await;
        let mut socket = db.socket().await;
        for collection in ["c", "plain"] {
            let shapes = [(0, false), (0, true), (CHECKSUM, false), (CHECKSUM, true)];
            for (first, (flags, body_last)) in (0..).step_by(10).zip(shapes) {
                let documents: Vec<_> = (first..first + 10).map(|k| doc! { "_id": k, "k": k }).collect();
                let mut sections =
                    [body(&db.name, doc! { "insert": collection }), sequence("documents", &documents)];
                if body_last {
                    sections.reverse();
                }
                assert_eq!(number(&socket.exchange(&message(flags, &sections)).await.document(), "n"), 10);
            }
            let find = doc! { "find": collection, "filter": { "k": 7 } };
            let reply = socket.exchange(&message(CHECKSUM, &[body(&db.name, find)])).await.document();
            assert_eq!(ids(&batch(&reply).0), [7]);
            assert_eq!(ids(&db.find(collection, doc! {}).await), Vec::from_iter(0..40));
        }
    });
}

#[test]
fn two_sequences_may_surround_the_body() {
    run(async {
        let db = fixture("wire_sequences").await;
        let inserts: Vec<_> =
            (0..10).map(|k| doc! { "insert": 0, "document": { "_id": k, "k": k } }).collect();
        let sections = [
            sequence("ops", &inserts),
            body("admin", doc! { "bulkWrite": 1 }),
            sequence("nsInfo", &[doc! { "ns": db.ns("c") }]),
        ];
        let reply = db.socket().await.exchange(&message(0, &sections)).await.document();
        assert_eq!(number(&reply, "nInserted"), 10);
        assert_eq!(db.find("c", doc! {}).await.len(), 10);
    });
}

#[test]
fn frames_may_arrive_in_pieces_or_together() {
    run(async {
        let db = shared().await.db("wire_pieces").await;
        let mut socket = db.socket().await;
        let insert =
            |id: i32| message(0, &[body(&db.name, doc! { "insert": "c", "documents": [{ "_id": id }] })]);
        for byte in insert(0) {
            socket.send(&[byte]).await;
            tokio::task::yield_now().await;
        }
        socket.send(&[insert(1), insert(2)].concat()).await;
        for _ in 0..3 {
            assert_eq!(number(&socket.receive().await.unwrap().document(), "n"), 1);
        }
        assert_eq!(ids(&db.find("c", doc! {}).await), [0, 1, 2]);
    });
}

#[test]
fn more_to_come_gets_no_reply_even_when_it_fails() {
    run(async {
        let db = fixture("wire_silent").await;
        let mut socket = db.socket().await;
        for collection in ["c", "plain"] {
            for k in [1, 2, 2, 3] {
                let mut insert = doc! { "insert": collection, "documents": [{ "_id": k, "k": k }] };
                insert.insert("writeConcern", doc! { "w": 0 });
                socket.send(&message(MORE_TO_COME, &[body(&db.name, insert)])).await;
            }
            socket.send(&message(MORE_TO_COME, &[body("admin", doc! { "endSessions": [session()] })])).await;
            // The next reply is this command's, and it sees the writes sent before it.
            assert_eq!(number(&socket.ok(&db.name, doc! { "count": collection, "query": {} }).await, "n"), 3);
        }
    });
}

#[test]
fn an_exhaust_cursor_streams_its_batches() {
    run(async {
        let db = fixture("wire_exhaust").await;
        for collection in ["c", "plain"] {
            db.insert(collection, (0..100).map(|k| doc! { "_id": k, "k": k })).await;
            let mut socket = db.socket().await;
            let find = doc! { "find": collection, "sort": { "_id": 1 }, "batchSize": 10 };
            let (mut seen, id) = batch(&socket.ok(&db.name, find).await);
            let get_more = doc! { "getMore": id, "collection": collection, "batchSize": 10 };
            let mut frame = socket.exchange(&message(EXHAUST, &[body(&db.name, get_more)])).await;
            while frame.flags() & MORE_TO_COME != 0 {
                seen.extend(batch(&frame.document()).0);
                let previous = frame.request_id;
                frame = socket.receive().await.unwrap();
                assert_eq!(frame.response_to, previous);
            }
            let (last, id) = batch(&frame.document());
            assert_eq!((ids(&[seen, last].concat()), id), (Vec::from_iter(0..100), 0));
            socket.ok("admin", doc! { "ping": 1 }).await;
        }
    });
}

#[test]
fn a_client_that_leaves_in_mid_stream_leaves_no_cursor() {
    run(async {
        let db = fixture("wire_leaver").await;
        let padding = "x".repeat(10_000);
        db.insert("c", (0..1200).map(|k| doc! { "_id": k, "k": k, "padding": &padding })).await;
        let mut socket = db.socket().await;
        let (_, id) = batch(&socket.ok(&db.name, doc! { "find": "c", "batchSize": 1 }).await);
        let get_more = doc! { "getMore": id, "collection": "c", "batchSize": 1 };
        let frame = socket.exchange(&message(EXHAUST, &[body(&db.name, get_more)])).await;
        assert_ne!(frame.flags() & MORE_TO_COME, 0);
        drop(socket);
        eventually("the shards' cursors are closed", async || db.open_cursors("c").await == 0).await;
    });
}

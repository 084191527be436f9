//! The largest messages and documents.

use bson::{Document, doc};

use crate::harness::socket::{batch, body, message, sequence};
use crate::harness::{code, ids, number, run, shared};

const DOCUMENT_MAX: usize = 16 << 20;
const MESSAGE_MAX: usize = 48_000_000;

/// A document of exactly this many bytes.
fn sized(id: i32, k: i32, bytes: usize) -> Document {
    let with = |padding: usize| doc! { "_id": id, "k": k, "padding": "x".repeat(padding) };
    with(bytes - with(0).to_vec().unwrap().len())
}

#[test]
fn a_message_of_48_mb_is_split_and_read_back_in_batches_that_fit() {
    run(async {
        let db = shared().await.db("wire_message_max").await;
        db.ranged("c", "k", &[100]).await;
        let insert = |documents: &[Document]| {
            message(0, &[body(&db.name, doc! { "insert": "c" }), sequence("documents", documents)])
        };
        let mut documents: Vec<_> = (0..45).map(|id| sized(id, id % 2 * 100, 1 << 20)).collect();
        documents.push(sized(45, 100, MESSAGE_MAX - insert(&[]).len() - (45 << 20)));
        let request = insert(&documents);
        assert_eq!(request.len(), MESSAGE_MAX);
        let mut socket = db.socket().await;
        assert_eq!(number(&socket.exchange(&request).await.document(), "n"), 46);

        let mut command = doc! { "find": "c", "sort": { "_id": 1 } };
        let mut found = Vec::new();
        loop {
            let frame = socket.exchange(&message(0, &[body(&db.name, command)])).await;
            assert!(frame.payload.len() <= DOCUMENT_MAX + (16 << 10), "{} bytes", frame.payload.len());
            let (more, id) = batch(&frame.document());
            found.extend(more);
            if id == 0 {
                break;
            }
            command = doc! { "getMore": id, "collection": "c" };
        }
        assert_eq!(ids(&found), Vec::from_iter(0..46));
        assert!(found == documents);
        db.ok(doc! { "drop": "c" }).await;
    });
}

#[test]
fn a_document_of_16_mib_goes_in_moves_and_comes_back() {
    run(async {
        let db = shared().await.db("wire_document_max").await;
        db.ranged("c", "k", &[100]).await;
        let documents = [sized(1, 5, DOCUMENT_MAX), sized(2, 105, 100)];
        let mut socket = db.socket().await;
        let mut insert = async |documents: &[Document]| {
            let sections = [body(&db.name, doc! { "insert": "c" }), sequence("documents", documents)];
            socket.exchange(&message(0, &sections)).await.document()
        };
        assert_eq!(number(&insert(&documents).await, "n"), 2);
        assert!(code(&insert(&[sized(3, 5, DOCUMENT_MAX + 1)]).await).is_some());
        assert!(db.find("c", doc! {}).await == documents, "a sorted merge changed it");

        db.move_key("c", doc! { "k": 5 }, 2).await;
        assert_eq!(db.placement("c").await, [vec![], vec![2], vec![1]]);
        assert!(db.find("c", doc! { "k": 5 }).await == documents[..1], "the move changed it");
        db.ok(doc! { "drop": "c" }).await;
    });
}

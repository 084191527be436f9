//! Unordered writes whose errors together outgrow a shard's reply, as when an import is run again.

use bson::{Document, doc};

use crate::harness::socket::{batch, body, message, sequence, session};
use crate::harness::{Db, code, number, run, shared};

const FAILING: usize = 200;

fn long_text() -> String {
    "x".repeat(100_000)
}

/// A good document for rs1, the failing ones for rs0, and a good one for rs0.
fn among_good(failing: Document) -> Vec<Document> {
    [vec![doc! { "_id": 1, "k": 1 }], vec![failing; FAILING], vec![doc! { "_id": 0, "k": 0 }]].concat()
}

/// The first document goes to the collection `first`, and the others to `c`.
fn bulk_write(db: &Db, first: &str, documents: Vec<Document>, lsid: &Document) -> Vec<u8> {
    let insert = |(at, document)| doc! { "insert": i32::from(at > 0), "document": document };
    let command =
        doc! { "bulkWrite": 1, "ordered": false, "errorsOnly": true, "lsid": lsid, "txnNumber": 1_i64 };
    let sections = [
        body("admin", command),
        sequence("ops", &Vec::from_iter(documents.into_iter().enumerate().map(insert))),
        sequence("nsInfo", &[doc! { "ns": db.ns(first) }, doc! { "ns": db.ns("c") }]),
    ];
    message(0, &sections)
}

#[test]
fn a_bulk_write_names_each_duplicate_also_on_a_retry() {
    run(async {
        let db = shared().await.db("many_duplicates").await;
        db.ranged("c", "k", &[1]).await;
        let duplicate = doc! { "_id": long_text(), "k": 0 };
        db.insert("c", [duplicate.clone()]).await;
        let lsid = session();
        let request = bulk_write(&db, "c", among_good(duplicate), &lsid);
        for _attempt in 0..2 {
            let reply = db.socket().await.exchange(&request).await.document();
            assert_eq!(number(&reply, "ok"), 1, "{reply}");
            assert_eq!((number(&reply, "nInserted"), number(&reply, "nErrors")), (2, FAILING as i64));
            let (mut errors, cursor) = batch(&reply);
            if cursor != 0 {
                let more = doc! { "getMore": cursor, "collection": "$cmd.bulkWrite", "lsid": &lsid };
                errors.extend(db.socket().await.query("admin", more).await);
            }
            assert!(errors.iter().all(|error| number(error, "code") == 11000));
            assert!(errors.iter().map(|error| number(error, "idx")).eq(1..=FAILING as i64));
            assert_eq!(db.counts("c").await[..2], [2, 1]);
        }
    });
}

#[test]
fn a_reply_that_overflows_fails_the_command_and_blames_no_stored_document() {
    run(async {
        let db = shared().await.db("many_invalid").await;
        // Each error quotes the validator, so small documents give large errors.
        db.ok(doc! { "create": "c", "validator": { "a": { "$in": [null, long_text()] } } }).await;
        db.ranged("c", "k", &[1]).await;
        let invalid = doc! { "_id": 2, "k": 0, "a": 1 };
        let documents = among_good(invalid.clone());
        let insert =
            [body(&db.name, doc! { "insert": "c", "ordered": false }), sequence("documents", &documents)];
        let requests =
            [("n", message(0, &insert)), ("nInserted", bulk_write(&db, "other", documents, &session()))];
        // On mongod 8.3 these errors fit one reply.
        let alone = doc! { "insert": "c", "ordered": false, "documents": vec![invalid; FAILING] };
        let overflows = db.direct(0).run_command(alone).await.is_err();
        for (count, request) in requests {
            db.collection("c").delete_many(doc! {}).await.unwrap();
            let reply = db.socket().await.exchange(&request).await.document();
            assert_eq!(db.placement("c").await[0], [0]);
            match overflows {
                true => assert_eq!((number(&reply, "ok"), code(&reply)), (0, Some(10334))),
                false => assert_eq!(number(&reply, count), 2),
            }
        }
    });
}

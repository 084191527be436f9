//! A broken frame gets an error or a closed connection, and other clients never notice.

use bson::doc;

use super::fixture;
use crate::harness::socket::{CHECKSUM, OP_COMPRESSED, OP_MSG, OP_QUERY, body, frame, message, sequence};
use crate::harness::{Db, code, ids, number, run};

/// Stands in a command for a value that no BSON library would build.
const PLACEHOLDER: &str = "placeholder";

fn patched(mut bytes: Vec<u8>, at: usize, value: i32) -> Vec<u8> {
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
    bytes
}

fn compressed(compressor: u8, claimed_size: i32, packed: &[u8]) -> Vec<u8> {
    let sizes = [OP_MSG, claimed_size].map(i32::to_le_bytes);
    frame(OP_COMPRESSED, &[sizes.as_flattened(), &[compressor], packed].concat())
}

fn document(elements: &[u8]) -> Vec<u8> {
    [&(elements.len() as i32 + 5).to_le_bytes()[..], elements, &[0]].concat()
}

/// `{name: {name: ... {}}}`, built without recursion. With `$and`, arrays and objects alternate.
fn nested(name: &str, depth: usize) -> Vec<u8> {
    let element = |level: usize| match (name, level % 2) {
        ("$and", 0) => b"\x04$and\0".to_vec(),
        ("$and", _) => b"\x030\0".to_vec(),
        _ => [b"\x03", name.as_bytes(), b"\0"].concat(),
    };
    let mut size = 5 + (0..depth).map(|level| 5 + element(level).len()).sum::<usize>();
    let mut bytes = Vec::new();
    for level in 0..depth {
        bytes.extend((size as i32).to_le_bytes());
        bytes.extend(element(level));
        size -= 5 + element(level).len();
    }
    [bytes, document(&[]), vec![0; depth]].concat()
}

/// Encodes a document, with these bytes as the sub-document wherever the placeholder stands.
fn encode(source: &bson::Document, inner: &[u8]) -> Vec<u8> {
    let mut elements = Vec::new();
    for (name, value) in source {
        let (kind, bytes) = match value {
            bson::Bson::String(text) if text == PLACEHOLDER => (3, inner.to_vec()),
            bson::Bson::Document(child) => (3, encode(child, inner)),
            bson::Bson::Array(items) => {
                let numbered = items.iter().enumerate().map(|(at, item)| (at.to_string(), item.clone()));
                (4, encode(&numbered.collect(), inner))
            }
            _ => {
                let alone = doc! { "": value }.to_vec().unwrap();
                (alone[4], alone[6..alone.len() - 1].to_vec())
            }
        };
        elements.extend([&[kind], name.as_bytes(), &[0], &bytes].concat());
    }
    document(&elements)
}

/// Commands that make the proxy look into `inner`: as a filter, a key, a pipeline, an update or a setting.
fn carriers(db: &Db, inner: &[u8]) -> Vec<Vec<u8>> {
    let commands = [
        doc! { "find": "c", "filter": PLACEHOLDER, "$db": &db.name },
        doc! { "find": "c", "filter": { "k": PLACEHOLDER }, "$db": &db.name },
        doc! { "insert": "c", "documents": [{ "k": PLACEHOLDER }], "$db": &db.name },
        doc! { "update": "c", "updates": [{ "q": { "k": 1 }, "u": { "k": PLACEHOLDER } }], "$db": &db.name },
        doc! { "aggregate": "c", "pipeline": [{ "$match": PLACEHOLDER }], "cursor": {}, "$db": &db.name },
        doc! { "split": db.ns("c"), "middle": { "k": PLACEHOLDER }, "$db": "admin" },
    ];
    commands.iter().map(|command| message(0, &[[vec![0], encode(command, inner)].concat()])).collect()
}

/// Sends each request on a connection of its own, while one other client keeps reading.
async fn expect_rejected(db: &Db, requests: Vec<(&str, Vec<u8>)>) {
    db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;
    let mut bystander = db.socket().await;
    for (what, request) in requests {
        let mut socket = db.socket().await;
        socket.send(&request).await;
        if let Some(reply) = socket.receive().await.map(|frame| frame.document()) {
            assert!(reply.contains_key("$err") || code(&reply).is_some(), "{what} gave {reply}");
        }
        assert_eq!(
            bystander.query(&db.name, doc! { "find": "c" }).await,
            [doc! { "_id": 1, "k": 1 }],
            "{what}"
        );
    }
}

#[test]
fn broken_frames_harm_nobody_else() {
    run(async {
        let db = fixture("wire_broken").await;
        let insert = body(&db.name, doc! { "insert": "c" });
        let documents = sequence("documents", &[doc! { "_id": 2, "k": 2 }]);
        let sections = [insert.clone(), documents.clone()];
        let (good, summed) = (message(0, &sections), message(CHECKSUM, &sections));
        let zeros = zstd::encode_all(&vec![0; 60_000_000][..], 1).unwrap();
        let requests = vec![
            ("a length below the header's", patched(good.clone(), 0, 8)),
            ("a negative length", patched(good.clone(), 0, -1)),
            ("a length over the limit", patched(good.clone(), 0, i32::MAX)),
            ("an unknown op code", patched(good.clone(), 12, 9999)),
            ("an unknown required flag", patched(good.clone(), 16, 1 << 5)),
            ("a body longer than its frame", patched(good.clone(), 21, 100_000)),
            ("a body of negative length", patched(good.clone(), 21, -5)),
            ("a wrong checksum", patched(summed.clone(), summed.len() - 4, 0)),
            ("no flags", frame(OP_MSG, &[])),
            ("no section", message(0, &[])),
            ("no body", message(0, std::slice::from_ref(&documents))),
            ("two bodies", message(0, &[insert.clone(), insert.clone(), documents.clone()])),
            (
                "an unknown kind of section",
                message(0, &[insert.clone(), documents.clone(), vec![7, 0, 0, 0, 0]]),
            ),
            (
                "a sequence longer than its frame",
                message(0, &[insert.clone(), patched(documents.clone(), 1, 999)]),
            ),
            ("a sequence of length zero", message(0, &[insert.clone(), patched(documents.clone(), 1, 0)])),
            ("a document longer than its sequence", message(0, &[insert, patched(documents, 15, 999)])),
            ("an empty command", message(0, &[[vec![0], document(&[])].concat()])),
            ("no database", message(0, &[[vec![0], doc! { "find": "c" }.to_vec().unwrap()].concat()])),
            ("a cut-off legacy query", frame(OP_QUERY, b"\0\0\0\0admin.$cmd")),
            ("an unknown compressor", compressed(9, 5, b"hello")),
            ("bytes that aren't snappy", compressed(1, 100, &[0xff; 20])),
            ("bytes that aren't zlib", compressed(2, 100, &[0xff; 20])),
            ("a negative expanded size", compressed(3, -1, &zeros)),
            ("an expanded size over the limit", compressed(3, 60_000_000, &zeros)),
            ("an understated expanded size", compressed(3, 100, &zeros)),
        ];
        expect_rejected(&db, requests).await;
    });
}

#[test]
fn broken_and_deeply_nested_values_harm_nobody_else() {
    run(async {
        let db = fixture("wire_nested").await;
        let values = [
            ("deep objects", nested("a", 50_000)),
            ("deep $and", nested("$and", 50_000)),
            ("an unknown type", document(b"\x42a\0")),
            ("a string longer than its document", document(b"\x02a\0\xff\xff\0\0x\0")),
            ("a string of negative length", document(b"\x02a\0\xff\xff\xff\xffx\0")),
            ("a cut-off number", document(b"\x12a\0\x01")),
        ];
        let requests =
            values.iter().flat_map(|(what, inner)| carriers(&db, inner).into_iter().map(|r| (*what, r)));
        expect_rejected(&db, requests.collect()).await;
    });
}

#[test]
fn half_a_frame_holds_nobody_up_and_is_never_run() {
    run(async {
        let db = fixture("wire_stalled").await;
        let insert = |id: i32| doc! { "insert": "c", "documents": [{ "_id": id, "k": 1 }] };
        let request = message(0, &[body(&db.name, insert(1))]);
        let mut stalled = db.socket().await;
        stalled.send(&request[..request.len() - 1]).await;
        assert_eq!(number(&db.ok(insert(2)).await, "n"), 1);
        stalled.finish().await;
        assert!(stalled.receive().await.is_none_or(|frame| code(&frame.document()).is_some()));
        assert_eq!(ids(&db.find("c", doc! {}).await), [2]);
    });
}

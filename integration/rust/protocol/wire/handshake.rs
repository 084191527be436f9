//! How drivers greet the proxy, watch it, and agree on compression.

use std::io::Read;

use bson::{Document, doc};
use flate2::Compression;
use flate2::read::{ZlibDecoder, ZlibEncoder};

use super::fixture;
use crate::harness::socket::{
    EXHAUST, Frame, MORE_TO_COME, OP_COMPRESSED, OP_MSG, OP_REPLY, batch, body, frame, legacy, message,
};
use crate::harness::{Socket, number, run, shared};

fn assert_is_a_router(hello: &Document, writable: &str) {
    assert!(hello.get_bool(writable).unwrap(), "{hello}");
    assert_eq!(hello.get_str("msg").unwrap(), "isdbgrid");
    assert_eq!(hello.get_f64("ok").unwrap(), 1.0);
    let limits = [
        ("maxBsonObjectSize", 16 << 20),
        ("maxMessageSizeBytes", 48_000_000),
        ("maxWriteBatchSize", 100_000),
        ("logicalSessionTimeoutMinutes", 30),
        ("minWireVersion", 0),
    ];
    for (field, value) in limits {
        assert_eq!(number(hello, field), value, "{field}");
    }
    assert!(number(hello, "maxWireVersion") >= 17 && number(hello, "connectionId") > 0);
    assert!(hello.get_datetime("localTime").is_ok());
    let version = hello.get_document("topologyVersion").unwrap();
    assert!(version.get_object_id("processId").is_ok() && version.get_i64("counter").is_ok());
    assert!(!hello.contains_key("setName") && !hello.contains_key("hosts"));
}

#[test]
fn every_spelling_of_hello_finds_a_router() {
    run(async {
        let address = shared().await.proxy.address();
        for (name, writable) in
            [("ismaster", "ismaster"), ("isMaster", "ismaster"), ("hello", "isWritablePrimary")]
        {
            let hello = doc! { name: 1, "helloOk": true, "backpressure": true };
            let old = Socket::connect(address).await.exchange(&legacy(hello.clone())).await;
            assert_eq!(old.op_code, OP_REPLY);
            for reply in [old.document(), Socket::connect(address).await.ok("admin", hello).await] {
                assert_is_a_router(&reply, writable);
                assert!(reply.get_bool("helloOk").unwrap());
            }
        }
    });
}

#[test]
fn hello_streams_to_a_monitor() {
    run(async {
        let mut socket = Socket::connect(shared().await.proxy.address()).await;
        let first = socket.ok("admin", doc! { "hello": 1 }).await;
        let watch =
            doc! { "hello": 1, "topologyVersion": first.get("topologyVersion"), "maxAwaitTimeMS": 50 };
        let once = socket.exchange(&message(0, &[body("admin", watch.clone())])).await;
        assert_eq!(once.flags() & MORE_TO_COME, 0);

        let mut frame = socket.exchange(&message(EXHAUST, &[body("admin", watch)])).await;
        for _ in 0..3 {
            assert_ne!(frame.flags() & MORE_TO_COME, 0);
            assert_is_a_router(&frame.document(), "isWritablePrimary");
            let previous = frame.request_id;
            frame = socket.receive().await.unwrap();
            assert_eq!(frame.response_to, previous);
        }
    });
}

const COMPRESSORS: [(&str, u8); 3] = [("snappy", 1), ("zlib", 2), ("zstd", 3)];

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

fn compress(compressor: u8, message: &[u8]) -> Vec<u8> {
    let plain = &message[16..];
    let packed = match compressor {
        1 => snap::raw::Encoder::new().compress_vec(plain).unwrap(),
        2 => read_all(ZlibEncoder::new(plain, Compression::fast())),
        _ => zstd::encode_all(plain, 1).unwrap(),
    };
    let sizes = [OP_MSG, plain.len() as i32].map(i32::to_le_bytes);
    frame(OP_COMPRESSED, &[sizes.as_flattened(), &[compressor], &packed].concat())
}

fn expand(compressor: u8, frame: Frame) -> Document {
    assert_eq!((frame.op_code, frame.payload[8]), (OP_COMPRESSED, compressor));
    let packed = &frame.payload[9..];
    let payload = match compressor {
        1 => snap::raw::Decoder::new().decompress_vec(packed).unwrap(),
        2 => read_all(ZlibDecoder::new(packed)),
        _ => zstd::decode_all(packed).unwrap(),
    };
    assert_eq!(frame.payload[..8], *[OP_MSG, payload.len() as i32].map(i32::to_le_bytes).as_flattened());
    Frame { op_code: OP_MSG, payload, ..frame }.document()
}

#[test]
fn each_compressor_is_agreed_and_used_both_ways() {
    run(async {
        let db = fixture("wire_compression").await;
        for (name, id) in COMPRESSORS {
            let mut socket = db.socket().await;
            let hello = socket.ok("admin", doc! { "hello": 1, "compression": ["unheard-of", name] }).await;
            assert_eq!(hello.get_array("compression").unwrap(), &[name.into()]);

            let document = doc! { "_id": name, "k": name, "text": "squeeze me ".repeat(20_000) };
            let mut exchange = async |command| {
                expand(id, socket.exchange(&compress(id, &message(0, &[body(&db.name, command)]))).await)
            };
            assert_eq!(number(&exchange(doc! { "insert": "c", "documents": [&document] }).await, "n"), 1);
            for filter in [doc! { "k": name }, doc! { "_id": name }] {
                let (found, _) = batch(&exchange(doc! { "find": "c", "filter": filter }).await);
                assert!(found == [document.clone()], "{name} changed the document");
            }
            // A plain request gets a plain reply, whatever was agreed.
            socket.ok("admin", doc! { "ping": 1 }).await;
        }
    });
}

//! A client that sends exactly the bytes it is given. It shares no code with the proxy.

use std::net::SocketAddr;

use bson::{Document, RawDocument, RawDocumentBuf, Uuid, doc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{code, decode, only, rows};

pub const OP_REPLY: i32 = 1;
pub const OP_QUERY: i32 = 2004;
pub const OP_COMPRESSED: i32 = 2012;
pub const OP_MSG: i32 = 2013;

pub const CHECKSUM: u32 = 1;
pub const MORE_TO_COME: u32 = 2;
pub const EXHAUST: u32 = 1 << 16;

/// The request id in every frame built here.
pub const REQUEST_ID: i32 = 7;

/// A new value for `lsid`.
pub fn session() -> Document {
    doc! { "id": Uuid::new() }
}

pub fn frame(op_code: i32, payload: &[u8]) -> Vec<u8> {
    let header = [16 + payload.len() as i32, REQUEST_ID, 0, op_code].map(i32::to_le_bytes);
    [header.as_flattened(), payload].concat()
}

/// An OP_MSG, which ends in a checksum if the flags say so.
pub fn message(flags: u32, sections: &[Vec<u8>]) -> Vec<u8> {
    let payload = [&flags.to_le_bytes()[..], &sections.concat()].concat();
    if flags & CHECKSUM == 0 {
        return frame(OP_MSG, &payload);
    }
    let mut bytes = frame(OP_MSG, &[payload, vec![0; 4]].concat());
    bytes.truncate(bytes.len() - 4);
    bytes.extend(crc32c::crc32c(&bytes).to_le_bytes());
    bytes
}

/// An OP_QUERY for the database `admin`.
pub fn legacy(command: Document) -> Vec<u8> {
    let (flags, skip, limit) = ([0; 4], [0; 4], (-1_i32).to_le_bytes());
    frame(OP_QUERY, &[&flags[..], b"admin.$cmd\0", &skip, &limit, &command.to_vec().unwrap()].concat())
}

/// A section of kind 0.
pub fn body(database: &str, mut command: Document) -> Vec<u8> {
    command.insert("$db", database);
    [vec![0], command.to_vec().unwrap()].concat()
}

/// A section of kind 1.
pub fn sequence(name: &str, documents: &[Document]) -> Vec<u8> {
    let documents = documents.iter().map(|document| document.to_vec().unwrap()).collect::<Vec<_>>().concat();
    let size = (4 + name.len() + 1 + documents.len()) as i32;
    [&[1][..], &size.to_le_bytes(), name.as_bytes(), &[0], &documents].concat()
}

/// The documents in a cursor reply, and the cursor's id.
pub fn batch(reply: &Document) -> (Vec<Document>, i64) {
    let cursor = reply.get_document("cursor").unwrap_or_else(|_| panic!("no cursor in {reply}"));
    let field = if cursor.contains_key("firstBatch") { "firstBatch" } else { "nextBatch" };
    (rows(cursor, field), cursor.get_i64("id").unwrap())
}

/// A message from the server.
pub struct Frame {
    pub request_id: i32,
    pub response_to: i32,
    pub op_code: i32,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn flags(&self) -> u32 {
        u32::from_le_bytes(self.payload[..4].try_into().unwrap())
    }

    pub fn document(&self) -> Document {
        let start = match self.op_code {
            OP_MSG => 5,
            OP_REPLY => 20,
            other => panic!("a reply with op code {other}"),
        };
        Document::from_reader(&self.payload[start..]).unwrap()
    }
}

pub struct Socket(TcpStream);

impl Socket {
    pub async fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    /// A server may close the connection half-way through a bad frame; the next `receive` shows that.
    pub async fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes).await;
    }

    /// Tells the server that no more bytes will come.
    pub async fn finish(&mut self) {
        let _ = self.0.shutdown().await;
    }

    /// The next message, or `None` if the server has closed the connection.
    pub async fn receive(&mut self) -> Option<Frame> {
        let mut header = [[0; 4]; 4];
        self.0.read_exact(header.as_flattened_mut()).await.ok()?;
        let [length, request_id, response_to, op_code] = header.map(i32::from_le_bytes);
        let mut payload = vec![0; length as usize - 16];
        self.0.read_exact(&mut payload).await.ok()?;
        Some(Frame { request_id, response_to, op_code, payload })
    }

    pub async fn exchange(&mut self, bytes: &[u8]) -> Frame {
        self.send(bytes).await;
        let frame = self.receive().await.expect("the server closed the connection");
        assert_eq!(frame.response_to, REQUEST_ID);
        frame
    }

    pub async fn command(&mut self, database: &str, command: Document) -> Document {
        self.exchange(&message(0, &[body(database, command)])).await.document()
    }

    pub async fn ok(&mut self, database: &str, command: Document) -> Document {
        let reply = self.command(database, command.clone()).await;
        assert!(code(&reply).is_none(), "{:.2000} gave {reply}", command.to_string());
        reply
    }

    /// Runs a command and reads its cursor, if it has one, to the end. Gives the last reply, less its
    /// cursor, and the documents still encoded, since decoding them all would slow the longest tests.
    pub async fn drain(&mut self, database: &str, command: Document) -> (Document, Vec<RawDocumentBuf>) {
        let inherits: &[_] =
            if command.contains_key("autocommit") { &["lsid", "txnNumber", "autocommit"] } else { &["lsid"] };
        let inherited = only(&command, inherits);
        let (mut request, mut documents) = (body(database, command), Vec::new());
        loop {
            let frame = self.exchange(&message(0, &[request])).await;
            let reply = RawDocument::from_bytes(&frame.payload[5..]).unwrap();
            let Ok(cursor) = reply.get_document("cursor") else { return (frame.document(), documents) };
            let batch = cursor.get_array("firstBatch").or(cursor.get_array("nextBatch")).unwrap();
            documents.extend(batch.into_iter().map(|item| item.unwrap().as_document().unwrap().to_owned()));
            let id = cursor.get_i64("id").unwrap();
            if id == 0 {
                let rest = reply.iter().map(Result::unwrap).filter(|(name, _)| name.as_str() != "cursor");
                let rest = rest.map(|(name, value)| (name.to_string(), value.try_into().unwrap()));
                return (rest.collect(), documents);
            }
            let (database, collection) = cursor.get_str("ns").unwrap().split_once('.').unwrap();
            let mut get_more = doc! { "getMore": id, "collection": collection };
            get_more.extend(inherited.clone());
            request = body(database, get_more);
        }
    }

    pub async fn query(&mut self, database: &str, command: Document) -> Vec<Document> {
        self.query_raw(database, command).await.iter().map(decode).collect()
    }

    pub async fn query_raw(&mut self, database: &str, command: Document) -> Vec<RawDocumentBuf> {
        let (reply, documents) = self.drain(database, command.clone()).await;
        assert!(code(&reply).is_none(), "{command} gave {reply}");
        documents
    }
}

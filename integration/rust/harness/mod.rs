//! What the tests share: one runtime, one three-shard cluster, and two kinds of client.

mod cluster;
mod db;
mod pki;
mod program;
pub mod socket;
mod traffic;
mod transaction;

use std::sync::LazyLock;
use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf};
use mongodb::error::{Error, ErrorKind, WriteFailure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep, timeout};

pub use cluster::{Cluster, Shards, connect, shared};
pub use db::Db;
pub use pki::Pki;
pub use program::Program;
pub use socket::Socket;
pub use traffic::Traffic;
pub use transaction::Transaction;

const TEST_LIMIT: Duration = Duration::from_secs(480);
const WAIT_LIMIT: Duration = Duration::from_secs(120);

/// The shared proxy and its clients outlive each test, and so must the runtime that drives them.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Runs a test's body, and fails it if it hangs.
pub fn run(test: impl Future<Output = ()>) {
    RUNTIME.block_on(async { timeout(TEST_LIMIT, Box::pin(test)).await }).expect("the test timed out");
}

/// Waits until a condition holds.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + WAIT_LIMIT;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(20)).await;
    }
}

/// The status and the body. Each of `headers` ends in CRLF.
pub async fn http_get(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    headers: &str,
) -> (u16, String) {
    let mut reply = String::new();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// A field's value as an integer, whichever numeric type it has.
#[track_caller]
pub fn number(document: &Document, field: &str) -> i64 {
    match document.get(field) {
        Some(Bson::Int32(value)) => (*value).into(),
        Some(Bson::Int64(value)) => *value,
        Some(Bson::Double(value)) => *value as i64,
        _ => panic!("no number {field} in {document}"),
    }
}

/// The documents in an array field; none if it is absent.
pub fn rows(document: &Document, field: &str) -> Vec<Document> {
    document.get_array(field).into_iter().flatten().filter_map(Bson::as_document).cloned().collect()
}

/// Those of these fields that the document has.
pub fn only(source: &Document, fields: &[&str]) -> Document {
    fields.iter().filter_map(|&field| Some((field.to_owned(), source.get(field)?.clone()))).collect()
}

pub fn decode(document: &RawDocumentBuf) -> Document {
    document.as_ref().try_into().unwrap()
}

/// The integer `_id`s, in the order given.
pub fn ids(documents: &[Document]) -> Vec<i64> {
    documents.iter().map(|document| number(document, "_id")).collect()
}

/// The integer `_id`s, in ascending order.
pub fn sorted_ids(documents: &[Document]) -> Vec<i64> {
    let mut ids = ids(documents);
    ids.sort_unstable();
    ids
}

/// The code of a failed command, or of its first failed statement.
pub fn code(reply: &Document) -> Option<i64> {
    if number(reply, "ok") == 0 {
        return Some(if reply.contains_key("code") { number(reply, "code") } else { 0 });
    }
    rows(reply, "writeErrors").first().map(|error| number(error, "code"))
}

/// Whether the proxy uses this code for what it won't do: 115 in general, the rest for the key's limits.
pub fn is_refusal(code: i64) -> bool {
    matches!(code, 115 | 20 | 61 | 67 | 72)
}

/// Whether a failed reply carries this error label.
pub fn has_label(reply: &Document, label: &str) -> bool {
    reply.get_array("errorLabels").is_ok_and(|labels| labels.contains(&label.into()))
}

/// The server's code inside a driver's error.
pub fn driver_code(error: &Error) -> Option<i32> {
    match error.kind.as_ref() {
        ErrorKind::Command(error) => Some(error.code),
        ErrorKind::Write(WriteFailure::WriteError(error)) => Some(error.code),
        ErrorKind::Write(WriteFailure::WriteConcernError(error)) => Some(error.code),
        _ => None,
    }
}

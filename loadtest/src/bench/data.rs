//! The benchmarks' documents. Each follows from its `_id`, so any reply can be checked.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bson::{Document, RawDocument, RawDocumentBuf, cstr, doc, rawdoc};
use futures_util::future::try_join_all;
use mongodb::{Client, Collection};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

use super::wire::Connection;

pub const DATABASE: &str = "shardgate_load";
pub const DOCUMENT_BYTES: usize = 250;
/// What BSON needs for the counter, and around the text.
const FRAME_BYTES: usize = 18;
const LOAD_BATCH_BYTES: usize = 250_000;
const LOADERS: usize = 4;

pub fn collection(client: &Client, name: &str) -> Collection<RawDocumentBuf> {
    client.database(DATABASE).collection(name)
}

pub fn namespace(name: &str) -> String {
    format!("{DATABASE}.{name}")
}

/// Stores the `_id`s from 0 up to `count`.
pub async fn load(address: &str, name: &str, count: i64, bytes: usize) -> Result<()> {
    load_with(address, name, count, bytes, |id| document(id, bytes)).await
}

/// Stores the documents that `make` gives for the numbers from 0 up to `count`.
pub async fn load_with(
    address: &str,
    name: &str,
    count: i64,
    bytes: usize,
    make: impl Fn(i64) -> RawDocumentBuf,
) -> Result<()> {
    let size = LOAD_BATCH_BYTES / bytes;
    let loader = async |number| {
        let mut connection = Connection::open(address).await?;
        for first in (0..count).step_by(size).skip(number).step_by(LOADERS) {
            insert_with(&mut connection, name, first..count.min(first + size as i64), &make, false).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..LOADERS).map(loader)).await.map(drop)
}

pub async fn insert(
    connection: &mut Connection,
    name: &str,
    ids: Range<i64>,
    bytes: usize,
    is_ordered: bool,
) -> Result<()> {
    insert_with(connection, name, ids, |id| document(id, bytes), is_ordered).await
}

pub async fn insert_with(
    connection: &mut Connection,
    name: &str,
    ids: Range<i64>,
    make: impl Fn(i64) -> RawDocumentBuf,
    is_ordered: bool,
) -> Result<()> {
    let documents = ids.clone().map(|id| make(id).into_bytes()).collect::<Vec<_>>().concat();
    let reply = connection
        .write(rawdoc! { "insert": name, "ordered": is_ordered }, ("documents", &documents))
        .await?;
    ensure!(i64::from(reply.get_i32("n")?) == ids.end - ids.start, "an insert stored too few: {reply:?}");
    Ok(())
}

/// Adds one to a document's counter.
pub async fn update(connection: &mut Connection, name: &str, id: i64) -> Result<()> {
    update_where(connection, name, rawdoc! { "_id": id }).await
}

pub async fn update_where(connection: &mut Connection, name: &str, filter: RawDocumentBuf) -> Result<()> {
    let (command, statement) = increment(name, filter);
    check_update(&statement, connection.write(command, ("updates", statement.as_bytes())).await?)
}

/// Adds one to the counters of both documents, in a transaction. Both go up, so that the audit counts each write.
pub async fn transfer(connection: &mut Connection, name: &str, ids: [i64; 2]) -> Result<()> {
    for (id, is_first) in ids.into_iter().zip([true, false]) {
        let (command, statement) = increment(name, rawdoc! { "_id": id });
        let reply = connection.transact(command, ("updates", statement.as_bytes()), is_first).await?;
        check_update(&statement, reply)?;
    }
    connection.commit().await
}

/// Gives an update command, and its one statement.
fn increment(name: &str, filter: RawDocumentBuf) -> (RawDocumentBuf, RawDocumentBuf) {
    (rawdoc! { "update": name, "ordered": true }, rawdoc! { "q": filter, "u": { "$inc": { "n": 1 } } })
}

fn check_update(statement: &RawDocument, reply: &RawDocument) -> Result<()> {
    ensure!(reply.get_i32("nModified")? == 1, "an update missed: {statement:?} gave {reply:?}");
    Ok(())
}

/// Fails unless the collection has so many documents, whose counters add up to `updates`.
pub async fn audit(client: &Client, name: &str, count: i64, updates: u64) -> Result<()> {
    let totals =
        doc! { "$group": { "_id": null, "count": { "$sum": 1_i64 }, "n": { "$sum": { "$toLong": "$n" } } } };
    let mut rows = collection(client, name).aggregate([totals]).await?;
    let row: Document = if rows.advance().await? { rows.deserialize_current()? } else { Document::new() };
    let found = (row.get_i64("count").unwrap_or(0), row.get_i64("n").unwrap_or(0));
    ensure!(
        found == (count, i64::try_from(updates)?),
        "{name} should have {count} documents and {updates} updates: {row}"
    );
    Ok(())
}

/// Fails unless the first batch of `reply` is these documents.
pub fn check_batch(ids: Range<i64>, reply: &RawDocument) -> Result<()> {
    let mut batch = reply.get_document("cursor")?.get_array("firstBatch")?.into_iter();
    for id in ids {
        check(id, batch.next().transpose()?.and_then(|value| value.as_document()))?;
    }
    batch.next().is_none().then_some(()).context("a reply has too many documents")
}

/// Fails unless `reply` is, byte for byte, the document with this `_id`.
pub fn check(id: i64, reply: Option<&RawDocument>) -> Result<()> {
    ensure!(
        reply.map(RawDocument::as_bytes) == Some(document(id, DOCUMENT_BYTES).as_bytes()),
        "expected document {id}, but got {:?}",
        reply.map(Document::try_from)
    );
    Ok(())
}

fn document(id: i64, bytes: usize) -> RawDocumentBuf {
    padded(rawdoc! { "_id": id }, id, bytes)
}

/// Adds the counter, and as much text as makes so many bytes.
pub fn padded(mut document: RawDocumentBuf, seed: i64, bytes: usize) -> RawDocumentBuf {
    let mut text = vec![0; bytes - FRAME_BYTES - document.as_bytes().len()];
    SmallRng::seed_from_u64(seed.cast_unsigned()).fill_bytes(&mut text);
    text.iter_mut().for_each(|byte| *byte = b'0' + *byte % 64);
    document.append(cstr!("n"), 0);
    document.append(cstr!("text"), str::from_utf8(&text).unwrap_or_default());
    document
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_have_the_stated_size() {
        assert_eq!(document(7, DOCUMENT_BYTES).as_bytes().len(), DOCUMENT_BYTES);
    }

    #[test]
    fn only_the_right_documents_pass() {
        let reply = rawdoc! { "cursor": { "firstBatch": [document(7, DOCUMENT_BYTES), document(8, DOCUMENT_BYTES)] } };
        assert!(check_batch(7..9, &reply).is_ok());
        for wrong in [7..8, 7..10, 8..10] {
            assert!(check_batch(wrong, &reply).is_err());
        }
        assert!(check(7, Some(&rawdoc! { "_id": 7_i64, "text": "other" })).is_err());
    }
}

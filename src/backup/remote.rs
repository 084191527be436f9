//! Commands to the proxy, as raw BSON, so that documents pass unchanged.

use std::time::Duration;

use bson::RawDocumentBuf;
use futures_util::TryStreamExt;
use mongodb::Client;
use mongodb::error::ErrorKind;
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};
use tokio::time::sleep;

use crate::core::command::majority;
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf};

/// With the wait for a primary that each includes, these outlast a failover.
const TRIES_MAX: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const CAPPED_POSITION_LOST: Code = Code(136, "CappedPositionLost");
/// Each round waits this long twice for the stream's position. The proxy answers an idle stream by itself.
const EVENT_WAIT: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Remote<'a>(pub &'a Client);

pub struct Cursor(RawBatchCursor);

pub struct Batch(RawBatch);

impl Remote<'_> {
    /// Gives the reply, which may have write errors.
    pub async fn send(self, database: &str, command: &DocBuf) -> Result<DocBuf> {
        let database = self.0.database(database);
        Ok(database.run_raw_command(for_driver(command)?).as_raw().await.map_err(failure)?.into())
    }

    pub async fn run(self, database: &str, command: DocBuf) -> Result<DocBuf> {
        fully_succeeded(self.send(database, &command).await?)
    }

    pub async fn admin(self, command: DocBuf) -> Result<DocBuf> {
        self.run("admin", command).await
    }

    /// Runs a command, and waits until a majority has its writes.
    pub async fn write(self, database: &str, command: DocBuf) -> Result<DocBuf> {
        self.run(database, command.doc().with("writeConcern", majority())).await
    }

    pub async fn drop(self, namespace: &Namespace) -> Result<()> {
        match self.write(namespace.database(), raw! { "drop" => namespace.collection() }).await {
            Err(error) if !error.is(Code::NAMESPACE_NOT_FOUND) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn open(self, database: &str, command: &DocBuf) -> Result<Cursor> {
        let database = self.0.database(database);
        Ok(Cursor(database.run_raw_cursor_command(for_driver(command)?).batch().await.map_err(failure)?))
    }

    /// Opens a change stream, which tells its position often even if nothing happens.
    pub async fn watch(self, command: &DocBuf) -> Result<Cursor> {
        let database = self.0.database("admin");
        let watch = database.run_raw_cursor_command(for_driver(command)?).max_time(EVENT_WAIT);
        Ok(Cursor(watch.batch().await.map_err(failure)?))
    }

    /// Runs a cursor command, and returns all its documents.
    pub async fn read(self, database: &str, command: DocBuf) -> Result<Vec<DocBuf>> {
        retrying(async || {
            let (mut cursor, mut all) = (self.open(database, &command).await?, Vec::new());
            while let Some(batch) = cursor.next().await? {
                all.extend(batch.documents().map(Doc::to_buf));
            }
            Ok(all)
        })
        .await
    }

    pub async fn config(self, collection: &str) -> Result<Vec<DocBuf>> {
        self.read("config", raw! { "find" => collection, "sort" => raw! { "_id" => 1 } }).await
    }

    pub async fn databases(self) -> Result<Vec<String>> {
        // Otherwise a user without the privilege would get some of the names, and no error.
        let list = raw! { "listDatabases" => 1, "nameOnly" => true, "authorizedDatabases" => false };
        let reply = retrying(async || self.admin(list.clone()).await).await?;
        Ok(reply
            .doc()
            .array("databases")
            .docs()
            .filter_map(|own| Some(own.str("name")?.to_owned()))
            .collect())
    }

    pub async fn collections(self, database: &str) -> Result<Vec<(Namespace, DocBuf)>> {
        let listed = self.read(database, raw! { "listCollections" => 1 }).await?.into_iter();
        Ok(listed
            .map(|own| (Namespace::new(database, own.doc().str("name").unwrap_or_default()), own))
            .collect())
    }
}

impl Cursor {
    /// Dropping the future loses no batch.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        Ok(self.0.try_next().await.map_err(failure)?.map(Batch))
    }
}

impl Batch {
    pub fn reply(&self) -> Doc<'_> {
        Doc::at(self.0.as_raw_document().as_bytes()).unwrap_or(Doc::EMPTY)
    }

    pub fn documents(&self) -> impl Iterator<Item = Doc<'_>> + Clone {
        self.reply().cursor_batch().docs()
    }
}

/// Whether work that has failed with this error may succeed from its start.
fn may_pass(error: &Error) -> bool {
    error.is_transient()
        || [Code::CURSOR_NOT_FOUND, Code::CURSOR_KILLED, Code::PLAN_KILLED, CAPPED_POSITION_LOST]
            .into_iter()
            .any(|code| error.is(code))
}

/// Gives up with the error, or pauses before the next of a few tries.
pub async fn pause_after(error: Error, tries: &mut u32) -> Result<()> {
    *tries += 1;
    if *tries >= TRIES_MAX || !may_pass(&error) {
        return Err(error);
    }
    sleep(RETRY_PAUSE * *tries).await;
    Ok(())
}

pub async fn retrying<T>(mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut tries = 0;
    loop {
        match work().await {
            Ok(done) => return Ok(done),
            Err(error) => pause_after(error, &mut tries).await?,
        }
    }
}

fn for_driver(command: &DocBuf) -> Result<RawDocumentBuf> {
    RawDocumentBuf::from_bytes(command.bytes().to_vec()).map_err(Error::internal)
}

fn failure(error: mongodb::error::Error) -> Error {
    match *error.kind {
        ErrorKind::Command(error) => Error::new(Code(error.code, ""), error.message),
        // The driver's own message is a dump of the whole topology.
        ErrorKind::ServerSelection { .. } => Error::new(Code::HOST_UNREACHABLE, "no proxy answers"),
        other => Error::new(Code::HOST_UNREACHABLE, format!("lost the proxy: {other}")),
    }
}

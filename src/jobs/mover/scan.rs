//! The mover's reads. Each is a majority read after the latest change that it knows of.

use std::sync::Arc;

use bson::Uuid;
use tokio_util::task::AbortOnDropHandle;

use super::super::batch_size;
use super::super::collections::with_ids;
use crate::backend::{Backend, ControlCursor};
use crate::error::{Error, Result};
use crate::routing::Namespace;
use crate::wire::{Builder, DocBuf, Timestamp, ValueBuf};

const BATCH_DOCUMENTS_MAX: i32 = batch_size::MOST as i32;

/// One reading on one shard, which starts when its first batch is asked for.
pub struct Scan {
    backend: Arc<Backend>,
    database: String,
    finds: Vec<Builder>,
    /// The next batch is read while the last is worked on.
    ahead: Option<AbortOnDropHandle<(ControlCursor, Batch)>>,
}

type Batch = Result<Option<Vec<DocBuf>>>;

impl Scan {
    pub fn new(backend: &Arc<Backend>, namespace: &Namespace, finds: Vec<Builder>) -> Scan {
        Scan { backend: backend.clone(), database: namespace.database().to_owned(), finds, ahead: None }
    }

    /// Of the documents with these `_id`s, or of all, in the order of `_id`.
    pub fn by_id(
        backend: &Arc<Backend>,
        namespace: &Namespace,
        uuid: Uuid,
        ids: Option<&[ValueBuf]>,
    ) -> Scan {
        let find = raw! {
            "find" => namespace.collection(), "collectionUUID" => uuid, "filter" => ids.map(with_ids), "hint" => "_id_",
        };
        Scan::new(backend, namespace, vec![find.doc().without(&[])])
    }

    /// `None` after the last batch. It sees at least what a majority had at `time`.
    pub async fn next(&mut self, time: Timestamp) -> Batch {
        loop {
            let (cursor, batch) = match self.ahead.take() {
                Some(ahead) => ahead.await.map_err(Error::internal)?,
                None => {
                    let Some(mut find) = self.finds.pop() else { return Ok(None) };
                    find.put("readConcern", read_after(time)).put("batchSize", BATCH_DOCUMENTS_MAX);
                    fetch(self.backend.open(&self.database, find.finish()).await?).await
                }
            };
            if let Some(batch) = batch? {
                self.ahead = Some(AbortOnDropHandle::new(tokio::spawn(fetch(cursor))));
                return Ok(Some(batch));
            }
        }
    }
}

async fn fetch(mut cursor: ControlCursor) -> (ControlCursor, Batch) {
    let batch = cursor.next(raw! { "batchSize" => BATCH_DOCUMENTS_MAX }.doc()).await;
    (cursor, batch)
}

pub fn read_after(time: Timestamp) -> DocBuf {
    raw! { "level" => "majority", "afterClusterTime" => time }
}

//! The mover's reads. Each is a majority read after the latest change that it knows of.

use std::sync::Arc;

use bson::Uuid;

use super::super::collections::with_ids;
use crate::backend::{Backend, ControlCursor};
use crate::error::Result;
use crate::routing::Namespace;
use crate::wire::{Builder, DocBuf, Timestamp, ValueBuf};

const BATCH_DOCUMENTS_MAX: i32 = 1001;

/// One reading on one shard, which starts when its first batch is asked for.
pub struct Scan {
    backend: Arc<Backend>,
    database: String,
    finds: Vec<Builder>,
    cursor: Option<ControlCursor>,
}

impl Scan {
    pub fn new(backend: &Arc<Backend>, namespace: &Namespace, finds: Vec<Builder>) -> Scan {
        Scan { backend: backend.clone(), database: namespace.database().to_owned(), finds, cursor: None }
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
    pub async fn next(&mut self, time: Timestamp) -> Result<Option<Vec<DocBuf>>> {
        let size = raw! { "batchSize" => BATCH_DOCUMENTS_MAX };
        loop {
            if let Some(cursor) = &mut self.cursor
                && let Some(batch) = cursor.next(size.doc()).await?
            {
                return Ok(Some(batch));
            }
            let Some(mut find) = self.finds.pop() else { return Ok(None) };
            find.put("readConcern", read_after(time)).extend(size.doc());
            self.cursor = Some(self.backend.open(&self.database, find.finish()).await?);
        }
    }
}

pub fn read_after(time: Timestamp) -> DocBuf {
    raw! { "level" => "majority", "afterClusterTime" => time }
}

//! Follows the cluster's change stream, and notes which documents and collections have changed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};

use super::documents::Documents;
use super::remote::{Batch, Cursor, Remote, pause_after};
use crate::core::error::{self, Code, Error};
use crate::core::plan::watch::token::time_of;
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, List, Timestamp, ValueBuf};

/// So many bytes of `_id`s are kept in memory, where a document that changes often counts once.
const PENDING_BYTES_MAX: usize = 8 << 20;
/// The limits of one `find` that reads changed documents again.
const GROUP_IDS_MAX: usize = 2000;
const GROUP_BYTES_MAX: usize = 1 << 20;

pub struct Follower<'a> {
    remote: Remote<'a>,
    work: &'a Path,
    cursor: Option<Cursor>,
    /// Every event from before this time has been read.
    reached: Timestamp,
    changes: Changes,
    /// The events that were read beyond the time last asked for.
    early: Vec<DocBuf>,
}

/// What has changed within some time.
pub struct Changes {
    /// The collections that were created, dropped or renamed.
    pub replaced: BTreeSet<Namespace>,
    /// The collections and views with any change of their definitions, including those.
    pub redefined: BTreeSet<Namespace>,
    pending: BTreeMap<Namespace, HashSet<ValueBuf>>,
    pending_bytes: usize,
    spool: BufWriter<File>,
}

impl<'a> Follower<'a> {
    /// `work` is a folder for temporary files.
    pub fn new(remote: Remote<'a>, work: &'a Path, since: Timestamp) -> Result<Self> {
        Ok(Follower {
            remote,
            work,
            cursor: None,
            reached: since,
            changes: Changes::new(work)?,
            early: Vec::new(),
        })
    }

    /// Reads on during `work`, so that no oplog has to hold the changes of a whole backup.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            done = work => done,
            Err(error) = self.read(None) => Err(error),
        }
    }

    /// Reads up to a time that was picked after all earlier reading, and gives the changes not yet taken.
    pub async fn until(&mut self, time: Timestamp) -> Result<&Changes> {
        self.read(Some(time)).await.and(Ok(&self.changes))
    }

    pub fn take(&mut self) -> Result<Changes> {
        Ok(std::mem::replace(&mut self.changes, Changes::new(self.work)?))
    }

    async fn read(&mut self, limit: Option<Timestamp>) -> Result<()> {
        let (early, mut tries) = (std::mem::take(&mut self.early), 0);
        early.iter().try_for_each(|event| self.note(event.doc(), limit))?;
        while limit.is_none_or(|limit| self.reached <= limit) {
            match self.next().await {
                Ok(batch) => {
                    batch.documents().try_for_each(|event| self.note(event, limit))?;
                    let token =
                        batch.reply().doc("cursor").and_then(|cursor| cursor.doc("postBatchResumeToken"));
                    self.reached =
                        self.reached.max(token.and_then(time_of).context("the stream gives no position")?);
                    // A stream that opens, and then fails each time, must not be tried for ever.
                    if batch.reply().doc("cursor").is_some_and(|cursor| cursor.has("nextBatch")) {
                        tries = 0;
                    }
                }
                Err(error) => {
                    self.cursor = None;
                    pause_after(error, &mut tries).await.context("can't follow the cluster's changes")?;
                }
            }
        }
        Ok(())
    }

    async fn next(&mut self) -> error::Result<Batch> {
        let cursor = match &mut self.cursor {
            Some(cursor) => cursor,
            none => {
                // Without the system events, the buckets of time-series collections would change unseen.
                let options = raw! {
                    "allChangesForCluster" => true, "showExpandedEvents" => true, "showSystemEvents" => true,
                    "startAtOperationTime" => self.reached,
                };
                let fields = raw! { "operationType" => 1, "clusterTime" => 1, "ns" => 1, "to" => 1, "documentKey" => 1 };
                let pipeline = list![raw! { "$changeStream" => options }, raw! { "$project" => fields }];
                let watch = raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => raw! {} };
                none.insert(self.remote.watch(&watch).await?)
            }
        };
        cursor.next().await?.ok_or_else(|| Error::new(Code::CURSOR_KILLED, "the stream has ended"))
    }

    fn note(&mut self, event: Doc, limit: Option<Timestamp>) -> Result<()> {
        if limit.is_some() && event.get("clusterTime").and_then(|time| time.as_timestamp()) > limit {
            self.early.push(event.to_buf());
            return Ok(());
        }
        self.changes.note(event)
    }
}

impl Changes {
    fn new(work: &Path) -> Result<Changes> {
        let (replaced, redefined, pending, pending_bytes) = Default::default();
        let spool = BufWriter::new(tempfile::tempfile_in(work)?);
        Ok(Changes { replaced, redefined, pending, pending_bytes, spool })
    }

    fn note(&mut self, event: Doc) -> Result<()> {
        let named = |field| {
            let name = event.doc(field)?;
            Some((name.str("db")?, name.str("coll").unwrap_or_default()))
        };
        if let (Some(key), Some((database, collection))) = (event.doc("documentKey"), named("ns")) {
            let id = key.get("_id").map(|id| id.to_buf());
            let ids = self.pending.entry(Namespace::new(database, collection)).or_default();
            let size = key.bytes().len() + size_of::<ValueBuf>();
            self.pending_bytes += if id.is_some_and(|id| ids.insert(id)) { size } else { 0 };
            return if self.pending_bytes > PENDING_BYTES_MAX { self.spill() } else { Ok(()) };
        }
        let replaces =
            matches!(event.str("operationType"), Some("create" | "drop" | "rename" | "dropDatabase"));
        for (database, collection) in named("ns").into_iter().chain(named("to")) {
            let namespace = Namespace::new(database, collection.trim_start_matches("system.buckets."));
            self.replaced.extend(replaces.then(|| namespace.clone()));
            self.redefined.insert(namespace);
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        for (namespace, ids) in std::mem::take(&mut self.pending) {
            let mut ids = ids.into_iter().peekable();
            while ids.peek().is_some() {
                let mut group = List::new();
                while let Some(id) =
                    ids.next_if(|_| group.len() < GROUP_IDS_MAX && group.size() < GROUP_BYTES_MAX)
                {
                    group.push(id);
                }
                self.spool.write_all(raw! { "ns" => namespace.as_str(), "ids" => group }.bytes())?;
            }
        }
        self.pending_bytes = 0;
        Ok(())
    }

    /// The changed documents, in groups that each have a collection as `ns`, and `ids`.
    pub fn into_groups(mut self) -> Result<Documents<File>> {
        self.spill()?;
        let mut file = self.spool.into_inner()?;
        file.rewind()?;
        Ok(Documents::new(file))
    }
}

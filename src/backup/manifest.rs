//! The file that is written last, and makes a folder a whole backup.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, Timestamp, read_record};

pub const MANIFEST: &str = "shardgate-backup.bson";
const FORMAT: i64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub time: Timestamp,
    pub collections: Vec<Entry>,
    pub layout: Layout,
}

/// A collection or a view.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub namespace: Namespace,
    /// What `listCollections` says of it.
    pub listed: DocBuf,
    pub indexes: Vec<DocBuf>,
    /// A view has none.
    pub contents: Option<Contents>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub documents: i64,
    pub bytes: i64,
    pub checksum: i64,
}

/// The documents of the `config` collections of these names.
#[derive(Serialize, Deserialize)]
pub struct Layout {
    pub shards: Vec<DocBuf>,
    pub databases: Vec<DocBuf>,
    /// Each also has `owners`, the shards with its chunks.
    pub collections: Vec<DocBuf>,
    pub tags: Vec<DocBuf>,
    pub settings: Vec<DocBuf>,
}

/// What a backup has saved, or a restore has loaded.
#[derive(Serialize)]
pub struct Summary {
    /// The cluster time that the backup shows.
    pub time: Timestamp,
    pub collections: usize,
    pub documents: i64,
    pub bytes: i64,
    /// What the operator should know, in sentences.
    pub notes: Vec<String>,
    /// What a restore couldn't put back as it was, in sentences.
    pub problems: Vec<String>,
}

impl Manifest {
    pub fn encode(&self) -> Result<DocBuf> {
        let contents = DocBuf::from(bson::serialize_to_raw_document_buf(self)?);
        Ok(raw! { "format" => FORMAT, "checksum" => checksum(contents.doc()), "contents" => contents })
    }

    pub fn read(folder: &Path) -> Result<Manifest> {
        let path = folder.join(MANIFEST);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && folder.is_dir() => bail!(
                "{} has no {MANIFEST}, so it is an unfinished backup, or none from `shardgate backup`; load a dump from \
                 mongodump with mongorestore",
                folder.display()
            ),
            read => read.with_context(|| format!("can't read {}", path.display()))?,
        };
        let damaged = || format!("{} is damaged; use another copy of the backup", path.display());
        let whole = Doc::at(&bytes).filter(|whole| whole.validate().is_ok()).with_context(damaged)?;
        let format = whole.int("format").with_context(damaged)?;
        ensure!(format <= FORMAT, "the backup has the format {format}; restore it with a newer shardgate");
        let contents = whole.doc("contents").filter(|own| whole.int("checksum") == Some(checksum(*own)));
        let manifest: Manifest =
            read_record(contents.with_context(damaged)?.bytes()).with_context(damaged)?;
        for entry in &manifest.collections {
            // The name becomes a part of a path.
            Namespace::check_database(entry.namespace.database()).with_context(damaged)?;
        }
        Ok(manifest)
    }
}

fn checksum(contents: Doc) -> i64 {
    xxh3_64(contents.bytes()).cast_signed()
}

impl Layout {
    /// Each listed collection with its key.
    pub fn keys(&self) -> HashSet<(Namespace, Option<DocBuf>)> {
        let key = |record: Doc| {
            (
                Namespace::of_database(record.str("_id").unwrap_or_default()),
                record.doc("key").map(Doc::to_buf),
            )
        };
        self.collections.iter().map(DocBuf::doc).map(key).collect()
    }
}

impl Entry {
    pub fn kind(&self) -> &str {
        self.listed.doc().str("type").unwrap_or("collection")
    }

    pub fn options(&self) -> Doc<'_> {
        self.listed.doc().doc("options").unwrap_or(Doc::EMPTY)
    }

    /// The collection that holds its documents.
    pub fn source(&self) -> Namespace {
        match self.kind() {
            "timeseries" => Namespace::new(
                self.namespace.database(),
                &format!("system.buckets.{}", self.namespace.collection()),
            ),
            _ => self.namespace.clone(),
        }
    }

    pub fn bytes(&self) -> i64 {
        self.contents.map_or(0, |own| own.bytes)
    }

    /// Whether it holds users, roles or their schema's version.
    pub fn is_of_accounts(&self) -> bool {
        matches!(
            self.namespace.as_str(),
            "admin.system.users" | "admin.system.roles" | "admin.system.version"
        )
    }
}

impl Summary {
    pub(super) fn of<'e>(
        time: Timestamp,
        entries: impl Iterator<Item = &'e Entry>,
        notes: Vec<String>,
    ) -> Summary {
        let mut summary =
            Summary { time, collections: 0, documents: 0, bytes: 0, notes, problems: Vec::new() };
        for contents in entries.filter(|entry| !entry.is_of_accounts()).filter_map(|entry| entry.contents) {
            summary.collections += 1;
            summary.documents += contents.documents;
            summary.bytes += contents.bytes;
        }
        summary
    }
}

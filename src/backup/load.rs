//! Fills one collection from its file, and builds its indexes.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use super::documents::Documents;
use super::folder::path_of;
use super::manifest::Entry;
use super::remote::{Remote, pause_after};
use crate::core::command::majority;
use crate::core::error::{Code, Error, fully_succeeded};
use crate::core::key::{KeyPattern, compare};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, List, Value, kind};

const BATCH_BYTES: usize = 2 << 20;
const BATCH_DOCUMENTS_MAX: usize = 10_000;
/// With several batches under way, no shard idles while another waits for its majority.
const BATCHES_AT_ONCE: usize = 4;

/// A collection of the backup, and the name under which it is filled.
pub struct Load<'a> {
    pub remote: Remote<'a>,
    pub entry: &'a Entry,
    pub name: Namespace,
    pub key: Option<KeyPattern>,
}

impl Load<'_> {
    /// Also builds the indexes that can serve the shard key, which `shardCollection` would otherwise make anew.
    pub async fn create(&self) -> Result<()> {
        let create =
            raw! { "create" => self.name.collection() }.into_builder().extend(self.entry.options()).finish();
        self.remote.write(self.name.database(), create).await?;
        self.build(|index| self.starts_with_key(index)).await
    }

    /// Inserts the documents, checks their number, and builds the other indexes.
    pub async fn fill(&self, folder: &Path, progress: &ProgressBar) -> Result<()> {
        let Some(contents) = self.entry.contents else { return Ok(()) };
        let into = if self.entry.kind() == "timeseries" { self.entry.source() } else { self.name.clone() };
        let mut documents = Documents::new(File::open(path_of(folder, &self.entry.source(), "bson"))?);
        let is_capped = self.entry.options().flag("capped");
        let mut left_over = None;
        let batches = std::iter::from_fn(|| next_batch(&mut documents, &mut left_over).transpose());
        let insert = async |batch: Result<List>| {
            let (batch, into) = (batch?.into_doc(), &into);
            self.insert(into, batch.doc(), is_capped).await?;
            progress.inc(batch.doc().values().map(|own| own.bytes.len() as u64).sum());
            anyhow::Ok(())
        };
        let at_once = if is_capped { 1 } else { BATCHES_AT_ONCE };
        stream::iter(batches).map(&insert).buffer_unordered(at_once).try_collect::<()>().await?;
        let expires = |own: Doc| own.has("expireAfterSeconds");
        let mut early =
            self.entry.indexes.iter().map(DocBuf::doc).filter(|index| self.starts_with_key(*index));
        if !(is_capped || expires(self.entry.options()) || early.any(expires)) {
            let count = raw! { "aggregate" => into.collection(), "pipeline" => list![raw! { "$count" => "n" }], "cursor" => raw! {} };
            let found = self
                .remote
                .read(into.database(), count)
                .await?
                .pop()
                .and_then(|own| own.doc().int("n"))
                .unwrap_or(0);
            let expected = contents.documents;
            ensure!(
                found == expected,
                "{into} has {found} documents, and the backup {expected}; is another restore running?"
            );
        }
        self.build(|index| !self.starts_with_key(index)).await
    }

    async fn insert(&self, into: &Namespace, documents: Doc<'_>, is_ordered: bool) -> Result<(), Error> {
        // mongod would put the present time in place of these. Older versions lack the option, and then refuse.
        let has_empty_time = documents.docs().flat_map(Doc::values).any(|value| value.is_empty_timestamp());
        let (documents, mut tries) = (Value { kind: kind::ARRAY, bytes: documents.bytes() }, 0);
        loop {
            let insert = raw! {
                "insert" => into.collection(), "documents" => documents, "ordered" => is_ordered, "bypassDocumentValidation" => true,
                "bypassEmptyTsReplacement" => has_empty_time.then_some(true), "writeConcern" => majority(),
            };
            let mut reply = self.remote.send(into.database(), &insert).await;
            if let (Ok(own), true) = (&mut reply, tries > 0 && !is_ordered) {
                // An earlier try has inserted these. The count in the end would show any real duplicate.
                let errors = own.doc().array("writeErrors").docs();
                let others = List::from_iter(
                    errors.filter(|error| error.int("code") != Some(Code::DUPLICATE_KEY.0.into())),
                );
                *own = own
                    .doc()
                    .without(&["writeErrors"])
                    .put("writeErrors", (!others.is_empty()).then_some(others))
                    .finish();
            }
            match reply.and_then(fully_succeeded) {
                Ok(_) => return Ok(()),
                Err(error) => pause_after(error, &mut tries).await?,
            }
        }
    }

    async fn build(&self, is_due: impl Fn(Doc) -> bool) -> Result<()> {
        let is_built_in = |index: &Doc| index.str("name") == Some("_id_") || index.flag("clustered");
        let due =
            self.entry.indexes.iter().map(DocBuf::doc).filter(|index| !is_built_in(index) && is_due(*index));
        let spec = |index: Doc| {
            // An index without a collation would otherwise get the collection's.
            let is_simple = self.entry.options().has("collation") && !index.has("collation");
            index.without(&["ns"]).put("collation", is_simple.then(|| raw! { "locale" => "simple" })).finish()
        };
        let indexes = List::from_iter(due.map(spec));
        if !indexes.is_empty() {
            let create = raw! { "createIndexes" => self.name.collection(), "indexes" => indexes, "ignoreUnknownIndexOptions" => true };
            self.remote.write(self.name.database(), create).await?;
        }
        Ok(())
    }

    fn starts_with_key(&self, index: Doc) -> bool {
        let mut fields = index.doc("key").unwrap_or(Doc::EMPTY).iter();
        self.key.as_ref().is_some_and(|key| {
            key.doc().iter().all(|own| {
                fields
                    .next()
                    .is_some_and(|field| field.name == own.name && compare(field.value, own.value).is_eq())
            })
        })
    }
}

/// A document that doesn't fit starts the next batch, so that the largest ones go alone.
fn next_batch(documents: &mut Documents<File>, left_over: &mut Option<DocBuf>) -> Result<Option<List>> {
    let mut batch = List::from_iter(left_over.take());
    while batch.len() < BATCH_DOCUMENTS_MAX
        && let Some(document) = documents.next()?
    {
        if !batch.is_empty() && batch.size() + document.bytes().len() > BATCH_BYTES {
            *left_over = Some(document.to_buf());
            break;
        }
        batch.push(document);
    }
    Ok(Some(batch).filter(|batch| !batch.is_empty()))
}

//! Fills one collection from its file, and builds its indexes.

use std::cell::{Cell, RefCell};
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
    /// Documents that had one `_id` on different shards may now meet on one. All but the first go here.
    pub aside: Namespace,
    pub set_aside: Cell<i64>,
    /// Why each index is missing that the documents break.
    pub refusals: RefCell<Vec<String>>,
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
            self.insert(into, batch.doc()).await?;
            progress.inc(batch.doc().values().map(|own| own.bytes.len() as u64).sum());
            anyhow::Ok(())
        };
        // A capped collection must keep its order.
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
            let expected = contents.documents - self.set_aside.get();
            ensure!(
                found == expected,
                "{into} has {found} documents, and the backup {expected}; is another restore running?"
            );
        }
        self.build(|index| !self.starts_with_key(index)).await
    }

    /// What the restore couldn't put back as it was.
    pub fn problems(&self) -> Vec<String> {
        let (name, aside, count) = (&self.entry.namespace, &self.aside, self.set_aside.get());
        let duplicates = format!(
            "{name} lacks {count} documents, since others on their shards have the same _id or unique value. They are in \
             {aside}, each as the field `document`. Insert those that you need with new values, and drop that collection."
        );
        self.refusals.take().into_iter().chain((count > 0).then_some(duplicates)).collect()
    }

    async fn insert(&self, into: &Namespace, documents: Doc<'_>) -> Result<(), Error> {
        // mongod would put the present time in place of these. Older versions lack the option, and then refuse.
        let has_empty_time = documents.docs().flat_map(Doc::values).any(|value| value.is_empty_timestamp());
        let insert = raw! {
            "insert" => into.collection(), "documents" => Value { kind: kind::ARRAY, bytes: documents.bytes() }, "ordered" => false,
            "bypassDocumentValidation" => true, "bypassEmptyTsReplacement" => has_empty_time.then_some(true), "writeConcern" => majority(),
        };
        let mut tries = 0;
        let refused = loop {
            match self.remote.send(into.database(), &insert).await.and_then(duplicates_in) {
                Ok(refused) => break refused,
                Err(error) => pause_after(error, &mut tries).await?,
            }
        };
        // A retry meets the documents of the earlier tries. The count in the end would show a real duplicate among them.
        if tries == 0 && !refused.is_empty() {
            let all = Vec::from_iter(documents.docs());
            let wrapped = List::from_iter(refused.iter().map(|place| raw! { "document" => all.get(*place) }));
            self.remote
                .write(
                    self.aside.database(),
                    raw! { "insert" => self.aside.collection(), "documents" => wrapped },
                )
                .await?;
            self.set_aside.update(|count| count + refused.len() as i64);
        }
        Ok(())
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
        let create = async |indexes: &[DocBuf]| {
            let indexes = List::from_iter(indexes);
            let create = raw! { "createIndexes" => self.name.collection(), "indexes" => indexes, "ignoreUnknownIndexOptions" => true };
            match self.remote.write(self.name.database(), create).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => Ok(Some(error)),
                created => created.and(Ok(None)),
            }
        };
        let indexes = Vec::from_iter(due.map(spec));
        if indexes.is_empty() || create(&indexes).await?.is_none() {
            return Ok(());
        }
        // A cluster can hold duplicates of a global index, and they mustn't make its backup useless.
        for index in indexes.chunks(1) {
            let (name, spec) = (&self.entry.namespace, &index[0]);
            let lack = |error| {
                format!("{name} lacks the index {spec:?}. Remove the duplicates, and create it: {error}")
            };
            let refusal = create(index).await?.map(lack);
            self.refusals.borrow_mut().extend(refusal);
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

/// The places of the documents that an insert refused as duplicates. Any other failure is an error.
fn duplicates_in(reply: DocBuf) -> Result<Vec<usize>, Error> {
    let is_duplicate = |error: &Doc| error.int("code") == Some(Code::DUPLICATE_KEY.0.into());
    let (duplicates, others): (Vec<_>, Vec<_>) =
        reply.doc().array("writeErrors").docs().partition(is_duplicate);
    let others = (!others.is_empty()).then(|| List::from_iter(others));
    fully_succeeded(reply.doc().without(&["writeErrors"]).put("writeErrors", others).finish())?;
    Ok(duplicates.iter().filter_map(|error| error.int("index")?.try_into().ok()).collect())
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

//! Reads a collection's `_id`s and keys from every shard, merged by `_id`, and picks out suspects.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{Listed, simple_collation};
use crate::core::error::{Error, Result};
use crate::core::key::Key;
use crate::core::routing::{Collection, ShardId, ShardSet, Table};
use crate::core::wire::{Builder, Doc, DocBuf, Value, ValueBuf};

/// A step holds one page for each shard, however large the collection is.
const PAGE_DOCUMENTS: usize = 2000;
const STEP_DOCUMENTS_MAX: i64 = 20_000;
const STEP_BYTES_MAX: usize = 64 * 1024 * 1024;
const SUSPECTS_MAX: usize = 500;
const SUSPECT_BYTES_MAX: usize = 256 * 1024;
const ORDER_FIELD: &str = "_shardgate_order";

#[derive(Default)]
pub struct Stretch {
    pub documents: i64,
    /// `_id`s with a copy that looked wrong.
    pub suspects: Vec<ValueBuf>,
    /// The last `_id` read, unless the collection has ended.
    pub last: Option<ValueBuf>,
}

/// One shard's copy of a document, cut down to its `_id` and key.
pub struct Row {
    pub shard: ShardId,
    pub document: DocBuf,
    /// The `_id` under the collection's collation, by which its index tells documents apart.
    pub order: Key,
}

pub enum Standing {
    Owned,
    /// In a range that a move is bringing to this shard.
    Incoming,
    /// In a range that a move has left on this shard.
    Orphan,
    Misplaced {
        owner: ShardId,
    },
    Keyless(String),
}

/// A shard that has a collection of the name, whether or not it should.
pub struct Holder {
    pub shard: ShardId,
    pub backend: Arc<Backend>,
}

struct Reader {
    holder: Holder,
    page: VecDeque<Row>,
    /// Where the next page starts.
    after: Option<ValueBuf>,
    has_ended: bool,
}

/// Scans one step's worth of `_id`s after `after`. The orphans on the `doubted` shards are suspects too.
pub async fn stretch(
    cluster: &Cluster,
    table: &Table,
    collection: &Collection,
    after: Option<&ValueBuf>,
    doubted: &ShardSet,
) -> Result<Stretch> {
    let reader = |holder| Reader { holder, page: VecDeque::new(), after: after.cloned(), has_ended: false };
    let mut readers: Vec<Reader> =
        holders(cluster, table, collection).await?.into_iter().map(reader).collect();
    let (mut stretch, mut bytes, mut suspect_bytes) = (Stretch::default(), 0, 0);
    while stretch.documents < STEP_DOCUMENTS_MAX
        && bytes < STEP_BYTES_MAX
        && stretch.suspects.len() < SUSPECTS_MAX
        && suspect_bytes < SUSPECT_BYTES_MAX
    {
        if readers.iter().any(Reader::is_due) {
            let due = readers.iter_mut().filter(|reader| reader.is_due());
            try_join_all(due.map(|reader| reader.turn_page(collection)).collect::<Vec<_>>()).await?;
        }
        let heads = readers.iter().filter_map(|reader| reader.page.front());
        let Some(least) = heads.map(|row| &row.order).min().cloned() else {
            return Ok(Stretch { last: None, ..stretch });
        };
        let copies: Vec<Row> = readers
            .iter_mut()
            .filter_map(|reader| reader.page.pop_front_if(|row| row.order == least))
            .collect();
        let (mut owned, mut is_faulty) = (0, false);
        for copy in &copies {
            match copy.standing(collection) {
                Standing::Owned => owned += 1,
                Standing::Incoming => {}
                Standing::Orphan => is_faulty |= doubted.contains(copy.shard),
                Standing::Misplaced { .. } | Standing::Keyless(_) => is_faulty = true,
            }
        }
        let size: usize = copies.iter().map(|copy| copy.document.bytes().len()).sum();
        let id = copies[0].id().to_buf();
        if is_faulty || owned > 1 {
            stretch.suspects.push(id.clone());
            suspect_bytes += size;
        }
        stretch.documents += copies.len() as i64;
        bytes += size;
        stretch.last = Some(id);
    }
    Ok(stretch)
}

pub async fn holders(cluster: &Cluster, table: &Table, collection: &Collection) -> Result<Vec<Holder>> {
    let ask = async |shard| {
        let backend = cluster.backend(shard)?;
        let listed = Listed::read(&backend, collection.namespace()).await?;
        Ok::<_, Error>(
            listed.filter(|listed| listed.kind() == "collection").map(|_| Holder { shard, backend }),
        )
    };
    Ok(try_join_all(table.shard_ids().iter().map(ask)).await?.into_iter().flatten().collect())
}

/// Starts a `find` whose documents make [`Row`]s.
pub fn find(collection: &Collection, filter: DocBuf) -> Builder {
    let projection = collection.pattern.projection().doc().with(ORDER_FIELD, raw! { "$meta" => "sortKey" });
    let collation = collection.record.default_collation.clone().unwrap_or_else(simple_collation);
    let mut find = Builder::new();
    find.put("find", collection.namespace().collection()).put("filter", filter);
    find.put("sort", raw! { "_id" => 1 }).put("projection", projection).put("collation", collation);
    find
}

/// A filter for the `_id`s after this one. Unlike a query operator it compares across types, and the
/// index still bounds it.
pub fn above(id: Option<&ValueBuf>) -> DocBuf {
    raw! { "$expr" => id.map(|id| raw! { "$gt" => list!["$_id", raw! { "$literal" => id }] }) }
}

impl Reader {
    fn is_due(&self) -> bool {
        self.page.is_empty() && !self.has_ended
    }

    async fn turn_page(&mut self, collection: &Collection) -> Result<()> {
        let mut find = find(collection, above(self.after.as_ref()));
        find.put("limit", PAGE_DOCUMENTS as i64).put("batchSize", PAGE_DOCUMENTS as i64);
        let mut cursor = self.holder.backend.open(collection.namespace().database(), find.finish()).await?;
        let page = cursor.next(Doc::EMPTY).await?.unwrap_or_default();
        // A page of large keys is cut short by their size.
        self.has_ended =
            page.len() < PAGE_DOCUMENTS && cursor.next(raw! { "batchSize" => 1 }.doc()).await?.is_none();
        self.page = page.into_iter().map(|document| Row::new(self.holder.shard, document)).collect();
        self.after = self.page.back().map(|row| row.id().to_buf());
        Ok(())
    }
}

impl Row {
    pub fn new(shard: ShardId, document: DocBuf) -> Row {
        let order = Key::of(document.doc().array(ORDER_FIELD).values().next().unwrap_or(Value::NULL));
        Row { shard, document, order }
    }

    pub fn id(&self) -> Value<'_> {
        self.document.doc().get("_id").unwrap_or(Value::NULL)
    }

    pub fn standing(&self, collection: &Collection) -> Standing {
        let key = match collection.pattern.key_of(self.document.doc()) {
            Ok(key) => key,
            Err(error) => return Standing::Keyless(error.to_string()),
        };
        let mut orphaned = collection.orphaned.iter().filter(|orphaned| orphaned.record.shard == self.shard);
        match (collection.chunks.owner(&key), orphaned.find(|orphaned| orphaned.range.contains(&key))) {
            (owner, _) if owner == self.shard => Standing::Owned,
            (_, Some(orphaned)) if orphaned.record.job.is_some() => Standing::Incoming,
            (_, Some(_)) => Standing::Orphan,
            (owner, None) => Standing::Misplaced { owner },
        }
    }
}

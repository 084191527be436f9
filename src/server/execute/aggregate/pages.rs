//! Has the shards run stages on a stream, one page of it after another. The pages travel in the commands.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::{Run, WHOLE_BATCH};
use crate::core::error::{Error, Result};
use crate::core::key::{Found, KeySet, compare, find, hash_of_equals};
use crate::core::plan::{Cut, MergeSpec, Paged, SORT_KEY, on_documents};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, List, Value, batches};
use crate::server::cursor::{Shelf, Stream};

const PAGE_BYTES: usize = 700 * 1024;
/// The most partial groups to sort at once. More are first dealt into [`BUCKETS`] by their hashes.
const SORTED_BYTES_MAX: usize = 16 * 1024 * 1024;
const BUCKETS: usize = 64;

struct Pager<'a, 'r> {
    run: &'a Run<'r>,
    paged: &'a Paged,
    output: Shelf,
}

pub async fn run(run: &Run<'_>, mut input: Stream, paged: &Paged) -> Result<Stream> {
    let mut pager = Pager { run, paged, output: run.shelf() };
    let (mut held, mut held_bytes, mut buckets) = (Vec::new(), 0, Vec::new());
    loop {
        let (batch, is_last) = input.next(run.caller, None).await?;
        let batch = batch.into_doc();
        match &paged.cut {
            Cut::Anywhere => {
                let rows = Vec::from_iter(batch.doc().docs());
                let pages =
                    batches(&rows, PAGE_BYTES, |row| row.bytes().len()).map(|page| page.iter().collect());
                pager.send(pages.collect()).await?;
            }
            Cut::ByKey { collection, paths } => pager.send_to_owners(batch.doc(), collection, paths).await?,
            Cut::BetweenGroups { .. } => {
                held_bytes += batch.bytes().len();
                held.push(batch);
                if held_bytes > SORTED_BYTES_MAX {
                    buckets.resize_with(BUCKETS, || run.router.cursors.shelf(run.caller.cluster, 0));
                    for batch in std::mem::take(&mut held) {
                        for row in batch.doc().docs() {
                            buckets[hash_of_equals(id_of(row)) as usize % BUCKETS].push(row).await?;
                        }
                    }
                }
            }
        }
        if is_last {
            break;
        }
    }
    pager.note_time(&input);
    input.kill().await;
    pager.combine(&held).await?;
    for mut bucket in buckets {
        let (mut held, mut is_last) = (Vec::new(), false);
        if bucket.bytes > SORTED_BYTES_MAX {
            return Err(Error::declined());
        }
        while !is_last {
            let batch;
            (batch, is_last) = bucket.pop().await?;
            held.push(batch);
        }
        pager.combine(&held).await?;
    }
    Ok(Stream::from_shelf(pager.output))
}

impl Pager<'_, '_> {
    /// The batches have all the parts of each of their groups.
    async fn combine(&mut self, batches: &[DocBuf]) -> Result<()> {
        let Cut::BetweenGroups { lone } = &self.paged.cut else { return Ok(()) };
        let mut rows =
            Vec::from_iter(batches.iter().flat_map(|batch| batch.doc().docs()).map(|row| (id_of(row), row)));
        // The sort is stable, so the parts of a group keep their order.
        rows.sort_by(|a, b| compare(a.0, b.0));
        let mut pages = vec![List::new()];
        for parts in rows.chunk_by(|a, b| compare(a.0, b.0).is_eq()) {
            if let ([(id, row)], Some(names)) = (parts, lone) {
                let mut result = Builder::with_capacity(row.bytes().len());
                result.put("_id", id);
                names.iter().for_each(|(name, partial)| _ = result.put(name, row.get(partial)));
                self.output.push(result.finish()).await?;
                continue;
            }
            if pages.last().is_none_or(|page| page.size() >= PAGE_BYTES) {
                pages.push(List::new());
            }
            pages.iter_mut().rev().take(1).for_each(|page| page.extend(parts.iter().map(|(_, row)| row)));
        }
        pages.retain(|page| !page.is_empty());
        self.send(pages).await
    }

    /// Runs as many pages at once as there are shards, and keeps their order.
    async fn send(&mut self, pages: Vec<List>) -> Result<()> {
        let (run, paged) = (self.run, self.paged);
        let mut shards = Vec::from_iter(paged.shards.iter());
        // A few pages shouldn't always go to the same few shards.
        let turn = rand::random_range(0..shards.len().max(1));
        shards.rotate_left(turn);
        for pages in pages.chunks(shards.len().max(1)) {
            let open = |(page, shard): (&List, &ShardId)| {
                run.open_on(
                    *shard,
                    on_documents(page, &paged.stages),
                    run.caller.command.database,
                    WHOLE_BATCH,
                )
            };
            for stream in join_all(Vec::from_iter(pages.iter().zip(&shards).map(open))).await {
                self.keep(stream?).await?;
            }
        }
        Ok(())
    }

    async fn send_to_owners(
        &mut self,
        batch: Doc<'_>,
        collection: &Collection,
        paths: &[String],
    ) -> Result<()> {
        let (run, mut pages) = (self.run, BTreeMap::<ShardId, List>::new());
        for (at, row) in batch.docs().enumerate() {
            let owner = owner_of(row, collection, paths).ok_or_else(Error::declined)?;
            pages.entry(owner).or_default().push(row.with(SORT_KEY, list![at as i64]));
        }
        // Some shard must check the stages, even without input.
        if pages.is_empty() {
            pages.insert(collection.chunks.first().shard, List::new());
        }
        let command = |(shard, page): (ShardId, List)| {
            let command = on_documents(&page, &self.paged.stages);
            (shard, run.outside(command.doc(), run.caller.command.database, WHOLE_BATCH, false))
        };
        let (commands, merge) = (
            Vec::from_iter(pages.into_iter().map(command)),
            MergeSpec { descending: vec![false], ..MergeSpec::default() },
        );
        self.keep(Stream::open(run.caller, &commands, merge, false).await?).await
    }

    async fn keep(&mut self, mut stream: Stream) -> Result<()> {
        loop {
            let (batch, is_last) = stream.next(self.run.caller, None).await?;
            let batch = batch.into_doc();
            for row in batch.doc().docs() {
                self.output.push(row).await?;
            }
            if is_last {
                self.note_time(&stream);
                return Ok(());
            }
        }
    }

    fn note_time(&mut self, stream: &Stream) {
        self.output.operation_time = self.output.operation_time.max(stream.operation_time);
    }
}

fn id_of(row: Doc<'_>) -> Value<'_> {
    row.get("_id").unwrap_or(Value::NULL)
}

/// The one shard that can have a document whose key equals the row's values at `paths`.
fn owner_of(row: Doc, collection: &Collection, paths: &[String]) -> Option<ShardId> {
    let mut filter = Builder::new();
    for (field, path) in collection.pattern.fields().iter().zip(paths) {
        let value = match find(row, path) {
            Found::Value(value) if value.as_array().is_none() => value,
            Found::Missing => Value::NULL,
            _ => return None,
        };
        filter.put(&field.path, raw! { "$eq" => value });
    }
    collection.chunks.owners_of(&KeySet::of_filter(filter.finish().doc(), &collection.pattern, true)).only()
}

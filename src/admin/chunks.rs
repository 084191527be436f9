//! `split` and `moveChunk`.

use std::sync::Arc;

use super::{run_job, subject};
use crate::catalog::{MoveSpec, Task};
use crate::command::{Command, mistyped};
use crate::error::{Code, Error, Result, succeeded};
use crate::fence::Fence;
use crate::jobs::KeyIndex;
use crate::key::{Key, KeyRange, equality};
use crate::routing::records::ForeignRecord;
use crate::routing::{Chunk, Collection, Namespace, Table};
use crate::wire::{Doc, DocBuf};

pub async fn split(fence: &Arc<Fence>, command: &Command<'_>, table: &Table) -> Result<DocBuf> {
    let namespace = Namespace::parse(subject(command)?)?;
    let collection = table.sharded(&namespace)?;
    if ["middle", "find", "bounds"].iter().filter(|way| command.body.has(way)).count() != 1 {
        return Err(Error::new(Code::INVALID_OPTIONS, "split takes one of middle, find and bounds"));
    }
    let key = match command.body.get("middle") {
        Some(middle) => {
            let middle = middle.as_doc().ok_or_else(|| mistyped("middle"))?;
            collection
                .pattern
                .parse_bound(middle)
                .map_err(|error| Error::new(Code::CANNOT_SPLIT, error.to_string()))?
        }
        None => median(fence, collection, named_chunk(command.body, collection)?).await?,
    };
    run_job(
        fence,
        namespace,
        Task::Split { uuid: collection.record.uuid, at: collection.pattern.bound_doc(&key) },
    )
    .await
}

async fn median(fence: &Fence, collection: &Collection, chunk: &Chunk) -> Result<Key> {
    let home = collection.home(chunk.shard).ok_or_else(|| Error::internal("a shard lacks the collection"))?;
    let index = KeyIndex::on(fence, collection, chunk.shard).await?;
    index.median(&*fence.backend(chunk.shard)?, &chunk.range, home.uuid).await
}

pub async fn move_chunk(fence: &Arc<Fence>, command: &Command<'_>, table: &Table) -> Result<DocBuf> {
    let namespace = Namespace::parse(subject(command)?)?;
    let collection = table.sharded(&namespace)?;
    let to = command
        .body
        .str("to")
        .ok_or_else(|| Error::new(Code(40414, "IDLFailedToParse"), "moveChunk needs a shard in 'to'"))?;
    let to = table.shard_named(to)?;
    let chunk = named_chunk(command.body, collection)?;
    let spec = MoveSpec { uuid: collection.record.uuid, bounds: collection.bounds(&chunk.range), to };
    let reply = succeeded(run_job(fence, namespace.clone(), Task::Move(spec)).await?)?;
    if command.body.flag("_waitForDelete") || command.body.flag("waitForDelete") {
        let flipped = fence.table().version;
        let left = |table: &Table| -> Vec<ForeignRecord> {
            let foreign = table.collection(&namespace).into_iter().flat_map(|collection| &collection.foreign);
            let ours = foreign.filter(|left| {
                left.record.job.is_none() && left.record.since <= flipped && left.range.overlaps(&chunk.range)
            });
            ours.map(|left| left.record.clone()).collect()
        };
        let table =
            fence.routes.wait_for(|table| left(table).iter().all(|left| left.problem.is_some())).await;
        if let Some(blockage) = left(&table).iter().find_map(ForeignRecord::blockage) {
            return Err(Error::new(Code::OPERATION_FAILED, format!("the chunk has moved, but {blockage}")));
        }
    }
    Ok(reply)
}

/// By `find`, a query with the whole key, or by `bounds`.
fn named_chunk<'c>(body: Doc, collection: &'c Collection) -> Result<&'c Chunk> {
    let pattern = &collection.pattern;
    match (body.doc("find"), body.get("bounds")) {
        (Some(find), None) => {
            let values: Option<Vec<_>> =
                pattern.fields().iter().map(|field| equality(find, &field.path)).collect();
            let key = values.and_then(|values| pattern.key_from_values(&values).ok()).ok_or_else(|| {
                Error::new(
                    Code(656450, "Location656450"),
                    format!("{find:?} must give one value for each field of the key {:?}", pattern.doc()),
                )
            })?;
            Ok(collection.chunks.containing(&key))
        }
        (None, Some(bounds)) => {
            let keys = body
                .array("bounds")
                .docs()
                .map(|bound| pattern.parse_bound(bound).ok())
                .collect::<Option<Vec<Key>>>();
            let range =
                keys.and_then(|keys| <[Key; 2]>::try_from(keys).ok()).map(|[min, max]| KeyRange { min, max });
            range.and_then(|range| collection.chunks.with_range(&range)).ok_or_else(|| {
                Error::new(
                    Code(656452, "Location656452"),
                    format!("no chunk has the bounds {bounds:?}; take min and max from config.chunks"),
                )
            })
        }
        _ => Err(Error::new(Code::INVALID_OPTIONS, "name the chunk with either find or bounds")),
    }
}

//! Splits, merges and the jumbo mark. They change no owner, so no request notices them.

use std::collections::BTreeSet;

use bson::Uuid;
use bson::oid::ObjectId;

use super::Script;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyRange};
use crate::core::routing::records::Bounds;
use crate::core::routing::zones::Zones;
use crate::core::routing::{Change, Chunk, Collection, Marks};
use crate::core::task::Rechunk;
use crate::core::wire::DocBuf;

impl Script<'_> {
    pub(super) fn split(&self, change: &mut Change, uuid: Uuid, at: &DocBuf) -> Result<()> {
        let collection = self.still(change, uuid)?;
        let key = parse(collection, at)?;
        let range = &collection.chunks.containing(&key).range;
        if key == range.min || key == range.max {
            return Err(Error::new(
                Code::CANNOT_SPLIT,
                format!("{at:?} is already a boundary of a chunk; split at another key"),
            ));
        }
        cut(change, collection, BTreeSet::from([key]), Marks::chosen());
        Ok(())
    }

    pub(super) fn rechunk(&self, change: &mut Change, uuid: Uuid, edit: &Rechunk) -> Result<()> {
        let collection = self.still(change, uuid)?;
        match edit {
            Rechunk::Cut { at, is_by_hand } => {
                let keys = at.iter().map(|at| parse(collection, at)).collect::<Result<_>>()?;
                cut(change, collection, keys, if *is_by_hand { Marks::chosen() } else { Marks::default() });
            }
            Rechunk::Merge(ranges) => {
                for bounds in ranges {
                    merge(change, collection, &run_within(collection, bounds)?);
                }
            }
            Rechunk::MergeOn(shard) => {
                let zones = Zones::new(change.table.zones_of(self.namespace), &collection.pattern)?;
                let may_join = |a: &&Chunk, b: &&Chunk| {
                    [a, b].iter().all(|chunk| chunk.shard == *shard && !chunk.marks.is_jumbo)
                        && zones.span_of(&a.range.min) == zones.span_of(&b.range.min)
                };
                Vec::from_iter(collection.chunks.all())
                    .chunk_by(may_join)
                    .for_each(|run| merge(change, collection, run));
            }
            Rechunk::Jumbo { bounds, is_jumbo } => {
                let [chunk] = run_within(collection, bounds)?[..] else { return Err(stale(bounds)) };
                let marks = Marks { is_jumbo: *is_jumbo, ..chunk.marks };
                for member in change.table.group(collection) {
                    let own = member.chunks.containing(&chunk.range.min);
                    change.put_chunk(&member.record, own.id, member.bounds(&own.range), own.shard, marks);
                }
            }
        }
        Ok(())
    }

    fn still<'t>(&self, change: &Change<'t>, uuid: Uuid) -> Result<&'t Collection> {
        let collection = change.table.sharded(self.namespace)?;
        if collection.record.uuid != uuid || collection.record.unsplittable {
            let cause = "the collection was dropped or given another key meanwhile; try again";
            return Err(Error::new(Code::CONFLICTING_OPERATION, cause));
        }
        Ok(collection)
    }
}

fn parse(collection: &Collection, bound: &DocBuf) -> Result<Key> {
    let key = collection.pattern.parse_bound(bound.doc());
    key.map_err(|error| {
        Error::new(Code::CONFLICTING_OPERATION, format!("the key has changed meanwhile: {error}"))
    })
}

/// Splits the chunks of a collection's whole group.
pub(super) fn cut(change: &mut Change, collection: &Collection, keys: BTreeSet<Key>, marks: Marks) {
    change
        .table
        .group(collection)
        .into_iter()
        .for_each(|member| cut_one(change, member, keys.clone(), marks));
}

fn cut_one(change: &mut Change, collection: &Collection, keys: BTreeSet<Key>, marks: Marks) {
    let inside = |key: &Key| *key != collection.chunks.containing(key).range.min && !key.is_max();
    let keys: Vec<Key> = keys.into_iter().filter(inside).collect();
    for keys in keys.chunk_by(|a, b| collection.chunks.containing(a).range.contains(b)) {
        let chunk = collection.chunks.containing(&keys[0]);
        let Bounds { min, max } = collection.bounds(&chunk.range);
        let at = collection.pattern.bound_doc(&keys[0]);
        let details = raw! { "min" => min, "max" => max, "at" => at, "pieces" => keys.len() as i32 + 1 };
        change.log("split", collection.namespace().as_str(), details);
        let pieces = chunk.range.cut_at(keys);
        for (index, piece) in pieces.iter().enumerate() {
            // The outer pieces keep a bound that a user may have chosen.
            let inherited = chunk.marks.split_at.filter(|_| index == 0 || index == keys.len());
            let marks = Marks { split_at: marks.split_at.or(inherited), ..marks };
            let id = if index == 0 { chunk.id } else { ObjectId::new() };
            change.put_chunk(&collection.record, id, collection.bounds(piece), chunk.shard, marks);
        }
    }
}

/// The chunks that fill these bounds exactly, if one shard has them all.
fn run_within<'c>(collection: &'c Collection, bounds: &Bounds) -> Result<Vec<&'c Chunk>> {
    let (min, max) = (parse(collection, &bounds.min)?, parse(collection, &bounds.max)?);
    let run: Vec<_> = collection.chunks.from(&min).take_while(|chunk| chunk.range.max <= max).collect();
    match run[..] {
        [first, .., last] | [first @ last]
            if first.range.min == min
                && last.range.max == max
                && run.iter().all(|chunk| chunk.shard == first.shard) =>
        {
            Ok(run)
        }
        _ => Err(stale(bounds)),
    }
}

/// Merges the run in the collection's whole group.
fn merge(change: &mut Change, collection: &Collection, run: &[&Chunk]) {
    let [first, .., last] = run else { return };
    let range = KeyRange { min: first.range.min.clone(), max: last.range.max.clone() };
    for member in change.table.group(collection) {
        let (bounds, id) = (member.bounds(&range), member.chunks.containing(&range.min).id);
        let details = raw! { "min" => &bounds.min, "max" => &bounds.max, "numChunks" => run.len() as i32 };
        change.log("merge", member.namespace().as_str(), details);
        change.forget_chunks(member.chunks.within(&range).skip(1).map(|chunk| chunk.id));
        change.put_chunk(&member.record, id, bounds, first.shard, Marks::default());
    }
}

fn stale(Bounds { min, max }: &Bounds) -> Error {
    Error::new(
        Code::STALE_ROUTING,
        format!(
            "the keys from {min:?} to {max:?} aren't whole chunks of one shard; take the bounds from config.chunks"
        ),
    )
}

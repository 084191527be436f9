//! Which shard owns which keys.

use bson::oid::ObjectId;

use super::{ShardId, ShardSet};
use crate::key::{Key, KeyRange, KeySet};

#[derive(Clone, Debug)]
pub struct Chunk {
    pub id: ObjectId,
    pub range: KeyRange,
    pub shard: ShardId,
    pub marks: Marks,
}

/// What the balancer must know of a chunk. See [`super::records::ChunkRecord`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Marks {
    pub is_jumbo: bool,
    pub split_at: Option<bson::DateTime>,
}

impl Marks {
    /// For bounds that a user has just chosen.
    pub fn chosen() -> Self {
        Marks { is_jumbo: false, split_at: Some(bson::DateTime::now()) }
    }
}

/// Chunks in key order, which tile the whole key space.
#[derive(Debug)]
pub struct ChunkMap {
    chunks: Vec<Chunk>,
    /// Adjacent chunks of one shard, joined: splits then cost a request nothing.
    runs: Vec<(KeyRange, ShardId)>,
    owners: ShardSet,
}

impl ChunkMap {
    /// Lays changed chunks over the old ones. `None` if the result has a gap or an overlap.
    pub fn new(old: &[Chunk], mut changed: Vec<Chunk>, whole: &KeyRange) -> Option<Self> {
        changed.sort_by(|a, b| a.range.min.cmp(&b.range.min));
        let is_replaced = |chunk: &Chunk| {
            let after = changed.partition_point(|new| new.range.min < chunk.range.max);
            after > 0 && changed[after - 1].range.max > chunk.range.min
        };
        let mut chunks: Vec<Chunk> = old.iter().filter(|chunk| !is_replaced(chunk)).cloned().collect();
        chunks.append(&mut changed);
        chunks.sort_by(|a, b| a.range.min.cmp(&b.range.min));

        let is_tiled = chunks.first()?.range.min == whole.min
            && chunks.last()?.range.max == whole.max
            && chunks.iter().all(|chunk| chunk.range.min < chunk.range.max)
            && chunks.windows(2).all(|pair| pair[0].range.max == pair[1].range.min);
        let runs = chunks.chunk_by(|a, b| a.shard == b.shard).map(|run| {
            (
                KeyRange { min: run[0].range.min.clone(), max: run[run.len() - 1].range.max.clone() },
                run[0].shard,
            )
        });
        let (runs, owners) = (runs.collect(), chunks.iter().map(|chunk| chunk.shard).collect());
        is_tiled.then_some(ChunkMap { chunks, runs, owners })
    }

    pub fn all(&self) -> &[Chunk] {
        &self.chunks
    }

    pub fn owners(&self) -> &ShardSet {
        &self.owners
    }

    pub fn containing(&self, key: &Key) -> &Chunk {
        &self.chunks[self.chunks.partition_point(|chunk| chunk.range.min <= *key).saturating_sub(1)]
    }

    pub fn with_range(&self, range: &KeyRange) -> Option<&Chunk> {
        Some(self.containing(&range.min)).filter(|chunk| chunk.range == *range)
    }

    pub fn owner(&self, key: &Key) -> ShardId {
        self.runs[self.run_at(key)].1
    }

    /// Never empty: a query that can match nothing still needs a shard to check it and answer.
    pub fn owners_of(&self, keys: &KeySet) -> ShardSet {
        let mut shards = ShardSet::default();
        for interval in keys.intervals() {
            let first = self.run_at(&interval.low);
            shards.insert(self.runs[first].1);
            for (range, shard) in &self.runs[first + 1..] {
                let is_past = if interval.high_inclusive {
                    range.min > interval.high
                } else {
                    range.min >= interval.high
                };
                if is_past || shards.len() == self.owners.len() {
                    break;
                }
                shards.insert(*shard);
            }
        }
        if shards.is_empty() {
            shards.insert(self.runs[0].1);
        }
        shards
    }

    pub fn ranges_of(&self, shard: ShardId) -> Vec<KeyRange> {
        self.runs.iter().filter(|(_, owner)| *owner == shard).map(|(range, _)| range.clone()).collect()
    }

    fn run_at(&self, key: &Key) -> usize {
        self.runs.partition_point(|(range, _)| range.min <= *key).saturating_sub(1)
    }
}

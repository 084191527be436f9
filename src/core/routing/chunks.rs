//! Which shard owns which keys.

use std::sync::Arc;

use bson::oid::ObjectId;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{ShardId, ShardSet};
use crate::core::key::{Key, KeyRange, KeySet};
use crate::core::wire::Value;

const PAGE_CHUNKS_MAX: usize = 256;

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
    /// The marks of a chunk whose bounds a user has just chosen.
    pub fn chosen() -> Self {
        Marks { is_jumbo: false, split_at: Some(bson::DateTime::now()) }
    }
}

/// Chunks in key order, which tile the whole key space. Each version shares with the last the pages
/// that didn't change, so a move costs about the same among ten chunks as among 100,000.
#[derive(Debug)]
pub struct ChunkMap {
    pages: Vec<Arc<Page>>,
    owners: ShardSet,
    digest: u128,
}

/// A run of adjacent chunks, which is never empty.
#[derive(Debug)]
struct Page {
    chunks: Vec<Chunk>,
    /// The keys at which the owner changes. Requests search only these, so splits don't slow them.
    runs: Vec<(Key, ShardId)>,
    owners: ShardSet,
    /// The sum of its chunks' hashes, so that a map's digest doesn't depend on how it is cut into pages.
    digest: u128,
}

impl ChunkMap {
    /// Lays changed chunks over the old ones. `None` if the result has a gap or an overlap.
    pub fn new(old: Option<&ChunkMap>, mut changed: Vec<Chunk>, whole: &KeyRange) -> Option<Self> {
        changed.sort_by(|a, b| a.range.min.cmp(&b.range.min));
        let is_touched = |min: &Key, max: &Key| {
            let after = changed.partition_point(|new| new.range.min < *max);
            after > 0 && changed[after - 1].range.max > *min
        };
        let old = old.iter().flat_map(|old| &old.pages).cloned();
        let (touched, mut pages): (Vec<_>, Vec<_>) = old.partition(|page| is_touched(page.min(), page.max()));
        let kept = touched.iter().flat_map(|page| &page.chunks);
        let mut chunks: Vec<Chunk> =
            kept.filter(|chunk| !is_touched(&chunk.range.min, &chunk.range.max)).cloned().collect();
        chunks.append(&mut changed);
        chunks.sort_by(|a, b| a.range.min.cmp(&b.range.min));
        for stretch in chunks.chunk_by(|a, b| a.range.max == b.range.min) {
            let size = stretch.len().div_ceil(stretch.len().div_ceil(PAGE_CHUNKS_MAX));
            pages.extend(stretch.chunks(size).map(|part| Arc::new(Page::new(part))));
        }
        pages.sort_by(|a, b| a.min().cmp(b.min()));

        let is_tiled = *pages.first()?.min() == whole.min
            && *pages.last()?.max() == whole.max
            && chunks.iter().all(|chunk| chunk.range.min < chunk.range.max)
            && pages.windows(2).all(|pair| pair[0].max() == pair[1].min());
        let owners = pages.iter().flat_map(|page| page.owners.iter()).collect();
        let digest = pages.iter().map(|page| page.digest).fold(0, u128::wrapping_add);
        is_tiled.then_some(ChunkMap { pages, owners, digest })
    }

    /// Whether both have the same bounds and the same owners.
    pub fn is_like(&self, other: &ChunkMap) -> bool {
        self.digest == other.digest
    }

    /// About how often the owner changes along the keys.
    pub fn run_count(&self) -> usize {
        self.pages.iter().map(|page| page.runs.len()).sum()
    }

    pub fn all(&self) -> impl Iterator<Item = &Chunk> + Clone {
        self.pages.iter().flat_map(|page| &page.chunks)
    }

    pub fn count(&self) -> usize {
        self.pages.iter().map(|page| page.chunks.len()).sum()
    }

    pub fn first(&self) -> &Chunk {
        &self.pages[0].chunks[0]
    }

    pub fn owners(&self) -> &ShardSet {
        &self.owners
    }

    pub fn containing(&self, key: &Key) -> &Chunk {
        let page = &self.pages[self.page_at(key)];
        &page.chunks[page.chunk_at(key)]
    }

    /// The chunk that contains the key, and those after it.
    pub fn from<'a>(&'a self, key: &Key) -> impl Iterator<Item = &'a Chunk> + use<'a> {
        let pages = &self.pages[self.page_at(key)..];
        pages.iter().flat_map(|page| &page.chunks).skip(pages[0].chunk_at(key))
    }

    /// The chunks that have a key of the range.
    pub fn within<'a>(&'a self, range: &KeyRange) -> impl Iterator<Item = &'a Chunk> {
        self.from(&range.min).take_while(|chunk| chunk.range.min < range.max)
    }

    pub fn with_range(&self, range: &KeyRange) -> Option<&Chunk> {
        Some(self.containing(&range.min)).filter(|chunk| chunk.range == *range)
    }

    pub fn owner(&self, key: &Key) -> ShardId {
        let page = &self.pages[self.page_at(key)];
        page.runs[page.run_at(key)].1
    }

    /// The owner of the lowest of these keys.
    pub fn first_owner_of(&self, keys: &KeySet) -> ShardId {
        let lowest = keys.intervals().iter().map(|interval| &interval.low).min();
        lowest.map_or(self.first().shard, |lowest| self.owner(lowest))
    }

    /// The shards that own any of the keys. There is always one, since a query that can match nothing still
    /// needs a shard to check it and answer.
    pub fn owners_of(&self, keys: &KeySet) -> ShardSet {
        let mut shards = ShardSet::default();
        for interval in keys.intervals() {
            let pages = &self.pages[self.page_at(&interval.low)..];
            let runs = &pages[0].runs[pages[0].run_at(&interval.low)..];
            shards.insert(runs[0].1);
            for (min, shard) in runs[1..].iter().chain(pages[1..].iter().flat_map(|page| &page.runs)) {
                if shards.len() == self.owners.len() || !interval.reaches(min) {
                    break;
                }
                shards.insert(*shard);
            }
        }
        if shards.is_empty() {
            shards.insert(self.first().shard);
        }
        shards
    }

    /// The ranges that the shard owns, with adjacent chunks joined.
    pub fn ranges_of(&self, shard: ShardId) -> Vec<KeyRange> {
        let (mut ranges, mut start) = (Vec::new(), None);
        for (min, owner) in self.pages.iter().flat_map(|page| &page.runs) {
            if *owner == shard {
                start.get_or_insert(min);
            } else if let Some(start) = start.take() {
                ranges.push(KeyRange { min: start.clone(), max: min.clone() });
            }
        }
        let open = start.zip(self.pages.last());
        ranges.extend(open.map(|(start, last)| KeyRange { min: start.clone(), max: last.max().clone() }));
        ranges
    }

    fn page_at(&self, key: &Key) -> usize {
        self.pages[1..].partition_point(|page| page.min() <= key)
    }
}

impl Chunk {
    fn hash(&self) -> u128 {
        let hash = |seed: u128, value: Value| {
            xxh3_128_with_seed(value.bytes, seed as u64 ^ (u64::from(value.kind) << 32))
        };
        self.range.min.values().fold(self.shard.0.into(), hash)
    }
}

impl Page {
    fn new(chunks: &[Chunk]) -> Page {
        let runs =
            chunks.chunk_by(|a, b| a.shard == b.shard).map(|run| (run[0].range.min.clone(), run[0].shard));
        Page {
            runs: runs.collect(),
            owners: chunks.iter().map(|chunk| chunk.shard).collect(),
            digest: chunks.iter().map(Chunk::hash).fold(0, u128::wrapping_add),
            chunks: chunks.to_vec(),
        }
    }

    fn min(&self) -> &Key {
        &self.runs[0].0
    }

    fn max(&self) -> &Key {
        &self.chunks[self.chunks.len() - 1].range.max
    }

    fn chunk_at(&self, key: &Key) -> usize {
        self.chunks[1..].partition_point(|chunk| chunk.range.min <= *key)
    }

    fn run_at(&self, key: &Key) -> usize {
        self.runs[1..].partition_point(|(min, _)| min <= key)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::core::key::KeyPattern;
    use crate::core::wire::ValueBuf;

    const END: i32 = 2000;

    fn key(value: i32) -> Key {
        Key::of(ValueBuf::new(value).value())
    }

    fn chunk(min: i32, max: i32, shard: u16) -> Chunk {
        let range = KeyRange { min: key(min), max: key(max) };
        Chunk { id: ObjectId::new(), range, shard: ShardId(shard), marks: Marks::default() }
    }

    fn whole() -> KeyRange {
        chunk(0, END, 0).range
    }

    fn finest() -> ChunkMap {
        let chunks = (0..END).map(|at| chunk(at, at + 1, (at / 300 % 3) as u16));
        ChunkMap::new(None, chunks.collect(), &whole()).unwrap()
    }

    #[test]
    fn a_move_makes_one_new_page() {
        let old = finest();
        let new = ChunkMap::new(Some(&old), vec![chunk(700, 701, 1)], &whole()).unwrap();
        assert_eq!(old.pages.iter().zip(&new.pages).filter(|(old, new)| !Arc::ptr_eq(old, new)).count(), 1);
        assert_eq!((old.owner(&key(700)), new.owner(&key(700))), (ShardId(2), ShardId(1)));
    }

    #[test]
    fn gaps_and_overlaps_are_refused() {
        let merged = ChunkMap::new(Some(&finest()), vec![chunk(100, 900, 0)], &whole()).unwrap();
        for changed in
            [vec![chunk(100, 800, 0)], vec![chunk(100, 500, 0), chunk(400, 900, 1)], vec![chunk(5, 5, 0)]]
        {
            assert!(ChunkMap::new(Some(&merged), changed, &whole()).is_none());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn it_answers_as_a_plain_list_does(changes in prop::collection::vec((0..END, 1..600, 1..40usize, 0..4u16), 1..8)) {
            let mut map = finest();
            let mut owners: BTreeMap<i32, u16> = (0..END).map(|at| (at, (at / 300 % 3) as u16)).collect();
            for (at, length, step, shard) in changes {
                let min = *owners.range(..=at).next_back().unwrap().0;
                let max = owners.range(at + length..).next().map_or(END, |(max, _)| *max);
                owners.retain(|at, _| !(min..max).contains(at));
                owners.extend((min..max).step_by(step).map(|at| (at, shard)));
                let changed = (min..max).step_by(step).map(|at| chunk(at, max.min(at + step as i32), shard));
                map = ChunkMap::new(Some(&map), changed.collect(), &whole()).unwrap();
            }
            let owner = |at: i32| ShardId(*owners.range(..=at).next_back().unwrap().1);
            prop_assert!(map.all().map(|chunk| chunk.range.min.clone()).eq(owners.keys().map(|at| key(*at))));
            let pattern = KeyPattern::parse(raw! { "k" => 1 }.doc()).unwrap();
            let ranges = [0, 1, 2, 3].map(|shard| map.ranges_of(ShardId(shard)));
            prop_assert!(ranges.iter().all(|own| own.windows(2).all(|pair| pair[0].max < pair[1].min)));
            for at in (0..END).step_by(7) {
                prop_assert_eq!((map.owner(&key(at)), map.containing(&key(at)).shard), (owner(at), owner(at)));
                prop_assert_eq!(map.from(&key(at)).count(), owners.range(at + 1..).count() + 1);
                let holders = (0..4).filter(|&shard| ranges[shard].iter().any(|range| range.contains(&key(at))));
                prop_assert!(holders.eq([usize::from(owner(at).0)]));
                let filter = raw! { "k" => raw! { "$gte" => at, "$lt" => at + 400 } };
                let expected: ShardSet = (at..at + 400).map(owner).collect();
                prop_assert_eq!(map.owners_of(&KeySet::of_filter(filter.doc(), &pattern, true)), expected);
            }
        }
    }
}

//! The first chunks of a collection that is empty, or is being resharded.

use std::collections::HashMap;
use std::ops::Range;

use super::ShardId;
use super::records::ShardRecord;
use super::zones::{self, Zones};
use crate::core::error::Result;
use crate::core::key::{Key, KeyPattern, KeyRange};
use crate::core::wire::Builder;

/// The most chunks in a layout, since one catalog transaction must store them all.
pub const CHUNKS_MAX: usize = 8192;

pub type Layout = Vec<(KeyRange, ShardId)>;

/// Cuts that give `count` equal shares of the hashes, among the keys that start as `low` does. None
/// without a hashed field.
pub fn hash_cuts(pattern: &KeyPattern, low: &Key, count: usize) -> Vec<Key> {
    let Some(at) = pattern.fields().iter().position(|field| field.hashed) else { return Vec::new() };
    even_cuts(pattern, low, at, i128::from(i64::MIN)..i128::from(i64::MAX) + 1, count)
}

/// Like [`hash_cuts`], within a range. There are no cuts unless the key starts with a hashed field, and the
/// range has so many of the hashes that its documents are likely to be spread over them.
pub fn hash_cuts_within(pattern: &KeyPattern, range: &KeyRange, count: usize) -> Vec<Key> {
    let hash = |key: &Key| key.values().next()?.as_int();
    let hashes =
        i128::from(hash(&range.min).unwrap_or(i64::MIN))..i128::from(hash(&range.max).unwrap_or(i64::MAX));
    if !pattern.fields()[0].hashed || hashes.end - hashes.start < 1 << 52 {
        return Vec::new();
    }
    let mut cuts = even_cuts(pattern, &range.min, 0, hashes, count);
    cuts.retain(|cut| range.min < *cut && *cut < range.max);
    cuts
}

/// Cuts `hashes` into `count` equal parts. `at` is the position of the hashed field in the key.
fn even_cuts(pattern: &KeyPattern, low: &Key, at: usize, hashes: Range<i128>, count: usize) -> Vec<Key> {
    let (low, count) = (pattern.bound_doc(low), count as i128);
    let cut = |index: i128| {
        let mut prefix = Builder::new();
        prefix.extend(low.doc().iter().take(at));
        prefix.put(
            &pattern.fields()[at].path,
            (hashes.start + index * (hashes.end - hashes.start) / count) as i64,
        );
        pattern.parse_prefix(prefix.finish().doc()).ok()
    };
    (1..count).filter_map(cut).collect()
}

/// Cuts that give `count` equal shares of a sample, or fewer if it has too few values.
pub fn sample_cuts(mut sample: Vec<Key>, count: usize) -> Vec<Key> {
    sample.sort();
    let cuts = (1..count).filter_map(|index| sample.get(index * sample.len() / count));
    cuts.filter(|&cut| *cut > sample[0]).cloned().collect()
}

/// Cuts the key space at `cuts` and at the zones' bounds. Each zone's chunks, and those outside all zones,
/// are dealt in runs of equal length to the shards that may take them.
pub fn deal(
    pattern: &KeyPattern,
    mut cuts: Vec<Key>,
    zones: &Zones,
    shards: &[ShardRecord],
) -> Result<Layout> {
    let whole = pattern.full_range();
    cuts.extend(zones.cuts_in(&whole));
    cuts.retain(|cut| whole.min < *cut && *cut < whole.max);
    cuts.sort();
    cuts.dedup();
    let ranges = whole.cut_at(&cuts);
    let tags: Vec<Option<&str>> = ranges.iter().map(|range| zones.of(&range.min)).collect();
    let mut counts: HashMap<Option<&str>, (usize, usize)> = HashMap::new();
    tags.iter().for_each(|zone| counts.entry(*zone).or_default().1 += 1);
    let place = |(index, range): (usize, &KeyRange)| {
        let (zone, (dealt, all)) = (tags[index], counts.entry(tags[index]).or_default());
        let takers: Vec<_> = shards.iter().filter(|shard| shard.takes(zone)).collect();
        let taker = takers.get(*dealt * takers.len() / *all);
        *dealt += 1;
        Ok((range.clone(), taker.ok_or_else(|| zones::not_found(zone.unwrap_or_default()))?.number))
    };
    ranges.iter().enumerate().map(place).collect()
}

#[cfg(test)]
mod tests {
    use bson::oid::ObjectId;

    use super::*;
    use crate::core::routing::Namespace;
    use crate::core::routing::fixture::json;
    use crate::core::routing::records::ZoneRecord;
    use crate::core::wire::ValueBuf;

    fn shards() -> Vec<ShardRecord> {
        (0..3).map(|number| ShardRecord::new("", String::new(), ShardId(number))).collect()
    }

    fn owners(layout: Layout) -> Vec<u16> {
        layout.iter().map(|(_, shard)| shard.0).collect()
    }

    #[test]
    fn hashes_are_dealt_in_runs_to_the_shards_that_stay() {
        let (pattern, mut shards) = (KeyPattern::parse(json(r#"{"k": "hashed"}"#).doc()).unwrap(), shards());
        shards[1].draining = true;
        let cuts = hash_cuts(&pattern, &pattern.full_range().min, 4);
        assert_eq!(cuts[1], Key::of(ValueBuf::new(0i64).value()));
        assert_eq!(owners(deal(&pattern, cuts, &Zones::default(), &shards).unwrap()), [0, 0, 2, 2]);
    }

    #[test]
    fn a_frequent_value_makes_one_cut_and_a_zone_keeps_its_shard() {
        let (pattern, mut shards) = (KeyPattern::parse(json(r#"{"k": 1}"#).doc()).unwrap(), shards());
        shards[2].tags.push("eu".into());
        let sample = [1, 2, 7, 7, 7, 7, 7, 7].map(|value| Key::of(ValueBuf::new(value).value()));
        let (min, max) = (json(r#"{"k": 0}"#), json(r#"{"k": 10}"#));
        let zone =
            ZoneRecord { id: ObjectId::new(), ns: Namespace::new("d", "c"), min, max, tag: "eu".into() };
        let zones = Zones::new([&zone], &pattern).unwrap();
        let layout = deal(&pattern, sample_cuts(sample.into(), 4), &zones, &shards).unwrap();
        assert_eq!(owners(layout), [0, 2, 2, 1]);
    }
}

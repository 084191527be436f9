//! A collection's zones, as ranges of its key.

use super::records::ZoneRecord;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern, KeyRange};
use crate::core::wire::Doc;

/// The range and the name of each zone, in key order and without overlaps.
#[derive(Default)]
pub struct Zones(Vec<(KeyRange, String)>);

impl Zones {
    pub fn new<'a>(records: impl IntoIterator<Item = &'a ZoneRecord>, pattern: &KeyPattern) -> Result<Zones> {
        let parse =
            |zone: &ZoneRecord| Ok((range(zone.min.doc(), zone.max.doc(), pattern)?, zone.tag.clone()));
        let mut zones: Vec<(KeyRange, String)> = records.into_iter().map(parse).collect::<Result<_>>()?;
        zones.sort_by(|a, b| a.0.min.cmp(&b.0.min));
        if let Some(pair) = zones.windows(2).find(|pair| pair[0].0.max > pair[1].0.min) {
            let show = |(range, tag): &(KeyRange, String)| {
                format!(
                    "{tag} from {:?} to {:?}",
                    pattern.bound_doc(&range.min),
                    pattern.bound_doc(&range.max)
                )
            };
            return Err(Error::new(
                Code(178, "RangeOverlapConflict"),
                format!("the zones {} and {} overlap; remove or narrow one", show(&pair[0]), show(&pair[1])),
            ));
        }
        Ok(Zones(zones))
    }

    pub fn all(&self) -> &[(KeyRange, String)] {
        &self.0
    }

    pub fn of(&self, key: &Key) -> Option<&str> {
        let (range, tag) = self.0[..self.0.partition_point(|(range, _)| range.min <= *key)].last()?;
        range.contains(key).then_some(tag)
    }

    /// A number that two keys share exactly if no zone's bound lies between them.
    pub fn span_of(&self, key: &Key) -> usize {
        2 * self.0.partition_point(|(range, _)| range.min <= *key) - usize::from(self.of(key).is_some())
    }

    /// The bounds of zones that lie strictly inside a range, in order.
    pub fn cuts_in(&self, range: &KeyRange) -> Vec<Key> {
        let near = self.0[self.0.partition_point(|(zone, _)| zone.max <= range.min)..].iter();
        let bounds =
            near.take_while(|(zone, _)| zone.min < range.max).flat_map(|(zone, _)| [&zone.min, &zone.max]);
        let mut cuts: Vec<Key> =
            bounds.filter(|&key| range.min < *key && *key < range.max).cloned().collect();
        cuts.dedup();
        cuts
    }
}

/// A zone's bounds may give only the first fields of the key.
pub fn range(min: Doc, max: Doc, pattern: &KeyPattern) -> Result<KeyRange> {
    let key = |bound: Doc| {
        let names = pattern.fields().iter().map(|field| field.path.as_bytes()).take(bound.iter().count());
        let is_prefix = !bound.is_empty() && bound.iter().map(|field| field.name).eq(names);
        let code = if is_prefix { Code::INVALID_OPTIONS } else { Code::SHARD_KEY_NOT_FOUND };
        let wrong = |cause: String| Error::new(code, format!("{bound:?} can't bound a zone: {cause}"));
        if !is_prefix {
            return Err(wrong(format!("give the first fields of the shard key {:?}", pattern.doc())));
        }
        pattern.parse_prefix(bound).map_err(|error| wrong(error.to_string()))
    };
    let range = KeyRange { min: key(min)?, max: key(max)? };
    if range.min >= range.max {
        return Err(Error::new(Code::FAILED_TO_PARSE, format!("min {min:?} must be less than max {max:?}")));
    }
    Ok(range)
}

/// The zone, with bounds that give every field of the key.
pub fn completed(zone: &ZoneRecord, pattern: &KeyPattern) -> Result<ZoneRecord> {
    let KeyRange { min, max } = range(zone.min.doc(), zone.max.doc(), pattern)?;
    Ok(ZoneRecord { min: pattern.bound_doc(&min), max: pattern.bound_doc(&max), ..zone.clone() })
}

pub fn not_found(zone: &str) -> Error {
    Error::new(
        Code(177, "ZoneNotFound"),
        format!("no shard is in the zone {zone:?}; run addShardToZone first"),
    )
}

//! Finds the stages that each shard can run whole, because all that they bring together has one shard key.

use super::compose::Composer;
use super::fields::Roots;
use super::lookup::Lookup;
use super::stage::{failure, field_path, filter, is_per_document, name, spec};
use crate::core::error::Result;
use crate::core::routing::{Collection, Location, Namespace, ShardId, ShardSet};
use crate::core::wire::{DocBuf, List, Value};

/// The one whole number that hashes differently as a double and as a decimal.
const TWO_TO_63: f64 = 9_223_372_036_854_775_808.0;
pub const HASHES_APART: &str = "equal values of a hashed shard key can be on different shards if they are documents or have \
                                fractions, so start the pipeline with {$skip: 0} to have the proxy merge them";

/// Where a stage's input documents have the fields of their shard key.
type KeyPaths = Vec<String>;

/// The start of a pipeline, which the shards run as it is.
#[derive(Default)]
pub struct Whole {
    pub count: usize,
    /// The expression by which its output is sorted, if it is.
    pub order: Option<DocBuf>,
}

impl<'t> Composer<'_, '_, 't> {
    /// Finds that start for a collection that is read on several shards. It may add a stage that fails on a key for
    /// which the result would be wrong.
    pub fn whole(
        &mut self,
        collection: &'t Collection,
        shards: &ShardSet,
        stages: &mut Vec<DocBuf>,
    ) -> Result<Whole> {
        let (mut whole, is_hashed) = (Whole::default(), collection.pattern.is_hashed());
        if !self.is_simple() || (is_hashed && !self.may_fail()) {
            return Ok(whole);
        }
        let (mut key, mut first, mut is_sorted, mut joins) = (Some(paths_of(collection)), None, false, false);
        for (at, stage) in stages.iter().enumerate() {
            let Some(paths) = key else { break };
            key = key_after(stage, &paths);
            match name(stage) {
                "$group" if key.is_some() => is_sorted = false,
                "$setWindowFields" if let Some(order) = partition_by(stage, &paths) => {
                    (whole.order, key) = (Some(order), None);
                }
                // The added stage could fail in mid-cursor, so with a hash the user must have asked for this.
                "$lookup"
                    if !is_sorted && self.joins_in_place(stage, collection, &paths, shards, is_hashed)? =>
                {
                    joins = true
                }
                "$sort" => {
                    is_sorted = true;
                    continue;
                }
                _ if is_per_document(stage) => continue,
                _ => break,
            }
            whole.count = at + 1;
            first.get_or_insert((at, paths));
        }
        let hashed = collection.pattern.fields().iter().position(|field| field.hashed);
        if let (Some((at, paths)), Some(hashed)) = (first, hashed) {
            stages.insert(at, hashing_alike(&paths[hashed], joins));
            (whole.count, self.takes_chance) = (whole.count + 1, true);
            self.divides_by_zero |= joins;
        }
        Ok(whole)
    }

    /// How many of the stages can run on the one shard that has all their input.
    pub fn count_on(
        &mut self,
        shard: ShardId,
        source: Option<&'t Collection>,
        stages: &[DocBuf],
    ) -> Result<usize> {
        let (mut key, shards) =
            (source.filter(|_| self.is_simple()).map(paths_of), [shard].into_iter().collect());
        for (at, stage) in stages.iter().enumerate() {
            let is_in_place = match source.zip(key.as_ref()) {
                Some((source, paths)) => self.joins_in_place(stage, source, paths, &shards, false)?,
                None => false,
            };
            if !is_in_place && !self.has_all_for(shard, std::slice::from_ref(stage))? {
                return Ok(at);
            }
            key = key.and_then(|paths| key_after(stage, &paths));
        }
        Ok(stages.len())
    }

    /// Whether a stage joins from key to key with a collection that is placed like `own`. Each match then has the key of
    /// a document that the shard owns, and so is no orphan.
    fn joins_in_place(
        &mut self,
        stage: &DocBuf,
        own: &Collection,
        key: &[String],
        shards: &ShardSet,
        needs_group: bool,
    ) -> Result<bool> {
        let Some(lookup) = Lookup::of(stage) else { return Ok(false) };
        let Some(other) = self.sharded(lookup.from)? else { return Ok(false) };
        let is_beside = own.is_colocated_with(other) || (!needs_group && own.is_placed_like(other));
        let mut sources = lookup.sources_of(&other.pattern).into_iter().zip(key);
        let is_by_key = sources.all(|(sources, path)| sources.contains(&path.as_str()));
        Ok(is_beside && is_by_key && self.runs_in_place(&lookup.stages, other, shards)?)
    }

    /// Whether a join's stages need only the shard that owns the key of their input. If so, the plan reads there.
    pub fn runs_in_place(
        &mut self,
        stages: &[DocBuf],
        source: &Collection,
        shards: &ShardSet,
    ) -> Result<bool> {
        let mut key = Some(paths_of(source));
        for stage in stages {
            let is_in_place = match &key {
                Some(paths) => self.nested(|own| own.joins_in_place(stage, source, paths, shards, false))?,
                None => false,
            };
            if !is_in_place
                && (!self.read_by(std::slice::from_ref(stage))?.is_empty() || Self::is_local_source(stage))
            {
                return Ok(false);
            }
            key = key.and_then(|paths| key_after(stage, &paths));
        }
        self.planner.wait_if_blocked(source, |_| true);
        self.planner.reads_on(source, shards);
        Ok(true)
    }

    pub fn sharded(&mut self, name: &str) -> Result<Option<&'t Collection>> {
        Ok(match self.planner.locate(&Namespace::new(self.planner.command.database, name))? {
            Location::Sharded(collection) => Some(&**collection).filter(|own| !own.record.unsplittable),
            Location::Whole(_) => None,
        })
    }
}

fn paths_of(collection: &Collection) -> KeyPaths {
    collection.pattern.fields().iter().map(|field| field.path.clone()).collect()
}

/// Where the key is after a stage, if each of its documents still has one.
fn key_after(stage: &DocBuf, key: &[String]) -> Option<KeyPaths> {
    if name(stage) == "$group" {
        let names = names_in(spec(stage).get("_id")?, key)?;
        return Some(
            names
                .into_iter()
                .map(|name| name.map_or("_id".to_owned(), |name| format!("_id.{name}")))
                .collect(),
        );
    }
    let is_kept = filter(stage).is_some()
        || matches!(name(stage), "$skip" | "$limit")
        || Roots::of(key.iter().map(String::as_str)).survive(stage);
    is_kept.then(|| key.to_vec())
}

/// For each field of the key, the name under which an expression gives it, or `None` if that is the whole expression.
fn names_in<'e>(expression: Value<'e>, key: &[String]) -> Option<Vec<Option<&'e str>>> {
    let name_of = |path: &String| match expression.as_doc() {
        Some(parts) => {
            let part = parts.iter().find(|part| field_path(part.value) == Some(path))?;
            str::from_utf8(part.name).ok().filter(|name| !name.starts_with('$')).map(Some)
        }
        None => (field_path(expression) == Some(path)).then_some(None),
    };
    key.iter().map(name_of).collect()
}

/// The order of a `$setWindowFields`'s output, if each of its partitions has one key.
fn partition_by(stage: &DocBuf, key: &[String]) -> Option<DocBuf> {
    let by = spec(stage).get("partitionBy")?;
    names_in(by, key)?;
    let paths: Option<Vec<_>> =
        by.as_doc().map_or(vec![by], |parts| parts.values().collect()).into_iter().map(field_path).collect();
    let writing = raw! { "$set" => spec(stage).doc("output")? };
    Roots::of(paths?).survive(&writing).then(|| raw! { "$ifNull" => list![by, Value::NULL] })
}

/// A stage that fails on a value that has an equal with another hash. A double truncates where a decimal rounds, also
/// within a document. Within one collection that takes a decimal, but a join may find the decimal in the other.
fn hashing_alike(path: &str, joins: bool) -> DocBuf {
    let (types, value): (List, _) =
        (list!["decimal", "object", joins.then_some("double")], format!("${path}"));
    let is_odd_number = list![
        raw! { "$ne" => list![&value, raw! { "$floor" => &value }] },
        raw! { "$eq" => list![&value, TWO_TO_63] }
    ];
    let is_document = list![
        raw! { "$gte" => list![&value, raw! { "$literal" => raw! {} }] },
        raw! { "$lt" => list![&value, list![]] }
    ];
    let is_odd = raw! { "$cond" => list![raw! { "$isNumber" => &value }, raw! { "$or" => is_odd_number }, raw! { "$and" => is_document }] };
    // An operator that can fail with a text would cost a `$lookup` mongod's quicker engine.
    let test = match joins {
        true => raw! { "$divide" => list![1, raw! { "$cond" => list![is_odd, 0, 1] }] },
        false => {
            raw! { "$cond" => list![is_odd, failure(&format!("{HASHES_APART}; this is a "), &value), true] }
        }
    };
    // The first clause spares nearly every document the expression.
    let is_plain = raw! { path => raw! { "$not" => raw! { "$type" => &types } } };
    raw! { "$match" => raw! { "$or" => list![is_plain, raw! { "$expr" => test }] } }
}

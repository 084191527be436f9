//! Deals the sampled documents out to shards as the balancer would, and routes the sampled traffic over them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;

use super::facts::{Facts, Operation};
use crate::cluster::traffic::evidence::Trend;
use crate::cluster::traffic::samples::{Kind, weight_of};
use crate::cluster::traffic::shape::equalities;
use crate::core::key::{Key, KeyPattern, KeySet, hash};
use crate::core::wire::{Doc, DocBuf, Value};
use crate::insight::sampling::histogram::{value_at, values_of};

/// Fewer samples than this give no figure.
const SAMPLES_MIN: usize = 20;

/// How a key would spread data and traffic. A spread lists the shards' shares, the largest first. A figure
/// without samples is `None` or empty.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Forecast {
    pub bytes_spread: Vec<f64>,
    pub writes_spread: Vec<f64>,
    pub single_shard_reads: Option<f64>,
    pub single_shard_writes: Option<f64>,
    /// The share of all statements that the busiest shard takes part in.
    pub busiest_shard: Option<f64>,
    /// The share of the transactions whose writes to this collection stay on one shard, and so commit fastest.
    pub single_shard_transactions: Option<f64>,
    /// The share of the writes that take the first match of several shards, as the workers of a queue do.
    pub scattered_claims: Option<f64>,
    /// The share of the writes that, in an ordered batch, must wait for one on another shard.
    pub ordered_hops: Option<f64>,
}

/// Where each run of keys starts, and its shard.
struct Layout(Vec<(Key, usize)>);

/// Finds a document like those that a statement was for.
struct Likeness<'a> {
    facts: &'a Facts,
    /// The known documents, by path and then by the hash of their value at that path.
    indexes: HashMap<String, HashMap<i64, Vec<Doc<'a>>>>,
}

impl Forecast {
    pub fn new(facts: &Facts, pattern: &KeyPattern, shards: usize) -> Forecast {
        let mut sizes: BTreeMap<Key, f64> = BTreeMap::new();
        for (key, document) in facts
            .documents
            .iter()
            .filter_map(|document| Some((pattern.key_of(document.doc()).ok()?, document)))
        {
            *sizes.entry(key).or_default() += document.bytes().len() as f64;
        }
        if sizes.is_empty() {
            return Forecast::default();
        }
        let (layout, mut likeness) =
            (Layout::deal(&sizes, shards), Likeness { facts, indexes: HashMap::new() });
        let [mut bytes, mut writes, mut busy] = [(); 3].map(|()| vec![0.0; shards]);
        sizes.iter().for_each(|(key, size)| bytes[layout.owner(key)] += size);
        let trends: Vec<_> = pattern
            .fields()
            .iter()
            .map(|field| if field.hashed { Trend::None } else { facts.trend_of(&field.path) })
            .collect();
        // `single` holds, for reads and for writes, the weight that goes to one shard and the total weight.
        let (mut single, mut transactions) = ([(0.0, 0.0); 2], HashMap::<i64, BTreeSet<usize>>::new());
        let (mut counts, mut claims, mut ordered) = ([0; 2], 0.0, Vec::new());
        for (turn, operation) in facts.operations.iter().enumerate() {
            let (sample, document) = (&operation.sample, likeness.find(operation, pattern, turn));
            let key = if sample.kind == Kind::Insert {
                next_key(pattern, document, &trends)
            } else {
                pattern.key_of(document).ok()
            };
            let Some(home) = key.map(|key| layout.owner(&key)) else { continue };
            let reached = if sample.kind == Kind::Insert {
                BTreeSet::from([home])
            } else {
                let other =
                    |at: usize| if at == 0 { document } else { likeness.any(turn * 7919 + at * 104_729) };
                let filter = sample.shape.filled(&|path, at| value_at(other(at), path));
                layout.reach(&KeySet::of_filter(
                    filter.doc(),
                    pattern,
                    sample.shape.is_collated().map_or(facts.is_simple, |is| !is),
                ))
            };
            reached.iter().for_each(|shard| busy[*shard] += sample.weight);
            let (on_one, all) = &mut single[usize::from(sample.kind != Kind::Read)];
            (*on_one, *all) = (*on_one + sample.weight * f64::from(reached.len() <= 1), *all + sample.weight);
            if sample.kind != Kind::Read {
                writes[home] += sample.weight;
            }
            counts[usize::from(sample.kind != Kind::Read)] += 1;
            claims += sample.weight * f64::from(sample.shape.is_claim() && reached.len() > 1);
            ordered.extend(sample.shape.is("ordered").then_some((sample, home)));
            // A document that is gone could have been anywhere.
            if let Some(id) =
                sample.transaction.filter(|_| sample.id.is_none() || operation.document.is_some())
            {
                transactions.entry(id).or_default().extend(if sample.shape.is("multi") {
                    reached
                } else {
                    [home].into()
                });
            }
        }
        let share = |part: f64, of: usize| (counts[of] >= SAMPLES_MIN).then(|| part / single[of].1);
        let [single_shard_reads, single_shard_writes] = [0, 1].map(|of| share(single[of].0, of));
        // The samples of one batch have one time.
        let pairs = ordered.windows(2).filter(|pair| pair[0].0.at == pair[1].0.at);
        let hops =
            pairs.clone().filter(|pair| pair[0].1 != pair[1].1).count() as f64 / pairs.count().max(1) as f64;
        let all = single[0].1 + single[1].1;
        let together = transactions.values().filter(|shards| shards.len() <= 1).count();
        Forecast {
            bytes_spread: shares(bytes),
            writes_spread: if counts[1] >= SAMPLES_MIN { shares(writes) } else { Vec::new() },
            single_shard_reads,
            single_shard_writes,
            scattered_claims: share(claims, 1),
            ordered_hops: share(hops * weight_of(ordered.iter().map(|(sample, _)| *sample)), 1),
            busiest_shard: (all > 0.0).then(|| busy.into_iter().fold(0.0, f64::max) / all),
            single_shard_transactions: (transactions.len() >= SAMPLES_MIN)
                .then(|| together as f64 / transactions.len() as f64),
        }
    }
}

/// The key of the next document like this one. A field that rises will be beyond all present values.
fn next_key(pattern: &KeyPattern, document: Doc, trends: &[Trend]) -> Option<Key> {
    let values = values_of(pattern, document).zip(trends).map(|(value, trend)| match trend {
        Trend::Rises => Value::MAX_KEY,
        Trend::Falls => Value::MIN_KEY,
        _ => value,
    });
    pattern.key_from_values(&Vec::from_iter(values)).ok()
}

fn shares(mut amounts: Vec<f64>) -> Vec<f64> {
    let total: f64 = amounts.iter().sum();
    amounts.sort_by(|a, b| b.total_cmp(a));
    amounts.into_iter().filter(|_| total > 0.0).map(|amount| amount / total).collect()
}

impl Layout {
    /// A value that fills a shard gets one to itself. The rest go to the others in equal runs.
    fn deal(sizes: &BTreeMap<Key, f64>, shards: usize) -> Layout {
        let (mut largest, mut rest) = (Vec::from_iter(sizes), sizes.values().sum::<f64>());
        largest.sort_by(|a, b| b.1.total_cmp(a.1));
        let mut alone = BTreeMap::new();
        for (key, size) in largest.into_iter().take(shards - 1) {
            if *size >= rest / (shards - alone.len()) as f64 {
                alone.insert(key, alone.len());
                rest -= size;
            }
        }
        let (mut runs, mut dealt, open) = (Vec::<(Key, usize)>::new(), 0.0, shards - alone.len());
        for (key, size) in sizes {
            let shard = alone.get(key).copied().unwrap_or_else(|| {
                dealt += size;
                alone.len() + (((dealt - size / 2.0) / rest * open as f64) as usize).min(open - 1)
            });
            runs.extend(runs.last().is_none_or(|(_, last)| *last != shard).then(|| (key.clone(), shard)));
        }
        Layout(runs)
    }

    fn run_at(&self, key: &Key) -> usize {
        self.0[1..].partition_point(|(start, _)| start <= key)
    }

    fn owner(&self, key: &Key) -> usize {
        self.0[self.run_at(key)].1
    }

    fn reach(&self, keys: &KeySet) -> BTreeSet<usize> {
        let runs = keys.intervals().iter().flat_map(|interval| {
            let first = self.run_at(&interval.low);
            [&self.0[first]]
                .into_iter()
                .chain(self.0[first + 1..].iter().take_while(|(start, _)| interval.reaches(start)))
        });
        runs.map(|(_, shard)| *shard).collect()
    }
}

impl<'a> Likeness<'a> {
    /// Statements for the same values get documents with the same values, so that a hot one stays hot.
    fn find(&mut self, operation: &'a Operation, pattern: &KeyPattern, turn: usize) -> Doc<'a> {
        let sample = &operation.sample;
        if let Some(document) = &operation.document {
            return document.doc();
        }
        let known: Vec<_> = equalities(sample.shape.filter())
            .into_iter()
            .map(|(path, _)| path)
            .zip(&sample.digests)
            .collect();
        let Some(&(path, &digest)) =
            known.iter().find(|(path, _)| *path == pattern.fields()[0].path).or(known.first())
        else {
            return self.any(sample.id.as_ref().map_or(turn, |id| hash(id.value()) as usize));
        };
        let facts = self.facts;
        let index = self.indexes.entry(path.to_owned()).or_insert_with(|| {
            let mut index: HashMap<_, Vec<_>> = HashMap::new();
            let named = facts.operations.iter().filter_map(|operation| operation.document.as_ref());
            for document in facts.documents.iter().chain(named).map(DocBuf::doc) {
                index.entry(hash(value_at(document, path))).or_default().push(document);
            }
            index
        });
        // A filter with several equalities means particular documents, so the same values pick the same one.
        let pick = if known.len() > 1 {
            sample.digests.iter().fold(0, |all, own| all ^ own) as usize
        } else {
            turn.wrapping_mul(7919)
        };
        index.get(&digest).map(|alike| alike[pick % alike.len()]).unwrap_or_else(|| self.any(digest as usize))
    }

    fn any(&self, number: usize) -> Doc<'a> {
        self.facts.documents[number % self.facts.documents.len()].doc()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::wire::ValueBuf;

    #[test]
    fn a_huge_value_gets_a_shard_and_the_rest_are_even() {
        let key = |value: i32| Key::of(ValueBuf::new(value).value());
        let sizes: BTreeMap<_, _> =
            (0..=100).map(|value| (key(value), if value == 10 { 100.0 } else { 1.0 })).collect();
        let (layout, mut bytes) = (Layout::deal(&sizes, 3), vec![0.0; 3]);
        sizes.iter().for_each(|(key, size)| bytes[layout.owner(key)] += size);
        assert_eq!(shares(bytes), [0.5, 0.25, 0.25]);
        assert_eq!(Layout::deal(&BTreeMap::from([(key(1), 1.0)]), 3).0.len(), 1);
    }
}

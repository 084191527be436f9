//! What samples show: whether keys rise, and which keys and shards have the load. No I/O.

use std::collections::BTreeMap;

use super::samples::{Kind, Sample, weight_of};
use crate::core::key::Key;
use crate::core::routing::{Collection, ShardId};

/// Fewer values say nothing of a trend.
pub const TREND_VALUES_MIN: usize = 30;
const TREND_VALUES_MAX: usize = 300;
/// Two batches that differ show a change, but not that it goes on.
const TREND_TIMES_MIN: usize = 3;
/// The share of pairs that must agree on a direction. Random values give 0.5, and by chance no more than 0.7
/// with `TREND_VALUES_MIN` values.
pub const CONCORDANCE_MIN: f64 = 0.85;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Trend {
    Rises,
    Falls,
    None,
    Unknown,
}

/// The load of statements that went to one shard, by key.
pub struct Load<'a> {
    pub keys: BTreeMap<&'a Key, f64>,
    pub total: f64,
    /// The effective sample size, from [`worth`].
    pub worth: f64,
}

impl Trend {
    /// Compares each value with all that have a later time. `values` must be in the order of time.
    pub fn of<T: Ord, V: Ord>(values: &[(T, V)]) -> Trend {
        let thinned = thinned(values);
        let (mut up, mut down, mut pairs) = (0.0, 0.0, 0.0);
        for (at, (time, value)) in thinned.iter().enumerate() {
            for (_, later) in thinned[at + 1..].iter().filter(|(other, _)| other != time) {
                (up, down, pairs) =
                    (up + f64::from(later > value), down + f64::from(later < value), pairs + 1.0);
            }
        }
        match up / (up + down) {
            _ if !Trend::can_show_in(values) => Trend::Unknown,
            // A value that hardly ever changes is a frequent one, and that is another fault.
            _ if up + down < pairs * 0.6 => Trend::None,
            share if share >= CONCORDANCE_MIN => Trend::Rises,
            share if share <= 1.0 - CONCORDANCE_MIN => Trend::Falls,
            _ => Trend::None,
        }
    }

    /// Whether there are enough values, from enough times.
    pub fn can_show_in<T: Ord, V>(values: &[(T, V)]) -> bool {
        let thinned = thinned(values);
        let batches = Vec::from_iter(thinned.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len));
        // The largest batch counts once, or a few values that lie beside it would pass for a trend.
        let count = thinned.len() + 1 - batches.iter().max().unwrap_or(&1);
        count >= TREND_VALUES_MIN && batches.len() >= TREND_TIMES_MIN
    }

    /// The trend of the samples' keys. The samples must come oldest first.
    pub fn of_keys<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Trend {
        Trend::of(&Vec::from_iter(
            samples.into_iter().filter_map(|sample| Some((sample.at, sample.key.as_ref()?))),
        ))
    }

    pub fn of_inserts(samples: &[Sample]) -> Trend {
        Trend::of_keys(samples.iter().filter(|sample| sample.kind == Kind::Insert))
    }

    /// Whether new documents all come at one end of the keys.
    pub fn is_steady(self) -> bool {
        matches!(self, Trend::Rises | Trend::Falls)
    }
}

impl<'a> Load<'a> {
    pub fn of(samples: impl IntoIterator<Item = &'a Sample>) -> Self {
        let keyed: Vec<_> = samples.into_iter().filter(|sample| sample.key.is_some()).collect();
        let mut keys = BTreeMap::new();
        for (key, weight) in keyed.iter().filter_map(|sample| Some((sample.key.as_ref()?, sample.weight))) {
            *keys.entry(key).or_default() += weight;
        }
        Load { keys, total: weight_of(keyed.iter().copied()), worth: worth(keyed) }
    }

    /// The key with the most load, and its share of the total.
    pub fn hottest_key(&self) -> Option<(&'a Key, f64)> {
        self.keys.iter().map(|(key, weight)| (*key, weight / self.total)).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Each shard's share of the load, by who owns the sampled keys now.
    pub fn by_shard(&self, collection: &Collection) -> BTreeMap<ShardId, f64> {
        let mut shares = BTreeMap::new();
        for (key, weight) in &self.keys {
            *shares.entry(collection.chunks.owner(key)).or_default() += weight / self.total;
        }
        shares
    }

    /// The shortest run of neighbouring keys with this share of the load: its first key, last key and share.
    pub fn densest(&self, share: f64) -> Option<(&'a Key, &'a Key, f64)> {
        let keys: Vec<_> = self.keys.iter().collect();
        let (mut start, mut sum, mut best) = (0, 0.0, None);
        for end in 0..keys.len() {
            sum += keys[end].1 / self.total;
            while start < end && sum - keys[start].1 / self.total >= share {
                (sum, start) = (sum - keys[start].1 / self.total, start + 1);
            }
            if sum >= share && best.is_none_or(|(first, last, _)| end - start < last - first) {
                best = Some((start, end, sum));
            }
        }
        best.map(|(first, last, sum)| (*keys[first].0, *keys[last].0, sum))
    }

    /// By how much chance alone may raise a share of about this size: three standard errors.
    pub fn noise(&self, share: f64) -> f64 {
        3.0 * (share * (1.0 - share) / self.worth.max(1.0)).sqrt()
    }
}

fn thinned<T>(values: &[T]) -> Vec<&T> {
    values.iter().step_by(values.len().div_ceil(TREND_VALUES_MAX).max(1)).collect()
}

/// The effective sample size: how many samples of equal weight would be as informative as these.
pub fn worth<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> f64 {
    let (sum, squares) = samples
        .into_iter()
        .fold((0.0, 0.0), |(sum, squares), one| (sum + one.weight, squares + one.weight.powi(2)));
    if squares > 0.0 { sum * sum / squares } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn trend(count: i32, mut value: impl FnMut(i32) -> i32) -> Trend {
        Trend::of(&Vec::from_iter((0..count).map(|at| (at, value(at)))))
    }

    #[test]
    fn a_trend_survives_jitter_and_chance_makes_none() {
        let mut random = SmallRng::seed_from_u64(1);
        assert_eq!(trend(2000, |at| at + random.random_range(0..100)), Trend::Rises);
        assert_eq!(trend(100, |at| -at / 10), Trend::Falls);
        assert_eq!(trend(100, |at| i32::from(at > 95)), Trend::None);
        assert_eq!(trend(10, |at| at), Trend::Unknown);
        assert!((0..2000).all(|_| trend(30, |_| random.random()) == Trend::None));
    }

    #[test]
    fn one_sorted_batch_is_no_trend() {
        assert_eq!(Trend::of(&Vec::from_iter((0..100).map(|at| (0, at)))), Trend::Unknown);
    }

    #[test]
    fn it_takes_three_batches_to_make_a_trend() {
        let batches = |count| Trend::of(&Vec::from_iter((0..count * 50).map(|value| (value / 50, value))));
        assert_eq!([0, 2, 3].map(batches), [Trend::Unknown, Trend::Unknown, Trend::Rises]);
    }

    #[test]
    fn a_batch_and_a_few_values_beside_it_are_no_trend() {
        let with_later = |count| {
            let batch = (0..150).map(|value| (0, value));
            Trend::of(&Vec::from_iter(batch.chain((1..=count).map(|at| (at, -at)))))
        };
        assert_eq!((with_later(15), with_later(40)), (Trend::Unknown, Trend::Falls));
    }
}

//! Which document an operation goes for.

use rand::Rng;
use rand_distr::{Distribution, Zipf};
use serde::Deserialize;

/// YCSB's.
const SKEW: f64 = 0.99;
/// A prime above any count of documents, so that multiplying by it shuffles them.
const SCATTER: u128 = (1 << 61) - 1;

#[derive(Clone, Copy, Debug, Default, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Keys {
    #[default]
    Uniform,
    /// A few of the loaded documents get most, and they lie all over the range
    Zipfian,
    /// The newest get most
    Latest,
    /// One after another
    Rising,
}

impl Keys {
    /// For the operation with this `turn`, among documents of which the first `loaded` were there from the start.
    pub fn pick(self, random: &mut impl Rng, turn: u64, loaded: i64, stored: i64) -> i64 {
        let mut rank =
            |count: i64| Zipf::new(count as f64, SKEW).map_or(0, |zipf| zipf.sample(random) as i64 - 1);
        match self {
            Keys::Zipfian => ((rank(loaded) as u128 + 1) * SCATTER % loaded as u128) as i64,
            Keys::Latest => stored - 1 - rank(stored),
            Keys::Uniform => random.random_range(0..stored),
            Keys::Rising => (turn % stored as u64) as i64,
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;

    fn counts(keys: Keys) -> Vec<u32> {
        let (mut random, mut counts) = (SmallRng::seed_from_u64(1), vec![0; 1200]);
        (0..120_000).for_each(|turn| counts[keys.pick(&mut random, turn, 1000, 1200) as usize] += 1);
        counts
    }

    #[test]
    fn each_distribution_has_its_shape() {
        assert!(counts(Keys::Rising).iter().all(|&count| count == 100));
        assert!(counts(Keys::Uniform).iter().all(|count| (50..150).contains(count)));
        let (latest, mut zipfian) = (counts(Keys::Latest), counts(Keys::Zipfian));
        assert!(latest[1199] > 14_000 && latest[1198] > 7000 && latest[0] < 40, "{:?}", &latest[1198..]);
        assert!(zipfian[..1000].iter().all(|&count| count > 0) && zipfian[0] < 1000);
        zipfian.sort_unstable();
        assert!((1.8..2.2).contains(&(f64::from(zipfian[1199]) / f64::from(zipfian[1198]))));
    }
}

//! Rates one candidate shard key.

use serde::Serialize;

use super::constraints;
use super::facts::Facts;
use super::forecast::Forecast;
use crate::cluster::traffic::evidence::Trend;
use crate::cluster::traffic::percent;
use crate::core::key::KeyPattern;
use crate::core::shell;
use crate::insight::sampling::histogram::{KeyHistogram, MISSING_MAX};

/// With fewer of the reads or writes on one shard, more shards bring little.
const SINGLE_SHARD_MIN: f64 = 0.5;
const SINGLE_SHARD_GOOD: f64 = 0.75;
/// A shard is overloaded if it gets more than this multiple of its fair share.
const OVERLOAD: f64 = 1.6;

/// The shares of the writes from which scattered claims, and waits within ordered batches, are faults.
const CLAIMS_MAX: f64 = 0.1;
const HOPS_MAX: f64 = 0.25;

/// The verdicts are ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Good,
    Fair,
    Poor,
    /// `shardCollection` would fail.
    Impossible,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rating {
    /// The key pattern, in mongosh's syntax.
    pub key: String,
    #[serde(rename = "pattern", serialize_with = "as_document")]
    pub pattern: KeyPattern,
    pub is_present: bool,
    pub verdict: Verdict,
    /// Whether the key's first field rises or falls with time, before any hashing.
    trend: Trend,
    #[serde(flatten)]
    #[serde(rename = "census")]
    histogram: KeyHistogram,
    #[serde(flatten)]
    forecast: Forecast,
    pub faults: Vec<String>,
    pub refusals: Vec<String>,
    /// What a unique `_id` costs under the key.
    ids: Option<String>,
    /// Orders keys of one verdict: mostly the share of the work that the busiest shard has.
    #[serde(skip)]
    pub cost: f64,
}

impl Rating {
    pub fn new(facts: &Facts, pattern: KeyPattern, shards: usize) -> Rating {
        let (histogram, forecast) = (
            KeyHistogram::of(&pattern, &facts.documents, facts.size.documents),
            Forecast::new(facts, &pattern, shards),
        );
        let trend = facts.trend_of(&pattern.fields()[0].path);
        let mut faults =
            faults(&histogram, &forecast, Some(trend).filter(|_| !pattern.fields()[0].hashed), shards);
        faults.extend(constraints::costs(facts, &pattern).into_iter().map(|cost| (Verdict::Fair, cost)));
        let (refusals, ids) = (constraints::refusals(facts, &pattern), constraints::of_ids(facts, &pattern));
        let verdicts = faults.iter().map(|(verdict, _)| *verdict);
        let verdict =
            verdicts.chain(refusals.first().map(|_| Verdict::Impossible)).max().unwrap_or(Verdict::Good);
        let fullest = forecast.bytes_spread.first().copied().unwrap_or(1.0);
        let scattered =
            [forecast.single_shard_reads, forecast.single_shard_writes, forecast.single_shard_transactions]
                .map(|single| 1.0 - single.unwrap_or(1.0));
        // Among equal keys, this favors one whose queries and transactions don't scatter, one that needs no new
        // index, and a short one.
        let burden = 0.1 * scattered.iter().sum::<f64>()
            + 0.01 * f64::from(!facts.has_index_for(&pattern))
            + 0.02 * pattern.fields().len() as f64;
        Rating {
            key: shell::pattern(&pattern),
            is_present: facts.present.as_ref() == Some(&pattern),
            cost: forecast.busiest_shard.unwrap_or(0.0).max(fullest) + burden,
            pattern,
            verdict,
            trend,
            histogram,
            forecast,
            faults: faults.into_iter().map(|(_, text)| text).collect(),
            refusals,
            ids,
        }
    }
}

/// The faults of a key, each with its verdict. `trend` is `None` if the key's first field is hashed.
fn faults(
    histogram: &KeyHistogram,
    forecast: &Forecast,
    trend: Option<Trend>,
    shards: usize,
) -> Vec<(Verdict, String)> {
    let mut faults = Vec::new();
    if histogram.arrays > 0.0 {
        faults.push((
            Verdict::Impossible,
            "Some documents have an array there, and a key is one value.".to_owned(),
        ));
    }
    if histogram.missing >= MISSING_MAX {
        faults.push((
            Verdict::Poor,
            format!("{} of the documents lack it, and would pile up under null.", percent(histogram.missing)),
        ));
    }
    if histogram.has_too_few_values(shards) {
        faults.push((
            Verdict::Poor,
            format!("It has only {} values, so there can be no more chunks than that.", histogram.values),
        ));
    } else if let Some(huge) = histogram.huge_value(shards) {
        faults.push((
            Verdict::Poor,
            format!("{} has {} of the documents, and can never be split.", huge.value, percent(huge.share)),
        ));
    }
    match (trend.filter(|trend| trend.is_steady()), forecast.writes_spread.first()) {
        (Some(trend), _) => {
            let way = if trend == Trend::Rises { "rises" } else { "falls" };
            faults
                .push((Verdict::Poor, format!("It {way} with time, so every insert would go to one shard.")));
        }
        (_, Some(&most)) if most * shards as f64 > OVERLOAD && most > 0.1 => {
            faults.push((Verdict::Fair, format!("One shard would get {} of the writes.", percent(most))));
        }
        _ => {}
    }
    for (what, single) in [("reads", forecast.single_shard_reads), ("writes", forecast.single_shard_writes)] {
        if let Some(single) = single.filter(|single| *single < SINGLE_SHARD_GOOD) {
            let verdict = if single < SINGLE_SHARD_MIN { Verdict::Poor } else { Verdict::Fair };
            faults.push((
                verdict,
                format!("{} of the {what} would go to several shards.", percent(1.0 - single)),
            ));
        }
    }
    if let Some(single) = forecast.single_shard_transactions.filter(|single| *single < SINGLE_SHARD_GOOD) {
        let share = percent(1.0 - single);
        faults.push((
            Verdict::Fair,
            format!("{share} of the transactions would write on several shards, and so commit more slowly."),
        ));
    }
    if let Some(claims) = forecast.scattered_claims.filter(|claims| *claims >= CLAIMS_MAX) {
        let cost = "take the first match of all shards, as in a queue, so they would go one at a time";
        faults.push((Verdict::Poor, format!("{} of the writes {cost}.", percent(claims))));
    }
    if let Some(hops) = forecast.ordered_hops.filter(|hops| *hops >= HOPS_MAX) {
        let cost = "would wait for another shard within an ordered batch; ordered: false spares them that";
        faults.push((Verdict::Fair, format!("{} of the writes {cost}.", percent(hops))));
    }
    faults
}

fn as_document<S: serde::Serializer>(pattern: &KeyPattern, serializer: S) -> Result<S::Ok, S::Error> {
    pattern.doc().to_buf().serialize(serializer)
}

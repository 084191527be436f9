//! Faults that show in the traffic.

use bson::oid::ObjectId;

use super::{Examined, Finding};
use crate::cluster::traffic::evidence::{CONCORDANCE_MIN, Load, TREND_VALUES_MIN, Trend, worth};
use crate::cluster::traffic::percent;
use crate::cluster::traffic::samples::{Kind, Sample, Traffic, by_shape, weight_of};
use crate::core::shell;
use crate::core::wire::kind;

pub const SAMPLES_MIN: f64 = 100.0;
/// Below this many statements a second, no shard is overloaded, however they are spread.
const RATE_MIN: f64 = 2.0;
/// A shard is hot if it gets more than this multiple of its fair share.
const HOT: f64 = 1.5;
const HOT_SHARE_MIN: f64 = 0.1;
const SCATTER_MAX: f64 = 0.5;
const RECENT_MS: i64 = 24 * 3600 * 1000;

pub fn check(examined: &Examined, traffic: &Traffic) -> Vec<Finding> {
    let rising = rising_key(examined, traffic);
    let others: Vec<_> = traffic.samples.iter().filter(|sample| sample.kind != Kind::Insert).collect();
    let of_all = || heat(examined, traffic, &Vec::from_iter(&traffic.samples), "statements");
    // An import mustn't hide what the application does, and a rising key explains the inserts' heat.
    let heat = rising
        .is_none()
        .then(of_all)
        .flatten()
        .or_else(|| heat(examined, traffic, &others, "reads, updates and deletes"));
    rising.into_iter().chain(heat).chain(scatter(examined, &others)).collect()
}

fn rising_key(examined: &Examined, traffic: &Traffic) -> Option<Finding> {
    let trend = Some(Trend::of_inserts(&traffic.samples)).filter(|trend| trend.is_steady());
    let trend = trend.or_else(|| refers_to_newest(examined, traffic).then_some(Trend::Rises))?;
    let inserts: Vec<_> = traffic
        .samples
        .iter()
        .filter(|sample| sample.kind == Kind::Insert)
        .filter_map(|sample| sample.key.as_ref())
        .collect();
    let (first, last, way) =
        (inserts.first()?, inserts.last()?, if trend == Trend::Rises { "rises" } else { "falls" });
    let shard = examined.table.shard_name(examined.collection.chunks.owner(last));
    Some(examined.finding(
        "rising-key",
        format!("The key {} {way} with time, so one shard takes all inserts.", examined.key()),
        format!(
            "{} sampled inserts went from {} to {}, which is on {shard}.",
            inserts.len(),
            examined.show(first),
            examined.show(last)
        ),
        format!(
            "No move can help. Reshard by a hash, or by a key that starts with another field. {}",
            examined.advise()
        ),
    ))
}

/// Whether nearly all inserts have a recent ObjectId as their key, and go to the last chunk. Such a key refers to other
/// documents, of which the newest get all the inserts, so it rises even if the samples show no order.
fn refers_to_newest(examined: &Examined, traffic: &Traffic) -> bool {
    let (inserts, chunks) =
        (traffic.samples.iter().filter(|sample| sample.kind == Kind::Insert), &examined.collection.chunks);
    let is_newest = |sample: &&Sample| {
        let Some(key) = sample.key.as_ref().filter(|key| chunks.containing(key).range.is_last()) else {
            return false;
        };
        let id = key
            .values()
            .next()
            .filter(|id| id.kind == kind::OBJECT_ID)
            .and_then(|id| id.bytes.try_into().ok());
        id.is_some_and(|id| {
            sample.at.timestamp_millis() - ObjectId::from_bytes(id).timestamp().timestamp_millis() < RECENT_MS
        })
    };
    let count = inserts.clone().count();
    chunks.owners().len() > 1
        && count >= TREND_VALUES_MIN
        && inserts.filter(is_newest).count() as f64 >= CONCORDANCE_MIN * count as f64
}

fn heat(examined: &Examined, traffic: &Traffic, samples: &[&Sample], what: &str) -> Option<Finding> {
    let (load, all) = (Load::of(samples.iter().copied()), weight_of(samples.iter().copied()));
    let rate = traffic.rate(samples.iter().copied());
    let limit = (HOT / examined.shards as f64).max(HOT_SHARE_MIN);
    // Where most statements scatter, the few others decide nothing.
    if load.worth < SAMPLES_MIN || rate < RATE_MIN || load.total < all / 3.0 {
        return None;
    }
    let (shard, share) = load.by_shard(examined.collection).into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let (key, key_share) = load.hottest_key()?;
    let name = |shard| examined.table.shard_name(shard);
    let among = format!("of the {what} that name a key ({:.0} a second)", rate * load.total / all);
    if key_share - load.noise(key_share) / 2.0 >= limit * 2.0 / 3.0 {
        let is_exact = samples.iter().any(|sample| sample.is_exact && sample.key.as_ref() == Some(key));
        let value =
            if is_exact { examined.show(key) } else { format!("The keys from {}", examined.show(key)) };
        return Some(examined.finding(
            "hot-value",
            "One value of the key has much of the load, and no split can divide it.",
            format!("{value}, on {}, has {} {among}.", name(examined.collection.chunks.owner(key)), percent(key_share)),
            format!("No move can help. If many documents share it, add a field to the key; if it is one document, cache it or split it up. {}", examined.advise()),
        ));
    }
    if share - load.noise(share) / 2.0 < limit {
        return None;
    }
    let own = samples.iter().copied().filter(|sample| {
        sample.key.as_ref().is_some_and(|key| examined.collection.chunks.owner(key) == shard)
    });
    let (first, last, part) = Load::of(own).densest(0.8)?;
    let cure = match examined.collection.record.balance_by_load {
        true => "Balancing by load is on; if this lasts, config.changelog says what stops it.".to_owned(),
        false => format!(
            "Let the balancer spread it: `shardgate balancer --by-load {}`",
            shell::argument(examined.collection.namespace().as_str())
        ),
    };
    let range = format!(
        "the keys from {} to {} have {}",
        examined.show(first),
        examined.show(last),
        percent(part * share)
    );
    Some(examined.finding(
        "hot-range",
        format!("A range of keys keeps {} much busier than the other shards.", name(shard)),
        format!("{} has {} {among}; {range}.", name(shard), percent(share)),
        cure,
    ))
}

fn scatter(examined: &Examined, samples: &[&Sample]) -> Option<Finding> {
    let (scattered, all) =
        (samples.iter().copied().filter(|sample| sample.shards > 1), weight_of(samples.iter().copied()));
    let share = weight_of(scattered.clone()) / all;
    if worth(samples.iter().copied()) < SAMPLES_MIN || share < SCATTER_MAX {
        return None;
    }
    let shapes: Vec<_> = by_shape(scattered)
        .iter()
        .take(3)
        .map(|own| format!("`{}` ({})", own.shape.text(), percent(own.weight / all)))
        .collect();
    Some(examined.finding(
        "scatter",
        format!("Most queries don't name the key {}, so each shard works on each of them.", examined.key()),
        format!(
            "{} of the reads, updates and deletes went to several shards, above all {}.",
            percent(share),
            shapes.join(", ")
        ),
        format!("Add the key to those filters, or reshard by a field that they have. {}", examined.advise()),
    ))
}

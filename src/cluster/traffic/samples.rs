//! The samples of a collection's traffic, as proxies store them and read them back together.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::DateTime;
use smallvec::SmallVec;

use super::shape::Shape;
pub use super::statement::Kind;
use crate::cluster::catalog::{Catalog, TRAFFIC_KEPT};
use crate::core::command::CommandId;
use crate::core::error::Result;
use crate::core::key::Key;
use crate::core::routing::records::FORMAT;
use crate::core::routing::{Collection, Namespace, OWN_DATABASE};
use crate::core::wire::{Doc, DocBuf, List, Value, ValueBuf};

const SAMPLES_READ_MAX: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Sample {
    pub shape: Shape,
    pub kind: Kind,
    pub at: DateTime,
    /// How many statements this sample stands for.
    pub weight: f64,
    /// The statement's lowest key, if all its keys were on one shard. An unsharded collection's key is `_id`.
    pub key: Option<Key>,
    /// Whether `key` is the only key that the statement can match.
    pub is_exact: bool,
    /// How many shards the statement went to.
    pub shards: usize,
    pub id: Option<ValueBuf>,
    /// For a statement without an `_id`, the hashes of the values in its first equality conditions.
    pub digests: SmallVec<[i64; 2]>,
    pub transaction: Option<i64>,
}

/// What one proxy saw of one collection.
pub struct Period {
    pub namespace: Namespace,
    pub from: DateTime,
    pub until: DateTime,
    pub collection: Option<Arc<Collection>>,
    pub samples: Vec<Sample>,
}

/// Which samples to read: all from the last `least`, and older ones until there are `samples`, but none older
/// than `most`.
#[derive(Clone, Copy)]
pub struct Window {
    pub least: Duration,
    pub most: Duration,
    pub samples: usize,
    /// Whether to include samples from when the collection had another shard key. Their `key` is `None`.
    pub under_any_key: bool,
}

/// One collection's samples from all proxies.
#[derive(Default)]
pub struct Traffic {
    /// The samples, oldest first.
    pub samples: Vec<Sample>,
    /// The time from the start of the first period to the end of the last.
    pub seconds: f64,
}

/// The statements of one shape.
pub struct Share<'a> {
    pub shape: &'a Shape,
    pub weight: f64,
    /// The mean number of shards that each statement went to.
    pub shards: f64,
}

impl Window {
    /// A short window, which shows the current load.
    pub const PRESENT: Window = Window {
        least: Duration::from_secs(30),
        most: Duration::from_secs(600),
        samples: 600,
        under_any_key: false,
    };
    /// A long window, which shows what an application does in general.
    pub const USUAL: Window =
        Window { least: Duration::ZERO, most: TRAFFIC_KEPT, samples: 50_000, under_any_key: true };
}

impl Period {
    /// Builds the record to store. The samples' fields have short names, since there are many samples.
    pub(super) fn to_record(&self) -> DocBuf {
        let (mut numbers, mut shapes) = (HashMap::new(), List::new());
        let mut samples = List::new();
        for sample in &self.samples {
            let number = *numbers.entry((&sample.shape, sample.weight.to_bits())).or_insert_with(|| {
                shapes.push(raw! { "shape" => &sample.shape.0, "weight" => sample.weight });
                shapes.len() as i32 - 1
            });
            // The key is stored as bytes, since the catalog would refuse some values that a client can send.
            let key = sample
                .key
                .as_ref()
                .filter(|_| self.collection.is_some())
                .map(|key| key.values().collect::<List>().into_doc());
            let digests: Vec<u8> = sample.digests.iter().flat_map(|digest| digest.to_le_bytes()).collect();
            let id = sample.id.as_ref().map(|id| raw! { "" => id });
            samples.push(raw! {
                "s" => number, "t" => (sample.at.timestamp_millis() - self.from.timestamp_millis()) as i32,
                "k" => key.as_ref().map(|key| &key.bytes()[..]), "r" => (key.is_some() && !sample.is_exact).then_some(true),
                "n" => (sample.shards > 1).then_some(sample.shards as i32), "i" => id.as_ref().map(|id| &id.bytes()[..]),
                "d" => Some(&digests[..]).filter(|digests| !digests.is_empty()), "x" => sample.transaction,
            });
        }
        let record = self.collection.as_ref().map(|collection| &collection.record);
        raw! {
            "format" => FORMAT, "ns" => self.namespace.as_str(), "from" => self.from, "at" => self.until,
            "uuid" => record.map(|record| record.uuid), "key" => record.map(|record| &record.key),
            "statements" => self.samples.iter().map(|sample| sample.weight).sum::<f64>(), "shapes" => shapes, "samples" => samples,
        }
    }
}

impl Traffic {
    /// Reads a collection's samples from the catalog. `collection` is `None` if it isn't sharded.
    pub async fn read(
        catalog: &Catalog,
        namespace: &Namespace,
        collection: Option<&Collection>,
        window: Window,
    ) -> Result<Traffic> {
        let since = |age| raw! { "$gt" => ago(age) };
        let filter = raw! { "ns" => namespace.as_str(), "at" => since(window.most), "format" => raw! { "$lte" => FORMAT } };
        let size = raw! { "batchSize" => 32 };
        let find = raw! { "find" => "traffic", "filter" => filter, "sort" => raw! { "at" => -1 }, "batchSize" => 32 };
        let mut cursor = catalog.backend().open(OWN_DATABASE, find).await?;
        let (mut samples, mut span) = (Vec::new(), None);
        'reading: while let Some(batch) = cursor.next(size.doc()).await? {
            for record in batch.iter().map(DocBuf::doc) {
                let (from, until) = (millis(record, "from"), millis(record, "at"));
                let is_older = until < ago(window.least).timestamp_millis();
                if (is_older && samples.len() >= window.samples) || samples.len() >= SAMPLES_READ_MAX {
                    break 'reading;
                }
                let key = record.get("uuid").and_then(Value::as_uuid).zip(record.doc("key"));
                let has_key = key == collection.map(|own| (own.record.uuid, own.record.key.doc()));
                if has_key || window.under_any_key {
                    samples.extend(samples_in(record, has_key));
                    span =
                        Some(span.map_or((from, until), |(first, last): (i64, i64)| (first.min(from), last)));
                }
            }
        }
        samples.sort_by_key(|sample| sample.at);
        Ok(Traffic { samples, seconds: span.map_or(0.0, |(from, until)| (until - from) as f64 / 1e3) })
    }

    /// The number of statements per second that these samples stand for.
    pub fn rate<'a>(&self, samples: impl IntoIterator<Item = &'a Sample>) -> f64 {
        weight_of(samples) / self.seconds.max(1.0)
    }
}

/// The collections with traffic in this time, the busiest first.
pub async fn busiest(catalog: &Catalog, within: Duration) -> Result<Vec<Namespace>> {
    let pipeline = list![
        raw! { "$match" => raw! { "at" => raw! { "$gt" => ago(within) } } },
        raw! { "$group" => raw! { "_id" => "$ns", "statements" => raw! { "$sum" => "$statements" } } },
        raw! { "$sort" => raw! { "statements" => -1 } },
    ];
    let command = raw! { "aggregate" => "traffic", "pipeline" => pipeline, "cursor" => raw! {} };
    let rows = catalog.backend().read(OWN_DATABASE, command).await?;
    Ok(rows.iter().filter_map(|row| Namespace::parse(row.doc().str("_id")?).ok()).collect())
}

pub fn weight_of<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> f64 {
    samples.into_iter().fold(0.0, |sum, sample| sum + sample.weight)
}

/// Groups the samples by shape, the most frequent shape first.
pub fn by_shape<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Vec<Share<'a>> {
    let mut sums: HashMap<&Shape, (f64, f64)> = HashMap::new();
    for sample in samples {
        let (weight, shards) = sums.entry(&sample.shape).or_default();
        (*weight, *shards) = (*weight + sample.weight, *shards + sample.weight * sample.shards as f64);
    }
    let mut shares: Vec<_> = sums
        .into_iter()
        .map(|(shape, (weight, shards))| Share { shape, weight, shards: shards / weight })
        .collect();
    shares
        .sort_by(|a, b| b.weight.total_cmp(&a.weight).then_with(|| a.shape.0.bytes().cmp(b.shape.0.bytes())));
    shares
}

pub fn ago(age: Duration) -> DateTime {
    DateTime::from_millis(DateTime::now().timestamp_millis() - age.as_millis() as i64)
}

fn samples_in(record: Doc, has_key: bool) -> Vec<Sample> {
    let shape = |entry: Doc| Some((Shape(entry.doc("shape")?.to_buf()), entry.get("weight")?.as_f64()?));
    let shapes: Vec<_> = record.array("shapes").docs().map(shape).collect();
    let (from, is_sharded) = (millis(record, "from"), record.has("key"));
    let sample = |stored: Doc| {
        let bytes = |name| Some(stored.get(name)?.as_binary()?.1);
        let (shape, weight) = shapes.get(usize::try_from(stored.int("s")?).ok()?)?.clone()?;
        let id = bytes("i").and_then(Doc::at).and_then(|id| id.get(""));
        let key = if is_sharded {
            bytes("k").and_then(Doc::at).map(|key| key.values().collect())
        } else {
            id.map(Key::of)
        };
        let key = key.filter(|_| has_key);
        Some(Sample {
            kind: Kind::of(CommandId::of(shape.operation()))?,
            shape,
            at: DateTime::from_millis(from + stored.int("t")?),
            weight,
            is_exact: key.is_some() && !stored.has("r"),
            key,
            shards: stored.int("n").unwrap_or(1) as usize,
            id: id.map(Value::to_buf),
            digests: bytes("d")
                .unwrap_or_default()
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(i64::from_le_bytes)
                .collect(),
            transaction: stored.int("x"),
        })
    };
    record.array("samples").docs().filter_map(sample).collect()
}

fn millis(record: Doc, name: &str) -> i64 {
    record.get(name).and_then(|date| date.as_millis()).unwrap_or(0)
}

#[cfg(test)]
impl Sample {
    /// A sample of a statement on one key, at the millisecond `at`.
    pub fn of_key(kind: Kind, key: i32, at: usize) -> Sample {
        Sample {
            shape: Shape(raw! { "op" => if kind == Kind::Insert { "insert" } else { "find" } }),
            kind,
            at: DateTime::from_millis(at as i64),
            weight: 1.0,
            key: Some(Key::of(ValueBuf::new(key).value())),
            is_exact: true,
            shards: 1,
            id: None,
            digests: SmallVec::new(),
            transaction: None,
        }
    }
}

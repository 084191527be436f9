//! `analyzeShardKey`. The values are counted by a pipeline, routed like any client's.

use futures_util::future::BoxFuture;

use super::Router;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{KeyIndex, Listed, Size, indexes, simple_collation, size_of};
use crate::cluster::session::Caller;
use crate::core::command::{Command, mistyped};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::key::KeyPattern;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, List, Message};

const SAMPLE_DEFAULT: i64 = 10_000_000;
const COMMON_VALUES: i32 = 5;
/// How many index entries are read to tell whether the index is in the order of insertion.
const ORDER_SAMPLE: i32 = 200_000;
const CORRELATION_MIN: f64 = 0.7;

impl Router {
    pub(super) fn analyze_key<'a>(&'a self, caller: &'a Caller<'a>) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            let (namespace, pattern) = parse(caller.command)?;
            let (shard, total) = largest_part(&self.cluster, &namespace).await?;
            let backend = self.cluster.backend(shard)?;
            let existing = indexes(&backend, &namespace).await?;
            let Some(index) = supporting_index(&existing, &namespace, &pattern) else {
                let cure = format!(
                    "create an index that starts with {:?}, with simple collation, and not sparse or partial",
                    pattern.doc()
                );
                return Err(Error::new(
                    Code::ILLEGAL_OPERATION,
                    format!("{namespace} has no index to analyse the key by; {cure}"),
                ));
            };
            let sample =
                sample_size(caller.command.body, total.documents)?.filter(|&size| size < total.documents);
            let found = self.count_values(caller, &namespace, &pattern, sample).await?;
            let totals = found.doc().array("totals").docs().next().unwrap_or(Doc::EMPTY);
            if totals.flag("arrays") {
                let cause =
                    format!("{:?} holds arrays in {namespace}, and a shard key is one value", pattern.doc());
                return Err(Error::new(Code::BAD_VALUE, cause));
            }
            let sampled = totals.int("documents").unwrap_or(0);
            let is_unique = existing.iter().map(DocBuf::doc).any(|index| {
                let names = index.doc("key").unwrap_or(Doc::EMPTY).iter().map(|field| field.name);
                (index.flag("unique") || index.str("name") == Some("_id_"))
                    && names.eq(pattern.doc().iter().map(|field| field.name))
            });
            let characteristics = raw! {
                "numDocsTotal" => if sample.is_some() { total.documents } else { sampled },
                "avgDocSizeBytes" => total.share(1).bytes, "numDocsSampled" => sampled, "isUnique" => is_unique,
                "numDistinctValues" => totals.int("values").unwrap_or(0),
                "mostCommonValues" => found.doc().array("common").docs().map(|row| common_value(row, &pattern)).collect::<List>(),
                "monotonicity" => monotonicity(&self.cluster, shard, &namespace, &pattern, &index).await?,
            };
            Ok(raw! { "keyCharacteristics" => characteristics, "ok" => 1.0 })
        })
    }

    async fn count_values(
        &self,
        caller: &Caller<'_>,
        namespace: &Namespace,
        pattern: &KeyPattern,
        sample: Option<i64>,
    ) -> Result<DocBuf> {
        let values = pattern.fields().iter().map(
            |field| raw! { "$ifNull" => list![format!("${}", field.path), crate::core::wire::Value::NULL] },
        );
        let is_array = raw! { "$anyElementTrue" => list![raw! { "$map" => raw! { "input" => "$_id", "in" => raw! { "$isArray" => "$$this" } } }] };
        let totals = raw! {
            "_id" => 0, "values" => raw! { "$sum" => 1 }, "documents" => raw! { "$sum" => "$n" }, "arrays" => raw! { "$max" => is_array },
        };
        let common = list![raw! { "$sort" => raw! { "n" => -1 } }, raw! { "$limit" => COMMON_VALUES }];
        let mut pipeline: List =
            sample.map(|size| raw! { "$sample" => raw! { "size" => size } }).into_iter().collect();
        pipeline.push(raw! { "$group" => raw! { "_id" => raw! { "$concatArrays" => list![values.collect::<List>()] }, "n" => raw! { "$sum" => 1 } } });
        pipeline.push(
            raw! { "$facet" => raw! { "totals" => list![raw! { "$group" => totals }], "common" => common } },
        );
        let body = raw! {
            "aggregate" => namespace.collection(), "pipeline" => pipeline, "cursor" => raw! {}, "allowDiskUse" => true,
            "collation" => simple_collation(), "$db" => namespace.database(), "$readPreference" => caller.command.read_preference,
        };
        let message = Message { body, sequences: Vec::new() };
        let command = Command::parse(&message)?;
        let reply =
            succeeded(self.outside_transaction(&Caller { command: &command, ..caller.elevated() }).await?)?;
        Ok(reply.doc().cursor_batch().docs().next().unwrap_or(Doc::EMPTY).to_buf())
    }
}

fn parse(command: &Command) -> Result<(Namespace, KeyPattern)> {
    if command.database != "admin" {
        return Err(Error::new(
            Code::UNAUTHORIZED,
            "analyzeShardKey may only be run against the admin database",
        ));
    }
    if command.body.has("keyCharacteristics") && !command.body.flag("keyCharacteristics") {
        return Err(Error::unsupported(
            "analyzeShardKey samples no queries, and gives only keyCharacteristics; leave that on",
        ));
    }
    let namespace = Namespace::parse(command.subject.as_str().ok_or_else(|| mistyped(command.name))?)?;
    let pattern = KeyPattern::parse(command.body.doc("key").ok_or_else(|| mistyped("key"))?);
    Ok((namespace, pattern.map_err(|error| Error::new(Code::BAD_VALUE, error.to_string()))?))
}

fn sample_size(body: Doc, documents: i64) -> Result<Option<i64>> {
    match (body.get("sampleSize").map(|size| size.as_int()), body.get("sampleRate").map(|rate| rate.as_f64()))
    {
        (None, None) => Ok(Some(SAMPLE_DEFAULT)),
        (Some(Some(size @ 1..)), None) => Ok(Some(size)),
        (None, Some(Some(rate))) if rate > 0.0 && rate <= 1.0 => {
            Ok(Some((documents as f64 * rate).ceil() as i64))
        }
        _ => Err(Error::new(
            Code::INVALID_OPTIONS,
            "give either a sampleSize above 0, or a sampleRate above 0 and up to 1",
        )),
    }
}

/// The shard with the most documents, and the size of the whole.
async fn largest_part(cluster: &Cluster, namespace: &Namespace) -> Result<(ShardId, Size)> {
    let (table, mut parts) = (cluster.table(), Vec::new());
    let primary = table.primary(namespace.database());
    if Listed::read(&*cluster.backend(primary)?, namespace)
        .await?
        .map(|listed| listed.uuid())
        .transpose()?
        .is_none()
    {
        return Err(Error::new(Code::NAMESPACE_NOT_FOUND, format!("{namespace} does not exist")));
    }
    match table.collection(namespace) {
        None => parts.push((primary, size_of(&*cluster.backend(primary)?, namespace).await?)),
        Some(collection) => {
            for shard in collection.chunks.owners().iter() {
                parts.push((
                    shard,
                    crate::cluster::jobs::owned_and_orphans(cluster, collection, shard).await?.0,
                ));
            }
        }
    }
    match parts.iter().max_by_key(|(_, size)| size.documents).filter(|(_, size)| size.documents > 0) {
        Some((shard, _)) => Ok((*shard, parts.iter().map(|(_, size)| *size).sum())),
        None => Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("{namespace} is empty, so there is nothing to analyse"),
        )),
    }
}

/// A ranged index on the same fields serves a hashed key too.
fn supporting_index(existing: &[DocBuf], namespace: &Namespace, pattern: &KeyPattern) -> Option<KeyIndex> {
    let mut ranged = Builder::new();
    pattern.fields().iter().for_each(|field| _ = ranged.put(&field.path, 1));
    let ranged = KeyPattern::parse(ranged.finish().doc()).ok()?;
    KeyIndex::among(existing, namespace, pattern).or_else(|| KeyIndex::among(existing, namespace, &ranged))
}

fn common_value(row: Doc, pattern: &KeyPattern) -> DocBuf {
    let mut value = Builder::new();
    pattern
        .fields()
        .iter()
        .zip(row.array("_id").values())
        .for_each(|(field, part)| _ = value.put(&field.path, part));
    raw! { "value" => value.finish(), "frequency" => row.int("n") }
}

/// Correlates the order of the index with that of the records, which is the order of insertion until
/// chunks have moved.
async fn monotonicity(
    cluster: &Cluster,
    shard: ShardId,
    namespace: &Namespace,
    pattern: &KeyPattern,
    index: &KeyIndex,
) -> Result<DocBuf> {
    if pattern.fields()[0].hashed {
        return Ok(raw! { "type" => "not monotonic" });
    }
    let find = raw! {
        "find" => namespace.collection(), "hint" => index.name(), "projection" => pattern.projection(), "showRecordId" => true,
        "limit" => ORDER_SAMPLE, "collation" => simple_collation(),
    };
    let entries = cluster.backend(shard)?.read(namespace.database(), find).await?;
    let records: Vec<f64> =
        entries.iter().filter_map(|entry| entry.doc().get("$recordId")?.as_f64()).collect();
    let key = |entry: &DocBuf| pattern.key_of(entry.doc()).ok();
    // Equal keys are in the order of their records, whatever the key does.
    if records.is_empty() || entries.first().map(key) == entries.last().map(key) {
        return Ok(raw! { "type" => if records.is_empty() { "unknown" } else { "not monotonic" } });
    }
    let coefficient = correlation_with_position(&records);
    let kind = if coefficient.abs() >= CORRELATION_MIN { "monotonic" } else { "not monotonic" };
    Ok(raw! { "recordIdCorrelationCoefficient" => coefficient, "type" => kind })
}

fn correlation_with_position(values: &[f64]) -> f64 {
    let count = values.len() as f64;
    let (mean_position, mean) = ((count - 1.0) / 2.0, values.iter().sum::<f64>() / count);
    let pairs =
        values.iter().enumerate().map(|(position, value)| (position as f64 - mean_position, value - mean));
    let (both, positions, spread) =
        pairs.fold((0.0, 0.0, 0.0), |sums, (x, y)| (sums.0 + x * y, sums.1 + x * x, sums.2 + y * y));
    both / (positions * spread).sqrt()
}

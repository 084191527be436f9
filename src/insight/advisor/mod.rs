//! `adviseShardKey`: proposes shard keys for a collection, or rates given ones. It changes nothing.
//!
//! [`facts`] reads samples of the data and the traffic; the rest only computes.

mod candidates;
mod constraints;
mod database;
mod facts;
mod forecast;
mod links;
mod rating;

pub use database::advise_database;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::cluster::context::Cluster;
use crate::cluster::traffic::samples::{Kind, by_shape, weight_of};
use crate::core::error::{Error, Result};
use crate::core::key::KeyPattern;
use crate::core::routing::{Namespace, Table};
use crate::core::shell;
use crate::core::wire::DocBuf;
use facts::Facts;
use rating::{Rating, Verdict};

const PROPOSALS: usize = 3;
const SHAPES_SHOWN: usize = 5;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Advice {
    ns: Namespace,
    shards: i64,
    documents: i64,
    bytes: i64,
    sampled_documents: i64,
    sampled_reads: i64,
    sampled_writes: i64,
    shapes: Vec<ShapeShare>,
    /// Where the evidence is thin.
    doubts: Vec<String>,
    /// The rated keys, the best first.
    keys: Vec<Rating>,
    conclusion: String,
    /// The mongosh commands that carry out the conclusion.
    commands: Vec<String>,
    ok: f64,
}

#[derive(Serialize)]
struct ShapeShare {
    shape: String,
    share: f64,
}

/// Rates `keys`, or proposes some if there are none. It uses the traffic of the last `span`.
pub async fn advise(
    cluster: &Arc<Cluster>,
    table: &Table,
    namespace: &Namespace,
    keys: Vec<KeyPattern>,
    shards: usize,
    span: Duration,
) -> Result<DocBuf> {
    let facts = Facts::gather(cluster, table, namespace, span).await?;
    let advice = tokio::task::spawn_blocking(move || Advice::new(&facts, keys, shards))
        .await
        .map_err(Error::internal)?;
    Ok(bson::serialize_to_raw_document_buf(&advice)?.into())
}

impl Advice {
    fn new(facts: &Facts, given: Vec<KeyPattern>, shards: usize) -> Advice {
        let shown = if given.is_empty() { PROPOSALS } else { given.len() };
        let keys = rated(facts, if given.is_empty() { candidates::propose(facts) } else { given }, shards);
        let keys: Vec<_> = (0..)
            .zip(keys)
            .filter(|(place, key)| *place < shown || key.is_present)
            .map(|(_, key)| key)
            .collect();
        let (conclusion, commands) = conclude(facts, &keys);
        let samples = || facts.operations.iter().map(|operation| &operation.sample);
        let (reads, total) =
            (samples().filter(|sample| sample.kind == Kind::Read).count(), weight_of(samples()));
        let shapes = by_shape(samples()).into_iter().take(SHAPES_SHOWN);
        Advice {
            ns: facts.namespace.clone(),
            shards: shards as i64,
            documents: facts.size.documents,
            bytes: facts.size.bytes,
            sampled_documents: facts.documents.len() as i64,
            sampled_reads: reads as i64,
            sampled_writes: (samples().count() - reads) as i64,
            shapes: shapes
                .map(|own| ShapeShare { shape: own.shape.text(), share: own.weight / total })
                .collect(),
            doubts: facts.doubts(),
            keys,
            conclusion,
            commands,
            ok: 1.0,
        }
    }
}

/// The best first.
fn rated(facts: &Facts, patterns: Vec<KeyPattern>, shards: usize) -> Vec<Rating> {
    let mut keys = Vec::from_iter(patterns.into_iter().map(|pattern| Rating::new(facts, pattern, shards)));
    keys.sort_by(|a, b| a.verdict.cmp(&b.verdict).then(a.cost.total_cmp(&b.cost)));
    keys
}

/// The key to have, of those that are rated. Resharding is too much work for a small gain.
fn choose(keys: &[Rating]) -> Option<&Rating> {
    let best = keys.first().filter(|best| best.verdict < Verdict::Poor)?;
    keys.iter()
        .find(|key| key.is_present && key.verdict == best.verdict && key.cost <= best.cost * 1.2)
        .or(Some(best))
}

fn conclude(facts: &Facts, keys: &[Rating]) -> (String, Vec<String>) {
    let Some(best) = choose(keys) else {
        let cure =
            "rate others with --key, or add a field to the documents that the frequent queries can name";
        return (format!("None of these keys would serve well; {cure}."), Vec::new());
    };
    if best.is_present {
        return (format!("Keep the present key, {}.", best.key), Vec::new());
    }
    let first = if best.refusals.is_empty() { "" } else { ", once you have dealt with what it would refuse" };
    (format!("Choose {}{first}.", best.key), commands(facts, best, None))
}

/// The mongosh commands that give a collection a key, and have it join the group of `with`.
fn commands(facts: &Facts, rating: &Rating, with: Option<&Namespace>) -> Vec<String> {
    let (name, key) = (shell::string(facts.namespace.as_str()), &rating.key);
    let (options, on_sharding) = if facts.is_simple {
        ("", "")
    } else {
        (r#", {collation: {locale: "simple"}}"#, r#", false, {collation: {locale: "simple"}}"#)
    };
    let index = format!("{}.createIndex({key}{options})", shell::through_proxy(&facts.namespace));
    let joining = |command: &str, with: &Namespace| {
        let key = if rating.is_present { String::new() } else { format!(" key: {key},") };
        let is_collated = !facts.is_simple && command == "shardCollection";
        let collation = if is_collated { r#" collation: {locale: "simple"},"# } else { "" };
        let with = shell::string(with.as_str());
        format!("db.adminCommand({{{command}: {name},{key}{collation} colocateWith: {with}}})")
    };
    let (needs_index, last) = match (&facts.present, with) {
        (Some(_), None) if rating.is_present => return Vec::new(),
        (Some(_), Some(with)) => {
            (false, joining(if rating.is_present { "setColocation" } else { "reshardCollection" }, with))
        }
        (None, Some(with)) => (true, joining("shardCollection", with)),
        (None, None) => (true, format!("sh.shardCollection({name}, {key}{on_sharding})")),
        (Some(present), None) if rating.pattern.fields().starts_with(present.fields()) => {
            (true, format!("db.adminCommand({{refineCollectionShardKey: {name}, key: {key}}})"))
        }
        (Some(_), None) => (false, format!("sh.reshardCollection({name}, {key})")),
    };
    (needs_index && !facts.has_index_for(&rating.pattern))
        .then_some(index)
        .into_iter()
        .chain([last])
        .collect()
}

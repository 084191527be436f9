//! `adviseShardKey`: proposes shard keys for a collection, or rates given ones. It changes nothing.
//!
//! [`facts`] reads samples of the data and the traffic; the rest only computes.

mod candidates;
mod constraints;
mod facts;
mod forecast;
mod rating;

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
        let patterns = if given.is_empty() { candidates::propose(facts) } else { given };
        let mut keys: Vec<_> =
            patterns.into_iter().map(|pattern| Rating::new(facts, pattern, shards)).collect();
        keys.sort_by(|a, b| a.verdict.cmp(&b.verdict).then(a.cost.total_cmp(&b.cost)));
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

fn conclude(facts: &Facts, keys: &[Rating]) -> (String, Vec<String>) {
    let Some(best) = keys.first().filter(|best| best.verdict < Verdict::Poor) else {
        let cure =
            "rate others with --key, or add a field to the documents that the frequent queries can name";
        return (format!("None of these keys would serve well; {cure}."), Vec::new());
    };
    // Resharding is too much work for a small gain.
    if let Some(present) =
        keys.iter().find(|key| key.is_present && key.verdict == best.verdict && key.cost <= best.cost * 1.2)
    {
        return (format!("Keep the present key, {}.", present.key), Vec::new());
    }
    let (name, key) = (shell::string(facts.namespace.as_str()), &best.key);
    let (options, on_sharding) = if facts.is_simple {
        ("", "")
    } else {
        (r#", {collation: {locale: "simple"}}"#, r#", false, {collation: {locale: "simple"}}"#)
    };
    let index = format!("{}.createIndex({key}{options})", shell::through_proxy(&facts.namespace));
    let index = (!facts.has_index_for(&best.pattern)).then_some(index);
    let commands = match &facts.present {
        None => {
            index.into_iter().chain([format!("sh.shardCollection({name}, {key}{on_sharding})")]).collect()
        }
        Some(present) if best.pattern.fields().starts_with(present.fields()) => index
            .into_iter()
            .chain([format!("db.adminCommand({{refineCollectionShardKey: {name}, key: {key}}})")])
            .collect(),
        Some(_) => vec![format!("sh.reshardCollection({name}, {key})")],
    };
    let first = if best.refusals.is_empty() { "" } else { ", once you have dealt with what it would refuse" };
    (format!("Choose {key}{first}."), commands)
}

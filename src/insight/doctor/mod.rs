//! `diagnoseCluster`: names what is wrong with a live cluster's shards, keys, load and balancing. It changes nothing.

mod balancing;
mod data;
mod direct;
mod health;
mod leases;
mod load;
mod members;
mod old_layouts;
mod restored;
mod shards;
mod speed;
mod transactions;

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde::Serialize;

pub use health::{Health, Unfit};
pub use transactions::older_proxies;

use crate::cluster::context::Cluster;
use crate::cluster::traffic::samples::{Traffic, Window};
use crate::core::error::Result;
use crate::core::key::Key;
use crate::core::routing::{Collection, Namespace, Table};
use crate::core::shell;
use crate::insight::check::finding::Report;
use crate::insight::outage::unless_catalog_is_down;
use crate::insight::sampling::documents::Source;
use crate::insight::saved;

const COLLECTIONS_AT_ONCE: usize = 4;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
    /// What couldn't be judged, and why.
    pub unchecked: Vec<String>,
    pub shards: i64,
    pub collections: i64,
    pub sampled_statements: i64,
}

#[derive(Clone, Serialize)]
pub struct Finding {
    /// One of the names in `docs/choosing-a-key.md`.
    pub kind: &'static str,
    pub ns: Option<Namespace>,
    pub problem: String,
    pub evidence: String,
    pub cure: String,
}

/// One sharded collection.
struct Examined<'a> {
    table: &'a Table,
    collection: &'a Collection,
    /// The number of shards that aren't draining.
    shards: usize,
}

pub async fn diagnose(cluster: &Arc<Cluster>) -> Result<Diagnosis> {
    let health = Box::pin(Health::check(cluster)).await;
    let data = examine_data(cluster, &health).await;
    conclude(&cluster.table(), health, data)
}

/// The costly part of a diagnosis, which reads the catalog and samples documents.
pub async fn examine_data(cluster: &Arc<Cluster>, health: &Health) -> Result<Diagnosis> {
    match &health.catalog_problem {
        Some(problem) => Err(problem.clone()),
        None => unless_catalog_is_down(cluster, examine_all(cluster, &health.unfit)).await,
    }
}

/// Joins the two parts. Without the second, no lack of findings may pass for an all-clear.
pub fn conclude(table: &Table, health: Health, data: Result<Diagnosis>) -> Result<Diagnosis> {
    let mut all = match data {
        Err(error) if !health.findings.is_empty() => Diagnosis {
            unchecked: vec![format!("the collections and the balancer: {error}")],
            ..Diagnosis::default()
        },
        data => data?,
    };
    all.findings = [health.findings, all.findings].concat();
    (all.shards, all.collections) = (table.shards().len() as i64, count_sharded(table) as i64);
    Ok(all)
}

fn count_sharded(table: &Table) -> usize {
    table.collections().filter(|collection| !collection.record.unsplittable).count()
}

async fn examine_all(cluster: &Arc<Cluster>, unfit: &Unfit) -> Result<Diagnosis> {
    cluster.sampler.store(&cluster.catalog, &cluster.table()).await?;
    let (table, mut all) = (cluster.table(), Diagnosis::default());
    let mut collections: Vec<_> = table.collections().cloned().collect();
    collections.sort_by(|a, b| a.namespace().cmp(b.namespace()));
    all.findings.extend(saved_documents(cluster).await?);
    all.findings.extend(balancing::of_cluster(cluster, &table, count_sharded(&table)).await?);
    all.findings.extend(transactions::check(cluster, &table).await?);
    all.findings.extend(restored::check(cluster, &table, unfit).await?);
    all.findings.extend(old_layouts::check(cluster, &table).await?);
    direct::clients(cluster, &table, unfit, &mut all).await;
    let each = stream::iter(collections)
        .map(|collection| examine(cluster.clone(), table.clone(), collection, unfit.clone()));
    for own in each.buffered(COLLECTIONS_AT_ONCE).collect::<Vec<_>>().await {
        all.findings.extend(own.findings);
        all.unchecked.extend(own.unchecked);
        all.sampled_statements += own.sampled_statements;
    }
    Ok(all)
}

async fn saved_documents(cluster: &Cluster) -> Result<Vec<Finding>> {
    let finding = |((cause, namespace), count): ((saved::Cause, Namespace), i64)| Finding {
        kind: cause.kind(),
        problem: cause.problem().to_owned(),
        evidence: format!(
            "The catalog keeps {count} of them, which `shardgate saved {}` shows.",
            shell::argument(namespace.as_str())
        ),
        cure: cause.cure(&namespace),
        ns: Some(namespace),
    };
    Ok(saved::counts(&cluster.catalog).await?.into_iter().map(finding).collect())
}

async fn examine(
    cluster: Arc<Cluster>,
    table: Arc<Table>,
    collection: Arc<Collection>,
    unfit: Unfit,
) -> Diagnosis {
    let shards = table.shards().iter().filter(|shard| !shard.draining).count();
    let (examined, mut found) =
        (Examined { table: &table, collection: &collection, shards }, Diagnosis::default());
    // The load needs only the catalog, and may be the reason why a shard is slow.
    let load = examined.judge_load(&cluster, &mut found).await;
    let obstacle =
        collection.shards_with_copy().iter().find_map(|shard| Some((shard, unfit.state_of(shard)?)));
    let outcome = match (load, obstacle) {
        (Err(error), _) => Err(error.to_string()),
        (_, Some((shard, state))) => Err(format!("{} is {state}", table.shard_name(shard))),
        _ => examined.examine(&cluster, &mut found).await.map_err(|error| error.to_string()),
    };
    found.unchecked.extend(outcome.err().map(|cause| format!("{}: {cause}", collection.namespace())));
    found
}

impl Examined<'_> {
    fn can_spread(&self) -> bool {
        !self.collection.record.unsplittable && self.shards > 1
    }

    async fn judge_load(&self, cluster: &Cluster, found: &mut Diagnosis) -> Result<()> {
        if !self.can_spread() {
            return Ok(());
        }
        let namespace = self.collection.namespace();
        let traffic =
            Traffic::read(&cluster.catalog, namespace, Some(self.collection), Window::PRESENT).await?;
        found.sampled_statements = traffic.samples.len() as i64;
        found.findings.extend(load::check(self, &traffic));
        if traffic.samples.len() < load::SAMPLES_MIN as usize {
            found
                .unchecked
                .push(format!("{namespace}: too little traffic in the last 10 minutes to judge its load"));
        }
        Ok(())
    }

    async fn examine(&self, cluster: &Arc<Cluster>, found: &mut Diagnosis) -> Result<()> {
        let namespace = self.collection.namespace();
        if self.can_spread() {
            let source = Source::new(cluster, self.table, namespace).await?;
            found.findings.extend(data::check(self, &source).await?);
            found.findings.extend(balancing::uneven_shards(self, cluster, &source).await?);
            found.findings.extend(balancing::zone_violations(self)?);
        }
        found.findings.extend(balancing::orphans(self, cluster).await?);
        let mut report = Report::default();
        crate::insight::check::schema::check(cluster, namespace, &mut report).await?;
        found.unchecked.extend(
            report
                .unchecked
                .iter()
                .filter_map(|own| Some(format!("{namespace}: {}", own.doc().str("reason")?))),
        );
        for own in report.findings {
            let (kind, problem) = match own.kind {
                "index" => ("index-mismatch", "Its indexes aren't as they should be on every shard."),
                _ => ("collection-mismatch", "The collection isn't the same on every shard."),
            };
            let cure = [own.advice].into_iter().chain(own.commands).collect::<Vec<_>>().join(": ");
            found.findings.push(self.finding(kind, problem, capitalized(&own.problem), cure));
        }
        Ok(())
    }

    fn finding(
        &self,
        kind: &'static str,
        problem: impl Into<String>,
        evidence: String,
        cure: String,
    ) -> Finding {
        Finding {
            kind,
            ns: Some(self.collection.namespace().clone()),
            problem: problem.into(),
            evidence,
            cure,
        }
    }

    fn key(&self) -> String {
        shell::pattern(&self.collection.pattern)
    }

    fn show(&self, key: &Key) -> String {
        let pattern = &self.collection.pattern;
        format!("{}{}", shell::key(pattern, key), if pattern.is_hashed() { " (as hashed)" } else { "" })
    }

    /// The cure for most faults of a key.
    fn advise(&self) -> String {
        format!(
            "`shardgate advise {}` rates other keys.",
            shell::argument(self.collection.namespace().as_str())
        )
    }
}

fn capitalized(clause: &str) -> String {
    let mut letters = clause.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

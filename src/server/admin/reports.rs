//! Where the data is: `$shardedDataDistribution`, `$listClusterCatalog` and `clusterStatus`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::timeout;

use super::{Request, jobs};
use crate::cluster::balancer;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{Listed, owned_and_orphans, user_databases};
use crate::core::command::Command;
use crate::core::error::{Error, Result};
use crate::core::plan::Rows;
use crate::core::routing::records::ShardRecord;
use crate::core::routing::{Collection, Namespace, ShardSet, TEMPORARY_PREFIX, Table};
use crate::core::wire::{Doc, DocBuf, List};
use crate::insight::commits::{InDoubt, in_doubt};
use crate::insight::doctor::older_proxies;
use crate::insight::outage::unless_catalog_is_down;

/// How long `currentOp` waits for the list of jobs. It is short, since that report is most wanted in an
/// outage.
const OUTAGE_WAIT: Duration = Duration::from_secs(2);

/// The rows that the proxy supplies in place of a pipeline's first stage.
pub async fn rows(cluster: &Arc<Cluster>, command: &Command<'_>, wanted: Rows) -> Result<List> {
    match wanted {
        Rows::Jobs => Ok(timeout(OUTAGE_WAIT, jobs::operations(cluster))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()),
        Rows::Distribution => distribution(cluster, &*cluster.reload().await?).await,
        Rows::Catalog => {
            let first = command
                .body
                .array("pipeline")
                .docs()
                .next()
                .and_then(|first| first.doc("$listClusterCatalog"));
            catalog(cluster, &*cluster.reload().await?, command.database, first.unwrap_or(Doc::EMPTY)).await
        }
    }
}

async fn distribution(cluster: &Cluster, table: &Table) -> Result<List> {
    let mut rows = List::new();
    for collection in sorted(table).into_iter().filter(|own| !own.record.unsplittable) {
        let part = async |shard| {
            let (owned, orphaned) = owned_and_orphans(cluster, collection, shard).await?;
            Ok::<_, Error>(raw! {
                "shardName" => table.shard_name(shard), "numOrphanedDocs" => orphaned.documents, "numOwnedDocuments" => owned.documents,
                "ownedSizeBytes" => owned.bytes, "orphanedSizeBytes" => orphaned.bytes,
            })
        };
        let parts = try_join_all(collection.holders().iter().map(part)).await?;
        rows.push(
            raw! { "ns" => collection.namespace().as_str(), "shards" => parts.iter().collect::<List>() },
        );
    }
    Ok(rows)
}

/// The rows of `$listClusterCatalog` for one database, or for every database if it runs on `admin`.
async fn catalog(cluster: &Cluster, table: &Table, database: &str, options: Doc<'_>) -> Result<List> {
    let mut databases = vec![database.to_owned()];
    if database == "admin" {
        databases.extend(user_databases(&*cluster.default_backend()?).await?);
        databases.extend(table.databases().map(|listed| listed.name.clone()));
        databases.sort();
        databases.dedup();
    }
    let (settings, mut rows) = (cluster.catalog.balancing().await?, List::new());
    for database in &databases {
        let primary = table.primary(database);
        for listed in Listed::all(&*cluster.backend(primary)?, database).await? {
            let namespace = Namespace::new(database, listed.name());
            let collection = table.collection(&namespace);
            let owners =
                collection.map_or_else(|| ShardSet::from_iter([primary]), |own| own.chunks.owners().clone());
            let shards: List = owners
                .iter()
                .filter(|_| listed.kind() != "view")
                .map(|shard| table.shard_name(shard))
                .collect();
            let sharded = collection.map(|own| &own.record).filter(|record| !record.unsplittable);
            let balanced = sharded.filter(|_| options.flag("balancingConfiguration"));
            let mut row = listed.entry().without(&["name"]);
            row.put("ns", namespace.as_str()).put("db", database).put("sharded", sharded.is_some());
            row.put("shardKey", sharded.map(|record| &record.key))
                .put("shards", options.flag("shards").then_some(shards));
            row.put("tracked", options.flag("tracked").then_some(collection.is_some()));
            row.put("balancingEnabled", balanced.map(|record| !record.no_balance && record.may_move()));
            row.put("autoMergingEnabled", balanced.map(|record| record.enable_auto_merge != Some(false)));
            row.put(
                "chunkSize",
                balanced.map(|record| settings.chunk_bytes_of(record) as f64 / f64::from(1 << 20)),
            );
            rows.extend((!listed.name().starts_with(TEMPORARY_PREFIX)).then(|| row.finish()));
        }
    }
    Ok(rows)
}

/// The part of `clusterStatus` that needs no catalog, whose replica set may be the one that the commits wait for.
pub fn commits_in_doubt(cluster: &Cluster) -> DocBuf {
    raw! { "commitsInDoubt" => in_doubt(cluster).iter().map(InDoubt::row).collect::<List>(), "ok" => 1.0 }
}

impl Request<'_> {
    /// The reply to `clusterStatus`.
    pub(super) async fn cluster_status(&self) -> Result<DocBuf> {
        let shards = self.status_of_shards().await?;
        Ok(shards.into_builder().extend(self.status_in_catalog().await?.doc()).finish())
    }

    /// The same with `allowPartialResults`. What only the catalog knows may give way to `catalogProblem`.
    pub(super) async fn partial_status(&self, loaded: Result<()>) -> Result<DocBuf> {
        let shards = self.status_of_shards().await?;
        let rest = match loaded {
            Ok(()) => unless_catalog_is_down(self.cluster, self.status_in_catalog()).await,
            Err(error) => Err(error),
        };
        let rest = rest.unwrap_or_else(|error| raw! { "catalogProblem" => error.to_string() });
        Ok(shards.into_builder().extend(rest.doc()).finish())
    }

    /// A shard that is down shows without its sizes.
    async fn status_of_shards(&self) -> Result<DocBuf> {
        let (cluster, table) = (&**self.cluster, &*self.table);
        let problems = join_all(table.shards().iter().map(|shard| cluster.problem_of(shard.number))).await;
        let states = table.shards().iter().zip(&problems);
        let up: ShardSet =
            states.clone().filter(|(_, problem)| problem.is_none()).map(|(shard, _)| shard.number).collect();
        let shard = |(shard, problem): (&ShardRecord, &Option<String>)| {
            let backend = cluster.backend(shard.number).ok();
            raw! {
                "name" => &shard.name, "host" => &shard.host, "up" => problem.is_none(), "draining" => shard.draining,
                "lockedOut" => backend.as_ref().is_some_and(|own| own.trust().refusal().is_some()), "problem" => problem,
                "clockProblem" => backend.as_ref().and_then(|own| Some(own.check_clock().err()?.to_string())),
                "zones" => shard.tags.iter().collect::<List>(),
                "lagSeconds" => backend.map_or(0, |backend| backend.lag().as_secs() as i64),
            }
        };
        let mut collections = List::new();
        for collection in sorted(table) {
            collections.push(self.describe(collection, &up).await?);
        }
        let status = raw! { "shards" => states.map(shard).collect::<List>(), "collections" => collections, "catalog" => &cluster.catalog.backend().name };
        Ok(status.into_builder().extend(commits_in_doubt(cluster).doc()).finish())
    }

    async fn status_in_catalog(&self) -> Result<DocBuf> {
        let (cluster, table) = (&**self.cluster, &*self.table);
        let (settings, state) =
            tokio::try_join!(cluster.catalog.balancing(), cluster.catalog.balancer_state())?;
        let clock = |minute: u32| format!("{:02}:{:02}", minute / 60, minute % 60);
        let balancer = raw! {
            "on" => settings.is_on, "working" => state.is_in_round, "chunkBytes" => settings.chunk_bytes,
            "window" => settings.window.map(|(start, stop)| format!("{}-{}", clock(start), clock(stop))),
            "inWindow" => balancer::is_in_window(&settings), "maxBytesPerSecond" => settings.bytes_per_second.map(|rate| rate as i64),
        };
        Ok(raw! {
            "balancer" => balancer, "jobs" => jobs::operations(cluster).await?,
            "oldLayouts" => self.old_layouts().await?,
            "savedDocuments" => self.saved_counts().await?,
            "olderProxies" => older_proxies(cluster, table).await?.iter().collect::<List>(),
        })
    }

    async fn describe(&self, collection: &Collection, up: &ShardSet) -> Result<DocBuf> {
        let part = async |shard| {
            let sizes = if up.contains(shard) {
                owned_and_orphans(self.cluster, collection, shard).await.ok()
            } else {
                None
            };
            let chunks = collection.chunks.all().filter(|chunk| chunk.shard == shard);
            raw! {
                "shard" => self.table.shard_name(shard), "chunks" => chunks.clone().count() as i64,
                "jumbo" => chunks.filter(|chunk| chunk.marks.is_jumbo).count() as i64,
                "documents" => sizes.map(|(owned, _)| owned.documents), "bytes" => sizes.map(|(owned, _)| owned.bytes),
                "orphans" => sizes.map(|(_, orphaned)| orphaned.documents),
            }
        };
        let (record, parts) = (&collection.record, join_all(collection.holders().iter().map(part)).await);
        Ok(raw! {
            "ns" => record.namespace.as_str(), "key" => (!record.unsplittable).then_some(&record.key),
            "balanced" => !record.no_balance && record.may_move(), "balancedByLoad" => record.balance_by_load, "shards" => parts.iter().collect::<List>(),
            "directClients" => record.direct_clients.iter().map(|client| client.describe(&self.table)).collect::<List>(),
            "allowDirectClients" => record.allow_direct_clients,
            "colocatedWith" => self.table.group(collection).iter().map(|own| own.namespace()).filter(|own| **own != record.namespace).map(|own| own.as_str()).collect::<List>(),
            "uniqueIds" => collection.guards_ids() || collection.pattern.is_within_id(),
        })
    }
}

fn sorted(table: &Table) -> Vec<&Arc<Collection>> {
    let mut collections: Vec<_> = table.collections().collect();
    collections.sort_by_key(|collection| collection.namespace());
    collections
}

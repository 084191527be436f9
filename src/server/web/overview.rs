//! Reads what the status page shows. Each part may fail by itself, since the page is most wanted in an outage.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::cluster::auth::Privileges;
use crate::cluster::context::Cluster;
use crate::cluster::traffic::samples::{Traffic, Window, busiest};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern};
use crate::core::routing::layout::sample_cuts;
use crate::core::routing::{Collection, Namespace, Table};
use crate::core::wire::{DocBuf, Message};
use crate::insight::commits::{InDoubt, in_doubt};
use crate::insight::doctor::{self, Diagnosis, Health, Unfit};
use crate::insight::outage::unless_catalog_is_down;
use crate::insight::sampling::documents::Source;
use crate::server::admin;

pub const HEAT_SPAN: Duration = Duration::from_secs(600);
const HEAT_ROWS: usize = 24;
const ROW_DOCUMENTS: usize = 2000;
const PART_WAIT: Duration = Duration::from_secs(8);
/// How long the diagnosis of the data and the heat map's rows are cached, since both have to sample documents.
const REMEMBERED: Duration = Duration::from_secs(30);
const BUSIEST_LISTED: usize = 20;

pub struct Overview {
    pub table: Arc<Table>,
    /// Whether this proxy may use each shard, in the order of the table's shards.
    pub leases: Vec<bool>,
    pub doubts: Vec<InDoubt>,
    /// The reply to `clusterStatus`.
    pub status: Result<DocBuf>,
    pub diagnosis: Result<Diagnosis>,
    /// The collections to choose from: the busiest first, and then the other ones that the catalog lists.
    pub collections: Vec<Namespace>,
    pub chosen: Option<Chosen>,
}

pub struct Chosen {
    pub namespace: Namespace,
    /// The collection's routing, or `None` if it isn't sharded.
    pub collection: Option<Arc<Collection>>,
    pub pattern: KeyPattern,
    /// Where each row of the heat map starts. The rows have about equally many documents.
    pub rows: Vec<Key>,
    /// Whoever sees chunks' bounds may see shard keys, but `_id`s only if they may read the collection.
    pub shows_keys: bool,
    pub traffic: Result<Traffic>,
}

#[derive(Default)]
pub struct Memory {
    diagnosis: Mutex<Option<Dated<(Unfit, Diagnosis)>>>,
    rows: Mutex<HashMap<Keyed, Dated<Vec<Key>>>>,
}

/// A collection under one key pattern.
type Keyed = (Namespace, DocBuf);
type Dated<T> = (Instant, T);

impl Overview {
    pub async fn read(
        cluster: &Arc<Cluster>,
        memory: &Memory,
        wanted: Option<&str>,
        viewer: Option<&Privileges>,
    ) -> Overview {
        let table = cluster.table();
        let chosen = async {
            let busy = in_time(unless_catalog_is_down(cluster, async {
                cluster
                    .sampler
                    .store(&cluster.catalog, &cluster.table())
                    .await
                    .and(busiest(&cluster.catalog, HEAT_SPAN).await)
            }))
            .await;
            let mut names = Vec::from_iter(busy.unwrap_or_default().into_iter().take(BUSIEST_LISTED));
            let listed: BTreeSet<_> = table
                .collections()
                .map(|own| own.namespace().clone())
                .filter(|name| !names.contains(name))
                .collect();
            names.extend(listed);
            let name = names.iter().find(|name| Some(name.as_str()) == wanted).or(names.first()).cloned();
            let chosen = match name {
                Some(name) => Chosen::read(cluster, memory, &table, name, viewer).await,
                None => None,
            };
            (names, chosen)
        };
        let body = raw! { "clusterStatus" => 1, "allowPartialResults" => true, "$db" => "admin" };
        let message = Message { body, sequences: Vec::new() };
        let status = in_time(async { admin::run(cluster, &Command::parse(&message)?, None, None).await });
        let (status, diagnosis, (collections, chosen)) =
            tokio::join!(status, Box::pin(memory.diagnosis(cluster)), Box::pin(chosen));
        let has_lease = |id| {
            cluster.shard(id).is_ok_and(|shard| shard.backend.has_primary() && !shard.lease_left().is_zero())
        };
        let leases = table.shards().iter().map(|shard| has_lease(shard.number)).collect();
        Overview { table, leases, doubts: in_doubt(cluster), status, diagnosis, collections, chosen }
    }
}

impl Chosen {
    async fn read(
        cluster: &Cluster,
        memory: &Memory,
        table: &Table,
        namespace: Namespace,
        viewer: Option<&Privileges>,
    ) -> Option<Chosen> {
        let collection = table.collection(&namespace).filter(|own| !own.record.unsplittable).cloned();
        let pattern = collection
            .as_ref()
            .map(|own| own.pattern.clone())
            .or_else(|| KeyPattern::parse(raw! { "_id" => 1 }.doc()).ok())?;
        let window = Window { least: HEAT_SPAN, most: HEAT_SPAN, ..Window::PRESENT };
        let traffic = Traffic::read(&cluster.catalog, &namespace, collection.as_deref(), window);
        let traffic = in_time(unless_catalog_is_down(cluster, traffic));
        let (traffic, cuts) =
            tokio::join!(traffic, in_time(memory.cuts(cluster, table, &namespace, &pattern)));
        let mut rows = [vec![pattern.full_range().min], cuts.unwrap_or_default()].concat();
        rows.dedup();
        let shows_keys = collection.is_some() || viewer.is_none_or(|own| own.allow_on("find", &namespace));
        Some(Chosen { namespace, collection, pattern, rows, shows_keys, traffic })
    }
}

impl Memory {
    /// The shards' health is never cached, so that the page shows an outage at once.
    async fn diagnosis(&self, cluster: &Arc<Cluster>) -> Result<Diagnosis> {
        let health = Health::check(cluster).await;
        let data = in_time(self.data(cluster, &health)).await;
        doctor::conclude(&cluster.table(), health, data)
    }

    async fn data(&self, cluster: &Arc<Cluster>, health: &Health) -> Result<Diagnosis> {
        let mut last = self.diagnosis.lock().await;
        if let Some((at, (unfit, diagnosis))) = last.as_ref()
            && at.elapsed() < REMEMBERED
            && *unfit == health.unfit
        {
            return Ok(diagnosis.clone());
        }
        let diagnosis = doctor::examine_data(cluster, health).await?;
        *last = Some((Instant::now(), (health.unfit.clone(), diagnosis.clone())));
        Ok(diagnosis)
    }

    async fn cuts(
        &self,
        cluster: &Cluster,
        table: &Table,
        namespace: &Namespace,
        pattern: &KeyPattern,
    ) -> Result<Vec<Key>> {
        let (mut all, name) = (self.rows.lock().await, (namespace.clone(), pattern.doc().to_buf()));
        all.retain(|_, (at, _)| at.elapsed() < REMEMBERED);
        if let Some((_, cuts)) = all.get(&name) {
            return Ok(cuts.clone());
        }
        // A sample would wait for a shard that is down, and the page with it.
        let is_up = |shard| cluster.backend(shard).is_ok_and(|backend| backend.has_primary());
        let can_sample = match table.collection(namespace) {
            Some(collection) => collection.holders().iter().all(is_up),
            None => is_up(table.primary(namespace.database())),
        };
        if !can_sample {
            return Ok(Vec::new());
        }
        let sample = Source::new(cluster, table, namespace)
            .await?
            .sample(ROW_DOCUMENTS, Some(pattern.projection().doc()))
            .await?;
        let cuts = sample_cuts(
            sample.iter().filter_map(|document| pattern.key_of(document.doc()).ok()).collect(),
            HEAT_ROWS,
        );
        all.insert(name, (Instant::now(), cuts.clone()));
        Ok(cuts)
    }
}

async fn in_time<T>(part: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| {
        Error::new(
            Code::EXCEEDED_TIME_LIMIT,
            format!("the catalog or a shard gave no answer in {PART_WAIT:?}"),
        )
    };
    timeout(PART_WAIT, Box::pin(part)).await.map_err(late)?
}

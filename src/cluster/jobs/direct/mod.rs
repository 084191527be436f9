//! Finds the clients that use a listed collection on a shard itself, and names them in its record. Its
//! data changes no owner while any is named there.
//!
//! A collection is watched while that matters most: when it is new, when its data is about to move or
//! is moving, and while it has such a client. Otherwise it is sampled.

mod connections;
mod post;
mod profiler;
mod sightings;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::barriers::views_over;
use super::signals::Signals;
use super::term::Term;
use crate::cluster::context::Cluster;
use crate::cluster::fence::Routes;
use crate::core::error::{Code, Result};
use crate::core::routing::records::{CollectionRecord, DirectClient};
use crate::core::routing::{Change, Collection, Namespace, ShardId, ShardSet, Table};
use crate::support::clock::Moment;
pub use connections::connections;
use post::{Post, Watched};
use profiler::Setting;

/// The step that a job reports while it waits.
pub const AWAITING: &str = "await direct clients";
const TICK: Duration = Duration::from_secs(1);
const CONNECTIONS_AGE_MAX: Duration = Duration::from_secs(2);
const LOOK_WAIT: Duration = Duration::from_secs(3);
/// A first look that has made no progress for this long no longer holds up a job.
const EARLY_WAIT: Duration = Duration::from_secs(5);
/// How long a collection stays watched after a job asked for it, so that a run of moves shares one first
/// look.
const WATCHED_AFTER_JOB: Duration = Duration::from_secs(60);
const WATCHED_WHILE_NEW_SECONDS: i64 = 600;
/// Each database is watched for the first number of seconds in every period of the second number.
const SAMPLE_SECONDS: (u64, u64) = (20, 300);

#[derive(Default)]
pub struct DirectClientWatch {
    posts: Mutex<HashMap<ShardId, Arc<tokio::sync::Mutex<Post>>>>,
    /// When a job last asked for each collection to be watched.
    wanted: Mutex<HashMap<Namespace, Moment>>,
    /// For each shard, the collections that its last look hadn't watched for long enough, and that look's
    /// time.
    early: Mutex<HashMap<ShardId, (Vec<Namespace>, Moment)>>,
}

impl DirectClientWatch {
    /// Asks for these collections to be watched for a while, whether or not the catalog lists them.
    pub fn want(&self, namespaces: &[Namespace]) {
        self.wanted.lock().extend(namespaces.iter().map(|name| (name.clone(), Moment::now())));
    }

    /// Whether a job must not enter its critical section yet. The collection stays watched while the job
    /// asks.
    pub fn objects(&self, table: &Table, namespace: &Namespace) -> bool {
        self.want(std::slice::from_ref(namespace));
        let is_early = |(names, at): &(Vec<_>, Moment)| {
            Moment::now().since(*at) < EARLY_WAIT && names.contains(namespace)
        };
        is_used(table, namespace) || self.early.lock().values().any(is_early)
    }

    fn watched(&self, table: &Table, shard: ShardId) -> Watched {
        let (mut wanted, mut watched) = (self.wanted.lock(), Watched::new());
        wanted.retain(|_, at| Moment::now().since(*at) < WATCHED_AFTER_JOB);
        let here = table
            .collections()
            .filter(|own| own.copy_on(shard).is_some() && !own.record.allow_direct_clients);
        let listed =
            here.filter(|own| wanted.contains_key(own.namespace()) || is_due(own)).map(|own| own.namespace());
        // Turning a profiler on would bring back a database that has been dropped.
        let is_here = |database: &str| {
            table.primary(database) == shard && table.collections_in(database).next().is_some()
        };
        let unlisted =
            wanted.keys().filter(|name| table.collection(name).is_none() && is_here(name.database()));
        for name in listed.chain(unlisted) {
            watched.entry(name.database().to_owned()).or_default().extend(names_on(table, shard, name));
        }
        for names in watched.values_mut() {
            names.sort();
            names.dedup();
        }
        watched
    }
}

pub fn is_used(table: &Table, namespace: &Namespace) -> bool {
    table.collection(namespace).is_some_and(|own| own.has_direct_clients())
}

/// Watches one shard for direct clients, for as long as the cluster has that shard.
pub async fn keep_watch(term: &Term<Arc<Cluster>>, direct_clients: &DirectClientWatch, shard: ShardId) {
    while term.table().shard(shard).is_ok() {
        look(term, direct_clients, shard, CONNECTIONS_AGE_MAX).await;
        sleep(TICK).await;
    }
}

/// Looks for direct clients before a job takes a collection's data from these shards. It may commit a change
/// to the catalog, so it must not be cancelled.
pub async fn first_look(
    term: &Term<Arc<Cluster>>,
    direct_clients: &DirectClientWatch,
    namespace: &Namespace,
    shards: &ShardSet,
) {
    direct_clients.want(std::slice::from_ref(namespace));
    join_all(shards.iter().map(|shard| look(term, direct_clients, shard, Duration::ZERO))).await;
}

/// Returns once no client is named for the collection.
pub async fn await_absence(routes: &Routes, namespace: &Namespace, signals: &Signals) -> Result<()> {
    if is_used(&routes.table(), namespace) {
        signals.report(AWAITING);
        routes.wait_for(|table| !is_used(table, namespace)).await;
    }
    Ok(())
}

/// Looks once for a shard's direct clients. It may commit a change to the catalog, so it must not be
/// cancelled.
pub async fn look(
    term: &Term<Arc<Cluster>>,
    direct_clients: &DirectClientWatch,
    shard: ShardId,
    connections_age_max: Duration,
) {
    let cluster = &*term.cluster;
    let new = || Arc::new(tokio::sync::Mutex::new(Post::new(cluster, shard)));
    let post = direct_clients.posts.lock().entry(shard).or_insert_with(new).clone();
    let mut post = post.lock().await;
    let (watched, mut early) = (direct_clients.watched(&cluster.table(), shard), None);
    if cluster.backend(shard).is_ok_and(|backend| backend.has_primary()) {
        match timeout(LOOK_WAIT, post.look(cluster, &watched, connections_age_max)).await {
            Ok(Ok(names)) => early = Some(names),
            failure => tracing::debug!(?shard, ?failure, "can't look for direct clients just now"),
        }
    }
    post.expire();
    // Record the clients first, so that no job finds the first look over and its result missing.
    if !changed_records(&cluster.table(), shard, &post).is_empty() {
        // The next look tries again if this fails.
        let _ = term.commit(|change| name_clients(change, shard, &post)).await;
    }
    if let Some(names) = early {
        direct_clients.early.lock().insert(shard, (names, Moment::now()));
        post.tidy(cluster, &watched).await;
    }
}

/// Restores the profilers of a proxy that is stopping. If it is the last proxy, no later leader would do so.
pub async fn give_back_profilers(cluster: &Cluster) {
    let records = cluster.catalog.profilers().await.unwrap_or_default();
    let own = records.iter().filter(|record| record.proxy == cluster.incarnation);
    join_all(own.map(|record| profiler::give_back(cluster, record))).await;
}

/// Why the leader can't see the direct clients of a database on a shard, if it can't.
pub async fn blindness(cluster: &Cluster, shard: ShardId, database: &str) -> Result<Option<&'static str>> {
    let member = cluster.backend(shard)?.primary().await?;
    let look = async {
        profiler::uses(&member, database, Duration::ZERO).await?;
        Setting::read(&member, database).await
    };
    match look.await {
        Ok(setting) => Ok(setting.is_taken().then_some("its profiler is in use")),
        Err(error) if error.is(Code::UNAUTHORIZED) => Ok(Some("the proxy's account may not profile it")),
        Err(error) => Err(error),
    }
}

/// The names by which a client of this shard can read a collection. Only the primary shard has views.
fn names_on(table: &Table, shard: ShardId, namespace: &Namespace) -> Vec<Namespace> {
    let has_views = table.primary(namespace.database()) == shard;
    let views = has_views.then(|| views_over(table, namespace));
    views.into_iter().flatten().chain([namespace.clone()]).collect()
}

fn is_due(collection: &Collection) -> bool {
    let (record, now) = (&collection.record, bson::DateTime::now().timestamp_millis() / 1000);
    let is_new = now - record.made_by.timestamp().timestamp_millis() / 1000 < WATCHED_WHILE_NEW_SECONDS;
    // The databases take turns.
    let mut turn = DefaultHasher::new();
    record.namespace.database().hash(&mut turn);
    let is_sampled = turn.finish().wrapping_add(now.unsigned_abs()) % SAMPLE_SECONDS.1 < SAMPLE_SECONDS.0;
    is_new || is_sampled || !record.orphaned.is_empty() || collection.has_direct_clients()
}

fn name_clients(change: &mut Change, shard: ShardId, post: &Post) -> Result<()> {
    for record in changed_records(change.table, shard, post) {
        let clients =
            Vec::from_iter(record.direct_clients.iter().map(|client| client.describe(change.table)))
                .join("; ");
        match clients.is_empty() {
            true => {
                tracing::info!(namespace = %record.namespace, "no client uses the collection directly any more")
            }
            false => {
                tracing::warn!(namespace = %record.namespace, clients, "the collection's moves wait for direct clients")
            }
        }
        change.adjust_collection(record);
    }
    Ok(())
}

/// The updated records of the collections whose direct clients differ from those that the shard's post has
/// seen.
fn changed_records(table: &Table, shard: ShardId, post: &Post) -> Vec<CollectionRecord> {
    let changed = |collection: &Arc<Collection>| {
        let record = &collection.record;
        let is_elsewhere =
            |client: &&DirectClient| client.shard != shard && table.shard(client.shard).is_ok();
        let mut clients = Vec::from_iter(record.direct_clients.iter().filter(is_elsewhere).cloned());
        // Most of the time nobody has been seen, and the views needn't be gone through.
        let names =
            if post.sightings.is_empty() { Vec::new() } else { names_on(table, shard, &record.namespace) };
        clients.extend(post.sightings.of(&names, shard));
        clients.retain(|_| !record.allow_direct_clients);
        clients.sort_by_key(|client| client.shard);
        (clients != record.direct_clients)
            .then(|| CollectionRecord { direct_clients: clients, ..record.clone() })
    };
    table.collections().filter_map(changed).collect()
}

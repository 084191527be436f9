//! Watches one shard for direct clients, and borrows its profilers only while any are connected.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::connections::{Connection, SECONDARY_WAIT, connections};
use super::profiler::{self, Setting};
use super::sightings::{QUIET_MIN, Sightings, Use};
use crate::cluster::backend::Server;
use crate::cluster::catalog::ProfilerRecord;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Result};
use crate::core::routing::{Namespace, ShardId};
use crate::support::clock::Moment;

/// For how long the profiler must have shown nobody before a collection's data may leave.
const FIRST_LOOK: Duration = Duration::from_secs(3);
/// A collection with this many uses in one read isn't profiled for a while, since profiling slows its client.
const BUSY_USES: usize = 200;
/// Reads of the profile overlap by this much, since an entry is stamped a moment before it can be read.
const READ_OVERLAP: Duration = Duration::from_millis(500);
const GIVE_BACK_WAIT: Duration = Duration::from_secs(1);
const GIVE_BACK_PAUSE: Duration = Duration::from_secs(10);

/// The collections to watch, by database.
pub type Watched = BTreeMap<String, Vec<Namespace>>;

pub struct Post {
    shard: ShardId,
    is_loaded: bool,
    /// The direct clients' connections, and the time at which they were listed.
    connections: (Vec<Connection>, Option<Moment>),
    /// The profilers that we have turned on, by member and database.
    loans: HashMap<(String, String), Loan>,
    /// When each profile was last read, by member and database.
    read: HashMap<(String, String), Moment>,
    /// Since when each busy collection has been left out.
    resting: HashMap<Namespace, Moment>,
    /// The databases for which a warning has been logged that they can't be watched.
    warned: HashSet<String>,
    pub sightings: Sightings,
}

/// A profiler that we have turned on.
struct Loan {
    record: ProfilerRecord,
    /// The collections in the profiler's filter, each with the time when it was added.
    covers: BTreeMap<Namespace, Moment>,
    /// When restoring the profiler's setting last failed.
    failed: Option<Moment>,
}

impl Post {
    /// Starts with the direct clients that an earlier leader recorded in the catalog.
    pub fn new(cluster: &Cluster, shard: ShardId) -> Post {
        let (table, mut sightings) = (cluster.table(), Sightings::default());
        for collection in table.collections() {
            for client in collection.record.direct_clients.iter().filter(|client| client.shard == shard) {
                let (host, app_name) = (client.host.clone(), client.app_name.clone());
                let namespace = collection.namespace().clone();
                sightings.note(Use { namespace, host, app_name, writes: client.writes }, Moment::now());
            }
        }
        let (connections, loans, read, resting, warned) = Default::default();
        Post { shard, is_loaded: false, connections, loans, read, resting, warned, sightings }
    }

    /// Notes the uses since the last look, and returns the collections that haven't been watched for long
    /// enough. The connections are listed again if the last list is older than `age_max`.
    pub async fn look(
        &mut self,
        cluster: &Cluster,
        watched: &Watched,
        age_max: Duration,
    ) -> Result<Vec<Namespace>> {
        if !self.is_loaded {
            let shard = self.shard;
            for record in cluster.catalog.profilers().await?.into_iter().filter(|own| own.shard == shard) {
                self.lend(record);
            }
            self.is_loaded = true;
        }
        self.read.retain(|(_, database), _| watched.contains_key(database));
        if watched.is_empty() {
            return Ok(Vec::new());
        }
        let (backend, now) = (cluster.backend(self.shard)?, Moment::now());
        if self.connections.1.is_none_or(|listed| now.since(listed) >= age_max) {
            self.connections = (connections(&backend).await?, Some(now));
        }
        self.resting.retain(|_, since| now.since(*since) < QUIET_MIN / 2);
        // Keep looking once a client has been connected, since it may connect anew for each request.
        if self.connections.0.is_empty() && self.read.is_empty() {
            return Ok(Vec::new());
        }
        let primary = backend.primary().await?;
        let mut early = self.look_on(cluster, &primary, watched).await?;
        for member in backend.servers().iter().filter(|member| member.address != primary.address) {
            // Secondaries take no writes, so a job needn't wait for one that doesn't answer.
            let look = timeout(SECONDARY_WAIT, self.look_on(cluster, member, watched)).await;
            early.extend(look.into_iter().flatten().flatten());
        }
        Ok(early)
    }

    async fn look_on(
        &mut self,
        cluster: &Cluster,
        member: &Arc<Server>,
        watched: &Watched,
    ) -> Result<Vec<Namespace>> {
        let mut early = Vec::new();
        for (database, names) in watched {
            if !self.connections.0.is_empty()
                || self.read.contains_key(&(member.address.clone(), database.clone()))
            {
                match self.look_at(cluster, member, database, names).await {
                    Err(error) if error.is(Code::UNAUTHORIZED) => {
                        self.warn(cluster, database, &error.to_string())
                    }
                    names => early.extend(names?),
                }
            }
        }
        Ok(early)
    }

    pub fn expire(&mut self) {
        self.sightings.expire(&self.connections.0, Moment::now());
    }

    /// Gives back the profilers that are no longer needed.
    pub async fn tidy(&mut self, cluster: &Cluster, watched: &Watched) {
        let mut given = Vec::new();
        for (place @ (_, database), loan) in &mut self.loans {
            let is_needed = self.read.contains_key(place) && watched.contains_key(database);
            if is_needed || loan.failed.is_some_and(|at| Moment::now().since(at) < GIVE_BACK_PAUSE) {
                continue;
            }
            loan.covers.clear();
            match timeout(GIVE_BACK_WAIT, profiler::give_back(cluster, &loan.record)).await {
                Ok(Ok(())) => given.push(place.clone()),
                _ => loan.failed = Some(Moment::now()),
            }
        }
        self.loans.retain(|place, _| !given.contains(place));
    }

    async fn look_at(
        &mut self,
        cluster: &Cluster,
        member: &Arc<Server>,
        database: &str,
        names: &[Namespace],
    ) -> Result<Vec<Namespace>> {
        let (setting, now) = (Setting::read(member, database).await?, Moment::now());
        // An operator's own profile may show a direct client too, and so may the one that a leader left.
        let place = (member.address.clone(), database.to_owned());
        let age = self.read.get(&place).map_or(FIRST_LOOK, |read| now.since(*read)) + READ_OVERLAP;
        let uses = profiler::uses(member, database, age).await?;
        self.read.insert(place.clone(), now);
        for name in
            names.iter().filter(|&name| uses.iter().filter(|own| own.namespace == *name).count() >= BUSY_USES)
        {
            self.resting.entry(name.clone()).or_insert(now);
        }
        uses.into_iter()
            .filter(|own| names.contains(&own.namespace))
            .for_each(|own| self.sightings.note(own, now));
        if setting.is_taken() {
            if let Some(loan) = self.loans.get(&place) {
                profiler::give_back(cluster, &loan.record).await?;
                self.loans.remove(&place);
            }
            self.warn(cluster, database, "its profiler is in use");
            return Ok(Vec::new());
        }
        let wanted = Vec::from_iter(names.iter().filter(|&name| !self.resting.contains_key(name)));
        let covers = self.borrow(cluster, member, database, &setting, wanted).await?;
        let early = covers.iter().filter(|(_, since)| now.since(**since) < FIRST_LOOK);
        Ok(early.map(|(name, _)| name.clone()).collect())
    }

    /// Makes the profiler record just the collections in `names`, which must be sorted.
    async fn borrow(
        &mut self,
        cluster: &Cluster,
        member: &Arc<Server>,
        database: &str,
        setting: &Setting,
        names: Vec<&Namespace>,
    ) -> Result<&BTreeMap<Namespace, Moment>> {
        let known =
            self.loans.get(&(member.address.clone(), database.to_owned())).map(|loan| loan.record.clone());
        let record = match known {
            Some(record) if record.proxy == cluster.incarnation && setting.is_ours() => record,
            known => {
                let had_collection = match known {
                    Some(record) => record.had_collection,
                    None => profiler::has_collection(member, database).await?,
                };
                let (member, database, proxy) =
                    (member.address.clone(), database.to_owned(), cluster.incarnation.clone());
                let record = ProfilerRecord { shard: self.shard, member, database, had_collection, proxy };
                cluster.catalog.put_profiler(&record).await?;
                record
            }
        };
        let loan = self.lend(record);
        if !setting.is_ours() {
            loan.covers.clear();
        }
        if !setting.is_ours() || !loan.covers.keys().eq(names.iter().copied()) {
            profiler::turn_on(member, database, setting, &names).await?;
            let since =
                |name: &Namespace| (name.clone(), loan.covers.get(name).copied().unwrap_or_else(Moment::now));
            loan.covers = names.into_iter().map(since).collect();
        }
        Ok(&loan.covers)
    }

    fn lend(&mut self, record: ProfilerRecord) -> &mut Loan {
        let new = Loan { record: record.clone(), covers: BTreeMap::new(), failed: None };
        let loan = self.loans.entry((record.member.clone(), record.database.clone())).or_insert(new);
        loan.record = record;
        loan
    }

    fn warn(&mut self, cluster: &Cluster, database: &str, cause: &str) {
        if self.warned.insert(database.to_owned()) {
            let shard = cluster.table().shard_name(self.shard).to_owned();
            tracing::warn!(shard, database, "can't tell which collections the direct clients use: {cause}");
        }
    }
}

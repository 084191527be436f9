//! Where databases live: `addShard`, `enableSharding`, and the end of `dropDatabase`.
//!
//! A database that the catalog doesn't list lives on the oldest shard. Its primary shard changes only in a
//! critical section, and while it has nothing on the old one, or writes there would be lost from sight.

use std::time::Duration;

use tokio::time::timeout;

use super::super::changes::mark_time;
use super::super::users::Roster;
use super::joining::{check_arbiters, check_free, copy_default_concerns};
use super::shard_copies::{check_no_unlisted_collection, unlisted_collections_on};
use super::{Script, ok};
use crate::cluster::backend::{Backend, Membership, check_account};
use crate::cluster::fence::gate::Gate;
use crate::cluster::fence::{Awaited, GateStore};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::ShardRecord;
use crate::core::routing::{Namespace, OrderingEvent, ShardId, ShardSet, is_internal};

/// The wire version of mongod 6.0, the oldest that can be a shard.
const WIRE_VERSION_MIN: i64 = 17;
const MARK_WAIT: Duration = Duration::from_secs(5);

impl Script<'_> {
    pub(super) async fn add_shard(&self, seed: &str, name: Option<&str>) -> Result<()> {
        let backend = Backend::from_seed(seed, &self.cluster.settings.without_failover_wait()).await?;
        let result = self.adopt(&backend, name.unwrap_or(&backend.name)).await;
        backend.close().await;
        result
    }

    async fn adopt(&self, backend: &Backend, name: &str) -> Result<()> {
        let table = self.cluster.table();
        let reply = raw! { "shardAdded" => name, "ok" => 1.0 };
        let illegal = |message: String| Err(Error::new(Code::ILLEGAL_OPERATION, message));
        let host = check_backend(backend).await?.host;
        let gate = Gate::on(backend).await?;
        let joined = gate.cluster;
        let has_set = |shard: &ShardRecord| shard.set() == backend.name;
        match table.shards().iter().find(|shard| shard.name == name || has_set(shard)) {
            Some(shard)
                if shard.name == name
                    && has_set(shard)
                    && joined == Some(self.cluster.catalog.cluster_id) =>
            {
                return self.finish(reply, |_| Ok(())).await;
            }
            Some(shard) => {
                return illegal(format!(
                    "{} is already the shard {}; each shard needs a set and a name of its own",
                    shard.host, shard.name
                ));
            }
            None if name.is_empty() || name == "config" || name.contains('\0') => {
                return illegal(format!("a shard can't be named {name:?}"));
            }
            None => {}
        }
        check_free(self.cluster, backend, &gate).await?;
        check_arbiters(backend).await?;
        let databases = user_databases(backend).await?;
        let scopes: Vec<Namespace> =
            databases.iter().map(|database| Namespace::of_database(database)).collect();
        self.check_unused(&databases, backend).await?;
        copy_default_concerns(&*self.cluster.default_backend()?, backend).await?;
        GateStore { backend, cluster_id: self.cluster.catalog.cluster_id }.raise(table.version).await?;
        let source = self.cluster.default_backend()?;
        let roster = Roster::read(&source).await?;
        let users = roster.compare(&source, backend).await?;
        users.apply().await?;
        let reply = reply.doc().without(&[]).extend(users.replaced().doc()).finish();
        if !scopes.is_empty() {
            self.freeze(&scopes, &ShardSet::from_iter([table.default_shard()]), Awaited::Writes).await?;
            self.check_unused(&databases, backend).await?;
        }
        let former = self.cluster.catalog.last_former_shard().await?;
        let (joined, oldest) = (mark_time(backend).await?, self.mark([table.default_shard()]).await?);
        self.finish(reply, |change| {
            if let Some(database) =
                databases.iter().find(|database| change.table.database(database).is_some())
            {
                return Err(clash(database, backend));
            }
            let number =
                change.table.shards().last().map(|last| last.number).max(former).map_or(0, |last| last.0 + 1);
            change.log("addShard", "", raw! { "name" => name, "host" => &host });
            change.put_shard(ShardRecord::new(name, host, ShardId(number)));
            let (shard, times) = (ShardId(number), [&oldest[..], &[(ShardId(number), joined)]].concat());
            change.put_ordering_point(&Namespace::everything(), times.clone(), OrderingEvent::Join { shard });
            for database in &databases {
                change.put_handover(database, times.clone());
                change.put_database(database, name.to_owned(), Vec::new());
            }
            Ok(())
        })
        .await
    }

    async fn check_unused(&self, databases: &[String], backend: &Backend) -> Result<()> {
        let (table, used) = (self.cluster.table(), user_databases(&*self.cluster.default_backend()?).await?);
        let clashing =
            databases.iter().find(|database| used.contains(database) || table.database(database).is_some());
        clashing.map_or(Ok(()), |database| Err(clash(database, backend)))
    }

    pub(super) async fn place_database(&self, wanted: Option<ShardId>) -> Result<()> {
        let (table, database) = (self.cluster.table(), self.namespace.database());
        let (present, is_listed) = (table.primary(database), table.database(database).is_some());
        let Some(wanted) = wanted.filter(|&wanted| wanted != present) else {
            return self
                .finish(ok(), |change| {
                    if !is_listed {
                        change.put_views(database, Vec::new());
                    }
                    Ok(())
                })
                .await;
        };
        if !is_listed {
            check_no_unlisted_collection(&*self.cluster.backend(wanted)?, &table, database).await?;
        }
        let is_vacant = !is_listed && self.vacate(present).await?;
        let times = self.mark(Vec::from_iter([present, wanted].into_iter().filter(|_| is_vacant))).await;
        // Fail instead of retrying, since the critical section mustn't wait for a shard that is down.
        let times = times.map_err(|error| Error::new(Code::OPERATION_FAILED, error.to_string()))?;
        self.finish(ok(), |change| {
            // `addShard` may have listed it meanwhile.
            if !is_vacant || change.table.database(database).is_some() {
                let home = change.table.shard_name(change.table.primary(database));
                return Err(Error::new(
                    Code::NAMESPACE_EXISTS,
                    format!("the database {database} already lives on {home}; leave out primaryShard"),
                ));
            }
            change.table.check_open(wanted)?;
            change.put_handover(database, times);
            change.put_database(database, change.table.shard_name(wanted).to_owned(), Vec::new());
            Ok(())
        })
        .await
    }

    /// Removes a dropped database from the catalog, unless it has been used again since the drop.
    pub(super) async fn forget_database(&self) -> Result<()> {
        let (table, database) = (self.cluster.table(), self.namespace.database());
        let primary = table.primary(database);
        let (oldest, is_empty) = (table.default_shard(), table.collections_in(database).next().is_none());
        let is_vacant = primary != oldest
            && is_empty
            && self.cluster.backend(oldest)?.has_primary()
            && unlisted_collections_on(&*self.cluster.backend(oldest)?, &table, database).await?.is_empty()
            && self.vacate(primary).await?;
        // Staying listed does no harm, whereas a critical section that waits for a shard does.
        let times =
            if is_vacant { timeout(MARK_WAIT, self.mark([primary, oldest])).await.ok() } else { None };
        let times = times.and_then(Result::ok);
        let is_unused = times.is_some() || (primary == oldest && is_empty);
        self.finish(ok(), |change| {
            times.into_iter().for_each(|times| change.put_handover(database, times));
            if is_unused {
                let zoned = change.table.zones().iter().filter(|zone| zone.ns.database() == database);
                zoned.for_each(|zone| change.put_zones(&zone.ns, Vec::new()));
                change.forget_database(database);
            }
            Ok(())
        })
        .await
    }

    /// Whether the database has nothing on `shard`. If so, it is in a critical section until the job ends.
    async fn vacate(&self, shard: ShardId) -> Result<bool> {
        let backend = self.cluster.backend(shard)?;
        let list = raw! { "listCollections" => 1, "nameOnly" => true };
        if !backend.read(self.namespace.database(), list.clone()).await?.is_empty() {
            return Ok(false);
        }
        self.freeze(std::slice::from_ref(self.namespace), &ShardSet::from_iter([shard]), Awaited::Writes)
            .await?;
        Ok(backend.read(self.namespace.database(), list).await?.is_empty())
    }
}

/// Checks that a set can serve as a shard.
pub async fn check_backend(backend: &Backend) -> Result<Membership> {
    let unfit = |cause: String| {
        Error::new(Code::OPERATION_FAILED, format!("{} can't be a shard: {cause}", backend.name))
    };
    let absence = backend.check_seeds().await?;
    let hello = backend.run("admin", raw! { "hello" => 1 }).await.map_err(|error| match absence {
        _ if error.is(Code::AUTHENTICATION_FAILED) => unfit(error.to_string()),
        Some(absence) => unfit(format!("{error}: {absence}")),
        None => unfit(format!("{error}; check that it runs as a replica set of that name")),
    })?;
    if hello.doc().int("maxWireVersion") < Some(WIRE_VERSION_MIN) {
        return Err(unfit("it is older than MongoDB 6.0; upgrade it".to_owned()));
    }
    check_account(backend).await.map_err(|error| unfit(error.to_string()))?;
    let options = backend
        .run("admin", raw! { "getCmdLineOpts" => 1 })
        .await
        .map_err(|error| unfit(error.to_string()))?;
    if options
        .doc()
        .doc("parsed")
        .and_then(|parsed| parsed.doc("sharding"))
        .is_some_and(|sharding| sharding.has("clusterRole"))
    {
        return Err(unfit(
            "it was started with --shardsvr or --configsvr; use a plain replica set".to_owned(),
        ));
    }
    backend.membership().await
}

pub async fn user_databases(backend: &Backend) -> Result<Vec<String>> {
    let reply = backend.run("admin", raw! { "listDatabases" => 1, "nameOnly" => true }).await?;
    let names = reply.doc().array("databases").docs().filter_map(|database| database.str("name"));
    Ok(names.filter(|name| !is_internal(name)).map(str::to_owned).collect())
}

fn clash(database: &str, backend: &Backend) -> Error {
    let message = format!(
        "{} has a database {database}, and so does the cluster, and the two can't be merged; add an empty replica set \
         instead, and copy this one's data in through a proxy",
        backend.name
    );
    Error::new(Code::OPERATION_FAILED, message)
}

//! What a replica set must be like to become a shard, beside its version and its account.

use super::databases::user_databases;
use crate::cluster::backend::{Backend, Membership};
use crate::cluster::catalog::MIRROR;
use crate::cluster::context::{Cluster, NOTES, SCRATCH};
use crate::cluster::fence::gate::Gate;
use crate::cluster::jobs::Listed;
use crate::cluster::jobs::last_writes::DROPS;
use crate::cluster::jobs::range_deletion::DIRECT_WRITES;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::OWN_DATABASE;
use crate::core::wire::{Doc, DocBuf};

/// What a removed shard keeps in its own database, none of which is anybody's data.
const BOOKKEEPING: [&str; 10] =
    [MIRROR, "gate", "tokens", "markers", DIRECT_WRITES, DROPS, "copiedUsers", "workspaces", NOTES, SCRATCH];

/// Refuses a set that may hold a part of some cluster's collections.
pub async fn check_free(cluster: &Cluster, backend: &Backend, gate: &Gate) -> Result<()> {
    let (cluster_id, set) = (cluster.catalog.cluster_id, &backend.name);
    let former = cluster.catalog.last_former_shard().await?;
    let was_removed = |shard| Some(shard) <= former && cluster.table().shard(shard).is_err();
    // A copy of a cluster of one shard keeps its id, so the catalog's address must tell the two apart.
    let members = cluster.catalog.backend().membership().await?;
    let mut homes =
        Vec::from_iter(cluster.catalog.identity().await?.former_homes.iter().map(|own| Membership::at(own)));
    homes.push(members.clone());
    let obeys_another = gate.counter.as_ref().is_some_and(|own| {
        homes.iter().all(|home| !Membership::at(&own.catalog).is_same_set(home))
            && own.members.id != members.id
    });
    let message = match gate.cluster {
        None => return Ok(()),
        Some(own) if own != cluster_id || obeys_another => {
            let cure = match has_only_bookkeeping(backend).await? {
                true => format!(
                    "it holds no data, so if that cluster no longer lists it, drop the database {OWN_DATABASE} on it"
                ),
                false => "it holds data of that cluster, which may be nowhere else. Run `shardgate remove-shard` there \
                          first; or, if that cluster has lost its catalog, rebuild the catalog or restore it from a \
                          backup, with `shardgate recover`"
                    .to_owned(),
            };
            format!("{set} is a shard of {}, and a replica set can serve only one; {cure}", gate.master())
        }
        Some(_) if gate.counter.as_ref().is_none_or(|counter| was_removed(counter.shard)) => return Ok(()),
        Some(_) => format!(
            "{set} has served this cluster, and this catalog has no record of its removal: either the catalog was \
             restored from before {set} was added, or {set} is a copy of a shard. Its data may be nowhere else; \
             bring back a later catalog, or add an empty replica set"
        ),
    };
    Err(Error::new(Code::ILLEGAL_OPERATION, message))
}

async fn has_only_bookkeeping(backend: &Backend) -> Result<bool> {
    let (own, databases) = tokio::try_join!(Listed::all(backend, OWN_DATABASE), user_databases(backend))?;
    Ok(databases.is_empty() && own.iter().all(|listed| BOOKKEEPING.contains(&listed.name())))
}

/// A lease needs a majority to store a write, which an arbiter can vote for but never do.
pub async fn check_arbiters(backend: &Backend) -> Result<()> {
    let hello = backend.run("admin", raw! { "hello" => 1 }).await?;
    // `hello` doesn't say which of the other members vote, so only the electable ones count.
    let [electable, arbiters] = ["hosts", "arbiters"].map(|field| hello.doc().array(field).iter().count());
    if arbiters == 0 || electable > (electable + arbiters) / 2 + 1 {
        return Ok(());
    }
    let message = format!(
        "{} has an arbiter, and too few electable members with data to spare one: with one of them down it would keep \
         its primary but store no majority write, and so serve no proxy, not even for reads; replace the arbiter \
         with a member that holds data",
        backend.name
    );
    Err(Error::new(Code::OPERATION_FAILED, message))
}

/// Gives `target` the default read and write concerns of `source`, which the proxies report as the cluster's.
pub async fn copy_default_concerns(source: &Backend, target: &Backend) -> Result<()> {
    let get = || raw! { "getDefaultRWConcern" => 1 };
    let (wanted, present) = tokio::try_join!(source.run("admin", get()), target.run("admin", get()))?;
    let changed = |field: &str, implicit: DocBuf| {
        let [wanted, present] = [&wanted, &present].map(|reply| reply.doc().doc(field));
        let (wanted, present) = (wanted.unwrap_or(implicit.doc()), present.unwrap_or(implicit.doc()));
        (wanted != present).then(|| wanted.to_buf())
    };
    let read = changed("defaultReadConcern", raw! { "level" => "local" });
    // mongod names no default where the implicit one is `w: 1`.
    let write = changed("defaultWriteConcern", raw! { "w" => 1, "wtimeout" => 0 });
    if read.is_none() && write.is_none() {
        return Ok(());
    }
    let command =
        raw! { "setDefaultRWConcern" => 1, "defaultReadConcern" => read, "defaultWriteConcern" => write };
    match target.run("admin", command.doc().with("writeConcern", majority())).await {
        Err(error) if !error.is_transient() => Err(unlike(target, command.doc(), &error)),
        result => result.map(drop),
    }
}

fn unlike(target: &Backend, command: Doc, error: &Error) -> Error {
    let cause = match error.is(Code::UNAUTHORIZED) {
        true => "the proxy's account lacks setDefaultRWConcern there".to_owned(),
        false => error.to_string(),
    };
    let message = format!(
        "{} can't be given the cluster's default read and write concerns ({cause}); run db.adminCommand({command:?}) \
         on it, and add it again",
        target.name
    );
    Error::new(Code::OPERATION_FAILED, message)
}

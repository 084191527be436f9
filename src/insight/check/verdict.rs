//! Compares a hidden document with what clients see under its `_id`.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::calm::Calm;
use super::scan::{Row, Standing};
use crate::cluster::catalog::Origin;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::Listed;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardSet};
use crate::core::wire::DocBuf;

pub enum Verdict {
    /// The cluster lacks the document, and should have it.
    Missing,
    /// The cluster already is as this write would leave it.
    Redundant,
    /// Only an operator can decide, for this reason.
    Conflict(String),
}

/// With `inserts_missing`, a document that the cluster lacks is wanted whatever its origin.
pub async fn on(
    cluster: &Arc<Cluster>,
    namespace: &Namespace,
    origin: Origin,
    document: &DocBuf,
    inserts_missing: bool,
) -> Result<Verdict> {
    let (live, table) = (live_versions(cluster, namespace, document).await?, cluster.table());
    let conflict = |cause: &str| Ok(Verdict::Conflict(cause.to_owned()));
    let or_insist = |cause: &str| conflict(&format!("{cause}; --insert-missing inserts it all the same"));
    match origin {
        Origin::Deleted | Origin::UnappliedDelete if live.is_empty() => return Ok(Verdict::Redundant),
        Origin::Deleted => return conflict("it was deleted there, and lives on in the cluster"),
        Origin::UnappliedDelete => {
            return conflict("a committed transaction deleted it, and another write kept it");
        }
        Origin::Overwritten => {
            return conflict("a committed transaction replaced this write, which no proxy acknowledged");
        }
        Origin::Change => {
            return conflict("the cluster's version may lack an update, whose changes are saved");
        }
        _ if live.contains(document) => return Ok(Verdict::Redundant),
        Origin::Unapplied if !live.is_empty() => {
            return conflict(
                "a committed transaction wrote this version, and another write changed the same fields",
            );
        }
        _ if !live.is_empty() => return conflict("the cluster has another document with this _id"),
        _ => {}
    }
    if let Some(Err(error)) = table.collection(namespace).map(|own| own.pattern.key_of(document.doc())) {
        return conflict(&format!("it has no valid key: {error}"));
    }
    let primary = cluster.backend(table.primary(namespace.database()))?;
    match origin {
        _ if inserts_missing => Ok(Verdict::Missing),
        Origin::Inserted | Origin::Misplaced => match Listed::read(&primary, namespace).await? {
            Some(_) => Ok(Verdict::Missing),
            None => or_insist("its collection no longer exists"),
        },
        Origin::Late => or_insist(
            "the cluster lacks it, but it may be an unacknowledged write by a proxy whose lease was revoked",
        ),
        _ => or_insist("the cluster lacks it, but it may have been deleted on purpose"),
    }
}

/// The documents with this one's `_id` that their shards own.
async fn live_versions(
    cluster: &Arc<Cluster>,
    namespace: &Namespace,
    document: &DocBuf,
) -> Result<Vec<DocBuf>> {
    let find = raw! {
        "find" => namespace.collection(), "filter" => raw! { "_id" => raw! { "$eq" => document.doc().get("_id") } },
        "readConcern" => raw! { "level" => "majority" },
    };
    let mut calm = Calm::for_documents(cluster, namespace);
    while let Some(table) = calm.next().await? {
        let collection = table.collection(namespace);
        let owned_on = async |shard| {
            let mut found = cluster.backend(shard)?.read(namespace.database(), find.clone()).await?;
            if let Some(collection) = collection {
                found.retain(|own| {
                    matches!(Row::new(shard, own.clone()).standing(collection), Standing::Owned)
                });
            }
            Ok::<_, Error>(found)
        };
        let primary = || ShardSet::from_iter([table.primary(namespace.database())]);
        let owners = collection.map_or_else(primary, |own| own.chunks.owners().clone());
        let found = try_join_all(owners.iter().map(owned_on)).await?;
        if calm.has_lasted(&table).await? {
            return Ok(found.concat());
        }
    }
    let cause = format!("DDL or moves kept changing {namespace}; repair it again when they have ended");
    Err(Error::new(Code::CONFLICTING_OPERATION, cause))
}

//! Bounds the wait for the catalog, so that a report can go on without it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use crate::cluster::backend::ReadPreference;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};

/// This is longer than the monitor takes to give up on a frozen primary, which is the more telling cause.
const LOAD_WAIT: Duration = Duration::from_secs(10);

/// Loads the latest routing, or says why the catalog doesn't give it.
pub async fn reload(cluster: &Arc<Cluster>) -> Result<()> {
    let silent = |_| {
        let set = &cluster.catalog.backend().name;
        Error::new(Code::EXCEEDED_TIME_LIMIT, format!("the catalog on {set} gave no answer in {LOAD_WAIT:?}"))
    };
    timeout(LOAD_WAIT, unless_catalog_is_down(cluster, cluster.reload())).await.map_err(silent)?.map(drop)
}

/// Gives up on `work` once the catalog has no primary. The work would otherwise wait out a whole failover.
pub async fn unless_catalog_is_down<T>(
    cluster: &Cluster,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let backend = &cluster.catalog.backend();
    tokio::select! {
        result = Box::pin(work) => result,
        () = backend.absence(ReadPreference::PRIMARY) => Err(Error::new(
            Code::NO_SUCH_MEMBER,
            format!("the catalog's replica set {} has no primary in reach", backend.name),
        )),
    }
}

//! Where a login finds its user.
//!
//! The oldest shard decides which users exist, so logins wait while it is down. But that is when an operator most
//! needs `shardgate status` and `shardgate doctor`. They may then use the other shards' copies of the users. A copy
//! may be out of date, so such a login is good only for one of these two reports.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::directory::{Directory, read_mechanisms, read_user};
use crate::cluster::auth::scram::Mechanism;
use crate::cluster::backend::{Backend, Lane};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::is_copied_user;
use crate::core::error::{Code, Error, Result};
use crate::core::wire::DocBuf;

/// The `appName` by which a client says that it wants only a report. It grants nothing.
pub const REPORT_APP_NAME: &str = "shardgate-report";

pub enum UserSource {
    OldestShard,
    /// The shards in reach, of which there is at least one.
    Copies(Vec<Arc<Backend>>),
}

impl UserSource {
    pub fn for_client(cluster: &Cluster, application: Option<&str>) -> Result<UserSource> {
        if application != Some(REPORT_APP_NAME) || cluster.default_backend()?.has_primary() {
            return Ok(UserSource::OldestShard);
        }
        let table = cluster.table();
        let shards = table.shards().iter().filter_map(|record| cluster.shard(record.number).ok());
        let leased = shards.filter(|shard| shard.backend.has_primary() && !shard.lease_left().is_zero());
        let copies = Vec::from_iter(leased.map(|shard| shard.backend.clone()));
        if copies.is_empty() {
            let cause = "no primary is in reach on any shard, so no login can be checked";
            let oldest = table.shard_name(table.default_shard());
            return Err(Error::new(
                Code::NO_SUCH_MEMBER,
                format!("{cause}; bring back a majority of the members of {oldest} first"),
            ));
        }
        Ok(UserSource::Copies(copies))
    }

    pub async fn mechanisms(&self, cluster: &Cluster, directory: &Directory) -> Result<Vec<Mechanism>> {
        match self {
            UserSource::OldestShard => directory.mechanisms(cluster).await.cloned(),
            UserSource::Copies(shards) => read_mechanisms(&shards[0]).await,
        }
    }

    /// Copies count only if they all agree, since a shard may have missed the user's last change.
    pub async fn look_up(&self, cluster: &Cluster, database: &str, name: &str) -> Result<Option<DocBuf>> {
        let UserSource::Copies(shards) = self else {
            return Directory::look_up(cluster, database, name).await;
        };
        let copies = try_join_all(shards.iter().map(|shard| read_copy(shard, database, name))).await?;
        let copies = copies.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        let agree = |pair: &[DocBuf]| {
            ["credentials", "roles"].iter().all(|field| pair[0].doc().get(field) == pair[1].doc().get(field))
        };
        Ok(copies.first().filter(|_| copies.windows(2).all(agree)).cloned())
    }
}

/// A shard's own users are not the cluster's.
async fn read_copy(shard: &Backend, database: &str, name: &str) -> Result<Option<DocBuf>> {
    let is_copied = Lane::Login.carry(is_copied_user(shard, database, name)).await?;
    Ok(read_user(shard, database, name).await?.filter(|_| is_copied))
}

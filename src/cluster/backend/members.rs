//! What tells a replica set from a copy of it, and how to find one that has changed its address.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use bson::oid::ObjectId;
use futures_util::future::join_all;
use mongodb::options::ServerAddress;
use serde::{Deserialize, Serialize};

use super::seeds::greet;
use super::{Backend, invalid, start_driver};
use crate::core::error::Result;
use crate::core::wire::{Doc, DocBuf};

/// The identity of a replica set. A copy has the original's name, but it gets another id if it is initiated
/// anew, and other members if it keeps the original's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// The set's `replicaSetId`.
    pub id: Option<ObjectId>,
    /// The set's address, as `set/host:port,host:port`.
    pub host: String,
}

impl Membership {
    /// The membership of a set of which only the address was recorded.
    pub fn at(host: &str) -> Self {
        Membership { id: None, host: host.to_owned() }
    }

    /// The name of the replica set.
    pub fn set(&self) -> &str {
        self.host.split('/').next().unwrap_or_default()
    }

    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.host.split_once('/').map_or("", |(_, hosts)| hosts).split(',')
    }

    /// Members are replaced one at a time, so two observations of one set that are close in time share a
    /// host.
    pub fn is_same_set(&self, other: &Membership) -> bool {
        self.id.zip(other.id).is_none_or(|(own, other)| own == other)
            && self.hosts().any(|own| other.hosts().any(|other| own.eq_ignore_ascii_case(other)))
    }

    pub fn has_same_hosts(&self, other: &Membership) -> bool {
        BTreeSet::from_iter(self.hosts()) == BTreeSet::from_iter(other.hosts())
    }
}

impl fmt::Display for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)
    }
}

impl Backend {
    /// Reads the set's id and members from its primary.
    pub async fn membership(&self) -> Result<Membership> {
        // Unlike replSetGetConfig, `$replData` needs no privilege.
        let hello = self.run("admin", raw! { "hello" => 1, "$replData" => 1 }).await?;
        let id = hello.doc().doc("$replData").and_then(|data| data.get("replicaSetId"));
        Ok(Membership {
            id: id.and_then(|id| id.bytes.try_into().ok()).map(ObjectId::from_bytes),
            host: format!("{}/{}", self.name, Vec::from_iter(hosts_in(hello.doc())).join(",")),
        })
    }

    /// The `hello` of each of these hosts that is a member of a set of this name, in their order.
    pub async fn greet_all(&self, hosts: impl Iterator<Item = &str>) -> Vec<DocBuf> {
        let answers = join_all(hosts.map(|host| greet(host, self.dialer.tls.load_full()))).await;
        let hellos = answers.into_iter().filter_map(|answer| Some(answer.ok()?.1));
        hellos.filter(|hello| hello.doc().str("setName") == Some(&self.name)).collect()
    }

    /// The members as listed by the first of these hosts that knows a primary. Returns `None` if the driver
    /// has already found that primary.
    pub async fn overlooked_members(&self, hosts: impl Iterator<Item = &str>) -> Option<Vec<String>> {
        let hello = self.greet_all(hosts).await.into_iter().find(|hello| hello.doc().has("primary"))?;
        let (primary, members) = (hello.doc().str("primary")?, self.topology.members());
        let is_known =
            members.iter().any(|own| own.is_primary && own.server.address.eq_ignore_ascii_case(primary));
        (!is_known).then(|| hosts_in(hello.doc()).map(str::to_owned).collect())
    }

    /// Starts discovery again. A driver can't be given new hosts, and takes the primary of a set that
    /// was restored for a stale one, since it has seen later elections.
    pub fn rediscover(&self, hosts: &[String]) -> Result<()> {
        let mut options = self.options.clone();
        options.hosts = hosts.iter().map(ServerAddress::parse).collect::<Result<_, _>>().map_err(invalid)?;
        self.driver.store(Arc::new(start_driver(&options, &self.topology)?));
        self.topology.trust.doubt();
        Ok(())
    }
}

/// The members that hold data and that clients can see.
pub fn hosts_in(hello: Doc<'_>) -> impl Iterator<Item = &str> {
    hello.array("hosts").values().chain(hello.array("passives").values()).filter_map(|host| host.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_is_known_by_its_id_and_one_member() {
        let set = |id, host: &str| Membership { id: Some(ObjectId::from_bytes([id; 12])), host: host.into() };
        let original = set(1, "rs/a:1,b:1");
        assert!(original.is_same_set(&set(1, "rs/B:1,c:1")));
        assert!(original.is_same_set(&Membership::at("rs/b:1")));
        assert!(!original.is_same_set(&set(1, "rs/a:2")));
        assert!(!original.is_same_set(&set(2, "rs/a:1,b:1")));
    }
}

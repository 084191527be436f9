//! Tells from a shard's gate whether the shard and the catalog belong together.
//!
//! Each shard has a *counter*, in its gate and in the catalog. The leader raises the gate's to one above
//! the catalog's, and then the catalog's to match, each time with a majority and only from those values.
//! Whatever fails or rolls back, the gate's is thus equal or one ahead. Any other difference means that
//! one side has lost what a majority had, and it stays, since the leader then raises neither.

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::gate::Gate;
use crate::cluster::backend::Membership;
use crate::core::error::{Code, Error};
use crate::core::routing::ShardId;
use crate::core::routing::records::ShardRecord;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    /// A set that is removed and added again gets a higher number, and starts to count anew.
    pub shard: ShardId,
    pub value: i64,
    /// The routing version at that time.
    pub version: i64,
    pub at: bson::DateTime,
    /// The shard's own replica set, by which a copy of it knows that it is one.
    #[serde(rename = "home")]
    pub members: Membership,
    /// The address of the catalog that it obeys.
    pub catalog: String,
    /// The cluster's shards at that time. A catalog from the past learns from these which it lacks.
    #[serde(default)]
    pub shards: Vec<ShardRecord>,
    /// The catalog's counters at that time. Without the catalog, these still show a shard from the past.
    #[serde(default)]
    pub reached: Vec<(ShardId, i64)>,
}

impl Counter {
    /// The name of the catalog's replica set.
    pub fn catalog_set(&self) -> &str {
        self.catalog.split('/').next().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objection {
    OtherCluster,
    /// The shard has lost writes that a majority had.
    Behind,
}

impl Gate {
    pub fn count_for(&self, shard: ShardId) -> i64 {
        self.counter.as_ref().filter(|counter| counter.shard == shard).map_or(0, |counter| counter.value)
    }

    /// `reached` is a value of the counter that was known before the gate was read linearizably.
    pub fn objection(&self, cluster_id: ObjectId, shard: ShardId, reached: i64) -> Option<Objection> {
        match self.cluster {
            Some(own) if own != cluster_id => Some(Objection::OtherCluster),
            // Only the first shard gets its gate after the catalog lists it.
            None if shard != ShardId::FIRST => Some(Objection::Behind),
            // The set has been added again, and it is the routing in hand that is old.
            _ if self.counter.as_ref().is_some_and(|counter| counter.shard > shard) => None,
            _ => (self.count_for(shard) < reached).then_some(Objection::Behind),
        }
    }

    /// Says how old the shard's data is, for a message.
    pub fn age(&self) -> String {
        match self.counter.as_ref().and_then(|counter| counter.at.try_to_rfc3339_string().ok()) {
            Some(time) => format!("its data is from {time}"),
            None => "it has no recent record of the cluster".to_owned(),
        }
    }

    /// Names the catalog that the shard obeys, for a message.
    pub fn master(&self) -> String {
        let known = self.counter.as_ref().map(|counter| format!(", whose catalog is on {}", counter.catalog));
        format!("another cluster{}", known.unwrap_or_default())
    }
}

impl Objection {
    pub fn to_error(self, shard: &str, gate: &Gate) -> Error {
        locked_out(match self {
            Objection::OtherCluster => format!(
                "the replica set at the address of the shard {shard} belongs to {}, so this proxy doesn't use it; \
                 if `shardgate recover` has run, restart the proxy with the new addresses. Otherwise correct the address with \
                 `shardgate add-shard`",
                gate.master()
            ),
            Objection::Behind => format!(
                "the shard {shard} was restored from the past or has lost data ({}), so it serves nothing; \
                 bring back its latest data, or run `shardgate recover` to go on without what it has lost",
                gate.age()
            ),
        })
    }
}

/// It has the code of a shard that is down, so that a job which can't go back waits for the cure.
pub fn locked_out(message: String) -> Error {
    Error::new(Code::NO_SUCH_MEMBER, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLUSTER: ObjectId = ObjectId::from_bytes([1; 12]);

    fn gate(shard: u16, value: i64) -> Gate {
        let (at, members) = (bson::DateTime::MIN, Membership::at("rs/a:1"));
        let (catalog, shards, reached) = Default::default();
        let counter =
            Counter { shard: ShardId(shard), value, version: 1, at, members, catalog, shards, reached };
        Gate { cluster: Some(CLUSTER), counter: Some(counter), ..Gate::default() }
    }

    #[test]
    fn only_a_counter_that_went_back_is_behind() {
        let judge = |gate: Gate, shard, reached| gate.objection(CLUSTER, ShardId(shard), reached);
        assert_eq!(judge(gate(2, 7), 2, 7), None);
        assert_eq!(judge(gate(2, 8), 2, 7), None);
        assert_eq!(judge(gate(2, 6), 2, 7), Some(Objection::Behind));
        // The set was the shard 2, and is now the shard 3.
        assert_eq!(judge(gate(2, 9), 3, 0), None);
        assert_eq!(judge(gate(2, 9), 3, 1), Some(Objection::Behind));
        assert_eq!(judge(gate(3, 1), 2, 9), None);
        // An earlier release kept no counters.
        assert_eq!(judge(Gate { counter: None, ..gate(2, 0) }, 2, 0), None);
        assert_eq!(judge(Gate::default(), 0, 0), None);
        assert_eq!(judge(Gate::default(), 0, 1), Some(Objection::Behind));
        assert_eq!(judge(Gate::default(), 2, 0), Some(Objection::Behind));
        assert_eq!(gate(2, 7).objection(ObjectId::new(), ShardId(2), 7), Some(Objection::OtherCluster));
    }
}

//! The points at which data, or a role, passed between shards. Change streams order events by them.

use bson::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Namespace, ShardId};

/// Each shard's cluster time at one routing change. Whatever clients did in `scope` after this record was
/// stored comes after each of these times.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OrderingPoint {
    pub version: i64,
    pub scope: Namespace,
    pub times: Vec<(ShardId, Timestamp)>,
    pub event: OrderingEvent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OrderingEvent {
    Data {},
    /// Until then, `from` was the primary shard of the databases in scope, except for those named.
    Primary {
        from: ShardId,
        except: Vec<String>,
    },
    Join {
        shard: ShardId,
    },
    Leave {
        shard: ShardId,
        /// This is empty if the shard was lost, and its last events with it.
        host: String,
    },
}

impl OrderingPoint {
    pub fn time_on(&self, shard: ShardId) -> Option<Timestamp> {
        self.times.iter().find(|(own, _)| *own == shard).map(|(_, time)| *time)
    }
}

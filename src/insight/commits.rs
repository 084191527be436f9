//! The commits on several shards that have yet to finish, though they should have.
//!
//! This asks no server, since a commit stays in doubt only during an outage.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::cluster::context::Cluster;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{DocBuf, List};
use crate::support::clock::Moment;

/// The commits that one shard has decided or is to decide, and that another has yet to follow.
#[derive(Default)]
pub struct InDoubt {
    pub shard: String,
    pub decider: String,
    ids: BTreeSet<String>,
    /// This is empty if only the decider's records are known, which name no collection.
    pub namespaces: BTreeSet<Namespace>,
    /// For how long this proxy has known the oldest.
    pub age: Duration,
    /// Whichever of the two shards this proxy can't use.
    pub waits_for: Option<String>,
}

pub fn in_doubt(cluster: &Cluster) -> Vec<InDoubt> {
    let (table, now, mut all) = (cluster.table(), Moment::now(), BTreeMap::new());
    let is_down = |id: &ShardId| {
        cluster.shard(*id).is_ok_and(|shard| !shard.backend.has_primary() || shard.lease_left().is_zero())
    };
    let mut note = |[shard, decider]: [ShardId; 2], id: &str, namespaces: &[Namespace], age: Duration| {
        let name = |id| table.shard_name(id).to_owned();
        let own = all.entry((shard, decider)).or_insert_with(|| InDoubt {
            shard: name(shard),
            decider: name(decider),
            waits_for: [decider, shard].into_iter().find(is_down).map(name),
            ..InDoubt::default()
        });
        own.ids.insert(id.to_owned());
        own.namespaces.extend(namespaces.iter().cloned());
        own.age = own.age.max(age);
    };
    for shard in table.shards().iter().filter_map(|record| cluster.shard(record.number).ok()) {
        let doubts = shard.sweeps.doubts();
        for (intent, age) in doubts.overdue(now) {
            note([shard.id, intent.decider.shard], &intent.id, &intent.namespaces, age);
        }
        // A participant may have gone down before any sweep saw its intent.
        for (decision, age) in doubts.overdue_decisions(now) {
            for participant in decision.participants.iter().copied().filter(is_down) {
                note([participant, shard.id], &decision.id, &[], age);
            }
        }
    }
    all.into_values().collect()
}

impl InDoubt {
    pub fn commits(&self) -> usize {
        self.ids.len()
    }

    pub fn collections(&self) -> String {
        match self.namespaces.is_empty() {
            true => "not known".to_owned(),
            false => Vec::from_iter(self.namespaces.iter().map(Namespace::as_str)).join(", "),
        }
    }

    /// Its row in `clusterStatus`.
    pub fn row(&self) -> DocBuf {
        raw! {
            "shard" => &self.shard, "commits" => self.commits() as i64,
            "namespaces" => self.namespaces.iter().map(Namespace::as_str).collect::<List>(),
            "seconds" => self.age.as_secs() as i64, "decidingShard" => &self.decider, "waitsFor" => &self.waits_for,
        }
    }
}

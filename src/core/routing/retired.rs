//! What must be remembered, for a while, of names that have stopped meaning a sharded collection.

use std::collections::HashMap;
use std::sync::Arc;

use bson::Timestamp;

use super::paged::Paged;
use super::records::{RETRY_WINDOW_MS, RetriesRecord};
use super::{Namespace, ShardId};

#[derive(Clone, Debug, Default)]
pub struct Retired {
    names: Paged<Namespace, Arc<Name>>,
    /// When the names were last searched for expired ones.
    cleaned_ms: i64,
}

#[derive(Clone, Debug)]
struct Name {
    name: Namespace,
    at_ms: i64,
    min_cluster_times: HashMap<ShardId, Timestamp>,
    /// The routing version at which each shard's sessions were last recorded for it.
    donors: HashMap<ShardId, i64>,
}

impl Retired {
    /// Names expire by the time of later ones, so that a table needs no clock.
    pub(super) fn load(&mut self, records: &[RetriesRecord]) {
        for (record, retired) in records.iter().filter_map(|record| Some((record, record.retired.as_ref()?)))
        {
            let at_ms = retired.at.timestamp_millis();
            if at_ms - self.cleaned_ms >= RETRY_WINDOW_MS {
                let old = self.names.clone();
                let expired = old.values().filter(|own| at_ms - own.at_ms >= RETRY_WINDOW_MS);
                expired.for_each(|own| self.names.remove(own.name.as_str()));
                self.cleaned_ms = at_ms;
            }
            let mut name = match self.names.get(retired.name.as_str()) {
                Some(name) => Name::clone(name),
                None => Name {
                    name: retired.name.clone(),
                    at_ms,
                    min_cluster_times: HashMap::new(),
                    donors: HashMap::new(),
                },
            };
            name.at_ms = name.at_ms.max(at_ms);
            let min_cluster_time =
                name.min_cluster_times.entry(record.shard).or_insert(retired.min_cluster_time);
            *min_cluster_time = retired.min_cluster_time.max(*min_cluster_time);
            if record.has_sessions() {
                let version = name.donors.entry(record.shard).or_default();
                *version = record.version.max(*version);
            }
            self.names.insert(retired.name.clone(), Arc::new(name));
        }
    }

    /// The shards that had the collection of this name, each with the version until which it did.
    pub(super) fn donors(&self, namespace: &Namespace) -> impl Iterator<Item = (&ShardId, &i64)> {
        self.names.get(namespace.as_str()).into_iter().flat_map(|name| &name.donors)
    }

    /// A read of the shard from before this time would mistake its part of the old collection for the whole.
    pub fn min_cluster_time(&self, namespace: &Namespace, shard: ShardId) -> Option<Timestamp> {
        self.names.get(namespace.as_str())?.min_cluster_times.get(&shard).copied()
    }
}

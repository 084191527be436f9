//! What must be remembered, for a while, of names that have stopped meaning a sharded collection.

use std::collections::HashMap;
use std::sync::Arc;

use bson::{Timestamp, Uuid};

use super::records::{RETRY_WINDOW_MS, RetriesRecord};
use super::{Namespace, ShardId};

#[derive(Debug, Default)]
pub struct Retired(HashMap<Namespace, Arc<Name>>);

#[derive(Clone, Debug, Default)]
struct Name {
    at_ms: i64,
    floors: HashMap<ShardId, Timestamp>,
    /// The last transaction number of each session, on any shard that had the collection.
    sessions: HashMap<Uuid, i64>,
}

impl Retired {
    /// Names expire by the time of later ones, so that a table needs no clock.
    pub(super) fn with(&self, records: &[RetriesRecord]) -> Retired {
        let mut names = self.0.clone();
        for (record, retired) in records.iter().filter_map(|record| Some((record, record.retired.as_ref()?)))
        {
            let at_ms = retired.at.timestamp_millis();
            names.retain(|_, name| at_ms - name.at_ms < RETRY_WINDOW_MS);
            let name = Arc::make_mut(names.entry(retired.name.clone()).or_default());
            name.at_ms = name.at_ms.max(at_ms);
            let floor = name.floors.entry(record.shard).or_insert(retired.floor);
            *floor = retired.floor.max(*floor);
            for (session, number) in record.sessions() {
                let last = name.sessions.entry(session).or_insert(number);
                *last = number.max(*last);
            }
        }
        Retired(names)
    }

    /// Whether this retryable write may have run on the collection that had the name.
    pub fn may_have_run(&self, namespace: &Namespace, session: Uuid, number: i64) -> bool {
        self.0.get(namespace).and_then(|name| name.sessions.get(&session)).is_some_and(|&last| last >= number)
    }

    /// A read of the shard from before this time would take its part for the whole.
    pub fn floor(&self, namespace: &Namespace, shard: ShardId) -> Option<Timestamp> {
        self.0.get(namespace)?.floors.get(&shard).copied()
    }
}

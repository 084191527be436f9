//! The retryable writes whose history a shard had when data left it. All collections share them.

use std::collections::HashMap;
use std::sync::Arc;

use bson::Uuid;

use super::ShardId;
use super::records::{RetriesRecord, SessionsRecord, binary};

/// A session's UUID, then its [`Last`], little-endian.
const ENTRY_BYTES: usize = 32;
const RECORD_ENTRIES_MAX: usize = 250_000;

/// One shard's sessions, each with its last transaction number. Clones share the map until one changes.
#[derive(Clone, Debug, Default)]
pub struct Sessions(Arc<HashMap<Uuid, Last>>);

/// A session's last transaction number.
#[derive(Clone, Copy, Debug)]
pub struct Last {
    pub number: i64,
    /// The routing version that first recorded this number. The write began before that version.
    pub since: i64,
}

impl Sessions {
    pub fn last(&self, session: Uuid) -> Option<Last> {
        self.0.get(&session).copied()
    }

    pub fn numbers(&self) -> impl Iterator<Item = (Uuid, i64)> {
        self.0.iter().map(|(session, last)| (*session, last.number))
    }

    /// Adds the sessions that the shard had before the change to the routing version `since`.
    pub fn record(&mut self, sessions: impl Iterator<Item = (Uuid, i64)>, since: i64) {
        self.merge(sessions.map(|(session, number)| (session, Last { number, since })));
    }

    /// Never lowers a number, since two moves may commit in another order than they read the shard.
    fn merge(&mut self, entries: impl Iterator<Item = (Uuid, Last)>) {
        for (session, new) in entries {
            let is_news =
                |old: Last| new.number > old.number || (new.number == old.number && new.since < old.since);
            if self.last(session).is_none_or(is_news) {
                Arc::make_mut(&mut self.0).insert(session, new);
            }
        }
    }

    pub fn records(&self, shard: ShardId, version: i64) -> Vec<SessionsRecord> {
        let mut bytes = Vec::with_capacity(self.0.len() * ENTRY_BYTES);
        for (session, last) in self.0.iter() {
            bytes.extend_from_slice(&session.bytes());
            bytes.extend_from_slice(&last.number.to_le_bytes());
            bytes.extend_from_slice(&last.since.to_le_bytes());
        }
        let record = |(part, bytes): (usize, &[u8])| SessionsRecord {
            id: format!("{}.{part}", shard.0),
            shard,
            version,
            sessions: binary(bytes.to_vec()),
        };
        bytes.chunks(RECORD_ENTRIES_MAX * ENTRY_BYTES).enumerate().map(record).collect()
    }
}

/// The sessions of every past donor, including shards that have been removed.
#[derive(Clone, Debug, Default)]
pub struct Donors(HashMap<ShardId, Sessions>);

impl Donors {
    pub fn of(&self, shard: ShardId) -> Option<&Sessions> {
        self.0.get(&shard)
    }

    /// Forgets what was recorded up to this version.
    pub(super) fn expire(&mut self, expired: i64) {
        for sessions in self.0.values_mut() {
            let live = sessions.0.iter().filter(|(_, last)| last.since > expired);
            sessions.0 = Arc::new(live.map(|(session, last)| (*session, *last)).collect());
        }
    }

    /// In format 1, each of the `retries` has sessions of its own.
    pub(super) fn load(&mut self, shared: &[SessionsRecord], retries: &[RetriesRecord], expired: i64) {
        for record in shared {
            let entries = record.sessions.bytes.chunks_exact(ENTRY_BYTES).filter_map(entry);
            self.0.entry(record.shard).or_default().merge(entries.filter(|(_, last)| last.since > expired));
        }
        for record in retries.iter().filter(|record| record.version > expired) {
            self.0.entry(record.shard).or_default().record(record.sessions(), record.version);
        }
    }
}

fn entry(bytes: &[u8]) -> Option<(Uuid, Last)> {
    let (session, rest) = bytes.split_first_chunk()?;
    let (number, since) = (i64::from_le_bytes(*rest.first_chunk()?), i64::from_le_bytes(*rest.last_chunk()?));
    Some((Uuid::from_bytes(*session), Last { number, since }))
}

#[cfg(test)]
mod tests {
    use super::super::fixture::MemoryCatalog;
    use super::super::records::Retirement;
    use super::super::{Namespace, Table};
    use super::*;

    const DONOR: ShardId = ShardId(0);

    fn session(number: u8) -> Uuid {
        Uuid::from_bytes([number; 16])
    }

    fn commit_migration(catalog: &mut MemoryCatalog, name: &str, sessions: &[(Uuid, i64)]) {
        let uuid = catalog.table.collection(&Namespace::new("d", name)).unwrap().record.uuid;
        catalog.commit(|change| change.put_retries(uuid, DONOR, sessions));
    }

    fn asks_donor(table: &Table, name: &str, session: Uuid, number: i64) -> bool {
        table.past_donors(table.collection(&Namespace::new("d", name)).unwrap(), session, number).count() == 1
    }

    #[test]
    fn an_older_reading_takes_nothing_away_and_each_write_expires_by_its_own_age() {
        let mut catalog = MemoryCatalog::new();
        ["d.a", "d.b", "d.c"].iter().for_each(|name| catalog.shard(name, r#"{"k": 1}"#, &[], |_| {}));
        commit_migration(&mut catalog, "a", &[(session(1), 5), (session(2), 5)]);
        let first = catalog.table.version;
        commit_migration(&mut catalog, "b", &[(session(1), 4), (session(3), 1)]);
        assert!([1, 2].iter().all(|&own| asks_donor(&catalog.table, "a", session(own), 5)));
        assert!(!asks_donor(&catalog.table, "a", session(1), 6));
        assert!(!asks_donor(&catalog.table, "c", session(1), 5));

        catalog.commit(|change| change.expired = first);
        assert!(asks_donor(&catalog.table, "b", session(3), 1));
        assert_eq!(catalog.table.sessions_of(DONOR).numbers().count(), 1);
    }

    #[test]
    fn a_dropped_name_refuses_only_the_writes_from_before_the_drop() {
        let (mut catalog, name) = (MemoryCatalog::new(), Namespace::new("d", "gone"));
        catalog.shard("d.a", r#"{"k": 1}"#, &[], |_| {});
        let min_cluster_time = bson::Timestamp { time: 1, increment: 0 };
        let retired = Some(Retirement { name: name.clone(), at: bson::DateTime::now(), min_cluster_time });
        let record = RetriesRecord::new(Uuid::new(), DONOR, 0, &[(session(1), 5), (session(2), 5)]);
        catalog.commit(|change| change.retire(vec![RetriesRecord { retired, ..record }]));
        commit_migration(&mut catalog, "a", &[(session(1), 5), (session(2), 6), (session(3), 1)]);
        let refused = [(1, 5), (2, 5), (2, 6), (3, 1)]
            .map(|(own, number)| catalog.table.may_have_run_before(&name, session(own), number));
        assert_eq!(refused, [true, true, false, false]);
    }
}

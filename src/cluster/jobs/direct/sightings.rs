//! For how long a client that was seen on one shard counts as using a collection, without I/O or a clock.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::connections::Connection;
use crate::core::routing::records::DirectClient;
use crate::core::routing::{Namespace, ShardId};
use crate::support::clock::Moment;

/// How long a use counts if the client has disconnected, or is a person's shell.
pub const QUIET_MIN: Duration = Duration::from_secs(10);
/// A use counts for longer while its application stays connected, since that may be between two requests.
const QUIET_AFTER_READ: Duration = Duration::from_secs(60);
const QUIET_AFTER_WRITE: Duration = Duration::from_secs(600);
const SHELLS: [&str; 3] = ["mongosh", "MongoDB Shell", "MongoDB Compass"];
/// The most clients that are named for each collection and shard.
const NAMED_MAX: usize = 10;

pub struct Use {
    pub namespace: Namespace,
    pub host: String,
    pub app_name: Option<String>,
    pub writes: bool,
}

/// Each client's last use, by collection, and then by host and `appName`.
#[derive(Default)]
pub struct Sightings(HashMap<Namespace, BTreeMap<(String, Option<String>), Last>>);

struct Last {
    used: Moment,
    wrote: Option<Moment>,
}

impl Sightings {
    pub fn note(&mut self, Use { namespace, host, app_name, writes }: Use, now: Moment) {
        let clients = self.0.entry(namespace).or_default();
        let last = clients.entry((host, app_name)).or_insert(Last { used: now, wrote: None });
        *last = Last { used: now, wrote: writes.then_some(now).or(last.wrote) };
    }

    /// Forgets the clients that have stopped.
    pub fn expire(&mut self, connections: &[Connection], now: Moment) {
        let is_active = |(host, app_name): &(String, Option<String>), last: &mut Last| {
            let is_shell = app_name.iter().any(|name| SHELLS.iter().any(|shell| name.starts_with(shell)));
            let is_own = |own: &Connection| own.host.as_ref() == Some(host) && own.app_name == *app_name;
            if is_shell || !connections.iter().any(is_own) {
                return now.since(last.used) < QUIET_MIN;
            }
            now.since(last.used) < QUIET_AFTER_READ
                || last.wrote.is_some_and(|at| now.since(at) < QUIET_AFTER_WRITE)
        };
        self.0.retain(|_, clients| {
            clients.retain(is_active);
            !clients.is_empty()
        });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The clients of a collection that has these names, each once. The writers come first.
    pub fn of(&self, names: &[Namespace], shard: ShardId) -> Vec<DirectClient> {
        let client = |((host, app_name), last): (&(String, Option<String>), &Last)| DirectClient {
            shard,
            host: host.clone(),
            app_name: app_name.clone(),
            writes: last.wrote.is_some(),
        };
        // Only the collection's own name can have writers, and it comes last.
        let seen = BTreeMap::from_iter(names.iter().filter_map(|name| self.0.get(name)).flatten());
        let mut clients = Vec::from_iter(seen.into_iter().map(client));
        clients.sort_by_key(|client| !client.writes);
        clients.truncate(NAMED_MAX);
        clients
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many seconds one use counts.
    fn counts_for(app_name: &str, writes: bool, is_connected: bool) -> u64 {
        let (namespace, host, app_name) = (Namespace::new("db", "c"), "10.0.0.1", Some(app_name.to_owned()));
        let connected = if is_connected { host } else { "10.0.0.2" };
        let connections =
            [Connection { host: Some(connected.to_owned()), app_name: app_name.clone(), driver: None }];
        let mut sightings = Sightings::default();
        sightings.note(
            Use { namespace: namespace.clone(), host: host.to_owned(), app_name, writes },
            Moment::default(),
        );
        let is_forgotten = |&seconds: &u64| {
            sightings.expire(&connections, Moment::default() + Duration::from_secs(seconds));
            sightings.of(std::slice::from_ref(&namespace), ShardId(0)).is_empty()
        };
        (0..1000).find(is_forgotten).unwrap()
    }

    #[test]
    fn a_connected_application_counts_for_long_and_a_shell_does_not() {
        assert_eq!([counts_for("till", true, true), counts_for("till", false, true)], [600, 60]);
        assert_eq!([counts_for("till", true, false), counts_for("mongosh 2.5.0", true, true)], [10, 10]);
    }
}

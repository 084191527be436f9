//! Turns the driver's monitoring events into a list of members.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use mongodb::ServerType;
use mongodb::error::ErrorKind;
use mongodb::event::EventHandler;
use mongodb::event::sdam::{SdamEvent, TopologyDescription};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Server;
use super::dialer::Dialer;
use super::gossip::Gossip;
use super::pool::Limits;
use super::trust::Trust;
use crate::core::wire::term_of_election;
use crate::support::settings::Settings;

pub struct Topology {
    members: ArcSwap<Vec<Member>>,
    /// Every member of the set by its address, whether it is up or down.
    servers: Mutex<HashMap<String, Arc<Server>>>,
    changed: Notify,
    pub trust: Trust,
    pub gossip: Arc<Gossip>,
    /// Counts the drivers that have watched the set. Events from all but the latest are ignored.
    watchers: AtomicU64,
    dialer: Arc<Dialer>,
    limits: Limits,
}

/// A primary or a secondary.
pub struct Member {
    pub server: Arc<Server>,
    pub is_primary: bool,
    pub tags: HashMap<String, String>,
    pub round_trip: Duration,
    pub wire_version: i32,
}

impl Topology {
    pub fn new(settings: &Settings, dialer: Arc<Dialer>) -> Self {
        Topology {
            members: ArcSwap::default(),
            servers: Mutex::default(),
            changed: Notify::new(),
            trust: Trust::default(),
            gossip: Arc::default(),
            watchers: AtomicU64::new(0),
            dialer,
            limits: Limits {
                size: settings.pool_size,
                wait: Duration::from_millis(settings.pool_wait_ms),
                workers: settings.threads,
            },
        }
    }

    /// The handler is a plain callback, because the driver's other kinds of handler can reorder events.
    pub fn handler(self: &Arc<Self>) -> EventHandler<SdamEvent> {
        let (topology, watcher) = (self.clone(), self.watchers.fetch_add(1, Relaxed) + 1);
        EventHandler::callback(move |event| match event {
            _ if topology.watchers.load(Relaxed) != watcher => {}
            SdamEvent::TopologyDescriptionChanged(event) => topology.describe(&event.new_description),
            SdamEvent::ServerHeartbeatSucceeded(event) => {
                if let (Ok(election), Ok(time)) =
                    (event.reply.get_object_id("electionId"), event.reply.get_datetime("localTime"))
                {
                    topology
                        .server(event.server_address.to_string())
                        .hear_term(term_of_election(election.bytes()));
                    topology.gossip.hear_wall_clock(*time);
                }
                let last_write =
                    event.reply.get_document("lastWrite").and_then(|last| last.get_datetime("lastWriteDate"));
                if let Ok(last_write) = last_write {
                    topology.server(event.server_address.to_string()).heard(*last_write);
                }
            }
            SdamEvent::ServerHeartbeatFailed(ref event)
                if let ErrorKind::Io(cause) = &*event.failure.kind =>
            {
                let server = topology.server(event.server_address.to_string());
                server.trim(&|_, _| true);
                // Only a timeout means that the requests in flight may wait for ever. If the member has died,
                // their own connections break, and otherwise they will be answered.
                if cause.kind() == io::ErrorKind::TimedOut {
                    server.pool.interrupt();
                }
            }
            SdamEvent::ServerClosed(event) => {
                drop(topology.servers.lock().remove(&event.address.to_string()))
            }
            _ => {}
        })
    }

    fn describe(&self, description: &TopologyDescription) {
        let members = description.servers().into_iter().filter_map(|(address, info)| {
            let is_primary = info.server_type() == ServerType::RsPrimary;
            (is_primary || info.server_type() == ServerType::RsSecondary).then(|| Member {
                server: self.server(address.to_string()),
                is_primary,
                tags: info.tags().cloned().unwrap_or_default(),
                round_trip: info.average_round_trip_time().unwrap_or_default(),
                wire_version: info.max_wire_version().unwrap_or_default(),
            })
        });
        let members = Arc::new(Vec::from_iter(members));
        if !self.members.swap(members.clone()).is_empty() && members.is_empty() {
            self.trust.doubt();
        }
        self.announce();
    }

    /// Wakes the requests that wait for a member.
    pub fn announce(&self) {
        self.changed.notify_waiters();
    }

    fn server(&self, address: String) -> Arc<Server> {
        let new =
            || Arc::new(Server::new(address.clone(), self.dialer.clone(), self.gossip.clone(), self.limits));
        self.servers.lock().entry(address.clone()).or_insert_with(new).clone()
    }

    pub fn members(&self) -> Guard<Arc<Vec<Member>>> {
        self.members.load()
    }

    pub fn servers(&self) -> Vec<Arc<Server>> {
        self.servers.lock().values().cloned().collect()
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }
}

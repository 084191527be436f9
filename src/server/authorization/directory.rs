//! The users that are logged in to this proxy. The oldest shard decides which users exist.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use bson::Uuid;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::sleep;

use crate::cluster::auth::scram::{Keys, Mechanism};
use crate::cluster::auth::{Privileges, User, needs_login};
use crate::cluster::backend::{Backend, Lane};
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::wire::{Doc, DocBuf, List};

const REFRESH_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Directory {
    users: Mutex<HashMap<(String, String), Weak<User>>>,
    serials: AtomicU64,
    mechanisms: OnceCell<Vec<Mechanism>>,
}

impl Directory {
    /// The authentication mechanisms that the oldest shard was started with.
    pub async fn mechanisms(&self, cluster: &Cluster) -> Result<&Vec<Mechanism>> {
        let read = async || read_mechanisms(&*cluster.default_backend()?).await;
        self.mechanisms.get_or_try_init(read).await
    }

    /// Reads a user from the oldest shard, with its credentials, privileges and restrictions.
    pub async fn look_up(cluster: &Cluster, database: &str, name: &str) -> Result<Option<DocBuf>> {
        read_user(&*cluster.default_backend()?, database, name).await
    }

    /// Registers the user whom [`Directory::look_up`] found, once a client has proved to be that user.
    pub fn admit(&self, cluster: &Cluster, found: Doc, keys: Keys) -> Arc<User> {
        let (new, id) = (unregistered_user(found, keys), id_of(cluster, found));
        let mut users = self.users.lock();
        let entry = users.entry((new.database.clone(), new.name.clone())).or_default();
        if let Some(known) = entry.upgrade() {
            if known.id == id && !known.is_dropped() {
                known.keys.store(new.keys.into_inner());
                return known;
            }
            known.is_dropped.store(true, Relaxed);
        }
        let user = Arc::new(User { serial: self.serials.fetch_add(1, Relaxed) + 1, id, ..new });
        *entry = Arc::downgrade(&user);
        user
    }

    pub async fn refresh(&self, cluster: &Cluster) -> Result<()> {
        let users: Vec<_> = {
            let mut users = self.users.lock();
            users.retain(|_, user| user.strong_count() > 0);
            users.values().filter_map(Weak::upgrade).filter(|user| !user.is_dropped()).collect()
        };
        for users in users.chunks(100) {
            refresh(cluster, users).await?;
        }
        Ok(())
    }

    /// Follows changes that came through other proxies, for as long as it is polled.
    pub async fn stay_fresh(&self, cluster: &Cluster) {
        loop {
            sleep(REFRESH_PERIOD).await;
            if let Err(error) = self.refresh(cluster).await {
                tracing::debug!(%error, "can't read the users' privileges");
            }
        }
    }
}

pub(super) async fn read_mechanisms(shard: &Backend) -> Result<Vec<Mechanism>> {
    let command = raw! { "getParameter" => 1, "authenticationMechanisms" => 1 };
    let reply = shard.run_in(Lane::Login, None, command).await?;
    let names = reply.doc().array("authenticationMechanisms").values();
    Ok(names.filter_map(|name| Mechanism::named(name.as_str()?)).collect())
}

pub async fn read_user(shard: &Backend, database: &str, name: &str) -> Result<Option<DocBuf>> {
    let command = raw! {
        "usersInfo" => raw! { "user" => name, "db" => database },
        "showCredentials" => true, "showPrivileges" => true, "showAuthenticationRestrictions" => true,
    };
    let reply = shard.run_in(Lane::Login, None, command).await?;
    Ok(reply.doc().array("users").docs().next().map(|user| reply.share(user)))
}

/// The user that `usersInfo` has shown. It has no serial of its own yet, so nothing may reach a shard as this user.
pub fn unregistered_user(found: Doc, keys: Keys) -> User {
    let text = |field| found.str(field).unwrap_or_default().to_owned();
    User {
        name: text("user"),
        database: text("db"),
        serial: u64::MAX,
        keys: ArcSwap::from_pointee(keys),
        privileges: ArcSwap::from_pointee(Privileges::new(found.array("inheritedPrivileges"))),
        id: None,
        is_dropped: false.into(),
    }
}

/// Reads the user's current privileges. While the oldest shard has no primary, the last known ones apply.
pub async fn fresh_privileges(user: &Arc<User>, cluster: &Cluster, command: &str) -> Result<Arc<Privileges>> {
    if cluster.default_backend()?.has_primary() {
        refresh(cluster, std::slice::from_ref(user)).await?;
    }
    if user.is_dropped() { Err(needs_login(command)) } else { Ok(user.privileges.load_full()) }
}

async fn refresh(cluster: &Cluster, users: &[Arc<User>]) -> Result<()> {
    let names: List =
        users.iter().map(|user| raw! { "user" => &user.name, "db" => &user.database }).collect();
    let command = raw! { "usersInfo" => names, "showPrivileges" => true };
    let reply = cluster.default_backend()?.run_in(Lane::Login, None, command).await?;
    for user in users {
        let is_it =
            |found: &Doc| found.str("user") == Some(&user.name) && found.str("db") == Some(&user.database);
        match reply.doc().array("users").docs().find(is_it).filter(|&found| id_of(cluster, found) == user.id)
        {
            Some(found) => {
                user.privileges.store(Arc::new(Privileges::new(found.array("inheritedPrivileges"))))
            }
            None => {
                user.is_dropped.store(true, Relaxed);
                user.privileges.store(Arc::default());
            }
        }
    }
    Ok(())
}

/// Gives `None` for the proxy's own account, since that has a different id on each shard.
fn id_of(cluster: &Cluster, found: Doc) -> Option<Uuid> {
    let is_own = cluster
        .backends()
        .iter()
        .filter_map(|set| set.account())
        .any(|own| own.is(found.str("db"), found.str("user")));
    found.get("userId")?.as_uuid().filter(|_| !is_own)
}

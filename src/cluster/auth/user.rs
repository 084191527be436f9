//! A user who has logged in.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use bson::Uuid;
use sha2::{Digest, Sha256};

use super::Privileges;
use super::scram::Keys;

pub struct User {
    pub name: String,
    pub database: String,
    /// A number that tells this user from every other, including an earlier user of the same name.
    pub serial: u64,
    /// The SCRAM keys from the latest login, which therefore match the latest password.
    pub keys: ArcSwap<Keys>,
    pub privileges: ArcSwap<Privileges>,
    /// The user's `userId` on the oldest shard.
    pub id: Option<Uuid>,
    pub is_dropped: AtomicBool,
}

impl User {
    pub fn is_dropped(&self) -> bool {
        self.is_dropped.load(Relaxed)
    }

    /// The `uid` by which mongod tells this user's sessions from those of others.
    pub fn digest(&self) -> [u8; 32] {
        Sha256::digest(format!("{}@{}", self.name, self.database)).into()
    }

    /// 0 stands for the proxy, and for every client if there is no authentication.
    pub fn serial_of(user: Option<&Arc<User>>) -> u64 {
        user.map_or(0, |user| user.serial)
    }
}

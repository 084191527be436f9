//! What `listMoves` says about the cursors and transactions that are in the way.

use crate::cluster::auth::{Resource, User};
use crate::cluster::context::Cluster;
use crate::cluster::context::waits::{Obstacle, Range, Waits};
use crate::core::error::Result;
use crate::core::routing::Table;
use crate::core::wire::{Doc, DocBuf, List};

/// How many obstacles one row names, and how many all rows do, which keeps the reply small.
const ROW_OBSTACLES_MAX: usize = 10;
const OBSTACLES_MAX: usize = 2000;
/// The fields that need the `inprog` privilege, as they do in `currentOp`.
const PRIVATE: [&str; 5] = ["id", "client", "appName", "user", "cure"];

pub struct Namer {
    waits: Waits,
    shows_clients: bool,
    room: usize,
}

impl Namer {
    pub async fn new(cluster: &Cluster, table: &Table, user: Option<&User>) -> Result<Namer> {
        Ok(Namer {
            waits: Waits::read(cluster, table).await.with_holders(cluster).await?,
            shows_clients: user.is_none_or(|user| user.privileges.load().allow("inprog", Resource::Cluster)),
            room: OBSTACLES_MAX,
        })
    }

    /// Describes what is in the way of these ranges, or returns `None` if nothing is.
    pub fn held_up_by(&mut self, ranges: &[Range]) -> Option<List> {
        let obstacles = Some(self.waits.obstacles(ranges)).filter(|obstacles| !obstacles.is_empty())?;
        let named = obstacles.iter().take(ROW_OBSTACLES_MAX.min(self.room));
        let named: List = named.map(|obstacle| self.describe(obstacle)).collect();
        self.room -= named.len();
        Some(named)
    }

    fn describe(&self, obstacle: &Obstacle) -> DocBuf {
        match obstacle {
            Obstacle::Holder(holder) => {
                let holder = holder.doc();
                let mut row = holder.without(if self.shows_clients { &[] } else { &PRIVATE });
                row.put("ageSeconds", seconds_since(holder, "began"));
                row.put("idleSeconds", seconds_since(holder, "lastUsed"));
                let hidden = "A user with the action inprog is shown its client, and how to end it.";
                row.put("cure", (!self.shows_clients).then_some(hidden)).finish()
            }
            Obstacle::Proxy(name) => raw! {
                "kind" => "proxy", "proxy" => *name,
                "cure" => "This proxy runs a command from before the move, has stopped responding, or is of a \
                           release that names no cursors. currentOp shows its work on the shards under this appName.",
            },
        }
    }
}

fn seconds_since(holder: Doc, field: &str) -> Option<i64> {
    let then = holder.get(field)?.as_millis()?;
    Some(bson::DateTime::now().timestamp_millis().saturating_sub(then).max(0) / 1000)
}

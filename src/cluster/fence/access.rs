//! What the fence needs from the world. The live implementations are in `context`, and the simulator
//! has its own, so both run the same drivers.

use std::sync::Arc;
use std::time::Duration;

use super::gate::{Entry, Gate, RevocationEvent};
use super::ledger::Ledger;
use super::{Fence, LeasedShard};
use crate::cluster::backend::Trust;
use crate::core::error::Result;
use crate::core::routing::Table;
use crate::core::wire::Timestamp;
use crate::support::clock::Clock;

/// A gate, with the shard's cluster time when it was read.
pub type Sight = (Gate, Option<Timestamp>);

#[derive(Clone, Copy)]
pub enum ReadLevel {
    Local,
    Linearizable,
}

#[derive(Clone, Copy, Debug)]
pub enum LedgerView {
    Local,
    Linearizable,
    /// One moment that a majority has: this one, or else a recent one. The other views may miss a record that
    /// comes or goes while they read.
    Snapshot(Option<Timestamp>),
}

/// One shard's gate. Each write waits for a majority, except for an acknowledgement.
pub trait GateAccess {
    /// Gives the gate even if it is another cluster's.
    async fn inspect_gate(&self, level: ReadLevel) -> Result<Sight>;

    /// Gives an empty gate in place of another cluster's.
    async fn read_gate(&self, level: ReadLevel) -> Result<Sight>;

    /// Returns once the primary's majority snapshot has this time.
    async fn read_gate_after(&self, time: Timestamp) -> Result<()>;

    async fn raise_gate(&self, version: i64) -> Result<Gate>;

    async fn register(&self, name: &str, entry: &Entry) -> Result<Gate>;

    /// Changes nothing unless the gate lists `name`.
    async fn acknowledge(&self, name: &str, entry: &Entry) -> Result<()>;

    async fn unregister(&self, name: &str) -> Result<()>;

    async fn revoke(&self, name: &str) -> Result<()>;

    /// Keeps the earlier time if the event already has one, since both are true.
    async fn stamp_revocation(&self, name: &str, event: RevocationEvent, time: Timestamp) -> Result<()>;

    async fn forget_revocation(&self, name: &str) -> Result<()>;
}

/// The way to one shard's replica set.
pub trait ShardAccess: GateAccess {
    type Clock: Clock;

    fn clock(&self) -> &Self::Clock;

    fn name(&self) -> &str;

    fn trust(&self) -> &Trust;

    fn has_primary(&self) -> bool;

    async fn latest_time(&self) -> Result<Timestamp>;

    /// Gives the term of a primary that a majority follows, once that majority has all that the primary had when
    /// this was called.
    async fn confirm_term(&self) -> Result<i64>;

    /// Whether any member may still have a connection of this registration.
    async fn is_connected(&self, name: &str) -> Result<bool>;

    /// Returns once the primary runs nothing, and has no transaction open, for this registration.
    async fn kill_operations(&self, name: &str) -> Result<()>;

    /// Reads the records of commits on the primary.
    async fn read_ledger(&self, view: LedgerView) -> Result<Ledger>;

    /// Learns how to tell the replica set the cluster time. No lease is renewed without that.
    async fn learn_keys(&self) -> Result<()>;

    /// Refreshes what requests must know of the replica set's settings. It runs beside each renewal.
    async fn learn_defaults(&self);

    /// `is_unwanted` gets each idle connection's `appName`, and the time for which it has been idle.
    fn close_idle(&self, is_unwanted: impl Fn(&str, Duration) -> bool);
}

/// The proxy to which a fence belongs.
pub trait FenceOwner {
    type Shard: ShardAccess;

    fn fence(&self) -> &Fence<Self::Shard>;

    /// Awaits `reading`, and fails if the gate shows that the shard and the catalog don't belong together.
    async fn examine(
        &self,
        shard: &LeasedShard<Self::Shard>,
        reading: impl Future<Output = Result<Sight>>,
    ) -> Result<Sight>;

    /// Gives a table with everything that the catalog had committed before the call.
    async fn load_routing(&self) -> Result<Arc<Table>>;

    /// Has the routing loaded soon, without waiting for it.
    fn want_routing(&self);
}

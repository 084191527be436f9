//! Stands in for a snapshot read outside a transaction. The real code picks and checks its time.

use std::rc::Rc;

use super::ledgers::ModelLedgers;
use super::requests::{Routed, find_command};
use super::{Level, Proxy};
use crate::cluster::commit::snapshot::Pauses;
use crate::cluster::fence::ledger::SWITCH;
use crate::cluster::session::rerouted;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::sim::executor::SECOND;
use crate::sim::model::{Concern, Event, Id, KEYS, Marks, Member};
use crate::sim::world::Safeguard;

impl Proxy {
    /// Reads a whole collection at the time that the client names, or else at a new one, which it gives too.
    pub async fn read_snapshot(
        self: &Rc<Self>,
        collection: Id,
        named: Option<Timestamp>,
    ) -> Result<(Timestamp, Vec<(Id, Marks)>)> {
        let (ids, ledgers) = (collection * KEYS..(collection + 1) * KEYS, ModelLedgers(self));
        let (pin, Routed { access, parts, .. }) =
            self.route(collection, find_command(&ids, Some("snapshot"))).await?;
        self.reach("pick time", parts[0].shard).await;
        // A read may wait for another's choice of a time, and a move doesn't wait for the read.
        if !self.world.is_calm.get() && self.world.chance(15) {
            self.world.wait_for_step("await readers", 3 * SECOND).await;
            self.world.sleep(self.world.roll(0..SECOND)).await;
        }
        let snapshot = match named {
            Some(time) => {
                // A driver carries the cluster time from one proxy to the next.
                self.cluster_time.update(|own| own.max(time));
                self.snapshots.at(time)
            }
            None => self.snapshots.latest(&ledgers).await,
        };
        snapshot.check(&ledgers, &access.shards, &access.namespaces).await?;
        let is_rerouted = !pin.table.routes_alike(&self.table(), &access.namespaces[0]);
        if is_rerouted && self.world.has(Safeguard::RoutingCheckAfterTime) {
            return Err(rerouted(&access.namespaces));
        }
        if parts.iter().any(|part| Some(snapshot.time) < part.min_cluster_time) {
            return Err(Error::new(Code::SNAPSHOT_TOO_OLD, "a chunk has moved since that time"));
        }
        note!(self.world, "{self} reads db.{collection} at {} by v{}", snapshot.time, pin.table.version);
        let (found, _) = self.drain(pin, parts, ids, Level::Snapshot(snapshot.time)).await?;
        Ok((snapshot.time, found))
    }
}

impl Pauses for ModelLedgers<'_> {
    async fn pause_commits(&self, shard: ShardId, is_paused: bool) -> Result<()> {
        self.0.world.count("pauses of commits");
        let update = move |member: &Rc<Member>| {
            if member.latest().data.ledger.contains_key(SWITCH) {
                set_switch(member, is_paused);
            }
            Ok(())
        };
        self.0.link(shard).run(Concern::Local, update).await
    }

    async fn reach_time(&self, shard: ShardId, time: Timestamp) -> Result<()> {
        let note = move |member: &Rc<Member>| {
            if member.latest().time < time {
                member.hear(time);
                member.write(Event::Nothing, |_| {});
            }
            Ok(())
        };
        self.0.link(shard).run(Concern::Majority, note).await
    }
}

/// Whether a reader has asked the member's commits to wait.
pub fn is_paused(member: &Member) -> bool {
    member.latest().data.ledger.get(SWITCH).is_some_and(|switch| switch.doc().flag("paused"))
}

pub fn set_switch(member: &Member, is_paused: bool) {
    let switch = raw! { "_id" => SWITCH, "paused" => is_paused };
    if member.latest().data.ledger.get(SWITCH) != Some(&switch) {
        member.write(Event::Nothing, |data| {
            _ = Rc::make_mut(&mut data.ledger).insert(SWITCH.to_owned(), switch)
        });
    }
}

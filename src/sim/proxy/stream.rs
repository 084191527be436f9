//! The change stream of a modelled donor, and the other reads and writes by which a copy follows it.

use std::rc::Rc;

use bson::Uuid;

use super::Proxy;
use crate::cluster::jobs::copy::access::ChangeFeed;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::{Timestamp, ValueBuf};
use crate::sim::executor::MILLISECOND;
use crate::sim::model::{Concern, Event, Id, KEYS, Member, Reply, refusal};
use crate::sim::world::Safeguard;

pub struct Stream {
    proxy: Rc<Proxy>,
    donor: ShardId,
    collection: Id,
    /// The member that has the change stream, and how far it has read.
    stream: Option<(Rc<Member>, Timestamp)>,
    marker: u64,
    marked: Timestamp,
    time: Timestamp,
}

impl Stream {
    pub fn since(proxy: &Rc<Proxy>, donor: ShardId, collection: Id, time: Timestamp) -> Stream {
        Stream { proxy: proxy.clone(), donor, collection, stream: None, marker: u64::MAX, marked: time, time }
    }
}

impl ChangeFeed for Stream {
    fn time(&self) -> Timestamp {
        self.time
    }

    fn marked(&self) -> Timestamp {
        self.marked
    }

    async fn mark(&mut self) -> Result<()> {
        self.marker = self.proxy.world.serial();
        self.marked = self.proxy.write_marker(self.donor, self.marker).await?;
        Ok(())
    }

    async fn read_dirty(&mut self) -> Result<(Vec<ValueBuf>, bool)> {
        let (world, link) = (&self.proxy.world, self.proxy.link(self.donor));
        let (member, mut position) = match self.stream.take() {
            Some(stream) => stream,
            None => (link.primary().await?, self.time),
        };
        // The member holds the request until it has an event.
        let waiting = member.commit_time().saturating_sub(world.now()).min(250 * MILLISECOND);
        world.sleep(waiting).await;
        let entries = self
            .proxy
            .get_more(self.donor, member.clone(), move |member| Ok(member.events_after(position)))
            .await?;
        let (mut dirty, mut has_marker) = (Vec::new(), false);
        for entry in &entries {
            position = entry.time;
            let is_ours = |id: &&Id| **id / KEYS == self.collection;
            match &entry.event {
                Event::Marker(marker) if *marker == self.marker => has_marker = true,
                Event::Changed(ids) | Event::Committed(ids) if ids.iter().any(|id| is_ours(&id)) => {
                    dirty.extend(ids.iter().filter(is_ours).map(|id| ValueBuf::new(*id)));
                }
                _ => continue,
            }
            self.time = self.time.max(entry.time);
        }
        if dirty.is_empty() && !has_marker {
            world.sleep(250 * MILLISECOND - waiting).await;
            if link.primary().await?.term != member.term {
                return Err(Error::new(Code::HOST_UNREACHABLE, "the donor has a new primary"));
            }
        }
        self.stream = Some((member, position));
        Ok((dirty, has_marker))
    }
}

impl Proxy {
    /// A cursor outlives a step-down, but not a roll-back.
    pub(super) async fn get_more<T: 'static>(
        &self,
        shard: ShardId,
        member: Rc<Member>,
        read: impl FnOnce(&Member) -> Result<T> + 'static,
    ) -> Result<T> {
        let serve = |reply: Reply<T>| {
            let member = reply.member.follows.borrow().clone().unwrap_or_else(|| reply.member.clone());
            reply.give(if member.has_stepped_down() {
                Err(refusal(Code::CURSOR_KILLED))
            } else {
                read(&member)
            });
        };
        self.link(shard).send(member, serve).await
    }

    pub(super) async fn write_marker(&self, donor: ShardId, marker: u64) -> Result<Timestamp> {
        let write = move |member: &Rc<Member>| Ok(member.write(Event::Marker(marker), |_| {}));
        self.link(donor).run(Concern::Majority, write).await
    }

    pub(super) async fn sessions_on(&self, shard: ShardId) -> Result<Vec<(Uuid, i64)>> {
        let read = |member: &Rc<Member>| Ok(member.latest().data.sessions.clone());
        let sessions = self.link(shard).run(Concern::Local, read).await?;
        let sessions = sessions.iter().filter(|_| self.world.has(Safeguard::RetryRecord));
        Ok(sessions.map(|(client, session)| (Uuid::from_bytes([*client; 16]), session.number)).collect())
    }
}

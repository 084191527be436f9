//! Mirrors `jobs/mover/mod.rs`, `transfer.rs` and `jobs/changes.rs`.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bson::Uuid;

use super::Proxy;
use super::jobs::Leader;
use super::token::TokenSession;
use crate::catalog::{JobRecord, Task};
use crate::error::{Code, Error, Result};
use crate::jobs::mover::machine::{Action, Mover, Outcome, Work};
use crate::jobs::mover::steps::{Move, Step};
use crate::jobs::token::is_worth_retrying;
use crate::routing::ShardId;
use crate::sim::executor::MILLISECOND;
use crate::sim::model::{Concern, Event, Id, KEYS, Marks, Member, Role, collection_of, ids_of, refusal};
use crate::sim::world::Safeguard;
use crate::wire::{Timestamp, ValueBuf};

const BATCH_DOCUMENTS_MAX: usize = 3;
const BATCH_TRIES_MAX: u32 = 12;

struct Driver<'a> {
    leader: &'a Leader,
    order: &'a Move,
    ids: Range<Id>,
    transfer: Option<Transfer>,
}

struct Transfer {
    proxy: Rc<Proxy>,
    donor: ShardId,
    recipient: ShardId,
    ids: Range<Id>,
    /// The member that has the cursor, and the first `_id` that it has yet to give.
    scan: Option<(Rc<Member>, Id)>,
    /// The member that has the change stream, and how far it has read.
    stream: Option<(Rc<Member>, Timestamp)>,
    marker: u64,
    /// Of the start, or of the latest event.
    time: Timestamp,
    session: TokenSession,
    /// The time of our last write on the recipient.
    floor: Timestamp,
}

pub async fn run(leader: &Leader, job: &JobRecord) {
    let (proxy, clock) = (&leader.proxy, &leader.proxy.process);
    let Task::Move(spec) = &job.task else { panic!("only moves are modelled") };
    let order = Move { job: job.id, namespace: job.scope.clone(), spec: spec.clone() };
    let ids = ids_of(collection_of(&job.scope), &order.chunk(&proxy.table()).unwrap().1.range);
    let (hold_limit, verifies) = (Duration::from_millis(proxy.world.hold_limit_ms), proxy.world.chance(50));
    let mut mover = Mover::new(order.clone(), hold_limit, verifies, clock.now());
    let mut driver = Driver { leader, order: &order, ids: ids.clone(), transfer: None };
    let mut outcome = Ok(Outcome::Done);
    while let Some(action) = mover.next(outcome, &proxy.table(), clock.now()) {
        note!(proxy.world, "{proxy} move of {ids:?} to {:?}: {}", spec.to, action.name());
        let donor = order.chunk(&proxy.table()).unwrap().1.shard;
        proxy.reach(action.name(), *proxy.world.pick(&[donor, spec.to])).await;
        let release = mover.release_at(&action);
        let mut acting = std::pin::pin!(driver.act(action));
        outcome = match release {
            None => acting.await,
            Some(release) => match clock.timeout(release.since(clock.now()), &mut acting).await {
                Some(outcome) => outcome,
                None => {
                    note!(proxy.world, "{proxy} move of {ids:?}: release");
                    proxy.world.count("released holds");
                    tokio::join!(acting, leader.commit(|change| order.apply(Step::Release, change))).0
                }
            },
        };
        if let Err(error) = &outcome {
            note!(proxy.world, "{proxy} move of {ids:?}: {error}");
        }
        if !proxy.world.is_calm.get() && proxy.world.roll(0..300) == 0 {
            proxy.world.count("cancelled moves");
            mover.cancel();
        }
    }
}

impl Driver<'_> {
    async fn act(&mut self, action: Action) -> Result<Outcome> {
        let (proxy, to) = (&self.leader.proxy, self.order.spec.to);
        match action {
            Action::Commit(step) => {
                if matches!(step, Step::RollBack { .. }) && self.order.incoming(&proxy.table()).is_some() {
                    proxy.world.count("roll-backs");
                }
                if let Step::RollBack { reply: Some(reply) } = &step
                    && reply.doc().str("errmsg").is_some_and(|message| message.contains("differs"))
                {
                    proxy.world.count("copies found faulty");
                }
                self.leader.commit(|change| self.order.apply(step, change)).await?;
            }
            Action::Pass(barriers) | Action::PassOrMakeWay(barriers) => proxy.pass(&barriers).await?,
            Action::AwaitRouting(version) => {
                drop(proxy.routes.wait_for(|table| table.version > version).await)
            }
            Action::Pause(duration) => proxy.process.sleep(duration).await,
            Action::Reach(_) => {}
            Action::Prepare { .. } => return self.prepare().await,
            Action::Begin { from, token, .. } => {
                self.transfer = None;
                self.transfer = Some(Transfer::begin(proxy, self.ids.clone(), from, to, token).await?);
            }
            Action::Transfer(work) => {
                return self.transfer.as_mut().expect("the copy should have begun").perform(work).await;
            }
        }
        Ok(Outcome::Done)
    }

    async fn prepare(&self) -> Result<Outcome> {
        let (to, ids) = (self.order.spec.to, self.ids.clone());
        let time = self.leader.proxy.latest_time(to).await?;
        let find = |member: &Rc<Member>| Ok(member.latest().data.documents_in(ids).next());
        match self.leader.proxy.link(to).run(Concern::Local, find).await? {
            None => Ok(Outcome::Prepared { uuid: Uuid::from_bytes([to.0 as u8; 16]), time }),
            Some((id, _)) => {
                Err(Error::new(Code::OPERATION_FAILED, format!("the recipient already has {id}")))
            }
        }
    }
}

impl Transfer {
    async fn begin(
        proxy: &Rc<Proxy>,
        ids: Range<Id>,
        donor: ShardId,
        to: ShardId,
        token: i64,
    ) -> Result<Self> {
        let session = TokenSession::claim(proxy, to, (ids.start / KEYS, Role::Copy), token).await?;
        let marker = proxy.world.serial();
        let time = write_marker(proxy, donor, marker).await?;
        let scan = Some((proxy.link(donor).primary().await?, ids.start));
        let floor = proxy.latest_time(to).await?;
        Ok(Transfer {
            proxy: proxy.clone(),
            donor,
            recipient: to,
            ids,
            scan,
            stream: None,
            marker,
            time,
            session,
            floor,
        })
    }

    async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => return self.copy().await,
            Work::Mark => {
                self.marker = self.proxy.world.serial();
                write_marker(&self.proxy, self.donor, self.marker).await?;
            }
            Work::ReadChanges => return self.read_changes().await,
            Work::Sync(ids) => match self.sync(numbers(&ids)).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => return Ok(Outcome::Collided(error)),
                result => result?,
            },
            Work::Evict(ids) => self.write(&numbers(&ids), &[]).await?,
            Work::Verify => return self.compare(self.ids.clone().collect()).await,
            Work::Recheck(ids) => return self.compare(numbers(&ids)).await,
            Work::Conclude => {
                return Ok(Outcome::Concluded {
                    documents: 0,
                    floor: self.floor,
                    marked: self.time,
                    sessions: self.sessions().await?,
                });
            }
        }
        Ok(Outcome::Done)
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let Some((member, next)) = self.scan.take() else {
            return Ok(Outcome::Copied { dirty: Vec::new(), is_last: true });
        };
        let (rest, time) = (next..self.ids.end, self.time);
        let more = move |member: &Member| {
            let (entry, _) = member.majority(Some(time), 0)?;
            Ok(entry.data.documents_in(rest).take(BATCH_DOCUMENTS_MAX).collect())
        };
        let documents: Vec<_> = self.get_more(member.clone(), more).await?;
        self.scan = documents.get(BATCH_DOCUMENTS_MAX - 1).map(|(last, _)| (member, last + 1));
        let dirty = match self.write(&[], &documents).await {
            Err(error) if error.is(Code::DUPLICATE_KEY) => {
                documents.iter().map(|(id, _)| ValueBuf::new(*id)).collect()
            }
            result => result.map(|()| Vec::new())?,
        };
        Ok(Outcome::Copied { dirty, is_last: false })
    }

    async fn read_changes(&mut self) -> Result<Outcome> {
        let (world, link) = (&self.proxy.world, self.proxy.link(self.donor));
        let (member, mut position) = match self.stream.take() {
            Some(stream) => stream,
            None => (link.primary().await?, self.time),
        };
        // The member holds the request until it has an event.
        let waiting = member.commit_time().saturating_sub(world.now()).min(250 * MILLISECOND);
        world.sleep(waiting).await;
        let entries = self.get_more(member.clone(), move |member| Ok(member.events_after(position))).await?;
        let (mut dirty, mut has_marker) = (Vec::new(), false);
        for entry in &entries {
            position = entry.time;
            let is_ours = |id: &&Id| **id / KEYS == self.ids.start / KEYS;
            match &entry.event {
                Event::Marker(marker) if *marker == self.marker => has_marker = true,
                Event::Changed(ids) if ids.iter().any(|id| is_ours(&id)) => {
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
        Ok(Outcome::Changed { dirty, has_marker })
    }

    /// A cursor outlives a step-down, but not a roll-back.
    async fn get_more<T: 'static>(
        &self,
        member: Rc<Member>,
        read: impl FnOnce(&Member) -> Result<T> + 'static,
    ) -> Result<T> {
        let serve = |reply: crate::sim::model::Reply<T>| {
            let member = reply.member.follows.borrow().clone().unwrap_or_else(|| reply.member.clone());
            reply.give(if member.has_stepped_down() {
                Err(refusal(Code::CURSOR_KILLED))
            } else {
                read(&member)
            });
        };
        self.proxy.link(self.donor).send(member, serve).await
    }

    async fn compare(&self, ids: Vec<Id>) -> Result<Outcome> {
        let read = async |shard, time| {
            let read = move |member: &Rc<Member>| member.majority(Some(time), 0);
            self.proxy
                .link(shard)
                .run(Concern::Local, read)
                .await
                .map(|(entry, _)| entry.data.documents.clone())
        };
        let (original, copy) = (read(self.donor, self.time).await?, read(self.recipient, self.floor).await?);
        let differing =
            ids.into_iter().filter(|id| self.ids.contains(id) && original.get(id) != copy.get(id));
        Ok(Outcome::Differing(differing.map(ValueBuf::new).collect()))
    }

    async fn sessions(&self) -> Result<Vec<(Uuid, i64)>> {
        let read = |member: &Rc<Member>| Ok(member.latest().data.sessions.clone());
        let sessions = self.proxy.link(self.donor).run(Concern::Local, read).await?;
        let sessions = sessions.iter().filter(|_| self.proxy.world.has(Safeguard::RetryRecord));
        Ok(sessions.map(|(client, session)| (Uuid::from_bytes([*client; 16]), session.number)).collect())
    }

    async fn sync(&mut self, ids: Vec<Id>) -> Result<()> {
        let time = self.time;
        let read = move |member: &Rc<Member>| member.majority(Some(time), 0);
        let (entry, _) = self.proxy.link(self.donor).run(Concern::Local, read).await?;
        let found: Vec<_> =
            entry.data.documents_in(self.ids.clone()).filter(|(id, _)| ids.contains(id)).collect();
        let mut stale = &ids[..];
        for batch in found.chunks(BATCH_DOCUMENTS_MAX) {
            self.write(std::mem::take(&mut stale), batch).await?;
        }
        self.write(stale, &[]).await
    }

    async fn write(&mut self, stale: &[Id], documents: &[(Id, Marks)]) -> Result<()> {
        let mut tries = 1;
        loop {
            match self.transact(stale, documents).await {
                Err(error) if is_worth_retrying(&error) && tries < BATCH_TRIES_MAX => {
                    self.proxy.process.sleep(Duration::from_millis(1 << tries.min(8))).await;
                }
                result => return result,
            }
            tries += 1;
        }
    }

    async fn transact(&mut self, stale: &[Id], documents: &[(Id, Marks)]) -> Result<()> {
        if stale.is_empty() && documents.is_empty() {
            return Ok(());
        }
        let batch = self.session.begin().await?;
        let has = |id: &Id| batch.snapshot.documents.contains_key(id);
        let deletes = stale.iter().filter(|id| self.ids.contains(id) && has(id)).map(|id| (*id, None));
        let writes: Vec<_> =
            deletes.chain(documents.iter().map(|(id, marks)| (*id, Some(marks.clone())))).collect();
        if documents.iter().any(|(id, _)| has(id) && !stale.contains(id)) {
            return Err(refusal(Code::DUPLICATE_KEY));
        }
        if !writes.is_empty() {
            self.floor = self.session.commit(batch, writes).await?;
        }
        Ok(())
    }
}

async fn write_marker(proxy: &Proxy, donor: ShardId, marker: u64) -> Result<Timestamp> {
    proxy
        .link(donor)
        .run(Concern::Majority, move |member| Ok(member.write(Event::Marker(marker), |_| {})))
        .await
}

fn numbers(ids: &[ValueBuf]) -> Vec<Id> {
    ids.iter().map(|id| id.value().as_int().expect("an _id is a number") as Id).collect()
}

//! Mirrors `jobs/mover/mod.rs` and `transfer.rs`.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bson::Uuid;

use super::Proxy;
use super::jobs::Leader;
use super::stream::{Stream, numbers};
use super::token::TokenSession;
use crate::catalog::{Change, JobRecord, MoveSpec};
use crate::error::{Code, Error, Result};
use crate::jobs::mover::machine::{Action, Mover};
use crate::jobs::mover::rounds::{Outcome, Work};
use crate::jobs::mover::steps::{Move, Step, abandon_copies};
use crate::jobs::token::is_worth_retrying;
use crate::routing::{ShardId, Table};
use crate::sim::model::{Concern, Id, KEYS, Marks, Member, Role, collection_of, ids_of, refusal};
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
    changes: Stream,
    session: TokenSession,
    /// The time of our last write on the recipient.
    floor: Timestamp,
}

/// Gives whether the chunk has flipped.
pub async fn run(leader: &Leader, order: Move) -> bool {
    let (proxy, clock, to) = (&leader.proxy, &leader.proxy.process, order.spec.to);
    // Resharding may have replaced the chunk, and the mover then ends at once.
    let chunk = |table: &Table| order.chunk(table).ok().map(|(_, chunk)| chunk.clone());
    let ids =
        chunk(&proxy.table()).map_or(0..0, |chunk| ids_of(collection_of(&order.namespace), &chunk.range));
    let (hold_limit, verifies) = (Duration::from_millis(proxy.world.hold_limit_ms), proxy.world.chance(50));
    let mut mover = Mover::new(order.clone(), hold_limit, verifies, clock.now());
    let mut driver = Driver { leader, order: &order, ids: ids.clone(), transfer: None };
    let mut outcome = Ok(Outcome::Done);
    while let Some(action) = mover.next(outcome, &proxy.table(), clock.now()) {
        note!(proxy.world, "{proxy} move of {ids:?} to {to:?}: {}", action.name());
        let donor = chunk(&proxy.table()).map_or(to, |chunk| chunk.shard);
        proxy.reach(action.name(), *proxy.world.pick(&[donor, to])).await;
        outcome = leader.within_hold(order.job, mover.release_at(&action), driver.act(action)).await;
        if let Err(error) = &outcome {
            note!(proxy.world, "{proxy} move of {ids:?}: {error}");
        }
        if !proxy.world.is_calm.get() && proxy.world.roll(0..300) == 0 {
            proxy.world.count("cancelled moves");
            mover.cancel();
        }
    }
    chunk(&proxy.table()).is_some_and(|chunk| chunk.shard == to)
}

/// The moves of `jobs/ddl/gather.rs`, which unshards and moves collections and databases.
pub async fn gather(leader: &Leader, job: &JobRecord, to: ShardId) {
    let resume = |change: &mut Change| {
        abandon_copies(change, job.id);
        change.release(job.id);
        change.start(job.id);
        Ok(())
    };
    leader.commit(resume).await.unwrap();
    loop {
        let collection = leader.proxy.table().sharded(&job.scope).unwrap().clone();
        let Some(chunk) = collection.chunks.all().find(|chunk| chunk.shard != to) else {
            leader.proxy.world.count("gathered collections");
            break;
        };
        let spec = MoveSpec::new(collection.record.uuid, collection.bounds(&chunk.range), to);
        if !run(leader, Move { job: job.id, namespace: job.scope.clone(), spec, is_part: true }).await {
            break;
        }
    }
    let finish = |change: &mut Change| {
        change.finish(job.id, raw! {});
        Ok(())
    };
    leader.commit(finish).await.unwrap();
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
        let changes = Stream::start(proxy, donor, ids.start / KEYS).await?;
        let scan = Some((proxy.link(donor).primary().await?, ids.start));
        let floor = proxy.latest_time(to).await?;
        Ok(Transfer { proxy: proxy.clone(), donor, recipient: to, ids, scan, changes, session, floor })
    }

    async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => return self.copy().await,
            Work::Mark => self.changes.mark().await?,
            Work::ReadChanges => {
                let (dirty, has_marker) = self.changes.read().await?;
                return Ok(Outcome::Changed { dirty, has_marker });
            }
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
                    marked: self.changes.time,
                    sessions: self.proxy.sessions_on(self.donor).await?,
                });
            }
        }
        Ok(Outcome::Done)
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let Some((member, next)) = self.scan.take() else {
            return Ok(Outcome::Copied { dirty: Vec::new(), is_last: true });
        };
        let (rest, time) = (next..self.ids.end, self.changes.time);
        let more = move |member: &Member| {
            let (entry, _) = member.majority(Some(time), 0)?;
            Ok(entry.data.documents_in(rest).take(BATCH_DOCUMENTS_MAX).collect())
        };
        let documents: Vec<_> = self.changes.get_more(member.clone(), more).await?;
        self.scan = documents.get(BATCH_DOCUMENTS_MAX - 1).map(|(last, _)| (member, last + 1));
        let dirty = match self.write(&[], &documents).await {
            Err(error) if error.is(Code::DUPLICATE_KEY) => {
                documents.iter().map(|(id, _)| ValueBuf::new(*id)).collect()
            }
            result => result.map(|()| Vec::new())?,
        };
        Ok(Outcome::Copied { dirty, is_last: false })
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
        let (original, copy) =
            (read(self.donor, self.changes.time).await?, read(self.recipient, self.floor).await?);
        let differing =
            ids.into_iter().filter(|id| self.ids.contains(id) && original.get(id) != copy.get(id));
        Ok(Outcome::Differing(differing.map(ValueBuf::new).collect()))
    }

    async fn sync(&mut self, ids: Vec<Id>) -> Result<()> {
        let time = self.changes.time;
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

//! Mirrors `jobs/copy`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};

use super::Proxy;
use super::stream::{Stream, numbers};
use super::token::FencedSession;
use crate::cluster::jobs::copy::work::{Conclusion, Outcome, Work};
use crate::cluster::jobs::fencing_token::is_worth_retrying;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{ShardId, ShardSet};
use crate::core::wire::{Timestamp, ValueBuf};
use crate::sim::model::{Checkpoint, Concern, Id, KEYS, Marks, Member, Role, refusal};
use crate::sim::world::Safeguard;

const BATCH_DOCUMENTS_MAX: usize = 3;
const BATCH_TRIES_MAX: u32 = 20;

pub struct Plan {
    pub collection: Id,
    pub donors: ShardSet,
    pub destinations: Vec<(Range<Id>, ShardId)>,
    /// The number of the draft that it fills, if it is for resharding.
    pub temporary: Option<i64>,
    /// Names the copy in its checkpoints.
    pub id: i64,
    pub token: i64,
}

pub struct Copy {
    proxy: Rc<Proxy>,
    plan: Plan,
    donors: Vec<Donor>,
    recipients: BTreeMap<ShardId, Recipient>,
    /// The first `_id` that is yet to be verified, and those before it that differed.
    verifying: (Id, Vec<ValueBuf>),
}

struct Donor {
    changes: Stream,
    has_marker: bool,
    /// The first `_id` that the scan has yet to give.
    frontier: Option<Id>,
    /// The member that has the cursor, and the batch that was read ahead.
    reading: Option<(Rc<Member>, Documents)>,
}

struct Recipient {
    session: FencedSession,
    /// The time of our last write there.
    time: Timestamp,
}

type Documents = Vec<(Id, Marks)>;

impl Plan {
    pub async fn begin(self, proxy: &Rc<Proxy>, resumes: bool) -> Result<Copy> {
        // A draft has a name, and so a token, of its own.
        let key = (self.temporary.map_or(self.collection, |temporary| -(temporary as Id)), Role::Copy);
        let claim = async |shard| {
            let session = FencedSession::claim(proxy, shard, key, self.token).await?;
            Ok::<_, Error>((shard, Recipient { time: session.claimed, session }))
        };
        let shards: ShardSet = self.destinations.iter().map(|(_, to)| *to).collect();
        let recipients = BTreeMap::from_iter(try_join_all(shards.iter().map(claim)).await?);
        let start = async |shard| Stream::start(proxy, shard, self.collection).await;
        let mut donors = Vec::new();
        if let Some(first) = recipients.values().next().filter(|_| resumes) {
            let checkpoint = first.session.checkpoint().await?.filter(|checkpoint| checkpoint.id == self.id);
            let checkpoint =
                checkpoint.ok_or_else(|| Error::new(Code::HISTORY_LOST, "there is no checkpoint"))?;
            proxy.world.count("resumed copies");
            for &(shard, frontier, time) in &checkpoint.donors {
                let changes = match proxy.world.has(Safeguard::ChangesSinceCheckpoint) {
                    true => Stream::since(proxy, shard, self.collection, time),
                    false => start(shard).await?,
                };
                donors.push(Donor { changes, has_marker: false, frontier, reading: None });
            }
        } else {
            for changes in try_join_all(self.donors.iter().map(start)).await? {
                donors.push(Donor { changes, has_marker: false, frontier: Some(0), reading: None });
            }
        }
        Ok(Copy { proxy: proxy.clone(), plan: self, donors, recipients, verifying: (0, Vec::new()) })
    }

    fn destination(&self, id: Id) -> Option<ShardId> {
        self.destinations.iter().find(|(ids, _)| ids.contains(&id)).map(|(_, to)| *to)
    }

    fn moving(&self, documents: &BTreeMap<Id, Marks>) -> Documents {
        let moving = documents.iter().filter(|(id, _)| self.destination(**id).is_some());
        moving.map(|(id, marks)| (*id, marks.clone())).collect()
    }
}

impl Copy {
    pub async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => return self.copy().await,
            Work::Mark => {
                self.donors.iter_mut().for_each(|donor| donor.has_marker = false);
                try_join_all(self.donors.iter_mut().map(|donor| donor.changes.mark())).await?;
            }
            Work::ReadChanges => {
                let mut dirty = Vec::new();
                for donor in self.donors.iter_mut().filter(|donor| !donor.has_marker) {
                    let ids;
                    (ids, donor.has_marker) = donor.changes.read().await?;
                    dirty.extend(ids);
                }
                return Ok(Outcome::Changed {
                    dirty,
                    has_marker: self.donors.iter().all(|donor| donor.has_marker),
                });
            }
            Work::Sync(ids) => match self.sync(numbers(&ids)).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => return Ok(Outcome::Collided(error)),
                result => result?,
            },
            Work::Evict(ids) => self.write(&numbers(&ids), &[]).await?,
            Work::Verify => return self.verify().await,
            Work::Recheck(ids) => {
                return self.compare(|id| numbers(&ids).contains(&id)).await.map(Outcome::Differing);
            }
            Work::Save => {
                let donors =
                    self.donors.iter().map(|own| (own.changes.donor, own.frontier, own.changes.time));
                let checkpoint = Checkpoint { id: self.plan.id, donors: donors.collect() };
                let first = self.recipients.values_mut().next().expect("a copy has a recipient");
                first.time = first.session.save(checkpoint).await?;
            }
            Work::Conclude if self.plan.temporary.is_some() => {}
            Work::Conclude => {
                let changes = &self.donors[0].changes;
                return Ok(Outcome::Concluded(Conclusion {
                    documents: BTreeMap::new(),
                    min_cluster_times: self.recipients.iter().map(|(shard, to)| (*shard, to.time)).collect(),
                    marked: changes.time,
                    sessions: self.proxy.sessions_on(changes.donor).await?,
                }));
            }
        }
        Ok(Outcome::Done)
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let (world, mut documents) = (self.proxy.world.clone(), Vec::new());
        for donor in &mut self.donors {
            let Some(from) = donor.frontier else { continue };
            let (member, batch) = match donor.reading.take() {
                Some(reading) => reading,
                None => {
                    donor
                        .fetch(self.proxy.link(donor.changes.donor).primary().await?, from, &self.plan)
                        .await?
                }
            };
            donor.frontier = batch.last().map(|(last, _)| last + 1);
            if let Some(from) = donor.frontier {
                donor.reading = Some(donor.fetch(member, from, &self.plan).await?);
            }
            documents.extend(batch);
        }
        let dirty = match self.write(&[], &documents).await {
            Err(error) if error.is(Code::DUPLICATE_KEY) => {
                documents.iter().map(|(id, _)| ValueBuf::new(*id)).collect()
            }
            result => result.map(|()| Vec::new())?,
        };
        let is_last = self.donors.iter().all(|donor| donor.frontier.is_none());
        // The model's copies are too short for a round to fall due by the time.
        Ok(Outcome::Copied { dirty, is_last, may_pause: true, logged: i64::from(world.chance(40)) << 30 })
    }

    async fn sync(&mut self, ids: Vec<Id>) -> Result<()> {
        if self.proxy.world.has(Safeguard::FreshScanAfterSync) {
            self.donors.iter_mut().for_each(|donor| donor.reading = None);
        }
        let mut found = Vec::new();
        for (donor, all) in self.donors.iter().zip(self.originals().await?) {
            let is_behind = |id: &Id| donor.frontier.is_none_or(|frontier| *id < frontier);
            found.extend(all.into_iter().filter(|(id, _)| ids.contains(id) && is_behind(id)));
        }
        let mut stale = &ids[..];
        for batch in found.chunks(BATCH_DOCUMENTS_MAX) {
            self.write(std::mem::take(&mut stale), batch).await?;
        }
        self.write(stale, &[]).await
    }

    async fn verify(&mut self) -> Result<Outcome> {
        let (from, end) =
            (self.verifying.0.max(self.plan.collection * KEYS), (self.plan.collection + 1) * KEYS);
        let until = if self.proxy.world.chance(50) { end } else { from + 150 };
        let differing = self.compare(|id| (from..until).contains(&id)).await?;
        self.verifying = (until, [std::mem::take(&mut self.verifying.1), differing].concat());
        Ok(if until < end {
            Outcome::Done
        } else {
            Outcome::Differing(std::mem::take(&mut self.verifying.1))
        })
    }

    /// Each donor's documents that are to be copied.
    async fn originals(&self) -> Result<Vec<Documents>> {
        let read = async |donor: &Donor| {
            let time = donor.changes.time;
            let read = move |member: &Rc<Member>| member.majority(Some(time), 0);
            let (entry, _) = self.proxy.link(donor.changes.donor).run(Concern::Local, read).await?;
            Ok::<_, Error>(self.plan.moving(&entry.data.documents))
        };
        try_join_all(self.donors.iter().map(read)).await
    }

    async fn compare(&self, is_wanted: impl Fn(Id) -> bool) -> Result<Vec<ValueBuf>> {
        let mut copies = BTreeMap::new();
        for (&shard, &Recipient { time, .. }) in &self.recipients {
            let read = move |member: &Rc<Member>| member.majority(Some(time), 0);
            let (entry, _) = self.proxy.link(shard).run(Concern::Local, read).await?;
            let own = self.plan.moving(entry.data.holding(self.plan.temporary)?).into_iter();
            copies.extend(own.filter(|(id, _)| self.plan.destination(*id) == Some(shard)));
        }
        let originals = BTreeMap::from_iter(self.originals().await?.concat());
        let ids =
            BTreeSet::from_iter(originals.keys().chain(copies.keys()).copied().filter(|&id| is_wanted(id)));
        Ok(ids.into_iter().filter(|id| originals.get(id) != copies.get(id)).map(ValueBuf::new).collect())
    }

    async fn write(&mut self, stale: &[Id], documents: &[(Id, Marks)]) -> Result<()> {
        let (proxy, plan) = (&self.proxy, &self.plan);
        let write = async |(&shard, recipient): (&ShardId, &mut Recipient)| {
            let is_own = |id: &Id| plan.destination(*id) == Some(shard);
            let stale = Vec::from_iter(stale.iter().copied().filter(is_own));
            let documents = Vec::from_iter(documents.iter().filter(|(id, _)| is_own(id)).cloned());
            let mut tries = 1;
            loop {
                match recipient.transact(plan.temporary, &stale, &documents).await {
                    Err(error) if is_worth_retrying(&error) && tries < BATCH_TRIES_MAX => {
                        proxy.process.sleep(Duration::from_millis(1 << tries.min(7))).await;
                    }
                    result => return result,
                }
                tries += 1;
            }
        };
        let errors =
            join_all(self.recipients.iter_mut().map(write)).await.into_iter().filter_map(Result::err);
        errors.min_by_key(|error| error.is(Code::DUPLICATE_KEY)).map_or(Ok(()), Err)
    }
}

impl Donor {
    async fn fetch(&self, member: Rc<Member>, from: Id, plan: &Plan) -> Result<(Rc<Member>, Documents)> {
        let time = self.changes.time;
        let (entry, _) =
            self.changes.get_more(member.clone(), move |member| member.majority(Some(time), 0)).await?;
        let rest = plan.moving(&entry.data.documents).into_iter().filter(|(id, _)| *id >= from);
        Ok((member, rest.take(1 + from as usize % BATCH_DOCUMENTS_MAX).collect()))
    }
}

impl Recipient {
    async fn transact(
        &mut self,
        temporary: Option<i64>,
        stale: &[Id],
        documents: &[(Id, Marks)],
    ) -> Result<()> {
        if stale.is_empty() && documents.is_empty() {
            return Ok(());
        }
        let batch = self.session.begin(temporary).await?;
        let stored = batch.snapshot.holding(temporary)?;
        if documents.iter().any(|(id, _)| stored.contains_key(id) && !stale.contains(id)) {
            return Err(refusal(Code::DUPLICATE_KEY));
        }
        let deletes = stale.iter().filter(|id| stored.contains_key(id)).map(|id| (*id, None));
        let writes =
            Vec::from_iter(deletes.chain(documents.iter().map(|(id, marks)| (*id, Some(marks.clone())))));
        if !writes.is_empty() {
            self.time = self.session.commit(batch, writes).await?;
        }
        Ok(())
    }
}

//! Transactions on a modelled shard, under a fencing token.
//!
//! A batch reads a snapshot, and commits only if nobody has since written the token or one of its
//! documents. mongod would make the other writer wait, or have the batch killed, to the same end.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::Proxy;
use super::reshard::temporary_number;
use super::scan::{ModelSource, document, numbers, parse};
use crate::cluster::jobs::copy::access::BatchWriter;
use crate::cluster::jobs::fencing_token::{BatchTransaction, Counts, commit_under_token, retry_pause};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Doc, DocBuf, Timestamp, ValueBuf};
use crate::sim::executor::SECOND;
use crate::sim::model::{
    Concern, Data, Event, Id, Marks, Member, Role, collection_of, has_duplicate, refusal, transient,
};
use crate::sim::world::Safeguard;

const BATCH_DOCUMENTS_MAX: usize = 3;

pub struct FencedSession {
    proxy: Rc<Proxy>,
    shard: ShardId,
    key: (Id, Role),
    token: i64,
    temporary: Option<i64>,
    /// The time of the claim, or of the last commit.
    pub time: Timestamp,
    open: Option<Batch>,
}

#[derive(Clone)]
struct Batch {
    snapshot: Data,
    term: usize,
    temporary: Option<i64>,
    /// `None` deletes the document.
    writes: BTreeMap<Id, Option<Marks>>,
    /// The token that the batch has written, and the checkpoint that it stores with that.
    token: Option<(Id, Role)>,
    checkpoint: Option<((Id, Role), DocBuf)>,
}

impl FencedSession {
    pub async fn claim(
        proxy: &Rc<Proxy>,
        shard: ShardId,
        collection: &Collection,
        role: Role,
        token: i64,
    ) -> Result<Self> {
        // A temporary resharding collection has a name, and so a token, of its own.
        let temporary = temporary_number(collection);
        let key =
            (temporary.map_or_else(|| collection_of(collection.namespace()), |number| -(number as Id)), role);
        let raise = move |member: &Rc<Member>| {
            if member.latest().data.tokens.get(&key) < Some(&token) {
                member.write(Event::Nothing, |data| _ = Rc::make_mut(&mut data.tokens).insert(key, token));
            }
            Ok(member.latest().time)
        };
        let time = proxy.link(shard).run(Concern::Majority, raise).await?;
        Ok(FencedSession { proxy: proxy.clone(), shard, key, token, temporary, time, open: None })
    }

    pub async fn checkpoint(&self) -> Result<Option<DocBuf>> {
        let (key, time) = (self.key, self.time);
        let read = move |member: &Rc<Member>| {
            Ok(member.majority(Some(time), 0)?.0.data.checkpoints.get(&key).cloned())
        };
        self.proxy.link(self.shard).run(Concern::Local, read).await
    }

    pub async fn remove(&mut self, ids: &[Id]) -> Result<()> {
        let mut batch = self.take_batch().await?;
        let stored = batch.snapshot.holding(self.temporary)?;
        batch.writes.extend(ids.iter().filter(|id| stored.contains_key(id)).map(|id| (*id, None)));
        self.open = Some(batch);
        Ok(())
    }

    pub async fn commit_with(&mut self, checkpoint: Option<DocBuf>) -> Result<()> {
        self.time = commit_under_token(self, checkpoint).await?;
        Ok(())
    }

    /// Gives the open batch, or begins one. A statement that fails doesn't put it back, and so ends it.
    async fn take_batch(&mut self) -> Result<Batch> {
        if let Some(batch) = self.open.take() {
            return Ok(batch);
        }
        self.proxy.reach("batch", self.shard).await;
        let begin = |member: &Rc<Member>| Ok((member.latest().data.clone(), member.term));
        let (snapshot, term) = self.proxy.link(self.shard).run(Concern::Local, begin).await?;
        Ok(Batch {
            snapshot,
            term,
            temporary: self.temporary,
            writes: BTreeMap::new(),
            token: None,
            checkpoint: None,
        })
    }
}

impl Batch {
    fn check_conflicts(&self, member: &Member) -> Result<()> {
        let (old, new) = (&self.snapshot, &member.latest().data);
        let (before, after) = (old.holding(self.temporary)?, new.holding(self.temporary)?);
        let is_untouched =
            self.writes.keys().all(|id| before.get(id) == after.get(id) && !member.is_locked(*id))
                && !member.is_any_value_locked(&self.writes)
                && !has_duplicate(after, &self.writes)
                && self.token.is_none_or(|key| old.tokens.get(&key) == new.tokens.get(&key));
        if member.term == self.term && is_untouched {
            return Ok(());
        }
        Err(transient(Code::WRITE_CONFLICT))
    }

    fn apply(self, member: &Member) -> Timestamp {
        let save = |data: &mut Data| Rc::make_mut(&mut data.checkpoints).extend(self.checkpoint);
        let Some(temporary) = self.temporary else { return member.put(Vec::from_iter(self.writes), save) };
        member.write(Event::Nothing, |data| {
            save(data);
            let copies = Rc::make_mut(&mut data.temporary_collections).entry(temporary).or_default();
            for (id, marks) in self.writes {
                copies.remove(&id);
                copies.extend(marks.map(|marks| (id, marks)));
            }
        })
    }
}

impl BatchTransaction for FencedSession {
    /// The checkpoint to store beside the token.
    type TokenUpdate = Option<DocBuf>;

    async fn write_token(&mut self, checkpoint: Option<DocBuf>) -> Result<bool> {
        let (mut batch, is_fenced) = (self.take_batch().await?, self.proxy.world.has(Safeguard::Token));
        let is_ours = batch.snapshot.tokens.get(&self.key) == Some(&self.token);
        batch.token = (is_fenced && is_ours).then_some(self.key);
        batch.checkpoint = checkpoint.map(|checkpoint| (self.key, checkpoint));
        let check = move |member: &Rc<Member>| batch.check_conflicts(member).and(Ok(batch));
        self.open = Some(self.proxy.link(self.shard).run(Concern::Local, check).await?);
        if !is_ours {
            self.proxy.world.count("fenced batches");
        }
        Ok(is_ours || !is_fenced)
    }

    async fn abort_batch(&mut self) {
        self.open = None;
    }

    async fn commit_batch(&mut self) -> Result<Timestamp> {
        let (batch, world) = (self.take_batch().await?, self.proxy.world.clone());
        let commit = move |member: &Rc<Member>| {
            batch.check_conflicts(member)?;
            note!(world, "{member} commits the batch {:?}", batch.writes);
            Ok(batch.apply(member))
        };
        self.proxy.link(self.shard).run(Concern::Majority, commit).await
    }
}

impl BatchWriter<ModelSource> for FencedSession {
    fn time(&self) -> Timestamp {
        self.time
    }

    /// The model's copies are so short that, without these waits, no round of catching up would interrupt a scan.
    async fn wait_for_room(&mut self) {
        if !self.proxy.world.is_calm.get() && self.proxy.world.chance(20) {
            self.proxy.world.sleep(2 * SECOND).await;
        }
    }

    fn fitting<'i, T>(&self, items: &'i [T], _: impl Fn(&T) -> usize) -> &'i [T] {
        &items[..items.len().min(BATCH_DOCUMENTS_MAX)]
    }

    async fn find_keys(&mut self, _: &ModelSource, ids: &[ValueBuf]) -> Result<Vec<DocBuf>> {
        let batch = self.take_batch().await?;
        let stored = batch.snapshot.holding(self.temporary)?;
        let found = numbers(ids).into_iter().filter_map(|id| Some(document(id, stored.get(&id)?))).collect();
        self.open = Some(batch);
        Ok(found)
    }

    async fn delete(&mut self, _: &ModelSource, ids: &[ValueBuf]) -> Result<()> {
        self.remove(&numbers(ids)).await
    }

    async fn insert(&mut self, _: &ModelSource, documents: Vec<Doc<'_>>) -> Result<()> {
        let mut batch = self.take_batch().await?;
        let stored = batch.snapshot.holding(self.temporary)?;
        for (id, marks) in documents.into_iter().map(parse) {
            if batch.writes.insert(id, Some(marks)).map_or(stored.contains_key(&id), |old| old.is_some()) {
                return Err(refusal(Code::DUPLICATE_KEY));
            }
        }
        if has_duplicate(stored, &batch.writes) {
            self.proxy.world.count("copies that met a duplicate");
            return Err(refusal(Code::DUPLICATE_KEY));
        }
        self.open = Some(batch);
        Ok(())
    }

    async fn commit(&mut self, _: &Counts) -> Result<()> {
        self.commit_with(None).await
    }

    fn took(&mut self, _: usize, _: Duration) {}

    async fn abort(&mut self) {
        self.open = None;
    }

    async fn give_up(&mut self) -> Error {
        unreachable!("no batch of the model is too large")
    }

    async fn recover(&mut self, _: usize, tries: u32, error: Error) -> Result<()> {
        self.proxy.process.sleep(retry_pause(&error, tries).ok_or(error)?).await;
        Ok(())
    }

    async fn save_checkpoint(&mut self, checkpoint: DocBuf) -> Result<()> {
        self.commit_with(Some(checkpoint)).await
    }
}

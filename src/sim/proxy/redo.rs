//! The transaction of a redo on a modelled shard.

use std::rc::Rc;

use super::Proxy;
use super::scan::{document, numbers, parse};
use crate::cluster::commit::access::{Ended, Put, RedoTransaction};
use crate::cluster::commit::change::Change;
use crate::cluster::fence::ledger::{Intent, marker_id};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{DocBuf, ValueBuf};
use crate::sim::model::{Concern, Ending, Member, Name, Open, refusal, transient, twin_of};
use crate::sim::world::Safeguard;

pub struct ModelRedo {
    proxy: Rc<Proxy>,
    shard: ShardId,
    name: Name,
    /// Until its commit is sent, dropping it aborts it.
    is_open: bool,
}

impl ModelRedo {
    pub async fn begin(proxy: &Rc<Proxy>, intent: &Intent) -> Result<Option<(ModelRedo, Vec<Change>)>> {
        let (name, shard) = (Name { session: proxy.new_session(), number: 1 }, intent.own.shard);
        let redo = ModelRedo { proxy: proxy.clone(), shard, name, is_open: true };
        let (id, lifetime, is_once) =
            (intent.id.clone(), proxy.world.lifetime, proxy.world.has(Safeguard::RedoOnce));
        let take = move |open: &mut Open| {
            let Some(changes) = open.snapshot.changes_of(&id) else { return Ok(None) };
            if is_once || !open.snapshot.ledger.contains_key(&marker_id(&id)) {
                open.insert_record(raw! { "_id" => marker_id(&id) })?;
            }
            open.records.extend(is_once.then_some((id, None)));
            Ok(Some(changes))
        };
        let begin =
            move |member: &Rc<Member>| member.begin(name, lifetime).and_then(|()| member.within(name, take));
        match proxy.link(shard).run(Concern::Local, begin).await {
            Err(error) if error.is(Code::DUPLICATE_KEY) => Ok(None),
            taken => Ok(taken?.map(|changes| (redo, changes))),
        }
    }

    async fn run<T: 'static>(&self, statement: impl FnOnce(&mut Open) -> Result<T> + 'static) -> Result<T> {
        let name = self.name;
        self.proxy.link(self.shard).run(Concern::Local, move |member| member.within(name, statement)).await
    }
}

impl RedoTransaction for ModelRedo {
    async fn read(&mut self, _: &Namespace, ids: &[ValueBuf]) -> Result<Vec<DocBuf>> {
        let ids = numbers(ids);
        self.run(move |open| {
            Ok(ids.into_iter().filter_map(|id| Some(document(id, open.document(id)?))).collect())
        })
        .await
    }

    async fn write(&mut self, _: &Namespace, puts: &[Put]) -> Result<Option<(usize, Error)>> {
        let write = |put: &Put| match put {
            Put::Mark(_) => None,
            Put::Delete(id) => Some((numbers(std::slice::from_ref(id))[0], None)),
            Put::Update(new) | Put::Insert(new) => {
                let (id, marks) = parse(new.doc());
                Some((id, Some(marks)))
            }
        };
        let writes = Vec::from_iter(puts.iter().filter_map(write));
        if writes.is_empty() {
            return Ok(None);
        }
        note!(self.proxy.world, "{} redoes {writes:?} on {:?}", self.proxy, self.shard);
        let write = move |open: &mut Open| {
            for (at, (id, marks)) in writes.into_iter().enumerate() {
                if marks.is_some() && open.document(twin_of(id)).is_some() {
                    return Err(Error::from_shard(refusal(Code::DUPLICATE_KEY).to_write_error(at)));
                }
                open.documents.insert(id, marks);
            }
            Ok(())
        };
        let Err(error) = self.run(write).await else { return Ok(None) };
        let at = error.statement().ok_or_else(|| error.clone())?;
        self.proxy.world.count("documents that a redo was refused");
        Ok(Some((at, error)))
    }

    async fn commit(mut self, record: Option<DocBuf>) -> Result<()> {
        if let Some(record) = record.filter(|_| self.proxy.world.has(Safeguard::OverwriteRecord)) {
            self.run(|open| open.insert_record(record)).await?;
        }
        self.is_open = false;
        match self.proxy.end(self.shard, self.name, Ending::COMMIT).await? {
            Ended::Committed => Ok(()),
            _ => Err(transient(Code::NO_SUCH_TRANSACTION)),
        }
    }
}

impl Drop for ModelRedo {
    fn drop(&mut self) {
        let (shard, name) = (self.shard, self.name);
        if self.is_open {
            self.proxy.spawn(async move |proxy| drop(proxy.end(shard, name, Ending::ABORT).await));
        }
    }
}

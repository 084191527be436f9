//! A copy's majority reads on a modelled shard.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bson::Uuid;

use super::Proxy;
use super::reshard::temporary_number;
use crate::cluster::jobs::copy::access::{Batched, Documents};
use crate::core::error::{Error, Result};
use crate::core::key::{Key, KeyPattern, KeyRange};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Doc, DocBuf, List, Timestamp, Value, ValueBuf};
use crate::sim::model::{Data, Id, KEYS, Mark, Marks, Member, collection_of, ids_of};
use crate::sim::world::Safeguard;

const BATCH_DOCUMENTS_MAX: usize = 3;

/// Its scans go in the order of `_id`, which in the model is that of the key too.
#[derive(Clone)]
pub struct ModelSource {
    pub proxy: Rc<Proxy>,
    pub shard: ShardId,
    pub collection: Arc<Collection>,
    ranges: Rc<[Range<Id>]>,
    /// What the last scan read from, for a run in which a new scan isn't a fresh one.
    last_scanned: Rc<RefCell<Option<Data>>>,
}

pub struct ModelScan {
    source: ModelSource,
    /// Only a lookup has these.
    wanted: Option<Vec<Id>>,
    /// The first `_id` that is yet to be fetched, or `None` at the end.
    from: Option<Id>,
    /// The member that has the cursor, and the batch that was read ahead.
    ahead: Option<(Rc<Member>, Vec<DocBuf>)>,
    stale: Option<Data>,
}

impl ModelSource {
    pub fn new(proxy: &Rc<Proxy>, shard: ShardId, collection: &Arc<Collection>, ranges: &[KeyRange]) -> Self {
        let ranges = match temporary_number(collection) {
            // It has no documents but those of its original, all of which are copies.
            Some(_) => std::iter::once(0..Id::MAX).collect(),
            None => ranges.iter().map(|range| ids_of(collection_of(collection.namespace()), range)).collect(),
        };
        ModelSource {
            proxy: proxy.clone(),
            shard,
            collection: collection.clone(),
            ranges,
            last_scanned: Rc::default(),
        }
    }
}

impl Documents for ModelSource {
    type Scan = ModelScan;

    fn pattern(&self) -> &KeyPattern {
        &self.collection.pattern
    }

    fn key_of(&self, pattern: &KeyPattern, document: &DocBuf) -> Result<Key> {
        pattern.key_of(document.doc()).map_err(Error::internal)
    }

    fn position(&self, document: &DocBuf) -> Result<Key> {
        Ok(Key::of(document.doc().get("_id").expect("a document has an _id")))
    }

    fn will_meet(&self, from: &Key, document: &DocBuf) -> Result<bool> {
        Ok(self.position(document)? >= *from)
    }

    fn scan(&self, from: Option<&Key>) -> ModelScan {
        let is_stale = from.is_some() && !self.proxy.world.has(Safeguard::FreshScanAfterSync);
        let stale = self.last_scanned.take().filter(|_| is_stale);
        let from = from.and_then(|from| from.values().next()).map_or(0, number);
        ModelScan { source: self.clone(), wanted: None, from: Some(from), ahead: None, stale }
    }

    fn lookup(&self, ids: &[ValueBuf]) -> ModelScan {
        ModelScan {
            source: self.clone(),
            wanted: Some(numbers(ids)),
            from: Some(0),
            ahead: None,
            stale: None,
        }
    }

    async fn without_expired(&self, ids: Vec<ValueBuf>, _: Timestamp, _: &Self) -> Result<Vec<ValueBuf>> {
        Ok(ids)
    }

    async fn sessions_to_record(&self) -> Result<Vec<(Uuid, i64)>> {
        self.proxy.sessions_on(self.shard).await
    }
}

impl Batched for ModelScan {
    async fn next_batch(&mut self, time: Timestamp) -> Result<Option<Vec<DocBuf>>> {
        let (member, batch) = match self.ahead.take() {
            Some(ahead) => ahead,
            None if self.from.is_none() => return Ok(None),
            None => self.fetch(self.source.proxy.link(self.source.shard).primary().await?, time).await?,
        };
        if self.from.is_some() {
            self.ahead = Some(self.fetch(member, time).await?);
        }
        Ok(Some(batch))
    }
}

impl ModelScan {
    async fn fetch(&mut self, member: Rc<Member>, time: Timestamp) -> Result<(Rc<Member>, Vec<DocBuf>)> {
        let ModelSource { proxy, shard, collection, ranges, last_scanned } = &self.source;
        let read = move |member: &Member| Ok(member.majority(Some(time), 0)?.0.data.clone());
        let fresh = proxy.get_more(*shard, member.clone(), read).await?;
        let data = self.stale.clone().unwrap_or(fresh);
        let is_wanted = |id: &Id| match &self.wanted {
            Some(wanted) => wanted.contains(id),
            None => ranges.iter().any(|ids| ids.contains(id)),
        };
        let stored: &BTreeMap<Id, Marks> = data.holding(temporary_number(collection))?;
        let mut rest = stored.range(self.from.unwrap_or(Id::MAX)..).filter(|(id, _)| is_wanted(id));
        let size = 1 + proxy.world.roll(0..BATCH_DOCUMENTS_MAX as u64) as usize;
        let batch = Vec::from_iter(rest.by_ref().take(size));
        self.from = rest.next().and(batch.last()).map(|(last, _)| *last + 1);
        if self.wanted.is_none() {
            last_scanned.replace(Some(data.clone()));
        }
        Ok((member, batch.into_iter().map(|(id, marks)| document(*id, marks)).collect()))
    }
}

/// The real code hashes documents and reads their fields, so it gets the model's as BSON. The marks are in two
/// fields, so that a redo can merge some writes and not others.
pub fn document(id: Id, marks: &Marks) -> DocBuf {
    let field =
        |rest| marks.iter().filter(|&mark| mark % 2 == rest).map(|&mark| mark as i64).collect::<List>();
    raw! { "_id" => id, "k" => id % KEYS, "even" => field(0), "odd" => field(1) }
}

pub fn parse(document: Doc) -> (Id, Marks) {
    let id = number(document.get("_id").expect("a document has an _id"));
    let marks = document.array("even").values().chain(document.array("odd").values());
    (id, marks.map(|mark| number(mark) as Mark).collect())
}

pub fn numbers(ids: &[ValueBuf]) -> Vec<Id> {
    ids.iter().map(|id| number(id.value())).collect()
}

fn number(value: Value) -> Id {
    value.as_int().expect("the model stores only numbers") as Id
}

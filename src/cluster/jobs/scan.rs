//! A job's reads of some ranges on one shard. Each is a majority read after the latest change that the
//! job knows of, in an order that all members share, so that it can go on from any position.

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::collections::{id_of, key_of, simple_collation, with_ids};
use super::{KeyIndex, pace};
use crate::cluster::backend::{Backend, ControlCursor};
use crate::cluster::context::Cluster;
use crate::core::error::{Error, Result};
use crate::core::key::{Key, KeyRange, collates, ownership_expr};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Builder, DocBuf, Timestamp, Value, ValueBuf};

/// A scan that passes over many documents mustn't keep its job from following the changes.
const WAIT_MAX: Duration = Duration::from_secs(1);
/// Records that are further apart than this are taken to be on different pages.
pub const PAGE_RECORDS: u64 = 64;
/// Reading a whole collection in its stored order pays for ranges with one part in so many of it.
pub const WHOLE_SCAN_SHARE: i64 = 32;
const SAMPLED: i64 = 500;

/// The documents that one shard has in some ranges.
pub struct Source {
    pub backend: Arc<Backend>,
    pub collection: Arc<Collection>,
    uuid: Uuid,
    /// The ranges are in key order.
    ranges: Vec<KeyRange>,
    /// Without an index, scans go in the order of `_id`.
    index: Option<KeyIndex>,
    session: DocBuf,
}

/// One reading, which starts when its first batch is asked for.
pub struct Scan {
    backend: Arc<Backend>,
    database: String,
    finds: std::vec::IntoIter<Builder>,
    session: DocBuf,
    /// The next batch is read while the last is worked on.
    ahead: Option<AbortOnDropHandle<Result<Fetched>>>,
}

type Fetched = Option<(ControlCursor, Vec<DocBuf>)>;

impl Source {
    /// It scans by the shard key if `is_by_key`, unless the collection is unsharded and has no such index.
    pub async fn new(
        cluster: &Cluster,
        collection: &Arc<Collection>,
        shard: ShardId,
        ranges: Vec<KeyRange>,
        is_by_key: bool,
    ) -> Result<Source> {
        let index = if is_by_key { KeyIndex::on(cluster, collection, shard).await?.ordered() } else { None };
        let (backend, uuid) = (cluster.backend(shard)?, collection.uuid_on(shard)?);
        Ok(Source { backend, collection: collection.clone(), uuid, ranges, index, session: new_session() })
    }

    /// Gives the index, with the collection's UUID on this shard.
    pub fn index(&self) -> Option<(&KeyIndex, Uuid)> {
        Some((self.index.as_ref()?, self.uuid))
    }

    /// By this time, the shard had this collection under its present name.
    pub fn min_cluster_time(&self) -> Option<Timestamp> {
        self.collection.record.shard_copies.iter().find(|own| own.uuid == self.uuid)?.min_cluster_time
    }

    /// Where a document comes in a scan.
    pub fn position(&self, document: &DocBuf) -> Result<Key> {
        match self.index {
            Some(_) => key_of(&self.collection.pattern, document.doc(), &self.backend),
            None => Ok(Key::of(id_of(document).as_ref().map_or(Value::NULL, ValueBuf::value))),
        }
    }

    /// Whether a scan from `from` is sure to meet a document. Only mongod can order text under a collation.
    pub fn will_meet(&self, from: &Key, document: &DocBuf) -> Result<bool> {
        let position = self.position(document)?;
        let is_collated = self.index.is_none() && !self.collection.is_simple(None);
        Ok(position >= *from && !(is_collated && position.values().any(collates)))
    }

    /// Reads the ranges from a position on. It may give other documents too.
    pub fn scan(&self, from: Option<&Key>) -> Scan {
        self.reading(self.finds(from))
    }

    /// Like [`Source::scan`], with more fields in each `find`.
    pub fn scan_with(&self, from: Option<&Key>, fields: &DocBuf) -> Scan {
        let mut finds = self.finds(from);
        finds.iter_mut().for_each(|find| _ = find.extend(fields.doc()));
        self.reading(finds)
    }

    /// Reads `ranges` in the order in which this member stores them. It may give other documents too.
    pub fn scan_as_stored(&self, ranges: &[KeyRange], fields: &DocBuf) -> Scan {
        let mut find = self.find();
        find.put("hint", raw! { "$natural" => 1 }).put("collation", simple_collation());
        find.put("filter", self.filter(ranges, true)).extend(fields.doc());
        self.reading(vec![find])
    }

    /// The documents with these `_id`s, in the ranges or not.
    pub fn lookup(&self, ids: &[ValueBuf]) -> Scan {
        self.reading(vec![self.find().put("filter", with_ids(ids)).put("hint", "_id_").clone()])
    }

    /// How far apart the shard typically stores documents that follow each other in a scan.
    pub async fn stride(&self, time: Timestamp) -> Result<u64> {
        let fields = raw! { "projection" => raw! { "_id" => 1 }, "showRecordId" => true, "limit" => SAMPLED };
        Ok(stride(&self.scan_with(None, &fields).next(time).await?.unwrap_or_default()))
    }

    fn finds(&self, from: Option<&Key>) -> Vec<Builder> {
        let Some(index) = &self.index else { return self.finds_by_id(from) };
        let rest = self.ranges.iter().filter_map(|range| match from {
            Some(from) if *from > range.min => {
                range.contains(from).then(|| KeyRange { min: from.clone(), max: range.max.clone() })
            }
            _ => Some(range.clone()),
        });
        rest.flat_map(|range| index.scans(&range, self.uuid)).collect()
    }

    /// These have the collection's own collation, as its index of `_id` does.
    fn finds_by_id(&self, from: Option<&Key>) -> Vec<Builder> {
        let mut find = self.find();
        find.put("hint", "_id_").put("filter", self.filter(&self.ranges, self.collection.is_simple(None)));
        let Some(id) = from.and_then(|from| from.values().next()) else { return vec![find] };
        find.put("min", raw! { "_id" => id });
        // A scan with a bound leaves out MaxKey.
        let last = self.find().put("filter", raw! { "_id" => Value::MAX_KEY }).clone();
        if id == Value::MAX_KEY { vec![last] } else { vec![find, last] }
    }

    /// It only spares the network, so a collation that makes it costly or inexact leaves it out.
    fn filter(&self, ranges: &[KeyRange], is_simple: bool) -> Option<DocBuf> {
        let is_whole = ranges == [self.collection.pattern.full_range()];
        let inside = (is_simple && !is_whole).then(|| ownership_expr(&self.collection.pattern, ranges, true));
        Some(raw! { "$expr" => inside?.ok()? })
    }

    fn find(&self) -> Builder {
        self.command("find")
    }

    /// The UUID keeps the command off a later collection of the same name.
    pub fn command(&self, name: &str) -> Builder {
        raw! { name => self.collection.namespace().collection(), "collectionUUID" => self.uuid }
            .into_builder()
    }

    fn reading(&self, finds: Vec<Builder>) -> Scan {
        let (backend, database) = (self.backend.clone(), self.collection.namespace().database().to_owned());
        Scan { backend, database, finds: finds.into_iter(), session: self.session.clone(), ahead: None }
    }
}

impl Scan {
    /// `None` after the last batch, and an empty one if the next takes long. It sees at least what a
    /// majority had at `time`.
    pub async fn next(&mut self, time: Timestamp) -> Result<Option<Vec<DocBuf>>> {
        loop {
            let ahead = match &mut self.ahead {
                Some(ahead) => ahead,
                None => {
                    let Some(mut find) = self.finds.next() else { return Ok(None) };
                    find.put("readConcern", read_after(time))
                        .put("lsid", &self.session)
                        .extend(batch_size().doc());
                    let (backend, database) = (self.backend.clone(), self.database.clone());
                    self.ahead.insert(spawn(async move {
                        fetch(backend.open(&database, find.finish()).await?).await
                    }))
                }
            };
            let Ok(fetched) = timeout(WAIT_MAX, ahead).await else { return Ok(Some(Vec::new())) };
            self.ahead = None;
            if let Some((cursor, batch)) = fetched.map_err(Error::internal)?? {
                self.ahead = Some(spawn(fetch(cursor)));
                return Ok(Some(batch));
            }
        }
    }
}

fn spawn(task: impl Future<Output = Result<Fetched>> + Send + 'static) -> AbortOnDropHandle<Result<Fetched>> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

async fn fetch(mut cursor: ControlCursor) -> Result<Fetched> {
    Ok(cursor.next(batch_size().doc()).await?.map(|batch| (cursor, batch)))
}

fn batch_size() -> DocBuf {
    raw! { "batchSize" => pace::MOST as i32 }
}

/// The median distance between the records of a scan with `showRecordId`.
fn stride(documents: &[DocBuf]) -> u64 {
    let steps = documents.windows(2).map(|pair| record_of(&pair[0]).abs_diff(record_of(&pair[1])));
    let mut steps: Vec<u64> = steps.collect();
    steps.sort_unstable();
    steps.get(steps.len() / 2).copied().unwrap_or(0)
}

pub fn record_of(document: &DocBuf) -> i64 {
    document.doc().int("$recordId").unwrap_or(0)
}

pub fn read_after(time: Timestamp) -> DocBuf {
    raw! { "level" => "majority", "afterClusterTime" => time }
}

/// An `lsid` for a job's cursors. mongod times out those that have none.
pub fn new_session() -> DocBuf {
    raw! { "id" => Uuid::new() }
}

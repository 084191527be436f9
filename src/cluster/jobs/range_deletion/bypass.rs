//! Notices writes that reached an orphan range without going through a proxy, and notes them, so that the range
//! deletion destroys only what a move left there.

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::oid::ObjectId;

use super::super::changes::{Changes, Operation, Written};
use super::super::collections::{keys_of, naming};
use super::machine::Problem;
use super::notes::Notes;
use crate::cluster::backend::Backend;
use crate::cluster::catalog::Origin;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, RangeMap};
use crate::core::routing::{Collection, Namespace, OrphanRange, ShardId};
use crate::core::wire::{Timestamp, ValueBuf};

/// What ends a change stream at an update whose description is over 64 MB.
const EVENT_TOO_LARGE: Code = Code(16490, "Location16490");

pub struct Watch {
    shard: ShardId,
    backend: Arc<Backend>,
    collection: Arc<Collection>,
    /// What the shard calls the collection now.
    name: Namespace,
    /// Each with its id, and the time until which its writes have been noted.
    ranges: RangeMap<(ObjectId, Timestamp)>,
    /// The earliest of those times.
    since: Timestamp,
    changes: Changes,
    pub notes: Notes,
    /// A look has failed or was cut short, perhaps after it had taken events from the stream.
    has_missed: bool,
}

/// The documents in the ranges that may exist nowhere else, each with its range.
#[derive(Default)]
struct Misplaced {
    /// These were written around the proxy.
    direct: BTreeMap<ValueBuf, ObjectId>,
    /// These were updated late under a revoked lease, which may have changed the key of a document that the
    /// shard owned.
    displaced: BTreeMap<ValueBuf, ObjectId>,
    /// All of the above, and the writes of a quarantine, which stop no range deletion. Each has the origin of
    /// its first write.
    all: BTreeMap<ValueBuf, (ObjectId, Origin)>,
}

impl Watch {
    /// There is at least one range, and all are on one shard.
    pub fn new(cluster: &Cluster, collection: &Arc<Collection>, watched: &[&OrphanRange]) -> Result<Self> {
        let (records, first) = (|| watched.iter().map(|orphaned| &orphaned.record), &watched[0].record);
        let (shard, backend) = (first.shard, cluster.backend(first.shard)?);
        let since = records().map(|record| record.untouched).fold(first.untouched, Timestamp::min);
        let changes = Changes::since(backend.clone(), collection.namespace().clone(), since);
        // A copy may hold an `_id` that was the shard's own until a client deleted it.
        let changes =
            if records().any(|record| record.token.is_some()) { changes } else { changes.without_deletes() };
        let ranges =
            watched.iter().map(|own| (own.range.clone(), (own.record.id, own.record.untouched))).collect();
        Ok(Watch {
            shard,
            notes: Notes::new(backend.clone(), collection, watched),
            backend,
            name: collection.namespace().clone(),
            collection: collection.clone(),
            ranges,
            since,
            changes,
            has_missed: false,
        })
    }

    /// Gives the watch the name of a collection that the shard has renamed, and the catalog hasn't.
    pub fn stored_as(self, name: &Namespace) -> Self {
        Watch { name: name.clone(), ..self }
    }

    /// Which ranges must not be deleted and why, going by every write until [`Watch::marked`]. It notes those writes.
    pub async fn problems(&mut self, cluster: &Cluster) -> Result<Vec<Problem>> {
        if std::mem::replace(&mut self.has_missed, true) {
            return Err(Error::new(
                Code::OPERATION_FAILED,
                "a look for writes around the proxy was interrupted",
            ));
        }
        let mut misplaced = Misplaced::default();
        let blindness = match self.follow(&mut misplaced, cluster).await {
            Ok(()) => None,
            Err(error) if error.is(Code::HISTORY_LOST) => Some("its oplog is too short"),
            Err(error) if error.is(EVENT_TOO_LARGE) => Some("an update was too large for a change stream"),
            Err(error) => return Err(error),
        };
        self.notes.put(&Vec::from_iter(misplaced.all.iter().map(|(id, own)| (id, own.0, own.1)))).await?;
        self.has_missed = false;
        let problem = |(_, (range, untouched)): &(_, (ObjectId, Timestamp))| {
            // A watch that starts later may yet see all that concerns the other ranges.
            let blindness = blindness.filter(|_| *untouched == self.since);
            let cause = self.explain(*range, &misplaced, blindness)?;
            Some(Problem { range: *range, untouched: *untouched, cause, is_blind: blindness.is_some() })
        };
        Ok(self.ranges.iter().filter_map(problem).collect())
    }

    pub fn marked(&self) -> Timestamp {
        self.changes.marked
    }

    /// Resuming accepts all of the causes, so none may hide another.
    fn explain(&self, range: ObjectId, misplaced: &Misplaced, blindness: Option<&str>) -> Option<String> {
        let inside = |misplaced: &BTreeMap<ValueBuf, ObjectId>| {
            Vec::from_iter(misplaced.iter().filter(|(_, own)| **own == range).map(|(id, _)| id.clone()))
        };
        let (displaced, direct, mut causes) =
            (inside(&misplaced.displaced), inside(&misplaced.direct), Vec::new());
        let shard = &self.backend.name;
        if !displaced.is_empty() {
            causes.push(format!(
                "{} is only on {shard}, in a range which that shard doesn't own, and a late update by a proxy whose \
                 lease was revoked may have put it there; end that proxy",
                naming(&displaced)
            ));
        }
        if !direct.is_empty() {
            causes.push(format!(
                "{} was written on {shard} around the proxy, in a range which that shard doesn't own; \
                 send that client to a proxy",
                naming(&direct)
            ));
        }
        causes.extend(blindness.map(|cause| {
            format!(
                "{shard} can't show whether the range was written around the proxy, since {cause}; \
                 make sure that no client connects to that shard directly"
            )
        }));
        (!causes.is_empty()).then(|| causes.join("; also, "))
    }

    async fn follow(&mut self, misplaced: &mut Misplaced, cluster: &Cluster) -> Result<()> {
        self.changes.mark().await?;
        loop {
            let mut events = self.changes.read().await?;
            events.documents.retain(|written| written.time > self.since);
            self.judge(events.documents, misplaced, cluster).await?;
            if events.has_marker {
                return Ok(());
            }
        }
    }

    async fn judge(&self, events: Vec<Written>, misplaced: &mut Misplaced, cluster: &Cluster) -> Result<()> {
        // Events don't carry the key, so the documents are looked up.
        let written = events.iter().filter(|written| written.operation != Operation::Delete);
        let mut inside = self.keys_on(cluster, self.shard, written.map(|written| &written.id)).await?;
        inside.retain(|_, key| self.ranges.get(key).is_some());
        let spans =
            if inside.is_empty() { Vec::new() } else { cluster.fence.quarantines(self.shard).await? };
        for Written { id, time, operation, .. } in events {
            let is_late =
                spans.iter().any(|&(from, until)| from < time && until.is_none_or(|until| time <= until));
            let found = inside.get(&id).and_then(|key| Some((key, self.ranges.get(key)?)));
            if operation == Operation::Delete {
                _ = (
                    misplaced.direct.remove(&id),
                    misplaced.displaced.remove(&id),
                    misplaced.all.remove(&id),
                );
            } else if let Some((key, &(range, _))) = found.filter(|(_, (_, untouched))| time > *untouched) {
                let origin = match operation {
                    _ if is_late => Origin::Late,
                    Operation::Insert => Origin::Inserted,
                    _ => Origin::Updated,
                };
                misplaced.all.entry(id.clone()).or_insert((range, origin)).0 = range;
                if !is_late {
                    misplaced.direct.insert(id, range);
                } else if operation == Operation::Update && !self.is_at_owner(&id, key, cluster).await? {
                    misplaced.displaced.insert(id, range);
                }
            }
        }
        Ok(())
    }

    /// Whether the document here is only a copy. What the owner has may be one too, from another move.
    async fn is_at_owner(&self, id: &ValueBuf, key: &Key, cluster: &Cluster) -> Result<bool> {
        let table = cluster.table();
        let chunks = &table.sharded(self.collection.namespace())?.chunks;
        let owner = chunks.owner(key);
        Ok(self.keys_on(cluster, owner, [id]).await?.values().any(|key| chunks.owner(key) == owner))
    }

    async fn keys_on(
        &self,
        cluster: &Cluster,
        shard: ShardId,
        ids: impl IntoIterator<Item = &ValueBuf>,
    ) -> Result<BTreeMap<ValueBuf, Key>> {
        // After a rename the lookup must fail, or the writes would pass for ones outside the ranges.
        let uuid = (shard == self.shard).then(|| self.collection.uuid_on(shard)).transpose()?;
        let ids = Vec::from_iter(ids.into_iter().cloned());
        keys_of(&*cluster.backend(shard)?, (&self.name, uuid), &self.collection.pattern, &ids).await
    }
}

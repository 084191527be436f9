//! Keeps the expiry of an orphan from showing as the delete of its document.
//!
//! A shard's TTL monitor also deletes the copies that a move has brought there or left behind, and the
//! event has no key to tell them by. So while a shard may have had such copies, each delete outside a
//! transaction is checked: it is dropped if the document lives on at its owner, and no client has inserted
//! it anew. The client's pipeline may have reshaped the events, so the deletes are read again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::time::{Instant, timeout};

use crate::cluster::context::Cluster;
use crate::cluster::jobs::{expired_on, indexes, named, with_ids};
use crate::core::error::{Code, Error, Result};
use crate::core::own_session;
use crate::core::plan::watch::token::{place_of, time_of};
use crate::core::routing::{Collection, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, List, Timestamp, ValueBuf, batches};

const BATCH_EVENTS: usize = 1000;
const BATCH_ID_BYTES_MAX: usize = 1024 * 1024;
/// By how much another shard's clock may be behind, for an insert there to count as later than a delete.
const SKEW_SECONDS: u32 = 1;

/// An event's place on its shard.
type Place = (Timestamp, u64);

/// The watched collections of which one shard may expire orphans, under one version of the routing.
#[derive(Default)]
pub struct Expiring {
    version: Option<i64>,
    /// The collections, each with its TTL indexes.
    collections: Vec<(Arc<Collection>, Vec<DocBuf>)>,
}

/// One batch of one shard's stream.
pub struct Check<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub shard: ShardId,
    pub scope: &'a Namespace,
}

impl Check<'_> {
    /// Removes the events that are only the expiry of an orphan. The proxy must already know of each move
    /// that had begun on the shard by the last of the events.
    pub async fn drop_false_deletes(&self, events: &mut Vec<DocBuf>, expiring: &mut Expiring) -> Result<()> {
        let place = |event: &DocBuf| place_of(event.doc().doc("_id")?);
        let Some((first, last)) = events.first().and_then(place).zip(events.last().and_then(place)) else {
            return Ok(());
        };
        self.refresh(expiring, first.0).await?;
        if expiring.collections.is_empty() {
            return Ok(());
        }
        let names = expiring.collections.iter().map(|(collection, _)| named("ns", collection.namespace()));
        let filter = raw! { "operationType" => "delete", "lsid" => raw! { "$exists" => false }, "$or" => names.collect::<List>() };
        let deletes = self.read_events(self.shard, filter, first.0, last.0).await?;
        let given = BTreeSet::from_iter(events.iter().filter_map(place));
        let mut dropped = BTreeSet::new();
        for (collection, indexes) in &expiring.collections {
            let namespace = collection.namespace();
            let own = deletes
                .iter()
                .filter(|delete| delete.namespace == *namespace && given.contains(&delete.place));
            let own = Vec::from_iter(
                own.filter_map(|delete| Some(Delete { place: delete.place, id: delete.id.clone()? })),
            );
            for own in batches(&own, BATCH_ID_BYTES_MAX, |delete| delete.id.value().bytes.len() + 8) {
                dropped.extend(self.false_among(own, namespace, indexes).await?);
            }
        }
        events.retain(|event| place(event).is_none_or(|place| !dropped.contains(&place)));
        Ok(())
    }

    /// Updates `expiring`. A shard's minimum cluster time rises when its last orphan has gone, and so tells
    /// whether it may have had any after `since`.
    async fn refresh(&self, expiring: &mut Expiring, since: Timestamp) -> Result<()> {
        let table = self.cluster.table();
        let had_orphans = |collection: &Collection| {
            collection.record.orphaned.iter().any(|orphaned| orphaned.shard == self.shard)
                || collection.copy_on(self.shard).is_some_and(|holder| holder.min_cluster_time >= Some(since))
        };
        if expiring.version == Some(table.version) {
            expiring.collections.retain(|(collection, _)| had_orphans(collection));
            return Ok(());
        }
        let watched =
            table.collections().filter(|own| own.namespace().overlaps(self.scope) && had_orphans(own));
        let mut collections = Vec::new();
        for collection in Vec::from_iter(watched) {
            let mut listed = match indexes(&*self.cluster.backend(self.shard)?, collection.namespace()).await
            {
                Err(error) if error.is(Code::NAMESPACE_NOT_FOUND) => continue,
                result => result?,
            };
            listed.retain(|index| index.doc().has("expireAfterSeconds"));
            collections.extend((!listed.is_empty()).then(|| (collection.clone(), listed)));
        }
        *expiring = Expiring { version: Some(table.version), collections };
        Ok(())
    }

    async fn false_among(
        &self,
        deletes: &[Delete],
        namespace: &Namespace,
        indexes: &[DocBuf],
    ) -> Result<Vec<Place>> {
        // An older table could take the copy that a move has just left behind for the document.
        let Some(collection) = self.in_time(self.cluster.reload()).await?.collection(namespace).cloned()
        else {
            return Ok(Vec::new());
        };
        let ids = Vec::from_iter(deletes.iter().map(|delete| delete.id.clone()));
        let owners = Vec::from_iter(collection.chunks.owners().iter());
        let living =
            try_join_all(owners.iter().map(|&owner| self.living_on(owner, &collection, &ids, indexes)));
        let living = BTreeSet::from_iter(self.in_time(living).await?.concat());
        let suspects = Vec::from_iter(deletes.iter().filter(|delete| living.contains(&delete.id)));
        let Some(earliest) = suspects.first().map(|delete| delete.place.0) else { return Ok(Vec::new()) };
        let (living, holders) =
            (Vec::from_iter(living), Vec::from_iter(collection.shards_with_copy().iter()));
        let inserts =
            try_join_all(holders.iter().map(|&holder| self.inserts_on(holder, namespace, &living, earliest)));
        let inserts = inserts.await?;
        let is_inserted_after = |delete: &Delete| {
            holders.iter().zip(&inserts).any(|(&holder, inserts)| {
                inserts.get(&delete.id).is_some_and(|&time| time >= self.time_on(holder, delete.place.0))
            })
        };
        Ok(suspects
            .into_iter()
            .filter(|delete| !is_inserted_after(delete))
            .map(|delete| delete.place)
            .collect())
    }

    /// Those of `ids` that the shard has and owns.
    async fn living_on(
        &self,
        owner: ShardId,
        collection: &Collection,
        ids: &[ValueBuf],
        indexes: &[DocBuf],
    ) -> Result<Vec<ValueBuf>> {
        let (backend, namespace) = (self.cluster.backend(owner)?, collection.namespace());
        let find = async |filter: DocBuf| {
            let projection = collection.pattern.projection();
            let find =
                raw! { "find" => namespace.collection(), "filter" => filter, "projection" => projection };
            let found = backend.read(namespace.database(), find).await?;
            let keyed = |found: &DocBuf| {
                Some((found.doc().get("_id")?.to_buf(), collection.pattern.key_of(found.doc()).ok()?))
            };
            Ok::<_, Error>(BTreeMap::from_iter(found.iter().filter_map(keyed)))
        };
        let mut found = find(with_ids(ids)).await?;
        found.retain(|_, key| collection.chunks.owner(key) == owner);
        // An original that has expired too isn't copied again, so this may be its only delete event.
        let incoming = collection
            .orphaned
            .iter()
            .filter(|own| own.record.shard == self.shard && own.record.job.is_some());
        let incoming = Vec::from_iter(incoming);
        let is_incoming = |key: &_| incoming.iter().any(|own| own.range.contains(key));
        if found.values().any(is_incoming) {
            let expired = expired_on(&*self.cluster.backend(self.shard)?, indexes).await?;
            let due = find(with_ids(ids).doc().with("$or", expired)).await?;
            found.retain(|id, key| !(due.contains_key(id) && is_incoming(key)));
        }
        Ok(found.into_keys().collect())
    }

    /// When clients last inserted each of `ids` on the shard `holder`, since the time `since` on our
    /// shard.
    async fn inserts_on(
        &self,
        holder: ShardId,
        namespace: &Namespace,
        ids: &[ValueBuf],
        since: Timestamp,
    ) -> Result<BTreeMap<ValueBuf, Timestamp>> {
        let inserted = raw! {
            "operationType" => "insert", "documentKey._id" => raw! { "$in" => ids.iter().collect::<List>() },
            "$and" => list![named("ns", namespace)], "$expr" => raw! { "$not" => list![own_session::is_own("$lsid.id")] },
        };
        let filter = raw! { "$or" => list![inserted, named("to", namespace)] };
        let (since, now) =
            (self.time_on(holder, since), self.in_time(self.cluster.backend(holder)?.latest_time()).await?);
        let events =
            if since > now { Vec::new() } else { self.read_events(holder, filter, since, now).await? };
        let mut inserts = BTreeMap::new();
        for Event { place: (time, _), id, .. } in events {
            // A rename onto the collection may have brought any of them.
            let brought = id.as_ref().map_or(ids, std::slice::from_ref);
            inserts.extend(brought.iter().map(|id| (id.clone(), time)));
        }
        Ok(inserts)
    }

    /// Reads a shard's writes between these times that pass `filter`. It times out only if the shard stalls.
    async fn read_events(
        &self,
        shard: ShardId,
        filter: DocBuf,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Vec<Event>> {
        // Later events fill the last batch, so that the shard needn't read its oplog to the end.
        let later = raw! { "clusterTime" => raw! { "$gt" => until } };
        let pipeline = list![
            raw! { "$changeStream" => raw! { "allChangesForCluster" => true, "startAtOperationTime" => since } },
            raw! { "$match" => raw! { "$or" => list![filter, later] } },
            raw! { "$project" => raw! { "ns" => 1, "documentKey" => 1 } },
        ];
        let size = raw! { "batchSize" => BATCH_EVENTS as i32 };
        let command = raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => &size };
        let mut cursor = self.cluster.backend(shard)?.open("admin", command).await?;
        let (options, mut events) = (size.doc().with("maxTimeMS", 10), Vec::new());
        let mut progress = (None, Instant::now());
        while let Some(batch) = cursor.next(options.doc()).await? {
            events.extend(
                batch
                    .iter()
                    .filter_map(|event| Event::of(event.doc()))
                    .filter(|event| event.place.0 <= until),
            );
            let reached = cursor.token.as_ref().and_then(|token| time_of(token.doc()));
            // A batch may end amid the writes of one time.
            if reached > Some(until) || (reached == Some(until) && batch.is_empty()) {
                break;
            }
            if reached > progress.0 {
                progress = (reached, Instant::now());
            } else if progress.1.elapsed() >= self.cluster.failover_wait() {
                return Err(undecided());
            }
        }
        Ok(events)
    }

    /// The earliest time on another shard that may be after this time on ours.
    fn time_on(&self, other: ShardId, time: Timestamp) -> Timestamp {
        if other == self.shard {
            time
        } else {
            Timestamp { time: time.time.saturating_sub(SKEW_SECONDS), increment: 0 }
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(self.cluster.failover_wait(), work).await.map_err(|_| undecided())?
    }
}

/// The error for a shard that is down or has lost its majority. Drivers resume after it.
fn undecided() -> Error {
    Error::new(
        Code::HOST_UNREACHABLE,
        "a shard can't tell whether a deleted document has moved; resume the stream",
    )
}

struct Delete {
    place: Place,
    id: ValueBuf,
}

struct Event {
    place: Place,
    namespace: Namespace,
    id: Option<ValueBuf>,
}

impl Event {
    fn of(event: Doc) -> Option<Event> {
        let name = event.doc("ns")?;
        Some(Event {
            place: place_of(event.doc("_id")?)?,
            namespace: Namespace::new(name.str("db")?, name.str("coll")?),
            id: event.doc("documentKey").and_then(|key| Some(key.get("_id")?.to_buf())),
        })
    }
}

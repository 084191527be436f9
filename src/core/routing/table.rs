//! The routing table, and the look-ups that requests and jobs make in it.

use std::sync::Arc;

use bson::Uuid;

use super::paged::Paged;
use super::records::{CriticalSectionRecord, DatabaseRecord, ReshardingState, ShardRecord, ZoneRecord};
use super::retired::Retired;
use super::sessions::{Donors, Last, Sessions};
use super::{Collection, Namespace, ShardId, ShardSet};
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyRange;
use crate::core::wire::Doc;

/// The routing at one version. The public fields mirror the [routing record](super::records::RoutingRecord).
#[derive(Debug, Default)]
pub struct Table {
    pub format: i32,
    pub version: i64,
    pub epoch: i64,
    pub upgraded: i64,
    pub expired: i64,
    pub critical_sections: Vec<CriticalSection>,
    pub(super) shards: Vec<ShardRecord>,
    pub(super) databases: Paged<String, Arc<(DatabaseRecord, ShardId)>>,
    pub(super) collections: Paged<Namespace, Arc<Collection>>,
    /// The temporary resharding collections, and the collections that [`Table::eventful`] gives.
    pub(super) eventful: Paged<Namespace, Arc<Collection>>,
    pub(super) zones: Arc<Vec<ZoneRecord>>,
    pub(super) retired: Retired,
    pub(super) donors: Donors,
}

#[derive(Debug, PartialEq)]
pub struct CriticalSection {
    pub record: CriticalSectionRecord,
    pub range: Option<KeyRange>,
}

#[derive(Clone, Copy)]
pub enum Location<'a> {
    Whole(ShardId),
    Sharded(&'a Arc<Collection>),
}

impl Table {
    pub fn shards(&self) -> &[ShardRecord] {
        &self.shards
    }

    pub fn shard_ids(&self) -> ShardSet {
        self.shards.iter().map(|shard| shard.number).collect()
    }

    /// The oldest shard, which holds `admin` and every database that the catalog doesn't list.
    pub fn default_shard(&self) -> ShardId {
        self.shards.first().map_or(ShardId::FIRST, |shard| shard.number)
    }

    pub fn shard(&self, id: ShardId) -> Result<&ShardRecord> {
        let shard = self.shards.iter().find(|shard| shard.number == id);
        shard.ok_or_else(|| Error::new(Code::SHARD_NOT_FOUND, "the shard has been removed; choose another"))
    }

    /// Fails unless data may go to this shard.
    pub fn check_open(&self, id: ShardId) -> Result<()> {
        match self.shard(id)? {
            ShardRecord { draining: true, name, .. } => Err(Error::new(
                Code::SHARD_NOT_FOUND,
                format!(
                    "the shard {name} is draining, and takes no data; choose another, or run stopShardDraining"
                ),
            )),
            _ => Ok(()),
        }
    }

    pub fn shard_name(&self, id: ShardId) -> &str {
        self.shards.iter().find(|shard| shard.number == id).map_or("config", |shard| &shard.name)
    }

    /// Finds a shard by its name, or by `set/host:port` as `listShards` shows it.
    pub fn shard_named(&self, name: &str) -> Result<ShardId> {
        let shard = self.shards.iter().find(|shard| shard.name == name || shard.host == name);
        shard.map(|shard| shard.number).ok_or_else(|| {
            let names: Vec<&str> = self.shards.iter().map(|shard| shard.name.as_str()).collect();
            Error::new(
                Code::SHARD_NOT_FOUND,
                format!("there is no shard {name:?}; the shards are {}", names.join(", ")),
            )
        })
    }

    pub fn database(&self, name: &str) -> Option<&DatabaseRecord> {
        self.databases.get(name).map(|listed| &listed.0)
    }

    pub fn databases(&self) -> impl Iterator<Item = &DatabaseRecord> {
        self.databases.values().map(|listed| &listed.0)
    }

    /// A database's primary shard, which holds its unsharded collections and its views.
    pub fn primary(&self, database: &str) -> ShardId {
        self.databases.get(database).map_or_else(|| self.default_shard(), |listed| listed.1)
    }

    pub fn collection(&self, namespace: &Namespace) -> Option<&Arc<Collection>> {
        self.collections.get(namespace.as_str())
    }

    /// Finds a collection, or a temporary resharding collection, by scanning all of them.
    pub fn with_uuid(&self, uuid: Uuid) -> Option<&Arc<Collection>> {
        self.collections.values().find(|collection| collection.record.uuid == uuid)
    }

    pub fn sharded(&self, namespace: &Namespace) -> Result<&Arc<Collection>> {
        self.collection(namespace).ok_or_else(|| {
            Error::new(
                Code::NOT_SHARDED,
                format!("{namespace} is not sharded; run shardCollection on it first"),
            )
        })
    }

    /// The collections that clients can see, which leaves out the temporary resharding collections.
    pub fn collections(&self) -> impl Iterator<Item = &Arc<Collection>> {
        self.collections.values().filter(|collection| collection.record.temporary.is_none())
    }

    /// The few collections that background jobs may have to attend to: those that may have orphans, have
    /// orphan ranges, or are unsplittable.
    pub fn eventful(&self) -> impl Iterator<Item = &Arc<Collection>> {
        self.eventful.values().filter(|collection| collection.record.temporary.is_none())
    }

    pub fn temporary_collections(&self) -> impl Iterator<Item = &Arc<Collection>> {
        self.eventful.values().filter(|collection| collection.record.temporary.is_some())
    }

    /// The old layouts that are being kept, each with the name of its collection.
    pub fn old_layouts(&self) -> impl Iterator<Item = (&Namespace, &Arc<Collection>)> {
        self.temporary_collections()
            .filter(|own| own.record.temporary != Some(ReshardingState::Abandoned))
            .filter_map(|own| Some((own.record.old_layout_of.as_ref()?, own)))
    }

    pub fn old_layout_of(&self, namespace: &Namespace) -> Option<&Arc<Collection>> {
        self.old_layouts().find(|(name, _)| *name == namespace).map(|(_, old)| old)
    }

    /// Whether resharding may by now have replaced the collection on some shard.
    pub fn is_being_replaced(&self, namespace: &Namespace) -> bool {
        let has_chosen = |job| {
            self.temporary_collections()
                .any(|own| own.record.made_by == job && own.record.temporary == Some(ReshardingState::Chosen))
        };
        self.critical_sections
            .iter()
            .any(|section| section.record.scope == *namespace && has_chosen(section.record.job))
    }

    /// A collection can have zones before it is sharded.
    pub fn zones(&self) -> &[ZoneRecord] {
        &self.zones
    }

    pub fn zones_of<'a>(&'a self, namespace: &'a Namespace) -> impl Iterator<Item = &'a ZoneRecord> {
        self.zones.iter().filter(move |zone| zone.ns == *namespace)
    }

    pub fn collections_in(&self, database: &str) -> impl Iterator<Item = &Arc<Collection>> {
        self.collections().filter(move |collection| collection.namespace().database() == database)
    }

    /// The collection with those that are co-located with it, in the order of their names.
    pub fn group<'t>(&'t self, collection: &'t Collection) -> Vec<&'t Collection> {
        if collection.record.colocation.is_none() {
            return vec![collection];
        }
        let all = self.collections_in(collection.namespace().database()).map(|own| &**own);
        let mut group = Vec::from_iter(all.filter(|own| own.is_colocated_with(collection)));
        group.sort_by_key(|own| own.namespace());
        group
    }

    /// The names in a collection's group, or else just this one.
    pub fn group_names(&self, namespace: &Namespace) -> Vec<Namespace> {
        match self.collection(namespace) {
            Some(collection) => self.group(collection).iter().map(|own| own.namespace().clone()).collect(),
            None => vec![namespace.clone()],
        }
    }

    pub fn locate(&self, namespace: &Namespace) -> Location<'_> {
        match self.collection(namespace) {
            Some(collection) => Location::Sharded(collection),
            None => Location::Whole(self.primary(namespace.database())),
        }
    }

    /// A view's `viewOn`, `pipeline` and `collation`. Only views beside sharded collections are known.
    pub fn view(&self, namespace: &Namespace) -> Option<Doc<'_>> {
        let views = &self.database(namespace.database())?.views;
        views.iter().find(|view| view.name == namespace.collection()).map(|view| view.options.doc())
    }

    pub fn retired(&self) -> &Retired {
        &self.retired
    }

    pub fn sessions_of(&self, shard: ShardId) -> Sessions {
        self.donors.of(shard).cloned().unwrap_or_default()
    }

    /// The shards that a range of the collection has left within the retry window.
    fn donors_of(&self, collection: &Collection) -> impl Iterator<Item = ShardId> {
        collection.donors.iter().filter(|(_, version)| **version > self.expired).map(|(shard, _)| *shard)
    }

    /// The collection's past donors on which the session has used this transaction number or a later one.
    pub fn past_donors(
        &self,
        collection: &Collection,
        session: Uuid,
        number: i64,
    ) -> impl Iterator<Item = ShardId> {
        self.donors_of(collection)
            .filter(move |&shard| self.last_on(shard, session).is_some_and(|last| last.number >= number))
    }

    /// The sessions of the past donors that no longer have the collection.
    pub fn sessions_elsewhere(&self, collection: &Collection) -> Vec<(ShardId, Vec<(Uuid, i64)>)> {
        let elsewhere = self.donors_of(collection).filter(|&shard| collection.copy_on(shard).is_none());
        elsewhere.map(|shard| (shard, self.sessions_of(shard).numbers().collect())).collect()
    }

    /// Whether this retryable write may have run on a collection that has since lost the name.
    pub fn may_have_run_before(&self, namespace: &Namespace, session: Uuid, number: i64) -> bool {
        self.retired.donors(namespace).any(|(&shard, &until)| {
            // Once the session has a later number, we can't tell when this one was used, so it may have run.
            let is_earlier =
                |last: Last| last.number > number || (last.number == number && last.since <= until);
            until > self.expired && self.last_on(shard, session).is_some_and(is_earlier)
        })
    }

    fn last_on(&self, shard: ShardId, session: Uuid) -> Option<Last> {
        self.donors.of(shard)?.last(session)
    }

    pub fn critical_sections_on<'a>(
        &'a self,
        namespace: &Namespace,
    ) -> impl Iterator<Item = &'a CriticalSection> {
        self.critical_sections.iter().filter(|section| section.record.scope.overlaps(namespace))
    }

    /// Whether a plan for `namespace` made from one table is as good under the other.
    pub fn routes_alike(&self, other: &Table, namespace: &Namespace) -> bool {
        let versions = |table: &Table| -> (ShardId, Option<i64>, Option<i64>) {
            // An entry that only restates the default changes nothing.
            let primary = table.primary(namespace.database());
            let database = table.database(namespace.database());
            let database =
                database.filter(|record| primary != table.default_shard() || !record.views.is_empty());
            let collection = match table.collection(namespace) {
                Some(collection) => Some(collection.record.version),
                // Whether a database has sharded collections decides how its views and itself are treated.
                None if namespace.is_database() || *namespace == namespace.views() => table
                    .collections_in(namespace.database())
                    .map(|collection| collection.record.version)
                    .max(),
                None => None,
            };
            (primary, database.map(|record| record.version), collection)
        };
        self.version == other.version
            || (versions(self) == versions(other)
                && self.critical_sections_on(namespace).eq(other.critical_sections_on(namespace)))
    }
}

//! The state that all planning shares. It finds where data is, and records what a plan touches.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::Access;
use super::{AreNew, Forward, Plan, Planned, WireVersion, reached_from};
use crate::core::command::{Command, CommandId, mistyped};
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyRange, KeySet};
use crate::core::routing::{
    Collection, Location, Namespace, OWN_DATABASE, ShardId, ShardSet, TEMPORARY_PREFIX, Table,
};
use crate::core::wire::{Doc, DocBuf, List, Timestamp, kind};

/// Marks the inserts by which a repair makes a collection complete again.
pub const REPAIR_COMMENT: &str = "shardgate check --repair";

pub struct Planner<'a, 't> {
    pub command: &'t Command<'a>,
    pub table: &'t Table,
    pub wire_version: WireVersion<'t>,
    pub are_new: AreNew<'t>,
    /// Whether some statement writes to a field of the shard key.
    pub may_change_keys: bool,
    access: Access,
    is_blocked: bool,
    /// The error to give if one of the command's collections can't be read or written in full.
    incomplete: Option<Error>,
    min_cluster_times: Vec<(ShardId, Timestamp)>,
}

/// The shards that own a key which a filter can match.
pub struct Targets<'t> {
    pub collection: &'t Collection,
    pub shards: ShardSet,
    /// The one key that every match has, if there is one.
    pub key: Option<Key>,
    pub is_simple: bool,
    /// The ownership filter leaves out only the present orphans.
    names_orphans: bool,
    /// The values of the filter's `$in` on the key's first field, for each shard.
    listed: OnceCell<Option<BTreeMap<ShardId, List>>>,
}

impl<'a, 't> Planner<'a, 't> {
    pub fn new(
        command: &'t Command<'a>,
        table: &'t Table,
        wire_version: WireVersion<'t>,
        are_new: AreNew<'t>,
    ) -> Self {
        Planner {
            command,
            table,
            wire_version,
            are_new,
            may_change_keys: false,
            access: Access::default(),
            is_blocked: false,
            incomplete: None,
            min_cluster_times: Vec::new(),
        }
    }

    pub fn finish(self, plan: Plan<'a>) -> Result<Planned<'a>> {
        let Planner { command, access, is_blocked, incomplete, min_cluster_times, .. } = self;
        if command.read_level() == Some("snapshot")
            && !command.in_transaction
            && access.writes
            && !matches!(plan, Plan::Forward(_))
        {
            let cure = "use a transaction, or the read concern majority";
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                format!("a write can't have the read concern snapshot; {cure}"),
            ));
        }
        let runs_on_shards = matches!(
            plan,
            Plan::Forward(_)
                | Plan::Scatter(_)
                | Plan::Count(_)
                | Plan::Distinct(_)
                | Plan::Aggregate(_)
                | Plan::Write(_)
                | Plan::BulkWrite(_)
        );
        if let Some(error) = incomplete.filter(|_| runs_on_shards && !is_repair(command)) {
            return Err(error);
        }
        if command.in_transaction && (!runs_on_shards || access.shards.contains(ShardId::CATALOG)) {
            let message = format!("this {} can't run in a transaction; run it outside of one", command.name);
            return Err(Error::new(Code::NOT_IN_TRANSACTION, message));
        }
        Ok(Planned { plan, access, is_blocked, min_cluster_times })
    }

    /// Plans a command that this one carries, and adds what it touches to this plan's access.
    pub fn nested<'n>(&mut self, command: &Command<'n>) -> Result<Plan<'n>> {
        let Planned { plan, access, is_blocked, min_cluster_times } =
            super::plan(command, self.table, self.wire_version)?;
        for namespace in access.namespaces {
            if !self.access.namespaces.contains(&namespace) {
                self.access.namespaces.push(namespace);
            }
        }
        self.uses(&access.shards);
        self.access.writes |= access.writes;
        self.access.is_unfiltered |= access.is_unfiltered;
        self.access.must_expire |= access.must_expire;
        self.is_blocked |= is_blocked;
        self.min_cluster_times.extend(min_cluster_times);
        Ok(plan)
    }

    /// The collection that the command names.
    pub fn namespace(&self) -> Result<Namespace> {
        self.command.namespace().ok_or_else(|| {
            Error::new(
                Code::INVALID_NAMESPACE,
                format!("{} needs the name of a collection", self.command.name),
            )
        })
    }

    /// Every namespace that a plan depends on goes through here, so that it is pinned.
    pub fn locate(&mut self, namespace: &Namespace) -> Result<Location<'t>> {
        match namespace.database() {
            OWN_DATABASE => {
                let message =
                    format!("{OWN_DATABASE} is the proxy's own database; read the database config instead");
                return Err(Error::new(Code::UNAUTHORIZED, message));
            }
            "local" => {
                let message = "each member has its own database local; connect to the member to use it";
                return Err(Error::new(Code::ILLEGAL_OPERATION, message));
            }
            _ => {}
        }
        // A transaction waits for a critical section on any range: its later statements may touch that
        // range, and they must not wait once the transaction has pinned the table.
        let blocks_all = self.command.in_transaction || namespace.is_database();
        self.is_blocked |=
            self.table.critical_sections_on(namespace).any(|section| section.range.is_none() || blocks_all);
        if !self.access.namespaces.contains(namespace) {
            self.access.namespaces.push(namespace.clone());
        }
        let location = self.table.locate(namespace);
        if matches!(location, Location::Sharded(collection) if collection.record.temporary.is_some()) {
            return Err(Error::new(
                Code::UNAUTHORIZED,
                format!("{namespace} belongs to a running reshardCollection"),
            ));
        }
        if namespace.collection().starts_with(TEMPORARY_PREFIX) {
            return Err(Error::new(
                Code::UNAUTHORIZED,
                format!("{namespace} is a name that the proxy keeps for itself"),
            ));
        }
        if let Location::Sharded(collection) = location
            && let Err(error) = collection.check_complete(self.table)
        {
            self.incomplete = Some(error);
        }
        if let Location::Whole(shard) = location {
            self.access.is_unfiltered = true;
            if self.may_lag() {
                let min_cluster_time = |name: &Namespace| self.table.retired().min_cluster_time(name, shard);
                let min_cluster_time = min_cluster_time(namespace)
                    .max(min_cluster_time(&Namespace::of_database(namespace.database())));
                self.min_cluster_times
                    .extend(min_cluster_time.map(|min_cluster_time| (shard, min_cluster_time)));
            }
        }
        Ok(location)
    }

    /// Finds the one shard that has a namespace, for a command that works only on unsharded data.
    pub fn whole(&mut self, namespace: &Namespace) -> Result<ShardId> {
        let name = self.command.name;
        if let (Location::Whole(shard), None) = (self.locate(namespace)?, self.table.view(namespace)) {
            return Ok(shard);
        }
        if let Some((collection, shard)) =
            self.table.collection(namespace).and_then(|own| Some((own, own.placed_on()?)))
        {
            self.target(collection, Doc::EMPTY, None);
            return Ok(shard);
        }
        for part in reached_from(self.table, namespace)? {
            if let Location::Sharded(_) = self.locate(&part)? {
                let way = if part == *namespace {
                    String::new()
                } else {
                    format!(", which the view {namespace} reads")
                };
                return Err(Error::unsupported(format!(
                    "{name} is not supported on the sharded collection {part}{way}; it works on unsharded collections"
                )));
            }
        }
        Ok(self.table.primary(namespace.database()))
    }

    pub fn target(&mut self, collection: &'t Collection, filter: Doc, collation: Option<Doc>) -> Targets<'t> {
        let is_simple = collection.is_simple(collation);
        let keys = KeySet::of_filter(filter, &collection.pattern, is_simple);
        self.wait_if_blocked(collection, |range| keys.overlaps(range));
        let shards = collection.chunks.owners_of(&keys);
        self.access.is_unfiltered |= shards.len() > 1 && !collection.filters_by_owner();
        let names_orphans = collection.record.may_have_orphans && !collection.filters_by_owner();
        self.reads_on(collection, &shards);
        Targets {
            collection,
            shards,
            key: keys.single().cloned(),
            is_simple,
            names_orphans,
            listed: OnceCell::new(),
        }
    }

    pub fn reads_on(&mut self, collection: &Collection, shards: &ShardSet) {
        self.uses(shards);
        if self.may_lag() {
            self.min_cluster_times.extend(
                shards.iter().filter_map(|shard| Some((shard, collection.copy_on(shard)?.min_cluster_time?))),
            );
        }
    }

    /// The shards that the plan uses so far.
    pub fn shards(&self) -> &ShardSet {
        &self.access.shards
    }

    /// Whether this is a snapshot read outside a transaction, for which the driver keeps the snapshot's time.
    pub fn is_snapshot_read(&self) -> bool {
        self.command.read_level() == Some("snapshot") && !self.command.in_transaction
    }

    fn may_lag(&self) -> bool {
        self.command.read_preference.is_some() || self.command.read_concern.is_some()
    }

    pub fn wait_if_blocked(&mut self, collection: &Collection, touches: impl Fn(&KeyRange) -> bool) {
        self.is_blocked |= self
            .table
            .critical_sections_on(collection.namespace())
            .any(|section| section.range.as_ref().is_none_or(&touches));
    }

    pub fn uses(&mut self, shards: &ShardSet) {
        self.access.shards.extend(shards.iter());
    }

    pub fn writes(&mut self) {
        self.access.writes = true;
    }

    /// Marks a write that a shard must refuse if it arrives after this proxy has lost its lease.
    pub fn must_expire(&mut self) {
        self.access.must_expire = true;
    }

    pub fn forward(&mut self, shard: ShardId, writes: bool) -> Forward {
        self.access.shards.insert(shard);
        self.access.writes |= writes;
        Forward::to(shard, writes)
    }

    /// Reads an optional document from the command. Null counts as absent.
    pub fn option(&self, name: &str) -> Result<Option<Doc<'a>>> {
        optional_doc(self.command.body, name)
    }
}

impl Targets<'_> {
    /// Narrows `filter` to what `shard` owns: to its own values of an `$in`, and by the ownership filter if it may have
    /// orphans that match. Every call must give the same filter.
    ///
    /// A sole target needs no narrowing: it owns every key that can match.
    pub fn filter_for(&self, shard: ShardId, filter: Doc) -> Result<DocBuf> {
        if self.shards.len() == 1 {
            return Ok(filter.to_buf());
        }
        let filter = self.with_own_values(shard, filter).unwrap_or_else(|| filter.to_buf());
        Ok(self.ownership(shard)?.map_or(filter.clone(), |own| and(filter.doc(), own.doc())))
    }

    /// The filter that keeps a shard's orphans out, if it needs one.
    pub fn ownership(&self, shard: ShardId) -> Result<Option<DocBuf>> {
        let test = match self.names_orphans {
            _ if !self.collection.record.may_have_orphans || self.shards.len() == 1 => None,
            true => self.collection.not_orphaned(shard, self.is_simple)?,
            false => Some(self.collection.ownership(shard, self.is_simple)?),
        };
        Ok(test.map(|test| raw! { "$expr" => test }))
    }

    fn with_own_values(&self, shard: ShardId, filter: Doc) -> Option<DocBuf> {
        let path = self.collection.pattern.fields()[0].path.as_str();
        let is_once = filter.iter().filter(|field| field.name == path.as_bytes()).count() == 1;
        let test = filter.doc(path).filter(|test| is_once && test.iter().count() == 1)?;
        let values = test.get("$in")?.as_array()?.values();
        let listed =
            self.listed.get_or_init(|| self.collection.values_by_owner(path, values, self.is_simple));
        Some(filter.with(path, raw! { "$in" => listed.as_ref()?.get(&shard)? }))
    }
}

fn is_repair(command: &Command) -> bool {
    command.id == CommandId::Insert && command.body.str("comment") == Some(REPAIR_COMMENT)
}

pub fn and(filter: Doc, condition: Doc) -> DocBuf {
    if filter.is_empty() {
        condition.to_buf()
    } else {
        raw! { "$and" => list![filter, condition] }
    }
}

pub fn optional_doc<'a>(parent: Doc<'a>, name: &str) -> Result<Option<Doc<'a>>> {
    let value = parent.get(name).filter(|value| value.kind != kind::NULL);
    value.map(|value| value.as_doc().ok_or_else(|| mistyped(name))).transpose()
}

/// Reads an optional number of documents. Null counts as absent, and a fraction is cut off.
pub fn optional_count(parent: Doc, name: &str) -> Result<Option<u64>> {
    optional_number(parent, name)?
        .map(|number| {
            u64::try_from(number)
                .map_err(|_| Error::new(Code::BAD_VALUE, format!("{name} must not be negative")))
        })
        .transpose()
}

pub fn optional_number(parent: Doc, name: &str) -> Result<Option<i64>> {
    let value = parent.get(name).filter(|value| value.kind != kind::NULL);
    value
        .map(|value| {
            value.as_int().or(value.as_f64().map(|number| number as i64)).ok_or_else(|| mistyped(name))
        })
        .transpose()
}

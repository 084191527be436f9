//! One atomic change of the catalog, as plain data.

use bson::oid::ObjectId;
use bson::{Timestamp, Uuid};

use super::layout::Layout;
use super::records::{
    Bounds, CATALOG_FORMAT, ChunkRecord, CollectionRecord, CriticalSectionRecord, DatabaseRecord,
    RemovalRecord, RetriesRecord, RoutingRecord, ShardRecord, ViewRecord, ZoneRecord, binary,
};
use super::{Marks, Namespace, Sessions, ShardId, Table};
use super::{OrderingEvent, OrderingPoint};
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::wire::{Builder, DOCUMENT_BYTES_MAX, DocBuf};

/// An error's message can repeat a client's input, of any size.
const MESSAGE_BYTES_MAX: usize = 16 * 1024;
/// Leaves room for the rest of the job's record.
const REPLY_BYTES_MAX: usize = 14 << 20;

/// Takes the catalog from the version of `table` to the next.
pub struct Change<'a> {
    pub table: &'a Table,
    pub version: i64,
    pub epoch: i64,
    pub format: i32,
    pub expired: i64,
    pub critical_sections: Vec<CriticalSectionRecord>,
    pub edits: Vec<Edit>,
}

#[derive(Clone, Debug)]
pub enum Edit {
    Shard(ShardRecord),
    /// Moves the shard's record to `formerShards`.
    RemoveShard(ShardRecord),
    Zone(ZoneRecord),
    ForgetZones(Vec<ObjectId>),
    Database(DatabaseRecord),
    ForgetDatabase(String),
    Collection(CollectionRecord),
    /// Removes the collection with its chunks and its retry records.
    ForgetCollection(Uuid),
    /// Removes the record under the old name, and gives the chunks the new one.
    RenameCollection(Uuid, Namespace),
    Chunk(ChunkRecord),
    /// Removes these chunks. Other chunks of the same change must cover their keys.
    ForgetChunks(Vec<ObjectId>),
    Retries(RetriesRecord),
    /// Stores the shard's sessions: all of them, not only the new ones.
    Sessions(ShardId, Sessions),
    OrderingPoint(OrderingPoint),
    /// Adds a job that counts as started, so that it goes before those that are waiting. `task` is as stored.
    Successor {
        job: ObjectId,
        scope: Namespace,
        task: DocBuf,
    },
    /// Whether the job has changed something, and so goes before any other on its namespace.
    Started(ObjectId, bool),
    Finished {
        job: ObjectId,
        reply: DocBuf,
    },
    Log {
        what: &'static str,
        namespace: String,
        details: DocBuf,
    },
}

impl<'a> Change<'a> {
    pub fn new(table: &'a Table) -> Self {
        let critical_sections =
            table.critical_sections.iter().map(|section| section.record.clone()).collect();
        Change {
            table,
            version: table.version + 1,
            epoch: table.epoch,
            format: table.format,
            expired: table.expired,
            critical_sections,
            edits: Vec::new(),
        }
    }

    /// The version, in the form that `config` gives versions.
    pub fn stamp(&self) -> Timestamp {
        Timestamp { time: self.version as u32, increment: (self.version >> 32) as u32 }
    }

    /// Fails if a record is too large for the catalog, since no retry could then commit the change.
    pub fn check_size(&self) -> Result<()> {
        check_record(
            "the bounds of the ranges in critical sections",
            &bson::serialize_to_vec(&self.routing())?,
        )?;
        for edit in &self.edits {
            let (what, record) = match edit {
                Edit::Database(record) => ("the views of the database", bson::serialize_to_vec(record)?),
                Edit::Collection(record) => {
                    ("the bounds of the moving and orphaned ranges", bson::serialize_to_vec(record)?)
                }
                Edit::Chunk(record) => ("the bounds of a chunk", bson::serialize_to_vec(record)?),
                Edit::Zone(record) => ("the name and bounds of a zone", bson::serialize_to_vec(record)?),
                Edit::Shard(record) => {
                    ("the names of a shard and its zones", bson::serialize_to_vec(record)?)
                }
                _ => continue,
            };
            check_record(what, &record)?;
        }
        Ok(())
    }

    /// The routing record that this change leaves.
    pub fn routing(&self) -> RoutingRecord {
        let Change { table, format, version, epoch, expired, .. } = *self;
        let upgraded = if format == table.format { table.upgraded } else { version };
        RoutingRecord {
            format,
            version,
            epoch,
            critical_sections: self.critical_sections.clone(),
            upgraded,
            expired,
            time: None,
        }
    }

    /// What this change removes from the catalog, if anything.
    pub fn removal(&self) -> Option<RemovalRecord> {
        let mut removal = RemovalRecord::default();
        for edit in &self.edits {
            match edit {
                Edit::ForgetDatabase(name) => removal.databases.push(name.clone()),
                Edit::ForgetZones(ids) => removal.zones.extend(ids),
                Edit::ForgetCollection(uuid) | Edit::RenameCollection(uuid, _) => {
                    removal
                        .collections
                        .extend(self.table.with_uuid(*uuid).map(|own| own.namespace().clone()));
                }
                _ => {}
            }
        }
        (removal != RemovalRecord::default()).then_some(RemovalRecord { version: self.version, ..removal })
    }

    /// Nothing depends on the changelog, so an entry that can't be stored mustn't stop a change.
    pub fn leave_out_log(&mut self) {
        self.edits.retain(|edit| !matches!(edit, Edit::Log { .. }));
    }

    pub fn start(&mut self, job: ObjectId) {
        self.edits.push(Edit::Started(job, true));
    }

    /// Puts a job that has undone its work back in the queue, and releases its critical sections.
    pub fn requeue(&mut self, job: ObjectId) {
        self.release(job);
        self.edits.push(Edit::Started(job, false));
    }

    /// Ends the job with this reply, and releases its critical sections.
    pub fn finish(&mut self, job: ObjectId, reply: DocBuf) {
        self.release(job);
        self.edits.push(Edit::Finished { job, reply: storable(reply) });
    }

    pub fn block(&mut self, job: ObjectId, scope: &Namespace, range: Option<Bounds>) {
        self.put_critical_section(CriticalSectionRecord { job, scope: scope.clone(), range, insists: false });
    }

    pub fn put_critical_section(&mut self, section: CriticalSectionRecord) {
        if !self.critical_sections.contains(&section) {
            self.critical_sections.push(section);
        }
    }

    pub fn release(&mut self, job: ObjectId) {
        self.critical_sections.retain(|section| section.job != job);
    }

    pub fn put_shard(&mut self, record: ShardRecord) {
        self.edits.push(Edit::Shard(record));
    }

    pub fn put_address(&mut self, id: ShardId, host: &str) -> Result<()> {
        let shard = self.table.shard(id)?;
        if shard.host != host {
            self.log(
                "shardAddress",
                "",
                raw! { "shard" => &shard.name, "from" => &shard.host, "to" => host },
            );
            self.put_shard(ShardRecord { host: host.to_owned(), ..shard.clone() });
        }
        Ok(())
    }

    pub fn remove_shard(&mut self, record: ShardRecord) {
        self.edits.push(Edit::RemoveShard(record));
    }

    /// Replaces all the zones of a collection.
    pub fn put_zones(&mut self, namespace: &Namespace, zones: Vec<ZoneRecord>) {
        let old: Vec<_> = self.table.zones_of(namespace).collect();
        let gone: Vec<_> = old.iter().filter(|&&old| !zones.contains(old)).map(|old| old.id).collect();
        self.edits.extend((!gone.is_empty()).then_some(Edit::ForgetZones(gone)));
        let new = zones.into_iter().filter(|zone| !old.contains(&zone));
        self.edits.extend(new.map(|zone| Edit::Zone(ZoneRecord { ns: namespace.clone(), ..zone })));
    }

    pub fn put_database(&mut self, name: &str, primary: String, views: Vec<ViewRecord>) {
        let is_same = |old: &DatabaseRecord| old.primary == primary && old.views == views;
        if !self.table.database(name).is_some_and(is_same) {
            self.edits.push(Edit::Database(DatabaseRecord {
                name: name.to_owned(),
                primary,
                version: self.version,
                views,
            }));
        }
    }

    /// Lists the database where it lives now, with these views.
    pub fn put_views(&mut self, database: &str, views: Vec<ViewRecord>) {
        self.put_database(database, self.table.shard_name(self.table.primary(database)).to_owned(), views);
    }

    pub fn forget_database(&mut self, name: &str) {
        self.edits.push(Edit::ForgetDatabase(name.to_owned()));
    }

    pub fn put_collection(&mut self, record: CollectionRecord) {
        self.adjust_collection(CollectionRecord { version: self.version, ..record });
    }

    /// Stores a change that no request depends on, so the collection's `version` stays as it is.
    pub fn adjust_collection(&mut self, record: CollectionRecord) {
        self.edits.push(Edit::Collection(CollectionRecord { revision: self.version, ..record }));
    }

    pub fn forget_collection(&mut self, uuid: Uuid) {
        self.edits.push(Edit::ForgetCollection(uuid));
    }

    pub fn rename_collection(&mut self, record: CollectionRecord, to: &Namespace) {
        self.edits.push(Edit::RenameCollection(record.uuid, to.clone()));
        self.put_collection(CollectionRecord { namespace: to.clone(), timestamp: self.stamp(), ..record });
    }

    pub fn put_chunk(
        &mut self,
        collection: &CollectionRecord,
        id: ObjectId,
        bounds: Bounds,
        shard: ShardId,
        marks: Marks,
    ) {
        self.edits.push(Edit::Chunk(ChunkRecord {
            id,
            uuid: collection.uuid,
            ns: collection.namespace.clone(),
            min: bounds.min,
            max: bounds.max,
            shard: self.table.shard_name(shard).to_owned(),
            lastmod: self.stamp(),
            version: self.version,
            jumbo: marks.is_jumbo,
            split_at: marks.split_at,
        }));
    }

    pub fn forget_chunks(&mut self, ids: impl IntoIterator<Item = ObjectId>) {
        self.edits.push(Edit::ForgetChunks(ids.into_iter().collect()));
    }

    /// Stores a collection with new chunks in the place of all that it had.
    pub fn lay_out(&mut self, record: CollectionRecord, pattern: &KeyPattern, layout: &Layout, marks: Marks) {
        if let Some(old) = self.table.collection(&record.namespace) {
            self.forget_chunks(old.chunks.all().map(|chunk| chunk.id));
        }
        for (range, shard) in layout {
            let bounds = Bounds { min: pattern.bound_doc(&range.min), max: pattern.bound_doc(&range.max) };
            self.put_chunk(&record, ObjectId::new(), bounds, *shard, marks);
        }
        self.put_collection(CollectionRecord { key: pattern.doc().to_buf(), ..record });
    }

    pub fn put_retries(&mut self, uuid: Uuid, shard: ShardId, sessions: &[(Uuid, i64)]) {
        self.put_history(RetriesRecord::new(uuid, shard, self.version, sessions));
    }

    pub fn retire(&mut self, records: Vec<RetriesRecord>) {
        for record in records {
            self.put_history(RetriesRecord { version: self.version, ..record });
        }
    }

    /// Moves the record's sessions into those of its shard, if the catalog's format has such.
    fn put_history(&mut self, mut record: RetriesRecord) {
        if self.format == CATALOG_FORMAT {
            let is_same =
                |edit: &mut Edit| matches!(edit, Edit::Sessions(shard, _) if *shard == record.shard);
            let mut sessions = match self.edits.extract_if(.., is_same).next() {
                Some(Edit::Sessions(_, sessions)) => sessions,
                _ => self.table.sessions_of(record.shard),
            };
            sessions.record(record.sessions(), self.version);
            self.edits.push(Edit::Sessions(record.shard, sessions));
            (record.shared, record.sessions) = (record.has_sessions(), binary(Vec::new()));
        }
        self.edits.push(Edit::Retries(record));
    }

    pub fn put_ordering_point(
        &mut self,
        scope: &Namespace,
        times: Vec<(ShardId, Timestamp)>,
        event: OrderingEvent,
    ) {
        self.edits.push(Edit::OrderingPoint(OrderingPoint {
            version: self.version,
            scope: scope.clone(),
            times,
            event,
        }));
    }

    /// Records the ordering point at which the database gets another primary shard.
    pub fn put_handover(&mut self, database: &str, times: Vec<(ShardId, Timestamp)>) {
        let event = OrderingEvent::Primary { from: self.table.primary(database), except: Vec::new() };
        self.put_ordering_point(&Namespace::of_database(database), times, event);
    }

    pub fn log(&mut self, what: &'static str, namespace: &str, details: DocBuf) {
        self.edits.push(Edit::Log { what, namespace: namespace.to_owned(), details: storable(details) });
    }
}

fn check_record(what: &str, record: &[u8]) -> Result<()> {
    if record.len() > DOCUMENT_BYTES_MAX / 2 {
        return Err(Error::new(
            Code::INVALID_LENGTH,
            format!("{what} are over 8 MiB, more than the catalog stores"),
        ));
    }
    Ok(())
}

/// Cuts a long message short, and then leaves out the large fields if the rest is still too large.
fn storable(mut report: DocBuf) -> DocBuf {
    let message = report.doc().get("errmsg").and_then(|message| message.as_text()).unwrap_or_default();
    if message.len() > MESSAGE_BYTES_MAX {
        let message = format!("{}...", String::from_utf8_lossy(&message[..MESSAGE_BYTES_MAX]));
        report = report.doc().with("errmsg", message);
    }
    if report.bytes().len() <= REPLY_BYTES_MAX {
        return report;
    }
    let small = report.doc().iter().filter(|field| field.value.bytes.len() <= 2 * MESSAGE_BYTES_MAX);
    Builder::new().extend(small).finish()
}

//! Writes a change as one transaction.

use std::time::Duration;

use bson::{Document, RawDocumentBuf, doc};
use mongodb::ClientSession;
use mongodb::error::Result as DriverResult;
use mongodb::options::WriteConcern;
use serde::Serialize;

use super::home::ELSEWHERE;
use super::{Catalog, by_id};
use crate::core::command::majority;
use crate::core::error::Result;
use crate::core::routing::records::{ChunkRecord, RemovalRecord, RoutingRecord, binary};
use crate::core::routing::{Change, Edit, OWN_DATABASE, Table};
use crate::core::wire::{DocBuf, Timestamp};

/// A finished job whose record is larger than this drops its task, so that the reply fits.
const FINISHED_BYTES_MAX: i32 = 1 << 20;

impl Catalog {
    /// Has no effect unless the catalog still has the version and epoch that the change was made
    /// from. Whether it took effect shows in the next [`Catalog::load`].
    pub async fn commit(&self, change: &Change<'_>, time: Option<Timestamp>) -> Result<()> {
        let mut session = self.backend().driver().start_session().await?;
        session.start_transaction().write_concern(WriteConcern::majority()).await?;
        let routing = self.database().collection("routing");
        let replace = routing
            .replace_one(origin_of(change.table), RoutingRecord { time, ..change.routing() })
            .hint(by_id());
        let routing = replace.session(&mut session).await?;
        if routing.matched_count == 0 {
            return Ok(session.abort_transaction().await?);
        }
        for edits in change.edits.chunk_by(|a, b| matches!((a, b), (Edit::Chunk(_), Edit::Chunk(_)))) {
            match edits {
                [edit] => self.apply(edit, change.version, &mut session).await?,
                chunks => self.put_chunks(chunks, &mut session).await?,
            }
        }
        if let Some(removal) = change.removal() {
            let removals = self.database().collection::<RemovalRecord>("removals");
            removals.insert_one(removal).session(&mut session).await?;
        }
        if change.format != change.table.format {
            let format = doc! { "$set": { "format": change.format } };
            self.collection("version").update_one(doc! { "_id": 1 }, format).session(&mut session).await?;
        }
        session.commit_transaction().await?;
        self.announce(change);
        Ok(())
    }

    /// Returns true if no attempt at the change has taken effect or ever will, though the catalog accepts
    /// writes. This writes the routing record, which every attempt writes first, so it waits for an attempt
    /// that is open.
    pub async fn rule_out(&self, change: &Change<'_>, wait: Duration) -> Result<bool> {
        let touch = raw! {
            "q" => DocBuf::try_from(&origin_of(change.table))?, "u" => raw! { "$inc" => raw! { "failures" => 1 } }, "hint" => "_id_",
        };
        // This uses no session: while it waits for a stalled transaction, the session's next user would too.
        let update = raw! {
            "update" => "routing", "updates" => list![touch], "writeConcern" => majority(), "maxTimeMS" => wait.as_millis() as i64,
        };
        Ok(self.backend().run(OWN_DATABASE, update).await?.doc().flag("n"))
    }

    /// Tells the proxies of a change that has been committed.
    pub fn announce(&self, change: &Change) {
        self.notifier.notify_of_routing();
        if change.edits.iter().any(|edit| matches!(edit, Edit::Started(..) | Edit::Finished { .. })) {
            self.notifier.notify_of_jobs();
        }
    }

    async fn apply(&self, edit: &Edit, version: i64, session: &mut ClientSession) -> DriverResult<()> {
        match edit {
            Edit::Shard(shard) => self.put("shards", doc! { "_id": &shard.name }, shard, session).await?,
            Edit::RemoveShard(shard) => {
                self.collection("shards")
                    .delete_one(doc! { "_id": &shard.name })
                    .session(&mut *session)
                    .await?;
                let former = doc! { "_id": i32::from(shard.number.0), "name": &shard.name };
                self.collection("formerShards").insert_one(former).session(session).await?;
            }
            Edit::Zone(zone) => {
                let mut record = bson::serialize_to_raw_document_buf(zone)?;
                record.append(bson::cstr!("version"), version);
                self.put("tags", doc! { "_id": zone.id }, &record, session).await?;
            }
            Edit::ForgetZones(ids) => {
                self.collection("tags").delete_many(doc! { "_id": { "$in": ids } }).session(session).await?;
            }
            Edit::ForgetChunks(ids) => {
                self.collection("chunks")
                    .delete_many(doc! { "_id": { "$in": ids } })
                    .session(session)
                    .await?;
            }
            Edit::Database(database) => {
                self.put("databases", doc! { "_id": &database.name }, database, session).await?
            }
            Edit::Collection(collection) => {
                self.put("collections", doc! { "_id": collection.namespace.as_str() }, collection, session)
                    .await?;
            }
            Edit::Chunk(chunk) => self.put("chunks", doc! { "_id": chunk.id }, chunk, session).await?,
            Edit::Retries(retries) => {
                let filter = doc! { "uuid": retries.uuid, "shard": i32::from(retries.shard.0) };
                self.put("retries", filter, retries, session).await?;
            }
            Edit::Sessions(shard, sessions) => {
                for record in sessions.records(*shard, version) {
                    self.put("sessions", doc! { "_id": &record.id }, &record, session).await?;
                }
            }
            Edit::OrderingPoint(ordering_point) => {
                let mut record = bson::serialize_to_document(ordering_point)?;
                record.insert("at", bson::DateTime::now());
                self.collection("junctures").insert_one(record).session(session).await?;
            }
            Edit::ForgetDatabase(name) => {
                self.collection("databases").delete_one(doc! { "_id": name }).session(session).await?;
            }
            Edit::ForgetCollection(uuid) => {
                for name in ["collections", "chunks", "retries"] {
                    self.collection(name).delete_many(doc! { "uuid": *uuid }).session(&mut *session).await?;
                }
            }
            Edit::RenameCollection(uuid, to) => {
                let (own, name) = (doc! { "uuid": *uuid }, doc! { "$set": { "ns": to.as_str() } });
                self.collection("collections").delete_one(own.clone()).session(&mut *session).await?;
                self.collection("chunks").update_many(own, name).session(session).await?;
            }
            Edit::Successor { job, scope, task } => {
                let record = raw! {
                    "_id" => job, "scope" => scope.as_str(), "task" => task, "started" => true, "cancelled" => false,
                };
                let record = RawDocumentBuf::from_bytes(record.bytes().to_vec())?;
                self.database()
                    .collection::<RawDocumentBuf>("jobs")
                    .insert_one(record)
                    .session(session)
                    .await?;
            }
            Edit::Started(job, is_started) => {
                let started = doc! { "$set": { "started": is_started } };
                self.collection("jobs").update_one(doc! { "_id": job }, started).session(session).await?;
            }
            Edit::Finished { job, reply } => {
                let reply = binary(reply.bytes().to_vec());
                let is_large = doc! { "$gt": [{ "$bsonSize": "$$ROOT" }, FINISHED_BYTES_MAX] };
                let task = doc! { "$cond": [is_large, { "$literal": { "discard": {} } }, "$task"] };
                let finished = vec![
                    doc! { "$set": { "task": task, "reply": reply, "finished": bson::DateTime::now() } },
                ];
                self.collection("jobs").update_one(doc! { "_id": job }, finished).session(session).await?;
            }
            Edit::Log { what, namespace, details } => {
                let entry = raw! { "time" => bson::DateTime::now(), "what" => what, "ns" => namespace, "details" => details };
                let entry = RawDocumentBuf::from_bytes(entry.bytes().to_vec())?;
                self.database()
                    .collection::<RawDocumentBuf>("changelog")
                    .insert_one(entry)
                    .session(session)
                    .await?;
            }
        }
        Ok(())
    }

    /// Writes all the chunks in two commands. Other jobs' critical sections wait for this change, so it can't
    /// take a round trip for each chunk.
    async fn put_chunks(&self, edits: &[Edit], session: &mut ClientSession) -> DriverResult<()> {
        let records: Vec<_> = edits
            .iter()
            .filter_map(|edit| if let Edit::Chunk(chunk) = edit { Some(chunk) } else { None })
            .collect();
        let (chunks, ids) = (
            self.database().collection::<ChunkRecord>("chunks"),
            Vec::from_iter(records.iter().map(|chunk| chunk.id)),
        );
        chunks.delete_many(doc! { "_id": { "$in": ids } }).session(&mut *session).await?;
        chunks.insert_many(records).session(session).await.map(drop)
    }

    async fn put<T>(
        &self,
        name: &str,
        filter: Document,
        record: &T,
        session: &mut ClientSession,
    ) -> DriverResult<()>
    where
        T: Serialize + Send + Sync,
    {
        self.database()
            .collection::<T>(name)
            .replace_one(filter, record)
            .upsert(true)
            .session(session)
            .await?;
        Ok(())
    }
}

/// Matches the routing record while it is that of `table`, on the replica set that holds the catalog.
pub(super) fn origin_of(table: &Table) -> Document {
    doc! { "version": table.version, "epoch": table.epoch, ELSEWHERE: null }
}

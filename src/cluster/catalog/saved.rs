//! Documents that were written directly on a shard, and that a range deletion or a resharding would have
//! destroyed, and the versions that the redo of a transaction couldn't keep.
//!
//! An entry's id is a digest of its content, so saving twice is harmless and nothing is overwritten.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use sha2::{Digest, Sha256};

use super::Catalog;
use crate::core::command::majority;
use crate::core::error::{Error, Result};
use crate::core::routing::{Namespace, OWN_DATABASE};
use crate::core::wire::{Doc, DocBuf, List, Value, batches};

pub(super) const SAVED: &str = "savedDocuments";
/// A document can fill a record by itself, so the bytes beyond this go into a second record, the tail.
const HEAD_BYTES_MAX: usize = 8 << 20;
const WRITE_BYTES_MAX: usize = 4 << 20;
const PAGE_ENTRIES: i64 = 500;

/// How a document came to be where no proxy looks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Inserted,
    Updated,
    /// The document was written during a quarantine, perhaps by a proxy that never acknowledged the write.
    Late,
    /// The document differs from its owner's copy for an unknown reason, or its collection has been dropped.
    Unknown,
    /// The entry has only the `_id`, and the `updateDescription` of a change event.
    Change,
    /// The entry has only the `_id`.
    Deleted,
    /// A repair removed the document from the wrong shard, where no move had left it.
    Misplaced,
    /// A committed transaction's version, which its redo didn't write since another write had taken the document.
    Unapplied,
    /// The same for a transaction that deleted the document. The entry has only the `_id`.
    UnappliedDelete,
    /// A write that no proxy acknowledged, and that a redo overwrote. For a delete, the entry has only the `_id`.
    Overwritten,
}

pub struct Saved {
    pub id: String,
    pub namespace: Namespace,
    pub shard: String,
    pub origin: Origin,
    pub at: bson::DateTime,
    pub document: DocBuf,
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Origin::Inserted => "inserted",
            Origin::Updated => "updated",
            Origin::Late => "late",
            Origin::Unknown => "unknown",
            Origin::Change => "change",
            Origin::Deleted => "deleted",
            Origin::Misplaced => "misplaced",
            Origin::Unapplied => "unapplied",
            Origin::UnappliedDelete => "unappliedDelete",
            Origin::Overwritten => "overwritten",
        }
    }

    /// Reads the field `origin` of a record.
    pub fn of(record: Doc) -> Origin {
        use Origin::*;
        let mut known =
            [Inserted, Updated, Late, Change, Deleted, Misplaced, Unapplied, UnappliedDelete, Overwritten]
                .into_iter();
        known.find(|own| Some(own.name()) == record.str("origin")).unwrap_or(Unknown)
    }
}

impl Catalog {
    /// Saves the documents, and returns once a majority has them all.
    pub async fn save(
        &self,
        namespace: &Namespace,
        shard: &str,
        documents: &[(Origin, DocBuf)],
    ) -> Result<()> {
        let upsert = |id: &str, fields: DocBuf| {
            raw! { "q" => raw! { "_id" => id }, "u" => raw! { "$setOnInsert" => fields }, "upsert" => true }
        };
        let mut updates = Vec::new();
        for (origin, document) in documents {
            let mut fields = raw! { "ns" => namespace.as_str(), "shard" => shard, "origin" => origin.name() }
                .into_builder();
            let digest =
                Sha256::new().chain_update(fields.clone().finish().bytes()).chain_update(document.bytes());
            let id = hex::encode(&digest.finalize()[..16]);
            let (head, tail) = document.bytes().split_at(document.bytes().len().min(HEAD_BYTES_MAX));
            // The tail goes first, so that an entry is whole as soon as it is listed.
            updates.extend((!tail.is_empty()).then(|| upsert(&tail_of(&id), raw! { "bytes" => tail })));
            updates.push(upsert(&id, fields.put("at", bson::DateTime::now()).put("bytes", head).finish()));
        }
        for updates in batches(&updates, WRITE_BYTES_MAX, |update| update.bytes().len()) {
            self.write_saved("update", "updates", updates.iter().collect()).await?;
        }
        if !documents.is_empty() {
            let documents = documents.len();
            tracing::warn!(%namespace, shard, documents, "saved documents that no client sees; see `shardgate saved`");
        }
        Ok(())
    }

    /// The next page of entries within `scope`, in the order of their ids. An empty page means the end.
    pub async fn saved(&self, scope: &Namespace, after: &str) -> Result<Vec<Saved>> {
        let find = raw! {
            "find" => SAVED, "filter" => within(scope).doc().with("_id", raw! { "$gt" => after }),
            "sort" => raw! { "_id" => 1 }, "hint" => "_id_", "batchSize" => PAGE_ENTRIES, "singleBatch" => true,
        };
        let mut page = Vec::new();
        for record in self.backend().read(OWN_DATABASE, find).await? {
            page.push(self.whole(record.doc()).await?);
        }
        Ok(page)
    }

    /// How many entries each collection has of each origin.
    pub async fn saved_counts(&self) -> Result<Vec<(Namespace, Origin, i64)>> {
        let group = raw! { "ns" => "$ns", "origin" => "$origin" };
        let pipeline = list![
            raw! { "$match" => within(&Namespace::everything()) },
            raw! { "$group" => raw! { "_id" => group, "count" => raw! { "$sum" => 1 } } },
        ];
        let command = raw! { "aggregate" => SAVED, "pipeline" => pipeline, "cursor" => raw! {} };
        let count = |row: &DocBuf| {
            let group = row.doc().doc("_id")?;
            Some((Namespace::parse(group.str("ns")?).ok()?, Origin::of(group), row.doc().int("count")?))
        };
        Ok(self.backend().read(OWN_DATABASE, command).await?.iter().filter_map(count).collect())
    }

    /// Whether a repair has removed a misplaced document of this collection from its shard, and has neither
    /// put it back nor marked it as a conflict.
    pub async fn has_misplaced_saved(&self, namespace: &Namespace) -> Result<bool> {
        let filter = raw! { "ns" => namespace.as_str(), "origin" => Origin::Misplaced.name(), "conflicts" => Value::NULL };
        let find = raw! { "find" => SAVED, "filter" => filter, "hint" => "_id_", "limit" => 1, "projection" => raw! { "_id" => 1 } };
        Ok(!self.backend().read(OWN_DATABASE, find).await?.is_empty())
    }

    /// Notes that only an operator can place this entry.
    pub async fn mark_conflict(&self, id: &str) -> Result<()> {
        let update =
            raw! { "q" => raw! { "_id" => id }, "u" => raw! { "$set" => raw! { "conflicts" => true } } };
        self.write_saved("update", "updates", list![update]).await.map(drop)
    }

    /// Deletes an entry, and returns whether `scope` had it.
    pub async fn forget_saved(&self, scope: &Namespace, id: &str) -> Result<bool> {
        let delete = async |filter: DocBuf| {
            self.write_saved("delete", "deletes", list![raw! { "q" => filter, "limit" => 1 }]).await
        };
        let was_there = delete(within(scope).doc().with("_id", id)).await? > 0;
        if was_there {
            delete(raw! { "_id" => tail_of(id) }).await?;
        }
        Ok(was_there)
    }

    /// Sets the origin of a dropped collection's inserted and misplaced documents to `Unknown`, so that a
    /// repair doesn't put them into a later collection of the same name.
    pub async fn doubt_saved(&self, namespace: &Namespace) -> Result<()> {
        let wanted = raw! { "$in" => list![Origin::Inserted.name(), Origin::Misplaced.name()] };
        let doubt = raw! { "$set" => raw! { "origin" => Origin::Unknown.name() } };
        let update =
            raw! { "q" => within(namespace).doc().with("origin", wanted), "u" => doubt, "multi" => true };
        self.write_saved("update", "updates", list![update]).await.map(drop)
    }

    pub async fn rename_saved(&self, from: &Namespace, to: &Namespace) -> Result<()> {
        let update = raw! { "q" => within(from), "u" => raw! { "$set" => raw! { "ns" => to.as_str() } }, "multi" => true };
        self.write_saved("update", "updates", list![update]).await.map(drop)
    }

    async fn write_saved(&self, name: &str, field: &str, statements: List) -> Result<i64> {
        let command = raw! { name => SAVED, field => statements, "writeConcern" => majority() };
        // A repeated delete finds nothing.
        let most = AtomicI64::new(0);
        let write = || async {
            let reply = self.backend().run(OWN_DATABASE, command.clone()).await?;
            Ok(most.fetch_max(reply.doc().int("n").unwrap_or(0), Relaxed))
        };
        self.durably(write).await.map(|_| most.into_inner())
    }

    async fn whole(&self, record: Doc<'_>) -> Result<Saved> {
        let id = record.str("_id").unwrap_or_default();
        let piece = |record: Doc| Some(record.get("bytes")?.as_binary()?.1.to_vec());
        let mut bytes = piece(record).unwrap_or_default();
        if Doc::at(&bytes).is_none() {
            let find = raw! { "find" => SAVED, "filter" => raw! { "_id" => tail_of(id) } };
            let tail = self.backend().read(OWN_DATABASE, find).await?.pop();
            bytes.extend(tail.and_then(|tail| piece(tail.doc())).unwrap_or_default());
        }
        let read = || {
            Some(Saved {
                id: id.to_owned(),
                namespace: Namespace::parse(record.str("ns")?).ok()?,
                shard: record.str("shard")?.to_owned(),
                origin: Origin::of(record),
                at: bson::DateTime::from_millis(record.get("at")?.as_millis()?),
                document: DocBuf::at(bytes.into())?,
            })
        };
        read().ok_or_else(|| Error::internal(format!("the saved document {id} is damaged")))
    }
}

fn tail_of(id: &str) -> String {
    format!("{id}+")
}

/// A filter for the entries within `scope`. Tail records have no `ns`, and so never match.
fn within(scope: &Namespace) -> DocBuf {
    let names = match scope.as_str() {
        "" => raw! { "$gt" => "" },
        database if scope.is_database() => {
            raw! { "$gt" => format!("{database}."), "$lt" => format!("{database}/") }
        }
        name => raw! { "$eq" => name },
    };
    raw! { "ns" => names }
}

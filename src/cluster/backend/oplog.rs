//! Reads from a replica set's oplog which documents have been written.

use super::Backend;
use crate::core::error::Result;
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, List, Timestamp, ValueBuf};

/// One write of one document.
pub struct LoggedWrite {
    pub namespace: Namespace,
    pub id: ValueBuf,
    pub time: Timestamp,
    pub term: i64,
    pub wall_ms: i64,
    pub is_insert: bool,
    pub in_transaction: bool,
}

impl Backend {
    /// The writes in `scopes` after the time `after`, in order. Gives `None` if there are more than `limit`,
    /// or if the oplog no longer reaches back that far.
    pub async fn writes_after(
        &self,
        after: Timestamp,
        scopes: &[Namespace],
        limit: usize,
    ) -> Result<Option<Vec<LoggedWrite>>> {
        let within = |field: &str, scope: &Namespace| match scope.is_database() {
            true => raw! { field => raw! { "$gt" => format!("{scope}."), "$lt" => format!("{scope}/") } },
            false => raw! { field => scope.as_str() },
        };
        let wanted = scopes.iter().flat_map(|scope| [within("ns", scope), within("o.applyOps.ns", scope)]);
        let fields = ["ts", "t", "wall", "lsid", "multiOpType", "op", "ns", "o._id", "o2._id"]
            .into_iter()
            .map(str::to_owned);
        let inner = ["op", "ns", "o._id", "o2._id"].map(|field| format!("o.applyOps.{field}"));
        let mut projection = raw! {}.into_builder();
        fields.chain(inner).for_each(|field| _ = projection.put(field, 1));
        let find = raw! {
            "find" => "oplog.rs", "filter" => raw! { "ts" => raw! { "$gt" => after }, "$or" => wanted.collect::<List>() },
            "projection" => projection.finish(), "limit" => limit as i64 + 1, "batchSize" => limit as i64 + 1,
        };
        let entries = self.read("local", find).await?;
        // The oplog's start is read last, since it only moves forward.
        let first = raw! { "find" => "oplog.rs", "projection" => raw! { "ts" => 1 }, "limit" => 1 };
        let start =
            self.read("local", first).await?.first().and_then(|first| first.doc().get("ts")?.as_timestamp());
        let writes = entries.iter().map(DocBuf::doc).flat_map(|entry| {
            operations(entry).filter_map(move |operation| LoggedWrite::of(entry, operation))
        });
        let writes = Vec::from_iter(
            writes.filter(|write| scopes.iter().any(|scope| scope.overlaps(&write.namespace))),
        );
        Ok((start <= Some(after) && entries.len().max(writes.len()) <= limit).then_some(writes))
    }

    /// The `_id`s that transactions have deleted from a collection after a recent time.
    pub async fn deleted_in_transactions(
        &self,
        after: Timestamp,
        namespace: &Namespace,
    ) -> Result<Vec<ValueBuf>> {
        let delete = raw! { "op" => "d", "ns" => namespace.as_str() };
        let filter = raw! {
            "ts" => raw! { "$gt" => after }, "lsid" => raw! { "$exists" => true }, "o.applyOps" => raw! { "$elemMatch" => delete },
        };
        let projection =
            raw! { "op" => 1, "o.applyOps.op" => 1, "o.applyOps.ns" => 1, "o.applyOps.o._id" => 1 };
        let entries = self
            .read("local", raw! { "find" => "oplog.rs", "filter" => filter, "projection" => projection })
            .await?;
        let deletes = entries.iter().flat_map(|entry| operations(entry.doc()));
        let deletes =
            deletes.filter(|own| own.str("op") == Some("d") && own.str("ns") == Some(namespace.as_str()));
        Ok(deletes.filter_map(|own| Some(own.doc("o")?.get("_id")?.to_buf())).collect())
    }
}

/// An entry, and the operations of a transaction or a batch that it holds.
pub fn operations(entry: Doc<'_>) -> impl Iterator<Item = Doc<'_>> {
    let is_command = entry.str("op") == Some("c");
    let inner = entry.doc("o").filter(|_| is_command).map_or(Doc::EMPTY, |command| command.array("applyOps"));
    [entry].into_iter().chain(inner.docs())
}

impl LoggedWrite {
    fn of(entry: Doc, operation: Doc) -> Option<LoggedWrite> {
        let kind = operation.str("op").filter(|kind| matches!(*kind, "i" | "u" | "d"))?;
        Some(LoggedWrite {
            namespace: Namespace::parse(operation.str("ns")?).ok()?,
            id: operation.doc(if kind == "u" { "o2" } else { "o" })?.get("_id")?.to_buf(),
            time: entry.get("ts")?.as_timestamp()?,
            term: entry.int("t")?,
            wall_ms: entry.get("wall")?.as_millis()?,
            is_insert: kind == "i",
            // From 8.0, a retryable insert's batch is logged like a transaction, with a `multiOpType`.
            in_transaction: entry.str("op") == Some("c") && entry.has("lsid") && !entry.flag("multiOpType"),
        })
    }
}

//! `listSavedDocuments` and `discardSavedDocuments`.

use super::Request;
use crate::cluster::catalog::Saved;
use crate::core::command::mistyped;
use crate::core::error::Result;
use crate::core::routing::Namespace;
use crate::core::wire::{DocBuf, List, Value, batches};
use crate::insight::saved::{Cause, counts, explanation};

const REPLY_BYTES_MAX: usize = 8 << 20;

impl Request<'_> {
    /// Returns one page. The next starts `after` the id of its last entry, and an empty page ends the list.
    pub(super) async fn list_saved(&self) -> Result<DocBuf> {
        let after = self.optional("after", Value::as_str)?.unwrap_or_default();
        let page = self.cluster.catalog.saved(&self.scope()?, after).await?;
        let fitting = batches(&page, REPLY_BYTES_MAX, |saved| saved.document.bytes().len()).next();
        let row = |saved: &Saved| {
            raw! {
                "id" => &saved.id, "ns" => saved.namespace.as_str(), "shard" => &saved.shard,
                "origin" => saved.origin.name(), "at" => saved.at, "document" => &saved.document,
                "explanation" => explanation(saved.origin),
            }
        };
        Ok(raw! { "saved" => fitting.unwrap_or_default().iter().map(row).collect::<List>(), "ok" => 1.0 })
    }

    pub(super) async fn discard_saved(&self) -> Result<DocBuf> {
        let ids = self.required("ids", Value::as_array)?.values().map(Value::as_str);
        let (ids, scope) = (ids.collect::<Option<Vec<_>>>().ok_or_else(|| mistyped("ids"))?, self.scope()?);
        let mut discarded = 0;
        for id in ids {
            discarded += i32::from(self.cluster.catalog.forget_saved(&scope, id).await?);
        }
        Ok(raw! { "discarded" => discarded, "ok" => 1.0 })
    }

    /// The number of saved documents of each collection and cause, for `clusterStatus`.
    pub(super) async fn saved_counts(&self) -> Result<List> {
        let row = |((cause, name), count): ((Cause, Namespace), i64)| {
            raw! {
                "ns" => name.as_str(), "documents" => count, "kind" => cause.kind(), "problem" => cause.problem(),
                "cure" => cause.cure(&name),
            }
        };
        Ok(counts(&self.cluster.catalog).await?.into_iter().map(row).collect())
    }

    fn scope(&self) -> Result<Namespace> {
        Ok(crate::insight::check::scope(self.command)?.unwrap_or_else(Namespace::everything))
    }
}

//! What saved documents mean to an operator, and what to do about them.

use std::collections::BTreeMap;

use crate::cluster::catalog::{Catalog, Origin};
use crate::core::error::Result;
use crate::core::routing::Namespace;
use crate::core::shell;

/// Why documents were saved, with the gravest cause first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Unapplied,
    Overwritten,
    DirectWrite,
}

/// How many documents each collection has for each cause.
pub async fn counts(catalog: &Catalog) -> Result<BTreeMap<(Cause, Namespace), i64>> {
    let mut counts = BTreeMap::new();
    for (namespace, origin, count) in catalog.saved_counts().await? {
        *counts.entry((Cause::of(origin), namespace)).or_default() += count;
    }
    Ok(counts)
}

/// What one document that a redo has saved is, and what to do with it.
pub fn explanation(origin: Origin) -> Option<&'static str> {
    match origin {
        Origin::Unapplied => Some(
            "A committed transaction wrote this version, but the cluster has another write's. Write what the two \
             should leave through a proxy, and then discard this.",
        ),
        Origin::UnappliedDelete => Some(
            "A committed transaction deleted this document, but another write kept it. Delete it through a proxy \
             if it should go, and then discard this.",
        ),
        Origin::Overwritten => Some(
            "A write that no proxy acknowledged left this version, or deleted the document if there is only an _id. \
             A committed transaction replaced it. Repeat the write if it is still wanted, and then discard this.",
        ),
        _ => None,
    }
}

impl Cause {
    pub fn of(origin: Origin) -> Cause {
        match origin {
            Origin::Unapplied | Origin::UnappliedDelete => Cause::Unapplied,
            Origin::Overwritten => Cause::Overwritten,
            _ => Cause::DirectWrite,
        }
    }

    /// The doctor's name for it.
    pub fn kind(self) -> &'static str {
        match self {
            Cause::Unapplied => "partial-transaction",
            Cause::Overwritten => "overwritten-writes",
            Cause::DirectWrite => "saved-documents",
        }
    }

    pub fn problem(self) -> &'static str {
        match self {
            Cause::Unapplied => {
                "A COMMITTED TRANSACTION LACKS SOME OF ITS WRITES. A shard lost it during the commit, and other \
                 writes took its documents, so its own versions were saved."
            }
            Cause::Overwritten => {
                "The recovery of a committed transaction replaced writes that no proxy had acknowledged."
            }
            Cause::DirectWrite => {
                "Writes that went around the proxy were saved from a delete, and no client sees them."
            }
        }
    }

    pub fn cure(self, namespace: &Namespace) -> String {
        let name = shell::argument(namespace.as_str());
        let discard = format!("discard it with `shardgate saved {name} --discard ID`");
        match self {
            Cause::Unapplied => format!(
                "Compare each version in `shardgate saved {name}` with the cluster's, write what both writes should \
                 leave through a proxy, and then {discard}."
            ),
            Cause::Overwritten => format!(
                "Read each with `shardgate saved {name}`, repeat the write if it is still wanted, and then {discard}."
            ),
            Cause::DirectWrite => {
                format!("Run `shardgate check --repair {name}`, and decide on the conflicts that it lists.")
            }
        }
    }
}

//! `checkMetadataConsistency`: the steps of a check that read no documents, in MongoDB's shape.

use std::sync::Arc;

use super::Audit;
use super::position::Position;
use crate::cluster::context::Cluster;
use crate::core::command::Command;
use crate::core::error::{Code, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{DOCUMENT_BYTES_MAX, Doc, DocBuf, List, cursor_reply};

/// The collection or database to check. On `admin` it is `None`, which means the whole cluster.
pub fn scope(command: &Command) -> Option<Namespace> {
    let database = (command.database != "admin").then(|| Namespace::of_database(command.database));
    command.namespace().or(database)
}

pub async fn run(cluster: &Arc<Cluster>, command: &Command<'_>) -> Result<DocBuf> {
    let (audit, checks_indexes) =
        (Audit { cluster, scope: scope(command), repair: None }, command.body.flag("checkIndexes"));
    let (mut found, mut bytes, mut next) = (List::default(), 0, Some(Position::Chunks));
    while let Some(position) = next.filter(|next| !matches!(next, Position::Saved(_))) {
        let step = match audit.step(&position).await {
            // As on mongos, what doesn't exist is consistent.
            Err(error) if error.is(Code::NAMESPACE_NOT_FOUND) && matches!(position, Position::Chunks) => {
                break;
            }
            step => step?,
        };
        let findings = step.doc().array("findings").docs();
        for finding in findings.filter(|finding| checks_indexes || finding.str("kind") != Some("index")) {
            let entry = inconsistency(finding);
            bytes += entry.bytes().len();
            // The reply is one batch, and the first findings say as much as all of them.
            found.push((bytes < DOCUMENT_BYTES_MAX / 2).then_some(entry));
        }
        next = match step.doc().get("resume").map(Position::parse).transpose()? {
            Some(Position::Documents(namespace, _)) => {
                Some(audit.next_collection(&cluster.table(), Some(&namespace)))
            }
            next => next,
        };
    }
    let name = command.namespace().unwrap_or_else(|| Namespace::new(command.database, "$cmd.aggregate"));
    Ok(cursor_reply(name.as_str(), 0, true, found, None))
}

fn inconsistency(finding: Doc) -> DocBuf {
    let kind = match finding.str("kind").unwrap_or_default() {
        "chunks" => "RoutingTableRangeGap",
        "index" => "InconsistentIndex",
        "options" => "CollectionOptionsMismatch",
        "lost-collection" => "CollectionUUIDMismatch",
        "stray-collection" => "MisplacedCollection",
        other => other,
    };
    let details = raw! {
        "namespace" => finding.get("ns"), "shards" => finding.get("shards"), "advice" => finding.get("advice"),
    };
    raw! { "type" => kind, "description" => finding.get("problem"), "details" => details }
}

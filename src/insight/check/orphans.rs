//! Finds the documents that clients have written in ranges which a move left on a shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::finding::{Finding, repair_command};
use super::repair::Hidden;
use super::scan::{Row, Standing};
use crate::cluster::catalog::Origin;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::range_deletion::{self, Notes};
use crate::core::error::Result;
use crate::core::routing::{Collection, OrphanRange, ShardId, ShardSet, Table};
use crate::core::shell;

/// The notes of direct writes, for each shard whose orphan ranges may have been written to since their move.
pub struct Doubts(BTreeMap<ShardId, Notes>);

impl Doubts {
    /// The leader's notes of direct writes are some seconds old. With `looks`, they are brought up to date
    /// first.
    pub async fn read(cluster: &Cluster, collection: &Arc<Collection>, looks: bool) -> Result<Doubts> {
        let mut doubts = BTreeMap::new();
        for shard in collection.holders().iter() {
            let is_left = |own: &&OrphanRange| own.record.shard == shard && own.record.job.is_none();
            let due_ranges = Vec::from_iter(collection.orphaned.iter().filter(is_left));
            let mut notes = match looks {
                _ if due_ranges.is_empty() => continue,
                true => range_deletion::fresh_notes(cluster, collection, shard, due_ranges).await?,
                false => Notes::new(cluster.backend(shard)?, collection, &due_ranges),
            };
            if notes.raise_doubt().await? {
                doubts.insert(shard, notes);
            }
        }
        Ok(Doubts(doubts))
    }

    pub fn shards(&self) -> ShardSet {
        self.0.keys().copied().collect()
    }

    /// Finds the orphans among `rows` that were inserted directly on their shard, or were written there and
    /// differ from their owner's version.
    pub async fn hidden(
        &mut self,
        cluster: &Cluster,
        collection: &Collection,
        rows: &[&Row],
    ) -> Result<Vec<Hidden>> {
        let (table, mut hidden) = (cluster.table(), Vec::new());
        for (&shard, notes) in &mut self.0 {
            let orphans = rows
                .iter()
                .filter(|row| row.shard == shard && matches!(row.standing(collection), Standing::Orphan));
            let orphans = Vec::from_iter(orphans.map(|row| row.document.clone()));
            for (origin, id) in notes.written(cluster, &orphans).await? {
                let finding = finding(collection, table.shard_name(shard), &shell::show(id.value()), origin);
                hidden.push(Hidden { shard, id, origin, finding: Some(finding) });
            }
        }
        Ok(hidden)
    }
}

pub fn blocked_deletes(table: &Table, collection: &Collection) -> Vec<Finding> {
    let finding = |OrphanRange { record, .. }: &OrphanRange| {
        Some(Finding {
            kind: "blocked-delete",
            namespace: collection.namespace().clone(),
            shards: vec![table.shard_name(record.shard).to_owned()],
            problem: format!("the delete of an old copy has stopped: {}", record.problem.as_ref()?),
            advice: "Then let it go on; it first saves each such document that is left".to_owned(),
            commands: vec![format!("db.adminCommand({{resumeDelete: ObjectId(\"{}\")}})", record.id)],
        })
    };
    collection.orphaned.iter().filter_map(finding).collect()
}

fn finding(collection: &Collection, shard: &str, id: &str, origin: Origin) -> Finding {
    let (namespace, repair) = (collection.namespace().clone(), repair_command(collection.namespace()));
    let what = match origin {
        Origin::Inserted => "was inserted there around the proxy",
        Origin::Updated => "was updated there around the proxy",
        Origin::Late => "was written there around the proxy, or late by a proxy whose lease was revoked",
        _ => "may have been written there around the proxy",
    };
    let advice = match origin {
        Origin::Inserted => format!("Run {repair}"),
        _ => format!("The delete of that range saves it. After that, run {repair}"),
    };
    Finding {
        kind: "direct-write",
        namespace,
        shards: vec![shard.to_owned()],
        problem: format!("the document with _id {id} is in a range that has left {shard}, and {what}"),
        advice,
        commands: Vec::new(),
    }
}

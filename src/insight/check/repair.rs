//! Puts hidden documents where they belong, in two steps that each lose nothing if they are cut short.
//!
//! First a document is saved in the catalog, and only then is its delete on its shard committed. At the end of the check,
//! each saved document that the cluster lacks is inserted as a client would insert it, and then forgotten.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::finding::{Finding, Report, repair_command};
use super::scan::{Row, Standing};
use super::verdict::{self, Verdict};
use crate::cluster::backend::ControlSession;
use crate::cluster::catalog::{Origin, Saved};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::reshard::old_layout::ways_out;
use crate::cluster::jobs::with_ids;
use crate::core::error::{Code, Result};
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::shell;
use crate::core::task::Task;
use crate::core::wire::{Doc, DocBuf, Value, ValueBuf};
use crate::insight::saved::Cause;

const BATCH_DOCUMENTS_MAX: usize = 100;

/// The client that asked for a repair.
pub trait Client: Sync {
    /// Returns once a majority has the document.
    fn insert<'a>(&'a self, namespace: &'a Namespace, document: Doc<'a>) -> BoxFuture<'a, Result<()>>;
}

pub struct Repair<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub client: &'a dyn Client,
    pub is_dry_run: bool,
    /// Also insert the saved documents that may have been deleted on purpose.
    pub inserts_missing: bool,
}

/// A document on a shard where no request looks for it.
pub struct Hidden {
    pub shard: ShardId,
    pub id: ValueBuf,
    pub origin: Origin,
    /// The finding that a check without repair reports for the document.
    pub finding: Option<Finding>,
}

impl Repair<'_> {
    /// Saves hidden documents in the catalog, and deletes them from their shards. An orphan that was updated
    /// is left to the range deletion, since an older cursor may yet read it.
    pub async fn set_aside(
        &self,
        namespace: &Namespace,
        hidden: Vec<Hidden>,
        report: &mut Report,
    ) -> Result<()> {
        let (mut movable, staying): (Vec<_>, Vec<_>) =
            hidden.into_iter().partition(|own| matches!(own.origin, Origin::Inserted | Origin::Misplaced));
        let conflicts = staying.into_iter().filter_map(|own| own.finding);
        report.findings.extend(conflicts.map(|finding| Finding { kind: "conflict", ..finding }));
        if !movable.is_empty() && self.is_being_resharded(namespace).await? {
            if self.cluster.table().old_layout_of(namespace).is_some() {
                let reason =
                    format!("no document is repaired while the old layout is kept; {}", ways_out(namespace));
                report.unchecked.push(raw! { "ns" => namespace.as_str(), "reason" => reason });
            } else {
                report.give_up(namespace, "some documents");
            }
            return Ok(());
        }
        movable.sort_by_key(|own| (own.shard, own.origin.name()));
        for alike in movable.chunk_by(|a, b| (a.shard, a.origin) == (b.shard, b.origin)) {
            let mut session = ControlSession::new(self.cluster.backend(alike[0].shard)?);
            let mut ids = Vec::from_iter(alike.iter().map(|own| own.id.clone()));
            while !ids.is_empty() {
                self.take(&mut session, namespace, &alike[0], &mut ids, report).await?;
            }
        }
        Ok(())
    }

    /// Places a saved document, or reports its conflict.
    pub async fn settle(&self, saved: &Saved, report: &mut Report) -> Result<()> {
        let Saved { id, namespace, shard, origin, document, .. } = saved;
        let mut verdict = self.judge(namespace, *origin, document).await?;
        if !self.is_dry_run && matches!(verdict, Verdict::Missing) {
            match self.client.insert(namespace, document.doc()).await {
                Err(error) if error.is_transient() || error.is(Code::MAX_TIME_EXPIRED) => return Err(error),
                Err(error) => verdict = Verdict::Conflict(format!("its insert failed: {error}")),
                Ok(()) => {}
            }
        }
        match verdict {
            _ if self.is_dry_run => {}
            Verdict::Conflict(_) => self.cluster.catalog.mark_conflict(id).await?,
            _ => _ = self.cluster.catalog.forget_saved(namespace, id).await?,
        }
        conclude(report, namespace, (shard, document), verdict, id);
        Ok(())
    }

    /// Saves and deletes some of the documents with these `_id`s in one transaction, and takes them off the list.
    async fn take(
        &self,
        session: &mut ControlSession,
        namespace: &Namespace,
        &Hidden { shard, origin, .. }: &Hidden,
        ids: &mut Vec<ValueBuf>,
        report: &mut Report,
    ) -> Result<()> {
        let (database, asked) = (namespace.database(), ids.len().min(BATCH_DOCUMENTS_MAX));
        let find = raw! { "find" => namespace.collection(), "filter" => with_ids(&ids[..asked]), "singleBatch" => true };
        let reply = session.run(database, find, &[]).await?;
        let mut found = Vec::from_iter(reply.doc().cursor_batch().docs().map(|own| reply.share(own)));
        let (id_of, before) = (|own: &DocBuf| id_in(own).to_buf(), ids.len());
        ids.retain(|id| !found.iter().any(|own| id_in(own) == id.value()));
        if ids.len() == before {
            ids.drain(..asked);
        }
        // The table is newer than the snapshot, and any later write of a move conflicts with the delete.
        let table = self.cluster.reload().await?;
        // In a critical section on the whole collection, a shard may already have another collection by this
        // name.
        if table.critical_sections_on(namespace).any(|section| section.range.is_none()) {
            ids.clear();
            report.give_up(namespace, "some documents");
            return Ok(());
        }
        found.retain(|own| is_hidden(&table, namespace, (shard, origin), own));
        let shard = table.shard_name(shard);
        if self.is_dry_run {
            session.abort().await;
            for document in &found {
                let verdict = self.judge(namespace, origin, document).await?;
                conclude(report, namespace, (shard, document), verdict, "ID");
            }
            return Ok(());
        }
        let entries = Vec::from_iter(found.iter().map(|own| (origin, own.clone())));
        let deletes = list![raw! { "q" => with_ids(&Vec::from_iter(found.iter().map(id_of))), "limit" => 0 }];
        session.run(database, raw! { "delete" => namespace.collection(), "deletes" => deletes }, &[]).await?;
        // Only now are these versions sure to be the last, since the delete keeps other writers out.
        self.cluster.catalog.save(namespace, shard, &entries).await?;
        session.commit().await.map(drop)
    }

    async fn judge(&self, namespace: &Namespace, origin: Origin, document: &DocBuf) -> Result<Verdict> {
        verdict::on(self.cluster, namespace, origin, document, self.inserts_missing).await
    }

    /// Resharding copies misplaced documents too, and wouldn't hear of our deletes.
    async fn is_being_resharded(&self, namespace: &Namespace) -> Result<bool> {
        let jobs = self.cluster.catalog.unfinished_jobs().await?;
        Ok(jobs
            .iter()
            .any(|job| job.started && job.scope == *namespace && matches!(job.task, Task::Reshard(_))))
    }
}

/// What a check says of a saved document.
pub fn saved_finding(Saved { id, namespace, shard, origin, document, .. }: &Saved) -> Finding {
    let cause = Cause::of(*origin);
    let what = match cause {
        Cause::Unapplied => "lacks the write of a committed transaction, which",
        Cause::Overwritten => "had an unacknowledged write that a committed transaction replaced, and that",
        Cause::DirectWrite => "was written around the proxy, and",
    };
    Finding {
        kind: "saved",
        namespace: namespace.clone(),
        shards: vec![shard.clone()],
        problem: format!("{} {what} is saved as {id}", naming(shard, document)),
        advice: match cause {
            Cause::DirectWrite => format!("Run {}", repair_command(namespace)),
            _ => cause.cure(namespace).trim_end_matches('.').to_owned(),
        },
        commands: Vec::new(),
    }
}

/// Whether the shard neither owns the document, nor is about to.
fn is_hidden(
    table: &Table,
    namespace: &Namespace,
    (shard, origin): (ShardId, Origin),
    document: &DocBuf,
) -> bool {
    let Some(collection) = table.collection(namespace) else {
        return table.primary(namespace.database()) != shard;
    };
    match Row::new(shard, document.clone()).standing(collection) {
        Standing::Misplaced { .. } => true,
        // Any other orphan may be a stale copy, which must not come back.
        Standing::Orphan => origin == Origin::Inserted,
        Standing::Owned | Standing::Incoming | Standing::Keyless(_) => false,
    }
}

/// `entry` is the id under which the document is saved.
fn conclude(
    report: &mut Report,
    namespace: &Namespace,
    (shard, document): (&str, &DocBuf),
    verdict: Verdict,
    entry: &str,
) {
    let action = match verdict {
        Verdict::Missing => "insert",
        Verdict::Redundant => "discard",
        Verdict::Conflict(cause) => {
            let saved = format!("shardgate saved {}", shell::argument(namespace.as_str()));
            return report.findings.push(Finding {
                kind: "conflict",
                namespace: namespace.clone(),
                shards: vec![shard.to_owned()],
                problem: format!("{} is kept saved: {cause}", naming(shard, document)),
                advice: format!(
                    "Read it with `{saved}`, write what is wanted through a proxy, and then run `{saved} --discard {entry}`"
                ),
                commands: Vec::new(),
            });
        }
    };
    report
        .repairs
        .push(raw! { "ns" => namespace.as_str(), "action" => action, "document" => naming(shard, document) });
}

fn naming(shard: &str, document: &DocBuf) -> String {
    format!("the document with _id {:.200} from {shard}", shell::show(id_in(document)))
}

fn id_in(document: &DocBuf) -> Value<'_> {
    document.doc().get("_id").unwrap_or(Value::NULL)
}

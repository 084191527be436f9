//! Counts the commits that write on several shards, and has some of them lose their parts.
//!
//! A lost part comes back only by a redo, so the comparison then shows whether the proxy knew all of its writes.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bson::{Bson, Document, doc};
use shardgate::Step;

use super::case::{Case, Session};
use super::layout::Layout;
use super::side::{Answer, Changes, Outcome, Side};
use crate::harness::{Cluster, Socket};

pub struct Commits<'a> {
    cluster: &'a Cluster,
    pub on_several_shards: AtomicUsize,
    pub lost_parts: AtomicUsize,
    pub restarts: AtomicUsize,
}

impl<'a> Commits<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, on_several_shards: 0.into(), lost_parts: 0.into(), restarts: 0.into() }
    }

    /// Runs a case on the proxy's side. The check for one moment can't tell a transaction that has undone a
    /// recent write from one that has missed it, and aborts both. The second attempt has no such excuse.
    pub async fn run(&self, side: &mut Side, layout: &Layout, case: &Case) -> Outcome {
        let outcome = self.attempt(side, layout, case).await;
        let failed_check = |answer: &Answer| {
            answer
                .error
                .as_ref()
                .is_some_and(|(_, message)| message.contains("changed what this transaction had read"))
        };
        if !outcome.answers.iter().any(failed_check) || !outcome.changes.iter().all(Changes::is_empty) {
            return outcome;
        }
        self.restarts.fetch_add(1, Relaxed);
        self.attempt(side, layout, case).await
    }

    async fn attempt(&self, side: &mut Side, layout: &Layout, case: &Case) -> Outcome {
        let (Session::Committed, Some(name)) = (case.session, case.writes.first()) else {
            return side.run(layout, case).await;
        };
        // Only a commit on several shards comes here. From here on, the loss of a part no longer aborts it.
        let stop = self
            .cluster
            .proxy
            .stop_at(&format!("{}.{name}", layout.database), Step::Before("commit decider"));
        let session = side.session.clone();
        let watch = async {
            stop.reached().await;
            self.on_several_shards.fetch_add(1, Relaxed);
            if case.loses_parts {
                self.abort_stand_ins(&session).await;
            }
            drop(stop);
            std::future::pending().await
        };
        tokio::select! {
            outcome = side.run(layout, case) => outcome,
            never = watch => never,
        }
    }

    /// `killAllSessions` would also hit the transactions of the other layouts.
    async fn abort_stand_ins(&self, session: &Document) {
        for set in &self.cluster.shards.sets {
            let mut shard = Socket::connect(set.members()[0].address()).await;
            let pipeline = [
                doc! { "$currentOp": { "idleSessions": true } },
                doc! { "$match": { "type": "idleSession", "transaction": { "$exists": true } } },
                doc! { "$project": { "lsid.id": 1, "txnNumber": "$transaction.parameters.txnNumber" } },
            ];
            for open in
                shard.query("admin", doc! { "aggregate": 1, "pipeline": &pipeline[..], "cursor": {} }).await
            {
                if stands_in_for(open.get_document("lsid").unwrap(), session) {
                    let mut abort =
                        doc! { "abortTransaction": 1, "autocommit": false, "writeConcern": { "w": 1 } };
                    abort.extend(open);
                    shard.ok("admin", abort).await;
                    self.lost_parts.fetch_add(1, Relaxed);
                }
            }
        }
    }
}

/// A stand-in differs from the client's session in its last four bytes.
fn stands_in_for(other: &Document, session: &Document) -> bool {
    matches!((&other["id"], &session["id"]), (Bson::Binary(a), Bson::Binary(b)) if a != b && a.bytes[..12] == b.bytes[..12])
}

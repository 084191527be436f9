//! Runs a `bulkWrite` as plain commands, and answers in its own terms.

use futures_util::future::BoxFuture;

use super::Router;
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::{Error, Result, succeeded};
use crate::core::plan::{BulkWrite, Run, WriteKind};
use crate::core::wire::{Builder, Doc, DocBuf, List};
use crate::server::cursor::Stream;

/// Past this, errors lose their details, so that the results stay small.
const RESULT_BYTES_MAX: usize = 32 * 1024 * 1024;

#[derive(Default)]
struct Results {
    each: List,
    errors: i32,
    inserted: i32,
    matched: i32,
    modified: i32,
    upserted: i32,
    deleted: i32,
    retried: List,
    /// The first write concern error, with its labels.
    concern: Option<DocBuf>,
}

impl Router {
    /// The future is boxed because it is recursive: it runs commands through the router that runs it.
    pub(super) fn bulk_write<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        bulk: BulkWrite,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            let mut results = Results::default();
            for run in &bulk.runs {
                let command = Command::parse(&run.command)?;
                let inner = &Caller { command: &command, ..*caller };
                let result = match caller.transaction {
                    Some(transaction) => {
                        self.statement(inner, transaction, &self.cluster.recent_ids.claim()).await
                    }
                    None => self.outside_transaction(inner).await,
                };
                let reply = match result.and_then(succeeded) {
                    Ok(reply) => reply,
                    Err(error) => {
                        let can_run_again = caller.transaction.is_some()
                            || (error.is_transient() && command.is_retryable_write());
                        if can_run_again
                            || run.operations.start == 0
                            || error.hides_outcomes_of(run.operations.len())
                        {
                            return Err(error);
                        }
                        let failed = if bulk.is_ordered { 1 } else { run.operations.len() };
                        raw! { "writeErrors" => (0..failed).map(|index| error.to_write_error(index)).collect::<List>() }
                    }
                };
                caller.note_effect();
                let stops = bulk.is_ordered || caller.transaction.is_some();
                results.add(run, reply.doc(), stops, bulk.reports_only_errors);
                if stops && results.errors > 0 {
                    break;
                }
            }
            let stream = Stream::of(std::mem::take(&mut results.each))?;
            let cursor = self.serve(caller, stream, "admin.$cmd.bulkWrite", bulk.first_batch, false).await?;
            Ok(results.into_reply(cursor.doc()))
        })
    }
}

impl Results {
    fn add(&mut self, run: &Run, reply: Doc, stops_at_error: bool, reports_only_errors: bool) {
        let count = |name| reply.int(name).unwrap_or(0) as i32;
        let upserted = reply.array("upserted").docs().count() as i32;
        match run.kind {
            WriteKind::Insert => self.inserted += count("n"),
            WriteKind::Update => self.matched += count("n") - upserted,
            _ => self.deleted += count("n"),
        }
        self.modified += count("nModified");
        self.upserted += upserted;
        self.retried.extend(reply.array("retriedStmtIds").values());
        if let (None, Some(error)) = (&self.concern, reply.get("writeConcernError")) {
            self.concern =
                Some(raw! { "writeConcernError" => error, "errorLabels" => reply.get("errorLabels") });
        }
        let mut errors = reply.array("writeErrors").docs().peekable();
        for (index, position) in run.operations.clone().enumerate() {
            let modified = |count: i32| (run.kind == WriteKind::Update).then_some(count);
            if let Some(error) = errors.next_if(|error| error.int("index") == Some(index as i64)) {
                let brief = raw! { "code" => error.get("code"), "errmsg" => "" };
                let details = Error::from_shard(if self.each.size() < RESULT_BYTES_MAX {
                    error.to_buf()
                } else {
                    brief
                })
                .to_reply();
                let mut result = details.doc().without(&[]);
                self.each.push(
                    result.put("idx", position as i32).put("n", 0).put("nModified", modified(0)).finish(),
                );
                self.errors += 1;
                if stops_at_error {
                    return;
                }
            } else if !reports_only_errors {
                // Only inserts share a run here, so the other counts are this operation's own.
                let id = reply
                    .array("upserted")
                    .docs()
                    .next()
                    .map(|upserted| raw! { "_id" => upserted.get("_id") });
                let n = if run.kind == WriteKind::Insert { 1 } else { count("n") };
                self.each.push(raw! { "ok" => 1.0, "idx" => position as i32, "n" => n, "nModified" => modified(count("nModified")), "upserted" => id });
            }
        }
    }

    fn into_reply(self, cursor_reply: Doc) -> DocBuf {
        Builder::new()
            .put("cursor", cursor_reply.get("cursor"))
            .put("nErrors", self.errors)
            .put("nInserted", self.inserted)
            .put("nMatched", self.matched)
            .put("nModified", self.modified)
            .put("nUpserted", self.upserted)
            .put("nDeleted", self.deleted)
            .put("retriedStmtIds", Some(&self.retried).filter(|retried| !retried.is_empty()))
            .extend(self.concern.as_ref().map_or(Doc::EMPTY, DocBuf::doc))
            .put("ok", 1.0)
            .finish()
    }
}

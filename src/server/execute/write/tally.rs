//! Adds up the shards' replies to a write, in terms of the client's own batch.

use std::collections::BTreeMap;

use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{WriteKind, WritePlan};
use crate::core::wire::{Builder, Doc, DocBuf, List, Timestamp, ValueBuf};

/// Past this, write errors lose their details, so that the reply fits a document.
const ERROR_BYTES_MAX: usize = 1024 * 1024;

pub struct Tally {
    kind: WriteKind,
    is_ordered: bool,
    in_transaction: bool,
    is_retryable: bool,
    /// Whether any shard has answered for any statement.
    has_outcome: bool,
    matched: i64,
    modified: i64,
    upserted: BTreeMap<usize, ValueBuf>,
    errors: BTreeMap<usize, Error>,
    retried: Vec<i64>,
    concern_error: Option<DocBuf>,
    labels: Vec<String>,
    operation_time: Option<Timestamp>,
}

impl Tally {
    pub fn new(command: &Command, plan: &WritePlan) -> Self {
        Tally {
            kind: plan.kind,
            is_ordered: plan.is_ordered,
            in_transaction: command.in_transaction,
            is_retryable: command.is_retryable_write(),
            has_outcome: false,
            matched: 0,
            modified: 0,
            upserted: BTreeMap::new(),
            errors: BTreeMap::new(),
            retried: Vec::new(),
            concern_error: None,
            labels: Vec::new(),
            operation_time: None,
        }
    }

    /// Takes the results of batches that ran side by side, each with its statements' positions.
    /// An error from here fails the whole command.
    pub fn add(&mut self, results: Vec<(Vec<usize>, Result<DocBuf>)>) -> Result<()> {
        for (indexes, result) in &results {
            if let Ok(reply) = result {
                self.add_reply(indexes, reply.doc());
            }
        }
        for (indexes, error) in
            results.into_iter().filter_map(|(indexes, result)| Some((indexes, result.err()?)))
        {
            // Once part of the command has run, only write errors can tell the client which part.
            let can_tell = self.has_outcome && !error.hides_outcomes_of(indexes.len());
            if self.fails_whole(&error) || self.in_transaction || !can_tell {
                return Err(error);
            }
            for &index in indexes.iter().take(if self.is_ordered { 1 } else { usize::MAX }) {
                self.errors.entry(index).or_insert_with(|| error.clone());
            }
        }
        Ok(())
    }

    /// Records a statement that failed before it was sent.
    pub fn reject(&mut self, index: usize, error: &Error) -> Result<()> {
        let is_interruption = error.is_transient() || error.is(Code::MAX_TIME_EXPIRED);
        if self.fails_whole(error) || (is_interruption && !self.has_outcome) {
            return Err(error.clone());
        }
        self.errors.insert(index, error.clone());
        Ok(())
    }

    /// Whether an error fails the whole command. The driver then runs it all again, and the shards skip what
    /// they have done. A write error has no labels, so it would keep a driver from running a transaction again.
    fn fails_whole(&self, error: &Error) -> bool {
        (error.is_transient() && (self.is_retryable || self.in_transaction))
            || (error.is_conflict() && self.in_transaction)
            || error.is(Code::TRANSACTION_TOO_OLD)
    }

    fn add_reply(&mut self, indexes: &[usize], reply: Doc) {
        let position = |entry: Doc| indexes.get(usize::try_from(entry.int("index")?).ok()?).copied();
        self.has_outcome = true;
        self.matched += reply.int("n").unwrap_or(0);
        self.modified += reply.int("nModified").unwrap_or(0);
        let upserted = reply.array("upserted").docs();
        self.upserted
            .extend(upserted.filter_map(|entry| Some((position(entry)?, entry.get("_id")?.to_buf()))));
        for (index, error) in
            reply.array("writeErrors").docs().filter_map(|error| Some((position(error)?, error)))
        {
            self.errors.entry(index).or_insert_with(|| Error::from_shard(error.to_buf()));
        }
        self.retried.extend(reply.array("retriedStmtIds").values().filter_map(|id| id.as_int()));
        self.concern_error = self.concern_error.take().or(reply.doc("writeConcernError").map(Doc::to_buf));
        self.labels.extend(
            reply.array("errorLabels").values().filter_map(|label| label.as_str()).map(str::to_owned),
        );
        self.operation_time = self.operation_time.max(reply.operation_time());
    }

    /// Records a write concern error: the writes are done, but not as safely as the client asked.
    pub fn miss_concern(&mut self, error: &Error) {
        let full = error.to_reply();
        let kept = full
            .doc()
            .iter()
            .filter(|field| matches!(field.name, b"code" | b"codeName" | b"errmsg" | b"errInfo"));
        self.concern_error.get_or_insert_with(|| Builder::new().extend(kept).finish());
    }

    /// The position of the first statement that failed.
    pub fn first_error(&self) -> Option<usize> {
        self.errors.keys().next().copied()
    }

    pub fn has_failed_at(&self, index: usize) -> bool {
        self.errors.contains_key(&index)
    }

    pub fn matched(&self) -> i64 {
        self.matched
    }

    pub fn has_timed_out(&self) -> bool {
        self.errors.values().next().is_some_and(|error| error.is(Code::MAX_TIME_EXPIRED))
    }

    pub fn has_stopped(&self) -> bool {
        !self.errors.is_empty() && (self.is_ordered || self.in_transaction)
    }

    pub fn into_reply(mut self) -> DocBuf {
        let count = ValueBuf::narrow;
        let present = |list: List| (!list.is_empty()).then_some(list);
        let mut errors = List::new();
        for (&index, error) in &self.errors {
            let full = error.to_write_error(index);
            let brief = || raw! { "index" => index as i32, "code" => full.doc().get("code"), "errmsg" => "" };
            errors.push(if errors.size() < ERROR_BYTES_MAX { full.clone() } else { brief() });
        }
        let upserted = self.upserted.iter().map(|(&index, id)| raw! { "index" => index as i32, "_id" => id });
        self.retried.sort_unstable();
        self.labels.sort();
        self.labels.dedup();
        Builder::new()
            .put("n", count(self.matched))
            .put("nModified", (self.kind == WriteKind::Update).then(|| count(self.modified)))
            .put("upserted", present(upserted.collect()))
            .put("writeErrors", present(errors))
            .put("retriedStmtIds", present(self.retried.iter().map(|&id| id as i32).collect()))
            .put("writeConcernError", &self.concern_error)
            .put("errorLabels", present(self.labels.iter().collect()))
            .put("ok", 1.0)
            .put("operationTime", self.operation_time)
            .finish()
    }
}

//! `bulkWrite`. Unless one shard has all of its collections whole, it runs as plain `insert`,
//! `update` and `delete` commands, one for each run of like operations.

use super::planner::optional_count;
use super::{Plan, Planner, WriteKind};
use crate::core::command::{Command, mistyped};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Location, Namespace, ShardSet};
use crate::core::wire::{Builder, Doc, DocBuf, List, Message, Sequence, WRITE_BATCH_MAX, batches};

/// A `bulkWrite` gives its errors by a cursor, but those of a plain command must fit its one reply.
const ERROR_BYTES_MAX: usize = 15 * 1024 * 1024;
/// The estimated size of a duplicate key error, apart from the key, which the error gives twice.
const ERROR_BYTES: usize = 512;

#[derive(Debug)]
pub struct BulkWrite {
    pub runs: Vec<Run>,
    pub is_ordered: bool,
    pub reports_only_errors: bool,
    pub first_batch: usize,
}

#[derive(Debug)]
pub struct Run {
    pub kind: WriteKind,
    /// The positions of its operations in the client's command.
    pub operations: std::ops::Range<usize>,
    pub command: Message,
}

/// One operation, as a statement of a plain command.
struct Operation {
    kind: WriteKind,
    namespace: usize,
    statement: DocBuf,
}

impl<'a> Planner<'a, '_> {
    pub(super) fn bulk_write(&mut self) -> Result<Plan<'a>> {
        let (command, body) = (self.command, self.command.body);
        if command.database != "admin" {
            return Err(Error::new(
                Code::UNAUTHORIZED,
                "bulkWrite may only be run against the admin database",
            ));
        }
        let infos = command.documents("nsInfo")?;
        let namespaces = infos
            .iter()
            .map(|info| Namespace::parse(info.str("ns").unwrap_or_default()))
            .collect::<Result<Vec<_>>>()?;
        let mut shards = Some(ShardSet::default());
        for namespace in &namespaces {
            self.check_retry(namespace)?;
            match (self.locate(namespace)?, &mut shards) {
                (Location::Whole(shard), Some(shards)) if namespace.database() != "config" => {
                    shards.insert(shard)
                }
                _ => shards = None,
            }
        }
        // On all but its first shard, a transaction must keep track of each statement.
        let may_forward = !command.continues_transaction() || self.table.shards().len() == 1;
        if let Some(shard) = shards.as_ref().and_then(ShardSet::only).filter(|_| may_forward) {
            return Ok(Plan::Forward(self.forward(shard, true)));
        }
        let operations = command.documents("ops")?;
        if !(1..=WRITE_BATCH_MAX).contains(&operations.len()) {
            return Err(Error::new(
                Code::INVALID_LENGTH,
                format!("bulkWrite takes 1 to {WRITE_BATCH_MAX} operations"),
            ));
        }
        let operations = operations
            .into_iter()
            .map(|operation| translate(operation, infos.len()))
            .collect::<Result<Vec<_>>>()?;
        let reports_only_errors = body.flag("errorsOnly");
        // A plain reply tells how each insert went, but only the totals of other writes.
        let joins = |a: &Operation, b: &Operation| {
            (a.kind, a.namespace) == (b.kind, b.namespace)
                && (reports_only_errors || a.kind == WriteKind::Insert)
        };
        let is_ordered = body.get("ordered").is_none_or(|ordered| ordered.is_truthy());
        let error_bytes = |operation: &Operation| match is_ordered {
            true => 0,
            false => ERROR_BYTES + 2 * operation.statement.doc().bytes().len(),
        };
        let mut runs: Vec<Run> = Vec::new();
        for alike in operations.chunk_by(joins).flat_map(|alike| batches(alike, ERROR_BYTES_MAX, error_bytes))
        {
            let (start, at) = (runs.last().map_or(0, |last| last.operations.end), alike[0].namespace);
            let run = self.run_of(alike, start, &namespaces[at], infos[at])?;
            // Planning each run now finds what would fail the whole command, before any of it has run.
            self.nested(&Command::parse(&run.command)?)?;
            runs.push(run);
        }
        let first_batch = optional_count(self.option("cursor")?.unwrap_or(Doc::EMPTY), "batchSize")?;
        Ok(Plan::BulkWrite(BulkWrite {
            runs,
            is_ordered,
            reports_only_errors,
            first_batch: first_batch.unwrap_or(u64::MAX) as usize,
        }))
    }

    fn run_of(&self, alike: &[Operation], start: usize, namespace: &Namespace, info: Doc) -> Result<Run> {
        let (command, kind) = (self.command, alike[0].kind);
        let name = match kind {
            WriteKind::Insert => "insert",
            WriteKind::Update => "update",
            _ => "delete",
        };
        let mut body =
            command.derive(raw! { name => namespace.collection() }).finish().doc().without(&["$db"]);
        body.put("$db", namespace.database()).extend(info.iter().filter(|field| field.name != b"ns"));
        for option in
            ["ordered", "writeConcern", "bypassDocumentValidation", "bypassEmptyTsReplacement", "let"]
        {
            body.put(
                option,
                command.body.get(option).filter(|_| (option, kind) != ("let", WriteKind::Insert)),
            );
        }
        let operations = start..start + alike.len();
        if command.is_retryable_write() {
            let (given, first) =
                (command.body.array("stmtIds"), command.body.int("stmtId").unwrap_or(0) as i32);
            let ids: List = match given.is_empty() {
                true => operations.clone().map(|at| first.saturating_add(at as i32)).collect(),
                false => given.values().skip(start).take(alike.len()).collect(),
            };
            body.put("txnNumber", command.txn_number).put("stmtIds", ids);
        }
        let sequences =
            vec![Sequence::new(kind.batch_field(), alike.iter().map(|operation| operation.statement.doc()))];
        Ok(Run { kind, operations, command: Message { body: body.finish(), sequences } })
    }
}

fn translate(operation: Doc, namespaces: usize) -> Result<Operation> {
    let first = operation
        .first()
        .ok_or_else(|| Error::new(Code::FAILED_TO_PARSE, "an operation of bulkWrite is empty"))?;
    let namespace =
        first.value.as_int().and_then(|at| usize::try_from(at).ok()).filter(|&at| at < namespaces);
    let namespace = namespace.ok_or_else(|| {
        Error::new(Code::BAD_VALUE, format!("{:?} is not a position in nsInfo", first.value))
    })?;
    let kind = match first.name {
        b"insert" => {
            let statement = operation.doc("document").ok_or_else(|| mistyped("document"))?.to_buf();
            return Ok(Operation { kind: WriteKind::Insert, namespace, statement });
        }
        b"update" => WriteKind::Update,
        b"delete" => WriteKind::Delete,
        _ => {
            return Err(Error::new(
                Code::FAILED_TO_PARSE,
                "an operation of bulkWrite starts with insert, update or delete",
            ));
        }
    };
    let mut statement = Builder::new();
    for field in operation.iter().skip(1) {
        match field.name {
            b"filter" => statement.put("q", field.value),
            b"updateMods" => statement.put("u", field.value),
            b"constants" => statement.put("c", field.value),
            b"multi" if kind == WriteKind::Delete => continue,
            name => statement.put(name, field.value),
        };
    }
    statement.put("limit", (kind == WriteKind::Delete).then(|| i32::from(!operation.flag("multi"))));
    Ok(Operation { kind, namespace, statement: statement.finish() })
}

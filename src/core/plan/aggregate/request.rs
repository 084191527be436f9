//! The whole plan of a pipeline: its options, its flow, and where the documents end up.

use super::compose::{Composer, simple};
use super::stage::{is_output, is_random, name, operand, pipeline};
use super::whole::HASHES_APART;
use super::{Aggregation, Ending, Fallback, Flow, MergeInto, MergePart, Preparation};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::planner::optional_doc;
use crate::core::plan::references::references;
use crate::core::plan::{Forward, MergeSpec, Plan, Planner};
use crate::core::routing::{Location, Namespace, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf};

/// Only the commands that read the pipeline's own collection take these.
const SOURCE_OPTIONS: [&str; 2] = ["hint", "collectionUUID"];
/// Only the command that writes the output takes these options.
const WRITE_OPTIONS: [&str; 2] = ["writeConcern", "bypassDocumentValidation"];

/// An `aggregate`, or another read in the form of one.
pub struct Request {
    pub namespace: Namespace,
    pub stages: Vec<DocBuf>,
    /// The command's other fields, known or not: the shards judge them.
    pub options: DocBuf,
    pub ending: Ending,
}

impl<'a> Planner<'a, '_> {
    /// Plans a pipeline over several shards. With `rows`, its input is what those shards' stages give, in
    /// place of the namespace's documents.
    pub(in crate::core::plan) fn distribute(
        &mut self,
        request: Request,
        rows: Option<Vec<(ShardId, Vec<DocBuf>)>>,
    ) -> Result<Plan<'a>> {
        self.check_transaction(&request.stages)?;
        let (options, subject) = (request.options.doc(), self.command.subject);
        let collation = self.collation_of(&request.namespace, optional_doc(options, "collation")?);
        let collation = collation.or_else(|| rows.as_ref().map(|_| simple()));
        let mut composer = Composer::new(self, collation);
        let stages = composer.with_one_now(request.stages.clone());
        let (reading, output) = without_output(&stages);
        let compose = |composer: &mut Composer| {
            let flow = match &rows {
                Some(parts) => {
                    let input = composer.gather(subject, parts.clone(), MergeSpec::default(), Doc::EMPTY);
                    composer.then(input, reading)?
                }
                None => composer.flow(&request.namespace, reading, only(options, &SOURCE_OPTIONS).doc())?,
            };
            match output {
                Some(stage) => composer.output(flow, stage, only(options, &WRITE_OPTIONS)),
                None => Ok((flow, request.ending.clone())),
            }
        };
        (composer.is_bold, composer.writes) = (rows.is_none(), output.is_some());
        let ((flow, ending), is_for_errors) = (compose(&mut composer)?, composer.may_fail());
        let mut fallback = None;
        if composer.takes_chance {
            composer.start_again();
            let (flow, ending) = compose(&mut composer)?;
            fallback = Some(Fallback {
                flow,
                ending,
                is_for_errors,
                division: composer.divides_by_zero.then_some(HASHES_APART),
            });
        }
        let preparation = composer.preparation(&request)?;
        let mut left_out = [&SOURCE_OPTIONS[..], &WRITE_OPTIONS, &["collation"]].concat();
        left_out.extend(preparation.iter().filter(|first| first.variables.is_some()).map(|_| "let"));
        let options = options.without(&left_out).put("collation", &composer.collation).finish();
        self.simplest(Aggregation {
            namespace: request.namespace,
            options,
            preparation,
            flow,
            ending,
            fallback,
        })
    }

    /// The collation of a read. `None` for an unsharded collection's default, which we don't keep.
    pub(super) fn collation_of(&self, namespace: &Namespace, given: Option<Doc>) -> Option<DocBuf> {
        let default = match (self.table.collection(namespace), self.table.view(namespace)) {
            _ if given.is_some_and(|given| !given.is_empty()) => return given.map(Doc::to_buf),
            (Some(collection), _) => collection.record.default_collation.clone(),
            (_, Some(view)) => view.doc("collation").map(Doc::to_buf),
            _ if namespace.collection().starts_with("$cmd") => None,
            _ => return None,
        };
        Some(default.unwrap_or_else(simple))
    }

    /// Turns the plan into a plain forward if it needs only one shard, as it may once a view is expanded.
    fn simplest(&mut self, plan: Aggregation) -> Result<Plan<'a>> {
        if let (Flow::Gather { parts, .. }, &Ending::Cursor { first_batch }, None) =
            (&plan.flow, &plan.ending, &plan.preparation)
            && let [(shard, part)] = &parts[..]
        {
            let cursor = raw! { "batchSize" => first_batch as i64 };
            let body = part.doc().without(&[]).put("cursor", cursor).extend(plan.options.doc()).finish();
            let forward = self.forward(*shard, false);
            return Ok(Plan::Forward(Forward {
                body: Some(body),
                cursor_namespace: Some(plan.namespace),
                ..forward
            }));
        }
        Ok(Plan::Aggregate(Box::new(plan)))
    }

    /// Refuses the stages that mongod forbids in a transaction. A merge part runs outside the transaction,
    /// where mongod would accept them.
    pub(super) fn check_transaction(&self, stages: &[DocBuf]) -> Result<()> {
        let is_barred = |stage: &&DocBuf| is_output(stage) || name(stage) == "$unionWith";
        match stages.iter().find(is_barred).filter(|_| self.command.in_transaction) {
            Some(stage) => Err(Error::new(
                Code::NOT_IN_TRANSACTION,
                format!("{} can't run in a transaction; run it outside of one", name(stage)),
            )),
            None => Ok(()),
        }
    }
}

impl Composer<'_, '_, '_> {
    fn preparation(&mut self, request: &Request) -> Result<Option<Preparation>> {
        let options = request.options.doc();
        let given = optional_doc(options, "let")?.unwrap_or(Doc::EMPTY);
        let variables = (is_random(given) || self.uses_now).then(|| given.to_buf());
        let collation_of = self.collation.is_none().then(|| request.namespace.collection().to_owned());
        let check = self.needs_check.then(|| {
            let stages = pipeline(without_output(&request.stages).0);
            let check =
                raw! { "aggregate" => self.planner.command.subject, "pipeline" => stages, "explain" => true };
            check.doc().without(&[]).extend(only(options, &["collation", "let"]).doc()).finish()
        });
        if check.is_none() && collation_of.is_none() && variables.is_none() {
            return Ok(None);
        }
        let shard = self.planner.table.primary(request.namespace.database());
        self.planner.uses(&[shard].into_iter().collect());
        Ok(Some(Preparation { shard, check, collation_of, variables }))
    }

    /// Ends a flow with `$out` or `$merge`.
    fn output(&mut self, flow: Flow, stage: &DocBuf, options: DocBuf) -> Result<(Flow, Ending)> {
        let written = references([stage.doc()], self.planner.command.database)?.written;
        let written = written.ok_or_else(|| Error::internal("an output stage names no collection"))?;
        self.planner.writes();
        let location = self.planner.locate(&written)?;
        match self.planner.sole_shard(&written, Some(stage))?.map_or(location, Location::Whole) {
            Location::Sharded(collection) if collection.record.unsplittable => {
                Err(self.planner.away_from_primary("$out", &written))
            }
            Location::Sharded(_) if name(stage) == "$out" => Err(Error::new(
                Code(28769, "NamespaceCannotBeSharded"),
                format!(
                    "$out to the sharded collection {written} can't be explained, make a time series, or run until every proxy has been upgraded"
                ),
            )),
            Location::Sharded(collection) => {
                self.planner.target(collection, Doc::EMPTY, None);
                self.planner.must_expire();
                let spec =
                    operand(stage).as_doc().map_or_else(|| raw! { "into" => operand(stage) }, Doc::to_buf);
                Ok((
                    flow,
                    Ending::MergeInto(Box::new(MergeInto { collection: collection.clone(), spec, options })),
                ))
            }
            Location::Whole(shard) => {
                let mut part = match flow {
                    Flow::Merge(part) if part.shard == shard => part,
                    flow => Box::new(MergePart { shard, ..self.merge_part(flow, written.database()) }),
                };
                self.planner.uses(&[shard].into_iter().collect());
                part.stages.push(stage.clone());
                Ok((Flow::Merge(part), Ending::Write(options)))
            }
        }
    }
}

/// The stages before a final `$out` or `$merge`, and that stage.
pub fn without_output(stages: &[DocBuf]) -> (&[DocBuf], Option<&DocBuf>) {
    match stages.split_last() {
        Some((last, reading)) if is_output(last) => (reading, Some(last)),
        _ => (stages, None),
    }
}

fn only(options: Doc, names: &[&str]) -> DocBuf {
    let fields = options.iter().filter(|field| names.iter().any(|name| name.as_bytes() == field.name));
    Builder::new().extend(fields).finish()
}

//! `aggregate`.
//!
//! A pipeline whose data is all on one shard is forwarded. Any other is [`split`] into what the
//! shards run, what the proxy merges, and a merge part that one shard runs on the result.

mod accumulators;
mod compose;
mod count;
mod facets;
mod fields;
mod flow;
mod group;
mod hidden;
mod joins;
mod lookup;
mod merge_into;
mod merge_writes;
mod reorder;
mod request;
mod shortcuts;
mod split;
mod stage;
mod whole;

use super::references::references;
pub use compose::NOW;
pub use flow::{
    Aggregation, Cut, Ending, Fallback, Flow, Held, MergePart, Narrowing, Paged, Pairing, Preparation,
    ROW_FIELD, Rule, on_documents,
};
pub use lookup::Lookup;
pub use merge_into::{Assignment, MergeInto};
pub use request::Request;

use super::find::FIRST_BATCH;
use super::planner::optional_count;
use super::{Forward, Plan, Planner, ROWS};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::watch::{Order, Pipeline, Start};
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Location, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf};
use compose::Composer;

impl<'a> Planner<'a, '_> {
    pub(super) fn aggregate(&mut self) -> Result<Plan<'a>> {
        let database = self.command.database;
        let stages = self.command.documents("pipeline")?;
        let first = stages.first().copied().unwrap_or(Doc::EMPTY);
        if let Some(options) = first.doc("$changeStream").filter(|_| first.iter().count() == 1) {
            return self.change_stream(options, &stages);
        }
        let namespace =
            self.command.namespace().unwrap_or_else(|| Namespace::new(database, "$cmd.aggregate"));
        if let Some(plan) = self.report(&namespace, &stages)? {
            return Ok(plan);
        }
        let stages: Vec<DocBuf> = stages.into_iter().map(Doc::to_buf).collect();
        if let Some(target) = self.replaced(&stages)? {
            return Ok(Plan::Replace(target));
        }
        if let Some(forward) = self.as_it_is(&namespace, &stages)? {
            return Ok(Plan::Forward(forward));
        }
        let request = self.request(namespace, stages)?;
        match self.count_documents(&request)? {
            Some(count) => Ok(Plan::Count(count)),
            None => self.distribute(request, None),
        }
    }

    /// Each of `parts` runs its stages on the command's collection, and one shard runs `rest` on all
    /// that they give.
    pub(super) fn aggregate_rows(
        &mut self,
        namespace: &Namespace,
        parts: Vec<(ShardId, Vec<DocBuf>)>,
        rest: &[Doc],
    ) -> Result<Plan<'a>> {
        self.locate(namespace)?;
        let request = self.request(namespace.clone(), rest.iter().map(|stage| stage.to_buf()).collect())?;
        self.distribute(request, Some(parts))
    }

    fn request(&self, namespace: Namespace, stages: Vec<DocBuf>) -> Result<Request> {
        let body = self.command.body;
        let no_cursor =
            || Error::new(Code::FAILED_TO_PARSE, "aggregate needs the option cursor; add cursor: {}");
        let cursor = self.option("cursor")?.ok_or_else(no_cursor)?;
        let first_batch = optional_count(cursor, "batchSize")?.unwrap_or(FIRST_BATCH) as usize;
        let options = body.without(&["aggregate", "pipeline", "cursor", "explain", ROWS]).finish();
        Ok(Request { namespace, stages, options, ending: Ending::Cursor { first_batch } })
    }

    /// The sharded collection that a final `$out` names.
    fn replaced(&mut self, stages: &[DocBuf]) -> Result<Option<Namespace>> {
        let is_plain =
            |stage: &Doc| stage.has("$out") && stage.doc("$out").is_none_or(|own| !own.has("timeseries"));
        let last = stages.last().map(DocBuf::doc).filter(is_plain);
        let Some(written) = references(last, self.command.database)?.written else { return Ok(None) };
        let is_sharded = matches!(self.locate(&written)?, Location::Sharded(own) if !own.record.unsplittable);
        // A leader of format 1 would make the staging collection without the target's indexes.
        let is_possible = self.table.format >= CATALOG_FORMAT && !self.command.body.flag("explain");
        Ok((is_sharded && is_possible).then_some(written))
    }

    /// Forwards the pipeline unchanged if one shard has all that it reads and writes. Otherwise gives `None`.
    fn as_it_is(&mut self, namespace: &Namespace, stages: &[DocBuf]) -> Result<Option<Forward>> {
        let database = self.command.database;
        let (reading, output) = request::without_output(stages);
        if references(reading.iter().map(DocBuf::doc), database)?.written.is_some() {
            // Any shard rejects an output that isn't last, and in its own words.
            self.locate(namespace)?;
            return Ok(Some(self.forward(self.table.primary(database), false)));
        }
        let written = references(output.map(DocBuf::doc), database)?.written;
        let collation = self.collation_of(namespace, self.option("collation")?);
        let location = self.locate(namespace)?;
        let mut composer = Composer::new(self, collation);
        let shard = match location {
            Location::Sharded(collection) => composer.target(collection, reading).shards.only(),
            Location::Whole(shard) => composer.is_all_on(shard, namespace)?.then_some(shard),
        };
        let Some(shard) = shard else { return Ok(None) };
        let source = if let Location::Sharded(collection) = location { Some(&**collection) } else { None };
        let mut has_all = composer.count_on(shard, source, reading)? == reading.len();
        if let Some(written) = &written {
            has_all &= self.sole_shard(written, output)? == Some(shard);
        }
        Ok(has_all.then(|| self.forward(shard, written.is_some())))
    }

    /// The shard on which `$out` or `$merge` can run as it is.
    fn sole_shard(&mut self, written: &Namespace, stage: Option<&DocBuf>) -> Result<Option<ShardId>> {
        Ok(match self.locate(written)? {
            Location::Whole(shard) => Some(shard),
            Location::Sharded(collection) if stage.is_some_and(|stage| stage.doc().has("$merge")) => {
                self.wait_if_blocked(collection, |_| true);
                collection.placed_on()
            }
            Location::Sharded(_) => None,
        })
    }

    fn change_stream(&mut self, options: Doc, stages: &[Doc]) -> Result<Plan<'a>> {
        let scope = self.command.namespace().unwrap_or_else(|| Namespace::of_database(self.command.database));
        let is_cluster = scope.is_database() && options.flag("allChangesForCluster");
        self.locate(&scope)?;
        // This call only validates: it refuses a command that lacks the `cursor` option.
        self.request(scope.clone(), Vec::new())?;
        let (start, options) = Start::parse(options)?;
        let scope = if is_cluster { Namespace::everything() } else { scope };
        Ok(Plan::Watch(Box::new(Order { scope, start, pipeline: Pipeline::new(options, &stages[1..]) })))
    }
}

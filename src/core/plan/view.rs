//! `find`, `count` and `distinct` on a view that reads a sharded collection. As mongod does, we
//! turn each into a pipeline.

use super::aggregate::{Ending, Request};
use super::find::FIRST_BATCH;
use super::planner::{optional_count, optional_number};
use super::{Plan, Planner, reached_from};
use crate::core::command::mistyped;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, Value};

/// Options of `find` that have no equivalent in a pipeline.
const FIND_ONLY: [&str; 8] = [
    "min",
    "max",
    "returnKey",
    "showRecordId",
    "tailable",
    "awaitData",
    "noCursorTimeout",
    "allowPartialResults",
];

impl<'a> Planner<'a, '_> {
    pub(super) fn is_view_over_shards(&self, namespace: &Namespace) -> Result<bool> {
        Ok(self.table.view(namespace).is_some()
            && reached_from(self.table, namespace)?.iter().any(|part| self.table.collection(part).is_some()))
    }

    pub(super) fn find_on_view(&mut self, namespace: Namespace) -> Result<Plan<'a>> {
        let body = self.command.body;
        let limit = optional_count(body, "limit")?;
        let is_given = |name: &&str| body.flag(name) && !body.doc(name).is_some_and(Doc::is_empty);
        let is_single_batch = body.flag("singleBatch");
        let barred = FIND_ONLY.into_iter().find(is_given);
        if let Some(name) = barred.or((is_single_batch && limit != Some(1)).then_some("singleBatch")) {
            let message = format!("{name} doesn't work on the view {namespace}; leave it out");
            return Err(Error::new(Code(168, "InvalidPipelineOperator"), message));
        }
        let sort = self.option("sort")?;
        let natural = sort.filter(|sort| sort.has("$natural") && sort.iter().count() == 1);
        let stages = [
            stage("$match", self.option("filter")?),
            stage("$sort", sort.filter(|_| natural.is_none())),
            page("$skip", optional_count(body, "skip")?),
            page("$limit", limit),
            stage("$project", self.option("projection")?),
        ];
        let used = ["find", "filter", "sort", "skip", "limit", "projection", "batchSize", "singleBatch"];
        let mut options = body.without(&[&used[..], &FIND_ONLY].concat());
        options.put("hint", natural.filter(|_| !body.has("hint")));
        let first_batch = optional_count(body, "batchSize")?.unwrap_or(FIRST_BATCH) as usize;
        self.on_view(namespace, stages, options.finish(), Ending::Cursor { first_batch })
    }

    pub(super) fn count_on_view(&mut self, namespace: Namespace) -> Result<Plan<'a>> {
        let body = self.command.body;
        let stages = [
            stage("$match", self.option("query")?),
            page("$skip", optional_count(body, "skip")?),
            page("$limit", optional_number(body, "limit")?.map(i64::unsigned_abs)),
            Some(raw! { "$count" => "n" }),
        ];
        let options = body.without(&["count", "query", "skip", "limit", "fields"]).finish();
        self.on_view(namespace, stages, options, Ending::Count)
    }

    pub(super) fn distinct_on_view(&mut self, namespace: Namespace) -> Result<Plan<'a>> {
        let body = self.command.body;
        let key = body.str("key").ok_or_else(|| mistyped("key"))?;
        let stages = [
            stage("$match", self.option("query")?),
            Some(
                raw! { "$replaceWith" => raw! { "values" => raw! { "$_internalFindAllValuesAtPath" => key } } },
            ),
            Some(raw! { "$unwind" => "$values" }),
            Some(
                raw! { "$group" => raw! { "_id" => Value::NULL, "values" => raw! { "$addToSet" => "$values" } } },
            ),
        ];
        self.on_view(
            namespace,
            stages,
            body.without(&["distinct", "key", "query"]).finish(),
            Ending::Distinct,
        )
    }

    fn on_view(
        &mut self,
        namespace: Namespace,
        stages: impl IntoIterator<Item = Option<DocBuf>>,
        options: DocBuf,
        ending: Ending,
    ) -> Result<Plan<'a>> {
        let stages = stages.into_iter().flatten().collect();
        self.distribute(Request { namespace, stages, options, ending }, None)
    }
}

fn stage(name: &str, spec: Option<Doc>) -> Option<DocBuf> {
    spec.filter(|spec| !spec.is_empty()).map(|spec| raw! { name => spec })
}

fn page(name: &str, count: Option<u64>) -> Option<DocBuf> {
    count.filter(|&count| count > 0).map(|count| raw! { name => count.min(i64::MAX as u64) as i64 })
}

//! `aggregate`.

mod references;

pub use references::{reached_from, references};

use super::planner::Targets;
use super::{Count, Forward, Plan, Planner};
use crate::cursor::{Lifetime, sole_shard};
use crate::error::{Error, Result};
use crate::routing::{Location, Namespace, OWN_DATABASE};
use crate::wire::{Doc, List};

impl<'a> Planner<'a, '_> {
    pub(super) fn aggregate(&mut self) -> Result<Plan<'a>> {
        let database = self.command.database;
        let stages = self.command.documents("pipeline")?;
        let first = stages.first().copied().unwrap_or(Doc::EMPTY);
        if let Some(options) = first.doc("$changeStream") {
            return self.change_stream(options, &stages);
        }
        let namespace =
            self.command.namespace().unwrap_or_else(|| Namespace::new(database, "$cmd.aggregate"));
        let joined = references(self.command.body.array("pipeline"), database)?;
        if let (Location::Sharded(collection), None) = (self.locate(&namespace)?, joined.all().next()) {
            let targets =
                self.target(collection, first.doc("$match").unwrap_or(Doc::EMPTY), self.option("collation")?);
            return match targets.shards.only() {
                Some(shard) => Ok(Plan::Forward(self.forward(shard, false))),
                None => self.count_documents(namespace, &targets, &stages),
            };
        }
        let namespaces: Vec<Namespace> = [&namespace].into_iter().chain(joined.all()).cloned().collect();
        self.on_one_shard(&namespaces, joined.written.is_some())
    }

    /// The pipeline that drivers send for `countDocuments`.
    fn count_documents(&self, namespace: Namespace, targets: &Targets, stages: &[Doc]) -> Result<Plan<'a>> {
        let mut rest = stages;
        let mut take = |name: &str| {
            let (stage, after) = rest.split_first()?;
            stage.get(name).inspect(|_| rest = after)
        };
        let filter = take("$match").and_then(|filter| filter.as_doc()).unwrap_or(Doc::EMPTY);
        let [skip, limit] =
            ["$skip", "$limit"].map(|name| take(name).map(|count| count.as_int().unwrap_or(-1)));
        let group = take("$group").and_then(|group| group.as_doc()).unwrap_or(Doc::EMPTY);
        let counts = group.iter().count() == 2 && group.doc("n").is_some_and(|n| n.int("$sum") == Some(1));
        let id = group.get("_id").filter(|id| id.is_number());
        if !counts || id.is_none() || !rest.is_empty() || skip.unwrap_or(0) < 0 || limit.unwrap_or(1) < 1 {
            return Err(Error::unsupported(format!(
                "aggregate is not supported across the shards of {namespace}; start with a $match on the shard key"
            )));
        }
        let skip = skip.unwrap_or(0);
        let part = |shard| {
            let limit = limit.map(|limit| raw! { "$limit" => limit.saturating_add(skip) });
            let pipeline = list![
                raw! { "$match" => targets.filter_for(shard, filter)? },
                limit,
                raw! { "$count" => "n" }
            ];
            Ok((shard, self.command.body.with("pipeline", pipeline).doc().with("cursor", raw! {})))
        };
        let parts = targets.shards.iter().map(part).collect::<Result<_>>()?;
        let row = Some((raw! { "_id" => id }, "n".to_owned()));
        let (skip, limit) = (skip as u64, limit.map(|limit| limit as u64));
        Ok(Plan::Count(Count { namespace, parts, skip, limit, foreign: Vec::new(), row }))
    }

    fn change_stream(&mut self, options: Doc, stages: &[Doc]) -> Result<Plan<'a>> {
        let database = Namespace::of_database(self.command.database);
        let scope = self.command.namespace().or((!options.flag("allChangesForCluster")).then_some(database));
        if let Some(scope) = &scope {
            self.locate(scope)?;
        }
        let shard = sole_shard(self.table, scope.as_ref()).ok_or_else(|| {
            Error::unsupported(
                "$changeStream is not supported over several shards; watch an unsharded collection",
            )
        })?;
        let body = scope.is_none().then(|| {
            let hide_own = raw! { "$match" => raw! { "ns.db" => raw! { "$ne" => OWN_DATABASE } } };
            let pipeline: List = [stages[0], hide_own.doc()].iter().chain(&stages[1..]).collect();
            self.command.body.with("pipeline", pipeline)
        });
        Ok(Plan::Forward(Forward { body, lifetime: Lifetime::Watching(scope), ..self.forward(shard, false) }))
    }
}

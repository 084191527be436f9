//! Commands that report on what several shards hold or do.

use super::planner::optional_number;
use super::{Plan, Planner};
use crate::core::error::{Code, Error, Result};
use crate::core::key::{KeyRange, compare, ownership_expr};
use crate::core::routing::{Collection, Location, Namespace, ShardId, ShardSet};
use crate::core::wire::{Doc, DocBuf, Element};

/// A command that each shard answers for itself, and whose replies the proxy combines.
#[derive(Debug)]
pub struct Statistics {
    pub summary: Summary,
    pub parts: Vec<(ShardId, DocBuf)>,
}

#[derive(Debug)]
pub enum Summary {
    Databases,
    Database,
    /// The shards report in bytes, since scaled figures are rounded and can't be added.
    Collection {
        namespace: Namespace,
        scale: i64,
    },
    Validation(Namespace),
    DataSize,
    /// The first shard's reply, with each one's under its name.
    ByShard,
    Operations,
    Kill(i64),
}

impl<'a> Planner<'a, '_> {
    pub(super) fn list_databases(&mut self) -> Result<Plan<'a>> {
        // The filter applies to the totals over all shards, so here only its type is checked.
        self.option("filter")?;
        let body = self.command.body.without(&["filter"]).finish();
        Ok(self.statistics(Summary::Databases, &self.table.shard_ids(), body.doc()))
    }

    pub(super) fn database_stats(&mut self) -> Result<Plan<'a>> {
        let shards = self.database_shards()?;
        Ok(self.statistics(Summary::Database, &shards, self.command.body))
    }

    /// Profiles stay on each shard, where a read of `system.profile` would find only one of them.
    pub(super) fn profile(&mut self) -> Result<Plan<'a>> {
        let shards = self.database_shards()?;
        match shards.only() {
            Some(shard) => Ok(Plan::Forward(self.forward(shard, false))),
            None if self.command.subject.as_f64() > Some(0.0) => Err(Error::unsupported(format!(
                "{} is on several shards, and each keeps its own profile; connect to a shard to profile it",
                self.command.database
            ))),
            None => Ok(self.statistics(Summary::ByShard, &shards, self.command.body)),
        }
    }

    pub(super) fn collection_stats(&mut self) -> Result<Plan<'a>> {
        let (namespace, body) = (self.namespace()?, self.command.body);
        let Location::Sharded(collection) = self.locate(&namespace)? else {
            let primary = ShardSet::from_iter([self.table.primary(namespace.database())]);
            return Ok(self.statistics(Summary::Collection { namespace, scale: 1 }, &primary, body));
        };
        let scale = optional_number(body, "scale")?.unwrap_or(1).min(i32::MAX.into());
        if scale < 1 {
            return Err(Error::new(Code::BAD_VALUE, "scale must be 1 or more"));
        }
        let body = body.without(&["scale"]).finish();
        Ok(self.statistics(Summary::Collection { namespace, scale }, &collection.holders(), body.doc()))
    }

    pub(super) fn validate(&mut self) -> Result<Plan<'a>> {
        self.on_every_copy(Summary::Validation(self.namespace()?))
    }

    /// Plans a command that each shard runs on its own copy of a collection.
    pub(super) fn on_every_copy(&mut self, summary: Summary) -> Result<Plan<'a>> {
        Ok(match self.locate(&self.namespace()?)? {
            Location::Whole(shard) => Plan::Forward(self.forward(shard, false)),
            Location::Sharded(collection) => {
                self.statistics(summary, &collection.shards_with_copy(), self.command.body)
            }
        })
    }

    pub(super) fn data_size(&mut self, namespace: &Namespace) -> Result<Plan<'a>> {
        let collection = match self.locate(namespace)? {
            Location::Whole(shard) => return Ok(Plan::Forward(self.forward(shard, false))),
            Location::Sharded(collection) => collection,
        };
        let shards = self.target(collection, Doc::EMPTY, None).shards;
        if let Some(shard) = shards.only() {
            return Ok(Plan::Forward(self.forward(shard, false)));
        }
        if !collection.record.may_have_orphans {
            return Ok(self.statistics(Summary::DataSize, &shards, self.command.body));
        }
        // The command takes no filter, so a pipeline measures what each shard owns.
        let wanted = self.measured_range(collection)?;
        let part = |shard| {
            let owned = collection.chunks.ranges_of(shard).into_iter().filter(|own| own.overlaps(&wanted));
            let cut = |own: KeyRange| KeyRange {
                min: own.min.max(wanted.min.clone()),
                max: own.max.min(wanted.max.clone()),
            };
            let ranges: Vec<KeyRange> = owned.map(cut).filter(|range| range.min < range.max).collect();
            let filter = ownership_expr(&collection.pattern, &ranges, true)
                .map_err(|error| Error::unsupported(error.to_string()))?;
            let size = raw! { "$sum" => raw! { "$bsonSize" => "$$ROOT" } };
            let pipeline = list![
                raw! { "$match" => raw! { "$expr" => filter } },
                raw! { "$group" => raw! { "_id" => 0, "size" => size, "numObjects" => raw! { "$sum" => 1 } } },
            ];
            let aggregate = raw! {
                "aggregate" => namespace.collection(), "pipeline" => pipeline, "cursor" => raw! {},
                "collation" => raw! { "locale" => "simple" }, "$readPreference" => self.command.read_preference,
            };
            Ok((shard, self.command.derive(aggregate).finish().doc().with("$db", namespace.database())))
        };
        let parts = shards.iter().map(part).collect::<Result<_>>()?;
        Ok(Plan::Statistics(Statistics { summary: Summary::DataSize, parts }))
    }

    fn measured_range(&self, collection: &Collection) -> Result<KeyRange> {
        let pattern = &collection.pattern;
        let given = |name| Ok::<_, Error>(self.option(name)?.filter(|given| !given.is_empty()));
        let (min, max) = match (given("min")?, given("max")?) {
            (None, None) => return Ok(pattern.full_range()),
            (Some(min), Some(max)) => (min, max),
            _ => return Err(Error::new(Code::BAD_VALUE, "dataSize takes both min and max, or neither")),
        };
        let is_key = given("keyPattern")?.map_or(!pattern.is_hashed(), |index| {
            let is_alike = |(a, b): (Element, Element)| a.name == b.name && compare(a.value, b.value).is_eq();
            index.iter().count() == pattern.fields().len() && index.iter().zip(pattern.doc()).all(is_alike)
        });
        match (pattern.parse_bound(min), pattern.parse_bound(max)) {
            (Ok(min), Ok(max)) if is_key => Ok(KeyRange { min, max }),
            _ => Err(Error::unsupported(format!(
                "while chunks of {} move, dataSize takes bounds only on the shard key {:?}; use those, or try later",
                collection.namespace(),
                pattern.doc()
            ))),
        }
    }

    fn database_shards(&mut self) -> Result<ShardSet> {
        let (table, database) = (self.table, self.command.database);
        self.locate(&Namespace::new(database, "$cmd"))?;
        let mut shards = ShardSet::from_iter([table.primary(database)]);
        let mut collections: Vec<_> = table.collections_in(database).collect();
        collections.sort_by_key(|collection| collection.namespace());
        for collection in collections {
            self.locate(collection.namespace())?;
            shards.extend(collection.shards_with_copy().iter());
        }
        Ok(shards)
    }

    pub(super) fn statistics(&mut self, summary: Summary, shards: &ShardSet, body: Doc) -> Plan<'a> {
        self.uses(shards);
        let body = body.to_buf();
        Plan::Statistics(Statistics {
            summary,
            parts: shards.iter().map(|shard| (shard, body.clone())).collect(),
        })
    }
}

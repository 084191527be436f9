//! Turns a pipeline on a collection or a view into a flow.

use super::facets::with_separate_facets;
use super::flow::{Flow, MergePart};
use super::hidden::{map_expressions, map_fields};
use super::joins::{Scope, narrows};
use super::reorder::reordered;
use super::split::{Split, picks_by_order};
use super::stage::{self, filter, name, operand, pipeline, spec};
use super::whole::Whole;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::hint::ordering_index;
use crate::core::plan::planner::Targets;
use crate::core::plan::references::{reached_from, references};
use crate::core::plan::{MergeSpec, Planner};
use crate::core::routing::{Collection, Location, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, List, Value, ValueBuf};

/// mongod's limit on views upon views, and on pipelines within pipelines.
const DEPTH_MAX: usize = 20;

/// Each merge part nests the plan one level deeper. Beyond this many, joins share one.
const MERGE_PARTS_MAX: usize = 24;

/// The variable that stands for `$$NOW`, of which each shard has its own.
pub const NOW: &str = "shardgateNow";

/// Stages that describe one server's part of a collection, or that need a search server.
const LOCAL_SOURCES: [&str; 8] = [
    "$collStats",
    "$indexStats",
    "$planCacheStats",
    "$listCatalog",
    "$listSearchIndexes",
    "$search",
    "$searchMeta",
    "$vectorSearch",
];

pub struct Composer<'p, 'a, 't> {
    pub planner: &'p mut Planner<'a, 't>,
    /// The pipeline's collation. `None` if only a shard knows it.
    pub collation: Option<DocBuf>,
    /// A view was expanded whose collation may not be the pipeline's.
    pub needs_check: bool,
    pub uses_now: bool,
    /// Whether the plan may take shortcuts, for which it then needs a fallback.
    pub is_bold: bool,
    pub takes_chance: bool,
    /// A stage has been added that divides by zero to fail.
    pub divides_by_zero: bool,
    /// The pipeline ends with a write.
    pub writes: bool,
    pub depth: usize,
    merge_parts: usize,
}

impl<'p, 'a, 't> Composer<'p, 'a, 't> {
    pub fn new(planner: &'p mut Planner<'a, 't>, collation: Option<DocBuf>) -> Self {
        Composer {
            planner,
            collation,
            needs_check: false,
            uses_now: false,
            is_bold: false,
            takes_chance: false,
            divides_by_zero: false,
            writes: false,
            depth: 0,
            merge_parts: 0,
        }
    }

    /// Prepares to plan the same pipeline without shortcuts.
    pub fn start_again(&mut self) {
        (self.is_bold, self.merge_parts) = (false, 0);
    }

    /// Whether a shortcut may make a shard fail. That would end a transaction, and could cut a write short.
    pub fn may_fail(&self) -> bool {
        self.is_bold && !self.writes && !self.planner.command.in_transaction
    }

    /// Whether strings compare as bytes, so that the proxy can tell which values are equal.
    pub fn is_simple(&self) -> bool {
        self.collation.as_ref().is_some_and(|own| own.doc().str("locale") == Some("simple"))
    }

    /// The database's primary shard, which has the unsharded collections and the views.
    pub fn merger(&mut self) -> ShardId {
        let shard = self.planner.table.primary(self.planner.command.database);
        self.planner.uses(&[shard].into_iter().collect());
        shard
    }

    pub fn is_local_source(stage: &DocBuf) -> bool {
        LOCAL_SOURCES.contains(&name(stage))
    }

    /// `own` are the options that only the commands on `source` take, such as `hint`.
    pub fn flow(&mut self, source: &Namespace, stages: &[DocBuf], own: Doc) -> Result<Flow> {
        let (source, stages) = self.expand(source, stages)?;
        let stages = reordered(stages);
        let (split, parts) = match self.planner.locate(&source)? {
            Location::Whole(shard) => self.on_one(shard, None, &stages)?,
            Location::Sharded(collection) => self.on_owners(collection, &stages, own)?,
        };
        let subject = match source.collection() {
            "$cmd.aggregate" => ValueBuf::new(1),
            collection => ValueBuf::new(collection),
        };
        let input = self.gather(subject.value(), parts, split.merge, own);
        let (input, due) = match split.combining {
            Some(combining) => self.combined(input, combining),
            None => (input, Vec::new()),
        };
        let input = self.in_one_part(input, due);
        self.then(input, &split.rest)
    }

    pub fn gather(
        &mut self,
        subject: Value,
        parts: Vec<(ShardId, Vec<DocBuf>)>,
        merge: MergeSpec,
        own: Doc,
    ) -> Flow {
        self.planner.uses(&parts.iter().map(|(shard, _)| *shard).collect());
        let command = |stages: &[DocBuf]| {
            let command = raw! { "aggregate" => subject, "pipeline" => pipeline(stages) };
            command.doc().without(&[]).extend(own).finish()
        };
        Flow::Gather { parts: parts.iter().map(|(shard, stages)| (*shard, command(stages))).collect(), merge }
    }

    /// Runs `rest` by shortcuts, or else on the database's primary shard.
    pub fn then(&mut self, mut flow: Flow, mut rest: &[DocBuf]) -> Result<Flow> {
        let database = self.planner.command.database;
        while !rest.is_empty() {
            self.merge_parts += 1;
            // A merge part that joins nothing can take more stages.
            let is_open = matches!(&flow, Flow::Merge(part) if part.joined.is_empty()) && !narrows(&rest[0]);
            let mut end = rest.len();
            if self.merge_parts < MERGE_PARTS_MAX {
                let count;
                (flow, count) = if is_open { (flow, 0) } else { self.shortcut(flow, rest)? };
                if count > 0 {
                    rest = &rest[count..];
                    continue;
                }
                end = 1;
            }
            // The proxy must see the input of a join to fetch only what matches it.
            while end < rest.len() && (!narrows(&rest[end]) || self.merger_has_all_for(&rest[end])?) {
                end += 1;
            }
            let (mut stages, mut joined) = (Vec::new(), Vec::new());
            for (index, stage) in rest[..end].iter().enumerate() {
                stages.extend(self.rewrite(stage, &Scope::outermost(index == 0 && !is_open), &mut joined)?);
            }
            flow = Flow::Merge(Box::new(match flow {
                Flow::Merge(part) if is_open => {
                    MergePart { stages: [part.stages, stages].concat(), joined, ..*part }
                }
                flow => MergePart { stages, joined, ..self.merge_part(flow, database) },
            }));
            rest = &rest[end..];
        }
        Ok(flow)
    }

    /// Runs stages that read nothing else in a merge part.
    pub fn in_one_part(&mut self, input: Flow, stages: Vec<DocBuf>) -> Flow {
        if stages.is_empty() {
            return input;
        }
        Flow::Merge(Box::new(MergePart { stages, ..self.merge_part(input, self.planner.command.database) }))
    }

    pub fn merge_part(&mut self, input: Flow, database: &str) -> MergePart {
        let shard = self.planner.table.primary(database);
        self.planner.uses(&[shard].into_iter().collect());
        MergePart { input, shard, database: database.to_owned(), stages: Vec::new(), joined: Vec::new() }
    }

    /// Whether the merging shard can read the namespace in place. In a transaction or a snapshot it never can:
    /// a merge part runs outside those, which couldn't read a temporary collection.
    pub fn merger_has(&mut self, namespace: &Namespace) -> Result<bool> {
        let shard = self.planner.table.primary(self.planner.command.database);
        Ok(!self.planner.command.in_transaction
            && !self.planner.is_snapshot_read()
            && self.is_all_on(shard, namespace)?)
    }

    pub fn merger_has_all_for(&mut self, stage: &DocBuf) -> Result<bool> {
        for namespace in self.read_by(std::slice::from_ref(stage))? {
            if !self.merger_has(&namespace)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn has_all_for(&mut self, shard: ShardId, stages: &[DocBuf]) -> Result<bool> {
        for namespace in self.read_by(stages)? {
            if !self.is_all_on(shard, &namespace)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn is_all_on(&mut self, shard: ShardId, namespace: &Namespace) -> Result<bool> {
        for part in reached_from(self.planner.table, namespace)? {
            match self.planner.locate(&part)? {
                Location::Whole(home) if home == shard => {}
                Location::Sharded(collection) if collection.chunks.owners().only() == Some(shard) => {
                    self.planner.target(collection, Doc::EMPTY, None);
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// The shards that own what the pipeline's leading filters can match.
    pub fn target(&mut self, collection: &'t Collection, stages: &[DocBuf]) -> Targets<'t> {
        let near = stages.first().filter(|first| name(first) == "$geoNear");
        let filters = stages[usize::from(near.is_some())..].iter().map_while(filter);
        // A filter after `$geoNear` may be on the fields that it writes.
        let filters: List = near.map_or_else(|| filters.collect(), |near| list![spec(near).doc("query")]);
        let unknown = raw! { "locale" => "unknown" };
        let collation = self.collation.as_ref().unwrap_or(&unknown).doc();
        self.planner.target(collection, raw! { "$and" => filters }.doc(), Some(collation))
    }

    /// Runs `plan` one level deeper.
    pub fn nested<T>(&mut self, plan: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth >= DEPTH_MAX {
            let message = format!("pipelines are nested more than {DEPTH_MAX} deep; join in fewer levels");
            return Err(Error::new(Code(232, "MaxSubPipelineDepthExceeded"), message));
        }
        self.depth += 1;
        let result = plan(self);
        self.depth -= 1;
        result
    }

    /// Replaces `$$NOW` in the stages with a variable that is the same on every shard.
    pub fn with_one_now(&mut self, stages: Vec<DocBuf>) -> Vec<DocBuf> {
        let changed: Vec<_> = stages.iter().map(with_own_now).collect();
        self.uses_now |= changed != stages;
        changed
    }

    pub fn read_by(&self, stages: &[DocBuf]) -> Result<Vec<Namespace>> {
        Ok(references(stages.iter().map(DocBuf::doc), self.planner.command.database)?.read)
    }

    /// Replaces a view with its collection and its stages, unless its shard has all that it reads.
    fn expand(&mut self, source: &Namespace, stages: &[DocBuf]) -> Result<(Namespace, Vec<DocBuf>)> {
        let (table, mut source, mut stages) = (self.planner.table, source.clone(), stages.to_vec());
        for _ in 0..=DEPTH_MAX {
            let Some(view) = table.view(&source) else { return Ok((source, stages)) };
            if self.is_all_on(table.primary(source.database()), &source)? {
                return Ok((source, stages));
            }
            self.needs_check |=
                self.collation != Some(view.doc("collation").map_or_else(simple, Doc::to_buf));
            let own = self.with_one_now(view.array("pipeline").docs().map(Doc::to_buf).collect());
            self.planner.check_transaction(&own)?;
            stages = [own, stages].concat();
            source = Namespace::new(source.database(), view.str("viewOn").unwrap_or_default());
        }
        let message = format!("views are more than {DEPTH_MAX} deep; define {source} on a collection");
        Err(Error::new(Code(165, "ViewDepthLimitExceeded"), message))
    }

    /// Splits a pipeline whose input is all on `shard`, which runs the stages before the first that reads
    /// from another shard.
    fn on_one(
        &mut self,
        shard: ShardId,
        source: Option<&'t Collection>,
        stages: &[DocBuf],
    ) -> Result<(Split, Parts)> {
        let end = self.count_on(shard, source, stages)?;
        let split = Split::at(stages[..end].to_vec(), MergeSpec::default(), &stages[end..]);
        let parts = vec![(shard, split.on_shards.clone())];
        Ok((split, parts))
    }

    fn on_owners(
        &mut self,
        collection: &'t Collection,
        stages: &[DocBuf],
        own: Doc,
    ) -> Result<(Split, Parts)> {
        if let Some(first) = stages.first().map(name).filter(|first| LOCAL_SOURCES.contains(first)) {
            return Err(Error::unsupported(format!(
                "{first} is not supported here on the sharded collection {}; use an unsharded collection",
                collection.namespace()
            )));
        }
        let targets = self.target(collection, stages);
        if let Some(shard) = targets.shards.only() {
            return self.on_one(shard, Some(collection), stages);
        }
        let index = ordering_index(self.planner.command, own, Doc::EMPTY, picks_by_order(stages))?;
        // A join can't pass a `hint` on.
        let separate =
            with_separate_facets(stages, collection.namespace().collection()).filter(|_| own.is_empty());
        let mut stages = separate.map_or_else(|| stages.to_vec(), reordered);
        let whole = if index.is_none() {
            self.whole(collection, &targets.shards, &mut stages)?
        } else {
            Whole::default()
        };
        let mut split = Split::of(&stages, whole, index, self.may_fail(), self.is_simple());
        self.takes_chance |= split.may_fail;
        split.suit(self.planner.wire_version);
        let part = |shard| Ok((shard, owned(&split.on_shards, &targets, shard)?));
        let parts = targets.shards.iter().map(part).collect::<Result<_>>()?;
        Ok((split, parts))
    }
}

type Parts = Vec<(ShardId, Vec<DocBuf>)>;

pub fn simple() -> DocBuf {
    raw! { "locale" => "simple" }
}

/// Adds the ownership filter. `$text` and `$geoNear` must stay first, so it goes inside them.
fn owned(stages: &[DocBuf], targets: &Targets, shard: ShardId) -> Result<Vec<DocBuf>> {
    let mut stages = stages.to_vec();
    match stages.first_mut() {
        Some(first) if filter(first).is_some() => {
            *first = raw! { "$match" => targets.filter_for(shard, spec(first))? };
        }
        Some(first) if name(first) == "$geoNear" && targets.ownership(shard)?.is_none() => {}
        Some(first) if name(first) == "$geoNear" => {
            // A `query` that isn't a document is left for mongod to reject.
            if let Some(query) = spec(first).get("query").map_or(Some(Doc::EMPTY), Value::as_doc) {
                *first = raw! { "$geoNear" => spec(first).with("query", targets.filter_for(shard, query)?) };
            }
        }
        _ => drop(stages.splice(..0, targets.ownership(shard)?.map(|own| raw! { "$match" => own }))),
    }
    Ok(stages)
}

fn with_own_now(stage: &DocBuf) -> DocBuf {
    if !stage::mentions(stage.doc(), &|text| text == b"$$NOW") {
        return stage.clone();
    }
    let now = |value: Value| (value.as_str() == Some("$$NOW")).then(|| ValueBuf::new(format!("$${NOW}")));
    let stage = map_expressions(stage, &now);
    let (name, Some(spec)) = (name(&stage), operand(&stage).as_doc()) else { return stage };
    let inner = |field: &[u8], value: Value| match (name, field, stage::stages(value)) {
        ("$facet", _, Some(inner))
        | ("$lookup" | "$unionWith", b"pipeline", Some(inner))
        | ("$merge", b"whenMatched", Some(inner)) => {
            ValueBuf::new(inner.iter().map(with_own_now).collect::<List>())
        }
        _ => value.to_buf(),
    };
    if name.is_empty() {
        stage.clone()
    } else {
        raw! { name => map_fields(spec, inner) }
    }
}

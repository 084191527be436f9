//! The plan of a pipeline that no one shard can run as it is.

use std::sync::Arc;

use super::hidden::map_fields;
use super::merge_into::MergeInto;
use super::stage::{self, name, operand, pipeline, spec};
use crate::core::plan::MergeSpec;
use crate::core::routing::{Collection, Namespace, ShardId, ShardSet};
use crate::core::wire::{Doc, DocBuf, List, Value, ValueBuf};

/// Documents that are brought to a shard are wrapped as `{_id: position, d: document}`, since their own `_id`
/// may be missing or repeated.
pub const ROW_FIELD: &str = "d";

/// Starts the placeholder for a joined collection. No real collection can have such a name.
const JOINED_PREFIX: &str = "$joined";

#[derive(Debug)]
pub struct Aggregation {
    /// The namespace that the client named.
    pub namespace: Namespace,
    /// The options that go on every command of the aggregation.
    pub options: DocBuf,
    pub preparation: Option<Preparation>,
    pub flow: Flow,
    pub ending: Ending,
    /// The flow and the ending to use if a shortcut declines or fails, which it does before any result or write.
    pub fallback: Option<Fallback>,
}

pub struct Fallback {
    pub flow: Flow,
    pub ending: Ending,
    /// Whether a shard's error may be due to a shortcut too.
    pub is_for_errors: bool,
    /// What a division by zero may mean, if it comes too late for the fallback.
    pub division: Option<&'static str>,
}

impl std::fmt::Debug for Fallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.is_for_errors { "on any error" } else { "if declined" })
    }
}

/// What to ask the database's primary shard first.
#[derive(Debug)]
pub struct Preparation {
    pub shard: ShardId,
    /// A command that fails if the pipeline may not use its views.
    pub check: Option<DocBuf>,
    /// The unsharded collection whose default collation applies.
    pub collation_of: Option<String>,
    /// A `let` to evaluate once, together with `$$NOW`, since shards would disagree on them.
    pub variables: Option<DocBuf>,
}

/// A stream of documents.
#[derive(Debug)]
pub enum Flow {
    /// Each shard runs its `aggregate`, and the proxy merges the cursors.
    Gather {
        parts: Vec<(ShardId, DocBuf)>,
        merge: MergeSpec,
    },
    Merge(Box<MergePart>),
    Paged(Box<Flow>, Box<Paged>),
    Paired(Box<Flow>, Box<Pairing>),
}

/// Stages that shards run on one page of documents after another.
#[derive(Debug)]
pub struct Paged {
    pub stages: Vec<DocBuf>,
    pub shards: ShardSet,
    pub cut: Cut,
}

/// Where documents may be cut into pages.
pub enum Cut {
    Anywhere,
    /// Partial groups with equal `_id`s stay together. With `lone`, one that is alone is final already, and only its
    /// fields are renamed: each second name to the first.
    BetweenGroups {
        lone: Option<Vec<(String, String)>>,
    },
    /// Each document goes to the owner of the key that it has at these paths.
    ByKey {
        collection: Arc<Collection>,
        paths: Vec<String>,
    },
}

/// A join in which the proxy fetches the matches of many documents at once, and pairs them by equal values.
pub struct Pairing {
    /// Its first commands are given a search for the values.
    pub from: Flow,
    pub collection: Option<Arc<Collection>>,
    pub local: String,
    pub foreign: String,
    pub output: String,
    pub rule: Rule,
    /// The client's stage, for `explain`.
    pub stage: DocBuf,
}

#[derive(Debug)]
pub enum Rule {
    Lookup {
        /// The fields are compared by `$expr`, which doesn't look into arrays.
        is_expression: bool,
        /// The added field in which each match has its original `foreign` field, if stages may have changed that.
        carrier: Option<String>,
        skip: u64,
        limit: Option<u64>,
    },
    Graph {
        next: String,
        depth_max: u64,
        depth_field: Option<String>,
    },
}

impl std::fmt::Debug for Cut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Cut::Anywhere => f.write_str("Anywhere"),
            Cut::BetweenGroups { lone } => write!(f, "BetweenGroups({lone:?})"),
            Cut::ByKey { collection, paths } => write!(f, "ByKey({}, {paths:?})", collection.namespace()),
        }
    }
}

impl std::fmt::Debug for Pairing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} = {} as {} by {:?} from {:?}",
            self.local, self.foreign, self.output, self.rule, self.from
        )
    }
}

/// Stages that one shard runs on documents that the proxy brings there.
#[derive(Debug)]
pub struct MergePart {
    pub input: Flow,
    pub shard: ShardId,
    pub database: String,
    /// The stages refer to the entries of `joined` by position, as `$joined0` and so on.
    pub stages: Vec<DocBuf>,
    pub joined: Vec<Joined>,
}

/// The other side of a join.
#[derive(Debug)]
pub struct Joined {
    pub flow: Flow,
    /// The path that is searched for each input document.
    pub index: Option<String>,
    pub narrowing: Option<Narrowing>,
    /// The joined documents are read again for each input document.
    pub is_repeated: bool,
    /// The documents need a temporary collection, since mongod accepts no `$documents` at this place.
    pub needs_collection: bool,
}

/// Only documents whose `foreign` equals some input document's `local` can be joined.
#[derive(Debug)]
pub struct Narrowing {
    pub local: String,
    pub foreign: String,
    /// The two fields are compared by `$expr`, which doesn't look into arrays.
    pub is_expression: bool,
}

#[derive(Clone, Debug)]
pub enum Ending {
    Cursor {
        first_batch: usize,
    },
    /// The one document's `n` is the reply to `count`.
    Count,
    /// The one document's `values` are the reply to `distinct`.
    Distinct,
    /// The last merge part ends in `$out` or `$merge`, and takes these options too.
    Write(DocBuf),
    MergeInto(Box<MergeInto>),
}

/// Documents that have been brought to a shard.
pub enum Held {
    Inline(List),
    Collection(String),
}

impl Aggregation {
    /// What the shards that hold the pipeline's own collection run.
    pub fn shard_commands(&self) -> Vec<(ShardId, DocBuf)> {
        let mut flow = &self.flow;
        loop {
            match flow {
                Flow::Merge(part) => flow = &part.input,
                Flow::Paged(input, _) | Flow::Paired(input, _) => flow = input,
                Flow::Gather { parts, .. } => {
                    let command = |part: &DocBuf| {
                        part.doc().without(&[]).put("cursor", raw! {}).extend(self.options.doc()).finish()
                    };
                    return parts.iter().map(|(shard, part)| (*shard, command(part))).collect();
                }
            }
        }
    }

    /// The shard that runs the last merge part, and the stages that follow [`Self::shard_commands`]. There is
    /// no shard if the proxy does all the merging.
    pub fn merge_part(&self) -> (Option<ShardId>, Vec<DocBuf>) {
        let shard = match &self.flow {
            Flow::Merge(part) => Some(part.shard),
            Flow::Paged(_, paged) => paged.shards.iter().next(),
            Flow::Gather { .. } | Flow::Paired(..) => None,
        };
        let mut stages = self.flow.later_stages();
        if let Ending::MergeInto(merge) = &self.ending {
            stages.push(raw! { "$merge" => &merge.spec });
        }
        (shard, stages)
    }
}

impl Flow {
    fn later_stages(&self) -> Vec<DocBuf> {
        match self {
            Flow::Merge(part) => [part.input.later_stages(), part.stages.clone()].concat(),
            Flow::Paged(input, paged) => [input.later_stages(), paged.stages.clone()].concat(),
            Flow::Paired(input, pairing) => [input.later_stages(), vec![pairing.stage.clone()]].concat(),
            Flow::Gather { merge, .. } => {
                let skip =
                    (merge.skip > 0).then(|| raw! { "$skip" => merge.skip.min(i64::MAX as u64) as i64 });
                skip.into_iter().chain(merge.limit.map(stage::limit)).collect()
            }
        }
    }

    /// Whether a `$match` at the end of each of its last commands filters the flow.
    pub(super) fn can_be_filtered(&self) -> bool {
        match self {
            Flow::Gather { merge, .. } => merge.skip == 0 && merge.limit.is_none(),
            Flow::Merge(_) => true,
            Flow::Paged(..) | Flow::Paired(..) => false,
        }
    }
}

impl MergePart {
    /// Builds the part's `aggregate`, once the executor has brought the documents to its shard. They have yet to pass
    /// the stages `due`.
    pub fn command(&self, input: &Held, due: &[DocBuf], joined: &[Held]) -> DocBuf {
        let (subject, first) = match input {
            Held::Inline(rows) => (ValueBuf::new(1), documents(rows)),
            Held::Collection(name) => (ValueBuf::new(name), in_order()),
        };
        let mut stages = list![first, unwrapping()];
        stages.extend(due);
        stages.extend(self.stages.iter().map(|stage| filled(stage, joined)));
        raw! { "aggregate" => subject, "pipeline" => stages }
    }
}

pub(super) fn joined_name(position: usize) -> String {
    format!("{JOINED_PREFIX}{position}")
}

pub(super) fn in_order() -> DocBuf {
    raw! { "$sort" => raw! { "_id" => 1 } }
}

pub(super) fn unwrapping() -> DocBuf {
    raw! { "$replaceWith" => format!("${ROW_FIELD}") }
}

/// An `aggregate` that runs stages on the documents that it carries.
pub fn on_documents(rows: &List, stages: &[DocBuf]) -> DocBuf {
    let mut all = list![documents(rows)];
    all.extend(stages);
    raw! { "aggregate" => 1, "pipeline" => all }
}

pub(super) fn documents(rows: &List) -> DocBuf {
    raw! { "$documents" => raw! { "$literal" => rows } }
}

fn filled(stage: &DocBuf, joined: &[Held]) -> DocBuf {
    let inner = |value: Value| {
        stage::stages(value)
            .map(|stages| stages.iter().map(|stage| filled(stage, joined)).collect::<Vec<_>>())
    };
    let source = match name(stage) {
        _ if operand(stage).as_doc().is_none() => return stage.clone(),
        "$facet" => {
            let facet = |_: &[u8], facet: Value| {
                inner(facet).map_or(facet.to_buf(), |stages| ValueBuf::new(pipeline(&stages)))
            };
            return raw! { "$facet" => map_fields(spec(stage), facet) };
        }
        "$lookup" | "$graphLookup" => "from",
        "$unionWith" => "coll",
        _ => return stage.clone(),
    };
    let spec: Doc = spec(stage);
    let position = spec.str(source).and_then(|name| name.strip_prefix(JOINED_PREFIX)?.parse::<usize>().ok());
    let mut stages = spec.get("pipeline").and_then(inner);
    let spec = match position.and_then(|position| joined.get(position)) {
        Some(Held::Collection(name)) => spec.with(source, name),
        Some(Held::Inline(rows)) => {
            stages.get_or_insert_default().insert(0, documents(rows));
            spec.without(&[source]).finish()
        }
        None => spec.to_buf(),
    };
    raw! { name(stage) => stages.map_or(spec.clone(), |stages| spec.doc().with("pipeline", pipeline(&stages))) }
}

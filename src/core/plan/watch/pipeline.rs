//! The pipeline that each shard runs.
//!
//! Ordinary events go through the client's stages there. A *special* one, which the proxy must see
//! first, is wrapped up and carried past them: it is about a definition, or its lookup found nothing.

use super::relocation;
use super::token::Position;
use crate::core::own_session;
use crate::core::routing::{OWN_DATABASE, not_temporary};
use crate::core::wire::{Builder, Doc, DocBuf, List, Value, ValueBuf, kind};

/// The field that holds a special event.
pub const SPECIAL: &str = "shardgateEvent";
const WRITES: [&str; 4] = ["insert", "update", "replace", "delete"];

#[derive(Debug)]
pub struct Pipeline {
    /// The options of `$changeStream`, except those that say where to start.
    options: DocBuf,
    on_shards: Vec<DocBuf>,
    /// The client's stages, which a special event has yet to go through.
    pub afterwards: Vec<DocBuf>,
}

impl Pipeline {
    pub fn new(options: DocBuf, stages: &[Doc]) -> Pipeline {
        let looks_up = options.doc().str("fullDocument") == Some("updateLookup");
        let writes: List = WRITES.iter().collect();
        // Ahead of the wrapping, mongod can apply these before it fetches documents and pre-images.
        let sees_lookup =
            |filter: &Doc| ["fullDocument", "$$", "$jsonSchema"].iter().any(|text| filter.mentions(text));
        let early = stages.iter().map_while(|stage| only(*stage, "$match")?.as_doc());
        let early: Vec<Doc> = early.take_while(|filter| !(looks_up && sees_lookup(filter))).collect();
        let is_definition = raw! { "operationType" => raw! { "$nin" => &writes } };
        let is_missed = raw! { "$and" => list![
            raw! { "$eq" => list!["$operationType", "update"] }, raw! { "$not" => list!["$fullDocument"] },
        ] };
        let is_write = raw! { "$in" => list!["$operationType", &writes] };
        let is_special =
            raw! { "$or" => list![raw! { "$not" => list![is_write] }, looks_up.then_some(is_missed)] };
        let wrapped = raw! { "_id" => "$_id", SPECIAL => "$$ROOT" };
        let mut on_shards = vec![raw! { "$match" => clients_only() }];
        on_shards.extend(
            early.iter().map(|filter| raw! { "$match" => raw! { "$or" => list![&is_definition, relocation::markings(), filter] } }),
        );
        on_shards.push(raw! { "$match" => relocation::without_arrivals() });
        let ordinary = raw! { "$cond" => list![is_special, wrapped, "$$ROOT"] };
        on_shards.push(raw! { "$replaceWith" => relocation::marking_or(ordinary) });
        on_shards.extend(
            stages[early.len()..].iter().map(|stage| bypassed(*stage).unwrap_or_else(|| stage.to_buf())),
        );
        let afterwards = stages.iter().filter(|stage| !stage.has("$changeStreamSplitLargeEvent"));
        Pipeline { options, on_shards, afterwards: afterwards.map(|stage| stage.to_buf()).collect() }
    }

    /// `resumes` makes mongod refuse to go on after an invalidation.
    pub fn starting(&self, position: Option<&Position>, resumes: bool) -> List {
        let options = match position {
            None => self.options.clone(),
            Some(Position::From(time)) => self.options.doc().with("startAtOperationTime", time),
            Some(Position::After(token)) => {
                self.options.doc().with(if resumes { "resumeAfter" } else { "startAfter" }, token)
            }
        };
        [&raw! { "$changeStream" => options }].into_iter().chain(&self.on_shards).collect()
    }
}

/// A filter that drops the events of the proxy's own writes and temporary collections. The rename that ends a
/// resharding passes, since it explains the invalidation that follows.
fn clients_only() -> DocBuf {
    raw! {
        "ns.db" => raw! { "$ne" => OWN_DATABASE },
        "$or" => list![raw! { "ns.coll" => not_temporary() }, raw! { "operationType" => "rename" }],
        "$expr" => raw! { "$not" => list![own_session::is_own("$lsid.id")] },
    }
}

fn only<'a>(stage: Doc<'a>, name: &str) -> Option<Value<'a>> {
    stage.get(name).filter(|_| stage.iter().count() == 1)
}

/// The stage, made to leave a special event alone. `None` if it does so already, or is malformed.
fn bypassed(stage: Doc) -> Option<DocBuf> {
    let name = str::from_utf8(stage.first()?.name).ok()?;
    let spec = only(stage, name)?;
    let fields = spec.as_doc().filter(|fields| !fields.is_empty());
    Some(match name {
        "$match" => {
            raw! { name => raw! { "$or" => list![raw! { SPECIAL => raw! { "$exists" => true } }, fields?] } }
        }
        "$addFields" | "$set" => raw! { name => guarded(fields?, true) },
        "$project" if !excludes(fields?, true) => {
            raw! { name => guarded(fields?, true).doc().with(SPECIAL, 1) }
        }
        "$replaceWith" => raw! { name => unless_special("$$ROOT", spec) },
        "$replaceRoot" => {
            raw! { name => fields?.with("newRoot", unless_special("$$ROOT", fields?.get("newRoot")?)) }
        }
        "$redact" => raw! { name => unless_special("$$KEEP", spec) },
        _ => return None,
    })
}

fn unless_special(then: &str, otherwise: Value) -> DocBuf {
    raw! { "$cond" => list![format!("$$ROOT.{SPECIAL}"), then, otherwise] }
}

/// Wraps the fields' expressions so that they skip special events, on which they might fail.
fn guarded(fields: Doc, is_top: bool) -> DocBuf {
    let mut all = Builder::new();
    for field in fields {
        let otherwise = if is_top && field.name == b"_id" { "$_id" } else { "$$REMOVE" };
        let value = match field.value.as_doc().filter(|_| field.value.kind == kind::DOCUMENT) {
            Some(inner) if !is_expression(inner) => ValueBuf::new(guarded(inner, false)),
            None if field.value.kind != kind::ARRAY => field.value.to_buf(),
            _ => ValueBuf::new(unless_special(otherwise, field.value)),
        };
        all.put(field.name, value);
    }
    all.finish()
}

/// Whether a projection names what to drop. At the top, `_id` decides only if it is alone.
fn excludes(fields: Doc, is_top: bool) -> bool {
    let is_alone = fields.iter().count() == 1;
    fields.iter().filter(|field| !is_top || is_alone || field.name != b"_id").any(|field| {
        match field.value.as_doc() {
            Some(inner) => !is_expression(inner) && excludes(inner, false),
            None => (field.value.is_number() || field.value.kind == kind::BOOL) && !field.value.is_truthy(),
        }
    })
}

fn is_expression(doc: Doc) -> bool {
    doc.first().is_some_and(|first| first.name.starts_with(b"$"))
}

//! Pipelines that only count, such as the one that drivers send for `countDocuments`.

use super::stage::{filter, is_plain_path, limit, name, operand, page, spec};
use super::{Ending, Request};
use crate::core::error::Result;
use crate::core::plan::{Count, Planner};
use crate::core::wire::{Doc, DocBuf};

impl Planner<'_, '_> {
    /// Plans a pipeline that only counts. The proxy adds up the shards' counts, so no merge part is needed.
    pub(super) fn count_documents(&mut self, request: &Request) -> Result<Option<Count>> {
        let mut rest = &request.stages[..];
        let mut take = |is_wanted: &dyn Fn(&DocBuf) -> bool| {
            let (stage, after) = rest.split_first().filter(|(stage, _)| is_wanted(stage))?;
            rest = after;
            Some(stage)
        };
        let query = take(&|stage| filter(stage).is_some()).and_then(filter).unwrap_or(Doc::EMPTY);
        let [skip, kept] = ["$skip", "$limit"]
            .map(|own| take(&|stage| name(stage) == own && page(stage).is_some()).and_then(page));
        let has_room = matches!(request.ending, Ending::Cursor { first_batch: 1.. });
        let (Some(collection), [last], true) = (self.table.collection(&request.namespace), rest, has_room)
        else {
            return Ok(None);
        };
        let Some(row) = counted_row(last) else { return Ok(None) };
        let targets = self.target(collection, query, self.option("collation")?);
        let skip = skip.unwrap_or(0);
        let part = |shard| {
            let pipeline = list![
                raw! { "$match" => targets.filter_for(shard, query)? },
                kept.map(|kept| limit(kept.saturating_add(skip))),
                raw! { "$count" => "n" }
            ];
            Ok((shard, self.command.body.with("pipeline", pipeline).doc().with("cursor", raw! {})))
        };
        let parts = targets.shards.iter().map(part).collect::<Result<_>>()?;
        let namespace = request.namespace.clone();
        Ok(Some(Count { namespace, parts, skip, limit: kept, orphaned: Vec::new(), row: Some(row) }))
    }
}

/// The document that the count goes into, and under which name.
fn counted_row(stage: &DocBuf) -> Option<(DocBuf, String)> {
    let is_name = |field: &&str| is_plain_path(field) && !field.contains('.') && *field != "_id";
    match (name(stage), &spec(stage).iter().collect::<Vec<_>>()[..]) {
        ("$count", _) => Some((raw! {}, operand(stage).as_str().filter(is_name)?.to_owned())),
        ("$group", [id, count]) if id.name == b"_id" && id.value.is_number() => {
            let field = str::from_utf8(count.name).ok().filter(is_name)?;
            let counts = count.value.as_doc() == Some(raw! { "$sum" => 1 }.doc());
            counts.then(|| (raw! { "_id" => id.value }, field.to_owned()))
        }
        _ => None,
    }
}

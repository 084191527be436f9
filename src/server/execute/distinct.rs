//! The union of the shards' distinct values, in BSON order as mongod gives them.

use super::fan_out::ask_parts;
use crate::cluster::session::{Caller, Purpose};
use crate::core::error::{Code, Error, Result};
use crate::core::key::compare;
use crate::core::plan::Distinct;
use crate::core::wire::{DOCUMENT_BYTES_MAX, DocBuf, List, Value};

pub async fn run(caller: &Caller<'_>, distinct: Distinct) -> Result<DocBuf> {
    let replies = ask_parts(caller, &distinct.parts).await?;
    let mut values: Vec<Value> =
        replies.iter().flat_map(|reply| reply.doc().array("values").values()).collect();
    values.sort_by(|a, b| compare(*a, *b));
    values.dedup_by(|a, b| compare(*a, *b).is_eq());
    let mut union: List = values.iter().collect();
    if union.size() > DOCUMENT_BYTES_MAX - 4096 {
        return Err(Error::new(
            Code(17217, "Location17217"),
            "distinct too big, 16mb cap; use an aggregation with $group",
        ));
    }
    if let Some(collation) = distinct.collation.filter(|_| values.len() > 1) {
        // Positions come back instead of values, since a group by null would take in undefined.
        let rows = raw! { "$documents" => list![raw! { "v" => raw! { "$literal" => &union } }] };
        let pipeline = list![
            rows,
            raw! { "$unwind" => raw! { "path" => "$v", "includeArrayIndex" => "at" } },
            raw! { "$group" => raw! { "_id" => raw! { "v" => "$v" }, "at" => raw! { "$min" => "$at" } } },
            raw! { "$sort" => raw! { "_id" => 1 } },
            raw! { "$group" => raw! { "_id" => Value::NULL, "kept" => raw! { "$push" => raw! { "$toInt" => "$at" } } } },
        ];
        let aggregate =
            raw! { "aggregate" => 1, "pipeline" => pipeline, "collation" => collation, "cursor" => raw! {} };
        let reply = caller
            .ask(distinct.parts[0].0, caller.command.derive(aggregate).finish().doc(), Purpose::Read)
            .await?;
        let kept = reply.doc().cursor_batch().docs().flat_map(|row| row.array("kept").values());
        union = kept.filter_map(|at| values.get(at.as_int()? as usize)).collect();
    }
    let time = replies.iter().filter_map(|reply| reply.doc().operation_time()).max();
    Ok(raw! { "values" => union, "ok" => 1.0, "operationTime" => time })
}

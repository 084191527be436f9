//! Lets the shards work on each branch of a `$facet`, as for a page of results beside their count.

use std::collections::HashSet;

use super::accumulators::Order;
use super::group::split_group;
use super::stage::{
    self, is_grouping, is_lookup, is_per_document, is_plain_path, is_random, name, page, pipeline, spec,
};
use crate::core::wire::DocBuf;

/// An equal pipeline in which each branch reads `collection` by itself. `None` unless the shards can
/// cut every branch short: otherwise one pass that brings them all the documents is cheaper.
pub fn with_separate_facets(stages: &[DocBuf], collection: &str) -> Option<Vec<DocBuf>> {
    let at = stages.iter().position(|stage| !is_per_document(stage) && name(stage) != "$sort")?;
    if name(&stages[at]) != "$facet" || stages[..=at].iter().any(|stage| is_random(stage.doc())) {
        return None;
    }
    let (mut separate, mut names) = (Vec::new(), HashSet::new());
    for facet in spec(&stages[at]) {
        let is_name = |field: &&str| is_plain_path(field) && !field.contains('.') && *field != "_id";
        let field = str::from_utf8(facet.name).ok().filter(is_name).filter(|field| names.insert(*field))?;
        let mut branch =
            [&stages[..at], &stage::stages(facet.value).filter(|own| is_cut_short(own))?].concat();
        if separate.is_empty() {
            separate = branch;
            separate.push(raw! { "$facet" => raw! { field => list![raw! { "$skip" => 0 }] } });
        } else {
            // The first branch has checked the sort, and a count has no use for it.
            if name(&branch[at]) == "$count" {
                branch.retain(|stage| name(stage) != "$sort");
            }
            let lookup = raw! { "from" => collection, "pipeline" => pipeline(&branch), "as" => field };
            separate.push(raw! { "$lookup" => lookup });
        }
    }
    (!separate.is_empty()).then(|| [&separate, &stages[at + 1..]].concat())
}

fn is_cut_short(branch: &[DocBuf]) -> bool {
    let streams = |stage: &DocBuf| is_per_document(stage) || matches!(name(stage), "$sort" | "$skip");
    // mongod wouldn't check that a separated branch is legal in a `$facet`, so only stages known to be legal
    // pass.
    let is_allowed =
        |stage: &DocBuf| streams(stage) || page(stage).is_some() || is_grouping(stage) || is_lookup(stage);
    let cuts = |stage: &DocBuf| name(stage) == "$limit" || split_group(stage, Order::Any, false).is_some();
    let searches =
        |stage: &DocBuf| stage::mentions(stage.doc(), &|text| matches!(text, b"$text" | b"$documents"));
    branch.iter().all(|stage| is_allowed(stage) && !searches(stage))
        && branch.iter().find(|stage| !streams(stage)).is_some_and(cuts)
}

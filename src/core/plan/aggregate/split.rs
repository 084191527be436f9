//! Cuts a pipeline in three: what each shard runs, how the proxy merges that, and the rest.

use super::fields::trimming;
use super::group::{Order, split_group};
use super::hidden::{carrying, keep_metadata};
use super::stage::{
    filter, is_grouping, is_per_document, is_reshaping, limit, mentions, name, operand, page, spec,
};
use crate::core::plan::find::directions;
use crate::core::plan::{MergeSpec, SORT_KEY, WireVersion};
use crate::core::wire::{Doc, DocBuf, Encode, Value, ValueBuf};

const WIRE_VERSION_8_0: i32 = 25;

pub struct Split {
    pub on_shards: Vec<DocBuf>,
    pub merge: MergeSpec,
    /// The stages that one shard runs on the merged documents.
    pub rest: Vec<DocBuf>,
}

impl Split {
    /// Splits a pipeline whose documents are on several shards. They scan the hinted `index` if there is one.
    pub fn of(stages: &[DocBuf], index: Option<ValueBuf>) -> Split {
        let near = usize::from(stages.first().is_some_and(|first| name(first) == "$geoNear"));
        let end = near + stages[near..].iter().take_while(|stage| is_per_document(stage)).count();
        let Some(next) = stages.get(end) else { return Split::unsorted(stages, near, end, index) };
        let (order, at) = match name(next) {
            "$sort" => (Order::By(spec(next)), end + 1),
            _ if near == 1 || index.is_some() => (Order::Other, end),
            _ => (Order::Any, end),
        };
        if let Some((partial, merge)) = stages.get(at).and_then(|group| split_group(group, order)) {
            let (on_shards, rest) =
                ([&stages[..at], &[partial]].concat(), [&merge, &stages[at + 1..]].concat());
            return Split { on_shards, merge: MergeSpec::default(), rest };
        }
        match (name(next), spec(next).int("size")) {
            // Each shard's random values are drawn so that the highest of all make a fair sample.
            ("$sample", Some(size @ 0..)) => {
                let merge =
                    MergeSpec { descending: vec![true], limit: Some(size as u64), ..MergeSpec::default() };
                Split::streaming(stages, end + 1, merge, Some(key(list![raw! { "$meta" => "randVal" }])))
            }
            ("$sort", _) if gives_sort_keys(&stages[..end], spec(next)) => {
                let merge = MergeSpec { descending: directions(Some(spec(next))), ..MergeSpec::default() };
                Split::streaming(stages, end + 1, merge, Some(key(raw! { "$meta" => "sortKey" })))
            }
            ("$sort", _) => {
                let mut pages = MergeSpec::default();
                stages[end + 1..].iter().take_while(|stage| add_page(&mut pages, stage)).for_each(drop);
                let top = pages.limit.map(|kept| [next.clone(), limit(kept.saturating_add(pages.skip))]);
                let on_shards = stages[..end].iter().cloned().chain(top.into_iter().flatten()).collect();
                Split::at(on_shards, MergeSpec::default(), &stages[end..])
            }
            _ => Split::unsorted(stages, near, end, index),
        }
    }

    /// Before 8.0, a sample from mongod's random cursor can't show its random values. A limit in front
    /// makes it scan instead.
    pub fn suit(&mut self, wire_version: WireVersion) {
        if let Some(at) = self.on_shards.iter().position(|stage| name(stage) == "$sample")
            && wire_version() < Some(WIRE_VERSION_8_0)
        {
            self.on_shards.insert(at, limit(i64::MAX as u64));
        }
    }

    /// Makes a split in which the shards send only the fields and the metadata that `rest` needs.
    pub fn at(mut on_shards: Vec<DocBuf>, merge: MergeSpec, rest: &[DocBuf]) -> Split {
        let (saving, rest) = keep_metadata(rest);
        on_shards.extend(saving);
        let keeping_key = |trim| if merge.descending.is_empty() { trim } else { carrying(&trim, SORT_KEY) };
        on_shards.extend(trimming(&rest, None).map(keeping_key));
        Split { on_shards, merge, rest }
    }

    /// Without a `$sort`, only a leading `$geoNear` or a hint gives an order.
    fn unsorted(stages: &[DocBuf], near: usize, end: usize, index: Option<ValueBuf>) -> Split {
        let merge = MergeSpec { descending: vec![false], ..MergeSpec::default() };
        if near == 1 {
            return Split::streaming(
                stages,
                near,
                merge,
                Some(key(list![raw! { "$meta" => "geoNearDistance" }])),
            );
        }
        if index.is_none() {
            return Split::streaming(stages, end, MergeSpec::default(), None);
        }
        let filters = stages.iter().map_while(filter).count();
        Split::streaming(
            stages,
            filters,
            MergeSpec { index, ..merge },
            Some(key(raw! { "$meta" => "indexKey" })),
        )
    }

    /// The shards run `stages[..start]`, and whatever follows that the proxy's merge can keep up with.
    fn streaming(stages: &[DocBuf], start: usize, mut merge: MergeSpec, mut key: Option<DocBuf>) -> Split {
        let (mut on_shards, mut end, is_sorted) = (stages[..start].to_vec(), start, key.is_some());
        for stage in &stages[start..] {
            let can_run = match merge.skip > 0 || merge.limit.is_some() {
                // On a shard, the stage also sees documents that the skip or the limit drops, and must not
                // fail on them.
                true => is_reshaping(stage) && (is_infallible(stage) || (!is_sorted && merge.skip == 0)),
                false => is_per_document(stage),
            };
            if add_page(&mut merge, stage) {
                on_shards.extend(merge.limit.map(|kept| limit(kept.saturating_add(merge.skip))));
            } else if can_run && !(is_sorted && sees_every_field(stage)) {
                on_shards.extend(key.take());
                on_shards.push(if is_sorted { carrying(stage, SORT_KEY) } else { stage.clone() });
            } else {
                break;
            }
            end += 1;
        }
        on_shards.extend(key);
        Split::at(on_shards, merge, &stages[end..])
    }
}

/// Whether the pipeline keeps or drops documents by the order in which it gets them.
pub fn picks_by_order(stages: &[DocBuf]) -> bool {
    let is_pick = |text: &[u8]| matches!(text, b"$first" | b"$last" | b"$firstN" | b"$lastN");
    let ends_order =
        |stage: &DocBuf| is_grouping(stage) || matches!(name(stage), "$sort" | "$sample" | "$geoNear");
    let picks = |stage: &DocBuf| {
        let mut facets =
            stage.doc().doc("$facet").unwrap_or(Doc::EMPTY).values().filter_map(|own| own.as_array());
        page(stage).is_some()
            || (is_grouping(stage) && mentions(stage.doc(), &is_pick))
            || facets.any(|facet| picks_by_order(&Vec::from_iter(facet.docs().map(Doc::to_buf))))
    };
    stages.iter().find(|stage| picks(stage) || ends_order(stage)).is_some_and(picks)
}

fn key(expression: impl Encode) -> DocBuf {
    raw! { "$set" => raw! { SORT_KEY => expression } }
}

/// Folds a `$skip` or a `$limit` into the merge. Gives false for any other stage.
fn add_page(merge: &mut MergeSpec, stage: &DocBuf) -> bool {
    let Some(count) = page(stage) else { return false };
    if name(stage) == "$skip" {
        merge.skip = merge.skip.saturating_add(count);
        merge.limit = merge.limit.map(|kept| kept.saturating_sub(count));
    } else {
        merge.limit = Some(merge.limit.map_or(count, |kept| kept.min(count)));
    }
    true
}

/// mongod gives `{$meta: "sortKey"}` only for a sort by fields that is part of its query, and not
/// when that query takes the fast path for one `_id`.
fn gives_sort_keys(before: &[DocBuf], sort: Doc) -> bool {
    fn may_name_one_id(filter: Doc) -> bool {
        filter.iter().any(|field| match (field.name, field.value.as_doc(), field.value.as_array()) {
            (b"_id", Some(test), _) => {
                !["$gt", "$gte", "$lt", "$lte", "$ne"].iter().any(|name| test.has(name))
            }
            (b"$and" | b"$or" | b"$nor", _, Some(clauses)) => clauses.docs().any(may_name_one_id),
            (name, ..) => name == b"_id",
        })
    }
    !sort.is_empty()
        && sort.iter().all(|field| field.value.is_number() && !field.name.starts_with(b"$"))
        && before.iter().all(|stage| filter(stage).is_some_and(|filter| !may_name_one_id(filter)))
}

fn sees_every_field(stage: &DocBuf) -> bool {
    name(stage) == "$redact" || mentions(stage.doc(), &|text| text == b"$jsonSchema")
}

/// Whether a reshaping stage only keeps, drops and copies fields, and so can't fail on any document.
fn is_infallible(stage: &DocBuf) -> bool {
    fn is_plain(value: Value) -> bool {
        value.as_doc().or(value.as_array()).unwrap_or(Doc::EMPTY).iter().all(|field| {
            matches!(field.name, b"$literal" | b"$meta")
                || (!field.name.starts_with(b"$") && is_plain(field.value))
        })
    }
    !name(stage).starts_with("$replace") && is_plain(operand(stage))
}

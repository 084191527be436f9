//! Cuts a pipeline in three: what each shard runs, how the proxy merges that, and the rest.

use super::accumulators::Order;
use super::fields::trimming;
use super::group::{Combining, Halves, split_group};
use super::hidden::{carrying, keep_metadata};
use super::stage::{
    filter, is_grouping, is_per_document, is_plain_path, is_reshaping, limit, mentions, name, operand, page,
    sees_every_field, sort_value, spec,
};
use super::whole::Whole;
use crate::core::plan::find::directions;
use crate::core::plan::{MergeSpec, SORT_KEY, WireVersion};
use crate::core::wire::{Doc, DocBuf, Element, Encode, List, Value, ValueBuf};

const WIRE_VERSION_8_0: i32 = 25;

pub struct Split {
    pub on_shards: Vec<DocBuf>,
    pub merge: MergeSpec,
    /// What to do first, if the shards give partial groups.
    pub combining: Option<Combining>,
    /// The stages that one shard runs on the merged documents.
    pub rest: Vec<DocBuf>,
    /// Whether a stage has been added that fails on some documents.
    pub may_fail: bool,
}

impl Split {
    /// Splits a pipeline whose documents are on several shards. They scan the hinted `index` if there is one.
    pub fn of(
        stages: &[DocBuf],
        whole: Whole,
        index: Option<ValueBuf>,
        may_fail: bool,
        is_simple: bool,
    ) -> Split {
        let near = usize::from(stages.first().is_some_and(|first| name(first) == "$geoNear"));
        let start = near.max(whole.count);
        let end = start + stages[start..].iter().take_while(|stage| is_per_document(stage)).count();
        let is_ordered = near == 1 || index.is_some() || whole.order.is_some();
        let unsorted = || match &whole.order {
            Some(order) => {
                let merge = MergeSpec { descending: vec![false], ..MergeSpec::default() };
                Split::streaming(stages, start, merge, Some(key(list![order])))
            }
            None => Split::unsorted(stages, near, end, index.clone()),
        };
        let Some(next) = stages.get(end) else { return unsorted() };
        let (order, at) = match name(next) {
            "$sort" => (Order::By(spec(next)), end + 1),
            _ if is_ordered => (Order::Other, end),
            _ => (Order::Any, end),
        };
        if let Some(Halves { partial, combining, later }) =
            stages.get(at).and_then(|group| split_group(group, order, may_fail))
        {
            let (on_shards, rest) =
                ([&stages[..at], &[partial]].concat(), [&later, &stages[at + 1..]].concat());
            return Split {
                on_shards,
                merge: MergeSpec::default(),
                combining: Some(combining),
                rest,
                may_fail,
            };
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
            // The keys are computed before the sort, so that any error comes before the first result.
            ("$sort", _)
                if may_fail
                    && is_simple
                    && top(&stages[end..]).is_empty()
                    && let Some(keys) = sort_values(spec(next)) =>
            {
                let merge = MergeSpec { descending: directions(Some(spec(next))), ..MergeSpec::default() };
                let stages = [&stages[..end], &[key(keys)], &stages[end..]].concat();
                Split { may_fail, ..Split::streaming(&stages, end + 2, merge, None) }
            }
            ("$sort", _) => {
                let on_shards = [&stages[..end], &top(&stages[end..])].concat();
                Split::at(on_shards, MergeSpec::default(), &stages[end..])
            }
            _ => unsorted(),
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
        Split { on_shards, merge, combining: None, rest, may_fail: false }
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
        let (mut on_shards, mut end, is_sorted) =
            (stages[..start].to_vec(), start, !merge.descending.is_empty());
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

/// The skips and limits that `stages` start with, as one, and how many stages they are.
pub fn pages(stages: &[DocBuf]) -> (MergeSpec, usize) {
    let mut pages = MergeSpec::default();
    let count = stages.iter().take_while(|stage| add_page(&mut pages, stage)).count();
    (pages, count)
}

/// If `stages` start with a sort and a limit, the stages that keep all that these can need of a part of their input.
pub fn top(stages: &[DocBuf]) -> Vec<DocBuf> {
    let Some((sort, later)) = stages.split_first().filter(|(first, _)| name(first) == "$sort") else {
        return Vec::new();
    };
    let (pages, _) = pages(later);
    pages.limit.map_or(Vec::new(), |kept| vec![sort.clone(), limit(kept.saturating_add(pages.skip))])
}

/// The values by which a sort orders each document.
fn sort_values(sort: Doc) -> Option<List> {
    let value = |part: Element| {
        let path =
            str::from_utf8(part.name).ok().filter(|path| is_plain_path(path) && part.value.is_number())?;
        Some(sort_value(&format!("${path}")))
    };
    sort.iter().map(value).collect::<Option<List>>().filter(|values| !values.is_empty())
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

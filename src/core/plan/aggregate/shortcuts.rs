//! Plans the steps that spare a pipeline its temporary collections. Each may decline once it sees the documents.

use super::accumulators::Order;
use super::compose::Composer;
use super::flow::{Cut, Flow, Paged, Pairing, Rule};
use super::group::{Combining, Halves, split_group};
use super::hidden::{carrying, map_expressions};
use super::lookup::{Equality, Lookup, has_only, path};
use super::reorder::reordered;
use super::split::{pages, top};
use super::stage::{
    field_path, filter, is_lookup, is_per_document, is_random, is_reshaping, mentions, name, page, root,
    sees_every_field, spec,
};
use crate::core::error::Result;
use crate::core::plan::SORT_KEY;
use crate::core::routing::{Location, Namespace};
use crate::core::wire::{Doc, DocBuf, ValueBuf};

const RESTRICTION: &str = "restrictSearchWithMatch";

/// The flow after a shortcut, and how many stages that has done.
type Taken = (Flow, usize);

impl Composer<'_, '_, '_> {
    /// Does the first of the stages by a shortcut, if there is one.
    pub fn shortcut(&mut self, input: Flow, stages: &[DocBuf]) -> Result<Taken> {
        let first = &stages[0];
        if !self.is_bold {
            return Ok((input, 0));
        }
        if !is_lookup(first) || self.merger_has_all_for(first)? {
            return self.in_pages(input, stages);
        }
        if !self.is_simple() {
            return Ok((input, 0));
        }
        let lookup = Lookup::of(first);
        // A shard runs a limit, a group or any other stage best, but pairing is quicker where that is all there is to do.
        let is_plain = |stage: &DocBuf| is_per_document(stage) || is_lookup(stage) || name(stage) == "$sort";
        let pairs_first = lookup.as_ref().is_none_or(|own| own.stages.iter().all(is_plain));
        for pairs in [pairs_first, !pairs_first] {
            let pairing = match (&lookup, pairs) {
                (Some(lookup), false) => match self.by_key(first, lookup)? {
                    Some(paged) => return Ok((self.paged(input, paged), 1)),
                    None => None,
                },
                (Some(lookup), true) => self.lookup_pairing(first, lookup)?,
                (None, true) => self.graph_pairing(first)?,
                (None, false) => None,
            };
            if let Some(pairing) = pairing {
                self.takes_chance = true;
                return Ok((Flow::Paired(Box::new(input), Box::new(pairing)), 1));
            }
        }
        Ok((input, 0))
    }

    /// Gives a flow of whole groups, or else the stages that are yet to make them so.
    pub fn combined(&mut self, input: Flow, combining: Combining) -> (Flow, Vec<DocBuf>) {
        let Combining { stages, is_by_id, lone } = combining;
        self.takes_chance |= self.may_fail();
        if !(self.may_fail() && self.is_simple() && is_by_id) {
            return (input, stages);
        }
        let paged = Paged { stages, shards: self.planner.shards().clone(), cut: Cut::BetweenGroups { lone } };
        (self.paged(input, paged), Vec::new())
    }

    fn paged(&mut self, input: Flow, paged: Paged) -> Flow {
        // A small input goes to the merging shard instead.
        self.merger();
        self.takes_chance = true;
        Flow::Paged(Box::new(input), Box::new(paged))
    }

    /// Runs stages on each page of the input by itself, up to a partial group or the top of a sort.
    fn in_pages(&mut self, input: Flow, stages: &[DocBuf]) -> Result<Taken> {
        let mut count = 0;
        while let Some(stage) = stages.get(count).filter(|_| self.may_fail())
            && (is_per_document(stage) || (is_lookup(stage) && self.merger_has_all_for(stage)?))
        {
            count += 1;
        }
        let (own, later) = stages.split_at(count);
        let shards = match own.iter().any(is_lookup) {
            true => [self.merger()].into_iter().collect(),
            false => self.planner.shards().clone(),
        };
        let paged = |last: &[DocBuf]| Paged { stages: [own, last].concat(), shards, cut: Cut::Anywhere };
        let halves =
            later.first().filter(|_| self.may_fail()).and_then(|group| split_group(group, Order::Any, true));
        Ok(match halves {
            Some(Halves { partial, combining, later }) => {
                let input = self.paged(input, paged(&[partial]));
                let (flow, rest) = self.combined(input, combining);
                (self.in_one_part(flow, [rest, later].concat()), count + 1)
            }
            None if count == 0 => (input, 0),
            None => (self.paged(input, paged(&top(later))), count),
        })
    }

    /// Sends each document to the shard that owns its matches, which runs the join as it is.
    fn by_key(&mut self, stage: &DocBuf, lookup: &Lookup) -> Result<Option<Paged>> {
        let Some(from) =
            self.sharded(lookup.from)?.filter(|_| self.may_fail() && !self.planner.is_snapshot_read())
        else {
            return Ok(None);
        };
        let sources = lookup.sources_of(&from.pattern);
        let paths: Option<Vec<_>> =
            sources.iter().map(|own| own.first().map(|path| (*path).to_owned())).collect();
        let (Some(paths), shards) = (paths, from.chunks.owners()) else { return Ok(None) };
        let Some(collection) = self.planner.table.collection(from.namespace()).cloned() else {
            return Ok(None);
        };
        Ok(self.runs_in_place(&lookup.stages, from, shards)?.then(|| Paged {
            stages: vec![carrying(stage, SORT_KEY)],
            shards: shards.clone(),
            cut: Cut::ByKey { collection, paths },
        }))
    }

    /// Pairs in the proxy, if all of the join's stages can run once for many input documents.
    fn lookup_pairing(&mut self, stage: &DocBuf, lookup: &Lookup) -> Result<Option<Pairing>> {
        let [equality] = &lookup.equalities[..] else { return Ok(None) };
        let Some(stages) = uncorrelated(spec(stage), lookup, equality).map(reordered) else {
            return Ok(None);
        };
        let (head, tail) = stages.split_at(stages.iter().take_while(|stage| page(stage).is_none()).count());
        let (pages, count) = pages(tail);
        let (tail, is_paged) = (&tail[count..], count > 0);
        let is_sort = |stage: &DocBuf| name(stage) == "$sort";
        let is_possible = head.iter().all(|stage| is_per_document(stage) || is_lookup(stage) || is_sort(stage))
            && tail.iter().all(|stage| is_reshaping(stage) || is_lookup(stage))
            // The stages also see documents that the limit drops.
            && (!is_paged || self.may_fail())
            // mongod gives no sort keys on its fast path for one `_id`.
            && !(equality.foreign == "_id" && head.iter().any(is_sort));
        if !is_possible {
            return Ok(None);
        }
        let (filters, rest) = head.split_at(head.iter().map_while(filter).count());
        let (sort, rest) = rest.split_at(usize::from(rest.first().is_some_and(is_sort)));
        let by = String::from_utf8_lossy(root(equality.foreign.as_bytes()));
        let kept = pages.limit.filter(|_| rest.is_empty()).map(|limit| limit.saturating_add(pages.skip));
        let mut stages =
            [filters, &kept.map_or(Vec::new(), |kept| first_of_each(&by, sort, kept)), sort].concat();
        // A join within a join carries a field of its own.
        let field = (!rest.is_empty() || !tail.is_empty()).then(|| format!("_shardgateJoin{}", self.depth));
        if let Some(field) = &field {
            let is_missing = raw! { "$eq" => list![raw! { "$type" => format!("${by}") }, "missing"] };
            let carried = raw! { "$cond" => list![is_missing, raw! { "$literal" => raw! {} }, raw! { &*by => format!("${by}") }] };
            stages.push(raw! { "$set" => raw! { field => carried } });
            stages.extend(rest.iter().chain(tail).map(|stage| carrying(stage, field)));
        }
        // The search also finds arrays, which `$eq` doesn't match, and on which a later stage might fail.
        if equality.variable.is_some() && !stages.is_empty() && !self.may_fail() {
            let is_array = raw! { "$isArray" => format!("${}", equality.foreign) };
            stages.insert(0, raw! { "$match" => raw! { "$expr" => raw! { "$not" => list![is_array] } } });
        }
        let rule = Rule::Lookup {
            is_expression: equality.variable.is_some(),
            carrier: field,
            skip: pages.skip,
            limit: pages.limit,
        };
        self.pairing(stage, lookup.from, &stages, [&equality.local, &equality.foreign, lookup.output], rule)
    }

    fn graph_pairing(&mut self, stage: &DocBuf) -> Result<Option<Pairing>> {
        let read = || {
            let known = [
                "from",
                "as",
                "startWith",
                "connectFromField",
                "connectToField",
                "maxDepth",
                "depthField",
                RESTRICTION,
            ];
            let spec =
                Some(spec(stage)).filter(|spec| name(stage) == "$graphLookup" && has_only(*spec, &known))?;
            let depth_max =
                if spec.has("maxDepth") { u64::try_from(spec.int("maxDepth")?).ok()? } else { u64::MAX };
            let depth_field =
                if spec.has("depthField") { Some(path(spec, "depthField")?.to_owned()) } else { None };
            let restriction =
                if spec.has(RESTRICTION) { Some(raw! { "$match" => spec.doc(RESTRICTION)? }) } else { None };
            let rule =
                Rule::Graph { next: path(spec, "connectFromField")?.to_owned(), depth_max, depth_field };
            let paths =
                [field_path(spec.get("startWith")?)?, path(spec, "connectToField")?, path(spec, "as")?];
            Some((spec.str("from")?, restriction, paths, rule))
        };
        let Some((from, restriction, paths, rule)) = read() else { return Ok(None) };
        self.pairing(stage, from, restriction.as_slice(), paths, rule)
    }

    fn pairing(
        &mut self,
        stage: &DocBuf,
        from: &str,
        stages: &[DocBuf],
        paths: [&str; 3],
        rule: Rule,
    ) -> Result<Option<Pairing>> {
        let from = Namespace::new(self.planner.command.database, from);
        let is_unfit = |stage: &DocBuf| {
            is_random(stage.doc())
                || sees_every_field(stage)
                || mentions(stage.doc(), &|text| matches!(text, b"$text" | b"$meta" | b"$where" | b"$near"))
        };
        // The search comes first on the shards, which would be too early for a view.
        if self.planner.table.view(&from).is_some() || stages.iter().any(is_unfit) {
            return Ok(None);
        }
        let collection = match self.planner.locate(&from)? {
            Location::Sharded(collection) => Some(collection.clone()),
            Location::Whole(_) => None,
        };
        let flow = self.nested(|composer| composer.flow(&from, stages, Doc::EMPTY))?;
        let [local, foreign, output] = paths.map(str::to_owned);
        Ok(Some(Pairing { from: flow, collection, local, foreign, output, rule, stage: stage.clone() }))
    }
}

/// A join's stages with its equality made true, if nothing else in them depends on the input document.
fn uncorrelated(spec: Doc, lookup: &Lookup, equality: &Equality) -> Option<Vec<DocBuf>> {
    let variables = spec.get("let").map_or(Some(Doc::EMPTY), |given| given.as_doc())?;
    let is_name = |name: &[u8]| {
        name.first().is_some_and(u8::is_ascii_lowercase)
            && name.iter().all(|own| own.is_ascii_alphanumeric() || *own == b'_')
    };
    let uses = std::cell::Cell::new(0);
    for stage in &lookup.stages {
        mentions(stage.doc(), &|text| {
            uses.set(
                uses.get()
                    + usize::from(text.strip_prefix(b"$$").is_some_and(|used| variables.has(root(used)))),
            );
            false
        });
    }
    let is_plain = variables.iter().all(|own| is_name(own.name) && field_path(own.value).is_some());
    if !is_plain || uses.get() != usize::from(equality.variable.is_some()) {
        return None;
    }
    let itself = ValueBuf::new(format!("${}", equality.foreign));
    let made_true = |stage: &DocBuf| {
        map_expressions(stage, &|value| {
            (value.as_str()? == equality.variable.as_deref()?).then(|| itself.clone())
        })
    };
    Some(lookup.stages.iter().map(made_true).collect())
}

/// Stages that keep only the first `count` documents for each value of the field `by`.
fn first_of_each(by: &str, sort: &[DocBuf], count: u64) -> Vec<DocBuf> {
    let count = count.clamp(1, i32::MAX as u64) as i64;
    let firsts = match sort.first().map(spec) {
        // Where a path passes through an array, `$topN` orders unlike `$sort`.
        Some(sort) if sort.iter().any(|part| part.name.contains(&b'.')) => return Vec::new(),
        Some(sort) => raw! { "$topN" => raw! { "n" => count, "sortBy" => sort, "output" => "$$ROOT" } },
        None => raw! { "$firstN" => raw! { "n" => count, "input" => "$$ROOT" } },
    };
    vec![
        raw! { "$group" => raw! { "_id" => format!("${by}"), "firsts" => firsts } },
        raw! { "$unwind" => "$firsts" },
        raw! { "$replaceWith" => "$firsts" },
    ]
}

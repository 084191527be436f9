//! Joins in the proxy: it fetches the matches of a page of documents at once, and pairs them by equal values.
//!
//! It declines wherever mongod's answer depends on more than which values are equal.

use std::collections::{BTreeMap, BTreeSet};

use super::values::{BYTES_MAX, ELEMENT_BYTES, Values};
use super::{Filters, Run, WHOLE_BATCH};
use crate::core::error::{Error, Result};
use crate::core::key::compare;
use crate::core::plan::{Pairing, Rule};
use crate::core::routing::ShardId;
use crate::core::wire::{DOCUMENT_BYTES_MAX, Doc, DocBuf, Encode, List, Value, ValueBuf};
use crate::server::cursor::{Shelf, Stream};

const FIRST_PAGE: usize = 1000;
/// The most bytes of matches for one page. A page that has more is halved.
const MATCHES_BYTES_MAX: usize = 16 * 1024 * 1024;

/// The filter for some values, which each shard gets with its own values only.
pub struct Search<'a> {
    path: &'a str,
    all: List,
    by_owner: Option<BTreeMap<ShardId, List>>,
}

impl Search<'_> {
    /// `None` if the shard can have no match, unless it `is_needed`.
    pub fn on(&self, shard: ShardId, is_needed: bool) -> Option<DocBuf> {
        let none = List::new();
        let own = self.by_owner.as_ref().map_or(Some(&self.all), |dealt| dealt.get(&shard));
        let values = own.filter(|own| !own.is_empty()).or(is_needed.then_some(&none))?;
        Some(raw! { self.path => raw! { "$in" => values } })
    }
}

struct Pairer<'a, 'r> {
    run: &'a mut Run<'r>,
    pairing: &'a Pairing,
    output: Shelf,
    /// The matches of the present page, and their size.
    matches: Vec<DocBuf>,
    bytes: usize,
}

/// Finds the matches that have a value.
struct Index<'a>(Vec<(Value<'a>, usize)>);

pub async fn run(run: &mut Run<'_>, mut input: Stream, pairing: &Pairing) -> Result<Stream> {
    let (mut size, mut is_first) = (FIRST_PAGE, true);
    let mut pairer = Pairer { output: run.shelf(), run, pairing, matches: Vec::new(), bytes: 0 };
    loop {
        let (batch, is_last) = input.next(pairer.run.caller, None).await?;
        let batch = batch.into_doc();
        let rows = Vec::from_iter(batch.doc().docs());
        let mut rest = &rows[..];
        // A shard must check the join's stages, even without input.
        while std::mem::take(&mut is_first) || !rest.is_empty() {
            let page = &rest[..size.min(rest.len())];
            if pairer.join(page).await? {
                rest = &rest[page.len()..];
                size = if pairer.bytes < MATCHES_BYTES_MAX / 4 { size.saturating_mul(2) } else { size };
            } else if page.len() > 1 {
                size = page.len() / 2;
            } else {
                return Err(Error::declined());
            }
        }
        if is_last {
            break;
        }
    }
    pairer.output.operation_time = pairer.output.operation_time.max(input.operation_time);
    input.kill().await;
    Ok(Stream::from_shelf(pairer.output))
}

impl Pairer<'_, '_> {
    /// Gives false if the page is too large.
    async fn join(&mut self, page: &[Doc<'_>]) -> Result<bool> {
        let pairing = self.pairing;
        let locals =
            page.iter().map(|row| self.searching(*row, &pairing.local)).collect::<Result<Vec<_>>>()?;
        // `startWith` is an expression, of whose value mongod unwraps only the outer array.
        if matches!(pairing.rule, Rule::Graph { .. }) && locals.iter().any(|own| own.is_in_arrays) {
            return Err(Error::declined());
        }
        let wanted = BTreeSet::from_iter(locals.iter().flat_map(Values::searched).map(Value::to_buf));
        (self.matches, self.bytes) = (Vec::new(), 0);
        let is_fetched = match &pairing.rule {
            Rule::Lookup { .. } => self.fetch(&wanted).await?,
            Rule::Graph { next, depth_max, .. } => self.fetch_levels(wanted, next, *depth_max).await?,
        };
        if !is_fetched {
            return Ok(false);
        }
        let matches = std::mem::take(&mut self.matches);
        let foreigns = Vec::from_iter(matches.iter().map(|own| self.foreign(own.doc())));
        let nexts = match &pairing.rule {
            Rule::Graph { next, .. } => {
                matches.iter().map(|own| self.searching(own.doc(), next)).collect::<Result<_>>()?
            }
            Rule::Lookup { .. } => Vec::new(),
        };
        let searches = |test: fn(&Values) -> bool| locals.iter().any(test) || nexts.iter().any(test);
        if (searches(|own| own.is_vague) && foreigns.iter().any(Values::may_be_null))
            || (searches(|own| own.may_be_null()) && foreigns.iter().any(|own| own.is_vague))
        {
            return Err(Error::declined());
        }
        let index = Index::of(&foreigns);
        for (row, local) in page.iter().zip(&locals) {
            let joined = match &pairing.rule {
                Rule::Lookup { carrier, skip, limit, .. } => {
                    let found = index.find(&local.all).into_iter().skip(*skip as usize);
                    let found =
                        found.take(limit.map_or(usize::MAX, |limit| limit as usize)).map(|at| &matches[at]);
                    match carrier {
                        Some(field) => found.map(|own| own.doc().without(&[field]).finish()).collect(),
                        None => found.collect(),
                    }
                }
                Rule::Graph { depth_max, depth_field, .. } => {
                    let marked = |(at, depth): (usize, u64)| match depth_field {
                        Some(field) => with_path(matches[at].doc(), field, &(depth as i64)),
                        None => Ok(matches[at].clone()),
                    };
                    index
                        .reach(local, &nexts, *depth_max)
                        .into_iter()
                        .map(marked)
                        .collect::<Result<List>>()?
                }
            };
            self.output.push(with_path(*row, &pairing.output, &joined)?).await?;
        }
        Ok(true)
    }

    /// The values for which a document searches.
    fn searching<'d>(&self, document: Doc<'d>, path: &str) -> Result<Values<'d>> {
        let mut values = Values::at(document, path);
        let is_expression = matches!(self.pairing.rule, Rule::Lookup { is_expression: true, .. });
        // Only a plain `$lookup` takes null and a missing field for the same.
        values.is_vague |=
            values.may_be_null() && !matches!(self.pairing.rule, Rule::Lookup { is_expression: false, .. });
        if values.is_odd || (is_expression && values.is_in_array) {
            Err(Error::declined())
        } else {
            Ok(values)
        }
    }

    /// The values under which a match is found.
    fn foreign<'d>(&self, document: Doc<'d>) -> Values<'d> {
        let Rule::Lookup { is_expression, carrier, .. } = &self.pairing.rule else {
            return Values::at(document, &self.pairing.foreign);
        };
        let original = carrier.as_ref().map_or(Some(document), |field| document.doc(field));
        let values = Values::at(original.unwrap_or(Doc::EMPTY), &self.pairing.foreign);
        if *is_expression && values.is_in_array { Values::default() } else { values }
    }

    /// Adds the documents that have one of the values to the matches. Gives false if either are too many.
    async fn fetch(&mut self, values: &BTreeSet<ValueBuf>) -> Result<bool> {
        let Pairing { from, collection, foreign, .. } = self.pairing;
        if values.iter().map(|own| own.value().bytes.len() + ELEMENT_BYTES).sum::<usize>() > BYTES_MAX {
            return Ok(false);
        }
        // A key is never an array, and that value would send the search to every shard.
        let keys = values.iter().map(ValueBuf::value).filter(|value| value.as_array().is_none());
        let by_owner = collection.as_ref().and_then(|own| own.values_by_owner(foreign, keys, true));
        let search = Search { path: foreign, all: values.iter().collect(), by_owner };
        let mut stream =
            self.run.open(from, Filters { first: Some(&search), last: None }, WHOLE_BATCH).await?;
        loop {
            let (batch, is_last) = stream.next(self.run.caller, None).await?;
            self.bytes += batch.size();
            let batch = batch.into_doc();
            self.matches.extend(batch.doc().docs().map(|own| batch.share(own)));
            if is_last || self.bytes > MATCHES_BYTES_MAX {
                self.output.operation_time = self.output.operation_time.max(stream.operation_time);
                stream.kill().await;
                return Ok(self.bytes <= MATCHES_BYTES_MAX);
            }
        }
    }

    /// Fetches all that a `$graphLookup` can reach from the values, one level at a time.
    async fn fetch_levels(
        &mut self,
        mut level: BTreeSet<ValueBuf>,
        next: &str,
        depth_max: u64,
    ) -> Result<bool> {
        let (mut searched, mut ids) = (BTreeSet::new(), BTreeSet::new());
        for _ in 0..=depth_max {
            let known = self.matches.len();
            if !self.fetch(&level).await? {
                return Ok(false);
            }
            searched.append(&mut level);
            for found in self.matches.split_off(known) {
                if ids.insert(found.doc().get("_id").ok_or_else(Error::declined)?.to_buf()) {
                    let values = self.searching(found.doc(), next)?;
                    level.extend(values.searched().map(Value::to_buf).filter(|own| !searched.contains(own)));
                    drop(values);
                    self.matches.push(found);
                }
            }
            if level.is_empty() {
                break;
            }
        }
        Ok(true)
    }
}

impl<'a> Index<'a> {
    fn of(foreigns: &[Values<'a>]) -> Self {
        let entries =
            foreigns.iter().enumerate().flat_map(|(at, own)| own.all.iter().map(move |value| (*value, at)));
        let mut entries = Vec::from_iter(entries);
        entries.sort_by(|a, b| compare(a.0, b.0));
        Index(entries)
    }

    /// The positions of the matches that have any of the values, in order.
    fn find(&self, values: &[Value]) -> Vec<usize> {
        let mut found = Vec::new();
        for value in values {
            let from = &self.0[self.0.partition_point(|(own, _)| compare(*own, *value).is_lt())..];
            found.extend(from.iter().take_while(|(own, _)| compare(*own, *value).is_eq()).map(|(_, at)| *at));
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The matches that can be reached from `start`, each with its least depth.
    fn reach(&self, start: &Values, nexts: &[Values], depth_max: u64) -> BTreeMap<usize, u64> {
        let (mut reached, mut level) = (BTreeMap::new(), self.find(&start.all));
        for depth in 0..=depth_max {
            level.retain(|at| !reached.contains_key(at));
            if level.is_empty() {
                break;
            }
            reached.extend(level.iter().map(|at| (*at, depth)));
            level = self.find(&Vec::from_iter(level.iter().flat_map(|at| nexts[*at].all.iter().copied())));
        }
        reached
    }
}

/// The document with a value at a dotted path.
fn with_path(document: Doc, path: &str, value: &impl Encode) -> Result<DocBuf> {
    let changed = match path.split_once('.') {
        None => document.with(path, value),
        Some((name, rest)) => {
            let inner =
                document.get(name).map_or(Some(Doc::EMPTY), Value::as_doc).ok_or_else(Error::declined)?;
            document.with(name, with_path(inner, rest, value)?)
        }
    };
    Some(changed).filter(|own| own.bytes().len() <= DOCUMENT_BYTES_MAX).ok_or_else(Error::declined)
}

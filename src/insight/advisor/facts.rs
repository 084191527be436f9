//! All that the advisor knows of a collection.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use crate::cluster::context::Cluster;
use crate::cluster::jobs::{KeyIndex, Listed, Size, indexes};
use crate::cluster::traffic::evidence::{CONCORDANCE_MIN, TREND_VALUES_MIN, Trend, worth};
use crate::cluster::traffic::samples::{Kind, Sample, Traffic, Window, ago};
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern, hash};
use crate::core::routing::{Namespace, Table, is_internal};
use crate::core::wire::{DocBuf, ValueBuf, kind};
use crate::insight::sampling::documents::Source;
use crate::insight::sampling::histogram::{DOCUMENTS_MIN, value_at};

const DOCUMENTS: usize = 3000;
/// About the most sampled operations of each kind that are kept.
const OPERATIONS_MAX: usize = 1500;
const OPERATIONS_MIN: f64 = 100.0;
const END_DOCUMENTS: usize = 100;
/// The newest values are the highest `1 / NEWEST_PART` of all.
const NEWEST_PART: usize = 5;

pub struct Facts {
    pub namespace: Namespace,
    pub present: Option<KeyPattern>,
    pub size: Size,
    pub indexes: Vec<DocBuf>,
    /// Whether its queries compare strings as bytes, unless they say otherwise.
    pub is_simple: bool,
    pub documents: Vec<DocBuf>,
    pub operations: Vec<Operation>,
    /// Documents in the order of their inserts, each with a number that rises in that order.
    history: Vec<(i64, DocBuf)>,
}

pub struct Operation {
    pub sample: Sample,
    /// The document that the operation named by its `_id`, if it was found.
    pub document: Option<DocBuf>,
}

impl Facts {
    pub async fn gather(
        cluster: &Cluster,
        table: &Table,
        namespace: &Namespace,
        span: Duration,
    ) -> Result<Facts> {
        let backend = cluster.backend(table.primary(namespace.database()))?;
        let listed = Listed::read(&backend, namespace).await?;
        let listed = listed
            .ok_or_else(|| Error::new(Code::NAMESPACE_NOT_FOUND, format!("{namespace} does not exist")))?;
        if let Some(what) =
            listed.immovability().or(is_internal(namespace.database()).then_some("in an internal database"))
        {
            return Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!("{namespace} can't be sharded: it is {what}"),
            ));
        }
        let source = Source::new(cluster, table, namespace).await?;
        let documents = source.sample(source.affordable(DOCUMENTS), None).await?;
        if documents.is_empty() {
            let cure = "load some typical documents, and run the application through a proxy";
            return Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!("{namespace} is empty, so there is nothing to judge by; {cure}"),
            ));
        }
        cluster.sampler.store(&cluster.catalog, &cluster.table()).await?;
        let collection = table.collection(namespace).filter(|own| !own.record.unsplittable);
        let (window, since) = (Window { most: span, ..Window::USUAL }, ago(span));
        let mut traffic =
            Traffic::read(&cluster.catalog, namespace, collection.map(|own| &**own), window).await?;
        traffic.samples.retain(|sample| sample.at >= since);
        let operations = with_documents(&source, thinned(traffic.samples)).await?;
        Ok(Facts {
            namespace: namespace.clone(),
            present: collection.map(|own| own.pattern.clone()),
            size: source.size(),
            indexes: indexes(&backend, namespace).await?,
            is_simple: !listed.options().has("collation"),
            history: history(source.ends(source.affordable(END_DOCUMENTS)).await?, &operations),
            documents,
            operations,
        })
    }

    pub fn trend_of(&self, path: &str) -> Trend {
        let values =
            self.history.iter().map(|(time, document)| (*time, Key::of(value_at(document.doc(), path))));
        match Trend::of(&Vec::from_iter(values)) {
            Trend::None | Trend::Unknown if self.refers_to_newest(path) => Trend::Rises,
            trend => trend,
        }
    }

    /// Whether nearly all inserts have one of the newest ObjectIds at a path. Among themselves those needn't rise.
    fn refers_to_newest(&self, path: &str) -> bool {
        let id = |document: &DocBuf| {
            Some(value_at(document.doc(), path)).filter(|id| id.kind == kind::OBJECT_ID).map(Key::of)
        };
        let inserts = self.operations.iter().filter(|own| own.sample.kind == Kind::Insert);
        let new = Vec::from_iter(inserts.filter_map(|own| id(own.document.as_ref()?)));
        let all = Vec::from_iter(BTreeSet::from_iter(self.documents.iter().filter_map(id)));
        let newest = all.get(all.len() - all.len().div_ceil(NEWEST_PART));
        let among_newest = new.iter().filter(|own| Some(*own) >= newest).count();
        all.len() >= TREND_VALUES_MIN
            && new.len() >= TREND_VALUES_MIN
            && among_newest as f64 >= CONCORDANCE_MIN * new.len() as f64
    }

    pub fn has_index_for(&self, pattern: &KeyPattern) -> bool {
        KeyIndex::among(&self.indexes, &self.namespace, pattern).is_some()
    }

    pub fn doubts(&self) -> Vec<String> {
        let seen = |is_read| {
            worth(
                self.operations
                    .iter()
                    .map(|own| &own.sample)
                    .filter(|sample| (sample.kind == Kind::Read) == is_read),
            )
        };
        let mut doubts = Vec::new();
        if self.documents.len() < DOCUMENTS_MIN {
            doubts.push(format!(
                "Only {} documents were sampled; later ones may have other values.",
                self.documents.len()
            ));
        }
        for (what, seen) in [("reads", seen(true)), ("writes", seen(false))]
            .into_iter()
            .filter(|(_, seen)| *seen < OPERATIONS_MIN)
        {
            let count = if seen == 0.0 { "No".to_owned() } else { format!("Only about {seen:.0}") };
            doubts.push(format!("{count} {what} were sampled; if the application has more, run it through a proxy and ask again."));
        }
        if !Trend::can_show_in(&self.history) {
            doubts.push("Too few inserts were seen to tell whether a key rises.".to_owned());
        }
        doubts
    }
}

/// Thins the samples to about `OPERATIONS_MAX` of each kind. A transaction's writes are kept or dropped
/// together.
fn thinned(samples: Vec<Sample>) -> Vec<Sample> {
    let steps = Kind::ALL
        .map(|kind| samples.iter().filter(|sample| sample.kind == kind).count().div_ceil(OPERATIONS_MAX));
    let (mut counts, widest) =
        ([0; Kind::ALL.len()], steps[Kind::Insert as usize].max(steps[Kind::Change as usize]));
    let thin = |sample: Sample| {
        let kind = sample.kind as usize;
        counts[kind] += 1;
        let (number, step) =
            sample.transaction.map_or((counts[kind], steps[kind]), |id| (id as usize, widest));
        number.is_multiple_of(step).then(|| Sample { weight: sample.weight * step as f64, ..sample })
    };
    samples.into_iter().filter_map(thin).collect()
}

async fn with_documents(source: &Source<'_>, samples: Vec<Sample>) -> Result<Vec<Operation>> {
    let ids: BTreeSet<ValueBuf> = samples.iter().filter_map(|sample| sample.id.clone()).collect();
    let step = ids.len().div_ceil(source.affordable(ids.len()).max(1)).max(1);
    let found = source.with_ids(&Vec::from_iter(ids.into_iter().step_by(step))).await?;
    let found: HashMap<_, _> =
        found.iter().filter_map(|document| Some((hash(document.doc().get("_id")?), document))).collect();
    let document = |sample: &Sample| found.get(&hash(sample.id.as_ref()?.value())).copied().cloned();
    Ok(samples.into_iter().map(|sample| Operation { document: document(&sample), sample }).collect())
}

/// The oldest documents, and then those of the inserts that were seen, or else the newest.
fn history([oldest, newest]: [Vec<DocBuf>; 2], operations: &[Operation]) -> Vec<(i64, DocBuf)> {
    let inserts = operations.iter().filter(|operation| operation.sample.kind == Kind::Insert);
    let inserted =
        |operation: &Operation| Some((operation.sample.at.timestamp_millis(), operation.document.clone()?));
    let inserts: Vec<_> = inserts.filter_map(inserted).collect();
    match Trend::can_show_in(&inserts) {
        true => (0..).zip(oldest).chain(inserts).collect(),
        false => (0..).zip(oldest.into_iter().chain(newest)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inserts_that_can_show_no_trend_make_no_history() {
        let length = |batches: usize| {
            let insert = |turn| Operation {
                sample: Sample::of_key(Kind::Insert, 0, turn / 50),
                document: Some(raw! {}),
            };
            history(Default::default(), &Vec::from_iter((0..batches * 50).map(insert))).len()
        };
        assert_eq!([1, 2, 3].map(length), [0, 0, 150]);
    }
}

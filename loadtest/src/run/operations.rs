//! Sends each kind of operation, and checks its reply.

use std::collections::HashMap;

use anyhow::{Context, anyhow, ensure};
use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use rand::Rng;
use rand::rngs::SmallRng;

use super::ledger::Ledger;
use super::workload::{COUNTER, Kind, Operation, Workload};

pub struct Operations {
    pub workload: Workload,
    pub ledger: Ledger,
    collection: Collection<Document>,
    /// For each operation: what the loaded documents alone would answer, by the values of its `by`.
    /// That is the best sort values of a top, or the count of a group.
    known: Vec<HashMap<Vec<i64>, Vec<i64>>>,
}

pub enum Failure {
    /// Counted, and the run goes on.
    Refused(mongodb::error::Error),
    /// Ends the run.
    Wrong(anyhow::Error),
}

impl From<mongodb::error::Error> for Failure {
    fn from(error: mongodb::error::Error) -> Self {
        Failure::Refused(error)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Failure::Wrong(error)
    }
}

impl Operations {
    pub fn new(workload: Workload, loaded: i64, collection: Collection<Document>) -> Self {
        let known = workload.operations.iter().map(|operation| know(&workload, operation, loaded)).collect();
        Operations { workload, ledger: Ledger::new(loaded), collection, known }
    }

    pub async fn run(&self, index: usize, turn: u64, random: &mut SmallRng) -> Result<(), Failure> {
        let (operation, ledger) = (&self.workload.operations[index], &self.ledger);
        let id = ledger.existing(|stored| self.workload.keys.pick(random, turn, ledger.loaded, stored));
        let mut filter: Document =
            operation.by.iter().map(|name| (name.clone(), self.workload.value(name, id))).collect();
        match operation.kind {
            Kind::Insert => return self.insert(operation).await,
            Kind::Scan => return self.scan(id, random.random_range(1..=operation.limit)).await,
            Kind::Top => return self.top(index, id, filter).await,
            Kind::Group => return self.group(index).await,
            Kind::Read | Kind::Update | Kind::ReadUpdate => drop(filter.insert("_id", id)),
        }
        if operation.kind != Kind::Update {
            let least = ledger.acknowledged(id);
            let found = self.collection.find_one(filter.clone()).await?;
            let found = ledger.check(
                &self.workload,
                &found.with_context(|| format!("{filter} found nothing"))?,
                |_| least,
            )?;
            (found == id).then_some(()).ok_or_else(|| anyhow!("{filter} found document {found}"))?;
        }
        if operation.kind != Kind::Read {
            ledger.begin_update(id);
            let changed =
                self.collection.update_one(filter, doc! { "$inc": { COUNTER: 1_i64 } }).await?.modified_count;
            (changed == 1)
                .then_some(())
                .ok_or_else(|| anyhow!("an update of document {id} changed {changed}"))?;
            ledger.acknowledge_update(id);
        }
        Ok(())
    }

    async fn insert(&self, operation: &Operation) -> Result<(), Failure> {
        let ids = self.ledger.begin_insert(operation.batch);
        let documents = ids.clone().map(|id| self.workload.document(id));
        let outcome = self.collection.insert_many(documents).ordered(!operation.unordered).await;
        self.ledger.end_insert(ids, outcome.is_ok());
        Ok(outcome.map(drop)?)
    }

    async fn scan(&self, first: i64, limit: u32) -> Result<(), Failure> {
        let ids = self.find(doc! { "_id": { "$gte": first } }, doc! { "_id": 1 }, limit).await?;
        Ok(check_scan(&ids, first, limit, self.ledger.loaded)?)
    }

    async fn top(&self, index: usize, id: i64, filter: Document) -> Result<(), Failure> {
        let (workload, operation) = (&self.workload, &self.workload.operations[index]);
        let (sort, group) =
            (operation.sort.as_deref().unwrap_or_default(), group_of(workload, operation, id));
        let ids = self.find(filter.clone(), doc! { sort: -1 }, operation.limit).await?;
        if let Some(other) = ids.iter().find(|&&other| group_of(workload, operation, other) != group) {
            return Err(anyhow!("{filter} found document {other}").into());
        }
        let rows: Vec<_> = ids.iter().map(|&id| (id, workload.number(sort, id))).collect();
        let best = self.known[index].get(&group).map_or(&[][..], Vec::as_slice);
        Ok(check_top(&rows, best, operation.limit, self.ledger.loaded)
            .with_context(|| format!("the top of {filter}"))?)
    }

    async fn group(&self, index: usize) -> Result<(), Failure> {
        let field = format!("${}", self.workload.operations[index].by[0]);
        let cursor = self
            .collection
            .aggregate([doc! { "$group": { "_id": field, "count": { "$sum": 1_i64 } } }])
            .await?;
        let rows: Vec<Document> = cursor.try_collect().await?;
        let row = |row: &Document| (row.get_i64("_id").unwrap_or(-1), row.get_i64("count").unwrap_or(-1));
        Ok(check_groups(&Vec::from_iter(rows.iter().map(row)), &self.known[index], self.ledger.issued())?)
    }

    async fn find(&self, filter: Document, sort: Document, limit: u32) -> Result<Vec<i64>, Failure> {
        let found: Vec<_> =
            self.collection.find(filter).sort(sort).limit(limit.into()).await?.try_collect().await?;
        let ids = found.iter().map(|document| self.ledger.check(&self.workload, document, |_| 0));
        Ok(ids.collect::<anyhow::Result<_>>()?)
    }

    /// Reads everything, once all operations have ended. Gives the number of acknowledged writes.
    pub async fn verify(&self) -> anyhow::Result<u64> {
        let (mut cursor, mut ids) = (self.collection.find(doc! {}).await?, Vec::new());
        while let Some(document) = cursor.try_next().await? {
            ids.push(self.ledger.check(&self.workload, &document, |id| self.ledger.acknowledged(id))?);
        }
        self.ledger.account(ids)
    }
}

fn group_of(workload: &Workload, operation: &Operation, id: i64) -> Vec<i64> {
    operation.by.iter().map(|name| workload.number(name, id)).collect()
}

fn know(workload: &Workload, operation: &Operation, loaded: i64) -> HashMap<Vec<i64>, Vec<i64>> {
    let mut groups: HashMap<_, Vec<i64>> = HashMap::new();
    for id in (0..loaded).filter(|_| matches!(operation.kind, Kind::Top | Kind::Group)) {
        let value = operation.sort.as_ref().map_or(0, |sort| workload.number(sort, id));
        groups.entry(group_of(workload, operation, id)).or_default().push(value);
    }
    for values in groups.values_mut() {
        values.sort_unstable_by(|a, b| b.cmp(a));
        *values = match operation.kind {
            Kind::Top => values[..values.len().min(operation.limit as usize)].to_vec(),
            _ => vec![values.len() as i64],
        };
    }
    groups
}

/// Beyond the loaded documents there may be gaps, where inserts are under way.
fn check_scan(ids: &[i64], first: i64, limit: u32, loaded: i64) -> anyhow::Result<()> {
    let sure = Vec::from_iter((first..loaded.max(first + 1)).take(limit as usize));
    let is_right = ids.starts_with(&sure) && ids.is_sorted_by(|a, b| a < b) && ids.len() <= limit as usize;
    ensure!(is_right, "a scan of {limit} from document {first} gave {ids:?}");
    Ok(())
}

/// `rows` are `_id`s with their sort values. Newer documents may push loaded ones out, but only from the end.
fn check_top(rows: &[(i64, i64)], best: &[i64], limit: u32, loaded: i64) -> anyhow::Result<()> {
    let old = Vec::from_iter(rows.iter().filter(|(id, _)| *id < loaded).map(|(_, value)| *value));
    let is_whole = best
        .get(old.len())
        .is_none_or(|next| rows.len() == limit as usize && rows[rows.len() - 1].1 >= *next);
    let is_distinct =
        rows.iter().map(|(id, _)| id).collect::<std::collections::HashSet<_>>().len() == rows.len();
    let is_ordered = rows.is_sorted_by(|a, b| a.1 >= b.1) && rows.len() <= limit as usize;
    ensure!(
        best.starts_with(&old) && is_whole && is_distinct && is_ordered,
        "got {rows:?}, but the loaded best are {best:?}"
    );
    Ok(())
}

fn check_groups(
    rows: &[(i64, i64)],
    loaded: &HashMap<Vec<i64>, Vec<i64>>,
    issued: i64,
) -> anyhow::Result<()> {
    let counts: HashMap<i64, i64> = rows.iter().copied().collect();
    let has_loaded = loaded.iter().all(|(value, count)| counts.get(&value[0]) >= Some(&count[0]));
    let total: i64 = counts.values().sum();
    ensure!(
        has_loaded && counts.len() == rows.len() && total <= issued,
        "a group counted {total} of {issued} documents, or misplaced some"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_has_no_gap_or_repeat_among_the_loaded() {
        let passes = |ids: &[i64]| check_scan(ids, 8, 4, 10).is_ok();
        assert!(passes(&[8, 9]) && passes(&[8, 9, 12, 15]));
        assert!(
            !passes(&[8]) && !passes(&[8, 10, 11]) && !passes(&[8, 9, 9]) && !passes(&[8, 9, 10, 11, 12])
        );
    }

    #[test]
    fn a_top_loses_a_loaded_document_only_to_a_better_one() {
        let passes = |rows: &[(i64, i64)]| check_top(rows, &[9, 7, 7], 3, 10).is_ok();
        assert!(passes(&[(1, 9), (2, 7), (3, 7)]) && passes(&[(11, 20), (1, 9), (12, 7)]));
        for wrong in [
            &[(1, 9), (2, 7)][..],
            &[(1, 9), (2, 7), (2, 7)],
            &[(2, 7), (1, 9), (3, 7)],
            &[(1, 9), (2, 7), (11, 3)],
            &[],
        ] {
            assert!(!passes(wrong), "{wrong:?}");
        }
    }

    #[test]
    fn a_group_counts_each_document_once() {
        let loaded = HashMap::from([(vec![0], vec![2]), (vec![1], vec![3])]);
        let passes = |rows: &[(i64, i64)]| check_groups(rows, &loaded, 6).is_ok();
        assert!(passes(&[(1, 3), (0, 2)]) && passes(&[(0, 2), (1, 3), (2, 1)]));
        assert!(
            !passes(&[(0, 2), (1, 2)]) && !passes(&[(0, 4), (1, 3)]) && !passes(&[(0, 2), (1, 3), (1, 3)])
        );
    }
}

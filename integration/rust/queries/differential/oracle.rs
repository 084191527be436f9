//! Asks the plain set whether it could have given the proxy's outcome.

use bson::{Bson, Document, RawDocumentBuf, doc};

use super::arena::undo;
use super::case::{Case, Freedom, Order, Step};
use super::compare::Likeness;
use super::layout::Layout;
use super::side::{Answer, Outcome, Side};
use crate::harness::{decode, only};

pub struct Oracle<'a> {
    pub layout: &'a Layout,
    pub reference: &'a mut Side,
}

impl Oracle<'_> {
    /// Whether two outcomes are the same, but for the order of documents and the choice among ties.
    pub async fn agree(&mut self, case: &Case, got: &Outcome, want: &Outcome) -> bool {
        let likeness = Likeness::default().any_field_order(case.any_field_order);
        let same_changes = (got.changes.iter().zip(&want.changes))
            .all(|(got, want)| likeness.sets(&got.gone, &want.gone) && likeness.sets(&got.new, &want.new));
        if !same_changes || got.answers.len() != want.answers.len() {
            return false;
        }
        // A commit's answer comes after the last step's, and has no documents.
        let steps = case.steps.iter().chain(case.steps.last());
        for ((got, want), step) in got.answers.iter().zip(&want.answers).zip(steps) {
            if !self.same_answer(case, step, got, want).await {
                return false;
            }
        }
        true
    }

    /// Whether the plain set gives this outcome once it is made to choose another document, or another plan.
    /// The case's writes must have been undone.
    pub async fn could_give(&mut self, case: &Case, got: &Outcome, want: &Outcome) -> bool {
        if case.freedom == Freedom::None {
            return self.could_give_without_indexes(case, got).await;
        }
        let mut candidates = self.candidates(case.steps[0].clone()).await;
        let changed = |id: &Bson| got.changes[0].gone.iter().any(|gone| gone["_id"] == *id);
        candidates.sort_by_key(|id| !changed(id));
        let code = |outcome: &Outcome| outcome.answers[0].error.as_ref().map(|(code, _)| *code);
        if case.freedom == Freedom::WhereItFails {
            let only_candidates = got.changes[0].gone.iter().all(|gone| candidates.contains(&gone["_id"]));
            if code(got).is_none() || code(want).is_none() || !only_candidates {
                return false;
            }
        }
        for id in candidates {
            let mut narrowed = case.clone();
            // Outside a transaction, a later step is a retry of the first.
            for step in narrowed.steps.iter_mut().take(if case.is_transaction() { 1 } else { usize::MAX }) {
                let (statement, filter) = step.statement();
                statement.insert(filter, doc! { "$and": [statement.get(filter), { "_id": &id }] });
            }
            let other = self.reference.run(self.layout, &narrowed).await;
            undo(self.reference, self.layout, case, &other).await;
            let failed_alike = case.freedom == Freedom::WhereItFails && code(&other) == code(got);
            if failed_alike || self.agree(case, got, &other).await {
                return true;
            }
        }
        false
    }

    /// A read from an index alone shows a missing field as null, so mongod's own answer depends on its plan.
    async fn could_give_without_indexes(&mut self, case: &Case, got: &Outcome) -> bool {
        let mut scanning = case.clone();
        for step in &mut scanning.steps {
            if matches!(step.name(), "distinct" | "aggregate") && !step.command.contains_key("hint") {
                step.command.insert("hint", doc! { "$natural": 1 });
            }
        }
        let other = self.reference.run(self.layout, &scanning).await;
        undo(self.reference, self.layout, case, &other).await;
        other.answers.iter().all(|answer| answer.error.is_none()) && self.agree(&scanning, got, &other).await
    }

    async fn same_answer(&mut self, case: &Case, step: &Step, got: &Answer, want: &Answer) -> bool {
        let default = self.layout.table(step.collection()).collation.as_ref();
        let collation = step.command.get_document("collation").ok().or(default);
        let likeness = Likeness::under(collation).any_field_order(case.any_field_order);
        if !likeness.documents(&got.summary, &want.summary) || got.rows.len() != want.rows.len() {
            return false;
        }
        if likeness.lists(&got.rows, &want.rows) {
            return true;
        }
        match step.order {
            Order::Total => false,
            Order::Any => likeness.subset(&got.rows, &want.rows),
            Order::Subset => {
                let mut whole = step.command.clone();
                whole.get_array_mut("pipeline").unwrap().pop();
                likeness.subset(&got.rows, &self.reference.query(whole).await)
            }
            Order::Ties => {
                let mut skip = step.command.get_i32("skip").unwrap_or(0) as usize;
                let mut rest = &got.rows[..];
                for tie in self.ties(&step.command).await {
                    let skipped = skip.min(tie.len());
                    skip -= skipped;
                    let (from_this, later) = rest.split_at(rest.len().min(tie.len() - skipped));
                    if !likeness.subset(from_this, &tie) {
                        return false;
                    }
                    rest = later;
                }
                rest.is_empty()
            }
        }
    }

    /// All that a find matches, in runs that its sort can't tell apart. Breaking ties by `_id` upwards
    /// and downwards reverses each run and nothing else, which shows where the runs end.
    async fn ties(&mut self, find: &Document) -> Vec<Vec<RawDocumentBuf>> {
        let mut all = find.clone();
        for cut in ["skip", "limit", "batchSize", "singleBatch"] {
            all.remove(cut);
        }
        let Ok(sort) = find.get_document("sort") else { return vec![self.reference.query(all).await] };
        let mut sorted = async |mut find: Document, direction: i32| {
            let mut sort = sort.clone();
            sort.entry("_id".to_owned()).or_insert(direction.into());
            find.insert("sort", sort);
            self.reference.query(find).await
        };
        let documents = sorted(all.clone(), 1).await;
        all.remove("returnKey");
        all.insert("projection", doc! { "_id": 1 });
        let (upwards, downwards) = (sorted(all.clone(), 1).await, sorted(all, -1).await);
        let (mut ties, mut start) = (Vec::new(), 0);
        while start < documents.len() {
            let end = 1 + upwards.iter().position(|id| *id == downwards[start]).unwrap();
            ties.push(documents[start..end].to_vec());
            start = end;
        }
        ties
    }

    /// The `_id`s that a write's one statement may choose from.
    async fn candidates(&mut self, mut step: Step) -> Vec<Bson> {
        let mut find = doc! { "find": step.collection(), "projection": { "_id": 1 } };
        find.extend(only(&step.command, &["let"]));
        let (statement, filter) = step.statement();
        find.extend(only(statement, &["collation", "sort"]));
        find.insert("filter", statement.get(filter));
        let first = self.ties(&find).await.into_iter().next();
        first.into_iter().flatten().map(|document| decode(&document)["_id"].clone()).collect()
    }
}

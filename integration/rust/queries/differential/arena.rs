//! A layout set up on both sides, and the verdict on each case run there.

use std::net::SocketAddr;

use bson::{Bson, Document, doc};

use super::case::{Case, Freedom, show};
use super::commits::Commits;
use super::dice::Dice;
use super::layout::Layout;
use super::limits::{Refusal, has_array_key, has_met_a_copy};
use super::oracle::Oracle;
use super::side::{Changes, Outcome, Side};
use crate::harness::decode;

pub struct Arena<'a> {
    pub layout: Layout,
    pub subject: Side,
    pub reference: Side,
    /// The subject's commits, if it is a proxy.
    pub commits: Option<&'a Commits<'a>>,
}

pub enum Verdict {
    /// With whether the answer was an error, which a generator mustn't cause too often.
    Same {
        failed: bool,
    },
    AtLimit,
    Refused(String),
    Different(String),
}

impl Arena<'_> {
    pub async fn new(layout: Layout, subject: SocketAddr, reference: SocketAddr) -> Self {
        let subject = Side::connect(subject, &layout.database).await;
        let reference = Side::connect(reference, &layout.database).await;
        let mut arena = Self { layout, subject, reference, commits: None };
        tokio::join!(arena.subject.create(&arena.layout), arena.reference.create(&arena.layout));
        for name in arena.names() {
            arena.reload(name).await;
        }
        arena
    }

    pub fn names(&self) -> Vec<&'static str> {
        self.layout.tables.iter().map(|table| table.name).collect()
    }

    /// Loads the sides in different orders, so that nothing passes by leaning on natural order.
    pub async fn reload(&mut self, name: &str) {
        let documents = &self.layout.table(name).documents;
        let mut shuffled = documents.clone();
        Dice::seeded(0).shuffle(&mut shuffled);
        tokio::join!(self.subject.load(name, &shuffled), self.reference.load(name, documents));
    }

    /// Runs a case on both sides. Its writes are undone, unless `may_keep` and they suit later cases.
    pub async fn judge(&mut self, case: &Case, may_keep: bool) -> Verdict {
        let layout = &self.layout;
        let on_subject = async {
            match self.commits {
                Some(commits) => commits.run(&mut self.subject, layout, case).await,
                None => self.subject.run(layout, case).await,
            }
        };
        let (got, want) = tokio::join!(on_subject, self.reference.run(layout, case));
        let mut oracle = Oracle { layout, reference: &mut self.reference };
        let agreed = oracle.agree(case, &got, &want).await;
        let failed = want.answers.iter().any(|answer| answer.error.is_some());
        if agreed && may_keep && !failed && self.keep(case, &got, &want) {
            return Verdict::Same { failed };
        }

        let layout = &self.layout;
        let (placed, _) = tokio::join!(
            undo(&mut self.subject, layout, case, &got),
            undo(&mut self.reference, layout, case, &want)
        );
        let different = |why: &str| {
            Verdict::Different(format!(
                "  {why}\n  proxy:\n{}  plain set:\n{}",
                describe(&got),
                describe(&want)
            ))
        };
        if has_array_key(layout, case, &got) {
            return different("an array was stored as a shard key");
        }
        if !placed {
            return different("a written document can't be reached by its shard key");
        }
        if agreed {
            return Verdict::Same { failed };
        }
        if has_met_a_copy(case, &got) {
            return Verdict::AtLimit;
        }
        match Refusal::find(&got, &want) {
            Some(_) if case.is_transaction() => different("a transaction was refused"),
            Some(_) if !got.changes.iter().all(Changes::is_empty) => different("a refusal wrote something"),
            Some(refusal) if refusal.is_at_a_limit(layout, case, &want) => Verdict::AtLimit,
            Some(refusal) => Verdict::Refused(refusal.reason),
            None if (Oracle { layout, reference: &mut self.reference })
                .could_give(case, &got, &want)
                .await =>
            {
                Verdict::Same { failed }
            }
            None => different("the outcomes differ"),
        }
    }

    /// What differs from the layout on the subject's side, once every case has been undone or kept.
    pub async fn leftovers(&mut self) -> Option<String> {
        for table in &self.layout.tables {
            let changes = self.subject.changes(table).await;
            if !changes.is_empty() {
                return Some(format!(
                    "  the final contents of {} differ\n{}",
                    table.name,
                    list_changes(&changes)
                ));
            }
        }
        None
    }

    /// Lets the data drift, so that a paused move has something to catch up with.
    fn keep(&mut self, case: &Case, got: &Outcome, want: &Outcome) -> bool {
        let ([name], [got], [want]) = (&case.writes[..], &got.changes[..], &want.changes[..]) else {
            return false;
        };
        let encode = |document: &Document| document.to_vec().unwrap();
        let identical = got.new.iter().all(|new| want.new.iter().any(|other| encode(new) == encode(other)));
        let documents = &self.layout.table(name).documents;
        let size = documents.len() + got.new.len() - got.gone.len();
        let copies = case.steps[0].name() == "aggregate";
        // Keeping what a server chose would make a replay go another way.
        let chosen = case.any_field_order || case.freedom == Freedom::WhichDocument;
        if case.near_limit
            || copies
            || chosen
            || !identical
            || got.gone.len() > 3
            || !(10..50).contains(&size)
        {
            return false;
        }
        let stays = |old: &&Document| got.gone.iter().all(|gone| gone["_id"] != old["_id"]);
        let documents = documents.iter().filter(stays).chain(&got.new).cloned().collect();
        self.layout.fill(name, documents);
        true
    }
}

pub async fn undo(side: &mut Side, layout: &Layout, case: &Case, outcome: &Outcome) -> bool {
    let mut placed = true;
    for (name, changes) in case.writes.iter().zip(&outcome.changes) {
        placed &= side.undo(layout.table(name), changes).await;
    }
    placed
}

fn describe(outcome: &Outcome) -> String {
    let mut text = String::new();
    for answer in &outcome.answers {
        let error = answer.error.as_ref().map_or("", |(_, message)| message);
        let reply =
            doc! { "reply": &answer.summary, "documents": Vec::from_iter(answer.rows.iter().map(decode)) };
        text += &format!("    {:.3000} {error}\n", show(&reply.into()));
    }
    outcome.changes.iter().fold(text, |text, changes| text + &list_changes(changes))
}

fn list_changes(Changes { gone, new }: &Changes) -> String {
    let gone: Bson = gone.iter().map(|document| document["_id"].clone()).collect();
    format!("    removed or changed: {}; written: {:.3000}\n", show(&gone), show(&new.into()))
}

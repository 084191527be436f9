//! What clients have asked for and been told, and so what each later read must show.

mod transactions;
mod values;

use std::collections::BTreeMap;
use std::ops::Range;

use super::executor::Time;
use super::model::{Id, Mark, Marks};
use super::world::Violation;

#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    Insert(Id),
    Increment(Id),
    Delete(Id),
    IncrementAll(Range<Id>),
}

#[derive(Default)]
pub struct History {
    /// A write's mark is its index here.
    writes: Vec<Record>,
    /// No `_id` is inserted twice, so each document has one story.
    documents: BTreeMap<Id, Story>,
    /// The marks of each transaction's writes, and whether its client was told that it had aborted.
    transactions: Vec<(Range<Mark>, bool)>,
    claims: Vec<values::Claim>,
}

struct Record {
    write: Write,
    is_acknowledged: bool,
    /// A shard ran some of the write for a proxy whose lease had been revoked there.
    is_late: bool,
    /// A redo has saved this write of a transaction for the operator instead, and has raised the alarm.
    is_excused: bool,
}

#[derive(Default)]
struct Story {
    /// Each write that must show, and since when.
    promised: Vec<(Mark, Time)>,
    inserted: Option<Time>,
    deletes_asked: usize,
    deleted: Option<Time>,
    /// A shard has aborted a prepared transaction that wrote it, without an election.
    is_exposed: bool,
}

impl Write {
    pub fn ids(&self) -> Range<Id> {
        match self {
            Write::Insert(id) | Write::Increment(id) | Write::Delete(id) => *id..id + 1,
            Write::IncrementAll(ids) => ids.clone(),
        }
    }
}

impl History {
    pub fn preload(&mut self, id: Id) -> Mark {
        let mark = self.begin(Write::Insert(id));
        self.acknowledge(mark, 0, 0);
        mark
    }

    pub fn ids_in(&self, ids: Range<Id>) -> Vec<Id> {
        self.documents.range(ids).map(|(id, _)| *id).collect()
    }

    /// Whether a client has asked to insert this document.
    pub fn knows(&self, id: Id) -> bool {
        self.documents.contains_key(&id)
    }

    pub fn begin(&mut self, write: Write) -> Mark {
        match write {
            Write::Insert(id) => assert!(self.documents.insert(id, Story::default()).is_none()),
            Write::Delete(id) => self.story(id).deletes_asked += 1,
            Write::Increment(_) | Write::IncrementAll(_) => {}
        }
        self.writes.push(Record { write, is_acknowledged: false, is_late: false, is_excused: false });
        self.writes.len() - 1
    }

    pub fn ran_late(&mut self, mark: Mark) {
        self.writes[mark].is_late = true;
    }

    /// An update of many documents vouches for those inserted before `as_of`. False if another
    /// attempt was acknowledged before, or the write is excused.
    pub fn acknowledge(&mut self, mark: Mark, as_of: Time, now: Time) -> bool {
        if std::mem::replace(&mut self.writes[mark].is_acknowledged, true) || self.writes[mark].is_excused {
            return false;
        }
        match self.writes[mark].write.clone() {
            Write::Insert(id) => {
                self.story(id).inserted = Some(now);
                self.story(id).promised.push((mark, now));
            }
            Write::Increment(id) => self.story(id).promised.push((mark, now)),
            Write::Delete(id) => drop(self.story(id).deleted.get_or_insert(now)),
            Write::IncrementAll(ids) => {
                let stories = self.documents.range_mut(ids).map(|(_, story)| story);
                let met = stories.filter(|story| story.inserted.is_some_and(|time| time < as_of));
                met.for_each(|story| story.promised.push((mark, now)));
            }
        }
        true
    }

    /// Checks all that a read found among `ids`. It must show each write acknowledged before `as_of`.
    pub fn check(&self, ids: Range<Id>, found: &[(Id, Marks)], as_of: Time) -> Vec<(Violation, String)> {
        let check = |(&id, story)| {
            let mut copies = found.iter().filter(|(other, _)| *other == id).map(|(_, marks)| marks);
            let (violation, detail) = match (copies.next(), copies.next()) {
                (_, Some(_)) => (Violation::DoubledDocument, "came twice".to_owned()),
                (marks, None) => self.check_document(story, marks, as_of)?,
            };
            Some((violation, format!("document {id} {detail}")))
        };
        self.documents.range(ids).filter_map(check).collect()
    }

    fn check_document(
        &self,
        story: &Story,
        marks: Option<&Marks>,
        as_of: Time,
    ) -> Option<(Violation, String)> {
        let is_due = |time: Option<Time>| time.is_some_and(|time| time < as_of);
        let Some(marks) = marks else {
            let is_lost = is_due(story.inserted) && story.deletes_asked == 0;
            return is_lost.then(|| (Violation::MissingWrite, "is missing".to_owned()));
        };
        if is_due(story.deleted) {
            return Some((Violation::MissingWrite, "is there after its delete".to_owned()));
        }
        if let Some((mark, _)) =
            story.promised.iter().find(|(mark, time)| *time < as_of && !marks.contains(mark))
        {
            return Some((Violation::MissingWrite, format!("lacks w{mark}: {marks:?}")));
        }
        let mut repeated =
            (1..marks.len()).filter(|&at| marks[..at].contains(&marks[at])).map(|at| marks[at]);
        let doubled = repeated.find(|&mark| !self.writes[mark].may_double())?;
        Some((Violation::DoubledWrite, format!("has w{doubled} twice: {marks:?}")))
    }

    fn story(&mut self, id: Id) -> &mut Story {
        self.documents.get_mut(&id).expect("clients write only to documents that they have heard of")
    }
}

impl Record {
    /// The one documented exception: such a write can reach a document on its old and its new shard.
    fn may_double(&self) -> bool {
        matches!(self.write, Write::IncrementAll(_)) && self.is_late && !self.is_acknowledged
    }
}

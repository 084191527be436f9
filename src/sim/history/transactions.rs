//! Which writes belong together, and so what each snapshot and the data at the end must show.

use std::ops::Range;

use super::{History, Write};
use crate::sim::model::{Id, Mark, Marks};
use crate::sim::world::Violation;

impl History {
    /// Makes one transaction of the writes with these marks.
    pub fn begin_transaction(&mut self, marks: Range<Mark>) {
        self.transactions.push((marks, false));
    }

    pub fn abort(&mut self, marks: &Range<Mark>) {
        let own = self.transactions.iter_mut().filter(|(own, _)| own == marks);
        own.for_each(|(_, is_aborted)| *is_aborted = true);
    }

    pub fn expose(&mut self, id: Id) {
        self.story(id).is_exposed = true;
    }

    pub fn is_exposed(&self, id: Id) -> bool {
        self.documents[&id].is_exposed
    }

    /// The transactions' writes that only a saved version of the document has. `None` stands for a delete.
    pub fn unapplied(&self, id: Id, saved: Option<&Marks>, stored: Option<&Marks>) -> Vec<Mark> {
        let is_unapplied = |mark: &Mark| match saved {
            Some(saved) => saved.contains(mark) && stored.is_none_or(|stored| !stored.contains(mark)),
            None => self.writes[*mark].write == Write::Delete(id),
        };
        self.transactions.iter().flat_map(|(marks, _)| marks.clone()).filter(is_unapplied).collect()
    }

    pub fn excuse(&mut self, mark: Mark) {
        self.writes[mark].is_excused = true;
    }

    /// Checks all the documents at one moment that a majority has. A transaction that is there in part gives
    /// the violation `partial`.
    pub fn check_transactions(&self, found: &[(Id, Marks)], partial: Violation) -> Vec<(Violation, String)> {
        let check = |(marks, is_aborted): &(Range<Mark>, bool)| {
            let find = |shows| marks.clone().find(|mark| self.shows(*mark, found) == Some(shows));
            let there = find(true)?;
            match find(false) {
                _ if *is_aborted => {
                    Some((Violation::AbortedWrite, format!("w{there} is there after its abort")))
                }
                missing => Some((partial, format!("w{there} is there without w{}", missing?))),
            }
        };
        self.transactions.iter().filter_map(check).collect()
    }

    /// Whether a write has taken effect, if the documents tell. Its client commits only if each write matched.
    fn shows(&self, mark: Mark, found: &[(Id, Marks)]) -> Option<bool> {
        let record = Some(&self.writes[mark]).filter(|record| !record.is_excused)?;
        let id = record.write.ids().start;
        let story = &self.documents[&id];
        match (&record.write, found.iter().find(|(other, _)| *other == id)) {
            (Write::Delete(_), Some(_)) => Some(false),
            (_, Some((_, marks))) => Some(marks.contains(&mark)),
            (Write::Delete(_), None) => {
                (story.inserted == Some(0) && story.deletes_asked == 1).then_some(true)
            }
            (_, None) => (story.deletes_asked == 0).then_some(false),
        }
    }
}

//! What has been written, and so what a reply may hold.

use std::ops::Range;

use anyhow::{Result, ensure};
use bson::Document;
use parking_lot::Mutex;

use super::workload::{COUNTER, Workload};

pub struct Ledger {
    pub loaded: i64,
    state: Mutex<State>,
}

struct State {
    entries: Vec<Entry>,
    /// Every insert below this has ended.
    settled: usize,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    insert: Insert,
    updates_begun: u32,
    updates_acknowledged: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Insert {
    #[default]
    Running,
    Acknowledged,
    /// It failed, and may have been stored.
    Unknown,
}

impl Ledger {
    pub fn new(loaded: i64) -> Ledger {
        let entries = vec![Entry { insert: Insert::Acknowledged, ..Entry::default() }; loaded as usize];
        Ledger { loaded, state: Mutex::new(State { settled: entries.len(), entries }) }
    }

    /// A document that is sure to exist: the one that `pick` chooses among so many, or the last before it.
    pub fn existing(&self, pick: impl FnOnce(i64) -> i64) -> i64 {
        let state = self.state.lock();
        let entries = &state.entries[..=pick(state.settled as i64) as usize];
        entries.iter().rposition(|entry| entry.insert == Insert::Acknowledged).unwrap_or(0) as i64
    }

    /// Those that are stored, and those that may be.
    pub fn issued(&self) -> i64 {
        self.state.lock().entries.len() as i64
    }

    pub fn begin_insert(&self, count: u32) -> Range<i64> {
        let entries = &mut self.state.lock().entries;
        let first = entries.len();
        entries.resize(first + count as usize, Entry::default());
        first as i64..entries.len() as i64
    }

    pub fn end_insert(&self, ids: Range<i64>, is_acknowledged: bool) {
        let State { entries, settled } = &mut *self.state.lock();
        let outcome = if is_acknowledged { Insert::Acknowledged } else { Insert::Unknown };
        entries[ids.start as usize..ids.end as usize].iter_mut().for_each(|entry| entry.insert = outcome);
        *settled += entries[*settled..].iter().take_while(|entry| entry.insert != Insert::Running).count();
    }

    pub fn begin_update(&self, id: i64) {
        self.state.lock().entries[id as usize].updates_begun += 1;
    }

    pub fn acknowledge_update(&self, id: i64) {
        self.state.lock().entries[id as usize].updates_acknowledged += 1;
    }

    /// The updates that a read which starts now must see.
    pub fn acknowledged(&self, id: i64) -> u32 {
        self.state.lock().entries.get(id as usize).map_or(0, |entry| entry.updates_acknowledged)
    }

    /// Gives the `_id` of a document that is as we wrote it, with no more updates than were sent, and at least `least`.
    pub fn check(
        &self,
        workload: &Workload,
        found: &Document,
        least: impl FnOnce(i64) -> u32,
    ) -> Result<i64> {
        let (id, updates) = (found.get_i64("_id").unwrap_or(-1), found.get_i64(COUNTER).unwrap_or(-1));
        let most = self.state.lock().entries.get(id as usize).map(|entry| entry.updates_begun);
        let mut expected = workload.document(id);
        expected.insert(COUNTER, updates);
        ensure!(most.is_some() && *found == expected, "nobody wrote {:.300}", found.to_string());
        let (least, most) = (least(id), most.unwrap_or(0));
        ensure!(
            (least.into()..=most.into()).contains(&updates),
            "document {id} shows {updates} updates, but {least} were acknowledged and {most} sent"
        );
        Ok(id)
    }

    /// For the end: how many acknowledged writes the documents with these `_id`s account for, if all.
    pub fn account(&self, mut found: Vec<i64>) -> Result<u64> {
        found.sort_unstable();
        if let Some(pair) = found.windows(2).find(|pair| pair[0] == pair[1]) {
            anyhow::bail!("document {} is stored twice", pair[0]);
        }
        let state = self.state.lock();
        let mut writes = 0;
        for (id, entry) in (0..).zip(&state.entries).filter(|(_, entry)| entry.insert == Insert::Acknowledged)
        {
            ensure!(found.binary_search(&id).is_ok(), "document {id} was acknowledged, and is missing");
            writes += 1 + u64::from(entry.updates_acknowledged);
        }
        Ok(writes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_doubled_or_altered_write_is_caught_and_an_unknown_one_may_go_either_way() {
        let (ledger, workload) = (Ledger::new(2), Workload::load("ycsb-a").unwrap());
        ledger.begin_update(1);
        ledger.acknowledge_update(1);
        ledger.begin_update(1);
        let passes = |id, field: &str, value: i64| {
            let mut document = workload.document(id);
            document.insert(field, value);
            ledger.check(&workload, &document, |id| ledger.acknowledged(id)).is_ok()
        };
        assert_eq!([0, 1, 2, 3].map(|updates| passes(1, COUNTER, updates)), [false, true, true, false]);
        assert!(!passes(0, "text", 1) && !passes(2, COUNTER, 0));

        let (failed, stored) = (ledger.begin_insert(1), ledger.begin_insert(1));
        ledger.end_insert(stored, true);
        assert_eq!(ledger.existing(|count| count - 1), 1);
        ledger.end_insert(failed, false);
        assert_eq!([ledger.existing(|count| count - 1), ledger.existing(|_| 2)], [3, 1]);
        let outcomes = [vec![0, 1, 3], vec![3, 2, 1, 0], vec![0, 1, 2], vec![0, 1, 1, 3]]
            .map(|ids| ledger.account(ids).ok());
        assert_eq!(outcomes, [Some(4), Some(4), None, None]);
    }
}

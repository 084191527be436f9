//! The global index, as each shard has it. It is sparse, and it doesn't tell an orphan from any other document.

use std::collections::BTreeMap;

use super::{Id, Mark, Marks};

/// A value of the global index. A document keeps it among its marks, so that every copy carries it.
pub type Value = usize;

/// The mark that stands for the value 0. No write has a number so high.
const FIRST_VALUE: Mark = 1 << 30;

pub fn value_of(marks: &Marks) -> Option<Value> {
    marks.iter().find_map(|mark| mark.checked_sub(FIRST_VALUE))
}

/// The document with this value in place of any other.
pub fn with_value(marks: &[Mark], value: Option<Value>) -> Marks {
    let writes = marks.iter().copied().filter(|mark| *mark < FIRST_VALUE);
    writes.chain(value.map(|value| FIRST_VALUE + value)).collect()
}

pub fn holders_of(stored: &BTreeMap<Id, Marks>, value: Value) -> impl Iterator<Item = Id> {
    stored.iter().filter(move |(_, marks)| value_of(marks) == Some(value)).map(|(id, _)| *id)
}

/// The values that some writes put into the index.
pub fn values_in(writes: &BTreeMap<Id, Option<Marks>>) -> impl Iterator<Item = Value> {
    writes.values().flatten().filter_map(value_of)
}

/// Whether the writes would leave two documents with one value.
pub fn has_duplicate(stored: &BTreeMap<Id, Marks>, writes: &BTreeMap<Id, Option<Marks>>) -> bool {
    values_in(writes).any(|value| {
        holders_of(stored, value).any(|id| !writes.contains_key(&id))
            || values_in(writes).filter(|other| *other == value).count() > 1
    })
}

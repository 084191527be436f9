//! The generic fields, which any command may carry, and what becomes of each when a command is rewritten.

/// The field is copied to each command that the proxy derives from the client's.
const DERIVED: u8 = 1;
/// The field belongs to this one request, so a job that runs the command later leaves it out.
const NO_JOB: u8 = 1 << 1;
/// The field is left out of a command that the proxy wraps in an `explain` to have a shard check it.
const NO_TRIAL: u8 = 1 << 2;
/// `currentOp` takes its other fields for a filter, but not this one.
const NO_FILTER: u8 = 1 << 3;
const OF_TRANSACTION: u8 = 1 << 4;
const OF_STABLE_API: u8 = 1 << 5;

const FIELDS: [(&str, u8); 15] = [
    ("$db", DERIVED | NO_JOB | NO_TRIAL | NO_FILTER),
    ("lsid", DERIVED | NO_JOB | NO_TRIAL | NO_FILTER),
    ("txnNumber", DERIVED | NO_JOB | NO_TRIAL | NO_FILTER | OF_TRANSACTION),
    ("autocommit", DERIVED | NO_TRIAL | NO_FILTER | OF_TRANSACTION),
    ("startTransaction", NO_TRIAL | OF_TRANSACTION),
    ("readConcern", NO_JOB | NO_TRIAL | NO_FILTER | OF_TRANSACTION),
    ("writeConcern", NO_JOB | NO_TRIAL | NO_FILTER),
    ("maxTimeMS", NO_JOB | NO_TRIAL | NO_FILTER),
    ("$clusterTime", NO_JOB | NO_TRIAL | NO_FILTER),
    ("$readPreference", NO_JOB | NO_TRIAL | NO_FILTER),
    ("$queryOptions", NO_FILTER),
    ("apiVersion", DERIVED | NO_TRIAL | NO_FILTER | OF_STABLE_API),
    ("apiStrict", DERIVED | NO_TRIAL | NO_FILTER | OF_STABLE_API),
    ("apiDeprecationErrors", DERIVED | NO_TRIAL | NO_FILTER | OF_STABLE_API),
    ("comment", DERIVED | NO_FILTER),
];

pub const ENVELOPE: [&str; count(DERIVED)] = select(DERIVED);
pub const NOT_IN_JOB: [&str; count(NO_JOB)] = select(NO_JOB);
pub const NOT_IN_TRIAL: [&str; count(NO_TRIAL)] = select(NO_TRIAL);
pub const NOT_IN_FILTER: [&str; count(NO_FILTER)] = select(NO_FILTER);
pub const TRANSACTION: [&str; count(OF_TRANSACTION)] = select(OF_TRANSACTION);
pub const STABLE_API: [&str; count(OF_STABLE_API)] = select(OF_STABLE_API);

const fn count(mark: u8) -> usize {
    let (mut found, mut at) = (0, 0);
    while at < FIELDS.len() {
        found += (FIELDS[at].1 & mark != 0) as usize;
        at += 1;
    }
    found
}

const fn select<const N: usize>(mark: u8) -> [&'static str; N] {
    let (mut names, mut found, mut at) = ([""; N], 0, 0);
    while at < FIELDS.len() {
        if FIELDS[at].1 & mark != 0 {
            names[found] = FIELDS[at].0;
            found += 1;
        }
        at += 1;
    }
    names
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_field_is_listed_twice() {
        assert_eq!(BTreeSet::from_iter(FIELDS.map(|(name, _)| name)).len(), FIELDS.len());
    }

    #[test]
    fn a_list_has_exactly_the_marked_fields() {
        assert_eq!(TRANSACTION, ["txnNumber", "autocommit", "startTransaction", "readConcern"]);
    }
}

//! How long writes and moves stood still after a proxy died or was paused.

use std::collections::BTreeMap;

use super::history::{Fault, History, SECOND, Span, Time};
use super::movers::rest_within;

pub const LIMIT: Time = 15 * SECOND;
/// Longer than a hold.
const WRITE_WAIT: Time = 2 * SECOND;
/// Longer than a move, and shorter than it takes to get past a silent proxy. The movers' rests come on top.
const MOVE_GAP: Time = 6 * SECOND;

/// The times from a fault's start until the last of each went on for good.
#[derive(Debug)]
pub struct Stall<'h> {
    pub fault: &'h Fault,
    /// No other fault came into its first 15 s.
    pub is_alone: bool,
    /// Of each kind of write, through the other proxy.
    pub writes: Time,
    /// Of each collection.
    pub moves: Time,
}

pub fn measure(history: &History) -> Vec<Stall<'_>> {
    let stall = |fault: &Fault| {
        let window = Span { start: fault.span.start, end: fault.span.start + LIMIT };
        let elsewhere =
            history.writes.iter().filter(|write| write.via.is_some_and(|via| via != fault.target));
        let writes = elsewhere.map(|write| (write.kind, write.span.start, write.acknowledged_at()));
        // A move is always being asked for.
        let migrations =
            history.migrations.iter().map(|migration| (&migration.namespace, 0, Some(migration.time)));
        let is_alone = history.faults.iter().filter(|other| other.span.overlaps(window)).count() == 1;
        let move_gap = |gap| MOVE_GAP + rest_within(gap);
        (is_alone, slowest(writes, window, |_| WRITE_WAIT), slowest(migrations, window, move_gap))
    };
    let silences = history.faults.iter().filter(|fault| fault.kind.silences_a_proxy());
    silences
        .map(|fault| {
            let (is_alone, writes, moves) = stall(fault);
            Stall { fault, is_alone, writes, moves }
        })
        .collect()
}

/// For the slowest kind, the time from the window's start to the end of the last long wait that
/// reaches into the window. A wait lasts from the first attempt after a success to the next success,
/// so a client's rest doesn't count. `Time::MAX` if no success came after the window.
fn slowest<K: Ord>(
    attempts: impl Iterator<Item = (K, Time, Option<Time>)>,
    window: Span,
    long: impl Fn(Span) -> Time,
) -> Time {
    let mut kinds: BTreeMap<K, Vec<_>> = BTreeMap::new();
    attempts.for_each(|(kind, began, succeeded)| kinds.entry(kind).or_default().push((began, succeeded)));
    let resumed = |mut attempts: Vec<(Time, Option<Time>)>| {
        attempts.sort_unstable();
        let (mut waiting_since, mut last_success, mut resumed) = (None, window.start, window.start);
        for (began, succeeded) in attempts {
            let since = *waiting_since.get_or_insert(began.max(last_success));
            if let Some(time) = succeeded {
                if since <= window.end && time > since + long(Span { start: since, end: time }) {
                    resumed = time;
                }
                (waiting_since, last_success) = (None, last_success.max(time));
            }
        }
        if last_success > window.end { resumed - window.start } else { Time::MAX }
    };
    kinds.into_values().map(resumed).max().unwrap_or(Time::MAX)
}

#[cfg(test)]
mod tests {
    use super::super::history::{FaultKind, Migration, Outcome, Write, WriteKind};
    use super::*;

    /// Proxy 0 dies at second 100.
    fn history(migrations: &[(&str, Time)]) -> History {
        let migration = |&(namespace, second): &(&str, Time)| Migration {
            namespace: namespace.into(),
            time: second * SECOND,
        };
        let span = Span { start: 100 * SECOND, end: 101 * SECOND };
        let faults = vec![Fault { kind: FaultKind::KillProxy, target: 0, span }];
        History { faults, migrations: migrations.iter().map(migration).collect(), ..History::default() }
    }

    #[test]
    fn moves_stall_until_the_last_long_gap_of_the_slowest_collection_ends() {
        let stall = |migrations: &[_]| measure(&history(migrations))[0].moves;
        assert_eq!(stall(&[("a", 99), ("a", 113), ("a", 116), ("a", 140)]), 13 * SECOND);
        assert_eq!(stall(&[("a", 109), ("a", 118)]), 18 * SECOND, "one move doesn't hide a second stall");
        assert_eq!(stall(&[("a", 113), ("a", 116), ("b", 120)]), 20 * SECOND);
        assert_eq!(stall(&[("a", 116), ("b", 101)]), Time::MAX);
        assert_eq!(
            stall(&[("a", 111), ("a", 115), ("a", 123)]),
            11 * SECOND,
            "the movers rest from 120 to 123"
        );
        assert_eq!(stall(&[("a", 111), ("a", 115), ("a", 125)]), 25 * SECOND);
    }

    #[test]
    fn only_acknowledged_writes_through_the_other_proxy_end_a_stall() {
        let write = |via, second, outcome| {
            let span = Span { start: second * SECOND - 1, end: second * SECOND };
            Write { id: 0, kind: WriteKind::Insert, via, span, documents: vec![0], credits: vec![], outcome }
        };
        let mut history = history(&[]);
        history.writes.extend([104, 112, 125].map(|second| write(Some(1), second, Outcome::Acknowledged(1))));
        assert_eq!(measure(&history)[0].writes, 0, "a writer that rests isn't stalled");

        history.writes.clear();
        history.writes.push(write(Some(1), 117, Outcome::Acknowledged(1)));
        for second in 101..120 {
            history.writes.push(write(Some(0), second, Outcome::Acknowledged(1)));
            history.writes.push(write(Some(1), second, Outcome::Failed("refused".into())));
        }
        let stall = &measure(&history)[0];
        assert_eq!((stall.writes, stall.is_alone), (17 * SECOND, true));

        let span = Span { start: 110 * SECOND, end: 111 * SECOND };
        history.faults.push(Fault { kind: FaultKind::StepDown, target: 0, span });
        assert!(!measure(&history)[0].is_alone);
    }
}

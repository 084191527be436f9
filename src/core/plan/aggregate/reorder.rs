//! Moves `$match`, `$sort`, `$skip` and `$limit` forward, to where the shards can run them.

use super::fields::Roots;
use super::stage::{filter, is_grouping, is_lookup, is_reshaping, name, page};
use crate::core::wire::DocBuf;

/// The search is quadratic, and mongod refuses a pipeline longer than this anyway.
const STAGES_MAX: usize = 1000;

pub fn reordered(mut stages: Vec<DocBuf>) -> Vec<DocBuf> {
    for index in 1..stages.len().min(STAGES_MAX) {
        let place = earliest_place(&stages[..index], &stages[index], stages.get(index + 1));
        stages[place..=index].rotate_right(1);
    }
    stages
}

fn earliest_place(before: &[DocBuf], stage: &DocBuf, next: Option<&DocBuf>) -> usize {
    let passing = |passes: &dyn Fn(&DocBuf) -> bool| {
        before.len() - before.iter().rev().take_while(|earlier| passes(earlier)).count()
    };
    let is_one_to_one = |earlier: &DocBuf| is_reshaping(earlier) || is_lookup(earlier);
    match (name(stage), Roots::read_by(stage)) {
        _ if page(stage).is_some() => passing(&is_one_to_one),
        ("$match", Some(roots)) => passing(&|earlier| roots.survive(earlier)),
        // A sort just before a group stays there, since it tells the shards which documents are first and
        // last.
        ("$sort", Some(roots)) if !next.is_some_and(is_grouping) => {
            let place = passing(&|earlier| is_one_to_one(earlier) && roots.survive(earlier));
            if before[..place].iter().all(|earlier| filter(earlier).is_some()) {
                return place;
            }
            // The proxy can't merge a sort at that place, so moving it pays only if it passes a join.
            (place..before.len()).find(|&index| is_lookup(&before[index])).unwrap_or(before.len())
        }
        _ => before.len(),
    }
}

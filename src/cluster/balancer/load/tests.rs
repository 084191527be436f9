//! Runs the decisions to their end, each on a fresh sample of the same load.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::cluster::balancer::policy::Piece;
use crate::core::routing::ShardSet;
use crate::core::routing::fixture::MemoryCatalog;
use crate::core::wire::ValueBuf;

const KEYS: i32 = 9000;

struct World {
    table: std::sync::Arc<Table>,
    ranges: Vec<KeyRange>,
    picture: Picture,
    random: SmallRng,
}

fn key(value: i32) -> Key {
    Key::of(ValueBuf::new(value).value())
}

/// Draws a read. 80% of the reads are aimed at the first tenth of the keys.
fn hot_range(random: &mut SmallRng, _: usize) -> (Kind, i32) {
    let end = if random.random_bool(0.8) { KEYS / 10 } else { KEYS };
    (Kind::Read, random.random_range(0..end))
}

impl World {
    /// Three shards with equal runs of chunks.
    fn new(chunks: i32, seed: u64) -> World {
        let table = MemoryCatalog::new().table;
        let range = |at| KeyRange { min: key(at * KEYS / chunks), max: key((at + 1) * KEYS / chunks) };
        let pieces = (0..chunks).map(|at| Piece::new(ShardId((at * 3 / chunks) as u16), Some(10))).collect();
        let shards = table.shards().iter().map(|shard| (shard.clone(), 0)).collect();
        let picture = Picture {
            limit: 10,
            shards,
            pieces,
            is_evening: false,
            is_defragmenting: false,
            moves_jumbo: false,
        };
        World {
            table,
            ranges: (0..chunks).map(range).collect(),
            picture,
            random: SmallRng::seed_from_u64(seed),
        }
    }

    fn traffic(&mut self, count: usize, draw: impl Fn(&mut SmallRng, usize) -> (Kind, i32)) -> Traffic {
        let sample = |at| {
            let (kind, key) = draw(&mut self.random, at);
            Sample::of_key(kind, key, at * 30_000 / count)
        };
        Traffic { samples: (0..count).map(sample).collect(), seconds: 30.0 }
    }

    fn decide(&mut self, draw: impl Fn(&mut SmallRng, usize) -> (Kind, i32)) -> Option<Decision> {
        let traffic = self.traffic(1500, draw);
        Heat::new(&traffic, &self.ranges)?.decide(&self.picture, &self.table, |key| format!("{key:?}"))
    }

    /// Runs twelve rounds, and returns how many of them moved something.
    fn settle(&mut self, draw: impl Fn(&mut SmallRng, usize) -> (Kind, i32)) -> usize {
        let mut count = 0;
        for _ in 0..12 {
            let Some(Decision::Move { cuts, ranges, from, to, .. }) = self.decide(&draw) else { continue };
            for cut in cuts {
                let at = self.ranges.iter().position(|range| range.contains(&cut)).unwrap();
                assert!(self.ranges[at].min < cut);
                self.ranges.splice(at..=at, self.ranges[at].cut_at(&[cut]));
                self.picture.pieces.insert(at, self.picture.pieces[at].clone());
            }
            for range in ranges {
                let piece =
                    &mut self.picture.pieces[self.ranges.iter().position(|own| *own == range).unwrap()];
                assert_eq!(std::mem::replace(&mut piece.shard, to), from);
            }
            count += 1;
        }
        count
    }

    fn hottest(&mut self) -> f64 {
        let traffic = self.traffic(10_000, hot_range);
        Heat::new(&traffic, &self.ranges).unwrap().by_shard(&self.picture).into_values().fold(0.0, f64::max)
    }
}

#[test]
fn a_hot_range_is_spread_and_then_left_alone() {
    for (seed, chunks) in (0..).zip([3, 3, 3, 30, 30, 450]) {
        let mut world = World::new(chunks, seed);
        let moves = world.settle(hot_range);
        assert!(
            moves <= 5 && world.hottest() < 0.45,
            "{chunks} chunks: {moves} moves left {}",
            world.hottest()
        );
        assert_eq!(world.settle(hot_range), 0);
    }
}

#[test]
fn an_even_or_a_small_load_moves_nothing() {
    let mut world = World::new(3, 1);
    assert_eq!(world.settle(|random, _| (Kind::Read, random.random_range(0..KEYS))), 0);
    let trickle = world.traffic(100, hot_range);
    assert!(Heat::new(&trickle, &world.ranges).is_none());
}

#[test]
fn a_burst_moves_nothing() {
    let even = |random: &mut SmallRng| (Kind::Insert, random.random_range(0..KEYS));
    let over = |random: &mut SmallRng, at| if at < 700 { hot_range(random, at) } else { even(random) };
    let hiding_a_value = |random: &mut SmallRng, at| if at < 1200 { even(random) } else { (Kind::Read, 7) };
    assert_eq!((World::new(3, 1).decide(over), World::new(3, 1).decide(hiding_a_value)), (None, None));
}

#[test]
fn a_hot_value_and_a_rising_key_are_named() {
    let cause = |draw: &dyn Fn(&mut SmallRng, usize) -> (Kind, i32)| match World::new(3, 1).decide(draw) {
        Some(Decision::Futile(cause, _)) => cause,
        other => panic!("{other:?}"),
    };
    let or_any = |random: &mut SmallRng, own| {
        if random.random_bool(0.6) { own } else { (Kind::Read, random.random_range(0..KEYS)) }
    };
    assert_eq!(cause(&|random, _| or_any(random, (Kind::Change, 7))), Cause::HotValue);
    assert_eq!(cause(&|random, at| or_any(random, (Kind::Insert, 7000 + at as i32))), Cause::RisingKey);
    assert_eq!(
        cause(&|random, at| (Kind::Read, 7000 + at as i32 - random.random_range(0..50))),
        Cause::RisingKey
    );
}

#[test]
fn zones_keep_their_ranges() {
    let mut world = World::new(3, 1);
    world.picture.pieces[0].zone = Some("eu".into());
    world.picture.shards[0].0.tags.push("eu".into());
    assert!(matches!(world.decide(hot_range), Some(Decision::Futile(Cause::NoRange, _))));
    world.picture.shards[2].0.tags.push("eu".into());
    assert!(world.settle(hot_range) > 0);
    assert!(world.picture.pieces.iter().all(|piece| piece.zone.is_none() || piece.shard != ShardId(1)));
}

#[test]
fn evening_the_sizes_does_not_undo_it() {
    let mut world = World::new(30, 1);
    world.settle(hot_range);
    // Make the other shards look overfull, so that evening the sizes has something to move.
    world.picture.shards.iter_mut().zip([0, 400, 400]).for_each(|((_, bytes), own)| *bytes = own);
    let mut moves = 0;
    loop {
        let traffic = world.traffic(1500, hot_range);
        world
            .picture
            .pieces
            .iter_mut()
            .for_each(|piece| (piece.is_moving, piece.too_hot_for) = (false, ShardSet::default()));
        Heat::new(&traffic, &world.ranges).unwrap().restrain(&mut world.picture);
        let Some(next) = world.picture.next_move() else { break };
        world.picture.apply(next.piece, next.to);
        moves += 1;
    }
    assert!(moves > 0 && world.settle(hot_range) == 0, "{moves} moves left {}", world.hottest());
}

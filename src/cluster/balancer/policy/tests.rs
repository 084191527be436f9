//! Runs the policy to its end on generated clusters.

use proptest::prelude::*;

use super::super::passes::Limit;
use super::*;

const LIMIT: i64 = 100;

fn picture(shards: u16, pieces: &[(u16, i64)]) -> Picture {
    let pieces: Vec<Piece> =
        pieces.iter().map(|&(shard, bytes)| Piece::new(ShardId(shard % shards), Some(bytes))).collect();
    let shard = |number| {
        let bytes = pieces
            .iter()
            .filter(|piece| piece.shard == ShardId(number))
            .filter_map(|piece| piece.bytes)
            .sum();
        (ShardRecord::new("", String::new(), ShardId(number)), bytes)
    };
    let shards = (0..shards).map(shard).collect();
    Picture { limit: LIMIT, shards, pieces, is_evening: false, is_defragmenting: false, moves_jumbo: false }
}

/// Gives the moves of each round. The passes of one round run side by side.
fn settle(picture: &mut Picture) -> Vec<Vec<Move>> {
    settle_within(picture, Limit { chunks: usize::MAX, bytes: i64::MAX })
}

fn settle_within(picture: &mut Picture, limit: Limit) -> Vec<Vec<Move>> {
    let mut rounds = Vec::new();
    loop {
        picture.is_evening = picture.violation() == Some(Reason::Imbalance);
        let (mut used, mut round) = (ShardSet::default(), Vec::new());
        for pass in picture.passes(&mut ShardSet::default(), limit) {
            let from = picture.pieces[pass[0].piece].shard;
            assert!(pass.len() <= limit.chunks && !used.contains(from));
            for one in &pass {
                assert!(picture.pieces[one.piece].shard == from && from != one.to && !used.contains(one.to));
                picture.apply(one.piece, one.to);
            }
            used.extend(pass.iter().map(|one| one.to).chain([from]));
            round.extend(pass);
        }
        picture.pieces.iter_mut().for_each(|piece| piece.is_moving = false);
        if round.is_empty() {
            return rounds;
        }
        rounds.push(round);
        assert!(rounds.len() < 5000, "the balancer never rests");
    }
}

fn spread(picture: &Picture) -> i64 {
    let bytes = || picture.shards.iter().filter(|(shard, _)| !shard.draining).map(|(_, bytes)| *bytes);
    bytes().max().unwrap() - bytes().min().unwrap()
}

/// Most chunks start on the first shards.
fn pieces() -> impl Strategy<Value = Vec<(u16, i64)>> {
    prop::collection::vec((prop_oneof![Just(0), 0..2u16, 0..8u16], 0..=LIMIT), 1..120)
}

proptest! {
    #[test]
    fn it_evens_a_wide_gap_with_no_needless_move_and_leaves_a_narrow_one(shards in 2..8u16, pieces in pieces()) {
        let mut picture = picture(shards, &pieces);
        let (before, forecast) = (picture.clone(), picture.clone().forecast());
        let moves = settle(&mut picture).concat();
        prop_assert_eq!(picture.violation(), None);
        prop_assert_eq!(moves.is_empty(), spread(&before) < 3 * LIMIT);
        prop_assert_eq!(forecast.is_empty(), moves.is_empty());
        prop_assert!(moves.is_empty() || spread(&picture) <= LIMIT);

        let mut moved: Vec<usize> = moves.iter().map(|one| one.piece).collect();
        moved.sort();
        moved.dedup();
        prop_assert_eq!(moved.len(), moves.len(), "a chunk moved twice");
        let mean = before.shards.iter().map(|(_, bytes)| bytes).sum::<i64>() / i64::from(shards);
        let surplus: i64 = before.shards.iter().map(|(_, bytes)| (bytes - mean).max(0)).sum();
        let bytes: i64 = moved.iter().filter_map(|&piece| picture.pieces[piece].bytes).sum();
        prop_assert!(bytes <= surplus + LIMIT * i64::from(shards) / 2, "{} moved for a surplus of {}", bytes, surplus);
    }

    #[test]
    fn zones_and_draining_are_kept_whatever_is_jumbo(
        shards in 3..8u16,
        pieces in pieces(),
        kinds in prop::collection::vec(0..6u8, 120),
        draining in 2..10u16,
    ) {
        let mut picture = picture(shards, &pieces);
        for (shard, _) in &mut picture.shards {
            shard.tags.push(["even", "odd"][usize::from(shard.number.0 % 2)].to_owned());
            shard.draining = shard.number.0 == draining;
        }
        for (piece, kind) in picture.pieces.iter_mut().zip(kinds) {
            piece.zone = ["even", "odd"].get(usize::from(kind)).map(|zone| zone.to_string());
            piece.is_jumbo = kind == 5;
        }
        let before = picture.clone();
        let moves = settle(&mut picture).concat();
        prop_assert_eq!(picture.violation(), None);
        for piece in &picture.pieces {
            prop_assert!(picture.shards[usize::from(piece.shard.0)].0.takes(piece.zone.as_deref()));
        }
        prop_assert!(moves.iter().all(|one| one.reason != Reason::Imbalance || !before.pieces[one.piece].is_jumbo));
    }

    #[test]
    fn merges_join_only_small_neighbours_on_one_shard(pieces in pieces()) {
        let picture = picture(3, &pieces);
        for run in picture.merges() {
            let run = &picture.pieces[run];
            prop_assert!(run.iter().all(|piece| piece.shard == run[0].shard));
            prop_assert!(run.iter().filter_map(|piece| piece.bytes).sum::<i64>() <= LIMIT / 2);
        }
    }
}

#[test]
fn disjoint_pairs_move_side_by_side() {
    let pieces: Vec<_> = (0..40).map(|index| (index / 20, 50)).collect();
    let rounds = settle_within(&mut picture(4, &pieces), Limit { chunks: 1, bytes: i64::MAX });
    assert!(rounds.concat().len() >= 18 && rounds.len() <= 11, "{rounds:?}");
    assert_eq!(settle(&mut picture(4, &pieces)).len(), 1);
}

fn runs(picture: &Picture) -> usize {
    picture.pieces.chunk_by(|a, b| a.shard == b.shard).count()
}

#[test]
fn a_first_spread_and_a_drain_are_one_pass_and_a_new_shard_one_for_each_donor() {
    let mut picture = picture(3, &[(0, 50); 120]);
    assert_eq!((settle(&mut picture).len(), runs(&picture)), (1, 3));
    picture.shards.push((ShardRecord::new("", String::new(), ShardId(3)), 0));
    assert_eq!(settle(&mut picture).len(), 3);
    assert!(runs(&picture) <= 7, "{} runs", runs(&picture));
    picture.shards[1].0.draining = true;
    assert_eq!(settle(&mut picture).len(), 1);
    assert!(spread(&picture) <= LIMIT);
}

#[test]
fn a_pass_keeps_to_its_limits_and_off_busy_shards() {
    let picture = Picture { is_evening: true, ..picture(3, &[(0, 50); 120]) };
    let sizes = |busy: &[u16], chunks, bytes| {
        let passes =
            picture.passes(&mut busy.iter().map(|&shard| ShardId(shard)).collect(), Limit { chunks, bytes });
        Vec::from_iter(passes.iter().map(Vec::len))
    };
    assert_eq!((sizes(&[], 7, 1000), sizes(&[], 100, 200), sizes(&[], 100, 0)), (vec![7], vec![4], vec![1]));
    assert_eq!((sizes(&[1], 100, 9000), sizes(&[0], 100, 9000)), (vec![39], vec![]));
}

#[test]
fn a_jumbo_chunk_stays_and_the_rest_moves() {
    let mut picture = picture(2, &[(0, 900), (0, 50), (0, 50)]);
    picture.pieces[0].is_jumbo = true;
    settle(&mut picture);
    assert_eq!(picture.pieces.iter().map(|piece| piece.shard.0).collect::<Vec<_>>(), [0, 1, 1]);
    assert_eq!(picture.violation(), None);
}

#[test]
fn a_users_bounds_stay_until_defragmenting() {
    let mut picture = picture(2, &[(0, 1), (0, 1), (0, 1), (0, 60), (1, 5)]);
    picture.pieces[0].is_kept = true;
    assert_eq!(picture.merges(), vec![1..3]);
    picture.is_defragmenting = true;
    assert_eq!(picture.merges(), vec![0..4]);
    (0..2).for_each(|index| picture.pieces[index].span = 1);
    assert_eq!(picture.merges(), [0..2, 2..4], "the cut at a zone's bound would be made again");
    picture.pieces.drain(..3);
    let gathered = Move { piece: 1, to: ShardId(0), reason: Reason::Defragmenting };
    assert_eq!(picture.next_move(), Some(gathered));
}

//! What the verifier says about the order in which a plan adds.

use ringfence_plan::{
    Action, Address, Buffer, Collective, Move, Placement, Plan, RankPlan, Step, verify,
};

/// Reduces to rank 0 by these folds, each of some ranks' chunks into the lowest one's. Says whether
/// that is rank order, and whether it is pairwise.
fn order_of(ranks: usize, folds: &[&[u32]]) -> [bool; 2] {
    let input = |&rank: &u32| Address { rank, buffer: Buffer::Input, chunk: 0 };
    let steps = folds.iter().map(|fold| {
        let sources = fold.iter().map(input).collect();
        let destinations = fold.iter().min().into_iter().map(input).collect();
        Step { action: Action::Move(Move { sources, destinations, chunks: 1 }), origin: 0 }
    });
    let mut ranks = vec![RankPlan::default(); ranks];
    ranks[0].lanes.push(steps.collect());
    let (collective, placement) = (Collective::Reduce, Placement::InPlace);
    let plan = Plan { name: String::new(), collective, root: Some(0), placement, chunks: 1, ranks };
    let verified = verify(plan).unwrap();
    [verified.folds_in_rank_order(), verified.folds_pairwise()]
}

#[test]
fn rank_order_is_one_fold_of_all_ranks() {
    assert_eq!(order_of(1, &[]), [true, true]);
    assert_eq!(order_of(3, &[&[0, 1, 2]]), [true, false]);
    assert_eq!(order_of(3, &[&[1, 0, 2]]), [false, false]);
    assert_eq!(order_of(3, &[&[0, 2, 1]]), [false, false]);
}

#[test]
fn pairwise_is_one_tree_whichever_way_each_pair_stands() {
    assert_eq!(order_of(3, &[&[1, 0], &[0, 2]]), [false, true]);
    assert_eq!(order_of(3, &[&[1, 2], &[0, 1]]), [false, false]);
    assert_eq!(order_of(6, &[&[0, 1], &[2, 3], &[4, 5], &[0, 2], &[4, 0]]), [false, true]);
    assert_eq!(order_of(6, &[&[0, 1], &[2, 3], &[4, 5], &[2, 4], &[0, 2]]), [false, false]);
}

//! Chooses thread blocks and channels.
//!
//! Each end of a connection has one block. A fused step joins a receiving end to a sending end, so
//! a *chain* of fused steps lies on one channel, where each end can be joined to only one other.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::ops::{Half, Ops};
use super::routes::Routes;

/// How many channels a chain may try before it gives up a fusion instead.
const CHANNELS_TRIED: u32 = 32;

/// The two ranks of a connection, and whether this is its sending (0) or receiving (1) end.
type End = ([u32; 2], usize);

#[derive(Default)]
struct Joints(FxHashMap<(End, u32), End>);

struct Router<'a> {
    ops: &'a Ops,
    routes: Routes,
    joints: Joints,
    channel_of: Vec<u32>,
}

fn end(ops: &Ops, half: Half) -> End {
    (ops.op(half).ranks(), half % 2)
}

impl Joints {
    fn allows(&self, (a, b): (End, End), channel: u32) -> bool {
        [(a, b), (b, a)]
            .iter()
            .all(|&(one, other)| self.0.get(&(one, channel)).is_none_or(|&e| e == other))
    }

    fn try_join(&mut self, (a, b): (End, End), channel: u32) -> bool {
        let allowed = self.allows((a, b), channel);
        if allowed {
            self.0.extend([((a, channel), b), ((b, channel), a)]);
        }
        allowed
    }
}

/// With `packed`, uses at most that many channels, evenly, and as few blocks as it can.
pub(super) fn route(ops: &Ops, fusion: bool, packed: Option<u32>) -> Routes {
    let mut router = Router {
        ops,
        routes: Routes::new(ops.len()),
        joints: Joints::default(),
        channel_of: vec![0; ops.len()],
    };
    let mut chains = chains(ops, fusion);
    // Those with no choice go first.
    chains.sort_by_key(|(_, named)| named.is_none());
    let named: Vec<_> = chains
        .iter()
        .filter_map(|(_, named)| *named)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    let mut earlier: FxHashMap<Option<[u32; 2]>, u32> = FxHashMap::default();
    for (chain, wish) in &chains {
        let Some(channels) = packed else {
            router.place(chain, wish.map_or(0..CHANNELS_TRIED, |channel| channel..channel + 1));
            continue;
        };
        let first = match wish.filter(|_| named.len() >= channels as usize) {
            Some(wish) => named.partition_point(|&channel| channel < wish) as u32,
            None => {
                // Both directions between two ranks start on one channel, where they can share a block.
                let pair = (chain.len() == 1).then(|| ops.op(chain[0]).ranks());
                let count = earlier.entry(pair).or_default();
                std::mem::replace(count, *count + 1) + pair.map_or(0, |[from, to]| from + to)
            }
        };
        router.place(chain, (0..channels).map(|offset| (first + offset) % channels));
    }
    if packed.is_some() {
        router.join_idle_ends();
    }
    router.assign_blocks()
}

/// Every send, in chains, each with the channel that the author named for it.
fn chains(ops: &Ops, fusion: bool) -> Vec<(Vec<Half>, Option<u32>)> {
    let mut chained = vec![false; ops.len()];
    let mut chains = Vec::new();
    for first in ops.sends() {
        if chained[first / 2] {
            continue;
        }
        let (mut chain, mut named, mut joints) =
            (vec![first], ops.op(first).channel, Joints::default());
        let mut last = first;
        while fusion
            && let Some(next) = ops.forwards(last + 1).find(|&next| {
                let agrees = named.zip(ops.op(next).channel).is_none_or(|(a, b)| a == b);
                agrees && joints.try_join((end(ops, last + 1), end(ops, next)), 0)
            })
        {
            chained[next / 2] = true;
            chain.push(next);
            (last, named) = (next, named.or(ops.op(next).channel));
        }
        chains.push((chain, named));
    }
    chains
}

impl Router<'_> {
    /// Takes the first channel on which the whole chain fuses, or else the first of all.
    fn place(&mut self, chain: &[Half], mut channels: impl Iterator<Item = u32> + Clone) {
        let ops = self.ops;
        let joint = |pair: &[Half]| (end(ops, pair[0] + 1), end(ops, pair[1]));
        let fuses =
            |&channel: &u32| chain.windows(2).all(|pair| self.joints.allows(joint(pair), channel));
        let channel = channels.clone().find(fuses).or(channels.next()).unwrap_or(0);
        chain.iter().for_each(|&send| self.channel_of[send / 2] = channel);
        for pair in chain.windows(2) {
            if self.joints.try_join(joint(pair), channel) {
                self.routes.set_forward(pair[0] + 1, Some(pair[1]));
            }
        }
    }

    /// Pairs up the ends that no fusion joined, those to one peer first.
    fn join_idle_ends(&mut self) {
        let mut ends = [BTreeSet::new(), BTreeSet::new()];
        for half in self.ops.sends().flat_map(|send| [send, send + 1]) {
            ends[half % 2].insert((
                self.ops.rank(half),
                self.channel_of[half / 2],
                self.ops.rank(half ^ 1),
            ));
        }
        let [sending, receiving] = ends;
        for same_peer in [true, false] {
            for &(rank, channel, peer) in &sending {
                let (low, high) = if same_peer { (peer, peer) } else { (0, u32::MAX) };
                for &(_, _, from) in receiving.range((rank, channel, low)..=(rank, channel, high)) {
                    if self.joints.try_join((([from, rank], 1), ([rank, peer], 0)), channel) {
                        break;
                    }
                }
            }
        }
    }

    fn assign_blocks(mut self) -> Routes {
        let mut blocks = FxHashMap::default();
        for half in self.ops.sends().flat_map(|send| [send, send + 1]) {
            let (own, channel) = (end(self.ops, half), self.channel_of[half / 2]);
            let key = self.joints.0.get(&(own, channel)).map_or(own, |&other| own.min(other));
            let block = blocks.entry((key, channel));
            let block =
                *block.or_insert_with(|| self.routes.add_block(self.ops.rank(half), channel));
            self.routes.blocks[block].peers[half % 2] = Some(self.ops.rank(half ^ 1));
            self.routes.assign(half, block);
        }
        self.routes
    }
}

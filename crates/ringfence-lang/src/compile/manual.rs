//! Thread blocks as the author named them, and channels to suit.

use ringfence_plan::diagnostic::{Diagnostic, Place};
use rustc_hash::FxHashMap;

use super::ops::{Half, Ops};
use super::routes::Routes;
use crate::Fault;

const KEYWORDS: [&str; 2] = ["sendtb", "recvtb"];
const VERBS: [&str; 2] = ["send to", "receive from"];

pub(super) fn route(ops: &Ops, fusion: bool) -> Result<Routes, Fault> {
    if let Some(send) =
        ops.sends().next().filter(|_| ops.ops.iter().all(|op| op.blocks == [None; 2]))
    {
        let [from, to] = ops.op(send).ranks();
        let fault = Diagnostic::error("thread-block", "the policy is manual, but no transfer names its thread blocks")
            .label(place(ops, send), format!("moves {} to rank {to}, with no `sendtb` or `recvtb`", ops.op(send).source))
            .help(format!("pass both to each transfer, such as sendtb={to}, recvtb={from} here, or use ThreadblockPolicy.auto"));
        return Err(fault.into());
    }
    let mut routes = Routes::new(ops.len());
    let first_uses = assign_blocks(ops, &mut routes)?;
    assign_channels(ops, &mut routes, &first_uses)?;
    for receive in ops.sends().map(|send| send + 1).filter(|_| fusion) {
        let send = ops.forwards(receive).find(|&send| routes.block(send) == routes.block(receive));
        routes.set_forward(receive, send);
    }
    Ok(routes)
}

/// Returns the first send and the first receive of each block. As in MSCCLang, whatever names no
/// block shares one.
fn assign_blocks(ops: &Ops, routes: &mut Routes) -> Result<Vec<[Option<Half>; 2]>, Fault> {
    let mut named = FxHashMap::default();
    let mut first_uses: Vec<[Option<Half>; 2]> = Vec::new();
    for half in (0..2 * ops.len()).filter(|&half| half % 2 == 0 || !ops.op(half).is_local()) {
        let (op, end, rank) = (ops.op(half), half % 2, ops.rank(half));
        let block =
            *named.entry((rank, op.blocks[end])).or_insert_with(|| routes.add_block(rank, 0));
        first_uses.resize(routes.blocks.len(), [None; 2]);
        routes.assign(half, block);
        if op.is_local() {
            continue;
        }
        let peer = ops.rank(half ^ 1);
        let first = *first_uses[block][end].get_or_insert(half);
        let first_peer = *routes.blocks[block].peers[end].get_or_insert(peer);
        if first_peer != peer {
            let verb = VERBS[end];
            let message =
                format!("{} cannot {verb} both rank {first_peer} and rank {peer}", name(ops, half));
            let help = format!(
                "a block has one peer each way: give each its own `{}`, such as its rank",
                KEYWORDS[end]
            );
            return Err(clash(ops, message, [half, first], help));
        }
    }
    Ok(first_uses)
}

/// Blocks that exchange messages share a channel. Each such group takes the one that the author
/// named, or else the lowest on which its connections are free.
fn assign_channels(
    ops: &Ops,
    routes: &mut Routes,
    first_uses: &[[Option<Half>; 2]],
) -> Result<(), Fault> {
    let mut neighbours = vec![Vec::new(); routes.blocks.len()];
    let mut named: Vec<Option<(u32, Half)>> = vec![None; routes.blocks.len()];
    let mut wishes = Vec::new();
    for send in ops.sends() {
        let (Some(from), Some(to)) = (routes.block(send), routes.block(send + 1)) else { continue };
        if neighbours[from].last() != Some(&to) {
            neighbours[from].push(to);
            neighbours[to].push(from);
        }
        wishes.extend(ops.op(send).channel.map(|channel| (from, channel, send)));
    }
    let (group_of, groups) = connected(&neighbours);
    for (block, channel, send) in wishes {
        let (first_channel, first) = *named[group_of[block]].get_or_insert((channel, send));
        if first_channel != channel {
            let message = format!(
                "{} would have to be on both channel {first_channel} and channel {channel}",
                name(ops, send)
            );
            let help =
                "blocks that exchange messages share one channel: give each channel its own blocks";
            return Err(clash(ops, message, [send, first], help.to_owned()));
        }
    }

    let mut order: Vec<_> = (0..groups.len()).collect();
    order.sort_by_key(|&group| named[group].is_none());
    let mut owners = FxHashMap::default();
    for group in order {
        let uses = || groups[group].iter().flat_map(|&block| first_uses[block]).flatten();
        let end = |half: Half, channel| (ops.op(half).ranks(), half % 2, channel);
        let mut channel = named[group].map_or(0, |(channel, _)| channel);
        while named[group].is_none() && uses().any(|half| owners.contains_key(&end(half, channel)))
        {
            channel += 1;
        }
        for half in uses() {
            if let Some(first) = owners.insert(end(half, channel), half) {
                let message = format!(
                    "{} and {} both {} rank {} on channel {channel}",
                    name(ops, first),
                    name(ops, half),
                    VERBS[half % 2],
                    ops.rank(half ^ 1)
                );
                let help = "a connection has one block at each end: use the same blocks for both, or separate blocks and channels";
                return Err(clash(ops, message, [half, first], help.to_owned()));
            }
        }
        groups[group].iter().for_each(|&block| routes.blocks[block].channel = channel);
    }
    Ok(())
}

/// Each node's component, and each component's nodes.
fn connected(neighbours: &[Vec<usize>]) -> (Vec<usize>, Vec<Vec<usize>>) {
    let (mut group_of, mut groups) = (vec![usize::MAX; neighbours.len()], Vec::new());
    for start in 0..neighbours.len() {
        let (mut members, mut pending) = (Vec::new(), vec![start]);
        while let Some(node) = pending.pop() {
            if group_of[node] == usize::MAX {
                group_of[node] = groups.len();
                members.push(node);
                pending.extend(&neighbours[node]);
            }
        }
        groups.extend((!members.is_empty()).then_some(members));
    }
    (group_of, groups)
}

fn clash(ops: &Ops, message: String, halves: [Half; 2], help: String) -> Fault {
    let mut fault = Diagnostic::error("thread-block", message).help(help);
    for half in halves {
        let op = ops.op(half);
        fault = fault.label(
            place(ops, half),
            format!("moves {} to rank {}", op.source, op.destination.rank),
        );
    }
    Box::new(fault)
}

fn place(ops: &Ops, half: Half) -> Place {
    Place::Line(ops.op(half).site)
}

fn name(ops: &Ops, half: Half) -> String {
    let rank = ops.rank(half);
    match ops.op(half).blocks[half % 2] {
        Some(block) => format!("rank {rank}'s thread block {block}"),
        None => {
            format!("rank {rank}'s one block for transfers that name no `{}`", KEYWORDS[half % 2])
        }
    }
}

//! An oracle that shares no code with the verifier: it runs every interleaving of a plan.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ringfence_plan::msccl::Verdict;
use ringfence_plan::{Action, Address, Buffer, Collective, Event, Move, Placement, Plan};

/// The (rank, input chunk) pairs that a chunk adds up, sorted.
type Sum = Vec<(u32, u32)>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct State {
    next: Vec<usize>,
    events: BTreeSet<Event>,
    memory: BTreeMap<Address, Sum>,
}

/// The first verdict that any interleaving earns.
pub fn explore(plan: &Plan) -> Verdict {
    let lanes: Vec<_> = (0..)
        .zip(&plan.ranks)
        .flat_map(|(rank, own)| own.lanes.iter().map(move |lane| (rank, lane)))
        .collect();
    let moves = lanes.iter().flat_map(|(_, lane)| *lane).filter_map(|step| as_move(&step.action));
    for transfer in moves {
        let fits = |a: &Address| a.chunk + transfer.chunks <= plan.buffer_chunks(a.rank, a.buffer);
        if !transfer.sources.iter().chain(&transfer.destinations).all(fits) {
            return Verdict::OutOfBounds;
        }
    }

    let mut start =
        State { next: vec![0; lanes.len()], events: BTreeSet::new(), memory: BTreeMap::new() };
    for rank in 0..plan.ranks.len() as u32 {
        for chunk in 0..plan.buffer_chunks(rank, Buffer::Input) {
            let input = locate(plan, Address { rank, buffer: Buffer::Input, chunk }, 0);
            start.memory.insert(input, vec![(rank, chunk)]);
        }
    }
    let mut verdict = Verdict::Ok;
    let (mut seen, mut pending) = (HashSet::new(), vec![start]);
    while let Some(mut state) = pending.pop() {
        // After a race only a deadlock matters, and contents would multiply the states.
        if verdict <= Verdict::Race {
            state.memory.clear();
        }
        if !seen.insert(state.clone()) {
            continue;
        }
        let upcoming = |lane: usize| lanes[lane].1.get(state.next[lane]).map(|step| &step.action);
        let enabled: Vec<_> = (0..lanes.len())
            .filter_map(|lane| Some((lane, upcoming(lane)?)))
            .filter(|(_, action)| !matches!(action, Action::Wait(e) if !state.events.contains(e)))
            .collect();
        if enabled.is_empty() && (0..lanes.len()).any(|lane| upcoming(lane).is_some()) {
            return Verdict::Deadlock;
        } else if enabled.is_empty() {
            verdict = verdict.min(judge(plan, &state));
        }
        let moves: Vec<_> = enabled.iter().filter_map(|(_, action)| as_move(action)).collect();
        if races(plan, &moves) {
            verdict = Verdict::Race;
        }
        for (lane, action) in enabled {
            let mut after = state.clone();
            after.next[lane] += 1;
            match action {
                Action::Wait(_) => {}
                &Action::Signal(index) => {
                    after.events.insert(Event { rank: lanes[lane].0, index });
                }
                Action::Move(transfer) => verdict = verdict.min(apply(plan, transfer, &mut after)),
            }
            pending.push(after);
        }
    }
    verdict
}

pub fn as_move(action: &Action) -> Option<&Move> {
    if let Action::Move(transfer) = action { Some(transfer) } else { None }
}

/// In place, both of the caller's buffers are filed under the input.
fn locate(plan: &Plan, address: Address, offset: u32) -> Address {
    let Address { rank, buffer, chunk } = address;
    if plan.placement == Placement::OutOfPlace || buffer > Buffer::Output {
        return Address { chunk: chunk + offset, ..address };
    }
    let length = plan.buffer_chunks(rank, buffer);
    let start = if length < plan.chunks { rank * length } else { 0 };
    Address { rank, buffer: Buffer::Input, chunk: start + chunk + offset }
}

/// Whether moves that could all run next conflict, or one overlaps itself.
fn races(plan: &Plan, moves: &[&Move]) -> bool {
    let covered = |transfer: &Move, start: &Address| -> BTreeSet<_> {
        (0..transfer.chunks).map(|offset| locate(plan, *start, offset)).collect()
    };
    let operands = |transfer: &Move| -> Vec<_> {
        transfer
            .sources
            .iter()
            .chain(&transfer.destinations)
            .map(|a| covered(transfer, a))
            .collect()
    };
    moves.iter().enumerate().any(|(index, one)| {
        let own = operands(one);
        let overlaps = own.iter().any(|a| own.iter().any(|b| a != b && !a.is_disjoint(b)));
        let others = moves.iter().enumerate().filter(|(other, _)| *other != index);
        let mut touched = others.flat_map(|(_, other)| operands(other));
        overlaps || touched.any(|t| own[one.sources.len()..].iter().any(|w| !w.is_disjoint(&t)))
    })
}

fn apply(plan: &Plan, transfer: &Move, state: &mut State) -> Verdict {
    let mut verdict = Verdict::Ok;
    for offset in 0..transfer.chunks {
        let mut sum = Sum::new();
        for &source in &transfer.sources {
            match state.memory.get(&locate(plan, source, offset)) {
                Some(held) => sum.extend(held),
                None => verdict = Verdict::Uninitialized,
            }
        }
        sum.sort_unstable();
        for &destination in &transfer.destinations {
            state.memory.insert(locate(plan, destination, offset), sum.clone());
        }
    }
    verdict
}

fn judge(plan: &Plan, state: &State) -> Verdict {
    let ranks = plan.ranks.len() as u32;
    let share = plan.chunks / ranks;
    let total = |chunk| (0..ranks).map(|rank| (rank, chunk)).collect();
    let required = |root, rank, chunk| -> Option<Sum> {
        Some(match plan.collective {
            Collective::Custom => return None,
            Collective::Reduce | Collective::Gather if rank != root => return None,
            Collective::AllReduce | Collective::Reduce => total(chunk),
            Collective::ReduceScatter => total(rank * share + chunk),
            Collective::AllGather | Collective::Gather => vec![(chunk / share, chunk % share)],
            Collective::AllToAll => vec![(chunk / share, rank * share + chunk % share)],
            Collective::Broadcast => vec![(root, chunk)],
            Collective::Scatter => vec![(root, rank * share + chunk)],
        })
    };
    let fits = |root| {
        (0..ranks).all(|rank| {
            (0..plan.buffer_chunks(rank, Buffer::Output)).all(|chunk| {
                let output = locate(plan, Address { rank, buffer: Buffer::Output, chunk }, 0);
                required(root, rank, chunk)
                    .is_none_or(|sum| state.memory.get(&output) == Some(&sum))
            })
        })
    };
    let mut roots = (0..ranks).filter(|&root| plan.root.is_none_or(|named| named == root));
    if roots.any(fits) { Verdict::Ok } else { Verdict::WrongResult }
}

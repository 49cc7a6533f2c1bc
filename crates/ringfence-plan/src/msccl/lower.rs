//! Lowers a schedule to a Plan.
//!
//! A block becomes a lane. Each message gets chunks of its own in the receiver's shared buffer, so
//! no sender ever waits for room, and the plan orders exactly what the XML orders.

use smallvec::SmallVec;

use super::{Algo, Kind, Links, Operand};
use crate::{Action, Address, Buffer, Event, Move, Placement, Plan, RankPlan, Step};

/// A dependency that the file lacks, to try whether it would mend a race.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    pub first: usize,
    pub then: usize,
}

/// Each step's `origin` is its index in [`Algo::steps`].
pub(super) fn lower(
    algo: &Algo,
    links: &Links,
    placement: Placement,
    trial: Option<Trial>,
) -> Plan {
    let waits = |step| {
        let tried = trial.filter(|trial| trial.then == step).map(|trial| trial.first);
        [tried, links.awaited(step), links.sender(step)].into_iter().flatten()
    };
    let mut ranks = vec![RankPlan::default(); algo.gpus.len()];
    let mut events = vec![None; algo.steps.len()];
    let mut mailboxes = vec![0; algo.steps.len()];
    for (step, instruction) in algo.steps.iter().enumerate() {
        for awaited in waits(step) {
            let count = &mut ranks[algo.block_of(awaited).rank as usize].events;
            events[awaited].get_or_insert_with(|| std::mem::replace(count, *count + 1));
        }
        let own = &mut ranks[algo.block_of(step).rank as usize];
        if instruction.kind.receives() {
            mailboxes[step] = own.shared_chunks;
            own.shared_chunks = own.shared_chunks.saturating_add(instruction.count);
        }
        // What is used, not what is declared, since executors allocate it.
        for (operand, _) in instruction.operands().filter(|(o, _)| o.buffer == Buffer::Scratch) {
            own.scratch_chunks = own.scratch_chunks.max(operand.offset as u32 + instruction.count);
        }
    }

    let mailbox = |receive: usize| Address {
        rank: algo.block_of(receive).rank,
        buffer: Buffer::Shared,
        chunk: mailboxes[receive],
    };
    let transfer = |step: usize| {
        let (instruction, rank) = (&algo.steps[step], algo.block_of(step).rank);
        let local = |Operand { buffer, offset }| Address { rank, buffer, chunk: offset as u32 };
        let kind = instruction.kind;
        let (mut sources, mut destinations) = (SmallVec::new(), SmallVec::new());
        sources.extend(kind.receives().then(|| mailbox(step)));
        sources.extend((kind == Kind::Reduce).then(|| local(instruction.destination)));
        sources.extend(kind.reads_source().then(|| local(instruction.source)));
        destinations.extend(kind.writes_destination().then(|| local(instruction.destination)));
        destinations.extend(links.receiver(step).map(mailbox));
        (kind != Kind::Nop).then_some(Move { sources, destinations, chunks: instruction.count })
    };
    let event_of =
        |step: usize| Some(Event { rank: algo.block_of(step).rank, index: events[step]? });
    let mut lane = Vec::new();
    for block in &algo.blocks {
        for step in block.steps.clone() {
            let actions = (waits(step).filter_map(event_of).map(Action::Wait))
                .chain(transfer(step).map(Action::Move))
                .chain(events[step].map(Action::Signal));
            lane.extend(actions.map(|action| Step { action, origin: step as u32 }));
        }
        // Drained, so that each lane is allocated once and at its exact length.
        let mut exact = Vec::with_capacity(lane.len());
        exact.append(&mut lane);
        ranks[block.rank as usize].lanes.push(exact);
    }
    Plan {
        name: algo.name.clone().unwrap_or_default(),
        collective: algo.collective(),
        root: None,
        placement,
        chunks: algo.chunks,
        ranks,
    }
}

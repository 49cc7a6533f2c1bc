//! Runs a schedule as an MSCCL runtime might: a chunk at a time, on bounded connections, with the
//! blocks interleaved at random. It shares no code with the verifier.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;
use ringfence_plan::msccl::{Algo, Kind, Operand};
use ringfence_plan::{Buffer, Collective};

/// An input chunk's stand-in. Sums wrap, so equal numbers all but prove equal contents.
pub fn token(rank: u32, chunk: u32) -> u64 {
    Rng::with_seed(u64::from(rank) << 32 | u64::from(chunk)).u64(..)
}

pub struct Machine<'a> {
    algo: &'a Algo,
    memory: HashMap<(u32, Buffer, u32), u64>,
}

impl<'a> Machine<'a> {
    /// `None` on a deadlock, or a read of nothing.
    pub fn run(algo: &'a Algo, slots: usize, rng: &mut Rng) -> Option<Self> {
        let mut machine = Self { algo, memory: HashMap::new() };
        for rank in 0..algo.gpus.len() as u32 {
            for chunk in 0..algo.user_chunks(Buffer::Input) {
                machine.memory.insert(machine.cell(rank, Buffer::Input, chunk), token(rank, chunk));
            }
        }
        let mut connections: HashMap<_, VecDeque<u64>> = HashMap::new();
        // For each block: its step, its chunk within that, and the steps that it has reported.
        let mut progress = vec![(0, 0, 0); algo.blocks.len()];
        let mut untried: Vec<_> = (0..algo.blocks.len()).collect();
        while !untried.is_empty() {
            let index = untried.swap_remove(rng.usize(..untried.len()));
            let (block, (position, offset, reported)) = (&algo.blocks[index], progress[index]);
            let Some(step) = algo.steps[block.steps.clone()].get(position) else { continue };
            let first_block = algo.gpus[block.rank as usize].blocks.start;
            let incoming = (block.recv, Some(block.rank), block.channel);
            let outgoing = (Some(block.rank), block.send, block.channel);
            let queued = |connection| connections.get(connection).map_or(0, VecDeque::len);
            if step
                .dependency
                .is_some_and(|d| progress[first_block + d.block as usize].2 <= d.step as usize)
                || (step.kind.receives() && queued(&incoming) == 0)
                || (step.kind.sends() && queued(&outgoing) == slots)
            {
                continue;
            }
            let cell = |o: Operand| machine.cell(block.rank, o.buffer, o.offset as u32 + offset);
            let mut value = 0_u64;
            if step.kind.receives() {
                value = connections.get_mut(&incoming)?.pop_front()?;
            }
            for (used, operand) in [
                (step.kind.reads_source(), step.source),
                (step.kind == Kind::Reduce, step.destination),
            ] {
                if used {
                    value = value.wrapping_add(*machine.memory.get(&cell(operand))?);
                }
            }
            if step.kind.writes_destination() {
                machine.memory.insert(cell(step.destination), value);
            }
            if step.kind.sends() {
                connections.entry(outgoing).or_default().push_back(value);
            }
            progress[index] =
                match (offset + 1 < step.count, step.reports && step.kind != Kind::Nop) {
                    (true, _) => (position, offset + 1, reported),
                    (false, reports) => {
                        (position + 1, 0, if reports { position + 1 } else { reported })
                    }
                };
            untried = (0..algo.blocks.len()).collect();
        }
        algo.blocks
            .iter()
            .zip(progress)
            .all(|(block, done)| done.0 == block.steps.len())
            .then_some(machine)
    }

    fn cell(&self, rank: u32, buffer: Buffer, chunk: u32) -> (u32, Buffer, u32) {
        if !self.algo.in_place || buffer == Buffer::Scratch {
            return (rank, buffer, chunk);
        }
        let length = self.algo.user_chunks(buffer);
        (rank, Buffer::Input, chunk + if length < self.algo.chunks { rank * length } else { 0 })
    }

    pub fn output(&self, rank: u32, chunk: u32) -> Option<u64> {
        self.memory.get(&self.cell(rank, Buffer::Output, chunk)).copied()
    }

    /// Whether the outputs are those of the schedule's collective.
    pub fn is_right(&self) -> bool {
        let ranks = self.algo.gpus.len() as u32;
        let share = self.algo.chunks / ranks;
        let total =
            |chunk| (0..ranks).fold(0, |sum: u64, rank| sum.wrapping_add(token(rank, chunk)));
        (0..ranks).all(|rank| {
            (0..self.algo.user_chunks(Buffer::Output)).all(|chunk| {
                let required = match self.algo.collective() {
                    Collective::AllReduce => total(chunk),
                    Collective::ReduceScatter => total(rank * share + chunk),
                    Collective::AllGather => token(chunk / share, chunk % share),
                    Collective::AllToAll => token(chunk / share, rank * share + chunk % share),
                    other => panic!("no program here computes {other:?}"),
                };
                self.output(rank, chunk) == Some(required)
            })
        })
    }
}

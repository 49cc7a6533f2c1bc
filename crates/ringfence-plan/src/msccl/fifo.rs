//! Finds deadlocks that need MSCCL's bounded buffers: a sender waits while its connection's slots
//! are full.
//!
//! Each connection has one writer and one reader, so every order of execution ends in the same
//! state, and one simulation decides.

use super::{Algo, Links, explain};
use crate::diagnostic::{Diagnostic, Place, size};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BoundedFifo {
    Ok,
    Deadlock,
    /// An earlier defect leaves the question open.
    NotApplicable,
}

impl BoundedFifo {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Deadlock => "deadlock",
            Self::NotApplicable => "n/a",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Dependency,
    Message,
    Slot,
}

/// A step that cannot go on, and the step of another block that would let it.
#[derive(Clone, Copy)]
struct Stall {
    step: usize,
    need: Need,
    on: usize,
}

struct Simulation<'a> {
    algo: &'a Algo,
    links: &'a Links,
    slots: u32,
    chunks_per_slot: u32,
    /// For each block: its current step, and how many slots' worth of that step is done.
    progress: Vec<(usize, u32)>,
    /// For each block, the full slots of the connection that it sends on.
    in_flight: Vec<u32>,
    stalls: Vec<Option<Stall>>,
    /// For each step, the blocks asleep until it ends.
    sleepers: rustc_hash::FxHashMap<usize, Vec<usize>>,
    ready: Vec<usize>,
}

/// The cycle of stalled steps, if the schedule does not end.
fn simulate(algo: &Algo, links: &Links, slots: u32, chunks_per_slot: u32) -> Option<Vec<Stall>> {
    let blocks = algo.blocks.len();
    let mut simulation = Simulation {
        algo,
        links,
        slots,
        chunks_per_slot,
        progress: algo.blocks.iter().map(|block| (block.steps.start, 0)).collect(),
        in_flight: vec![0; blocks],
        stalls: vec![None; blocks],
        sleepers: Default::default(),
        ready: (0..blocks).rev().collect(),
    };
    while let Some(block) = simulation.ready.pop() {
        simulation.stalls[block] = simulation.advance(block).err();
    }
    let mut stall = simulation.stalls.iter().find_map(|stall| *stall)?;
    let (mut path, mut visited_at) = (Vec::new(), vec![None; blocks]);
    loop {
        if let Some(start) = visited_at[simulation.block(stall.step)].replace(path.len()) {
            return Some(path.split_off(start));
        }
        path.push(stall);
        stall = simulation.stalls[simulation.block(stall.on)]?;
    }
}

impl Simulation<'_> {
    fn block(&self, step: usize) -> usize {
        self.algo.steps[step].block as usize
    }

    fn advance(&mut self, block: usize) -> Result<(), Stall> {
        while let (step, done) = self.progress[block]
            && step < self.algo.blocks[block].steps.end
        {
            let stall = |need, on| Stall { step, need, on };
            if let Some(awaited) = self.links.awaited(step)
                && self.progress[self.block(awaited)].0 <= awaited
            {
                self.sleepers.entry(awaited).or_default().push(block);
                return Err(stall(Need::Dependency, awaited));
            }
            let (sender, receiver) = (self.links.sender(step), self.links.receiver(step));
            let total = self.algo.steps[step].count.div_ceil(self.chunks_per_slot);
            let arrived = sender.map_or(u32::MAX, |sender| self.in_flight[self.block(sender)]);
            let room = receiver.map_or(u32::MAX, |_| self.slots - self.in_flight[block]);
            match (sender, receiver) {
                (Some(sender), _) if arrived == 0 => return Err(stall(Need::Message, sender)),
                (_, Some(receiver)) if room == 0 => return Err(stall(Need::Slot, receiver)),
                _ => {}
            }
            // A forwarding step frees its incoming slot only once it has an outgoing one.
            let moved = (total - done).min(arrived).min(room);
            if let Some(sender) = sender.map(|sender| self.block(sender)) {
                self.in_flight[sender] -= moved;
                self.wake(sender, Need::Slot);
            }
            if let Some(receiver) = receiver {
                self.in_flight[block] += moved;
                self.wake(self.block(receiver), Need::Message);
            }
            self.progress[block] = (step, done + moved);
            if done + moved == total {
                self.progress[block] = (step + 1, 0);
                for sleeper in self.sleepers.remove(&step).unwrap_or_default() {
                    self.wake(sleeper, Need::Dependency);
                }
            }
        }
        Ok(())
    }

    fn wake(&mut self, block: usize, met: Need) {
        if self.stalls[block].take_if(|stall| stall.need == met).is_some() {
            self.ready.push(block);
        }
    }
}

/// The least value above `failing` that passes. Doubles first, as it is usually near.
fn least_passing(mut failing: u32, passes: impl Fn(u32) -> bool) -> u32 {
    let mut passing = failing.saturating_mul(2);
    while passing < u32::MAX && !passes(passing) {
        (failing, passing) = (passing, passing.saturating_mul(2));
    }
    while passing - failing > 1 {
        let middle = failing.midpoint(passing);
        *if passes(middle) { &mut passing } else { &mut failing } = middle;
    }
    passing
}

/// For a schedule that ends on unbounded buffers.
pub(super) fn warning(algo: &Algo, links: &Links) -> Option<Diagnostic> {
    let (protocol, slots) = (algo.protocol, algo.protocol.slots());
    let mut cycle = simulate(algo, links, slots, 1)?;
    let ends = |slots, chunks_per_slot| simulate(algo, links, slots, chunks_per_slot).is_none();
    // Small chunks share a slot, so a schedule may stall only once they grow too large to.
    let safe_bytes = ends(slots, u32::MAX).then(|| {
        let chunks_per_slot = least_passing(1, |packed| ends(slots, packed));
        protocol.slot_bytes() * u64::from(algo.chunks) / u64::from(chunks_per_slot)
    });
    let when =
        safe_bytes.map_or("at every size".to_owned(), |b| format!("above about {}", size(b)));
    let first_sender = cycle.iter().position(|stall| stall.need == Need::Slot).unwrap_or(0);
    cycle.rotate_left(first_sender);
    let who = explain::waiting(algo, cycle.iter().map(|stall| stall.step));
    let mut finding =
        Diagnostic::warning("bounded-fifo", format!("on MSCCL's runtimes, {who} {when}"));
    for Stall { step, need, on } in cycle {
        let reason = match need {
            Need::Dependency => format!("for {}", algo.step_name(on)),
            Need::Message => format!("for the message of {}", algo.step_name(on)),
            Need::Slot => format!("for rank {} to free a slot", algo.block_of(on).rank),
        };
        let label = format!("{} waits here {reason}", algo.step_name(step));
        finding = finding.label(Place::Tag(algo.steps[step].at), label);
    }
    finding = finding.note(format!(
        "with {}, a connection has {slots} slots of {}, and this schedule needs {}; ringfence gives it those",
        protocol.name(),
        size(protocol.slot_bytes()),
        least_passing(slots, |slots| ends(slots, 1)),
    ));
    let reorder = "receive sooner, or send from a separate thread block";
    Some(match (safe_bytes, algo.max_bytes) {
        (Some(safe), Some(max @ 1..)) if max <= safe => finding
            .note(format!("maxBytes=\"{max}\" keeps the schedule below that size"))
            .help(reorder),
        (Some(safe), _) => finding.help(format!("{reorder}, or set maxBytes=\"{safe}\"")),
        (None, _) => finding.help(reorder),
    })
}

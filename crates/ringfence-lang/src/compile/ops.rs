//! The transfers of one instance, cut to the size of steps, and the order that their data needs.
//!
//! Op `n` has two *halves*: `2n` sends, and `2n + 1` receives. A local op has only the first.

use ringfence_plan::msccl::{Limits, Runtime};
use ringfence_plan::{Address, Buffer, Collective};

use super::instances::Instances;
use super::memory::Memory;
use crate::{Program, Site};

pub(super) type Half = usize;

#[derive(Clone, Copy)]
pub(super) struct Op {
    pub reduces: bool,
    pub source: Address,
    pub destination: Address,
    pub size: u32,
    pub blocks: [Option<i32>; 2],
    pub channel: Option<u32>,
    pub site: Site,
}

/// For each half, a list of halves.
#[derive(Default)]
struct Edges {
    ends: Vec<u32>,
    targets: Vec<u32>,
}

pub(super) struct Ops {
    pub ops: Vec<Op>,
    pub memory: Memory,
    before: Edges,
    after: Edges,
    /// For each half, how many others read what it wrote. The caller counts as one.
    readers: Vec<u32>,
}

impl Op {
    pub fn is_local(&self) -> bool {
        self.source.rank == self.destination.rank
    }

    pub fn ranks(&self) -> [u32; 2] {
        [self.source.rank, self.destination.rank]
    }
}

impl Edges {
    fn of(&self, half: Half) -> impl ExactSizeIterator<Item = Half> + Clone {
        let start = half.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        self.targets[start as usize..self.ends[half] as usize].iter().map(|&half| half as Half)
    }

    fn reversed(&self) -> Self {
        let mut ends = vec![0; self.ends.len()];
        self.targets.iter().for_each(|&target| ends[target as usize] += 1);
        // Each end starts at its list's start, and moves up as the list fills.
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut targets = vec![0; self.targets.len()];
        for half in 0..self.ends.len() {
            for target in self.of(half) {
                targets[ends[target] as usize] = half as u32;
                ends[target] += 1;
            }
        }
        Self { ends, targets }
    }
}

impl Ops {
    pub fn of(program: &Program, instances: &Instances, runtime: Option<Runtime>) -> Self {
        let mut memory = Memory::of(program);
        let ops = cut(program, instances, runtime, &mut memory);
        let (before, readers) = dependencies(program, &ops, &memory);
        Self { ops, memory, after: before.reversed(), before, readers }
    }

    pub fn len(&self) -> usize {
        self.ops.len()
    }

    pub fn op(&self, half: Half) -> &Op {
        &self.ops[half / 2]
    }

    pub fn rank(&self, half: Half) -> u32 {
        self.op(half).ranks()[half % 2]
    }

    /// The sending half of each op between ranks.
    pub fn sends(&self) -> impl Iterator<Item = Half> {
        (0..self.len()).map(|op| 2 * op).filter(|&half| !self.op(half).is_local())
    }

    /// The halves of the same rank that must end before this one starts.
    pub fn before(&self, half: Half) -> impl ExactSizeIterator<Item = Half> + Clone {
        self.before.of(half)
    }

    pub fn after(&self, half: Half) -> impl ExactSizeIterator<Item = Half> + Clone {
        self.after.of(half)
    }

    /// The sends of exactly what a receive wrote. They depend on nothing else.
    pub fn forwards(&self, receive: Half) -> impl Iterator<Item = Half> {
        let Op { destination, size, .. } = *self.op(receive);
        self.after(receive).filter(move |&half| {
            let op = self.op(half);
            half % 2 == 0
                && !op.is_local()
                && (op.source, op.size) == (destination, size)
                && self.before(half).len() == 1
        })
    }

    pub fn has_one_reader(&self, half: Half) -> bool {
        self.readers[half] == 1
    }
}

fn cut(
    program: &Program,
    instances: &Instances,
    runtime: Option<Runtime>,
    memory: &mut Memory,
) -> Vec<Op> {
    let largest = runtime.map_or(u32::MAX, |_| Limits::COUNT);
    let receives_can_reduce = runtime.is_none_or(|runtime| runtime.limits().fused_steps);
    let mut ops = Vec::with_capacity(program.transfers.len());
    for transfer in &program.transfers {
        let mut done = 0;
        while done < transfer.size {
            let (source, destination) =
                (transfer.source.plus(done), transfer.destination.plus(done));
            let room = instances.room(source).min(instances.room(destination)).min(largest);
            let op = Op {
                reduces: transfer.reduces,
                source: memory.address(source),
                destination: memory.address(destination),
                size: room.min((transfer.size - done) as u32),
                blocks: transfer.blocks,
                channel: transfer.channel,
                site: transfer.site,
            };
            done += op.size as i32;
            if op.reduces && !transfer.is_local() && !receives_can_reduce {
                let landing = memory.reserve(op.destination.rank, op.size);
                ops.push(Op { reduces: false, destination: landing, ..op });
                ops.push(Op { source: landing, blocks: [op.blocks[1]; 2], ..op });
            } else {
                ops.push(op);
            }
        }
    }
    ops
}

#[derive(Clone, Copy, Default)]
struct Cell {
    writer: Option<u32>,
    /// The head of a list of the halves that have read it since.
    readers: Option<u32>,
}

/// A read follows the last write. A write follows the reads since then, or else that write.
fn dependencies(program: &Program, ops: &[Op], memory: &Memory) -> (Edges, Vec<u32>) {
    let [inputs, outputs] = program.header.lengths;
    let buffers =
        |&scratch: &u32| [inputs, outputs, scratch].map(|n| vec![Cell::default(); n as usize]);
    let mut cells: Vec<_> = memory.scratch_chunks.iter().map(buffers).collect();
    let mut reads: Vec<(u32, Option<u32>)> = Vec::new();
    let (mut before, mut readers) = (Edges::default(), vec![0; 2 * ops.len()]);
    let (mut producers, mut earlier) = (Vec::new(), Vec::new());
    for half in 0..2 * ops.len() as u32 {
        let op = &ops[half as usize / 2];
        let range = |start: Address| start.chunk as usize..(start.chunk + op.size) as usize;
        if half % 2 == 0 {
            for cell in
                &mut cells[op.source.rank as usize][op.source.buffer as usize][range(op.source)]
            {
                producers.extend(cell.writer);
                earlier.extend(cell.writer);
                reads.push((half, cell.readers.replace(reads.len() as u32)));
            }
        }
        if (half % 2 == 0) == op.is_local() {
            let Address { rank, buffer, .. } = op.destination;
            for cell in &mut cells[rank as usize][buffer as usize][range(op.destination)] {
                producers.extend(cell.writer.filter(|_| op.reduces));
                earlier.extend(cell.writer.filter(|_| cell.readers.is_none()));
                let links = std::iter::successors(cell.readers, |&link| reads[link as usize].1);
                earlier.extend(
                    links.map(|link| reads[link as usize].0).filter(|&reader| reader != half),
                );
                *cell = Cell { writer: Some(half), readers: None };
            }
        }
        producers.sort_unstable();
        producers.dedup();
        producers.iter().for_each(|&producer| readers[producer as usize] += 1);
        producers.clear();
        earlier.sort_unstable();
        earlier.dedup();
        before.targets.append(&mut earlier);
        before.ends.push(before.targets.len() as u32);
    }

    let is_custom = program.collective() == Collective::Custom;
    for (rank, buffers) in (0..).zip(&cells) {
        for buffer in [Buffer::Output].into_iter().chain(is_custom.then_some(Buffer::Input)) {
            let start = program.home(crate::Location { rank, buffer: buffer as u32, index: 0 });
            let length = program.header.lengths[buffer as usize] as usize;
            let kept = &buffers[start.buffer as usize][start.index as usize..][..length];
            kept.iter()
                .filter_map(|cell| cell.writer)
                .for_each(|writer| readers[writer as usize] += 1);
        }
    }
    (before, readers)
}

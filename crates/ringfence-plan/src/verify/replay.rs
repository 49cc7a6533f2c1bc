//! Runs the plan once, in the graph's order, on symbolic values.

use super::graph::{Graph, NONE};
use super::layout::Layout;
use super::races::Conflicts;
use super::values::{Operands, Value, Values};
use super::{Access, Contribution, Defect};
use crate::{Address, Buffer, Move, Placement};

// Cells start as zeroes, which the system supplies without touching memory, so each field holds
// its number plus one.
type Cell = [u32; 3];
const VALUE: usize = 0;
/// Twice the last writer's number, plus one in the first chunk of its range.
const WRITER: usize = 1;
/// The head of the list of steps that read the cell since.
const READERS: usize = 2;

/// What every chunk holds at the end.
pub(super) struct Memory<'a> {
    layout: &'a Layout,
    cells: Vec<Cell>,
    pub values: Values,
    /// The first such read. It is a defect only where no race explains it.
    pub uninitialized: Option<Access>,
    pub overwrites_input: bool,
}

impl Memory<'_> {
    pub fn value(&self, address: Address) -> Option<Value> {
        let cell = self.layout.cell(address);
        self.cells[cell as usize][VALUE].checked_sub(1).or_else(|| {
            let chunk = self.layout.input_chunk(address.rank, cell)?;
            Some(self.values.input(Contribution { rank: address.rank, chunk }))
        })
    }

    pub fn writer(&self, address: Address) -> Option<u32> {
        let cell = &self.cells[self.layout.cell(address) as usize];
        cell[WRITER].checked_sub(1).map(|writer| writer / 2)
    }
}

struct Reader {
    step: u32,
    next: u32,
}

struct Replay<'a, 'g> {
    graph: &'g Graph<'g>,
    memory: Memory<'a>,
    readers: Vec<Reader>,
    conflicts: Conflicts,
}

pub(super) fn run<'a>(
    layout: &'a Layout,
    graph: &Graph,
) -> Result<(Memory<'a>, Conflicts), Defect> {
    let memory = Memory {
        layout,
        cells: vec![[0; 3]; layout.cells as usize],
        values: Values::new(layout.ranks(), layout.input_chunks),
        uninitialized: None,
        overwrites_input: false,
    };
    let mut replay =
        Replay { graph, memory, readers: Vec::new(), conflicts: Conflicts::new(graph.len()) };
    for &step in &graph.order {
        let Some(transfer) = graph.transfer(step) else { continue };
        if let Some((first, second)) = layout.partial_overlap(transfer) {
            return Err(Defect::Overlap { site: graph.site(step), first, second });
        }
        replay.apply(step, transfer);
    }
    Ok((replay.memory, replay.conflicts))
}

impl Replay<'_, '_> {
    fn apply(&mut self, step: u32, transfer: &Move) {
        let copied_from = match transfer.sources[..] {
            [source] => self.memory.writer(source),
            _ => None,
        };
        self.conflicts.trace_copy(step, copied_from.unwrap_or(NONE));
        // Operands coincide or are disjoint, so each offset stands alone.
        for offset in 0..transfer.chunks {
            let at = |start: &Address| Address { chunk: start.chunk + offset, ..*start };
            let operands: Operands =
                transfer.sources.iter().map(|source| self.read(step, at(source))).collect();
            let value = self.memory.values.fold(operands);
            for destination in &transfer.destinations {
                self.write(step, at(destination), value, offset == 0);
            }
        }
    }

    fn read(&mut self, step: u32, address: Address) -> Value {
        let cell = &mut self.memory.cells[self.memory.layout.cell(address) as usize];
        if let Some(writer) = cell[WRITER].checked_sub(1) {
            self.conflicts.read_after_write(self.graph, writer / 2, step, writer % 2 == 1);
        }
        let latest = cell[READERS].checked_sub(1).map(|head| &mut self.readers[head as usize]);
        match latest {
            // Whatever follows this read follows the lane's earlier one.
            Some(reader) if self.graph.lane(reader.step) == self.graph.lane(step) => {
                reader.step = step;
            }
            _ => {
                self.readers.push(Reader { step, next: cell[READERS] });
                cell[READERS] = self.readers.len() as u32;
            }
        }
        self.memory.value(address).unwrap_or_else(|| {
            let read = Access { site: self.graph.site(step), address, writes: false };
            self.memory.uninitialized.get_or_insert(read);
            // Any value will do, since the plan is refused.
            0
        })
    }

    fn write(&mut self, step: u32, address: Address, value: Value, first_chunk: bool) {
        let layout = self.memory.layout;
        self.memory.overwrites_input |=
            address.buffer == Buffer::Input && layout.placement == Placement::OutOfPlace;
        let cell = &mut self.memory.cells[layout.cell(address) as usize];
        let mut link = cell[READERS];
        // Each reader follows the last writer, so following them is enough.
        if let (0, Some(writer)) = (link, cell[WRITER].checked_sub(1)) {
            self.conflicts.overwrite(self.graph, writer / 2, step);
        }
        while let Some(index) = link.checked_sub(1) {
            let reader = &self.readers[index as usize];
            self.conflicts.overwrite(self.graph, reader.step, step);
            link = reader.next;
        }
        *cell = [value + 1, 2 * step + u32::from(first_chunk) + 1, 0];
    }
}

//! Lays each rank's named scratch buffers end to end.

use ringfence_plan::{Address, Buffer};
use rustc_hash::FxHashMap;

use crate::{Location, Program};

pub(crate) struct Memory {
    /// For one instance, by rank.
    pub scratch_chunks: Vec<u32>,
    starts: FxHashMap<(i32, u32), u32>,
}

impl Memory {
    pub fn of(program: &Program) -> Self {
        let scratch_chunks = vec![0; program.header.ranks as usize];
        let mut memory = Self { scratch_chunks, starts: FxHashMap::default() };
        for (rank, buffer, length) in program.scratch_buffers() {
            let start = memory.reserve(rank as u32, length);
            memory.starts.insert((rank, buffer), start.chunk);
        }
        memory
    }

    pub fn reserve(&mut self, rank: u32, chunks: u32) -> Address {
        let end = &mut self.scratch_chunks[rank as usize];
        Address { rank, buffer: Buffer::Scratch, chunk: std::mem::replace(end, *end + chunks) }
    }

    pub fn address(&self, Location { rank, buffer, index }: Location) -> Address {
        let (buffer, start) = match buffer {
            Location::INPUT => (Buffer::Input, 0),
            Location::OUTPUT => (Buffer::Output, 0),
            scratch => (Buffer::Scratch, self.starts[&(rank, scratch)]),
        };
        Address { rank: rank as u32, buffer, chunk: start + index as u32 }
    }
}

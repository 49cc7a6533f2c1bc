//! Which thread block runs each half, and which halves may fuse.

use super::ops::Half;

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub rank: u32,
    /// The peers that the block sends to and receives from.
    pub peers: [Option<u32>; 2],
    pub channel: u32,
}

pub(super) struct Routes {
    pub blocks: Vec<Route>,
    /// Each half's block. A local op may have none yet.
    block_of: Vec<Option<u32>>,
    /// For each op, a send in the same block that its receive may fuse with.
    forward: Vec<Option<u32>>,
}

impl Routes {
    pub fn new(ops: usize) -> Self {
        Self { blocks: Vec::new(), block_of: vec![None; 2 * ops], forward: vec![None; ops] }
    }

    pub fn add_block(&mut self, rank: u32, channel: u32) -> usize {
        self.blocks.push(Route { rank, peers: [None; 2], channel });
        self.blocks.len() - 1
    }

    pub fn block(&self, half: Half) -> Option<usize> {
        self.block_of[half].map(|block| block as usize)
    }

    pub fn assign(&mut self, half: Half, block: usize) {
        self.block_of[half] = Some(block as u32);
    }

    pub fn forward(&self, receive: Half) -> Option<Half> {
        self.forward[receive / 2].map(|send| send as Half)
    }

    pub fn set_forward(&mut self, receive: Half, send: Option<Half>) {
        self.forward[receive / 2] = send.map(|send| send as u32);
    }
}

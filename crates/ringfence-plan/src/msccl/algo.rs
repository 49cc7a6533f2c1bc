//! A schedule as MSCCL XML states it. Each `at` is the byte at which the element's tag starts.

use std::ops::Range;

use crate::{Buffer, Collective, Placement};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Algo {
    pub name: Option<String>,
    /// The collective, as the file spells it.
    pub coll: String,
    pub protocol: Protocol,
    pub channels: u32,
    /// The chunks in the longer of the caller's buffers.
    pub chunks: u32,
    pub in_place: bool,
    pub out_of_place: Option<bool>,
    pub min_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
    /// In order of rank.
    pub gpus: Vec<Gpu>,
    /// In order of rank and id.
    pub blocks: Vec<Block>,
    pub steps: Vec<Instruction>,
    pub at: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Simple,
    Ll,
    Ll128,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The declared lengths of input, output and scratch.
    pub chunks: [u32; 3],
    pub blocks: Range<usize>,
    pub at: u32,
}

/// A thread block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub rank: u32,
    pub id: u32,
    pub send: Option<u32>,
    pub recv: Option<u32>,
    pub channel: u32,
    pub steps: Range<usize>,
    pub at: u32,
}

/// A `step` element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub kind: Kind,
    pub source: Operand,
    pub destination: Operand,
    pub count: u32,
    pub dependency: Option<Dependency>,
    /// `hasdep`: whether the block reports its progress after this step.
    pub reports: bool,
    /// An index into [`Algo::blocks`].
    pub block: u32,
    pub at: u32,
}

/// An operand that its step does not use may hold anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub buffer: Buffer,
    pub offset: i32,
}

/// A step of a block on the same rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub block: u32,
    pub step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    Receive,
    ReceiveCopySend,
    ReceiveReduceSend,
    ReceiveReduceCopy,
    ReceiveReduceCopySend,
    Copy,
    Reduce,
    Nop,
}

impl Kind {
    pub const NAMES: [(&'static str, Self); 9] = [
        ("s", Self::Send),
        ("r", Self::Receive),
        ("rcs", Self::ReceiveCopySend),
        ("rrs", Self::ReceiveReduceSend),
        ("rrc", Self::ReceiveReduceCopy),
        ("rrcs", Self::ReceiveReduceCopySend),
        ("cpy", Self::Copy),
        ("re", Self::Reduce),
        ("nop", Self::Nop),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    pub fn sends(self) -> bool {
        use Kind::*;
        matches!(self, Send | ReceiveCopySend | ReceiveReduceSend | ReceiveReduceCopySend)
    }

    pub fn receives(self) -> bool {
        !matches!(self, Self::Send | Self::Copy | Self::Reduce | Self::Nop)
    }

    pub fn reads_source(self) -> bool {
        !matches!(self, Self::Receive | Self::ReceiveCopySend | Self::Nop)
    }

    pub fn writes_destination(self) -> bool {
        !matches!(self, Self::Send | Self::ReceiveReduceSend | Self::Nop)
    }
}

impl Protocol {
    pub const NAMES: [(&'static str, Self); 3] =
        [("Simple", Self::Simple), ("LL", Self::Ll), ("LL128", Self::Ll128)];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    /// How many messages a connection holds on an MSCCL runtime.
    pub fn slots(self) -> u32 {
        if self == Self::Simple { 2 } else { 8 }
    }

    /// The payload of one slot, with the default buffers on NVIDIA GPUs.
    pub(super) fn slot_bytes(self) -> u64 {
        match self {
            Self::Simple => 2 << 20,
            Self::Ll => 32 << 10,
            Self::Ll128 => 576_000,
        }
    }
}

pub(super) const BUFFER_NAMES: [(&str, Buffer); 3] =
    [("i", Buffer::Input), ("o", Buffer::Output), ("s", Buffer::Scratch)];

/// The attribute that declares each buffer's length.
pub(super) const LENGTH_ATTRIBUTES: [&str; 3] = ["i_chunks", "o_chunks", "s_chunks"];

impl Operand {
    pub(super) fn buffer_name(self) -> &'static str {
        BUFFER_NAMES[self.buffer as usize].0
    }

    /// `count` chunks from here, such as `o[3]` or `i[0..4]`.
    pub fn range(self, count: u32) -> String {
        let (buffer, start) = (self.buffer_name(), i64::from(self.offset));
        match count {
            1 => format!("{buffer}[{start}]"),
            _ => format!("{buffer}[{start}..{}]", start + i64::from(count)),
        }
    }
}

impl Instruction {
    /// The operands that this step uses, each with the attribute that holds its offset.
    pub fn operands(&self) -> impl Iterator<Item = (Operand, &'static str)> + use<> {
        let source = self.kind.reads_source().then_some((self.source, "srcoff"));
        let destination = self.kind.writes_destination().then_some((self.destination, "dstoff"));
        source.into_iter().chain(destination)
    }
}

/// The collective that a `coll` attribute names.
pub fn collective_named(coll: &str) -> Collective {
    match coll {
        "allreduce" => Collective::AllReduce,
        "allgather" => Collective::AllGather,
        "reducescatter" | "reduce_scatter" => Collective::ReduceScatter,
        "alltoall" => Collective::AllToAll,
        "broadcast" => Collective::Broadcast,
        "reduce" => Collective::Reduce,
        "gather" => Collective::Gather,
        "scatter" => Collective::Scatter,
        _ => Collective::Custom,
    }
}

impl Algo {
    pub fn collective(&self) -> Collective {
        collective_named(&self.coll)
    }

    pub fn placements(&self) -> Vec<Placement> {
        let out_of_place = !self.in_place || self.out_of_place == Some(true);
        let offered = [(self.in_place, Placement::InPlace), (out_of_place, Placement::OutOfPlace)];
        offered.into_iter().filter(|offer| offer.0).map(|offer| offer.1).collect()
    }

    /// The real length of the caller's input or output.
    pub fn user_chunks(&self, buffer: Buffer) -> u32 {
        let ranks = if self.collective().is_share(buffer) { self.gpus.len() as u32 } else { 1 };
        self.chunks / ranks
    }

    pub fn block_of(&self, step: usize) -> &Block {
        &self.blocks[self.steps[step].block as usize]
    }

    /// The step's `s` attribute.
    pub fn index_in_block(&self, step: usize) -> usize {
        step - self.block_of(step).steps.start
    }

    /// The step that a dependency on `rank` names, if there is one.
    pub(super) fn find(&self, rank: u32, dependency: Dependency) -> Option<usize> {
        let block = self.gpus[rank as usize].blocks.clone().nth(dependency.block as usize)?;
        self.blocks[block].steps.clone().nth(dependency.step as usize)
    }

    /// Such as `rank 2 block 0 step 5`.
    pub fn step_name(&self, step: usize) -> String {
        let Block { rank, id, .. } = self.block_of(step);
        format!("rank {rank} block {id} step {}", self.index_in_block(step))
    }
}

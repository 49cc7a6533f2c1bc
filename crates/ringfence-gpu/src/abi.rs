//! What the kernels are given, and the memory that they share with the host. `kernels/abi.cuh`
//! holds the same structures. Every `u64` that names memory is a device address.

use std::sync::atomic::{AtomicU32, AtomicU64};

use ringfence_core::Fingerprint;
pub use ringfence_plan::passes::Extra;

/// One warp exchanges headers with all peers at once.
pub const MAX_RANKS: usize = 32;
pub const MAX_BLOCKS: usize = 128;
pub const MAX_CHANNELS: usize = 64;
/// One to and one from each rank.
pub const CONNECTIONS: usize = 2 * MAX_RANKS;
pub const HANDOFF_STEPS: usize = 16;
pub const BATCH_STEPS: usize = 64;
pub const BATCH_OPERANDS: usize = 128;
pub const FIFO_SLOTS: u64 = 4;
/// A message takes a further channel for each this many bytes.
pub const CHANNEL_BYTES: u64 = 32 << 10;
pub const VECTOR_BYTES: u64 = 16;
/// What one warp moves in one step.
pub const ROW_BYTES: u64 = 32 * VECTOR_BYTES;
pub const INBOX_BYTES: u64 = 256;
/// How many vectors each thread carries in a one-shot.
pub const ONE_SHOT_TURNS: u64 = 4;
/// The lines of one block of up to 256 threads: twice its vectors, for each of two calls.
pub const LINES_BYTES: u64 = 4 * ONE_SHOT_TURNS * 256 * VECTOR_BYTES;
pub const LINK_BYTES: u64 = 256;
/// The kernels' own counters. After them comes the number of finished blocks in each queue.
pub const LOCAL_BYTES: usize = 8 * (3 + 2 * MAX_BLOCKS + CONNECTIONS * MAX_CHANNELS);

/// Types that share their arithmetic.
#[derive(Clone, Copy, Default)]
#[repr(u32)]
pub enum Family {
    #[default]
    Int8,
    Int16,
    Int32,
    Int64,
    Float8,
    Float16,
    Bfloat16,
    Float32,
    Float64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Operator {
    #[default]
    Sum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Arithmetic {
    pub family: Family,
    /// 1 for signed integers and for e4m3.
    pub variant: u16,
    /// 1 where the tuned sum may serve: `f32`, `f16` and `bf16`.
    pub tuned: u8,
    /// 1 where a fold rounds after each operand, as the steps of a schedule do.
    pub stepwise: u8,
    pub op: Operator,
    /// 0 unless the call is an average.
    pub divisor: u32,
    /// In the accumulator's bits. Ignored where there is a `factor_address`.
    pub factor: u64,
    pub factor_address: u64,
}

/// A kernel that has waited a millisecond for a peer renews this every millisecond.
#[repr(C)]
pub struct Stall {
    pub milliseconds: AtomicU64,
    /// The collective's number, or 0 in a send or a receive.
    pub number: AtomicU64,
    pub call: [AtomicU64; 3],
}

/// What one rank's kernels tell its host.
#[repr(C)]
pub struct Report {
    pub stalls: [Stall; MAX_RANKS],
    /// One of the constants below, or 0. It says what `rows` hold.
    pub mismatch: AtomicU64,
    pub number: AtomicU64,
    pub rows: [[AtomicU64; 3]; MAX_RANKS],
}

impl Report {
    /// Each rank's fingerprint.
    pub const CALLS: u64 = 1;
    /// A fingerprint's first word with the sender as root; the bytes sent, shifted past a byte that
    /// holds their type; the bytes expected.
    pub const LENGTHS: u64 = 2;
    /// Each rank's ticket.
    pub const REPLAYS: u64 = 3;
    /// The call's fingerprint; then 1 for its input or 0 for its output, an element's index, and its bits.
    pub const NOT_FINITE: u64 = 4;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct HostLink {
    pub local: u64,
    pub report: u64,
    pub abort: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Ranks {
    pub host: HostLink,
    pub rank: u32,
    pub ranks: u32,
    /// 1 where flags need system scope.
    pub system: u32,
    /// 1 where blocks count themselves as finished. Those in a graph do not.
    pub counted: u32,
    pub arenas: [u64; MAX_RANKS],
}

/// Rows of `length` elements, to add to their residual and replace with their norm.
#[repr(C)]
pub struct Norm {
    pub sums: u64,
    pub residual: u64,
    pub weight: u64,
    pub rows: u64,
    pub length: u32,
    pub epsilon: f32,
    pub family: Family,
    pub unused: u32,
}

/// A move of `count` values from the first `sources` operands to the next. The operand at index
/// `exact` holds elements, and the others hold the 8-bit format.
#[repr(C)]
pub struct Quantized {
    /// As in [`Handoff`].
    pub finished: u64,
    pub count: u64,
    pub sources: u32,
    pub exact: u32,
    /// 1 if the source that holds elements is replaced with what rounding lost.
    pub keeps_errors: u32,
    pub family: Family,
    pub operands: [u64; MAX_RANKS + 1],
}

/// A piece of a call's buffer, to look for NaNs and infinities in.
#[repr(C)]
pub struct Finite {
    pub host: HostLink,
    pub address: u64,
    pub bytes: u64,
    pub element_bytes: u64,
    /// The index of the piece's first element in the buffer.
    pub first_element: u64,
    /// As in [`ringfence_core::finite::FiniteTest`].
    pub mask: u64,
    pub lowest: u64,
    pub signs: u64,
    pub is_input: u64,
    pub number: u64,
    pub call: [u64; 3],
}

/// One block of a rank's input and output.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Side {
    pub input: u64,
    pub input_bytes: u64,
    pub output: u64,
    pub output_bytes: u64,
}

/// The block of this index, and the chunks that the rank of this index touches, as it sees them.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Peer {
    pub side: Side,
    pub offered_input: u64,
    pub offered_output: u64,
    /// The length of the chunk of input.
    pub offered_bytes: u64,
}

/// One rank's moves in a tuned kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct OperandMask {
    /// A bit for each rank that is read, and for each that is written.
    pub sources: u32,
    pub destinations: u32,
    /// 1 if each source is copied to its own block of output, 0 if they are folded.
    pub pulls: u32,
    /// The fold takes only the share of this index, among `shares`, of its operands.
    pub shares: u32,
    pub share: u32,
    pub unused: u32,
}

/// A compiled plan, and how the call's blocks divide into its chunks: `slices` stretches with
/// chunks of `slice_chunk_bytes`, and then one with chunks of `chunk_bytes`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Program {
    pub words: u64,
    pub waves: u32,
    pub widest_tile: u32,
    pub chunks_per_block: u32,
    pub slice_chunk_bytes: u32,
    pub slices: u64,
    pub chunk_bytes: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct Collective {
    /// The addresses of the counters and of the poison word. They are also a second argument.
    pub start: [u64; 2],
    pub call: Fingerprint,
    /// The columns of each block in a one-shot call, or else 0.
    pub one_shot_tile: u32,
    /// 0 unless every peer has mapped what it would touch. Else the direct plan that this rank offers:
    /// 1 for a built-in, 2 or 3 for a schedule by its placement. Unless all offer one, `program` runs.
    pub offered: u32,
    /// 1 where each pair of ranks has a length of its own.
    pub varied: u32,
    /// Offsets in an arena, and the length of each block's part of the work area.
    pub inboxes: u32,
    pub lines: u64,
    pub work: u64,
    pub stripe: u64,
    pub fold_bytes: u64,
    pub arithmetic: Arithmetic,
    pub mask: OperandMask,
    pub program: Program,
    /// Where it has words, it runs in place of `mask`, on blocks of `fold_bytes`.
    pub direct_program: Program,
    /// Where it has words, it runs in place of `program` if the ranks chose different schedules.
    pub fallback: Program,
    pub group: Ranks,
    pub peers: [Peer; MAX_RANKS],
}

/// A move whose sources and then destinations are listed from `operands[first]`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Step {
    pub bytes: u64,
    pub first: u16,
    pub sources: u16,
    pub destinations: u16,
    pub extra: Extra,
}

/// Runs `steps` independent moves or, if there are none, `program` on `sides`.
#[repr(C)]
pub struct Solo {
    pub host: HostLink,
    /// The first of `gates` words that must all hold `ticket`.
    pub ready: u64,
    pub gates: u32,
    pub ticket: u32,
    pub steps: u32,
    pub unused: u32,
    pub longest: u64,
    pub work: u64,
    pub stripe: u64,
    pub arithmetic: Arithmetic,
    pub program: Program,
    pub batch: [Step; BATCH_STEPS],
    pub operands: [u64; BATCH_OPERANDS],
    /// Each rank's first block, and the distance to its next.
    pub sides: [Side; MAX_RANKS],
    pub strides: [u64; MAX_RANKS],
}

impl Solo {
    pub fn new(host: HostLink, arithmetic: Arithmetic) -> Self {
        // SAFETY: every field is an integer, or an enum with a variant of 0.
        Self { host, arithmetic, ..unsafe { std::mem::zeroed() } }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Message {
    pub address: u64,
    pub bytes: u64,
    /// Where the receiver has mapped a send's buffer, or 0. Through the proxy, the word to post.
    pub offer: u64,
    /// The start of the call's fingerprint.
    pub kind: u32,
    /// A bit for each type that a receive may be sent.
    pub accepted_types: u32,
}

/// A word that a stream waits on until it is not zero.
#[derive(Default)]
#[repr(C, align(8))]
pub struct Gate {
    /// Set to let the stream pass, and then cleared. A graph repeats the values that it captured, so
    /// they cannot count.
    pub ticket: AtomicU32,
    /// Set by a CPU thread after a failure, and never cleared.
    pub forced: AtomicU32,
}

/// How a stream and the proxy take turns on one slot of pinned memory.
#[derive(Default)]
#[repr(C)]
pub struct ProxyFlags {
    /// The stream stores what it wants done, and the proxy clears that.
    pub posted: AtomicU64,
    /// The proxy opens it when that is done.
    pub gate: Gate,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Connection {
    pub peer: u8,
    pub sends: u8,
    pub first: u8,
    pub messages: u8,
    pub queue: u32,
    /// Its `FIFO_SLOTS` slots of pinned memory, or 0 if it does not go through the proxy.
    pub proxy_slots: u64,
}

/// What a kernel does of each send. One that offers its buffer ends by waiting until that has been read.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum SendPart {
    Whole,
    Start,
    End,
}

#[repr(C)]
pub struct Exchange {
    pub channels: u32,
    pub slot_bytes: u32,
    pub send_part: SendPart,
    pub unused: u32,
    /// Offsets in an arena.
    pub links: u64,
    pub fifos: u64,
    /// `FIFO_SLOTS` of them for each queue.
    pub proxy_flags: u64,
    pub proxy_slot_bytes: u64,
    pub group: Ranks,
    pub connections: [Connection; CONNECTIONS],
    pub messages: [Message; CONNECTIONS],
}

/// A copy. Without `from`, it posts `bytes` to the flags at `to`. Without `to`, it waits at their gate.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct HandoffStep {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct Handoff {
    /// Where each block counts itself as finished, or 0.
    pub finished: u64,
    pub count: u64,
    pub steps: [HandoffStep; HANDOFF_STEPS],
}

#[cfg(test)]
mod tests;

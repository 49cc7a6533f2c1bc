//! Collectives in which each rank runs a kernel of its own.
//!
//! A short call is a one-shot. For a longer one, each rank offers its buffers if its peers have
//! mapped them. The kernels run the direct plan if all did, and the buffered plan otherwise.
//! Where ranks may have chosen different schedules, the launch also carries the built-in.

use std::time::{Duration, Instant};

use ringfence_core::{Call, CallKind, Result};
use ringfence_plan::Placement;
use ringfence_plan::algorithms::Algorithm;

use super::{Job, Launcher};
use crate::abi::{self, MAX_RANKS, ROW_BYTES};
use crate::buffers::{Buffers, Checked, Piece};
use crate::deadline::back_off;
use crate::pointer::Allocation;
use crate::program::Source;
use crate::resources::Resources;
use crate::sharing::Sharing;
use crate::tuned::{Touched, Tuned};

/// A graph keeps the offers that it was captured with, so they are worth a short wait.
const MAPPING_WAIT: Duration = Duration::from_millis(200);
/// Of all ranks together. Starting early saves microseconds, but the blocks then land wherever their
/// predecessor has left room, and that costs a longer call 7% of its speed.
const EARLY_START_BYTES: u64 = 128 << 20;

impl Launcher {
    /// Returns the number of blocks launched.
    ///
    /// # Safety
    /// The job's buffers stay valid until its stream has passed the call.
    #[inline]
    pub(super) unsafe fn run_spinning(&mut self, job: &Job<'_>) -> Result<u32> {
        let (gpu, Job { selection, choice, buffers, .. }) = (&self.gpu, job);
        let (call, layout, bytes) = (&selection.call, &gpu.layout, job.block_bytes());
        let mut launch = abi::Collective {
            start: [gpu.group.host.local, gpu.group.arenas[gpu.rank()]],
            call: job.compared.fingerprint(),
            varied: (call.kind == CallKind::AllToAllV).into(),
            inboxes: layout.inboxes as u32,
            lines: layout.lines,
            work: layout.work,
            stripe: 2 * layout.half_stripe(),
            arithmetic: job.arithmetic,
            group: abi::Ranks { counted: (!job.stream.is_captured()).into(), ..gpu.group },
            ..Default::default()
        };
        (0..buffers.blocks).for_each(|block| launch.peers[block].side = buffers.side(block));

        let mut blocks = grid(gpu, call, bytes);
        let mut program = |source: Source<'_>| self.programs.get(source, call, bytes, job.stream);
        let built_in = || self.catalog.general(call, choice.buffered);
        if let Some(schedule) = &selection.schedule {
            launch.program = program(Source::Schedule { schedule, direct: false, apart: false })?;
            if selection.may_fall_back() {
                launch.fallback = program(Source::Builtin(&*built_in()?))?;
            } else {
                let row = u64::from(launch.program.chunks_per_block) * ROW_BYTES;
                blocks = bytes.div_ceil(row).clamp(1, blocks.into()) as u32;
            }
            if gpu.limits.tuned && choice.offers_buffers && !buffers.is_listed() {
                launch.direct_program =
                    program(Source::Schedule { schedule, direct: true, apart: true })?;
                launch.fold_bytes = bytes;
                // The other blocks follow the first.
                let firsts = [Touched { input: Some(0), output: Some(0) }; MAX_RANKS];
                if offer_to_all(&mut launch, &firsts[..gpu.ranks()], job, &mut self.sharing) {
                    launch.offered = 2 + u32::from(selection.placement == Placement::InPlace);
                }
            }
        } else if choice.tuned == Some(Algorithm::OneShot) {
            let turn = gpu.kernels.one_shot_turn(gpu.ranks());
            let tile = bytes.div_ceil(turn * u64::from(layout.blocks)).max(1) * turn;
            (blocks, launch.one_shot_tile) = (bytes.div_ceil(tile).max(1) as u32, tile as u32);
            let tuned = self.catalog.tuned(call, Algorithm::OneShot, selection.placement)?;
            follow(&mut launch, tuned, job);
            for peer in 0..gpu.ranks() {
                offer(&mut launch, &tuned.touched, buffers, peer, |_, piece| Some(piece.address));
            }
        } else {
            launch.program = program(Source::Builtin(&*built_in()?))?;
            if let Some(direct) = choice.tuned {
                let tuned = self.catalog.tuned(call, direct, selection.placement)?;
                follow(&mut launch, tuned, job);
                launch.offered =
                    offer_to_all(&mut launch, &tuned.touched, job, &mut self.sharing).into();
            }
        }
        let early = starts_early(gpu, call.longer_bytes(gpu.ranks()));
        // SAFETY: the launch names only the communicator's memory and the job's buffers.
        unsafe { gpu.kernels.collective.start([blocks, 1], &launch, job.stream, early)? };
        Ok(blocks)
    }
}

/// Whether a kernel on so many bytes should start before its predecessor has ended.
#[inline]
pub(super) fn starts_early(gpu: &Resources, bytes: u64) -> bool {
    bytes <= EARLY_START_BYTES / gpu.ranks() as u64
}

/// The number of blocks, which depends only on what ranks agree on.
#[inline]
fn grid(gpu: &Resources, call: &Call, bytes: u64) -> u32 {
    const BLOCK_BYTES: u64 = 8 * ROW_BYTES;
    let copies = match call.kind {
        CallKind::AllToAllV => return gpu.layout.blocks,
        CallKind::AllToAll => gpu.ranks() as u64,
        _ => 1,
    };
    (bytes * copies).div_ceil(BLOCK_BYTES).clamp(1, gpu.layout.blocks.into()) as u32
}

#[inline]
fn follow(launch: &mut abi::Collective, tuned: &Tuned, job: &Job<'_>) {
    launch.mask = tuned.mask;
    launch.fold_bytes = match job.selection.call.kind {
        // Their blocks may differ in length.
        CallKind::AllGather => job.buffers.input.block(0).bytes,
        CallKind::ReduceScatter => job.buffers.output.block(0).bytes,
        _ => job.block_bytes(),
    };
}

/// Tells `peer` where the chunks are that it touches. False if `locate` finds no address for one.
#[inline]
fn offer(
    launch: &mut abi::Collective,
    touched: &[Touched],
    buffers: &Buffers,
    peer: usize,
    mut locate: impl FnMut(Option<&Allocation>, Piece) -> Option<u64>,
) -> bool {
    let mut find = |buffer: &Checked, chunk: Option<u32>| {
        let block = if buffers.blocks == 1 { 0 } else { chunk.unwrap_or(0) as usize };
        let piece = chunk.map_or_else(Piece::default, |_| buffer.block(block));
        (
            if piece.bytes == 0 { Some(0) } else { locate(buffer.allocation(block), piece) },
            piece.bytes,
        )
    };
    let (touched, entry) = (touched[peer], &mut launch.peers[peer]);
    let (input, bytes) = find(&buffers.input, touched.input);
    let (output, _) = find(&buffers.output, touched.output);
    (entry.offered_input, entry.offered_bytes) = (input.unwrap_or(0), bytes);
    entry.offered_output = output.unwrap_or(0);
    input.is_some() && output.is_some()
}

#[inline]
fn offer_to_all(
    launch: &mut abi::Collective,
    touched: &[Touched],
    job: &Job<'_>,
    sharing: &mut Sharing,
) -> bool {
    let mut began = None;
    loop {
        let (mut offered, mut hopeless) = (true, false);
        for peer in 0..touched.len() {
            let is_own = peer == launch.group.rank as usize;
            offered &= offer(launch, touched, &job.buffers, peer, |allocation, piece| {
                if is_own {
                    return Some(piece.address);
                }
                let slot = sharing.export(allocation?);
                hopeless |= slot.is_none();
                sharing.offer(slot?, piece.address, peer)
            });
        }
        if offered || hopeless || !job.stream.is_captured() {
            return offered;
        }
        let began = *began.get_or_insert_with(Instant::now);
        if began.elapsed() > MAPPING_WAIT {
            return false;
        }
        back_off(began);
        sharing.follow_all(false);
    }
}

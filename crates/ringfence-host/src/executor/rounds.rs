//! The tuned path, for plans that match [`Rounds`].
//!
//! Chunks are contiguous runs of the caller's buffers, and each epoch moves one slice of every
//! chunk. A tiny single-shot call keeps its shared buffer in the note, beside the fingerprint.
//!
//! A rank whose buffers peers can map offers them in its first note, and starts on the direct
//! plan. Whether it can is local knowledge, so it is no part of the fingerprint: if only some
//! ranks offer, all start again on the staged plan, having written nothing but their stages.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{Ordering, fence};

use ringfence_plan::builtin::{Algorithm, Shape};
use ringfence_plan::{Address, Buffer, Collective, Placement};
use ringfence_proto::{Blocks, CallKind, Choice, Factor, Request, Result, Rounds, Span, Transfer};

use super::mover::{Mover, Workspace, factor_of, scale};
use super::programs::{ProgramId, Programs};
use super::seat::Seat;
use crate::arena::NOTE_BYTES;
use crate::group::Group;
use crate::heap::{Imports, Location};
use crate::transport::{Prepared, Progress};

/// Below this, a second meeting costs more than the copies that the direct plan saves.
const DIRECT_MIN_BYTES: usize = 32 << 10;
/// Long enough to hide the meetings, short enough for a poll to return soon.
const DIRECT_SLICE_BYTES: usize = 4 << 20;
/// What a rank stages in one epoch, at most.
const STAGED_BYTES: usize = 1 << 20;
const LINE: usize = 64;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Offer {
    made: u64,
    input: Location,
    output: Location,
}

#[inline]
fn may_go_direct(prepared: &Prepared, ranks: usize) -> bool {
    let call = &prepared.call;
    ranks > 1 && !call.premultiplied && call.count as usize * call.dtype.size() >= DIRECT_MIN_BYTES
}

/// Where peers can find this rank's buffers, if they can.
#[inline]
pub fn offer(group: &Group, request: &Request, prepared: &Prepared) -> Option<Offer> {
    let swaps_in_place =
        request.kind == CallKind::AllToAll && prepared.placement == Placement::InPlace;
    if !may_go_direct(prepared, group.size()) || swaps_in_place {
        return None;
    }
    let locate = |blocks: &Blocks, used: bool| match blocks {
        _ if !used => Some(Location::default()),
        Blocks::Whole(span) => {
            group.process.heap.locate(span.address, span.count * request.dtype.size())
        }
        _ => None,
    };
    let input = locate(&request.input, request.has_input(group.rank()))?;
    let output = locate(&request.output, request.has_output(group.rank()))?;
    Some(Offer { made: 1, input, output })
}

/// How a program's chunks and slices fall on the call's bytes.
#[derive(Clone, Copy, Default)]
struct Geometry {
    /// Of the longer buffer, were its blocks even.
    total: usize,
    /// Of the longest chunk.
    chunk: usize,
    /// Also the distance between chunks of a shared buffer.
    slice: usize,
    in_note: bool,
}

#[derive(Default)]
pub struct RoundsRun {
    programs: Programs,
    program: ProgramId,
    geometry: Geometry,
    /// What to start again on if the ranks' offers differ. `None` in calls that carry no offers.
    fallback: Option<(ProgramId, Geometry)>,
    offer: Offer,
    /// Bytes of each chunk that earlier epochs moved.
    done: usize,
    round: usize,
    at_meeting: bool,
    /// Each peer's input and output, under the direct plan.
    peer_buffers: Vec<[usize; 2]>,
    imports: Vec<Imports>,
    premultiplied: Workspace,
}

impl RoundsRun {
    pub fn new(ranks: usize) -> Self {
        let imports = (0..ranks).map(|_| Imports::default()).collect();
        Self { peer_buffers: vec![[0; 2]; ranks], imports, ..Self::default() }
    }

    #[inline]
    pub fn begin(
        &mut self,
        seat: &Seat,
        request: &Request,
        prepared: &Prepared,
        collective: Collective,
        choice: Choice,
    ) -> Result<()> {
        let (group, Prepared { call, placement, .. }) = (seat.group(), prepared);
        let (ranks, bytes) = (group.size(), call.count as usize * call.dtype.size());
        let mut load = |algorithm, slice_bytes| -> Result<_> {
            let shape = Shape {
                collective,
                algorithm,
                placement: *placement,
                ranks: ranks as u32,
                root: call.root,
            };
            let id = self.programs.find(shape, group.rank())?;
            Ok((id, Geometry::new(&self.programs[id], call.kind.has_blocks(), bytes, slice_bytes)))
        };
        let staged = load(choice.algorithm, choice.slice_bytes)?;
        let offer = offer(group, request, prepared);
        (self.program, self.geometry) = match offer {
            Some(_) => load(Algorithm::Direct, DIRECT_SLICE_BYTES)?,
            None => staged,
        };
        self.fallback = may_go_direct(prepared, ranks).then_some(staged);
        self.offer = offer.unwrap_or_default();
        (self.done, self.round, self.at_meeting) = (0, 0, false);
        Ok(())
    }

    /// Runs up to one epoch.
    ///
    /// # Safety
    /// As for [`crate::Collectives::poll`].
    #[inline]
    pub unsafe fn poll(
        &mut self,
        seat: &mut Seat,
        mover: &mut Mover,
        request: &Request,
        spins: u32,
    ) -> Result<Progress> {
        // SAFETY: the factor is one of the request's buffers.
        let factor = unsafe { factor_of(request) };
        let mut progress = Progress::Blocked;
        loop {
            if self.at_meeting {
                if !seat.has_met(spins)? {
                    return Ok(progress);
                }
                self.at_meeting = false;
                if !self.geometry.in_note {
                    seat.wake_peers();
                }
                if let Some(staged) = self.fallback.take()
                    && !self.settle_offers(seat)?
                {
                    ((self.program, self.geometry), self.round) = (staged, 0);
                    seat.next_epoch();
                }
            }
            progress = Progress::Moved;

            let factor =
                factor.map(|factor| (factor, self.premultiplied.reserve(self.geometry.slice)));
            let program = &self.programs[self.program];
            for transfer in &program.rounds[self.round] {
                // SAFETY: the caller lends its buffers, and the plan's proof covers the rest.
                unsafe { self.transfer(seat, mover, request, transfer, factor) };
            }
            self.round += 1;
            if self.round == program.rounds.len() {
                (self.done, self.round) = (self.done + self.geometry.slice, 0);
                if self.done >= self.geometry.chunk {
                    return Ok(Progress::Done);
                }
                seat.next_epoch();
                return Ok(Progress::Moved);
            }

            if self.fallback.is_some() {
                // SAFETY: a call large enough for offers keeps no data in its note, which is this
                // rank's to write until it arrives.
                unsafe {
                    with_exposed_provenance_mut::<Offer>(seat.note(seat.group().rank()))
                        .write(self.offer)
                };
            } else if program.direct {
                // A rank whose call failed has its buffers back, so what was just read may be anything.
                fence(Ordering::SeqCst);
                seat.group().failure().map_or(Ok(()), Err)?;
            }
            seat.arrive();
            self.at_meeting = true;
        }
    }

    /// Maps the peers' buffers if all offered. Returns whether the ranks are on the same plan.
    fn settle_offers(&mut self, seat: &Seat) -> Result<bool> {
        let group = seat.group();
        let offer_of = |rank| with_exposed_provenance::<Offer>(seat.note(rank));
        // SAFETY: every rank agreed on the call, so each wrote an offer before it arrived.
        let offers =
            (0..group.size()).filter(|&rank| unsafe { (*offer_of(rank)).made } != 0).count();
        if offers == group.size() {
            for rank in (0..group.size()).filter(|&rank| rank != group.rank()) {
                // SAFETY: as above.
                let Offer { input, output, .. } = unsafe { offer_of(rank).read() };
                let mut map =
                    |location| self.imports[rank].address(&group.neighbours[rank], location);
                self.peer_buffers[rank] = [map(input)?, map(output)?];
            }
        }
        Ok(offers == 0 || offers == group.size())
    }

    /// `factor` comes with the address of a slice of working space.
    #[inline(always)]
    unsafe fn transfer(
        &self,
        seat: &Seat,
        mover: &mut Mover,
        request: &Request,
        transfer: &Transfer,
        factor: Option<(Factor, usize)>,
    ) {
        let Geometry { total, chunk, slice, in_note } = self.geometry;
        let class = transfer.class as usize;
        let length = match (&request.input, &request.output) {
            (Blocks::Listed(spans), _) | (_, Blocks::Listed(spans))
                if !request.kind.is_rooted() =>
            {
                spans[class].count * request.dtype.size()
            }
            _ => total.saturating_sub(class * chunk).min(chunk),
        };
        let bytes = length.saturating_sub(self.done).min(slice);
        if bytes == 0 {
            return;
        }
        let own_rank = seat.group().rank();
        let locate = |address: &Address| {
            let (rank, index) = (address.rank as usize, address.chunk as usize);
            let is_output = address.buffer == Buffer::Output;
            self.done * usize::from(address.buffer != Buffer::Shared)
                + match (address.buffer, if is_output { &request.output } else { &request.input }) {
                    (Buffer::Shared, _) if in_note => seat.note(rank) + index * slice,
                    (Buffer::Shared, _) => seat.stage(rank) + index * slice,
                    _ if rank != own_rank => {
                        self.peer_buffers[rank][usize::from(is_output)] + index * chunk
                    }
                    (_, Blocks::Listed(spans)) => spans[index].address,
                    (_, Blocks::Whole(Span { address, .. })) => address + index * chunk,
                    (_, Blocks::None) => 0,
                }
        };
        let source = |address: &Address| match factor {
            Some((factor, space)) if address.buffer == Buffer::Input => {
                // SAFETY: the input holds these bytes, and the space holds a slice. A rank-order
                // fold has one source in this rank's input, so the space is not needed twice.
                unsafe { scale(request.dtype, locate(address), space, bytes, factor) };
                space
            }
            _ => locate(address),
        };
        // SAFETY: each operand is in a chunk of this class, which holds `bytes` at this offset.
        // The plan is free of races and of partial overlaps, and a built-in touches only buffers
        // that `Request::validate` required.
        unsafe {
            mover.transfer(
                transfer.sources.iter().map(source),
                transfer.destinations.iter().map(locate),
                bytes,
                true,
            )
        };
    }
}

impl Geometry {
    /// `bytes` is the length of a block if the buffers have `blocks`, or else of a whole buffer.
    #[inline]
    fn new(program: &Rounds, blocks: bool, bytes: usize, slice_bytes: usize) -> Self {
        let (chunks, shared) = (program.chunks as usize, program.shared_chunks as usize);
        let (total, chunk) = match chunks {
            1 => (bytes, bytes),
            _ if blocks => (bytes.saturating_mul(chunks), bytes),
            _ => (bytes, bytes.div_ceil(chunks).next_multiple_of(LINE)),
        };
        if program.single_shot && chunk.saturating_mul(shared) <= NOTE_BYTES {
            return Self { total, chunk, slice: chunk, in_note: true };
        }
        let mut slice = slice_bytes.min(chunk.next_multiple_of(LINE));
        if slice * shared > STAGED_BYTES {
            slice = STAGED_BYTES / shared / LINE * LINE;
        }
        Self { total, chunk, slice, in_note: false }
    }
}

//! Cuts a call on GPU memory where the communicator uses the network.
//!
//! Steps within the host run on the GPUs. Every other step runs on the CPU, on a copy in a *slot* of
//! pinned memory, so none may be longer than a slot.

use super::{Hierarchy, Phases, Step};
use crate::select::BuiltIn;
use crate::slicing::{CACHE_LINE, Slicer};
use crate::topology::{Subgroup, Topology};
use crate::{Blocks, CallKind, Error, ErrorKind, Request, Result, Selection, Span};

/// Up to this length, the CPUs fold a host's data sooner than its GPUs could meet twice.
const SHORT_BYTES: u64 = 16 << 10;

/// What the blocks of one step may take of a slot.
fn room(ranks: usize) -> usize {
    (ranks * (16 << 10)).max(4 << 20)
}

/// With space to align two blocks for each rank, and a factor.
pub fn proxy_slot_bytes(ranks: usize) -> usize {
    room(ranks) + (2 * ranks + 1) * CACHE_LINE
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuHierarchy {
    /// The CPUs run the call as it is.
    OneStep,
    /// Only each rank's share of a slice leaves its GPU.
    Phases(Hierarchy),
    /// The CPUs run the call on `length` elements of each block at a time. With `local_blocks`, the
    /// GPUs swap the blocks that stay on their host.
    Slices { length: usize, slices: usize, local_blocks: bool },
}

impl GpuHierarchy {
    /// Also gives the selection that ranks must compare.
    pub fn new(
        topology: &Topology,
        request: &Request,
        selection: &Selection,
    ) -> Result<(Self, Selection)> {
        let (mut selection, ranks) = (selection.clone(), topology.size());
        let (call, is_varied) = (selection.call, request.kind == CallKind::AllToAllV);
        if call.longer_bytes(ranks) <= SHORT_BYTES && !is_varied {
            return Ok((Self::OneStep, selection));
        }
        let uses_gpus = topology.shares_memory
            && !topology.is_flat()
            && selection.schedule.is_none()
            && !selection.may_fall_back();
        // A rail's input and output are together less than twice its part of the space.
        if let BuiltIn::Hierarchy(hierarchy) = selection.built_in
            && uses_gpus
            && !hierarchy.is_flat
            && 2 * hierarchy.space_bytes / hierarchy.rails <= room(ranks) + 2 * CACHE_LINE
        {
            return Ok((Self::Phases(hierarchy.on_all_rails(topology, &call)), selection));
        }

        // Slices hold whole slices of a schedule, so that they do not change its bits.
        let own = selection
            .schedule
            .as_ref()
            .map_or(CACHE_LINE, |it| Slicer::for_schedule(it.plan()).slice_bytes());
        let most = match request.blocked_sides() {
            // Some rank may keep its errors, which then need room beside the sums.
            _ if request.kind == CallKind::AllReduceQuantized => room(ranks) / 2,
            (false, false) => room(ranks),
            _ => room(ranks) / (2 * ranks),
        };
        let rival = selection.rival_slice_bytes.unwrap_or(own);
        let common =
            (1..=most / own).rev().map(|times| times * own).find(|bytes| bytes % rival == 0);
        let bytes = common.unwrap_or(most / own * own);
        if bytes == 0 {
            let text =
                format!("the schedule for {call} has too many chunks for GPUs on several hosts");
            return Err(Error::new(ErrorKind::Configuration, [], text));
        } else if common.is_none() {
            // Ranks with the other schedule cut the call otherwise, so their calls must not pass for ours.
            selection.call.uneven = bytes as u32;
        }
        let longest = [&request.input, &request.output]
            .map(|side| (0..ranks).map(|rank| side.block(rank, ranks, call.dtype).count));
        let count = if is_varied {
            longest.into_iter().flatten().max().unwrap_or(0)
        } else {
            call.count as usize
        };
        let length = bytes / call.dtype.size();
        let local_blocks = uses_gpus && (is_varied || call.kind == CallKind::AllToAll);
        Ok(match count.div_ceil(length).max(1) {
            1 if !local_blocks && !is_varied => (Self::OneStep, selection),
            slices => (Self::Slices { length, slices, local_blocks }, selection),
        })
    }

    pub fn is_one_step(&self) -> bool {
        *self == Self::OneStep
    }

    /// In all-to-all-v, ranks may differ in this. A slice there involves only the pairs that have data in it.
    pub fn slices(&self) -> usize {
        match self {
            Self::OneStep => 1,
            Self::Phases(hierarchy) => hierarchy.slices(),
            Self::Slices { slices, .. } => *slices,
        }
    }

    pub fn space_bytes(&self) -> usize {
        if let Self::Phases(hierarchy) = self { hierarchy.space_bytes } else { 0 }
    }

    /// As [`Hierarchy::phases`].
    pub fn phases(
        &self,
        topology: &Topology,
        request: &Request,
        index: usize,
        space: usize,
        phases: &mut Phases,
    ) {
        let (length, local_blocks) = match *self {
            Self::Phases(hierarchy) => {
                return hierarchy.phases(topology, request, index, space, phases);
            }
            Self::Slices { length, local_blocks, .. } => (length, local_blocks),
            Self::OneStep => (usize::MAX, false),
        };
        let (ranks, dtype) = (topology.size(), request.dtype);
        let cut = |block: Span| {
            let first = block.count.min(index * length);
            Span {
                address: block.address + first * dtype.size(),
                count: length.min(block.count - first),
            }
        };
        let stays = |rank: usize| local_blocks && topology.places[rank].0 == topology.host();
        let side = |buffer: &Blocks, is_used: bool, is_blocked: bool| {
            let block = |rank| {
                if stays(rank) { Span::default() } else { cut(buffer.block(rank, ranks, dtype)) }
            };
            match (is_used, is_blocked) {
                (false, _) => Blocks::None,
                (true, false) => Blocks::Whole(cut(buffer.first())),
                (true, true) => Blocks::Listed((0..ranks).map(block).collect()),
            }
        };
        let input =
            side(&request.input, request.has_input(topology.rank), request.blocked_sides().0);
        let output =
            side(&request.output, request.has_output(topology.rank), request.blocked_sides().1);
        let kind = if local_blocks { CallKind::AllToAllV } else { request.kind };
        *phases = [
            vec![],
            vec![Step::Run(Subgroup::World, Request { kind, input, output, ..*request })],
            vec![],
        ];
        if local_blocks && index == 0 {
            let [input, output] = [&request.input, &request.output].map(|buffer| {
                Blocks::Listed(
                    topology
                        .local_ranks()
                        .iter()
                        .map(|&rank| buffer.block(rank, ranks, dtype))
                        .collect(),
                )
            });
            phases[0].push(Step::Run(Subgroup::Host, Request { input, output, ..*request }));
        }
    }
}

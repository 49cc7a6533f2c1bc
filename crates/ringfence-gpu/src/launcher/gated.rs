//! Collectives among processes that take turns on one GPU.
//!
//! There a kernel that waits for another costs a time slice, which is milliseconds. Instead each
//! rank describes its buffers in shared memory, and whichever host makes the call last launches
//! one kernel for all. The others only make their streams wait at a gate:
//!
//! | Stream | Does |
//! |---|---|
//! | each follower | sets its `ready`; waits for its `done`; clears it |
//! | the last | sets its `ready`; waits for all; the kernel; clears all; sets each `done` |
//!
//! A rank whose buffers cannot be mapped is *buffered*: it copies them through its arena, and
//! passes its gate once for each slice.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use ringfence_core::agreement::Agreement;
use ringfence_core::{Call, CallKind, Error, ErrorKind, Result};
use ringfence_plan::Placement;
use smallvec::SmallVec;

use super::gates::{GatedCall, INPUT, OUTPUT, RankBuffers, slice_bytes};
use super::{Job, Launcher};
use crate::buffers::Piece;
use crate::control::{Entry, RING, Region, read, write};
use crate::deadline::wait_for_ranks;
use crate::driver::device_error;
use crate::monitor::unequal_messages;
use crate::order::COLLECTIVES;
use crate::program::Source;

impl Launcher {
    /// Returns 1, by which the queue's count will grow.
    ///
    /// # Safety
    /// The job's buffers stay valid until its stream has passed the call.
    pub(super) unsafe fn run_gated(
        &mut self,
        job: &Job<'_>,
        interrupt: &dyn Fn() -> bool,
    ) -> Result<u32> {
        let number = self.gated_calls + 1;
        let own = self.describe(job, number, interrupt)?;
        self.gated_calls = number;
        let arrivals = &self.gpu.control.header().arrivals[number as usize % RING];
        // Publishes this rank's entry, and shows the last rank all others.
        let is_last = arrivals.fetch_add(1, AcqRel) as usize + 1 == self.gpu.ranks();
        let count = self.order.count_one(COLLECTIVES);
        if !is_last {
            // SAFETY: this rank keeps its buffers until its gate opens, after the kernel.
            return unsafe { GatedCall::new(&self.gpu, job, number).follow(&own, count) }
                .map(|()| 1);
        }
        arrivals.store(0, Relaxed);
        let (all, agreement) = self.gather(job, number)?;
        let schedule = job.selection.schedule.as_ref().filter(|_| agreement == Agreement::Same);
        // Copying to the arena has applied the factors.
        let call = &Call { premultiplied: false, ..job.selection.call };
        let mut gated = GatedCall::new(&self.gpu, job, number);
        gated.arithmetic.stepwise &= u8::from(schedule.is_some());
        // SAFETY: each rank keeps its buffers until its gate opens, after the kernel.
        unsafe {
            gated.lead(&own, &all, count, |gated, offset, bytes| {
                let built_in;
                let source = match (schedule, job.choice.tuned) {
                    (None, Some(direct)) => {
                        let tuned = self.catalog.tuned(call, direct, Placement::OutOfPlace)?;
                        return gated.run_direct(tuned, &all, offset, bytes);
                    }
                    (None, None) => {
                        built_in = self.catalog.general(call, job.choice.buffered)?;
                        Source::Builtin(&built_in)
                    }
                    (Some(schedule), _) => {
                        let apart = all.iter().all(RankBuffers::is_apart);
                        Source::Schedule { schedule, direct: true, apart }
                    }
                };
                let program = self.programs.get(source, call, bytes, job.stream)?;
                gated.run_program(program, &all, offset, bytes)
            })?;
        }
        Ok(1)
    }

    /// Fills this rank's entry for the call.
    fn describe(
        &mut self,
        job: &Job<'_>,
        number: u64,
        interrupt: &dyn Fn() -> bool,
    ) -> Result<RankBuffers> {
        let (gpu, Job { selection, choice, buffers, .. }) = (&self.gpu, job);
        let (control, call) = (&gpu.control, &selection.call);
        // Pairs with the Release store in `gather`: the entry's last reader has finished.
        let is_taken = || control.header().launched.load(Acquire) + (RING as u64) < number;
        if is_taken() {
            let oldest = number - RING as u64;
            let is_late = |&rank: &usize| control.entry(rank, oldest).number.load(Relaxed) < oldest;
            let late = || match Vec::from_iter((0..gpu.ranks()).filter(is_late)) {
                _ if !is_taken() => Vec::new(),
                late if late.is_empty() => {
                    (0..gpu.ranks()).filter(|&rank| rank != gpu.rank()).collect()
                }
                late => late,
            };
            wait_for_ranks(control, interrupt, &format!("call {oldest}"), late)?;
        }

        // The general executor takes each rank's blocks at even distances, and of one length.
        let is_general = selection.schedule.is_some() || choice.tuned.is_none();
        let mut offers = choice.offers_buffers
            && !(is_general && (buffers.is_listed() || call.kind == CallKind::AllToAllV));
        if let (true, None, Some(direct)) = (offers, &selection.schedule, choice.tuned) {
            // The last rank runs the plan, which must be proved for this rank's placement too.
            self.catalog.tuned(call, direct, selection.placement)?;
        }
        let mut blocks = SmallVec::new();
        let entry = control.entry(gpu.rank(), number);
        for (block, regions) in entry.blocks[..buffers.blocks].iter().enumerate() {
            for (buffer, region) in [&buffers.input, &buffers.output].into_iter().zip(regions) {
                let piece = buffer.block(block);
                region.bytes.store(piece.bytes, Relaxed);
                let Some(allocation) =
                    buffer.allocation(block).filter(|_| piece.bytes > 0 && offers)
                else {
                    continue;
                };
                let slot = self.sharing.export(allocation);
                offers = slot.is_some();
                region.slot.store(slot.unwrap_or(0) as u64, Relaxed);
                region.offset.store(piece.address - allocation.base, Relaxed);
            }
            blocks.push([buffers.input.block(block), buffers.output.block(block)]);
        }
        write(&entry.call, job.compared.fingerprint());
        entry.captured.store(job.stream.is_captured().into(), Relaxed);
        let slice_bytes = (!offers).then(|| slice_bytes(gpu, job));
        entry.slice_bytes.store(slice_bytes.unwrap_or(0), Relaxed);
        entry.number.store(number, Relaxed);
        Ok(RankBuffers { slice_bytes, blocks })
    }

    /// Compares all ranks' entries, and maps their buffers.
    fn gather(
        &mut self,
        job: &Job<'_>,
        number: u64,
    ) -> Result<(SmallVec<[RankBuffers; 8]>, Agreement)> {
        let control = &self.gpu.control;
        let members = control.group().members();
        let entries: SmallVec<[&Entry; 8]> =
            (0..members.len()).map(|rank| control.entry(rank, number)).collect();
        let calls: SmallVec<[_; 8]> = entries.iter().map(|entry| read(&entry.call)).collect();
        let agreement = control.group().settle(number, &calls)?;
        let captures =
            |wanted| entries.iter().position(|entry| entry.captured.load(Relaxed) == wanted);
        if let (Some(with), Some(without)) = (captures(1), captures(0)) {
            let message = format!(
                "call {number}: {} captured it in a graph, but {} did not",
                members[with], members[without]
            );
            let ranks = [with.min(without), with.max(without)].map(|rank| members[rank].rank);
            return Err(Error::new(ErrorKind::Mismatch, ranks, message));
        }

        let mut all = SmallVec::<[RankBuffers; 8]>::new();
        for (rank, entry) in entries.iter().enumerate() {
            let slice_bytes = Some(entry.slice_bytes.load(Relaxed)).filter(|&bytes| bytes > 0);
            let mut locate = |region: &Region| -> Result<Piece> {
                let bytes = region.bytes.load(Relaxed);
                if slice_bytes.is_some() || bytes == 0 {
                    return Ok(Piece { address: 0, bytes });
                }
                let base = self.sharing.reach(rank, region.slot.load(Relaxed) as usize)?;
                let base = base.ok_or_else(|| {
                    device_error(format!("{} freed a buffer of call {number}", members[rank]))
                })?;
                Ok(Piece { address: base + region.offset.load(Relaxed), bytes })
            };
            let blocks = entry.blocks[..job.buffers.blocks]
                .iter()
                .map(|[input, output]| Ok([locate(input)?, locate(output)?]));
            all.push(RankBuffers { slice_bytes, blocks: blocks.collect::<Result<_>>()? });
        }
        control.header().launched.store(number, Release);

        let Call { kind, dtype, .. } = job.selection.call;
        for (from, sender) in all.iter().enumerate().filter(|_| kind == CallKind::AllToAllV) {
            for (to, receiver) in all.iter().enumerate() {
                let (sent, expected) =
                    (sender.blocks[to][INPUT].bytes, receiver.blocks[from][OUTPUT].bytes);
                if sent != expected {
                    let ends = [(&members[from], sent, dtype), (&members[to], expected, dtype)];
                    return Err(unequal_messages((number, kind), ends));
                }
            }
        }
        Ok((all, agreement))
    }
}

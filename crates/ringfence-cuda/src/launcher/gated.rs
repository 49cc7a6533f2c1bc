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
//! A rank whose buffers cannot be mapped stages them through its arena, a slice in each *round*.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use ringfence_plan::{Address, Buffer, Placement};
use ringfence_proto::{Call, CallKind, Error, ErrorKind, Result, compare_calls};
use smallvec::SmallVec;

use super::{Job, Launcher};
use crate::abi::{self, BATCH_OPERANDS, BATCH_STEPS, Extra, ROW_BYTES};
use crate::board::{Entry, RING, Region, read, write};
use crate::buffers::Piece;
use crate::driver::{MemoryOp, device_error};
use crate::layout::whole_rows;
use crate::order::{COLLECTIVES, Lane};
use crate::patience::Patience;
use crate::program::{Source, window_bytes};
use crate::route::Tuned;
use crate::site::Site;
use crate::watch::{ticket_of, unequal_lengths};

const INPUT: usize = 0;
const OUTPUT: usize = 1;

/// One rank's blocks of input and output. The addresses of a staged rank's mean nothing to others.
struct Party {
    staged: bool,
    blocks: SmallVec<[[Piece; 2]; 8]>,
}

impl Party {
    fn longest(&self) -> u64 {
        self.blocks.iter().flatten().map(|block| block.bytes).max().unwrap_or(0)
    }
}

/// One rank's stream, on its way through one call.
struct Passage<'a> {
    site: &'a Site,
    job: &'a Job<'a>,
    ticket: u32,
    /// How much of each block a round covers, and the distance between staged blocks.
    width: u64,
    /// Held back until a kernel or the end, to make few calls to the driver.
    pending: SmallVec<[MemoryOp; 16]>,
}

impl Launcher {
    /// Returns 1, by which the queue's count will grow.
    ///
    /// # Safety
    /// The job's buffers stay valid until its stream has passed the call.
    pub(super) unsafe fn run_gated(
        &mut self,
        job: &Job<'_>,
        patience: Patience<'_>,
    ) -> Result<u32> {
        let number = self.gated_calls + 1;
        let own = self.describe(job, number, patience)?;
        self.gated_calls = number;
        let arrivals = &self.site.board.header().arrivals[number as usize % RING];
        // Publishes this rank's entry, and shows the last rank all others.
        let is_last = arrivals.fetch_add(1, AcqRel) as usize + 1 == self.site.ranks();
        let parties = if is_last {
            arrivals.store(0, Relaxed);
            Some(self.gather(job, number)?)
        } else {
            None
        };

        let (site, call) = (&self.site, &job.prepared.call);
        let mut passage = Passage {
            site,
            job,
            ticket: ticket_of(number),
            width: width(site, job),
            pending: SmallVec::new(),
        };
        let choices = self.catalog.choices(call)?;
        let direct = choices.direct(Placement::OutOfPlace).filter(|_| site.is_tuned());
        // SAFETY: each rank keeps its buffers until its gate opens, after the kernel.
        unsafe {
            match (parties, &job.prepared.schedule, direct) {
                (None, ..) => passage.follow(&own)?,
                (Some(parties), None, Some(tuned)) => {
                    passage.lead(&own, &parties, |passage, offset, width| {
                        passage.run_direct(tuned, &parties, offset, width)
                    })?
                }
                (Some(parties), schedule, _) => {
                    passage.lead(&own, &parties, |passage, offset, width| {
                        let source = schedule
                            .as_deref()
                            .map_or(Source::Builtin(&choices.staged), Source::Schedule);
                        let longest = parties.iter().map(Party::longest).max().unwrap_or(0);
                        // Staging has applied the factors.
                        let (call, bytes) =
                            (Call { premultiplied: false, ..*call }, (longest - offset).min(width));
                        let program = self.programs.get(source, &call, bytes, job.lane)?;
                        passage.run_program(program, &parties, offset, bytes)
                    })?
                }
            }
            passage
                .pending
                .extend((!job.lane.is_captured()).then(|| self.order.count_one(COLLECTIVES)));
            passage.flush()?;
        }
        Ok(1)
    }

    /// Fills this rank's entry for the call.
    fn describe(&mut self, job: &Job<'_>, number: u64, patience: Patience<'_>) -> Result<Party> {
        let (site, Job { prepared, buffers, .. }) = (&self.site, job);
        let (board, call) = (&site.board, &prepared.call);
        // Pairs with the Release store in `gather`: the entry's last reader has finished.
        let is_taken = || board.header().launched.load(Acquire) + (RING as u64) < number;
        if is_taken() {
            let oldest = number - RING as u64;
            let is_late = |&rank: &usize| board.entry(rank, oldest).number.load(Relaxed) < oldest;
            patience.wait(&format!("call {oldest}"), || {
                match Vec::from_iter((0..site.ranks()).filter(is_late)) {
                    _ if !is_taken() => Vec::new(),
                    late if late.is_empty() => {
                        (0..site.ranks()).filter(|&rank| rank != site.rank()).collect()
                    }
                    late => late,
                }
            })?;
        }

        // The general executor takes each rank's blocks at even distances, and of one length.
        let direct = self.catalog.choices(call)?.direct(prepared.placement).is_some();
        let fits = match prepared.schedule.is_some() || !site.is_tuned() {
            true => {
                !buffers.input.is_listed()
                    && !buffers.output.is_listed()
                    && call.kind != CallKind::AllToAllV
            }
            false => direct,
        };
        let mut party = Party {
            staged: !fits || call.premultiplied || !site.shares_buffers(),
            blocks: SmallVec::new(),
        };
        let entry = board.entry(site.rank(), number);
        for (block, regions) in entry.blocks[..buffers.blocks].iter().enumerate() {
            for (buffer, region) in [&buffers.input, &buffers.output].into_iter().zip(regions) {
                let piece = buffer.block(block);
                region.bytes.store(piece.bytes, Relaxed);
                let Some(home) = buffer.home(block).filter(|_| piece.bytes > 0 && !party.staged)
                else {
                    continue;
                };
                let slot = self.sharing.export(home);
                party.staged = slot.is_none();
                region.slot.store(slot.unwrap_or(0) as u64, Relaxed);
                region.offset.store(piece.address - home.base, Relaxed);
            }
            party.blocks.push([buffers.input.block(block), buffers.output.block(block)]);
        }
        write(&entry.call, call.fingerprint());
        entry.captured.store(job.lane.is_captured().into(), Relaxed);
        entry.staged.store(party.staged.into(), Relaxed);
        entry.number.store(number, Relaxed);
        Ok(party)
    }

    /// Compares all ranks' entries, and maps their buffers.
    fn gather(&mut self, job: &Job<'_>, number: u64) -> Result<SmallVec<[Party; 8]>> {
        let board = &self.site.board;
        let members = board.group().members();
        let entries: SmallVec<[&Entry; 8]> =
            (0..members.len()).map(|rank| board.entry(rank, number)).collect();
        let own = job.prepared.call.fingerprint();
        if entries.iter().any(|entry| read(&entry.call) != own) {
            let calls: Vec<_> = entries.iter().map(|entry| read(&entry.call)).collect();
            compare_calls(number, &calls, members).map_or(Ok(()), Err)?;
        }
        let captures =
            |wanted| entries.iter().position(|entry| entry.captured.load(Relaxed) == wanted);
        if let (Some(with), Some(without)) = (captures(1), captures(0)) {
            let message = format!(
                "call {number}: {} captured it in a graph, but {} did not",
                members[with], members[without]
            );
            return Err(Error::new(
                ErrorKind::Mismatch,
                [with.min(without), with.max(without)],
                message,
            ));
        }

        let mut parties = SmallVec::<[Party; 8]>::new();
        for (rank, entry) in entries.iter().enumerate() {
            let staged = entry.staged.load(Relaxed) == 1;
            let mut locate = |region: &Region| -> Result<Piece> {
                let bytes = region.bytes.load(Relaxed);
                if staged || bytes == 0 {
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
            parties.push(Party { staged, blocks: blocks.collect::<Result<_>>()? });
        }
        board.header().launched.store(number, Release);

        if job.prepared.call.kind == CallKind::AllToAllV {
            for (sender, receiver) in
                (0..members.len()).flat_map(|a| (0..members.len()).map(move |b| (a, b)))
            {
                let sent = parties[sender].blocks[receiver][INPUT].bytes;
                let expected = parties[receiver].blocks[sender][OUTPUT].bytes;
                if sent != expected {
                    return Err(unequal_lengths(
                        members,
                        number,
                        &job.prepared.call,
                        (sender, sent),
                        (receiver, expected),
                    ));
                }
            }
        }
        Ok(parties)
    }
}

/// Whole windows where there is a schedule, so that staging does not change its bits.
fn width(site: &Site, job: &Job<'_>) -> u64 {
    let blocks = job.buffers.blocks as u64;
    let room = whole_rows(site.layout.third() / blocks);
    let plan = job.prepared.schedule.as_ref().map(|schedule| schedule.plan());
    let window = plan.map_or(ROW_BYTES, |plan| window_bytes(plan, u64::from(plan.chunks) / blocks));
    if window <= room { room / window * window } else { room }
}

/// For each unsafe method, all ranks' buffers stay valid until their gates open.
impl Passage<'_> {
    unsafe fn follow(&mut self, own: &Party) -> Result<()> {
        let done = self.site.address_of(&self.site.board.pinned().done[self.site.rank()]);
        for round in 0..self.rounds_of(own) {
            // SAFETY: the promise on this block.
            unsafe {
                self.stage(own, INPUT, round)?;
                self.arrive();
                self.pending
                    .extend([MemoryOp::wait_at_least(done, 1), MemoryOp::store_32(done, 0)]);
                self.stage(own, OUTPUT, round)?;
            }
        }
        Ok(())
    }

    /// `run` launches the kernels for the given offset and width of every block.
    unsafe fn lead(
        &mut self,
        own: &Party,
        parties: &[Party],
        mut run: impl FnMut(&mut Self, u64, u64) -> Result<()>,
    ) -> Result<()> {
        let (site, pinned) = (self.site, self.site.board.pinned());
        let longest = parties.iter().map(Party::longest).max().unwrap_or(0);
        let width =
            if parties.iter().any(|party| party.staged) { self.width } else { longest.max(1) };
        let rounds = longest.div_ceil(width).max(1);
        let peers = || (0..parties.len()).filter(|&rank| rank != site.rank());
        for round in 0..rounds {
            // SAFETY: the promise on this block.
            unsafe { self.stage(own, INPUT, round)? };
            self.arrive();
            self.pending.extend(
                peers()
                    .map(|peer| MemoryOp::wait_at_least(site.address_of(&pinned.ready[peer]), 1)),
            );
            // With nothing to move, only a graph needs the kernel, to compare the tickets.
            if longest > 0 || self.job.lane.is_captured() {
                // SAFETY: as above.
                unsafe { self.flush()? };
                run(self, round * width, width)?;
            }

            // A rank's last round ends with the call's, or it could run into the next call.
            let goes: SmallVec<[usize; 8]> = (0..parties.len())
                .filter(|&rank| round + 1 == rounds || round + 1 < self.rounds_of(&parties[rank]))
                .collect();
            let cleared = goes
                .iter()
                .map(|&rank| MemoryOp::store_32(site.address_of(&pinned.ready[rank]), 0));
            let opened = goes
                .iter()
                .filter(|&&rank| rank != site.rank())
                .map(|&rank| MemoryOp::store_32(site.address_of(&pinned.done[rank]), 1));
            self.pending.extend(cleared.chain(opened));
            // SAFETY: as above.
            unsafe { self.stage(own, OUTPUT, round)? };
        }
        Ok(())
    }

    /// How many times a rank passes its gate.
    fn rounds_of(&self, party: &Party) -> u64 {
        if party.staged { party.longest().div_ceil(self.width).max(1) } else { 1 }
    }

    fn arrive(&mut self) {
        let (site, pinned) = (self.site, self.site.board.pinned());
        if self.job.lane.is_captured() {
            self.pending.push(MemoryOp::store_32(site.address_of(&pinned.noticed[site.rank()]), 0));
        }
        self.pending
            .push(MemoryOp::store_32(site.address_of(&pinned.ready[site.rank()]), self.ticket));
    }

    unsafe fn flush(&mut self) -> Result<()> {
        if !self.pending.is_empty() {
            // SAFETY: the operations name only the site's memory.
            unsafe { self.job.lane.submit(self.site.device.driver, &self.pending)? };
            self.pending.clear();
        }
        Ok(())
    }

    fn staging(&self, rank: usize, side: usize, block: usize) -> u64 {
        let layout = &self.site.layout;
        self.site.team.arenas[rank]
            + layout.work
            + side as u64 * layout.third()
            + block as u64 * self.width
    }

    /// Copies this rank's slice of input to its arena, or of output from it, if it is staged.
    unsafe fn stage(&mut self, own: &Party, side: usize, round: u64) -> Result<()> {
        if !own.staged {
            return Ok(());
        }
        let scales = side == INPUT && self.job.prepared.call.premultiplied;
        let mut batch = Batch::new(
            self.site,
            abi::Solo::new(self.site.team.watch, self.job.arithmetic),
            self.job.lane,
        );
        // SAFETY: the promise on this block. A slice is no longer than a staged block.
        unsafe {
            self.flush()?;
            for (block, pieces) in own.blocks.iter().enumerate() {
                let slice = pieces[side].slice(round * self.width, self.width);
                let mut operands = [slice.address, self.staging(self.site.rank(), side, block)];
                operands.rotate_left(side);
                batch.push(
                    &operands,
                    1,
                    slice.bytes,
                    if scales { Extra::Scale } else { Extra::Plain },
                )?;
            }
            batch.flush()
        }
    }

    /// Where the kernel finds one round's slice of a block.
    fn slice(
        &self,
        parties: &[Party],
        rank: usize,
        side: usize,
        block: usize,
        offset: u64,
        width: u64,
    ) -> Piece {
        let slice = parties[rank].blocks[block][side].slice(offset, width);
        if parties[rank].staged {
            Piece { address: self.staging(rank, side, block), ..slice }
        } else {
            slice
        }
    }

    fn gated_launch(&self) -> abi::Solo {
        let site = self.site;
        let mut launch = abi::Solo::new(site.team.watch, self.job.arithmetic);
        (launch.ready, launch.gates, launch.ticket) =
            (site.address_of(&site.board.pinned().ready), site.team.ranks, self.ticket);
        launch
    }

    unsafe fn run_direct(
        &self,
        tuned: &Tuned,
        parties: &[Party],
        offset: u64,
        width: u64,
    ) -> Result<()> {
        let chunk = |&Address { rank, buffer, chunk }: &Address| {
            let side = if buffer == Buffer::Input { INPUT } else { OUTPUT };
            let slice = |block| self.slice(parties, rank as usize, side, block, offset, width);
            if self.job.buffers.blocks == 1 {
                slice(0).share(chunk, tuned.chunks)
            } else {
                slice(chunk as usize)
            }
        };
        let mut batch = Batch::new(self.site, self.gated_launch(), self.job.lane);
        for transfer in &tuned.transfers {
            let operands = transfer.sources.iter().chain(&transfer.destinations).map(chunk);
            let (addresses, lengths): (SmallVec<[u64; 16]>, SmallVec<[u64; 16]>) =
                operands.map(|piece| (piece.address, piece.bytes)).unzip();
            let bytes = lengths.into_iter().min().unwrap_or(0);
            // SAFETY: the promise on this block; no operand is shorter than `bytes`.
            unsafe {
                batch.push(
                    &addresses,
                    transfer.sources.len(),
                    bytes,
                    self.job.arithmetic.finish(),
                )?
            };
        }
        // SAFETY: as above.
        unsafe { batch.flush() }
    }

    unsafe fn run_program(
        &self,
        program: abi::Program,
        parties: &[Party],
        offset: u64,
        bytes: u64,
    ) -> Result<()> {
        let (site, layout) = (self.site, &self.site.layout);
        let mut launch = self.gated_launch();
        (launch.program, launch.work, launch.stripe) =
            (program, self.staging(site.rank(), 2, 0), layout.solo_stripe());
        for (rank, party) in parties.iter().enumerate() {
            let [input, output] =
                [INPUT, OUTPUT].map(|side| self.slice(parties, rank, side, 0, offset, bytes));
            // Staged blocks may differ in length, but each has room for the longest.
            let staged_bytes = party.longest().saturating_sub(offset).min(bytes);
            let length = |first: Piece| if party.staged { staged_bytes } else { first.bytes };
            launch.sides[rank] = abi::Side {
                input: input.address,
                input_bytes: length(input),
                output: output.address,
                output_bytes: length(output),
            };
            launch.strides[rank] = if party.staged { self.width } else { party.longest() };
        }
        let blocks = bytes
            .div_ceil(u64::from(program.chunks_per_block) * ROW_BYTES)
            .clamp(1, layout.multiprocessors.into());
        // SAFETY: the promise on this block.
        Ok(unsafe { site.kernels.solo.launch([blocks as u32, 1], &launch, self.job.lane.stream) }?)
    }
}

/// Independent moves, launched whenever a kernel's argument is full.
struct Batch<'a> {
    site: &'a Site,
    lane: Lane,
    launch: abi::Solo,
    operands: usize,
    bytes: u64,
}

impl<'a> Batch<'a> {
    fn new(site: &'a Site, launch: abi::Solo, lane: Lane) -> Self {
        Self { site, lane, launch, operands: 0, bytes: 0 }
    }

    /// # Safety
    /// Each operand has `bytes`, which stay valid until the stream has passed them.
    unsafe fn push(
        &mut self,
        operands: &[u64],
        sources: usize,
        bytes: u64,
        extra: Extra,
    ) -> Result<()> {
        if bytes == 0 || extra == Extra::Plain && matches!(operands, [from, to] if from == to) {
            return Ok(());
        }
        if self.launch.steps as usize == BATCH_STEPS
            || self.operands + operands.len() > BATCH_OPERANDS
        {
            // SAFETY: the promise made for each earlier move.
            unsafe { self.flush()? };
        }
        let (launch, first) = (&mut self.launch, self.operands);
        let (sources, destinations) = (sources as u16, (operands.len() - sources) as u16);
        launch.batch[launch.steps as usize] =
            abi::Step { bytes, first: first as u16, sources, destinations, extra };
        launch.operands[first..][..operands.len()].copy_from_slice(operands);
        (launch.steps, launch.longest) = (launch.steps + 1, launch.longest.max(bytes));
        (self.operands, self.bytes) = (first + operands.len(), self.bytes + bytes);
        Ok(())
    }

    /// An empty batch is launched only to check the gates.
    unsafe fn flush(&mut self) -> Result<()> {
        const BLOCK_BYTES: u64 = 8 * ROW_BYTES;
        if self.launch.steps > 0 || self.launch.gates > 0 {
            let blocks = self
                .bytes
                .div_ceil(BLOCK_BYTES)
                .clamp(1, 2 * u64::from(self.site.layout.multiprocessors));
            // SAFETY: the promise made for each move.
            unsafe {
                self.site.kernels.solo.launch([blocks as u32, 1], &self.launch, self.lane.stream)?
            };
        }
        (self.launch.steps, self.launch.longest, self.operands, self.bytes) = (0, 0, 0, 0);
        Ok(())
    }
}

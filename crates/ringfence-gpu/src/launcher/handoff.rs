//! A stream's side of the proxy: copies, posts and waits, gathered into few launches.
//!
//! One small kernel usually does them all. Where processes take turns on the GPU, a kernel that waits
//! would cost a time slice, so the copy engine and the stream itself do them.

use ringfence_core::Result;
use smallvec::SmallVec;

use crate::abi::{self, HANDOFF_STEPS, HandoffStep};
use crate::driver::MemoryOp;
use crate::order::{COLLECTIVES, CallStream, Order};
use crate::resources::Resources;

/// What one block copies in the time that a further launch would take.
const ONE_BLOCK_BYTES: u64 = 128 << 10;
const MOST_BLOCKS: u64 = 32;

pub struct Handoff {
    stream: CallStream,
    /// Each launch's steps, and its blocks.
    launches: SmallVec<[(SmallVec<[HandoffStep; 4]>, u32); 1]>,
}

impl Handoff {
    pub fn new(stream: CallStream) -> Self {
        Self { stream, launches: SmallVec::new() }
    }

    fn push(&mut self, step: HandoffStep, blocks: u32, joins_last: bool) {
        match self.launches.last_mut() {
            Some((steps, last)) if joins_last && *last == blocks && steps.len() < HANDOFF_STEPS => {
                steps.push(step)
            }
            _ => self.launches.push((smallvec::smallvec![step], blocks)),
        }
    }

    /// Copies that do not depend on each other.
    pub fn copy(&mut self, copies: impl IntoIterator<Item = HandoffStep>) {
        let mut joined = SmallVec::<[HandoffStep; 8]>::new();
        for copy in copies.into_iter().filter(|copy| copy.bytes > 0 && copy.from != copy.to) {
            match joined.last_mut() {
                Some(last)
                    if (last.from + last.bytes, last.to + last.bytes) == (copy.from, copy.to) =>
                {
                    last.bytes += copy.bytes
                }
                _ => joined.push(copy),
            }
        }
        let bytes: u64 = joined.iter().map(|copy| copy.bytes).sum();
        let blocks =
            if bytes <= ONE_BLOCK_BYTES { 1 } else { (bytes >> 12).min(MOST_BLOCKS) as u32 };
        for (index, copy) in joined.into_iter().enumerate() {
            self.push(copy, blocks, blocks == 1 || index > 0);
        }
    }

    pub fn post(&mut self, flags: u64, word: u64) {
        self.push(HandoffStep { from: 0, to: flags, bytes: word }, 1, true);
    }

    pub fn wait(&mut self, flags: u64) {
        self.push(HandoffStep { from: flags, to: 0, bytes: 0 }, 1, true);
    }

    /// Enqueues the steps so far, as part of a collective.
    ///
    /// # Safety
    /// Every address stays valid until the stream has passed its step.
    pub unsafe fn flush(&mut self, gpu: &Resources, order: &mut Order) -> Result<()> {
        if gpu.takes_turns && !self.launches.is_empty() {
            // SAFETY: the caller's promise.
            return unsafe { self.flush_without_kernel(gpu, order, &[COLLECTIVES]) };
        }
        for (steps, blocks) in self.launches.drain(..) {
            let finished = order.counter(COLLECTIVES, self.stream);
            let mut launch =
                abi::Handoff { finished, count: steps.len() as u64, ..Default::default() };
            launch.steps[..steps.len()].copy_from_slice(&steps);
            // SAFETY: the caller's promise.
            unsafe { gpu.kernels.handoff.launch([blocks, 1], &launch, self.stream)? };
            order.add(COLLECTIVES, self.stream, blocks);
        }
        Ok(())
    }

    /// The steps count as one block in each of `queues`.
    ///
    /// # Safety
    /// As for `flush`.
    pub unsafe fn flush_without_kernel(
        &mut self,
        gpu: &Resources,
        order: &mut Order,
        queues: &[usize],
    ) -> Result<()> {
        let (driver, stream, mut pending) =
            (gpu.device.driver, self.stream, SmallVec::<[MemoryOp; 8]>::new());
        let submit = |all: &[MemoryOp]| {
            // SAFETY: the caller's promise. The driver takes fewer than 256 operations at a time.
            all.chunks(255).try_for_each(|some| unsafe { stream.submit(driver, some) })
        };
        for HandoffStep { from, to, bytes } in self.launches.drain(..).flat_map(|(steps, _)| steps)
        {
            let gate = from + std::mem::offset_of!(abi::ProxyFlags, gate) as u64;
            match (from, to) {
                (0, _) => pending.push(MemoryOp::store_64(to, bytes)),
                (_, 0) => {
                    pending.extend([MemoryOp::wait_at_least(gate, 1), MemoryOp::store_32(gate, 0)])
                }
                _ => {
                    submit(&std::mem::take(&mut pending))?;
                    // SAFETY: the caller's promise.
                    unsafe { copy_without_kernel(gpu, stream, to, from, bytes)? };
                }
            }
        }
        for &queue in queues.iter().filter(|_| !stream.is_captured()) {
            pending.push(order.count_one(queue));
            order.add(queue, stream, 1);
        }
        Ok(submit(&pending)?)
    }
}

/// A short, plain copy from the host costs a switch between the processes that share a GPU, as a
/// kernel would. The same bytes as two rows do not.
///
/// # Safety
/// Both ranges must stay valid until the stream has copied them.
unsafe fn copy_without_kernel(
    gpu: &Resources,
    stream: CallStream,
    to: u64,
    from: u64,
    bytes: u64,
) -> Result<()> {
    /// `CU_MEMORYTYPE_UNIFIED`.
    const UNIFIED: u64 = 4;
    let (driver, row) = (gpu.device.driver, bytes / 2);
    // A `CUDA_MEMCPY2D`: x, y, type, host, device, array and pitch of each side, then width and height.
    let rows = [0, 0, UNIFIED, 0, from, 0, row, 0, 0, UNIFIED, 0, to, 0, row, row, 2];
    let as_rows = bytes < 64 << 10 && 2 * row == bytes && !stream.is_captured();
    // SAFETY: the caller's promise. The driver may refuse a pitch, and then copies nothing.
    unsafe {
        if !as_rows || driver.cuMemcpy2DAsync_v2(&rows, stream.handle).is_err() {
            driver.cuMemcpyAsync(to, from, bytes as usize, stream.handle)?;
        }
    }
    Ok(())
}

//! Turns one rank's calls into work on a stream.

mod batch;
mod exchange;
mod finite;
mod gated;
mod gates;
mod handoff;
mod network;
mod norm;
mod quantized;
mod spinning;
mod taking_turns;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfence_core::select::GpuChoice;
use ringfence_core::topology::{Subgroup, Topology};
use ringfence_core::{Call, CallKind, Request, Result, Selection};

use self::exchange::Messages;
use crate::abi::{Arithmetic, LOCAL_BYTES};
use crate::buffers::Buffers;
use crate::catalog::Catalog;
use crate::driver::device_error;
use crate::proxy::Proxy;
use crate::{DeviceBuffer, Mark, PinnedBuffer};

use crate::deadline::back_off;
use crate::order::{COLLECTIVES, CallStream, Order, connection_queue, queue_count};
use crate::program::{Programs, Scope};
use crate::resources::{Path, Resources};
use crate::sharing::Sharing;

/// Where a call goes, and what may end a wait for other ranks meanwhile.
#[derive(Clone, Copy)]
struct Context<'a> {
    stream: CallStream,
    interrupt: &'a dyn Fn() -> bool,
}

/// A collective within the host, whose buffers have been checked.
struct Job<'a> {
    selection: &'a Selection,
    /// What the ranks compare: this call, or the one of which it is a step.
    compared: &'a Call,
    choice: GpuChoice,
    buffers: Buffers,
    arithmetic: Arithmetic,
    stream: CallStream,
}

impl Job<'_> {
    /// The length of the longest block. Only in all-to-all-v may ranks differ on it.
    #[inline]
    fn block_bytes(&self) -> u64 {
        let call = &self.selection.call;
        match call.kind {
            CallKind::AllToAllV => self.buffers.longest(),
            _ => call.block_bytes() as u64,
        }
    }
}

pub(crate) struct Launcher {
    pub sharing: Sharing,
    order: Order,
    catalog: Catalog,
    programs: Programs,
    /// The gated calls so far.
    gated_calls: u64,
    /// Of the messages from GPU to GPU so far, how many more were sends than receives.
    sent_ahead: i64,
    /// The sum of the queues' totals when the GPU was last seen to have finished everything.
    settled: u64,
    /// Where the queues' counts are copied, to read them.
    counts: PinnedBuffer,
    topology: Arc<Topology>,
    /// Where the communicator uses the network, and on the `gated` path.
    pub proxy: Option<Proxy>,
    workspaces: Vec<DeviceBuffer>,
    pub gpu: Resources,
}

impl Launcher {
    pub fn new(gpu: Resources, topology: Arc<Topology>, proxy: Option<Proxy>) -> Result<Self> {
        let order =
            Order::new(&gpu.device, gpu.group.host.local + LOCAL_BYTES as u64, topology.size());
        let scope = match gpu.path {
            Path::Gated => Scope { rank: None, work_bytes: gpu.layout.solo_stripe() },
            _ => Scope { rank: Some(gpu.group.rank), work_bytes: gpu.layout.half_stripe() },
        };
        Ok(Self {
            sharing: Sharing::new(&gpu.control, &gpu.device)?,
            counts: PinnedBuffer::new(&gpu.device, 8 * queue_count(topology.size()))?,
            order,
            catalog: Catalog { rank: gpu.rank(), ranks: gpu.ranks(), ..Default::default() },
            programs: Programs::new(&gpu.device, scope)?,
            gated_calls: 0,
            sent_ahead: 0,
            settled: 0,
            topology,
            proxy,
            workspaces: Vec::new(),
            gpu,
        })
    }

    /// Enqueues the collectives in order, and then all sends and receives together.
    ///
    /// # Safety
    /// As for [`crate::GpuBackend::enqueue`].
    #[inline]
    pub unsafe fn enqueue(
        &mut self,
        calls: &[(&Request, Selection)],
        stream: usize,
        interrupt: &dyn Fn() -> bool,
    ) -> Result<()> {
        let device = self.gpu.device;
        let _current = device.enter()?;
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { CallStream::of(device.driver, stream)? };
        let _relaxed = stream.is_captured().then(|| device.relax_capture()).transpose()?;
        self.sharing.follow_all(false);

        let (mut messages, context) = (Messages::default(), Context { stream, interrupt });
        // SAFETY: buffers are checked before they are used, and the caller keeps them for the stream.
        unsafe {
            for (request, selection) in calls {
                if request.kind.is_point_to_point() {
                    self.add_message(&mut messages, request, &selection.call, stream)?;
                    continue;
                }
                self.order.begin(COLLECTIVES, stream)?;
                if self.topology.network.is_some() {
                    Buffers::check(request, self.topology.rank, self.topology.size(), &device)?;
                    self.run_across_hosts(request, selection, context)?;
                } else if request.kind == CallKind::AllReduceQuantized {
                    self.run_quantized(request, selection, context)?;
                } else {
                    self.run_on_host(request, selection, &selection.call, context)?;
                }
                self.order.end(COLLECTIVES, stream)?;
            }
            self.exchange(messages, stream)
        }
    }

    /// # Safety
    /// The request's buffers, if the driver knows them, stay valid until the stream has passed the call.
    #[inline]
    unsafe fn run_on_host(
        &mut self,
        request: &Request,
        selection: &Selection,
        compared: &Call,
        context: Context<'_>,
    ) -> Result<()> {
        let (gpu, Context { stream, interrupt }) = (&self.gpu, context);
        let buffers = Buffers::check(request, gpu.rank(), gpu.ranks(), &gpu.device)?;
        let stepwise = selection.schedule.as_ref().is_some_and(|it| !it.folds_in_rank_order());
        let arithmetic = Arithmetic {
            stepwise: stepwise.into(),
            ..Arithmetic::of(request, gpu.ranks(), gpu.limits.tuned)
        };
        let choice = gpu.limits.choose(selection);
        let job = Job { selection, compared, choice, buffers, arithmetic, stream };
        // SAFETY: the caller's promise.
        let blocks = unsafe {
            if gpu.path == Path::Gated {
                self.run_gated(&job, interrupt)
            } else {
                self.run_spinning(&job)
            }
        }?;
        self.order.add(COLLECTIVES, stream, blocks);
        Ok(())
    }

    /// Runs one step of the call `whole`, which is what the ranks compare.
    ///
    /// # Safety
    /// As for `run_on_host`.
    unsafe fn run_step_on_host(
        &mut self,
        step: &Request,
        whole: &Call,
        context: Context<'_>,
    ) -> Result<()> {
        let selection = Selection::for_step(&self.topology, Subgroup::Host, step)?;
        // SAFETY: the caller's promise.
        unsafe { self.run_on_host(step, &selection, whole, context) }
    }

    /// Two stretches of device memory. A shorter workspace is kept, since a graph may use it.
    fn workspace(&mut self, bytes: usize) -> Result<[usize; 2]> {
        let bytes = if bytes == 0 { 0 } else { bytes.next_power_of_two().max(1 << 20) };
        if self.workspaces.last().map_or(0, DeviceBuffer::bytes) < 2 * bytes {
            self.workspaces.push(DeviceBuffer::new(&self.gpu.device, 2 * bytes)?);
        }
        let start = self.workspaces.last().map_or(0, DeviceBuffer::address);
        Ok([start, start + bytes])
    }

    fn proxy(&mut self) -> Result<&mut Proxy> {
        self.proxy.as_mut().ok_or_else(|| device_error("the communicator has no proxy"))
    }

    /// See [`crate::GpuBackend::mark`].
    pub fn mark(&self, last: &Request) -> Option<Mark> {
        let queue = match last.peer.filter(|_| last.kind.is_point_to_point()) {
            Some(peer) => connection_queue(peer, last.kind == CallKind::Send),
            None => COLLECTIVES,
        };
        (self.gpu.path == Path::Gated).then(|| (queue, self.order.total(queue)))
    }

    /// # Safety
    /// As for [`crate::GpuBackend::idle_until`].
    pub unsafe fn idle_until(&self, (queue, total): Mark, stream: usize) -> Result<()> {
        let _current = self.gpu.device.enter()?;
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { CallStream::of(self.gpu.device.driver, stream)? };
        if !stream.is_captured() {
            self.order.await_total(queue, total, stream)?;
        }
        Ok(())
    }

    /// Whether all calls have finished, and all replays that have been launched.
    pub fn is_idle(&mut self) -> Result<bool> {
        let (gpu, total) = (&self.gpu, self.order.totals().sum::<u64>());
        let (_current, _relaxed) = (gpu.device.enter()?, gpu.device.relax_capture()?);
        // Our stream may share a hardware queue with one that waits for a peer.
        if total != self.settled && gpu.stream.is_idle()? {
            let (to, queues) = (self.counts.as_ptr(), self.order.totals().len());
            // SAFETY: both ranges hold a count for each queue, and outlive the stream.
            unsafe { gpu.stream.copy(self.order.count_address(0), to.addr() as u64, 8 * queues)? };
            let began = Instant::now();
            while !gpu.stream.is_idle()? {
                if began.elapsed() > Duration::from_millis(20) {
                    return Ok(false);
                }
                back_off(began);
            }
            // SAFETY: the copy has ended, and pinned memory is aligned.
            self.settled =
                unsafe { std::slice::from_raw_parts(to.cast::<u64>(), queues) }.iter().sum();
        }
        Ok(self.settled == total && !self.order.is_replaying())
    }
}

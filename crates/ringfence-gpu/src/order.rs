//! Keeps calls in order when they come on different streams.
//!
//! Collectives form one queue, and each connection another. An event after every call would cost
//! each of them a microsecond. Instead the blocks of a kernel count themselves as they finish, and
//! only a call that changes stream waits for the count. Inside a graph, events cost nothing.
//!
//! A replay never enters the library, so no count can know of it. Once a queue has been captured it
//! also has a *serial event*, which each graph and each later call first waits for and then records.

use std::ffi::c_int;
use std::ptr;

use crate::Device;
use crate::driver::{Driver, Fault, Handle, MemoryOp, Outcome};
use crate::stream::EVENT_WITHOUT_TIMING;

/// The stream that a call goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CallStream {
    pub handle: Handle,
    capture: Option<u64>,
}

impl CallStream {
    /// # Safety
    /// `stream` belongs to the current context, for as long as the stream is used.
    #[inline]
    pub unsafe fn of(driver: &Driver, stream: Handle) -> Outcome<Self> {
        let (mut status, mut id, null): (c_int, _, _) = (0, 0, ptr::null_mut::<usize>());
        // SAFETY: the driver writes two integers, and skips the null outputs.
        unsafe {
            driver.cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                null,
                null.cast(),
                null,
            )?
        };
        Ok(Self { handle: stream, capture: (status != 0).then_some(id) })
    }

    #[inline]
    pub fn is_captured(self) -> bool {
        self.capture.is_some()
    }

    /// # Safety
    /// Every address stays valid until the stream has passed it.
    #[inline]
    pub unsafe fn submit(self, driver: &Driver, operations: &[MemoryOp]) -> Outcome {
        let count = operations.len() as u32;
        // SAFETY: the driver copies the operations, and `of` was promised the stream.
        unsafe { driver.cuStreamBatchMemOp_v2(self.handle, count, operations.as_ptr(), 0) }
    }
}

#[derive(Clone, Default)]
struct Queue {
    /// What the device's count will be once all that ran outside graphs has finished.
    total: u64,
    stream: Option<Handle>,
    /// The last captured call, which `event` follows.
    captured: Option<CallStream>,
    event: Handle,
    /// The serial event or 0, and the total of the calls from before it.
    serial: Handle,
    total_before_serial: u64,
    /// The node that records it in the graph now being captured, or 0, and the nodes that it follows.
    serial_node: Handle,
    before_serial_node: Vec<Handle>,
}

pub(crate) struct Order {
    device: Device,
    /// The address of the first queue's count.
    counts: u64,
    queues: Vec<Queue>,
    orders_replays: bool,
}

pub(crate) const COLLECTIVES: usize = 0;

/// `peer` is a rank of the whole communicator.
pub(crate) fn connection_queue(peer: usize, sends: bool) -> usize {
    1 + 2 * peer + usize::from(sends)
}

pub(crate) fn queue_count(ranks: usize) -> usize {
    connection_queue(ranks, false)
}

impl Order {
    pub fn new(device: &Device, counts: u64, ranks: usize) -> Self {
        let orders_replays =
            std::env::var_os("NCCL_GRAPH_MIXING_SUPPORT").is_none_or(|on| on != "0");
        Self {
            device: *device,
            counts,
            queues: vec![Queue::default(); queue_count(ranks)],
            orders_replays,
        }
    }

    /// Makes what comes next in `stream` follow the queue's last call.
    #[inline]
    pub fn begin(&mut self, index: usize, stream: CallStream) -> Outcome {
        // This handle names a different stream on each thread.
        const PER_THREAD: Handle = 2;
        let queue = &self.queues[index];
        let is_other = |last: Handle| last != stream.handle || last == PER_THREAD;
        let event = match queue.captured.filter(|last| last.capture == stream.capture) {
            Some(last) if is_other(last.handle) => queue.event,
            Some(_) => 0,
            None if stream.is_captured() => return self.begin_graph(index, stream),
            None => {
                if queue.stream.is_some_and(is_other) {
                    self.await_total(index, queue.total, stream)?;
                }
                queue.serial
            }
        };
        if event != 0 {
            // SAFETY: the queue owns the event, and the stream is valid.
            unsafe { self.device.driver.cuStreamWaitEvent(stream.handle, event, 0)? };
        }
        Ok(())
    }

    /// Makes each replay wait for whatever the queue was given before the replay was launched.
    #[cold]
    fn begin_graph(&mut self, index: usize, stream: CallStream) -> Outcome {
        const RECORDED_OUTSIDE: u32 = 1;
        let (driver, queue) = (self.device.driver, &mut self.queues[index]);
        if !self.orders_replays {
            return Ok(());
        }
        // SAFETY: the queue owns the event, and the stream is valid.
        unsafe {
            if queue.serial == 0 {
                driver.cuEventCreate(&mut queue.serial, EVENT_WITHOUT_TIMING)?;
                queue.total_before_serial = queue.total;
            }
            queue.serial_node = 0;
            driver.cuStreamWaitEvent(stream.handle, queue.serial, RECORDED_OUTSIDE)?;
        }
        match queue.total_before_serial {
            0 => Ok(()),
            total => self.await_total(index, total, stream),
        }
    }

    /// Makes `stream` wait until the queue has counted to `total`, or as far as it will.
    #[inline]
    pub fn await_total(&self, index: usize, total: u64, stream: CallStream) -> Outcome {
        let wait = MemoryOp::wait_at_least(self.count_address(index), total.min(self.total(index)));
        // SAFETY: the counts outlive the communicator's work.
        unsafe { stream.submit(self.device.driver, &[wait]) }
    }

    /// The store by which work that has no kernel of its own counts as one block.
    pub fn count_one(&self, index: usize) -> MemoryOp {
        MemoryOp::store_64(self.count_address(index), self.total(index) + 1)
    }

    /// Notes that so many blocks will count themselves, unless they were captured.
    #[inline]
    pub fn add(&mut self, index: usize, stream: CallStream, blocks: u32) {
        self.queues[index].total += if stream.is_captured() { 0 } else { blocks.into() };
    }

    /// Notes that the call on `stream` is now whole, and last in the queue.
    #[inline]
    pub fn end(&mut self, index: usize, stream: CallStream) -> Outcome {
        let (driver, queue) = (self.device.driver, &mut self.queues[index]);
        // SAFETY: the queue owns the events, and the stream is valid.
        unsafe {
            if !stream.is_captured() {
                queue.stream = Some(stream.handle);
                return if queue.serial == 0 {
                    Ok(())
                } else {
                    driver.cuEventRecord(queue.serial, stream.handle)
                };
            }
            queue.captured = Some(stream);
            if queue.event == 0 {
                driver.cuEventCreate(&mut queue.event, EVENT_WITHOUT_TIMING)?;
            }
            driver.cuEventRecord(queue.event, stream.handle)?;
        }
        if queue.serial == 0 { Ok(()) } else { queue.record_in_graph(driver, stream) }
    }

    pub fn total(&self, index: usize) -> u64 {
        self.queues[index].total
    }

    pub fn totals(&self) -> impl ExactSizeIterator<Item = u64> {
        self.queues.iter().map(|queue| queue.total)
    }

    /// Where the blocks of a kernel on `stream` count themselves, or 0 if they do not.
    pub fn counter(&self, index: usize, stream: CallStream) -> u64 {
        if stream.is_captured() { 0 } else { self.count_address(index) }
    }

    pub fn count_address(&self, index: usize) -> u64 {
        self.counts + 8 * index as u64
    }

    /// Whether a replay has been launched and has yet to pass its calls.
    pub fn is_replaying(&self) -> bool {
        self.queues.iter().filter(|queue| queue.serial != 0).any(|queue| {
            // SAFETY: the queue owns the event.
            let passed = unsafe { self.device.driver.cuEventQuery(queue.serial) };
            passed.is_err_and(|fault| fault.code == Fault::NOT_READY)
        })
    }
}

impl Queue {
    /// One node records the serial event after all of a graph's calls. Nothing in the graph waits
    /// for that node, so it does not slow the graph down.
    #[cold]
    fn record_in_graph(&mut self, driver: &Driver, stream: CallStream) -> Outcome {
        let (mut status, mut id, mut graph, mut last, mut count) = (0, 0, 0, ptr::null(), 0);
        // SAFETY: the stream is being captured. The driver lends its last `count` nodes until the
        // stream is next used, and lets a graph under capture be added to.
        unsafe {
            driver.cuStreamGetCaptureInfo_v2(
                stream.handle,
                &mut status,
                &mut id,
                &mut graph,
                &mut last,
                &mut count,
            )?;
            let nodes = Vec::from_iter((0..count).map(|index| *last.add(index)));
            let earlier = std::mem::replace(&mut self.before_serial_node, nodes);
            if self.serial_node == 0 {
                return driver.cuGraphAddEventRecordNode(
                    &mut self.serial_node,
                    graph,
                    last,
                    count,
                    self.serial,
                );
            }
            let serial = vec![self.serial_node; count.max(earlier.len())];
            driver.cuGraphRemoveDependencies(
                graph,
                earlier.as_ptr(),
                serial.as_ptr(),
                earlier.len(),
            )?;
            driver.cuGraphAddDependencies(
                graph,
                self.before_serial_node.as_ptr(),
                serial.as_ptr(),
                count,
            )
        }
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        let events = self.queues.iter().flat_map(|queue| [queue.event, queue.serial]);
        for event in events.filter(|&event| event != 0) {
            // SAFETY: a queue owns the event.
            self.device.release(|driver| unsafe { driver.cuEventDestroy_v2(event) });
        }
    }
}

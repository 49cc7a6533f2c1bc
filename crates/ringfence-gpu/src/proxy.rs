//! The thread that carries a GPU's calls over the network, and the pinned memory that it works in.
//!
//! A stream fills a *slot* of pinned memory, *posts* a word that says what it wants done, and waits
//! at the slot's gate. The proxy thread polls for posts, makes the call on the CPU, and opens the
//! gate. Only the stream tells the thread when to act, so a graph replays without the library. The
//! thread never calls the driver, whose locks a caller may hold while it waits for that stream.
//!
//! This file is the side that enqueues. `worker` is the thread, and `messages` its sends and receives.

mod messages;
mod shared;
mod worker;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::thread::JoinHandle;

use ringfence_core::hierarchy::{SLICES_IN_FLIGHT, proxy_slot_bytes};
use ringfence_core::{Request, Result, Selection};

pub(crate) use self::messages::{Header, Purpose};
pub use self::shared::ProxyTransport;
use self::shared::{Connection, Shared, Task};
use self::worker::Worker;
use crate::abi::FIFO_SLOTS;
use crate::control::ControlRegion;
use crate::memory::Registration;
use crate::order::{COLLECTIVES, CallStream, connection_queue};
use crate::{Device, PinnedBuffer, lock};

/// The flags of a comparison that a stream does not wait for at once. No memory goes with them.
pub(crate) const COMPARISON_SLOT: usize = SLICES_IN_FLIGHT;
const _: () = assert!(COMPARISON_SLOT < FIFO_SLOTS as usize);

pub(crate) struct Proxy {
    device: Device,
    shared: Arc<Shared>,
    /// Until the first post starts its thread.
    worker: Option<Worker>,
    thread: Option<JoinHandle<()>>,
    flags: Registration,
    /// The slots of each queue that has been used.
    slots: HashMap<usize, PinnedBuffer>,
    collective_slot_bytes: usize,
    /// Connections share a budget, so they get less in a large communicator.
    pub message_slot_bytes: u64,
}

impl Proxy {
    /// The device's context must be current for every method.
    pub fn new(
        control: &ControlRegion,
        device: &Device,
        transport: ProxyTransport,
    ) -> Result<Self> {
        let ranks = control.peers.members().len();
        let shared = Arc::new(Shared::new(ranks)?);
        let (start, bytes) = (NonNull::from(&*shared.pages).cast(), size_of_val(&*shared.pages));
        let message_slot_bytes =
            ((8 << 20) / ranks.next_power_of_two() as u64).clamp(16 << 10, 256 << 10);
        Ok(Self {
            device: *device,
            // SAFETY: `shared` owns the pages.
            flags: unsafe { Registration::new(device, start, bytes, shared.clone())? },
            worker: Some(Worker::new(
                shared.clone(),
                control.clone(),
                transport,
                message_slot_bytes,
            )),
            thread: None,
            shared,
            slots: HashMap::new(),
            collective_slot_bytes: proxy_slot_bytes(ranks),
            message_slot_bytes,
        })
    }

    /// Where the GPU reaches the flags of a queue's slot.
    pub fn flags(&self, queue: usize, slot: usize) -> u64 {
        self.flags.address_of(self.shared.flags(queue, slot))
    }

    pub fn collective_slot(&mut self, slot: usize) -> Result<usize> {
        let bytes = self.collective_slot_bytes;
        let slots = match self.slots.entry(COLLECTIVES) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(PinnedBuffer::new(&self.device, SLICES_IN_FLIGHT * bytes)?)
            }
        };
        Ok(slots.as_ptr().expose_provenance() + slot * bytes)
    }

    /// The first of a connection's slots.
    pub fn message_slots(&mut self, peer: usize, sends: bool) -> Result<u64> {
        let slots = match self.slots.entry(connection_queue(peer, sends)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let slots = PinnedBuffer::new(
                    &self.device,
                    (FIFO_SLOTS * self.message_slot_bytes) as usize,
                )?;
                let address = slots.as_ptr().expose_provenance();
                lock(&self.shared.new_connections).push(Connection { peer, sends, slots: address });
                new.insert(slots)
            }
        };
        Ok(slots.as_ptr().addr() as u64)
    }

    /// The word by which `stream` asks for a comparison, a step, or one and then the other.
    ///
    /// # Safety
    /// If there is a step, the request's buffers lie in the slot to which that word is posted.
    pub unsafe fn ticket(
        &mut self,
        request: Request,
        [comparison, step]: [Option<Selection>; 2],
        stream: CallStream,
    ) -> Result<u64> {
        let ticket = self.shared.last_ticket.load(Relaxed) + 1;
        let task = Task { request, comparison, step, repeats: stream.is_captured() };
        lock(&self.shared.tasks).insert(ticket, Arc::new(task));
        self.expect(stream)?;
        // Pairs with the Acquire load in `Worker::next_task`, which must see `has_graphs`.
        self.shared.last_ticket.store(ticket, Release);
        Ok(ticket)
    }

    /// Keeps the thread looking until `stream` has posted one more collective or message.
    pub fn expect(&mut self, stream: CallStream) -> Result<()> {
        match stream.is_captured() {
            true => self.shared.has_graphs.store(true, Relaxed),
            false => _ = self.shared.expected.fetch_add(1, Release),
        }
        if let Some(worker) = self.worker.take() {
            let thread = std::thread::Builder::new().name("ringfence-proxy".into());
            self.thread = Some(
                thread.spawn(|| worker.run()).map_err(ringfence_sys::refused("start a thread"))?,
            );
        }
        self.shared.process.wake();
        Ok(())
    }

    /// Lets the thread send what it still holds, and leaves. No stream waits for it afterwards.
    pub fn stop(&mut self) {
        self.shared.stopping.store(true, Release);
        self.shared.process.wake();
        self.worker = None;
        self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop();
    }
}

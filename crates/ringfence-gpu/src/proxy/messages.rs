//! The proxy's sends and receives.
//!
//! A message goes as a header and then in *pieces*, which take its connection's slots in turn. For each
//! piece, a sending stream posts once it has filled the slot, and a receiving one once it has emptied it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringfence_core::agreement::types_agree;
use ringfence_core::watchdog::Watchdog;
use ringfence_core::{
    Blocks, CallKind, DataType, Delivery, Messages, Progress, Request, Result, Span, Stall,
};

use super::shared::{Connection, Shared};
use crate::abi::FIFO_SLOTS;
use crate::control::ControlRegion;
use crate::lock;
use crate::monitor::unequal_messages;
use crate::order::connection_queue;

/// Between ranks of one host, a send does not wait for its receiver until this much is held for it.
const MOST_HELD_BYTES: usize = 16 << 20;

/// What a stream posts for each piece, and what the sender's proxy tells the receiver's.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub bytes: u64,
    pub dtype: DataType,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Data = 1,
    /// The data goes from GPU to GPU, and the proxies only compare headers.
    Announcement,
    /// Follows an announcement, and goes the other way: the sender need wait no longer to run its kernel.
    Reply,
}

/// Keeps replies apart from the messages of the opposite connection.
const REPLY_TAG: u64 = 1;

impl Header {
    /// Never 0.
    pub fn word(self) -> u64 {
        self.bytes << 10 | (self.dtype as u64) << 2 | self.purpose as u64
    }

    fn from_word(word: u64) -> Self {
        let dtype = DataType::ALL.get((word >> 2) as u8 as usize).copied().unwrap_or(DataType::U8);
        let purpose = match word % 4 {
            1 => Purpose::Data,
            2 => Purpose::Announcement,
            _ => Purpose::Reply,
        };
        Self { bytes: word >> 10, dtype, purpose }
    }
}

struct ConnectionState {
    connection: Connection,
    /// The next piece of the current message.
    piece: u64,
    /// Whether the headers of the current message have been posted, and have been found to agree.
    compared: Option<bool>,
    in_flight: usize,
    held_bytes: usize,
    watchdog: Watchdog,
}

/// What the transport has been given.
enum Transfer {
    /// Our own header, and room for the sender's.
    Header(Header, Vec<u8>),
    Slot(usize),
    /// A copy that is being sent.
    Held(Vec<u8>),
}

pub struct MessageProxy {
    shared: Arc<Shared>,
    control: ControlRegion,
    slot_bytes: u64,
    connections: Vec<ConnectionState>,
    /// By ticket, each with the index of its connection.
    transfers: HashMap<u64, (usize, Transfer)>,
    tickets: u64,
    deliveries: Vec<Delivery>,
    /// Queues and slots whose pieces have been copied.
    copied: Vec<(usize, usize)>,
}

impl MessageProxy {
    pub fn new(shared: Arc<Shared>, control: ControlRegion, slot_bytes: u64) -> Self {
        let (connections, transfers, tickets, deliveries, copied) = Default::default();
        Self { shared, control, slot_bytes, connections, transfers, tickets, deliveries, copied }
    }

    pub fn is_waiting(&self) -> bool {
        !self.transfers.is_empty() || self.connections.iter().any(|state| state.compared.is_some())
    }

    pub fn waits(&mut self) -> impl Iterator<Item = (&mut Watchdog, Stall)> {
        let rank = self.control.peers.rank();
        self.connections.iter_mut().filter(|state| state.in_flight > 0).map(move |state| {
            let Connection { peer, sends, .. } = state.connection;
            let (from, to) = if sends { (rank, peer) } else { (peer, rank) };
            let call = format!("a send from rank {from} to rank {to}");
            (&mut state.watchdog, Stall { ranks: vec![peer], any: false, call, step: "reached it" })
        })
    }

    /// Returns whether anything moved.
    pub fn step(&mut self, transport: &mut dyn Messages) -> Result<bool> {
        self.connections.extend(lock(&self.shared.new_connections).drain(..).map(|connection| {
            let (piece, compared, in_flight, held_bytes, watchdog) = Default::default();
            ConnectionState { connection, piece, compared, in_flight, held_bytes, watchdog }
        }));
        let mut moved = false;
        for index in 0..self.connections.len() {
            while self.take_post(index, transport) {
                moved = true;
            }
        }
        if !self.transfers.is_empty() {
            moved |= transport.poll(&mut self.deliveries)? == Progress::Moved
                || !self.deliveries.is_empty();
        }
        // Only now, so that a process which exits after a short send has sent it.
        self.copied.drain(..).for_each(|(queue, slot)| self.shared.flags(queue, slot).hand_back());
        while let Some(Delivery { ticket, .. }) = self.deliveries.pop() {
            self.transfers
                .remove(&ticket)
                .map_or(Ok(()), |(index, transfer)| self.finish(index, transfer))?;
        }
        Ok(moved)
    }

    /// Takes the connection's next step, if its stream has posted for it.
    fn take_post(&mut self, index: usize, transport: &mut dyn Messages) -> bool {
        let state = &mut self.connections[index];
        let (Connection { peer, sends, slots }, slot) =
            (state.connection, (state.piece % FIFO_SLOTS) as usize);
        let queue = connection_queue(peer, sends);
        let flags = self.shared.flags(queue, slot);
        let Some(header) =
            flags.peek().filter(|_| state.compared != Some(false)).map(Header::from_word)
        else {
            return false;
        };
        let (mut span, mut transfer) = (Span::default(), Transfer::Slot(slot));
        let is_reply = header.purpose == Purpose::Reply;
        if is_reply {
            flags.accept();
            self.shared.expected.fetch_sub(1, Relaxed);
            if !sends {
                transfer = Transfer::Held(Vec::new());
                self.copied.push((queue, slot));
            }
        } else if state.compared.is_none() {
            let word = header.word().to_le_bytes().to_vec();
            state.compared = Some(sends);
            transfer = if sends { Transfer::Held(word) } else { Transfer::Header(header, word) };
            self.shared.expected.fetch_sub(1, Relaxed);
        } else {
            flags.accept();
            let left = if header.purpose == Purpose::Data {
                header.bytes.saturating_sub(state.piece * self.slot_bytes)
            } else {
                0
            };
            span = Span {
                address: slots + slot * self.slot_bytes as usize,
                count: left.min(self.slot_bytes) as usize,
            };
            (state.piece, state.compared) =
                if left > self.slot_bytes { (state.piece + 1, Some(true)) } else { (0, None) };
            if sends && state.held_bytes < MOST_HELD_BYTES && self.control.index_of(peer).is_some()
            {
                let start = std::ptr::with_exposed_provenance::<u8>(span.address);
                // SAFETY: the slot holds these bytes, and is ours until it is handed back.
                transfer = Transfer::Held(
                    unsafe { std::slice::from_raw_parts(start, span.count) }.to_vec(),
                );
                self.copied.push((queue, slot));
            }
        }
        if let Transfer::Header(_, bytes) | Transfer::Held(bytes) = &mut transfer {
            span = Span::new(bytes.as_mut_ptr(), bytes.len());
            state.held_bytes += if sends { bytes.len() } else { 0 };
        }
        let kind = if sends != is_reply { CallKind::Send } else { CallKind::Receive };
        let request = Request::new(kind, DataType::U8, Blocks::Whole(span), Blocks::Whole(span));
        (self.tickets, state.in_flight) = (self.tickets + 1, state.in_flight + 1);
        self.transfers.insert(self.tickets, (index, transfer));
        let tag = if is_reply { REPLY_TAG } else { 0 };
        // SAFETY: the bytes are a slot's or a vector's, and either stays ours until the delivery.
        unsafe { transport.post(self.tickets, &Request { peer: Some(peer), tag, ..request }) };
        true
    }

    fn finish(&mut self, index: usize, transfer: Transfer) -> Result<()> {
        let (state, peers) = (&mut self.connections[index], &*self.control.peers);
        let Connection { peer, sends, .. } = state.connection;
        (state.in_flight, state.watchdog) = (state.in_flight - 1, Watchdog::default());
        match transfer {
            Transfer::Slot(slot) => {
                self.shared.flags(connection_queue(peer, sends), slot).hand_back()
            }
            Transfer::Held(bytes) => state.held_bytes -= bytes.len(),
            Transfer::Header(expected, word) => {
                let sent = Header::from_word(word.try_into().map_or(0, u64::from_le_bytes));
                if sent.bytes != expected.bytes || !types_agree(sent.dtype, expected.dtype) {
                    let end = |rank: usize, header: Header| {
                        (&peers.members()[rank], header.bytes, header.dtype)
                    };
                    return Err(unequal_messages(
                        (0, CallKind::Send),
                        [end(peer, sent), end(peers.rank(), expected)],
                    ));
                }
                state.compared = Some(true);
            }
        }
        Ok(())
    }
}

//! Sends and receives.
//!
//! Between ranks of one host they go from GPU to GPU, and to other hosts through the proxy. One kernel
//! serves both kinds, so that a group's messages progress together. Where processes take turns on
//! the GPU that kernel costs a time slice, which [`super::taking_turns`] avoids where it can.

use std::collections::HashMap;

use ringfence_core::agreement::types_agree;
use ringfence_core::{Call, CallKind, DataType, Error, ErrorKind, Request, Result};

use super::Launcher;
use crate::abi::{self, CHANNEL_BYTES, CONNECTIONS, FIFO_SLOTS, SendPart};
use crate::buffers::Buffers;
use crate::order::{CallStream, connection_queue};
use crate::proxy::{Header, Purpose};
use crate::resources::Path;

#[derive(Clone, Copy)]
pub(super) struct Message {
    /// Its place in the group, equal at both ends: how many earlier messages use its connection, and
    /// then how far its receiver's rank is from its sender's.
    turn: (usize, usize),
    pub connection: abi::Connection,
    pub transfer: abi::Message,
    /// `None` if it goes from GPU to GPU.
    pub through_proxy: Option<Purpose>,
    /// Whether its FIFOs cannot hold all of it.
    pub awaits_receiver: bool,
}

impl Message {
    pub fn sends(&self) -> bool {
        self.connection.sends == 1
    }

    /// Equal for the messages that one row of a kernel's blocks serves. Sends sort first.
    fn row(&self) -> (bool, u32, u64) {
        (!self.sends(), self.connection.queue, self.connection.proxy_slots)
    }
}

/// The sends and receives of one group.
#[derive(Default)]
pub(super) struct Messages {
    all: Vec<Message>,
    /// How many there are in each queue.
    turns: Option<HashMap<usize, usize>>,
}

impl Launcher {
    pub(super) fn add_message(
        &mut self,
        group: &mut Messages,
        request: &Request,
        call: &Call,
        stream: CallStream,
    ) -> Result<()> {
        let (rank, ranks) = (self.topology.rank, self.topology.size());
        let buffers = Buffers::check(request, rank, ranks, &self.gpu.device)?;
        let (Some(peer), 0) = (request.peer, request.tag) else {
            let message = "on a GPU, a message has no tag and a receive names its source";
            return Err(Error::new(ErrorKind::InvalidArgument, [], message));
        };
        let sends = request.kind == CallKind::Send;
        let (queue, piece) = (
            connection_queue(peer, sends),
            if sends { &buffers.input } else { &buffers.output }.block(0),
        );
        let turn = group
            .turns
            .get_or_insert_default()
            .entry(queue)
            .and_modify(|turn| *turn += 1)
            .or_default();
        let accepted = DataType::ALL.iter().filter(|&&sent| types_agree(sent, call.dtype));
        let mut message = Message {
            turn: (*turn, if sends { ranks + peer - rank } else { ranks + rank - peer } % ranks),
            connection: abi::Connection {
                sends: sends.into(),
                queue: queue as u32,
                ..Default::default()
            },
            transfer: abi::Message {
                address: piece.address,
                bytes: piece.bytes,
                offer: 0,
                kind: call.fingerprint()[0] as u32,
                accepted_types: accepted.fold(0, |all, &sent| all | 1 << sent as u32),
            },
            through_proxy: None,
            awaits_receiver: false,
        };
        let room = u64::from(self.channels(&message)) * FIFO_SLOTS * self.gpu.layout.slot_bytes;
        message.awaits_receiver = piece.bytes > room;

        let mut local_peer = self.gpu.control.index_of(peer);
        if local_peer.is_none() || self.gpu.path == Path::Gated {
            // Even a long message sends its header this way, in case the other end expects a short one.
            let proxy = self.proxy()?;
            local_peer = local_peer.filter(|_| piece.bytes > FIFO_SLOTS * proxy.message_slot_bytes);
            let purposes: &[Purpose] = match (local_peer, message.awaits_receiver) {
                (None, _) => &[Purpose::Data],
                (_, false) => &[Purpose::Announcement],
                (_, true) => &[Purpose::Announcement, Purpose::Reply],
            };
            for &purpose in purposes {
                let mut proxied = Message { through_proxy: Some(purpose), ..message };
                proxied.transfer.offer =
                    Header { bytes: piece.bytes, dtype: call.dtype, purpose }.word();
                proxied.transfer.bytes = if purpose == Purpose::Data { piece.bytes } else { 0 };
                proxied.connection.proxy_slots = proxy.message_slots(peer, sends)?;
                proxy.expect(stream)?;
                group.all.push(proxied);
            }
        }
        if let Some(peer) = local_peer {
            let allocation = buffers
                .input
                .allocation(0)
                .filter(|_| message.awaits_receiver && self.gpu.limits.shares_buffers);
            let slot = allocation.and_then(|allocation| self.sharing.export(allocation));
            message.transfer.offer =
                slot.and_then(|slot| self.sharing.offer(slot, piece.address, peer)).unwrap_or(0);
            message.connection.peer = peer as u8;
            group.all.push(message);
        }
        Ok(())
    }

    /// How many blocks can work on a message at once.
    fn channels(&self, Message { connection, transfer, .. }: &Message) -> u32 {
        match self.proxy.as_ref().filter(|_| connection.proxy_slots != 0) {
            Some(proxy) => {
                transfer.bytes.div_ceil(proxy.message_slot_bytes).clamp(1, FIFO_SLOTS) as u32
            }
            None => {
                transfer.bytes.div_ceil(CHANNEL_BYTES).clamp(1, self.gpu.layout.channels.into())
                    as u32
            }
        }
    }

    /// A group too long for one kernel is cut between turns, so that no kernel holds a message
    /// whose other end is behind a later one.
    ///
    /// # Safety
    /// The messages' buffers stay valid until the stream has passed them.
    pub(super) unsafe fn exchange(
        &mut self,
        Messages { mut all, .. }: Messages,
        stream: CallStream,
    ) -> Result<()> {
        all.sort_by_key(|message| message.turn);
        let mut rest = all.as_mut_slice();
        while !rest.is_empty() {
            let (turn, distance) =
                rest.get(CONNECTIONS).map_or((usize::MAX, 0), |message| message.turn);
            let left_out = (turn, if rest[0].turn.0 == turn { distance } else { 0 });
            let (now, later) =
                rest.split_at_mut(rest.partition_point(|message| message.turn < left_out));
            now.sort_by_key(Message::row);
            let mut queues =
                Vec::from_iter(now.iter().map(|message| message.connection.queue as usize));
            queues.dedup();
            queues.iter().try_for_each(|&queue| self.order.begin(queue, stream))?;
            // SAFETY: the caller's promise.
            unsafe {
                match self.can_take_turns(now, queues.len()) {
                    true => self.exchange_taking_turns(now, &queues, stream)?,
                    false => self.launch_exchange(now, SendPart::Whole, stream)?,
                }
            }
            let direct = now.iter().filter(|message| message.through_proxy.is_none());
            self.sent_ahead +=
                direct.map(|message| if message.sends() { 1 } else { -1 }).sum::<i64>();
            queues.iter().try_for_each(|&queue| self.order.end(queue, stream))?;
            rest = later;
        }
        Ok(())
    }

    /// # Safety
    /// As for `exchange`.
    pub(super) unsafe fn launch_exchange(
        &mut self,
        messages: &[Message],
        send_part: SendPart,
        stream: CallStream,
    ) -> Result<()> {
        let (gpu, layout, proxy) = (&self.gpu, &self.gpu.layout, self.proxy.as_ref());
        let mut launch = abi::Exchange {
            channels: layout.channels,
            slot_bytes: layout.slot_bytes as u32,
            send_part,
            unused: 0,
            links: layout.links,
            fifos: layout.fifos,
            proxy_flags: proxy.map_or(0, |proxy| proxy.flags(0, 0)),
            proxy_slot_bytes: proxy.map_or(0, |proxy| proxy.message_slot_bytes),
            group: abi::Ranks { counted: (!stream.is_captured()).into(), ..gpu.group },
            connections: [Default::default(); CONNECTIONS],
            messages: [Default::default(); CONNECTIONS],
        };
        launch.messages.iter_mut().zip(messages).for_each(|(to, message)| *to = message.transfer);
        let (rows, mut first) = (|| messages.chunk_by(|a, b| a.row() == b.row()), 0);
        for (connection, own) in launch.connections.iter_mut().zip(rows()) {
            *connection = abi::Connection { first, messages: own.len() as u8, ..own[0].connection };
            first += connection.messages;
        }
        let wanted = messages.iter().map(|message| self.channels(message)).max().unwrap_or(1);
        let count = rows().count() as u32;
        let blocks = wanted.min(layout.message_blocks / count).max(1);
        // SAFETY: the launch names only the communicator's memory and the messages' buffers.
        unsafe { gpu.kernels.exchange.launch([blocks, count], &launch, stream)? };
        rows().for_each(|own| self.order.add(own[0].connection.queue as usize, stream, blocks));
        Ok(())
    }
}

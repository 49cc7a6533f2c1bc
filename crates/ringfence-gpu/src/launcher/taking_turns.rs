//! Sends and receives where processes take turns on the GPU, and a kernel that waits costs a time slice.
//!
//! There the stream itself does the waiting. Short messages go through the proxy, and need no kernel.
//! A long one within the host goes from GPU to GPU, by kernels that start only once they can finish:
//!
//! | Stream | Does |
//! |---|---|
//! | the sender's | a kernel fills the FIFOs or offers the buffer; announces it; after an offer, waits for the reply |
//! | the receiver's | waits for the announcement; a kernel copies the data; replies |
//!
//! The other end may instead run one kernel for its whole group, which announces or replies before
//! the data has moved. So these kernels still wait for each other where they must.

use ringfence_core::Result;

use super::Launcher;
use super::exchange::Message;
use super::handoff::Handoff;
use crate::abi::{FIFO_SLOTS, HandoffStep, SendPart};
use crate::order::CallStream;
use crate::proxy::{Proxy, Purpose};
use crate::resources::Path;

impl Launcher {
    /// Whether a stream can serve the messages in one fixed order, without ever holding up a message
    /// that the one it waits for depends on.
    pub(super) fn can_take_turns(&self, messages: &[Message], connections: usize) -> bool {
        let Some(proxy) = self.proxy.as_ref().filter(|_| self.gpu.takes_turns) else {
            return false;
        };
        let direct = || messages.iter().filter(|message| message.through_proxy.is_none());
        if connections == 1 && direct().count() == 0 {
            return true;
        }
        // Every post can come before the first wait.
        let firsts =
            messages.iter().filter(|it| it.through_proxy.is_some_and(|it| it != Purpose::Reply));
        let posts_at_once = firsts.count() == connections
            && messages
                .iter()
                .all(|it| it.through_proxy.is_none() || pieces(proxy, it) <= FIFO_SLOTS);
        let receives = direct().filter(|message| !message.sends()).count();
        // Ranks that have sent ahead may find their FIFOs full, and need each other to receive meanwhile.
        let can_start = |send: &Message| match send.awaits_receiver {
            true => send.transfer.offer != 0,
            false => receives == 0 || self.sent_ahead <= 0,
        };
        posts_at_once
            && (self.gpu.path == Path::Gated || direct().count() == 0)
            && receives <= 1
            && direct().filter(|message| message.sends()).all(can_start)
    }

    /// # Safety
    /// The messages' buffers stay valid until the stream has passed them.
    pub(super) unsafe fn exchange_taking_turns(
        &mut self,
        messages: &[Message],
        queues: &[usize],
        stream: CallStream,
    ) -> Result<()> {
        let select = |purpose, sends| {
            let is_chosen = |it: &&Message| it.through_proxy == purpose && it.sends() == sends;
            Vec::from_iter(messages.iter().filter(is_chosen).copied())
        };
        let both_ways = |purpose| [true, false].map(|sends| select(purpose, sends));
        let [mut sends, receives] = both_ways(None);
        let [announcements, awaited] = both_ways(Some(Purpose::Announcement));
        let [awaited_replies, replies] = both_ways(Some(Purpose::Reply));
        let data = both_ways(Some(Purpose::Data)).concat();
        let (at_once, in_order) = data.split_at(if queues.len() == 1 { 0 } else { data.len() });

        let mut handoff = Handoff::new(stream);
        let launch = |launcher: &mut Self, handoff: &mut Handoff, messages: &[Message], part| {
            if messages.is_empty() {
                return Ok(());
            }
            // SAFETY: the caller's promise.
            unsafe {
                handoff.flush_without_kernel(&launcher.gpu, &mut launcher.order, &[])?;
                launcher.launch_exchange(messages, part, stream)
            }
        };
        launch(self, &mut handoff, &sends, SendPart::Start)?;
        let proxy = self.proxy()?;
        for messages in [&announcements, &awaited, at_once] {
            start(proxy, &mut handoff, messages);
        }
        finish(proxy, &mut handoff, &awaited);
        launch(self, &mut handoff, &receives, SendPart::Whole)?;

        let proxy = self.proxy()?;
        start(proxy, &mut handoff, &replies);
        finish(proxy, &mut handoff, at_once);
        finish(proxy, &mut handoff, &announcements);
        for message in in_order.iter().chain(&awaited_replies).map(std::slice::from_ref) {
            start(proxy, &mut handoff, message);
            finish(proxy, &mut handoff, message);
        }
        finish(proxy, &mut handoff, &replies);
        sends.retain(|send| send.awaits_receiver);
        launch(self, &mut handoff, &sends, SendPart::End)?;
        // SAFETY: the caller's promise.
        unsafe { handoff.flush_without_kernel(&self.gpu, &mut self.order, queues) }
    }
}

fn pieces(proxy: &Proxy, message: &Message) -> u64 {
    message.transfer.bytes.div_ceil(proxy.message_slot_bytes).max(1)
}

/// Posts as many of each message's pieces as its connection has slots.
fn start(proxy: &Proxy, handoff: &mut Handoff, messages: &[Message]) {
    for message in messages {
        (0..pieces(proxy, message).min(FIFO_SLOTS))
            .for_each(|piece| post(proxy, handoff, message, piece));
    }
}

/// Waits for each piece, and posts a later one in its slot.
fn finish(proxy: &Proxy, handoff: &mut Handoff, messages: &[Message]) {
    for message in messages {
        for piece in 0..pieces(proxy, message) {
            let (flags, copy) = locate(proxy, message, piece);
            handoff.wait(flags);
            handoff.copy((!message.sends()).then_some(copy));
            if piece + FIFO_SLOTS < pieces(proxy, message) {
                post(proxy, handoff, message, piece + FIFO_SLOTS);
            }
        }
    }
}

fn post(proxy: &Proxy, handoff: &mut Handoff, message: &Message, piece: u64) {
    let (flags, copy) = locate(proxy, message, piece);
    handoff.copy(message.sends().then_some(copy));
    handoff.post(flags, message.transfer.offer);
}

/// The flags of a piece's slot, and the copy into or out of that slot.
fn locate(proxy: &Proxy, message: &Message, piece: u64) -> (u64, HandoffStep) {
    let Message { connection, transfer, .. } = message;
    let (room, slot) = (proxy.message_slot_bytes, piece % FIFO_SLOTS);
    let (callers, pinned) = (transfer.address + piece * room, connection.proxy_slots + slot * room);
    let (from, to) = if message.sends() { (callers, pinned) } else { (pinned, callers) };
    let copy = HandoffStep { from, to, bytes: (transfer.bytes - piece * room).min(room) };
    (proxy.flags(connection.queue as usize, slot as usize), copy)
}

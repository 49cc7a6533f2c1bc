//! Tagged messages over byte streams.
//!
//! A message is a header and its bytes. It stays in the stream until some receive could want
//! it, which is the back-pressure. Only a message that is in the way of another is set aside.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;
use std::sync::Arc;

use ringfence_core::agreement::types_agree;
use ringfence_core::{
    CallKind, DataType, Delivery, Error, ErrorKind, Messages, Peers, Pipes, Progress, Request,
    Result, Span, Stall,
};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const HEADER_BYTES: usize = size_of::<Header>();
/// Reads or writes on one stream in one poll.
const TURNS: usize = 8;
/// A send this long is delivered before the next is written, so that its buffer can be refilled meanwhile.
const LONG_SEND_BYTES: usize = 64 << 10;

/// A posted buffer, or what a header says of one.
#[derive(Clone, Copy)]
struct Envelope {
    ticket: u64,
    tag: u64,
    address: usize,
    bytes: usize,
    dtype: DataType,
    /// As [`Request::takes_less`].
    takes_less: bool,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    tag: U64,
    /// The length in bytes, with the type in its top byte.
    length: U64,
}

impl Envelope {
    fn new(ticket: u64, tag: u64, span: Span, dtype: DataType) -> Self {
        let bytes = span.count * dtype.size();
        Self { ticket, tag, address: span.address, bytes, dtype, takes_less: false }
    }

    fn header(&self) -> Header {
        Header {
            tag: self.tag.into(),
            length: (self.bytes as u64 | (self.dtype as u64) << 56).into(),
        }
    }

    fn from_header(header: [u8; HEADER_BYTES]) -> Self {
        let Header { tag, length } = zerocopy::transmute!(header);
        let dtype =
            DataType::ALL.get((length.get() >> 56) as usize).copied().unwrap_or(DataType::U8);
        Self {
            ticket: 0,
            tag: tag.get(),
            address: 0,
            bytes: (length.get() << 8 >> 8) as usize,
            dtype,
            takes_less: false,
        }
    }

    fn describe(&self) -> String {
        let tag = if self.tag == 0 { String::new() } else { format!(", tag {}", self.tag) };
        format!("{} x {}{tag}", self.bytes / self.dtype.size(), self.dtype)
    }
}

#[derive(Default)]
struct Outbox {
    queue: VecDeque<Envelope>,
    /// Of the first message, its header included.
    sent: usize,
}

/// How far the next message from one rank has been read.
enum Inbox {
    Header { header: [u8; HEADER_BYTES], filled: usize },
    Receiving { receive: Envelope, filled: usize },
    Unexpected { message: Envelope, bytes: Vec<u8> },
}

impl Inbox {
    const EMPTY: Self = Self::Header { header: [0; HEADER_BYTES], filled: 0 };
}

pub struct Mailbox<P> {
    pipes: P,
    peers: Arc<dyn Peers>,
    outboxes: BTreeMap<usize, Outbox>,
    /// Sends that are written, and that would not yet outlive this process.
    unflushed: Vec<(usize, Envelope)>,
    /// Only the streams that are partway through a message.
    inboxes: BTreeMap<usize, Inbox>,
    /// Unmatched receives in the order of their posting, each with its source.
    wanted: VecDeque<(Option<usize>, Envelope)>,
    /// Whole messages that no receive has matched, each with its source, oldest first.
    unexpected: VecDeque<(usize, Envelope, Vec<u8>)>,
    /// Where a receive from any source looks first, so that no sender starves.
    next_source: usize,
    sources: Vec<usize>,
}

impl<P: Pipes> Mailbox<P> {
    pub fn new(pipes: P, peers: Arc<dyn Peers>) -> Self {
        let (outboxes, unflushed, inboxes, wanted, unexpected, sources) = Default::default();
        Self {
            pipes,
            peers,
            outboxes,
            unflushed,
            inboxes,
            wanted,
            unexpected,
            next_source: 0,
            sources,
        }
    }

    pub fn pipes(&mut self) -> &mut P {
        &mut self.pipes
    }

    /// # Safety
    /// As for [`Messages::post`].
    pub unsafe fn send(&mut self, ticket: u64, peer: usize, tag: u64, span: Span, dtype: DataType) {
        let envelope = Envelope::new(ticket, tag, span, dtype);
        self.outboxes.entry(peer).or_default().queue.push_back(envelope);
    }

    /// # Safety
    /// As for [`Messages::post`].
    pub unsafe fn receive(
        &mut self,
        ticket: u64,
        peer: Option<usize>,
        tag: u64,
        span: Span,
        dtype: DataType,
    ) {
        self.wanted.push_back((peer, Envelope::new(ticket, tag, span, dtype)));
    }

    fn push_sends(&mut self, deliveries: &mut Vec<Delivery>) -> Result<bool> {
        let mut moved = false;
        for (&peer, outbox) in &mut self.outboxes {
            for _ in 0..TURNS {
                let Some(envelope) = outbox.queue.front() else { break };
                let (header, payload) = (envelope.header(), (envelope.address, envelope.bytes));
                // SAFETY: whoever posted the send keeps its buffer valid until it is delivered.
                let written = unsafe {
                    write_message(&mut self.pipes, peer, header.as_bytes(), payload, outbox.sent)
                }?;
                if written == 0 {
                    break;
                }
                (outbox.sent, moved) = (outbox.sent + written, true);
                if outbox.sent == HEADER_BYTES + envelope.bytes {
                    self.unflushed.push((peer, *envelope));
                    outbox.sent = 0;
                    if outbox.queue.pop_front().is_some_and(|sent| sent.bytes >= LONG_SEND_BYTES) {
                        break;
                    }
                }
            }
        }
        self.outboxes.retain(|_, outbox| !outbox.queue.is_empty());
        if !self.unflushed.is_empty() {
            let awaited = self.pipes.unflushed();
            for (_, envelope) in self.unflushed.extract_if(.., |(peer, _)| !awaited.contains(peer))
            {
                deliveries.push(Delivery { ticket: envelope.ticket, source: None });
                moved = true;
            }
        }
        Ok(moved)
    }

    /// Takes the earliest receive that matches `message`.
    fn claim(&mut self, source: usize, message: &Envelope) -> Result<Option<Envelope>> {
        let matches = |(from, receive): &(Option<usize>, Envelope)| {
            from.is_none_or(|from| from == source) && receive.tag == message.tag
        };
        let found =
            self.wanted.iter().position(matches).and_then(|index| self.wanted.remove(index));
        let Some((_, receive)) = found else { return Ok(None) };
        let fits =
            receive.bytes == message.bytes || receive.takes_less && receive.bytes > message.bytes;
        if !fits || !types_agree(message.dtype, receive.dtype) {
            let members = self.peers.members();
            let (sender, receiver) = (&members[source], &members[self.peers.rank()]);
            let text = format!(
                "{sender} sent a message of {}, but {receiver} expected {}",
                message.describe(),
                receive.describe()
            );
            return Err(message_mismatch(sender.rank, receiver.rank, text));
        }
        self.next_source = source + 1;
        Ok(Some(Envelope { bytes: message.bytes, ..receive }))
    }

    fn deliver_unexpected(&mut self, deliveries: &mut Vec<Delivery>) -> Result<bool> {
        let (before, mut index) = (deliveries.len(), 0);
        while let Some(&(source, message, _)) = self.unexpected.get(index) {
            if self.wanted.is_empty() {
                break;
            }
            let Some(receive) = self.claim(source, &message)? else {
                index += 1;
                continue;
            };
            if let Some((_, _, bytes)) = self.unexpected.remove(index) {
                // SAFETY: whoever posted the receive lends its buffer until it is delivered.
                unsafe { bytes_at_mut(receive.address, receive.bytes) }.copy_from_slice(&bytes);
            }
            deliveries.push(Delivery { ticket: receive.ticket, source: Some(source) });
        }
        Ok(deliveries.len() > before)
    }

    /// Reads from one stream. Returns its next state, and whether to go on.
    fn pull(
        &mut self,
        source: usize,
        inbox: Inbox,
        deliveries: &mut Vec<Delivery>,
    ) -> Result<(Inbox, bool)> {
        Ok(match inbox {
            Inbox::Header { .. }
                if !self.wanted.iter().any(|(from, _)| from.is_none_or(|from| from == source)) =>
            {
                (inbox, false)
            }
            Inbox::Header { mut header, filled } => {
                let read = self.pipes.read(source, &mut header[filled..])?;
                if filled + read < HEADER_BYTES {
                    return Ok((Inbox::Header { header, filled: filled + read }, read > 0));
                }
                let message = Envelope::from_header(header);
                match self.claim(source, &message)? {
                    Some(receive) => (Inbox::Receiving { receive, filled: 0 }, true),
                    None => (Inbox::Unexpected { message, bytes: Vec::new() }, true),
                }
            }
            Inbox::Receiving { receive, filled } => {
                // SAFETY: whoever posted the receive lends its buffer until it is delivered.
                let rest = &mut unsafe { bytes_at_mut(receive.address, receive.bytes) }[filled..];
                let read = if rest.is_empty() { 0 } else { self.pipes.fill(source, rest)? };
                if read < rest.len() {
                    return Ok((Inbox::Receiving { receive, filled: filled + read }, read > 0));
                }
                deliveries.push(Delivery { ticket: receive.ticket, source: Some(source) });
                (Inbox::EMPTY, true)
            }
            Inbox::Unexpected { message, mut bytes } => {
                // Grows with what arrives, never by what a header claims.
                let (filled, piece) = (bytes.len(), (message.bytes - bytes.len()).min(64 << 10));
                bytes.try_reserve(piece).map_err(|_| {
                    let text =
                        format!("out of memory for an early message of {}", message.describe());
                    Error::new(
                        ErrorKind::System,
                        [self.peers.members()[self.peers.rank()].rank],
                        text,
                    )
                })?;
                bytes.resize(filled + piece, 0);
                let read =
                    if piece == 0 { 0 } else { self.pipes.read(source, &mut bytes[filled..])? };
                bytes.truncate(filled + read);
                if bytes.len() < message.bytes {
                    return Ok((Inbox::Unexpected { message, bytes }, read > 0));
                }
                self.unexpected.push_back((source, message, bytes));
                // A receive posted meanwhile must get this one, not a later one with the same tag.
                self.deliver_unexpected(deliveries)?;
                (Inbox::EMPTY, true)
            }
        })
    }

    fn pull_all(&mut self, deliveries: &mut Vec<Delivery>) -> Result<bool> {
        let mut sources = std::mem::take(&mut self.sources);
        sources.clear();
        if self.wanted.iter().any(|(from, _)| from.is_none()) {
            let ranks = self.peers.members().len();
            sources.extend((0..ranks).map(|offset| (self.next_source + offset) % ranks));
        } else {
            sources.extend(
                self.wanted
                    .iter()
                    .filter_map(|(from, _)| *from)
                    .chain(self.inboxes.keys().copied()),
            );
            sources.sort_unstable();
            sources.dedup();
        }
        let mut moved = false;
        for &source in &sources {
            let mut inbox = self.inboxes.remove(&source).unwrap_or(Inbox::EMPTY);
            for _ in 0..TURNS {
                let go_on;
                (inbox, go_on) = self.pull(source, inbox, deliveries)?;
                if !go_on {
                    break;
                }
                moved = true;
            }
            if !matches!(inbox, Inbox::Header { filled: 0, .. }) {
                self.inboxes.insert(source, inbox);
            }
        }
        self.sources = sources;
        Ok(moved)
    }

    /// Matched receives whose bytes are still coming.
    fn receiving(&self) -> impl Iterator<Item = (usize, &Envelope)> {
        self.inboxes.iter().filter_map(|(&source, inbox)| match inbox {
            Inbox::Receiving { receive, .. } => Some((source, receive)),
            _ => None,
        })
    }
}

impl<P: Pipes> Messages for Mailbox<P> {
    unsafe fn post(&mut self, ticket: u64, request: &Request) {
        let Request { tag, dtype, takes_less, .. } = *request;
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe {
            match (request.kind, request.peer) {
                (CallKind::Send, Some(peer)) => {
                    self.send(ticket, peer, tag, request.input.first(), dtype)
                }
                (_, peer) => {
                    let envelope = Envelope::new(ticket, tag, request.output.first(), dtype);
                    self.wanted.push_back((peer, Envelope { takes_less, ..envelope }));
                }
            }
        }
    }

    fn poll(&mut self, deliveries: &mut Vec<Delivery>) -> Result<Progress> {
        let moved = self.push_sends(deliveries)?
            | self.deliver_unexpected(deliveries)?
            | self.pull_all(deliveries)?;
        let idle = self.outboxes.is_empty()
            && self.unflushed.is_empty()
            && self.wanted.is_empty()
            && self.receiving().next().is_none();
        Ok(match (idle, moved) {
            (true, _) => Progress::Done,
            (false, true) => Progress::Moved,
            (false, false) => Progress::Blocked,
        })
    }

    fn stalls(&self) -> Vec<(u64, Stall)> {
        let stall = |peer: Option<usize>, envelope: &Envelope, verb: &str, step| {
            let others = (0..self.peers.members().len()).filter(|&rank| rank != self.peers.rank());
            let ranks = peer.map_or_else(|| others.collect(), |peer| vec![peer]);
            let call = format!("{verb}({})", envelope.describe());
            (envelope.ticket, Stall { ranks, any: peer.is_none(), call, step })
        };
        let sends = self
            .outboxes
            .iter()
            .flat_map(|(&peer, outbox)| outbox.queue.iter().map(move |envelope| (peer, envelope)))
            .chain(self.unflushed.iter().map(|(peer, envelope)| (*peer, envelope)));
        let sends =
            sends.map(|(peer, envelope)| stall(Some(peer), envelope, "send", "received it"));
        let wanted =
            self.wanted.iter().map(|(peer, envelope)| stall(*peer, envelope, "receive", "sent it"));
        let begun = self
            .receiving()
            .map(|(peer, envelope)| stall(Some(peer), envelope, "receive", "sent all of it"));
        sends.chain(wanted).chain(begun).collect()
    }

    fn cancel(&mut self) {
        (self.outboxes, self.inboxes, self.wanted, self.unexpected) = Default::default();
        self.unflushed.clear();
    }
}

/// Neither end of a message can be told from the other as the one at fault.
fn message_mismatch(sender: usize, receiver: usize, text: String) -> Error {
    let mut ranks = vec![sender.min(receiver), sender.max(receiver)];
    ranks.dedup();
    Error::new(ErrorKind::Mismatch, ranks, text)
}

/// Writes what it can of a message, of which `sent` bytes have gone. Returns how many more did.
///
/// # Safety
/// The payload is readable, and nothing writes it meanwhile.
pub unsafe fn write_message(
    pipes: &mut impl Pipes,
    peer: usize,
    header: &[u8],
    (address, bytes): (usize, usize),
    sent: usize,
) -> Result<usize> {
    let payload: &[u8] = match bytes {
        // An empty buffer may have a null address, which a slice may not.
        0 => &[],
        // SAFETY: the caller promises that the range is readable.
        _ => unsafe { slice::from_raw_parts(with_exposed_provenance(address), bytes) },
    };
    let in_header = sent.min(header.len());
    pipes.write(peer, [&header[in_header..], &payload[sent - in_header..]])
}

/// # Safety
/// The range is writable, and nothing else uses it, while the slice lives.
pub unsafe fn bytes_at_mut<'a>(address: usize, bytes: usize) -> &'a mut [u8] {
    if bytes == 0 {
        return &mut [];
    }
    // SAFETY: the caller promises that the range is writable and not otherwise in use.
    unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(address), bytes) }
}

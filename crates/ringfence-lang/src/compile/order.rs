//! Orders each block's steps by running the program on MSCCL's bounded buffers.
//!
//! The run is a witness: each connection has one writer and one reader, so if one execution ends,
//! all do. And the run always ends, because a message is sent only once nothing else holds up its
//! receive. Whatever is in flight can then be received, at worst by giving up a fusion, and with
//! nothing in flight the program's first unfinished transfer is ready.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::emit::{BlockSteps, Emitter};
use super::ops::{Half, Ops};
use super::routes::Routes;

/// Within a tick sends go first, and then whatever has most left to do after it.
type Priority = (bool, Reverse<u32>, Half);
type Queue<T> = BinaryHeap<Reverse<T>>;

#[derive(Default)]
struct Connection {
    /// The receives of the messages in flight, and the slots that those fill.
    in_flight: VecDeque<Half>,
    filled: u32,
    /// Sends, and receives that would forward, in need of room.
    waiting: Queue<Priority>,
    carries_forwards: bool,
}

struct Run<'a> {
    ops: &'a Ops,
    emitter: Emitter<'a>,
    slots: u32,
    /// By sending block.
    connections: Vec<Connection>,
    unfinished_before: Vec<u32>,
    /// The longest path from each half to the end.
    height: Vec<u32>,
    next_tick: Vec<Priority>,
    /// Receives that wait in the hope of fusing.
    postponed: Queue<Priority>,
}

pub(super) fn run(ops: &Ops, routes: Routes, slots: u32) -> Vec<BlockSteps> {
    let halves = 0..2 * ops.len();
    let mut height = vec![0; halves.len()];
    for half in halves.clone().rev() {
        let message = (half % 2 == 0 && !ops.op(half).is_local()).then_some(half + 1);
        height[half] = ops.after(half).chain(message).map(|h| height[h] + 1).max().unwrap_or(0);
    }
    let mut connections: Vec<Connection> =
        routes.blocks.iter().map(|_| Connection::default()).collect();
    for forward in ops.sends().filter_map(|send| routes.block(routes.forward(send + 1)?)) {
        connections[forward].carries_forwards = true;
    }
    let mut run = Run {
        ops,
        emitter: Emitter::new(ops, routes),
        slots,
        connections,
        unfinished_before: halves.clone().map(|half| ops.before(half).len() as u32).collect(),
        height,
        next_tick: Vec::new(),
        postponed: Queue::new(),
    };
    halves.step_by(2).for_each(|half| run.start_if_ready(half));
    loop {
        let mut tick = std::mem::take(&mut run.next_tick);
        tick.sort_unstable();
        tick.iter().for_each(|&(_, _, half)| run.attempt(half));
        if tick.is_empty() {
            let Some(Reverse((_, _, receive))) = run.postponed.pop() else { break };
            run.emitter.routes.set_forward(receive, None);
            run.attempt(receive);
        }
    }
    run.emitter.finish()
}

impl Run<'_> {
    fn priority(&self, half: Half) -> Priority {
        (half % 2 == 1 || self.ops.op(half).is_local(), Reverse(self.height[half]), half)
    }

    fn schedule(&mut self, half: Half) {
        self.next_tick.push(self.priority(half));
    }

    fn connection(&mut self, half: Half) -> &mut Connection {
        &mut self.connections[self.emitter.block(half & !1)]
    }

    /// Called when either half of an op loses its last dependency.
    fn start_if_ready(&mut self, half: Half) {
        let send = half & !1;
        if self.unfinished_before[send + 1] > 0 || self.emitter.is_done(send) {
            return;
        }
        if self.unfinished_before[send] == 0 {
            self.schedule(send);
        } else if let Some(receive) = self.ops.before(send).next()
            && receive % 2 == 1
            && self.emitter.routes.forward(receive) == Some(send)
            && self.connection(receive).in_flight.front() == Some(&receive)
        {
            self.schedule(receive);
        }
    }

    fn attempt(&mut self, half: Half) {
        if self.emitter.is_done(half) {
            return;
        }
        if self.ops.op(half).is_local() {
            self.emitter.local(half);
            self.finish(half);
        } else if half % 2 == 1 {
            self.receive(half);
        } else {
            self.send(half);
        }
    }

    fn send(&mut self, send: Half) {
        let (size, slots, priority) = (self.ops.op(send).size, self.slots, self.priority(send));
        let connection = self.connection(send);
        // New messages leave half the slots to those under way, or a ring would fill and jam.
        let allowed = if connection.carries_forwards { slots / 2 } else { slots };
        if connection.filled > 0 && connection.filled + size > allowed {
            connection.waiting.push(Reverse(priority));
        } else if size > slots {
            self.stream(send);
        } else {
            self.emitter.send(send);
            self.launch(send);
        }
    }

    fn receive(&mut self, receive: Half) {
        let (size, slots, priority) =
            (self.ops.op(receive).size, self.slots, self.priority(receive));
        let forward = self.emitter.routes.forward(receive);
        if let Some(send) = forward {
            let is_ready = self.unfinished_before[send + 1] == 0;
            let outgoing = self.connection(send);
            if !is_ready || outgoing.filled + size > slots {
                outgoing.waiting.extend(is_ready.then_some(Reverse(priority)));
                self.postponed.push(Reverse(priority));
                return;
            }
        }
        self.emitter.receive(receive, forward);
        let incoming = self.connection(receive);
        incoming.in_flight.pop_front();
        incoming.filled -= size;
        if let Some(&next) = incoming.in_flight.front() {
            self.schedule(next);
        }
        self.wake_one(receive);
        self.finish(receive);
        forward.into_iter().for_each(|send| self.launch(send));
    }

    /// Puts an emitted send's message in flight.
    fn launch(&mut self, send: Half) {
        let size = self.ops.op(send).size;
        let connection = self.connection(send);
        connection.filled += size;
        connection.in_flight.push_back(send + 1);
        if connection.in_flight.len() == 1 {
            self.schedule(send + 1);
        }
        self.wake_one(send);
        self.finish(send);
    }

    /// A message larger than its connection moves only while both ends run. So it is received at
    /// once, and forwarded only through blocks that are not already busy with it.
    fn stream(&mut self, first: Half) {
        let mut sends = vec![first];
        let mut busy =
            rustc_hash::FxHashSet::from_iter([first, first + 1].map(|h| self.emitter.block(h)));
        self.emitter.send(first);
        while let Some(&last) = sends.last() {
            let forward = self.emitter.routes.forward(last + 1).filter(|&send| {
                self.unfinished_before[send + 1] == 0
                    && self.connection(send).filled == 0
                    && busy.insert(self.emitter.block(send + 1))
            });
            self.emitter.receive(last + 1, forward);
            let Some(send) = forward else { break };
            sends.push(send);
        }
        for send in sends {
            self.wake_one(send);
            self.finish(send);
            self.finish(send + 1);
        }
    }

    fn wake_one(&mut self, on: Half) {
        while let Some(Reverse((_, _, half))) = self.connection(on).waiting.pop() {
            if !self.emitter.is_done(half) {
                return self.schedule(half);
            }
        }
    }

    fn finish(&mut self, half: Half) {
        for later in self.ops.after(half) {
            self.unfinished_before[later] -= 1;
            if self.unfinished_before[later] == 0 {
                self.start_if_ready(later);
            }
        }
    }
}

//! Cuts a call between hosts into slices, and each slice into three phases.
//!
//! A reduction folds on each host in rank order, then over hosts in pairs, and then spreads on each
//! host. A phase is a list of steps: copies, and collectives on subgroups, each with a verified plan.
//! Nothing here touches memory, so the addresses may be a GPU's as well as the CPU's.

mod gpu;
mod pipeline;
#[cfg(test)]
mod tests;

pub use self::gpu::{GpuHierarchy, proxy_slot_bytes};
pub use self::pipeline::{Pipeline, SLICES_IN_FLIGHT};
use crate::cost::Link;
use crate::slicing::{hierarchy_slice, unit};
use crate::topology::{Subgroup, Topology};
use crate::{Blocks, Call, CallKind, DataType, ReduceOp, Request, Span};

/// A rail is worth its messages from this share.
const RAIL_MIN_BYTES: usize = 32 << 10;

#[derive(Clone, Debug)]
pub enum Step {
    Copy { from: usize, to: usize, bytes: usize },
    Zero { at: usize, bytes: usize },
    Run(Subgroup, Request),
}

/// A slice's steps: on the host, between hosts, and on the host again.
pub type Phases = [Vec<Step>; 3];

/// How one call is served. It rests only on what all ranks agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hierarchy {
    /// Whether one subgroup runs the call as it is, in the middle phase.
    pub is_flat: bool,
    /// That subgroup, where it is given.
    only: Option<Subgroup>,
    /// Whether blocks cross hosts in an all-reduce: twice the bytes, but in log₂ rounds.
    pub by_all_reduce: bool,
    pub rails: usize,
    /// Elements of each block, in all and in one slice.
    count: usize,
    slice: usize,
    /// The working space that one slice needs.
    pub space_bytes: usize,
}

fn span(address: usize, count: usize) -> Span {
    Span { address, count }
}

impl Hierarchy {
    pub fn new(topology: &Topology, link: &Link, call: &Call) -> Self {
        let (count, element) = (call.count as usize, call.dtype.size());
        let whole = Self { is_flat: true, rails: 1, count, slice: count, ..Self::default() };
        let phased = match call.kind {
            CallKind::AllReduce | CallKind::Broadcast if topology.is_flat() => return whole,
            CallKind::AllReduce | CallKind::Reduce | CallKind::Broadcast => {
                let rails = match topology.is_flat() || call.kind == CallKind::Broadcast {
                    true => 1,
                    false => (count * element / RAIL_MIN_BYTES).clamp(1, topology.rails),
                };
                let slice = hierarchy_slice(call, rails, 1);
                let space_bytes = if call.kind == CallKind::Reduce { slice * element } else { 0 };
                Self { rails, slice, space_bytes, ..whole }
            }
            CallKind::AllGather | CallKind::ReduceScatter if topology.hosts.len() > 1 => {
                let (hosts, rails, clients) =
                    (topology.hosts.len(), topology.rails, topology.clients);
                let slice = hierarchy_slice(call, 1, hosts * clients);
                let by_all_reduce = link.prefers_all_reduce(call, hosts, clients * slice * element);
                if topology.is_flat() && !by_all_reduce {
                    return whole;
                }
                let space_bytes = rails * hosts * clients * slice * element;
                Self { by_all_reduce, rails, slice, space_bytes, ..whole }
            }
            _ => return whole,
        };
        Self { is_flat: false, ..phased }
    }

    /// For a call that `subgroup` runs as it is, as the world does a user's schedule.
    pub fn flat(subgroup: Subgroup) -> Self {
        Self { is_flat: true, only: Some(subgroup), ..Self::default() }
    }

    /// A broadcast takes one rail unless this spreads it, which pays where copies within a host are cheap.
    pub fn on_all_rails(self, topology: &Topology, call: &Call) -> Self {
        if call.kind != CallKind::Broadcast {
            return self;
        }
        // Spreading it costs the root's host a further step.
        let rails = match call.block_bytes() / RAIL_MIN_BYTES {
            ..8 => 1,
            rails => rails.min(topology.rails),
        };
        Self { rails, slice: hierarchy_slice(call, rails, 1), ..self }
    }

    pub fn slices(&self) -> usize {
        self.count.div_ceil(self.slice.max(1)).max(1)
    }

    /// Fills `phases` for slice `index`, which has `space_bytes` at `space` to itself.
    pub fn phases(
        &self,
        topology: &Topology,
        request: &Request,
        index: usize,
        space: usize,
        phases: &mut Phases,
    ) {
        phases.iter_mut().for_each(Vec::clear);
        let first = index * self.slice;
        let count = self.slice.min(self.count - first);
        let mut slice = Slice { hierarchy: self, topology, request, first, count, space, phases };
        match request.kind {
            CallKind::Broadcast if self.only.is_none() => slice.broadcast(),
            _ if self.is_flat => slice.phases[1]
                .push(Step::Run(self.only.unwrap_or(Subgroup::World), request.clone())),
            CallKind::AllGather => slice.all_gather(),
            CallKind::ReduceScatter => slice.reduce_scatter(),
            CallKind::AllReduceQuantized => slice.all_reduce_quantized(),
            _ => slice.all_reduce(),
        }
    }
}

/// Writes the steps of one slice.
struct Slice<'a> {
    hierarchy: &'a Hierarchy,
    topology: &'a Topology,
    request: &'a Request,
    /// In elements of each block.
    first: usize,
    count: usize,
    space: usize,
    phases: &'a mut Phases,
}

impl Slice<'_> {
    fn bytes(&self, elements: usize) -> usize {
        elements * self.request.dtype.size()
    }

    /// This slice of one of the caller's blocks, which may be shorter than the longest.
    fn part(&self, block: Span) -> Span {
        let count = block.count.saturating_sub(self.first).min(self.count);
        span(block.address + self.bytes(self.first), count)
    }

    fn run(
        &mut self,
        phase: usize,
        subgroup: Subgroup,
        kind: CallKind,
        input: Blocks,
        output: Blocks,
    ) {
        let mut request = Request::new(kind, self.request.dtype, input, output);
        request.op = self.request.op;
        request.peer = Some(0);
        // The first fold multiplies, and the last divides.
        if phase == 0 || self.topology.is_flat() && self.request.kind == CallKind::Reduce {
            request.premultiply = self.request.premultiply;
        }
        if subgroup == Subgroup::Host && request.op == ReduceOp::Average {
            request.op = ReduceOp::Sum;
        }
        self.phases[phase].push(Step::Run(subgroup, request));
    }

    fn copy(&mut self, phase: usize, from: usize, to: usize, count: usize) {
        let bytes = self.bytes(count);
        self.phases[phase].extend((bytes > 0).then_some(Step::Copy { from, to, bytes }));
    }

    /// A block for each rank of this host.
    fn listed(&self, block: impl Fn(usize) -> Span) -> Blocks {
        Blocks::Listed((0..self.topology.local_ranks().len()).map(block).collect())
    }

    fn rail(&self) -> Option<Subgroup> {
        (self.topology.index() < self.hierarchy.rails)
            .then_some(Subgroup::Rail(self.topology.index()))
    }

    /// The part of a slice that rail `index` carries.
    fn share(&self, whole: Span, index: usize) -> Span {
        let length = self.count.div_ceil(self.hierarchy.rails);
        // Long shares start where whole vectors do.
        let length = if length < 1024 { length } else { length.next_multiple_of(64) };
        let length = length.next_multiple_of(unit(self.request.kind));
        let start = whole.count.min(index * length);
        span(whole.address + self.bytes(start), length.min(whole.count - start))
    }

    /// A reduce is an all-reduce whose result only the root keeps.
    fn all_reduce(&mut self) {
        let input = self.part(self.request.input.first());
        let output = match self.request.has_output(self.topology.rank) {
            true => self.part(self.request.output.first()),
            false => span(self.space, self.count),
        };
        if self.topology.is_flat() {
            let [input, output] = [input, output].map(Blocks::Whole);
            return self.run(1, Subgroup::World, CallKind::AllReduce, input, output);
        }
        let own = Blocks::Whole(self.share(output, self.topology.index()));
        let [inputs, outputs] =
            [input, output].map(|whole| self.listed(|index| self.share(whole, index)));
        self.run(0, Subgroup::Host, CallKind::ReduceScatter, inputs, own.clone());
        if let Some(rail) = self.rail() {
            self.run(1, rail, CallKind::AllReduce, own.clone(), own.clone());
        }
        self.run(2, Subgroup::Host, CallKind::AllGather, own, outputs);
    }

    /// Only what crosses hosts is rounded. So a rank loses something only in its rail's share, and
    /// that is where an input that keeps the errors is not zero afterwards.
    fn all_reduce_quantized(&mut self) {
        let sides = [&self.request.input, &self.request.output].map(|side| self.part(side.first()));
        let [inputs, outputs] = sides.map(|whole| self.listed(|index| self.share(whole, index)));
        let shares = sides.map(|whole| self.share(whole, self.topology.index()));
        let [summed, own] = shares.map(Blocks::Whole);
        self.run(0, Subgroup::Host, CallKind::ReduceScatter, inputs, summed.clone());
        if self.request.keeps_errors() {
            self.zero_around(0, shares[0], sides[0]);
        }
        if let Some(rail) = self.rail() {
            self.run(1, rail, CallKind::AllReduceQuantized, summed, own.clone());
        }
        self.run(2, Subgroup::Host, CallKind::AllGather, own, outputs);
    }

    /// Zeroes all of `whole` but its `part`.
    fn zero_around(&mut self, phase: usize, part: Span, whole: Span) {
        let end = |of: Span| of.address + self.bytes(of.count);
        let others = [(whole.address, part.address), (end(part), end(whole))];
        self.phases[phase].extend(others.map(|(at, end)| Step::Zero { at, bytes: end - at }));
    }

    fn broadcast(&mut self) {
        let (topology, root) = (self.topology, self.request.peer.unwrap_or(0));
        let output = Blocks::Whole(self.part(self.request.output.first()));
        let input = match topology.rank == root {
            true => Blocks::Whole(self.part(self.request.input.first())),
            false => output.clone(),
        };
        let (roots_host, roots_index) = topology.places[root];
        if self.hierarchy.rails > 1 {
            return self.broadcast_on_rails(input, output.first(), (roots_host, roots_index));
        }
        let source = if topology.host() == roots_host { roots_index } else { 0 };
        if topology.is_flat() || topology.index() == source {
            self.run(1, Subgroup::From(root), CallKind::Broadcast, input, output.clone());
        }
        if !topology.is_flat() {
            let request =
                Request::new(CallKind::Broadcast, self.request.dtype, output.clone(), output);
            self.phases[2]
                .push(Step::Run(Subgroup::Host, Request { peer: Some(source), ..request }));
        }
    }

    /// The root's host spreads the slice first, and the others gather it from their rails.
    fn broadcast_on_rails(
        &mut self,
        input: Blocks,
        output: Span,
        (roots_host, roots_index): (usize, usize),
    ) {
        let dtype = self.request.dtype;
        let broadcast = |root, input, output| Request {
            peer: Some(root),
            ..Request::new(CallKind::Broadcast, dtype, input, output)
        };
        let own = Blocks::Whole(self.share(output, self.topology.index()));
        let crossing = self
            .rail()
            .map(|rail| Step::Run(rail, broadcast(roots_host, own.clone(), own.clone())));
        self.phases[1].extend(crossing);
        if self.topology.host() == roots_host {
            self.phases[0].push(Step::Run(
                Subgroup::Host,
                broadcast(roots_index, input, Blocks::Whole(output)),
            ));
        } else {
            self.run(
                2,
                Subgroup::Host,
                CallKind::AllGather,
                own,
                self.listed(|index| self.share(output, index)),
            );
        }
    }

    /// `blocks` of the space's, from `position`.
    fn packed(&self, position: usize, blocks: usize) -> Span {
        span(self.space + self.bytes(position * self.count), blocks * self.count)
    }

    /// All that rail `index` carries. Ranks past the last rail have nothing.
    fn segment(&self, index: usize) -> Span {
        let blocks = self.topology.hosts.len() * self.topology.clients;
        if index < self.topology.rails {
            self.packed(index * blocks, blocks)
        } else {
            Span::default()
        }
    }

    /// The part of that segment that belongs to this host.
    fn hosts_part(&self, index: usize) -> Span {
        let Topology { rails, clients, .. } = *self.topology;
        let position = self.topology.position(self.topology.local_ranks()[index]);
        if index < rails { self.packed(position, clients) } else { Span::default() }
    }

    fn block_of(&self, rank: usize) -> Span {
        self.packed(self.topology.position(rank), 1)
    }

    fn gather_on_host(&mut self, phase: usize, block: impl Fn(&Self, usize) -> Span) {
        let own = Blocks::Whole(block(self, self.topology.index()));
        self.run(
            phase,
            Subgroup::Host,
            CallKind::AllGather,
            own,
            self.listed(|index| block(self, index)),
        );
    }

    fn has_ranks_off_the_rails(&self) -> bool {
        self.topology.local_ranks().len() > self.topology.rails
    }

    fn all_gather(&mut self) {
        let (topology, input) = (self.topology, self.part(self.request.input.first()));
        self.copy(0, input.address, self.block_of(topology.rank).address, input.count);
        if self.has_ranks_off_the_rails() {
            self.gather_on_host(0, |slice, index| slice.block_of(topology.local_ranks()[index]));
        }
        if let Some(rail) = self.rail() {
            let (own, all) = (self.hosts_part(topology.index()), self.segment(topology.index()));
            if self.hierarchy.by_all_reduce {
                let bytes = Blocks::Whole(span(all.address, self.bytes(all.count)));
                let merge = Request::new(CallKind::AllReduce, DataType::U8, bytes.clone(), bytes);
                self.zero_around(1, own, all);
                self.phases[1].push(Step::Run(rail, Request { op: ReduceOp::BitOr, ..merge }));
            } else {
                self.run(1, rail, CallKind::AllGather, Blocks::Whole(own), Blocks::Whole(all));
            }
        }
        self.gather_on_host(2, Self::segment);
        for rank in 0..topology.size() {
            let to =
                self.part(self.request.output.block(rank, topology.size(), self.request.dtype));
            self.copy(2, self.block_of(rank).address, to.address, to.count);
        }
    }

    fn reduce_scatter(&mut self) {
        let topology = self.topology;
        for rank in 0..topology.size() {
            let from =
                self.part(self.request.input.block(rank, topology.size(), self.request.dtype));
            self.copy(0, from.address, self.block_of(rank).address, from.count);
        }
        let all = Blocks::Whole(self.segment(topology.index()));
        let segments = self.listed(|index| self.segment(index));
        self.run(0, Subgroup::Host, CallKind::ReduceScatter, segments, all.clone());
        match self.rail() {
            Some(rail) if self.hierarchy.by_all_reduce => {
                self.run(1, rail, CallKind::AllReduce, all.clone(), all)
            }
            Some(rail) => {
                let own = Blocks::Whole(self.hosts_part(topology.index()));
                self.run(1, rail, CallKind::ReduceScatter, all, own);
            }
            None => {}
        }
        if self.has_ranks_off_the_rails() {
            self.gather_on_host(2, Self::hosts_part);
        }
        let to = self.part(self.request.output.first());
        self.copy(2, self.block_of(topology.rank).address, to.address, to.count);
    }
}

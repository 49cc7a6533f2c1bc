//! Chooses what serves a call, for every backend.
//!
//! The choice rests on the call, the topology and the user's files, on all of which ranks agree. Two
//! things only a rank itself knows: whether it calls in place, and whether peers can map its buffers.
//! So a [`Selection`] also holds what runs if the ranks turn out to differ in those.

mod common;
mod gpu;
mod links;
mod schedules;
mod tuner;
mod tuning;
mod tuning_file;
mod variants;

use std::sync::Arc;

use ringfence_plan::algorithms::{Algorithm, Medium, Order, Shape};
use ringfence_plan::{Collective, Placement, Verified};

pub use self::gpu::{GpuChoice, GpuLimits};
pub use self::links::{Fit, Form, LinkModel, Workload, collective_of};
pub use self::schedules::{LoadedSchedule, Schedules};
pub use self::tuner::{Learned, Timing, Tuner};
pub use self::tuning::{Choice, Pick, Rule, Tuning};
pub use self::tuning_file::{parse_tuning, tuning_text};
use crate::cost::MOST_DIRECT;
use crate::hierarchy::{Hierarchy, Phases, Step};
use crate::topology::{Subgroup, Topology};
use crate::{Call, CallKind, Error, ErrorKind, Request, Result};

/// Below this, a second barrier costs more than the copies that the direct plan saves.
pub const DIRECT_MIN_BYTES: usize = 32 << 10;

/// Up to this many ranks of a host, each reads what every other shows. Past it that costs too much.
pub const MOST_RANKS_FLAT: usize = 16;

/// Where a call's buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Cpu,
    Gpu,
}

/// A call that has been validated, and what serves it.
#[derive(Clone)]
pub struct Selection {
    pub call: Call,
    pub placement: Placement,
    /// The user's schedule, if one serves the call.
    pub schedule: Option<Arc<Verified>>,
    /// What runs if there is no schedule, or if ranks chose different ones.
    pub built_in: BuiltIn,
    /// On GPUs, `Some` if a rank that calls in the other placement would choose otherwise. It holds
    /// what that rank's slices are a multiple of. A GPU must know this before it hears from its peers.
    pub rival_slice_bytes: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuiltIn {
    /// Ranks only compare the call.
    Barrier,
    /// Blocks travel as sends and receives, where no plan fits or one would be too large to prove quickly.
    Blocks,
    /// A plan through staging buffers. With `direct`, [`Choice::DIRECT`] runs in its place if every
    /// rank's buffers can be mapped.
    SharedMemory { staged: Choice, direct: bool },
    /// A plan of messages within a subgroup.
    Messages(Shape),
    /// Phases, each with a selection of its own.
    Hierarchy(Hierarchy),
    /// One more step of the call that the ranks last compared, which a GPU's proxy brings by itself.
    Step(Subgroup),
}

/// One communicator's means of choosing.
pub struct Selector {
    pub topology: Arc<Topology>,
    pub schedules: Schedules,
}

impl Selector {
    /// Validates the request, or names the argument that is wrong.
    #[inline(always)]
    pub fn select(&self, request: &Request, memory: Memory) -> Result<Selection, String> {
        let (topology, ranks) = (&*self.topology, self.topology.size());
        let (mut call, placement) = request.validate(topology.rank, ranks)?;
        let tuned = self.pick(&call, memory);
        let built_in = match (&topology.network, call.kind) {
            (_, CallKind::Barrier) => BuiltIn::Barrier,
            (_, kind) if kind.collective().is_none() => match kind.is_variant() {
                true => self.for_variant(call)?,
                false => BuiltIn::Blocks,
            },
            (None, _) => on_shared_memory(&call, ranks, topology.crowded, tuned),
            (_, CallKind::AllToAll | CallKind::Gather | CallKind::Scatter)
                if ranks > MOST_DIRECT =>
            {
                BuiltIn::Blocks
            }
            (Some(link), _) => BuiltIn::Hierarchy(Hierarchy::new(topology, link, &call)),
        };
        let schedule = match self.schedules.usable.is_empty() {
            true => None,
            false => self.schedules.select(&call, placement, tuned),
        };
        call.schedule = schedule.as_ref().map_or(0, |schedule| schedule.digest() as u32 | 1);
        let rival_slice_bytes = match memory {
            Memory::Cpu => None,
            Memory::Gpu => self.schedules.rival_slice_bytes(&call, placement, schedule.as_deref()),
        };
        Ok(Selection { call, placement, schedule, built_in, rival_slice_bytes })
    }

    /// The tuning file's choice. Tuning measures the CPUs of one host, and says nothing of anything else.
    #[inline(always)]
    fn pick(&self, call: &Call, memory: Memory) -> Option<&Pick> {
        let is_tuned = memory == Memory::Cpu && self.topology.hosts.len() == 1;
        self.schedules.tuning.as_ref().filter(|_| is_tuned)?.pick(call, self.topology.size())
    }
}

#[inline(always)]
fn on_shared_memory(call: &Call, ranks: usize, crowded: bool, tuned: Option<&Pick>) -> BuiltIn {
    let staged = match tuned {
        Some(Pick::BuiltIn(choice)) => *choice,
        _ => Choice::for_call(call, ranks, crowded),
    };
    let direct = ranks > 1 && !call.premultiplied && call.block_bytes() >= DIRECT_MIN_BYTES;
    BuiltIn::SharedMemory { staged, direct }
}

impl Selection {
    /// For a call that ringfence makes itself, in which all ranks take part.
    pub fn internal(topology: &Arc<Topology>, request: &Request) -> Result<Self> {
        let selector = Selector { topology: topology.clone(), schedules: Schedules::default() };
        selector.select(request, Memory::Cpu).map_err(|why| unsound(request, &why))
    }

    /// For one step of a hierarchy.
    pub fn for_step(topology: &Topology, subgroup: Subgroup, request: &Request) -> Result<Self> {
        let (members, member) = subgroup.size_and_index(topology);
        let (call, placement) =
            request.validate(member, members).map_err(|why| unsound(request, &why))?;
        let built_in = match topology.network {
            _ if call.kind == CallKind::AllReduceQuantized => variants::quantized_messages(members),
            Some(link) if subgroup != Subgroup::Host || !topology.shares_memory => {
                let is_one_host = subgroup == Subgroup::Host || topology.hosts.len() == 1;
                // Only floats can tell one order from another.
                let is_ordered = is_one_host && call.kind.reduces() && call.dtype.is_float();
                let order = if is_ordered { Order::Ranks } else { Order::Pairs };
                let collective = call.kind.collective().unwrap_or(Collective::Custom);
                BuiltIn::Messages(Shape {
                    collective,
                    algorithm: link.choose(&call, members, order),
                    medium: Medium::Messages(order),
                    placement: Placement::OutOfPlace,
                    ranks: members as u32,
                    root: call.root,
                })
            }
            _ => on_shared_memory(&call, members, topology.crowded, None),
        };
        Ok(Self { call, placement, schedule: None, built_in, rival_slice_bytes: None })
    }

    /// Whether, over the network, a rank could finish without having heard from every other, if only
    /// through third ranks. Ranks must then compare the call before they start it.
    pub fn needs_vote(&self) -> bool {
        !matches!(self.built_in, BuiltIn::Hierarchy(_))
            || matches!(self.call.kind, CallKind::Broadcast | CallKind::Gather | CallKind::Scatter)
    }

    #[inline]
    pub fn may_fall_back(&self) -> bool {
        self.rival_slice_bytes.is_some()
    }

    /// The same call without its schedule, for ranks that chose different ones.
    #[cold]
    pub fn fall_back(&self) -> Self {
        let call = Call { schedule: 0, ..self.call };
        tracing::info!(target: "ringfence_host", "{call}: only some ranks call in place, so a built-in serves it");
        Self { call, schedule: None, ..*self }
    }

    /// What users see as the algorithm. `is_mapped` says whether peers can map the request's buffers.
    pub fn name(&self, topology: &Topology, request: &Request, is_mapped: bool) -> String {
        match (&self.schedule, self.built_in) {
            (Some(schedule), _) => schedule.plan().name.as_str(),
            (_, BuiltIn::Barrier) => "meeting",
            (_, BuiltIn::Blocks | BuiltIn::Step(_)) => "stream",
            (_, BuiltIn::SharedMemory { direct: true, .. }) if is_mapped => {
                Algorithm::Direct.name()
            }
            (_, BuiltIn::SharedMemory { staged, .. }) => staged.algorithm.name(),
            (_, BuiltIn::Messages(shape)) => shape.algorithm.name(),
            (_, BuiltIn::Hierarchy(hierarchy)) => {
                let mut phases = Phases::default();
                hierarchy.phases(topology, request, 0, align_of::<u64>(), &mut phases);
                let crossing = phases[1].iter().find_map(|step| match step {
                    Step::Run(subgroup, request) => {
                        Self::for_step(topology, *subgroup, request).ok()
                    }
                    _ => None,
                });
                return match crossing.map(|step| step.name(topology, request, false)) {
                    Some(name) if topology.is_flat() => name,
                    Some(name) => format!("hierarchical {name}"),
                    None => "hierarchical".to_owned(),
                };
            }
        }
        .to_owned()
    }
}

#[cold]
fn unsound(request: &Request, why: &str) -> Error {
    Error::new(ErrorKind::System, [], format!("a step of {} is unsound: {why}", request.kind))
}

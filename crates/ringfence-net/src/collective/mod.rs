//! Collectives on a communicator that uses the network.
//!
//! Every message carries a seal of its call. In an all-reduce, an all-gather, a reduce-scatter
//! and an all-to-all, each rank's result depends on every rank, so none completes unless all
//! agree. Any other call starts with a *vote*, which is a small all-reduce.

mod crew;
pub mod layout;
mod pipeline;
pub mod plans;
pub mod program;
pub mod push;
pub mod recipe;
pub mod window;

use std::sync::Arc;

use ringfence_host::mover::{Workspace, copy};
use ringfence_host::{
    Collectives, Delivery, Executor, Mailbox, Messages, Pipes, Prepared, Progress, Stall,
};
use ringfence_proto::{
    Blocks, Call, CallKind, DataType, ErrorKind, ReduceOp, Request, Result, Span, digest,
};

use self::crew::Setting;
use self::layout::Layout;
use self::pipeline::Pipeline;
use self::recipe::{Recipe, Stage, Stages, Team};
use crate::cost::{Link, MOST_DIRECT};
use crate::fabric::{Entry, Fabric};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Voting,
    Planned,
    Streaming,
    /// Some rank made another call, and the verdict will fail the communicator.
    Disputed,
}

/// What serves a call once its ranks have agreed.
pub enum Method {
    Nothing,
    Stages(Recipe),
    /// Blocks travel as messages, where no plan fits or one would be too large to prove quickly.
    Streams,
}

impl Method {
    pub fn of(layout: &Layout, link: &Link, call: &Call) -> Self {
        match call.kind {
            CallKind::Barrier => Self::Nothing,
            CallKind::AllToAllV => Self::Streams,
            CallKind::AllToAll | CallKind::Gather | CallKind::Scatter
                if layout.size() > MOST_DIRECT =>
            {
                Self::Streams
            }
            _ => Self::Stages(Recipe::new(layout, call, |bytes| {
                link.prefers_all_reduce(call, layout.hosts.len(), bytes)
            })),
        }
    }

    pub fn needs_vote(&self, kind: CallKind) -> bool {
        !matches!(self, Self::Stages(_))
            || matches!(kind, CallKind::Broadcast | CallKind::Gather | CallKind::Scatter)
    }
}

pub struct NetCollectives<P> {
    fabric: Arc<Fabric>,
    /// It also lends its streams to the pipeline. A call uses one after the other.
    mailbox: Mailbox<P>,
    deliveries: Vec<Delivery>,
    pipeline: Pipeline,
    setting: Setting,
    /// Ranks that differ in placement may then choose different schedules for the same call.
    has_schedules: bool,
    entry: Entry,
    prepared: Option<Prepared>,
    phase: Phase,
    /// The schedule's digest and its complement. Their bitwise or shows whether all chose alike.
    ballot: Box<[u32; 2]>,
    swapped: Workspace,
}

impl<P: Pipes> NetCollectives<P> {
    /// `executor` is the host's, where its ranks share memory.
    pub fn new(
        fabric: Arc<Fabric>,
        mailbox: Mailbox<P>,
        executor: Option<Executor>,
        has_schedules: bool,
    ) -> Self {
        let (layout, link) = (Layout::new(fabric.roster.hosts(), fabric.rank), fabric.roster.link);
        Self {
            fabric,
            mailbox,
            deliveries: Vec::new(),
            pipeline: Pipeline::new(executor),
            setting: Setting { layout, link, seal: 0, schedule: None },
            has_schedules,
            // Joining is call 0.
            entry: Entry { number: u64::MAX, ..Entry::default() },
            prepared: None,
            phase: Phase::Voting,
            ballot: Box::default(),
            swapped: Workspace::default(),
        }
    }

    fn vote(&mut self) -> Request {
        let ballot = Blocks::Whole(Span::new(self.ballot.as_mut_ptr(), self.ballot.len()));
        Request {
            op: ReduceOp::BitOr,
            ..Request::new(CallKind::AllReduce, DataType::U32, ballot.clone(), ballot)
        }
    }

    /// # Safety
    /// As for [`Collectives::poll`].
    unsafe fn step(&mut self, request: &Request) -> Result<Progress> {
        // SAFETY: the caller lends the request's buffers, and only the vote uses the ballot.
        unsafe {
            match self.phase {
                Phase::Disputed => Ok(Progress::Blocked),
                Phase::Planned => self.pipeline.poll(request, &self.setting, self.mailbox.pipes()),
                Phase::Streaming => {
                    self.deliveries.clear();
                    self.mailbox.poll(&mut self.deliveries)
                }
                Phase::Voting => {
                    let vote = self.vote();
                    match self.pipeline.poll(&vote, &self.setting, self.mailbox.pipes())? {
                        Progress::Done => Ok(self.proceed(request)),
                        progress => Ok(progress),
                    }
                }
            }
        }
    }

    /// Starts on the data, after the vote.
    unsafe fn proceed(&mut self, request: &Request) -> Progress {
        let Some(Prepared { call, schedule, placement }) = self.prepared.clone() else {
            return Progress::Done;
        };
        let is_unanimous = self.ballot[0] == !self.ballot[1];
        if !is_unanimous {
            tracing::info!("{call}: only some ranks call in place, so a built-in serves it");
        }
        self.setting.schedule = schedule.filter(|_| is_unanimous);
        let method = match self.setting.schedule {
            _ if request.kind == CallKind::Barrier => Method::Nothing,
            Some(_) => Method::Stages(Recipe::scheduled()),
            None => Method::of(&self.setting.layout, &self.setting.link, &call),
        };
        match method {
            Method::Nothing => return Progress::Done,
            Method::Stages(recipe) => self.start(recipe, Phase::Planned),
            // SAFETY: the caller lends the request's buffers.
            Method::Streams => unsafe {
                self.post(request, placement == ringfence_plan::Placement::InPlace)
            },
        }
        Progress::Moved
    }

    fn start(&mut self, recipe: Recipe, phase: Phase) {
        self.pipeline.begin(recipe);
        self.phase = phase;
    }

    /// Empty blocks are sent too, so that every pair compares its lengths.
    unsafe fn post(&mut self, request: &Request, is_in_place: bool) {
        let (rank, ranks) = (self.setting.layout.rank, self.setting.layout.size());
        let (Request { kind, dtype, input, output, peer: root, .. }, sides) =
            (request, request.blocked_sides());
        let block = |buffer: &Blocks, is_blocked, peer| {
            if is_blocked { buffer.block(peer, ranks, *dtype) } else { buffer.first() }
        };
        let flows = |from, to| match kind {
            CallKind::Gather => Some(to) == *root,
            CallKind::Scatter => Some(from) == *root,
            _ => true,
        };
        let length = block(input, sides.0, rank).count * dtype.size();
        let swapped = (is_in_place && *kind == CallKind::AllToAll)
            .then(|| self.swapped.reserve(ranks * length));
        for peer in 0..ranks {
            let (mut from, to) = (block(input, sides.0, peer), block(output, sides.1, peer));
            // SAFETY: the caller lends these blocks. Validation found this rank's own two equal in
            // length, and either one or disjoint.
            unsafe {
                if peer == rank && flows(rank, rank) {
                    copy(from.address, to.address, length);
                }
                if peer != rank && flows(rank, peer) {
                    if let Some(space) = swapped {
                        copy(from.address, space + peer * length, length);
                        from.address = space + peer * length;
                    }
                    self.mailbox.send(0, peer, 0, from, *dtype);
                }
                if peer != rank && flows(peer, rank) {
                    self.mailbox.receive(0, Some(peer), 0, to, *dtype);
                }
            }
        }
        self.phase = Phase::Streaming;
    }
}

impl<P: Pipes> Collectives for NetCollectives<P> {
    /// A barrier may be prepared as any call, on which it then has the ranks agree.
    fn begin(&mut self, request: &Request, prepared: &Prepared) -> Result<()> {
        let call = Call { schedule: 0, ..prepared.call };
        self.entry =
            Entry { number: self.entry.number.wrapping_add(1), fingerprint: call.fingerprint() };
        self.fabric.enter(self.entry);
        self.setting.seal = digest(self.entry.fingerprint.into_iter().chain([self.entry.number]));
        (self.setting.schedule, self.prepared) = (None, Some(prepared.clone()));
        let Setting { layout, link, .. } = &self.setting;
        let method = Method::of(layout, link, &call);
        let votes =
            self.has_schedules || request.kind == CallKind::Barrier || method.needs_vote(call.kind);
        match method {
            Method::Stages(recipe) if !votes => self.start(recipe, Phase::Planned),
            _ => {
                *self.ballot = [prepared.call.schedule, !prepared.call.schedule];
                let recipe = Recipe::new(layout, &VOTE, |_| false);
                self.start(recipe, Phase::Voting);
            }
        }
        Ok(())
    }

    unsafe fn poll(&mut self, request: &Request, spins: u32) -> Result<Progress> {
        // A look at a socket costs about as much as sixteen spins.
        let (mut looks, mut turns, mut progress) = (spins / 16, TURNS, Progress::Blocked);
        loop {
            // SAFETY: the caller's promises are passed on unchanged.
            match unsafe { self.step(request) } {
                Ok(Progress::Blocked) if looks == 0 => return Ok(progress),
                Ok(Progress::Blocked) => looks -= 1,
                Ok(Progress::Moved) if turns > 0 => {
                    (turns, progress) = (turns - 1, Progress::Moved)
                }
                Err(cause)
                    if cause.kind() == ErrorKind::Mismatch && self.phase != Phase::Streaming =>
                {
                    self.phase = Phase::Disputed;
                    self.fabric.dispute();
                    return Ok(Progress::Moved);
                }
                other => return other,
            }
        }
    }

    fn stall(&self) -> Stall {
        let (mut ranks, step) = match self.phase {
            Phase::Streaming => {
                let stalls = self.mailbox.stalls().into_iter();
                (stalls.flat_map(|(_, stall)| stall.ranks).collect(), "exchanged its blocks")
            }
            Phase::Disputed => (self.fabric.yet_to_testify(), "entered it"),
            Phase::Planned if self.pipeline.has_heard_from_all() => {
                (self.pipeline.awaited(&self.setting), "reached its next step")
            }
            _ => (self.pipeline.awaited(&self.setting), "entered it"),
        };
        ranks.sort_unstable();
        ranks.dedup();
        let call = match &self.prepared {
            Some(Prepared { call, .. }) if self.entry.number > 0 => {
                format!("call {}, {call}", self.entry.number)
            }
            _ => "joining".to_owned(),
        };
        Stall { ranks, any: false, call, step }
    }

    fn algorithm(&self, request: &Request, prepared: &Prepared) -> String {
        let Setting { layout, link, .. } = &self.setting;
        let recipe = match (&prepared.schedule, Method::of(layout, link, &prepared.call)) {
            (Some(schedule), _) => return schedule.plan().name.clone(),
            (None, Method::Nothing) => return "meeting".to_owned(),
            (None, Method::Streams) => return "stream".to_owned(),
            (None, Method::Stages(recipe)) => recipe,
        };
        let mut stages = Stages::default();
        recipe.cook(layout, request, 0, align_of::<u64>(), &mut stages);
        let crossing = stages[1].iter().find_map(|stage| match stage {
            Stage::Run(team, request) => {
                Some(Team::choose(*team, layout, link, &team.prepare(layout, request).ok()?.call))
            }
            _ => None,
        });
        match crossing.map(|shape| shape.algorithm.name()) {
            Some(name) if layout.is_flat() => name.to_owned(),
            Some(name) => format!("hierarchical {name}"),
            None => "hierarchical".to_owned(),
        }
    }
}

/// Steps that one poll takes at most.
const TURNS: u32 = 4;

const VOTE: Call = Call {
    kind: CallKind::AllReduce,
    dtype: DataType::U32,
    op: ReduceOp::BitOr,
    premultiplied: false,
    root: 0,
    count: 2,
    uneven: 0,
    schedule: 0,
};

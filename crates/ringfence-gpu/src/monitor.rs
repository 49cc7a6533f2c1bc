//! Finds out why a stream waits, and frees it after a failure.
//!
//! One thread watches all of a process's communicators. It never calls the driver, whose locks a
//! caller may hold while it waits for the very stream that needs freeing.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ringfence_core::finite::{Finding, FiniteTest};
use ringfence_core::watchdog::{Watchdog, hopeless, judge};
use ringfence_core::{
    Call, CallKind, DataType, Error, ErrorKind, Fingerprint, Member, RankList, Result,
};

use crate::abi::Report;
use crate::control::{ControlRegion, read};
use crate::lock;
use crate::poller::Poller;

const BUSY_PERIOD: Duration = Duration::from_millis(3);
const IDLE_PERIOD: Duration = Duration::from_millis(40);
/// How long after its last call a communicator counts as busy.
const BUSY_FOR: Duration = Duration::from_secs(1);
/// Longer than another process's kernel can still be at work on this rank's buffers.
const GRACE: Duration = Duration::from_millis(50);
const STEP_GRACE: Duration = Duration::from_millis(500);
/// How long a mismatch seen within the host waits for the proxies, which compare all ranks' calls.
pub(crate) const VERDICT_TIME: Duration = Duration::from_secs(5);
/// A report may be older than the exit, and so may the look at the flag before the next.
const REPORTS_TO_BLAME: u8 = 3;

static WATCHED: Poller<Weak<Monitor>> = Poller::new("ringfence-watch");

/// What a gate holds during a call. It is never 0.
pub(crate) fn ticket_of(number: u64) -> u32 {
    ((number - 1) % u64::from(u32::MAX)) as u32 + 1
}

pub(crate) struct Monitor {
    control: ControlRegion,
    called: AtomicBool,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    busy_at: Option<Instant>,
    failed_at: Option<Instant>,
    mismatched_at: Option<Instant>,
    /// The ticket at this rank's gate, and when it was first seen.
    gate: Option<(u32, Instant)>,
    /// How often each rank was awaited after it had gone.
    missed: HashMap<Vec<usize>, u8>,
    /// Runs for as long as any wait is seen. A kernel's own clock also counts while the job is stopped.
    watchdog: Watchdog,
    waited_at: Option<Instant>,
}

fn is_within(limit: Duration, of: Option<Instant>) -> bool {
    of.is_some_and(|then| then.elapsed() < limit)
}

/// A wait that is going on.
struct Wait {
    /// The ranks that have not come, and those whose loss would end it.
    late: Vec<usize>,
    needed: Vec<usize>,
    waited: Duration,
    number: u64,
    call: Option<Fingerprint>,
}

impl Monitor {
    /// Watches the communicator for as long as the result lives.
    pub fn start(control: &ControlRegion) -> Result<Arc<Self>> {
        let (called, history) = (AtomicBool::new(true), Mutex::default());
        let monitor = Arc::new(Self { control: control.clone(), called, history });
        WATCHED.add(Arc::downgrade(&monitor), || {
            let mut monitors = Vec::new();
            WATCHED.retain(|weak| weak.upgrade().map(|monitor| monitors.push(monitor)).is_some());
            let busy = monitors.iter().filter(|monitor| monitor.look()).count();
            if busy > 0 { BUSY_PERIOD } else { IDLE_PERIOD }
        })?;
        Ok(monitor)
    }

    #[inline]
    pub fn note_call(&self) {
        self.called.store(true, Relaxed);
    }

    /// Whether a call was made, or was waiting, a short while ago.
    pub fn is_busy(&self) -> bool {
        self.called.load(Relaxed) && self.control.group().failure().is_none()
            || is_within(BUSY_FOR, lock(&self.history).busy_at)
    }

    fn spans_hosts(&self) -> bool {
        self.control.peers.members().len() > self.control.group().size()
    }

    /// Returns whether to look again soon.
    fn look(&self) -> bool {
        let (group, pinned, mut history) =
            (self.control.group(), self.control.pinned(), lock(&self.history));
        if group.failure().is_none() {
            let waits: Vec<_> =
                self.kernel_waits().into_iter().chain(self.gate_wait(&mut history)).collect();
            if self.called.swap(false, Relaxed) || !waits.is_empty() {
                history.busy_at = Some(Instant::now());
            }
            match self
                .mismatch(&mut history)
                .or_else(|| self.different_gates())
                .or_else(|| waits.iter().find_map(|wait| self.check(wait, &mut history)))
            {
                Some(cause) => drop(self.control.fail(cause)),
                None => return is_within(BUSY_FOR, history.busy_at),
            }
        }
        // From now on no kernel starts, and those that wait give up.
        pinned.abort.store(1, Release);
        pinned.ready.iter().for_each(|gate| gate.forced.store(1, Release));
        let in_grace = history.failed_at.get_or_insert_with(Instant::now).elapsed() < GRACE;
        pinned.done[group.rank()].forced.store((!in_grace).into(), Release);
        in_grace
    }

    /// What kernels have reported since the last look, one wait for each call.
    fn kernel_waits(&self) -> Vec<Wait> {
        let group = self.control.group();
        let mut waits = Vec::<Wait>::new();
        for (peer, stall) in
            self.control.pinned().reports[group.rank()].stalls[..group.size()].iter().enumerate()
        {
            if stall.milliseconds.load(Relaxed) == 0 {
                continue;
            }
            let waited = Duration::from_millis(stall.milliseconds.swap(0, Acquire));
            let (number, call) = (stall.number.load(Relaxed), Some(read(&stall.call)));
            match waits.iter_mut().find(|wait| (wait.number, wait.call) == (number, call)) {
                Some(wait) => {
                    wait.late.push(peer);
                    wait.needed.push(peer);
                    wait.waited = wait.waited.max(waited);
                }
                None => {
                    waits.push(Wait { late: vec![peer], needed: vec![peer], waited, number, call })
                }
            }
        }
        waits
    }

    /// Ranks that wait at their gates in different calls. If none of them leads, no kernel finds that.
    fn different_gates(&self) -> Option<Error> {
        let (group, pinned) = (self.control.group(), self.control.pinned());
        let ticket = |rank: usize| u64::from(pinned.ready[rank].ticket.load(Acquire));
        let (own, tickets) = (ticket(group.rank()), Vec::from_iter((0..group.size()).map(ticket)));
        // A rank can be in another call only once this one's gate has been cleared, or has been replayed.
        let stayed = ticket(group.rank()) == own && pinned.noticed[group.rank()].load(Acquire) == 1;
        let differ = !tickets.contains(&0) && tickets.iter().any(|&ticket| ticket != own);
        (stayed && differ).then(|| different_replays(group.members(), &tickets))
    }

    fn gate_wait(&self, history: &mut History) -> Option<Wait> {
        let (group, pinned) = (self.control.group(), self.control.pinned());
        let ticket = pinned.ready[group.rank()].ticket.load(Acquire);
        let noticed = ticket != 0 && pinned.noticed[group.rank()].swap(1, Relaxed) == 1;
        let Some((_, since)) = history.gate.filter(|&(last, _)| noticed && last == ticket) else {
            history.gate = Some((ticket, Instant::now()));
            return None;
        };
        let needed: Vec<_> = (0..group.size()).filter(|&rank| rank != group.rank()).collect();
        let is_late = |rank: &usize| pinned.ready[*rank].ticket.load(Acquire) == 0;
        let late = Some(Vec::from_iter(needed.iter().copied().filter(is_late)))
            .filter(|late| !late.is_empty());
        let (number, entry) = (u64::from(ticket), self.control.entry(group.rank(), ticket.into()));
        let call = (entry.number.load(Relaxed) == number).then(|| read(&entry.call));
        Some(Wait {
            late: late.unwrap_or_else(|| needed.clone()),
            needed,
            waited: since.elapsed(),
            number,
            call,
        })
    }

    /// Why the wait must end, if it must.
    fn check(&self, wait: &Wait, history: &mut History) -> Option<Error> {
        let (group, peers, now) =
            (self.control.group(), &*self.control.peers, ringfence_sys::now());
        let is_step = wait.number > 0 && self.spans_hosts();
        let send = |from: usize, to: usize| {
            let [from, to] = [from, to].map(|rank| group.members()[rank % group.size()].rank);
            format!("a send from rank {from} to rank {to}")
        };
        let call = match (wait.number, wait.call.and_then(Call::from_fingerprint)) {
            (0, Some(Call { kind: CallKind::Send, root, .. })) => send(group.rank(), root as usize),
            (0, Some(Call { root, .. })) => send(root as usize, group.rank()),
            (_, Some(call)) if is_step => format!("this host's part of {call}, on the GPU"),
            (number, Some(call)) => format!("call {number}, {call}, on the GPU"),
            (number, None) => format!("call {number} on the GPU"),
        };
        // A proxy on another host waits too, and knows the call's number.
        let grace = if is_step { STEP_GRACE } else { Duration::ZERO };
        if !is_within(BUSY_FOR, history.waited_at.replace(Instant::now())) {
            history.watchdog = Watchdog::default();
        }
        let overdue = history
            .watchdog
            .overdue(group.timeout(), now)
            .filter(|&limit| wait.waited >= limit.saturating_add(grace));
        let waited = history.watchdog.waited(now).min(wait.waited);
        let stall = |ranks| self.control.stall(ranks, call.clone(), "reached it");
        let cause = hopeless(peers, &stall(&wait.needed))
            .or_else(|| judge(peers, &stall(&wait.late), waited, overdue, now))?;
        let missed = history.missed.entry(cause.ranks().to_vec()).or_default();
        *missed += 1;
        (cause.kind() != ErrorKind::PeerGone || *missed >= REPORTS_TO_BLAME).then_some(cause)
    }

    /// The disagreement that a kernel of this rank has found.
    fn mismatch(&self, history: &mut History) -> Option<Error> {
        let (group, members) = (self.control.group(), self.control.group().members());
        let report = &self.control.pinned().reports[group.rank()];
        let kind = Some(report.mismatch.load(Acquire)).filter(|&kind| kind != 0)?;
        if kind == Report::CALLS && self.spans_hosts() {
            let waited = history.mismatched_at.get_or_insert_with(Instant::now).elapsed();
            (waited >= VERDICT_TIME).then_some(())?;
        }
        let (number, rows) = (
            report.number.load(Relaxed),
            Vec::from_iter(report.rows[..members.len()].iter().map(read)),
        );
        let [head, sent, expected] = rows[0];
        let described = match kind {
            Report::CALLS => self.control.group().settle(number, &rows).err(),
            Report::LENGTHS => Call::from_fingerprint([head, 0, 0]).and_then(|call| {
                let dtype = *DataType::ALL.get(sent as u8 as usize)?;
                let sender = (members.get(call.root as usize)?, sent >> 8, dtype);
                let receiver = (&members[group.rank()], expected, call.dtype);
                Some(unequal_messages((number, call.kind), [sender, receiver]))
            }),
            Report::REPLAYS => {
                Some(different_replays(members, &Vec::from_iter(rows.iter().map(|row| row[0]))))
            }
            Report::NOT_FINITE => Call::from_fingerprint(rows[0]).and_then(|call| {
                let [is_input, element, bits] = read(&report.rows[1]);
                let value = FiniteTest::of(call.dtype)?.classify(bits)?;
                let input_of = (is_input == 1).then_some(group.rank());
                let finding = Finding { input_of, element: element as usize, value };
                // Failed here, as an overflow is not this rank's fault.
                let call = format!("call {number}, {call}, on the GPU");
                Some(self.control.peers.fail(finding.error(members, &call)))
            }),
            _ => None,
        };
        described.or_else(|| {
            Some(Error::new(ErrorKind::Mismatch, [], format!("call {number}: the ranks disagree")))
        })
    }
}

/// `number` is 0 for a send and its receive. `ends` are the sender and the receiver, each with its bytes.
pub(crate) fn unequal_messages(
    (number, kind): (u64, CallKind),
    ends: [(&Member, u64, DataType); 2],
) -> Error {
    let [sent, expected] =
        ends.map(|(_, bytes, dtype)| format!("{} x {dtype}", bytes / dtype.size() as u64));
    let [(sender, ..), (receiver, ..)] = ends;
    let place = if number == 0 { String::new() } else { format!("call {number}: in {kind}, ") };
    let message = format!("{place}{sender} sent {sent}, but {receiver} expected {expected}");
    let ranks = std::collections::BTreeSet::from([sender.rank, receiver.rank]);
    Error::new(ErrorKind::Mismatch, Vec::from_iter(ranks), message)
}

fn different_replays(members: &[Member], tickets: &[u64]) -> Error {
    let votes = |ticket: &&u64| tickets.iter().filter(|other| other == ticket).count();
    let usual = tickets.iter().rev().max_by_key(votes).copied().unwrap_or(0);
    let first = tickets.iter().position(|&ticket| ticket != usual).unwrap_or(0);
    let [most, odd] = [true, false].map(|agrees| {
        let ranks = members.iter().zip(tickets).filter(|&(_, &ticket)| agrees == (ticket == usual));
        Vec::from_iter(ranks.map(|(member, _)| member.rank))
    });
    let message = format!(
        "{} ran call {}, but {} ran call {usual}: ranks must replay the same graphs in the same order",
        members[first],
        tickets[first],
        RankList(&most)
    );
    Error::new(ErrorKind::Mismatch, odd, message)
}

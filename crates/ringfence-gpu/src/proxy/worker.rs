//! The proxy thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use ringfence_core::watchdog::{Watchdog, judge};
use ringfence_core::{Error, Progress, Result, Stall};
use ringfence_sys::now;

use super::COMPARISON_SLOT;
use super::messages::MessageProxy;
use super::shared::{ProxyTransport, Shared, Task};
use crate::control::ControlRegion;
use crate::driver::device_error;
use crate::lock;
use crate::order::COLLECTIVES;

/// How long it polls without sleeping after anything has moved. A GPU cannot wake it.
const AWAKE: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// While nothing is enqueued and no graph exists. Enqueueing wakes it.
const IDLE_SLEEP: Duration = Duration::from_secs(1);
const INSPECTION_PERIOD: Duration = Duration::from_millis(10);
/// How long it goes on sending after the communicator has been closed.
const CLOSING_TIME: Duration = Duration::from_secs(10);

pub struct Worker {
    shared: Arc<Shared>,
    control: ControlRegion,
    transport: ProxyTransport,
    /// The task that is running, and its slot unless it is only being compared.
    running: Option<(Arc<Task>, Option<usize>)>,
    /// The tickets of the last task that was taken from a slot, and of one since compared, or 0.
    taken: u64,
    compared: u64,
    watchdog: Watchdog,
    messages: MessageProxy,
}

impl Worker {
    pub fn new(
        shared: Arc<Shared>,
        control: ControlRegion,
        transport: ProxyTransport,
        slot_bytes: u64,
    ) -> Self {
        let messages = MessageProxy::new(shared.clone(), control.clone(), slot_bytes);
        let (running, taken, compared, watchdog) = Default::default();
        Self { shared, control, transport, running, taken, compared, watchdog, messages }
    }

    pub fn run(mut self) {
        let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.serve()));
        if let Err(cause) =
            served.unwrap_or_else(|_| Err(device_error("its proxy thread panicked")))
        {
            // The cause is known before any stream moves on.
            self.transport.peers.fail(self.control.fail(cause));
        }
        self.transport.messages.cancel();
        self.shared.force_gates();
    }

    fn serve(&mut self) -> Result<()> {
        let awake = if self.control.group().is_crowded() { AWAKE / 20 } else { AWAKE };
        let (mut moved_at, mut inspected_at) = (now(), now());
        loop {
            self.control
                .peers
                .failure()
                .or_else(|| self.transport.peers.failure())
                .map_or(Ok(()), Err)?;
            let (now, mut doom) = (now(), None);
            if now - inspected_at >= INSPECTION_PERIOD {
                (inspected_at, doom) = (now, self.inspect(now));
            }
            if self.step_collectives()? | self.messages.step(&mut *self.transport.messages)? {
                moved_at = now;
                continue;
            }
            doom.map_or(Ok(()), Err)?;
            let (quiet, shared) = (now - moved_at, &*self.shared);
            let is_waiting = self.running.is_some() || self.messages.is_waiting();
            if shared.stopping.load(Acquire) && (!is_waiting || quiet >= CLOSING_TIME) {
                return Ok(());
            }
            let is_idle = || {
                let expects = shared.expected.load(Acquire) > 0 || shared.has_graphs.load(Relaxed);
                !(is_waiting || expects || shared.stopping.load(Acquire))
            };
            if quiet < awake {
                std::thread::yield_now();
            } else if is_idle() {
                shared.process.sleep_unless(IDLE_SLEEP, || !is_idle());
                moved_at = if is_idle() { moved_at } else { ringfence_sys::now() };
            } else {
                let expected = shared.expected.load(Acquire);
                shared.process.sleep_unless((quiet / 64).min(LONGEST_SLEEP), || {
                    is_waiting.then(|| self.transport.peers.before_sleep());
                    false
                });
                // A call that was enqueued meanwhile may be about to run.
                moved_at = if shared.expected.load(Acquire) > expected {
                    ringfence_sys::now()
                } else {
                    moved_at
                };
            }
        }
    }

    /// The ticket of the task that comes next, and its slot once the stream has posted it.
    fn next_task(&self) -> Option<(u64, Option<usize>)> {
        let shared = &*self.shared;
        let post = |slot| Some((shared.flags(COLLECTIVES, slot).peek()?, Some(slot)));
        let posts = || (0..=COMPARISON_SLOT).filter_map(post);
        // The second look sees every post from before the one that the first look saw.
        posts().next().and_then(|_| posts().min()).or_else(|| {
            // Without graphs, tasks come in the order of their tickets. So the next can be compared
            // while the stream is still on its way.
            let next = self.taken + 1;
            let is_new = self.compared != next && shared.last_ticket.load(Acquire) >= next;
            (is_new && !shared.has_graphs.load(Relaxed)).then_some((next, None))
        })
    }

    fn begin_task(&mut self, ticket: u64, slot: Option<usize>) -> Result<()> {
        let task = lock(&self.shared.tasks).get(&ticket).cloned();
        let task =
            task.ok_or_else(|| device_error("a stream asked for a call that was never made"))?;
        let is_compared = std::mem::replace(&mut self.compared, ticket) == ticket;
        let (selection, slot) = match (&task.comparison, slot) {
            (Some(comparison), _) if !is_compared => (comparison, None),
            (_, None) => return Ok(()),
            (_, Some(slot)) => {
                let flags = self.shared.flags(COLLECTIVES, slot);
                flags.accept();
                (self.taken, self.compared) = (ticket, 0);
                if !task.repeats {
                    lock(&self.shared.tasks).remove(&ticket);
                    self.shared.expected.fetch_sub(1, Relaxed);
                }
                let Some(step) = &task.step else {
                    flags.hand_back();
                    return Ok(());
                };
                (step, Some(slot))
            }
        };
        self.transport.collectives.begin(&task.request, selection)?;
        (self.running, self.watchdog) = (Some((task, slot)), Watchdog::default());
        Ok(())
    }

    /// Returns whether anything moved.
    fn step_collectives(&mut self) -> Result<bool> {
        let Some((task, slot)) = &self.running else {
            let Some((ticket, slot)) = self.next_task() else { return Ok(false) };
            return self.begin_task(ticket, slot).map(|()| true);
        };
        // SAFETY: a comparison touches no buffer. A step's lie in the slot, which is ours until it is handed back.
        match unsafe { self.transport.collectives.poll(&task.request, 0) }? {
            Progress::Blocked => return Ok(false),
            Progress::Moved => self.watchdog = Watchdog::default(),
            Progress::Done => {
                slot.inspect(|&slot| self.shared.flags(COLLECTIVES, slot).hand_back());
                self.running = None;
            }
        }
        Ok(true)
    }

    /// Why a wait must end, if one must.
    fn inspect(&mut self, now: Duration) -> Option<Error> {
        let (communicator, limit) = (&*self.control.peers, self.control.group().timeout());
        let check = |watchdog: &mut Watchdog, stall: &dyn Fn() -> Stall| {
            (!watchdog.waited(now).is_zero()).then_some(())?;
            // Only our own connections can tell whether a rank that left had sent everything. But the
            // chains of waiting ranks, which run through kernels too, are known to the communicator.
            let (stall, overdue) = (stall(), watchdog.overdue(limit, now));
            let waited = watchdog.waited(now);
            communicator.heartbeat(&stall, now);
            communicator.show_wait(&stall, waited, now);
            judge(&*self.transport.peers, &stall, waited, None, now)
                .or_else(|| overdue.and_then(|_| judge(communicator, &stall, waited, overdue, now)))
        };
        let collective = self
            .running
            .as_ref()
            .and_then(|_| check(&mut self.watchdog, &|| self.transport.collectives.stall()));
        collective.or_else(|| {
            self.messages.waits().find_map(|(watchdog, stall)| check(watchdog, &|| stall.clone()))
        })
    }
}

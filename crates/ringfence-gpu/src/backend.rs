//! One rank's GPU side of a communicator.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringfence_core::topology::Topology;
use ringfence_core::{Error, ErrorKind, Norm, Peers, Request, Result, Selection};
use ringfence_sys::Group;

use crate::control::ControlRegion;
use crate::deadline::back_off;
use crate::joining::{Connect, find_sharers, join_again};
use crate::launcher::Launcher;
use crate::monitor::Monitor;
use crate::proxy::Proxy;
use crate::resources::{Path, Resources};
use crate::state::State;
use crate::{Device, housekeeping, lock, try_lock};

/// How long `close` lets enqueued calls run, and then how long failed ones have to stop.
const CLOSING_TIME: Duration = Duration::from_secs(10);

/// How long `close` waits for the peers' own. Programs often reset the device right afterwards, so
/// memory is better freed there than in the background.
const PEERS_CLOSING_TIME: Duration = Duration::from_millis(100);

/// A queue of calls, and what its count will be once those so far have finished.
pub type Mark = (usize, u64);

pub struct GpuBackend {
    state: Arc<State>,
    device: usize,
    path: &'static str,
}

impl GpuBackend {
    /// Every rank calls this, and waits for the others. An error fails the communicator.
    ///
    /// `group` is the ranks of this host. `connect` joins all ranks again, until it is interrupted.
    pub fn open(
        group: &Arc<Group>,
        peers: &Arc<dyn Peers>,
        topology: &Arc<Topology>,
        device: usize,
        blocks: crate::BlockLimits,
        interrupt: &dyn Fn() -> bool,
        connect: Connect<'_>,
    ) -> Result<Self> {
        let control = ControlRegion::new(group, peers)?;
        let open = || {
            let gpu = Device::open(device)?;
            let (_current, _relaxed) = (gpu.enter()?, gpu.relax_capture()?);
            let connect = || join_again(&control, interrupt, connect);
            let mut transport = topology.network.is_some().then(connect).transpose()?;
            let sharers = transport.as_mut().map(|it| find_sharers(&control, &gpu, it, interrupt));
            let resources = Resources::open(
                &control,
                &gpu,
                sharers.transpose()?.unwrap_or_default(),
                blocks,
                interrupt,
            )?;
            if transport.is_none() && resources.path == Path::Gated {
                transport = Some(connect()?);
            }
            let proxy =
                transport.map(|transport| Proxy::new(&control, &gpu, transport)).transpose()?;
            let launcher = Launcher::new(resources, topology.clone(), proxy)?;
            let (path, launcher) = (launcher.gpu.path.name(), Mutex::new(Some(launcher)));
            let (monitor, closed) = (Monitor::start(&control)?, AtomicBool::new(false));
            let state = Arc::new(State { control: control.clone(), monitor, closed, launcher });
            housekeeping::adopt(&state)?;
            Ok(Self { state, device, path })
        };
        open().map_err(|error| control.fail(error))
    }

    /// The ordinal of this rank's GPU.
    #[inline]
    pub fn device(&self) -> usize {
        self.device
    }

    /// The path that the ranks agreed on, as `RINGFENCE_GPU` names it.
    pub fn path(&self) -> &'static str {
        self.path
    }

    /// Puts validated calls on a stream. Its sends and receives progress together, after its
    /// collectives. An error fails the group.
    ///
    /// With `finite`, so does a value in a reduction that is not finite. Such an error gives the last
    /// of the collectives that number. A `norm` follows the first call, and was validated with it.
    ///
    /// # Safety
    /// `stream` is a stream of this GPU's primary context. Until it has passed the calls, their
    /// buffers and the norm's stay allocated, and no other stream writes them or reads their outputs.
    #[inline]
    pub unsafe fn enqueue(
        &self,
        calls: &[(&Request, Selection)],
        norm: Option<&Norm>,
        finite: Option<u64>,
        stream: usize,
        interrupt: &dyn Fn() -> bool,
    ) -> Result<()> {
        // SAFETY: the caller's promises.
        let enqueue = |launcher: &mut Launcher| unsafe {
            match finite {
                None => launcher.enqueue(calls, stream, interrupt),
                Some(last) => launcher.enqueue_checked(calls, last, stream, interrupt),
            }
        };
        self.with_launcher(|launcher| {
            self.state.monitor.note_call();
            let enqueued = match calls.first().map(|call| call.0).zip(norm) {
                None => enqueue(launcher),
                // SAFETY: as above.
                Some(fused) => unsafe { launcher.enqueue_with_norm(fused, stream, enqueue) },
            };
            enqueued.map_err(|error| self.state.control.fail(error))
        })
    }

    /// Stands for the calls so far that keep an order with `last`, where processes take turns on the GPU.
    /// There a stream that waits for an event keeps its process's turn, although it has nothing to run.
    pub fn mark(&self, last: &Request) -> Option<Mark> {
        lock(&self.state.launcher).as_ref()?.mark(last)
    }

    /// Makes a stream wait for a mark's calls in a way that gives up the turn. It does
    /// nothing in a graph, or after a failure.
    ///
    /// # Safety
    /// `stream` is a stream of this GPU's primary context.
    pub unsafe fn idle_until(&self, mark: Mark, stream: usize) {
        // SAFETY: the caller's promise.
        self.with_launcher(|launcher| unsafe { launcher.idle_until(mark, stream) }).ok();
    }

    /// The name of the plan that serves a call on plain device memory.
    pub fn algorithm(&self, selection: &Selection) -> Result<String> {
        self.with_launcher(|launcher| {
            Ok(launcher.gpu.limits.choose(selection).name(selection).into())
        })
    }

    /// Whether calls or replays have yet to finish. It waits for no call.
    pub fn is_busy(&self) -> bool {
        // Housekeeping holds the lock only for moments.
        let began = Instant::now();
        loop {
            match try_lock(&self.state.launcher) {
                Some(mut slot) => {
                    return slot.as_mut().is_some_and(|launcher| launcher.is_idle() == Ok(false));
                }
                None if began.elapsed() > Duration::from_millis(100) => return true,
                None => back_off(began),
            }
        }
    }

    /// Lets enqueued calls finish, or fails the group if they do not. This rank's memory is freed
    /// once every peer has left too.
    pub fn close(&self) {
        let control = &self.state.control;
        let finishes = || {
            let began = Instant::now();
            while self.is_busy() {
                if began.elapsed() > CLOSING_TIME {
                    return false;
                }
                back_off(began);
            }
            true
        };
        let finished = finishes() || {
            let why = "closed its communicator with GPU calls unfinished";
            control.fail(Error::new(ErrorKind::PeerGone, [], why));
            finishes()
        };
        if let Some(proxy) = lock(&self.state.launcher).as_mut().and_then(|it| it.proxy.as_mut()) {
            proxy.stop();
        }
        if !self.state.closed.swap(true, AcqRel) && finished {
            if let Some(launcher) = lock(&self.state.launcher).as_mut() {
                launcher.sharing.release();
                launcher.gpu.imports.clear();
            }
            // Pairs with the Acquire load in `peers_have_left`.
            control.control_block(control.group().rank()).released.store(1, Release);
            let began = Instant::now();
            while !self.state.peers_have_left() && began.elapsed() < PEERS_CLOSING_TIME {
                back_off(began);
            }
            housekeeping::tidy();
        }
    }

    #[inline]
    fn with_launcher<T>(&self, work: impl FnOnce(&mut Launcher) -> Result<T>) -> Result<T> {
        let mut slot = lock(&self.state.launcher);
        let launcher = slot.as_mut().filter(|_| !self.state.is_closed());
        match (self.state.control.group().failure(), launcher) {
            (Some(cause), _) => Err(cause),
            (None, Some(launcher)) => work(launcher),
            (None, None) => {
                Err(Error::new(ErrorKind::InvalidArgument, [], "the communicator is closed"))
            }
        }
    }
}

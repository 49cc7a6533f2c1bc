//! Runs verified plans, sends and receives on CUDA streams.
//!
//! Internal to ringfence: no item here is a stable interface.
//!
//! A [`GpuBackend`] is one rank's GPU side of a communicator. `resources` sets it up and picks its
//! path, and `launcher` turns each call into kernels. A plan reaches those either through `tuned`,
//! which recognises the shapes that have kernels of their own, or through `program`, which encodes
//! any plan. `proxy` is the thread that carries calls over the network, and `monitor` and
//! `housekeeping` are the other two. The kernels are in `kernels/`.

mod abi;
mod arithmetic;
mod backend;
mod buffers;
mod catalog;
mod control;

mod deadline;
mod device;
mod driver;
pub mod fit;
mod housekeeping;
mod imports;
mod joining;
mod kernels;
mod launcher;
mod layout;
mod links;
mod memory;
mod monitor;
mod order;
mod pointer;
mod poller;
mod probe;
mod program;
mod proxy;
mod resources;
mod settings;
mod sharing;

mod state;
mod stream;
mod tuned;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub use backend::{GpuBackend, Mark};

pub use device::{Device, current_device, device_count, driver_version};
pub use layout::DEVICE_ARENA_BYTES;
pub use links::BlockLimits;
pub use memory::{DeviceBuffer, PinnedBuffer};
pub use pointer::{device_of, is_device_pointer};
pub use probe::{PeerAccess, PeerRates, probe_peers};
pub use proxy::ProxyTransport;
pub use stream::{Graph, Stream, order_streams, record_event};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

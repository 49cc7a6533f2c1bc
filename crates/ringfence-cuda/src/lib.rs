//! Runs verified plans, sends and receives on CUDA streams.
//!
//! Internal to ringfence: no item here is a stable interface.
#![allow(dead_code, unused_imports)]

mod buffer;
mod device;
mod driver;
mod pointer;
mod stream;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use buffer::{DeviceBuffer, PinnedBuffer};
pub use device::{Device, current_device, device_count, driver_version};
pub use pointer::{device_of, is_device_pointer};
pub use stream::{Graph, Stream, record_event};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

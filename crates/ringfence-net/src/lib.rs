//! Ranks on several hosts: how they meet, the streams between them, and their collectives.
//!
//! Internal to ringfence: no item here is a stable interface.

mod collective;
mod cost;
mod fabric;
mod network;
mod os;
mod rendezvous;
mod roster;
mod settings;
mod ucx;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cost::Link;
pub use network::{Joined, Network, Transport};
pub use os::interfaces::Choice;
pub use rendezvous::{Invitation, Venue};
pub use settings::{Carrier, Settings};
pub use wire::frame;

/// No state behind these locks is left half changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Ranks on one host: how they meet, the memory they share, and the executors that run on it.
//!
//! Internal to ringfence: no item here is a stable interface.

mod arena;
mod executor;
mod group;
mod heap;
mod mailbox;
mod os;
mod process;
mod recorder;
mod rendezvous;
mod rings;
mod sync;
mod transport;

pub use arena::MAX_RANKS;
pub use executor::{Disagreement, Executor, blame_counts, check_fits, longest_chunk, mover};
pub use group::Group;
pub use heap::Allocation;
pub use mailbox::{Mailbox, Pipes, bytes_at, bytes_at_mut};
pub use os::clock::{TICK, now, timespec};
pub use os::fork::{Lineage, PerProcess};
pub use os::socket::peer_is_this_user;
pub use os::{random, refused};
pub use process::Process;
pub use recorder::Recorder;
pub use rendezvous::{Application, Patience, Token, join};
pub use rings::{Channel, Rings};
pub use transport::{Absence, Collectives, Delivery, Messages, Peers, Prepared, Progress, Stall};

//! MSCCL XML: reading, writing, and checking it through the verifier.

mod algo;
mod check;
mod explain;
mod fifo;
mod links;
mod lower;
mod read;
mod runtime;
mod size;
mod tag;
mod write;

pub use algo::*;
pub use check::{Report, Verdict, check, check_algo};
pub use fifo::BoundedFifo;
pub use links::Links;
pub use runtime::{Limits, Runtime};
pub use size::MAX_STEPS;

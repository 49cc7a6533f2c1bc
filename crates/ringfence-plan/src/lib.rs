//! The Plan that every schedule lowers to, and the verifier that executors rely on.
//!
//! Internal to ringfence: no item here is a stable interface.
#![forbid(unsafe_code)]

pub mod builtin;
mod plan;
mod verify;

pub use plan::*;
pub use verify::*;

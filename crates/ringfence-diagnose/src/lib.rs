//! Internal to ringfence: no item here is a stable interface.
//!
//! [`explain`] finds why a job failed, and [`doctor`] finds what would make one fail. Both report
//! the kinds of failure in `rules`, one file a kind.

#![forbid(unsafe_code)]

pub mod doctor;
pub mod explain;
mod rules;
mod text;

pub use text::printable;

//! What ranks say to each other and what each does next, with no IO, clock or pointer access.
//!
//! Internal to ringfence: no item here is a stable interface, except as `ringfence` exports it.
#![deny(unsafe_code)]

pub mod agreement;
#[expect(unsafe_code, reason = "its traits state what their callers must promise")]
mod backend;
mod call;
mod catalog;
pub mod cause;
pub mod checksum;
pub mod cost;
mod error;
pub mod finite;
pub mod hierarchy;
pub mod interfaces;
mod member;
mod norm;
pub mod projection;
pub mod recording;
mod request;
mod rounds;
pub mod select;
pub mod slicing;
pub mod status;
pub mod topology;
pub mod watchdog;

pub use backend::{
    Collectives, ControlPlane, Delivery, Messages, PeerExit, Peers, Pipes, Progress, Stall,
};
pub use call::{Call, CallKind, Fingerprint, digest};
pub use catalog::{builtin, relocated_builtin};
pub use error::{Error, ErrorKind, Result};
pub use member::{Member, RankList};
pub use norm::{Norm, computes_in_f32};
pub use request::{Blocks, Premultiply, Request, Span};
pub use ringfence_reduce::{
    DataType, Factor, PARTIAL_SUMS, QUANTIZED_GROUP, ReduceOp, quantized_bytes,
};
pub use rounds::{Rounds, Transfer};
pub use select::{Choice, Pick, Rule, Selection, Tuning};

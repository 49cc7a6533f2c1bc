//! What ranks say to each other and what each does next, with no IO, clock or pointer access.
//!
//! Internal to ringfence: no item here is a stable interface, except as `ringfence` exports it.
#![forbid(unsafe_code)]

mod call;
mod error;
mod member;
mod request;

pub use call::{Call, CallKind, Fingerprint, compare_calls, digest};
pub use error::{Error, ErrorKind, Result};
pub use member::{Member, RankList};
pub use request::{Blocks, Premultiply, Request, Span};
pub use ringfence_reduce::{DataType, Factor, ReduceOp};

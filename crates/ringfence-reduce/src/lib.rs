//! Element types, and the SIMD kernels that reduce them on the host.
//!
//! Internal to ringfence: no item here is a stable interface, except as `ringfence` exports it.

mod types;

pub use types::{DataType, Factor, ReduceOp};

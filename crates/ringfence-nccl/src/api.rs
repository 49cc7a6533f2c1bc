//! The exported functions.

mod calls;
mod lifetime;
mod memory;
mod queries;
mod unsupported;

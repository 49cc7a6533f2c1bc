//! Linux's networking, behind safe types.

pub mod interfaces;
pub mod socket;
mod uninherited;

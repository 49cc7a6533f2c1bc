//! Verified collective communication.

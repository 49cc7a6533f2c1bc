//! Making connections, and what is said on them before any data.

mod dial;
mod door;
pub mod frame;
mod line;

pub use dial::{Dial, Setback, Target};
pub use door::{Door, Visitor};
pub use line::Line;

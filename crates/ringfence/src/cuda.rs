//! Collectives on device memory.

use crate::Communicator;

#[derive(Default)]
pub(crate) struct State {}

impl State {
    pub(crate) fn close(&self) {}
}

impl Communicator {}

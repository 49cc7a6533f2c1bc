//! Lets Python's signal handlers run, and Ctrl-C end a call, while a thread is blocked in Rust.

use std::cell::Cell;

use pyo3::prelude::*;
use rustix::{process, thread};

thread_local! {
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs pending handlers, and tells whether one raised.
pub(crate) fn interrupted() -> bool {
    // Python handles signals on the main thread only, so others need not queue for the GIL.
    if thread::gettid() != process::getpid() {
        return false;
    }
    let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) else { return false };
    RAISED.set(Some(error));
    true
}

/// What a handler raised during this thread's last call.
pub(crate) fn raised() -> Option<PyErr> {
    RAISED.take()
}

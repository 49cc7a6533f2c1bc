//! Asynchronous calls on host memory. Their arrays are released on Python's threads only.
//!
//! The locks on buffers are taken with the GIL held and never across Python code, so they are
//! free whenever another thread runs or the process forks.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use ringfence::raw;

use crate::call::Buffers;
use crate::handle::{Handle, limit};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The buffers of a call that may still be using them.
struct Loan {
    work: raw::Work,
    buffers: Buffers,
}

impl Loan {
    /// Whether the call is over, in which case its results are now in the arrays.
    fn settle(&mut self) -> bool {
        let outcome = self.work.outcome();
        if let Some(Ok(_)) = outcome {
            self.buffers.write_back();
        }
        outcome.is_some()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.work.outcome().is_none() {
            mem::forget(mem::take(&mut self.buffers));
        }
    }
}

/// Calls whose `Work` was dropped before they finished.
#[derive(Default)]
pub(crate) struct Abandoned(Mutex<Vec<Loan>>);

impl Abandoned {
    pub(crate) fn collect(&self) {
        let settled: Vec<_> = lock(&self.0).extract_if(.., Loan::settle).collect();
        drop(settled);
    }
}

#[pyclass(frozen, module = "ringfence._native")]
pub(crate) struct Work {
    handle: Py<Handle>,
    work: raw::Work,
    loan: Mutex<Option<Loan>>,
}

impl Work {
    pub(crate) fn new(handle: Py<Handle>, work: raw::Work, buffers: Buffers) -> Self {
        Self { handle, loan: Mutex::new(Some(Loan { work: work.clone(), buffers })), work }
    }
}

#[pymethods]
impl Work {
    fn done(&self) -> bool {
        let mut loan = lock(&self.loan);
        let settled = loan.take_if(Loan::settle);
        let done = loan.is_none();
        drop(loan);
        drop(settled);
        done
    }

    #[pyo3(signature = (timeout=0.0))]
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<usize>> {
        let timeout = limit(timeout)?;
        let outcome = self.work.outcome().unwrap_or_else(|| py.detach(|| self.work.wait(timeout)));
        self.done();
        Ok(self.handle.get().conclude(py, outcome)?.source)
    }

    fn notify(&self, queue: &Queue, token: u64) {
        let queue = queue.clone();
        self.work.on_done(move || queue.put(token));
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if !self.done() {
            lock(&self.handle.get().abandoned.0).extend(lock(&self.loan).take());
        }
    }
}

/// Carries news of finished calls from threads that must not touch Python to threads that may.
#[derive(Clone, Default)]
#[pyclass(frozen, module = "ringfence._native")]
pub(crate) struct Queue(Arc<(Mutex<VecDeque<u64>>, Condvar)>);

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn put(&self, token: u64) {
        let (tokens, filled) = &*self.0;
        lock(tokens).push_back(token);
        filled.notify_one();
    }

    fn get(&self, py: Python<'_>, milliseconds: u64) -> Option<u64> {
        let (tokens, filled) = &*self.0;
        let patience = Duration::from_millis(milliseconds);
        py.detach(|| {
            let waited = filled.wait_timeout_while(lock(tokens), patience, |t| t.is_empty());
            waited.unwrap_or_else(PoisonError::into_inner).0.pop_front()
        })
    }
}

//! A communicator, as the array API and the PyTorch backend both use it.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use ringfence::raw::{self, Blocks, CallKind, Mark, Norm, Receipt, Request, Span};
use ringfence::{Communicator, DataType, Error, Options, UniqueId};

use crate::call::{Buffers, Call};
use crate::dlpack::Memory;
use crate::error::conclude;
use crate::history::{self, Shapes, State};
use crate::signals;
use crate::work::{Abandoned, Owner, Work, limit};

fn options(timeout: Option<f64>, schedule: Option<Bound<'_, PyAny>>) -> PyResult<Options> {
    // Not at import, which `import torch` causes, often before a program sets `RINGFENCE_LOG`.
    ringfence::raw::log_warnings();
    let mut options = Options::new().interrupt(signals::interrupted);
    if let Some(seconds) = timeout {
        options = options.timeout(limit(seconds)?);
    }
    Ok(match schedule {
        None => options,
        Some(program) if program.hasattr("generate_xml")? => {
            let xml: String = program.call_method0("generate_xml")?.extract()?;
            options.schedule_xml(&program.getattr("name")?.to_string(), xml)
        }
        Some(path) => options.schedule(path.extract::<PathBuf>()?),
    })
}

/// A send or a receive of no elements.
fn empty(kind: CallKind, peer: Option<usize>, tag: u64) -> Request {
    let nothing = Blocks::Whole(Span { address: 0, count: 0 });
    Request { peer, tag, ..Request::new(kind, DataType::U8, nothing.clone(), nothing) }
}

#[pyfunction]
pub(crate) fn unique_id<'py>(errors: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let id = conclude(errors, UniqueId::new())?;
    Ok(PyBytes::new(errors.py(), &id.to_bytes()))
}

#[pyclass(frozen, weakref, module = "ringfence._native")]
pub(crate) struct Handle {
    communicator: Communicator,
    errors: Py<PyAny>,
    abandoned: Abandoned,
    history: OnceLock<history::Writer>,
    takes_short_messages: AtomicBool,
}

impl Handle {
    fn new(communicator: Communicator, errors: &Bound<'_, PyAny>) -> Self {
        Self {
            communicator,
            errors: errors.clone().unbind(),
            abandoned: Abandoned::default(),
            history: OnceLock::new(),
            takes_short_messages: AtomicBool::new(false),
        }
    }

    fn conclude<T>(&self, py: Python<'_>, outcome: Result<T, Error>) -> PyResult<T> {
        conclude(self.errors.bind(py), outcome)
    }

    /// Runs `action` without the GIL.
    fn block<T: Send>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&Communicator) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.conclude(py, py.detach(|| action(&self.communicator)))
    }

    /// Makes a call on host memory. A receive gives its sender.
    pub(crate) fn run(&self, py: Python<'_>, call: Call) -> PyResult<Option<usize>> {
        self.run_with(py, call, None)
    }

    #[inline(always)]
    fn run_with(&self, py: Python<'_>, call: Call, norm: Option<&Norm>) -> PyResult<Option<usize>> {
        let Call { request, mut buffers, shapes } = call;
        let entry = self.record(py, &request, shapes, State::Blocking);
        let receipt = self.block(py, |communicator| {
            // SAFETY: `buffers` keeps alive the host memory that the request and the norm point at.
            let receipt = unsafe {
                match norm {
                    None => communicator.call(&request),
                    Some(norm) => {
                        communicator.call_with_norm(&request, norm).map(|()| Receipt::default())
                    }
                }
            }?;
            buffers.write_back();
            Ok(receipt)
        });
        entry.inspect(|&id| history::update(id, State::ended(receipt.is_ok())));
        self.abandoned.collect();
        Ok(receipt?.source)
    }

    /// Puts calls on a stream. On a GPU on which processes take turns, it gives their mark.
    pub(crate) fn enqueue_calls(
        &self,
        py: Python<'_>,
        calls: Vec<Call>,
        stream: usize,
    ) -> PyResult<Option<Mark>> {
        let record = |Call { request, shapes, .. }| {
            self.record(py, &request, shapes, State::Enqueued);
            request
        };
        let requests: Vec<_> = calls.into_iter().map(record).collect();
        // SAFETY: the requests point at device memory. The backend passes a live stream, and keeps
        // PyTorch's allocator from reusing the memory until that stream has passed the calls.
        self.block(py, |communicator| unsafe {
            communicator.enqueue(&requests, stream)?;
            Ok(requests.last().and_then(|last| communicator.cuda_mark(last)))
        })
    }

    fn record(
        &self,
        py: Python<'_>,
        request: &Request,
        shapes: Shapes,
        state: State,
    ) -> Option<usize> {
        Some(self.history.get()?.add(py, request, shapes, state))
    }

    /// Fails the communicator if the arguments were bad.
    #[inline]
    fn accept<T>(&self, py: Python<'_>, read: Result<T, String>) -> PyResult<T> {
        read.or_else(|problem| self.conclude(py, Err(self.communicator.reject(&problem))))
    }

    fn own(
        this: &Bound<'_, Self>,
        work: raw::Work,
        buffers: Buffers,
        entry: Option<usize>,
    ) -> Work {
        let owner = Owner {
            _handle: this.clone().into_any().unbind(),
            errors: this.get().errors.clone_ref(this.py()),
            abandoned: this.get().abandoned.clone(),
        };
        Work::new(owner, work, buffers, entry)
    }

    fn read(&self, arguments: &Bound<'_, PyTuple>, memory: Memory) -> PyResult<Call> {
        let mut call = self.accept(arguments.py(), Call::new(arguments, self.rank(), memory))?;
        call.request.takes_less = self.takes_short_messages.load(Relaxed);
        Ok(call)
    }
}

#[pymethods]
impl Handle {
    #[staticmethod]
    #[pyo3(signature = (errors, id, rank, size, *, timeout=None, schedule=None, group=None))]
    fn join(
        errors: &Bound<'_, PyAny>,
        id: &[u8],
        rank: usize,
        size: usize,
        timeout: Option<f64>,
        schedule: Option<Bound<'_, PyAny>>,
        group: Option<(String, Vec<usize>)>,
    ) -> PyResult<Self> {
        let mut options = options(timeout, schedule)?;
        if let Some((name, members)) = group {
            options = options
                .name(&name)
                .global_rank(members.get(rank).copied().unwrap_or(rank))
                .members(members);
        }
        let join = || Communicator::join(&UniqueId::from_bytes(id)?, rank, size, options);
        Ok(Self::new(conclude(errors, errors.py().detach(join))?, errors))
    }

    #[staticmethod]
    fn from_env(
        errors: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        schedule: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Option<Self>> {
        let options = options(timeout, schedule)?;
        let joined = conclude(errors, errors.py().detach(|| Communicator::from_env(options)))?;
        Ok(joined.map(|communicator| Self::new(communicator, errors)))
    }

    #[getter]
    pub(crate) fn rank(&self) -> usize {
        self.communicator.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.communicator.size()
    }

    #[getter]
    fn calls(&self) -> u64 {
        self.communicator.calls()
    }

    fn call(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<Option<usize>> {
        self.run(arguments.py(), self.read(arguments, Memory::Host)?)
    }

    fn start(this: &Bound<'_, Self>, arguments: &Bound<'_, PyTuple>) -> PyResult<Work> {
        let handle = this.get();
        handle.abandoned.collect();
        let Call { request, buffers, shapes } = handle.read(arguments, Memory::Host)?;
        let entry = handle.record(this.py(), &request, shapes, State::Failed);
        // SAFETY: the `Work` keeps `buffers` until the call has an outcome, even if it is dropped.
        let work =
            handle.block(this.py(), |communicator| unsafe { communicator.start(request) })?;
        entry.inspect(|&id| history::update(id, State::Started(work.clone())));
        Ok(Self::own(this, work, buffers, entry))
    }

    fn call_with_norm(&self, py: Python<'_>, parts: [Bound<'_, PyAny>; 4]) -> PyResult<()> {
        let (call, norm) = self.accept(py, Call::with_norm(parts.each_ref(), Memory::Host))?;
        self.run_with(py, call, Some(&norm)).map(drop)
    }

    fn enqueue_with_norm(
        &self,
        py: Python<'_>,
        parts: [Bound<'_, PyAny>; 4],
        stream: usize,
    ) -> PyResult<()> {
        let (Call { request, shapes, .. }, norm) =
            self.accept(py, Call::with_norm(parts.each_ref(), Memory::Cuda))?;
        self.record(py, &request, shapes, State::Enqueued);
        // SAFETY: as in `enqueue_calls`.
        self.block(py, |communicator| unsafe {
            communicator.enqueue_with_norm(&request, &norm, stream)
        })
    }

    fn signal(&self, py: Python<'_>, peer: usize, tag: u64) -> PyResult<()> {
        // SAFETY: the request has no buffer.
        let started = unsafe { self.communicator.start(empty(CallKind::Send, Some(peer), tag)) };
        self.conclude(py, started.map(drop))
    }

    fn discard_signals(&self, py: Python<'_>, peer: usize, tag: u64, count: usize) -> PyResult<()> {
        let request = empty(CallKind::Receive, Some(peer), tag);
        // SAFETY: the request has no buffer.
        let start = |_| unsafe { self.communicator.start(request.clone()) }.map(drop);
        self.conclude(py, (0..count).try_for_each(start))
    }

    fn wait_for_signal(&self, py: Python<'_>, tag: u64) -> PyResult<Option<usize>> {
        let request = empty(CallKind::Receive, None, tag);
        // SAFETY: the request has no buffer.
        Ok(self.block(py, |communicator| unsafe { communicator.call(&request) })?.source)
    }

    fn keep_history(&self, group: Py<PyAny>, capacity: usize) {
        self.history.get_or_init(|| history::Writer::new(group, capacity));
    }

    fn take_short_messages(&self) {
        self.takes_short_messages.store(true, Relaxed);
    }

    fn cuda_is_busy(&self) -> bool {
        self.communicator.cuda_is_busy()
    }

    fn init_cuda(&self, py: Python<'_>, device: usize) -> PyResult<()> {
        self.block(py, |communicator| communicator.init_cuda(device))
    }

    fn enqueue(
        &self,
        py: Python<'_>,
        group: Vec<Bound<'_, PyTuple>>,
        stream: usize,
    ) -> PyResult<Option<Mark>> {
        let calls = group.iter().map(|arguments| self.read(arguments, Memory::Cuda));
        self.enqueue_calls(py, calls.collect::<PyResult<_>>()?, stream)
    }

    fn idle_until(&self, py: Python<'_>, mark: Mark, stream: usize) -> PyResult<()> {
        self.block(py, |communicator| {
            // SAFETY: the backend passes a live stream.
            unsafe { communicator.cuda_idle_until(mark, stream) };
            Ok(())
        })
    }

    fn split(&self, py: Python<'_>, color: Option<u64>, key: i64) -> PyResult<Option<Self>> {
        let part = self.block(py, |communicator| communicator.split(color, key))?;
        Ok(part.map(|part| Self::new(part, self.errors.bind(py))))
    }

    fn subgroup(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        name: &str,
        timeout: Option<f64>,
        global_rank: usize,
    ) -> PyResult<Self> {
        let options = options(timeout, None)?.global_rank(global_rank);
        let group = self.block(py, |communicator| communicator.subgroup(&ranks, name, options))?;
        Ok(Self::new(group, self.errors.bind(py)))
    }

    fn shrink(&self, py: Python<'_>, excluded: Vec<isize>) -> PyResult<Self> {
        // A negative rank is out of range too, which the other members must be told.
        let excluded = Vec::from_iter(excluded.into_iter().map(isize::cast_unsigned));
        let survivors = self.block(py, |communicator| communicator.shrink(&excluded))?;
        Ok(Self::new(survivors, self.errors.bind(py)))
    }

    fn regroup(&self, py: Python<'_>, quorum: bool) -> PyResult<Self> {
        let regroup =
            if quorum { Communicator::regroup } else { Communicator::regroup_without_quorum };
        Ok(Self::new(self.block(py, regroup)?, self.errors.bind(py)))
    }

    fn grow(&self, py: Python<'_>, id: &[u8], size: usize) -> PyResult<Self> {
        let grow = |old: &Communicator| {
            old.grow(&UniqueId::from_bytes(id).map_err(|why| old.reject(&why.to_string()))?, size)
        };
        Ok(Self::new(self.block(py, grow)?, self.errors.bind(py)))
    }

    fn admit(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        Ok(self.block(py, Communicator::admit)?.map(|all| Self::new(all, self.errors.bind(py))))
    }

    fn parent_ranks(&self) -> Vec<usize> {
        self.communicator.parent_ranks().to_vec()
    }

    fn reject(&self, py: Python<'_>, problem: &str) -> PyResult<()> {
        self.conclude(py, Err(self.communicator.reject(problem)))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.conclude(py, self.communicator.failure().map_or(Ok(()), Err))
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.communicator.set_timeout(limit(seconds)?);
        Ok(())
    }

    fn save_recording(&self, py: Python<'_>, folder: PathBuf) -> PyResult<PathBuf> {
        self.block(py, |communicator| communicator.save_recording(folder))
    }

    fn abort(&self, reason: &str) {
        self.communicator.abort(reason);
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.communicator.close());
        self.abandoned.collect();
        self.conclude(py, Ok(()))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // Calls in flight may need other Python threads to make progress.
        Python::try_attach(|py| self.close(py).map_err(|error| error.write_unraisable(py, None)));
    }
}

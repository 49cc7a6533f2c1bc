//! Collectives on device memory.

mod on_stream;

use std::sync::{Mutex, OnceLock, PoisonError};

use ringfence_core::Selection;
use ringfence_core::recording::Mode;
use ringfence_core::select::Memory;
use ringfence_gpu::{BlockLimits, GpuBackend, Mark, ProxyTransport, current_device, device_of};

use crate::bootstrap::Transport;
use crate::raw::{Norm, Request};
use crate::{Communicator, Result};

pub use on_stream::OnStream;

#[derive(Default)]
pub(crate) struct State {
    backend: OnceLock<GpuBackend>,
    /// Held by the one thread that opens the backend.
    starting: Mutex<()>,
    blocks: OnceLock<BlockLimits>,
}

impl State {
    pub(crate) fn close(&self) {
        if let Some(backend) = self.backend.get() {
            backend.close();
        }
    }
}

#[doc(hidden)]
impl Communicator {
    /// Bounds the blocks of kernels. It counts only before the rank is bound to a GPU.
    pub fn limit_cuda_blocks(&self, limits: BlockLimits) {
        self.cuda.blocks.get_or_init(|| limits);
    }

    /// Binds this rank to a GPU. Every rank calls, and waits for the others.
    pub fn init_cuda(&self, device: usize) -> Result<()> {
        self.engine.check_open()?;
        match self.cuda_backend(|| device)?.device() {
            bound if bound == device => Ok(()),
            bound => Err(self.reject(&format!("GPU {device}, but this rank uses GPU {bound}"))),
        }
    }

    /// Puts calls on a `CUstream`: the collectives in order, then all sends and receives together.
    /// The first binds the rank to the GPU of its buffers, unless `init_cuda` has.
    ///
    /// # Safety
    /// As for [`OnStream`]'s calls.
    #[inline]
    pub unsafe fn enqueue(&self, requests: &[Request], stream: usize) -> Result<()> {
        // SAFETY: the caller's promises are passed on unchanged.
        let enqueue = |calls: &[_]| unsafe { self.enqueue_selected(calls, None, stream) };
        let prepare = |request| Ok((request, self.prepare(request)?));
        match requests {
            [] => self.engine.check_open(),
            [request] => enqueue(&[prepare(request)?]),
            _ => enqueue(&requests.iter().map(prepare).collect::<Result<Vec<_>>>()?),
        }
    }

    /// Puts `request`, a summing all-reduce, on a `CUstream`, and then `norm` on its output.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue`], with the norm's buffers too.
    pub unsafe fn enqueue_with_norm(
        &self,
        request: &Request,
        norm: &Norm,
        stream: usize,
    ) -> Result<()> {
        let selection = self.select_with_norm(request, norm, Memory::Gpu)?;
        self.engine.flight.record(request, &selection, Mode::Enqueued);
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe { self.enqueue_selected(&[(request, selection)], Some(norm), stream) }
    }

    #[inline]
    unsafe fn enqueue_selected(
        &self,
        calls: &[(&Request, Selection)],
        norm: Option<&Norm>,
        stream: usize,
    ) -> Result<()> {
        let backend = self.cuda_backend(|| self.device_for(calls.iter().map(|call| call.0)))?;
        let finite = self.checks_finite.then(|| self.calls());
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe { backend.enqueue(calls, norm, finite, stream, &*self.engine.interrupt) }
    }

    /// See [`GpuBackend::mark`].
    pub fn cuda_mark(&self, last: &Request) -> Option<Mark> {
        self.cuda.backend.get()?.mark(last)
    }

    /// # Safety
    /// As for [`GpuBackend::idle_until`].
    pub unsafe fn cuda_idle_until(&self, mark: Mark, stream: usize) {
        if let Some(backend) = self.cuda.backend.get() {
            // SAFETY: the caller's promise.
            unsafe { backend.idle_until(mark, stream) };
        }
    }

    /// The name of the built-in or the schedule that would serve this call on device memory. It
    /// is known once the rank is bound to its GPU.
    pub fn cuda_algorithm(&self, request: &Request) -> String {
        if self.selector.topology.network.is_some() {
            return self.algorithm(request);
        }
        let Some(backend) = self.cuda.backend.get() else { return "undecided".to_owned() };
        self.selector.select(request, Memory::Gpu).map_or_else(
            |why| why,
            |selection| backend.algorithm(&selection).unwrap_or_else(|error| error.to_string()),
        )
    }

    /// The path that the ranks agreed on, as `RINGFENCE_GPU` names it.
    pub fn cuda_path(&self) -> Option<&'static str> {
        let on_host = self.cuda.backend.get().map(GpuBackend::path);
        self.selector.topology.network.map(|_| "network").or(on_host)
    }

    /// Whether calls or replays have yet to finish.
    pub fn cuda_is_busy(&self) -> bool {
        self.cuda.backend.get().is_some_and(GpuBackend::is_busy)
    }

    fn device_for<'r>(&self, requests: impl Iterator<Item = &'r Request>) -> usize {
        let used = |it: &'r Request| {
            [(it.has_input(self.rank()), &it.input), (it.has_output(self.rank()), &it.output)]
        };
        let mut spans =
            requests.flat_map(used).filter(|side| side.0).flat_map(|side| side.1.spans());
        spans.find_map(|span| device_of(span.address)).or_else(current_device).unwrap_or(0)
    }

    #[inline]
    fn cuda_backend(&self, device: impl FnOnce() -> usize) -> Result<&GpuBackend> {
        if let Some(backend) = self.cuda.backend.get() {
            return Ok(backend);
        }
        let _starting = self.cuda.starting.lock().unwrap_or_else(PoisonError::into_inner);
        match self.cuda.backend.get() {
            Some(backend) => Ok(backend),
            None => {
                let connect = |interrupt: &dyn Fn() -> bool| {
                    let Transport { peers, collectives, messages, .. } =
                        self.join_again(interrupt)?;
                    Ok(ProxyTransport { peers, collectives, messages })
                };
                let (peers, topology, interrupt) =
                    (&self.engine.peers, &self.selector.topology, &*self.engine.interrupt);
                let blocks = self.cuda.blocks.get().copied().unwrap_or_default();
                let backend = GpuBackend::open(
                    self.group(),
                    peers,
                    topology,
                    device(),
                    blocks,
                    interrupt,
                    &connect,
                );
                // Asking for the failure saves the recording.
                let backend = backend.map_err(|cause| self.failure().unwrap_or(cause))?;
                Ok(self.cuda.backend.get_or_init(|| backend))
            }
        }
    }
}

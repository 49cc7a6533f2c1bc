//! Turns the arguments of a collective, a send or a receive into a request, and runs it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use ringfence::raw::{Blocks, CallKind, Request, Span};

use crate::abi::{self, CallConfig, CudaHandle};
use crate::comm::{Comm, Handle, Joined};
use crate::error::{Code, Result, export};
use crate::group;

pub struct Arguments {
    pub kind: CallKind,
    pub send: *const c_void,
    pub receive: *const c_void,
    /// Of one block, where a buffer holds one for each rank.
    pub count: usize,
    pub datatype: c_int,
    pub op: c_int,
    /// The root, or the other end of a message.
    pub peer: c_int,
    pub stream: CudaHandle,
    pub config: *const CallConfig,
}

pub struct Call {
    pub request: Request,
    /// `None` for host memory.
    pub stream: Option<CudaHandle>,
    /// To record after the launch, unless 0.
    pub event: CudaHandle,
}

/// Runs the call, or keeps it for the end of the thread's group.
///
/// # Safety
/// The pointers must be as `nccl.h` says.
#[inline(always)]
pub unsafe fn submit(comm: Handle, arguments: &Arguments) -> Code {
    export(|| {
        if group::is_open() {
            return group::add_call(comm, |comm| {
                // SAFETY: the caller's promise.
                unsafe { Call::new(comm, comm.joined()?, arguments) }
            });
        }
        comm.with(|comm| {
            let joined = comm.joined()?;
            // SAFETY: the caller's promise.
            unsafe { Call::new(comm, joined, arguments)?.run(comm, joined) }
        })
    })
}

impl Call {
    #[inline(always)]
    unsafe fn new(comm: &Comm, joined: &Joined, arguments: &Arguments) -> Result<Self> {
        let Arguments { kind, count, .. } = *arguments;
        let rejected = |failure| joined.reject(&failure);
        let dtype = abi::data_type(arguments.datatype).map_err(rejected)?;
        let mut request = Request::new(kind, dtype, Blocks::None, Blocks::None);
        (request.op, request.premultiply) = comm.operator(arguments.op, dtype).map_err(rejected)?;
        if kind.is_rooted() || kind.is_point_to_point() {
            let name = if kind.is_rooted() { "root" } else { "peer" };
            request.peer = Some(abi::index(name, arguments.peer).map_err(rejected)?);
        }
        let buffer = |start, has_blocks| {
            let blocks = if has_blocks { joined.group.size() } else { 1 };
            Blocks::Whole(Span::new(start, count.saturating_mul(blocks)))
        };
        let (input_has_blocks, output_has_blocks) = request.blocked_sides();
        request.input = buffer(arguments.send, input_has_blocks);
        request.output = buffer(arguments.receive, output_has_blocks);

        // SAFETY: the caller of `submit` vouches for the config.
        let event = unsafe { abi::launch_event(arguments.config) }.map_err(rejected)?;
        let for_gpu = arguments.stream != 0 || joined.has_driver && is_for_gpu(&request, joined);
        Ok(Self { request, stream: for_gpu.then_some(arguments.stream), event })
    }

    /// # Safety
    /// The buffers must be valid until the call has run.
    #[inline(always)]
    pub unsafe fn run(&self, comm: &Comm, joined: &Joined) -> Result {
        // SAFETY: the caller's promise.
        let ran = unsafe {
            if let Some(stream) = self.stream {
                let requests = std::slice::from_ref(&self.request);
                joined.group.enqueue(requests, stream).and_then(|()| self.record_event())
            } else {
                comm.in_host_call.store(true, Relaxed);
                let ran = joined.group.call(&self.request);
                comm.in_host_call.store(false, Relaxed);
                ran.map(drop)
            }
        };
        ran.map_err(|error| joined.failure(&error))
    }

    /// # Safety
    /// The stream and the event must be valid.
    pub unsafe fn record_event(&self) -> ringfence::Result<()> {
        match self.stream.filter(|_| self.event != 0) {
            // SAFETY: the caller's promise.
            Some(stream) => unsafe { ringfence_cuda::record_event(self.event, stream) },
            None => Ok(()),
        }
    }
}

/// Whether a null stream is CUDA's default stream, rather than the sign of host memory.
fn is_for_gpu(request: &Request, joined: &Joined) -> bool {
    let rank = joined.group.rank();
    let sides =
        [(request.has_input(rank), &request.input), (request.has_output(rank), &request.output)];
    let spans = sides.iter().filter(|(used, _)| *used).map(|(_, blocks)| blocks.first());
    let mut addresses = spans.filter(|span| span.count > 0).map(|span| span.address).peekable();
    // An empty call says nothing, but must go the same way on every rank.
    if addresses.peek().is_none() {
        return joined.on_gpu;
    }
    // Device memory that was freed is nobody's. The GPU path refuses it; the host's would crash.
    addresses.any(|address| {
        ringfence_cuda::is_device_pointer(address) || joined.on_gpu && is_unmapped(address)
    })
}

fn is_unmapped(address: usize) -> bool {
    let mut byte = 0_u8;
    let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let from = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len: 1 };
    // SAFETY: the kernel checks `from`, and writes one byte to `to`.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    read < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}
use crate::Interim as _; // INTERIM

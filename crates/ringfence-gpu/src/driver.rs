//! The CUDA driver, loaded at run time.
//!
//! Every function named here is in each CUDA 12 driver. The table is our own because the usual
//! bindings panic on a missing library or symbol, and cannot ask whether it is already loaded.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, ptr};

use libloading::os::unix::Library;
use ringfence_core::{Error, ErrorKind, Result};

const LIBRARY: &str = "libcuda.so.1";

/// A context, stream, event, module, function or graph.
pub(crate) type Handle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct IpcHandle(pub [u64; 8]);

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct Launch<'a> {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attribute: &'a LaunchAttribute,
    pub attributes: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub(crate) struct LaunchAttribute {
    name: u64,
    value: [u64; 8],
}

impl LaunchAttribute {
    /// `PROGRAMMATIC_STREAM_SERIALIZATION`: the kernel itself waits for the one before it.
    pub const STARTS_EARLY: Self = Self { name: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };
}

/// `CUstreamBatchMemOpParams`: a wait or a store that a stream makes without a kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MemoryOp {
    operation: u64,
    address: u64,
    value: u64,
    unused: [u64; 3],
}

impl MemoryOp {
    pub fn wait_at_least(address: u64, value: u64) -> Self {
        Self { operation: 4, address, value, unused: [0; 3] }
    }

    pub fn store_32(address: u64, value: u32) -> Self {
        Self { operation: 2, ..Self::wait_at_least(address, value.into()) }
    }

    pub fn store_64(address: u64, value: u64) -> Self {
        Self { operation: 5, ..Self::wait_at_least(address, value) }
    }
}

/// A driver call that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    call: &'static str,
    pub code: c_int,
}

pub(crate) type Outcome<T = ()> = Result<T, Fault>;

impl Fault {
    pub const NO_DEVICE: c_int = 100;
    pub const NOT_READY: c_int = 600;
    pub const PEER_ALREADY_ENABLED: c_int = 704;

    /// Whether a kernel has crashed, after which the context refuses everything.
    pub fn is_sticky(self) -> bool {
        matches!(self.code, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = ptr::null();
        // SAFETY: the driver stores a pointer to a static C string, or leaves null.
        let text = unsafe {
            DRIVER.get().and_then(|driver| driver.cuGetErrorString(self.code, &mut text).ok());
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
        };
        let Self { call, code } = self;
        if self.is_sticky() {
            write!(
                f,
                "GPU work from before this call had already failed: {text} (CUDA error {code}); \
                 CUDA_LAUNCH_BLOCKING=1 finds the kernel"
            )
        } else {
            write!(f, "{} failed: {text} (CUDA error {code})", call.trim_end_matches("_v2"))
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        device_error(fault.to_string())
    }
}

pub(crate) fn device_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, [], message)
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn bind(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of `cuda.h`, and the library is never unloaded.
                let driver = unsafe {
                    Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }
                };
                library.into_raw();
                Ok(driver)
            }

            $(
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Outcome {
                    // SAFETY: the caller keeps the driver's contract for this function.
                    match unsafe { (self.$name)($($argument),*) } {
                        0 => Ok(()),
                        code => Err(Fault { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorString(code: c_int, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut u8, length: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxEnablePeerAccess(peer: Handle, flags: c_uint);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(address: *mut *mut u8, bytes: usize, flags: c_uint);
    cuMemFreeHost(address: *mut u8);
    cuMemHostRegister_v2(address: *mut u8, bytes: usize, flags: c_uint);
    cuMemHostUnregister(address: *mut u8);
    cuMemHostGetDevicePointer_v2(device: *mut u64, host: *mut u8, flags: c_uint);
    cuMemGetAddressRange_v2(base: *mut u64, bytes: *mut usize, address: u64);
    cuPointerGetAttributes(count: c_uint, names: *const c_int, values: *mut *mut c_void, address: u64);
    cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: Handle);
    cuMemcpy2DAsync_v2(copy: *const [u64; 16], stream: Handle);
    cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle);
    cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: u64);
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuStreamBatchMemOp_v2(stream: Handle, count: c_uint, operations: *const MemoryOp, flags: c_uint);
    cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: *mut c_int, id: *mut u64, graph: *mut Handle, nodes: *mut *const Handle,
        count: *mut usize
    );
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphAddEventRecordNode(node: *mut Handle, graph: Handle, after: *const Handle, count: usize, event: Handle);
    cuGraphAddDependencies(graph: Handle, from: *const Handle, to: *const Handle, count: usize);
    cuGraphRemoveDependencies(graph: Handle, from: *const Handle, to: *const Handle, count: usize);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuGraphDestroy(graph: Handle);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventDestroy_v2(event: Handle);
    cuModuleLoadData(module: *mut Handle, image: *const c_char);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: Handle);
    cuLaunchKernelEx(launch: *const Launch, function: Handle, arguments: *mut *const c_void, extra: usize);
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

fn open(flags: c_int) -> Result<&'static Driver> {
    if let Some(driver) = DRIVER.get() {
        return Ok(driver);
    }
    // SAFETY: the driver's initialisers are sound to run on any thread.
    let library =
        unsafe { Library::open(Some(LIBRARY), libc::RTLD_NOW | flags) }.map_err(|_| {
            device_error(format!(
                "no GPU can be used, as the NVIDIA driver ({LIBRARY}) is not installed"
            ))
        })?;
    let driver = Driver::bind(library).map_err(|error| {
        device_error(format!("the NVIDIA driver is older than CUDA 12.0 (version 525): {error}"))
    })?;
    Ok(DRIVER.get_or_init(|| driver))
}

impl Driver {
    /// Loads and starts the driver.
    pub fn start() -> Result<&'static Self> {
        let driver = open(0)?;
        // SAFETY: no pointers; it may be called any number of times.
        match unsafe { driver.cuInit(0) } {
            Ok(()) => Ok(driver),
            Err(fault) if fault.code == Fault::NO_DEVICE => Err(device_error(
                "no GPU can be used, as the NVIDIA driver sees none; check CUDA_VISIBLE_DEVICES",
            )),
            Err(fault) => Err(device_error(format!("no GPU can be used, as {fault}"))),
        }
    }

    /// The driver, if this process has loaded it. It may not have been started.
    #[inline]
    pub fn if_loaded() -> Option<&'static Self> {
        // A failed `dlopen` searches the file system, so ask again only after another library
        // has been loaded.
        static ASKED_AT: AtomicU64 = AtomicU64::new(0);
        DRIVER.get().or_else(|| {
            let loads = libraries_loaded();
            if ASKED_AT.load(Relaxed) == loads {
                return None;
            }
            let driver = open(libc::RTLD_NOLOAD).ok();
            if driver.is_none() {
                ASKED_AT.store(loads, Relaxed);
            }
            driver
        })
    }
}

fn libraries_loaded() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `out` is `count` below.
        unsafe { *out.cast::<u64>() = (*info).dlpi_adds };
        1
    }
    let mut count = 0_u64;
    // SAFETY: `first` writes one `u64`.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

//! The committed PTX, which the driver compiles for the GPU at hand.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::sync::Mutex;

use ringfence_core::Result;

use crate::driver::{Driver, Handle, Launch, LaunchAttribute, Outcome, device_error};
use crate::order::CallStream;
use crate::{Device, abi, lock};

pub(crate) const PTX: &str = concat!(include_str!("../kernels/kernels.ptx"), "\0");
/// The PTX's target: the first GPUs with acquire and release accesses.
const OLDEST_ARCHITECTURE: u32 = 70;
/// The first GPUs on which a kernel can start before its predecessor has ended.
const EARLY_START_ARCHITECTURE: u32 = 90;
/// The first driver whose graphs can capture that: CUDA 12.3.
const EARLY_START_IN_GRAPHS: u32 = 12030;

/// Where a kernel may start before its predecessor has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EarlyStart {
    Nowhere,
    OutsideGraphs,
    Anywhere,
}

/// A kernel whose argument is an `A`. If it takes a second, that is the start of the first.
pub(crate) struct Kernel<A> {
    driver: &'static Driver,
    function: Handle,
    pub threads: u32,
    early_start: EarlyStart,
    argument: PhantomData<fn(A)>,
}

pub(crate) struct Kernels {
    pub collective: Kernel<abi::Collective>,
    pub solo: Kernel<abi::Solo>,
    pub exchange: Kernel<abi::Exchange>,
    pub finite: Kernel<abi::Finite>,
    pub norm: Kernel<abi::Norm>,
    pub quantized: Kernel<abi::Quantized>,
    pub handoff: Kernel<abi::Handoff>,
}

impl Kernels {
    pub fn check_architecture(device: &Device) -> Result<()> {
        let architecture = device.architecture()?;
        if architecture >= OLDEST_ARCHITECTURE {
            return Ok(());
        }
        Err(device_error(format!(
            "GPU {} ({}, sm_{architecture}) is too old: ringfence needs \
             sm_{OLDEST_ARCHITECTURE} (Volta) or newer",
            device.ordinal(),
            device.name()?,
        )))
    }

    /// The bytes of each peer's data that one block of a one-shot carries at a time.
    #[inline]
    pub fn one_shot_turn(&self, ranks: usize) -> u64 {
        u64::from(self.collective.threads / ranks.next_power_of_two() as u32) * abi::VECTOR_BYTES
    }

    /// Loads a path's kernels now, since a later load would wait for streams that wait for peers.
    /// Leaving out the one that it never launches halves the driver's time to compile them.
    pub fn load(device: &Device, gated: bool) -> Result<&'static Self> {
        static LOADED: Mutex<BTreeMap<(usize, bool), &Kernels>> = Mutex::new(BTreeMap::new());
        let (mut loaded, key) = (lock(&LOADED), (device.ordinal(), gated));
        if let Some(kernels) = loaded.get(&key) {
            return Ok(kernels);
        }
        let early_start = match (device.architecture()?, crate::driver_version()?) {
            (..EARLY_START_ARCHITECTURE, _) => EarlyStart::Nowhere,
            (_, ..EARLY_START_IN_GRAPHS) => EarlyStart::OutsideGraphs,
            _ => EarlyStart::Anywhere,
        };
        let text = without_entry(if gated { "collective" } else { "solo" });
        let text = if early_start == EarlyStart::Nowhere { text } else { with_early_start(&text) };
        let (driver, _current, mut module) = (device.driver, device.enter()?, 0);
        // SAFETY: the text ends in a zero, and the module is never unloaded.
        unsafe { driver.cuModuleLoadData(&mut module, text.as_ptr().cast())? };
        let kernels = Self {
            collective: Kernel {
                early_start,
                ..Kernel::find(driver, module, (!gated).then_some(c"collective"))?
            },
            solo: Kernel::find(driver, module, gated.then_some(c"solo"))?,
            exchange: Kernel::find(driver, module, Some(c"exchange"))?,
            finite: Kernel::find(driver, module, Some(c"find_not_finite"))?,
            norm: Kernel { early_start, ..Kernel::find(driver, module, Some(c"normalize_rows"))? },
            quantized: Kernel::find(driver, module, Some(c"move_quantized"))?,
            handoff: Kernel::find(driver, module, Some(c"handoff"))?,
        };
        Ok(loaded.entry(key).or_insert(Box::leak(Box::new(kernels))))
    }
}

fn without_entry(name: &str) -> String {
    let (before, rest) = PTX.split_once(&format!(".visible .entry {name}(")).unwrap_or((PTX, ""));
    [before, rest.split_once("\n}\n").map_or("", |(_, after)| after)].concat()
}

/// Turns on what `machine.cuh` wrote as comments, since older GPUs lack the instructions.
fn with_early_start(text: &str) -> String {
    text.replacen(".target sm_70", ".target sm_90", 1).replace("//sm_90 ", "")
}

impl<A> Kernel<A> {
    /// Without a name, it is a kernel that the driver will refuse to launch.
    fn find(driver: &'static Driver, module: Handle, name: Option<&CStr>) -> Outcome<Self> {
        // A kernel's launch bound is the size of block that it was written for.
        const MAX_THREADS_PER_BLOCK: c_int = 0;
        let (mut function, mut threads) = (0, 0);
        if let Some(name) = name {
            // SAFETY: the module is loaded, and each call writes one value.
            unsafe {
                driver.cuModuleGetFunction(&mut function, module, name.as_ptr())?;
                driver.cuFuncGetAttribute(&mut threads, MAX_THREADS_PER_BLOCK, function)?;
            }
        }
        let (threads, argument) = (threads as u32, PhantomData);
        Ok(Self { driver, function, threads, early_start: EarlyStart::Nowhere, argument })
    }

    /// # Safety
    /// The kernel's context is current and the stream belongs to it. All memory that `argument`
    /// names stays valid until the kernel ends.
    #[inline]
    pub unsafe fn launch(&self, grid: [u32; 2], argument: &A, stream: CallStream) -> Outcome {
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe { self.start(grid, argument, stream, false) }
    }

    /// As `launch`, but if `early` and where it can, it starts before its predecessor has ended.
    #[inline]
    pub unsafe fn start(
        &self,
        [x, y]: [u32; 2],
        argument: &A,
        stream: CallStream,
        early: bool,
    ) -> Outcome {
        let mut arguments = [std::ptr::from_ref(argument).cast(); 2];
        let launch = Launch {
            grid: [x, y, 1],
            block: [self.threads, 1, 1],
            shared_bytes: 0,
            stream: stream.handle,
            attribute: &LaunchAttribute::STARTS_EARLY,
            attributes: match self.early_start {
                EarlyStart::Nowhere => false,
                EarlyStart::OutsideGraphs => early && !stream.is_captured(),
                EarlyStart::Anywhere => early,
            }
            .into(),
        };
        // SAFETY: the driver copies the argument, whose size a test holds against the PTX.
        unsafe { self.driver.cuLaunchKernelEx(&launch, self.function, arguments.as_mut_ptr(), 0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_starts_early_waits_for_its_predecessor() {
        let waits =
            |text: &str| text.lines().filter(|line| line.trim() == "griddepcontrol.wait;").count();
        let text = with_early_start(PTX);
        assert!(text.contains(".target sm_90"));
        let [collective, norm] = ["collective", "normalize_rows"]
            .map(|name| waits(&text) - waits(&with_early_start(&without_entry(name))));
        // The norm waits once for each kind of quad, and once where it has no rows.
        assert_eq!((waits(PTX), collective, norm), (0, 1, 5));
        assert_eq!(waits(&text), collective + norm);
    }

    #[test]
    fn cutting_out_one_kernel_leaves_the_others_whole() {
        for name in ["collective", "solo"] {
            let text = without_entry(name);
            assert_eq!(text.matches(".visible .entry").count(), 6);
            assert_eq!(text.matches('{').count(), text.matches('}').count());
            assert!(text.ends_with('\0') && !text.contains(&format!("{name}_param_0")));
        }
    }
}

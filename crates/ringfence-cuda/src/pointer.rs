//! What the driver knows about a caller's pointer.

use std::ffi::{c_int, c_void};

use crate::Device;
use crate::driver::{Driver, Outcome};

/// Whether `address` is device or managed memory. Never loads the driver.
#[inline]
pub fn is_device_pointer(address: usize) -> bool {
    device_of(address).is_some()
}

/// The GPU that holds `address`, if one does. Never loads the driver.
#[inline]
pub fn device_of(address: usize) -> Option<usize> {
    let allocation = Allocation::of(Driver::if_loaded()?, address as u64).ok()??;
    allocation.device
}

/// The allocation that a pointer lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allocation {
    /// Never used twice in a process, unlike the address.
    pub id: u64,
    pub base: u64,
    pub bytes: u64,
    /// `None` for pinned host memory.
    pub device: Option<usize>,
    pub managed: bool,
    /// Whether another process can map it.
    pub exportable: bool,
}

impl Allocation {
    /// `None` where no GPU can use the address.
    #[inline]
    pub fn of(driver: &Driver, address: u64) -> Outcome<Option<Self>> {
        // Memory type, buffer id, is managed, ordinal, can be exported, range start, range size.
        const NAMES: [c_int; 7] = [2, 7, 8, 9, 10, 11, 12];
        const HOST: u64 = 1;
        let mut values = [0_u64; NAMES.len()];
        let mut places = values.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
        // SAFETY: no attribute is longer than eight bytes. Shorter ones fill the low bytes.
        unsafe {
            let count = NAMES.len() as u32;
            driver.cuPointerGetAttributes(count, NAMES.as_ptr(), places.as_mut_ptr(), address)?;
        }
        let [memory, id, managed, ordinal, exportable, base, bytes] = values;
        let device = (memory != HOST || managed != 0).then_some(ordinal as u32 as usize);
        Ok((memory != 0).then_some(Self {
            id,
            base,
            bytes,
            device,
            managed: managed != 0,
            exportable: exportable != 0 && managed == 0 && device.is_some(),
        }))
    }
}

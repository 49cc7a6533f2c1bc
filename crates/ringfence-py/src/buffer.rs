//! Gives a call contiguous memory for an array of any layout.

use std::ptr;

use crate::dlpack::{Array, Axis};

/// An array, and a packed copy of it where its own memory will not do.
pub(crate) struct Buffer {
    array: Array,
    packed: Option<Vec<u64>>,
    written: bool,
}

impl Buffer {
    /// Uses the array's own memory.
    pub(crate) fn direct(array: Array) -> Self {
        Self { array, packed: None, written: false }
    }

    /// Copies an array that is in host memory. `None` if there is no room for the copy.
    pub(crate) fn packed(array: Array, written: bool) -> Option<Self> {
        let words = array.count.checked_mul(array.element.size())?.div_ceil(size_of::<u64>());
        let mut packed = Vec::new();
        packed.try_reserve_exact(words).ok()?;
        packed.resize(words, 0);
        let mut buffer = Self { array, packed: Some(packed), written };
        buffer.transfer::<true>();
        Some(buffer)
    }

    pub(crate) fn address(&mut self) -> usize {
        let packed = self.packed.as_mut();
        packed.map_or(self.array.address, |packed| packed.as_mut_ptr().expose_provenance())
    }

    /// Brings a finished call's result into the array.
    pub(crate) fn write_back(&mut self) {
        if self.written {
            self.transfer::<false>();
        }
    }

    fn transfer<const PACK: bool>(&mut self) {
        let Self { array, packed: Some(packed), .. } = self else { return };
        let start = ptr::with_exposed_provenance_mut(array.address);
        let size = array.element.size();
        let whole = [Axis { length: array.count, stride: size as isize }];
        let axes = if array.axes.is_empty() { &whole[..] } else { &array.axes };
        // SAFETY: `axes` span the array, which is alive and in host memory, and `packed` has room
        // for all its elements. Only an array that may be written is unpacked.
        unsafe { walk::<PACK>(axes, size, start, &mut packed.as_mut_ptr().cast()) }
    }
}

/// Copies the elements that `axes` reach from `strided` to `packed` or back, advancing `packed`.
unsafe fn walk<const PACK: bool>(
    axes: &[Axis],
    size: usize,
    strided: *mut u8,
    packed: &mut *mut u8,
) {
    let [axis, inner @ ..] = axes else { return };
    let at = |index: usize| strided.wrapping_offset(index as isize * axis.stride);
    if !inner.is_empty() {
        // SAFETY: each index of this axis starts an array with the inner axes.
        return (0..axis.length).for_each(|i| unsafe { walk::<PACK>(inner, size, at(i), packed) });
    }
    let mut copy = |strided: *mut u8, bytes: usize| {
        let (from, to) = if PACK { (strided, *packed) } else { (*packed, strided) };
        // SAFETY: the caller vouches for both sides, which are separate allocations.
        unsafe { ptr::copy_nonoverlapping(from, to, bytes) };
        *packed = packed.wrapping_add(bytes);
    };
    // A constant size compiles to one load and one store.
    match size {
        _ if axis.stride == size as isize => copy(strided, axis.length * size),
        2 => (0..axis.length).for_each(|i| copy(at(i), 2)),
        4 => (0..axis.length).for_each(|i| copy(at(i), 4)),
        8 => (0..axis.length).for_each(|i| copy(at(i), 8)),
        _ => (0..axis.length).for_each(|i| copy(at(i), size)),
    }
}

//! The loops, written once over fixed-size blocks that the compiler vectorises for each ISA.

use crate::Factor;
use crate::element::{Element, Number, Operator, convert};

/// Sources, destinations, length in bytes, and the divisor of an average.
pub type Kernel = unsafe fn(&[*const u8], &[*mut u8], usize, u32);

/// Folds `N` elements at byte offset `at`. All sources are read before any destination is
/// written, which is what lets a destination be one of the sources.
#[inline(always)]
unsafe fn fold_block<T: Element, O: Operator<T::Wide>, const N: usize>(
    first: *const u8,
    rest: &[*const u8],
    destinations: &[*mut u8],
    at: usize,
    divisor: u32,
) {
    // SAFETY: the caller promises `N` elements at `at` in every operand.
    unsafe {
        let mut total = T::widen_block(first.add(at).cast::<[T; N]>().read_unaligned());
        for source in rest {
            let next = T::widen_block(source.add(at).cast::<[T; N]>().read_unaligned());
            for lane in 0..N {
                total[lane] = O::apply(total[lane], next[lane]);
            }
        }
        if O::DIVIDES {
            total = convert(total, |value| value.divide(divisor));
        }
        let result = T::narrow_block(total);
        for destination in destinations {
            destination.add(at).cast::<[T; N]>().write_unaligned(result);
        }
    }
}

/// # Safety
/// As for [`crate::Reducer::fold`].
#[inline(always)]
pub unsafe fn fold<T: Element, O: Operator<T::Wide>, const BLOCK: usize>(
    sources: &[*const u8],
    destinations: &[*mut u8],
    bytes: usize,
    divisor: u32,
) {
    let Some((&first, rest)) = sources.split_first() else { return };
    let (size, mut at) = (size_of::<T>(), 0);
    // SAFETY: each loop runs only while its block fits in the `bytes` that the caller promises.
    unsafe {
        while bytes - at >= BLOCK * size {
            fold_block::<T, O, BLOCK>(first, rest, destinations, at, divisor);
            at += BLOCK * size;
        }
        while bytes - at >= 8 * size {
            fold_block::<T, O, 8>(first, rest, destinations, at, divisor);
            at += 8 * size;
        }
        while bytes - at >= size {
            fold_block::<T, O, 1>(first, rest, destinations, at, divisor);
            at += size;
        }
    }
}

/// # Safety
/// As for [`crate::scale`].
#[inline(never)]
pub unsafe fn scale<T: Element>(from: *const u8, to: *mut u8, bytes: usize, factor: Factor) {
    let (from, to, factor) = (from.cast::<T>(), to.cast::<T>(), T::Wide::from_factor(factor));
    for index in 0..bytes / size_of::<T>() {
        // SAFETY: the caller promises `bytes` at both pointers.
        unsafe {
            let product = from.add(index).read_unaligned().widen().multiply(factor);
            to.add(index).write_unaligned(T::narrow(product));
        }
    }
}

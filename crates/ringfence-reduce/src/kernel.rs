//! The loops, written once over fixed-size blocks that the compiler vectorises for each ISA.

use crate::Factor;
use crate::element::{Element, Number, Operator, Scalar};

/// Sources, destinations, length in bytes, and the divisor of an average.
pub type Kernel = unsafe fn(&[*const u8], &[*mut u8], usize, u32);

/// Folds as many blocks of `N` elements as fit between the byte offsets `at` and `end`, and returns
/// where it stopped. A block's sources are all read before it is written, which is what lets a
/// destination be one of the sources.
#[inline(always)]
unsafe fn fold_blocks<T: Element, O: Operator<T::Wide>, const N: usize>(
    first: *const u8,
    rest: &[*const u8],
    destinations: &[*mut u8],
    mut at: usize,
    end: usize,
    divisor: u32,
) -> usize {
    for _ in 0..(end - at) / size_of::<[T; N]>() {
        let mut total = [T::Wide::default(); N];
        // SAFETY: the caller promises `end` bytes in every operand, and this block is within them.
        unsafe {
            // Lane by lane through pointers: whole arrays, moved by value, end up on the stack.
            let load = |from: *const u8, lane| from.add(at).cast::<T>().add(lane).read_unaligned();
            for (lane, total) in total.iter_mut().enumerate() {
                *total = load(first, lane).widen();
            }
            for &source in rest {
                for (lane, total) in total.iter_mut().enumerate() {
                    *total = O::apply(*total, load(source, lane).widen());
                }
            }
            if O::DIVIDES {
                for total in &mut total {
                    *total = total.divide(divisor);
                }
            }
            for destination in destinations {
                for (lane, total) in total.iter().enumerate() {
                    destination.add(at).cast::<T>().add(lane).write_unaligned(T::narrow(*total));
                }
            }
        }
        at += size_of::<[T; N]>();
    }
    at
}

/// Folds `BLOCK`s of `V`, which is `T` or a vector of it, and then what is left.
///
/// # Safety
/// As for [`crate::Reducer::fold`].
#[inline(always)]
pub unsafe fn fold<
    T: Element,
    V: Element,
    O: Operator<T::Wide> + Operator<V::Wide>,
    const BLOCK: usize,
>(
    sources: &[*const u8],
    destinations: &[*mut u8],
    bytes: usize,
    divisor: u32,
) {
    let Some((&first, rest)) = sources.split_first() else { return };
    // SAFETY: the caller promises `bytes` in every operand.
    unsafe {
        // With the commonest shapes spelt out, their pointers stay in registers.
        let common = <O as Operator<T::Wide>>::COMMON;
        let at = match (rest, destinations) {
            // A few numbers, such as a loss, are not worth setting the other loops up for.
            (&[second], &[only]) if common && bytes < 8 * size_of::<T>() => {
                fold_blocks::<T, O, 1>(first, &[second], &[only], 0, bytes, divisor);
                return;
            }
            (&[second], &[only]) if common => {
                fold_blocks::<V, O, BLOCK>(first, &[second], &[only], 0, bytes, divisor)
            }
            (&[second], &[one, other]) if common => {
                fold_blocks::<V, O, BLOCK>(first, &[second], &[one, other], 0, bytes, divisor)
            }
            _ => fold_blocks::<V, O, BLOCK>(first, rest, destinations, 0, bytes, divisor),
        };
        let at = fold_blocks::<T, O, 8>(first, rest, destinations, at, bytes, divisor);
        fold_blocks::<T, O, 1>(first, rest, destinations, at, bytes, divisor);
    }
}

/// # Safety
/// As for [`crate::scale`].
#[inline(never)]
pub unsafe fn scale<T: Element<Wide: Scalar>>(
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    factor: Factor,
) {
    let (from, to, factor) = (from.cast::<T>(), to.cast::<T>(), T::Wide::from_factor(factor));
    for index in 0..bytes / size_of::<T>() {
        // SAFETY: the caller promises `bytes` at both pointers.
        unsafe {
            let product = from.add(index).read_unaligned().widen().multiply(factor);
            to.add(index).write_unaligned(T::narrow(product));
        }
    }
}

//! Folds for the tree over hosts, whose partial sums stay in the type that they accumulate in.

use crate::element::Element;
use crate::float_mode::with_default_mode;
use crate::narrow::{Bf16, F8E4M3, F8E5M2, F16};
use crate::{DataType, Isa, ReduceOp, Reducer};

/// Elements converted at a time: two blocks of them stay in the first-level cache.
const BLOCK: usize = 2048;

/// How many times longer the type that `dtype` accumulates in is.
pub fn widening(dtype: DataType) -> usize {
    if dtype.is_float() { size_of::<f32>().div_ceil(dtype.size()) } else { 1 }
}

/// Elements of a narrow float type, or `f32` if it `is_wide`.
#[derive(Clone, Copy)]
pub struct Operand<Pointer> {
    pub at: Pointer,
    pub is_wide: bool,
}

/// Folds `count` elements of two terms in `f32`, and rounds only if `result` is not wide. It does
/// nothing for a type whose [`widening`] is 1, or an operator that floats lack.
///
/// # Safety
/// Every operand is valid for `count` of its elements, at any alignment. `result` is disjoint from
/// each term, or is the same operand.
pub unsafe fn fold_widened(
    dtype: DataType,
    op: ReduceOp,
    terms: [Operand<*const u8>; 2],
    result: Operand<*mut u8>,
    count: usize,
    divisor: u32,
) {
    static ISA: std::sync::LazyLock<Isa> = std::sync::LazyLock::new(Isa::best);
    let fold = match dtype {
        DataType::F16 => fold::<F16>,
        DataType::Bf16 => fold::<Bf16>,
        DataType::F8E4M3 => fold::<F8E4M3>,
        DataType::F8E5M2 => fold::<F8E5M2>,
        _ => return,
    };
    if let Some(reducer) = Reducer::with_isa(*ISA, DataType::F32, op) {
        // SAFETY: the caller's promises are passed on unchanged.
        with_default_mode(|| unsafe { fold(reducer, terms, result, count, divisor) });
    }
}

#[inline(never)]
unsafe fn fold<T: Element<Wide = f32>>(
    reducer: Reducer,
    terms: [Operand<*const u8>; 2],
    result: Operand<*mut u8>,
    count: usize,
    divisor: u32,
) {
    let mut blocks = [[0.0_f32; BLOCK]; 2];
    for first in (0..count).step_by(BLOCK) {
        let length = BLOCK.min(count - first);
        // SAFETY: `first + length` elements are within the `count` that the caller promises.
        unsafe {
            let sources = [0, 1].map(|side| {
                let Operand { at, is_wide } = terms[side];
                if is_wide {
                    return at.add(first * size_of::<f32>());
                }
                for (index, wide) in blocks[side][..length].iter_mut().enumerate() {
                    *wide = at.cast::<T>().add(first + index).read_unaligned().widen();
                }
                blocks[side].as_ptr().cast()
            });
            let mut sums = [0.0_f32; BLOCK];
            let to = match result.is_wide {
                true => result.at.add(first * size_of::<f32>()),
                false => sums.as_mut_ptr().cast(),
            };
            reducer.fold(&sources, &[to], length * size_of::<f32>(), divisor);
            if !result.is_wide {
                for (index, &sum) in sums[..length].iter().enumerate() {
                    result.at.cast::<T>().add(first + index).write_unaligned(T::narrow(sum));
                }
            }
        }
    }
}

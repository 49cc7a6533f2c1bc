//! The arithmetic of the variants of all-reduce, on a request's addresses.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;
use std::sync::LazyLock;

use ringfence_core::{Norm, Request, Span};
use ringfence_reduce::{Chunk, Isa, QuantizedMove, add_and_normalize};
use smallvec::SmallVec;

static ISA: LazyLock<Isa> = LazyLock::new(Isa::best);

/// Runs the epilogue of an all-reduce that has ended.
///
/// # Safety
/// The request and `norm` were validated together, and lend their buffers.
pub unsafe fn normalize(request: &Request, norm: &Norm) {
    let bytes = |span: Span| span.count * request.dtype.size();
    if norm.residual.count == 0 {
        return;
    }
    // SAFETY: the caller lends them, and validation found them disjoint and not null.
    let (rows, weight) = unsafe {
        let writable = |span: Span| {
            slice::from_raw_parts_mut(with_exposed_provenance_mut(span.address), bytes(span))
        };
        let weight =
            slice::from_raw_parts(with_exposed_provenance(norm.weight.address), bytes(norm.weight));
        ([request.output.first(), norm.residual].map(writable), weight)
    };
    add_and_normalize(*ISA, request.dtype, rows, weight, norm.epsilon);
}

/// Carries out a move of a quantised all-reduce, on chunks that stand for `bytes` of its buffers.
///
/// # Safety
/// As for [`QuantizedMove::run`]. The move is the only one that reads its chunk of the input, as in
/// every two-shot plan.
#[inline(never)]
pub(crate) unsafe fn move_quantized(
    request: &Request,
    sources: impl Iterator<Item = Chunk>,
    destinations: impl Iterator<Item = Chunk>,
    bytes: usize,
) {
    let (sources, destinations) =
        (&SmallVec::<[_; 16]>::from_iter(sources), &SmallVec::<[_; 2]>::from_iter(destinations));
    let (count, keeps_errors) = (bytes / request.dtype.size(), request.keeps_errors());
    // SAFETY: the caller's promises are passed on unchanged.
    unsafe {
        QuantizedMove { sources, destinations, count, keeps_errors }.run(*ISA, request.dtype)
    };
}

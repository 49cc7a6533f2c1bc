//! The epilogue of `all_reduce_rms_norm`: one kernel on this rank's own memory, after the sum.

use ringfence_core::{Norm, Request, Result, Span};

use super::Launcher;
use super::spinning::starts_early;
use crate::abi::{self, Arithmetic};
use crate::buffers::{self, Piece};
use crate::order::CallStream;
use crate::resources::Path;

/// Past this many blocks on each multiprocessor, a block takes several rows.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

impl Launcher {
    /// # Safety
    /// As for [`crate::GpuBackend::enqueue`], with the norm's buffers too.
    pub unsafe fn enqueue_with_norm(
        &mut self,
        (request, norm): (&Request, &Norm),
        stream: usize,
        enqueue_sum: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let device = self.gpu.device;
        let _current = device.enter()?;
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { CallStream::of(device.driver, stream)? };
        let _relaxed = stream.is_captured().then(|| device.relax_capture()).transpose()?;
        // Before the sum, so that no peer finishes a call that fails here.
        let checked = |name, span: Span| {
            let piece = Piece::of(span, request.dtype);
            buffers::check(name, piece, &device).map(|_| piece.address)
        };
        let argument = abi::Norm {
            sums: request.output.first().address as u64,
            residual: checked("residual", norm.residual)?,
            weight: checked("weight", norm.weight)?,
            rows: (norm.residual.count / norm.weight.count) as u64,
            length: norm.weight.count as u32,
            epsilon: norm.epsilon,
            family: Arithmetic::of(request, 1, false).family,
            unused: 0,
        };
        enqueue_sum(self)?;
        let most = BLOCKS_PER_MULTIPROCESSOR * self.gpu.layout.multiprocessors;
        let blocks = argument.rows.clamp(1, most.into()) as u32;
        // Only behind a kernel of ours, which is known to leave the residual alone.
        let early = self.gpu.path != Path::Gated
            && self.topology.network.is_none()
            && starts_early(&self.gpu, Piece::of(norm.residual, request.dtype).bytes);
        // SAFETY: the buffers were checked, and the caller keeps them for the stream.
        Ok(unsafe { self.gpu.kernels.norm.start([blocks, 1], &argument, stream, early) }?)
    }
}

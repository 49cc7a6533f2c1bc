//! `all_reduce_quantized` within a host.
//!
//! Each rank sums one share of a slice and hands it out, as in the CPU's two-shot plan. The shares
//! travel in the 8-bit format, as the bytes of an all-to-all and an all-gather. Kernels on each
//! rank's own memory convert and sum them.

use ringfence_core::{
    Blocks, CallKind, DataType, QUANTIZED_GROUP, Request, Result, Selection, Span, quantized_bytes,
};

use super::{Context, Launcher};
use crate::abi::{self, Arithmetic, MAX_RANKS};
use crate::buffers::Buffers;
use crate::order::{COLLECTIVES, CallStream};

/// In the 8-bit format, this many values take just under 8 MiB.
const SLICE_VALUES: usize = 7_800_000;
/// So that each share starts at a whole vector in both formats.
const SHARE_UNIT: usize = 4 * QUANTIZED_GROUP;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 6;

/// For each unsafe method, the call's buffers stay valid until its stream has passed it.
impl Launcher {
    pub(super) unsafe fn run_quantized(
        &mut self,
        request: &Request,
        selection: &Selection,
        context: Context<'_>,
    ) -> Result<()> {
        let (rank, ranks, stream) = (self.gpu.rank(), self.gpu.ranks(), context.stream);
        Buffers::check(request, rank, ranks, &self.gpu.device)?;
        let [input, output] = [request.input.first(), request.output.first()];
        let slice = SLICE_VALUES / SHARE_UNIT * SHARE_UNIT;
        // Even an empty call is compared.
        for first in (0..input.count.max(1)).step_by(slice) {
            let count = slice.min(input.count - first);
            let share = count.div_ceil(ranks).next_multiple_of(SHARE_UNIT);
            let share_bytes = quantized_bytes(share);
            let [sent, received] = self.workspace(ranks * share_bytes)?;
            let element = |of: Span, index| of.address + (first + index) * request.dtype.size();
            let shares = |address, first, count| {
                Blocks::Whole(Span {
                    address: address + first * share_bytes,
                    count: count * share_bytes,
                })
            };
            let [start, end] = [rank, rank + 1].map(|index| count.min(index * share));
            let (all, own) = (shares(sent, 0, ranks), shares(sent, rank, 1));
            let mut terms = Vec::from_iter((0..ranks).map(|peer| received + peer * share_bytes));
            terms[rank] = element(input, start);
            terms.push(own.first().address);

            let scatter = Request::new(
                CallKind::AllToAll,
                DataType::U8,
                all.clone(),
                shares(received, 0, ranks),
            );
            let gather = Request::new(CallKind::AllGather, DataType::U8, own, all);
            // SAFETY: the promise on this block. The workspace holds a share for each rank, twice.
            unsafe {
                for (from, to) in [(0, start), (end, count)] {
                    let operands = [element(input, from), sent + quantized_bytes(from)];
                    self.move_quantized(request, (&operands, 0), to - from, stream)?;
                }
                self.run_step_on_host(&scatter, &selection.call, context)?;
                self.move_quantized(request, (&terms, rank), end - start, stream)?;
                self.run_step_on_host(&gather, &selection.call, context)?;
                self.move_quantized(request, (&[sent, element(output, 0)], 1), count, stream)?;
            }
        }
        Ok(())
    }

    /// The last operand is the destination. Only the one at index `exact` holds elements.
    unsafe fn move_quantized(
        &mut self,
        request: &Request,
        (operands, exact): (&[usize], usize),
        count: usize,
        stream: CallStream,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let (kernel, sources) = (&self.gpu.kernels.quantized, operands.len() - 1);
        let mut launch = abi::Quantized {
            finished: self.order.counter(COLLECTIVES, stream),
            count: count as u64,
            sources: sources as u32,
            exact: exact as u32,
            keeps_errors: (exact < sources && request.keeps_errors()).into(),
            family: Arithmetic::of(request, 1, false).family,
            operands: [0; MAX_RANKS + 1],
        };
        launch.operands.iter_mut().zip(operands).for_each(|(to, &from)| *to = from as u64);
        let most = BLOCKS_PER_MULTIPROCESSOR * self.gpu.layout.multiprocessors;
        let warps = count.div_ceil(QUANTIZED_GROUP) as u32;
        let blocks = warps.div_ceil(kernel.threads / 32).min(most);
        // SAFETY: the promise on this block.
        unsafe { kernel.launch([blocks, 1], &launch, stream)? };
        self.order.add(COLLECTIVES, stream, blocks);
        Ok(())
    }
}

//! The safe calls on slices.

use std::fmt;
use std::marker::PhantomData;

use crate::raw::{Blocks, CallKind, Receipt, Request, Span, Work};
use crate::{Communicator, DataType, Element, ReduceOp, Result};

fn reading<T>(buffer: &[T]) -> Span {
    Span::new(buffer.as_ptr(), buffer.len())
}

fn writing<T>(buffer: &mut [T]) -> Span {
    Span::new(buffer.as_mut_ptr(), buffer.len())
}

/// A request that borrows its buffers for as long as it lives.
struct Borrowed<'a>(Request, PhantomData<&'a mut ()>);

impl<'a> Borrowed<'a> {
    #[inline]
    fn new<T: Element>(kind: CallKind, input: &'a [T], output: &'a mut [T]) -> Self {
        let (input, output) = (Blocks::Whole(reading(input)), Blocks::Whole(writing(output)));
        Self(Request::new(kind, T::DATA_TYPE, input, output), PhantomData)
    }

    #[inline]
    fn in_place<T: Element>(kind: CallKind, data: &'a mut [T]) -> Self {
        let data = writing(data);
        Self(
            Request::new(kind, T::DATA_TYPE, Blocks::Whole(data), Blocks::Whole(data)),
            PhantomData,
        )
    }

    #[inline]
    fn op(self, op: ReduceOp) -> Self {
        Self(Request { op, ..self.0 }, PhantomData)
    }

    #[inline]
    fn peer(self, peer: Option<usize>, tag: u64) -> Self {
        Self(Request { peer, tag, ..self.0 }, PhantomData)
    }

    #[inline]
    fn run(self, on: &Communicator) -> Result<Receipt> {
        // SAFETY: the buffers are borrowed, the output mutably, until the call has ended.
        unsafe { on.call(&self.0) }
    }
}

/// Reductions fold in rank order, so they give the same bits on every rank and at every size.
impl Communicator {
    /// Replaces `data` on every rank with the reduction of all ranks' data.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: ReduceOp) -> Result<()> {
        Borrowed::in_place(CallKind::AllReduce, data).op(op).run(self).map(drop)
    }

    /// As [`all_reduce`](Self::all_reduce), leaving `input` as it is.
    pub fn all_reduce_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        Borrowed::new(CallKind::AllReduce, input, output).op(op).run(self).map(drop)
    }

    /// Starts an [`all_reduce`](Self::all_reduce), which goes on while the caller does other work.
    pub fn start_all_reduce<T: Element>(
        &self,
        mut data: Vec<T>,
        op: ReduceOp,
    ) -> Result<Pending<T>> {
        let request = Borrowed::in_place(CallKind::AllReduce, &mut data).op(op).0;
        // SAFETY: `Pending` owns the elements, and frees or returns them only after the outcome.
        let work = unsafe { self.start(request) }?;
        Ok(Pending { work, data })
    }

    /// Replaces `data` on `root` with the reduction of all ranks' data.
    pub fn reduce<T: Element>(&self, data: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        Borrowed::in_place(CallKind::Reduce, data).op(op).peer(Some(root), 0).run(self).map(drop)
    }

    /// Replaces `data` on every rank with that of `root`.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        Borrowed::in_place(CallKind::Broadcast, data).peer(Some(root), 0).run(self).map(drop)
    }

    /// Fills `output` with every rank's `input`, in rank order.
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        Borrowed::new(CallKind::AllGather, input, output).run(self).map(drop)
    }

    /// Reduces the ranks' inputs, and gives rank `r` block `r` of the result.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        Borrowed::new(CallKind::ReduceScatter, input, output).op(op).run(self).map(drop)
    }

    /// Fills `output` on `root` with every rank's `input`. Other ranks' `output` may be empty.
    pub fn gather<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        Borrowed::new(CallKind::Gather, input, output).peer(Some(root), 0).run(self).map(drop)
    }

    /// Gives rank `r` block `r` of `input` on `root`. Other ranks' `input` may be empty.
    pub fn scatter<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        Borrowed::new(CallKind::Scatter, input, output).peer(Some(root), 0).run(self).map(drop)
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    pub fn all_to_all<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        Borrowed::new(CallKind::AllToAll, input, output).run(self).map(drop)
    }

    /// As [`all_to_all`](Self::all_to_all), with blocks of any lengths on which each pair agrees.
    pub fn all_to_all_v<T: Element>(
        &self,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
    ) -> Result<()> {
        let inputs = Blocks::Listed(inputs.iter().map(|block| reading(block)).collect());
        let outputs = Blocks::Listed(outputs.iter_mut().map(|block| writing(block)).collect());
        Borrowed(Request::new(CallKind::AllToAllV, T::DATA_TYPE, inputs, outputs), PhantomData)
            .run(self)
            .map(drop)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        let request = Request::new(CallKind::Barrier, DataType::U8, Blocks::None, Blocks::None);
        Borrowed(request, PhantomData).run(self).map(drop)
    }

    /// Sends `data` to rank `to`. Returning means only that `data` is free; a long message waits
    /// for its receiver. Messages with one tag arrive in order.
    pub fn send<T: Element>(&self, data: &[T], to: usize, tag: u64) -> Result<()> {
        Borrowed::new(CallKind::Send, data, &mut []).peer(Some(to), tag).run(self).map(drop)
    }

    /// Fills `data` with the next message that has this tag, from rank `from` or from any. The
    /// message must be exactly that long. Returns its sender.
    pub fn receive<T: Element>(
        &self,
        data: &mut [T],
        from: Option<usize>,
        tag: u64,
    ) -> Result<usize> {
        let receipt = Borrowed::new(CallKind::Receive, &[], data).peer(from, tag).run(self)?;
        Ok(receipt.source.unwrap_or(self.rank()))
    }
}

/// A call in flight, which holds its buffer. Dropping it lets the call finish unobserved.
#[must_use = "the result is in the buffer that `wait` returns"]
pub struct Pending<T: Element> {
    work: Work,
    data: Vec<T>,
}

impl<T: Element> Pending<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.work.outcome().is_some()
    }

    /// Waits for the call to end, and returns its buffer.
    pub fn wait(mut self) -> Result<Vec<T>> {
        self.work.wait(None)?;
        Ok(std::mem::take(&mut self.data))
    }
}

impl<T: Element> Drop for Pending<T> {
    fn drop(&mut self) {
        let data = std::mem::take(&mut self.data);
        self.work.on_done(move || drop(data));
    }
}

impl<T: Element> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("len", &self.data.len()).finish_non_exhaustive()
    }
}

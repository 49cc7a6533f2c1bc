//! Collectives of a communicator that uses the network.
//!
//! The steps of [`GpuHierarchy`] go on the caller's stream in the pipeline's order. Those within the
//! host are kernels. A step between hosts becomes a copy to a slot of pinned memory and a post to the
//! proxy, and later a wait and a copy back. Other slices' kernels run in between.

use std::time::Instant;

use ringfence_core::hierarchy::{GpuHierarchy, Phases, Pipeline, SLICES_IN_FLIGHT, Step};
use ringfence_core::select::BuiltIn;
use ringfence_core::topology::Subgroup;
use ringfence_core::{
    Blocks, CallKind, Error, ErrorKind, Premultiply, Request, Result, Selection, Span,
};
use smallvec::SmallVec;

use super::handoff::Handoff;
use super::{Context, Launcher};
use crate::abi::HandoffStep;
use crate::deadline::back_off;
use crate::monitor::VERDICT_TIME;
use crate::order::COLLECTIVES;
use crate::proxy::COMPARISON_SLOT;

type Copies = SmallVec<[HandoffStep; 2]>;

/// For each unsafe method, the call's buffers stay valid until its stream has passed it.
impl Launcher {
    pub(super) unsafe fn run_across_hosts(
        &mut self,
        request: &Request,
        selection: &Selection,
        context: Context<'_>,
    ) -> Result<()> {
        let topology = self.topology.clone();
        let (hierarchy, selection) = GpuHierarchy::new(&topology, request, selection)?;
        let handoff = &mut Handoff::new(context.stream);
        let part = |built_in| Some(Selection { built_in, ..selection.clone() });
        // SAFETY: the promise on this block. A hierarchy names only those buffers and its space.
        unsafe {
            if hierarchy.is_one_step() {
                // A vote of its own need not wait for the data.
                let parts = match selection.needs_vote() && request.kind != CallKind::Barrier {
                    true => [BuiltIn::Barrier, BuiltIn::Step(Subgroup::World)].map(part),
                    false => [None, Some(selection)],
                };
                let uploads =
                    self.hand_over(handoff, 0, (Subgroup::World, request), parts, context)?;
                self.take_back(handoff, 0, uploads)?;
                return handoff.flush(&self.gpu, &mut self.order);
            }
            // The proxies compare the whole call before any step of theirs, since two calls that differ
            // may have like steps. The host's own first steps run meanwhile.
            let proxy = self.proxy()?;
            let ticket =
                proxy.ticket(request.clone(), [part(BuiltIn::Barrier), None], context.stream)?;
            let compared = proxy.flags(COLLECTIVES, COMPARISON_SLOT);
            handoff.post(compared, ticket);

            let mut pipeline = Pipeline::new(hierarchy.slices());
            let space: [_; SLICES_IN_FLIGHT] = self.workspace(hierarchy.space_bytes())?;
            let mut slices: [(Phases, Option<Copies>); SLICES_IN_FLIGHT] = Default::default();
            while let Some((phase, index)) =
                (0..3).rev().find_map(|phase| Some((phase, pipeline.due(phase)?)))
            {
                let slot = index % SLICES_IN_FLIGHT;
                let (phases, uploads) = &mut slices[slot];
                if phase == 0 {
                    hierarchy.phases(&topology, request, index, space[slot], phases);
                }
                if (phase, index) == (2, 0) {
                    handoff.wait(compared);
                }
                if let Some(uploads) = uploads.take() {
                    self.take_back(handoff, slot, uploads)?;
                }
                for steps in phases[phase].chunk_by(|a, b| as_copy(a).and(as_copy(b)).is_some()) {
                    match steps[0] {
                        Step::Copy { .. } => handoff.copy(steps.iter().filter_map(as_copy)),
                        Step::Zero { bytes: 0, .. } => {}
                        Step::Zero { at, bytes } => {
                            handoff.flush(&self.gpu, &mut self.order)?;
                            self.gpu.device.driver.cuMemsetD8Async(
                                at as u64,
                                0,
                                bytes,
                                context.stream.handle,
                            )?;
                        }
                        Step::Run(Subgroup::Host, ref step) => {
                            handoff.flush(&self.gpu, &mut self.order)?;
                            self.run_step_on_host(step, &selection.call, context)
                                .inspect_err(|error| self.await_verdict(error))?;
                        }
                        Step::Run(subgroup, ref step) => {
                            let parts = [None, part(BuiltIn::Step(subgroup))];
                            let copies =
                                self.hand_over(handoff, slot, (subgroup, step), parts, context);
                            *uploads = Some(copies?);
                        }
                    }
                }
                pipeline.finish(phase);
            }
            handoff.flush(&self.gpu, &mut self.order)
        }
    }

    /// Holds a mismatch back for a while, so that the proxies' verdict on all ranks comes first.
    fn await_verdict(&self, error: &Error) {
        let began = Instant::now();
        while error.kind() == ErrorKind::Mismatch
            && self.gpu.control.peers.failure().is_none()
            && began.elapsed() < VERDICT_TIME
        {
            back_off(began);
        }
    }

    /// Has the proxy run `request` on a copy in `slot`. Returns the copies that fetch the result.
    unsafe fn hand_over(
        &mut self,
        handoff: &mut Handoff,
        slot: usize,
        (subgroup, request): (Subgroup, &Request),
        parts: [Option<Selection>; 2],
        context: Context<'_>,
    ) -> Result<Copies> {
        let member = subgroup.size_and_index(&self.topology).1;
        let proxy = self.proxy()?;
        let (pinned, downloads, uploads) = pin(request, member, proxy.collective_slot(slot)?);
        handoff.copy(downloads);
        // SAFETY: the hierarchy cuts steps to fit a slot.
        let ticket = unsafe { proxy.ticket(pinned, parts, context.stream)? };
        handoff.post(proxy.flags(COLLECTIVES, slot), ticket);
        Ok(uploads)
    }

    fn take_back(&mut self, handoff: &mut Handoff, slot: usize, uploads: Copies) -> Result<()> {
        handoff.wait(self.proxy()?.flags(COLLECTIVES, slot));
        handoff.copy(uploads);
        Ok(())
    }
}

fn as_copy(step: &Step) -> Option<HandoffStep> {
    let &Step::Copy { from, to, bytes } = step else { return None };
    Some(HandoffStep { from: from as u64, to: to as u64, bytes: bytes as u64 })
}

/// The same request of `member` on pinned memory from `next` on, and the copies there and back.
fn pin(request: &Request, member: usize, mut next: usize) -> (Request, Copies, Copies) {
    let (size, mut downloads, mut uploads) = (request.dtype.size(), Copies::new(), Copies::new());
    let mut place = |span: &Span| {
        let address = next;
        next += (span.count * size).next_multiple_of(64);
        Span { address, ..*span }
    };
    let mut place_all = |blocks: &Blocks, is_used: bool| match blocks {
        Blocks::Whole(span) if is_used => Blocks::Whole(place(span)),
        Blocks::Listed(spans) if is_used => Blocks::Listed(spans.iter().map(&mut place).collect()),
        _ => Blocks::None,
    };
    let (has_input, has_output) = (request.has_input(member), request.has_output(member));
    let input = place_all(&request.input, has_input);
    let output = match request.blocked_sides() {
        (false, false) if has_input && has_output && !request.keeps_errors() => input.clone(),
        _ => place_all(&request.output, has_output),
    };
    let copy = |(from, to): (&Span, &Span)| HandoffStep {
        from: from.address as u64,
        to: to.address as u64,
        bytes: (to.count * size) as u64,
    };
    downloads.extend(request.input.spans().iter().zip(input.spans()).map(copy));
    // The root of a broadcast in place has its result already.
    if !(request.kind == CallKind::Broadcast && has_input && request.input == request.output) {
        uploads.extend(output.spans().iter().zip(request.output.spans()).map(copy));
    }
    if request.keeps_errors() {
        uploads.push(copy((&input.first(), &request.input.first())));
    }
    let mut premultiply = request.premultiply.filter(|_| request.kind.reduces());
    if let Some(Premultiply::At(address)) = &mut premultiply {
        let factor = Span { address: *address, count: 1 };
        let pinned = place(&factor);
        downloads.push(copy((&factor, &pinned)));
        *address = pinned.address;
    }
    (Request { input, output, premultiply, ..*request }, downloads, uploads)
}

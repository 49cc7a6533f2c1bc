//! Calls on raw memory, for ringfence's own bindings. Nothing here is a stable interface.

use ringfence_core::Selection;
use ringfence_core::cause::Cause;
pub use ringfence_core::recording;
use ringfence_core::recording::Mode;
use ringfence_core::select::Memory;
pub use ringfence_core::select::tuning_text;
pub use ringfence_core::{
    Blocks, CallKind, Choice, Factor, Norm, Pick, Premultiply, Request, Rule, Span, Tuning,
};
pub use ringfence_gpu::Mark;
pub use ringfence_plan::Placement;

pub use crate::environment::log_warnings;
pub use crate::membership::{announce_exit, is_waiting_to_rejoin};
pub use crate::progress::{Receipt, Work};
pub use crate::schedules::{schedule_files, schedule_names};
use crate::{Communicator, Error, Result};

#[doc(hidden)]
impl Communicator {
    /// Makes a call on host memory, and returns when it has ended.
    ///
    /// # Safety
    /// The request's buffers are valid until then. Nothing else writes them, or reads its output.
    #[inline(always)]
    pub unsafe fn call(&self, request: &Request) -> Result<Receipt> {
        self.engine.check_open()?;
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe {
            match self.selector.select_common(request) {
                Some(selection) => self.engine.call(request, &selection),
                None => self.call_uncommon(request),
            }
        }
    }

    #[inline(never)]
    unsafe fn call_uncommon(&self, request: &Request) -> Result<Receipt> {
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe { self.engine.call(request, &self.select(request, Memory::Cpu)?) }
    }

    /// Makes `request`, a summing all-reduce on host memory, and then runs `norm` on its output.
    ///
    /// # Safety
    /// As for [`Communicator::call`], with the norm's buffers too. Nothing else reads its residual.
    pub unsafe fn call_with_norm(&self, request: &Request, norm: &Norm) -> Result<()> {
        let selection = self.select_with_norm(request, norm, Memory::Cpu)?;
        // SAFETY: the caller lends the buffers, which have just been validated.
        unsafe {
            self.engine.call(request, &selection)?;
            ringfence_cpu::normalize(request, norm);
        }
        Ok(())
    }

    /// Starts a call on host memory, which then goes on unattended.
    ///
    /// # Safety
    /// As for [`Communicator::call`], until the work has an outcome.
    pub unsafe fn start(&self, request: Request) -> Result<Work> {
        self.engine.check_open()?;
        let selection = self.select(&request, Memory::Cpu)?;
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe { self.engine.start(request, selection) }
    }

    /// Fails the communicator over a bad argument, since the peers would otherwise wait for this rank.
    #[cold]
    pub fn reject(&self, message: &str) -> Error {
        self.engine.fail(Cause::BadArgument(self.engine.member(), message).into())
    }

    /// The name of the built-in or the schedule that would serve this call on host memory.
    pub fn algorithm(&self, request: &Request) -> String {
        let name = |mut selection: Selection| {
            self.learned.apply(&mut selection, self.size());
            let is_mapped = ringfence_cpu::is_mapped(self.group(), request, selection.placement);
            selection.name(&self.selector.topology, request, is_mapped)
        };
        self.selector.select(request, Memory::Cpu).map_or_else(|why| why, name)
    }

    /// The name of the user's schedule that would serve this call on host memory, if one would.
    pub fn schedule_for(&self, request: &Request) -> Option<String> {
        Some(self.selector.select(request, Memory::Cpu).ok()?.schedule?.plan().name.clone())
    }

    /// Whether this host has fewer cores than ranks.
    pub fn is_crowded(&self) -> bool {
        self.group().is_crowded()
    }

    /// How many collectives this rank has called.
    pub fn calls(&self) -> u64 {
        self.engine.flight.collectives()
    }

    /// Validates and records a call on device memory.
    pub(crate) fn prepare(&self, request: &Request) -> Result<Selection> {
        self.engine.check_open()?;
        let selection = self.select(request, Memory::Gpu)?;
        self.engine.flight.record(request, &selection, Mode::Enqueued);
        Ok(selection)
    }

    pub(crate) fn select_with_norm(
        &self,
        request: &Request,
        norm: &Norm,
        memory: Memory,
    ) -> Result<Selection> {
        self.engine.check_open()?;
        let selection = self.selector.select_with_norm(request, norm, memory);
        selection.map_err(|why| self.reject_call(CallKind::AllReduceRmsNorm, why))
    }

    #[inline(always)]
    fn select(&self, request: &Request, memory: Memory) -> Result<Selection> {
        self.selector.select(request, memory).map_err(|why| self.reject_call(request.kind, why))
    }

    #[cold]
    fn reject_call(&self, kind: CallKind, why: String) -> Error {
        self.reject(&format!("{kind}: {why}"))
    }
}

//! Which built-in serves a call on one host.

use ringfence_plan::builtin::Algorithm;

use crate::{Call, CallKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub algorithm: Algorithm,
    /// The most bytes of each chunk that one run of the plan moves.
    pub slice_bytes: usize,
}

fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
}
static KNOBS: std::sync::LazyLock<[usize; 2]> =
    std::sync::LazyLock::new(|| [knob("X_ONE", 0), knob("X_SLICE", 0)]);

impl Choice {
    /// The default. It rests only on what ranks agree on, so all choose alike.
    #[inline]
    pub fn for_call(call: &Call, ranks: usize, crowded: bool) -> Self {
        let bytes = (call.count as usize).saturating_mul(call.dtype.size());
        let algorithm = match call.kind {
            _ if ranks == 1 && !call.premultiplied => Algorithm::Direct,
            // One shot saves a meeting, but has every rank read everything.
            CallKind::AllReduce | CallKind::Reduce
                if ranks > 1
                    && bytes.saturating_mul(ranks - 1)
                        > if KNOBS[0] > 0 { KNOBS[0] } else { 16 << 10 } =>
            {
                Algorithm::TwoShot
            }
            _ => Algorithm::OneShot,
        };
        // Slices should stay in the cache, unless each meeting costs a context switch.
        let slice_bytes = if KNOBS[1] > 0 {
            KNOBS[1]
        } else if crowded {
            256 << 10
        } else {
            64 << 10
        };
        Self { algorithm, slice_bytes }
    }
}

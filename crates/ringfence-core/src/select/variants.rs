//! What serves the variants of all-reduce: the one that ends in a norm, and the one that sends 8 bits.
//!
//! Both run an all-reduce's built-in plans. A user's schedule serves neither, since its order of
//! folds depends on where in the buffer an element lies.

use ringfence_plan::algorithms::{Algorithm, Medium, Order, Shape};
use ringfence_plan::{Collective, Placement};

use super::{BuiltIn, Choice, Memory, Selection, Selector, on_shared_memory};
use crate::cost::MOST_DIRECT;
use crate::hierarchy::Hierarchy;
use crate::norm::computes_in_f32;
use crate::{Call, CallKind, Norm, ReduceOp, Request};

impl Selector {
    /// For `request`, an all-reduce, when `norm` follows it.
    pub fn select_with_norm(
        &self,
        request: &Request,
        norm: &Norm,
        memory: Memory,
    ) -> Result<Selection, String> {
        let (topology, ranks) = (&*self.topology, self.topology.size());
        let (sum, placement) = request.validate(topology.rank, ranks)?;
        check_sum(&sum, CallKind::AllReduce)?;
        let built_in = match &topology.network {
            Some(link) => BuiltIn::Hierarchy(Hierarchy::new(topology, link, &sum)),
            None => on_shared_memory(&sum, ranks, topology.crowded, self.pick(&sum, memory)),
        };
        let call = norm.validate(request, sum)?;
        Ok(Selection { call, placement, schedule: None, built_in, rival_slice_bytes: None })
    }

    /// For a request whose own kind is a variant.
    #[inline(never)]
    pub(super) fn for_variant(&self, call: Call) -> Result<BuiltIn, String> {
        let (topology, sum) = (&*self.topology, call.plain());
        check_sum(&call, CallKind::AllReduceQuantized)?;
        let members = if topology.is_flat() { topology.size() } else { topology.hosts.len() };
        match &topology.network {
            Some(_) if members > MOST_DIRECT => {
                Err(format!("it serves at most {MOST_DIRECT} hosts, but the group has {members}"))
            }
            Some(link) => Ok(BuiltIn::Hierarchy(Hierarchy::new(topology, link, &sum))),
            None => {
                let usual = Choice::for_call(&sum, topology.size(), topology.crowded);
                let staged = Choice { algorithm: Algorithm::TwoShot, ..usual };
                Ok(BuiltIn::SharedMemory { staged, direct: false })
            }
        }
    }
}

/// The plan of a quantised all-reduce among `members` that send each other messages. In two shots, a
/// value is rounded twice however many they are.
pub(super) fn quantized_messages(members: usize) -> BuiltIn {
    BuiltIn::Messages(Shape {
        collective: Collective::AllReduce,
        algorithm: Algorithm::TwoShot,
        medium: Medium::Messages(Order::Ranks),
        placement: Placement::OutOfPlace,
        ranks: members as u32,
        root: 0,
    })
}

fn check_sum(call: &Call, kind: CallKind) -> Result<(), String> {
    if (call.kind, call.op, call.premultiplied) != (kind, ReduceOp::Sum, false) {
        Err(format!("it needs a plain sum by {kind}"))
    } else if !computes_in_f32(call.dtype) {
        Err(format!("it takes float32, bfloat16 or float16, not {}", call.dtype))
    } else {
        Ok(())
    }
}

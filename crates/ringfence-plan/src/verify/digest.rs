//! A plan's hash, by which ranks agree that they run the same one.

use crate::{Action, Plan};

/// Written out because `std::hash` promises no stable result across builds or platforms.
pub(super) fn of(plan: &Plan) -> u64 {
    let mut state = 0x243f_6a88_85a3_08d3_u64;
    let mut add = |high: u32, low: u32| {
        state ^= u64::from(high) << 32 | u64::from(low);
        state = state.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        state ^= state >> 29;
    };
    add(plan.ranks.len() as u32, plan.chunks);
    for rank in &plan.ranks {
        add(rank.scratch_chunks, rank.shared_chunks);
        add(rank.events, rank.lanes.len() as u32);
        for lane in &rank.lanes {
            add(0, lane.len() as u32);
            for step in lane {
                match &step.action {
                    Action::Signal(index) => add(1, *index),
                    Action::Wait(event) => add(event.rank << 2 | 2, event.index),
                    Action::Move(transfer) => {
                        add(3, transfer.chunks);
                        add(transfer.sources.len() as u32, transfer.destinations.len() as u32);
                        for address in transfer.sources.iter().chain(&transfer.destinations) {
                            add(address.rank << 2 | address.buffer as u32, address.chunk);
                        }
                    }
                }
            }
        }
    }
    state
}

//! What steps cost: a latency for each message, and bytes over a bandwidth.

use ringfence_plan::builtin::{self, Algorithm, Shape};
use ringfence_plan::msccl::{Algo, Instruction, Kind};
use ringfence_plan::{Action, Placement};

/// How many times faster a rank reaches its own memory than another's.
pub const LOCAL_SPEEDUP: f64 = 10.0;
/// A built-in's plan grows with the square of this.
const MOST_RANKS_COMPARED: usize = 512;

#[derive(clap::Args)]
pub struct Model {
    /// The latency of one message, for the predicted times.
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 2.0, value_parser = positive)]
    pub latency: f64,

    /// The bandwidth of one rank in each direction, for the predicted times.
    #[arg(long, value_name = "GB/S", default_value_t = 100.0, value_parser = positive)]
    pub bandwidth: f64,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let value = text.parse().ok().filter(|value| (1e-6..=1e9).contains(value));
    value.ok_or("it must be a number from 0.000001 to 1000000000")
}

/// A built-in algorithm's busiest rank.
pub struct BuiltIn {
    pub name: &'static str,
    meetings: u32,
    /// The time on its link, in passes over the whole buffer.
    buffers: f64,
}

impl Model {
    /// The microseconds for which these bytes occupy a link.
    pub fn transfer(&self, bytes: f64) -> f64 {
        bytes / self.bandwidth / 1e3
    }

    pub fn step(&self, step: &Instruction, chunk_bytes: f64) -> f64 {
        let local = step.operands().count() + usize::from(step.kind == Kind::Reduce);
        let passes = f64::from(step.kind.sends()) + local as f64 / LOCAL_SPEEDUP;
        self.transfer(passes * f64::from(step.count) * chunk_bytes)
    }

    pub fn built_in(&self, built_in: &BuiltIn, bytes: f64) -> f64 {
        f64::from(built_in.meetings) * self.latency + self.transfer(built_in.buffers * bytes)
    }
}

/// The built-ins that serve the same collective on any memory.
pub fn built_ins(algo: &Algo) -> Vec<BuiltIn> {
    let (collective, ranks) = (algo.collective(), algo.gpus.len());
    let algorithms = [Algorithm::OneShot, Algorithm::TwoShot];
    let measure = |algorithm: Algorithm| {
        let placement = Placement::OutOfPlace;
        let plan = builtin::generate(Shape {
            collective,
            algorithm,
            placement,
            ranks: ranks as u32,
            root: 0,
        })?;
        // Remote chunks cross the links of both ranks: outgoing, and then incoming.
        let (mut links, mut local) = (vec![[0.0_f64; 2]; ranks], vec![0.0; ranks]);
        for (rank, own) in plan.ranks.iter().enumerate() {
            for step in own.lanes.iter().flatten() {
                let Action::Move(transfer) = &step.action else { continue };
                let reads = transfer.sources.iter().map(|source| (source.rank as usize, rank));
                let writes = transfer.destinations.iter().map(|to| (rank, to.rank as usize));
                let chunks = f64::from(transfer.chunks);
                for (from, to) in reads.chain(writes) {
                    if from == to {
                        local[rank] += chunks / LOCAL_SPEEDUP;
                    } else {
                        links[from][0] += chunks;
                        links[to][1] += chunks;
                    }
                }
            }
        }
        let loads =
            links.iter().zip(local).map(|([sent, received], local)| sent.max(*received) + local);
        let buffers = loads.fold(0.0, f64::max) / f64::from(plan.chunks);
        Some(BuiltIn { name: algorithm.name(), meetings: plan.ranks[0].events, buffers })
    };
    algorithms.into_iter().filter(|_| ranks <= MOST_RANKS_COMPARED).filter_map(measure).collect()
}

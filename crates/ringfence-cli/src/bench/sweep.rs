//! Turns the flags into the rows to measure, or says which of them cannot go together.

use std::path::Path;

use clap::ValueEnum;
use ringfence::DataType;
use ringfence::raw::Placement;
use ringfence_core::computes_in_f32;
use ringfence_plan::{Schedule, Verified};

use super::args::{Args, Buffers, Device};
use super::layout::Case;
use super::names::{self, Collective, OneOrAll, Op};
use crate::outcome::Stop;

const DEFAULT_SIZES: [usize; 2] = [8, 32 << 20];
const MAX_SIZES: usize = 100_000;

pub struct Sweep {
    /// Each case, and in pair mode the one that runs beside it.
    pub rows: Vec<Vec<Case>>,
    pub placements: Vec<Placement>,
}

impl Sweep {
    pub fn new(args: &Args, schedule: Option<&Schedule>, ranks: usize) -> Result<Self, Stop> {
        refuse_conflicts(args)?;
        if let Some((schedule, path)) = schedule.zip(args.schedule.as_deref()) {
            check_fit(schedule, path, args.collective, ranks)?;
        }
        let mut placements = vec![Placement::OutOfPlace, Placement::InPlace];
        placements.retain(|&placement| match schedule {
            Some(schedule) => schedule.plan(placement).is_some(),
            None if args.collective.kind().is_variant() => placement == Placement::InPlace,
            None => placement == Placement::OutOfPlace || runs_in_place(args),
        });
        let plans: Vec<&Verified> = placements
            .iter()
            .filter_map(|&placement| Some(&**schedule?.plan(placement)?))
            .collect();
        let (roots, sizes) = (roots(args, &plans, ranks)?, sizes(args)?);

        let mut rows = Vec::new();
        for (dtype, op) in types_and_ops(args)? {
            for &root in &roots {
                let row_length = |count: usize| {
                    (args.collective == Collective::AllReduceRmsNorm)
                        .then(|| count.clamp(1, args.row_length as usize))
                };
                let case = |collective: Collective, count| Case {
                    collective,
                    ranks,
                    dtype,
                    op: collective.kind().reduces().then_some(op),
                    root: collective.kind().is_rooted().then_some(root),
                    count: if collective == Collective::Barrier {
                        0
                    } else {
                        count - row_length(count).map_or(0, |length| count % length)
                    },
                    row_length: row_length(count),
                };
                // Rounded down to whole blocks, but never to nothing.
                let count_for = |collective: Collective, bytes: usize| {
                    (bytes / dtype.size() / collective.blocks(ranks)).max(bytes.min(1))
                };
                let by_size = sizes.iter().map(|&bytes| count_for(args.collective, bytes));
                for count in by_size.chain(args.counts.iter().copied()) {
                    let first = case(args.collective, count);
                    let bytes = args.collective_pair_size.unwrap_or(first.bytes());
                    let second = args.second_collective().map(|c| case(c, count_for(c, bytes)));
                    rows.push([first].into_iter().chain(second).collect());
                }
            }
        }
        rows.dedup();
        Ok(Self { rows, placements })
    }

    /// The longest buffer of the first collective, and of the second if there is one.
    pub fn longest(&self) -> Vec<usize> {
        let longest = |slot: usize| {
            self.rows.iter().filter_map(|row| row.get(slot)).map(Case::bytes_with_weight).max()
        };
        (0..2).filter_map(longest).collect()
    }
}

fn refuse_conflicts(args: &Args) -> Result<(), Stop> {
    let (library, graph) = (args.library.is_some(), args.cudagraph > 0);
    let is_variant = [Some(args.collective), args.second_collective()]
        .iter()
        .flatten()
        .any(|it| it.kind().is_variant());
    let conflicts = [
        (
            is_variant && (library || args.pair || args.used),
            "the fused and the quantised all-reduce cannot be used with --library, --pair or --used",
        ),
        (graph && args.device != Device::Cuda, "-G needs --device cuda"),
        (
            library && args.buffers == Buffers::Shared,
            "--buffers shared is ringfence's allocator, which --library cannot use",
        ),
        (args.used && args.device != Device::Cpu, "--used needs --device cpu"),
        (args.pair && graph, "--pair cannot be used with -G"),
        (args.pair && args.schedule.is_some(), "--pair cannot be used with --schedule"),
        (
            args.plot.is_some() && args.collective == Collective::Barrier,
            "--plot draws time against size, and a barrier has no size",
        ),
    ];
    conflicts.iter().find(|(found, _)| *found).map_or(Ok(()), |(_, why)| Err(Stop::usage(why)))
}

fn check_fit(
    schedule: &Schedule,
    path: &Path,
    wanted: Collective,
    ranks: usize,
) -> Result<(), Stop> {
    let computes = |named: &&Collective| named.kind().collective() == Some(schedule.collective());
    let problem = match Collective::value_variants().iter().find(computes) {
        None => "is for no standard collective, so its result cannot be checked".into(),
        Some(&actual) if actual != wanted => format!("is for {actual}, not {wanted}"),
        _ if schedule.ranks() != ranks => {
            format!("is for {} ranks, but this job has {ranks}", schedule.ranks())
        }
        _ => return Ok(()),
    };
    Err(Stop::usage(format!("the schedule {path:?} {problem}")))
}

fn runs_in_place(args: &Args) -> bool {
    match args.collective {
        _ if args.pair => false,
        Collective::AllToAllv | Collective::Sendrecv | Collective::Barrier => false,
        // NCCL has no all-to-all in place.
        Collective::AllToAll => args.library.is_none(),
        _ => true,
    }
}

fn roots(args: &Args, plans: &[&Verified], ranks: usize) -> Result<Vec<usize>, Stop> {
    let collectives = [Some(args.collective), args.second_collective()];
    if !collectives.iter().flatten().any(|collective| collective.kind().is_rooted()) {
        return Ok(vec![0]);
    }
    let served = |root: &usize| plans.iter().all(|plan| plan.serves_root(*root as u32));
    let mut roots: Vec<_> = (0..ranks).filter(served).collect();
    match (args.root, roots.first()) {
        (_, None) => Err(Stop::usage("the schedule's two placements have different roots")),
        (Some(OneOrAll::One(root)), _) if root >= ranks => {
            Err(Stop::usage(format!("root {root} is out of range for {ranks} ranks")))
        }
        (Some(OneOrAll::One(root)), Some(first)) if !served(&root) => {
            Err(Stop::usage(format!("the schedule's root is rank {first}, not {root}")))
        }
        (Some(OneOrAll::One(root)), _) => Ok(vec![root]),
        (Some(OneOrAll::All), _) => Ok(roots),
        (None, _) => Ok(roots.drain(..1).collect()),
    }
}

/// Empty where counts are given instead.
fn sizes(args: &Args) -> Result<Vec<usize>, Stop> {
    if !args.counts.is_empty() {
        return Ok(Vec::new());
    }
    let last = args.maxbytes.unwrap_or(DEFAULT_SIZES[1].max(args.minbytes.unwrap_or(0)));
    let first = args.minbytes.unwrap_or(DEFAULT_SIZES[0].min(last));
    if first > last {
        return Err(Stop::usage(format!("-b is {first} bytes, which is more than -e, {last}")));
    }
    // As in nccl-tests, a factor above 1 wins, and the increment is otherwise 1M.
    let factor = args.stepfactor.unwrap_or(if args.stepbytes.is_some() { 1 } else { 2 });
    let next = |&size: &usize| match factor {
        0 | 1 => Some(size + args.stepbytes.unwrap_or(1 << 20)),
        _ => size.checked_mul(factor).map(|size| size.max(1)),
    };
    let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
    let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
    if sizes.len() > MAX_SIZES && first < last {
        return Err(Stop::usage(format!("-b, -e and -i give more than {MAX_SIZES} sizes")));
    }
    Ok(sizes)
}

fn types_and_ops(args: &Args) -> Result<Vec<(DataType, Op)>, Stop> {
    let known = |all: usize, in_nccl| if args.library.is_some() { in_nccl } else { all };
    let types = expand(&args.datatype, names::TYPES, known(names::TYPES.len(), names::NCCL_TYPES))?;
    let ops = expand(&args.op, names::OPS, known(names::OPS.len(), names::NCCL_OPS))?;
    let collectives = [Some(args.collective), args.second_collective()];
    if !collectives.iter().flatten().any(|collective| collective.kind().reduces()) {
        return Ok(types.into_iter().map(|dtype| (dtype, Op::SUM)).collect());
    }
    let pairs = types.iter().flat_map(|&dtype| ops.iter().map(move |&op| (dtype, op)));
    let mut pairs: Vec<_> = pairs.filter(|&(dtype, op)| op.supports(dtype)).collect();
    if args.collective.kind().is_variant() {
        pairs.retain(|&(dtype, op)| op == Op::SUM && computes_in_f32(dtype));
        if pairs.is_empty() {
            return Err(Stop::usage(format!(
                "{} only sums float, bfloat16 or half",
                args.collective
            )));
        }
    }
    if pairs.is_empty() {
        let (op, dtype) = (names::name(names::OPS, ops[0]), names::name(names::TYPES, types[0]));
        return Err(Stop::usage(format!("op {op} is not defined for {dtype}")));
    }
    Ok(pairs)
}

/// Only the first `known` entries of `table` may be used.
fn expand<T: Copy + PartialEq>(
    chosen: &[OneOrAll<T>],
    table: &[(&'static str, T)],
    known: usize,
) -> Result<Vec<T>, Stop> {
    let mut values = Vec::new();
    for choice in chosen {
        match *choice {
            OneOrAll::All => values.extend(table[..known].iter().map(|(_, value)| value)),
            OneOrAll::One(value) if names::position(table, value) < known => values.push(value),
            OneOrAll::One(value) => {
                let name = names::name(table, value);
                return Err(Stop::usage(format!("NCCL has no {name}, so --library cannot run it")));
            }
        }
    }
    Ok(values)
}

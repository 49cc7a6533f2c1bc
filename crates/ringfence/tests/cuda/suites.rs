//! What must hold on every path. The tuned kernels and the general executor are each held to the
//! host's bits, and so to each other's.

use std::path::PathBuf;

use ringfence::raw::{CallKind, Placement};
use ringfence::{Communicator, DataType, Options, ReduceOp};
use ringfence_gpu::Stream;
use ringfence_plan::Schedule;

use crate::case::{Bench, Case, Form, Message, Scale};
use crate::job::{Rank, on_real_gpu, project, sum, takes_all_cases};

const FORMS: [Form; 5] = [Form::OutOfPlace, Form::InPlace, Form::Mixed, Form::Listed, Form::Uneven];

fn kinds() -> impl Iterator<Item = CallKind> {
    CallKind::ALL.iter().copied().filter(|kind| !kind.is_point_to_point() && !kind.is_variant())
}

/// All the cases, or else one in `step`.
fn sample<T>(cases: Vec<T>, step: usize) -> impl Iterator<Item = T> {
    cases.into_iter().step_by(if takes_all_cases() { 1 } else { step })
}

pub fn collectives(me: &Rank) {
    let bench = Bench::new(me, 8 << 20);
    let mut sizes = vec![me.world.size(), 2, 1];
    sizes.dedup();
    for ranks in sizes {
        let Some(group) = me.first(ranks, Options::new()) else { continue };
        let mut cases = Vec::new();
        for (kind, form) in kinds().flat_map(|kind| FORMS.map(|form| (kind, form))) {
            for count in [0, 1, 100, 1023, 4099, 20_000, 140_001, 147_456] {
                let index = cases.len();
                let pinned_rank = (index % 11 == 0).then_some(index % ranks);
                cases.push(Case {
                    root: index / 2,
                    misaligned: index % 5 == 0,
                    pinned_rank,
                    ..Case::new(kind, count, form)
                });
            }
        }
        sample(cases, 13).for_each(|case| bench.check(&group, case));
    }
}

/// Longer than an arena, so that staging takes several rounds and FIFOs fill.
pub fn long_calls(me: &Rank) {
    let (bench, group) = (Bench::new(me, 96 << 20), me.everyone());
    let mut cases = Vec::new();
    for (kind, form) in [Form::InPlace, Form::Uneven]
        .into_iter()
        .flat_map(|form| kinds().map(move |kind| (kind, form)))
    {
        let count =
            if kind.has_blocks() || kind == CallKind::AllToAllV { 1_700_004 } else { 5_000_004 };
        let pinned_rank = (cases.len() % 4 == 2).then_some(1);
        cases.push(Case {
            root: 1,
            pinned_rank,
            dtype: DataType::I32,
            ..Case::new(kind, count, form)
        });
    }
    sample(cases, 18).for_each(|case| bench.check(&group, case));
    bench.check_messages(&group, &[0, 1, 4097, 100_000, 16, 7_000_000]);
    // More than one kernel holds.
    bench.check_messages(&group, &[48; 23]);
}

/// An end may run one kernel for its group, or let its stream wait. Neither may hold up the other.
pub fn grouped_messages(me: &Rank) {
    use CallKind::{Receive, Send};
    // Through the proxy, through FIFOs that hold one and not two, and straight from the sender's buffer.
    const S: usize = 300_000;
    const M: usize = 4_000_004;
    const L: usize = 6_000_000;
    // Each case has each rank's groups.
    let cases: [[&[&[Message]]; 3]; 7] = [
        [
            &[&[(Send, 1, L)], &[(Send, 1, M)], &[(Send, 1, M)]],
            &[&[(Receive, 0, L)], &[(Receive, 0, M)], &[(Receive, 0, M)]],
            &[],
        ],
        [
            &[&[(Send, 1, L), (Receive, 2, L)]],
            &[&[(Send, 2, L), (Receive, 0, L)]],
            &[&[(Send, 0, L), (Receive, 1, L)]],
        ],
        [
            &[&[(Send, 1, M), (Receive, 2, S)]],
            &[&[(Send, 2, L), (Receive, 0, M)]],
            &[&[(Send, 0, S), (Receive, 1, L)]],
        ],
        // Each message waits for the one before it, and rank 0 has the first and the last.
        [
            &[&[(Send, 1, L), (Receive, 2, L)]],
            &[&[(Receive, 0, L)], &[(Send, 2, L)]],
            &[&[(Receive, 1, L)], &[(Send, 0, L)]],
        ],
        [
            &[&[(Receive, 1, L), (Receive, 2, L)]],
            &[&[(Receive, 2, S)], &[(Send, 0, L)]],
            &[&[(Send, 0, L)], &[(Send, 1, S)]],
        ],
        [&[&[(Send, 0, L), (Receive, 0, L)]], &[&[(Send, 1, M), (Receive, 1, M)]], &[]],
        // Both run one message ahead.
        [
            &[&[(Send, 1, M)], &[(Send, 1, M), (Receive, 1, M)], &[(Receive, 1, M)]],
            &[&[(Send, 0, M)], &[(Send, 0, M), (Receive, 0, M)], &[(Receive, 0, M)]],
            &[],
        ],
    ];
    // A new buffer is sent through the FIFOs until the peers have mapped it.
    let (bench, group) = (Bench::new(me, 24 << 20), me.everyone());
    for groups in cases.iter().rev().chain(&cases) {
        bench.check_groups(&group, groups[me.rank()]);
        me.world.barrier().unwrap();
    }
}

/// Several slices of each kind of hierarchy, in types and operators whose bits show the order of folds.
pub fn long_calls_across_hosts(me: &Rank) {
    let (bench, group) = (Bench::new(me, 32 << 20), me.everyone());
    let average = |kind, count, form| Case {
        dtype: DataType::Bf16,
        op: ReduceOp::Average,
        root: 2,
        ..Case::new(kind, count, form)
    };
    let bytes =
        |kind, count, form| Case { dtype: DataType::U8, root: 2, ..Case::new(kind, count, form) };
    let cases = [
        average(CallKind::AllReduce, 4_300_001, Form::Mixed),
        Case {
            scale: Some(Scale::InMemory),
            ..Case::new(CallKind::Reduce, 70_001, Form::OutOfPlace)
        },
        average(CallKind::ReduceScatter, 600_003, Form::Uneven),
        bytes(CallKind::AllGather, 2_200_000, Form::InPlace),
        bytes(CallKind::Broadcast, 4_500_001, Form::Mixed),
        bytes(CallKind::AllToAll, 600_000, Form::InPlace),
        bytes(CallKind::AllToAllV, 1_200_000, Form::Uneven),
        bytes(CallKind::Gather, 600_000, Form::Listed),
    ];
    for case in cases {
        let before = group.calls();
        bench.check(&group, case);
        assert_eq!(group.calls() - before, 2, "one number on the CPU and one on the GPU: {case:?}");
    }
    bench.check_messages(&group, &[0, 4097, 1_500_000]);
    bench.check_messages(&group, &[300_000]);
    bench.check_messages(&group, &[48; 17]);
}

/// Longer than the pinned memory holds at once.
pub fn long_schedule(me: &Rank) {
    let file = project().join("examples/schedules/ring_all_reduce_4.xml");
    let (bench, group) =
        (Bench::new(me, 24 << 20), me.first(4, Options::new().schedule(file)).unwrap());
    bench.check(&group, Case::new(CallKind::AllReduce, 2_500_001, Form::Mixed));
}

pub fn arithmetic(me: &Rank) {
    let bench = Bench::new(me, 4 << 20);
    for ranks in [me.world.size(), 4.min(me.world.size() - 1), 2] {
        let Some(group) = me.first(ranks, Options::new()) else { continue };
        let mut cases = Vec::new();
        for &dtype in DataType::ALL {
            let plain = ReduceOp::ALL.iter().filter(|op| op.supports(dtype)).map(|&op| (op, None));
            let scaled = [Scale::Value, Scale::InMemory].map(|scale| (ReduceOp::Sum, Some(scale)));
            for (op, scale) in plain.chain(scaled.into_iter().filter(|_| dtype != DataType::Bool)) {
                let case = |kind, bytes: usize, form| Case {
                    dtype,
                    op,
                    scale,
                    ..Case::new(kind, bytes / dtype.size(), form)
                };
                cases.push(case(CallKind::AllReduce, 2048, Form::InPlace));
                cases.push(Case {
                    misaligned: true,
                    ..case(CallKind::ReduceScatter, 1001, Form::OutOfPlace)
                });
                cases.push(case(CallKind::Reduce, 600_000, Form::Mixed));
            }
        }
        sample(cases, if ranks == 2 { 3 } else { 10 }).for_each(|case| bench.check(&group, case));
    }
}

pub fn graphs_and_streams(me: &Rank) {
    let (group, ranks) = (me.everyone(), me.world.size() as u32);
    let other = Stream::new(&me.device).unwrap();
    let (short, long, received) = (me.filled(100, 1), me.filled(100_000, 1), me.filled(100, 0));

    // Each call reads what the last wrote, on another stream.
    for stream in [&other, &me.stream, &other, &me.stream] {
        sum(&group, &long, stream).unwrap();
    }
    me.expect(&long, ranks.pow(4));

    let (right, left) =
        ((me.rank() + 1) % group.size(), (me.rank() + group.size() - 1) % group.size());
    let graph = me.stream.capture(|| {
        let calls = group.on_stream(me.stream.handle() as _);
        // SAFETY: the streams and the buffers outlive the graph's runs.
        unsafe {
            ringfence_gpu::order_streams(me.device.ordinal(), me.stream.handle(), other.handle())?;
            sum(&group, &long, &other)?;
            sum(&group, &short, &me.stream)?;
            calls.send(short.address() as *const u32, 100, right)?;
            calls.receive(received.address() as *mut u32, 100, left)?;
            ringfence_gpu::order_streams(me.device.ordinal(), other.handle(), me.stream.handle())
        }
    });
    let graph = graph.unwrap();
    me.expect(&short, 1);
    for _ in 0..3 {
        // SAFETY: as above.
        unsafe { graph.launch(&me.stream).and_then(|()| graph.launch(&me.stream)).unwrap() };
        sum(&group, &long, &me.stream).unwrap();
    }
    me.expect(&long, ranks.pow(13));
    me.expect(&short, ranks.pow(6));
    me.expect(&received, ranks.pow(6));

    replay_beside_a_call(me, &group);

    // Hosts run far ahead of the GPU, and of each other.
    let calls = if on_real_gpu() { 6000 } else { 30 };
    std::thread::sleep(std::time::Duration::from_millis(100 * me.rank() as u64));
    (0..calls).for_each(|_| sum(&group, &short, &me.stream).unwrap());
    me.expect(&short, ranks.wrapping_pow(6 + calls));
    assert_eq!(group.failure(), None);
}

/// Rank 0's replay is held up, and a later call of the same size on another stream must not pass it.
fn replay_beside_a_call(me: &Rank, group: &Communicator) {
    let (ranks, delay) = (group.size() as u32, me.everyone());
    let [first, second, third] = [(); 3].map(|()| Stream::new(&me.device).unwrap());
    let [replayed, called, spare] = [1, 100, 0].map(|value| me.filled(1000, value));
    let graph = first.capture(|| sum(group, &replayed, &first)).unwrap();
    if me.rank() == 0 {
        sum(&delay, &spare, &first).unwrap();
    }
    // SAFETY: the buffer and the communicator outlive the run.
    unsafe { graph.launch(&first).unwrap() };
    sum(group, &called, &second).unwrap();
    assert!(group.cuda_is_busy());
    me.world.barrier().unwrap();
    if me.rank() != 0 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        sum(&delay, &spare, &third).unwrap();
    }
    [first, second, third].iter().for_each(|stream| stream.synchronize().unwrap());
    me.expect(&replayed, ranks);
    me.expect(&called, 100 * ranks);
}

/// The stand-in takes only schedules of a few ranks.
pub fn most_ranks_of_schedules() -> usize {
    let asked = std::env::var("TEST_SCHEDULE_RANKS").ok().and_then(|ranks| ranks.parse().ok());
    asked.unwrap_or(if on_real_gpu() { 16 } else { 4 })
}

fn schedule_files() -> Vec<PathBuf> {
    let corpus = project().join("../shared/msccl/corpus");
    if !corpus.is_dir() {
        println!("note: SKIPPED the corpus, as {} is absent", corpus.display());
    }
    let folders = [project().join("examples/schedules"), corpus];
    let files = folders
        .iter()
        .filter_map(|folder| folder.read_dir().ok())
        .flatten()
        .map(|file| file.unwrap().path());
    let mut files: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|end| end == "xml")).collect();
    files.sort();
    files
}

pub fn schedules(me: &Rank) {
    let (bench, files) = (Bench::new(me, 16 << 20), schedule_files());
    // Each rank verifies some of the files, to learn which ranks must load them.
    let mut sizes = vec![0_u32; files.len()];
    for (file, size) in files.iter().zip(&mut sizes).skip(me.rank()).step_by(me.world.size()) {
        let standard = |schedule: &Schedule| {
            kinds().any(|kind| kind.collective() == Some(schedule.collective()))
        };
        *size = Schedule::load(file)
            .ok()
            .filter(standard)
            .map_or(0, |schedule| schedule.ranks() as u32);
    }
    me.world.all_reduce(&mut sizes, ReduceOp::Sum).unwrap();

    let runnable: Vec<_> = files
        .iter()
        .zip(sizes)
        .filter(|&(_, ranks)| (1..=me.world.size() as u32).contains(&ranks))
        .collect();
    assert!(!runnable.is_empty());
    for &(file, ranks) in &runnable {
        let Some(group) = me.first(ranks as usize, Options::new().schedule(file)) else { continue };
        eprintln!("{}", file.display());
        let schedule = Schedule::load(file).unwrap();
        let kind = kinds().find(|kind| kind.collective() == Some(schedule.collective())).unwrap();
        for (placement, form) in [
            (Placement::InPlace, Form::InPlace),
            (Placement::OutOfPlace, Form::OutOfPlace),
            (Placement::InPlace, Form::Mixed),
        ] {
            let Some(plan) = schedule.plan(placement) else { continue };
            let root = (0..ranks).find(|&root| plan.serves_root(root)).unwrap() as usize;
            let (chunks, blocks) =
                (plan.plan().chunks as usize, if kind.has_blocks() { ranks as usize } else { 1 });
            let case = |count| Case { root, ..Case::new(kind, count, form) };
            let cases = vec![
                case(chunks * 64),
                case(1),
                Case { dtype: DataType::Bf16, op: ReduceOp::Average, ..case(chunks * 5 + 1) },
                Case { scale: Some(Scale::Value), ..case(1021) },
                case(300_007 / blocks),
                Case { pinned_rank: Some(0), ..case(1_500_000 / blocks) },
                Case { dtype: DataType::Bf16, ..case(chunks * 1024) },
                Case { dtype: DataType::F16, op: ReduceOp::Product, ..case(chunks * 8) },
                Case { op: ReduceOp::Max, ..case(chunks * 8) },
            ];
            sample(cases, if form == Form::Mixed { 4 } else { 2 })
                .for_each(|case| bench.check(&group, case));
        }
    }
    if me.rank() == 0 {
        println!("note: {} schedules ran", runnable.len());
    }
}

/// A schedule for one placement, called by ranks of both: all fall back to the built-in.
pub fn fallback(me: &Rank) {
    let xml = std::fs::read_to_string(project().join("examples/schedules/ring_all_reduce_4.xml"));
    let (xml, bench) = (xml.unwrap(), Bench::new(me, 48 << 20));
    for only in ["inplace", "outofplace"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, xml.replace(&format!(" {only}=\"1\""), &format!(" {only}=\"0\"")))
            .unwrap();
        let group = me.first(4, Options::new().schedule(file.path())).unwrap();
        let case = |count, form| Case {
            dtype: DataType::Bf16,
            ..Case::new(CallKind::AllReduce, count, form)
        };
        for (count, form) in [
            (999, Form::Mixed),
            (999, Form::InPlace),
            (999, Form::OutOfPlace),
            (90_001, Form::Mixed),
        ] {
            bench.check(&group, case(count, form));
        }
        if only == "inplace" && group.cuda_path() == Some("gated") {
            // Pre-multiplied sums are buffered, and ranks with the schedule take shorter slices.
            let long = Case::new(CallKind::AllReduce, 1_700_000, Form::Mixed);
            bench.check(&group, Case { dtype: DataType::F64, scale: Some(Scale::Value), ..long });
        }
    }
}

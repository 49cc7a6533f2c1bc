//! Each fault is an error on every survivor that names the rank, and the GPU works afterwards.
//! These run without MPS, whose server suffers when a client is killed in a kernel.

use std::time::{Duration, Instant};

use ringfence::raw::{Blocks, CallKind, Request, Span};
use ringfence::{Communicator, DataType, Error, ErrorKind, Options};

use crate::job::{Job, Rank, sum};

/// Waits for the stream, which only a failure can free, and checks the cause.
#[track_caller]
fn expect_failure(
    me: &Rank,
    group: &Communicator,
    kind: ErrorKind,
    culprit: usize,
    words: &[&str],
) -> Error {
    me.stream.synchronize().unwrap();
    let error = sum(group, &me.filled(1, 0), &me.stream).unwrap_err();
    assert!(error.kind() == kind && error.ranks().contains(&culprit), "{error:?}");
    let rank = format!("rank {culprit} (pid");
    assert!(
        words.iter().chain([&rank.as_str()]).all(|word| error.to_string().contains(word)),
        "{error:?}"
    );
    error
}

fn expect_health(me: &Rank, group: &Communicator) {
    let data = me.filled(100_000, 1);
    sum(group, &data, &me.stream).unwrap();
    me.expect(&data, group.size() as u32);
}

fn mismatches(me: &Rank) {
    // The second pair differs in its number of blocks and in its algorithm. Across hosts, the
    // kernels of the third meet before the proxies have compared the calls.
    for (usual, odd) in [(1000, 1234), (10, 900_000), (100_000, 100_001)] {
        let (group, data) = (me.everyone(), me.filled(if me.rank() == 1 { odd } else { usual }, 1));
        let began = Instant::now();
        // Calls that queue up behind the bad one must drain too.
        (0..20).try_for_each(|_| sum(&group, &data, &me.stream)).ok();
        let words = [
            "call 1: rank 1".to_owned(),
            format!("all_reduce({odd} x uint32"),
            format!("all_reduce({usual} x"),
        ];
        let error = expect_failure(
            me,
            &group,
            ErrorKind::Mismatch,
            1,
            &words.each_ref().map(String::as_str),
        );
        assert_eq!(error.ranks(), [1]);
        println!("note: a mismatch took {:.0?}", began.elapsed());
        if group.cuda_path() != Some("network") {
            me.expect(&data, 1);
        }
    }

    let (group, data) = (me.everyone(), me.filled(6000, 1));
    let block = |index: usize, count| Span { address: data.address() + 4000 * index, count };
    let sent = (0..3).map(|peer| block(peer, if (me.rank(), peer) == (2, 0) { 370 } else { 210 }));
    let [input, output] =
        [sent.collect(), (3..6).map(|index| block(index, 210)).collect()].map(Blocks::Listed);
    // SAFETY: `data` outlives the call.
    unsafe {
        group
            .enqueue(
                &[Request::new(CallKind::AllToAllV, DataType::F32, input, output)],
                me.stream.handle(),
            )
            .ok()
    };
    expect_failure(me, &group, ErrorKind::Mismatch, 2, &[" 370 x float32", "rank 0", " 210"]);

    let group = me.everyone();
    let calls = group.on_stream(me.stream.handle() as _);
    match me.rank() {
        // SAFETY: as above.
        0 => unsafe { calls.send(data.address() as *const u32, 1234, 2).unwrap() },
        // SAFETY: as above.
        2 => unsafe { calls.receive(data.address() as *mut u32, 1000, 0).unwrap() },
        _ => {}
    }
    sum(&group, &data, &me.stream).ok();
    expect_failure(
        me,
        &group,
        ErrorKind::Mismatch,
        0,
        &["sent 1234 x uint32", "rank 2", "expected 1000"],
    );

    let group = me.everyone();
    let message = |dtype: DataType| {
        let (kind, peer) =
            if me.rank() == 0 { (CallKind::Send, 2) } else { (CallKind::Receive, 0) };
        let buffer = Blocks::Whole(Span { address: data.address(), count: 600 / dtype.size() });
        let request =
            Request { peer: Some(peer), ..Request::new(kind, dtype, buffer.clone(), buffer) };
        // SAFETY: as above.
        (me.rank() != 1).then(|| unsafe { group.enqueue(&[request], me.stream.handle()).unwrap() });
    };
    message(if me.rank() == 0 { DataType::Bf16 } else { DataType::U8 });
    me.stream.synchronize().unwrap();
    assert_eq!(group.failure(), None, "bytes stand for any type");
    me.world.barrier().unwrap();
    message(if me.rank() == 0 { DataType::Bf16 } else { DataType::F16 });
    sum(&group, &data, &me.stream).ok();
    expect_failure(
        me,
        &group,
        ErrorKind::Mismatch,
        0,
        &["sent 300 x bfloat16", "expected 300 x float16"],
    );

    let (group, short) = (me.everyone(), me.filled(10, 1));
    let graphs =
        [&data, &short].map(|data| me.stream.capture(|| sum(&group, data, &me.stream)).unwrap());
    // SAFETY: the buffers and the communicator outlive the run.
    unsafe { graphs[usize::from(me.rank() == 2)].launch(&me.stream).unwrap() };
    expect_failure(me, &group, ErrorKind::Mismatch, 2, &[]);
    expect_health(me, &me.everyone());
}

fn absences(me: &Rank) {
    let data = me.filled(100_000, 1);
    let waits = |group: &Communicator| (me.rank() != 1).then(|| sum(group, &data, &me.stream).ok());

    // A rank that is still starting up would be told of the failure there.
    let started = || (me.everyone(), me.world.barrier().unwrap()).0;

    let group = started();
    // Longer than the life of a heartbeat from the start-up, which would misdirect the blame.
    group.set_timeout(Some(Duration::from_secs(1)));
    if waits(&group).is_some() {
        expect_failure(me, &group, ErrorKind::Timeout, 1, &["call 1, all_reduce(100000 x uint32"]);
    }

    let group = started();
    match waits(&group) {
        Some(_) => drop(expect_failure(me, &group, ErrorKind::PeerGone, 1, &["closed"])),
        None => group.close(),
    }

    let group = me.everyone();
    if waits(&group).is_some() {
        assert!(group.cuda_is_busy());
    }
    me.world.barrier().unwrap();
    if me.rank() == 2 {
        group.abort("enough");
    }
    me.world.barrier().unwrap();
    expect_failure(me, &group, ErrorKind::Aborted, 2, &["enough"]);
    assert!(!group.cuda_is_busy());

    // A rank that closes at once still does its part.
    let (group, data) = (me.everyone(), me.filled(1000, 1));
    std::thread::sleep(Duration::from_millis(100 * me.rank() as u64));
    sum(&group, &data, &me.stream).unwrap();
    group.close();
    me.expect(&data, 3);
}

fn death(me: &Rank) {
    let (group, data) = (me.everyone(), me.filled(1 << 20, 0));
    expect_health(me, &group);
    me.world.barrier().unwrap();
    let killing = Instant::now() + Duration::from_millis(100);
    if me.rank() == 1 {
        std::thread::spawn(move || {
            std::thread::sleep(killing - Instant::now());
            // SAFETY: no memory is involved.
            unsafe { libc::raise(libc::SIGKILL) }
        });
    }
    while (0..5).try_for_each(|_| sum(&group, &data, &me.stream)).is_ok() {
        me.stream.synchronize().unwrap();
    }
    let error = expect_failure(me, &group, ErrorKind::PeerGone, 1, &["exited or was killed"]);
    println!("note: a death took {:.0?}", killing.elapsed());
    expect_health(me, &group.shrink(error.ranks()).unwrap());
}

macro_rules! paths {
    ($($module:ident: $job:expr),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn a_mismatch_names_the_rank_and_both_values() {
                $job.run(mismatches);
            }

            #[test]
            fn a_rank_that_is_late_closes_or_aborts_is_named() {
                $job.run(absences);
            }

            #[test]
            fn a_killed_rank_is_named_and_the_survivors_go_on() {
                $job.losing(1).run(death);
            }
        }
    )*};
}

paths!(
    gated: Job::new(3).forcing("gated"),
    spin: Job::new(3).forcing("spin"),
    host: Job::new(3).forcing("host"),
    two_hosts: Job::on_hosts(&[0, 0, 1]),
    two_hosts_of_gpus: Job::on_hosts(&[0, 1, 1]).with(None, "STAND_IN_GPUS", "8")
);

/// Rank 1 has made the call, but its stream is held up before it.
#[test]
fn a_stream_that_is_late_across_hosts_is_named() {
    Job::on_hosts(&[0, 0, 1, 1]).run(|me| {
        let (group, delay, data) = (me.everyone(), me.everyone(), me.filled(100_000, 1));
        expect_health(me, &group);
        // Unmapping that buffer can hold a rank up.
        std::thread::sleep(Duration::from_millis(200));
        me.world.barrier().unwrap();
        if me.rank() == 1 {
            sum(&delay, &data, &me.stream).unwrap();
        } else {
            group.set_timeout(Some(Duration::from_secs(1)));
        }
        sum(&group, &data, &me.stream).ok();
        if me.rank() != 1 {
            let error = expect_failure(me, &group, ErrorKind::Timeout, 1, &["call 2, all_reduce"]);
            assert_eq!(error.ranks(), [1]);
        }
        me.world.barrier().unwrap();
        delay.abort("");
    });
}

#[test]
fn a_cut_link_frees_a_replay() {
    Job::on_hosts(&[0, 1]).run(|me| {
        let (group, data) = (me.everyone(), me.filled(1000, 0));
        let graph = me.stream.capture(|| sum(&group, &data, &me.stream)).unwrap();
        // SAFETY: the buffer and the communicator outlive the runs.
        let replay =
            || unsafe { graph.launch(&me.stream).and_then(|()| me.stream.synchronize()).unwrap() };
        replay();
        if me.rank() == 1 {
            let cut =
                std::process::Command::new("ip").args(["link", "set", "eth0", "down"]).status();
            assert!(cut.unwrap().success());
        }
        while group.failure().is_none() {
            replay();
        }
        expect_failure(me, &group, ErrorKind::PeerGone, 1 - me.rank(), &["is cut"]);
        replay();
    });
}

#[test]
fn a_bad_pointer_is_refused_and_the_peers_are_told() {
    Job::new(2).run(|me| {
        let (data, mut on_host) = (me.filled(1 << 20, 1), vec![0_u32; 1000]);
        let cases = [
            (None, 1000, "it was freed"),
            (Some(on_host.as_mut_ptr().addr()), 1000, "host memory that is not pinned"),
            (
                Some(data.address() + 4),
                1 << 20,
                "needs 4194304 bytes, but its allocation ends after 4194300",
            ),
        ];
        for (address, count, words) in cases {
            let group = me.first(2, Options::new()).unwrap();
            let pointer = address.unwrap_or_else(|| me.filled(1 << 20, 0).address()) as *mut u32;
            let calls = group.on_stream(me.stream.handle() as _);
            if me.rank() == 1 {
                // SAFETY: the library refuses the pointer.
                unsafe {
                    calls.all_reduce(pointer, pointer, count, ringfence::ReduceOp::Sum).unwrap_err()
                };
            }
            me.world.barrier().unwrap();
            expect_failure(me, &group, ErrorKind::InvalidArgument, 1, &["input at 0x", words]);
        }
        expect_health(me, &me.everyone());
    });
}

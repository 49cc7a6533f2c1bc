//! The user's schedules in real jobs.

mod common;

use std::path::Path;
use std::process::Command;

use common::{assert_passed, checked_sum, options, processes, stderr, unjoined_threads};
use ringfence::raw::{Blocks, CallKind, Request, Span};
use ringfence::{Communicator, DataType, ErrorKind, ReduceOp};

/// A schedule for two ranks, each with one thread block that runs these steps: a type, then the
/// source's and the destination's buffer and offset.
fn schedule(name: &str, attributes: &str, chunks: [usize; 2], steps: [&[&str]; 2]) -> String {
    let step = |(index, step): (usize, &&str)| {
        let [kind, from, to] = Vec::from_iter(step.split(' '))[..] else {
            panic!("bad step {step}")
        };
        let ((srcbuf, srcoff), (dstbuf, dstoff)) = (from.split_at(1), to.split_at(1));
        format!(
            r#"<step s="{index}" type="{kind}" srcbuf="{srcbuf}" srcoff="{srcoff}" dstbuf="{dstbuf}" dstoff="{dstoff}" cnt="1" depid="-1" deps="-1" hasdep="0"/>"#
        )
    };
    let [inputs, outputs] = chunks;
    let gpus = [0, 1].map(|rank| {
        let (peer, steps) = (1 - rank, String::from_iter(steps[rank].iter().enumerate().map(step)));
        format!(r#"<gpu id="{rank}" i_chunks="{inputs}" o_chunks="{outputs}" s_chunks="0"><tb id="0" send="{peer}" recv="{peer}" chan="0">{steps}</tb></gpu>"#)
    });
    let longest = inputs.max(outputs);
    format!(
        r#"<algo name="{name}" proto="Simple" nchannels="1" ngpus="2" nchunksperloop="{longest}" {attributes}>{}</algo>"#,
        gpus.concat()
    )
}

fn ring(name: &str, attributes: &str) -> String {
    schedule(
        name,
        attributes,
        [2, 2],
        [&["s i0 i0", "rrcs i1 i1", "r i0 i0"], &["s i1 i1", "rrcs i0 i0", "r i1 i1"]],
    )
}

fn served_by(world: &Communicator, kind: CallKind, count: usize, root: usize) -> String {
    let buffer = Blocks::Whole(Span { address: 64, count });
    world.algorithm(&Request {
        peer: Some(root),
        ..Request::new(kind, DataType::U64, buffer.clone(), buffer)
    })
}

fn with_schedule<R: Send>(xml: &str, body: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
    unjoined_threads(2, |id, rank| {
        body(Communicator::join(id, rank, 2, options().schedule_xml("test.xml", xml)).unwrap())
    })
}

fn write(folder: &Path, name: &str, xml: String) {
    std::fs::write(folder.join(name), xml).unwrap();
}

#[test]
fn a_schedule_serves_only_the_calls_that_it_fits_and_the_log_says_why() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "a.xml", ring("mystery", r#"coll="custom" inplace="1""#));
    write(
        folder.path(),
        "b.xml",
        ring("small", r#"coll="allreduce" inplace="1" minBytes="16" maxBytes="800""#),
    );
    write(
        folder.path(),
        "c.XML",
        ring("large", r#"coll="allreduce" inplace="1" minBytes="8000" maxBytes="0""#),
    );
    write(
        folder.path(),
        "d.xml",
        schedule(
            "from one",
            r#"coll="broadcast" inplace="1""#,
            [1, 1],
            [&["r i0 i0"], &["s i0 i0"]],
        ),
    );
    write(folder.path(), "notes.txt", "no schedule".into());
    let four_ranks =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/schedules/ring_all_reduce_4.xml");
    let prepare = |rank, command: &mut Command| {
        let name = if rank == 0 { "RINGFENCE_SCHEDULES" } else { "MSCCL_XML_FILES" };
        command
            .env(name, format!("{four_ranks}::{}", folder.path().display()))
            .env("RINGFENCE_LOG", "info");
    };
    let outputs = processes(2, prepare, |child| {
        let world = child.join();
        for (count, name) in
            [(1, "one-shot"), (3, "small"), (100, "small"), (101, "one-shot"), (1 << 20, "large")]
        {
            assert_eq!(served_by(&world, CallKind::AllReduce, count, 0), name);
            checked_sum(&world, count).unwrap();
        }
        for (root, name) in [(0, "one-shot"), (1, "from one")] {
            let mut data = [child.rank as u64; 9];
            assert_eq!(served_by(&world, CallKind::Broadcast, 9, root), name);
            assert_eq!((world.broadcast(&mut data, root), data), (Ok(()), [root as u64; 9]));
        }
        world.all_reduce_into(&[1u64; 4], &mut [0; 4], ReduceOp::Sum).unwrap();
    });
    assert_passed(&outputs, &[]);
    let log = stderr(&outputs[0]);
    for reason in [
        "a.xml: it is unchecked",
        "for 4 ranks",
        "outside its minBytes",
        "another root",
        "only in place",
        "runs the schedule \"large\"",
    ] {
        assert!(log.contains(reason), "no {reason:?} in {log}");
    }
}

#[test]
fn ranks_that_loaded_different_schedules_do_not_start() {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..2 {
        write(
            folder.path(),
            &rank.to_string(),
            ring("ring", &format!(r#"coll="allreduce" inplace="1" minBytes="{rank}""#)),
        );
    }
    let prepare = |rank: usize, command: &mut Command| {
        _ = command.env("RINGFENCE_SCHEDULES", folder.path().join(rank.to_string()))
    };
    let outputs = processes(2, prepare, |child| {
        let error = child.try_join().unwrap_err();
        assert!(
            error.to_string().starts_with("ranks differ in their schedules: rank 1 (pid"),
            "{error}"
        );
    });
    assert_passed(&outputs, &[]);
}

#[test]
fn a_defective_schedule_on_one_rank_stops_all_before_a_byte_moves() {
    let sound = ring("ring", r#"coll="allreduce" inplace="1""#);
    let texts = [sound.clone(), sound.replacen("rrcs", "rcs", 1)];
    for outcome in unjoined_threads(2, |id, rank| {
        Communicator::join(id, rank, 2, options().schedule_xml("ring.xml", &texts[rank]))
    }) {
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Configuration, &[1][..]));
        assert!(
            error.to_string().contains("wrong-result") && error.to_string().contains("ring.xml:1"),
            "{error}"
        );
    }
}

#[test]
fn ranks_that_differ_in_placement_fall_back_to_a_built_in() {
    let sums = with_schedule(&ring("ring", r#"coll="allreduce" inplace="1""#), |world| {
        let mut data = [1u32; 500];
        match world.rank() {
            0 => world.all_reduce(&mut data, ReduceOp::Sum).unwrap(),
            _ => world.all_reduce_into(&[2; 500], &mut data, ReduceOp::Sum).unwrap(),
        }
        checked_sum(&world, 33).map(|()| data)
    });
    assert_eq!(sums, [Ok([3; 500]), Ok([3; 500])]);
}

#[test]
fn ranks_may_differ_in_placement_where_a_schedule_offers_both() {
    // In place, the lean form of this needs no copy of a rank's own share.
    let steps: [&[&str]; 2] =
        [&["cpy i0 o0", "s i0 i0", "r o1 o1"], &["cpy i0 o1", "s i0 i0", "r o0 o0"]];
    let xml = schedule("both", r#"coll="allgather" inplace="1" outofplace="1""#, [1, 2], steps);
    with_schedule(&xml, |world| {
        for count in [3, 100_000] {
            let own = vec![world.rank() as u32 + 1; count];
            let mut all = [own.clone(), vec![0; count]].concat();
            let start = all.as_mut_ptr();
            let input = if world.rank() == 0 { start.cast_const() } else { own.as_ptr() };
            let (input, output) = (Span::new(input, count), Span::new(start, 2 * count));
            let (input, output) = (Blocks::Whole(input), Blocks::Whole(output));
            let request = Request::new(CallKind::AllGather, DataType::U32, input, output);
            assert_eq!(world.algorithm(&request), "both");
            // SAFETY: both vectors outlive the call, and are as long as their spans.
            unsafe { world.call(&request) }.unwrap();
            assert!(all == [vec![1; count], vec![2; count]].concat());
        }
    });
}

#[test]
fn a_schedule_that_overwrites_its_input_works_on_a_copy() {
    let steps: &[&str] = &["s i0 i0", "rrc i0 i0", "cpy i0 o0"];
    with_schedule(
        &schedule("spoiler", r#"coll="allreduce" inplace="0""#, [1, 1], [steps; 2]),
        |world| {
            let input = vec![3.0 * world.rank() as f32; 100_003];
            let (kept, mut output) = (input.clone(), vec![0.0; input.len()]);
            world.all_reduce_into(&input, &mut output, ReduceOp::Average).unwrap();
            assert!(input == kept && output == vec![1.5; input.len()]);
        },
    );
}

#[test]
fn a_schedule_may_work_in_a_buffer_that_only_the_root_passes() {
    let steps: [&[&str]; 2] = [&["cpy i0 o0", "r o1 o1"], &["cpy i0 o1", "s o1 o1"]];
    let results = with_schedule(
        &schedule("detour", r#"coll="gather" inplace="0""#, [1, 2], steps),
        |world| {
            let mut output = vec![0; if world.rank() == 0 { 6 } else { 0 }];
            world.gather(&[world.rank() as u8 + 1; 3], &mut output, 0).map(|()| output)
        },
    );
    assert_eq!(results, [Ok(vec![1, 1, 1, 2, 2, 2]), Ok(vec![])]);
}

//! Many communicators at once, and what each costs.

mod common;

use std::time::{Duration, Instant};

use common::{assert_passed, checked_sum, plain, processes, threads};
use ringfence::{Communicator, ErrorKind, ReduceOp, UniqueId};

fn duplicate(world: &Communicator) -> Communicator {
    world.split(Some(0), 0).unwrap().unwrap()
}

fn entries(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_split_groups_by_colour_and_orders_by_key() {
    let groups = threads(5, |world| {
        let part = world
            .split((world.rank() != 2).then_some(world.rank() as u64 % 2), -(world.rank() as i64))
            .unwrap()?;
        let mut members = vec![0; part.size()];
        part.all_gather(&[world.rank() as u8], &mut members).unwrap();
        Some(members)
    });
    assert_eq!(
        groups,
        [Some(vec![4, 0]), Some(vec![3, 1]), None, Some(vec![3, 1]), Some(vec![4, 0])]
    );
}

#[test]
fn calls_on_two_communicators_may_be_made_in_opposite_orders() {
    let outputs = processes(4, plain, |child| {
        let world = child.join();
        let mut groups = [duplicate(&world), duplicate(&world)];
        groups.rotate_left(child.rank % 2);
        for count in [10, 1 << 18] {
            let first = groups[0].start_all_reduce(vec![1u32; count], ReduceOp::Sum).unwrap();
            let mut second = vec![1u32; count];
            groups[1].all_reduce(&mut second, ReduceOp::Sum).unwrap();
            assert!(first.wait().unwrap() == vec![4; count] && second == vec![4; count]);
        }
    });
    assert_passed(&outputs, &[]);
}

#[test]
fn threads_may_each_use_a_communicator_at_once() {
    let outputs = processes(3, plain, |child| {
        let world = child.join();
        let groups: Vec<_> = (0..4).map(|_| duplicate(&world)).collect();
        std::thread::scope(|scope| {
            for group in &groups {
                scope.spawn(move || {
                    (0..60).for_each(|call| checked_sum(group, call * call * 3).unwrap())
                });
            }
        });
    });
    assert_passed(&outputs, &[]);
}

#[test]
fn queued_calls_run_in_order_and_unattended() {
    threads(3, |world| {
        let start = |call: u64| {
            world.start_all_reduce(vec![call; 1 << (call % 16)], ReduceOp::Sum).unwrap()
        };
        drop(start(15));
        let pending: Vec<_> = (0..40).map(start).collect();
        while !pending[39].is_finished() {
            std::thread::sleep(Duration::from_millis(1));
        }
        for (call, pending) in (0..).zip(pending) {
            assert!(
                pending.is_finished()
                    && pending.wait().unwrap() == vec![3 * call; 1 << (call % 16)]
            );
        }
    });
}

#[test]
fn idle_communicators_hold_no_thread_and_closed_ones_nothing_at_all() {
    let outputs = processes(2, plain, |child| {
        let world = child.join();
        let arenas = || {
            std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:ringfence").count()
        };
        let usage = || (entries("/proc/self/task"), entries("/proc/self/fd"));
        let (before, arenas_before) = (usage(), arenas());
        let groups: Vec<_> = (0..50).map(|_| duplicate(&world)).collect();
        for group in &groups {
            group.start_all_reduce(vec![1.0; 1 << 16], ReduceOp::Sum).unwrap().wait().unwrap();
        }
        let began = Instant::now();
        while usage() != before {
            assert!(
                began.elapsed() < Duration::from_secs(30),
                "{:?} grew from {before:?}",
                usage()
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        drop(groups);
        assert_eq!(arenas(), arenas_before);
    });
    assert_passed(&outputs, &[]);
}

#[test]
fn a_forked_child_cannot_use_or_harm_its_parents_communicator() {
    let outputs = processes(2, plain, |child| {
        let world = child.join();
        let mut kept = ringfence::SharedBuffer::<u8>::zeroed(1).unwrap();
        kept[0] = 7;
        // SAFETY: no other thread of this process is doing anything.
        let forked = unsafe { libc::fork() };
        if forked == 0 {
            let refused = world.barrier().is_err_and(|error| error.to_string().contains("forked"));
            world.abort("from the child");
            drop((world, kept));
            let own = Communicator::join(&UniqueId::new().unwrap(), 0, 1, common::options());
            std::process::exit(i32::from(
                !refused || own.and_then(|own| checked_sum(&own, 9)).is_err(),
            ));
        }
        let mut status = -1;
        // SAFETY: `status` is a live integer.
        unsafe { libc::waitpid(forked, &raw mut status, 0) };
        assert_eq!((status, kept[0], checked_sum(&world, 1000)), (0, 7, Ok(())));
    });
    assert_passed(&outputs, &[]);
}

#[test]
fn an_id_survives_as_bytes_and_other_bytes_are_refused() {
    let id = UniqueId::new().unwrap();
    assert_eq!(UniqueId::from_bytes(&id.to_bytes()), Ok(id));
    for bytes in [&[0; 128][..], &id.to_bytes()[..100], &[]] {
        assert_eq!(UniqueId::from_bytes(bytes).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

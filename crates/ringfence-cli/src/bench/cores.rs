//! Binds a rank to a core of its own, as mpirun does.

use std::collections::BTreeMap;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Takes a whole core if there is one for each rank, else a hardware thread, else nothing.
pub fn bind(rank: usize, ranks: usize) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let threads: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let mut cores = BTreeMap::<usize, Vec<usize>>::new();
    threads.iter().for_each(|&cpu| cores.entry(first_sibling(cpu)).or_default().push(cpu));
    let own = match cores.values().nth(rank) {
        Some(core) if ranks <= cores.len() => core.as_slice(),
        _ if ranks <= threads.len() => &threads[rank..=rank],
        _ => return,
    };
    let mut set = CpuSet::new();
    own.iter().for_each(|&cpu| set.set(cpu));
    // Unbound, the figures are only noisier.
    let _ = sched_setaffinity(None, &set);
}

fn first_sibling(cpu: usize) -> usize {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let list = std::fs::read_to_string(path).unwrap_or_default();
    list.trim().split([',', '-']).next().and_then(|first| first.parse().ok()).unwrap_or(cpu)
}

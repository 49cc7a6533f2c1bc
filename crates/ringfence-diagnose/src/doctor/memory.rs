//! Host memory: shared, free, allowed and lockable.

use std::path::Path;

use super::machine::field;
use super::{Checked, Machine, Outcome, Unchecked, size};

const GIB: u64 = 1 << 30;
/// Below this, registering NCCL's first buffers fails.
const LEAST_LOCKABLE: u64 = 64 << 20;

pub fn shared(machine: &Machine) -> Outcome {
    let (room, what) = if machine.is_live() {
        let stats = rustix::fs::statvfs("/dev/shm")
            .map_err(|error| Unchecked(format!("cannot read /dev/shm: {error}")))?;
        // A tmpfs of size 0 has no limit.
        ((stats.f_blocks > 0).then(|| stats.f_bavail.saturating_mul(stats.f_frsize)), "free")
    } else {
        (mounted_size(machine)?, "in all")
    };
    let Some(room) = room else { return Ok(Checked::new("/dev/shm has no small limit")) };
    let mut checked = Checked::new(format!("/dev/shm has {} {what}", size(room)));
    if room < GIB {
        checked.warn(format!("/dev/shm has only {} {what}; NCCL and data loaders need more, though ringfence does not", size(room)));
    }
    Ok(checked)
}

fn mounted_size(machine: &Machine) -> Result<Option<u64>, Unchecked> {
    let mounts = machine
        .read("proc/mounts")
        .or_else(|why| machine.read("proc/self/mounts").map_err(|_| why))?;
    // The last mount hides those before it.
    let options =
        mounts.lines().rev().find_map(
            |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, "/dev/shm", _, options, ..] => Some(options),
                _ => None,
            },
        );
    let options = options.ok_or_else(|| Unchecked("proc/mounts does not list /dev/shm".into()))?;
    let Some(limit) = options.split(',').find_map(|option| option.strip_prefix("size=")) else {
        return Ok(None);
    };
    let digits = limit.trim_end_matches(char::is_alphabetic);
    let unit = ["", "k", "m", "g", "t"]
        .iter()
        .position(|unit| limit[digits.len()..].eq_ignore_ascii_case(unit));
    let bytes = digits
        .parse::<u64>()
        .ok()
        .zip(unit)
        .map(|(count, unit)| count.saturating_mul(1 << (10 * unit)));
    let bytes =
        bytes.ok_or_else(|| Unchecked(format!("proc/mounts gives /dev/shm the size {limit:?}")))?;
    Ok((bytes > 0).then_some(bytes))
}

fn is_scarce(free: u64, total: u64) -> bool {
    free < GIB || free < total / 20
}

pub fn host(machine: &Machine) -> Outcome {
    let info = machine.read("proc/meminfo")?;
    let bytes = |key| {
        let kibibytes = field(&info, key).and_then(|value| value.parse::<u64>().ok());
        kibibytes
            .map(|count| count.saturating_mul(1024))
            .ok_or_else(|| Unchecked(format!("proc/meminfo lacks {key}")))
    };
    let (free, total) = (bytes("MemAvailable:")?, bytes("MemTotal:")?);
    let mut checked =
        Checked::new(format!("{} of the host's {} is available", size(free), size(total)));
    if is_scarce(free, total) {
        checked.warn(format!("only {}", checked.seen));
    }
    Ok(checked)
}

/// What the two versions of cgroups call a thing.
struct Hierarchy {
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    events: &'static str,
    cache: &'static str,
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        events: "memory.events",
        cache: "file ",
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        events: "memory.oom_control",
        cache: "total_cache ",
    },
];

pub fn cgroup(machine: &Machine) -> Outcome {
    let own = machine.read("proc/self/cgroup").unwrap_or_default();
    let mut checked = Checked::new("the cgroup has room, and nothing in it was killed for memory");
    let mut any_read = false;
    for names in &HIERARCHIES {
        let mut paths = own.lines().filter_map(|line| {
            line.split_once(':')?.1.strip_prefix(names.controller)?.strip_prefix(":/")
        });
        let mut is_innermost = true;
        // Every ancestor's limit holds too.
        for group in Path::new(paths.next().filter(|path| !path.contains("..")).unwrap_or_default())
            .ancestors()
        {
            let file =
                |name| Path::new(names.mount).join(group).join(name).to_string_lossy().into_owned();
            let count =
                |name, key| field(&machine.read(&file(name)).ok()?, key)?.parse::<u64>().ok();
            let kills = count(names.events, "oom_kill ");
            any_read |= kills.is_some() || machine.has(&file(names.limit));
            if let Some(kills @ 1..) = kills.filter(|_| is_innermost) {
                checked.warn(format!(
                    "the out-of-memory killer has ended processes in this cgroup ({kills} so far)"
                ));
            }
            is_innermost &= kills.is_none();
            if let Some(limit) = machine.number(&file(names.limit)) {
                let used = machine.number(&file(names.usage)).unwrap_or(0);
                let free = limit.saturating_sub(
                    used.saturating_sub(count("memory.stat", names.cache).unwrap_or(0)),
                );
                if is_scarce(free, limit) {
                    checked.warn(format!(
                        "only {} of the cgroup's limit of {} is left",
                        size(free),
                        size(limit)
                    ));
                }
            }
        }
    }
    any_read
        .then_some(checked)
        .ok_or_else(|| Unchecked("sys/fs/cgroup shows no memory controller".into()))
}

pub fn lockable(machine: &Machine) -> Outcome {
    if super::network::rdma_devices(machine)?.is_empty() {
        return Ok(Checked::new("no RDMA device needs locked memory"));
    }
    let limits = machine.read("proc/self/limits")?;
    let limit = field(&limits, "Max locked memory").unwrap_or_default();
    let mut checked = Checked::new("locked memory is unlimited");
    if limit != "unlimited" {
        let bytes = limit
            .parse()
            .map_err(|_| Unchecked("proc/self/limits gives no limit on locked memory".into()))?;
        let message =
            format!("this host has RDMA devices, but a process may lock only {}", size(bytes));
        if bytes < LEAST_LOCKABLE { checked.error(message) } else { checked.warn(message) }
    }
    Ok(checked)
}

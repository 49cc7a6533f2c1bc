//! `doctor` on copied trees and on libraries.

use std::fs;
use std::path::Path;

use ringfence_diagnose::doctor::{Architecture, Driver, Gpu, Library, Machine, examine};
use serde_json::Value;
use tempfile::TempDir;

const GPU_NODE: &str = "sys/bus/pci/devices/0000:41:00.0/numa_node";
const HAS_MEMORY: &str = "sys/devices/system/node/has_memory";
const HAS_CPU: &str = "sys/devices/system/node/has_cpu";
const PORT_STATE: &str = "sys/class/infiniband/mlx5_0/ports/1/state";

const HEALTHY: &[(&str, &str)] = &[
    ("sys/devices/system/node/online", "0-1"),
    (HAS_CPU, "0-1"),
    (HAS_MEMORY, "0-1"),
    ("sys/bus/pci/devices/0000:41:00.0/vendor", "0x10de"),
    ("sys/bus/pci/devices/0000:41:00.0/class", "0x030200"),
    (GPU_NODE, "1"),
    ("sys/class/net/lo/operstate", "unknown"),
    ("sys/class/net/docker0/operstate", "up"),
    ("sys/class/net/eth0/operstate", "up"),
    ("sys/class/net/eth0/device/vendor", "0x15b3"),
    ("sys/class/net/eth1/operstate", "down"),
    (PORT_STATE, "4: ACTIVE"),
    ("sys/class/infiniband/mlx5_0/ports/1/counters/link_downed", "0"),
    ("sys/fs/cgroup/memory.max", "max"),
    ("sys/fs/cgroup/memory.events", "oom 0\noom_kill 0"),
    ("proc/self/status", "Name:\tpython\nMems_allowed_list:\t0-1"),
    (
        "proc/self/limits",
        "Max locked memory         unlimited            unlimited            bytes",
    ),
    ("proc/meminfo", "MemTotal:       263000000 kB\nMemAvailable:   200000000 kB"),
    (
        "proc/mounts",
        "tmpfs /dev/shm tmpfs rw,size=65536k 0 0\ntmpfs /dev/shm tmpfs rw,size=16g 0 0",
    ),
    ("proc/net/route", "Iface\tDestination\neth0\t00000000\ndocker0\t000011AC\nbr-0a1b\t000012AC"),
    (
        "proc/net/tcp",
        "sl local_address rem_address st\n0: 0100007F:733C 0100007F:9000 06\n1: 00000000:0016 00000000:0000 0A",
    ),
    (
        "proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23",
    ),
    ("proc/sys/kernel/hostname", "n1"),
    ("etc/hosts", "127.0.0.1 localhost # n1\n192.0.2.1 n1.example n1"),
];

type Pairs<'a> = &'a [(&'a str, &'a str)];

fn tree(files: Pairs<'_>, ending: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n").replace('\n', ending)).unwrap();
    }
    root
}

fn machine(root: &Path, variables: Pairs<'_>) -> Machine {
    Machine::copied(
        root,
        variables.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
    )
}

fn report(machine: &Machine) -> Value {
    serde_json::to_value(examine(machine)).unwrap()
}

/// Each finding as `severity id`.
fn findings(machine: &Machine) -> String {
    let name = |finding: &Value| {
        assert!(finding["fix"].as_str().unwrap().len() > 20);
        format!("{} {}", finding["severity"].as_str().unwrap(), finding["id"].as_str().unwrap())
    };
    report(machine)["findings"].as_array().unwrap().iter().map(name).collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn assert_finds(changes: Pairs<'_>, variables: Pairs<'_>, expected: &str) {
    for ending in ["\n", "\r\n"] {
        let root = tree(&[HEALTHY, changes].concat(), ending);
        assert_eq!(findings(&machine(root.path(), variables)), expected);
    }
}

#[test]
fn a_healthy_machine_has_no_findings() {
    assert_finds(&[], &[], "");
    let job = [
        ("NCCL_SOCKET_IFNAME", "^docker,lo"),
        ("GLOO_SOCKET_IFNAME", "eth0"),
        ("MASTER_PORT", "29500"),
        ("LOCAL_WORLD_SIZE", "1"),
    ];
    assert_finds(&[], &job, "");
}

#[test]
fn what_cannot_be_read_is_never_passed() {
    let root = tree(&[("proc/meminfo", "garbage")], "\n");
    let report = report(&machine(root.path(), &[]));
    assert_eq!(
        (&report["findings"], &report["passed"]),
        (&Value::Array(vec![]), &Value::Array(vec![]))
    );
    assert_eq!(report["not_checked"].as_array().unwrap().len(), 15);
}

#[test]
fn numa_nodes() {
    assert_finds(&[(HAS_MEMORY, "0")], &[], "error memoryless-numa");
    assert_finds(&[("proc/self/status", "Mems_allowed_list:\t0")], &[], "error memoryless-numa");
    assert_finds(&[(HAS_CPU, "0")], &[], "warning memoryless-numa");
    assert_finds(&[(HAS_MEMORY, "1")], &[], "warning memoryless-numa");
    assert_finds(&[(GPU_NODE, "-1"), (HAS_CPU, "0")], &[], "");
    assert_finds(&[("sys/devices/system/node/online", "0-8")], &[], "");
    let by_meminfo = [
        (HAS_MEMORY, "?"),
        ("sys/devices/system/node/node0/meminfo", "Node 0 MemTotal:  131072000 kB"),
        ("sys/devices/system/node/node1/meminfo", "Node 1 MemTotal:          0 kB"),
    ];
    assert_finds(&by_meminfo, &[], "error memoryless-numa");
}

#[test]
fn host_memory() {
    assert_finds(
        &[("proc/mounts", "shm /dev/shm tmpfs rw,size=65536k,inode64 0 0")],
        &[],
        "warning shm-too-small",
    );
    assert_finds(
        &[("proc/meminfo", "MemTotal: 263000000 kB\nMemAvailable: 3000000 kB")],
        &[],
        "warning out-of-memory",
    );
    assert_finds(&[("sys/fs/cgroup/memory.events", "oom_kill 2")], &[], "warning out-of-memory");
    let full = [
        ("proc/self/cgroup", "0::/job/step"),
        ("sys/fs/cgroup/job/memory.max", "68719476736"),
        ("sys/fs/cgroup/job/memory.current", "68700000000"),
    ];
    assert_finds(&full, &[], "warning out-of-memory");
    assert_finds(
        &[&full[..], &[("sys/fs/cgroup/job/memory.stat", "anon 1\nfile 60000000000")]].concat(),
        &[],
        "",
    );
    assert_finds(
        &[("proc/self/limits", "Max locked memory  65536  65536  bytes")],
        &[],
        "error memlock-limit",
    );
}

#[test]
fn interfaces() {
    for (variable, value) in [
        ("NCCL_SOCKET_IFNAME", "ib"),
        ("NCCL_SOCKET_IFNAME", "=eth"),
        ("GLOO_SOCKET_IFNAME", "eth"),
        ("RINGFENCE_IFNAME", "eth1"),
    ] {
        assert_finds(&[], &[(variable, value)], "error wrong-interface");
    }
    assert_finds(&[], &[("RINGFENCE_IFNAME", "ib0, eth0")], "");
    let bridge = [("sys/class/net/br-0a1b/operstate", "up")];
    assert_finds(&bridge, &[], "warning wrong-interface");
    assert_finds(&bridge, &[("NCCL_SOCKET_IFNAME", "eth")], "");
    let loopback = [("etc/hosts", "127.0.1.1\tn1")];
    assert_finds(&loopback, &[], "warning wrong-interface");
    assert_finds(&loopback, &[("GLOO_SOCKET_IFNAME", "eth0")], "");
}

#[test]
fn ports_and_links() {
    assert_finds(&[], &[("MASTER_PORT", "22")], "error port-in-use");
    assert_finds(
        &[("proc/net/tcp6", "0: 00000000000000000000000000000000:733C 0:0000 0A")],
        &[],
        "warning port-in-use",
    );
    assert_finds(&[(PORT_STATE, "1: DOWN")], &[], "error network-fault");
    assert_finds(
        &[("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN")],
        &[],
        "warning network-fault",
    );
    assert_finds(
        &[("sys/class/infiniband/mlx5_0/ports/1/counters/link_downed", "7")],
        &[],
        "warning network-fault",
    );
}

#[test]
fn gpus_as_files_show_them() {
    assert_finds(&[], &[("LOCAL_WORLD_SIZE", "2")], "error duplicate-gpu");
    assert_finds(&[], &[("CUDA_VISIBLE_DEVICES", "0, 0")], "error duplicate-gpu");
    assert_finds(&[("sys/bus/pci/devices/0000:41:00.0/revision", "0xff")], &[], "error gpu-fault");
    let old = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  470.82.01  Release Build";
    assert_finds(&[("proc/driver/nvidia/version", old)], &[], "warning driver-too-old");
}

#[test]
fn gpus_as_the_driver_shows_them() {
    let root = tree(HEALTHY, "\n");
    let good = || Gpu {
        uuid: [1; 16],
        architecture: Architecture(90),
        free_bytes: 79 << 30,
        total_bytes: 80 << 30,
        uncorrected_errors: Some(0),
    };
    let finds = |second| {
        let mut machine = machine(root.path(), &[("LOCAL_WORLD_SIZE", "1")]);
        machine.driver = Ok(Driver { cuda_version: 12080, gpus: vec![Ok(good()), second] });
        findings(&machine)
    };
    assert_eq!(finds(Ok(good())), "");
    assert_eq!(finds(Ok(Gpu { uncorrected_errors: Some(2), ..good() })), "error gpu-fault");
    assert_eq!(finds(Err("unknown error".into())), "error gpu-fault");
    assert_eq!(finds(Ok(Gpu { free_bytes: 9 << 30, ..good() })), "warning out-of-memory");
}

/// An image's kind, architecture and flags.
type Image = (u16, u32, u64);
const PTX: u16 = 1;
const CUBIN: u16 = 2;
const EXACT: u64 = 1 << 20;

fn container(images: &[Image]) -> Vec<u8> {
    let entry = |&(kind, architecture, flags): &Image| {
        let mut entry = vec![0; 64 + 8];
        entry[..2].copy_from_slice(&kind.to_le_bytes());
        (entry[4], entry[8]) = (64, 8);
        entry[28..32].copy_from_slice(&architecture.to_le_bytes());
        entry[40..48].copy_from_slice(&flags.to_le_bytes());
        entry
    };
    let body: Vec<_> = images.iter().flat_map(entry).collect();
    [&b"\x50\xed\x55\xba\x01\0\x10\0"[..], &(body.len() as u64).to_le_bytes(), &body, &[0; 8]]
        .concat()
}

fn elf(fatbin: &[u8], constants: &str) -> Vec<u8> {
    let sections = [
        (0, &b""[..]),
        (1, b"\0.shstrtab\0.nv_fatbin\0.rodata\0"),
        (11, fatbin),
        (22, constants.as_bytes()),
    ];
    let mut file = vec![0; 64 * (1 + sections.len())];
    file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    (file[40], file[58], file[60], file[62]) = (64, 64, sections.len() as u8, 1);
    for (index, (name, bytes)) in sections.into_iter().enumerate() {
        let (header, start) = (64 * (1 + index), file.len() as u64);
        (file[header], file[header + 4]) = (name, 3);
        file[header + 24..header + 32].copy_from_slice(&start.to_le_bytes());
        file[header + 32..header + 40].copy_from_slice(&(bytes.len() as u64).to_le_bytes());
        file.extend(bytes);
    }
    file
}

fn library_findings(file: &[u8], gpu: u32) -> std::io::Result<String> {
    let root = tree(HEALTHY, "\n");
    fs::write(root.path().join("lib.so"), file)?;
    let mut machine = machine(root.path(), &[]);
    machine.libraries.push(Library::read(&root.path().join("lib.so"))?);
    machine.architectures.push(Architecture(gpu));
    Ok(findings(&machine))
}

#[test]
fn a_library_needs_code_that_the_gpu_can_run() {
    let on = |gpu, images: &[Image]| library_findings(&elf(&container(images), ""), gpu).unwrap();
    assert_eq!(on(86, &[(CUBIN, 80, 0)]), "");
    assert_eq!(on(80, &[(CUBIN, 86, 0)]), "error missing-gpu-arch");
    assert_eq!(on(120, &[(CUBIN, 90, 0), (CUBIN, 100, 0)]), "error missing-gpu-arch");
    assert_eq!(on(120, &[(CUBIN, 90, 0), (PTX, 90, 0)]), "warning missing-gpu-arch");
    assert_eq!(on(90, &[(PTX, 120, 0)]), "error missing-gpu-arch");
    assert_eq!(on(100, &[(CUBIN, 100, EXACT)]), "");
    assert_eq!(on(103, &[(CUBIN, 100, EXACT), (PTX, 100, EXACT)]), "error missing-gpu-arch");
}

#[test]
fn a_few_tuned_kernels_neither_make_nor_break_a_library() {
    let fatbin =
        [container(&[(CUBIN, 90, 0)]).repeat(12), container(&[(CUBIN, 100, EXACT)]).repeat(20)]
            .concat();
    assert_eq!(library_findings(&elf(&fatbin, ""), 90).unwrap(), "");
    assert_eq!(library_findings(&elf(&fatbin, ""), 100).unwrap(), "error missing-gpu-arch");
}

#[test]
fn a_library_needs_a_driver_for_its_cuda() {
    let built_with = |cuda| {
        elf(
            &container(&[(CUBIN, 90, 0)]),
            &format!("NCCL version %s\0NCCL version 2.28.9+cuda{cuda}\0"),
        )
    };
    assert_eq!(library_findings(&built_with("12.9"), 90).unwrap(), "");
    assert_eq!(library_findings(&built_with("13.0"), 90).unwrap(), "error driver-too-old");
}

#[test]
fn a_damaged_library_is_refused() {
    let fatbin = container(&[(CUBIN, 90, 0)]);
    let whole = elf(&fatbin, "x");
    for kept in (0..whole.len()).step_by(29) {
        assert!(library_findings(&whole[..kept], 90).is_err(), "{kept}");
    }
    // The magic, the body's size, and an entry's header size.
    for (at, byte) in [(0, 1), (15, 0xff), (20, 0)] {
        let mut damaged = fatbin.clone();
        damaged[at] = byte;
        let error = library_findings(&elf(&damaged, ""), 90).unwrap_err();
        assert!(error.to_string().starts_with("its GPU code is damaged"), "{error}");
    }
}

//! `ringfence doctor`, as a user runs it. Its checks are tested in ringfence-diagnose.

use std::fs;
use std::process::Command;

use serde_json::Value;

fn doctor(arguments: &[&str], variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringfence"));
    let output = command
        .arg("doctor")
        .args(arguments)
        .env_clear()
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// The messages under `list` that have this id, from a live run.
fn live(variables: &[(&str, &str)], list: &str, id: &str) -> Vec<String> {
    let report: Value = serde_json::from_str(&doctor(&["--format", "json"], variables).1).unwrap();
    let entries = report[list].as_array().unwrap().iter().filter(|entry| entry["id"] == id);
    entries.map(|entry| entry["message"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_copied_tree_is_judged_by_its_files_alone() {
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, text| {
        let path = root.path().join("sys").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    write("devices/system/node/online", "0-1\n");
    write("devices/system/node/has_memory", "0-1\n");
    for (name, text) in [("vendor", "0x10de\n"), ("class", "0x030200\n"), ("numa_node", "1\n")] {
        write(&format!("bus/pci/devices/0000:41:00.0/{name}"), text);
    }
    let arguments = ["--root", root.path().to_str().unwrap()];
    let (status, text) = doctor(&arguments, &[]);
    assert_eq!(status, Some(0));
    assert!(
        text.ends_with("errors: 0, warnings: 0, not checked: 14\n") && !text.contains("all-reduce"),
        "{text}"
    );

    write("devices/system/node/has_memory", "0\n");
    let (status, text) = doctor(&arguments, &[]);
    assert_eq!(status, Some(1));
    let expected = "error[memoryless-numa]: GPU 0000:41:00.0 is on NUMA node 1, which has no memory\n  fix: Set NCCL_CUMEM_HOST_ENABLE=0";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn a_live_run_ends_with_a_real_all_reduce() {
    let passed = live(&[], "passed", "all-reduce");
    for (message, transport) in passed[..2].iter().zip(["shm", "tcp"]) {
        assert!(
            message.ends_with(&format!("(transport {transport}) gave the right sums")),
            "{passed:?}"
        );
    }
    let failed = live(&[("RINGFENCE_LOG", "inof")], "findings", "all-reduce");
    assert!(failed[0].contains("RINGFENCE_LOG is \"inof\""), "{failed:?}");
}

#[test]
fn under_a_launcher_each_copy_tries_its_own_host() {
    let one_of_two_hosts = [
        ("OMPI_COMM_WORLD_RANK", "0"),
        ("OMPI_COMM_WORLD_SIZE", "2"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "1"),
    ];
    assert_eq!(live(&one_of_two_hosts, "findings", "all-reduce"), [""; 0]);
}

#[test]
fn a_port_that_is_really_taken_and_a_bad_schedule_are_found() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    let taken = live(&[("MASTER_PORT", &port)], "findings", "port-in-use");
    assert_eq!(taken, [format!("another process listens on MASTER_PORT, {port}")]);

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ring.xml"), "<algo").unwrap();
    let unsafe_files = live(
        &[("MSCCL_XML_FILES", folder.path().to_str().unwrap())],
        "findings",
        "illegal-address",
    );
    assert!(
        unsafe_files[0].contains("ring.xml, in MSCCL_XML_FILES, is not safe to run"),
        "{unsafe_files:?}"
    );
}

#[test]
fn wrong_usage_exits_with_2_and_says_why() {
    let cases = [
        (["--root", "src"], "it is not a folder that holds proc/ or sys/"),
        (["--library", "Cargo.toml"], "it is not a whole 64-bit ELF file"),
        (["--library", "gone.so"], "No such file"),
        (["--arch", "hopper"], "expected an architecture such as sm_90"),
    ];
    for (arguments, why) in cases {
        let (status, text) = doctor(&arguments, &[]);
        assert!(status == Some(2) && text.contains(why), "{text}");
    }
}

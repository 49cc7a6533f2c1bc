//! `ringfence tune`, and jobs that use its file.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

const RING: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/schedules/ring_all_reduce_2.xml");

fn ringfence(folder: &Path, arguments: &str, tuning: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringfence"));
    command.current_dir(folder).args(arguments.split(' '));
    command.env("RINGFENCE_SCHEDULES", RING).env("RINGFENCE_TUNING", tuning).output().unwrap()
}

fn results(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["results"].as_array().unwrap().clone()
}

#[test]
fn a_job_runs_what_tune_found_best() {
    let folder = tempfile::tempdir().unwrap();
    let found = results(ringfence(folder.path(), "tune all_reduce gather -e 4K --format json", ""));
    let ran = results(ringfence(
        folder.path(),
        "bench all_reduce -b 256 -e 4K -f 4 --format json",
        "ringfence-tuning.json",
    ));
    assert_eq!((found.len(), ran.len()), (6, 3));
    for (found, ran) in found.iter().zip(&ran) {
        assert!(
            found["best"].as_str().unwrap().contains(ran["algorithm"].as_str().unwrap()),
            "{found} {ran}"
        );
        assert_eq!((&found["bytes"], &ran["wrong"]), (&ran["bytes"], &json!(0)));
    }
}

#[test]
fn rules_choose_among_built_ins_and_schedules_by_size() {
    let folder = tempfile::tempdir().unwrap();
    let rules = json!({"format": "ringfence-tuning", "version": 1, "rules": [
        {"collective": "all_reduce", "ranks": 4, "algorithm": "one-shot", "slice_bytes": 64},
        {"collective": "all_reduce", "ranks": 2, "max_bytes": 1024, "algorithm": "two-shot", "slice_bytes": 100},
        {"collective": "all_reduce", "ranks": 2, "max_bytes": 8192, "schedule": "ring"},
        {"collective": "all_reduce", "ranks": 2, "algorithm": "one-shot", "slice_bytes": 4096},
    ]});
    std::fs::write(folder.path().join("rules.json"), rules.to_string()).unwrap();
    let ran = results(ringfence(
        folder.path(),
        "bench all_reduce -b 1K -e 64K -f 8 --format json",
        "rules.json",
    ));
    let served = Vec::from_iter(
        ran.iter().map(|row| (row["algorithm"].as_str().unwrap(), row["wrong"].as_u64().unwrap())),
    );
    assert_eq!(served, [("two-shot", 0), ("ring", 0), ("one-shot", 0)]);
}

#[test]
fn a_missing_file_and_an_unwritable_one_are_named() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, status, words) in [
        ("bench all_reduce", 1, "RINGFENCE_TUNING: cannot use gone.json"),
        ("tune -o no/such.json", 2, "cannot write no/such.json"),
    ] {
        let output = ringfence(folder.path(), arguments, "gone.json");
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() >= Some(status) && stderr.contains(words), "{stderr}");
    }
}

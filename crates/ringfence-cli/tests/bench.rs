//! `ringfence bench` on real processes.

#[path = "../../ringfence-nccl/tests/built/mod.rs"]
mod built;
#[path = "../../ringfence-gpu/stand-in/mod.rs"]
mod stand_in;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use built::{LIBNCCL, cc, stdout_of};
use ringfence_plan::Placement;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const RINGFENCE: &str = env!("CARGO_BIN_EXE_ringfence");
const RING: &str = "../../examples/schedules/ring_all_reduce_4.xml";
const COLLECTIVES: [&str; 11] = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "all_to_allv",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "sendrecv",
    "barrier",
];

/// With one timed call, as no test looks at speed.
fn bench(flags: &str) -> Command {
    let mut command = Command::new(RINGFENCE);
    command.args(["bench", "-n", "1", "-w", "0"]).args(flags.split_whitespace());
    command
}

fn on_gpu(flags: &str) -> Command {
    let mut command = bench(&format!("--device cuda {flags}"));
    command.env("LD_LIBRARY_PATH", stand_in::folder());
    command
}

/// The rows of a run, which must all be right.
#[track_caller]
fn rows(command: &mut Command) -> Vec<Value> {
    let report: Value =
        serde_json::from_str(&stdout_of(command.args(["--format", "json"]))).unwrap();
    let rows = report["results"].as_array().unwrap().clone();
    assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{command:?}: {report}");
    rows
}

fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

#[track_caller]
fn failure(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn every_collective_is_right_at_awkward_counts_and_every_root() {
    for collective in COLLECTIVES {
        for flags in ["--ranks 1", "--ranks 3", "--buffers shared"] {
            let rows =
                rows(&mut bench(&format!("{collective} {flags} --counts 0,1,7,20011 -r all")));
            let in_place = !["all_to_allv", "sendrecv", "barrier"].contains(&collective);
            assert!(rows[0]["out_of_place_us"].is_f64());
            assert_eq!(rows[0]["in_place_us"].is_f64(), in_place, "{collective}");
        }
    }
}

#[test]
fn every_type_and_operator_is_exact_even_in_a_ring_that_rounds_at_each_hop() {
    let every = "-d all -o all --counts 301";
    for flags in ["reduce_scatter --ranks 3", &format!("all_reduce --schedule {RING}")] {
        assert_eq!(rows(&mut bench(&format!("{flags} {every}"))).len(), 6 * 6 + 8 * 9 + 7);
    }
}

#[test]
fn the_json_has_the_documented_fields_and_nccl_tests_bandwidths() {
    let text =
        stdout_of(&mut bench("all_gather --ranks 4 -b 1K -e 16K -f 4 -d half --format json"));
    let report: Value = serde_json::from_str(&text).unwrap();
    let rows = report["results"].as_array().unwrap();
    assert_eq!(
        json!([report["collective"], report["ranks"], report["device"]]),
        json!(["all_gather", 4, "cpu"])
    );
    assert_eq!(column(rows, "bytes"), json!([1024, 4096, 16384]));
    assert_eq!(column(rows, "count"), json!([128, 512, 2048]));
    assert_eq!(json!([rows[0]["dtype"], rows[0]["op"]]), json!(["half", "none"]));
    let number = |name: &str| rows[0][name].as_f64().unwrap();
    assert!((number("algbw_gbps") * number("out_of_place_us") - 1.024).abs() < 1e-9);
    assert!((number("busbw_gbps") / number("algbw_gbps") - 0.75).abs() < 1e-9);
    assert!(!rows[0]["algorithm"].as_str().unwrap().is_empty());
}

#[test]
fn the_table_has_nccl_tests_columns_and_takes_its_flags() {
    let flags = "reduce -t 1 -g 1 --minbytes 8 --maxbytes 24 --stepbytes 8 --datatype int32 --op max --root 1";
    let text = stdout_of(&mut bench(flags));
    let table: Vec<Vec<_>> = text
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(table.iter().map(Vec::len).collect::<Vec<_>>(), [13; 3]);
    assert_eq!(table[2][..5], ["24", "6", "int32", "max", "1"]);
    assert_eq!((table[2][8], table[2][12]), ("0", "0"));
    assert!(text.contains("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : "), "{text}");
    assert!(stdout_of(&mut bench("all_reduce -e 8 -c 0")).contains("values : N/A"));
}

#[test]
fn a_schedules_name_stays_text_in_the_table_and_the_csv() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let ring = fs::read_to_string(RING).unwrap();
    fs::write(&file, ring.replace("name=\"ring\"", "name=\"=a,&quot;b&#10;c\"")).unwrap();
    let run = |flags| stdout_of(bench(flags).arg("--schedule").arg(file.path()));
    assert!(run("all_reduce -e 8").contains("# algorithm: =a,\"b"));
    let csv = run("all_reduce -e 8 --percentiles --format csv");
    let lines: Vec<_> = csv.lines().collect();
    assert!(lines.len() == 2 && lines[1].starts_with("8,2,float,sum,,\"'=a,\"\"b"), "{csv}");
    assert_eq!(lines[1].split(',').count(), lines[0].split(',').count() + 1);
}

#[test]
fn it_joins_a_launchers_job() {
    let flags = ["bench", "all_reduce", "-e", "64", "--percentiles", "--format", "json"];
    let text =
        stdout_of(Command::new(RINGFENCE).args(["run", "--ranks", "3", RINGFENCE]).args(flags));
    let report: Value = serde_json::from_str(text.strip_prefix("[rank 0] ").unwrap()).unwrap();
    let percentiles = &report["results"][0]["percentiles"];
    assert_eq!(report["ranks"], 3);
    assert!(percentiles["p50_us"].as_f64().unwrap() <= percentiles["max_us"].as_f64().unwrap());
}

#[test]
fn two_collectives_run_at_once_on_one_group_or_two() {
    let param = "all_to_allv --ranks 16 -b 256K -e 1M -f 4 --pair 1 --collective-pair all_to_allv \
                 --collective-pair-size 8K --overlap-pair-pgs 1";
    for (flags, bytes) in
        [(param, 8192), ("all_reduce -b 64 -e 64 --pair --collective-pair sendrecv", 64)]
    {
        for row in rows(&mut bench(flags)) {
            assert_eq!(json!([row["pair"]["bytes"], row["pair"]["wrong"]]), json!([bytes, 0]));
            assert!(row["pair"]["out_of_place_us"].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn a_plot_shows_this_run_another_and_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let other = stdout_of(&mut bench("all_reduce -e 1K --format json"));
    fs::write(folder.path().join("a<b>.json"), format!("\u{feff}{other}")).unwrap();
    let rows =
        rows(bench("all_reduce -b 0 -e 1K --plot out.svg --beside a<b>.json").current_dir(&folder));
    assert!(rows.iter().all(|row| row["copy_us"].is_f64()));
    let svg = fs::read_to_string(folder.path().join("out.svg")).unwrap();
    for text in ["ringfence", "a&lt;b&gt;", "limit", "latency", "bandwidth"] {
        assert!(svg.contains(text), "{text}");
    }
}

#[test]
fn an_nccl_library_runs_every_collective_type_and_operator() {
    for collective in COLLECTIVES {
        let every = if collective == "all_reduce" { "-d all -o all" } else { "-r 1" };
        let flags = format!("{collective} --ranks 3 --counts 0,101 {every} --library");
        assert_eq!(rows(bench(&flags).arg(&*LIBNCCL))[0]["algorithm"], "nccl 2.28.9");
    }
}

#[test]
fn one_wrong_element_an_overrun_and_a_spoilt_input_are_each_counted() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("faulty.so");
    stdout_of(cc(&library).args(["-shared", "-fPIC", "tests/faulty_nccl.c"]));
    let flags = "all_reduce --counts 10,9001,9002,9003,9004 --format json --library";
    let output = bench(flags).arg(&library).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    // Two ranks make each mistake, out of place and in place.
    assert_eq!(column(report["results"].as_array().unwrap(), "wrong"), json!([0, 4, 4, 4, 4]));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("error: 16 elements were wrong\n"));

    let (status, stderr) = failure(on_gpu("all_reduce --counts 9004 --library").arg(&library));
    assert_eq!((status, &*stderr), (1, "error: 4 elements were wrong\n"));
}

#[test]
fn every_collective_graphs_pairs_and_schedules_run_on_the_stand_in_gpu() {
    for collective in COLLECTIVES {
        rows(
            on_gpu(&format!("{collective} --ranks 3 --counts 0,9001 -r 1"))
                .env("STAND_IN_GPUS", "2"),
        );
    }
    // Longer than the window through which results are read back.
    assert!(rows(&mut on_gpu("all_gather --counts 1200007 --limit"))[0]["copy_us"].is_f64());
    rows(&mut on_gpu("all_reduce --counts 301 -G 2"));
    rows(&mut on_gpu("all_reduce_rms_norm -d bfloat16 --counts 7,9000 -G 2"));
    rows(&mut on_gpu("all_reduce_quantized -d bfloat16 --counts 7,9000 -G 2"));
    rows(on_gpu("all_to_allv --counts 301 --library").arg(&*LIBNCCL));
    assert_eq!(
        rows(&mut on_gpu("all_to_allv -e 8 --pair --overlap-pair-pgs"))[0]["pair"]["wrong"],
        0
    );
    assert_eq!(
        rows(&mut on_gpu(&format!("all_reduce -e 8 --schedule {RING}")))[0]["algorithm"],
        "ring"
    );
}

#[test]
fn bad_input_gets_one_sentence() {
    for (flags, status, words) in [
        (
            &*format!("all_reduce --ranks 2 --schedule {RING}"),
            2,
            "is for 4 ranks, but this job has 2",
        ),
        (&format!("all_gather --schedule {RING}"), 2, "is for all_reduce, not all_gather"),
        ("all_reduce --schedule absent.xml", 2, "absent.xml"),
        ("all_reduce --library absent.so", 2, "absent.so"),
        ("all_reduce --library Cargo.toml", 2, "as an NCCL library"),
        ("all_reduce --device cuda", 1, "--device cuda needs a GPU"),
        ("all_reduce -b 2K -e 1K", 2, "more than -e"),
        ("all_reduce -i 0", 2, "more than 100000 sizes"),
        ("all_reduce --ranks 64 -e 1024G", 2, "are available"),
        ("all_reduce -o bxor", 2, "bxor is not defined for float"),
        ("broadcast -r 2", 2, "root 2 is out of range"),
        ("all_reduce -G 1", 2, "-G needs --device cuda"),
        ("all_reduce --plot absent/a.svg", 2, "does not exist"),
        ("all_reduce --plot a.svg --beside Cargo.toml", 2, "as the JSON of a run"),
    ] {
        let (found, stderr) = failure(bench(flags).env("CUDA_VISIBLE_DEVICES", ""));
        assert!(
            found == status && stderr.lines().count() == 1 && stderr.contains(words),
            "{flags}: {stderr}"
        );
    }
    let (status, stderr) = failure(bench("all_reduce --ranks 4").env("RINGFENCE_TIMEOUT", "soon"));
    assert!(
        status == 1 && stderr.lines().count() == 1 && stderr.contains("RINGFENCE_TIMEOUT"),
        "{stderr}"
    );
}

#[test]
fn a_defective_schedule_is_refused_with_its_report() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, fs::read_to_string(RING).unwrap().replacen("\"rrs\"", "\"rcs\"", 1)).unwrap();
    let (status, stderr) = failure(bench("all_reduce --schedule").arg(file.path()));
    assert!(status == 1 && stderr.contains("error[") && stderr.contains("<step"), "{stderr}");
}

#[test]
fn a_killed_rank_is_named_and_a_killed_launcher_leaves_no_rank() {
    for victim in [Some(1), None] {
        let mut command = Command::new(RINGFENCE);
        command.args(["bench", "barrier", "--ranks", "3", "-n", "4000000000"]);
        let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(launcher.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        let ranks =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", launcher.id())).unwrap();
        let pid = victim.map_or(launcher.id() as i32, |rank| {
            ranks.split(' ').nth(rank).unwrap().parse().unwrap()
        });
        kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
        // The pipes close only when every rank has ended.
        let output = launcher.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), victim.map(|_| 1));
        assert_eq!(
            stderr.contains(&format!("rank 1 (pid {pid}) was killed")),
            victim.is_some(),
            "{stderr}"
        );
    }
}

#[test]
fn every_good_schedule_of_the_corpus_runs_at_counts_that_do_and_do_not_divide() {
    let corpus = Path::new("../../../shared/msccl/corpus");
    let Ok(manifest) = fs::read_to_string(corpus.join("MANIFEST.tsv")) else {
        return writeln!(std::io::stderr(), "SKIPPED: the outside corpus is absent").unwrap();
    };
    let entries = manifest.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    let good: Vec<_> =
        entries.filter(|e| e[3] == "ok" && e[2].parse::<u32>().unwrap() <= 16).collect();
    assert!(good.len() > 50);
    for entry in good {
        let file = corpus.join(entry[0]);
        let schedule = ringfence_plan::Schedule::load(&file).unwrap();
        let chunks =
            [Placement::InPlace, Placement::OutOfPlace].iter().find_map(|&p| schedule.plan(p));
        let chunks = chunks.unwrap().plan().chunks;
        let flags =
            format!("{} --counts 1,{},{} --schedule", entry[1], 2 * chunks, 2 * chunks + 37);
        for row in rows(bench(&flags).arg(&file)) {
            assert_eq!(row["algorithm"], schedule.name(), "{file:?}");
        }
    }
}

#[test]
fn the_fused_and_the_quantized_all_reduce_are_checked_in_their_three_types() {
    let flags = "--ranks 3 -d all --counts 0,7,20011 --row-length 1500";
    for (collective, longest) in [("all_reduce_rms_norm", 19_500), ("all_reduce_quantized", 20_011)]
    {
        let rows = rows(&mut bench(&format!("{collective} {flags}")));
        assert_eq!(column(&rows, "count"), json!([0, 7, longest].repeat(3)));
        for (flag, words) in [("-d int32", "only sums"), ("--used", "cannot be used")] {
            let (status, error) = failure(&mut bench(&format!("{collective} {flag}")));
            assert!(status == 2 && error.contains(words), "{error}");
        }
    }
}

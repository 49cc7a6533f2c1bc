//! A real all-reduce between two processes over each transport, by way of `ringfence bench`.

use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use ringfence_diagnose::doctor::{Report, Severity};
use rustix::process::{Pid, Signal, kill_process};

use super::schedules;
use crate::bench::MPI_SIZES;

const ID: &str = "all-reduce";
const FIX: &str = "Mend what the message names. `RINGFENCE_LOG=debug ringfence bench all_reduce` shows each step.";
const TRANSPORTS: [&str; 3] = ["shm", "tcp", "ucx"];
/// UCX is optional, so its absence is a fault only where it was asked for.
const NO_UCX: &str = "cannot load UCX";
/// Short and long messages take different paths.
const SIZES: [&str; 6] = ["-b", "1K", "-e", "4M", "-f", "64"];
const CALL_SECONDS: &str = "20";
const PATIENCE: Duration = Duration::from_secs(60);

pub fn all_reduce(has_gpu: bool, report: &mut Report) {
    let on_host = TRANSPORTS.map(|transport| (transport, "cpu"));
    for (transport, device) in on_host.into_iter().chain(has_gpu.then_some(("auto", "cuda"))) {
        let what = format!(
            "an all-reduce of {device} buffers between 2 processes (transport {transport})"
        );
        match run(transport, device) {
            Ok(()) => report.pass(ID, &format!("{what} gave the right sums")),
            Err(why)
                if why.to_string().contains(NO_UCX)
                    && !env::var("RINGFENCE_TRANSPORT")
                        .is_ok_and(|chosen| chosen.trim().eq_ignore_ascii_case(transport)) =>
            {
                report.skip(ID, &format!("{what}: {why}"));
            }
            Err(why) => report.find(ID, Severity::Error, &format!("{what} failed: {why}"), FIX),
        }
    }
}

/// `bench` checks every element, and fails if one is wrong.
fn run(transport: &str, device: &str) -> io::Result<()> {
    let mut bench = Command::new(env::current_exe()?);
    bench
        .args(["bench", "all_reduce", "--ranks", "2", "-n", "2", "-w", "0", "--device", device])
        .args(SIZES);
    bench.env("RINGFENCE_TRANSPORT", transport).env("RINGFENCE_TIMEOUT", CALL_SECONDS);
    for variable in schedules::VARIABLES.into_iter().chain(MPI_SIZES).chain(["RINGFENCE_RECORD"]) {
        bench.env_remove(variable);
    }
    let output = output_within(bench, PATIENCE)?;
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let said = log.lines().find_map(|line| line.strip_prefix("error: "));
    Err(io::Error::other(said.map_or(output.status.to_string(), str::to_owned)))
}

/// Runs `command`, and kills it if it takes longer than `limit`.
pub fn output_within(mut command: Command, limit: Duration) -> io::Result<Output> {
    let child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let pid = Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait_with_output()));
    receiver.recv_timeout(limit).unwrap_or_else(|_| {
        let _ = kill_process(pid, Signal::KILL);
        Err(io::Error::other(format!("it did not finish within {limit:?}")))
    })
}

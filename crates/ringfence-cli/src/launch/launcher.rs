//! The process that owns a job, and what ends the job's processes if it is killed.
//!
//! The kernel kills each rank when its parent dies, but not the processes that a rank started. For
//! those the command splits in two: a guard, which the user sees, and its child, which runs the
//! job. Both adopt orphans, and whichever outlives the other kills everything below it.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};

use super::signals::{self, Caught, Signals};

/// A process stuck in the kernel may not die at all.
const KILL_LIMIT: Duration = Duration::from_secs(10);

pub struct Launcher {
    signals: Signals,
    guard: Option<Pid>,
    /// Children from before `exec`, such as the `tee` of `> >(tee log)`, which are not the job's.
    inherited: Vec<Pid>,
}

impl Launcher {
    /// For ranks that start no processes of their own.
    pub fn plain() -> io::Result<Self> {
        Ok(Self { signals: Signals::catch()?, guard: None, inherited: children().collect() })
    }

    /// Forks, and returns only in the child. Call it before any thread is started.
    pub fn behind_a_guard() -> io::Result<Self> {
        let (guard, inherited) = (process::getpid(), children().collect());
        process::set_child_subreaper(Some(guard))?;
        // SAFETY: the process has one thread, so the child inherits no held lock.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                let launcher = Self { guard: Some(guard), ..Self::plain()? };
                process::set_child_subreaper(Some(process::getpid()))?;
                process::set_parent_process_death_signal(Some(Signal::CHILD))?;
                // Under another name, so that killing the command by name leaves one to clean up.
                rustix::thread::set_name(c"rank-keeper")?;
                launcher.end_if_orphaned();
                Ok(launcher)
            }
            child => Self { inherited, ..Self::plain()? }.stand_guard(Pid::from_raw(child)),
        }
    }

    fn stand_guard(mut self, child: Option<Pid>) -> io::Result<Self> {
        loop {
            if let Some((_, status)) = process::waitpid(child, WaitOptions::NOHANG)? {
                self.kill_descendants();
                match status.terminating_signal().and_then(Signal::from_named_raw) {
                    Some(signal) => signals::die_of(signal),
                    None => std::process::exit(status.exit_status().unwrap_or(1)),
                }
            }
            let signal = self.signals.next(None)?.and_then(Caught::to_pass_on);
            if let Some((child, signal)) = child.zip(signal) {
                process::kill_process(child, signal)?;
            }
        }
    }

    /// The next signal, or `None` once `deadline` has passed.
    pub(super) fn next_signal(&mut self, deadline: Option<Instant>) -> io::Result<Option<Caught>> {
        let caught = self.signals.next(deadline);
        self.end_if_orphaned();
        caught
    }

    /// Ends what the ranks left, and lets signals kill this process again, as it may yet block on
    /// its output. Returns any signal to end the job that came too late to be seen.
    pub(super) fn stand_down(&mut self) -> Option<Signal> {
        self.kill_descendants();
        if self.guard.is_some() {
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            self.end_if_orphaned();
        }
        self.signals.release()
    }

    fn end_if_orphaned(&self) {
        if self.guard.is_some() && process::getppid() != self.guard {
            self.kill_descendants();
            signals::die_of(Signal::KILL);
        }
    }

    /// Kills this process's children, and then the orphans that it thereby adopts.
    pub(super) fn kill_descendants(&self) {
        let deadline = Instant::now() + KILL_LIMIT;
        while Instant::now() < deadline {
            let ours: Vec<_> = children().filter(|child| !self.inherited.contains(child)).collect();
            if ours.is_empty() {
                return;
            }
            ours.iter().for_each(|&child| _ = process::kill_process(child, Signal::KILL));
            thread::sleep(Duration::from_millis(1));
            ours.iter().for_each(|&child| _ = process::waitpid(Some(child), WaitOptions::NOHANG));
        }
    }
}

/// Scans /proc, since not every kernel has a list of a process's children.
fn children() -> impl Iterator<Item = Pid> {
    let own = std::process::id().to_string();
    fs::read_dir("/proc").into_iter().flatten().filter_map(move |entry| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
        (parent == own).then_some(pid)
    })
}

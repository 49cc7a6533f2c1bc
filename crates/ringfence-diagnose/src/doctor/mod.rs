//! Checks a machine, live or copied, for the failures that can be seen before a job.

mod fatbin;
mod gpus;
mod library;
mod machine;
mod memory;
mod network;
mod numa;
mod report;

pub use self::fatbin::Architecture;
pub use self::library::Library;
pub use self::machine::{Driver, Gpu, Machine};
pub use self::report::{Report, Severity};
use crate::rules::{self, Rule};

/// Why a check could not be made. That is never a pass.
struct Unchecked(String);

/// What a check has to say: its problems or, without any, what it saw.
struct Checked {
    problems: Vec<(Severity, String)>,
    seen: String,
}

impl Checked {
    fn new(seen: impl Into<String>) -> Self {
        Self { problems: Vec::new(), seen: seen.into() }
    }

    fn error(&mut self, message: impl Into<String>) {
        self.problems.push((Severity::Error, message.into()));
    }

    fn warn(&mut self, message: impl Into<String>) {
        self.problems.push((Severity::Warning, message.into()));
    }
}

type Outcome = Result<Checked, Unchecked>;
type Check = fn(&Machine) -> Outcome;

const CHECKS: &[(&Rule, Check)] = &[
    (&rules::driver_too_old::RULE, gpus::driver),
    (&rules::gpu_fault::RULE, gpus::health),
    (&rules::duplicate_gpu::RULE, gpus::enough),
    (&rules::version_mismatch::RULE, library::versions),
    (&rules::memoryless_numa::RULE, numa::nodes),
    (&rules::shm_too_small::RULE, memory::shared),
    (&rules::out_of_memory::RULE, memory::host),
    (&rules::out_of_memory::RULE, memory::cgroup),
    (&rules::out_of_memory::RULE, gpus::memory),
    (&rules::memlock_limit::RULE, memory::lockable),
    (&rules::wrong_interface::RULE, network::interfaces),
    (&rules::wrong_interface::RULE, network::host_name),
    (&rules::port_in_use::RULE, network::port),
    (&rules::network_fault::RULE, network::links),
];

pub fn examine(machine: &Machine) -> Report {
    let mut report = Report::default();
    let code = &rules::missing_gpu_arch::RULE;
    if machine.libraries.is_empty() {
        report.add(code, Err(Unchecked("no library to read; name one with --library".into())));
    }
    for library in &machine.libraries {
        report.add(code, library.covers(&machine.targets()));
    }
    for (rule, check) in CHECKS {
        report.add(rule, check(machine));
    }
    report
}

/// Bytes as people read them.
fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes >> 10),
        0x10_0000..0x4000_0000 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

//! `ringfence doctor`: what would make a job fail on this machine.

mod gpus;
mod libraries;
mod schedules;
mod trial;

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;

use ringfence_diagnose::doctor::{Architecture, Library, Machine, examine};
use ringfence_plan::diagnostic::printable;

use crate::outcome::{Format, Outcome, Status, Stop};

#[derive(clap::Args)]
pub struct Args {
    /// Read proc/ and sys/ under this folder, as copied from another machine, and probe nothing.
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// A binary whose GPU code must cover the GPUs [default: the NCCL and PyTorch that would load]
    #[arg(long = "library", value_name = "FILE")]
    libraries: Vec<PathBuf>,
    /// Hold the libraries against this architecture, in place of this machine's GPUs.
    #[arg(long = "arch", value_name = "sm_NN", value_delimiter = ',')]
    architectures: Vec<Architecture>,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn main(args: Args) -> Outcome {
    let unreadable = |path: &PathBuf, why: &dyn ToString| {
        Stop::usage(printable(&format!("cannot read {}: {}", path.display(), why.to_string())))
    };
    let read = |path| Library::read(path).map_err(|error| unreadable(&path.to_path_buf(), &error));
    let mut libraries =
        args.libraries.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
    let variables = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));

    let mut machine = match &args.root {
        Some(root) if !["proc", "sys"].iter().any(|folder| root.join(folder).is_dir()) => {
            return Err(unreadable(root, &"it is not a folder that holds proc/ or sys/"));
        }
        Some(root) => Machine::copied(root, variables.collect()),
        None => Machine::live(variables.collect(), gpus::ask_driver()),
    };
    let mut damaged = Vec::new();
    if args.root.is_none() && libraries.is_empty() {
        for path in libraries::that_would_load() {
            match Library::read(&path) {
                Ok(library) => libraries.push(library),
                Err(error) => damaged.push(format!("cannot read {}: {error}", path.display())),
            }
        }
    }
    (machine.libraries, machine.architectures) = (libraries, args.architectures);

    let mut report = examine(&machine);
    damaged.iter().for_each(|why| report.skip("missing-gpu-arch", why));
    if args.root.is_none() {
        schedules::verify(&mut report);
        trial::all_reduce(machine.driver.is_ok(), &mut report);
    }
    match args.format {
        Format::Text => write!(io::stdout(), "{report}")?,
        Format::Json => writeln!(io::stdout(), "{}", serde_json::json!(report))?,
    }
    Ok(if report.has_errors() { Status::Failure } else { Status::Success })
}

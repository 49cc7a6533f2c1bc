//! `ringfence explain`: the first cause of a failed job.

use std::io::{self, Write};
use std::path::PathBuf;

use ringfence_diagnose::explain::Case;

use crate::outcome::{Format, Outcome, Status, Stop};

#[derive(clap::Args)]
pub struct Args {
    /// Logs or flight recordings of one job, folders of them, or `-` for standard input.
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn main(args: Args) -> Outcome {
    let mut case = Case::default();
    for path in &args.paths {
        match path.to_str() {
            Some("-") => case.add_reader("-", io::stdin().lock()),
            _ => case.add_path(path),
        }
        .map_err(Stop::usage)?;
    }
    let explanation = case.explain();
    match args.format {
        Format::Text => write!(io::stdout(), "{explanation}")?,
        Format::Json => writeln!(io::stdout(), "{}", serde_json::json!(explanation))?,
    }
    Ok(if explanation.is_healthy() { Status::Success } else { Status::Failure })
}

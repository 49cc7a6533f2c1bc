//! How every command ends, and the formats that it prints in.

use std::fmt::Display;
use std::io::{self, Write};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// The process's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Success = 0,
    /// A defect was found, or a run failed.
    Failure = 1,
    /// Wrong usage, or a file that cannot be read.
    Usage = 2,
}

/// Why a command stopped early.
#[derive(Debug)]
pub struct Stop {
    status: Status,
    /// `None` where there is nobody left to tell.
    message: Option<String>,
}

pub type Outcome = Result<Status, Stop>;

impl Stop {
    pub fn usage(message: impl Display) -> Self {
        Self { status: Status::Usage, message: Some(message.to_string()) }
    }

    pub fn failure(message: impl Display) -> Self {
        Self { status: Status::Failure, message: Some(message.to_string()) }
    }
}

/// For writing results. A reader that has gone, such as `head`, is no news.
impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        let message = (error.kind() != io::ErrorKind::BrokenPipe).then(|| error.to_string());
        Self { status: Status::Failure, message }
    }
}

pub fn finish(outcome: Outcome) -> Status {
    outcome.unwrap_or_else(|Stop { status, message }| {
        if let Some(message) = message {
            let _ = writeln!(io::stderr(), "error: {message}");
        }
        status
    })
}

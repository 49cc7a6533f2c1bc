use crate::outcome::{Format, Outcome, Stop};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn main(_: Args) -> Outcome {
    Err(Stop::failure("this build has no `show` command"))
}

//! Verifies the schedules that the environment would load. Other executors run them unchecked.

use std::env;

use ringfence::raw::schedule_files;
use ringfence_diagnose::doctor::{Report, Severity};
use ringfence_plan::Schedule;

pub const VARIABLES: [&str; 2] = ["RINGFENCE_SCHEDULES", "MSCCL_XML_FILES"];
const ID: &str = "illegal-address";
const FIX: &str =
    "Run `ringfence check` on the file for the whole report, then mend it or take it off the list.";

pub fn verify(report: &mut Report) {
    for variable in VARIABLES {
        let list = env::var_os(variable).unwrap_or_default();
        let files = schedule_files(&list)
            .inspect_err(|error| report.skip(ID, &format!("{variable}: {error}")));
        for path in files.unwrap_or_default() {
            let name = format!("{}, in {variable},", path.display());
            match Schedule::load(&path) {
                Ok(_) => report.pass(ID, &format!("{name} is verified")),
                Err(error) => {
                    let text = error.to_string();
                    let message = format!(
                        "{name} is not safe to run: {}",
                        text.lines().next().unwrap_or_default()
                    );
                    report.find(ID, Severity::Error, &message, FIX);
                }
            }
        }
    }
}

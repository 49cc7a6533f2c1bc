//! The results, as JSON and as text. Every string in them is safe to print.

use std::fmt;

use serde::Serialize;

use super::{Outcome, Unchecked};
use crate::printable;
use crate::rules::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A job will fail.
    Error,
    /// Some jobs will fail.
    Warning,
    Note,
}

#[derive(Debug, Serialize)]
struct Finding {
    id: &'static str,
    severity: Severity,
    message: String,
    fix: &'static str,
}

#[derive(Debug, Serialize)]
struct Remark {
    id: &'static str,
    message: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The gravest first.
    findings: Vec<Finding>,
    passed: Vec<Remark>,
    not_checked: Vec<Remark>,
}

impl Report {
    pub(super) fn add(&mut self, rule: &Rule, outcome: Outcome) {
        match outcome {
            Err(Unchecked(why)) => self.skip(rule.id, &why),
            Ok(checked) if checked.problems.is_empty() => self.pass(rule.id, &checked.seen),
            Ok(checked) => {
                for (severity, message) in checked.problems {
                    self.find(rule.id, severity, &message, rule.fix);
                }
            }
        }
    }

    pub fn find(&mut self, id: &'static str, severity: Severity, message: &str, fix: &'static str) {
        let place = self.findings.partition_point(|finding| finding.severity <= severity);
        self.findings.insert(place, Finding { id, severity, message: printable(message), fix });
    }

    pub fn pass(&mut self, id: &'static str, message: &str) {
        self.passed.push(Remark { id, message: printable(message) });
    }

    pub fn skip(&mut self, id: &'static str, why: &str) {
        self.not_checked.push(Remark { id, message: printable(why) });
    }

    pub fn has_errors(&self) -> bool {
        self.count(Severity::Error) > 0
    }

    fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, remarks) in [("ok", &self.passed), ("not checked", &self.not_checked)] {
            for Remark { id, message } in remarks {
                writeln!(f, "{label:12} {id:17} {message}")?;
            }
        }
        for Finding { id, severity, message, fix } in &self.findings {
            writeln!(
                f,
                "\n{}[{id}]: {message}\n  fix: {fix}",
                format!("{severity:?}").to_lowercase()
            )?;
        }
        let (errors, warnings) = (self.count(Severity::Error), self.count(Severity::Warning));
        writeln!(
            f,
            "\nerrors: {errors}, warnings: {warnings}, not checked: {}",
            self.not_checked.len()
        )
    }
}

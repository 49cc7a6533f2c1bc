//! One rule's case for its cause, and how cases are weighed against each other.

use std::collections::BTreeSet;

use super::Evidence;
use super::clock::Moment;
use super::job::Job;
use super::signs::Sighting;

const MOST_QUOTES: usize = 6;

/// Failures cascade downwards through this list, so the highest finding is the first cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// Better than nothing, and no more.
    Doubtful,
    /// Others waited for a rank, which any fault of that rank would explain.
    Absence,
    /// Deduced from what several ranks said.
    Inferred,
    /// A process died, and nothing says why.
    Death,
    /// A warning or a vague error, after which a crash is no surprise.
    Omen,
    /// The application's own error.
    Application,
    /// A GPU or memory error, which surfaces as other exceptions.
    Runtime,
    /// A failed assertion, which surfaces as other GPU errors.
    Assertion,
    /// The machine or its setup, under which nothing else can work.
    Environment,
}

pub struct Finding {
    pub weight: Weight,
    pub ranks: BTreeSet<u32>,
    pub evidence: Vec<Evidence>,
    pub notes: Vec<String>,
    pub first: Option<Moment>,
}

impl Finding {
    pub fn new(weight: Weight, mut evidence: Vec<Evidence>) -> Self {
        evidence.truncate(MOST_QUOTES);
        Self { weight, ranks: BTreeSet::new(), evidence, notes: Vec::new(), first: None }
    }

    /// A finding that blames nobody yet. `None` without any lines.
    pub fn quoting(job: &Job<'_>, weight: Weight, lines: &[&Sighting]) -> Option<Self> {
        let first = earliest(lines.iter().copied())?;
        let finding = Self { first: Some(first.first), ..Self::new(weight, Vec::new()) };
        Some(
            finding.citing(
                job,
                [first].into_iter().chain(lines.iter().copied()).take(MOST_QUOTES - 1),
            ),
        )
    }

    pub fn citing<'s>(
        mut self,
        job: &Job<'_>,
        lines: impl IntoIterator<Item = &'s Sighting>,
    ) -> Self {
        for quote in lines.into_iter().take(MOST_QUOTES).map(|line| line.quote(job.files)) {
            let is_new =
                !self.evidence.iter().any(|old| (&old.file, old.line) == (&quote.file, quote.line));
            if is_new && self.evidence.len() < MOST_QUOTES {
                self.evidence.push(quote);
            }
        }
        self
    }

    pub fn blaming(self, ranks: impl IntoIterator<Item = u32>) -> Self {
        Self { ranks: ranks.into_iter().collect(), ..self }
    }

    pub fn noting(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    pub fn outranks(&self, other: &Self) -> bool {
        let is_earlier =
            self.first.zip(other.first).is_some_and(|(ours, theirs)| ours.precedes(theirs));
        self.weight > other.weight || self.weight == other.weight && is_earlier
    }
}

pub fn earliest<'s>(lines: impl IntoIterator<Item = &'s Sighting>) -> Option<&'s Sighting> {
    lines.into_iter().reduce(|best, line| if line.first.precedes(best.first) { line } else { best })
}

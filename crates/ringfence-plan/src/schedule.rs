//! A user's schedule, verified and ready to run.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use crate::diagnostic::printable;
use crate::msccl::{self, Report};
use crate::{Collective, Placement, Source, Verified};

/// One MSCCL XML schedule that passed the verifier in every placement that it offers.
#[derive(Clone, Debug)]
pub struct Schedule {
    name: String,
    min_bytes: u64,
    max_bytes: u64,
    /// Never empty.
    plans: Vec<Arc<Verified>>,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read the schedule {path}: {cause}")]
    Unreadable { path: String, cause: std::io::Error },
    /// Holds the whole report, with its line, cause and fix.
    #[error("the schedule {path} is defective:\n{report}")]
    Defective { path: String, report: String },
}

impl LoadError {
    pub fn is_unreadable(&self) -> bool {
        matches!(self, Self::Unreadable { .. })
    }
}

impl Schedule {
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        let source = Source::read(path).map_err(|cause| LoadError::Unreadable {
            path: printable(&path.display().to_string()),
            cause,
        })?;
        Self::parse(&source)
    }

    pub fn parse(source: &Source) -> Result<Self, LoadError> {
        let Report { schedule, plans, .. } = msccl::check(source);
        let plans = plans.map_err(|defect| LoadError::Defective {
            path: printable(source.name()),
            report: defect.render(source, false),
        })?;
        let algo = schedule.as_ref().map(|(algo, _)| algo);
        let name = algo.and_then(|algo| algo.name.as_deref()).filter(|name| !name.is_empty());
        let stem = Path::new(source.name()).file_stem().unwrap_or_default().to_string_lossy();
        Ok(Self {
            name: printable(name.unwrap_or(&stem)),
            min_bytes: algo.and_then(|algo| algo.min_bytes).unwrap_or(0),
            max_bytes: algo
                .and_then(|algo| algo.max_bytes)
                .filter(|&max| max > 0)
                .unwrap_or(u64::MAX),
            plans: plans.into_iter().map(Arc::new).collect(),
        })
    }

    /// The `name` attribute or else the file's stem, with no control characters.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// [`Collective::Custom`] where the result could not be checked.
    pub fn collective(&self) -> Collective {
        self.plans[0].plan().collective
    }

    pub fn ranks(&self) -> usize {
        self.plans[0].plan().ranks.len()
    }

    pub fn plan(&self, placement: Placement) -> Option<&Arc<Verified>> {
        self.plans.iter().find(|verified| verified.plan().placement == placement)
    }

    /// Whether the size lies within `minBytes` and `maxBytes`, both inclusive.
    pub fn accepts_bytes(&self, longer_buffer_bytes: u64) -> bool {
        self.byte_range().contains(&longer_buffer_bytes)
    }

    pub fn byte_range(&self) -> RangeInclusive<u64> {
        self.min_bytes..=self.max_bytes
    }
}

//! What the verifier can find wrong. Front ends reword these through [`Site::origin`].

use std::fmt::{self, Display};

use crate::diagnostic::list;
use crate::{Address, Buffer, Event};

/// A step of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub rank: u32,
    pub lane: u32,
    pub step: u32,
    pub origin: u32,
}

/// A step's use of one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub site: Site,
    pub address: Address,
    pub writes: bool,
}

/// A `Wait` and the `Signal` that would end it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    pub wait: Site,
    pub signal: Site,
}

/// One chunk of one rank's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Contribution {
    pub rank: u32,
    pub chunk: u32,
}

/// The first output chunk that does not hold what it should.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WrongOutput {
    pub address: Address,
    /// The last step to write it.
    pub writer: Option<Site>,
    pub missing: Vec<Contribution>,
    /// Contributions that belong there once, and how often each was added.
    pub repeated: Vec<(Contribution, u32)>,
    /// Contributions that do not belong there.
    pub foreign: Vec<Contribution>,
    /// How many output chunks are wrong, this one included.
    pub wrong_chunks: u64,
    /// The root that fits best, for a rooted collective.
    pub root: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Defect {
    #[error("{}{reason}", site.map(|site| format!("{site}: ")).unwrap_or_default())]
    Malformed { site: Option<Site>, reason: String },

    #[error("{site} uses {chunks} chunks from {start}, but that buffer has {length}")]
    OutOfBounds { site: Site, start: Address, chunks: u32, length: u32 },

    #[error("{wait} waits for event {} of rank {}, which no step signals", event.index, event.rank)]
    NeverSignalled { wait: Site, event: Event },

    /// Each signal comes after the next entry's wait, in the same lane.
    #[error("deadlock: {}", list(.0, ", and "))]
    Deadlock(Vec<Blocked>),

    #[error("{site} uses ranges from {first} and from {second}, which partly overlap")]
    Overlap { site: Site, first: Address, second: Address },

    /// Making `second` wait for `first` would add no cycle.
    #[error("race: {first} and {second}, in no fixed order")]
    Race { first: Access, second: Access },

    #[error("{0} before any write")]
    Uninitialized(Access),

    #[error("{0}")]
    WrongResult(Box<WrongOutput>),
}

impl WrongOutput {
    /// What is wrong, worded to follow the chunk's name.
    pub fn fault(&self) -> String {
        if self.writer.is_none() {
            return "is never written".to_owned();
        }
        let repeated = self.repeated.iter().map(|&(contribution, times)| match times {
            2 => format!("{contribution} twice"),
            u32::MAX => format!("{contribution} billions of times"),
            _ => format!("{contribution} {times} times"),
        });
        let parts = [
            ("lacks", list(&self.missing, ", ")),
            ("counts", list(repeated, ", ")),
            ("wrongly holds", list(&self.foreign, ", ")),
        ];
        let parts = parts.iter().filter(|(_, items)| !items.is_empty());
        list(parts.map(|(verb, items)| format!("{verb} {items}")), ", and ")
    }
}

impl Display for WrongOutput {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.address, self.fault())
    }
}

impl Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} lane {} step {}", self.rank, self.lane, self.step)
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = if self.writes { "writes" } else { "reads" };
        write!(f, "{} {verb} {}", self.site, self.address)
    }
}

impl Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} waits for {}", self.wait, self.signal)
    }
}

impl Display for Contribution {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Address { rank: self.rank, buffer: Buffer::Input, chunk: self.chunk }.fmt(f)
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {}'s {}[{}]", self.rank, self.buffer, self.chunk)
    }
}

impl Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Scratch => "scratch",
            Self::Shared => "shared",
        })
    }
}

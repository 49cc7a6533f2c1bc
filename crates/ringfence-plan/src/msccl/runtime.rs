//! Holds a schedule against the limits and dialect of another executor.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::{Algo, Kind, LENGTH_ATTRIBUTES};
use crate::diagnostic::{Diagnostic, Place, Severity, counted, excerpt, size};
use crate::{Buffer, Collective};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// microsoft/msccl
    Msccl,
    /// Azure/msccl-executor-nccl
    Azure,
    /// ROCm/rccl
    Rccl,
}

/// The most of each thing that a runtime takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub channels: u32,
    pub blocks_per_gpu: u32,
    pub steps_per_block: u32,
    /// Whether it runs `rcs`, `rrs`, `rrc` and `rrcs`.
    pub fused_steps: bool,
}

impl Limits {
    /// Sending blocks, and receiving blocks, of one GPU on one channel.
    pub const PEERS_PER_CHANNEL: u32 = 32;
    pub const COUNT: u32 = 71;
    /// The root, every GPU, and one GPU's blocks and steps.
    pub const XML_NODES: u32 = 4095;
    pub const CHILDREN: u32 = 1024;
    pub const DEPID: u32 = 127;
    pub const OFFSET: u32 = 32767;
}

impl FromStr for Runtime {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|runtime| runtime.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| "the runtimes are msccl, azure and rccl".to_owned())
    }
}

impl Runtime {
    pub const ALL: [Self; 3] = [Self::Msccl, Self::Azure, Self::Rccl];

    pub fn name(self) -> &'static str {
        match self {
            Self::Msccl => "msccl",
            Self::Azure => "azure",
            Self::Rccl => "rccl",
        }
    }

    pub fn limits(self) -> Limits {
        let (channels, blocks_per_gpu, steps_per_block) = match self {
            Self::Msccl => (32, 216, 256),
            Self::Azure => (32, 1024, 64),
            Self::Rccl => (128, 64, 64),
        };
        Limits { channels, blocks_per_gpu, steps_per_block, fused_steps: self != Self::Rccl }
    }

    /// This runtime's name for a collective, if it has that one.
    pub fn spelling(self, coll: &str) -> Option<&str> {
        match (coll, self == Self::Msccl) {
            ("reducescatter" | "reduce_scatter", true) => Some("reduce_scatter"),
            ("reducescatter" | "reduce_scatter", false) => Some("reducescatter"),
            ("allreduce" | "allgather" | "alltoall" | "broadcast" | "reduce", _)
            | ("custom", true)
            | ("gather" | "scatter" | "send" | "recv" | "alltoallv", false) => Some(coll),
            _ => None,
        }
    }

    /// A warning for each limit exceeded and each rule of the dialect broken, then a note of what
    /// the schedule needs.
    pub fn review(self, algo: &Algo) -> Vec<Diagnostic> {
        let mut findings = self.exceeded_limits(algo);
        findings.extend(self.dialect(algo));
        findings.extend(self.needs(algo));
        findings
    }

    pub fn exceeded_limits(self, algo: &Algo) -> Vec<Diagnostic> {
        let limits = self.limits();
        let mut findings = Vec::new();
        let mut hold = |code,
                        what: &str,
                        limit: u32,
                        checked: bool,
                        uses: &mut dyn Iterator<Item = (usize, Place)>| {
            let over: Vec<_> = uses.filter(|&(used, _)| used > limit as usize).collect();
            let Some(&(used, place)) = over.iter().rev().max_by_key(|(used, _)| used) else {
                return;
            };
            let message = format!("{what}: {used}, over {}'s limit of {limit}", self.name());
            let mut finding = Diagnostic::warning(code, message).label(place, "");
            if over.len() > 1 {
                finding = finding.note(format!("this is the worst of {} places", over.len()));
            }
            if !checked {
                finding =
                    finding.note("its loader does not check this, so the failure comes later");
            }
            findings.push(finding.help(self.recompile()));
        };
        let gpus =
            || algo.gpus.iter().map(|gpu| (&algo.blocks[gpu.blocks.clone()], Place::Tag(gpu.at)));
        let blocks = || algo.blocks.iter().map(|block| (block.steps.len(), Place::Tag(block.at)));
        let steps = || algo.steps.iter();

        let channels = (algo.channels as usize, Place::Attribute(algo.at, "nchannels"));
        hold("limit-channels", "channels", limits.channels, true, &mut [channels].into_iter());
        let blocks_per_gpu = || gpus().map(|(blocks, place)| (blocks.len(), place));
        hold(
            "limit-blocks",
            "thread blocks on one GPU",
            limits.blocks_per_gpu,
            true,
            &mut blocks_per_gpu(),
        );
        for (what, sending) in [("sending", true), ("receiving", false)] {
            let mut peers = BTreeMap::new();
            for block in
                algo.blocks.iter().filter(|b| if sending { b.send } else { b.recv }.is_some())
            {
                let entry = peers.entry((block.rank, block.channel));
                entry.or_insert((0, Place::Attribute(block.at, "chan"))).0 += 1;
            }
            let what = format!("{what} blocks of one GPU on one channel");
            hold("limit-peers", &what, Limits::PEERS_PER_CHANNEL, true, &mut peers.into_values());
        }
        hold(
            "limit-steps",
            "steps in one thread block",
            limits.steps_per_block,
            true,
            &mut blocks(),
        );
        let mut counts =
            steps().map(|step| (step.count as usize, Place::Attribute(step.at, "cnt")));
        hold("limit-count", "chunks in one step", Limits::COUNT, true, &mut counts);
        let mut nodes = gpus().map(|(blocks, place)| {
            (1 + algo.gpus.len() + blocks.iter().map(|b| 1 + b.steps.len()).sum::<usize>(), place)
        });
        hold(
            "limit-nodes",
            "XML elements that one rank loads",
            Limits::XML_NODES,
            true,
            &mut nodes,
        );
        let mut children =
            blocks().chain(blocks_per_gpu()).chain([(algo.gpus.len(), Place::Tag(algo.at))]);
        hold(
            "limit-children",
            "children of one XML element",
            Limits::CHILDREN,
            false,
            &mut children,
        );
        let mut depids = steps().filter_map(|step| {
            Some((step.dependency?.block as usize, Place::Attribute(step.at, "depid")))
        });
        hold("limit-depid", "block id in a dependency", Limits::DEPID, false, &mut depids);
        let mut offsets = steps().flat_map(|step| {
            step.operands()
                .map(|(o, name)| (o.offset.max(0) as usize, Place::Attribute(step.at, name)))
        });
        hold("limit-offset", "chunk offset", Limits::OFFSET, false, &mut offsets);

        findings.extend(self.refused_steps(algo));
        findings.extend(self.bare_nop(algo));
        findings
    }

    fn recompile(self) -> String {
        format!(
            "`python -m ringfence.lang --runtime {}` compiles a program to fit, if it can",
            self.name()
        )
    }

    fn refused_steps(self, algo: &Algo) -> Option<Diagnostic> {
        let mut fused = algo.steps.iter().filter(|s| s.kind.receives() && s.kind != Kind::Receive);
        let first = fused.next().filter(|_| !self.limits().fused_steps)?;
        let message = format!("{} refuses steps of type rcs, rrs, rrc and rrcs", self.name());
        let label = format!("the first of {}", 1 + fused.count());
        let finding = Diagnostic::warning("limit-step-type", message);
        Some(finding.label(Place::Attribute(first.at, "type"), label).help(self.recompile()))
    }

    /// Loaders fold each `nop` into the dependency list of the next real step.
    fn bare_nop(self, algo: &Algo) -> Option<Diagnostic> {
        let bare = (0..algo.steps.len()).find(|&step| {
            let is_nop = |step: usize| algo.steps[step].kind == Kind::Nop;
            let follows_nop = algo.index_in_block(step) > 0 && is_nop(step - 1);
            algo.steps[step].dependency.is_none() && (is_nop(step) || follows_nop)
        })?;
        let message =
            format!("{} needs a dependency on a `nop` and on the step after it", self.name());
        let finding = Diagnostic::warning("limit-nop", message)
            .label(Place::Attribute(algo.steps[bare].at, "depid"), "has none");
        Some(finding.help("move the last `nop`'s dependency to the real step, and drop the `nop`"))
    }

    fn dialect(self, algo: &Algo) -> Vec<Diagnostic> {
        let runtime = self.name();
        let mut findings = Vec::new();
        let mut warn = |place, message: String, help: String| {
            findings.push(Diagnostic::warning("dialect", message).label(place, "").help(help));
        };
        let attribute = |name| Place::Attribute(algo.at, name);
        match self.spelling(&algo.coll) {
            Some(spelling) if spelling == algo.coll => {}
            Some(spelling) => warn(
                attribute("coll"),
                format!("{runtime} spells this collective `{spelling}`"),
                format!("set coll=\"{spelling}\""),
            ),
            None => warn(
                attribute("coll"),
                format!("{runtime} has no collective `{}`", excerpt(&algo.coll)),
                "use a runtime that has it".to_owned(),
            ),
        }
        let required = match self {
            Self::Msccl => vec![("name", algo.name.is_some(), "my_algorithm")],
            Self::Azure | Self::Rccl => vec![
                ("outofplace", algo.out_of_place.is_some(), if algo.in_place { "0" } else { "1" }),
                ("minBytes", algo.min_bytes.is_some(), "0"),
                ("maxBytes", algo.max_bytes.is_some(), "0"),
            ],
        };
        for (name, _, value) in required.into_iter().filter(|(_, present, _)| !present) {
            let message = format!("{runtime} requires the attribute `{name}`");
            warn(Place::Tag(algo.at), message, format!("add {name}=\"{value}\""));
        }
        if self != Self::Msccl {
            if (algo.in_place, algo.out_of_place) == (false, Some(false)) {
                let message =
                    format!("{runtime} never chooses a schedule that offers neither placement");
                warn(attribute("outofplace"), message, "set outofplace=\"1\"".to_owned());
            }
            return findings;
        }
        if algo.max_bytes == Some(0) {
            let message = "msccl never chooses a schedule whose maxBytes is 0".to_owned();
            warn(attribute("maxBytes"), message, "set it above the largest message".to_owned());
        }
        if algo.in_place && algo.out_of_place == Some(true) {
            let message = "msccl ignores `outofplace`, and uses this file only in place".to_owned();
            warn(
                attribute("outofplace"),
                message,
                "load a second copy with inplace=\"0\"".to_owned(),
            );
        }
        for buffer in [Buffer::Input, Buffer::Output] {
            let (name, real) = (LENGTH_ATTRIBUTES[buffer as usize], algo.user_chunks(buffer));
            let inexact =
                algo.gpus.iter().find(|gpu| ![0, real].contains(&gpu.chunks[buffer as usize]));
            if let Some(gpu) = inexact.filter(|_| algo.collective() != Collective::Custom) {
                let message = format!("msccl needs `{name}` to be the buffer's exact length, or 0");
                warn(Place::Attribute(gpu.at, name), message, format!("set {name}=\"{real}\""));
            }
        }
        findings
    }

    fn needs(self, algo: &Algo) -> Vec<Diagnostic> {
        let (runtime, channels) = (self.name(), algo.channels);
        let message = format!("the schedule needs {} from {runtime}", counted(channels, "channel"));
        let channels = Diagnostic::new(Severity::Note, "needs-channels", message)
            .label(Place::Attribute(algo.at, "nchannels"), "")
            .note("a communicator with fewer may refuse it, or end in an illegal memory access")
            .help(match channels <= self.limits().channels {
                true => format!("set NCCL_MIN_NCHANNELS={channels}, and keep NCCL_MAX_NCHANNELS unset or no lower"),
                false => format!("no setting gives that many; {}", self.recompile()),
            });
        let largest = match (self, algo.max_bytes) {
            (Self::Msccl, Some(0)) => return vec![channels],
            (Self::Msccl, max) => format!("to below {}", size(max.unwrap_or(128 << 20))),
            (_, Some(max @ 1..)) => format!("to {}", size(max)),
            _ => "up".to_owned(),
        };
        let message = format!(
            "{runtime} uses it on {}, for sizes from {} {largest}, when the element count is a multiple of {}",
            counted(algo.gpus.len(), "rank"),
            size(algo.min_bytes.unwrap_or(0)),
            algo.chunks
        );
        let mut selection = Diagnostic::new(Severity::Note, "needs-size", message)
            .label(Place::Attribute(algo.at, "nchunksperloop"), "")
            .note("any other call silently takes a built-in algorithm");
        if self == Self::Msccl {
            selection = selection
                .help("set NCCL_ALGO=MSCCL,RING,TREE, and name the file in MSCCL_XML_FILES");
        }
        vec![channels, selection]
    }
}

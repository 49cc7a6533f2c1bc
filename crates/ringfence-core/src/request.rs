//! One rank's arguments to one call, for host and device memory alike, and their validation.

use ringfence_plan::Placement;

use crate::{Call, CallKind, DataType, Factor, ReduceOp, digest};

/// `count` elements at an address, which this crate never follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub address: usize,
    pub count: usize,
}

impl Span {
    #[inline]
    pub fn new<T>(start: *const T, count: usize) -> Self {
        Self { address: start.expose_provenance(), count }
    }

    /// For spans of elements of `size` bytes, whose ends do not overflow.
    #[inline]
    pub(crate) fn overlaps(self, other: Self, size: usize) -> bool {
        self.count.min(other.count) > 0
            && self.address < other.address + other.count * size
            && other.address < self.address + self.count * size
    }
}

/// A call's input or output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Blocks {
    /// This rank has no such buffer.
    #[default]
    None,
    /// One piece of memory. Where the call wants a block for each rank, it is split evenly.
    Whole(Span),
    /// A block for each rank, anywhere in memory. Lengths may differ, except in all-to-all,
    /// gather and scatter.
    Listed(Vec<Span>),
}

impl Blocks {
    /// The block for `rank`, of a buffer that holds one for each of `ranks`.
    #[inline]
    pub fn block(&self, rank: usize, ranks: usize, dtype: DataType) -> Span {
        match self {
            Self::None => Span::default(),
            Self::Whole(Span { address, count }) => {
                let count = count / ranks;
                Span { address: address + rank * count * dtype.size(), count }
            }
            Self::Listed(spans) => spans.get(rank).copied().unwrap_or_default(),
        }
    }

    /// The pieces of memory.
    #[inline]
    pub fn spans(&self) -> &[Span] {
        match self {
            Self::None => &[],
            Self::Whole(span) => std::slice::from_ref(span),
            Self::Listed(spans) => spans,
        }
    }

    /// The first piece of memory, which is all of a `Whole`.
    #[inline]
    pub fn first(&self) -> Span {
        self.spans().first().copied().unwrap_or_default()
    }
}

/// Where a pre-multiplied sum finds this rank's factor. Ranks' factors may differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Premultiply {
    Value(Factor),
    /// One element of the call's type, in the same kind of memory as its buffers. It is read
    /// when the call runs.
    At(usize),
}

/// One rank's arguments to one call.
///
/// | Kind | `input` | `output` |
/// |---|---|---|
/// | all-reduce | whole | whole |
/// | quantised all-reduce | whole; out of place, it is replaced with what rounding lost | whole |
/// | reduce | whole | whole, on the root |
/// | broadcast | whole, on the root | whole |
/// | all-gather | one block | a block for each rank |
/// | gather | one block | a block for each rank, on the root |
/// | reduce-scatter | a block for each rank | one block |
/// | scatter | a block for each rank, on the root | one block |
/// | all-to-all, all-to-all-v | a block for each rank | a block for each rank |
/// | send | whole | |
/// | receive | | whole |
///
/// A buffer that only the root uses is ignored elsewhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub kind: CallKind,
    pub dtype: DataType,
    pub input: Blocks,
    pub output: Blocks,
    pub op: ReduceOp,
    /// Makes a `Sum` a pre-multiplied sum.
    pub premultiply: Option<Premultiply>,
    /// The root, or the other end of a message. A receive with `None` takes any source.
    pub peer: Option<usize>,
    /// Messages between two ranks match in order among those with the same tag.
    pub tag: u64,
    /// A receive on host memory also takes a shorter message, and leaves the rest of its buffer.
    pub takes_less: bool,
}

impl Request {
    /// A request that sums, with no root and tag 0.
    #[inline]
    pub fn new(kind: CallKind, dtype: DataType, input: Blocks, output: Blocks) -> Self {
        Self {
            kind,
            dtype,
            input,
            output,
            op: ReduceOp::Sum,
            premultiply: None,
            peer: None,
            tag: 0,
            takes_less: false,
        }
    }

    /// Whether the call replaces its input with what rounding to 8 bits lost.
    #[inline]
    pub fn keeps_errors(&self) -> bool {
        self.kind == CallKind::AllReduceQuantized && self.input != self.output
    }

    /// Whether `rank` reads an input in this call.
    #[inline]
    pub fn has_input(&self, rank: usize) -> bool {
        match self.kind {
            CallKind::Broadcast | CallKind::Scatter => self.peer == Some(rank),
            kind => !matches!(kind, CallKind::Barrier | CallKind::Receive),
        }
    }

    /// Whether `rank` writes an output in this call.
    #[inline]
    pub fn has_output(&self, rank: usize) -> bool {
        match self.kind {
            CallKind::Reduce | CallKind::Gather => self.peer == Some(rank),
            kind => !matches!(kind, CallKind::Barrier | CallKind::Send),
        }
    }

    /// Whether the input, and the output, hold a block for each rank.
    #[inline]
    pub fn blocked_sides(&self) -> (bool, bool) {
        match self.kind {
            CallKind::AllGather | CallKind::Gather => (false, true),
            CallKind::ReduceScatter | CallKind::Scatter => (true, false),
            CallKind::AllToAll | CallKind::AllToAllV => (true, true),
            _ => (false, false),
        }
    }

    /// Checks the arguments of `rank` among `ranks`, or names the one that is wrong.
    #[inline(always)]
    pub fn validate(&self, rank: usize, ranks: usize) -> Result<(Call, Placement), String> {
        let Self { kind, dtype, .. } = *self;
        self.check_operator()?;
        let root = self.check_peer(ranks)?;
        let (input_blocked, output_blocked) = self.blocked_sides();
        let (has_input, has_output) = (self.has_input(rank), self.has_output(rank));
        let input = match has_input {
            true => {
                Some(measure("input", &self.input, input_blocked.then_some((rank, ranks)), dtype)?)
            }
            false => None,
        };
        let output = match has_output {
            true => Some(measure(
                "output",
                &self.output,
                output_blocked.then_some((rank, ranks)),
                dtype,
            )?),
            false => None,
        };

        let mut lengths = input.or(output).unwrap_or_default();
        let mut placement = Placement::OutOfPlace;
        if let (Some(input), Some(output)) = (input, output) {
            if input.own != output.own {
                return Err(self.unequal_lengths(input.own, output.own));
            }
            if output_blocked && (!input_blocked || input.uneven == 0) {
                lengths = output;
            }
            placement = self.placement(rank, ranks)?;
        } else if kind.is_rooted() {
            placement = self.roots_placement(rank, ranks);
        }
        if kind == CallKind::AllToAllV {
            lengths = Lengths::default();
        } else if lengths.uneven != 0
            && !matches!(kind, CallKind::AllGather | CallKind::ReduceScatter)
        {
            return Err(format!("the blocks of {kind} must all have the same length"));
        }
        let call = Call {
            kind,
            dtype: if kind == CallKind::Barrier { DataType::U8 } else { dtype },
            op: if kind.reduces() { self.op } else { ReduceOp::Sum },
            premultiplied: kind.reduces() && self.premultiply.is_some(),
            root,
            count: lengths.longest as u64,
            uneven: lengths.uneven,
            schedule: 0,
        };
        Ok((call, placement))
    }

    #[inline(always)]
    fn check_operator(&self) -> Result<(), String> {
        let Self { op, dtype, .. } = self;
        if !self.kind.reduces() {
            return Ok(());
        }
        if !op.supports(*dtype) {
            return Err(format!("op {op} is not defined for {dtype}"));
        }
        match self.premultiply {
            None => Ok(()),
            Some(_) if *op != ReduceOp::Sum => Err(format!("op {op} takes no factor")),
            Some(_) if *dtype == DataType::Bool => {
                Err("op pre-multiplied sum is not defined for bool".into())
            }
            Some(Premultiply::At(0)) => Err("the factor is a null pointer".into()),
            Some(Premultiply::Value(Factor::Float(factor)))
                if !dtype.is_float() && factor.fract() != 0.0 =>
            {
                Err(format!("the factor {factor} is no integer, but the data are {dtype}"))
            }
            Some(_) => Ok(()),
        }
    }

    #[inline(always)]
    fn check_peer(&self, ranks: usize) -> Result<u32, String> {
        let name = match self.kind {
            CallKind::Send => "destination",
            CallKind::Receive if self.peer.is_some() => "source",
            kind if kind.is_rooted() => "root",
            _ => return Ok(0),
        };
        match self.peer {
            Some(peer) if peer < ranks => Ok(peer as u32),
            Some(peer) => Err(format!("{name} {peer} is out of range for a group of {ranks}")),
            None => Err(format!("{} needs a {name}", self.kind)),
        }
    }

    #[cold]
    fn unequal_lengths(&self, input: usize, output: usize) -> String {
        match self.blocked_sides() {
            (false, false) => format!("input has {input} elements, but output has {output}"),
            (false, true) => {
                format!("input has {input} elements, but its block of output has {output}")
            }
            (true, false) => {
                format!("output has {output} elements, but its block of input has {input}")
            }
            (true, true) => format!(
                "this rank's own block has {input} elements in input, but {output} in output"
            ),
        }
    }

    /// A rank that is not the root uses one buffer, and can only presume that the root calls as it
    /// does itself. Where it passed no other, it presumes what PyTorch does.
    fn roots_placement(&self, rank: usize, ranks: usize) -> Placement {
        let (input, output) = (self.input.first(), self.output.first());
        let share = |of: Span| {
            (rank * (of.count / ranks)).wrapping_mul(self.dtype.size()).wrapping_add(of.address)
        };
        let in_place = match self.blocked_sides() {
            _ if input.address == 0 || output.address == 0 => !self.kind.has_blocks(),
            (true, _) => share(input) == output.address,
            (_, true) => share(output) == input.address,
            _ => input.address == output.address,
        };
        if in_place { Placement::InPlace } else { Placement::OutOfPlace }
    }

    /// Refuses every overlap but the in-place one.
    #[inline(always)]
    fn placement(&self, rank: usize, ranks: usize) -> Result<Placement, String> {
        let (input_blocked, output_blocked) = self.blocked_sides();
        if let (Blocks::Whole(input), Blocks::Whole(output)) = (&self.input, &self.output) {
            let in_place = match (input_blocked, output_blocked) {
                (true, false) => self.input.block(rank, ranks, self.dtype) == *output,
                (false, true) => self.output.block(rank, ranks, self.dtype) == *input,
                _ => input == output,
            };
            return match (in_place, input.overlaps(*output, self.dtype.size())) {
                (true, _) if self.kind != CallKind::AllToAllV || input.count == 0 => {
                    Ok(Placement::InPlace)
                }
                (_, false) => Ok(Placement::OutOfPlace),
                _ => Err(self.bad_overlap()),
            };
        }

        self.listed_placement(rank, ranks)
    }

    fn listed_placement(&self, rank: usize, ranks: usize) -> Result<Placement, String> {
        let (size, (input_blocked, output_blocked)) = (self.dtype.size(), self.blocked_sides());
        let overlap = |a: &Span, b: &Span| a.overlaps(*b, size);
        // Each side as (span, the rank whose block it is).
        let pieces = |blocks: &Blocks, blocked: bool| -> Vec<(Span, usize)> {
            let all = (0..ranks).map(|peer| (blocks.block(peer, ranks, self.dtype), peer));
            if blocked { all.collect() } else { vec![(blocks.first(), rank)] }
        };
        let mut outputs = pieces(&self.output, output_blocked);
        outputs.retain(|(span, _)| span.count > 0);
        outputs.sort_by_key(|(span, _)| span.address);
        if let Some(pair) = outputs.windows(2).find(|pair| overlap(&pair[0].0, &pair[1].0)) {
            return Err(format!("blocks {} and {} of output overlap", pair[0].1, pair[1].1));
        }
        let mut placement = Placement::OutOfPlace;
        for (span, peer) in pieces(&self.input, input_blocked) {
            let next =
                outputs.partition_point(|(out, _)| out.address + out.count * size <= span.address);
            match outputs.get(next).filter(|(out, _)| overlap(out, &span)) {
                None => {}
                Some(&same)
                    if same == (span, peer)
                        && (self.kind != CallKind::AllToAllV || peer == rank) =>
                {
                    placement = Placement::InPlace;
                }
                Some(_) => return Err(self.bad_overlap()),
            }
        }
        Ok(placement)
    }

    #[cold]
    fn bad_overlap(&self) -> String {
        let allowed = match self.blocked_sides() {
            _ if self.kind == CallKind::AllToAllV => "they must be disjoint",
            (false, true) => "in place, input must be exactly this rank's block of output",
            (true, false) => "in place, output must be exactly this rank's block of input",
            _ => "in place, they must coincide",
        };
        format!("input and output overlap; {allowed}")
    }
}

#[derive(Clone, Copy, Default)]
struct Lengths {
    /// Of the block that belongs to this rank.
    own: usize,
    longest: usize,
    uneven: u32,
}

pub(crate) fn measure_whole(name: &str, span: Span, dtype: DataType) -> Result<(), String> {
    measure(name, &Blocks::Whole(span), None, dtype).map(drop)
}

/// `blocked` is this rank and the number of ranks, where the buffer holds a block for each.
#[inline(always)]
fn measure(
    name: &str,
    blocks: &Blocks,
    blocked: Option<(usize, usize)>,
    dtype: DataType,
) -> Result<Lengths, String> {
    for span in blocks.spans() {
        let bytes =
            span.count.checked_mul(dtype.size()).filter(|&bytes| bytes <= isize::MAX as usize);
        if bytes.and_then(|bytes| span.address.checked_add(bytes)).is_none() {
            return Err(format!("{name} cannot hold {} elements of {dtype}", span.count));
        }
        if span.address == 0 && span.count > 0 {
            return Err(format!("{name} is a null pointer"));
        }
    }
    let even = |count| Lengths { own: count, longest: count, uneven: 0 };
    match (blocks, blocked) {
        (Blocks::None, _) => Err(format!("{name} is missing")),
        (Blocks::Whole(span), None) => Ok(even(span.count)),
        (Blocks::Listed(_), None) => Err(format!("{name} must be one buffer, not a list")),
        (Blocks::Whole(span), Some((_, ranks))) if span.count % ranks == 0 => {
            Ok(even(span.count / ranks))
        }
        (Blocks::Whole(span), Some((_, ranks))) => Err(format!(
            "{name} has {} elements, which do not split into {ranks} equal blocks",
            span.count
        )),
        (Blocks::Listed(spans), Some((_, ranks))) if spans.len() != ranks => {
            Err(format!("{name} lists {} blocks for a group of {ranks}", spans.len()))
        }
        (Blocks::Listed(spans), Some((rank, _))) => {
            let counts = || spans.iter().map(|span| span.count);
            let (own, longest) = (spans[rank].count, counts().max().unwrap_or(0));
            let all_equal = counts().all(|count| count == own);
            let uneven =
                if all_equal { 0 } else { digest(counts().map(|count| count as u64)) as u32 };
            Ok(Lengths { own, longest, uneven })
        }
    }
}

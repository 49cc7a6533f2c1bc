//! What ranks must agree on before a collective may complete.

use std::fmt;

use ringfence_plan::Collective;

use crate::{DataType, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum CallKind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    AllToAllV,
    Barrier,
    Send,
    Receive,
    /// An all-reduce that ends in a [`crate::Norm`]. Only a call has this kind, and no request.
    AllReduceRmsNorm,
    /// An all-reduce whose shared chunks, and so its messages, hold 8 bits a value.
    AllReduceQuantized,
}

impl CallKind {
    /// Every kind, in the order of its discriminant.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
        Self::AllToAllV,
        Self::Barrier,
        Self::Send,
        Self::Receive,
        Self::AllReduceRmsNorm,
        Self::AllReduceQuantized,
    ];

    /// The collective that a plan for this call must compute. A [variant](Self::is_variant) runs the
    /// plans of its [`Call::plain`], and the other calls run none.
    #[inline]
    pub fn collective(self) -> Option<Collective> {
        Some(match self {
            Self::AllReduce => Collective::AllReduce,
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::AllToAll => Collective::AllToAll,
            Self::Broadcast => Collective::Broadcast,
            Self::Reduce => Collective::Reduce,
            Self::Gather => Collective::Gather,
            Self::Scatter => Collective::Scatter,
            Self::AllToAllV | Self::Barrier | Self::Send | Self::Receive => return None,
            Self::AllReduceRmsNorm | Self::AllReduceQuantized => return None,
        })
    }

    /// Whether it is an all-reduce with an epilogue, or with another format.
    #[inline]
    pub fn is_variant(self) -> bool {
        matches!(self, Self::AllReduceRmsNorm | Self::AllReduceQuantized)
    }

    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter) || self.is_variant()
    }

    #[inline]
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    #[inline]
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }

    /// Whether the longer buffer holds one block for each rank.
    #[inline]
    pub fn has_blocks(self) -> bool {
        matches!(
            self,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll | Self::Gather | Self::Scatter
        )
    }
}

impl fmt::Display for CallKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAllV => "all_to_allv",
            Self::Barrier => "barrier",
            Self::Send => "send",
            Self::Receive => "receive",
            Self::AllReduceRmsNorm => "all_reduce_rms_norm",
            Self::AllReduceQuantized => "all_reduce_quantized",
        })
    }
}

/// The part of a call that every rank must share. Fields that a kind does not use are zero.
///
/// A norm has no root and no blocks, so `root` holds its row length and `uneven` its epsilon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub kind: CallKind,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub premultiplied: bool,
    pub root: u32,
    /// Elements in each rank's block, the longest where they differ, or else in the whole buffer.
    pub count: u64,
    /// A digest of the blocks' lengths where they differ, or else 0.
    pub uneven: u32,
    /// A digest of the user's schedule that serves the call, or 0 for a built-in.
    pub schedule: u32,
}

/// A [`Call`] as the words that ranks publish and compare.
pub type Fingerprint = [u64; 3];

impl Call {
    /// A call on bytes, whose longer buffer has so many.
    pub fn of_bytes(kind: CallKind, bytes: u64, ranks: usize) -> Self {
        let count = if kind.has_blocks() { bytes / ranks as u64 } else { bytes };
        let (dtype, op) = (DataType::U8, ReduceOp::Sum);
        Self { kind, dtype, op, premultiplied: false, root: 0, count, uneven: 0, schedule: 0 }
    }

    /// The exact all-reduce whose plans serve a variant. Any other call is its own.
    #[inline]
    pub fn plain(&self) -> Self {
        match self.kind.is_variant() {
            true => Self { kind: CallKind::AllReduce, root: 0, uneven: 0, ..*self },
            false => *self,
        }
    }

    /// The row length and the epsilon of its norm.
    pub fn norm(&self) -> Option<(u64, f32)> {
        let is_norm = self.kind == CallKind::AllReduceRmsNorm && self.root > 0;
        is_norm.then(|| (self.root.into(), f32::from_bits(self.uneven)))
    }

    /// The length of the longest block, or of the whole buffer where it has no blocks.
    #[inline]
    pub fn block_bytes(&self) -> usize {
        self.count as usize * self.dtype.size()
    }

    /// The length of the longer buffer, were its blocks even.
    pub fn longer_bytes(&self, ranks: usize) -> u64 {
        let blocks = if self.kind.has_blocks() { ranks } else { 1 };
        self.count.saturating_mul((blocks * self.dtype.size()) as u64)
    }

    #[inline]
    pub fn fingerprint(&self) -> Fingerprint {
        let tags = [self.kind as u8, self.dtype as u8, self.op as u8, self.premultiplied.into()];
        let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        [join(u32::from_le_bytes(tags), self.root), self.count, join(self.uneven, self.schedule)]
    }

    pub fn from_fingerprint([head, count, digests]: Fingerprint) -> Option<Self> {
        let [kind, dtype, op, premultiplied] = (head as u32).to_le_bytes().map(usize::from);
        Some(Self {
            kind: *CallKind::ALL.get(kind)?,
            dtype: *DataType::ALL.get(dtype)?,
            op: *ReduceOp::ALL.get(op)?,
            premultiplied: premultiplied != 0,
            root: (head >> 32) as u32,
            count,
            uneven: digests as u32,
            schedule: (digests >> 32) as u32,
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, dtype, count, .. } = self;
        if let Some((length, epsilon)) = self.norm() {
            return write!(
                f,
                "{kind}({} x {length} x {dtype}, epsilon={epsilon:e})",
                count / length
            );
        }
        match kind {
            CallKind::Barrier => return write!(f, "{kind}"),
            CallKind::AllToAllV => return write!(f, "{kind}({dtype})"),
            _ if self.uneven != 0 => {
                write!(f, "{kind}(uneven blocks #{:08x} of up to {count} x {dtype}", self.uneven)?
            }
            _ if kind.has_blocks() => write!(f, "{kind}(blocks of {count} x {dtype}")?,
            _ => write!(f, "{kind}({count} x {dtype}")?,
        }
        if kind.reduces() {
            write!(f, ", {}{}", if self.premultiplied { "pre-multiplied " } else { "" }, self.op)?;
        }
        if kind.is_rooted() {
            write!(f, ", root={}", self.root)?;
        }
        f.write_str(")")
    }
}

/// A digest that is the same in every process and never 0. It guards against accident only.
pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let mix = |state: u64, word: u64| {
        let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
        (product as u64 ^ (product >> 64) as u64).wrapping_add(0x2545_f491_4f6c_dd1d)
    };
    words.into_iter().fold(0x6a09_e667_f3bc_c908, mix) | 1
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) const SUM: Call = Call {
        kind: CallKind::AllReduce,
        dtype: DataType::F32,
        op: ReduceOp::Sum,
        premultiplied: false,
        root: 0,
        count: 1000,
        uneven: 0,
        schedule: 0,
    };

    #[test]
    fn a_fingerprint_holds_the_whole_call() {
        for &kind in CallKind::ALL {
            for (&dtype, &op) in DataType::ALL.iter().zip(ReduceOp::ALL.iter().cycle()) {
                let call = Call { kind, dtype, op, root: 5, uneven: 9, schedule: 11, ..SUM };
                assert_eq!(Call::from_fingerprint(call.fingerprint()), Some(call));
            }
        }
    }
}

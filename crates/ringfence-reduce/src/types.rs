use std::fmt;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum DataType {
    /// `i8`.
    I8,
    /// `u8`.
    U8,
    /// `i16`.
    I16,
    /// `u16`.
    U16,
    /// `i32`.
    I32,
    /// `u32`.
    U32,
    /// `i64`.
    I64,
    /// `u64`.
    U64,
    /// One byte, 0 or 1. Sum and max are "or"; product and min are "and".
    Bool,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// Four exponent bits and no infinity. Results saturate at ±448.
    F8E4M3,
    /// Five exponent bits. Finite results saturate at ±57,344.
    F8E5M2,
}

impl DataType {
    /// Every type, in the order of its discriminant.
    pub const ALL: &[Self] = &[
        Self::I8,
        Self::U8,
        Self::I16,
        Self::U16,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::Bool,
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F64,
        Self::F8E4M3,
        Self::F8E5M2,
    ];

    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I16 => "int16",
            Self::U16 => "uint16",
            Self::I32 => "int32",
            Self::U32 => "uint32",
            Self::I64 => "int64",
            Self::U64 => "uint64",
            Self::Bool => "bool",
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::F8E4M3 => "float8_e4m3fn",
            Self::F8E5M2 => "float8_e5m2",
        })
    }
}

/// How a reduction combines the ranks' elements.
///
/// Integers wrap. Floats narrower than 32 bits accumulate in `f32` and are rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum ReduceOp {
    /// Adds them.
    Sum,
    /// Multiplies them.
    Product,
    /// The earliest of the least elements, or NaN if any is.
    Min,
    /// The earliest of the greatest elements, or NaN if any is.
    Max,
    /// The sum divided by the number of ranks, toward zero for integers. Not for `Bool`.
    Average,
    /// Not for floats.
    BitAnd,
    /// Not for floats.
    BitOr,
    /// Not for floats.
    BitXor,
}

impl ReduceOp {
    /// Every operator, in the order of its discriminant.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Average,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    /// Whether this operator is defined on `dtype`.
    #[inline]
    pub const fn supports(self, dtype: DataType) -> bool {
        match self {
            Self::BitAnd | Self::BitOr | Self::BitXor => !dtype.is_float(),
            Self::Average => !matches!(dtype, DataType::Bool),
            _ => true,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Average => "average",
            Self::BitAnd => "bitwise and",
            Self::BitOr => "bitwise or",
            Self::BitXor => "bitwise xor",
        })
    }
}

/// What a rank multiplies its own input by in a pre-multiplied sum.
///
/// The factor is first converted to the type that the elements accumulate in. Each product is
/// rounded to the element type before it is summed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Factor {
    Float(f64),
    Integer(i64),
}

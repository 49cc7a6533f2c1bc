//! Floats narrower than `f32`, converted without branches so that whole blocks vectorise.
//!
//! Rounding is to nearest, ties to even, and subnormals are kept. x86's own bf16 conversion
//! flushes them, so it is not used.

use crate::element::Element;

const F32_INFINITY: u32 = 0x7f80_0000;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bf16(u16);

impl Element for Bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self((if wide.is_nan() { 0x7fc0_0000 } else { rounded } >> 16) as u16)
    }
}

/// A sign, then `exponent` bits, then `mantissa` bits.
struct Format {
    exponent: u32,
    mantissa: u32,
    /// The least magnitude that is infinity or NaN.
    special: u32,
    /// What a finite value that is too large becomes.
    overflow: u32,
    /// What infinity becomes.
    infinity: u32,
}

impl Format {
    /// What turns this format's biased exponent into `f32`'s.
    #[inline(always)]
    const fn rebias(&self) -> u32 {
        (128 - (1 << (self.exponent - 1))) << 23
    }

    #[inline(always)]
    fn widen(&self, raw: u32) -> f32 {
        let width = self.exponent + self.mantissa;
        let magnitude = raw & ((1 << width) - 1);
        let aligned = magnitude << (23 - self.mantissa);
        let least_normal = self.rebias() + (1 << 23);
        let subnormal = f32::from_bits(aligned + least_normal) - f32::from_bits(least_normal);
        let finite = if magnitude >> self.mantissa == 0 {
            subnormal.to_bits()
        } else {
            aligned + self.rebias()
        };
        let bits = if magnitude >= self.special { aligned | F32_INFINITY } else { finite };
        f32::from_bits(bits | raw >> width << 31)
    }

    #[inline(always)]
    fn narrow(&self, wide: f32) -> u32 {
        let (width, dropped) = (self.exponent + self.mantissa, 23 - self.mantissa);
        let magnitude = wide.abs().to_bits();
        // Adding this leaves the value's subnormal digits at the bottom, rounded by the hardware.
        let anchor = self.rebias() + ((dropped + 1) << 23);
        let subnormal = (wide.abs() + f32::from_bits(anchor)).to_bits().wrapping_sub(anchor);
        let half_to_even = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
        let normal = magnitude.wrapping_sub(self.rebias()).wrapping_add(half_to_even) >> dropped;
        let finite = if magnitude < self.rebias() + (1 << 23) { subnormal } else { normal };
        let number =
            if magnitude == F32_INFINITY { self.infinity } else { finite.min(self.overflow) };
        let bits = if magnitude > F32_INFINITY { (1 << width) - 1 } else { number };
        bits | wide.to_bits() >> 31 << width
    }
}

macro_rules! narrow_float {
    ($name:ident($raw:ty), $format:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name($raw);

        impl Element for $name {
            type Wide = f32;

            #[inline(always)]
            fn widen(self) -> f32 {
                $format.widen(self.0.into())
            }

            #[inline(always)]
            fn narrow(wide: f32) -> Self {
                Self($format.narrow(wide) as $raw)
            }
        }
    };
}

narrow_float!(
    F16(u16),
    Format { exponent: 5, mantissa: 10, special: 0x7c00, overflow: 0x7c00, infinity: 0x7c00 }
);
narrow_float!(
    F8E5M2(u8),
    Format { exponent: 5, mantissa: 2, special: 0x7c, overflow: 0x7b, infinity: 0x7c }
);
narrow_float!(
    F8E4M3(u8),
    Format { exponent: 4, mantissa: 3, special: 0x7f, overflow: 0x7e, infinity: 0x7e }
);

#[cfg(target_arch = "x86_64")]
pub use f16c::F16c;

#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{
        _MM_FROUND_TO_NEAREST_INT, _mm_loadu_si128, _mm_storeu_si128, _mm256_cvtph_ps,
        _mm256_cvtps_ph, _mm256_loadu_ps, _mm256_storeu_ps,
    };

    use super::F16;
    use crate::element::{Element, convert};

    /// [`F16`] converted by the processor. Only kernels compiled for F16C may name this type.
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct F16c(F16);

    impl Element for F16c {
        type Wide = f32;

        #[inline(always)]
        fn widen(self) -> f32 {
            self.0.widen()
        }

        #[inline(always)]
        fn narrow(wide: f32) -> Self {
            Self(F16::narrow(wide))
        }

        #[inline(always)]
        fn widen_block<const N: usize>(block: [Self; N]) -> [f32; N] {
            if N < 8 {
                return convert(block, Self::widen);
            }
            let mut wide = [0.0; N];
            for (from, to) in block.as_chunks::<8>().0.iter().zip(wide.as_chunks_mut::<8>().0) {
                // SAFETY: both arrays hold eight elements, and the type's users have F16C.
                unsafe {
                    let converted = _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().cast()));
                    _mm256_storeu_ps(to.as_mut_ptr(), converted);
                }
            }
            wide
        }

        #[inline(always)]
        fn narrow_block<const N: usize>(block: [f32; N]) -> [Self; N] {
            if N < 8 {
                return convert(block, Self::narrow);
            }
            let mut narrow = [Self(F16(0)); N];
            for (from, to) in block.as_chunks::<8>().0.iter().zip(narrow.as_chunks_mut::<8>().0) {
                // SAFETY: both arrays hold eight elements, and the type's users have F16C.
                unsafe {
                    let wide = _mm256_loadu_ps(from.as_ptr());
                    let converted = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                    _mm_storeu_si128(to.as_mut_ptr().cast(), converted);
                }
            }
            narrow
        }
    }
}

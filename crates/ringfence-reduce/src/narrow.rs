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

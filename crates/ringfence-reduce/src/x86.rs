//! Vectors of `f32`, bf16 and f16, for which the compiler's own vectorising is not dependable.
//!
//! Each type stands for two registers' worth of `f32` lanes. Only a kernel that is compiled for the
//! module's instruction set may name its types: that is what every `unsafe` block here rests on.

macro_rules! vectors {
    (
        $module:ident: $floats:ident, $words:ident, $halves:ident;
        $zero:ident, $splat:ident, $add:ident, $multiply:ident, $divide:ident, $min:ident, $max:ident;
        $splat_word:ident, $add_words:ident, $and:ident, $or:ident, $left:ident, $right:ident;
        $as_floats:ident, $as_words:ident, $from_halves:ident, $to_halves:ident;
        |$value:ident, $other:ident| $unless_nan:expr
    ) => {
        pub mod $module {
            use std::arch::x86_64::*;

            use crate::element::{Element, Number};

            #[derive(Clone, Copy)]
            #[repr(transparent)]
            pub struct F32s([$floats; 2]);

            /// Read as 32-bit pairs, one of each pair going to each register, which takes shifts
            /// and masks but no shuffles.
            #[derive(Clone, Copy)]
            #[repr(transparent)]
            pub struct Bf16s($words);

            #[derive(Clone, Copy)]
            #[repr(transparent)]
            pub struct F16s([$halves; 2]);

            /// `value`, except in lanes where `other` is NaN.
            #[inline(always)]
            unsafe fn unless_nan($value: $floats, $other: $floats) -> $floats {
                // SAFETY: see the file's comment.
                unsafe { $unless_nan }
            }

            impl Default for F32s {
                #[inline(always)]
                fn default() -> Self {
                    // SAFETY: see the file's comment.
                    Self([unsafe { $zero() }; 2])
                }
            }

            impl Number for F32s {
                pairwise!(add, |a, b| $add(a, b));
                pairwise!(multiply, |a, b| $multiply(a, b));
                // These instructions give their second operand on a tie or a NaN.
                pairwise!(least, |a, b| unless_nan($min(b, a), b));
                pairwise!(greatest, |a, b| unless_nan($max(b, a), b));

                #[inline(always)]
                fn divide(self, ranks: u32) -> Self {
                    // SAFETY: see the file's comment.
                    unsafe {
                        let ranks = $splat(ranks as f32);
                        Self([$divide(self.0[0], ranks), $divide(self.0[1], ranks)])
                    }
                }
            }

            impl Element for F32s {
                type Wide = Self;

                #[inline(always)]
                fn widen(self) -> Self {
                    self
                }

                #[inline(always)]
                fn narrow(wide: Self) -> Self {
                    wide
                }
            }

            /// Rounds to bf16 in each lane's upper half. A NaN that comes of bf16s has no low
            /// bits, so it stays one.
            #[inline(always)]
            unsafe fn round(wide: $floats) -> $words {
                // SAFETY: see the file's comment.
                unsafe {
                    let bits = $as_words(wide);
                    let odd = $and($right::<16>(bits), $splat_word(1));
                    $add_words($add_words(bits, $splat_word(0x7fff)), odd)
                }
            }

            impl Element for Bf16s {
                type Wide = F32s;

                #[inline(always)]
                fn widen(self) -> F32s {
                    // SAFETY: see the file's comment.
                    unsafe {
                        let upper = $and(self.0, $splat_word(!0xffff));
                        F32s([$as_floats($left::<16>(self.0)), $as_floats(upper)])
                    }
                }

                #[inline(always)]
                fn narrow(F32s([lower, upper]): F32s) -> Self {
                    // SAFETY: see the file's comment.
                    unsafe {
                        let upper = $and(round(upper), $splat_word(!0xffff));
                        Self($or($right::<16>(round(lower)), upper))
                    }
                }
            }

            impl Element for F16s {
                type Wide = F32s;

                #[inline(always)]
                fn widen(self) -> F32s {
                    // SAFETY: see the file's comment.
                    unsafe { F32s([$from_halves(self.0[0]), $from_halves(self.0[1])]) }
                }

                #[inline(always)]
                fn narrow(F32s([first, second]): F32s) -> Self {
                    const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
                    // SAFETY: see the file's comment.
                    unsafe { Self([$to_halves::<NEAREST>(first), $to_halves::<NEAREST>(second)]) }
                }
            }
        }
    };
}

macro_rules! pairwise {
    ($name:ident, |$a:ident, $b:ident| $each:expr) => {
        #[inline(always)]
        fn $name(mut self, other: Self) -> Self {
            for half in 0..2 {
                let ($a, $b) = (self.0[half], other.0[half]);
                // SAFETY: see the file's comment.
                self.0[half] = unsafe { $each };
            }
            self
        }
    };
}

vectors! {
    ymm: __m256, __m256i, __m128i;
    _mm256_setzero_ps, _mm256_set1_ps, _mm256_add_ps, _mm256_mul_ps, _mm256_div_ps,
    _mm256_min_ps, _mm256_max_ps;
    _mm256_set1_epi32, _mm256_add_epi32, _mm256_and_si256, _mm256_or_si256,
    _mm256_slli_epi32, _mm256_srli_epi32;
    _mm256_castsi256_ps, _mm256_castps_si256, _mm256_cvtph_ps, _mm256_cvtps_ph;
    |value, other| _mm256_blendv_ps(value, other, _mm256_cmp_ps::<_CMP_UNORD_Q>(other, other))
}

vectors! {
    zmm: __m512, __m512i, __m256i;
    _mm512_setzero_ps, _mm512_set1_ps, _mm512_add_ps, _mm512_mul_ps, _mm512_div_ps,
    _mm512_min_ps, _mm512_max_ps;
    _mm512_set1_epi32, _mm512_add_epi32, _mm512_and_si512, _mm512_or_si512,
    _mm512_slli_epi32, _mm512_srli_epi32;
    _mm512_castsi512_ps, _mm512_castps_si512, _mm512_cvtph_ps, _mm512_cvtps_ph;
    |value, other| _mm512_mask_mov_ps(value, _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(other, other), other)
}

//! Every kernel against conversions and arithmetic that share no code with it.

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringfence_reduce::{DataType, Factor, Isa, ReduceOp, Reducer, read_factor, scale};

fn fold(isa: Isa, dtype: DataType, op: ReduceOp, sources: &[&[u8]], divisor: u32) -> Vec<u8> {
    let mut result = vec![0xa5; sources[0].len()];
    let pointers: Vec<_> = sources.iter().map(|source| source.as_ptr()).collect();
    let reducer = Reducer::with_isa(isa, dtype, op).unwrap();
    // SAFETY: the sources are as long as the result, which is new.
    unsafe { reducer.fold(&pointers, &[result.as_mut_ptr()], result.len(), divisor) };
    result
}

/// The value of an fp8 code, from the format's definition.
fn fp8(dtype: DataType, code: u8) -> f32 {
    let (mantissa_bits, bias) = if dtype == DataType::F8E4M3 { (3, 7) } else { (2, 15) };
    let (exponent, mantissa) =
        (i32::from(code & 0x7f) >> mantissa_bits, code & ((1 << mantissa_bits) - 1));
    let fraction = f32::from(mantissa) / (1 << mantissa_bits) as f32;
    let magnitude = match (dtype, code & 0x7f) {
        (DataType::F8E4M3, 0x7f) | (DataType::F8E5M2, 0x7d..) => f32::NAN,
        (DataType::F8E5M2, 0x7c) => f32::INFINITY,
        _ if exponent == 0 => fraction * 2f32.powi(1 - bias),
        _ => (1.0 + fraction) * 2f32.powi(exponent - bias),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The nearest finite fp8 value, by search. Even codes win ties.
fn round_to_fp8(dtype: DataType, value: f32) -> f32 {
    if value.is_nan() || value.is_infinite() && dtype == DataType::F8E5M2 {
        return value;
    }
    let target = f64::from(value.abs()).min(1e6);
    let rank = |&code: &u8| ((f64::from(fp8(dtype, code)) - target).abs().to_bits(), code & 1);
    fp8(dtype, (0..0x80).filter(|&code| fp8(dtype, code).is_finite()).min_by_key(rank).unwrap())
        .copysign(value)
}

fn float_of(dtype: DataType, bytes: &[u8]) -> f64 {
    match dtype {
        DataType::F16 => f16::from_ne_bytes(bytes.try_into().unwrap()).into(),
        DataType::Bf16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).into(),
        DataType::F32 => f32::from_ne_bytes(bytes.try_into().unwrap()).into(),
        DataType::F64 => f64::from_ne_bytes(bytes.try_into().unwrap()),
        _ => fp8(dtype, bytes[0]).into(),
    }
}

fn expected_float(
    dtype: DataType,
    op: ReduceOp,
    values: impl Iterator<Item = f64>,
    divisor: u32,
) -> f64 {
    // One f64 operation on f32s, rounded to f32, is the f32 operation.
    let accumulate =
        |exact: f64| if dtype == DataType::F64 { exact } else { f64::from(exact as f32) };
    let total = values.reduce(|a, b| match op {
        ReduceOp::Min | ReduceOp::Max if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::Min => {
            if b < a {
                b
            } else {
                a
            }
        }
        ReduceOp::Max => {
            if b > a {
                b
            } else {
                a
            }
        }
        ReduceOp::Product => accumulate(a * b),
        _ => accumulate(a + b),
    });
    let total = if op == ReduceOp::Average {
        accumulate(total.unwrap() / f64::from(divisor))
    } else {
        total.unwrap()
    };
    match dtype {
        DataType::F16 => f16::from_f32(total as f32).into(),
        DataType::Bf16 => bf16::from_f32(total as f32).into(),
        DataType::F32 | DataType::F64 => total,
        _ => round_to_fp8(dtype, total as f32).into(),
    }
}

fn wrap(dtype: DataType, value: i128) -> i128 {
    let unused = 128 - 8 * dtype.size();
    let signed = matches!(dtype, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
    if signed { value << unused >> unused } else { ((value as u128) << unused >> unused) as i128 }
}

fn integer_of(dtype: DataType, bytes: &[u8]) -> i128 {
    wrap(dtype, bytes.iter().rev().fold(0, |value, &byte| value << 8 | i128::from(byte)))
}

fn expected_integer(
    dtype: DataType,
    op: ReduceOp,
    values: impl Iterator<Item = i128>,
    divisor: u32,
) -> i128 {
    let total = values.reduce(|a, b| match op {
        ReduceOp::Sum if dtype == DataType::Bool => a | b,
        ReduceOp::Product => wrap(dtype, a.wrapping_mul(b)),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        _ => wrap(dtype, a + b),
    });
    total.unwrap() / if op == ReduceOp::Average { divisor.into() } else { 1 }
}

fn check(dtype: DataType, op: ReduceOp, sources: &[&[u8]], divisor: u32) {
    let results: Vec<_> = Isa::available()
        .into_iter()
        .map(|isa| (isa, fold(isa, dtype, op, sources, divisor)))
        .collect();
    for at in (0..sources[0].len()).step_by(dtype.size()) {
        let element = at..at + dtype.size();
        let inputs = sources.iter().map(|source| &source[element.clone()]);
        let outputs = results.iter().map(|(isa, result)| (isa, &result[element.clone()]));
        if dtype.is_float() {
            let want =
                expected_float(dtype, op, inputs.map(|bytes| float_of(dtype, bytes)), divisor);
            for (isa, got) in outputs.map(|(isa, bytes)| (isa, float_of(dtype, bytes))) {
                assert!(
                    got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                    "{isa:?} {dtype} {op} at {at}: {got} is not {want}"
                );
            }
        } else {
            let want =
                expected_integer(dtype, op, inputs.map(|bytes| integer_of(dtype, bytes)), divisor);
            outputs.for_each(|(isa, got)| {
                assert_eq!(integer_of(dtype, got), want, "{isa:?} {dtype} {op} at {at}")
            });
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_kernel_folds_in_order_at_any_length_and_alignment(
        noise in prop::collection::vec(any::<u8>(), 8 * 200 * 5 + 8),
        (count, sources, offset, divisor) in (1..200usize, 1..=5usize, 0..8usize, 1..400u32),
    ) {
        for &dtype in DataType::ALL {
            let noise: Vec<_> = noise.iter().map(|byte| if dtype == DataType::Bool { byte & 1 } else { *byte }).collect();
            let sources: Vec<_> = noise[offset..].chunks(count * dtype.size()).take(sources).collect();
            ReduceOp::ALL.iter().filter(|op| op.supports(dtype)).for_each(|&op| check(dtype, op, &sources, divisor));
        }
    }
}

#[test]
fn every_sixteen_bit_value_rounds_to_nearest_even() {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    let neighbours = [&all[2..], &all[..2]].concat();
    for dtype in [DataType::F16, DataType::Bf16] {
        // The mean of two neighbours is always a tie.
        check(dtype, ReduceOp::Average, &[&all, &neighbours], 2);
        check(dtype, ReduceOp::Average, &[&all], 3);
        check(dtype, ReduceOp::Sum, &[&all, &all], 1);
    }
}

#[test]
fn every_pair_of_fp8_values_sums_and_saturates() {
    let [first, second] =
        [0, 1].map(|byte| (0..=u16::MAX).map(|pair| pair.to_le_bytes()[byte]).collect::<Vec<_>>());
    check(DataType::F8E4M3, ReduceOp::Sum, &[&first, &second], 1);
    check(DataType::F8E5M2, ReduceOp::Sum, &[&first, &second], 1);
}

#[test]
fn a_destination_may_be_a_later_source() {
    let (first, mut second, mut copy) = ([1u32; 77], [2u32; 77], [0u32; 77]);
    let both = second.as_mut_ptr().cast::<u8>();
    let reducer = Reducer::new(DataType::U32, ReduceOp::Sum).unwrap();
    // SAFETY: all three arrays hold that many bytes.
    unsafe {
        reducer.fold(&[first.as_ptr().cast(), both], &[both, copy.as_mut_ptr().cast()], 4 * 77, 1)
    };
    assert_eq!((second, copy), ([3; 77], [3; 77]));
}

#[test]
fn a_product_with_a_factor_is_rounded_to_the_element_type() {
    let (mut data, half) = ([bf16::from_f32(3.0)], bf16::from_f32(0.5));
    let at = data.as_mut_ptr().cast::<u8>();
    // SAFETY: each pointer is to one element.
    let factor = unsafe {
        scale(DataType::Bf16, at, at, 2, Factor::Float(0.1));
        read_factor(DataType::Bf16, (&raw const half).cast())
    };
    assert_eq!((data[0], factor), (bf16::from_f32(3.0 * 0.1), Factor::Float(0.5)));
}

#[test]
fn bitwise_operators_are_refused_on_floats() {
    assert!(Reducer::new(DataType::F32, ReduceOp::BitOr).is_none());
}

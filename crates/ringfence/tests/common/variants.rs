//! The fused and the quantised all-reduce, against plain references in `f64`.

use half::{bf16, f16};
use ringfence::raw::{Blocks, CallKind, Norm, Request, Span};
use ringfence::{Communicator, Element, ReduceOp, Result};
use ringfence_core::digest;

const GROUP: usize = 64;

pub trait Float: Element {
    /// The most by which rounding to it changes a normal number, relatively, and a subnormal one.
    const ROUNDING: [f64; 2];

    fn of(value: f64) -> Self;
    fn wide(self) -> f64;
}

macro_rules! floats {
    ($($type:ty: $of:expr),*) => {$(
        impl Float for $type {
            const ROUNDING: [f64; 2] = {
                let relative = 1.0 / (1 << <$type>::MANTISSA_DIGITS) as f64;
                [relative, relative * f64::from_bits(((1022 + <$type>::MIN_EXP) as u64) << 52)]
            };

            fn of(value: f64) -> Self {
                $of(value as f32)
            }

            fn wide(self) -> f64 {
                self.into()
            }
        }
    )*};
}

floats!(f32: f32::from, bf16: bf16::from_f32, f16: f16::from_f32);

fn span<T>(data: &mut [T]) -> Span {
    Span::new(data.as_mut_ptr(), data.len())
}

fn bits<T: Float>(data: &[T]) -> Vec<u64> {
    data.iter().map(|value| value.wide().to_bits()).collect()
}

/// Between -1 and 1.
pub fn noise(seed: usize, at: usize) -> f64 {
    f64::from((digest([seed as u64, at as u64]) >> 32) as i32) / f64::from(i32::MAX)
}

#[track_caller]
fn assert_same_on_all_ranks<T: Float>(world: &Communicator, data: &[T]) {
    let (own, mut all) = (digest(bits(data)), vec![0; world.size()]);
    world.all_gather(&[own], &mut all).unwrap();
    assert_eq!(all, vec![own; world.size()]);
}

pub fn rms_norm<T: Float>(
    world: &Communicator,
    [data, residual, weight]: [&mut [T]; 3],
    epsilon: f32,
) -> Result<()> {
    let data = Blocks::Whole(span(data));
    let request = Request::new(CallKind::AllReduce, T::DATA_TYPE, data.clone(), data);
    let norm = Norm { residual: span(residual), weight: span(weight), epsilon };
    // SAFETY: the buffers are borrowed until it returns.
    unsafe { world.call_with_norm(&request, &norm) }
}

/// With an `output`, `input` gets what rounding lost.
pub fn quantized<T: Float>(
    world: &Communicator,
    input: &mut [T],
    output: Option<&mut [T]>,
) -> Result<()> {
    let input = span(input);
    let [input, output] = [input, output.map_or(input, span)].map(Blocks::Whole);
    let request = Request::new(CallKind::AllReduceQuantized, T::DATA_TYPE, input, output);
    // SAFETY: the buffers are borrowed until it returns.
    unsafe { world.call(&request) }.map(drop)
}

fn check_norm<T: Float>(world: &Communicator, rows: usize, length: usize) {
    const EPSILON: f32 = 1e-3;
    let filled = |seed, count| Vec::from_iter((0..count).map(|at| T::of(noise(seed, at))));
    let (input, residual, mut weight) =
        (filled(world.rank(), rows * length), filled(1000, rows * length), filled(1001, length));
    let (mut norm, mut added) = (input.clone(), residual.clone());
    rms_norm(world, [&mut norm, &mut added, &mut weight], EPSILON).unwrap();
    assert_same_on_all_ranks(world, &norm);

    let mut sum = input.clone();
    world.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
    let unfused =
        sum.iter().zip(&residual).map(|(sum, residual)| T::of(sum.wide() + residual.wide()));
    assert!(bits(&added) == bits(&Vec::from_iter(unfused)));
    for (norm, row) in norm.chunks(length).zip(added.chunks(length)) {
        let mean = row.iter().map(|value| value.wide().powi(2)).sum::<f64>() / length as f64;
        for ((found, value), weight) in norm.iter().zip(row).zip(&weight) {
            let wanted = value.wide() / (mean + f64::from(EPSILON)).sqrt() * weight.wide();
            let allowed = wanted.abs() * (T::ROUNDING[0] + 1e-6) + T::ROUNDING[1];
            assert!(
                (found.wide() - wanted).abs() <= allowed,
                "{} for {wanted} in {rows} x {length}",
                found.wide()
            );
        }
    }

    // The last row, in a batch of its own.
    let last = rows.saturating_sub(1) * length..;
    let [mut alone, mut residual] = [input, residual].map(|all| all[last.clone()].to_vec());
    rms_norm(world, [&mut alone, &mut residual, &mut weight], EPSILON).unwrap();
    assert!(bits(&alone) == bits(&norm[last]));
}

/// Groups take turns at being ordinary, zero, huge, subnormal, and partly not finite.
fn term<T: Float>(rank: usize, ranks: usize, at: usize) -> T {
    let largest = if T::ROUNDING[1] > 1e-30 { f16::MAX.wide() } else { bf16::MAX.wide() };
    let (value, is_last) = (noise(rank, at), rank + 1 == ranks);
    T::of(match (at / GROUP % 7, at % GROUP) {
        (1, _) => 0.0,
        (2, 9) if is_last => -largest * 0.9,
        (2, _) => value * largest / 16.0 / ranks as f64,
        (3, _) => value * 600.0 * T::ROUNDING[1],
        (4, 3) if is_last => f64::NAN,
        (4, 5) | (4 | 5, 7) if rank == 0 => f64::INFINITY,
        (4, 6 | 7) if is_last => f64::NEG_INFINITY,
        (5, _) => 0.0,
        _ => value * (1 + rank) as f64,
    })
}

fn check_quantized<T: Float>(world: &Communicator, count: usize) {
    check_quantized_by::<T>(world, count, |input, output| quantized(world, input, output));
}

/// `quantized` stands for the function of that name.
pub fn check_quantized_by<T: Float>(
    world: &Communicator,
    count: usize,
    quantized: impl Fn(&mut [T], Option<&mut [T]>) -> Result<()>,
) {
    let ranks = world.size();
    let mut errors = Vec::from_iter((0..count).map(|at| term::<T>(world.rank(), ranks, at)));
    let [mut in_place, mut sums] = [errors.clone(), vec![T::of(7.0); count]];
    quantized(&mut in_place, None).unwrap();
    quantized(&mut errors, Some(&mut sums)).unwrap();
    assert!(bits(&in_place) == bits(&sums));
    assert_same_on_all_ranks(world, &sums);
    let mut lost = Vec::from_iter(errors.iter().map(|error| error.wide()));
    world.all_reduce(&mut lost, ReduceOp::Sum).unwrap();

    // All have the same sums, so each checks a share.
    for first in (0..count).step_by(GROUP).skip(world.rank()).step_by(ranks) {
        let group = first..count.min(first + GROUP);
        let terms =
            |rank| Vec::from_iter(group.clone().map(|at| term::<T>(rank, ranks, at).wide()));
        let terms = Vec::from_iter((0..ranks).map(terms));
        let scale = |terms: &Vec<f64>| {
            terms.iter().filter(|it| it.is_finite()).fold(0.0, |most, it| it.abs().max(most))
        };
        let scales: f64 = terms.iter().map(scale).sum();
        let rounding = 2.0 * scales * T::ROUNDING[0] + (ranks + 1) as f64 * T::ROUNDING[1];
        for at in group {
            let (exact, found) =
                (terms.iter().map(|terms| terms[at - first]).sum::<f64>(), sums[at].wide());
            let is_right = match exact {
                _ if exact.is_nan() => found.is_nan() && lost[at].is_finite(),
                _ if exact.is_infinite() || scales == 0.0 => found == exact && lost[at].is_finite(),
                _ => {
                    (found - exact).abs() <= scales / 125.0 + rounding
                        && (found + lost[at] - exact).abs() <= 2.0 * rounding
                }
            };
            assert!(
                is_right,
                "{found} and {} lost for {exact}, at {at} of {count} x {}",
                lost[at],
                T::DATA_TYPE
            );
        }
    }
}

/// Both calls in each type, on odd shapes.
pub fn check_short_calls(world: &Communicator) {
    fn check<T: Float>(world: &Communicator) {
        for (rows, length) in [(0, 5), (1, 1), (7, 3), (3, 1025), (5, 2500)] {
            check_norm::<T>(world, rows, length);
        }
        for count in [0, 1, 65, 449, 3001] {
            check_quantized::<T>(world, count);
        }
    }
    check::<f32>(world);
    check::<bf16>(world);
    check::<f16>(world);
}

/// Calls of several slices, which take other algorithms than short ones.
pub fn check_long_calls(world: &Communicator, count: usize) {
    check_norm::<bf16>(world, 37, 4099);
    check_quantized::<f32>(world, count);
}

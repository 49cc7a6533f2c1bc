//! `all_reduce_quantized` on device memory, whose sums must have the bits of the CPU's.

use half::{bf16, f16};
use ringfence::raw::{Blocks, CallKind, Request, Span};
use ringfence::{Communicator, DataType, ErrorKind, Result};
use ringfence_gpu::DeviceBuffer;

use crate::job::{Job, Rank, sum, takes_all_cases};
use crate::norm::guarded;
use crate::variants::{Float, check_quantized_by, quantized};

fn enqueue(me: &Rank, group: &Communicator, dtype: DataType, sides: [Span; 2]) -> Result<()> {
    let [input, output] = sides.map(Blocks::Whole);
    let request = Request::new(CallKind::AllReduceQuantized, dtype, input, output);
    // SAFETY: every test waits for the stream before it drops the buffers.
    unsafe { group.enqueue(&[request], me.stream.handle()) }
}

/// As [`quantized`], on copies that start `shift` bytes into their buffers. In place, a graph makes the call.
fn on_the_gpu<T: Float>(me: &Rank, group: &Communicator, mut sides: Vec<&mut [T]>, shift: usize) {
    let framed = |values: &[T]| [vec![0xa5; shift], guarded(values, 0)].concat();
    let buffers = Vec::from_iter(sides.iter().map(|values| {
        let bytes = framed(values);
        let buffer = DeviceBuffer::new(&me.device, bytes.len()).unwrap();
        buffer.upload(0, &bytes, &me.stream).unwrap();
        buffer
    }));
    let spans = [0, buffers.len() - 1]
        .map(|side| Span { address: buffers[side].address() + shift, count: sides[0].len() });
    let call = || enqueue(me, group, T::DATA_TYPE, spans);
    let graph = (buffers.len() == 1).then(|| me.stream.capture(call).unwrap());
    // SAFETY: the buffers and the communicator outlive the run.
    graph.as_ref().map_or_else(call, |graph| unsafe { graph.launch(&me.stream) }).unwrap();
    for (buffer, values) in buffers.iter().zip(&mut sides) {
        let mut found = vec![0; buffer.bytes()];
        buffer.download(0, &mut found, &me.stream).unwrap();
        // SAFETY: any bits are a float, and `found` holds that many after `shift`.
        unsafe {
            found[shift..].as_ptr().copy_to(values.as_mut_ptr().cast(), size_of_val(*values))
        };
        assert!(found == framed(values), "a guard was overwritten");
    }
}

fn compare<T: Float>(me: &Rank, group: &Communicator, count: usize, shift: usize) {
    check_quantized_by::<T>(&me.world, count, |input, output| {
        let mut wanted = input.to_vec();
        quantized(&me.world, &mut wanted, None)?;
        let mut sides = Vec::from_iter([Some(input), output].into_iter().flatten());
        on_the_gpu(me, group, sides.iter_mut().map(|side| &mut **side).collect(), shift);
        let is_same = |(found, wanted): (&T, &T)| {
            let [found, wanted] = [found.wide(), wanted.wide()];
            found.to_bits() == wanted.to_bits() || found.is_nan() && wanted.is_nan()
        };
        let sums = &sides[sides.len() - 1];
        assert!(sums.iter().zip(&wanted).all(is_same), "{count} x {}", T::DATA_TYPE);
        Ok(())
    });
}

fn cases(me: &Rank) {
    let group = me.everyone();
    for (count, shift) in [(0, 0), (1, 0), (449, 4), (3001, 1), (20_011, 0)] {
        compare::<f32>(me, &group, count, shift);
        compare::<bf16>(me, &group, count, shift);
        compare::<f16>(me, &group, count, shift);
    }
    // Several slices. Within a host one is too long for the stand-in.
    if group.cuda_path() == Some("network") {
        compare::<f32>(me, &group, (1 << 20) + 333, 0);
    } else if takes_all_cases() {
        compare::<bf16>(me, &group, 8_000_001, 0);
    }
    assert_eq!(group.failure(), None);

    // The lengths are the same in the 8-bit format.
    for (odd_count, words) in [(Some(13), "all_reduce_quantized(13 x"), (None, "all_reduce(13 x")] {
        let (group, data) = (me.everyone(), me.filled(13, 0));
        // Or a rank that is still binding its GPU would get the error there.
        me.world.barrier().unwrap();
        let span = |count| Span { address: data.address(), count };
        match if me.rank() == 1 { odd_count } else { Some(12) } {
            Some(count) => enqueue(me, &group, DataType::F32, [span(count); 2]).ok(),
            None => sum(&group, &data, &me.stream).ok(),
        };
        me.stream.synchronize().unwrap();
        let error = group.failure().unwrap();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        for words in [words, "all_reduce_quantized(12 x float32"] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn eight_bit_sums_have_the_bits_of_the_cpu_taking_turns() {
    Job::new(3).forcing("gated").run(cases);
}

#[test]
fn eight_bit_sums_have_the_bits_of_the_cpu_side_by_side() {
    Job::new(5).with(None, "STAND_IN_GPUS", "8").run(cases);
}

#[test]
fn one_rank_rounds_as_it_does_on_the_cpu() {
    Job::new(1).run(|me| compare::<bf16>(me, &me.everyone(), 3001, 0));
}

#[test]
fn eight_bit_sums_have_the_bits_of_the_cpu_on_two_hosts() {
    Job::on_hosts(&[0, 1, 1, 0]).run(cases);
}

#[test]
fn eight_bit_sums_have_the_bits_of_the_cpu_with_a_rank_on_each_host() {
    Job::on_hosts(&[0, 1]).run(cases);
}

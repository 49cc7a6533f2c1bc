//! `all_reduce_rms_norm` on device memory, which must give the bits of the CPU.

use half::{bf16, f16};
use ringfence::raw::{Blocks, CallKind, Norm, Request, Span};
use ringfence::{Communicator, ErrorKind, Result};
use ringfence_gpu::DeviceBuffer;

use crate::job::{Job, Rank, on_real_gpu};
use crate::variants::{Float, noise, rms_norm};

const EPSILON: f32 = 1e-3;

/// The input, the residual and the weight on the GPU, each `shift` elements into its buffer.
struct Tensors {
    buffers: [DeviceBuffer; 3],
    spans: [Span; 3],
}

fn bytes<T: Float>(values: &[T]) -> &[u8] {
    // SAFETY: floats have no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// With a guard on either side, which the call must leave alone.
pub fn guarded<T: Float>(values: &[T], shift: usize) -> Vec<u8> {
    [&vec![0xa5; shift * size_of::<T>()], bytes(values), &[0xa5; 16]].concat()
}

impl Tensors {
    fn new<T: Float>(me: &Rank, values: &[Vec<T>; 3], shift: usize) -> Self {
        let buffers = values.each_ref().map(|values| {
            let bytes = guarded(values, shift);
            let buffer = DeviceBuffer::new(&me.device, bytes.len()).unwrap();
            buffer.upload(0, &bytes, &me.stream).unwrap();
            buffer
        });
        let spans = std::array::from_fn(|index| Span {
            address: buffers[index].address() + shift * size_of::<T>(),
            count: values[index].len(),
        });
        Self { buffers, spans }
    }

    fn enqueue<T: Float>(&self, me: &Rank, group: &Communicator, epsilon: f32) -> Result<()> {
        let [data, residual, weight] = self.spans;
        let data = Blocks::Whole(data);
        let request = Request::new(CallKind::AllReduce, T::DATA_TYPE, data.clone(), data);
        let norm = Norm { residual, weight, epsilon };
        // SAFETY: every test waits for the stream before it drops the buffers.
        unsafe { group.enqueue_with_norm(&request, &norm, me.stream.handle()) }
    }
}

fn values<T: Float>(me: &Rank, rows: usize, length: usize) -> [Vec<T>; 3] {
    [(me.rank(), rows * length), (1000, rows * length), (1001, length)]
        .map(|(seed, count)| Vec::from_iter((0..count).map(|at| T::of(noise(seed, at)))))
}

/// With `replays`, the call is captured in a graph that runs so many times.
fn compare<T: Float>(me: &Rank, group: &Communicator, [rows, length, shift, replays]: [usize; 4]) {
    let mut values = values::<T>(me, rows, length);
    let tensors = Tensors::new(me, &values, shift);
    let enqueue = || tensors.enqueue::<T>(me, group, EPSILON);
    let graph = (replays > 0).then(|| me.stream.capture(enqueue).unwrap());
    for _ in 0..replays.max(1) {
        // SAFETY: the buffers and the communicator outlive the run.
        graph.as_ref().map_or_else(enqueue, |graph| unsafe { graph.launch(&me.stream) }).unwrap();
        rms_norm(&me.world, values.each_mut().map(|it| &mut it[..]), EPSILON).unwrap();
    }
    for (buffer, wanted) in tensors.buffers.iter().zip(&values) {
        let mut found = vec![0; buffer.bytes()];
        buffer.download(0, &mut found, &me.stream).unwrap();
        assert!(found == guarded(wanted, shift), "{rows} x {length} x {}", T::DATA_TYPE);
    }
}

/// The error of a call that `spoil` changes on the last rank. It gives that rank's epsilon.
fn failure(me: &Rank, spoil: impl Fn(&mut Tensors) -> f32) -> ringfence::Error {
    let (group, mut tensors) = (me.everyone(), Tensors::new(me, &values::<f32>(me, 2, 6), 0));
    let epsilon = if me.rank() + 1 == group.size() { spoil(&mut tensors) } else { EPSILON };
    // Or a rank that is still binding its GPU would get the error there.
    me.world.barrier().unwrap();
    // An error here is the communicator's failure too.
    tensors.enqueue::<f32>(me, &group, epsilon).ok();
    me.stream.synchronize().unwrap();
    group.failure().unwrap()
}

fn cases(me: &Rank) {
    let group = me.everyone();
    // Rows that are empty, short, ragged, off a vector's boundary, of several tiles, and many.
    for case in [[0, 5, 0, 0], [1, 1, 0, 0], [3, 1025, 0, 0], [2, 64, 1, 0], [2, 2048, 0, 2]] {
        compare::<f32>(me, &group, case);
        compare::<bf16>(me, &group, case);
        compare::<f16>(me, &group, case);
    }
    compare::<bf16>(me, &group, [5, 20_000, 0, 0]);
    compare::<f32>(me, &group, [3, 9001, 0, 2]);
    compare::<f16>(me, &group, [600, 8, 0, 0]);
    compare::<bf16>(me, &group, [if on_real_gpu() { 500 } else { 20 }, 8192, 0, 3]);
    assert_eq!(group.failure(), None);

    let error = failure(me, |_| 2.0);
    let words = "all_reduce_rms_norm(2 x 6 x float32, epsilon=2e0)";
    assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(words), "{error}");
    let error = failure(me, |tensors| {
        tensors.spans[2].count = 4;
        EPSILON
    });
    assert!(error.to_string().contains("all_reduce_rms_norm(3 x 4 x float32"), "{error}");
    let on_the_host = [1f32; 6];
    let error = failure(me, |tensors| {
        tensors.spans[2] = Span::new(on_the_host.as_ptr(), 6);
        EPSILON
    });
    assert!(error.to_string().contains("weight at 0x"), "{error}");
}

#[test]
fn the_norm_has_the_bits_of_the_cpu_taking_turns() {
    Job::new(3).forcing("gated").run(cases);
}

#[test]
fn the_norm_has_the_bits_of_the_cpu_side_by_side() {
    Job::new(3).forcing("spin").run(cases);
}

#[test]
fn the_norm_has_the_bits_of_the_cpu_on_two_hosts() {
    Job::on_hosts(&[0, 1, 1, 0]).run(cases);
}

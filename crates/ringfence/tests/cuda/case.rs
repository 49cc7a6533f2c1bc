//! One call, made on host memory and on device memory that start with the same random bytes.
//! All of both must end the same, so a stray write shows too.

use ringfence::raw::{Blocks, CallKind, Factor, Premultiply, Request, Span};
use ringfence::{Communicator, DataType, ReduceOp};
use ringfence_gpu::{DeviceBuffer, PinnedBuffer};

use crate::job::Rank;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    OutOfPlace,
    InPlace,
    /// Odd ranks are in place.
    Mixed,
    /// Blocks lie apart, in reverse order.
    Listed,
    /// As `Listed`, with lengths that differ where the call allows it.
    Uneven,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    Value,
    InMemory,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: CallKind,
    pub count: usize,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub scale: Option<Scale>,
    pub root: usize,
    pub form: Form,
    /// Each rank's buffers start that rank's number of elements past an aligned address.
    pub misaligned: bool,
    /// This rank's buffers are pinned host memory, which no peer can map.
    pub pinned_rank: Option<usize>,
}

impl Case {
    pub fn new(kind: CallKind, count: usize, form: Form) -> Self {
        let (dtype, op) = (DataType::F32, ReduceOp::Sum);
        Self {
            kind,
            count,
            dtype,
            op,
            scale: None,
            root: 0,
            form,
            misaligned: false,
            pinned_rank: None,
        }
    }

    fn length(&self, from: usize, to: usize) -> usize {
        let weight = match self.kind {
            CallKind::AllToAllV => from + 2 * to + 1,
            CallKind::AllGather if self.form == Form::Uneven => from + 1,
            CallKind::ReduceScatter if self.form == Form::Uneven => to + 1,
            _ => return self.count,
        };
        self.count * (weight % 3) / 2
    }

    /// The request for memory at `base`, and the bytes that it spans. A factor comes first.
    fn request(&self, base: usize, rank: usize, ranks: usize) -> (Request, usize) {
        let mut request = Request::new(self.kind, self.dtype, Blocks::None, Blocks::None);
        let (input_blocked, output_blocked) = request.blocked_sides();
        let (size, mut used) = (self.dtype.size(), 16);
        let mut take = |count: usize| {
            let start =
                usize::next_multiple_of(used, 256) + usize::from(self.misaligned) * rank * size;
            used = start + count * size + 16;
            Span { address: base + start, count }
        };
        let listed =
            matches!(self.form, Form::Listed | Form::Uneven) || self.kind == CallKind::AllToAllV;
        let mut side = |blocked: bool, length: &dyn Fn(usize) -> usize| match (blocked, listed) {
            (false, _) => Blocks::Whole(take(length(rank))),
            (true, false) => Blocks::Whole(take(ranks * self.count)),
            (true, true) => {
                let reversed: Vec<_> = (0..ranks).rev().map(|peer| take(length(peer))).collect();
                Blocks::Listed(reversed.into_iter().rev().collect())
            }
        };
        request.input = side(input_blocked, &|peer| self.length(rank, peer));
        if !listed && (self.form == Form::InPlace || self.form == Form::Mixed && rank % 2 == 1) {
            match (input_blocked, output_blocked) {
                (true, false) => {
                    request.output = Blocks::Whole(request.input.block(rank, ranks, self.dtype))
                }
                (false, true) => {
                    request.output = side(true, &|_| self.count);
                    request.input = Blocks::Whole(request.output.block(rank, ranks, self.dtype));
                }
                _ => request.output = request.input.clone(),
            }
        } else {
            request.output = side(output_blocked, &|peer| self.length(peer, rank));
        }
        let factor = if self.dtype.is_float() {
            Factor::Float(0.3 + rank as f64)
        } else {
            Factor::Integer(rank as i64 - 3)
        };
        request.premultiply = self.scale.map(|scale| {
            if scale == Scale::Value { Premultiply::Value(factor) } else { Premultiply::At(base) }
        });
        (request.op, request.peer) = (self.op, self.kind.is_rooted().then_some(self.root % ranks));
        (request, used.next_multiple_of(8))
    }
}

/// A send or a receive, its peer, and its bytes.
pub type Message = (CallKind, usize, usize);

/// Memory that all of a suite's cases use, so that peers come to map it.
pub struct Bench<'a> {
    rank: &'a Rank,
    device: DeviceBuffer,
    pinned: PinnedBuffer,
    /// Random bytes to start from.
    noise: Vec<u8>,
    cases: std::cell::Cell<usize>,
}

impl<'a> Bench<'a> {
    pub fn new(rank: &'a Rank, bytes: usize) -> Self {
        let mut state = 0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(rank.rank() as u64 + 1);
        let mut noise = Vec::with_capacity(NOISE_PERIOD);
        while noise.len() < NOISE_PERIOD {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
            let [.., choice, _, byte] = state.to_le_bytes();
            // As the top byte of a float, most give like sizes, so that sums round. The rest give
            // subnormals, infinities and NaNs too.
            noise.push(match choice % 16 {
                0 => byte & 0x80,
                1 => byte | 0x7b,
                2..=5 => byte,
                _ => byte & 0x83 | 0x3c,
            });
        }
        let (device, pinned) = (
            DeviceBuffer::new(&rank.device, bytes).unwrap(),
            PinnedBuffer::new(&rank.device, bytes).unwrap(),
        );
        Self {
            rank,
            device,
            pinned,
            noise: noise.repeat(bytes / NOISE_PERIOD + 2),
            cases: 0.into(),
        }
    }

    pub fn check(&self, group: &Communicator, case: Case) {
        self.compare(group, case.dtype, case.pinned_rank == Some(group.rank()), &case, |base| {
            let (request, bytes) = case.request(base, group.rank(), group.size());
            (vec![vec![request]], bytes)
        });
    }

    /// Messages of these lengths to and from every rank, this one included, as one group.
    pub fn check_messages(&self, group: &Communicator, lengths: &[usize]) {
        let with_all = |kind| {
            let with = move |peer| lengths.iter().map(move |&count| (kind, peer, count));
            (0..group.size()).flat_map(with)
        };
        let all = Vec::from_iter(with_all(CallKind::Receive).chain(with_all(CallKind::Send)));
        self.check_groups(group, &[&all]);
    }

    /// Groups of messages, one after another.
    pub fn check_groups(&self, group: &Communicator, groups: &[&[Message]]) {
        self.compare(group, DataType::U8, false, &groups, |base| {
            let mut used = 0;
            let mut request = |&(kind, peer, count): &Message| {
                let buffer = Blocks::Whole(Span { address: base + used, count });
                used += count + 16;
                Request {
                    peer: Some(peer),
                    ..Request::new(kind, DataType::U8, buffer.clone(), buffer)
                }
            };
            let requests = groups.iter().map(|it| it.iter().map(&mut request).collect()).collect();
            (requests, used)
        });
    }

    fn compare(
        &self,
        group: &Communicator,
        dtype: DataType,
        pinned: bool,
        what: &dyn std::fmt::Debug,
        build: impl Fn(usize) -> (Vec<Vec<Request>>, usize),
    ) {
        let (stream, bytes) = (&self.rank.stream, build(0).1);
        assert!(bytes <= self.device.bytes(), "{what:?} needs {bytes} bytes");
        let start =
            &self.noise[self.cases.replace(self.cases.get() + 1) * 131 % NOISE_PERIOD..][..bytes];
        let (mut expected, mut actual) = (start.to_vec(), vec![0; bytes]);
        let fail = |error| panic!("{what:?} on {} ranks: {error}", group.size());
        let enqueue = |base| {
            // SAFETY: as below.
            let one = |calls: &Vec<_>| unsafe { group.enqueue(calls, stream.handle()) };
            build(base).0.iter().try_for_each(one).unwrap_or_else(fail)
        };
        // SAFETY: each memory has `bytes`, and is left alone until its calls have ended.
        unsafe {
            let requests = build(expected.as_mut_ptr().expose_provenance()).0;
            let works: Vec<_> = requests
                .into_iter()
                .flatten()
                .map(|request| group.start(request).unwrap())
                .collect();
            works.iter().for_each(|work| work.wait(None).map(drop).unwrap_or_else(fail));
            if pinned {
                self.pinned.as_ptr().copy_from(start.as_ptr(), bytes);
                enqueue(self.pinned.as_ptr().addr());
                stream.synchronize().unwrap_or_else(fail);
                self.pinned.as_ptr().copy_to(actual.as_mut_ptr(), bytes);
            } else {
                self.device.upload(0, start, stream).unwrap_or_else(fail);
                enqueue(self.device.address());
                self.device.download(0, &mut actual, stream).unwrap_or_else(fail);
            }
        }
        group.failure().into_iter().for_each(fail);
        if let Some(at) = first_difference(&expected, &actual, dtype) {
            let [wanted, got] = [&expected, &actual].map(|all| &all[at..bytes.min(at + 16)]);
            panic!(
                "{what:?} on rank {} of {}: byte {at} of {bytes} starts {got:02x?}, not {wanted:02x?}",
                group.rank(),
                group.size()
            );
        }
    }
}

/// A prime, so that no two blocks or slices hold the same bytes.
const NOISE_PERIOD: usize = 262_147;

/// The payload of a NaN is not promised.
fn first_difference(expected: &[u8], actual: &[u8], dtype: DataType) -> Option<usize> {
    const STRETCH: usize = 128;
    let size = dtype.size();
    let greatest_number: u64 = match dtype {
        DataType::F8E4M3 => 0x7e,
        DataType::F8E5M2 => 0x7c,
        DataType::F16 => 0x7c00,
        DataType::Bf16 => 0x7f80,
        DataType::F32 => 0x7f80_0000,
        DataType::F64 => 0x7ff << 52,
        _ => u64::MAX,
    };
    let is_nan = |element: &[u8]| {
        let bits = element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        bits & !(1 << (8 * size - 1)) > greatest_number
    };
    let stretches = expected.chunks(STRETCH).zip(actual.chunks(STRETCH)).enumerate();
    stretches.filter(|(_, (wanted, got))| wanted != got).find_map(|(stretch, (wanted, got))| {
        let differs =
            |(wanted, got): (&[u8], &[u8])| wanted != got && !(is_nan(wanted) && is_nan(got));
        wanted
            .chunks(size)
            .zip(got.chunks(size))
            .position(differs)
            .map(|index| stretch * STRETCH + index * size)
    })
}

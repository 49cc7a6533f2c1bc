//! Every collective, type and operator against a plain reference, at 1 to 9 ranks.

mod common;

use common::{checked_sum, threads};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use ringfence::raw::{Blocks, CallKind, Premultiply, Request, Span};
use ringfence::{Communicator, DataType, Factor, ReduceOp, SharedBuffer};
use ringfence_proto::digest;
use ringfence_reduce::{Isa, Reducer};

#[derive(Clone, Debug)]
struct Case {
    kind: CallKind,
    dtype: DataType,
    op: ReduceOp,
    count: usize,
    root: usize,
    premultiplied: bool,
    uneven: bool,
    /// Decides the data, and each rank's own alignment, placement and manner of calling.
    seed: u64,
}

fn cases(ranks: usize) -> impl Strategy<Value = Case> {
    let kinds = select(CallKind::ALL[..=CallKind::AllToAllV as usize].to_vec());
    let counts = prop_oneof![6 => 0..12usize, 6 => 12..700usize, 2 => 4090..4100usize, 1 => 16_380..24_000usize];
    let choices = (
        kinds,
        select(DataType::ALL),
        select(ReduceOp::ALL),
        counts,
        0..ranks,
        any::<(bool, bool, u64)>(),
    );
    choices.prop_map(|(kind, dtype, op, count, root, (premultiplied, uneven, seed))| {
        let op = if op.supports(dtype) { op } else { ReduceOp::Sum };
        let premultiplied =
            premultiplied && kind.reduces() && op == ReduceOp::Sum && dtype != DataType::Bool;
        let uneven = kind == CallKind::AllToAllV
            || uneven && matches!(kind, CallKind::AllGather | CallKind::ReduceScatter);
        Case { kind, dtype, op, count, root, premultiplied, uneven, seed }
    })
}

impl Case {
    fn random(&self, salt: [usize; 3]) -> usize {
        (digest(salt.map(|part| part as u64).into_iter().chain([self.seed])) >> 1) as usize
    }

    /// The block that `from` contributes to `to`.
    fn block(&self, from: usize, to: usize) -> Vec<u8> {
        let (to, owner) = match self.kind {
            CallKind::AllToAll | CallKind::AllToAllV => (to, from * 16 + to),
            CallKind::ReduceScatter | CallKind::Scatter => (to, to),
            _ => (0, from),
        };
        let count = if self.uneven {
            self.count * (self.random([owner, 0, 0]) % 4) / 3
        } else {
            self.count
        };
        let mask = match self.dtype {
            DataType::Bool => 1,
            // Keeps floats finite and small, since NaNs need not agree in their bits.
            dtype if dtype.is_float() => 0xbf,
            _ => 0xff,
        };
        let start = self.random([from, to, 1]);
        (0..count * self.dtype.size())
            .map(|at| (start.wrapping_mul(2 * at + 1) >> 29) as u8 & mask)
            .collect()
    }

    fn factor(&self, rank: usize) -> Option<Factor> {
        self.premultiplied.then_some(Factor::Integer(rank as i64 % 3 - 1))
    }

    /// The arithmetic is the portable kernel's, which `ringfence-reduce` holds to its own reference.
    fn reduction(&self, to: usize, ranks: usize) -> Vec<u8> {
        let mut blocks: Vec<_> = (0..ranks).map(|from| self.block(from, to)).collect();
        let mut result = blocks[0].clone();
        let reducer = Reducer::with_isa(Isa::available()[0], self.dtype, self.op).unwrap();
        // SAFETY: all the blocks are as long as the result.
        unsafe {
            for (factor, block) in (0..).map_while(|rank| self.factor(rank)).zip(&mut blocks) {
                let at = block.as_mut_ptr();
                ringfence_reduce::scale(self.dtype, at, at, result.len(), factor);
            }
            let sources: Vec<_> = blocks.iter().map(|block| block.as_ptr()).collect();
            reducer.fold(&sources, &[result.as_mut_ptr()], result.len(), ranks as u32);
        }
        result
    }

    fn expected(&self, rank: usize, ranks: usize) -> Vec<Vec<u8>> {
        match self.kind {
            kind if kind.reduces() => vec![self.reduction(rank, ranks)],
            CallKind::Broadcast | CallKind::Scatter => vec![self.block(self.root, rank)],
            _ => (0..ranks).map(|from| self.block(from, rank)).collect(),
        }
    }

    fn run(&self, world: &Communicator) {
        const GUARD: u8 = 0x5a;
        let (rank, ranks, size) = (world.rank(), world.size(), self.dtype.size());
        let flip = |question| self.random([rank, question, 2]) % 2 == 0;
        let mut request = Request::new(self.kind, self.dtype, Blocks::None, Blocks::None);
        (request.op, request.peer, request.premultiply) =
            (self.op, Some(self.root), self.factor(rank).map(Premultiply::Value));
        let (input_blocked, output_blocked) = request.blocked_sides();
        let inputs: Vec<_> =
            (0..if input_blocked { ranks } else { 1 }).map(|to| self.block(rank, to)).collect();
        let outputs = self.expected(rank, ranks);

        // Both buffers lie in one piece of memory, all of which is compared afterwards.
        let length = |blocks: &[Vec<u8>]| blocks.iter().map(Vec::len).sum::<usize>();
        let start = self.random([rank, 0, 3]) % 67;
        let (input_at, output_at) =
            match (flip(0) && self.kind != CallKind::AllToAllV, input_blocked, output_blocked) {
                (false, ..) => (start, start + length(&inputs) + 3),
                (true, true, false) => (start, start + length(&inputs[..rank])),
                (true, false, true) => (start + length(&outputs[..rank]), start),
                (true, ..) => (start, start),
            };
        let mut memory = vec![GUARD; start + length(&inputs) + length(&outputs) + 70];
        memory[input_at..][..length(&inputs)].copy_from_slice(&inputs.concat());
        let mut wanted = memory.clone();
        if request.has_output(rank) {
            wanted[output_at..][..length(&outputs)].copy_from_slice(&outputs.concat());
        }

        let base = memory.as_mut_ptr();
        let describe = |at: usize, blocks: &[Vec<u8>], blocked: bool| {
            let span = |index: usize| {
                Span::new(
                    base.wrapping_add(at + length(&blocks[..index])),
                    blocks[index].len() / size,
                )
            };
            match blocked && (self.uneven || flip(1)) {
                true => Blocks::Listed((0..ranks).map(span).collect()),
                false => Blocks::Whole(Span { count: length(blocks) / size, ..span(0) }),
            }
        };
        request.input = describe(input_at, &inputs, input_blocked);
        request.output = describe(output_at, &outputs, output_blocked);
        // SAFETY: every span lies within `memory`, which is not touched until the call has ended.
        let outcome = unsafe {
            if flip(2) {
                world.call(&request)
            } else {
                world.start(request).and_then(|work| work.wait(None))
            }
        };
        outcome.unwrap();
        assert!(memory == wanted, "rank {rank} of {ranks}: {self:?}");
    }
}

#[test]
fn every_collective_matches_a_plain_reference() {
    let mut runner =
        TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() });
    for ranks in 1..=9 {
        let strategy = cases(ranks);
        let cases: Vec<_> = (0..3000 / (ranks * ranks + 4))
            .map(|_| strategy.new_tree(&mut runner).unwrap().current())
            .collect();
        threads(ranks, |world| cases.iter().for_each(|case| case.run(&world)));
    }
}

#[test]
fn every_reduction_runs_on_every_type() {
    threads(3, |world| {
        for kind in [CallKind::AllReduce, CallKind::Reduce, CallKind::ReduceScatter] {
            for (seed, &dtype) in (0..).zip(DataType::ALL) {
                for &op in ReduceOp::ALL.iter().filter(|op| op.supports(dtype)) {
                    Case {
                        kind,
                        dtype,
                        op,
                        count: 131,
                        root: 1,
                        premultiplied: false,
                        uneven: false,
                        seed,
                    }
                    .run(&world);
                }
            }
        }
    });
}

#[test]
fn an_element_has_the_same_bits_in_a_message_of_any_size() {
    let results = threads(5, |world| {
        let value = |at: u64| (digest([world.rank() as u64, at]) as i32) as f32 / 3e7;
        let whole: Vec<_> = (0..150_001).map(value).collect();
        [150_001, 4096, 257, 3].map(|count| {
            let mut data = whole[..count].to_vec();
            world.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            data
        })
    });
    for sums in results.iter().flatten() {
        assert!(*sums == results[0][0][..sums.len()]);
    }
}

#[test]
fn the_typed_calls_move_what_they_say() {
    threads(2, |world| {
        let rank = world.rank() as i32;
        let (own, mut pair, mut one) = ([10 * rank, 10 * rank + 1], [0; 2], [0]);
        world.all_reduce_into(&own, &mut pair, ReduceOp::Max).unwrap();
        assert_eq!(pair, [10, 11]);
        world.all_to_all(&own, &mut pair).unwrap();
        assert_eq!(pair, [rank, 10 + rank]);
        world.reduce_scatter(&own, &mut one, ReduceOp::Sum).unwrap();
        assert_eq!(one, [10 + 2 * rank]);
        world.all_gather(&one, &mut pair).unwrap();
        assert_eq!(pair, [10, 12]);
        world.scatter(if rank == 1 { &own } else { &[] }, &mut one, 1).unwrap();
        assert_eq!(one, [10 + rank]);
        world.gather(&one, &mut pair, 0).unwrap();
        world.broadcast(&mut pair, 0).unwrap();
        assert_eq!(pair, [10, 11]);
        world.reduce(&mut pair, ReduceOp::Sum, 1).unwrap();
        assert_eq!(pair, [10 + 10 * rank, 11 + 11 * rank]);
        world
            .all_to_all_v(
                &[&own, &[]],
                &mut [&mut pair[..2 - 2 * rank as usize], &mut [0; 2][..2 - 2 * rank as usize]],
            )
            .unwrap();
        assert_eq!(pair, if rank == 0 { [0, 1] } else { [20, 22] });
        world.barrier().unwrap();
    });
}

#[test]
fn a_message_longer_than_two_gibibytes_is_summed_to_its_end() {
    const BYTES: usize = (1 << 31) + 4099;
    let marks = || (0..BYTES).step_by(1 << 20).chain([BYTES - 1]);
    threads(2, |world| {
        let mut data = vec![0u8; BYTES];
        marks().for_each(|at| data[at] = (at >> 20) as u8 / 2 + world.rank() as u8);
        world.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(marks().all(|at| data[at] == (at >> 20) as u8 | 1));
    });
}

#[test]
fn shared_buffers_are_summed_where_they_lie_across_processes() {
    let outputs = common::processes(3, common::plain, |child| {
        let world = child.join();
        // More buffers than a rank keeps mapped, each freed before the next is made.
        for round in 0..70 {
            let mut buffer = SharedBuffer::<u32>::zeroed(20_000).unwrap();
            buffer.fill(round + child.rank as u32);
            let span = Blocks::Whole(Span::new(buffer[5..].as_ptr(), 19_995));
            assert_eq!(
                world.algorithm(&Request::new(
                    CallKind::AllReduce,
                    DataType::U32,
                    span.clone(),
                    span
                )),
                "direct"
            );
            world.all_reduce(&mut buffer[5..], ReduceOp::Sum).unwrap();
            assert!(
                buffer[4] == round + child.rank as u32
                    && buffer[5..].iter().all(|&sum| sum == 3 * round + 3)
            );
        }
        checked_sum(&world, 50_000).unwrap();
    });
    common::assert_passed(&outputs, &[]);
}

#[test]
fn a_shared_buffer_larger_than_the_machine_is_refused() {
    let error = SharedBuffer::<f64>::zeroed(usize::MAX / 2).unwrap_err();
    assert!(error.to_string().starts_with("cannot allocate a shared buffer"), "{error}");
}

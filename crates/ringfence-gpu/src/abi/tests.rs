//! Has the C++ compiler hold `kernels/abi.cuh` to the Rust side.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::*;
use crate::kernels::PTX;

/// Each structure's size, and each field's offset and size. A field's C++ name follows `as` where
/// it differs. The pattern stops compiling when a field is missing from the list.
macro_rules! layouts {
    ($($type:ident { $($field:ident $(as $theirs:literal)?),* })*) => {{
        let mut facts = Vec::new();
        $(
            let name = stringify!($type);
            let _ = |$type { $($field: _),* }: $type| ();
            facts.push((format!("sizeof({name})"), size_of::<$type>()));
            $(
                let field = [$($theirs,)? stringify!($field)][0];
                facts.push((format!("offsetof({name}, {field})"), offset_of!($type, $field)));
                let bytes = size_of_field(|whole: &$type| &whole.$field);
                facts.push((format!("sizeof({name}::{field})"), bytes));
            )*
        )*
        facts
    }};
}

fn size_of_field<W, F>(_: fn(&W) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! constants {
    ($($ours:expr $(=> $theirs:literal)?),*) => {
        [$(([$($theirs,)? stringify!($ours)][0].to_owned(), $ours as usize)),*]
    };
}

macro_rules! variants {
    ($type:ident: $($name:ident),*) => {{
        let _ = |value: $type| match value { $($type::$name)|* => () };
        [$((stringify!($name).to_uppercase(), $type::$name as usize)),*]
    }};
}

#[test]
fn every_offset_and_constant_is_that_of_the_kernels() {
    let mut facts = layouts! {
        Arithmetic { family, variant, tuned, stepwise, op, divisor, factor, factor_address }
        Stall { milliseconds, number as "during.number", call as "during.call" }
        Report { stalls, mismatch, number, rows as "words" }
        HostLink { local, report, abort }
        Ranks { host, rank, ranks, system, counted, arenas }
        Side { input, input_bytes, output, output_bytes }
        Peer { side, offered_input, offered_output, offered_bytes }
        OperandMask { sources, destinations, pulls, shares, share, unused }
        Program { words, waves, widest_tile, chunks_per_block, slice_chunk_bytes, slices, chunk_bytes }
        Collective {
            start, call, one_shot_tile, offered, varied, inboxes, lines, work, stripe, fold_bytes,
            arithmetic, mask, program, direct_program, fallback, group, peers
        }
        Finite {
            host, address, bytes, element_bytes, first_element, mask, lowest, signs, is_input, number, call
        }
        Norm { sums, residual, weight, rows, length, epsilon, family, unused }
        Quantized { finished, count, sources, exact, keeps_errors, family, operands }
        Step { bytes, first, sources, destinations, extra }
        Solo {
            host, ready, gates, ticket, steps, unused, longest, work, stripe, arithmetic, program,
            batch, operands, sides, strides
        }
        Message { address, bytes, offer, kind, accepted_types }
        ProxyFlags { posted, gate }
        Connection { peer, sends, first, messages, queue, proxy_slots }
        HandoffStep { from, to, bytes }
        Handoff { finished, count, steps }
        Exchange {
            channels, slot_bytes, send_part, unused, links, fifos, proxy_flags, proxy_slot_bytes, group,
            connections, messages
        }
    };
    facts.extend(constants![
        MAX_RANKS, MAX_BLOCKS, MAX_CHANNELS, CONNECTIONS, BATCH_STEPS, BATCH_OPERANDS, FIFO_SLOTS,
        CHANNEL_BYTES, ONE_SHOT_TURNS, VECTOR_BYTES => "sizeof(Vector)", ROW_BYTES => "ROW",
        INBOX_BYTES => "sizeof(Inbox)", LINK_BYTES => "sizeof(Link)", LOCAL_BYTES => "offsetof(Local, finished)",
        LINES_BYTES => "4 * ONE_SHOT_TURNS * MAX_THREADS * sizeof(Line)",
        HANDOFF_STEPS, ringfence_core::PARTIAL_SUMS => "PARTIAL_SUMS",
        ringfence_core::QUANTIZED_GROUP => "QUANTIZED_GROUP",
        Report::CALLS => "CALLS", Report::LENGTHS => "LENGTHS", Report::REPLAYS => "REPLAYS",
        Report::NOT_FINITE => "NOT_FINITE"
    ]);
    facts.extend(
        variants!(Family: Int8, Int16, Int32, Int64, Float8, Float16, Bfloat16, Float32, Float64),
    );
    facts.extend(variants!(Operator: Sum, Product, Min, Max, And, Or, Xor));
    facts.extend(variants!(SendPart: Whole, Start, End));
    facts.extend(variants!(Extra: Plain, Divide, Scale));

    let mut source = ["#include <cstddef>\n", include_str!("../../kernels/abi.cuh")].concat();
    source
        .extend(facts.iter().map(|(theirs, ours)| format!("static_assert({theirs} == {ours});\n")));
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-w", "-xc++", "-"]).stdin(Stdio::piped());
    let mut compiler = compiler.spawn().expect("this test needs a C++ compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "abi.cuh and abi.rs differ");
}

#[test]
fn the_committed_kernels_take_arguments_of_our_sizes() {
    let sizes = [
        ("collective", size_of::<Collective>()),
        ("find_not_finite", size_of::<Finite>()),
        ("normalize_rows", size_of::<Norm>()),
        ("move_quantized", size_of::<Quantized>()),
        ("solo", size_of::<Solo>()),
        ("exchange", size_of::<Exchange>()),
        ("handoff", size_of::<Handoff>()),
    ];
    for (kernel, bytes) in sizes {
        assert!(PTX.contains(&format!("{kernel}_param_0[{bytes}]")), "{kernel}: {bytes}");
    }
}

//! Random programs compile to schedules that verify and run correctly.

mod machine;
mod programs;

use fastrand::Rng;
use ringfence_lang::compile;
use ringfence_plan::Source;
use ringfence_plan::diagnostic::Severity;
use ringfence_plan::msccl::{self, Algo, Dependency, Kind, Verdict};

use crate::machine::{Machine, token};
use crate::programs::{Author, output};

/// `PROGRAMS=100000` makes a longer search.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PROGRAMS").map_or(300, |count| count.parse().unwrap())
}

/// The schedule as a runtime would read it.
fn compiled(author: &Author, seed: u64) -> Algo {
    let algo = compile(&author.program, &author.options).schedule;
    let xml = algo.unwrap_or_else(|fault| panic!("seed {seed}: {fault:?}")).to_string();
    let report = msccl::check(&Source::new("random.xml", xml));
    assert!(report.verdict >= Verdict::Unchecked, "seed {seed}: {:?}", report.plans);
    let (algo, _) = report.schedule.unwrap();
    for finding in author.options.runtime.into_iter().flat_map(|runtime| runtime.review(&algo)) {
        assert_eq!(finding.severity, Severity::Note, "seed {seed}: {finding:?}");
    }
    algo
}

fn run<'a>(algo: &'a Algo, rng: &mut Rng, seed: u64) -> Machine<'a> {
    Machine::run(algo, algo.protocol.slots() as usize, rng).unwrap_or_else(|| panic!("seed {seed}"))
}

#[test]
fn random_collectives_compile_and_run_correctly() {
    for seed in seeds() {
        let mut rng = Rng::with_seed(seed);
        let algo = compiled(&Author::standard(&mut rng), seed);
        assert!(run(&algo, &mut rng, seed).is_right(), "seed {seed}");
    }
}

#[test]
fn random_custom_programs_keep_their_meaning_in_every_instance() {
    for seed in seeds() {
        let mut rng = Rng::with_seed(seed);
        let author = Author::custom(&mut rng);
        let algo = compiled(&author, seed);
        let machine = run(&algo, &mut Rng::with_seed(seed), seed);
        let (length, instances) = (author.lengths[0] as u32, author.options.instances);
        for rank in 0..author.ranks {
            for part in 0..length * instances {
                let (chunk, instance) = (part / instances, part % instances);
                let place = |chunk| match author.options.interleaved {
                    true => chunk * instances + instance,
                    false => instance * length + chunk,
                };
                let contents = author.program.contents(output(rank, chunk as i32)).unwrap();
                let tokens = contents.iter().map(|input| token(input.rank, place(input.chunk)));
                let expected = tokens.reduce(u64::wrapping_add);
                assert_eq!(machine.output(rank as u32, place(chunk)), expected, "seed {seed}");
            }
        }
    }
}

fn mutate(algo: &mut Algo, rng: &mut Rng) {
    let index = rng.usize(..algo.steps.len());
    let neighbour = (index + 1).min(algo.block_of(index).steps.end - 1);
    let step = &mut algo.steps[index];
    match rng.u32(..7) {
        0 => step.dependency = None,
        1 => step.dependency = Some(Dependency { block: rng.u32(..3), step: rng.u32(..3) }),
        2 => step.reports = !step.reports,
        3 => step.source.offset += rng.choice([-1, 1]).unwrap(),
        4 => step.destination.offset += rng.choice([-1, 1]).unwrap(),
        5 => step.kind = rng.choice(Kind::NAMES).unwrap().1,
        _ => algo.steps.swap(index, neighbour),
    }
}

#[test]
fn a_mutated_schedule_is_refused_or_still_right_under_many_interleavings() {
    let (mut refused, mut survived) = (0, 0);
    for seed in seeds() {
        let mut rng = Rng::with_seed(seed);
        let mut algo = compiled(&Author::standard(&mut rng), seed);
        (0..rng.u32(1..=2)).for_each(|_| mutate(&mut algo, &mut rng));
        if msccl::check(&Source::new("mutant.xml", algo.to_string())).verdict != Verdict::Ok {
            refused += 1;
            continue;
        }
        survived += 1;
        for _ in 0..10 {
            let machine = Machine::run(&algo, usize::MAX, &mut rng);
            assert!(machine.is_some_and(|machine| machine.is_right()), "seed {seed}");
        }
    }
    assert!(refused > 50 && survived > 50, "{refused} refused, {survived} survived");
}

//! The GPU side, with ranks as real processes.
//!
//! They run on a stand-in driver, which executes the kernels' source on the CPU, unless
//! `TEST_ON_GPU` is set. `scripts/test-gpu` sets it, and runs the tests named `side_by_side`
//! under MPS and the others without.

mod case;
#[allow(dead_code, reason = "the network's tests use the rest")]
#[path = "../net/cluster.rs"]
mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod faults;
mod finite;
mod job;
mod links;
mod memory;
mod norm;
mod on_stream;
mod placement;
mod quantized;
#[path = "../../../ringfence-gpu/stand-in/mod.rs"]
mod stand_in;
mod suites;
#[allow(dead_code, reason = "the CPU's tests use the rest")]
#[path = "../common/variants.rs"]
mod variants;

/// Runs each suite on each path.
macro_rules! paths {
    ($($module:ident: $setting:literal),*) => {$(
        mod $module {
            use crate::{job::Job, suites};

            #[test]
            fn every_collective_matches_the_host() {
                Job::new(5).forcing($setting).run(suites::collectives);
            }

            #[test]
            fn long_calls_and_messages_match_the_host() {
                Job::new(3).forcing($setting).run(suites::long_calls);
            }

            #[test]
            fn graphs_replay_and_streams_keep_order() {
                Job::new(3).forcing($setting).run(suites::graphs_and_streams);
            }
        }
    )*};
}

/// Runs the suites on hosts of uneven size, whose ranks are not neighbours in number.
macro_rules! hosts {
    ($job:expr) => {
        mod two_hosts {
            use crate::{job::Job, suites};

            const JOB: fn(&'static [usize]) -> Job = $job;

            #[test]
            fn every_collective_matches_the_host() {
                JOB(&[0, 1, 0, 1, 0]).run(suites::collectives);
            }

            #[test]
            fn long_calls_and_messages_match_the_host() {
                JOB(&[0, 1, 1, 0]).run(suites::long_calls_across_hosts);
            }

            #[test]
            fn graphs_replay_and_streams_keep_order() {
                JOB(&[0, 0, 1]).run(suites::graphs_and_streams);
            }
        }
    };
}

mod taking_turns {
    use crate::{job::Job, suites};

    paths!(gated: "gated", staged: "gated,staged", general: "gated,general");
    hosts!(Job::on_hosts);

    #[test]
    fn long_messages_arrive_however_their_ends_are_grouped() {
        Job::new(3).forcing("gated").run(suites::grouped_messages);
    }

    #[test]
    fn every_type_and_operator_gives_the_bits_of_the_host() {
        Job::new(3).forcing("gated").run(suites::arithmetic);
    }

    #[test]
    fn schedules_give_the_bits_of_the_host() {
        Job::new(suites::most_ranks_of_schedules()).forcing("gated").run(suites::schedules);
    }

    #[test]
    fn ranks_that_choose_different_schedules_fall_back() {
        Job::new(4).forcing("gated").run(suites::fallback);
    }
}

mod side_by_side {
    use crate::{job::Job, suites};

    paths!(spin: "spin", staged: "spin,staged", general: "spin,general", peer: "peer", host: "host");
    // On the stand-in, each rank has a GPU of its own.
    hosts!(|hosts| Job::on_hosts(hosts).with(None, "STAND_IN_GPUS", "8"));

    #[test]
    fn every_type_and_operator_gives_the_bits_of_the_host() {
        Job::new(5).forcing("spin").run(suites::arithmetic);
    }

    #[test]
    fn schedules_give_the_bits_of_the_host() {
        Job::new(suites::most_ranks_of_schedules()).forcing("spin").run(suites::schedules);
    }

    #[test]
    fn ranks_that_choose_different_schedules_fall_back() {
        Job::new(4).forcing("spin").run(suites::fallback);
    }
}

mod over_the_network {
    use crate::{job::Job, suites};

    fn job(ranks: usize) -> Job {
        Job::new(ranks).with(None, "RINGFENCE_TRANSPORT", "tcp")
    }

    #[test]
    fn every_collective_matches_the_host() {
        job(5).run(suites::collectives);
    }

    #[test]
    fn long_calls_and_messages_match_the_host() {
        job(3).run(suites::long_calls);
    }

    #[test]
    fn schedules_give_the_bits_of_the_host() {
        job(4).run(suites::long_schedule);
    }

    #[test]
    fn ranks_that_choose_different_schedules_fall_back() {
        Job::on_hosts(&[0, 0, 1, 1]).run(suites::fallback);
    }
}

mod threads {
    use crate::{job::Job, suites};

    #[test]
    fn every_collective_matches_the_host() {
        Job::new(3).in_one_process().run(suites::collectives);
    }

    #[test]
    fn long_calls_and_messages_match_the_host() {
        Job::new(2).in_one_process().run(suites::long_calls);
    }
}

use super::{Finding, Job, Rule, Signs, Weight};
use crate::explain::exits::Ending;
use crate::explain::symptoms::TIMEOUT;

pub static RULE: Rule = Rule {
    id: "groups-not-destroyed",
    reason: "Process groups were still alive at exit, and outlived CUDA or their store. The job's work was done.",
    fix: "Call `torch.distributed.destroy_process_group()` on every rank before it exits, and drop any other \
          references to groups first.",
    signs: &[&TOO_LATE, &DESTRUCTOR, &AT_EXIT, &LEFT_ALIVE, &THREAD_LEFT],
    judge,
};

static TOO_LATE: Signs =
    Signs::proof(&["driver shutting down", "cudaErrorCudartUnloading", "CUDA_ERROR_DEINITIALIZED"]);

static DESTRUCTOR: Signs =
    Signs::fact(&["~ProcessGroup", "::~CommPG", "::~CommUCC", "::~NCCLComm"]);
static AT_EXIT: Signs = Signs::fact(&[
    "Py_Finalize",
    "__run_exit_handlers",
    "__cxa_finalize",
    " exit()",
    "(exit+0x",
    " in exit ",
    ": exit + 0x",
]);

/// Harmless alone.
static LEFT_ALIVE: Signs = Signs::fact(&[
    "destroy_process_group() was not called",
    "process group has NOT been destroyed",
]);
static THREAD_LEFT: Signs = Signs::fact(&["terminate called without an active exception"]);

fn judge(job: &Job<'_>) -> Option<Finding> {
    let mut lines = job.standing(&TOO_LATE);
    for (fault, context) in [(&DESTRUCTOR, &AT_EXIT), (&THREAD_LEFT, &LEFT_ALIVE)] {
        if job.failed() && job.saw(context) {
            lines.extend(job.seen(fault));
        }
    }
    // Ranks also exit with live groups when a failure elsewhere ends the job.
    let was_cut_short =
        job.saw(&TIMEOUT) || job.exits.iter().any(|exit| exit.ending == Ending::Killed);
    job.finding(if was_cut_short { Weight::Doubtful } else { Weight::Death }, &lines)
        .filter(|_| !job.saw(&TIMEOUT))
        .map(|finding| Finding { first: None, ..finding })
}

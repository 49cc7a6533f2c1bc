//! What torchrun, mpirun and srun tell a process about its job.

use crate::environment::{parse, text};
use crate::{Error, ErrorKind, Result};

struct Convention {
    rank: &'static str,
    size: &'static str,
    /// Variables that all ranks of a job share, and that tell it from other jobs on the host.
    identity: &'static [&'static str],
}

/// Innermost first: torchrun may run under srun, and mpirun inside an allocation.
const CONVENTIONS: &[Convention] = &[
    Convention {
        rank: "RANK",
        size: "WORLD_SIZE",
        identity: &[
            "MASTER_ADDR",
            "MASTER_PORT",
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_RESTART_COUNT",
        ],
    },
    Convention {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Convention {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        identity: &["PMI_JOBID", "PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Convention {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

pub(crate) struct Job {
    pub rank: usize,
    pub size: usize,
    /// The same on every rank of the job.
    pub identity: String,
}

/// `None` where no launcher started this process.
pub(crate) fn job() -> Result<Option<Job>> {
    let number = |name| parse(name, "a whole number", |value| value.parse::<usize>().ok());
    for convention in
        CONVENTIONS.iter().filter(|known| text(known.rank).is_some() && text(known.size).is_some())
    {
        let (Some(rank), Some(size)) = (number(convention.rank)?, number(convention.size)?) else {
            continue;
        };
        if rank >= size {
            let message =
                format!("{} is {rank}, but {} is only {size}", convention.rank, convention.size);
            return Err(Error::new(ErrorKind::Configuration, [], message));
        }
        let names = convention.identity.iter().chain(&["RINGFENCE_ADDR"]);
        let mut identity: Vec<_> =
            names.filter_map(|name| Some(format!("{name}={}", text(name)?))).collect();
        if identity.is_empty() {
            // MPICH names no job, but one proxy starts all the ranks of a host.
            identity.push(format!("parent={}", std::os::unix::process::parent_id()));
        }
        return Ok(Some(Job { rank, size, identity: identity.join(" ") }));
    }
    Ok(None)
}

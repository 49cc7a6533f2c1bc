//! What torchrun, mpirun and srun tell a process about its job.

use ringfence_net::Venue;

use crate::environment::{parse, text};
use crate::{Error, ErrorKind, Result};

struct Convention {
    rank: &'static str,
    size: &'static str,
    /// How many of the ranks are on this host.
    local_size: Option<&'static str>,
    /// Variables that all ranks of a job share, and that tell it from other jobs.
    identity: &'static [&'static str],
}

/// Innermost first: torchrun may run under srun, and mpirun inside an allocation.
const CONVENTIONS: &[Convention] = &[
    Convention {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: Some("LOCAL_WORLD_SIZE"),
        identity: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    },
    Convention {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Convention {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: Some("MPI_LOCALNRANKS"),
        identity: &["PMI_JOBID", "PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Convention {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: None,
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

pub(crate) struct Job {
    pub rank: usize,
    pub size: usize,
    /// The same on every rank of the job. Hosts may know rank 0's by different names, and count
    /// restarts differently, so neither is part of it.
    pub identity: String,
    pub venue: Venue,
}

fn number(name: &str) -> Result<Option<usize>> {
    parse(name, "a whole number", |value| value.parse().ok())
}

/// `None` where no launcher started this process.
pub(crate) fn job() -> Result<Option<Job>> {
    let is_set = |known: &&Convention| text(known.rank).is_some() && text(known.size).is_some();
    let Some(convention) = CONVENTIONS.iter().find(is_set) else { return Ok(None) };
    let (rank, size) = (number(convention.rank)?, number(convention.size)?);
    let (rank, size) = rank.zip(size).unwrap_or_default();
    let refuse = |message| Err(Error::new(ErrorKind::Configuration, [], message));
    if rank >= size {
        return refuse(format!(
            "{} is {rank}, but {} is only {size}",
            convention.rank, convention.size
        ));
    }

    let local_ranks = convention.local_size.map(number).transpose()?.flatten();
    let is_spread = match local_ranks {
        Some(local_ranks) => Some(local_ranks < size),
        None => number("SLURM_STEP_NUM_NODES")?.map(|hosts| hosts > 1),
    };
    let address = address(convention)?;
    let mut identity: Vec<_> = convention
        .identity
        .iter()
        .filter_map(|name| Some(format!("{name}={}", text(name)?)))
        .collect();
    identity.extend(address.as_ref().map(|(_, port)| format!("port={port}")));
    if identity.is_empty() {
        // MPICH names no job, but one proxy starts all the ranks of a host.
        identity.push(format!("parent={}", std::os::unix::process::parent_id()));
    }
    let venue = match (is_spread, address) {
        (Some(false), _) | (None, None) => Venue::ThisHost,
        (_, Some((host, port))) => Venue::RankZero { host, port, local_ranks },
        (Some(true), None) => {
            return refuse(format!(
                "rank {rank}'s job has several hosts, so RINGFENCE_ADDR must give rank 0's host \
                 and a free port on it, such as node0:29501"
            ));
        }
    };
    Ok(Some(Job { rank, size, identity: identity.join(" "), venue }))
}

/// Rank 0's host, and the port to meet at.
fn address(convention: &Convention) -> Result<Option<(String, u16)>> {
    let expected = "a host and a port, such as node0:29501 or [fd00::1]:29501";
    let given = parse("RINGFENCE_ADDR", expected, host_and_port)?;
    if given.is_some() || !convention.identity.contains(&"MASTER_PORT") {
        return Ok(given);
    }
    // torchrun's own store holds MASTER_PORT.
    let beside = |value: &str| {
        value.parse::<u16>().ok().map(|port| port.checked_add(1).unwrap_or(u16::MAX - 1))
    };
    let port = parse("MASTER_PORT", "a port", beside)?;
    Ok(text("MASTER_ADDR").map(|host| host.trim_matches(['[', ']']).to_owned()).zip(port))
}

fn host_and_port(text: &str) -> Option<(String, u16)> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None => Some(host).filter(|host| !host.contains([':', '/']))?,
    };
    port.parse()
        .ok()
        .filter(|&port| port != 0 && !host.is_empty())
        .map(|port| (host.to_owned(), port))
}

#[cfg(test)]
mod tests {
    use super::host_and_port;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        assert_eq!(host_and_port("node0:29501"), Some(("node0".into(), 29501)));
        assert_eq!(host_and_port("[fd00::1]:7"), Some(("fd00::1".into(), 7)));
        for bad in ["node0", ":7", "node0:0", "node0:65536", "fd00::1", "[fd00::1:7", "tcp://a:7"] {
            assert_eq!(host_and_port(bad), None, "{bad}");
        }
    }
}

use std::process::Command;
use std::time::Duration;

use ringfence::{Communicator, ErrorKind, UniqueId};

use crate::cluster::{Cluster, launched};
use crate::common::{assert_passed, checked_sum, options, processes};
use crate::failures::assert_blames;

/// Two hosts' ranks join by these variables alone.
fn under(variables: impl Fn(usize) -> String, cluster: &Cluster, body: impl FnOnce()) {
    let prepare = |rank, command: &mut Command| {
        command.args(variables(rank).split(' '));
        cluster.place(rank % 2, command);
    };
    assert_passed(&processes(4, prepare, |_| body()), &[]);
}

fn sums_twice() {
    for world in [launched(), launched()] {
        assert_eq!(world.size(), 4);
        checked_sum(&world, 1000).unwrap();
    }
}

#[test]
fn torchruns_variables_are_enough() {
    let Some(cluster) = Cluster::new(2) else { return };
    // Rank 0's own name for itself often leads to loopback.
    let name = |rank| if rank % 2 == 0 { "localhost" } else { "10.77.0.1" };
    under(
        |rank| {
            format!(
                "RANK={rank} WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_PORT=29500 MASTER_ADDR={}",
                name(rank)
            )
        },
        &cluster,
        sums_twice,
    );
}

#[test]
fn mpich_joins_over_ipv6() {
    let Some(cluster) = Cluster::new(2) else { return };
    for host in 0..2 {
        cluster.sh(
            host,
            &format!(
                "ip -4 address flush dev eth0; ip address add fd77::{}/64 dev eth0 nodad",
                host + 1
            ),
        );
    }
    under(
        |rank| {
            format!("PMI_RANK={rank} PMI_SIZE=4 MPI_LOCALNRANKS=2 RINGFENCE_ADDR=[fd77::1]:29501")
        },
        &cluster,
        sums_twice,
    );
}

const SLURM: &str = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0";

#[test]
fn slurm_joins_on_a_chosen_interface() {
    let Some(cluster) = Cluster::new(2) else { return };
    under(
        |rank| {
            format!(
                "{SLURM} SLURM_PROCID={rank} RINGFENCE_ADDR=10.77.0.1:29501 NCCL_SOCKET_IFNAME=^docker,lo"
            )
        },
        &cluster,
        sums_twice,
    );
}

fn refused_for(words: &[&str]) {
    let error = Communicator::from_env(options()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Configuration
            && words.iter().all(|word| error.to_string().contains(word)),
        "{error}"
    );
}

#[test]
fn several_hosts_without_an_address_are_told_what_to_set() {
    let Some(cluster) = Cluster::new(2) else { return };
    under(
        |rank| format!("{SLURM} SLURM_PROCID={rank}"),
        &cluster,
        || refused_for(&["RINGFENCE_ADDR must give"]),
    );
}

#[test]
fn an_interface_that_leads_nowhere_is_named_on_every_host() {
    let Some(cluster) = Cluster::new(2) else { return };
    let choice = |rank| if rank == 3 { "ib" } else { "eth" };
    let variables = |rank| {
        format!(
            "{SLURM} SLURM_PROCID={rank} RINGFENCE_ADDR=10.77.0.1:29501 RINGFENCE_IFNAME={}",
            choice(rank)
        )
    };
    under(variables, &cluster, || {
        refused_for(&["rank 3 (", "RINGFENCE_IFNAME=\"ib\"", "eth0, lo"])
    });
}

#[test]
fn ranks_must_agree_on_the_transport() {
    let Some(cluster) = Cluster::new(2) else { return };
    let choice = |rank| if rank == 3 { "tcp" } else { "auto" };
    let variables = |rank| {
        format!(
            "{SLURM} SLURM_PROCID={rank} RINGFENCE_ADDR=10.77.0.1:29501 RINGFENCE_TRANSPORT={}",
            choice(rank)
        )
    };
    under(variables, &cluster, || {
        refused_for(&["ranks differ in RINGFENCE_TRANSPORT", "rank 3 (", "has tcp"])
    });
}

#[test]
fn a_name_that_leads_to_loopback_on_another_host_fails_at_once() {
    let Some(cluster) = Cluster::new(1) else { return };
    let prepare = |_, command: &mut Command| {
        cluster.place(
            0,
            command.args(
                "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 RINGFENCE_ADDR=localhost:29501".split(' '),
            ),
        );
    };
    assert_passed(&processes(1, prepare, |_| refused_for(&["\"localhost\"", "leads away"])), &[]);
}

#[test]
fn bridges_and_addresses_that_swallow_packets_are_passed_over() {
    let Some(cluster) = Cluster::new(2) else { return };
    for host in 0..2 {
        // Both have the same bridge address. The one that is tried first reaches nothing.
        let bridge = |name, address| {
            format!("ip link add {name} up type bridge; ip address add {address}/24 dev {name}")
        };
        cluster.sh(host, &bridge("docker0", "10.78.0.1".to_owned()));
        cluster.sh(host, &bridge("ib0", format!("10.79.0.{}", host + 1)));
    }
    cluster.run(&[0, 1, 0], |world| checked_sum(&world, 1000).unwrap());
}

#[test]
fn an_id_from_elsewhere_still_serves_one_host() {
    let Some(cluster) = Cluster::new(2) else { return };
    let id = cluster.id_made_on(0);
    cluster.spread(&[1, 1], |rank| {
        std::thread::sleep(Duration::from_millis(50 * rank as u64));
        checked_sum(&Communicator::join(&id, rank, 2, options()).unwrap(), 10).unwrap();
    });
}

#[test]
fn a_rank_that_never_joins_is_named_on_every_host() {
    let Some(cluster) = Cluster::new(2) else { return };
    let id = cluster.id_made_on(0);
    cluster.spread(&[0, 0, 1, 1], |index| {
        let limit = Duration::from_secs(if index == 3 { 1 } else { 60 });
        let error =
            Communicator::join(&id, index + 1, 5, options().timeout(Some(limit))).unwrap_err();
        assert_blames(&error, ErrorKind::Timeout, &[0], &["rank 0 had not joined"]);
    });
}

/// The local addresses of this thread's host's TCP listeners, as the kernel writes them.
pub fn listeners() -> Vec<String> {
    let tables = ["tcp", "tcp6"].map(|name| {
        std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default()
    });
    let rows = tables
        .iter()
        .flat_map(|table| table.lines())
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == "0A").map(|row| row[1].to_owned()).collect()
}

#[test]
fn a_running_one_host_job_listens_on_no_outside_interface() {
    let Some(cluster) = Cluster::new(1) else { return };
    let prepare = |rank, command: &mut Command| {
        cluster.place(0, command.env("RINGFENCE_TRANSPORT", ["auto", "tcp"][rank]))
    };
    // The two jobs would see each other's listeners while joining, so each takes its turn.
    let outputs = processes(2, prepare, |child| {
        let turn = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
        turn.lock().unwrap();
        let id = UniqueId::new().unwrap();
        let join = |rank| Communicator::join(&id, rank, 2, options()).unwrap();
        std::thread::scope(|scope| {
            let first = scope.spawn(|| join(0));
            while !listeners().iter().any(|address| address.starts_with("00000000")) {
                std::thread::sleep(Duration::from_millis(5));
            }
            let _ranks = (join(1), first.join().unwrap());
            let open = listeners();
            assert!(
                open.iter().all(|address| address.starts_with("0100007F:"))
                    && open.len() >= child.rank,
                "{open:?}"
            );
        });
    });
    assert_passed(&outputs, &[]);
}

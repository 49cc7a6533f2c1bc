//! Runs a test's body on several ranks, each a copy of this program.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use ringfence::{Communicator, Options, UniqueId};
use ringfence_gpu::{Device, DeviceBuffer, Stream};

use crate::cluster::Cluster;

const RANK: &str = "TEST_RANK";
const ID: &str = "TEST_ID";
const TIME_LIMIT: Duration = Duration::from_secs(120);

pub fn on_real_gpu() -> bool {
    env::var_os("TEST_ON_GPU").is_some()
}

/// The stand-in is slow, and so is a memory checker.
pub fn takes_all_cases() -> bool {
    on_real_gpu() && env::var_os("TEST_SAMPLED").is_none()
}

/// The project's root, or a copy of its schedules and of `../shared` beside prebuilt tests.
pub fn project() -> PathBuf {
    env::var_os("TEST_PROJECT")
        .map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), PathBuf::from)
}

pub struct Job {
    ranks: usize,
    in_one_process: bool,
    /// For one rank, or for all.
    variables: Vec<(Option<usize>, &'static str, &'static str)>,
    victim: Option<usize>,
    /// Each rank's, or none.
    hosts: &'static [usize],
}

impl Job {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, in_one_process: false, variables: Vec::new(), victim: None, hosts: &[] }
    }

    /// Each host is a network namespace. All see the same GPUs.
    pub fn on_hosts(hosts: &'static [usize]) -> Self {
        Self { hosts, ..Self::new(hosts.len()) }
    }

    pub fn forcing(self, setting: &'static str) -> Self {
        self.with(None, "RINGFENCE_GPU", setting)
    }

    pub fn with(mut self, rank: Option<usize>, name: &'static str, value: &'static str) -> Self {
        self.variables.push((rank, name, value));
        self
    }

    pub fn in_one_process(self) -> Self {
        Self { in_one_process: true, ..self }
    }

    /// This rank is expected to be killed.
    pub fn losing(self, rank: usize) -> Self {
        Self { victim: Some(rank), ..self }
    }

    /// A test may run only one job, since its ranks run the test again from the top.
    pub fn run(self, body: impl Fn(&Rank) + Sync) {
        let Ok(rank) = env::var(RANK) else { return self.start() };
        let id: Vec<_> =
            env::var(ID).unwrap().split(',').map(|byte| byte.parse().unwrap()).collect();
        let id = UniqueId::from_bytes(&id).unwrap();
        let play = |rank| body(&Rank::join(&id, rank, self.ranks));
        if self.in_one_process {
            thread::scope(|scope| {
                (0..self.ranks).for_each(|rank| drop(scope.spawn(move || play(rank))))
            });
        } else {
            play(rank.parse().unwrap());
        }
    }

    fn start(self) {
        let cluster = match self.hosts.iter().max().map(|last| Cluster::needing(&["ip"], last + 1))
        {
            Some(None) => return,
            cluster => cluster.flatten(),
        };
        let id = cluster.as_ref().map_or_else(|| UniqueId::new().unwrap(), |it| it.id_made_on(0));
        let id = id.to_bytes().map(|byte| byte.to_string()).join(",");
        let spawn = |rank: usize| {
            let (mut command, log) =
                (Command::new(env::current_exe().unwrap()), tempfile::tempfile().unwrap());
            command.args([
                thread::current().name().unwrap(),
                "--exact",
                "--nocapture",
                "--test-threads=2",
            ]);
            command
                .env(RANK, rank.to_string())
                .env(ID, &id)
                .env("RUST_BACKTRACE", "0")
                .env_remove("RINGFENCE_GPU");
            let variables =
                self.variables.iter().filter(|(only, ..)| only.is_none_or(|only| only == rank));
            command.envs(variables.map(|&(_, name, value)| (name, value)));
            cluster.iter().for_each(|cluster| cluster.place(self.hosts[rank], &mut command));
            if !on_real_gpu() {
                command.env("LD_LIBRARY_PATH", crate::stand_in::folder());
            }
            (
                command
                    .stdout(log.try_clone().unwrap())
                    .stderr(log.try_clone().unwrap())
                    .spawn()
                    .unwrap(),
                log,
            )
        };
        let children: Vec<_> =
            (0..if self.in_one_process { 1 } else { self.ranks }).map(spawn).collect();
        let (began, mut failed) = (Instant::now(), Vec::new());
        for (rank, (mut child, mut log)) in children.into_iter().enumerate() {
            while child.try_wait().unwrap().is_none() && began.elapsed() < TIME_LIMIT {
                thread::sleep(Duration::from_millis(10));
            }
            child.kill().unwrap();
            let (status, mut text) = (child.wait().unwrap(), String::new());
            log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
            if self.victim != Some(rank) && !(status.success() && text.contains("1 passed")) {
                failed.push(format!("rank {rank}: {status}\n{}", text.trim()));
            } else {
                text.lines()
                    .filter(|line| line.starts_with("note:"))
                    .for_each(|line| println!("{line}"));
            }
        }
        assert!(failed.is_empty(), "{}", failed.join("\n"));
    }
}

pub struct Rank {
    /// For the host's own calls.
    pub world: Communicator,
    pub device: Device,
    pub stream: Stream,
}

impl Rank {
    fn join(id: &UniqueId, rank: usize, ranks: usize) -> Self {
        let device = Device::open(rank % ringfence_gpu::device_count().unwrap()).unwrap();
        let world =
            Communicator::join(id, rank, ranks, Options::new().timeout(Some(TIME_LIMIT / 2)))
                .unwrap();
        Self { world, stream: Stream::new(&device).unwrap(), device }
    }

    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// A new communicator of the first `ranks` ranks, not yet bound to a GPU. Every rank calls.
    pub fn unbound(&self, ranks: usize, options: Options) -> Option<Communicator> {
        let mut id = UniqueId::new().unwrap().to_bytes();
        self.world.broadcast(&mut id, 0).unwrap();
        let options = options.default_timeout(Some(Duration::from_secs(15)));
        (self.rank() < ranks).then(|| {
            Communicator::join(&UniqueId::from_bytes(&id).unwrap(), self.rank(), ranks, options)
                .unwrap()
        })
    }

    pub fn first(&self, ranks: usize, options: Options) -> Option<Communicator> {
        self.unbound(ranks, options)
            .inspect(|group| group.init_cuda(self.device.ordinal()).unwrap())
    }

    pub fn everyone(&self) -> Communicator {
        self.first(self.world.size(), Options::new()).unwrap()
    }

    /// `count` copies of `value`.
    pub fn filled(&self, count: usize, value: u32) -> DeviceBuffer {
        let buffer = DeviceBuffer::new(&self.device, 4 * count).unwrap();
        buffer.upload(0, &value.to_ne_bytes().repeat(count), &self.stream).unwrap();
        buffer
    }

    /// Waits for the stream, and checks that the buffer holds only `value`.
    #[track_caller]
    pub fn expect(&self, buffer: &DeviceBuffer, value: u32) {
        let mut bytes = vec![0; buffer.bytes()];
        buffer.download(0, &mut bytes, &self.stream).unwrap();
        assert!(
            bytes == value.to_ne_bytes().repeat(bytes.len() / 4),
            "not all {value}: {:?}",
            &bytes[..4]
        );
    }
}

/// Enqueues an in-place sum of a buffer of `u32`.
pub fn sum(group: &Communicator, buffer: &DeviceBuffer, stream: &Stream) -> ringfence::Result<()> {
    let (data, calls) = (buffer.address() as *mut u32, group.on_stream(stream.handle() as _));
    // SAFETY: freeing a buffer waits for the stream.
    unsafe { calls.all_reduce(data, data, buffer.bytes() / 4, ringfence::ReduceOp::Sum) }
}

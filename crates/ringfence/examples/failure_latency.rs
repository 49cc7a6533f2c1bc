//! Measures how soon a survivor gets its error, after a mismatched call and after a death.
//!
//! ```sh
//! cargo run --release --example failure_latency
//! ```

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ringfence::{Communicator, ErrorKind, Options, ReduceOp, UniqueId};

const ROUNDS: u64 = 50;

/// Long enough for the survivor to have fallen asleep, and never in step with its checks.
fn lateness(round: u64) -> Duration {
    Duration::from_micros(30_000 + 1237 * round)
}

fn mismatch(round: u64) -> Result<Duration, Box<dyn Error>> {
    let id = UniqueId::new()?;
    let call = |rank: usize| -> ringfence::Result<_> {
        let world = Communicator::join(&id, rank, 2, Options::new())?;
        std::thread::sleep(lateness(round) * rank as u32);
        let called = Instant::now();
        let error = world.all_reduce(&mut vec![0.0; 1 + rank], ReduceOp::Sum).err();
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Mismatch));
        Ok((called, Instant::now()))
    };
    std::thread::scope(|scope| {
        let late = scope.spawn(|| call(1));
        let ((_, told), (called, _)) = (call(0)?, late.join().expect("rank 1 panicked")?);
        Ok(told - called)
    })
}

fn death(round: u64) -> Result<Duration, Box<dyn Error>> {
    let id = UniqueId::new()?;
    let mut victim =
        Command::new(std::env::current_exe()?).arg("victim").stdin(Stdio::piped()).spawn()?;
    victim.stdin.as_mut().ok_or("no pipe")?.write_all(&id.to_bytes())?;
    let world = Communicator::join(&id, 0, 2, Options::new())?;
    let killer = std::thread::spawn(move || {
        std::thread::sleep(lateness(round));
        let killed = Instant::now();
        victim.kill().and_then(|()| victim.wait()).map(|_| killed)
    });
    assert_eq!(world.barrier().map_err(|error| error.kind()), Err(ErrorKind::PeerGone));
    let told = Instant::now();
    Ok(told - killer.join().expect("the killer panicked")?)
}

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().nth(1).is_some() {
        let mut id = [0; 128];
        std::io::stdin().read_exact(&mut id)?;
        let _world = Communicator::join(&UniqueId::from_bytes(&id)?, 1, 2, Options::new())?;
        // Waits to be killed, or for the parent to go.
        return Ok(std::io::stdin().read_exact(&mut id)?);
    }
    for (fault, measure) in [("mismatch", mismatch as fn(u64) -> _), ("death", death)] {
        let mut delays = (0..ROUNDS).map(measure).collect::<Result<Vec<_>, _>>()?;
        delays.sort();
        println!(
            "{fault}: median {:.2?}, worst {:.2?}",
            delays[delays.len() / 2],
            delays[delays.len() - 1]
        );
    }
    Ok(())
}

//! Sums a vector over all ranks.
//!
//! ```sh
//! cargo run --example all_reduce      # four threads as ranks
//! ringfence run --ranks 4 -- target/debug/examples/all_reduce      # four processes
//! ```

use ringfence::{Communicator, Options, ReduceOp, Result, UniqueId};

fn sum(world: &Communicator) -> Result<()> {
    let mut gradient = vec![world.rank() as f32 + 1.0; 1 << 20];
    world.all_reduce(&mut gradient, ReduceOp::Sum)?;
    println!("rank {} of {}: every element is {}", world.rank(), world.size(), gradient[0]);
    Ok(())
}

fn main() -> Result<()> {
    if let Some(world) = Communicator::from_env(Options::new())? {
        return sum(&world);
    }
    let (id, size) = (UniqueId::new()?, 4);
    std::thread::scope(|scope| {
        let start =
            |rank| scope.spawn(move || sum(&Communicator::join(&id, rank, size, Options::new())?));
        let ranks: Vec<_> = (0..size).map(start).collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
    })
}

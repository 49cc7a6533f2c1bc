//! This rank's part of each built-in plan that its communicator has used.

use std::ops::Index;

use ringfence_plan::builtin::Shape;
use ringfence_plan::{Collective, Placement};
use ringfence_proto::{Error, ErrorKind, Result, Rounds, builtin};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ProgramId(usize);

#[derive(Default)]
pub struct Programs {
    /// Indexed by [`key`]: hashing would cost as much as the rest of a small call.
    by_shape: Vec<Option<ProgramId>>,
    programs: Vec<Rounds>,
}

#[inline]
fn key(shape: Shape) -> usize {
    const COLLECTIVES: usize = Collective::Custom as usize + 1;
    const ALGORITHMS: usize = 4;
    let plan = (shape.root as usize * COLLECTIVES + shape.collective as usize) * ALGORITHMS
        + shape.algorithm as usize;
    2 * plan + usize::from(shape.placement == Placement::InPlace)
}

impl Programs {
    #[inline]
    pub fn find(&mut self, shape: Shape, rank: usize) -> Result<ProgramId> {
        match self.by_shape.get(key(shape)) {
            Some(Some(id)) => Ok(*id),
            _ => self.add(shape, rank),
        }
    }

    #[cold]
    fn add(&mut self, shape: Shape, rank: usize) -> Result<ProgramId> {
        let rounds = Rounds::of(&*builtin(shape)?, rank).ok_or_else(|| {
            Error::new(
                ErrorKind::Configuration,
                [],
                format!("the plan for {shape:?} is not made of rounds"),
            )
        })?;
        let id = ProgramId(self.programs.len());
        self.programs.push(rounds);
        self.by_shape.resize(self.by_shape.len().max(key(shape) + 1), None);
        self.by_shape[key(shape)] = Some(id);
        Ok(id)
    }
}

impl Index<ProgramId> for Programs {
    type Output = Rounds;

    #[inline]
    fn index(&self, id: ProgramId) -> &Rounds {
        &self.programs[id.0]
    }
}

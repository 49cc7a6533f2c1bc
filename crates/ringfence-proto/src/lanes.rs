//! Steps one rank's lanes through any verified plan, on one thread.

use ringfence_plan::{Action, Event, Lane, Move};

/// What the steps act on.
pub trait Machine {
    fn transfer(&mut self, step: &Move);
    fn signal(&mut self, index: u32);
    fn has_happened(&self, event: Event) -> bool;
}

/// How far each lane has come.
#[derive(Debug, Default)]
pub struct Cursor {
    /// Unfinished lanes, each with its next step.
    open: Vec<(usize, usize)>,
}

impl Cursor {
    pub fn restart(&mut self, lanes: &[Lane]) {
        self.open.clear();
        self.open.extend((0..lanes.len()).map(|lane| (lane, 0)));
    }

    pub fn is_finished(&self) -> bool {
        self.open.is_empty()
    }

    /// Runs each lane until it ends or must wait. Returns whether any moved on.
    pub fn advance(&mut self, lanes: &[Lane], machine: &mut impl Machine) -> bool {
        let mut moved = false;
        self.open.retain_mut(|(lane, next)| {
            for step in &lanes[*lane][*next..] {
                match &step.action {
                    Action::Wait(event) if !machine.has_happened(*event) => return true,
                    Action::Wait(_) => {}
                    Action::Move(step) => machine.transfer(step),
                    Action::Signal(index) => machine.signal(*index),
                }
                (*next, moved) = (*next + 1, true);
            }
            false
        });
        moved
    }

    /// The events that unfinished lanes wait for.
    pub fn awaited<'a>(&'a self, lanes: &'a [Lane]) -> impl Iterator<Item = Event> + 'a {
        self.open.iter().filter_map(|&(lane, next)| match lanes[lane].get(next)?.action {
            Action::Wait(event) => Some(event),
            _ => None,
        })
    }
}

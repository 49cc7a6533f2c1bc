//! The happens-before graph, and one order of its steps.
//!
//! Steps are numbered lane after lane, so within a lane a lower number happens first.

use super::{Blocked, Defect, Site};
use crate::{Action, Move, Plan, Step};

/// No step. Limits keep every real number far below it.
pub(super) const NONE: u32 = u32::MAX;

pub(super) struct LaneSpan<'p> {
    rank: u32,
    index: u32,
    pub start: u32,
    steps: &'p [Step],
}

impl LaneSpan<'_> {
    pub fn end(&self) -> u32 {
        self.start + self.steps.len() as u32
    }
}

pub(super) struct Graph<'p> {
    pub lanes: Vec<LaneSpan<'p>>,
    lane_of: Vec<u32>,
    /// For each `Wait`, its `Signal`; `NONE` for other steps.
    pub awaited: Vec<u32>,
    /// Every step, each after all that happen before it.
    pub order: Vec<u32>,
}

impl<'p> Graph<'p> {
    pub fn sort(plan: &'p Plan) -> Result<Self, Defect> {
        let (mut lanes, mut lane_of) = (Vec::new(), Vec::new());
        for (rank, own) in (0..).zip(&plan.ranks) {
            for (index, steps) in (0..).zip(&own.lanes) {
                let start = lane_of.len() as u32;
                lane_of.resize(lane_of.len() + steps.len(), lanes.len() as u32);
                lanes.push(LaneSpan { rank, index, start, steps });
            }
        }
        let mut graph = Self { lanes, lane_of, awaited: Vec::new(), order: Vec::new() };
        graph.awaited = graph.match_waits(plan)?;
        graph.order = graph.run_lanes()?;
        Ok(graph)
    }

    pub fn len(&self) -> usize {
        self.lane_of.len()
    }

    pub fn lane(&self, step: u32) -> usize {
        self.lane_of[step as usize] as usize
    }

    pub fn transfer(&self, step: u32) -> Option<&'p Move> {
        let lane = &self.lanes[self.lane(step)];
        match &lane.steps[(step - lane.start) as usize].action {
            Action::Move(transfer) => Some(transfer),
            _ => None,
        }
    }

    pub fn site(&self, step: u32) -> Site {
        let lane = &self.lanes[self.lane(step)];
        let step = step - lane.start;
        Site { rank: lane.rank, lane: lane.index, step, origin: lane.steps[step as usize].origin }
    }

    fn match_waits(&self, plan: &Plan) -> Result<Vec<u32>, Defect> {
        let mut signals: Vec<_> =
            plan.ranks.iter().map(|rank| vec![NONE; rank.events as usize]).collect();
        for lane in &self.lanes {
            for (number, step) in (lane.start..).zip(lane.steps) {
                if let Action::Signal(index) = step.action {
                    signals[lane.rank as usize][index as usize] = number;
                }
            }
        }
        let mut awaited = vec![NONE; self.len()];
        for lane in &self.lanes {
            for (number, step) in (lane.start..).zip(lane.steps) {
                let Action::Wait(event) = step.action else { continue };
                awaited[number as usize] = match signals[event.rank as usize][event.index as usize]
                {
                    NONE => return Err(Defect::NeverSignalled { wait: self.site(number), event }),
                    signal => signal,
                };
            }
        }
        Ok(awaited)
    }

    /// Runs each lane until it blocks, and resumes it after the signal that it needs.
    fn run_lanes(&self) -> Result<Vec<u32>, Defect> {
        let mut order = Vec::with_capacity(self.len());
        let mut next: Vec<u32> = self.lanes.iter().map(|lane| lane.start).collect();
        // The lanes asleep on each signal, as linked lists.
        let mut first_sleeper = vec![NONE; self.len()];
        let mut next_sleeper = vec![NONE; self.lanes.len()];
        let mut ready: std::collections::VecDeque<usize> = (0..self.lanes.len()).collect();
        while let Some(lane) = ready.pop_front() {
            while next[lane] < self.lanes[lane].end() {
                let step = next[lane];
                let signal = self.awaited[step as usize];
                if signal != NONE && next[self.lane(signal)] <= signal {
                    next_sleeper[lane] = first_sleeper[signal as usize];
                    first_sleeper[signal as usize] = lane as u32;
                    break;
                }
                order.push(step);
                next[lane] += 1;
                let mut sleeper = first_sleeper[step as usize];
                while sleeper != NONE {
                    ready.push_back(sleeper as usize);
                    sleeper = next_sleeper[sleeper as usize];
                }
            }
        }
        match (0..self.lanes.len()).find(|&lane| next[lane] < self.lanes[lane].end()) {
            None => Ok(order),
            Some(stuck) => Err(Defect::Deadlock(self.cycle(stuck, &next))),
        }
    }

    /// Every stuck lane waits for a stuck lane, so following them must come round.
    fn cycle(&self, mut lane: usize, next: &[u32]) -> Vec<Blocked> {
        let mut visited_at = vec![None; self.lanes.len()];
        let mut path = Vec::new();
        loop {
            if let Some(start) = visited_at[lane] {
                return path.split_off(start);
            }
            visited_at[lane] = Some(path.len());
            let signal = self.awaited[next[lane] as usize];
            path.push(Blocked { wait: self.site(next[lane]), signal: self.site(signal) });
            lane = self.lane(signal);
        }
    }
}

//! Finds every occurrence of a few hundred literals in a batch of lines.

use std::array;

use aho_corasick::Anchored;
use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::dfa::DFA;
use memchr::memchr;

/// Each step of an automaton waits for the one before, so a single walk leaves the processor
/// mostly idle. Walking several parts of the text by turns is about three times as fast.
const LANES: usize = 4;

/// Literals that hold no newline.
pub struct Anchors(DFA);

#[derive(Clone, Copy)]
pub struct Occurrence {
    pub end: usize,
    pub literal: usize,
}

impl Anchors {
    pub fn new<'a>(literals: impl IntoIterator<Item = &'a str>) -> Self {
        let automaton = DFA::builder().prefilter(false).build(literals);
        Self(automaton.expect("a few hundred short literals fit in an automaton"))
    }

    /// In the order of their ends, overlapping ones too.
    pub fn find(&self, text: &[u8]) -> Vec<Occurrence> {
        let Ok(start) = self.0.start_state(Anchored::No) else { return Vec::new() };
        let bounds: [usize; LANES + 1] = array::from_fn(|lane| {
            let near = text.len() * lane / LANES;
            if lane == 0 {
                0
            } else {
                memchr(b'\n', &text[near..]).map_or(text.len(), |at| near + at)
            }
        });
        let parts: [&[u8]; LANES] = array::from_fn(|lane| &text[bounds[lane]..bounds[lane + 1]]);
        let shortest = parts.iter().map(|part| part.len()).min().unwrap_or(0);
        let heads = parts.map(|part| &part[..shortest]);

        let mut states = [start; LANES];
        let mut found: [Vec<Occurrence>; LANES] = Default::default();
        for index in 0..shortest {
            for (lane, head) in heads.iter().enumerate() {
                self.step(&mut states[lane], head[index], bounds[lane] + index, &mut found[lane]);
            }
        }
        for lane in 0..LANES {
            for (index, &byte) in parts[lane].iter().enumerate().skip(shortest) {
                self.step(&mut states[lane], byte, bounds[lane] + index, &mut found[lane]);
            }
        }
        found.concat()
    }

    #[inline(always)]
    fn step(&self, state: &mut StateID, byte: u8, at: usize, found: &mut Vec<Occurrence>) {
        *state = self.0.next_state(Anchored::No, *state, byte);
        if self.0.is_special(*state) && self.0.is_match(*state) {
            self.report(*state, at + 1, found);
        }
    }

    #[inline(never)]
    fn report(&self, state: StateID, end: usize, found: &mut Vec<Occurrence>) {
        let literals = (0..self.0.match_len(state)).map(|nth| self.0.match_pattern(state, nth));
        found.extend(literals.map(|literal| Occurrence { end, literal: literal.as_usize() }));
    }
}

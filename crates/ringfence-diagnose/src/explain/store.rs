//! Keeps what the scan found, within a fixed amount of memory.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use memchr::memmem;

use super::clock::{self, Moment};
use super::origin::Origin;
use super::signs::{Mark, Raised, Sighting, Signs};
use super::template::Capture;
use crate::printable;

const BYTES_IN_ALL: usize = 40 << 20;
const BYTES_PER_SHELF: usize = 10 << 20;
/// Kept even when the rest is full, so that a flood cannot crowd out a cause.
const ALWAYS_KEPT: usize = 64;
/// A sighting's place in a growing list and in the index, and its allocations' headers.
const OVERHEAD_BYTES: usize = 2 * size_of::<Sighting>() + 128;
const QUOTE_BYTES: usize = 280;
const QUOTE_LEAD_BYTES: usize = 150;
const VALUE_BYTES: usize = 600;

/// One match, still borrowing its line.
pub struct Hit<'t> {
    pub speaker: Origin,
    pub subject: Origin,
    pub mark: Mark,
    pub raised: Raised,
    pub captures: &'t [Capture<'t>],
    pub line: &'t [u8],
    pub at: usize,
}

#[derive(Default)]
struct Shelf {
    sightings: Vec<Sighting>,
    by_digest: HashMap<u64, usize>,
    bytes: usize,
}

#[derive(Default)]
pub struct Store {
    shelves: HashMap<usize, Shelf>,
    bytes: usize,
    /// Some distinct messages were dropped, so a rank's silence proves nothing.
    pub overflowed: bool,
}

impl Store {
    pub fn seen(&self, signs: &'static Signs) -> &[Sighting] {
        self.shelves.get(&signs.key()).map_or(&[], |shelf| &shelf.sightings)
    }

    pub fn add(&mut self, signs: &'static Signs, hit: &Hit<'_>) {
        let shelf = self.shelves.entry(signs.key()).or_default();
        let values = hit.captures;
        let digest = FixedState::default().hash_one((hit.speaker, hit.subject, hit.raised, values));
        if let Some(&index) = shelf.by_digest.get(&digest) {
            let sighting = &mut shelf.sightings[index];
            sighting.count += u64::from(sighting.last.line != hit.mark.line);
            sighting.last = hit.mark;
            return;
        }
        let is_full = shelf.bytes > BYTES_PER_SHELF || self.bytes > BYTES_IN_ALL;
        if is_full && shelf.sightings.len() >= ALWAYS_KEPT {
            self.overflowed = true;
            return;
        }
        let sighting = Sighting {
            speaker: hit.speaker,
            subject: hit.subject,
            first: Moment {
                file: hit.speaker.stream.file,
                line: hit.mark.line,
                stamps: clock::stamps(&hit.line[..hit.at]),
            },
            last: hit.mark,
            count: 1,
            raised: hit.raised,
            stands_for_many: memmem::find(hit.line, b"x across cluster]").is_some(),
            values: values
                .iter()
                .map(|&(name, value)| (name, excerpt(value, 0, VALUE_BYTES)))
                .collect(),
            text: excerpt(hit.line, hit.at.saturating_sub(QUOTE_LEAD_BYTES), QUOTE_BYTES),
        };
        let value_bytes: usize = sighting.values.iter().map(|(_, value)| 64 + value.len()).sum();
        let bytes = OVERHEAD_BYTES + sighting.text.len() + value_bytes;
        shelf.bytes += bytes;
        self.bytes += bytes;
        shelf.by_digest.insert(digest, shelf.sightings.len());
        shelf.sightings.push(sighting);
    }
}

fn excerpt(text: &[u8], start: usize, length: usize) -> Box<str> {
    let end = text.len().min(start + length);
    let dots = |is_cut| if is_cut { "..." } else { "" };
    let middle = printable(&String::from_utf8_lossy(text[start..end].trim_ascii()));
    [dots(start > 0), &middle, dots(end < text.len())].concat().into()
}

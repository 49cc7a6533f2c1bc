//! Places in a program's Python files.

use ringfence_plan::Source;
use ringfence_plan::diagnostic::{Diagnostic, Place};

/// A file's number and a line, in one word.
pub type Site = u32;
const LINE_BITS: u32 = 22;

pub fn site(file: u32, line: u32) -> Site {
    file << LINE_BITS | line.min((1 << LINE_BITS) - 1)
}

/// Draws the file of the first label, and cites labels in other files.
pub fn render(fault: &Diagnostic, file: impl Fn(u32) -> Source) -> String {
    let mut local = Diagnostic { labels: Vec::new(), notes: Vec::new(), ..fault.clone() };
    let mut drawn = None;
    for label in &fault.labels {
        let Place::Line(site) = label.place else { continue };
        let (number, line) = (site >> LINE_BITS, site % (1 << LINE_BITS));
        local = match *drawn.get_or_insert(number) == number {
            true => local.label(Place::Line(line), &label.text),
            false => local.note(format!("{}:{line}: {}", file(number).name(), label.text)),
        };
    }
    local.notes.extend(fault.notes.iter().cloned());
    local.render(&drawn.map_or_else(|| Source::new("", ""), file), false)
}

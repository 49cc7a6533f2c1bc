//! Splits a log into plain lines, in constant memory.

use std::io::{self, Read};
use std::ops::Range;

use memchr::{memchr2, memchr2_iter};
use serde::Deserialize;

use super::template::count_while;

const BUFFER_BYTES: usize = 256 << 10;
/// A line longer than the buffer comes in pieces that overlap by this much.
const OVERLAP: usize = 4 << 10;
const ESCAPE: u8 = 0x1b;

/// Lines with no codes in them. A carriage return starts a new one under the same number.
pub struct Batch {
    /// Each line is followed by a newline.
    pub text: Vec<u8>,
    /// Each line's number in its file, and its place in `text`.
    pub lines: Vec<(u64, Range<usize>)>,
}

impl Batch {
    fn push(&mut self, number: u64, line: &[u8], may_hold_codes: bool) {
        let start = self.text.len();
        match unwrap_docker(line) {
            Some(inner) => strip_codes(inner.trim_end().as_bytes(), &mut self.text),
            None if may_hold_codes => strip_codes(line, &mut self.text),
            None => self.text.extend_from_slice(line),
        }
        if self.text.len() > start {
            self.lines.push((number, start..self.text.len()));
            self.text.push(b'\n');
        }
    }
}

/// Calls `visit` with all of the lines, in order. Those before a read error are visited too.
pub fn for_each_batch(mut reader: impl Read, mut visit: impl FnMut(Batch)) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];

    let (mut number, mut kept, mut ending) = (1, 0, None);
    loop {
        let mut batch = Batch { text: Vec::with_capacity(BUFFER_BYTES + 1), lines: Vec::new() };
        let filled = match reader.read(&mut buffer[kept..]) {
            Ok(count) if count > 0 => kept + count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            end => {
                batch.push(number, &buffer[..kept], true);
                visit(batch);
                return end.map(drop);
            }
        };
        let may_hold_codes = memchr2(ESCAPE, 0, &buffer[..filled]).is_some();
        let ending = *ending.get_or_insert_with(|| line_ending(&buffer[..filled]));
        let mut start = 0;
        for end in memchr2_iter(b'\n', b'\r', &buffer[kept..filled]).map(|at| kept + at) {
            batch.push(number, &buffer[start..end], may_hold_codes);
            number += u64::from(buffer[end] == ending);
            start = end + 1;
        }
        if filled - start == BUFFER_BYTES {
            batch.push(number, &buffer, may_hold_codes);
            start = BUFFER_BYTES - OVERLAP;
        }
        visit(batch);
        buffer.copy_within(start..filled, 0);
        kept = filled - start;
    }
}

/// A file may end its lines in carriage returns alone. A progress bar starts with one instead.
fn line_ending(head: &[u8]) -> u8 {
    let has_only_returns = head.contains(&b'\r') && !head.contains(&b'\n');
    if has_only_returns && !head.starts_with(b"\r") { b'\r' } else { b'\n' }
}

/// The line inside a record of Docker's `json-file` log driver.
fn unwrap_docker(line: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Record {
        log: String,
    }
    line.starts_with(br#"{"log":"#)
        .then(|| serde_json::from_slice::<Record>(line).ok())?
        .map(|r| r.log)
}

/// Appends `line` less its terminal escape sequences, and the zero bytes that a crash leaves.
fn strip_codes(mut line: &[u8], plain: &mut Vec<u8>) {
    while let Some(at) = memchr2(ESCAPE, 0, line) {
        plain.extend_from_slice(&line[..at]);
        let length = match &line[at..] {
            [ESCAPE, b'[', rest @ ..] => 3 + count_while(rest, |byte| (0x20..0x40).contains(byte)),
            [ESCAPE, b']', rest @ ..] => 2 + memchr2(0x07, ESCAPE, rest).unwrap_or(0),
            [ESCAPE, b'(', ..] => 3,
            [ESCAPE, b'\\', ..] => 2,
            rest => count_while(rest, |byte| *byte == 0).max(1),
        };
        line = line.get(at + length..).unwrap_or_default();
    }
    plain.extend_from_slice(line);
}

//! Splits a log into plain lines, in constant memory.

use std::io::{self, Read};

use memchr::{memchr2, memchr2_iter};
use serde::Deserialize;

use super::template::count_while;

const BUFFER_BYTES: usize = 256 << 10;
/// A line longer than the buffer comes in pieces that overlap by this much.
const OVERLAP: usize = 4 << 10;
const ESCAPE: u8 = 0x1b;

/// Calls `visit` with each line's number and text. A carriage return starts a new text under the
/// same number. What came before a read error is still visited.
pub fn for_each(mut reader: impl Read, mut visit: impl FnMut(u64, &[u8])) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut scratch = Vec::new();
    let mut emit = |number, line: &[u8], may_hold_codes: bool| {
        let unwrapped = unwrap_docker(line);
        let mut line = unwrapped.as_ref().map_or(line, |text| text.trim_end().as_bytes());
        if (may_hold_codes || unwrapped.is_some()) && memchr2(ESCAPE, 0, line).is_some() {
            strip_codes(line, &mut scratch);
            line = &scratch;
        }
        if !line.is_empty() {
            visit(number, line);
        }
    };
    let (mut number, mut kept, mut ending) = (1, 0, None);
    loop {
        let filled = match reader.read(&mut buffer[kept..]) {
            Ok(count) if count > 0 => kept + count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            end => {
                emit(number, &buffer[..kept], true);
                return end.map(drop);
            }
        };
        let may_hold_codes = memchr2(ESCAPE, 0, &buffer[..filled]).is_some();
        let ending = *ending.get_or_insert_with(|| line_ending(&buffer[..filled]));
        let mut start = 0;
        for end in memchr2_iter(b'\n', b'\r', &buffer[kept..filled]).map(|at| kept + at) {
            emit(number, &buffer[start..end], may_hold_codes);
            number += u64::from(buffer[end] == ending);
            start = end + 1;
        }
        if filled - start == BUFFER_BYTES {
            emit(number, &buffer, may_hold_codes);
            start = BUFFER_BYTES - OVERLAP;
        }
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

/// Drops terminal escape sequences, and the zero bytes that a crash or a second writer leaves.
fn strip_codes(mut line: &[u8], plain: &mut Vec<u8>) {
    plain.clear();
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

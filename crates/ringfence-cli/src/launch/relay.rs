//! Copies the ranks' output to ours, whole lines at a time, each with its rank in front.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::process::Child;
use std::thread::{self, JoinHandle};

/// A longer line is broken, so that a rank cannot fill the launcher's memory.
const LONGEST_LINE: usize = 1 << 20;
const LAST_LINES: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relay {
    /// Ranks write to our streams themselves.
    Inherited,
    Prefixed,
    AllToStderr,
}

/// The threads that copy one rank's stdout and stderr.
pub(super) struct Streams(Vec<JoinHandle<VecDeque<Vec<u8>>>>);

impl Relay {
    pub(super) fn start(self, rank: usize, child: &mut Child) -> io::Result<Streams> {
        let mut threads = Vec::new();
        if let Some(pipe) = child.stdout.take() {
            let to_stderr = self == Self::AllToStderr;
            threads.push(thread::Builder::new().spawn(move || copy(rank, pipe, to_stderr))?);
        }
        if let Some(pipe) = child.stderr.take() {
            threads.push(thread::Builder::new().spawn(move || copy(rank, pipe, true))?);
        }
        Ok(Streams(threads))
    }
}

impl Streams {
    /// Waits until everything is copied, and returns the last lines of stderr as plain text.
    pub(super) fn finish(self) -> Vec<String> {
        let mut tails: Vec<_> = self.0.into_iter().map(JoinHandle::join).collect();
        let lines = tails.pop().and_then(Result::ok).unwrap_or_default();
        let plain = |line: &Vec<u8>| {
            let text = String::from_utf8_lossy(line);
            text.trim_end().chars().filter(|c| !c.is_control()).take(1000).collect()
        };
        lines.iter().map(plain).collect()
    }
}

/// Returns the last lines. If our reader goes away the pipe closes, and the rank finds out too.
fn copy(rank: usize, mut pipe: impl Read, to_stderr: bool) -> VecDeque<Vec<u8>> {
    let prefix = format!("[rank {rank}] ");
    let (mut block, mut pending, mut last) = (vec![0; 1 << 16], Vec::new(), VecDeque::new());
    let mut open = true;
    while open {
        match pipe.read(&mut block) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => open = false,
            Ok(read) => pending.extend_from_slice(&block[..read]),
        }
        if !pending.is_empty() && (!open || pending.len() >= LONGEST_LINE) {
            pending.extend((pending.last() != Some(&b'\n')).then_some(b'\n'));
        }
        let (mut text, mut used) = (Vec::new(), 0);
        while let Some(length) = line_length(&pending[used..]) {
            let line = &pending[used..][..length];
            text.extend_from_slice(prefix.as_bytes());
            text.extend_from_slice(line);
            if line.ends_with(b"\n") {
                last.drain(..last.len().saturating_sub(LAST_LINES - 1));
                last.push_back(line.to_vec());
            }
            used += length;
        }
        pending.drain(..used);
        open &= write(&text, to_stderr).is_ok();
    }
    last
}

/// A lone carriage return ends a line too, so that progress bars keep moving.
fn line_length(text: &[u8]) -> Option<usize> {
    let end = text.iter().position(|byte| b"\r\n".contains(byte))?;
    match &text[end..] {
        [b'\r'] => None,
        [b'\r', b'\n', ..] => Some(end + 2),
        _ => Some(end + 1),
    }
}

fn write(text: &[u8], to_stderr: bool) -> io::Result<()> {
    // Both streams often share a pipe, where long writes would interleave, so one lock covers both.
    let mut stdout = io::stdout().lock();
    if to_stderr {
        return io::stderr().write_all(text);
    }
    stdout.write_all(text)?;
    stdout.flush()
}

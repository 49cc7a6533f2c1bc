//! Reads the plain data in a pickle. Opcodes that import or call anything are refused.
//!
//! Values live in one flat list and refer to each other by index, so neither depth, cycles nor
//! repeated references cost more than the file's own size.

use std::io;

use foldhash::HashMap;
use serde_json::Value;

/// Deep enough for a dump's shapes: root, entries, entry, tensors, sizes, size.
const DEPTH: usize = 6;

enum Node<'p> {
    Scalar(Value),
    Text(&'p [u8]),
    List(Vec<usize>),
    /// Keys and values by turns.
    Dict(Vec<usize>),
}

enum Stop {
    CutOff,
    Malformed,
    Code(u8),
}

#[derive(Default)]
struct Machine<'p> {
    rest: &'p [u8],
    nodes: Vec<Node<'p>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<u64, usize>,
}

/// The pickle's value without the keys `skipped`, and whether the pickle was cut off.
pub fn read(bytes: &[u8], skipped: &[&str]) -> io::Result<(Value, bool)> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    let malformed = || io::Error::other("it is not a well-formed pickle");
    let is_cut_off = match machine.run() {
        Ok(()) => false,
        Err(Stop::CutOff) => true,
        Err(Stop::Malformed) => return Err(malformed()),
        Err(Stop::Code(opcode)) => {
            let why = format!(
                "the pickle holds more than plain data (opcode {opcode:#04x}), and none of it was run"
            );
            return Err(io::Error::other(why));
        }
    };
    // What was still being built goes into the containers that were waiting for it.
    while is_cut_off && !machine.marks.is_empty() {
        let _ = machine.since_mark().and_then(|items| machine.extend(items));
    }
    if is_cut_off && machine.stack.len() > 1 {
        let items = machine.stack.split_off(1);
        let _ = machine.extend(items);
    }
    // Shared references may expand a little, but not without end.
    let mut budget = 8 * bytes.len();
    let root = *machine.stack.first().ok_or_else(malformed)?;
    Ok((machine.value(root, DEPTH, skipped, &mut budget).ok_or_else(malformed)?, is_cut_off))
}

impl<'p> Machine<'p> {
    fn run(&mut self) -> Result<(), Stop> {
        loop {
            let node = match self.take(1)?[0] {
                b'.' => return Ok(()),
                b'N' => Node::Scalar(Value::Null),
                opcode @ (0x88 | 0x89) => Node::Scalar((opcode == 0x88).into()),
                b'K' => Node::Scalar(self.unsigned(1)?.into()),
                b'M' => Node::Scalar(self.unsigned(2)?.into()),
                b'J' => Node::Scalar((self.unsigned(4)? as i32).into()),
                0x8a => Node::Scalar(signed(self.counted(1)?).into()),
                b'G' => Node::Scalar(f64::from_bits(self.unsigned(8)?.swap_bytes()).into()),
                0x8c | b'U' | b'C' => Node::Text(self.counted(1)?),
                b'X' | b'T' | b'B' => Node::Text(self.counted(4)?),
                b']' | b')' => Node::List(Vec::new()),
                b'}' => Node::Dict(Vec::new()),
                b't' => Node::List(self.since_mark()?),
                opcode @ 0x85..=0x87 => Node::List(self.pop(usize::from(opcode - 0x84))?),
                opcode => {
                    self.arrange(opcode)?;
                    continue;
                }
            };
            self.stack.push(self.nodes.len());
            self.nodes.push(node);
        }
    }

    /// Runs an opcode that makes no new value.
    fn arrange(&mut self, opcode: u8) -> Result<(), Stop> {
        match opcode {
            0x80 => drop(self.take(1)?),
            0x95 => drop(self.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'a' | b's' => {
                self.pop(if opcode == b'a' { 1 } else { 2 }).and_then(|items| self.extend(items))?
            }
            b'e' | b'u' => self.since_mark().and_then(|items| self.extend(items))?,
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => self.unsigned(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last().ok_or(Stop::Malformed)?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(Stop::Malformed)?);
            }
            _ => return Err(Stop::Code(opcode)),
        }
        Ok(())
    }

    fn take(&mut self, count: usize) -> Result<&'p [u8], Stop> {
        self.rest.split_off(..count).ok_or(Stop::CutOff)
    }

    fn unsigned(&mut self, bytes: usize) -> Result<u64, Stop> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    fn counted(&mut self, length_bytes: usize) -> Result<&'p [u8], Stop> {
        let length = self.unsigned(length_bytes)?;
        self.take(length as usize)
    }

    fn pop(&mut self, count: usize) -> Result<Vec<usize>, Stop> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(Stop::Malformed)?))
    }

    fn since_mark(&mut self) -> Result<Vec<usize>, Stop> {
        let mark = self.marks.pop().ok_or(Stop::Malformed)?;
        self.pop(self.stack.len().checked_sub(mark).ok_or(Stop::Malformed)?)
    }

    fn extend(&mut self, more: Vec<usize>) -> Result<(), Stop> {
        match self.stack.last().map(|&top| &mut self.nodes[top]) {
            Some(Node::List(items) | Node::Dict(items)) => items.extend(more),
            _ => return Err(Stop::Malformed),
        }
        Ok(())
    }

    fn value(
        &self,
        node: usize,
        depth: usize,
        skipped: &[&str],
        budget: &mut usize,
    ) -> Option<Value> {
        let cost = if let Node::Text(text) = self.nodes[node] { 1 + text.len() / 8 } else { 1 };
        *budget = budget.checked_sub(cost)?;
        Some(match &self.nodes[node] {
            _ if depth == 0 => Value::Null,
            Node::Scalar(value) => value.clone(),
            Node::Text(text) => String::from_utf8_lossy(text).into(),
            Node::List(items) => items
                .iter()
                .map(|&item| self.value(item, depth - 1, skipped, budget))
                .collect::<Option<_>>()?,
            Node::Dict(items) => {
                let mut map = serde_json::Map::new();
                for pair in items.chunks_exact(2) {
                    if let Value::String(key) = self.value(pair[0], 1, skipped, budget)?
                        && !skipped.contains(&key.as_str())
                    {
                        map.insert(key, self.value(pair[1], depth - 1, skipped, budget)?);
                    }
                }
                map.into()
            }
        })
    }
}

/// A little-endian two's complement integer, of which a dump never needs more than 64 bits.
fn signed(bytes: &[u8]) -> i64 {
    let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
    bytes.iter().rev().fold(sign, |sum, &byte| sum << 8 | i64::from(byte))
}

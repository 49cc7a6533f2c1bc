//! Signatures, written like the format strings that print them.
//!
//! | In a template | Matches |
//! |---|---|
//! | `{#name}` | an integer, after any spaces |
//! | `{name}` | text up to the next literal, or one word at the end of the template |
//! | `{name..}` | the rest of the line |
//! | `{}` | as `{name}`, and is not kept |
//! | `{ }` | any spaces |
//!
//! A template opens with a literal, whose start is its anchor, so that one automaton finds all of them in a
//! single pass. Matching never backtracks. Regular expressions with captures are several times too
//! slow where most lines match, as in a flood of errors.

use memchr::memmem::Finder;
use smallvec::SmallVec;

/// How far past its anchor a match may reach.
const REACH: usize = 4096;

/// Longer anchors would only push the automaton out of the cache.
const LONGEST_ANCHOR: usize = 12;

pub type Capture<'t> = (&'static str, &'t [u8]);
pub type Captures<'t> = SmallVec<[Capture<'t>; 4]>;

enum Part {
    Literal(&'static str),
    Spaces,
    Number(&'static str),
    Until(&'static str, Box<Finder<'static>>),
    Word(&'static str),
    Rest(&'static str),
}

pub struct Template {
    pub anchor: &'static str,
    parts: Vec<Part>,
}

impl Template {
    pub fn new(source: &'static str) -> Self {
        let mut pieces = source.split('{');
        let opening = pieces.next().unwrap_or_default();
        let (anchor, rest) = opening.split_at_checked(LONGEST_ANCHOR).unwrap_or((opening, ""));
        debug_assert!(!anchor.is_empty(), "{source:?} must open with a literal");
        // Comparing with an empty literal is far slower than with a real one: its pointer dangles.
        let mut parts = Vec::from_iter((!rest.is_empty()).then_some(Part::Literal(rest)));
        for (name, literal) in pieces.filter_map(|piece| piece.split_once('}')) {
            parts.push(if name == " " {
                Part::Spaces
            } else if let Some(name) = name.strip_prefix('#') {
                Part::Number(name)
            } else if let Some(name) = name.strip_suffix("..") {
                Part::Rest(name)
            } else if literal.is_empty() {
                Part::Word(name)
            } else {
                Part::Until(name, Box::new(Finder::new(literal)))
            });
            if !literal.is_empty() {
                parts.push(Part::Literal(literal));
            }
        }
        Self { anchor, parts }
    }

    /// Matches the text that follows the anchor.
    pub fn captures<'t>(&self, text: &'t [u8]) -> Option<Captures<'t>> {
        let mut text = &text[..text.len().min(REACH)];
        let mut captures = Captures::new();
        for part in &self.parts {
            let (name, length) = match part {
                Part::Literal(literal) => {
                    text = text.strip_prefix(literal.as_bytes())?;
                    continue;
                }
                Part::Spaces => {
                    text = text.trim_ascii_start();
                    continue;
                }
                Part::Number(name) => {
                    text = text.trim_ascii_start();
                    let sign = usize::from(text.first() == Some(&b'-'));
                    let digits = count_while(&text[sign..], u8::is_ascii_digit);
                    (name, (digits > 0).then_some(sign + digits)?)
                }
                Part::Until(name, next) => (name, next.find(text)?),
                Part::Word(name) => (name, count_while(text, |byte| !byte.is_ascii_whitespace())),
                Part::Rest(name) => (name, text.len()),
            };
            if !name.is_empty() {
                captures.push((name, text[..length].trim_ascii()));
            }
            text = &text[length..];
        }
        Some(captures)
    }
}

pub fn count_while(text: &[u8], wanted: impl Fn(&u8) -> bool) -> usize {
    text.iter().take_while(|byte| wanted(byte)).count()
}

/// The number that opens `text`, and what follows it.
pub fn leading_number(text: &[u8]) -> Option<(u32, &[u8])> {
    let (digits, rest) = text.split_at(count_while(text, u8::is_ascii_digit));
    let push = |sum: u32, digit: &u8| sum.checked_mul(10)?.checked_add(u32::from(digit - b'0'));
    digits.first()?;
    Some((digits.iter().try_fold(0, push)?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(source: &'static str, line: &str) -> Option<String> {
        let template = Template::new(source);
        let captures = template.captures(line.strip_prefix(template.anchor)?.as_bytes())?;
        let show = |(name, value): &(&str, &[u8])| format!("{name}={};", value.escape_ascii());
        Some(captures.iter().map(show).collect())
    }

    #[test]
    fn each_placeholder_takes_its_own_part_of_the_line() {
        let found = apply("a{ }:{#n} {}[{x}] {word} {rest..}", "a  : -12 junk[b c] d e f");
        assert_eq!(found.unwrap(), "n=-12;x=b c;word=d;rest=e f;");
    }

    #[test]
    fn a_missing_number_or_literal_is_no_match() {
        assert_eq!(apply("a {#n}", "a -"), None);
        assert_eq!(apply("a {x} b", "a cut off"), None);
    }
}

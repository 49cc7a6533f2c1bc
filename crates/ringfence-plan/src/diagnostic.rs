//! A finding in a file: the place, the cause and the fix.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Error,
    Warning,
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The XML tag, or other word, that starts at this byte.
    Tag(u32),
    /// An attribute of the tag that starts at this byte.
    Attribute(u32, &'static str),
    /// A whole line, counted from 1.
    Line(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub place: Place,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub severity: Severity,
    pub code: &'static str,
    pub message: String,
    /// The first is the primary place.
    pub labels: Vec<Label>,
    pub notes: Vec<String>,
    pub help: Option<String>,
}

/// Labels past this many are counted, not drawn: a cycle can run through thousands of steps.
pub const LABELS_SHOWN: usize = 12;
/// Lines longer than this, as in a minified file, are cited but not drawn.
const LONGEST_LINE_SHOWN: usize = 2000;

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        }
    }
}

impl Diagnostic {
    pub fn new(severity: Severity, code: &'static str, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { severity, code, message, labels: Vec::new(), notes: Vec::new(), help: None }
    }

    pub fn error(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(Severity::Error, code, message)
    }

    pub fn warning(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(Severity::Warning, code, message)
    }

    pub fn label(mut self, place: Place, text: impl Into<String>) -> Self {
        self.labels.push(Label { place, text: text.into() });
        self
    }

    pub fn note(mut self, text: impl Into<String>) -> Self {
        self.notes.push(text.into());
        self
    }

    pub fn help(mut self, text: impl Into<String>) -> Self {
        self.help = Some(text.into());
        self
    }

    pub fn line(&self, source: &Source) -> Option<usize> {
        self.labels.first().map(|label| label.place.line(source))
    }

    /// The report as a terminal shows it, with no final newline.
    pub fn render(&self, source: &Source, colour: bool) -> String {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
            Severity::Note => Level::NOTE,
        };
        let mut group =
            Group::with_title(level.primary_title(printable(&self.message)).id(self.code));
        let mut notes = Vec::new();
        let shown = &self.labels[..self.labels.len().min(LABELS_SHOWN)];
        match snippet(source, shown) {
            Some(snippet) => group = group.element(snippet),
            None => notes.extend(shown.iter().map(|label| {
                format!("{}:{}: {}", source.name(), label.place.line(source), label.text)
            })),
        }
        if self.labels.len() > shown.len() {
            notes.push(format!("{} more places are not shown", self.labels.len() - shown.len()));
        }
        let notes = notes.iter().chain(&self.notes);
        group = group.elements(notes.map(|note| Level::NOTE.message(printable(note))));
        group = group.elements(self.help.iter().map(|help| Level::HELP.message(printable(help))));
        let renderer = if colour { Renderer::styled() } else { Renderer::plain() };
        // The renderer replaces the source's other control characters itself.
        let is_c1_control = |c| ('\u{80}'..='\u{9f}').contains(&c);
        renderer.term_width(200).render(&[group]).replace(is_c1_control, "\u{fffd}")
    }
}

fn snippet<'a>(
    source: &'a Source,
    labels: &[Label],
) -> Option<Snippet<'a, annotate_snippets::Annotation<'a>>> {
    let text = source.text();
    let spans: Vec<_> = labels.iter().map(|label| label.place.span(text)).collect();
    let lines: Vec<_> = spans.iter().map(|span| line_around(text, span.start)).collect();
    if lines.iter().any(|line| line.is_empty() || line.len() > LONGEST_LINE_SHOWN) {
        return None;
    }
    let start = lines.iter().map(|line| line.start).min()?;
    let end = lines.iter().map(|line| line.end).max()?;
    let annotations = labels.iter().zip(spans).enumerate().map(|(index, (label, span))| {
        let kind = if index == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
        let text = (!label.text.is_empty()).then(|| printable(&label.text));
        kind.span(span.start - start..span.end - start).label(text)
    });
    let snippet = Snippet::source(&text[start..end]).line_start(source.line_at(start));
    Some(snippet.path(printable(source.name())).annotations(annotations))
}

impl Place {
    pub fn line(self, source: &Source) -> usize {
        match self {
            Self::Line(line) => line as usize,
            _ => source.line_at(self.span(source.text()).start),
        }
    }

    /// A range within one line.
    fn span(self, text: &str) -> Range<usize> {
        let clamp =
            |at: u32| (0..=text.len().min(at as usize)).rfind(|&at| text.is_char_boundary(at));
        let start = match self {
            Self::Tag(at) => clamp(at).unwrap_or(0),
            Self::Attribute(at, name) => {
                let tag = clamp(at).unwrap_or(0);
                tag + find_attribute(&text[tag..], name).unwrap_or(0)
            }
            Self::Line(number) => {
                let earlier = text.split_inclusive('\n').take((number as usize).saturating_sub(1));
                let line = line_around(text, earlier.map(str::len).sum());
                let start = line.end - text[line.clone()].trim_start().len();
                return start..start + text[line].trim().len();
            }
        };
        let word = text[start..].split(|c: char| c.is_whitespace() || c == '>').next();
        start..start + word.map_or(0, |word| word.trim_end_matches('/').len())
    }
}

fn find_attribute(text: &str, name: &str) -> Option<usize> {
    let tag = &text[..text.find('>').unwrap_or(text.len())];
    tag.match_indices(name).map(|(at, _)| at).find(|&at| {
        tag[..at].ends_with(char::is_whitespace)
            && tag[at + name.len()..].trim_start().starts_with('=')
    })
}

fn line_around(text: &str, offset: usize) -> Range<usize> {
    let start = text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    start..text[offset..].find('\n').map_or(text.len(), |length| offset + length)
}

/// `text` with nothing that a terminal would act on, or that would reorder what it shows.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|character| match character {
            '\t' => ' ',
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => char::REPLACEMENT_CHARACTER,
            _ if character.is_control() => char::REPLACEMENT_CHARACTER,
            _ => character,
        })
        .collect()
}

/// Text from a file, cut short enough to stand in a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// The first few items, and how many more there are.
pub fn list<T: std::fmt::Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    const SHOWN: usize = 6;
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(SHOWN + 1).map(|item| item.to_string()).collect();
    match items.count() {
        0 => first.join(separator),
        more => format!("{} and {} more", first[..SHOWN].join(separator), more + 1),
    }
}

/// A count and its noun, such as `1 rank` or `2 ranks`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A size to three figures, such as `8.79 MiB`.
pub fn size(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (bytes.max(1).ilog2() as usize / 10).min(units.len() - 1);
    let value = bytes as f64 / (1_u64 << (10 * power)) as f64;
    let scale = 10_f64.powi(2 - value.max(1.0).log10().floor().min(2.0) as i32);
    format!("{} {}", (value * scale).round() / scale, units[power])
}

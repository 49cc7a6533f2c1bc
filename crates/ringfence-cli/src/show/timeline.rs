//! Draws a row for each thread block, with each step just right of all that it waits for.
//!
//! The `data-` attributes hold only numbers. `follow.js` replays them to trace a chunk.

use std::collections::HashMap;

use ringfence_plan::Buffer;
use ringfence_plan::diagnostic::{Diagnostic, Place, Severity};
use ringfence_plan::msccl::{Algo, Kind, Operand};

use super::analysis::Analysis;
use super::svg::{Panel, escape};

/// Browsers slow to a crawl past this many steps and blocks.
pub const MOST_DRAWN: usize = 50_000;
const MOST_INPUTS_DRAWN: u32 = 64;

const LEFT: usize = 150;
const COLUMN: usize = 108;
const STEP_WIDTH: usize = 80;
const STEP_HEIGHT: usize = 20;
const ROW: usize = 26;
const INPUT_WIDTH: usize = 24;

struct Timeline<'a> {
    analysis: &'a Analysis<'a>,
    algo: &'a Algo,
    /// The step that is drawn for each: a `nop` is shown as the wait of the next real step.
    shown_as: Vec<usize>,
    columns: Vec<usize>,
    /// The top of each block's row.
    rows: Vec<usize>,
    panel: Panel,
}

pub fn draw(analysis: &Analysis, diagnostics: &[Diagnostic]) -> Option<Panel> {
    let algo = analysis.algo;
    if algo.steps.len() + algo.blocks.len() > MOST_DRAWN {
        return None;
    }
    let mut shown_as: Vec<_> = (0..algo.steps.len()).collect();
    for step in (0..algo.steps.len()).rev() {
        if algo.steps[step].kind == Kind::Nop && step + 1 < algo.block_of(step).steps.end {
            shown_as[step] = shown_as[step + 1];
        }
    }
    let mut columns = vec![0; algo.steps.len()];
    for &step in &analysis.order {
        let ends = analysis.before(step).map(|e| columns[e] + usize::from(shown_as[e] == e));
        columns[step] = ends.max().unwrap_or(0);
    }
    let inputs = algo.user_chunks(Buffer::Input).min(MOST_INPUTS_DRAWN) as usize;
    let steps_width = columns.iter().max().map_or(0, |last| (last + 1) * COLUMN);
    let panel =
        Panel { width: LEFT + steps_width.max(inputs * INPUT_WIDTH + 120), ..Panel::default() };
    let mut timeline = Timeline { analysis, algo, shown_as, columns, rows: Vec::new(), panel };
    timeline.ranks();
    timeline.waits();
    timeline.steps(diagnostics);
    Some(timeline.panel)
}

impl Timeline<'_> {
    fn corner(&self, step: usize) -> (usize, usize) {
        let step = self.shown_as[step];
        (LEFT + self.columns[step] * COLUMN, self.rows[self.algo.steps[step].block as usize])
    }

    /// A number for a chunk of memory, the same for an input and the output that it is in place.
    fn cell(&self, rank: u32, Operand { mut buffer, offset }: Operand) -> i64 {
        let mut offset = i64::from(offset);
        if self.algo.in_place && buffer != Buffer::Scratch {
            let is_share = self.algo.collective().is_share(buffer);
            offset +=
                i64::from(is_share) * i64::from(rank) * i64::from(self.algo.user_chunks(buffer));
            buffer = Buffer::Input;
        }
        ((i64::from(rank) * 4 + buffer as i64) << 33) + offset
    }

    fn ranks(&mut self) {
        let (algo, width) = (self.algo, self.panel.width);
        let inputs = algo.user_chunks(Buffer::Input);
        let drawn = inputs.min(MOST_INPUTS_DRAWN).min((MOST_DRAWN / algo.gpus.len()) as u32);
        for (rank, gpu) in (0..).zip(&algo.gpus) {
            let (top, height) = (self.panel.height, (gpu.blocks.len() + 1) * ROW + 6);
            self.panel.add(format!(
                r#"<rect class="band" y="{top}" width="{width}" height="{height}"/>"#
            ));
            self.panel.text("strong", (8, top + 18), &format!("rank {rank}"));
            self.panel.text("quiet end", (LEFT - 8, top + 17), "input");
            for chunk in 0..drawn {
                let cell = self.cell(rank, Operand { buffer: Buffer::Input, offset: chunk as i32 });
                let (x, y) = (LEFT + chunk as usize * INPUT_WIDTH, top + 5);
                self.panel.add(format!(
                    r#"<g class="input" data-cell="{cell}" transform="translate({x} {y})"><title>rank {rank}'s input[{chunk}]</title><rect width="21" height="16" rx="3"/><text x="10.5" y="12">{chunk}</text></g>"#
                ));
            }
            if inputs > drawn {
                let x = LEFT + drawn as usize * INPUT_WIDTH + 4;
                self.panel.text("quiet", (x, top + 17), &format!("and {} more", inputs - drawn));
            }
            for (row, block) in (1..).zip(&algo.blocks[gpu.blocks.clone()]) {
                let peer = |arrow, peer: Option<u32>| {
                    peer.map(|peer| format!(" {arrow}{peer}")).unwrap_or_default()
                };
                let name = format!(
                    "tb {} ch {}{}{}",
                    block.id,
                    block.channel,
                    peer('←', block.recv),
                    peer('→', block.send)
                );
                self.rows.push(top + row * ROW + 2);
                self.panel.text("quiet", (8, top + row * ROW + 16), &name);
            }
            self.panel.height += height + 6;
        }
    }

    fn waits(&mut self) {
        let (links, critical) = (self.analysis.links, &self.analysis.critical);
        let next_on_path: HashMap<_, _> =
            critical.windows(2).map(|pair| (pair[0], pair[1])).collect();
        for step in 0..self.algo.steps.len() {
            for (class, earlier) in
                [("message", links.sender(step)), ("dependency", links.awaited(step))]
            {
                let Some(earlier) = earlier else { continue };
                let [(x1, y1), (x2, y2)] = [earlier, step].map(|step| self.corner(step));
                let (x1, y1, y2) = (x1 + STEP_WIDTH, y1 + STEP_HEIGHT / 2, y2 + STEP_HEIGHT / 2);
                let on_path =
                    if next_on_path.get(&earlier) == Some(&step) { " critical" } else { "" };
                let (bend1, bend2) = (x1 + 18, x2 - 18);
                self.panel.add(format!(
                    r#"<path class="{class}{on_path}" data-to="{step}" d="M{x1} {y1}C{bend1} {y1} {bend2} {y2} {x2} {y2}"/>"#
                ));
            }
        }
    }

    /// In the order of running, which `follow.js` relies on.
    fn steps(&mut self, diagnostics: &[Diagnostic]) {
        let (algo, analysis) = (self.algo, self.analysis);
        let mut marks: HashMap<usize, (String, String)> = HashMap::new();
        let by_place: HashMap<_, _> =
            algo.steps.iter().map(|step| step.at).zip(&self.shown_as).collect();
        for diagnostic in diagnostics.iter().filter(|d| d.severity != Severity::Note) {
            for label in &diagnostic.labels {
                let (Place::Tag(at) | Place::Attribute(at, _)) = label.place else { continue };
                let Some(&&step) = by_place.get(&at) else { continue };
                let (classes, remarks) = marks.entry(step).or_default();
                *classes += &format!(" {}", diagnostic.severity.name());
                *remarks += &format!("\n{}: {}", diagnostic.code, escape(&label.text));
            }
        }
        for &step in &analysis.critical {
            marks.entry(step).or_default().0 += " critical";
        }
        for &step in &analysis.order[analysis.reached..] {
            marks.entry(step).or_default().0 += " stuck";
        }

        for &index in analysis.order.iter().filter(|&&step| self.shown_as[step] == step) {
            let (step, rank) = (&algo.steps[index], algo.block_of(index).rank);
            let kind = step.kind;
            let cells = |operands: &[(bool, Operand)]| {
                let used = operands.iter().filter(|(used, _)| *used);
                used.map(|&(_, operand)| self.cell(rank, operand).to_string())
                    .collect::<Vec<_>>()
                    .join(" ")
            };
            let reads = cells(&[
                (kind.reads_source(), step.source),
                (kind == Kind::Reduce, step.destination),
            ]);
            let writes = cells(&[(kind.writes_destination(), step.destination)]);
            let sender = analysis.links.sender(index).map(|s| s.to_string()).unwrap_or_default();
            let range = step
                .operands()
                .last()
                .map(|(operand, _)| operand.range(step.count))
                .unwrap_or_default();
            let colour = match (kind.sends(), kind.receives(), kind.reads_source()) {
                _ if kind == Kind::Reduce => "adds",
                (_, true, true) => "adds",
                (_, true, false) => "receives",
                (true, ..) => "sends",
                _ => "copies",
            };
            let (classes, remarks) = marks.remove(&index).unwrap_or_default();
            let ((x, y), name, count) = (self.corner(index), algo.step_name(index), step.count);
            let label = format!("{} {range}", kind.name());
            let squeeze = if label.len() > 13 {
                r#" textLength="74" lengthAdjust="spacingAndGlyphs""#
            } else {
                ""
            };
            self.panel.add(format!(
                r#"<g class="step {colour}{classes}" data-step="{index}" data-count="{count}" data-reads="{reads}" data-writes="{writes}" data-sender="{sender}" transform="translate({x} {y})"><title>{name}: {label}{remarks}</title><rect width="{STEP_WIDTH}" height="{STEP_HEIGHT}" rx="4"/><text x="40" y="14"{squeeze}>{label}</text></g>"#
            ));
        }
    }
}

pub fn legend() -> Panel {
    let mut panel = Panel { height: 30, ..Panel::default() };
    let steps = ["sends", "receives", "adds", "copies"].map(|class| (class, class));
    let marks = [
        ("critical", "critical path"),
        ("error", "defect"),
        ("warning", "warning"),
        ("stuck", "never runs"),
    ];
    for (class, name) in steps.into_iter().chain(marks) {
        panel.add(format!(
            r#"<g class="key {class}" transform="translate({} 4)"><rect width="{STEP_WIDTH}" height="{STEP_HEIGHT}" rx="4"/><text x="40" y="14">{name}</text></g>"#,
            panel.width + 2
        ));
        panel.width += STEP_WIDTH + 10;
    }
    for class in ["message", "dependency"] {
        panel.add(format!(r#"<path class="key {class}" d="M{} 14h26"/>"#, panel.width + 6));
        panel.text("quiet", (panel.width + 38, 18), class);
        panel.width += 110;
    }
    panel
}

//! Draws latency and bandwidth against size, beside other runs and a plain copy.

use std::path::{Path, PathBuf};
use std::{fs, io};

use plotters::coord::Shift;
use plotters::prelude::*;
use ringfence_plan::Source;
use serde::Deserialize;

use super::report::Report;
use super::table::plain;
use crate::outcome::Stop;

/// Okabe and Ito's colours, which the colour-blind can tell apart.
const COLORS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const LIMIT_COLOR: RGBColor = RGBColor(150, 150, 150);

pub struct Plot {
    path: PathBuf,
    others: Vec<Series>,
}

#[derive(Clone)]
struct Series {
    label: String,
    /// Bytes and microseconds.
    points: Vec<(f64, f64)>,
    is_limit: bool,
}

/// What a plot needs of the JSON that `bench` prints.
#[derive(Deserialize)]
struct Stored {
    results: Vec<StoredRow>,
}

#[derive(Deserialize)]
struct StoredRow {
    bytes: f64,
    out_of_place_us: Option<f64>,
    in_place_us: Option<f64>,
    #[serde(default)]
    dtype: String,
    #[serde(default)]
    op: String,
    root: Option<usize>,
}

impl Plot {
    /// Fails now, rather than after a long sweep, if a file is unusable.
    pub fn new(path: &Path, beside: &[PathBuf]) -> Result<Self, Stop> {
        let folder =
            std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
            return Err(Stop::usage(format!("--plot writes SVG, so {path:?} must end in .svg")));
        }
        if !folder.is_some_and(|folder| folder.is_dir()) {
            return Err(Stop::usage(format!("the folder of {path:?} does not exist")));
        }
        let mut others = Vec::new();
        for file in beside {
            let stored = read(file).map_err(|error| {
                Stop::usage(format!("cannot read {file:?} as the JSON of a run: {error}"))
            })?;
            others.extend(series(&file.file_stem().unwrap_or_default().to_string_lossy(), &stored));
        }
        Ok(Self { path: path.to_owned(), others })
    }

    pub fn draw(&self, report: &Report) -> io::Result<()> {
        let own: Stored = serde_json::from_value(serde_json::to_value(report)?)?;
        let mut all = series(report.library.as_deref().unwrap_or("ringfence"), &own);
        let copies = report.results.iter().take(all.first().map_or(0, |first| first.points.len()));
        let points = copies.filter_map(|row| Some((row.bytes as f64, row.copy_us?))).collect();
        all.extend(self.others.iter().cloned());
        all.push(Series { label: "limit: a plain copy".into(), points, is_limit: true });
        all.iter_mut()
            .for_each(|series| series.points.retain(|&(bytes, us)| bytes > 0.0 && us > 0.0));

        let place = report.gpu.as_deref().unwrap_or("CPU");
        let title = format!("{}, {} ranks, {place}", report.collective, report.ranks);
        let mut svg = String::new();
        panels(&mut svg, &title, &all).map_err(io::Error::other)?;
        fs::write(&self.path, svg)
            .map_err(|error| io::Error::other(format!("cannot write {:?}: {error}", self.path)))
    }
}

fn read(file: &Path) -> io::Result<Stored> {
    Ok(serde_json::from_str(Source::read(file)?.text())?)
}

/// One series for each type, operator and root.
fn series(name: &str, run: &Stored) -> Vec<Series> {
    let groups: Vec<_> = run
        .results
        .chunk_by(|a, b| (&a.dtype, &a.op, a.root) == (&b.dtype, &b.op, b.root))
        .collect();
    let one = |rows: &&[StoredRow]| {
        let StoredRow { dtype, op, root, .. } = &rows[0];
        let root = root.map_or(String::new(), |root| format!(" root {root}"));
        let label = if groups.len() > 1 { &format!("{name} {dtype} {op}{root}") } else { name };
        let point = |row: &StoredRow| Some((row.bytes, row.out_of_place_us.or(row.in_place_us)?));
        Series {
            label: plain(label),
            points: rows.iter().filter_map(point).collect(),
            is_limit: false,
        }
    };
    groups.iter().map(one).collect()
}

type Drawn = Result<(), DrawingAreaErrorKind<io::Error>>;

fn panels(svg: &mut String, title: &str, all: &[Series]) -> Drawn {
    let page = SVGBackend::with_string(svg, (1100, 460)).into_drawing_area();
    page.fill(&WHITE)?;
    let (left, right) = page.titled(title, ("sans-serif", 22))?.split_horizontally(550);
    panel(&left, "latency (µs)", all, SeriesLabelPosition::UpperLeft, |_, us| us)?;
    panel(
        &right,
        "algorithm bandwidth (GB/s)",
        all,
        SeriesLabelPosition::LowerRight,
        |bytes, us| bytes / us / 1e3,
    )?;
    page.present()
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    name: &str,
    all: &[Series],
    legend: SeriesLabelPosition,
    y: fn(f64, f64) -> f64,
) -> Drawn {
    let points = |series: &Series| -> Vec<_> {
        series.points.iter().map(|&(bytes, us)| (bytes, y(bytes, us))).collect()
    };
    let (xs, ys): (Vec<_>, Vec<_>) = all.iter().flat_map(points).unzip();
    let span = |values: &[f64]| {
        let extreme = |pick| values.iter().copied().reduce(pick).unwrap_or(1.0).clamp(1e-9, 1e15);
        extreme(f64::min as fn(f64, f64) -> f64) / 1.5..extreme(f64::max) * 1.5
    };
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(span(&xs).log_scale().base(2.0), span(&ys).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 14))
        .x_desc("size")
        .y_desc(name)
        .x_labels(8)
        .x_label_formatter(&|&bytes| size_label(bytes))
        .y_label_formatter(&|&value| (value as f32).to_string())
        .draw()?;
    for (series, color) in all.iter().zip(COLORS.iter().cycle()) {
        let style = if series.is_limit { &LIMIT_COLOR } else { color }.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(series), style).point_size(2))?
            .label(&series.label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(legend)
        .label_font(("sans-serif", 14))
        .background_style(WHITE.mix(0.85))
        .draw()
}

fn size_label(bytes: f64) -> String {
    let power = ((bytes.max(1.0).log2() + 0.01) as usize / 10).min(3);
    format!("{:.0} {}", bytes / f64::from(1 << (10 * power)), ["B", "KiB", "MiB", "GiB"][power])
}

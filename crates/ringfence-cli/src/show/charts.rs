//! The traffic matrix, and the chart of predicted times.

use std::io;

use plotters::prelude::*;
use ringfence_plan::diagnostic::{counted, size};

use super::analysis::{Analysis, Prediction};
use super::svg::Panel;

const MOST_RANKS_IN_MATRIX: usize = 128;

/// Senders down the side, receivers along the top, and chunks in the cells.
pub fn traffic(analysis: &Analysis) -> Option<Panel> {
    let (ranks, links) = (analysis.algo.gpus.len(), &analysis.figures.links);
    let busiest = links.first().filter(|_| ranks <= MOST_RANKS_IN_MATRIX)?.chunks;
    let cell = (480 / ranks).clamp(5, 34);
    let (left, top, side) = (56, 42, ranks * cell);
    let mut panel = Panel { width: left + side + 10, height: top + side + 10, ..Panel::default() };
    panel.text("quiet middle", (left + side / 2, 14), "to rank");
    panel.text("quiet", (0, top - 6), "from rank");
    panel.add(format!(
        r#"<rect class="band" x="{left}" y="{top}" width="{side}" height="{side}"/>"#
    ));
    for rank in (0..ranks).step_by(24_usize.div_ceil(cell).next_power_of_two()) {
        let middle = rank * cell + cell / 2;
        panel.text("quiet middle", (left + middle, top - 6), &rank.to_string());
        panel.text("quiet end", (left - 6, top + middle + 4), &rank.to_string());
    }
    for link in links {
        let (x, y) = (left + link.to as usize * cell, top + link.from as usize * cell);
        let shade = 0.15 + 0.45 * link.chunks as f64 / busiest as f64;
        let load =
            format!("{} in {}", counted(link.chunks, "chunk"), counted(link.messages, "message"));
        panel.add(format!(
            r#"<rect class="link" x="{x}" y="{y}" width="{0}" height="{0}" opacity="{shade:.2}"><title>rank {1} to rank {2}: {load}</title></rect>"#,
            cell - 1, link.from, link.to
        ));
        if cell >= 24 {
            panel.text("load middle", (x + cell / 2, y + cell / 2 + 4), &link.chunks.to_string());
        }
    }
    Some(panel)
}

pub fn predicted(rows: &[Prediction]) -> io::Result<Option<Panel>> {
    let mut panel = Panel { width: 560, height: 340, ..Panel::default() };
    if rows.iter().all(|row| row.us == 0.0) {
        return Ok(None);
    }
    plot(&mut panel, rows).map_err(io::Error::other)?;
    Ok(Some(panel))
}

fn plot(panel: &mut Panel, rows: &[Prediction]) -> Result<(), DrawingAreaErrorKind<io::Error>> {
    let points = |time: fn(&Prediction) -> Option<f64>| -> Vec<_> {
        rows.iter().filter_map(|row| Some((row.bytes as f64, time(row)?))).collect()
    };
    let series = [
        ("this schedule", RGBColor(0, 114, 178), points(|row| Some(row.us))),
        ("built-in", RGBColor(213, 94, 0), points(|row| row.built_in_us)),
    ];
    let times = || series.iter().flat_map(|(_, _, points)| points).map(|point| point.1);
    let times = times().fold(f64::MAX, f64::min) / 2.0..times().fold(0.0, f64::max) * 2.0;
    let sizes = rows[0].bytes as f64..rows[rows.len() - 1].bytes as f64;
    let area = SVGBackend::with_string(&mut panel.body, (panel.width as u32, panel.height as u32));
    let area = area.into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(24)
        .x_label_area_size(24)
        .y_label_area_size(50)
        .build_cartesian_2d(sizes.log_scale().base(4.0), times.log_scale())?;
    let font = ("sans-serif", 14);
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(font)
        .x_labels(6)
        .x_label_formatter(&|&bytes| size(bytes.round() as u64))
        .y_label_formatter(&|&us| duration(us))
        .draw()?;
    for (name, colour, points) in series.into_iter().filter(|series| !series.2.is_empty()) {
        let style = colour.filled().stroke_width(2);
        let drawn = chart.draw_series(LineSeries::new(points, style).point_size(2))?;
        drawn.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(font)
        .background_style(WHITE)
        .draw()?;
    area.present()
}

/// To three figures, such as `28.4 µs`.
pub fn duration(us: f64) -> String {
    let (value, unit) = match us {
        ..999.5 => (us, "µs"),
        ..999_500.0 => (us / 1e3, "ms"),
        _ => (us / 1e6, "s"),
    };
    format!("{} {unit}", format!("{value:.2e}").parse::<f64>().unwrap_or(value))
}

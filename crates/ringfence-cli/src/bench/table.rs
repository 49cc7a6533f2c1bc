//! Prints a sweep as it goes: results on stdout, and progress on stderr.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::args::{Args, Device, Format};
use super::report::{Report, Row};

/// How often progress is written where stderr is a file.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

const CSV_COLUMNS: &str = "bytes,count,dtype,op,root,algorithm,out_of_place_us,in_place_us,\
    algbw_gbps,busbw_gbps,wrong,p50_us,p90_us,p99_us,max_us,copy_us,pair_bytes,pair_us,pair_wrong";

pub struct Printer<'a> {
    args: &'a Args,
    stdout: File,
    done: usize,
    rows: usize,
    logged: Instant,
    algorithm: String,
}

/// Takes stdout for the results alone. What else is written there, such as NCCL's log, goes to stderr.
pub fn take_stdout() -> io::Result<File> {
    let stdout = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok(stdout.into())
}

impl<'a> Printer<'a> {
    pub fn new(args: &'a Args, stdout: File, rows: usize) -> Self {
        Self { args, stdout, done: 0, rows, logged: Instant::now(), algorithm: String::new() }
    }

    pub fn begin(&mut self, report: &Report) -> io::Result<()> {
        match self.args.format {
            Format::Text => self.print(&self.heading(report)),
            Format::Csv => self.print(&format!("{CSV_COLUMNS}\n")),
            Format::Json => self.print(""),
        }
    }

    pub fn row(&mut self, row: &Row) -> io::Result<()> {
        self.done += 1;
        let mut text = String::new();
        match self.args.format {
            Format::Text => {
                if self.algorithm != row.algorithm {
                    self.algorithm.clone_from(&row.algorithm);
                    text += &format!("# algorithm: {}\n", plain(&row.algorithm));
                }
                text += &format!("{}\n", line(row));
            }
            Format::Csv => text += &format!("{}\n", csv_line(row)?),
            Format::Json => {}
        }
        self.print(&text)
    }

    pub fn end(mut self, report: &Report) -> io::Result<()> {
        match self.args.format {
            Format::Text => self.print(&summary(report)),
            Format::Json => self.print(&format!("{}\n", serde_json::to_string(report)?)),
            Format::Csv => Ok(()),
        }
    }

    fn print(&mut self, text: &str) -> io::Result<()> {
        let mut stderr = io::stderr();
        let live = stderr.is_terminal();
        if live {
            let _ = write!(stderr, "\r\x1b[K");
        }
        self.stdout.write_all(text.as_bytes())?;
        if self.done < self.rows && (live || self.logged.elapsed() > LOG_INTERVAL) {
            self.logged = Instant::now();
            let end = if live { '\r' } else { '\n' };
            let _ = write!(stderr, "measured {} of {} rows{end}", self.done, self.rows);
        }
        Ok(())
    }

    /// Up to the extra columns, the layout is that of nccl-tests, for the programs that read it.
    fn heading(&self, report: &Report) -> String {
        let Report { collective, ranks, .. } = report;
        let args = self.args;
        let version = env!("CARGO_PKG_VERSION");
        let library = report.library.clone().unwrap_or(format!("ringfence {version}"));
        let place = match args.device {
            Device::Cpu => "the CPU",
            Device::Cuda => report.gpu.as_deref().unwrap_or_default(),
        };
        let beside =
            report.pair_collective.as_ref().map_or(String::new(), |c| format!(" beside {c}"));
        let mut text = format!(
            "# {}: {collective}{beside} with {ranks} ranks on {place}\n\
             # warmup iters: {} iters: {} validation: {} graph: {}\n#\n",
            plain(&library),
            args.warmup_calls(),
            args.iters,
            args.check,
            args.cudagraph
        );
        let mut extra = Vec::new();
        if args.percentiles {
            extra.extend(["p50", "p90", "p99", "max"].map(|name| (name, "(us)")));
        }
        if args.limit || args.plot.is_some() {
            extra.push(("copy", "(us)"));
        }
        if args.pair {
            extra.extend([("pair_size", "(B)"), ("pair_time", "(us)"), ("#wrong", "")]);
        }
        let (extra_names, extra_units): (Vec<_>, Vec<_>) = extra.into_iter().unzip();
        let title = |first: [&str; 5], side: [&str; 4], extra: &[&str]| {
            let cells = [&first[..], &side, &side, extra].concat();
            format!("#{}\n", columns(&cells)[1..].trim_end())
        };
        text += &format!("#{:>75}{:>33}\n", "out-of-place", "in-place");
        text += &title(
            ["size", "count", "type", "redop", "root"],
            ["time", "algbw", "busbw", "#wrong"],
            &extra_names,
        );
        text + &title(
            ["(B)", "(elements)", "", "", ""],
            ["(us)", "(GB/s)", "(GB/s)", ""],
            &extra_units,
        )
    }
}

fn columns(cells: &[impl AsRef<str>]) -> String {
    let widths = [12, 12, 8, 6, 6, 7, 7, 7, 6, 7, 7, 7, 6].into_iter().chain(std::iter::repeat(9));
    let cells = cells.iter().zip(widths).map(|(cell, width)| format!("{:>width$}", cell.as_ref()));
    cells.collect::<Vec<_>>().join("  ")
}

fn line(row: &Row) -> String {
    let root = row.root.map_or("-1".into(), |root| root.to_string());
    let mut cells =
        vec![row.bytes.to_string(), row.count.to_string(), row.dtype.into(), row.op.into(), root];
    let wrong = |wrong: Option<u64>| wrong.map_or("N/A".into(), |wrong| wrong.to_string());
    for side in row.sides {
        cells.extend(side.map_or(["N/A"; 4].map(String::from), |side| {
            let [algbw, busbw] =
                [side.algbw_gbps, side.busbw_gbps].map(|gbps| format!("{gbps:.2}"));
            [time(side.us), algbw, busbw, wrong(side.wrong)]
        }));
    }
    let percentiles = row.percentiles.iter().flat_map(|p| [p.p50_us, p.p90_us, p.p99_us, p.max_us]);
    cells.extend(percentiles.chain(row.copy_us).map(time));
    if let Some(pair) = &row.pair {
        cells.extend([
            pair.bytes.to_string(),
            time(pair.out_of_place_us.unwrap_or(0.0)),
            wrong(pair.wrong),
        ]);
    }
    columns(&cells)
}

fn time(us: f64) -> String {
    let decimals = [1.0, 100.0, 10_000.0].iter().filter(|&&bound| us < bound).count();
    format!("{us:.decimals$}")
}

fn summary(report: &Report) -> String {
    let sides: Vec<_> = report.results.iter().flat_map(|row| row.sides).flatten().collect();
    let mean = sides.iter().map(|side| side.busbw_gbps).sum::<f64>() / sides.len() as f64;
    let verdict = match report.wrong() {
        _ if sides.iter().all(|side| side.wrong.is_none()) => "N/A".into(),
        0 => "0 OK".into(),
        wrong => format!("{wrong} FAILED"),
    };
    format!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {mean:.4}\n#\n")
}

fn csv_line(row: &Row) -> io::Result<String> {
    let json = serde_json::to_value(row)?;
    let cell = |name: &str| {
        let value = match name.strip_prefix("pair_") {
            Some("us") => &json["pair"]["out_of_place_us"],
            Some(name) => &json["pair"][name],
            None => json.get(name).unwrap_or(&json["percentiles"][name]),
        };
        match value {
            Value::Null => String::new(),
            Value::String(text) => csv_text(text),
            number => number.to_string(),
        }
    };
    Ok(CSV_COLUMNS.split(',').map(cell).collect::<Vec<_>>().join(","))
}

/// A schedule's name must stay one cell of text, even in a spreadsheet.
fn csv_text(text: &str) -> String {
    let formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    let text = format!("{}{}", if formula { "'" } else { "" }, plain(text));
    if text.contains([',', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

/// Without characters that a terminal would act on.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

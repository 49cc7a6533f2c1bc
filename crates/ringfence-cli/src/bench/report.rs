//! The figures of a sweep, in the shape of its JSON.

use ringfence::raw::Placement;
use serde::Serialize;

use super::args::{Args, Device};
use super::layout::Case;
use super::names;

#[derive(Serialize)]
pub struct Report {
    pub collective: String,
    pub ranks: usize,
    pub device: Device,
    /// Rank 0's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub library: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pair_collective: Option<String>,
    pub results: Vec<Row>,
}

#[derive(Default, Serialize)]
pub struct Row {
    pub bytes: usize,
    pub count: usize,
    pub dtype: &'static str,
    pub op: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<usize>,
    /// This and the bandwidths are those of the first placement that was run.
    pub algorithm: String,
    pub out_of_place_us: Option<f64>,
    pub in_place_us: Option<f64>,
    pub algbw_gbps: f64,
    pub busbw_gbps: f64,
    pub wrong: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub percentiles: Option<Percentiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pair: Option<Box<Row>>,
    /// Out of place and in place.
    #[serde(skip)]
    pub sides: [Option<Side>; 2],
}

pub struct Measurement {
    pub mean_us: f64,
    pub wrong: Option<u64>,
    pub percentiles: Option<Percentiles>,
}

#[derive(Clone, Copy)]
pub struct Side {
    pub us: f64,
    pub algbw_gbps: f64,
    pub busbw_gbps: f64,
    pub wrong: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

impl Report {
    pub fn new(args: &Args, ranks: usize, gpu: Option<String>) -> Self {
        Self {
            collective: args.collective.to_string(),
            ranks,
            device: args.device,
            gpu,
            library: args.library.as_ref().map(|path| path.display().to_string()),
            pair_collective: args.second_collective().map(|second| second.to_string()),
            results: Vec::new(),
        }
    }

    pub fn wrong(&self) -> u64 {
        let rows = self.results.iter().flat_map(|row| [Some(row), row.pair.as_deref()]);
        rows.filter_map(|row| row?.wrong).sum()
    }
}

impl Row {
    pub fn new(case: &Case) -> Self {
        Self {
            bytes: case.bytes(),
            count: case.count,
            dtype: names::name(names::TYPES, case.dtype),
            op: case.op.map_or("none", |op| names::name(names::OPS, op)),
            root: case.root,
            ..Self::default()
        }
    }

    pub fn record(
        &mut self,
        case: &Case,
        placement: Placement,
        found: Measurement,
        algorithm: String,
    ) {
        let Measurement { mean_us: us, wrong, percentiles } = found;
        let algbw_gbps = self.bytes as f64 / us.max(f64::MIN_POSITIVE) / 1e3;
        let busbw_gbps = algbw_gbps * case.collective.bus_factor(case.ranks);
        if self.sides.iter().all(Option::is_none) {
            (self.algbw_gbps, self.busbw_gbps) = (algbw_gbps, busbw_gbps);
            (self.algorithm, self.percentiles) = (algorithm, percentiles);
        }
        self.wrong = wrong.map(|wrong| wrong + self.wrong.unwrap_or(0));
        let (time, side) = match placement {
            Placement::OutOfPlace => (&mut self.out_of_place_us, &mut self.sides[0]),
            Placement::InPlace => (&mut self.in_place_us, &mut self.sides[1]),
        };
        (*time, *side) = (Some(us), Some(Side { us, algbw_gbps, busbw_gbps, wrong }));
    }
}

impl Percentiles {
    /// By nearest rank. There must be a sample.
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let at = |percent: usize| samples[(samples.len() * percent).div_ceil(100) - 1];
        Self { p50_us: at(50), p90_us: at(90), p99_us: at(99), max_us: at(100) }
    }
}

#[cfg(test)]
mod tests {
    use super::Percentiles;

    #[test]
    fn percentiles_are_samples_of_the_nearest_rank() {
        let found = Percentiles::of((1..=200).rev().map(f64::from).collect());
        assert_eq!(
            found,
            Percentiles { p50_us: 100.0, p90_us: 180.0, p99_us: 198.0, max_us: 200.0 }
        );
        assert_eq!(Percentiles::of(vec![3.0]).p50_us, 3.0);
    }
}

//! `ringfence tune`: times each way of running each collective at each size, and keeps the best.

mod trial;

use std::io::{self, Write};
use std::path::PathBuf;

use ringfence::raw::{CallKind, Pick, Rule, Tuning, tuning_text};
use serde_json::json;

use self::trial::{Finding, Trial};
use crate::outcome::{Format, Outcome, Status, Stop};
use crate::{bench, launch};

#[derive(clap::Args)]
pub struct Args {
    /// The collectives to tune [default: all that run as plans].
    #[arg(value_parser = parse_collective)]
    collectives: Vec<CallKind>,
    /// The sizes of communicator to tune for.
    #[arg(long, value_delimiter = ',', default_value = "2", value_parser = launch::parse_ranks)]
    ranks: Vec<usize>,
    /// The largest size to measure. Calls beyond it follow the choice made there.
    #[arg(short = 'e', long, default_value = "16M", value_parser = bench::parse_size)]
    maxbytes: usize,
    /// The file to write. Name it in RINGFENCE_TUNING to use it.
    #[arg(short, long, default_value = "ringfence-tuning.json")]
    output: PathBuf,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

fn tunable() -> impl Iterator<Item = CallKind> {
    CallKind::ALL.iter().copied().filter(|kind| kind.collective().is_some())
}

fn parse_collective(text: &str) -> Result<CallKind, String> {
    let names = || Vec::from_iter(tunable().map(|kind| kind.to_string())).join(", ");
    tunable()
        .find(|kind| kind.to_string() == text)
        .ok_or_else(|| format!("expected one of {}", names()))
}

pub fn main(args: Args) -> Outcome {
    let cannot_write =
        |error| Stop::usage(format!("cannot write {}: {error}", args.output.display()));
    // The old file stays whole until the new one is, and a bad path is refused before the long part.
    let folder = args.output.parent().filter(|folder| !folder.as_os_str().is_empty());
    let mut file = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))
        .tempfile_in(folder.unwrap_or(".".as_ref()))
        .map_err(|error| cannot_write(error.kind().to_string()))?;

    let kinds =
        if args.collectives.is_empty() { tunable().collect() } else { args.collectives.clone() };
    let (mut out, mut rules, mut rows) = (io::stdout().lock(), Vec::new(), Vec::new());
    if args.format == Format::Text {
        writeln!(
            out,
            "{:<15} {:>5} {:>10} {:>11} {:>11}  best",
            "collective", "ranks", "bytes", "default us", "best us"
        )?;
    }
    for (&ranks, &kind) in
        args.ranks.iter().flat_map(|ranks| kinds.iter().map(move |kind| (ranks, kind)))
    {
        let findings =
            Trial { kind, ranks, max_bytes: args.maxbytes }.run().map_err(Stop::failure)?;
        for Finding { bytes, default_us, best_us, pick } in &findings {
            let best = describe(pick);
            if args.format == Format::Text {
                writeln!(
                    out,
                    "{kind:<15} {ranks:>5} {bytes:>10} {default_us:>11.2} {best_us:>11.2}  {best}"
                )?;
            }
            rows.push(json!({
                "collective": kind.to_string(), "ranks": ranks, "bytes": bytes,
                "default_us": default_us, "best_us": best_us, "best": best,
            }));
        }
        rules.extend(rules_for(kind, ranks, &findings));
    }

    file.write_all(tuning_text(&Tuning(rules)).as_bytes())
        .map_err(|error| cannot_write(error.to_string()))?;
    file.persist(&args.output).map_err(|failed| cannot_write(failed.error.to_string()))?;
    match args.format {
        Format::Text => writeln!(
            out,
            "Wrote {}. Name it in RINGFENCE_TUNING to use it.",
            args.output.display()
        )?,
        Format::Json => {
            writeln!(out, "{}", json!({"file": args.output.to_string_lossy(), "results": rows}))?
        }
    }
    Ok(Status::Success)
}

fn describe(pick: &Pick) -> String {
    match pick {
        Pick::BuiltIn(choice) => {
            format!("{}, slices of {} KiB", choice.algorithm.name(), choice.slice_bytes >> 10)
        }
        Pick::Schedule(name) => format!("schedule {name:?}"),
    }
}

/// One rule for each run of sizes with the same winner, reaching halfway to the next size measured.
fn rules_for(kind: CallKind, ranks: usize, findings: &[Finding]) -> Vec<Rule> {
    let ends = findings
        .windows(2)
        .map(|pair| Some((pair[0].bytes as f64 * pair[1].bytes as f64).sqrt() as u64));
    let rule = |(finding, max_bytes): (&Finding, _)| Rule {
        kind,
        ranks,
        max_bytes,
        pick: finding.pick.clone(),
    };
    let rules = Vec::from_iter(findings.iter().zip(ends.chain([None])).map(rule));
    rules.chunk_by(|a, b| a.pick == b.pick).filter_map(|run| run.last().cloned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_with_one_winner_share_a_rule_and_the_last_has_no_limit() {
        let finding = |(bytes, name): (usize, &str)| Finding {
            bytes,
            default_us: 2.0,
            best_us: 1.0,
            pick: Pick::Schedule(name.into()),
        };
        let rules = rules_for(
            CallKind::Reduce,
            2,
            &[(16, "a"), (64, "a"), (256, "b"), (1024, "b")].map(finding),
        );
        let found = Vec::from_iter(rules.iter().map(|rule| (rule.max_bytes, describe(&rule.pick))));
        assert_eq!(found, [(Some(128), "schedule \"a\"".into()), (None, "schedule \"b\"".into())]);
    }
}

//! The verdicts of an outside corpus of schedules, where it lies beside the project.

use std::io::Write;
use std::path::Path;

use ringfence_plan::Source;
use ringfence_plan::msccl::{Runtime, check};

#[test]
fn every_verdict_and_bounded_fifo_label_matches() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/msccl/corpus");
    let Ok(manifest) = std::fs::read_to_string(corpus.join("MANIFEST.tsv")) else {
        // Written directly, since the test harness hides `eprintln!`.
        let _ = writeln!(std::io::stderr(), "SKIPPED: no corpus at {}", corpus.display());
        return;
    };
    let mut disagreements = Vec::new();
    for row in manifest.lines().skip(1) {
        let fields: Vec<_> = row.split('\t').collect();
        let source = Source::read(&corpus.join(fields[0])).unwrap();
        let report = check(&source);
        let (bounded, mut diagnostics) = report.review();
        if [report.verdict.name(), bounded.name()] != fields[3..5] {
            disagreements.push(format!("{row}\n  but {:?}, {bounded:?}", report.verdict));
        }
        if let Some((algo, _)) = &report.schedule {
            diagnostics.extend(Runtime::Rccl.review(algo));
        }
        for diagnostic in diagnostics {
            let line = diagnostic.line(&source).unwrap();
            assert!(diagnostic.render(&source, false).contains(&format!(".xml:{line}:")), "{row}");
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
}

//! Everything that `ringfence check` does with a file's bytes.
#![no_main]

use ringfence_plan::Source;
use ringfence_plan::msccl::{Runtime, check};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let source = Source::new("fuzz.xml", bytes);
    let report = check(&source);
    let (_, mut diagnostics) = report.review();
    if let Some((algo, _)) = &report.schedule {
        diagnostics.extend(Runtime::ALL[bytes.len() % Runtime::ALL.len()].review(algo));
        let rewritten = check(&Source::new("again.xml", algo.to_string()));
        assert_eq!(rewritten.verdict, report.verdict);
    }
    for diagnostic in diagnostics {
        assert!(diagnostic.line(&source).is_some());
        assert!(!diagnostic.render(&source, false).contains('\u{1b}'));
    }
});

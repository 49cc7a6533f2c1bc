use std::collections::BTreeMap;

use super::{Finding, Job, Rule, Signs, Weight, rank_exception, sticky};

pub static RULE: Rule = Rule {
    id: "device-assert",
    reason: "A check inside a GPU kernel failed, most often on an index or a label out of range.",
    fix: "Fix the input that the assertion describes. Run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, \
          for a stack trace of the call at fault.",
    signs: &[&ASSERTION, &TRIGGERED],
    judge,
};

/// One line for each thread that failed. It names no rank.
static ASSERTION: Signs = Signs::proof(&["], thread: [{}] Assertion `{check}` failed"]);

static TRIGGERED: Signs =
    Signs::proof(&["device-side assert triggered", "CUDA_ERROR_ASSERT", "Device-side assertion `"]);

fn judge(job: &Job<'_>) -> Option<Finding> {
    let (assertions, triggered) = (job.standing(&ASSERTION), job.before_timeouts(&TRIGGERED));
    if triggered.is_empty() && job.saw(&TRIGGERED) {
        return None;
    }
    // The next call to fail may be a library's, which does not name the assertion.
    let mut lines = triggered;
    if lines.is_empty() && !assertions.is_empty() {
        lines = [job.standing(&rank_exception::GPU_LIBRARY_ERROR), assertions.clone()].concat();
    }
    let mut finding = sticky::finding(job, Weight::Assertion, &lines)?;
    let mut floods = BTreeMap::new();
    for line in &assertions {
        floods.entry(line.get("check").unwrap_or_default()).or_insert((*line, 0)).1 += line.count;
    }
    for (check, (line, count)) in floods.into_iter().take(2) {
        finding.evidence.retain(|quote| quote.line != line.first.line);
        finding.evidence.insert(0, line.quote(job.files));
        finding.notes.insert(
            0,
            format!(
                "Assertion `{check}` failed in {count} GPU thread{}.",
                if count == 1 { "" } else { "s" }
            ),
        );
    }
    Some(finding)
}

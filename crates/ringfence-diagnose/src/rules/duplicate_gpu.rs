use std::collections::BTreeSet;

use super::{Finding, Job, Rule, Sighting, Signs, Weight};

pub static RULE: Rule = Rule {
    id: "duplicate-gpu",
    reason: "Two ranks use the same GPU, which NCCL refuses.",
    fix: "Call `torch.cuda.set_device(local_rank)` before the first collective, start no more ranks on a \
          host than it has GPUs, and check CUDA_VISIBLE_DEVICES.",
    signs: &[&PAIR, &UNNAMED],
    judge,
};

static PAIR: Signs = Signs::proof(&["Duplicate GPU detected{ }: rank{#one} and rank{#other}"]);
static UNNAMED: Signs =
    Signs::proof(&["Duplicate GPU detected", "Multiple Ranks are using the same GPU"]);

fn judge(job: &Job<'_>) -> Option<Finding> {
    let finding = Finding::quoting(job, Weight::Environment, &job.standing(&UNNAMED))?;
    // NCCL gives the writer first, and numbers both within their communicator.
    let is_global =
        |line: &Sighting| job.rank_of(line).is_none_or(|rank| line.number("one") == Some(rank));
    let pairs = job.seen(&PAIR);
    let sharing = if !pairs.is_empty() && pairs.iter().all(is_global) {
        pairs
            .iter()
            .flat_map(|line| ["one", "other"].map(|side| line.number(side)))
            .flatten()
            .collect()
    } else {
        job.ranks_of(job.seen(&UNNAMED))
    };
    Some(finding.blaming(strays(job, &sharing)))
}

/// Those among `sharing` that are off the device of their local rank.
fn strays(job: &Job<'_>, sharing: &BTreeSet<u32>) -> BTreeSet<u32> {
    let places = &job.roster.places;
    let mut first_on_host = foldhash::HashMap::default();
    for (&rank, place) in places.iter().filter(|_| job.roster.spans_hosts) {
        first_on_host
            .entry(place.host)
            .and_modify(|first| *first = rank.min(*first))
            .or_insert(rank);
    }
    let is_at_home = |&rank: &u32| {
        let place = places.get(&rank).copied().unwrap_or_default();
        let local = place
            .local
            .unwrap_or(rank.saturating_sub(*first_on_host.get(&place.host).unwrap_or(&0)));
        // A rank that never chose a device is on the first.
        place.device.unwrap_or(0) == local
    };
    let strays: BTreeSet<_> = sharing.iter().copied().filter(|rank| !is_at_home(rank)).collect();
    if sharing.len() < 2 { BTreeSet::new() } else { strays }
}

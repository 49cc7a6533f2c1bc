//! All that the input says of one job, and the questions that rules ask of it.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::clock::Moment;
use super::exits::{self, Ending, Exit};
use super::finding::{Finding, Weight};
use super::flight::Dump;
use super::origin::Origin;
use super::roster::Roster;
use super::scan::STEPS_TO_SURVIVE;
use super::signs::{Mark, Raised, Sighting, Signs, Strength};
use super::store::Store;
use super::symptoms::{
    FAILURE, INIT_BEGUN, INIT_DONE, PEER_LOST, RAISED_BY_LIBRARY, STORE_LOST, STORE_TIMEOUT,
    TIMEOUT,
};
use crate::rules::rank_exception::EXCEPTION;

pub type Lines<'j> = Vec<&'j Sighting>;

pub struct Job<'j> {
    pub files: &'j [String],
    pub dumps: &'j [Dump],
    pub roster: Roster,
    pub exits: Vec<Exit<'j>>,
    /// The lines that show that the job failed.
    pub failures: Lines<'j>,
    /// The lines in which a rank reports a failure of communication.
    pub complaints: Lines<'j>,
    store: &'j Store,
    ends: &'j [Mark],
    /// For each file, where its failures are, in order.
    stops: HashMap<u32, Vec<Mark>>,
    first_timeouts: HashMap<u32, Moment>,
    first_complaints: HashMap<u32, Moment>,
    last_inits: HashMap<u32, u64>,
    ends_in_exception: bool,
}

impl<'j> Job<'j> {
    pub fn new(store: &'j Store, files: &'j [String], ends: &'j [Mark], dumps: &'j [Dump]) -> Self {
        let mut job = Self {
            files,
            dumps,
            roster: Roster::new(store, files),
            exits: exits::all(store),
            failures: Vec::new(),
            complaints: Vec::new(),
            store,
            ends,
            stops: HashMap::default(),
            first_timeouts: HashMap::default(),
            first_complaints: HashMap::default(),
            last_inits: store
                .seen(&INIT_DONE)
                .iter()
                .map(|line| (line.first.file, line.first.line))
                .collect(),
            ends_in_exception: false,
        };
        job.exits.retain(|exit| !job.roster.contradicts(&exit.who));
        let mut failures: Lines<'j> = [&TIMEOUT, &FAILURE, &exits::SENT_TO_ALL]
            .into_iter()
            .flat_map(|signs| store.seen(signs))
            .collect();
        failures.extend(job.exits.iter().map(|exit| exit.sighting));
        failures
            .extend(store.seen(&EXCEPTION).iter().filter(|line| line.raised == Raised::Uncaught));
        for line in &failures {
            job.stops.entry(line.first.file).or_default().push(line.last);
        }
        job.stops.values_mut().for_each(|marks| marks.sort_by_key(|mark| mark.line));

        let raised = [&STORE_TIMEOUT, &STORE_LOST, &RAISED_BY_LIBRARY]
            .into_iter()
            .flat_map(|signs| store.seen(signs));
        let raised = raised.filter(|line| line.raised != Raised::No);
        let mut complaints: Lines<'j> =
            raised.chain(store.seen(&PEER_LOST)).filter(|line| !job.survived(line)).collect();
        failures.extend(&complaints);
        complaints.extend(store.seen(&TIMEOUT));
        job.first_timeouts = job.first_by_rank(store.seen(&TIMEOUT));
        job.first_complaints = job.first_by_rank(complaints.iter().copied());
        let is_last = |line| !job.survived(line) && !job.initialised_after(line);
        let ends_in_exception = store.seen(&EXCEPTION).iter().any(is_last);
        Self { failures, complaints, ends_in_exception, ..job }
    }

    pub fn first_by_rank(
        &self,
        lines: impl IntoIterator<Item = &'j Sighting>,
    ) -> HashMap<u32, Moment> {
        let mut firsts = HashMap::<u32, Moment>::default();
        for (line, rank) in lines.into_iter().filter_map(|line| Some((line, self.rank_of(line)?))) {
            let first = firsts.entry(rank).or_insert(line.first);
            if line.first.precedes(*first) {
                *first = line.first;
            }
        }
        firsts
    }

    pub fn failed(&self) -> bool {
        !self.failures.is_empty() || self.ends_in_exception || self.never_initialised()
    }

    pub fn never_initialised(&self) -> bool {
        self.saw(&INIT_BEGUN) && !self.saw(&INIT_DONE) && !self.made_progress()
    }

    /// Whether NCCL finished a communicator later in the same file.
    pub fn initialised_after(&self, line: &Sighting) -> bool {
        self.last_inits.get(&line.first.file).is_some_and(|&init| init > line.last.line)
    }

    /// Whether the logs show any real work done.
    pub fn made_progress(&self) -> bool {
        self.ends.iter().any(|end| end.progress >= STEPS_TO_SURVIVE)
    }

    pub fn seen(&self, signs: &'static Signs) -> &'j [Sighting] {
        self.store.seen(signs)
    }

    pub fn saw(&self, signs: &'static Signs) -> bool {
        !self.seen(signs).is_empty()
    }

    /// The sightings that the job did not get over.
    pub fn standing(&self, signs: &'static Signs) -> Lines<'j> {
        let failed = self.failed();
        let stands = |line: &&Sighting| {
            // A log may end, or a job hang, right after NCCL's warning.
            let is_last_word = || line.text.contains("NCCL WARN") && !self.initialised_after(line);
            signs.strength == Strength::Proof
                || (failed || line.raised != Raised::No || is_last_word()) && !self.survived(line)
        };
        self.seen(signs).iter().filter(stands).collect()
    }

    /// Whether the job went on working between `line` and its next failure.
    pub fn survived(&self, line: &Sighting) -> bool {
        let file = line.first.file;
        let stops = self.stops.get(&file).map_or(&[][..], Vec::as_slice);
        let next = stops.get(stops.partition_point(|stop| stop.line < line.last.line));
        let progress = next.unwrap_or(&self.ends[file as usize]).progress;
        line.raised != Raised::Uncaught && progress >= line.last.progress + STEPS_TO_SURVIVE
    }

    pub fn rank_of(&self, line: &Sighting) -> Option<u32> {
        self.roster.rank_of(&line.subject)
    }

    pub fn ranks_of(&self, lines: impl IntoIterator<Item = &'j Sighting>) -> BTreeSet<u32> {
        lines.into_iter().filter_map(|line| self.rank_of(line)).collect()
    }

    /// Whether this rank had timed out before. Its aborted collective then left garbage behind.
    pub fn follows_own_timeout(&self, line: &Sighting) -> bool {
        let timeout = self.rank_of(line).and_then(|rank| self.first_timeouts.get(&rank));
        timeout.is_some_and(|timeout| timeout.precedes(line.first))
    }

    pub fn follows_own_complaint(&self, line: &Sighting) -> bool {
        let complaint = self.rank_of(line).and_then(|rank| self.first_complaints.get(&rank));
        complaint.is_some_and(|complaint| complaint.precedes(line.first))
    }

    pub fn complained(&self, rank: u32) -> bool {
        self.first_complaints.contains_key(&rank)
    }

    /// The ranks that did not complain, if each complaint's rank is known.
    pub fn silent_ranks(&self, complaints: &[&'j Sighting]) -> Vec<u32> {
        let ranks = self.ranks_of(complaints.iter().copied());
        let is_whole =
            !self.store.overflowed && !complaints.iter().any(|line| line.stands_for_many);
        if ranks.is_empty() || !is_whole { Vec::new() } else { self.roster.others(&ranks) }
    }

    /// The one rank that ended by itself without a complaint, if no unlabelled one could be its.
    pub fn lone_quitter(&self) -> Option<u32> {
        let is_anonymous =
            |line: &&Sighting| line.raised == Raised::Traced && self.rank_of(line).is_none();
        let quit = self
            .exits
            .iter()
            .filter(|exit| matches!(exit.ending, Ending::Status | Ending::Aborted));
        let ranks = quit.filter_map(|exit| self.roster.rank_of(&exit.who));
        only(ranks.filter(|&rank| !self.complained(rank)))
            .filter(|_| !self.complaints.iter().any(is_anonymous))
    }

    /// The ranks that `subjects` are. Empty where some are others that have no known number.
    pub fn ranks_behind(&self, subjects: impl IntoIterator<Item = Origin>) -> BTreeSet<u32> {
        let (mut ranks, mut unknown) = (BTreeSet::new(), Vec::new());
        for subject in subjects {
            match self.roster.rank_of(&subject) {
                Some(rank) => drop(ranks.insert(rank)),
                None => unknown.push(subject),
            }
        }
        if let Some(rank) = only(ranks.iter().copied()) {
            let pids: HashSet<_> = unknown.iter().filter_map(|origin| origin.pid).collect();
            if pids.len() > 1 || !unknown.iter().all(|origin| self.roster.may_be(origin, rank)) {
                ranks.clear();
            }
        }
        ranks
    }

    /// A finding that quotes `lines` and blames whom they are about. `None` without any.
    pub fn finding(&self, weight: Weight, lines: &[&'j Sighting]) -> Option<Finding> {
        let mut ranks = self.ranks_behind(lines.iter().map(|line| line.subject));
        let traced: u64 =
            lines.iter().filter(|line| line.raised == Raised::Traced).map(|line| line.count).sum();
        let raised_once =
            traced == 1 || traced == 0 && lines.iter().any(|line| line.raised == Raised::Uncaught);
        if raised_once && lines.iter().all(|line| self.rank_of(line).is_none()) {
            let fits =
                |&rank: &u32| lines.iter().all(|line| self.roster.may_be(&line.subject, rank));
            let silent = only(self.silent_ranks(&self.complaints));
            ranks.extend(silent.into_iter().chain(self.lone_quitter()).find(fits));
        }
        if ranks.len() == 1 && lines.iter().any(|line| line.stands_for_many) {
            ranks.clear();
        }
        Some(Finding::quoting(self, weight, lines)?.blaming(ranks))
    }

    /// The finding that the standing sightings of `signs` make.
    pub fn find(&self, weight: Weight, signs: &'static Signs) -> Option<Finding> {
        self.finding(weight, &self.standing(signs))
    }

    /// The standing sightings of `signs` that are not the debris of a timeout.
    pub fn before_timeouts(&self, signs: &'static Signs) -> Lines<'j> {
        let mut lines = self.standing(signs);
        lines.retain(|line| !self.follows_own_timeout(line));
        lines
    }
}

/// The value that all of `items` have, if there are any.
pub fn only<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    let first = items.next()?;
    items.all(|item| item == first).then_some(first)
}

/// Those who differ from the largest party. Nobody, where no party is the largest.
pub fn minority<W: Ord, V: Eq + std::hash::Hash>(
    votes: impl IntoIterator<Item = (W, V)>,
) -> BTreeSet<W> {
    let mut parties = HashMap::<V, BTreeSet<W>>::default();
    for (who, value) in votes {
        parties.entry(value).or_default().insert(who);
    }
    let mut parties: Vec<_> = parties.into_values().collect();
    parties.sort_by_key(BTreeSet::len);
    match parties.pop() {
        Some(largest) if parties.last().is_some_and(|next| next.len() < largest.len()) => {
            parties.into_iter().flatten().collect()
        }
        _ => BTreeSet::new(),
    }
}

//! Admission's rules: who may start, who is next, and how each run stands.
//!
//! Everything here follows from the fleet file and the stored upgrades, so a restart loses nothing.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{
    change::{Change, run_changes},
    names::{ClusterName, RolloutName, RunNumber, UpgradeId, some_of},
    rollout::{Member, Rules},
    run::{Run, RunPhase, WaveState},
    schedule::later,
    state::State,
    upgrade::{Phase, Upgrade},
    wait::{Reason, Wait},
};

/// How long first starts wait for every member to be looked at, which may bring a failure to light.
const CENSUS: Duration = Duration::from_secs(5);

/// How long a free slot is kept for the member whose turn it is, while it takes a fresh look.
const TURN: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct Ledger {
    state: State,
    books: BTreeMap<RolloutName, Book>,
}

/// Running totals for one rollout, so that no event needs a pass over the fleet.
#[derive(Debug)]
struct Book {
    rules: Arc<Rules>,
    run: RunNumber,
    members: Arc<[Member]>,
    positions: HashMap<UpgradeId, usize>,
    census_ends: Option<Timestamp>,
    unseen: BTreeSet<usize>,
    /// Members that have not reached an end.
    open: BTreeSet<usize>,
    /// Members that ended on some other version, and not ahead.
    missed: BTreeSet<usize>,
    /// Members that lack only a slot, with the time at which each was called.
    queue: BTreeMap<usize, Option<Timestamp>>,
    /// These two also hold targets that the file no longer lists.
    flying: BTreeSet<UpgradeId>,
    failed: BTreeSet<UpgradeId>,
}

fn put<T: Ord + Clone>(set: &mut BTreeSet<T>, item: &T, present: bool) {
    if present {
        set.insert(item.clone());
    } else {
        set.remove(item);
    }
}

impl Book {
    fn record(&mut self, id: &UpgradeId, upgrade: Option<&Upgrade>) {
        put(&mut self.flying, id, upgrade.is_some_and(|upgrade| upgrade.in_flight().is_some()));
        let current = upgrade.filter(|upgrade| upgrade.run == self.run);
        put(&mut self.failed, id, current.is_some_and(Upgrade::spends_budget));
        let Some(&position) = self.positions.get(id) else { return };
        let current = current.filter(|upgrade| upgrade.listed);
        let open = current.is_none_or(|upgrade| upgrade.is_waiting() || upgrade.in_flight().is_some());
        put(
            &mut self.unseen,
            &position,
            current.is_none_or(|upgrade| upgrade.phase == Phase::New) && !self.flying.contains(id),
        );
        put(&mut self.open, &position, open);
        put(
            &mut self.missed,
            &position,
            !open && current.is_some_and(|upgrade| !upgrade.is_proven() && !upgrade.is_ahead()),
        );
        if current.is_some_and(|upgrade| upgrade.is_waiting() && upgrade.reason() == Some(Reason::WaitingForSlot)) {
            self.queue.entry(position).or_default();
        } else {
            self.queue.remove(&position);
        }
    }

    fn slots(&self) -> usize {
        self.rules.waves.first().map_or(1, |wave| wave.max_concurrent.of(self.members.len()).max(1))
    }

    fn free_slots(&self) -> usize {
        if self.census_ends.is_some() && !self.unseen.is_empty() {
            0
        } else {
            self.slots().saturating_sub(self.flying.len())
        }
    }

    fn pause(&self) -> Option<Wait> {
        self.rules.paused.then(|| Wait::new(Reason::Paused, "the fleet file has `paused: true`"))
    }

    fn halt(&self) -> Option<Wait> {
        let budget = self.rules.waves.first().map_or(0, |wave| wave.max_failures.of(self.members.len()));
        (self.failed.len() > budget).then(|| {
            let failed = some_of(self.failed.iter().map(|id| &id.cluster));
            Wait::new(
                Reason::Halted,
                format!("failures are over maxFailures ({budget}): {failed}; see `fleetup why CLUSTER`"),
            )
        })
    }

    fn standing(&self) -> (RunPhase, Option<Wait>) {
        if let Some(halt) = self.halt() {
            (RunPhase::Halted, Some(halt))
        } else if self.members.is_empty() {
            (
                RunPhase::Progressing,
                Some(Wait::new(Reason::NoCanary, "the rollout selects no cluster; check its selector")),
            )
        } else if self.open.is_empty() {
            (if self.missed.is_empty() { RunPhase::Completed } else { RunPhase::Incomplete }, None)
        } else if let Some(pause) = self.pause() {
            (RunPhase::Paused, Some(pause))
        } else {
            (RunPhase::Progressing, None)
        }
    }
}

/// What Admission has to do after a change.
#[derive(Debug, Default)]
pub struct Review {
    pub changes: Vec<Change>,
    /// Clusters whose answer is no longer the one that they were given.
    pub wake: BTreeSet<ClusterName>,
}

impl Ledger {
    pub fn new(state: State) -> Self {
        Self { state, books: BTreeMap::new() }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Takes the fleet file's rollouts. A changed version begins a new run.
    pub fn load(&mut self, rollouts: Vec<(Arc<Rules>, Arc<[Member]>)>, now: Timestamp) -> Vec<Change> {
        let mut changes = Vec::new();
        self.books.clear();
        for (rules, members) in rollouts {
            let latest = self.state.runs.get(&rules.name).cloned();
            let run = match &latest {
                Some(run) if run.version == rules.version => {
                    Run { listed: true, driver: rules.terms.driver.clone(), ..run.clone() }
                }
                _ => {
                    if let Some(run) = &latest {
                        self.save(Run { phase: RunPhase::Superseded, wait: None, ..run.clone() }, now, &mut changes);
                    }
                    Run {
                        rollout: rules.name.clone(),
                        number: RunNumber(latest.map_or(1, |run| run.number.0 + 1)),
                        version: rules.version.clone(),
                        driver: rules.terms.driver.clone(),
                        created_at: now,
                        listed: true,
                        paused: false,
                        phase: RunPhase::Progressing,
                        wait: None,
                        waves: Vec::new(),
                    }
                }
            };
            let book = self.open_book(rules, run.number, members, now);
            self.save(described(run, &book), now, &mut changes);
            self.books.insert(book.rules.name.clone(), book);
        }
        let dropped: Vec<_> =
            self.state.runs.values().filter(|run| !self.books.contains_key(&run.rollout)).cloned().collect();
        for run in dropped {
            self.save(Run { listed: false, ..run }, now, &mut changes);
        }
        changes
    }

    fn open_book(&self, rules: Arc<Rules>, run: RunNumber, members: Arc<[Member]>, now: Timestamp) -> Book {
        let mut book = Book {
            positions: members.iter().enumerate().map(|(position, member)| (member.id.clone(), position)).collect(),
            rules: rules.clone(),
            run,
            members: members.clone(),
            census_ends: Some(later(now, CENSUS)),
            unseen: BTreeSet::new(),
            open: BTreeSet::new(),
            missed: BTreeSet::new(),
            queue: BTreeMap::new(),
            flying: BTreeSet::new(),
            failed: BTreeSet::new(),
        };
        members.iter().for_each(|member| book.record(&member.id, None));
        self.state.upgrades_of(&rules.name).for_each(|upgrade| book.record(&upgrade.id, Some(upgrade)));
        book
    }

    fn save(&mut self, run: Run, now: Timestamp, changes: &mut Vec<Change>) {
        changes.extend(run_changes(self.state.runs.get(&run.rollout), &run, now));
        self.state.runs.insert(run.rollout.clone(), run);
    }

    /// Takes an upgrade's new state, unless a later one is known.
    pub fn record(&mut self, upgrade: Arc<Upgrade>) {
        let age = |upgrade: &Upgrade| (upgrade.run, upgrade.revision);
        if self.state.upgrades.get(&upgrade.id).is_some_and(|known| age(known) >= age(&upgrade)) {
            return;
        }
        if let Some(book) = self.books.get_mut(&upgrade.id.rollout) {
            book.record(&upgrade.id, Some(&upgrade));
        }
        self.state.upgrades.insert(upgrade.id.clone(), upgrade);
    }

    /// What holds this upgrade's start back. A slot that it already holds counts as its own.
    pub fn gates(&self, id: &UpgradeId, run: RunNumber) -> Vec<Wait> {
        let book = self.books.get(&id.rollout).filter(|book| book.run == run);
        let Some((book, position)) = book.and_then(|book| Some((book, *book.positions.get(id)?))) else {
            return vec![Wait::new(Reason::FleetFileStale, "the fleet file in force does not ask for this upgrade")];
        };
        let has_slot = if book.flying.contains(id) {
            book.flying.len() <= book.slots()
        } else {
            let free = book.free_slots();
            book.queue.range(..position).take(free).count() < free
        };
        let slot = (!has_slot).then(|| {
            Wait::new(
                Reason::WaitingForSlot,
                format!("it is ready, and waits its turn (maxConcurrent: {})", book.slots()),
            )
        });
        [book.pause(), book.halt(), slot].into_iter().flatten().collect()
    }

    /// What holds back the next step of an upgrade that has begun.
    pub fn pause(&self, rollout: &RolloutName) -> Option<Wait> {
        let left =
            || Wait::new(Reason::Paused, "its rollout was paused when it left the fleet file; put it back to resume");
        self.books.get(rollout).map_or_else(|| self.state.runs.get(rollout)?.paused.then(left), Book::pause)
    }

    /// Puts a member back in the queue that was passed over for being slow.
    pub fn heard_from(&mut self, id: &UpgradeId) {
        if let (Some(book), Some(upgrade)) = (self.books.get_mut(&id.rollout), self.state.upgrades.get(id)) {
            book.record(id, Some(upgrade));
        }
    }

    pub fn review(&mut self, now: Timestamp) -> Review {
        let mut review = Review::default();
        let mut runs = Vec::new();
        for book in self.books.values_mut() {
            let Some(run) = self.state.runs.get(&book.rules.name) else { continue };
            let described = described(run.clone(), book);
            if (described.phase, &described.wait) != (run.phase, &run.wait) {
                review.wake.extend(book.open.iter().map(|position| book.members[*position].id.cluster.clone()));
            }
            runs.push(described);
            book.census_ends = book.census_ends.filter(|end| now < *end);
            let free = book.free_slots();
            let slow =
                book.queue.iter().take(free).filter(|(_, called)| called.is_some_and(|at| later(at, TURN) <= now));
            for position in slow.map(|(position, _)| *position).collect::<Vec<_>>() {
                book.queue.remove(&position);
            }
            for (position, called) in book.queue.iter_mut().take(free).filter(|(_, called)| called.is_none()) {
                *called = Some(now);
                review.wake.insert(book.members[*position].id.cluster.clone());
            }
        }
        runs.into_iter().for_each(|run| self.save(run, now, &mut review.changes));
        review
    }
}

fn described(run: Run, book: &Book) -> Run {
    let (phase, wait) = book.standing();
    let waves = book.rules.waves.iter().map(|wave| WaveState { name: wave.name.clone(), phase }).collect();
    Run { phase, wait, waves, paused: book.rules.paused, ..run }
}

#[cfg(test)]
#[path = "ledger_tests.rs"]
mod tests;

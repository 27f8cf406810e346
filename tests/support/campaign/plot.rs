//! What a seed stands for: a fleet, and what will befall it.

use std::time::Duration;

use fastrand::Rng;
use strum::{EnumIter, IntoEnumIterator};

pub const OLD: &str = "1.0.0";
pub const NEW: &str = "1.1.0";

/// The first is the canary, and the last is under a freeze throughout.
pub const CLUSTERS: [&str; 5] = ["canary", "prod-1", "prod-2", "prod-3", "frozen"];
pub const MAX_CONCURRENT: usize = 2;

/// Each with about how often it passes its fail point in a run.
pub const ACTORS: [(&str, u32); 9] = [
    ("supervisor", 3),
    ("cluster", 40),
    ("scheduler", 12),
    ("validator", 12),
    ("upgrader", 6),
    ("admission", 40),
    ("result_metrics", 30),
    ("fleet_metrics", 30),
    ("notifier", 30),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
pub enum Fault {
    Kill,
    Stop,
    ServerRestart,
    ServerHang,
    SilentWatch,
    Answer401,
    Answer409,
    Answer410,
    Answer429,
    Answer5xx,
    LostAnswer,
    ExpiredToken,
    HungPlugin,
    ClockJump,
    Reload,
    /// An edit that freezes every cluster, and one that takes it back.
    FreezeByReload,
    /// `pause --all`, and `resume --all` a while later.
    KillSwitch,
    /// With a store of its own.
    SecondDaemon,
    LostDatabase,
}

#[derive(Debug)]
pub struct ScheduledFault {
    pub fault: Fault,
    /// It falls after so many more requests, so that it finds the daemon at work on any machine.
    pub after_requests: u64,
    pub duration: Duration,
}

#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    /// Two replicas on PostgreSQL, and not one daemon on SQLite.
    pub uses_postgres: bool,
    pub has_budgets: bool,
    /// Where the new version crashes.
    pub crashing_cluster: Option<&'static str>,
    pub faults: Vec<ScheduledFault>,
    /// Fail points of guards that are taken out.
    pub disabled_guards: &'static [&'static str],
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let (rng, kinds) = (&mut Rng::with_seed(seed), Fault::iter().collect::<Vec<_>>());
        // Any stretch of seeds has every kind, early enough to be sure of its turn.
        let first = kinds[seed as usize % kinds.len()];
        let is_shared = first == Fault::LostDatabase || rng.u8(..5) == 0;
        let others: Vec<_> =
            (0..7).map(|_| if rng.u8(..6) == 0 { Fault::Kill } else { kinds[rng.usize(..kinds.len())] }).collect();
        let faults = [first].into_iter().chain(others).filter(|fault| is_shared || *fault != Fault::LostDatabase);
        let blows = faults.enumerate().map(|(index, fault)| {
            // One in six outlasts a call's deadline, and a leader's term.
            let lasts = Duration::from_millis(if rng.u8(..6) == 0 { 12_000 } else { rng.u64(300..2500) });
            ScheduledFault { fault, after_requests: rng.u64(1..25) + if index == 0 { 40 } else { 0 }, duration: lasts }
        });
        let blows = blows.collect();
        let bad = (rng.u8(..4) == 0).then(|| CLUSTERS[rng.usize(..4)]);
        Self {
            seed,
            uses_postgres: is_shared,
            has_budgets: rng.bool(),
            crashing_cluster: bad,
            faults: blows,
            disabled_guards: &[],
        }
    }

    /// The same fleet on SQLite, with nothing but kills.
    pub fn kills_only(seed: u64) -> Self {
        let mut plot = Self { uses_postgres: false, ..Self::new(seed) };
        plot.faults.iter_mut().for_each(|blow| blow.fault = Fault::Kill);
        plot
    }

    /// For a daemon that is about to start: in each of its lives, one actor will panic.
    pub fn fail_points(&self, rng: &mut Rng) -> String {
        let (actor, passes) = ACTORS[rng.usize(..ACTORS.len())];
        let guards = self.disabled_guards.iter().map(|guard| format!("{guard}=return;"));
        guards.chain([format!("{actor}={}*off->1*panic", rng.u32(..passes))]).collect()
    }
}

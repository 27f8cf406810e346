//! Turns a seed into a scenario: a fleet, and the faults to inject.

use std::time::Duration;

use fastrand::Rng;
use strum::{EnumIter, IntoEnumIterator};

use super::driver::Driver;

/// The first cluster is the canary, and the last cluster is under a freeze throughout.
pub const CLUSTERS: [&str; 5] = ["canary", "prod-1", "prod-2", "prod-3", "frozen"];
pub const MAX_CONCURRENT: usize = 2;

/// Each actor, with roughly how often it passes its fail point in a scenario.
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

/// A kind of fault that the campaign injects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
pub enum Fault {
    /// SIGKILL for the leader, which then restarts.
    Kill,
    /// SIGSTOP for the leader, and SIGCONT a while later.
    Stop,
    /// The API server closes all connections.
    ServerRestart,
    /// The API server acts on requests only after the fault has ended.
    ServerHang,
    /// Watches stay open and deliver nothing.
    SilentWatch,
    Answer401,
    Answer409,
    Answer410,
    Answer429,
    Answer5xx,
    /// A write succeeds, and its response is lost.
    LostAnswer,
    ExpiredToken,
    HungPlugin,
    ClockJump,
    Reload,
    /// An edit that freezes every cluster, and a later edit that removes the freeze.
    FreezeByReload,
    /// `pause --all`, and `resume --all` a while later.
    KillSwitch,
    /// A second daemon with a store of its own.
    SecondDaemon,
    LostDatabase,
    /// An edit that drops the freeze of the frozen cluster without saying so, and a later edit that restores it.
    DroppedGuard,
    /// The source that the rollout follows lists only the old version, or fails.
    BrokenSource,
}

/// A fault with its start and its duration.
#[derive(Debug)]
pub struct ScheduledFault {
    pub fault: Fault,
    /// The fault starts after this many more requests, so that it hits a busy daemon on a machine of any speed.
    pub after_requests: u64,
    pub duration: Duration,
}

/// The fleet and the faults that one seed stands for.
#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    /// Whether two replicas run on PostgreSQL, in place of one daemon on SQLite.
    pub uses_postgres: bool,
    pub driver: Driver,
    pub has_budgets: bool,
    pub has_hooks: bool,
    /// Whether the rollout has `follow` in place of `version`.
    pub follows: bool,
    /// The cluster in which the new version crashes.
    pub crashing_cluster: Option<&'static str>,
    pub faults: Vec<ScheduledFault>,
    pub disabled_guard: Option<Guard>,
}

/// A safeguard that a scenario takes from the daemon, while the invariant checker still requires it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The fleet file has no freeze.
    Freeze,
    /// The fleet file has the canary in its last wave.
    WaveOrder,
    /// The fleet file lets all clusters of a wave move at once.
    MaxConcurrent,
    /// A fail point lets the StatefulSet driver evict a pod before the previous pod is ready.
    OnePodAtATime,
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let kinds = Fault::iter().collect::<Vec<_>>();
        // Consecutive seeds cover every kind of fault as the first fault, which always comes before the rollout ends.
        let first = kinds[seed as usize % kinds.len()];
        // The numbers of faults and of drivers have no common divisor, so consecutive seeds also cover every pair.
        let drivers = Driver::iter().collect::<Vec<_>>();
        let driver = drivers[seed as usize % drivers.len()];
        let follows = first == Fault::BrokenSource || rng.u8(..4) == 0;
        let uses_postgres = first == Fault::LostDatabase || rng.u8(..5) == 0;
        let others: Vec<_> =
            (0..7).map(|_| if rng.u8(..6) == 0 { Fault::Kill } else { kinds[rng.usize(..kinds.len())] }).collect();
        // A driver that cannot roll back records no failure in the cluster, so two stores would not agree on the result.
        let may_crash = driver.rolls_back() || (first != Fault::SecondDaemon && !others.contains(&Fault::SecondDaemon));
        let crashing_cluster = (may_crash && rng.u8(..4) == 0).then(|| CLUSTERS[rng.usize(..4)]);
        let chosen = [first].into_iter().chain(others).filter(|fault| match fault {
            Fault::LostDatabase => uses_postgres,
            Fault::BrokenSource => follows,
            _ => true,
        });
        let mut faults = Vec::new();
        for (index, fault) in chosen.enumerate() {
            // One fault in six lasts longer than a request's timeout and a leader's term.
            let duration = Duration::from_millis(if rng.u8(..6) == 0 { 12_000 } else { rng.u64(300..2500) });
            let after_requests = rng.u64(1..25) + if index == 0 { 40 } else { 0 };
            faults.push(ScheduledFault { fault, after_requests, duration });
        }
        let (has_budgets, has_hooks) = (rng.bool(), rng.u8(..3) == 0);
        Self {
            seed,
            uses_postgres,
            driver,
            has_budgets,
            has_hooks,
            follows,
            crashing_cluster,
            faults,
            disabled_guard: None,
        }
    }

    /// The seed's scenario for a StatefulSet on SQLite, with every fault replaced by a kill.
    pub fn kills_only(seed: u64) -> Self {
        let mut scenario = Self { uses_postgres: false, driver: Driver::StatefulSet, ..Self::new(seed) };
        for scheduled in &mut scenario.faults {
            scheduled.fault = Fault::Kill;
        }
        scenario
    }

    /// The fail points for a daemon that is about to start. In each daemon process, one actor will panic.
    pub fn fail_points(&self, rng: &mut Rng) -> String {
        let (actor, passes) = ACTORS[rng.usize(..ACTORS.len())];
        let panic = format!("{actor}={}*off->1*panic", rng.u32(..passes));
        if self.disabled_guard == Some(Guard::OnePodAtATime) {
            format!("one_pod_at_a_time=return;{panic}")
        } else {
            panic
        }
    }
}

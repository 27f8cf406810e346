//! Turns a seed into a scenario: a fleet, and the faults to inject.

use std::time::Duration;

use fastrand::Rng;
use strum::{EnumIter, IntoEnumIterator};

use super::{driver::Driver, guard::Guard};

/// The first cluster is the canary, and the last cluster is under a freeze throughout.
pub const CLUSTERS: [&str; 5] = ["canary", "prod-1", "prod-2", "prod-3", "frozen"];
/// In an untidy scenario, the fleet also has this cluster, which accepts connections and never answers.
pub const HANGING_CLUSTER: &str = "hanging";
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
    /// SIGKILL for the next hook, Helm or command, and half the time for its shim too.
    KillProgram,
    /// The Git server, the forge, the registry or the provider acts on requests only after the fault has ended.
    ServiceHang,
    /// Such a service answers with 503.
    ServiceError,
    /// Such a service acts on a request, and answers with 502.
    ServiceLostAnswer,
    /// The released binary, with which the scenario has begun, is replaced with this build.
    #[strum(disabled)]
    ReplaceBinary,
}

impl Fault {
    fn is_of_a_service(self) -> bool {
        matches!(self, Self::ServiceHang | Self::ServiceError | Self::ServiceLostAnswer)
    }
}

/// Where the rollout's version comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionSource {
    FleetFile,
    /// `follow`, with a program.
    Command,
    /// `follow`, with the tags in a real registry.
    Registry,
}

/// A fault with its start and its duration.
#[derive(Debug)]
pub struct ScheduledFault {
    pub fault: Fault,
    /// The fault waits until this many clusters have started.
    pub after_starts: usize,
    /// It then starts after this many more requests, so that it hits a busy daemon on a machine of any speed.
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
    pub source: VersionSource,
    /// Whether the driver has `pin: true`.
    pub is_pinned: bool,
    /// Whether the second wave needs the approvals of two signed-in people.
    pub has_sign_in: bool,
    /// Whether requests are slow, pods come and go or restart, admission rewrites images, and one cluster hangs.
    pub is_untidy: bool,
    /// The binary that runs until [`Fault::ReplaceBinary`].
    pub released_binary: Option<String>,
    /// The cluster in which the new version crashes.
    pub crashing_cluster: Option<&'static str>,
    pub faults: Vec<ScheduledFault>,
    pub disabled_guard: Option<Guard>,
}

impl Scenario {
    /// A good version on SQLite, with no fault and no optional feature.
    pub fn plain(driver: Driver) -> Self {
        Self {
            seed: 0,
            uses_postgres: false,
            driver,
            has_budgets: false,
            has_hooks: false,
            source: VersionSource::FleetFile,
            is_pinned: false,
            has_sign_in: false,
            is_untidy: false,
            released_binary: None,
            crashing_cluster: None,
            faults: Vec::new(),
            disabled_guard: None,
        }
    }

    pub fn new(seed: u64) -> Self {
        Self::with_driver(seed, Driver::of_seed(seed))
    }

    fn with_driver(seed: u64, driver: Driver) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let kinds = Fault::iter().collect::<Vec<_>>();
        // Consecutive seeds cover every kind of fault as the first fault, which always comes before the rollout ends.
        // The numbers of faults and of drivers have no common divisor, so they also cover every pair.
        let first = kinds[seed as usize % kinds.len()];
        let others: Vec<_> =
            (0..7).map(|_| if rng.u8(..6) == 0 { Fault::Kill } else { kinds[rng.usize(..kinds.len())] }).collect();
        let mut scenario = Self { seed, ..Self::plain(driver) };
        scenario.choose_features(first, rng);
        let chosen: Vec<_> = [first].into_iter().chain(others).filter(|fault| scenario.can_have(*fault)).collect();
        // Unless a driver records a failure in the cluster, two stores would not agree on the result.
        let records_failure = driver.rolls_back() && !driver.is_git();
        let may_crash = first != Fault::KillProgram && (records_failure || !chosen.contains(&Fault::SecondDaemon));
        scenario.crashing_cluster = (may_crash && rng.u8(..4) == 0).then(|| CLUSTERS[rng.usize(..4)]);
        for (index, fault) in chosen.into_iter().enumerate() {
            // One fault in six lasts longer than a request's timeout and a leader's term.
            let duration = Duration::from_millis(if rng.u8(..6) == 0 { 12_000 } else { rng.u64(300..2500) });
            let after_requests = rng.u64(1..25) + if index == 0 { 40 } else { 0 };
            scenario.faults.push(ScheduledFault { fault, after_starts: 0, after_requests, duration });
        }
        if first == Fault::KillProgram {
            scenario.faults.retain(|scheduled| scheduled.fault != Fault::SecondDaemon);
        } else if !scenario.may_interrupt_programs() {
            scenario.faults.retain(|scheduled| scheduled.fault != Fault::KillProgram);
        }
        scenario
    }

    /// Turns features on at random, and those that the `first` fault needs.
    fn choose_features(&mut self, first: Fault, rng: &mut Rng) {
        let driver = self.driver;
        self.uses_postgres = first == Fault::LostDatabase || rng.u8(..5) == 0;
        self.has_budgets = rng.bool();
        self.has_hooks = rng.u8(..3) == 0 || (first == Fault::KillProgram && !driver.runs_program());
        self.is_untidy = rng.bool();
        // An image's tag cannot have a `+`.
        let can_be_tag = !driver.new_version().contains('+');
        self.source = match rng.u8(..8) {
            _ if first == Fault::BrokenSource => VersionSource::Command,
            0 => VersionSource::Command,
            1 | 2 if can_be_tag => VersionSource::Registry,
            _ => VersionSource::FleetFile,
        };
        self.is_pinned = [Driver::Deployment, Driver::DaemonSet].contains(&driver) && rng.bool();
        let needs_service = first.is_of_a_service() && !self.has_service();
        self.has_sign_in =
            needs_service || (rng.u8(..4) == 0 && ![Fault::SecondDaemon, Fault::ClockJump].contains(&first));
    }

    fn has_service(&self) -> bool {
        self.driver.is_git() || self.source == VersionSource::Registry || self.is_pinned || self.has_sign_in
    }

    fn can_have(&self, fault: Fault) -> bool {
        match fault {
            Fault::LostDatabase => self.uses_postgres,
            Fault::BrokenSource => self.source == VersionSource::Command,
            Fault::KillProgram => self.has_hooks || self.driver.runs_program(),
            // Another store would need its own approvals, and a sign-in rightly expires when the clock jumps.
            Fault::SecondDaemon | Fault::ClockJump => !self.has_sign_in,
            _ => !fault.is_of_a_service() || self.has_service(),
        }
    }

    pub fn title(&self) -> String {
        match self.disabled_guard {
            Some(guard) => format!("without {guard:?}"),
            None => format!("seed {}, {:?}", self.seed, self.driver),
        }
    }

    pub fn has_fault(&self, fault: Fault) -> bool {
        self.faults.iter().any(|scheduled| scheduled.fault == fault)
    }

    /// Whether faults also hit programs, which may then fail. The checker can tell what such a failure should lead to
    /// only if there is one store, and no other cause of failure.
    pub fn may_interrupt_programs(&self) -> bool {
        self.crashing_cluster.is_none() && !self.has_fault(Fault::SecondDaemon)
    }

    /// The seed's scenario for a StatefulSet on SQLite, with every fault replaced by a kill.
    pub fn kills_only(seed: u64) -> Self {
        let Self { mut faults, crashing_cluster, has_budgets, has_hooks, .. } =
            Self::with_driver(seed, Driver::StatefulSet);
        for scheduled in &mut faults {
            scheduled.fault = Fault::Kill;
        }
        Self { seed, faults, crashing_cluster, has_budgets, has_hooks, ..Self::plain(Driver::StatefulSet) }
    }

    /// A scenario that begins with the released binary, and so has only the drivers and features of that release.
    pub fn replacing(seed: u64, released_binary: &str) -> Self {
        let is_released = |driver: &Driver| !(driver.is_helm() || driver.is_git() || *driver == Driver::Images);
        let drivers: Vec<_> = Driver::iter().filter(is_released).collect();
        let driver = drivers[seed as usize % drivers.len()];
        let Self { faults, crashing_cluster, has_budgets, uses_postgres, .. } = Self::with_driver(seed, driver);
        let released_binary = Some(released_binary.to_owned());
        let mut scenario =
            Self { seed, crashing_cluster, has_budgets, uses_postgres, released_binary, ..Self::plain(driver) };
        let rng = &mut Rng::with_seed(seed);
        let after_starts = if crashing_cluster.is_some() { 1 } else { rng.usize(1..4) };
        let replace = ScheduledFault {
            fault: Fault::ReplaceBinary,
            after_starts,
            after_requests: rng.u64(..4),
            duration: Duration::ZERO,
        };
        let later = faults.into_iter().filter(|scheduled| scenario.can_have(scheduled.fault));
        scenario.faults = [replace].into_iter().chain(later).collect();
        scenario
    }

    /// The fail points for a daemon that is about to start. In each daemon process, one actor will panic.
    pub fn fail_points(&self, rng: &mut Rng) -> String {
        let (actor, passes) = ACTORS[rng.usize(..ACTORS.len())];
        match self.disabled_guard.map(Guard::fail_point) {
            Some(Some(name)) => format!("{name}=return"),
            Some(None) => String::new(),
            None => format!("{actor}={}*off->1*panic", rng.u32(..passes)),
        }
    }
}

//! Tests of `follow` and `blocked` on a virtual clock. Every new choice is loaded as a restart would load it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::{
    domain::{
        events::state::State,
        follow::{FollowSpec, FollowState, HopRule, ReadFailure},
        forecast::simulation::Simulation,
        reconcile::{
            preflight_result::PreflightResult,
            target_status::{TargetStatus, VersionPosition},
        },
        run::{Run, RunPhase},
        schedule::time_after,
        spec::{
            fleet::FleetSpec,
            rollout::{RolloutSpec, WaveSpec},
        },
        steering::{Command, Flags, Verb},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            Upgrade,
            attempt::{AttemptReport, AttemptStage},
        },
    },
    testing::fixtures::{at, ended, fault, fleet_spec, listing, release_filter, rollout_spec, wave},
};

const TICK: Duration = Duration::from_mins(20);
const CLUSTERS: [&str; 4] = ["c", "p1", "p2", "p3"];
const PRODUCTION: [&str; 3] = ["p1", "p2", "p3"];

/// How a version is bad.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    CrashesAtOnce,
    CrashesInSoak,
}

/// The rollout `shop`, with the canary `c` that soaks for 12 hours, and the source that the rollout follows.
struct FollowedFleet {
    daemon: Simulation,
    spec: RolloutSpec,
    now: Timestamp,
    /// `None` while the source is down.
    listed: Option<String>,
    /// The version that the source marks as a pre-release.
    prerelease: &'static str,
    flaws: BTreeMap<String, Flaw>,
    /// For each cluster, every version that it was given, starting with its first.
    installed: BTreeMap<&'static str, Vec<String>>,
}

fn spec_with(state: &State, spec: &RolloutSpec) -> Arc<FleetSpec> {
    let choice = state.choices_for(&fleet_spec(spec.clone(), &[])).into_values().next();
    let mut spec = spec.clone();
    spec.follows[0].in_force.clone_from(&choice);
    let Some(choice) = choice else { return fleet_spec(spec, &[]) };
    fleet_spec(RolloutSpec { version: choice.version, via: choice.via, ..spec }, &CLUSTERS)
}

impl FollowedFleet {
    fn new(listed: &str, edit: impl FnOnce(&mut RolloutSpec)) -> Self {
        let follow = FollowSpec {
            selector: String::new(),
            source: "source".into(),
            source_name: "the source".into(),
            filter: release_filter("~1"),
            min_age: Duration::ZERO,
            every: TICK,
            hop_rule: HopRule::Written,
            written_via: Vec::new(),
            variants: vec![0],
            in_force: None,
        };
        let waves = vec![WaveSpec { soak: Duration::from_hours(12), ..wave("canary") }, wave("prod")];
        let mut spec = RolloutSpec { is_followed: true, follows: vec![follow], waves, ..rollout_spec("") };
        edit(&mut spec);
        let state = State::default();
        Self {
            daemon: Simulation::new(state.clone(), &spec_with(&state, &spec), "ours".into(), Some(TICK), at(0)),
            spec,
            now: at(0),
            listed: Some(listed.into()),
            prerelease: "",
            flaws: BTreeMap::new(),
            installed: CLUSTERS.map(|name| (name, vec!["1.0.0".to_owned()])).into(),
        }
    }

    fn restart(&mut self) {
        let state = self.daemon.admission.state().clone();
        let spec = spec_with(&state, &self.spec);
        self.daemon = Simulation::new(state, &spec, "ours".into(), Some(TICK), self.now);
    }

    fn run(&self) -> &Run {
        &self.daemon.admission.state().runs["shop"]
    }

    fn follow(&self) -> &FollowState {
        &self.run().follows[0]
    }

    fn publish(&mut self, version: &str) {
        self.listed.get_or_insert_default().push_str(&format!(" {version}"));
    }

    fn steer(&mut self, verb: Verb, flags: Flags) {
        let plan = Command::new(verb, Some("shop"), flags, "test", self.now).plan(self.daemon.admission.state());
        self.daemon.admission.apply_steering(&plan.unwrap().changes, self.now);
    }

    fn pass_hours(&mut self, hours: u64) {
        for _ in 0..hours * 3 {
            self.now = time_after(self.now, TICK);
            let down = ReadFailure { message: "503".into(), retry_after: None };
            let mut read = self.listed.as_deref().map(listing).ok_or(down);
            for release in read.iter_mut().flat_map(|listing| &mut listing.releases) {
                release.is_prerelease = release.tag == self.prerelease;
            }
            self.daemon.admission.record_source_read(&"source".into(), read, self.now);
            self.daemon.admission.review(self.now);
            if self.daemon.admission.has_new_choices() {
                self.restart();
            }
            for cluster in CLUSTERS {
                self.probe(cluster);
            }
            self.watch_canary_in_incident();
        }
    }

    /// The daemon probes a target in an incident every few seconds, and counts no time in a longer gap.
    fn watch_canary_in_incident(&mut self) {
        let tick = self.now;
        for _ in 0..30 {
            let upgrades = &self.daemon.admission.state().upgrades;
            if !upgrades.values().any(|upgrade| upgrade.id.cluster.as_str() == "c" && upgrade.incident().is_some()) {
                break;
            }
            self.now = time_after(self.now, Duration::from_secs(5));
            self.probe("c");
        }
        self.now = tick;
    }

    fn probe(&mut self, cluster: &'static str) {
        let running = self.installed[cluster].last().unwrap().clone();
        let is_broken = self.flaws.contains_key(&running);
        let preflight = |upgrade: &Upgrade| {
            let is_on_version = upgrade.next_version().as_str() == running;
            let position = if is_on_version { VersionPosition::OnVersion } else { VersionPosition::OtherVersion };
            let mut status = TargetStatus::healthy(position, &running.as_str().into());
            status.unhealthy = is_broken.then(|| Wait::new(Reason::Unhealthy, "its pods crash"));
            Some(PreflightResult { status: Some(status), ..PreflightResult::default() })
        };
        let Some(upgrade) = self.daemon.probe(&cluster.into(), self.now, preflight).started.pop() else { return };
        let attempt = upgrade.in_flight().unwrap();
        if attempt.stage == AttemptStage::Forward {
            let to = attempt.to.to_string();
            let crashes = self.flaws.get(&to) == Some(&Flaw::CrashesAtOnce);
            self.installed.get_mut(cluster).unwrap().push(to);
            self.daemon.report(&upgrade.id, AttemptReport::WriteApplied, self.now);
            let outcome = if crashes { AttemptReport::Fault(fault()) } else { AttemptReport::Succeeded };
            self.daemon.report(&upgrade.id, outcome, self.now);
        }
        self.daemon.report(&upgrade.id, ended(), self.now);
    }

    #[track_caller]
    fn assert_installed(&self, canary: &str, production: &str) {
        assert_eq!(self.installed["c"][1..].join(" "), canary, "{:#?}", self.run());
        for cluster in PRODUCTION {
            assert_eq!(self.installed[cluster][1..].join(" "), production, "{cluster}: {:#?}", self.run());
        }
    }
}

#[test]
fn a_quarter_of_releases_ends_with_production_current_and_no_bad_version_past_the_canary() {
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut fleet = FollowedFleet::new("1.0.0", |spec| spec.follows[0].min_age = Duration::from_hours(24));
        let mut newest = String::new();
        let mut number = 0;
        while fleet.now < at(90 * 24 * 3600) || fleet.flaws.contains_key(&newest) {
            number += 1;
            newest = format!("1.{}.{}", number / 10, number % 10);
            if (number + seed) % 5 == 0 {
                fleet.flaws.insert(newest.clone(), if rng.bool() { Flaw::CrashesAtOnce } else { Flaw::CrashesInSoak });
            }
            fleet.publish(&newest);
            fleet.pass_hours(rng.u64(24..=96));
            if rng.bool() {
                fleet.restart();
            }
            let listed = fleet.listed.take();
            fleet.pass_hours(rng.u64(0..=6));
            fleet.listed = listed;
        }
        fleet.pass_hours(72);
        let bad_count = |cluster: &str| {
            fleet.installed[cluster].iter().filter(|version| fleet.flaws.contains_key(*version)).count()
        };
        assert!(bad_count("c") >= 4, "seed {seed}: {:?}", fleet.installed["c"]);
        for cluster in PRODUCTION {
            assert_eq!((bad_count(cluster), fleet.installed[cluster].last()), (0, Some(&newest)), "seed {seed}");
            assert!(fleet.installed[cluster].len() > 15, "seed {seed}: {:?}", fleet.installed[cluster]);
        }
    }
}

#[test]
fn a_source_that_publishes_faster_than_the_soak_does_not_starve_production() {
    let mut fleet = FollowedFleet::new("1.0.1", |_| {});
    for patch in 2..=20 {
        fleet.pass_hours(2);
        fleet.publish(&format!("1.0.{patch}"));
    }
    assert_eq!(fleet.installed["p3"][1], "1.0.1");
    assert_eq!(fleet.installed["p3"].len(), 3);
    fleet.pass_hours(1);
    assert_eq!(fleet.follow().next, Some("1.0.20".into()));
    assert_eq!(fleet.follow().message, "run 3 keeps its version until it has ended");
}

#[test]
fn the_first_choice_waits_for_min_age_and_a_restart_keeps_the_age() {
    let mut fleet =
        FollowedFleet::new("1.1.0 2.0.0 1.3.0-rc.1", |spec| spec.follows[0].min_age = Duration::from_hours(10));
    fleet.pass_hours(9);
    assert_eq!((fleet.run().number.0, fleet.run().wait().unwrap().reason), (0, Reason::WaitingForVersion));
    let reasons: Vec<_> =
        fleet.follow().passed_over.iter().map(|newer| format!("{} {}", newer.version, newer.reason)).collect();
    assert_eq!(reasons[..2], ["2.0.0 is outside the range ~1", "1.3.0-rc.1 is a pre-release"]);
    fleet.restart();
    fleet.publish("1.2.0");
    fleet.pass_hours(3);
    assert_eq!(fleet.run().number.0, 1);
    fleet.assert_installed("1.1.0", "");
}

#[test]
fn a_source_that_is_down_or_has_lost_versions_changes_nothing() {
    let mut fleet = FollowedFleet::new("1.0.5 1.1.0", |_| {});
    fleet.pass_hours(2);
    fleet.publish("1.2.0");
    fleet.pass_hours(2);
    fleet.listed = None;
    fleet.pass_hours(48);
    assert_eq!(fleet.follow().message, "nothing is taken while the source cannot be read: 503");
    fleet.listed = Some("1.0.5".into());
    fleet.pass_hours(48);
    assert_eq!(fleet.follow().passed_over[0].reason, "is no longer listed by the source");
    assert!(fleet.follow().message.contains("; 1.1.0 is no longer listed by the source; to stop it"));
    fleet.assert_installed("1.1.0", "1.1.0");
}

#[test]
fn a_version_that_is_marked_as_a_prerelease_in_mid_run_goes_no_further_and_the_next_version_does() {
    let mut fleet = FollowedFleet::new("1.1.0", |_| {});
    fleet.pass_hours(2);
    fleet.prerelease = "1.1.0";
    fleet.pass_hours(24);
    let listed = fleet.listed.take();
    fleet.restart();
    fleet.pass_hours(24);
    fleet.assert_installed("1.1.0", "");
    assert_eq!(fleet.run().wait().unwrap().reason, Reason::WaitingForVersion);
    fleet.listed = listed;
    fleet.publish("1.1.1");
    fleet.pass_hours(24);
    fleet.assert_installed("1.1.0 1.1.1", "1.1.1");
}

#[test]
fn a_pause_or_an_abort_holds_until_resume() {
    for verb in [Verb::Pause, Verb::Abort] {
        let mut fleet = FollowedFleet::new("1.1.0", |_| {});
        fleet.flaws.insert("1.1.0".into(), Flaw::CrashesAtOnce);
        fleet.pass_hours(2);
        fleet.steer(verb, Flags::default());
        fleet.publish("1.2.0");
        fleet.pass_hours(24);
        fleet.restart();
        fleet.pass_hours(24);
        fleet.assert_installed("1.1.0", "");
        assert!(fleet.follow().message.contains("`fleetup resume shop`"), "{:?}", fleet.follow());
        fleet.steer(Verb::Resume, Flags::default());
        fleet.pass_hours(24);
        fleet.assert_installed("1.1.0 1.2.0", "1.2.0");
    }
}

#[test]
fn a_pause_before_the_first_choice_holds_the_first_run() {
    let mut fleet = FollowedFleet::new("1.1.0", |_| {});
    fleet.steer(Verb::Pause, Flags::default());
    fleet.pass_hours(2);
    fleet.publish("1.2.0");
    fleet.pass_hours(2);
    assert_eq!((fleet.run().phase(), fleet.run().version.as_str()), (RunPhase::Paused, "1.2.0"));
    fleet.assert_installed("", "");
}

#[test]
fn blocking_the_version_halts_the_run_names_its_clusters_and_lets_the_fix_through() {
    let mut fleet = FollowedFleet::new("1.0.5 1.1.0", |_| {});
    fleet.pass_hours(2);
    fleet.spec.blocked = vec![">=1.1.0 <1.1.2".parse().unwrap()];
    fleet.restart();
    fleet.publish("1.1.1");
    fleet.pass_hours(48);
    let message = "version 1.1.0 is blocked in the fleet file; these clusters have it: c";
    assert_eq!(
        (fleet.run().phase(), fleet.run().wait()),
        (RunPhase::Halted, Some(Wait::new(Reason::Blocked, message)))
    );
    // The blocked version breaks the canary only now, when nothing counts that as a failure any more.
    fleet.flaws.insert("1.1.0".into(), Flaw::CrashesInSoak);
    fleet.publish("1.1.2");
    fleet.pass_hours(24);
    fleet.assert_installed("1.1.0 1.1.2", "1.1.2");
}

#[test]
fn a_version_that_has_failed_is_not_chosen_again_even_if_the_range_is_left_with_nothing_else() {
    let mut fleet = FollowedFleet::new("1.1.0", |_| {});
    fleet.flaws.insert("1.1.0".into(), Flaw::CrashesAtOnce);
    fleet.pass_hours(2);
    fleet.publish("1.2.0");
    fleet.pass_hours(3);
    fleet.spec.follows[0].filter = release_filter("~1.1");
    fleet.restart();
    fleet.pass_hours(48);
    assert_eq!(fleet.follow().passed_over.last().unwrap().reason, "has failed before");
    assert_eq!(fleet.run().wait().unwrap().reason, Reason::WaitingForVersion);
    fleet.assert_installed("1.1.0 1.2.0", "");
}

#[test]
fn a_lower_range_moves_no_cluster_down() {
    let mut fleet = FollowedFleet::new("1.0.0 1.1.0", |_| {});
    fleet.pass_hours(24);
    fleet.spec.follows[0].filter = release_filter("~1.0");
    fleet.restart();
    fleet.pass_hours(24);
    assert_eq!(fleet.run().version, Version::from("1.0.0"));
    fleet.assert_installed("1.1.0", "1.1.0");
}

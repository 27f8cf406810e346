//! The JSON of `status`. Fields may be added, but never renamed or removed.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{follow::FollowStatus, hooks::HookStatus};
use crate::{
    domain::{
        events::state::{ClusterState, State},
        forecast::Forecast,
        health::Condition,
        run::{Run, RunPhase, WavePhase, WaveState},
        steering::Note,
        types::{
            names::{ClusterName, Labels, RolloutName, RunNumber, TargetName, WaveName},
            step::Step,
            version::{Stream, Version},
            wait::Wait,
        },
        upgrade::{Phase, SoakRole, Upgrade, attempt::Progress},
    },
    util::fail_point,
};

/// The state of all clusters and rollouts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub clusters: Vec<ClusterStatus>,
    pub rollouts: Vec<RolloutStatus>,
    /// Why the fleet file on disk is not the one in force.
    pub fleet_error: Option<String>,
    /// Set by `pause --all`, or automatically when a new store finds upgrades that another store left unfinished.
    pub paused: Option<Note>,
    /// Set if `limit` has left clusters out. Pass it as `after` to get the next page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<ClusterName>,
}

/// The state of one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    pub name: ClusterName,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    pub reachable: bool,
    pub message: String,
    pub kubernetes_version: Option<String>,
    pub components: Vec<ComponentStatus>,
}

/// The conditions of one checked component of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Component)]
pub struct ComponentStatus {
    pub name: String,
    pub conditions: Vec<Condition>,
}

/// The state of a rollout's current run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStatus {
    pub name: RolloutName,
    /// 0 until the rollout's `follow` has chosen a version.
    pub run: RunNumber,
    /// Empty until the rollout's `follow` has chosen a version.
    pub version: Version,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub follow: Vec<FollowStatus>,
    /// The commit of the fleet file when the run began, if that is known.
    #[serde(default)]
    pub commit: Option<String>,
    pub driver: String,
    /// Whether the rollout's driver can roll back.
    pub reversible: bool,
    pub phase: RunPhase,
    pub reason: String,
    pub message: String,
    /// The guards that the fleet file exempts the rollout from, and the reason given.
    pub exempt: Option<String>,
    /// The images that `pin: true` has looked up for this run, each as `REPOSITORY:TAG@DIGEST`.
    #[serde(default)]
    pub pinned_images: Vec<String>,
    /// The clusters that run a version in `blocked`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on_blocked_version: Vec<ClusterName>,
    pub waves: Vec<WaveStatus>,
    pub upgrades: Vec<UpgradeStatus>,
}

/// The state of one target's upgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeStatus {
    pub cluster: ClusterName,
    pub target: TargetName,
    /// Lower than the rollout's `run` while an attempt of an earlier run is still in flight.
    pub run: RunNumber,
    pub wave: WaveName,
    pub phase: Phase,
    pub reason: String,
    pub message: String,
    pub blockers: Vec<Wait>,
    pub from: String,
    pub to: Version,
    pub running: Option<Version>,
    pub path: Vec<Version>,
    pub stream: Stream,
    pub progress: Option<Progress>,
    /// The step of the attempt in flight, if its driver has steps.
    pub step: Option<Step>,
    pub held: Option<String>,
    /// The state that the target reports for itself, if it reports one.
    pub state: Option<String>,
    /// Set while an upgraded target is unhealthy, whatever the phase of its run.
    #[serde(default)]
    pub incident: Option<IncidentStatus>,
    /// The target is upgraded, but left out of its wave's soak: by `skip`, or because it was unreachable for
    /// `deferAfter`.
    #[serde(default)]
    pub excused: bool,
    /// Whether the upgrade counts against `maxFailures`.
    #[serde(default)]
    pub counts_as_failure: bool,
    pub warnings: Vec<String>,
    /// Only from `fleetup plan`, for a Helm release: the objects that the upgrade would add, change or delete.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<HookStatus>,
    /// The alerts that fired during the attempt. Null until they have been read.
    pub alerts: Option<Vec<String>>,
    pub started_at: Option<Timestamp>,
    pub completed_at: Option<Timestamp>,
    pub expected_start: Option<Timestamp>,
    pub expected_end: Option<Timestamp>,
}

/// A period during which an upgraded target is unhealthy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct IncidentStatus {
    pub since: Timestamp,
    /// The problem that was last observed.
    pub message: String,
}

/// The state of one wave of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct WaveStatus {
    pub name: WaveName,
    pub phase: WavePhase,
    pub reason: String,
    pub message: String,
    /// Whether the wave still needs an approval.
    pub needs_approval: bool,
    /// Who has approved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<Note>,
    /// While the wave needs approvals from signed-in people: how many more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approvals_missing: Option<u32>,
    /// Those people have to be in one of these groups.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approver_groups: Vec<String>,
    pub soak_remaining_seconds: f64,
}

impl WaveStatus {
    fn of(wave: &WaveState) -> Self {
        let (reason, message) = reason_and_message(wave.wait.as_ref());
        let WaveState { approvers, approvals, .. } = wave;
        let needs_approval = wave.needs_approval && !wave.approved;
        let soak_remaining_seconds = wave.soak_remaining().as_secs_f64();
        Self {
            name: wave.name.clone(),
            phase: wave.phase,
            reason,
            message,
            needs_approval,
            approvals: approvers.counted(approvals).map(|approval| approval.note.clone()).collect(),
            approvals_missing: (needs_approval && approvers.needs_people()).then(|| approvers.missing(approvals)),
            approver_groups: approvers.groups.clone(),
            soak_remaining_seconds,
        }
    }
}

pub(super) fn reason_and_message(wait: Option<&Wait>) -> (String, String) {
    wait.map(|wait| (wait.reason.to_string(), wait.message.clone())).unwrap_or_default()
}

/// A status whose long lists are still unconverted records, so that a large status can be serialized in chunks.
pub struct StatusOutline {
    /// The status without its clusters, and without the upgrades of its rollouts.
    pub status: Status,
    pub clusters: Vec<Arc<ClusterState>>,
    /// The upgrades of each rollout in `status`.
    pub upgrades: Vec<Vec<Arc<Upgrade>>>,
}

impl StatusOutline {
    pub fn of(state: &State) -> Self {
        let mut rollouts = Vec::new();
        let mut upgrades = Vec::new();
        for run in state.runs.values() {
            let shown: Vec<_> = state.upgrades_of(&run.rollout).filter(|upgrade| upgrade.is_shown()).cloned().collect();
            if run.listed || !shown.is_empty() {
                rollouts.push(RolloutStatus::without_upgrades(run, state));
                upgrades.push(shown);
            }
        }
        Self {
            status: Status {
                clusters: Vec::new(),
                rollouts,
                fleet_error: None,
                paused: state.fleet_pause_note().cloned(),
                next: None,
            },
            clusters: state.clusters.values().filter(|cluster| cluster.listed).cloned().collect(),
            upgrades,
        }
    }
}

impl Status {
    pub fn of(state: &State) -> Self {
        Self::with_forecast(state, &Forecast::new())
    }

    pub fn with_forecast(state: &State, forecast: &Forecast) -> Self {
        Self::from_outline(StatusOutline::of(state), forecast)
    }

    pub fn from_outline(StatusOutline { mut status, clusters, upgrades }: StatusOutline, forecast: &Forecast) -> Self {
        status.clusters = clusters.iter().map(|cluster| ClusterStatus::of(cluster)).collect();
        for (rollout, upgrades) in status.rollouts.iter_mut().zip(upgrades) {
            rollout.upgrades = upgrades.iter().map(|upgrade| UpgradeStatus::with_forecast(upgrade, forecast)).collect();
        }
        status
    }

    pub fn upgrades(&self) -> impl Iterator<Item = (&RolloutStatus, &UpgradeStatus)> {
        self.rollouts.iter().flat_map(|rollout| rollout.upgrades.iter().map(move |upgrade| (rollout, upgrade)))
    }
}

impl RolloutStatus {
    fn without_upgrades(run: &Run, state: &State) -> Self {
        let (reason, message) = reason_and_message(run.wait().as_ref());
        let is_blocked = |version: &Version| state.is_blocked(&run.rollout, version);
        let shown = state.upgrades_of(&run.rollout).filter(|upgrade| upgrade.is_shown());
        let on_blocked = shown.filter(|upgrade| upgrade.running.as_ref().is_some_and(is_blocked));
        let mut on_blocked_version: Vec<_> = on_blocked.map(|upgrade| upgrade.id.cluster.clone()).collect();
        on_blocked_version.dedup();
        Self {
            name: run.rollout.clone(),
            run: run.number,
            version: run.version.clone(),
            follow: run.follows.iter().map(|follow| FollowStatus::of(follow, state)).collect(),
            commit: run.commit.clone(),
            driver: run.drivers().join(", "),
            reversible: run.capabilities.reversible,
            phase: run.phase(),
            reason,
            message,
            exempt: run.exempt.clone(),
            pinned_images: run.digests.iter().map(ToString::to_string).collect(),
            on_blocked_version,
            waves: run.waves.iter().map(WaveStatus::of).collect(),
            upgrades: Vec::new(),
        }
    }
}

impl ClusterStatus {
    pub fn of(cluster: &ClusterState) -> Self {
        let components = cluster
            .components
            .iter()
            .map(|(name, conditions)| ComponentStatus { name: name.to_string(), conditions: conditions.to_vec() });
        Self {
            name: cluster.name.clone(),
            labels: Labels::clone(&cluster.labels),
            reachable: cluster.reachable == Some(true),
            message: if cluster.reachable.is_some() { cluster.message.clone() } else { "not probed yet".into() },
            kubernetes_version: cluster.kubernetes_version.clone(),
            components: components.collect(),
        }
    }
}

impl UpgradeStatus {
    pub fn with_forecast(upgrade: &Upgrade, forecast: &Forecast) -> Self {
        let mut status = Self::of(upgrade);
        let is_unfinished = status.progress.is_some() || status.completed_at.is_none();
        if is_unfinished && let Some(expected) = forecast.get(&upgrade.id) {
            status.expected_start = Some(expected.start);
            status.expected_end = Some(expected.end);
        }
        status
    }

    pub fn of(upgrade: &Upgrade) -> Self {
        let (reason, message) = reason_and_message(upgrade.waits().find(|_| fail_point::guard_is_on("wait_reason")));
        let attempt = upgrade.attempt();
        let path = &upgrade.path;
        let has_ended = attempt.is_some_and(|attempt| attempt.result.is_some());
        let from = path.origin.as_ref().or(upgrade.from.as_ref());
        Self {
            cluster: upgrade.id.cluster.clone(),
            target: upgrade.id.target.clone(),
            run: upgrade.run,
            wave: upgrade.wave.clone(),
            phase: upgrade.phase(),
            reason,
            message,
            blockers: upgrade.waits().cloned().collect(),
            from: from.map(Version::to_string).unwrap_or_default(),
            to: upgrade.to.clone(),
            running: upgrade.running.clone(),
            path: path.passed.iter().chain(&path.remaining).chain([&upgrade.to]).cloned().collect(),
            stream: from.map_or(Stream::Unknown, |from| from.stream_to(&upgrade.to)),
            step: upgrade.in_flight().and_then(|attempt| attempt.steps.step),
            progress: upgrade.in_flight().map(|attempt| attempt.progress),
            held: upgrade.held.clone(),
            state: upgrade.driver_state.clone(),
            incident: upgrade
                .incident()
                .filter(|_| fail_point::guard_is_on("incident"))
                .map(|incident| IncidentStatus { since: incident.since, message: incident.cause.clone() }),
            excused: upgrade.on_version().is_some_and(|on_version| on_version.soak_role != SoakRole::Counted),
            counts_as_failure: upgrade.counts_as_failure(),
            warnings: upgrade.all_warnings().collect(),
            changes: Vec::new(),
            hooks: attempt.iter().flat_map(|attempt| &attempt.hooks.list).map(HookStatus::of).collect(),
            alerts: if has_ended { upgrade.last_result.as_ref().and_then(|last| last.alerts.clone()) } else { None },
            started_at: attempt.map(|attempt| attempt.started_at),
            completed_at: if upgrade.is_waiting_at_hop() {
                None
            } else {
                attempt.and_then(|attempt| attempt.completed_at)
            },
            expected_start: None,
            expected_end: None,
        }
    }
}

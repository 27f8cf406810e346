//! The JSON of `status`. Fields may be added, and never renamed or taken away.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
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
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub clusters: Vec<ClusterStatus>,
    pub rollouts: Vec<RolloutStatus>,
    /// Why the fleet file on disk is not the one in force.
    pub fleet_error: Option<String>,
    /// Set by `pause --all`, or by a new store that has found another's unfinished work.
    pub paused: Option<Note>,
}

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Component)]
pub struct ComponentStatus {
    pub name: String,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStatus {
    pub name: RolloutName,
    pub run: RunNumber,
    pub version: Version,
    pub driver: String,
    /// Whether its driver can roll back.
    pub reversible: bool,
    pub phase: RunPhase,
    pub reason: String,
    pub message: String,
    /// What the fleet file exempts it from, and why.
    pub exempt: Option<String>,
    pub waves: Vec<WaveStatus>,
    pub upgrades: Vec<UpgradeStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeStatus {
    pub cluster: ClusterName,
    pub target: TargetName,
    /// Lower than the rollout's while an attempt of an earlier run is followed to its end.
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
    /// Of an attempt in flight, if its driver has steps.
    pub step: Option<Step>,
    pub held: Option<String>,
    /// The target's own word for how it stands, if it has one.
    pub state: Option<String>,
    /// Set while an upgraded target is unhealthy, in whichever phase its run is.
    #[serde(default)]
    pub incident: Option<IncidentStatus>,
    /// It is upgraded, and left out of its wave's soak: by `skip`, or because it was unreachable for `deferAfter`.
    #[serde(default)]
    pub excused: bool,
    /// Whether it counts against `maxFailures`.
    #[serde(default)]
    pub counts_as_failure: bool,
    pub warnings: Vec<String>,
    /// Those that fired during its attempt, once they have been read.
    pub alerts: Option<Vec<String>>,
    pub started_at: Option<Timestamp>,
    pub completed_at: Option<Timestamp>,
    pub expected_start: Option<Timestamp>,
    pub expected_end: Option<Timestamp>,
}

/// A spell in which an upgraded target is unhealthy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct IncidentStatus {
    pub since: Timestamp,
    /// What was last seen to be wrong.
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct WaveStatus {
    pub name: WaveName,
    pub phase: WavePhase,
    pub reason: String,
    pub message: String,
    /// Whether it has yet to be approved.
    pub needs_approval: bool,
    pub soak_remaining_seconds: f64,
}

impl WaveStatus {
    fn of(wave: &WaveState) -> Self {
        let (reason, message) = reason_and_message(wave.wait.as_ref());
        let (needs_approval, soak_remaining_seconds) =
            (wave.needs_approval && !wave.approved, wave.soak_remaining().as_secs_f64());
        Self { name: wave.name.clone(), phase: wave.phase, reason, message, needs_approval, soak_remaining_seconds }
    }
}

pub(super) fn reason_and_message(wait: Option<&Wait>) -> (String, String) {
    wait.map(|wait| (wait.reason.to_string(), wait.message.clone())).unwrap_or_default()
}

/// A status whose long lists are still records, so that a large one can be written piece by piece.
pub struct StatusOutline {
    /// With no clusters, and no upgrades in its rollouts.
    pub frame: Status,
    pub clusters: Vec<Arc<ClusterState>>,
    /// For each of the frame's rollouts.
    pub upgrades: Vec<Vec<Arc<Upgrade>>>,
}

impl StatusOutline {
    pub fn of(state: &State) -> Self {
        let rollout = |run: &Run| {
            let upgrades: Vec<_> = state.upgrades_of(&run.rollout).filter(|it| it.is_shown()).cloned().collect();
            (run.listed || !upgrades.is_empty()).then(|| (RolloutStatus::without_upgrades(run), upgrades))
        };
        let (rollouts, upgrades) = state.runs.values().filter_map(rollout).unzip();
        Self {
            frame: Status {
                clusters: Vec::new(),
                rollouts,
                fleet_error: None,
                paused: state.fleet_pause_note().cloned(),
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
        let StatusOutline { frame: mut status, clusters, upgrades } = StatusOutline::of(state);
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
    fn without_upgrades(run: &Run) -> Self {
        let (reason, message) = reason_and_message(run.wait().as_ref());
        Self {
            name: run.rollout.clone(),
            run: run.number,
            version: run.version.clone(),
            driver: run.drivers().join(", "),
            reversible: run.capabilities.reversible,
            phase: run.phase(),
            reason,
            message,
            exempt: run.exempt.clone(),
            waves: run.waves.iter().map(WaveStatus::of).collect(),
            upgrades: Vec::new(),
        }
    }
}

impl ClusterStatus {
    pub fn of(cluster: &ClusterState) -> Self {
        let component = |(name, conditions): (&String, &Vec<Condition>)| ComponentStatus {
            name: name.clone(),
            conditions: conditions.clone(),
        };
        Self {
            name: cluster.name.clone(),
            labels: cluster.labels.clone(),
            reachable: cluster.reachable == Some(true),
            message: if cluster.reachable.is_some() { cluster.message.clone() } else { "not probed yet".into() },
            kubernetes_version: cluster.kubernetes_version.clone(),
            components: cluster.components.iter().map(component).collect(),
        }
    }
}

impl UpgradeStatus {
    pub fn with_forecast(upgrade: &Upgrade, forecast: &Forecast) -> Self {
        let mut status = Self::of(upgrade);
        if status.progress.is_some() || status.completed_at.is_none() {
            (status.expected_start, status.expected_end) =
                forecast.get(&upgrade.id).map(|it| (it.start, it.end)).unzip();
        }
        status
    }

    pub fn of(upgrade: &Upgrade) -> Self {
        let (reason, message) = reason_and_message(upgrade.waits().next());
        let (attempt, ladder) = (upgrade.attempt(), &upgrade.path);
        let from = ladder.origin.as_ref().or(upgrade.from.as_ref());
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
            path: ladder.passed.iter().chain(&ladder.remaining).chain([&upgrade.to]).cloned().collect(),
            stream: from.map_or(Stream::Unknown, |from| from.stream_to(&upgrade.to)),
            step: upgrade.in_flight().and_then(|attempt| attempt.steps.segment),
            progress: upgrade.in_flight().map(|attempt| attempt.progress),
            held: upgrade.held.clone(),
            state: upgrade.driver_state.clone(),
            incident: upgrade.incident().map(|it| IncidentStatus { since: it.since, message: it.cause.clone() }),
            excused: upgrade.arrived().is_some_and(|arrived| arrived.soak_role != SoakRole::Counted),
            counts_as_failure: upgrade.counts_as_failure(),
            warnings: upgrade.warnings.clone(),
            alerts: attempt
                .and_then(|it| it.result)
                .and(upgrade.last_result.as_ref())
                .and_then(|last| last.alerts.clone()),
            started_at: attempt.map(|attempt| attempt.started_at),
            completed_at: attempt.filter(|_| !upgrade.is_waiting_at_hop()).and_then(|attempt| attempt.completed_at),
            expected_start: None,
            expected_end: None,
        }
    }
}

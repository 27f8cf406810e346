//! A cluster's Installations, and what follows from them.

use std::sync::Arc;

use kube::{ResourceExt, api::ApiResource};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    EmbeddedClusterDriver,
    installation::{Installation, STAGES, kubernetes, name_after, without_empties},
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            step::{Step, StepProgress},
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{VersionChange, attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext, CleanupAction, Driver, Observation},
    k8s::write::{ObjectAddress, Write},
};

/// On an Installation of ours: which `config` it was made from. The server may have added defaults to that.
const EDITION: &str = "fleetup.io/config";
/// From this release on, creating an Installation starts nothing, and stops the operator.
const FIRST_HARMED: (u64, u64) = (1, 8);

pub struct EmbeddedClusterObservation {
    pub settings: EmbeddedClusterDriver,
    /// In the order of their names.
    pub installations: Vec<Arc<Installation>>,
}

#[derive(Serialize, Deserialize)]
enum InstallationPlan {
    /// Someone else's, by name.
    Follow(String),
    /// The attempt's start gives it a name that sorts after this one.
    CreateAfter(String),
}

impl EmbeddedClusterObservation {
    fn current(&self) -> Option<&Installation> {
        self.installations.iter().rev().map(Arc::as_ref).find(|it| !it.is("Obsolete"))
    }

    fn config(&self, current: &Installation, to: &Version) -> Value {
        let mut config = current.spec["config"].clone();
        json_patch::merge(&mut config, &json!(self.settings.config));
        if !to.is_same(current.version().as_str()) {
            json_patch::merge(&mut config, &json!({"version": to}));
        }
        config
    }

    fn is_wanted(&self, current: &Installation, to: &Version) -> bool {
        let is_made_so = current.annotations().get(EDITION) == Some(&self.settings.run_key())
            && to.is_same(current.version().as_str());
        is_made_so || without_empties(&self.config(current, to)) == without_empties(&current.spec["config"])
    }

    fn name(goal: &AttemptContext<'_>) -> Option<String> {
        Some(match InstallationPlan::deserialize(goal.saved_plan).ok()? {
            InstallationPlan::Follow(name) => name,
            InstallationPlan::CreateAfter(greatest) => name_after(&greatest, goal.started_at),
        })
    }

    /// By name: whichever is the newest may be someone else's.
    fn ours(&self, goal: &AttemptContext<'_>) -> Option<&Installation> {
        let name = Self::name(goal)?;
        self.installations
            .iter()
            .map(Arc::as_ref)
            .find(|it| it.name_any() == name && goal.to.is_same(it.version().as_str()))
    }

    fn create(&self, current: &Installation, goal: &AttemptContext<'_>, name: &str) -> Write {
        let mut spec = current.spec.clone();
        spec["config"] = self.config(current, goal.to);
        let metadata = json!({"labels": current.labels(), "annotations": {EDITION: self.settings.run_key()}});
        Write::create(
            ObjectAddress::new::<Installation>("", name),
            json!({"metadata": metadata, "spec": spec}),
            format!("create Installation {name}"),
        )
    }
}

fn blocker(current: &Installation, running: &Version, to: &Version) -> Option<Wait> {
    let minors = kubernetes(running).zip(kubernetes(to));
    // One that was picked up may have replaced the operator, however it ended.
    let running =
        if current.is("") || running.is_after(&current.version()) { running.clone() } else { current.version() };
    let mistake = if kubernetes(&running).is_some() && kubernetes(to).is_none() {
        format!("{to} names no Kubernetes minor; write the release in full, like {running}")
    } else if running.major_minor().is_none_or(|minor| minor >= FIRST_HARMED) {
        format!(
            "it runs {running}, where a new Installation would do harm; upgrade it in its admin console, and fleetup will follow"
        )
    } else if !current.spec["configSecret"].is_null() {
        "its config is in a Secret, which overrides that of an Installation".into()
    } else if current.spec["clusterID"].as_str().is_none_or(str::is_empty) {
        "its Installation has no clusterID, so the operator would do nothing".into()
    } else if let Some((from, to)) = minors.filter(|(from, to)| from.is_after(to) || from.skips_minor_to(to)) {
        format!("Kubernetes cannot go from {from} to {to}; it goes up one minor at a time, so use `via`")
    } else {
        return (!current.is("Installed") && !current.has_failed())
            .then(|| Wait::new(Reason::Unhealthy, format!("another upgrade is under way: {}", current.summary())));
    };
    Some(Wait::new(Reason::Invalid, mistake))
}

impl Observation for EmbeddedClusterObservation {
    fn status(&self, to: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let current = self.current().ok_or_else(|| Wait::new(Reason::NotInstalled, "it has no Installation yet"))?;
        // A failed one may have moved nothing, and counts as running only if there is no other.
        let earlier = self
            .installations
            .iter()
            .rev()
            .filter(|it| it.name_any() < current.name_any())
            .find(|it| it.version() != current.version());
        let running =
            earlier.filter(|_| !current.is("Installed")).map_or(current.version(), |earlier| earlier.version());
        let position = match self.is_wanted(current, to) {
            true if current.is("Installed") => VersionPosition::Arrived,
            true if !current.has_failed() => {
                VersionPosition::Moving { since: current.creation_timestamp().map(|time| time.0) }
            }
            true => VersionPosition::Partway { since: None },
            false => VersionPosition::OtherVersion,
        };
        let saved = match position {
            VersionPosition::Moving { .. } | VersionPosition::Arrived => InstallationPlan::Follow(current.name_any()),
            _ => InstallationPlan::CreateAfter(self.installations.last().map(|it| it.name_any()).unwrap_or_default()),
        };
        let as_written = |version: Version| if to.is_same(version.as_str()) { to.clone() } else { version };
        Ok(TargetStatus {
            uid: current.spec["clusterID"].as_str().unwrap_or_default().into(),
            set_to: as_written(current.version()),
            blockers: blocker(current, &running, to)
                .filter(|_| position != VersionPosition::Arrived)
                .into_iter()
                .collect(),
            unhealthy: current.has_failed().then(|| Wait::new(Reason::Unhealthy, current.explanation())),
            saved_plan: json!(saved),
            ..TargetStatus::healthy(position, &as_written(running))
        })
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        let ours = self.ours(goal);
        let lost = |why: String| Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, why)));
        let step = match (ours, self.current().zip(Self::name(goal))) {
            (None, Some((current, name))) if !goal.has_started => Action::start(self.create(current, goal, &name)),
            (None, _) if !goal.has_started => Action::gone("it has no Installation any more"),
            (None, _) => lost("someone has deleted the Installation".into()),
            (Some(ours), newest) if newest.as_ref().is_none_or(|(current, name)| current.name_any() != *name) => {
                lost(format!("someone has replaced Installation {} with a newer one", ours.name_any()))
            }
            // Left standing, it could do harm; so this wait has a deadline.
            (Some(ours), _) if ours.is("") => Action::AwaitPickup(TargetState::Working(Wait::new(
                Reason::StaleStatus,
                format!("the operator has not picked up Installation {}", ours.name_any()),
            ))),
            (Some(ours), _) if ours.is("Installed") => Action::done(Vec::new()),
            (Some(ours), _) if ours.has_failed() => Action::faulty(Reason::OperatorFailed, ours.explanation()),
            (Some(ours), _) => Action::working(ours.explanation()),
        };
        (step, Progress { done: ours.map_or(0, Installation::stage), total: STAGES })
    }

    fn step_progress(&self, goal: &AttemptContext<'_>) -> StepProgress {
        let is_followed = matches!(InstallationPlan::deserialize(goal.saved_plan), Ok(InstallationPlan::Follow(_)));
        let is_taken = is_followed || self.ours(goal).is_some_and(|ours| !ours.is(""));
        StepProgress { segment: Some(if is_taken { Step::Rollout } else { Step::Request }), ..StepProgress::default() }
    }

    fn driver_state(&self) -> Option<String> {
        self.current().map(Installation::summary)
    }

    /// Once the older ones are `Obsolete`, deleting ours would leave the cluster with none.
    fn cleanup(&self, goal: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        let ours = self.ours(goal).filter(|it| it.is("") && it.annotations().contains_key(EDITION))?;
        let description = format!("delete Installation {}, which was not picked up", ours.name_any());
        let has_other = self.installations.iter().any(|it| it.name_any() < ours.name_any() && !it.is("Obsolete"));
        has_other.then(|| {
            CleanupAction::write(Write::delete_if_unchanged(
                &ApiResource::erase::<Installation>(&()),
                ours,
                description,
            ))
        })
    }
}

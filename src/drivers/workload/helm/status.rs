//! The status of a Helm release outside an attempt, and the plan for upgrading it.

use serde_json::json;

use super::{
    observation::{ANNOTATION_KEY, HelmObservation},
    plan::{HelmOperation, HelmPlan},
    release::Revision,
    workloads,
};
use crate::domain::{
    health::{Instance, InstanceState},
    reconcile::target_status::{HeldChange, TargetStatus, VersionPosition},
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::VersionChange,
};

impl HelmObservation {
    /// Whether fleetup has made the latest revision, in an attempt that has not succeeded.
    fn is_unfinished(&self) -> bool {
        self.is_latest_own && (self.annotations.upgrade.is_some() || !self.release.latest.is_deployed())
    }

    /// A message if fleetup's upgrade has been undone outside Helm.
    pub fn reverted_image(&self) -> Option<String> {
        let latest = &self.release.latest;
        if !latest.is_deployed() {
            return None;
        }
        workloads::reverted_image(&self.workloads, latest, self.previous.as_ref()?)
    }

    /// The revision whose version the release is set to. Someone else's failed or pending revision does not count.
    fn set_revision(&self) -> &Revision {
        match &self.previous {
            Some(previous) if self.reverted_image().is_some() => previous,
            _ if self.is_latest_own => &self.release.latest,
            _ => self.release.current(),
        }
    }

    /// The revision that an attempt starts from, and that its automatic rollback goes back to.
    fn start_revision(&self, to: &Version) -> &Revision {
        let latest = &self.release.latest;
        let Some(previous) = self.previous.as_deref() else { return self.running_revision() };
        if matches!(self.operation(to), HelmOperation::Rollback(_)) {
            return latest;
        }
        // A failed revision that has turned out to work is as good a start as any.
        let is_working = self.workloads.all.iter().all(|workload| workload.not_ready_reason().is_none());
        let has_failed = self.is_unfinished() || self.annotations.records_failure_of(ANNOTATION_KEY, &latest.version);
        let is_unproven = has_failed && (latest.has_version(to) || !is_working);
        if !latest.is_deployed() || is_unproven || self.reverted_image().is_some() { previous } else { latest }
    }

    pub fn operation(&self, to: &Version) -> HelmOperation {
        let latest = &self.release.latest;
        if let Some(previous) = self.previous.as_ref().filter(|previous| previous.has_version(to))
            && (!latest.has_version(to) || latest.own_upgrade.is_none())
        {
            return HelmOperation::Rollback(previous.number);
        }
        // A retry runs Helm again, because the chart or the values may have been corrected.
        let is_retry = self.is_unfinished() || self.annotations.records_failure_of(ANNOTATION_KEY, to);
        if latest.is_deployed() && self.set_revision().has_version(to) && !is_retry {
            return HelmOperation::Verify;
        }
        HelmOperation::Upgrade
    }

    /// The wait for a revision that someone else's Helm is working on, or has left behind.
    pub fn foreign_pending(&self) -> Option<Wait> {
        let latest = &self.release.latest;
        if !latest.is_pending() || self.is_latest_own {
            return None;
        }
        let message = format!(
            "revision {} of {} is {}, and fleetup did not make it; if that Helm is no longer running, {}",
            latest.number,
            self.title,
            latest.status,
            self.manual_repair()
        );
        Some(Wait::new(Reason::Locked, message))
    }

    fn manual_repair(&self) -> String {
        let release = &self.settings.release;
        let namespace = &self.settings.namespace;
        match &self.release.deployed {
            Some(deployed) => format!("run `helm rollback {release} {} --namespace {namespace}`", deployed.number),
            None => format!("see `helm history {release} --namespace {namespace}`, and repair the release with Helm"),
        }
    }

    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> TargetStatus {
        let failure = self.annotations.failed.get(ANNOTATION_KEY);
        // The fleet file may differ from the chart by a leading `v`, and fleetup compares versions as they are written.
        let mut known_versions = vec![to];
        known_versions.extend(last_change.iter().flat_map(|last| [&last.to, &last.from]));
        known_versions.extend(failure.map(|failure| &failure.version));
        let version_of = |revision: &Revision| {
            let known = known_versions.iter().copied().find(|known| revision.has_version(known));
            known.unwrap_or(&revision.version).clone()
        };
        let latest = &self.release.latest;
        let operation = self.operation(to);
        let start = self.start_revision(to);
        let set_to = version_of(self.set_revision());
        let is_partly_applied = self.is_unfinished() && !(latest.is_deployed() && self.workloads.are_rolled_out());
        let since = self.annotations.upgrade.as_ref().map(|upgrade| upgrade.started_at);
        let position = if set_to != *to {
            VersionPosition::OtherVersion
        } else if !is_partly_applied {
            VersionPosition::OnVersion
        } else if latest.is_deployed() {
            VersionPosition::Moving { since }
        } else {
            VersionPosition::Partway { since }
        };
        let running = match &self.previous {
            Some(previous) if is_partly_applied => version_of(previous),
            _ => set_to.clone(),
        };

        let undoes_failure =
            self.is_unfinished() || failure.is_some_and(|failure| latest.has_version(&failure.version));
        let can_go_back = start.is_deployed() || self.previous.is_some();
        let plan = HelmPlan { operation, base: latest.number, previous: can_go_back.then_some(start.number) };
        TargetStatus {
            versions: vec![running.clone(), set_to.clone()],
            instances: Some(self.instances()),
            set_by: self.reverted_image().is_none().then(|| format!("Helm revision {}", latest.number)),
            is_previous_version: matches!(operation, HelmOperation::Rollback(_)) && undoes_failure,
            blockers: self.blockers(operation),
            unhealthy: self.unhealthy(position),
            failure_annotation: failure.cloned(),
            held: self.held_change(),
            saved_plan: json!(plan),
            running,
            set_to,
            ..TargetStatus::healthy(position, &version_of(start))
        }
    }

    /// The pods of all workloads. The release itself stands in if it has none, or if its latest revision is not deployed.
    pub fn instances(&self) -> Vec<Instance> {
        let mut instances = self.workloads.instances();
        if let Some(message) = self.not_deployed_reason() {
            instances.push(Instance::named(&self.title, InstanceState::Starting(message)));
        } else if self.workloads.all.is_empty() {
            instances.push(Instance::named(&self.title, InstanceState::Ready));
        }
        instances
    }

    pub fn not_deployed_reason(&self) -> Option<String> {
        let latest = &self.release.latest;
        if latest.is_deployed() {
            return None;
        }
        Some(format!("revision {} of {} is {}: {}", latest.number, self.title, latest.status, latest.description))
    }

    fn blockers(&self, operation: HelmOperation) -> Vec<Wait> {
        let mut blockers: Vec<_> = self.foreign_pending().into_iter().collect();
        if self.release.latest.is_pending() && self.is_latest_own && self.previous.is_none() {
            let message =
                format!("{} is pending, with no revision to go back to; {}", self.title, self.manual_repair());
            blockers.push(Wait::new(Reason::Invalid, message));
        }
        blockers.extend(self.preview.as_ref().and_then(|preview| preview.blocker.clone()));
        // An upgrade that was out of the rollout's scope has no preview yet, and must not start without one.
        if blockers.is_empty()
            && operation == HelmOperation::Upgrade
            && self.preview.is_none()
            && !self.is_during_attempt
        {
            blockers.push(Wait::new(Reason::InProgress, format!("the chart of {} has yet to be rendered", self.title)));
        }
        if let Some(Err(wait)) = &self.launch_inputs {
            blockers.push(wait.clone());
        }
        blockers
    }

    fn unhealthy(&self, position: VersionPosition) -> Option<Wait> {
        let unhealthy = |message: String| Some(Wait::new(Reason::Unhealthy, message));
        let is_on_version = position == VersionPosition::OnVersion;
        if let Some(message) = self.not_deployed_reason()
            && !self.is_latest_own
            && (is_on_version || self.release.deployed.is_none())
        {
            return unhealthy(format!("{message}; {}", self.manual_repair()));
        }
        // fleetup's own revision has stopped half-way, so pods that are missing or starting are no reason to wait.
        if self.is_latest_own && !self.release.latest.is_deployed() {
            let instances = self.workloads.instances();
            let failing = instances.iter().find(|instance| matches!(instance.state, InstanceState::Failing(_)))?;
            return unhealthy(format!("{}: {}", self.title, failing.unready_reason()?));
        }
        if self.workloads.have_no_pods() {
            return unhealthy(format!(
                "every workload of {} is scaled to 0, so no pod can verify a version",
                self.title
            ));
        }
        self.workloads.problem(position == VersionPosition::OtherVersion)
    }

    fn held_change(&self) -> Option<HeldChange> {
        let latest = &self.release.latest;
        if !latest.is_pending() || !self.is_latest_own {
            return None;
        }
        let message = format!(
            "revision {} of {} is left {}, which blocks every `helm upgrade`; `fleetup retry` or `fleetup rollback` clears it",
            latest.number, self.title, latest.status
        );
        Some(HeldChange { message, releasable: false })
    }

    pub fn release_warnings(&self) -> Vec<String> {
        let mut warnings = self.preview.as_ref().map(|preview| preview.warnings.clone()).unwrap_or_default();
        let latest = &self.release.latest;
        if let Some(deployed) = &self.release.deployed
            && latest.status == "failed"
            && !self.is_latest_own
        {
            warnings.push(format!(
                "revision {} of {} has failed, so an upgrade keeps the values of revision {}, and rolls back to that",
                latest.number, self.title, deployed.number
            ));
        }
        warnings
    }
}

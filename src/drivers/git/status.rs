//! The status of the driver `git`'s target outside an attempt, and the plan for upgrading it.

use serde::Deserialize;
use serde_json::json;

use super::{
    observation::{GitObservation, GitPlan},
    verify::SyncState,
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            names::short_hash,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::Driver,
};

impl GitObservation {
    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let title = &self.delivery.title;
        if let Some(wait) = self.foreign_commit_wait() {
            return Err(wait);
        }
        if self.has_only_commit_as_evidence(last_change) && !self.delivery.has_in_source(&self.location.file) {
            let message = format!(
                "nothing shows that {} feeds {title}: no chart or container that fleetup can read has the version {}, \
                 and the file is outside the path that it applies; check `file` and `verify`",
                self.settings.title(),
                self.in_git
            );
            return Err(Wait::new(Reason::Invalid, message));
        }
        let not_installed = || Wait::new(Reason::NotInstalled, format!("{title} shows no version yet; check `verify`"));
        let spelled_as_wanted = |version: Version| if to.is_same(version.as_str()) { to.clone() } else { version };
        let running = spelled_as_wanted(self.running(last_change).ok_or_else(not_installed)?);
        let set_to = spelled_as_wanted(self.in_git.clone());
        let is_applied = set_to.is_same(running.as_str());
        let position = if set_to != *to {
            VersionPosition::OtherVersion
        } else if is_applied
            && (self.delivery.workloads.are_rolled_out() || last_change.is_some_and(|last| last.to == *to))
        {
            VersionPosition::OnVersion
        } else {
            VersionPosition::Moving { since: None }
        };
        let unapplied = (!is_applied).then(|| {
            Wait::new(Reason::Unhealthy, format!("{} is {set_to}, but {title} runs {running}", self.settings.title()))
        });
        let stale = self.stale_reason().map(|message| Wait::new(Reason::StaleStatus, message));
        let plan = GitPlan {
            previous: self.value.clone(),
            places: self.places_with(&running),
            reads_pods: self.delivery.unread_workloads.is_none(),
        };
        // Several rollouts may each change their own value, and be verified by one Kustomization.
        let value = self.settings.shared_value().map(|value| format!("{} {:?}", value.key, value.document));
        let written = format!("{}/{}", self.delivery.uid, short_hash(&value.unwrap_or_default()));
        Ok(TargetStatus {
            uid: self.delivery.uid.clone(),
            workloads: [("value".to_owned(), written.into())].into(),
            from: if set_to == *to { running.clone() } else { set_to.clone() },
            instances: stale.is_none().then(|| self.instances()),
            set_by: Some("a commit".to_owned()),
            unhealthy: stale.or(self.health_problem(position)).or(unapplied),
            blockers: self.blockers(to, last_change),
            saved_plan: json!(plan),
            set_to,
            ..TargetStatus::healthy(position, &running)
        })
    }

    pub fn foreign_commit_wait(&self) -> Option<Wait> {
        let (title, commit, branch) = (&self.delivery.title, self.foreign_commit.as_ref()?, self.settings.branch());
        let message = format!(
            "{title} has applied the commit {commit}, which the branch {branch} of {} does not have",
            self.settings.repo
        );
        Some(Wait::new(Reason::CheckUnknown, message))
    }

    /// Whether a commit with the value has been applied, and nothing else in the cluster shows the value, or showed
    /// the value that fleetup has replaced.
    fn has_only_commit_as_evidence(&self, last_change: Option<&VersionChange>) -> bool {
        let is_applied = self.applied.as_ref().is_some_and(|applied| self.in_git.is_same(applied.as_str()));
        let last_plan = last_change.and_then(|last| GitPlan::deserialize(&*last.saved_plan).ok());
        is_applied
            && self.live_version().is_none()
            && self.places_with(&self.in_git).is_empty()
            && last_plan.is_none_or(|plan| plan.places.is_empty())
    }

    /// The version that has reached the cluster. `None` if nothing there shows a version.
    fn running(&self, last_change: Option<&VersionChange>) -> Option<Version> {
        let mut taken = self.live_version().into_iter().chain(self.applied.clone());
        if let Some(other) = taken.find(|version| !self.in_git.is_same(version.as_str())) {
            return Some(other);
        }
        let places = self.places_with(&self.in_git);
        // After fleetup's own change, the charts and containers that had the old version decide. An applied commit may
        // not feed them at all.
        if let Some(last) = last_change.filter(|last| last.to.is_same(self.in_git.as_str()))
            && let Ok(plan) = GitPlan::deserialize(&*last.saved_plan)
            && !plan.places.iter().any(|place| places.contains(place))
            && let Some((_, version)) =
                self.running_versions().find(|(place, _)| plan.places.iter().any(|own| own == place))
        {
            return Some(version);
        }
        if !places.is_empty() || self.applied.is_some() {
            return Some(self.in_git.clone());
        }
        self.running_versions().next().map(|(_, version)| version)
    }

    pub fn stale_reason(&self) -> Option<String> {
        match &self.delivery.state {
            SyncState::Stale(message) => Some(message.clone()),
            _ => self.delivery.workloads.all.iter().find(|workload| workload.is_stale)?.not_ready_reason(),
        }
    }

    fn health_problem(&self, position: VersionPosition) -> Option<Wait> {
        let workloads = &self.delivery.workloads;
        let message = match &self.delivery.state {
            SyncState::Failed(message) | SyncState::Reconciling(message) => message.clone(),
            _ if workloads.have_no_pods() => self.no_pods_message(),
            _ => return workloads.problem(position == VersionPosition::OtherVersion),
        };
        Some(Wait::new(Reason::Unhealthy, message))
    }

    pub fn no_pods_message(&self) -> String {
        format!("every workload of {} is scaled to 0, so no pod can verify a version", self.delivery.title)
    }

    fn blockers(&self, to: &Version, last_change: Option<&VersionChange>) -> Vec<Wait> {
        let mut blockers = Vec::new();
        if let Some(cause) = &self.delivery.switched_off {
            blockers.push(Wait::new(
                Reason::Invalid,
                format!("{cause}, so a commit would not be applied; switch the sync on"),
            ));
        }
        if let Some(cause) = self.delivery.unread_workloads.as_ref().filter(|_| !self.delivery.checks_health) {
            let message = format!(
                "nothing would show a broken pod: {} checks no health, and fleetup {cause}",
                self.delivery.title
            );
            blockers.push(Wait::new(Reason::Forbidden, message));
        }
        if self.in_git.loses_variant_to(to) && last_change.is_none_or(|last| last.from != *to) {
            let message = format!(
                "{} is {}, and {to} lacks its variant; put the variant in `value`",
                self.settings.title(),
                self.value
            );
            blockers.push(Wait::new(Reason::Invalid, message));
        }
        blockers
    }

    /// The pods, and one instance for the object in `verify` unless it is ready and has pods.
    pub fn instances(&self) -> Vec<Instance> {
        let mut instances = self.delivery.workloads.instances();
        let state = match &self.delivery.state {
            SyncState::Ready if !instances.is_empty() => return instances,
            SyncState::Ready => InstanceState::Ready,
            SyncState::Failed(message) => InstanceState::Failing(message.clone()),
            SyncState::Rechecking(message) | SyncState::Reconciling(message) | SyncState::Stale(message) => {
                InstanceState::Starting(message.clone())
            }
        };
        instances.push(Instance::named(&self.delivery.title, state));
        instances
    }

    /// What a success would not prove.
    pub fn verification_gaps(&self) -> Vec<String> {
        let title = &self.delivery.title;
        if let Some(cause) = &self.delivery.unread_workloads {
            return vec![format!("only the status of {title} is judged, and not its pods: {cause}")];
        }
        if self.has_only_commit_as_evidence(None) {
            let value = self.settings.title();
            return vec![format!(
                "no chart or container of {title} has the version of {value}, so only the commit and the health are verified"
            )];
        }
        Vec::new()
    }
}

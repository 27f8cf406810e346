//! The next action of an attempt with the driver `git`: make the commit, and then follow it into the cluster.

use super::{
    effects::CommitEffect,
    observation::{GitObservation, GitPlan},
    verify::{CHART, SyncState},
};
use crate::{
    clients::git::{CommitMember, CommitRequest, Destination, ValueChange},
    domain::{
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::progress::TargetState,
    },
    drivers::{Action, AttemptContext, contract::SavedPlanError},
};

/// The versions that the attempt's current direction leads from and to.
fn direction<'a>(context: &AttemptContext<'a>) -> (&'a Version, &'a Version) {
    if context.is_rollback { (context.to, context.from) } else { (context.from, context.to) }
}

/// Whether the target may still be broken by another version, whose faults must not count.
fn is_recovery(context: &AttemptContext<'_>) -> bool {
    context.is_rollback || context.is_repair
}

impl GitObservation {
    fn plan(&self, context: &AttemptContext<'_>) -> Result<GitPlan, SavedPlanError> {
        context.parse_saved_plan(Some(&self.delivery.uid), &self.delivery.title)
    }

    pub fn next_action(&self, context: &AttemptContext<'_>) -> Action {
        let plan = match self.plan(context) {
            Ok(plan) => plan,
            Err(error) => return Action::gone(error),
        };
        let (from, to) = direction(context);
        if to.is_same(self.in_git.as_str()) {
            return self.withdraw_needless_pull_request(context).unwrap_or_else(|| self.follow(&plan, context));
        }
        // A rollback must not overwrite a value that someone else has set.
        if context.has_started || self.has_landed_unseen || (context.is_rollback && !from.is_same(self.in_git.as_str()))
        {
            return self.reverted();
        }
        if self.settings.pull_request.is_some() {
            return self.review(context);
        }
        Action::start(self.commit_effect(context, Destination::Branch, 1))
    }

    pub fn reverted(&self) -> Action {
        let message = format!(
            "someone else's commit has set {} to {}; fleetup will not overwrite it",
            self.settings.title(),
            self.value
        );
        Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)))
    }

    /// The first line of the commit, and the title of the pull request.
    pub fn subject(context: &AttemptContext<'_>) -> String {
        let (from, to) = direction(context);
        let verb = if context.is_rollback || from.is_after(to) { "Roll back" } else { "Upgrade" };
        let wave = context.review.map(|review| format!(", wave {}", review.wave)).unwrap_or_default();
        format!("{verb} {} to {to} (run {}{wave})", context.rollout, context.run)
    }

    /// `round` counts the branches of the attempt's current direction.
    pub fn commit_effect(&self, context: &AttemptContext<'_>, destination: Destination, round: u32) -> CommitEffect {
        let to = direction(context).1;
        let member = CommitMember {
            attempt: context.attempt.clone(),
            step: CommitMember::step_name(context.is_rollback, round),
            cluster: context.cluster.clone(),
            from: self.in_git.to_string(),
            to: to.to_string(),
        };
        let value = self.format.value_for(to);
        let place = if destination == Destination::Branch { self.settings.branch() } else { "a new branch" };
        CommitEffect {
            description: format!("set {} to {value} on {place}", self.settings.title()),
            repository: self.repository.clone(),
            request: CommitRequest {
                destination,
                author: self.settings.author().to_owned(),
                subject: Self::subject(context),
            },
            change: ValueChange {
                location: self.location.clone(),
                previous: self.value.clone(),
                value,
                member,
                since: context.started_at,
            },
            is_rollback: context.is_rollback,
            round,
        }
    }

    /// Whether the charts and containers that had the old version have the wanted one. Another of them may have had
    /// the old version by chance, so an upgrade needs only one, and a rollback needs all.
    fn runs_version(&self, plan: &GitPlan, context: &AttemptContext<'_>) -> bool {
        let to = direction(context).1;
        let places = self.places_with(to);
        let has_version = |place: &String| places.contains(place);
        if plan.places.is_empty() {
            !places.is_empty() || self.applied.is_some()
        } else if context.is_rollback {
            plan.places.iter().all(has_version)
        } else {
            plan.places.iter().any(has_version)
        }
    }

    /// Whether Flux or Argo CD has taken up the wanted version, so that what they report is about that version.
    fn has_arrived(&self, plan: &GitPlan, context: &AttemptContext<'_>) -> bool {
        let is_wanted = |version: &Version| direction(context).1.is_same(version.as_str());
        let taken: Vec<_> =
            self.live_version().into_iter().chain(self.attempted.clone().or(self.applied.clone())).collect();
        if !taken.is_empty() {
            return taken.iter().all(is_wanted);
        }
        let chart = self.delivery.attempted_chart.as_ref().filter(|_| plan.places.iter().any(|place| place == CHART));
        let chart = chart.map(|chart| self.format.version_in_tag(chart, &self.in_git));
        if context.is_rollback {
            self.runs_version(plan, context) && chart.as_ref().is_none_or(is_wanted)
        } else {
            self.runs_version(plan, context) || chart.as_ref().is_some_and(is_wanted)
        }
    }

    /// Whether the workloads' newest pods are those of the wanted version.
    pub fn judges_pods(&self, context: &AttemptContext<'_>) -> bool {
        let Ok(plan) = self.plan(context) else { return false };
        let is_applied =
            matches!(self.delivery.state, SyncState::Ready | SyncState::Failed(_)) && self.runs_version(&plan, context);
        context.has_started && self.has_arrived(&plan, context) && (is_applied || !is_recovery(context))
    }

    /// Reports how far the wanted value has come from the branch to the pods.
    fn follow(&self, plan: &GitPlan, context: &AttemptContext<'_>) -> Action {
        let to = direction(context).1;
        let (title, workloads) = (&self.delivery.title, &self.delivery.workloads);
        let unread = self.delivery.unread_workloads.clone().filter(|_| plan.reads_pods);
        if let Some(wait) = self.foreign_commit_wait().or(unread.map(|cause| Wait::new(Reason::CheckUnknown, cause))) {
            return Action::AwaitReading(wait);
        }
        if let Some(message) = self.stale_reason() {
            return Action::Report(TargetState::Stale(message));
        }
        if !self.has_arrived(plan, context) {
            return match &self.delivery.switched_off {
                Some(cause) => Action::Report(TargetState::Stale(format!("{cause}, so the commit is not applied"))),
                None => Action::working(format!("{to} is in Git, and {title} has not taken it up yet")),
            };
        }
        if is_recovery(context)
            && !context.is_watch_only
            && let Some(deletion) = workloads.stuck_pod_deletion()
        {
            return Action::write(deletion);
        }
        if let Some(fault) = workloads.pod_fault().filter(|_| self.judges_pods(context)) {
            return Action::faulty(Reason::PodFaulty, fault);
        }
        let is_commit_applied =
            self.is_applied_current && self.applied.as_ref().is_none_or(|applied| to.is_same(applied.as_str()));
        match &self.delivery.state {
            // The Kustomization may have the fix, while the HelmRelease in it still reports the earlier failure.
            SyncState::Failed(message) if is_recovery(context) && !self.runs_version(plan, context) => {
                Action::working(message)
            }
            SyncState::Failed(message) => Action::faulty(Reason::OperatorFailed, message),
            SyncState::Reconciling(message) => Action::working(message),
            _ if !is_commit_applied => {
                Action::working(format!("{title} has not finished applying the commit with {to}"))
            }
            _ if !self.runs_version(plan, context) => Action::working(format!(
                "{title} has the commit, but does not run {to}; check that {} feeds it",
                self.settings.file
            )),
            _ if workloads.have_no_pods() => Action::working(self.no_pods_message()),
            _ => match workloads.all.iter().find(|workload| !workload.is_rolled_out()) {
                Some(workload) => Action::working(workload.not_ready_reason().unwrap_or_default()),
                None => Action::done(self.instances()),
            },
        }
    }
}

//! The next action of an attempt on a Helm release: run Helm, and then judge the release's workloads.
//!
//! The release's latest revision says how far Helm has come, so a lost exit code alone stops nothing.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    cli,
    inputs::max_run_time,
    observation::{ANNOTATION_KEY, HelmObservation, LaunchInputs},
    plan::{HelmOperation, HelmPlan},
    workloads::ChartJobState,
};
use crate::{
    domain::{
        schedule::time_after,
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{ProgramExit, ProgramLaunch, Progress},
            progress::TargetState,
        },
    },
    drivers::{Action, AttemptContext, common::annotations::cleanup_description},
    exec::{Program, ProgramPresence},
    k8s::write::{ObjectAddress, Write},
};

/// The pause before Helm runs again, after an outage has stopped it before it changed anything.
const RELAUNCH_DELAY: Duration = Duration::from_secs(10);

impl HelmObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let progress = self.workloads.progress();
        let no_progress = Progress { done: 0, ..progress };
        let plan: HelmPlan = match context.parse_saved_plan(Some(context.target_uid), &self.title) {
            Ok(plan) => plan,
            Err(error) => return (Action::gone(error), no_progress),
        };
        let only_watches = context.is_watch_only
            || (!context.is_rollback && (context.is_adopted || plan.operation == HelmOperation::Verify));
        if !only_watches && !context.has_started && !self.annotations.records_start_of(context) {
            return (Action::start(self.start_write(context, &plan)), no_progress);
        }
        if let Some(wait) = self.running_helm(context) {
            return (Action::AwaitProgram(wait), no_progress);
        }
        let version = if context.is_rollback { context.from } else { context.to };
        let latest = &self.release.latest;
        if self.has_reached(version, &plan, context.is_rollback)
            || (only_watches && latest.is_deployed() && latest.has_version(version))
        {
            return (self.judge_workloads(context), progress);
        }
        let action = match (plan.operation, plan.previous) {
            _ if only_watches || latest.number < plan.base => self.foreign_revision(version),
            (_, Some(previous)) if context.is_rollback => self.roll_back(previous, &plan, version, context),
            (_, None) if context.is_rollback => Action::gone(format!("{} has no revision to go back to", self.title)),
            (HelmOperation::Rollback(target), _) => self.roll_back(target, &plan, version, context),
            (HelmOperation::Upgrade | HelmOperation::Verify, _) => self.upgrade(&plan, context),
        };
        (action, no_progress)
    }

    fn start_write(&self, context: &AttemptContext<'_>, plan: &HelmPlan) -> Write {
        let version = if context.is_rollback { context.from } else { context.to };
        let description = format!("mark the move to {version} in ConfigMap {}", self.settings.config_map_name());
        self.write_annotations(self.annotations.start_patch(ANNOTATION_KEY, context, plan.clone()), description)
    }

    /// Patches the ConfigMap's annotations, or creates the ConfigMap with them.
    fn write_annotations(&self, annotations: Value, description: String) -> Write {
        let patch = json!({"metadata": {"annotations": annotations}});
        if let Some(config_map) = &self.config_map {
            return Write::merge(config_map.as_ref(), patch, description);
        }
        // Merging into an empty object drops the nulls, which a create does not accept.
        let mut body = json!({});
        json_patch::merge(&mut body, &patch);
        let address = ObjectAddress::new::<ConfigMap>(&self.settings.namespace, &self.settings.config_map_name());
        Write::create(address, body, description)
    }

    /// The wait for a Helm of fleetup's that is running, or may be. A pending revision is no lock against a rollback, so
    /// nothing is launched until that Helm is known to be gone.
    fn running_helm(&self, context: &AttemptContext<'_>) -> Option<Wait> {
        let max_run_time = max_run_time(&self.settings);
        let wait = |state: &str| Some(Wait::new(Reason::InProgress, format!("Helm {state}, for {}", self.title)));
        let latest = &self.release.latest;
        let Some(launch) = context.launch else {
            let is_other_store = latest.own_upgrade.as_ref().is_some_and(|own| own.store != context.store.as_str());
            let is_recent = latest.created_at.is_some_and(|at| Timestamp::now() < time_after(at, max_run_time));
            if latest.is_pending() && is_other_store && is_recent {
                return wait("was launched from another store, and may run until its timeout");
            }
            return None;
        };
        // The last thing that Helm does is to give its revision a final status.
        let has_ended = !latest.is_pending()
            && latest.own_upgrade.as_ref().is_some_and(|own| own.attempt == context.attempt.as_str())
            && launch.step.as_deref() == Some("upgrade");
        let may_still_run = context.launch_followed_for < max_run_time;
        match context.presence {
            _ if launch.exit.is_some() => None,
            ProgramPresence::Supervised => wait("is running"),
            ProgramPresence::Orphaned if may_still_run => wait("is still running from before a restart"),
            ProgramPresence::Unknown if may_still_run && !has_ended && self.launch_inputs.is_some() => {
                wait("was launched on another machine, and may run until its timeout")
            }
            ProgramPresence::Orphaned | ProgramPresence::Unknown | ProgramPresence::Absent => None,
        }
    }

    fn upgrade(&self, plan: &HelmPlan, context: &AttemptContext<'_>) -> Action {
        let latest = &self.release.latest;
        if latest.own_upgrade.as_ref().is_some_and(|own| own.attempt == context.attempt.as_str()) {
            return self.unfinished_revision(context);
        }
        if let Some(previous) = plan.previous
            && self.is_latest_own
            && (latest.is_pending() || latest.number > plan.base)
        {
            return self.roll_back(previous, plan, context.to, context);
        }
        let is_cleared = plan.previous.is_some_and(|previous| latest.is_rollback_to(previous)) && latest.is_deployed();
        if latest.number > plan.base && !is_cleared {
            return self.foreign_revision(context.to);
        }
        self.with_inputs(|LaunchInputs { commands, chart, .. }| {
            let Some(chart) = chart else {
                return Action::working(format!("the chart of {} has not been read", self.title));
            };
            if let Some(action) = self.apply_crds(context) {
                return action;
            }
            self.launch(commands.upgrade(chart, latest, plan.previous, context), context)
        })
    }

    fn apply_crds(&self, context: &AttemptContext<'_>) -> Option<Action> {
        let mut unapplied = self.crds.iter().filter(|crd| !context.results.contains_key(&crd.result_key()));
        if let Some(changed) = unapplied.find(|crd| crd.differs()) {
            return Some(Action::advance(changed.apply()));
        }
        let unserved = self.crds.iter().find(|crd| !crd.is_established())?;
        Some(Action::working(format!("CRD {} is not established yet", unserved.crd.name)))
    }

    /// Rolls back to revision `target`, on the way to `version`.
    fn roll_back(&self, target: u32, plan: &HelmPlan, version: &Version, context: &AttemptContext<'_>) -> Action {
        let latest = &self.release.latest;
        let has_launched = context.launch.is_some_and(|launch| launch.step.as_deref() != Some("upgrade"));
        if has_launched && latest.number > plan.base && latest.is_rollback_to(target) {
            return self.unfinished_revision(context);
        }
        // A rollback would drop whatever values someone else's revision has added.
        if latest.number > plan.base && !self.is_latest_own {
            return self.foreign_revision(version);
        }
        self.with_inputs(|inputs| match &inputs.rollback_target {
            Some(target) => self.launch(inputs.commands.rollback(target), context),
            None => {
                Action::faulty(Reason::Invalid, format!("revision {target} has left the history of {}", self.title))
            }
        })
    }

    /// The action that `use_inputs` makes of the inputs for a launch, or what to do while they cannot be had.
    fn with_inputs(&self, use_inputs: impl FnOnce(&LaunchInputs) -> Action) -> Action {
        match &self.launch_inputs {
            Some(Ok(inputs)) => use_inputs(inputs),
            // An outage of the repository says nothing about the version, so it stops the clocks.
            Some(Err(wait)) if wait.reason.is_unknown() => Action::AwaitProgram(wait.clone()),
            Some(Err(wait)) => Action::Report(TargetState::Working(wait.clone())),
            None => Action::working(format!("the inputs for {} have not been read", self.title)),
        }
    }

    /// Launches Helm, or reports on an earlier launch of the same step that has made no revision.
    fn launch(&self, program: Program, context: &AttemptContext<'_>) -> Action {
        let earlier = context.launch.filter(|launch| launch.step == program.step);
        // With neither an exit code nor a revision, Helm has changed nothing, and may not even have started.
        let Some(ProgramLaunch { exit: Some(exit), .. }) = earlier else { return Action::Launch(program) };
        let Some(cause) = self.failure_of(exit) else { return self.await_revision() };
        if cli::reason_of(&exit.output) != Reason::Unreachable {
            return Action::faulty(Reason::CommandFailed, cause);
        }
        if context.launch_followed_for < RELAUNCH_DELAY {
            return Action::Report(TargetState::Working(Wait::new(Reason::Unreachable, cause)));
        }
        Action::Launch(program)
    }

    fn failure_of(&self, exit: &ProgramExit) -> Option<String> {
        let failure = exit.failure.as_ref()?;
        Some(format!("Helm failed for {}: {}", self.title, cli::error_in(&exit.output).unwrap_or(failure)))
    }

    fn await_revision(&self) -> Action {
        Action::working(format!("Helm has exited with 0, but {} has no new deployed revision", self.title))
    }

    /// Reports on this attempt's own revision, which Helm has left failed or pending.
    fn unfinished_revision(&self, context: &AttemptContext<'_>) -> Action {
        let latest = &self.release.latest;
        let exit = context.launch.and_then(|launch| launch.exit.as_ref());
        if exit.is_some_and(|exit| exit.failure.is_none()) && latest.is_pending() {
            return self.await_revision();
        }
        if latest.is_pending() {
            let how = exit.and_then(|exit| cli::error_in(&exit.output).or(exit.failure.as_deref()));
            let message = format!(
                "Helm has stopped half-way, and left revision {} of {} {} ({}); `fleetup retry` or `fleetup rollback` clears that",
                latest.number,
                self.title,
                latest.status,
                how.unwrap_or("its exit code is lost")
            );
            return Action::faulty(Reason::OutcomeUnknown, message);
        }
        let wrong_version = || format!("revision {} of {} has version {}", latest.number, self.title, latest.version);
        Action::faulty(Reason::CommandFailed, self.not_deployed_reason().unwrap_or_else(wrong_version))
    }

    /// Reports a revision that fleetup did not expect.
    fn foreign_revision(&self, wanted: &Version) -> Action {
        if let Some(wait) = self.foreign_pending() {
            return Action::Report(TargetState::Working(wait));
        }
        let latest = &self.release.latest;
        let message = format!(
            "someone else has made revision {} of {} ({}, version {}), so fleetup does not move it to {wanted}",
            latest.number, self.title, latest.status, latest.version
        );
        Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)))
    }

    /// Reports how far the controllers have got with the deployed revision.
    fn judge_workloads(&self, context: &AttemptContext<'_>) -> Action {
        let workloads = &self.workloads.all;
        if let Some(stale) = workloads.iter().find(|workload| workload.is_stale) {
            return Action::Report(TargetState::Stale(stale.not_ready_reason().unwrap_or_default()));
        }
        if let Some(reverted) = self.reverted_image() {
            return Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, reverted)));
        }
        if (context.is_rollback || context.is_repair)
            && !context.is_watch_only
            && let Some(deletion) = self.workloads.stuck_pod_deletion()
        {
            return Action::write(deletion);
        }
        if let Some(fault) = self.workloads.pod_fault() {
            return Action::faulty(Reason::PodFaulty, fault);
        }
        // A rollback or a repair may meet the Job of an earlier failure.
        let jobs = if context.is_rollback || context.is_repair { &[] } else { self.jobs.as_slice() };
        for job in jobs {
            if let ChartJobState::Failed(message) = job {
                return Action::faulty(Reason::PodFaulty, message);
            }
        }
        if let Some(workload) = workloads.iter().find(|workload| !workload.is_rolled_out()) {
            return Action::working(workload.not_ready_reason().unwrap_or_default());
        }
        if let Some(ChartJobState::Running(message)) = jobs.first() {
            return Action::working(message);
        }
        if self.workloads.have_no_pods() {
            return Action::working(format!(
                "every workload of {} is scaled to 0, so no pod can verify it",
                self.title
            ));
        }
        Action::done(self.instances())
    }

    /// Updates the annotations, and deletes the ConfigMap once it has none.
    pub fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        let latest = &self.release.latest;
        let mut annotations = self.annotations.clone();
        annotations.set_failed(ANNOTATION_KEY, context, failed);
        // While the failed version is in place, a retry or a rollback needs the plan.
        let is_left_in_place =
            failed && self.is_latest_own && (!latest.is_deployed() || latest.has_version(context.to));
        annotations.upgrade.take_if(|upgrade| upgrade.is_owned_by(context) && !is_left_in_place);
        if annotations.upgrade.is_none() && annotations.failed.is_empty() {
            let config_map = self.config_map.as_ref().filter(|found| found.metadata.deletion_timestamp.is_none())?;
            return Some(Write::delete(config_map.as_ref(), format!("delete ConfigMap {}", config_map.name_any())));
        }
        if annotations == self.annotations {
            return None;
        }
        Some(self.write_annotations(annotations.merge_patch(), cleanup_description(context, failed)))
    }
}

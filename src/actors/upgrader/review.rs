//! An attempt whose change waits in a pull request. A closed gate makes the pull request a draft, and does not withdraw
//! the attempt, so that its reviews are kept.

use std::time::Duration;

use super::{
    send::{ActionOutcome, EffectPurpose},
    task::{AttemptTask, Flow, Interruption, WatchSession},
};
use crate::{
    actors::cluster::AttemptDecision,
    domain::{
        admission::{Activity, ReviewMember, ReviewStatus},
        types::wait::{Reason, Wait},
        upgrade::{attempt::AttemptReport, progress::TargetState},
    },
    drivers::{Observation, ReviewEffect},
};

/// How often the gates are checked. The forge and the repository have longer intervals of their own.
const REVIEW_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The gates of a pull request, as of one iteration.
pub struct ReviewGates {
    pub status: ReviewStatus,
    /// The window, freeze, pause or halt that holds it.
    closed_gate: Option<Wait>,
    /// Why the attempt will never be allowed to start.
    end: Option<Wait>,
    /// A check has no result yet, so the pull request is left as it is.
    awaited_check: Option<Wait>,
}

impl AttemptTask<'_> {
    /// Until the attempt has a branch, it passes the gates as any other attempt does.
    pub async fn review_gates(
        &mut self,
        members: Vec<ReviewMember>,
        observation: &dyn Observation,
        session: &WatchSession,
    ) -> Result<ReviewGates, Interruption> {
        let status = self.reporter.review_status(members).await?;
        let mut gates = ReviewGates { status, closed_gate: None, end: None, awaited_check: None };
        if !self.is_in_review() {
            return Ok(gates);
        }
        match self.reporter.request_decision(Activity::Write).await? {
            AttemptDecision::Proceed => {}
            AttemptDecision::Hold(wait) => gates.closed_gate = Some(wait),
            AttemptDecision::Ended => return Err(Interruption::Ended),
        }
        let mut hold = gates.closed_gate.clone();
        if self.reporter.attempt.is_starting() {
            hold = hold.or_else(|| self.start_blocker(observation));
            if hold.is_none() {
                (hold, gates.awaited_check) = self.read_checks_before_start(session).await?;
            }
            // `InProgress` says that the target is no longer what preflight has seen.
            let is_final = |wait: &Wait| {
                matches!(
                    wait.reason,
                    Reason::Aborted
                        | Reason::Removed
                        | Reason::Superseded
                        | Reason::WindowBreached
                        | Reason::InProgress
                )
            };
            gates.end = hold.clone().filter(is_final);
        }
        gates.status.hold = hold.or(gates.status.hold);
        Ok(gates)
    }

    /// Whether the attempt has pushed a branch. Its name is the first result that the attempt stores.
    pub fn is_in_review(&self) -> bool {
        !self.reporter.attempt.results.is_empty()
    }

    /// Records the window of a merge, and any gate that was closed. The attempt follows the change all the same.
    pub async fn report_merge(&mut self, gates: &ReviewGates) -> Result<(), Interruption> {
        if let Some(schedule) = gates.status.schedule.clone()
            && self.is_in_review()
            && self.reporter.attempt.is_starting()
        {
            self.reporter.report_later(AttemptReport::Merged(schedule));
        }
        let is_about_fleetup =
            |wait: &&Wait| matches!(wait.reason, Reason::FleetFileStale | Reason::FleetFileBehind | Reason::Stopping);
        if let Some(gate) = gates.closed_gate.as_ref().filter(|wait| !is_about_fleetup(wait)) {
            let warning = format!("the change was merged against a gate, and is being followed ({gate})");
            self.reporter.report_and_commit(AttemptReport::Warning(warning)).await?;
        }
        Ok(())
    }

    /// Performs one step of the review. No clock runs meanwhile.
    pub async fn run_review(
        &mut self,
        mut wait: Wait,
        effect: Option<ReviewEffect>,
        gates: Option<&ReviewGates>,
        session: &mut WatchSession,
    ) -> Result<Flow, Interruption> {
        self.tracker.suspend();
        let (end, awaited_check) =
            gates.map(|gates| (gates.end.clone(), gates.awaited_check.clone())).unwrap_or_default();
        let to_send = match (effect, end, awaited_check) {
            (Some(ReviewEffect::Restrict(effect)), ..) => Some((effect, EffectPurpose::Restrict)),
            // By now it is a draft, so nobody can merge it while the attempt is being withdrawn.
            (_, Some(end), _) if end.reason == wait.reason => return Ok(Flow::End(AttemptReport::Withdrawing(end))),
            (Some(ReviewEffect::Release(_)), _, Some(awaited)) => {
                wait = awaited;
                None
            }
            (Some(ReviewEffect::Release(effect)), _, None) => Some((effect, EffectPurpose::Release)),
            (None, ..) => None,
        };
        let mut flow = Flow::Await(REVIEW_POLL_INTERVAL);
        if let Some((effect, purpose)) = to_send.filter(|(effect, _)| !effect.is_too_soon()) {
            match self.send(effect, purpose, session).await? {
                ActionOutcome::Instead(instead) => return Ok(instead),
                ActionOutcome::State(TargetState::Working(refusal), _) if refusal.reason != Reason::InProgress => {
                    wait = refusal
                }
                ActionOutcome::State(_, Duration::ZERO) => flow = Flow::Proceed,
                ActionOutcome::State(..) => {}
            }
        }
        self.reporter.report_later(AttemptReport::Waiting(wait));
        Ok(flow)
    }
}

//! How an attempt moves its upgrade on: its beginning, its reports and its end.

use jiff::Timestamp;

use super::{LastResult, Move, Phase, Upgrade};
use crate::domain::{
    attempt::{Attempt, Kind, Launch, Opening, Outcome, Report, Stage},
    wait::{Reason, Wait},
};

impl Upgrade {
    fn moving_phase(kind: Kind) -> Phase {
        if kind == Kind::Upgrade { Phase::Upgrading } else { Phase::RollingBack }
    }

    pub fn begin(&mut self, attempt: Attempt) {
        let message = format!("moving from {} to {}", attempt.from, attempt.to);
        self.enter(Self::moving_phase(attempt.kind), [Wait::new(Reason::InProgress, message)]);
        if attempt.kind != Kind::Recall {
            self.from = Some(attempt.from.clone());
        }
        self.attempt = Some(attempt);
    }

    pub fn park(&mut self, parked: bool) {
        if let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.parked != parked) {
            attempt.parked = parked;
            self.phase = Self::moving_phase(attempt.kind);
        }
    }

    /// Ends a parked attempt where it stands, with no further write.
    pub fn abandon(&mut self, why: Wait, now: Timestamp) {
        let Some(attempt) = &mut self.attempt else { return };
        (attempt.stage, attempt.fault, self.recalled) = (Stage::Tidying(Outcome::Failed), Some(why.clone()), None);
        self.end(Some(Vec::new()), now);
        self.enter(Phase::Cancelled, [why]);
    }

    pub fn apply(&mut self, report: Report, now: Timestamp) {
        let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.stage != Stage::Ended) else {
            return;
        };
        match report {
            Report::Waiting(wait) => self.explain(Some(wait)),
            Report::Progressed(progress) => attempt.progress = progress,
            Report::Detailed(detail) => attempt.detail.advance(detail),
            Report::Preparing => attempt.prepared = true,
            Report::State(state) => self.state = state,
            Report::Intent(write) => {
                attempt.last_write = Some(write);
                if attempt.opening == Opening::Unsent {
                    attempt.opening = Opening::Sent;
                }
            }
            Report::Landed => {
                (attempt.opening, self.retry) = (Opening::Landed, None);
                if attempt.kind == Kind::Upgrade {
                    let (from, to) = (attempt.from.clone(), attempt.to.clone());
                    self.last_move = Some(Move { run: self.run, from, to, saved: attempt.saved.clone() });
                }
            }
            Report::Launched => attempt.launch = Some(Launch { at: now, exit: None }),
            Report::Exited(exit) => attempt.launch.iter_mut().for_each(|launch| launch.exit = Some(exit.clone())),
            Report::Reached => attempt.reach(),
            Report::Fault(fault) => {
                attempt.fail(fault, true);
                if attempt.stage == Stage::Back {
                    self.phase = Phase::RollingBack;
                }
                self.explain(None);
            }
            Report::Lost(fault) => {
                attempt.fail(fault, false);
                self.explain(None);
            }
            Report::Ended { running, held, alerts, is_moving } => {
                self.running = running.or(self.running.take());
                self.held = held;
                self.end(alerts, now);
                if let Some(attempt) = self.attempt.as_mut().filter(|_| is_moving) {
                    attempt.stage = Stage::Overdue;
                }
            }
            Report::Withdrawing(wait) => {
                (attempt.stage, attempt.parked) = (Stage::Withdrawing, false);
                if attempt.opening == Opening::Landed {
                    self.last_move = None;
                }
                self.explain(Some(wait));
            }
            Report::Withdrawn(wait) => self.start_over([wait]),
        }
    }

    /// Once there is a fault it stays the reason, with the present wait after it.
    fn explain(&mut self, wait: Option<Wait>) {
        let fault = self.attempt.as_ref().and_then(|attempt| attempt.fault.clone());
        self.waits = fault.into_iter().chain(wait).collect();
    }

    fn end(&mut self, alerts: Option<Vec<String>>, now: Timestamp) {
        let Some(attempt) = &mut self.attempt else { return };
        let Stage::Tidying(outcome) = attempt.stage else { return };
        (attempt.stage, attempt.parked) = (Stage::Ended, false);
        // An attempt that is looked at again keeps its one result, and the alerts that were recorded with it.
        let recorded = attempt.result.and(self.last_result.as_ref()).and_then(|last| last.alerts.clone());
        attempt.result.get_or_insert(outcome);
        let (started_at, completed_at) = (attempt.started_at, *attempt.completed_at.get_or_insert(now));
        let (phase, fault) = match (outcome, attempt.kind) {
            (Outcome::Succeeded, _) => (Phase::Upgraded, None),
            // This run asked for the older version, and has it.
            (Outcome::RolledBack, Kind::Revert) => (Phase::UpToDate, None),
            (Outcome::RolledBack, _) => (Phase::RolledBack, attempt.fault.clone()),
            (Outcome::Failed, _) => (Phase::Failed, attempt.fault.clone()),
            (Outcome::RollbackFailed, _) => (Phase::RollbackFailed, attempt.fault.clone()),
        };
        let (from, to) = attempt.judged();
        let (from, to, succeeded) = (from.clone(), to.clone(), matches!(phase, Phase::Upgraded | Phase::UpToDate));
        self.last_result =
            Some(LastResult { from, to, succeeded, alerts: recorded.or(alerts), started_at, completed_at });
        (self.rollback_failed, self.retry) = (outcome == Outcome::RollbackFailed, None);
        if succeeded {
            self.arrive(phase);
        } else {
            self.enter(phase, fault);
        }
        if outcome == Outcome::RolledBack {
            self.last_move = None;
            self.finish_recall();
        }
        (self.recalled, self.legacy) = (None, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::fixtures::{at, ended, fault, upgrading};

    fn after(auto_rollback: bool, reports: impl IntoIterator<Item = Report>) -> Upgrade {
        let mut upgrade = upgrading("a");
        upgrade.attempt.as_mut().unwrap().terms.auto_rollback = auto_rollback;
        for report in reports {
            upgrade.apply(report, at(9));
        }
        upgrade
    }

    #[test]
    fn a_fault_spends_budget_before_the_rollback_ends() {
        let upgrade = after(true, [Report::Landed, Report::Fault(fault())]);
        assert_eq!(upgrade.phase, Phase::RollingBack);
        assert!(upgrade.spends_budget() && upgrade.in_flight().is_some());
    }

    #[test]
    fn each_path_ends_in_its_phase() {
        let (landed, failed) = (|| Report::Landed, || Report::Fault(fault()));
        for (auto, reports, phase) in [
            (true, vec![landed(), Report::Reached], Phase::Upgraded),
            (false, vec![landed(), failed()], Phase::Failed),
            (true, vec![failed()], Phase::Failed),
            (true, vec![landed(), Report::Lost(fault())], Phase::Failed),
            (true, vec![landed(), failed(), Report::Reached], Phase::RolledBack),
            (true, vec![landed(), failed(), failed()], Phase::RollbackFailed),
        ] {
            let upgrade = after(auto, reports.into_iter().chain([ended()]));
            assert_eq!(upgrade.phase, phase);
            assert_eq!(upgrade.rollback_failed, phase == Phase::RollbackFailed);
            assert!(upgrade.in_flight().is_none());
        }
    }

    #[test]
    fn a_late_finish_adds_no_second_result() {
        let mut upgrade = after(false, [Report::Landed, Report::Fault(fault()), ended()]);
        upgrade.attempt.as_mut().unwrap().stage = Stage::Recheck;
        upgrade.apply(Report::Reached, at(20));
        upgrade.apply(ended(), at(20));
        assert_eq!(upgrade.phase, Phase::Upgraded);
        assert_eq!(upgrade.attempt.unwrap().result, Some(Outcome::Failed));
    }
}

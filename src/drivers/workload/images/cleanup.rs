//! Cleanup after an attempt on an app: the cleanup of each workload's own driver.

use super::{observation::AppObservation, plan::AppPlan, writes::WorkloadEffect};
use crate::drivers::{AttemptContext, CleanupAction};

impl AppObservation {
    pub fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        let turns = self.turns(&AppPlan::of(context).ok()?, context).ok()?;
        // The workload that was written last may still be replacing pods, so its hold comes first.
        for turn in turns.iter().rev() {
            let held = turn.status(context).ok().and_then(|status| status.held);
            // An earlier attempt may have left a change on a workload that this attempt has not reached.
            let is_releasable = held.is_some_and(|held| held.releasable);
            if failed && !turn.has_moved(context) && !is_releasable {
                continue;
            }
            let context = AttemptContext { is_adopted: context.is_adopted || is_releasable, ..*context };
            match turn.with_context(&context, |context| turn.workload.observation.cleanup(context, failed)) {
                Some(CleanupAction::Write(effect)) => {
                    return Some(CleanupAction::write(WorkloadEffect::new(turn.workload, effect)));
                }
                Some(other) => return Some(other),
                None => {}
            }
        }
        None
    }
}

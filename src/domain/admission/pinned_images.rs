//! For rollouts with `pin: true`: stores a run's digests, and holds a run for which an image may not exist.

use jiff::Timestamp;

use super::{AdmissionState, run_index::RunIndex};
use crate::domain::{
    events::change::{Change, run_changes},
    types::{
        image_digests::PinnedImage,
        names::{RolloutName, short_list},
        wait::{Reason, Wait},
    },
};

impl AdmissionState {
    /// Gives the rollout's current run this digest, unless the run has one for the tag. Returns the changes to store.
    pub fn pin_image(&mut self, rollout: &RolloutName, pinned: PinnedImage, now: Timestamp) -> Vec<Change> {
        let Some(run) = self.state.runs.get_mut(rollout) else { return Vec::new() };
        let before = run.clone();
        run.digests.insert(pinned);
        run_changes(Some(&before), run, now)
    }
}

impl RunIndex {
    /// Blocks the run's first start while any member's image may not exist, be it in another mirror or for another
    /// override. Once the run is under way, a missing image blocks only the members that need it.
    pub(super) fn image_gate(&self) -> Option<Wait> {
        if self.awaiting_image.is_empty() || !self.started.is_empty() {
            return None;
        }
        let clusters = short_list(self.cluster_names(self.awaiting_image.iter()));
        let message = format!(
            "nothing starts until the images for these clusters are found: {clusters}; see `fleetup why CLUSTER`"
        );
        Some(Wait::new(Reason::WaitingForImage, message))
    }
}

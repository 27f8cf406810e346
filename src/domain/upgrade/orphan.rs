//! Another store's unfinished work. A new store that finds some has probably replaced a lost one, with its pauses,
//! failures and soaks; so it finishes that work, and waits for a person before it starts any other.

use serde::{Deserialize, Serialize};

use super::{RollbackRequest, Upgrade, UpgradeEvent};
use crate::domain::{
    reconcile::{
        DecisionContext,
        target_status::{TargetStatus, VersionPosition},
    },
    steering::Note,
    types::names::{ClusterName, StoreId},
};

/// What an attempt leaves in a cluster while it lasts.
#[derive(Clone, Debug, PartialEq)]
pub struct OrphanEvidence {
    pub store: StoreId,
    pub kind: OrphanEvidenceKind,
    /// Its Lease is still there. Without, the attempt was given up, perhaps by a person.
    pub is_leased: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrphanEvidenceKind {
    Lease,
    Annotation,
    /// The mark of an automatic rollback.
    RollbackAnnotation,
}

/// Set on an upgrade whose target had another store's trace when this store first saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OrphanState {
    Met,
    /// Its next attempt goes on with that work.
    Finishing,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum StoreTrust {
    #[default]
    Untested,
    Withheld(Note),
    /// By `resume --all`.
    Given,
}

impl StoreTrust {
    pub fn withheld_note(cluster: &ClusterName, at: jiff::Timestamp) -> Note {
        let reason = format!("this store is new, and cluster {cluster} has another store's unfinished work");
        Note { by: "fleetup".into(), at, reason: Some(reason) }
    }
}

/// The trace of an attempt that is not ours, and has not ended. One that has failed keeps its mark, for the undo.
pub(in crate::domain) fn foreign(survey: &TargetStatus, situation: DecisionContext<'_>) -> Option<OrphanEvidenceKind> {
    let has_failed = survey.failure_annotation.as_ref().is_some_and(|mark| mark.version == survey.set_to);
    let trace = situation.preflight.orphan_evidence.as_ref().filter(|trace| trace.store != *situation.store)?;
    (trace.kind != OrphanEvidenceKind::Annotation || !has_failed).then_some(trace.kind)
}

/// Works out whether a waiting upgrade goes on with such work. True if that has changed, and with it its gates.
pub(in crate::domain) fn take_up(upgrade: &mut Upgrade, survey: &TargetStatus, situation: DecisionContext<'_>) -> bool {
    let Some(before) = upgrade.orphan else { return false };
    let (trace, nature) = (foreign(survey, situation), situation.rollout.policy.nature);
    let failed =
        survey.failure_annotation.as_ref().filter(|mark| mark.version == upgrade.to && mark.from == survey.set_to);
    // To go on with half a cluster could put a second program, or a drain, beside one that nobody has seen end.
    let may_write =
        !nature.whole_cluster && situation.preflight.orphan_evidence.as_ref().is_some_and(|it| it.is_leased);
    if let Some(failed) = failed
        .filter(|_| trace == Some(OrphanEvidenceKind::RollbackAnnotation) && may_write && upgrade.rollback().is_none())
    {
        let note =
            Note { by: "fleetup".into(), at: situation.now, reason: Some("another store began this rollback".into()) };
        let rollback =
            RollbackRequest { note, from: upgrade.to.clone(), to: failed.from.clone(), is_urgent: true, cause: None };
        upgrade.transition(UpgradeEvent::RollbackRequested(Box::new(rollback)), situation.now);
        upgrade.from = Some(failed.from.clone());
        upgrade.orphan = Some(OrphanState::Finishing);
        return true;
    }
    let goes_on = match survey.position {
        VersionPosition::OtherVersion => false,
        VersionPosition::Partway { .. } => may_write,
        VersionPosition::Moving { .. } => true,
        VersionPosition::Arrived => trace != Some(OrphanEvidenceKind::Lease) || survey.held.is_some(),
    };
    let after = if trace.is_some() && goes_on { OrphanState::Finishing } else { OrphanState::Met };
    upgrade.orphan = Some(after);
    after != before
}

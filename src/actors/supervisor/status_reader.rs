//! Lets HTTP handlers read the metrics actors without the Supervisor, whose thread may be busy with thousands of
//! clusters.

use std::sync::Arc;

use actix::MailboxError;

use super::Supervisor;
use crate::{
    actors::{
        ActorRef,
        admission::SetFleetFileInvalid,
        metrics::{FleetMetrics, GetResults, GetState, ResultMetrics},
    },
    config::fleet::Fleet,
    domain::events::state::State,
    metrics::results::ResultTotals,
};

/// Everything that the status and the metrics are computed from.
pub struct FleetSnapshot {
    pub state: State,
    pub results: ResultTotals,
    pub fleet: Arc<Fleet>,
    /// This replica's fleet file is older than the one that was last in force.
    pub is_behind: bool,
    /// Why the fleet file on disk is not in force.
    pub fleet_error: Option<String>,
}

/// A handle for taking a [`FleetSnapshot`]. The Supervisor publishes a new handle whenever its fields change.
#[derive(Clone)]
pub struct StatusReader {
    fleet_metrics: ActorRef<FleetMetrics>,
    result_metrics: ActorRef<ResultMetrics>,
    fleet: Arc<Fleet>,
    is_behind: bool,
    fleet_error: Option<String>,
}

impl StatusReader {
    pub fn fleet(&self) -> Arc<Fleet> {
        self.fleet.clone()
    }

    pub async fn snapshot(self) -> Result<FleetSnapshot, MailboxError> {
        let Self { fleet_metrics, result_metrics, fleet, is_behind, fleet_error } = self;
        let state = fleet_metrics.ask(GetState);
        let results = result_metrics.ask(GetResults);
        Ok(FleetSnapshot { state: state.await?, results: results.await?, fleet, is_behind, fleet_error })
    }
}

impl Supervisor {
    /// Publishes a new [`StatusReader`], and tells Admission whether the fleet file on disk is invalid.
    pub(super) fn publish_status(&self) {
        self.admission.actor_ref.tell(SetFleetFileInvalid(self.watcher.error.is_some()));
        self.services.status_reader.send_replace(Some(StatusReader {
            fleet_metrics: self.fleet_metrics.actor_ref.clone(),
            result_metrics: self.result_metrics.actor_ref.clone(),
            fleet: self.desired_state.borrow().fleet.clone(),
            is_behind: self.stale_revision.is_some(),
            fleet_error: self
                .watcher
                .error
                .clone()
                .or_else(|| self.stale_revision.map(|stale_revision| stale_revision.message())),
        }));
    }
}

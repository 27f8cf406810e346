//! The way from HTTP to the metrics actors. It passes by the Supervisor's thread, which may be busy with thousands of clusters.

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

pub struct FleetSnapshot {
    pub state: State,
    pub results: ResultTotals,
    pub fleet: Arc<Fleet>,
    pub is_behind: bool,
    pub fleet_error: Option<String>,
}

/// What the Supervisor has last published.
#[derive(Clone)]
pub struct StatusReader {
    gauges: ActorRef<FleetMetrics>,
    results: ActorRef<ResultMetrics>,
    fleet: Arc<Fleet>,
    is_behind: bool,
    fleet_error: Option<String>,
}

impl StatusReader {
    pub async fn snapshot(self) -> Result<FleetSnapshot, MailboxError> {
        let Self { gauges, results, fleet, is_behind, fleet_error } = self;
        let (state, results) = (gauges.ask(GetState), results.ask(GetResults));
        Ok(FleetSnapshot { state: state.await?, results: results.await?, fleet, is_behind, fleet_error })
    }
}

impl Supervisor {
    pub(super) fn publish(&self) {
        self.admission.actor_ref.tell(SetFleetFileInvalid(self.watch.error.is_some()));
        self.services.status_reader.send_replace(Some(StatusReader {
            gauges: self.gauges.actor_ref.clone(),
            results: self.results.actor_ref.clone(),
            fleet: self.mandate.borrow().fleet.clone(),
            is_behind: self.behind.is_some(),
            fleet_error: self.watch.error.clone().or_else(|| self.behind.map(|behind| behind.message())),
        }));
    }
}

//! The way from HTTP to the metrics actors. It passes by the Supervisor's thread, which may be busy with thousands of clusters.

use std::sync::Arc;

use actix::MailboxError;

use super::Supervisor;
use crate::{
    actors::{
        Link,
        admission::FileRefused,
        metrics::{FleetMetrics, Gather, ResultMetrics, Snapshot},
    },
    config::fleet::Fleet,
    domain::events::state::State,
    metrics::results::Results,
};

pub struct Overview {
    pub state: State,
    pub results: Results,
    pub fleet: Arc<Fleet>,
    pub is_behind: bool,
    pub fleet_error: Option<String>,
}

/// What the Supervisor has last published.
#[derive(Clone)]
pub struct Lookout {
    gauges: Link<FleetMetrics>,
    results: Link<ResultMetrics>,
    fleet: Arc<Fleet>,
    is_behind: bool,
    fleet_error: Option<String>,
}

impl Lookout {
    pub async fn overview(self) -> Result<Overview, MailboxError> {
        let Self { gauges, results, fleet, is_behind, fleet_error } = self;
        let (state, results) = (gauges.ask(Snapshot), results.ask(Gather));
        Ok(Overview { state: state.await?, results: results.await?, fleet, is_behind, fleet_error })
    }
}

impl Supervisor {
    pub(super) fn publish(&self) {
        self.admission.link.tell(FileRefused(self.watch.error.is_some()));
        self.services.lookout.send_replace(Some(Lookout {
            gauges: self.gauges.link.clone(),
            results: self.results.link.clone(),
            fleet: self.mandate.borrow().fleet.clone(),
            is_behind: self.behind.is_some(),
            fleet_error: self.watch.error.clone().or_else(|| self.behind.map(|behind| behind.message())),
        }));
    }
}

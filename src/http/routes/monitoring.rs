//! `/metrics`, `/healthz` and `/readyz`. These routes need no token, so they get [`Monitoring`] and not the backend.

use actix_web::{Error, HttpResponse, body::SizedStream, error::ErrorServiceUnavailable, web::Data};
use futures::{StreamExt, stream};
use tokio::{sync::watch, time::timeout};

use crate::{
    actors::{
        leader_state::{LeaderState, LeaderTerm, ReplicaRole},
        supervisor::{FleetSnapshot, IsReady},
    },
    http::backend::{ACTOR_TIMEOUT, snapshot_from_actors},
    metrics::{
        daemon::{self, DaemonMetrics},
        encoder::Exposition,
        fleet,
    },
};

/// The data behind the routes that need no token. Its fields are private to those routes.
pub struct Monitoring {
    leader_state: watch::Receiver<LeaderState>,
    metrics: DaemonMetrics,
}

impl Monitoring {
    pub fn new(leader_state: watch::Receiver<LeaderState>, metrics: DaemonMetrics) -> Self {
        Self { leader_state, metrics }
    }

    fn term(&self) -> Option<LeaderTerm> {
        self.leader_state.borrow().term().cloned()
    }

    /// Whether this replica is the leader and has loaded the fleet. `None` if the leader's Supervisor does not answer.
    async fn is_fleet_loaded(&self) -> Option<bool> {
        let Some(term) = self.term() else { return Some(false) };
        match timeout(ACTOR_TIMEOUT, term.supervisor.ask(IsReady)).await {
            Ok(Ok(is_ready)) => Some(is_ready),
            _ if term.writer.is_leader() => None,
            _ => Some(false),
        }
    }
}

/// The Prometheus metrics. Only the leader reports the fleet's metrics.
pub async fn metrics(monitoring: Data<Monitoring>) -> Result<HttpResponse, Error> {
    let snapshot = match monitoring.term() {
        Some(term) => Some(snapshot_from_actors(&term).await?),
        None => None,
    };
    let (has_store, is_behind) = match (&snapshot, &monitoring.leader_state.borrow().role) {
        (Some(FleetSnapshot { is_behind, .. }), _) | (None, ReplicaRole::Standby { is_behind }) => (true, *is_behind),
        _ => (false, false),
    };
    let mut exposition = Exposition::default();
    daemon::write_leader_state(&mut exposition, snapshot.is_some(), has_store, is_behind);
    monitoring.metrics.write(&mut exposition);
    if let Some(FleetSnapshot { state, results, .. }) = snapshot {
        fleet::write(&state, &mut exposition);
        results.write(&mut exposition);
    }
    if let Some(term) = monitoring.term() {
        exposition.add(term.inventory.borrow().metrics.iter().cloned());
    }
    let size = exposition.size_in_bytes() as u64;
    let body = SizedStream::new(size, stream::iter(exposition.into_chunks()).map(|chunk| Ok::<_, Error>(chunk.into())));
    Ok(HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(body))
}

/// The liveness probe. It ignores the store, because restarting the daemon would not bring a store back.
pub async fn healthz(monitoring: Data<Monitoring>) -> Result<&'static str, Error> {
    match monitoring.is_fleet_loaded().await {
        Some(_) => Ok("ok\n"),
        None => Err(ErrorServiceUnavailable("the supervisor does not answer\n")),
    }
}

/// The readiness probe. A standby is ready too, since it serves the API from the store.
pub async fn readyz(monitoring: Data<Monitoring>) -> Result<&'static str, Error> {
    let role = monitoring.leader_state.borrow().role.clone();
    match role {
        ReplicaRole::Standby { .. } => Ok("ok\n"),
        // The cause is left out, because it may name hosts and users and this route needs no token.
        ReplicaRole::StoreUnavailable(_) => {
            Err(ErrorServiceUnavailable("the store cannot be used; the log says why\n"))
        }
        _ if monitoring.is_fleet_loaded().await == Some(true) => Ok("ok\n"),
        _ => Err(ErrorServiceUnavailable("the fleet is not loaded\n")),
    }
}

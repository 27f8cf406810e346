//! fleetup's silences in a cluster's Alertmanager. They are found by `createdBy`, so none is lost in a crash.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Clients, HttpEndpoint, HttpError, HttpResponse,
    openshift_route::{MonitoringRoute, RouteError},
};
use crate::{domain::schedule::time_after, k8s::MANAGER};

/// A silence that fleetup fails to remove ends by itself after this long.
pub const SILENCE_DURATION: Duration = Duration::from_hours(1);
/// Alertmanager is queried at each step of an upgrade, which must not fall behind while routers restart.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A failed call to Alertmanager.
#[derive(Debug, thiserror::Error)]
pub enum AlertmanagerError {
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("{url} answers {status}")]
    Status { url: String, status: StatusCode },
    #[error("its route does not answer like Alertmanager")]
    NotAlertmanager(#[from] serde_json::Error),
}

/// A silence, as Alertmanager lists it.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Silence {
    pub id: String,
    pub comment: String,
    pub ends_at: Timestamp,
    starts_at: Timestamp,
    created_by: String,
    status: SilenceStatus,
}

#[derive(Clone, Debug, Deserialize)]
struct SilenceStatus {
    state: String,
}

/// A request that creates, extends or expires a silence.
#[derive(Clone, Debug, PartialEq)]
pub struct SilenceChange {
    route: MonitoringRoute,
    action: SilenceAction,
}

#[derive(Clone, Debug, PartialEq)]
enum SilenceAction {
    Set(Value),
    Expire(String),
}

async fn call(
    route: &MonitoringRoute,
    clients: &Clients<'_>,
    method: Method,
    path: &[&str],
    body: Option<&Value>,
) -> Result<Vec<u8>, AlertmanagerError> {
    let endpoint =
        route.endpoint(HttpEndpoint { timeout: TIMEOUT, ..HttpEndpoint::default() }, clients.kubernetes.client())?;
    let with_body = |request: RequestBuilder| match body {
        Some(body) => request.json(body),
        None => request,
    };
    let HttpResponse { status, body, .. } =
        clients.http(&endpoint, method, &[&["api", "v2"], path].concat(), with_body).await?;
    if status.is_success() {
        Ok(body)
    } else {
        Err(AlertmanagerError::Status { url: endpoint.display_name().to_owned(), status })
    }
}

/// fleetup's silences that have not expired.
pub async fn silences(route: &MonitoringRoute, clients: &Clients<'_>) -> Result<Vec<Silence>, AlertmanagerError> {
    let body = call(route, clients, Method::GET, &["silences"], None).await?;
    let mut all: Vec<Silence> = serde_json::from_slice(&body)?;
    all.retain(|silence| silence.created_by == MANAGER && silence.status.state != "expired");
    Ok(all)
}

impl SilenceChange {
    /// Creates a silence, or gives `known` a new [`SILENCE_DURATION`]. Each matcher is a label and a regular expression.
    pub fn set(route: &MonitoringRoute, known: Option<&Silence>, comment: &str, matchers: &[(&str, String)]) -> Self {
        let matchers: Vec<_> =
            matchers.iter().map(|(name, value)| json!({"name": name, "value": value, "isRegex": true})).collect();
        let mut body = json!({"matchers": matchers, "createdBy": MANAGER, "comment": comment});
        json_patch::merge(
            &mut body,
            &json!({"id": known.map(|silence| &silence.id), "startsAt": known.map(|silence| silence.starts_at)}),
        );
        Self { route: route.clone(), action: SilenceAction::Set(body) }
    }

    pub fn expire(route: &MonitoringRoute, silence: &Silence) -> Self {
        Self { route: route.clone(), action: SilenceAction::Expire(silence.id.clone()) }
    }

    pub async fn send(&self, clients: &Clients<'_>) -> Result<(), AlertmanagerError> {
        match &self.action {
            SilenceAction::Set(given) => {
                let now = Timestamp::now();
                let mut body = json!({"startsAt": now, "endsAt": time_after(now, SILENCE_DURATION)});
                json_patch::merge(&mut body, given);
                call(&self.route, clients, Method::POST, &["silences"], Some(&body)).await.map(drop)
            }
            SilenceAction::Expire(id) => {
                call(&self.route, clients, Method::DELETE, &["silence", id], None).await.map(drop)
            }
        }
    }
}

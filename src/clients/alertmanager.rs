//! fleetup's silences in a cluster's Alertmanager. They are found by `createdBy`, so none is lost in a crash.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Answer, Clients, HttpError, Web,
    openshift_route::{Entrance, RouteError},
};
use crate::{domain::schedule::later, k8s::MANAGER};

/// A silence that fleetup fails to remove ends by itself after this long.
pub const LIFE: Duration = Duration::from_hours(1);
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
    status: State,
}

#[derive(Clone, Debug, Deserialize)]
struct State {
    state: String,
}

/// A request that creates, extends or expires a silence.
#[derive(Clone, Debug, PartialEq)]
pub struct SilenceChange {
    route: Entrance,
    action: Action,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Set(Value),
    Expire(String),
}

async fn call(
    route: &Entrance,
    clients: &Clients<'_>,
    method: Method,
    path: &[&str],
    body: Option<&Value>,
) -> Result<Vec<u8>, AlertmanagerError> {
    let endpoint = route.open(Web { timeout: TIMEOUT, ..Web::default() }, clients.kubernetes.client())?;
    let with_body = |request: RequestBuilder| match body {
        Some(body) => request.json(body),
        None => request,
    };
    let Answer { status, body, .. } =
        clients.http(&endpoint, method, &[&["api", "v2"], path].concat(), with_body).await?;
    if status.is_success() {
        Ok(body)
    } else {
        Err(AlertmanagerError::Status { url: endpoint.shown().to_owned(), status })
    }
}

/// fleetup's silences that have not expired.
pub async fn silences(route: &Entrance, clients: &Clients<'_>) -> Result<Vec<Silence>, AlertmanagerError> {
    let body = call(route, clients, Method::GET, &["silences"], None).await?;
    let mut all: Vec<Silence> = serde_json::from_slice(&body)?;
    all.retain(|silence| silence.created_by == MANAGER && silence.status.state != "expired");
    Ok(all)
}

impl SilenceChange {
    /// Creates a silence, or gives `known` a new [`LIFE`]. Each matcher is a label and a regular expression.
    pub fn set(route: &Entrance, known: Option<&Silence>, comment: &str, matchers: &[(&str, String)]) -> Self {
        let matchers: Vec<_> =
            matchers.iter().map(|(name, value)| json!({"name": name, "value": value, "isRegex": true})).collect();
        let mut body = json!({"matchers": matchers, "createdBy": MANAGER, "comment": comment});
        json_patch::merge(
            &mut body,
            &json!({"id": known.map(|silence| &silence.id), "startsAt": known.map(|silence| silence.starts_at)}),
        );
        Self { route: route.clone(), action: Action::Set(body) }
    }

    pub fn expire(route: &Entrance, silence: &Silence) -> Self {
        Self { route: route.clone(), action: Action::Expire(silence.id.clone()) }
    }

    pub async fn send(&self, clients: &Clients<'_>) -> Result<(), AlertmanagerError> {
        match &self.action {
            Action::Set(given) => {
                let now = Timestamp::now();
                let mut body = json!({"startsAt": now, "endsAt": later(now, LIFE)});
                json_patch::merge(&mut body, given);
                call(&self.route, clients, Method::POST, &["silences"], Some(&body)).await.map(drop)
            }
            Action::Expire(id) => call(&self.route, clients, Method::DELETE, &["silence", id], None).await.map(drop),
        }
    }
}

//! fleetup's silences in a cluster's Alertmanager. They are found by their author, so a crash loses none.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Clients, Web, openshift_route::Entrance};
use crate::{domain::schedule::later, k8s::MANAGER};

/// A silence that nobody is left to remove ends by itself after this long.
pub const LIFE: Duration = Duration::from_hours(1);
/// It is asked at each step of an upgrade, which must not fall behind while routers restart.
const TIMEOUT: Duration = Duration::from_secs(5);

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

#[derive(Clone, Debug, PartialEq)]
pub struct SilenceChange {
    entrance: Entrance,
    action: Action,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Set(Value),
    Expire(String),
}

async fn call(
    entrance: &Entrance,
    clients: &Clients<'_>,
    method: Method,
    path: &[&str],
    body: Option<&Value>,
) -> Result<Vec<u8>, String> {
    let web = entrance.open(Web { timeout: TIMEOUT, ..Web::default() }, clients.kubernetes.client())?;
    let with_body = |request: RequestBuilder| match body {
        Some(body) => request.json(body),
        None => request,
    };
    let Answer { status, body, .. } = clients.http(&web, method, &[&["api", "v2"], path].concat(), with_body).await?;
    if status.is_success() { Ok(body) } else { Err(format!("{} answers {status}", web.shown())) }
}

/// Ours that have not ended.
pub async fn silences(entrance: &Entrance, clients: &Clients<'_>) -> Result<Vec<Silence>, String> {
    let answer = call(entrance, clients, Method::GET, &["silences"], None).await?;
    let mut all: Vec<Silence> =
        serde_json::from_slice(&answer).map_err(|_| "its route does not answer like Alertmanager")?;
    all.retain(|silence| silence.created_by == MANAGER && silence.status.state != "expired");
    Ok(all)
}

impl SilenceChange {
    /// Creates a silence, or gives `known` a new [`LIFE`]. Each matcher is a label and a regular expression.
    pub fn set(entrance: &Entrance, known: Option<&Silence>, comment: &str, matchers: &[(&str, String)]) -> Self {
        let matchers: Vec<_> =
            matchers.iter().map(|(name, value)| json!({"name": name, "value": value, "isRegex": true})).collect();
        let mut body = json!({"matchers": matchers, "createdBy": MANAGER, "comment": comment});
        json_patch::merge(&mut body, &json!({"id": known.map(|it| &it.id), "startsAt": known.map(|it| it.starts_at)}));
        Self { entrance: entrance.clone(), action: Action::Set(body) }
    }

    pub fn expire(entrance: &Entrance, silence: &Silence) -> Self {
        Self { entrance: entrance.clone(), action: Action::Expire(silence.id.clone()) }
    }

    pub async fn send(&self, clients: &Clients<'_>) -> Result<(), String> {
        match &self.action {
            Action::Set(given) => {
                let now = Timestamp::now();
                let mut body = json!({"startsAt": now, "endsAt": later(now, LIFE)});
                json_patch::merge(&mut body, given);
                call(&self.entrance, clients, Method::POST, &["silences"], Some(&body)).await.map(drop)
            }
            Action::Expire(id) => call(&self.entrance, clients, Method::DELETE, &["silence", id], None).await.map(drop),
        }
    }
}

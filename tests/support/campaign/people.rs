//! The people who sign in and approve the second wave, while the daemon and the provider fail.

use std::{sync::Arc, time::Duration};

use reqwest::{Client, RequestBuilder, Response, redirect::Policy};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::invariants::InvariantChecker;
use crate::support::{
    issuer::{CLIENT_ID, Issuer},
    replicas::TOKEN,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A client that follows no redirect.
pub fn client() -> Client {
    Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none()).build().unwrap()
}

/// The daemon's settings for a sign-in at this provider.
pub fn settings(provider_url: &str, daemon_url: &str) -> String {
    format!(
        r#"
        oidc = {{issuer = "{provider_url}", client_id = "{CLIENT_ID}", external_url = "{daemon_url}"}}
        grants = [{{claims = {{groups = ["sre", "shop"]}}, role = "operator"}}]
        "#
    )
}

/// The people of one scenario. They always use the first replica, which may be a standby, or down.
pub struct People {
    pub checker: Arc<InvariantChecker>,
    pub issuer: Arc<Issuer>,
    pub daemon_url: String,
}

async fn send(request: RequestBuilder) -> Option<Response> {
    request.timeout(REQUEST_TIMEOUT).send().await.ok()
}

fn location(response: &Response) -> Option<&str> {
    response.headers().get("location")?.to_str().ok()
}

/// The cookie that the response sets, and does not delete.
fn cookie(response: &Response) -> Option<String> {
    let cookies = response.headers().get_all("set-cookie").iter().filter_map(|value| value.to_str().ok());
    cookies.filter_map(|text| text.split(';').next()).find(|pair| !pair.ends_with('=')).map(String::from)
}

impl People {
    /// Never returns. After the approvals, people keep signing in, so that every fault of the provider hits someone.
    pub async fn run(self) {
        let ana = self.sign_in("ana", "sre").await;
        while self.wave().await["approvals"].is_null() {
            self.approve(&ana).await;
        }
        // Neither of these may count.
        self.approve(&self.sign_in("ana", "sre").await).await;
        self.approve(&self.sign_in("cy", "shop").await).await;
        while self.wave().await["phase"] != "WaitingForApproval" {
            self.check_sign_in(&ana).await;
        }
        let bo = self.sign_in("bo", "sre").await;
        self.checker.state().has_second_approval = true;
        while self.wave().await["needsApproval"] != false {
            self.approve(&bo).await;
        }
        loop {
            self.check_sign_in(&ana).await;
            self.try_sign_in("cy", "shop").await;
        }
    }

    async fn try_sign_in(&self, name: &str, group: &str) -> Option<String> {
        self.issuer
            .set_next_person(json!({"sub": format!("id-{name}"), "preferred_username": name, "groups": [group]}));
        let login = send(client().get(format!("{}/auth/login", self.daemon_url))).await?;
        let authorized = send(client().get(location(&login)?)).await?;
        cookie(&send(client().get(location(&authorized)?).header("cookie", cookie(&login)?)).await?)
    }

    /// Returns the cookie of the sign-in.
    async fn sign_in(&self, name: &str, group: &str) -> String {
        loop {
            if let Some(cookie) = self.try_sign_in(name, group).await {
                return cookie;
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Sends a request as the page does, checks that the sign-in still holds, and waits a moment.
    async fn send_as(&self, cookie: &str, request: RequestBuilder) {
        let request =
            request.header("cookie", cookie).header("sec-fetch-site", "same-origin").header("x-fleetup-page", "1");
        let is_refused = send(request).await.is_some_and(|response| response.status() == 401);
        self.checker.require(!is_refused, "a sign-in was lost");
        sleep(RETRY_INTERVAL).await;
    }

    async fn check_sign_in(&self, cookie: &str) {
        self.send_as(cookie, client().get(format!("{}/api/v1/whoami", self.daemon_url))).await;
    }

    async fn approve(&self, cookie: &str) {
        let url = format!("{}/api/v1/rollouts/cart/approve", self.daemon_url);
        self.send_as(cookie, client().post(url).json(&json!({"wave": "prod"}))).await;
    }

    /// The second wave, or null while the daemon does not answer.
    async fn wave(&self) -> Value {
        let request = client().get(format!("{}/api/v1/summary", self.daemon_url)).bearer_auth(TOKEN);
        let Some(response) = send(request).await else { return Value::Null };
        response.json::<Value>().await.unwrap_or_default()["rollouts"][0]["waves"][1].clone()
    }
}

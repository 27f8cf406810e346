//! One daemon that several teams share: sign-ins, grants, approvals and the report.

mod approvals;
mod browser;
mod credentials;
mod on_call;
mod report;
mod routes;

use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::support::{
    issuer::{API_AUDIENCE, CLIENT_ID, Issuer},
    member::{Backend, Member},
    programs::free_port,
    test_env::{Daemon, TestEnv, rollout},
    wait_until,
};

/// Each fixed token, with its keys in the settings.
const TOKENS: [(&str, &str); 5] = [
    ("admin", r#"role = "operator""#),
    ("viewer", r#"role = "viewer""#),
    ("shop", r#"role = "operator", rollouts = ["shop-*"]"#),
    ("approver", r#"role = "operator", rollouts = ["shop-*"], verbs = ["approve"]"#),
    ("site", r#"role = "operator", clusters = "name=shopone""#),
];

/// The team shop has the rollout `shop-cart` on the cluster `shopone`, and the team bank has `bank-cart` on `bankone`.
/// Both wait for an approval of their wave `prod`.
struct SharedFleet {
    members: Vec<Member>,
    env: TestEnv,
    issuer: Issuer,
    port: u16,
}

/// What a request is sent with.
#[derive(Clone, Debug)]
enum Credential {
    None,
    Bearer(String),
    Cookie(String),
}

fn token(name: &str) -> Credential {
    Credential::Bearer(format!("{name}-0123456789abcdef"))
}

fn client() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap()
}

fn location(response: &Response) -> String {
    response.headers()["location"].to_str().unwrap().to_owned()
}

/// The cookie that the response sets, and does not delete.
fn cookie(response: &Response) -> String {
    let cookies = response.headers().get_all("set-cookie").iter().map(|value| value.to_str().unwrap());
    cookies.map(|text| text.split(';').next().unwrap()).find(|pair| !pair.ends_with('=')).unwrap().to_owned()
}

impl SharedFleet {
    async fn new(approval: Value) -> Self {
        let mut members = Vec::new();
        for name in ["shopone", "bankone"] {
            members.push(Member::running(Backend::Simulated, name, "1.0.0").await);
        }
        let of_team = |team: &str| {
            let waves = json!([{"name": "prod", "approval": approval}]);
            rollout(
                "1.1.0",
                json!({"name": format!("{team}-cart"), "selector": format!("name={team}one"), "waves": waves}),
            )
        };
        let env = TestEnv::new(&members.iter().collect::<Vec<_>>(), of_team("shop"));
        env.write_fleet(&[of_team("shop"), of_team("bank")]);
        let fleet = Self { members, env, issuer: Issuer::start().await, port: free_port() };
        let oidc = format!(r#"issuer = "{}", client_id = "{CLIENT_ID}""#, fleet.issuer.url);
        let issuer = format!(r#"issuer = "{}", audience = "{API_AUDIENCE}""#, fleet.issuer.url);
        fleet.write_settings(&oidc, "shop", &issuer, r#"repository_id = "7""#);
        fleet
    }

    fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// People in `group`, and machines with `machine_claims`, are operators of the shop's rollouts.
    fn write_settings(&self, oidc: &str, group: &str, issuer: &str, machine_claims: &str) {
        let mut tokens = Vec::new();
        for (name, keys) in TOKENS {
            self.env.write(name, format!("{name}-0123456789abcdef"));
            tokens.push(format!(r#"{{name = "{name}", file = "{name}", {keys}}}"#));
        }
        let (url, tokens) = (self.url(), tokens.join(", "));
        let settings = format!(
            r#"
            tokens = [{tokens}]
            oidc = {{{oidc}, external_url = "{url}"}}
            issuers = [{{name = "ci", {issuer}}}]
            grants = [
                {{claims = {{groups = "{group}"}}, role = "operator", rollouts = ["shop-*"]}},
                {{claims = {{groups = "auditors"}}, role = "viewer"}},
                {{issuer = "ci", claims = {{{machine_claims}}}, role = "operator", rollouts = ["shop-*"]}},
            ]
            "#
        );
        self.env.write("settings.toml", settings);
    }

    async fn start_with(&self, args: &[&str]) -> Daemon<'_> {
        let address = format!("127.0.0.1:{}", self.port);
        let command = [&["run", "--settings", "settings.toml"], args].concat();
        let daemon = self.env.spawn_with_log(self.env.command(&command).env("FLEETUP_LISTEN", &address), address);
        wait_until(async || daemon.is_ready().await, |is_ready| *is_ready).await;
        daemon
    }

    /// Starts the daemon, and waits until it has read both clusters.
    async fn start(&self) -> Daemon<'_> {
        let daemon = self.start_with(&[]).await;
        self.wait_for_status(|status| status.matches(r#""running":"1."#).count() == 2).await;
        daemon
    }

    async fn wait_for_status(&self, is_done: impl Fn(&str) -> bool) {
        let read = async || self.call(&token("admin"), Method::GET, "/api/v1/status", &Value::Null).await.1;
        wait_until(read, |status| is_done(status)).await;
    }

    /// A request with a cookie has the headers that the daemon's own page sends.
    fn request(&self, credential: &Credential, method: Method, path: &str) -> RequestBuilder {
        let request = client().request(method, format!("{}{path}", self.url()));
        match credential {
            Credential::None => request,
            Credential::Bearer(secret) => request.bearer_auth(secret),
            Credential::Cookie(cookie) => {
                request.header("cookie", cookie).header("sec-fetch-site", "same-origin").header("x-fleetup-page", "1")
            }
        }
    }

    async fn call(&self, credential: &Credential, method: Method, path: &str, body: &Value) -> (u16, String) {
        let request = self.request(credential, method, path);
        let response = if body.is_null() { request } else { request.json(body) }.send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn approve(&self, credential: &Credential, rollout: &str) -> (u16, String) {
        let path = format!("/api/v1/rollouts/{rollout}/approve");
        self.call(credential, Method::POST, &path, &json!({"wave": "prod", "reason": "=looks good"})).await
    }

    /// Goes from `url` to the provider and back as a browser would, and returns the daemon's last response.
    async fn visit_provider(&self, url: &str, claims: Value) -> Response {
        self.issuer.set_next_person(claims);
        let login = client().get(url).send().await.unwrap();
        let back = location(&client().get(location(&login)).send().await.unwrap());
        client().get(back).header("cookie", cookie(&login)).send().await.unwrap()
    }

    async fn sign_in(&self, name: &str, groups: &[&str]) -> Credential {
        let claims = json!({"sub": format!("id-{name}"), "preferred_username": name, "groups": groups});
        Credential::Cookie(cookie(&self.visit_provider(&format!("{}/auth/login", self.url()), claims).await))
    }
}

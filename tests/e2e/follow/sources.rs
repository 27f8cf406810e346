//! Each kind of source, with stand-ins for the servers that cannot be run.

use std::{
    future::ready,
    sync::{Arc, Mutex},
};

use http::{Request, Response};
use serde_json::{Value, json};

use super::{file_source, following, planned_follow, simulated_fleet, wait_for_follow};
use crate::support::{
    assert_contains_all,
    helm::Charts,
    http_server::{HttpServer, json_response},
    registry::Registry,
    test_env::TestEnv,
    wait_until,
};

/// A server, and the requests that it has received: each with its path, its query and its `Authorization`.
struct RecordingServer {
    server: HttpServer,
    requests: Arc<Mutex<Vec<String>>>,
}

impl RecordingServer {
    async fn start(respond: impl Fn(&Request<String>) -> Response<String> + Send + Sync + 'static) -> Self {
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let log = requests.clone();
        let server = HttpServer::start(false, move |request| {
            let authorization = request.headers().get("authorization").map_or("", |value| value.to_str().unwrap());
            log.lock().unwrap().push(format!("{} {authorization}", request.uri()).trim().to_owned());
            ready(respond(&request))
        });
        Self { server: server.await, requests }
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn response(status: u16, headers: &[(&str, &str)], body: &str) -> Response<String> {
    let builder = headers.iter().fold(Response::builder(), |builder, (name, value)| builder.header(*name, *value));
    builder.status(status).body(body.to_owned()).unwrap()
}

async fn follow(env: &TestEnv, source: Value, code: i32) -> Value {
    env.write_fleet(&[following(source, json!({}))]);
    planned_follow(env, code).await
}

#[tokio::test]
async fn a_url_is_a_text_file_or_a_redirect_and_a_token_stays_with_its_own_server() {
    let cdn = RecordingServer::start(|_| response(200, &[], "\u{feff}v1.34.3\r\n")).await;
    let elsewhere = format!("{}/release/stable-1.34.txt", cdn.server.url);
    let origin = RecordingServer::start(move |request| match request.uri().path() {
        "/channels/stable" => response(302, &[("location", "/releases/tag/v1.33.4%2Bk3s1")], ""),
        "/stable.txt" => response(302, &[("location", &elsewhere)], ""),
        _ => response(200, &[], "<html>Please sign in, version 1.2.3</html>"),
    })
    .await;
    let (mut env, _member) = simulated_fleet(file_source()).await;
    env.variables.push(("TOKEN", "a-source-token".into()));
    let url = |path: &str| json!({"url": format!("{}{path}", origin.server.url), "tokenEnv": "TOKEN", "prefix": "v"});
    assert_eq!(follow(&env, url("/stable.txt"), 0).await["chosen"], "1.34.3");
    // An image's tag cannot have a `+`, so the plan has a blocker.
    assert_eq!(follow(&env, url("/channels/stable"), 1).await["chosen"], "1.33.4+k3s1");
    assert_contains_all(&follow(&env, url("/login?key=hunter2"), 1).await["error"], &["lists no version"]);
    assert!(!env.run(&["plan"]).await.stdout.contains("hunter2"));
    assert_eq!(origin.requests()[..2], ["/stable.txt Bearer a-source-token", "/channels/stable Bearer a-source-token"]);
    assert_eq!(cdn.requests(), ["/release/stable-1.34.txt"]);
}

#[tokio::test]
async fn a_command_that_fails_or_hangs_offers_none_of_what_it_has_printed() {
    let (env, _member) = simulated_fleet(file_source()).await;
    let script = |script: &str| json!({"command": {"run": ["sh", "-c", script], "timeout": "2s"}});
    assert_eq!(follow(&env, script("echo 1.9.0; echo warning; echo 1.10.0"), 0).await["chosen"], "1.10.0");
    for (text, expected) in
        [("echo 1.1.0; echo no access >&2; exit 3", "no access"), ("echo 1.1.0; sleep 99", "within 2s")]
    {
        let failed = follow(&env, script(text), 1).await;
        assert_eq!(failed["chosen"], json!(null));
        assert_contains_all(&failed["error"], &[expected]);
    }
}

#[tokio::test]
async fn a_listing_whose_second_page_fails_changes_nothing() {
    let server =
        RecordingServer::start(|request| match (request.uri().path(), request.uri().query().unwrap_or_default()) {
            (_, "page=2") => response(500, &[], ""),
            ("/v2/shop/cart/tags/list", _) => {
                response(200, &[("link", "<list?page=2>; rel=\"next\"")], r#"{"tags": ["1.1.0"]}"#)
            }
            _ => response(200, &[("link", "<releases?page=2>; rel=\"next\"")], r#"[{"tag_name": "1.1.0"}]"#),
        })
        .await;
    let url = &server.server.url;
    let (env, _member) = simulated_fleet(file_source()).await;
    let image = format!("{}/shop/cart", url.trim_start_matches("http://"));
    for source in [json!({"image": image}), json!({"github": format!("{url}/repos/shop/cart")})] {
        let failed = follow(&env, source, 1).await;
        assert_eq!(failed["chosen"], json!(null));
        assert_contains_all(&failed["error"], &["500"]);
    }
}

#[tokio::test]
async fn a_used_up_rate_limit_is_kept_across_a_restart() {
    let reset = (jiff::Timestamp::now().as_second() + 3000).to_string();
    let limited =
        move |_: &Request<String>| response(403, &[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", &reset)], "");
    let github = RecordingServer::start(limited).await;
    let other = RecordingServer::start(|_| response(200, &[], "1.0.0")).await;
    let (env, _member) = simulated_fleet(file_source()).await;
    let source = json!({"github": format!("{}/repos/shop/cart", github.server.url)});
    let clock = following(json!({"url": other.server.url}), json!({"name": "clock", "selector": "env=none"}));
    env.write_fleet(&[following(source, json!({})), clock]);
    for _ in 0..2 {
        let reads = other.requests().len();
        let daemon = env.start_daemon(&[]).await;
        wait_for_follow(&daemon, "until its rate limit allows").await;
        wait_until(async || other.requests().len(), |count| *count > reads + 3).await;
        daemon.kill().await;
    }
    assert_eq!(github.requests().len(), 1);
}

#[tokio::test]
async fn the_charts_of_one_repository_share_a_download_which_is_then_revalidated() {
    let index = json!({"entries": {"cart": [{"version": "1.0.0"}], "mail": [{"version": "1.5.0"}]}});
    let unchanged = Arc::new(Mutex::new(0));
    let count = unchanged.clone();
    let server = RecordingServer::start(move |request| {
        if request.headers().get("if-none-match").is_some_and(|etag| etag == "\"one\"") {
            *count.lock().unwrap() += 1;
            return response(304, &[], "");
        }
        let mut response = json_response(200, &index);
        response.headers_mut().insert("etag", "\"one\"".parse().unwrap());
        response
    })
    .await;
    let (env, _member) = simulated_fleet(file_source()).await;
    let rollout = |name: &str, chart: &str| {
        following(
            json!({"helm": {"repo": server.server.url, "chart": chart}}),
            json!({"name": name, "selector": "env=none"}),
        )
    };
    env.write_fleet(&[rollout("a", "cart"), rollout("b", "cart"), rollout("c", "mail"), rollout("d", "typo")]);
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || *unchanged.lock().unwrap(), |count| *count >= 3).await;
    let versions = async || {
        let status = daemon.status().await;
        [0, 1, 2, 3].map(|index| status["rollouts"][index]["version"].clone())
    };
    wait_until(versions, |versions| *versions == ["1.0.0", "1.0.0", "1.5.0", ""]).await;
    assert_contains_all(&daemon.status().await["rollouts"][3], &["has no chart typo"]);
    daemon.kill().await;
    assert!(server.requests().len() <= *unchanged.lock().unwrap() + 2);
}

#[tokio::test]
async fn a_chart_in_a_registry_keeps_its_build_metadata() {
    let registry = Registry::start().await;
    let charts = Charts::new(&["1.0.0", "1.2.3+b7"]);
    for version in ["1.0.0", "1.2.3+b7"] {
        charts.push(version, &registry).await;
    }
    let source = json!({"helm": {"repo": format!("oci://{}/charts", registry.host()), "chart": "cart"}});
    let (env, _member) = simulated_fleet(source).await;
    env.patch_rollout(json!({"selector": "env=none"}));
    assert_eq!(planned_follow(&env, 0).await["chosen"], "1.2.3+b7");
}

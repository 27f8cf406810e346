//! Prometheus, receivers and API servers as they are deployed: with authentication, tenants and rate limits.

use std::{
    future::ready,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::json;

use crate::support::{
    assert_contains_all,
    control_plane::kubeconfig,
    http_server::{HttpServer, json_response},
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
    wait_until,
};

#[tokio::test]
async fn a_promql_check_sends_its_headers_and_password_and_ignores_info_warnings() {
    let querier = HttpServer::start(false, |request| {
        let has = |name: &str, value: &str| request.headers().get(name).is_some_and(|found| found == value);
        let hint = "PromQL info: metric might not be a counter, name does not end in _total";
        let warning = if request.uri().query().unwrap().contains("partial") { "a store is down" } else { hint };
        let data = json!({"resultType": "vector", "result": [{"metric": {}, "value": [0, "1"]}]});
        let is_known =
            has("x-scope-orgid", "one") && has("x-key", "hush-key") && has("authorization", "Basic bWU6aHVzaA==");
        ready(json_response(
            if is_known { 200 } else { 401 },
            &json!({"status": "success", "data": data, "warnings": [warning]}),
        ))
    })
    .await;
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let mut env = TestEnv::new(&[&member], json!({}));
    env.write("password", "hush\n");
    env.variables.push(("KEY", "hush-key".into()));
    let headers = json!({"X-Scope-OrgID": "{{ cluster.name }}", "X-Key": {"env": "KEY"}});
    let good = json!({"url": querier.url, "query": "errors", "max": 1, "headers": headers, "username": "me", "passwordFile": "password"});
    for (change, expected) in
        [(json!({}), ""), (json!({"query": "partial"}), "a store is down"), (json!({"headers": null}), "401")]
    {
        let mut check = good.clone();
        json_patch::merge(&mut check, &change);
        env.write_fleet(&[rollout("1.1.0", json!({"checks": [{"promql": check}]}))]);
        let blockers = env.plan_blockers().await;
        assert!(
            blockers.contains(expected) && blockers.is_empty() == expected.is_empty() && !blockers.contains("hush"),
            "{blockers}"
        );
    }
    env.write_fleet(&[rollout(
        "1.1.0",
        json!({"checks": [{"http": {"url": querier.url, "headers": {"Authorization": "x"}}}]}),
    )]);
    assert_contains_all(env.run(&["check"]).await.stderr, &["is a credential"]);
}

/// Starts a server that answers every request with this status and `Retry-After: 3`, and records the request times.
async fn start_refusing_server(status: u16, has_tls: bool) -> (HttpServer, Arc<Mutex<Vec<Instant>>>) {
    let times = Arc::<Mutex<Vec<Instant>>>::default();
    let recorded = times.clone();
    let server = HttpServer::start(has_tls, move |_| {
        recorded.lock().unwrap().push(Instant::now());
        ready(http::Response::builder().status(status).header("retry-after", "3").body(String::new()).unwrap())
    });
    (server.await, times)
}

async fn assert_retry_after_is_respected(times: &Mutex<Vec<Instant>>) {
    let times = wait_until(async || times.lock().unwrap().clone(), |times| times.len() >= 3).await;
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(3)), "{times:?}");
}

#[tokio::test]
async fn retry_after_from_a_receiver_is_respected_and_a_410_is_not_retried() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let (busy, busy_times) = start_refusing_server(429, false).await;
    let (gone, gone_times) = start_refusing_server(410, false).await;
    let hook = |name, server: &HttpServer| json!({"name": name, "events": ["started"], "webhook": {"url": server.url, "secretFile": "key"}});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.write("key", "key-to-sign-with");
    env.edit_fleet(|fleet| fleet["notifications"] = json!([hook("busy", &busy), hook("gone", &gone)]));
    let daemon = env.start_daemon(&[]).await;
    assert_retry_after_is_respected(&busy_times).await;
    assert_eq!(gone_times.lock().unwrap().len(), 1);
    assert_eq!(daemon.metric("notifications_total", &["gone", "dropped"]).await, Some(1.0));
}

#[tokio::test]
async fn retry_after_from_an_api_server_is_respected_and_the_credentials_are_kept() {
    let (server, times) = start_refusing_server(429, true).await;
    let member = Member::empty(Backend::Simulated, "one").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.write("ca.crt", &server.ca_pem);
    let script = format!(r#"echo >>{}; echo '{{"status": {{"token": "any"}}}}'"#, env.path("runs").display());
    let user =
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}});
    let cluster = json!({"server": server.url, "certificate-authority": "ca.crt"});
    env.write("one.kubeconfig", kubeconfig("one", &cluster, &user).to_string());
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    assert_retry_after_is_respected(&times).await;
    daemon.wait_for_upgrade("one", "Pending Unreachable").await;
    assert_eq!(env.read("runs"), "\n");
}

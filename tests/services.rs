//! Prometheus, receivers and API servers as they are deployed: behind sign-ins, with tenants, and with limits.

use std::{
    future::ready,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::json;

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, rollout},
    member::{Backend, Member},
    plane::kubeconfig,
    server::{HttpServer, json_response},
    wait_until,
};

#[tokio::test]
async fn a_check_sends_its_headers_and_its_password_and_a_hint_is_no_warning() {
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
    let mut lab = TestEnv::new(&[&member], json!({}));
    lab.write("password", "hush\n");
    lab.variables.push(("KEY", "hush-key".into()));
    let headers = json!({"X-Scope-OrgID": "{{ cluster.name }}", "X-Key": {"env": "KEY"}});
    let good = json!({"url": querier.url, "query": "errors", "max": 1, "headers": headers, "username": "me", "passwordFile": "password"});
    for (change, expected) in
        [(json!({}), ""), (json!({"query": "partial"}), "a store is down"), (json!({"headers": null}), "401")]
    {
        let mut check = good.clone();
        json_patch::merge(&mut check, &change);
        lab.write_fleet(&[rollout("1.1.0", json!({"checks": [{"promql": check}]}))]);
        let verdict = lab.plan_blockers().await;
        assert!(
            verdict.contains(expected) && verdict.is_empty() == expected.is_empty() && !verdict.contains("hush"),
            "{verdict}"
        );
    }
    lab.write_fleet(&[rollout(
        "1.1.0",
        json!({"checks": [{"http": {"url": querier.url, "headers": {"Authorization": "x"}}}]}),
    )]);
    assert_contains_all(lab.run(&["check"]).await.stderr, &["is a credential"]);
}

/// Answers everything with this status and `Retry-After: 3`, and notes when.
async fn refusing(status: u16, has_tls: bool) -> (HttpServer, Arc<Mutex<Vec<Instant>>>) {
    let times = Arc::<Mutex<Vec<Instant>>>::default();
    let noted = times.clone();
    let server = HttpServer::start(has_tls, move |_| {
        noted.lock().unwrap().push(Instant::now());
        ready(http::Response::builder().status(status).header("retry-after", "3").body(String::new()).unwrap())
    });
    (server.await, times)
}

async fn assert_waits(times: &Mutex<Vec<Instant>>) {
    let times = wait_until(async || times.lock().unwrap().clone(), |times| times.len() >= 3).await;
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(3)), "{times:?}");
}

#[tokio::test]
async fn a_receiver_gets_the_pause_that_it_asks_for_and_one_that_is_gone_no_second_try() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let ((busy, busy_times), (gone, gone_times)) = (refusing(429, false).await, refusing(410, false).await);
    let hook = |name, server: &HttpServer| json!({"name": name, "events": ["started"], "webhook": {"url": server.url, "secretFile": "key"}});
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    lab.write("key", "key-to-sign-with");
    lab.edit_fleet(|fleet| fleet["notifications"] = json!([hook("busy", &busy), hook("gone", &gone)]));
    let daemon = lab.start_daemon(&[]).await;
    assert_waits(&busy_times).await;
    assert_eq!(gone_times.lock().unwrap().len(), 1);
    assert_eq!(daemon.metric("notifications_total", &["gone", "dropped"]).await, Some(1.0));
}

#[tokio::test]
async fn an_api_server_gets_the_pause_that_it_asks_for_and_the_credentials_are_kept() {
    let ((server, times), member) = (refusing(429, true).await, Member::empty(Backend::Simulated, "one").await);
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    lab.write("ca.crt", &server.ca_pem);
    let script = format!(r#"echo >>{}; echo '{{"status": {{"token": "any"}}}}'"#, lab.path("runs").display());
    let user =
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}});
    let cluster = json!({"server": server.url, "certificate-authority": "ca.crt"});
    lab.write("one.kubeconfig", kubeconfig("one", &cluster, &user).to_string());
    let daemon = lab.start_daemon(&["--probe-interval", "200ms"]).await;
    assert_waits(&times).await;
    daemon.wait_for_upgrade("one", "Pending Unreachable").await;
    assert_eq!(lab.read("runs"), "\n");
}

//! The checks `alerts` and `promql`, against a real Prometheus; `http`; and `command`.

use std::{convert::Infallible, fs, os::unix::fs::PermissionsExt};

use http_body_util::Full;
use hyper::{body::Bytes, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

use crate::support::{
    Task, assert_contains_all,
    control_plane::{ADMIN_TOKEN, DAEMON_TOKEN},
    member::{Backend, Member},
    programs,
    prometheus::Prometheus,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

/// An application that answers every request with a status and a text of the test's choosing.
async fn application(status: u16, text: &'static str) -> (String, watch::Sender<(u16, &'static str)>, Task) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (set, response) = watch::channel((status, text));
    let address = listener.local_addr().unwrap().to_string();
    let server = Task::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            let response = response.clone();
            let service = service_fn(move |_| {
                let (status, text) = *response.borrow();
                let response =
                    http::Response::builder().status(status).header("content-type", "text/plain; version=0.0.4");
                std::future::ready(Ok::<_, Infallible>(response.body(Full::new(Bytes::from(text))).unwrap()))
            });
            connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        }
    });
    (address, set, server)
}

/// The reason and the message that `plan` reports for a rollout with only this check.
async fn plan_with_check(env: &TestEnv, check: Value) -> String {
    env.write_fleet(&[rollout("1.1.0", json!({"checks": [check]}))]);
    let upgrade = upgrade(&env.run_json(&["plan"], 0).await, "one");
    format!("{} {}", upgrade["reason"].as_str().unwrap(), upgrade["message"].as_str().unwrap())
}

/// With no blocker, the reason and the message are both empty.
const PASSES: &str = " ";

fn rules() -> Value {
    json!([
        {"alert": "Watchdog", "expr": "vector(1)", "labels": {"severity": "none"}},
        {"alert": "Slow", "expr": "vector(1)", "for": "1h", "labels": {"severity": "critical"}},
        {"alert": "Errors", "expr": "errors > 0", "labels": {"severity": "critical", "namespace": "shop"}},
    ])
}

#[tokio::test]
async fn alerts_and_promql_checks_distinguish_healthy_failing_and_unknown() {
    let (address, _set, _server) = application(200, "errors{cluster=\"one\"} 3\n").await;
    let prometheus = Prometheus::start(&address, rules());
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    prometheus.wait_for_value(r#"count(ALERTS{alertstate="firing"})"#, "2").await;
    let env = TestEnv::new(&[&member], Value::Null);
    let url = &prometheus.url;
    let errors = r#"errors{cluster="{{ cluster.name }}"}"#;
    for (check, expected) in [
        (json!({"alerts": {"url": url}}), "Unhealthy check alerts: firing: Errors, Watchdog"),
        (json!({"alerts": {"url": url, "severities": ["Critical"]}}), "Unhealthy check alerts: firing: Errors"),
        (json!({"alerts": {"url": url, "namespaces": ["other"]}}), "Unhealthy check alerts: firing: Watchdog"),
        (json!({"alerts": {"url": url, "ignore": ["Watchdog", "Errors", "\"} or up{"]}}), PASSES),
        (json!({"alerts": {"url": format!("{url}/elsewhere")}}), "CheckUnknown"),
        (json!({"alerts": {"url": format!("http://{address}")}}), "CheckUnknown"),
        (json!({"promql": {"url": url, "query": errors, "max": 3}}), PASSES),
        (
            json!({"promql": {"url": url, "query": "sum(errors)", "max": 2.5}}),
            "Unhealthy check promql: sum(errors) is 3 (above the limit of 2.5)",
        ),
        (json!({"promql": {"url": url, "query": errors, "max": 2.5}}), "Unhealthy"),
        (json!({"promql": {"url": url, "query": "scalar(errors)", "min": 4}}), "Unhealthy"),
        (json!({"promql": {"url": url, "query": "no_such_series", "max": 1}}), "CheckUnknown"),
        (json!({"promql": {"url": url, "query": "0 / 0", "max": 1}}), "CheckUnknown"),
        (json!({"promql": {"url": url, "query": "rate(", "max": 1}}), "CheckUnknown"),
    ] {
        let reported = plan_with_check(&env, check.clone()).await;
        assert!(reported.starts_with(expected), "{check}: {reported}");
    }
}

#[tokio::test]
async fn an_alert_that_fired_during_an_upgrade_is_in_its_result() {
    let (address, set, _server) = application(200, "errors 0\n").await;
    let prometheus = Prometheus::start(&address, rules());
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    prometheus.wait_for_value("errors", "0").await;
    member.hang_pods_on("1.1.0");
    let check = json!({"alerts": {"url": prometheus.url, "ignore": ["Watchdog"]}});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check]})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    set.send_replace((200, "errors 1\n"));
    prometheus.wait_for_value(r#"ALERTS{alertname="Errors"}"#, "1").await;
    member.unhang_pods();
    assert_contains_all(&daemon.wait_for_upgrade("one", "Upgrading Unhealthy").await["message"], &["firing: Errors"]);

    set.send_replace((200, "errors 0\n"));
    assert_eq!(daemon.wait_for_upgrade("one", "Upgraded").await["alerts"], json!(["Errors"]));
    assert_eq!(daemon.metric("upgrade_result", &["alerts=\"Errors\""]).await, Some(0.0));
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(1.0));
}

#[tokio::test]
async fn http_checks_use_tokens_certificates_and_authorities() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let control_plane = Backend::RealA.control_plane().await;
    let (address, _set, _server) = application(503, "down").await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut env = TestEnv::new(&[&member], Value::Null);
    env.variables.push(("SECRET", ADMIN_TOKEN.into()));
    let (certificate, key) = control_plane.admin_certificate();
    for (file, content) in [
        ("ca.crt", control_plane.ca_pem()),
        ("user.crt", certificate),
        ("user.key", key),
        ("token", ADMIN_TOKEN.into()),
    ] {
        env.write(file, content);
    }
    let url = format!("https://127.0.0.1:{}/api/v1/namespaces/{{{{ cluster.labels.namespace }}}}", control_plane.port);
    for (check, expected) in [
        (json!({"url": url, "caFile": "ca.crt", "tokenFile": "token", "contains": "Active"}), PASSES),
        (json!({"url": url, "caFile": "ca.crt", "tokenEnv": "SECRET", "contains": "Terminating"}), "Unhealthy"),
        (json!({"url": url, "caFile": "ca.crt", "certFile": "user.crt", "keyFile": "user.key"}), PASSES),
        (json!({"url": url, "caFile": "ca.crt"}), "CheckUnknown"),
        (json!({"url": url, "tokenFile": "token"}), "CheckUnknown"),
        (json!({"url": format!("http://{address}")}), "Unhealthy"),
        (json!({"url": format!("http://{address}"), "status": 503}), PASSES),
        (json!({"url": format!("http://{}", silent.local_addr().unwrap()), "timeout": "100ms"}), "CheckUnknown"),
    ] {
        let reported = plan_with_check(&env, json!({"http": check})).await;
        assert!(reported.starts_with(expected) && !reported.contains(ADMIN_TOKEN), "{check}: {reported}");
    }
}

#[tokio::test]
async fn a_command_check_gets_its_clusters_kubeconfig_and_its_arguments_without_shell_expansion() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], Value::Null);
    env.write("probe", "#!/bin/sh\nprintf '%s\\n' \"$1\" \"${FLEETUP_LISTEN-unset}\" > seen\n");
    fs::set_permissions(env.path("probe"), fs::Permissions::from_mode(0o755)).unwrap();
    let kubectl =
        |name| json!([programs::find("kubectl"), "-n", "{{ cluster.labels.namespace }}", "get", "statefulset", name]);
    for (check, expected) in [
        (json!({"run": kubectl("cart")}), PASSES),
        (json!({"run": kubectl("kart")}), "Unhealthy"),
        (json!({"run": ["./probe", "{{ from }}; $(echo {{ to }})"]}), PASSES),
        (json!({"run": ["./absent"]}), "CheckUnknown"),
        (json!({"run": ["sh", "-c", "sleep 600 & echo $! > child; wait"], "timeout": "1s"}), "CheckUnknown"),
    ] {
        let reported = plan_with_check(&env, json!({"command": check})).await;
        assert!(reported.starts_with(expected), "{check}: {reported}");
    }
    assert_eq!(env.read("seen"), "1.0.0; $(echo 1.1.0)\nunset\n");
    let state = format!("/proc/{}/cmdline", env.read("child").trim());
    wait_until(async || fs::read(&state).unwrap_or_default(), Vec::is_empty).await;
}

#[tokio::test]
async fn an_unknown_after_check_delays_the_upgrade_without_a_rollback() {
    let (address, set, _server) = application(429, "").await;
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let check = json!({"http": {"url": format!("http://{address}"), "when": ["after"]}});
    let env = TestEnv::new(
        &[&member],
        rollout("1.1.0", json!({"checks": [check], "rollback": "auto", "progressDeadline": "4s", "deferAfter": "6s"})),
    );
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(3).await, "one")), "Upgrading CheckUnknown");
    set.send_replace((200, ""));
    env.run_once(0).await;
}

#[tokio::test]
async fn a_failing_command_shows_its_last_lines_redacted_and_changed_output_adds_no_event() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let script = "seq 100000; grep -o '\"token\":\"[^\"]*' one.kubeconfig; echo >> runs; echo \"run $(wc -l < runs) finds no database\" >&2; exit 3";
    let env =
        TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [{"command": {"run": ["sh", "-c", script]}}]})));
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    let message = async || daemon.wait_for_upgrade("one", "Pending Unhealthy").await["message"].to_string();
    let first = message().await;
    assert_contains_all(&first, &["exits with 3", "100000", "[hidden]", "finds no database"]);
    assert!(!first.contains(DAEMON_TOKEN) && !first.contains("99990"), "{first}");

    let events = async || (env.events("Pending").await, env.events("Health").await);
    let before = events().await;
    let second = wait_until(message, |message| *message != first).await;
    wait_until(message, |message| *message != second).await;
    assert_eq!(events().await, before);
}

//! The cluster's own Prometheus and Alertmanager, both real, behind a stand-in router.

use base64::{Engine, engine::general_purpose::STANDARD};
use fleetup::sim::{kinds, remote::JsonApi};
use serde_json::{Value, json};

use super::{OpenShiftEnv, rollout_to};
use crate::support::{
    assert_contains_all,
    prometheus::{Alertmanager, Prometheus},
    router::Router,
    test_env::{TestEnv, http_client, phase_and_reason, upgrade},
    wait_until,
};

impl OpenShiftEnv {
    async fn route(&self, name: &str, upstream: &str) -> Router {
        let mut router = Router::new();
        let status = json!({"ingress": [{"host": router.expose(upstream).await}]});
        let route = json!({"spec": {"to": {"kind": "Service", "name": name}}, "status": status});
        JsonApi::new(&self.member.client, kinds::ROUTE, "openshift-monitoring").create(name, route).await.unwrap();
        self.cluster
            .managed
            .create("default-ingress-cert", json!({"data": {"ca-bundle.crt": router.ca_pem}}))
            .await
            .unwrap();
        router
    }
}

async fn plan_blockers(env: &TestEnv, check: Value) -> String {
    env.write_fleet(&[rollout_to("4.19.5", json!({}), json!({"checks": [{"alerts": check}]}))]);
    upgrade(&env.run_json(&["plan"], 0).await, "one")["blockers"].to_string()
}

async fn prometheus() -> Prometheus {
    let alert = |name, severity| json!({"alert": name, "expr": "vector(1)", "labels": {"severity": severity}});
    let prometheus = Prometheus::start("", json!([alert("Watchdog", "none"), alert("EtcdSlow", "critical")]));
    prometheus.wait_for_value(r#"count(ALERTS{alertstate="firing"})"#, "2").await;
    prometheus
}

#[tokio::test]
async fn an_alerts_check_with_no_url_queries_the_clusters_prometheus_and_an_error_is_unknown() {
    let mut openshift = OpenShiftEnv::on("4.19.1").await;
    let prometheus = prometheus().await;
    assert_contains_all(plan_blockers(&openshift.env, json!({})).await, &["CheckUnknown", "no OpenShift route"]);
    let router = openshift.route("thanos-querier", &prometheus.url).await;
    assert_contains_all(plan_blockers(&openshift.env, json!({})).await, &["Unhealthy", "firing: EtcdSlow\""]);
    assert_eq!(plan_blockers(&openshift.env, json!({"ignore": ["EtcdSlow"]})).await, "[]");
    router.outage.send_replace(Some((200, r#"{"status": "error", "error": "no store"}"#)));
    assert_contains_all(
        plan_blockers(&openshift.env, json!({"ignore": ["EtcdSlow"]})).await,
        &["CheckUnknown", "no store"],
    );
    let (certificate, key) = openshift.member.dedicated.as_ref().unwrap().admin_certificate();
    openshift.member.user =
        json!({"client-certificate-data": STANDARD.encode(certificate), "client-key-data": STANDARD.encode(key)});
    assert_contains_all(
        plan_blockers(&TestEnv::new(&[&openshift.member], Value::Null), json!({})).await,
        &["CheckUnknown", "bearer token"],
    );
}

#[tokio::test]
async fn the_counted_alerts_are_configurable_and_a_stored_result_never_changes() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    let prometheus = prometheus().await;
    let router = openshift.route("thanos-querier", &prometheus.url).await;
    // An OpenShift upgrade has no moment `during`, so the alert is recorded, and neither holds it nor starts an incident.
    let check = json!({"alerts": {"severities": ["none", "critical"], "only": ["Watchdog"], "when": ["during"]}});
    openshift.env.write_fleet(&[rollout_to("4.19.5", json!({}), json!({"checks": [check]}))]);
    assert_eq!(upgrade(&openshift.env.run_once(0).await, "one")["alerts"], json!(["Watchdog"]));
    router.outage.send_replace(Some((200, r#"{"status": "success", "data": {"resultType": "vector", "result": []}}"#)));
    assert_eq!(upgrade(&openshift.env.run_once(0).await, "one")["alerts"], json!(["Watchdog"]));
}

#[tokio::test]
async fn silences_survive_a_crash_and_an_outage_and_only_fleetups_silences_are_removed() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    let alertmanager = Alertmanager::start().await;
    let settings = json!({"silences": true, "silenceAlerts": ["etcd.MembersDown"]});
    assert_contains_all(openshift.plan_blockers("4.19.5", settings).await, &["CheckUnknown", "alertmanager-main"]);
    let router = openshift.route("alertmanager-main", &alertmanager.url).await;
    let matchers = json!([{"name": "team", "value": "a", "isRegex": false}]);
    let foreign_silence = json!({"matchers": matchers, "startsAt": "2020-01-01T00:00:00Z", "endsAt": "2100-01-01T00:00:00Z", "createdBy": "ops", "comment": "x"});
    http_client().post(format!("{}/api/v2/silences", alertmanager.url)).json(&foreign_silence).send().await.unwrap();
    openshift.member.hang_pods_on("4.19.5");
    openshift.set_pool_paused("infra", true).await;
    let daemon = openshift.env.start_daemon(&[]).await;
    openshift.wait_for_condition("Progressing", true).await;
    assert_contains_all(json!(alertmanager.silences().await), &["warning|info", r"etcd\\.MembersDown"]);
    daemon.kill().await;
    openshift.member.unhang_pods();
    let daemon = openshift.env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading PoolPaused").await;
    assert_eq!(
        alertmanager.silences().await.len(),
        2,
        "the control plane's silence must be gone, and no silence duplicated"
    );
    router.outage.send_replace(Some((503, "")));
    openshift.set_pool_paused("infra", false).await;
    daemon.wait_for_upgrade("one", "Upgrading CheckUnknown").await;
    router.outage.send_replace(None);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(
        alertmanager.silences().await.iter().map(|silence| silence["createdBy"].clone()).collect::<Vec<_>>(),
        ["ops"]
    );
}

#[tokio::test]
async fn silences_are_extended_during_an_upgrade_and_removed_after_a_failure() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    let alertmanager = Alertmanager::start().await;
    let _router = openshift.route("alertmanager-main", &alertmanager.url).await;
    openshift.member.hang_pods_on("4.19.5");
    openshift.write_rollout("4.19.5", json!({"silences": true, "controlPlaneDeadline": "15s"}));
    let daemon = openshift.env.start_daemon(&["--once"]).await;
    let mut silence = wait_until(async || alertmanager.silences().await, |all| all.len() == 1).await.remove(0);
    silence["endsAt"] = json!(jiff::Timestamp::now() + std::time::Duration::from_mins(5));
    http_client().post(format!("{}/api/v2/silences", alertmanager.url)).json(&silence).send().await.unwrap();
    assert_eq!(daemon.exit_code().await, Some(1));
    assert_eq!(
        phase_and_reason(&upgrade(&openshift.env.run_json(&["status"], 0).await, "one")),
        "Failed ProgressDeadlineExceeded"
    );
    assert_contains_all(openshift.env.events("Write").await.join("\n"), &["extend the silence"]);
    assert_eq!(alertmanager.silences().await, [Value::Null; 0]);
}

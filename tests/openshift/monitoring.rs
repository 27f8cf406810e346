//! The cluster's own Prometheus and Alertmanager, both real, behind a stand-in router.

use base64::{Engine, engine::general_purpose::STANDARD};
use fleetup::sim::{kinds, remote::JsonApi};
use serde_json::{Value, json};

use super::{Site, to};
use crate::support::{
    assert_contains_all,
    lab::{TestEnv, http_client, phase_and_reason, upgrade},
    prometheus::{Alertmanager, Prometheus},
    router::Router,
    wait_until,
};

impl Site {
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

async fn verdict(lab: &TestEnv, check: Value) -> String {
    lab.write_fleet(&[to("4.19.5", json!({}), json!({"checks": [{"alerts": check}]}))]);
    upgrade(&lab.run_json(&["plan"], 0).await, "one")["blockers"].to_string()
}

async fn prometheus() -> Prometheus {
    let alert = |name, severity| json!({"alert": name, "expr": "vector(1)", "labels": {"severity": severity}});
    let prometheus = Prometheus::start("", json!([alert("Watchdog", "none"), alert("EtcdSlow", "critical")]));
    prometheus.wait_for_value(r#"count(ALERTS{alertstate="firing"})"#, "2").await;
    prometheus
}

#[tokio::test]
async fn alerts_with_no_url_ask_the_clusters_own_prometheus_and_an_error_is_not_silence() {
    let (mut site, prometheus) = (Site::on("4.19.1").await, prometheus().await);
    assert_contains_all(verdict(&site.lab, json!({})).await, &["CheckUnknown", "no OpenShift route"]);
    let router = site.route("thanos-querier", &prometheus.url).await;
    assert_contains_all(verdict(&site.lab, json!({})).await, &["Unhealthy", "firing: EtcdSlow\""]);
    assert_eq!(verdict(&site.lab, json!({"ignore": ["EtcdSlow"]})).await, "[]");
    router.outage.send_replace(Some((200, r#"{"status": "error", "error": "no store"}"#)));
    assert_contains_all(verdict(&site.lab, json!({"ignore": ["EtcdSlow"]})).await, &["CheckUnknown", "no store"]);
    let (certificate, key) = site.member.dedicated.as_ref().unwrap().admin_certificate();
    site.member.user =
        json!({"client-certificate-data": STANDARD.encode(certificate), "client-key-data": STANDARD.encode(key)});
    assert_contains_all(
        verdict(&TestEnv::new(&[&site.member], Value::Null), json!({})).await,
        &["CheckUnknown", "bearer token"],
    );
}

#[tokio::test]
async fn the_alerts_that_count_are_configurable_and_a_result_is_computed_once() {
    let (site, prometheus) = (Site::on("4.19.1").await, prometheus().await);
    let router = site.route("thanos-querier", &prometheus.url).await;
    let check = json!({"alerts": {"severities": ["none", "critical"], "only": ["Watchdog"], "when": ["soak"]}});
    site.lab.write_fleet(&[to("4.19.5", json!({}), json!({"checks": [check]}))]);
    assert_eq!(upgrade(&site.lab.run_once(0).await, "one")["alerts"], json!(["Watchdog"]));
    router.outage.send_replace(Some((200, r#"{"status": "success", "data": {"resultType": "vector", "result": []}}"#)));
    assert_eq!(upgrade(&site.lab.run_once(0).await, "one")["alerts"], json!(["Watchdog"]));
}

#[tokio::test]
async fn silences_outlast_a_crash_and_an_outage_and_only_ours_are_removed() {
    let (site, alertmanager) = (Site::on("4.19.1").await, Alertmanager::start().await);
    let settings = json!({"silences": true, "silenceAlerts": ["etcd.MembersDown"]});
    assert_contains_all(site.verdict("4.19.5", settings).await, &["CheckUnknown", "alertmanager-main"]);
    let router = site.route("alertmanager-main", &alertmanager.url).await;
    let matchers = json!([{"name": "team", "value": "a", "isRegex": false}]);
    let theirs = json!({"matchers": matchers, "startsAt": "2020-01-01T00:00:00Z", "endsAt": "2100-01-01T00:00:00Z", "createdBy": "ops", "comment": "x"});
    http_client().post(format!("{}/api/v2/silences", alertmanager.url)).json(&theirs).send().await.unwrap();
    site.member.hang_pods_on("4.19.5");
    site.pause("infra", true).await;
    let daemon = site.lab.start_daemon(&[]).await;
    site.shows("Progressing", true).await;
    assert_contains_all(json!(alertmanager.silences().await), &["warning|info", r"etcd\\.MembersDown"]);
    daemon.kill().await;
    site.member.unhang_pods();
    let daemon = site.lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading PoolPaused").await;
    assert_eq!(alertmanager.silences().await.len(), 2, "the control plane's is gone, and none is doubled");
    router.outage.send_replace(Some((503, "")));
    site.pause("infra", false).await;
    daemon.wait_for_upgrade("one", "Upgrading CheckUnknown").await;
    router.outage.send_replace(None);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(alertmanager.silences().await.iter().map(|it| it["createdBy"].clone()).collect::<Vec<_>>(), ["ops"]);
}

#[tokio::test]
async fn silences_are_extended_while_it_lasts_and_removed_after_a_failure() {
    let (site, alertmanager) = (Site::on("4.19.1").await, Alertmanager::start().await);
    let _router = site.route("alertmanager-main", &alertmanager.url).await;
    site.member.hang_pods_on("4.19.5");
    site.ask("4.19.5", json!({"silences": true, "controlPlaneDeadline": "15s"}));
    let daemon = site.lab.start_daemon(&["--once"]).await;
    let mut silence = wait_until(async || alertmanager.silences().await, |all| all.len() == 1).await.remove(0);
    silence["endsAt"] = json!(jiff::Timestamp::now() + std::time::Duration::from_mins(5));
    http_client().post(format!("{}/api/v2/silences", alertmanager.url)).json(&silence).send().await.unwrap();
    assert_eq!(daemon.exit_code().await, Some(1));
    assert_eq!(
        phase_and_reason(&upgrade(&site.lab.run_json(&["status"], 0).await, "one")),
        "Failed ProgressDeadlineExceeded"
    );
    assert_contains_all(site.lab.events("Write").await.join("\n"), &["extend the silence"]);
    assert_eq!(alertmanager.silences().await, [Value::Null; 0]);
}

//! /metrics, as a real Prometheus sees it.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{
    lab::{Lab, rollout, web},
    member::{Backend, Member},
    programs::{self, Leash},
    until,
};

struct Prometheus {
    address: String,
    _leash: Leash,
}

impl Prometheus {
    fn scraping(lab: &Lab, target: &str) -> Self {
        let job = json!({"job_name": "fleetup", "scrape_interval": "500ms", "static_configs": [{"targets": [target]}]});
        lab.write("prometheus.yml", json!({"scrape_configs": [job]}).to_string());
        let address = format!("127.0.0.1:{}", programs::free_port());
        let args =
            ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", &format!("--web.listen-address={address}")];
        Self { _leash: Leash::start(&lab.path(""), "prometheus", &args.map(String::from)), address }
    }

    async fn query(&self, query: &str) -> Option<Value> {
        let request = web().get(format!("http://{}/api/v1/query", self.address)).query(&[("query", query)]);
        request.send().await.ok()?.json().await.ok()
    }

    async fn finds(&self, query: &str, expected: &str) {
        let is_there = |(_, answer): &(&str, Option<Value>)| {
            answer.as_ref().is_some_and(|it| it["data"]["result"][0]["value"][1] == expected)
        };
        until(async || (query, self.query(query).await), is_there).await;
    }
}

fn lint(lab: &Lab, metrics: String) {
    lab.write("scraped", metrics);
    let mut promtool = Command::new(programs::find("promtool"));
    let output =
        promtool.args(["check", "metrics"]).stdin(std::fs::File::open(lab.path("scraped")).unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn prometheus_scrapes_results_that_outlive_a_restart() {
    let (minor, patch) =
        (Member::running(Backend::A, "minor", "1.3.0").await, Member::running(Backend::B, "patch", "1.4.0").await);
    let bad = Member::running(Backend::A, "bad", "1.4.1").await;
    bad.inject(|faults| faults.crashing.extend(["1.4.2".into()]));
    minor.inject(|faults| faults.hanging.extend(["1.4.2".into()]));
    let check =
        json!({"workloads": {"name": "shop", "namespace": "{{ cluster.labels.namespace }}", "statefulSets": ["cart"]}});
    let cart = rollout("1.4.2", json!({"rollback": "auto", "checks": [check]}));
    let mut lab = Lab::new(&[&minor, &patch, &bad], cart.clone());
    let daemon = lab.start(&[]).await;
    let prometheus = Prometheus::scraping(&lab, &daemon.address);

    prometheus.finds(r#"fleetup_upgrades_total{stream="y",result="succeeded"}"#, "0").await;
    prometheus
        .finds(
            r#"count(fleetup_upgrade_start_timestamp_seconds and fleetup_upgrade_progress_ratio{cluster="minor"})"#,
            "1",
        )
        .await;
    lint(&lab, daemon.text("/metrics").await);
    minor.inject(|faults| faults.hanging.clear());
    for (query, expected) in [
        (r#"fleetup_upgrades_total{rollout="cart",driver="statefulSet",stream="z",result="rolled_back"}"#, "1"),
        (r#"changes(fleetup_upgrades_total{stream="y",result="succeeded"}[10m])"#, "1"),
        (r#"fleetup_upgrade_duration_seconds_bucket{stream="z",result="succeeded",le="+Inf"}"#, "1"),
        (r#"fleetup_upgrade_result{cluster="minor",preceding_version="1.3.0",version="1.4.2",stream="y"}"#, "1"),
        (r#"fleetup_upgrade_result{cluster="bad",stream="z"}"#, "0"),
        (r#"fleetup_upgrade_phase{cluster="bad",phase="RolledBack",reason="PodFaulty"}"#, "1"),
        (r#"fleetup_version_info{cluster="bad",version="1.4.1"}"#, "1"),
        (r#"fleetup_health_condition{cluster="bad",component="shop",condition="Degraded"}"#, "1"),
        (r#"fleetup_rollout_phase{phase="Halted"}"#, "1"),
        (r#"fleetup_rollout_upgrades{phase="Upgraded"}"#, "2"),
        ("sum(fleetup_cluster_up)", "3"),
        ("count(fleetup_upgrade_phase)", "3"),
        ("absent(fleetup_upgrade_progress_ratio)", "1"),
    ] {
        prometheus.finds(query, expected).await;
    }
    let dashboard: Value = serde_json::from_str(include_str!("../dashboards/fleet.json")).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        let query = panel["targets"][0]["expr"].as_str().unwrap().replace("$rollout", ".*");
        prometheus.finds(&format!("count({query}) > bool 0"), "1").await;
    }
    let scraped = daemon.text("/metrics").await;
    lint(&lab, scraped.clone());
    daemon.kill().await;

    let results = |text: &str| {
        text.lines().filter(|line| line.starts_with("fleetup_upgrade")).map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(results(&lab.start(&[]).await.text("/metrics").await), results(&scraped));
    lab.remove("patch");
    lab.ask_for(&[cart]);
    let daemon = lab.start(&[]).await;
    until(async || daemon.text("/metrics").await, |text| !text.contains("cluster=\"patch\"")).await;
}

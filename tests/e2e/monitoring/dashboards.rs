//! The dashboards and the alert rules, on a real Prometheus.

use std::{fs, process::Stdio};

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    programs::{self, ROOT},
    prometheus::Prometheus,
    test_env::TestEnv,
};

/// The queries of a dashboard's panels, annotations and variables.
fn queries(part: &Value) -> Vec<String> {
    let variable = part["query"].as_str().and_then(|query| query.strip_prefix("label_values(")?.rsplit_once(','));
    let own = variable.map(|(series, label)| {
        let label = label.trim_matches([' ', ')']);
        format!("count by ({label}) ({series}) unless on ({label}) vector(1)")
    });
    let own = own.or(part["expr"].as_str().map(String::from));
    let inner = part.as_object().into_iter().flat_map(|object| object.values()).chain(items(part));
    own.into_iter().chain(inner.flat_map(queries)).collect()
}

#[tokio::test]
async fn every_query_of_every_dashboard_finds_data_in_the_demo() {
    let address = format!("127.0.0.1:{}", programs::free_port());
    let prometheus = Prometheus::start(&address, json!([]));
    // Prometheus has to see the counters at zero.
    prometheus.wait_for_value("up", "0").await;
    let env = TestEnv::empty();
    let since = jiff::Timestamp::now();
    let mut demo = env.command(&["demo", "--keep-releasing", "--listen", &address]);
    let _demo = demo.env("TMPDIR", env.path("")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();

    let files: Vec<_> = fs::read_dir(format!("{ROOT}/dashboards")).unwrap().map(|file| file.unwrap().path()).collect();
    assert_eq!(files.len(), 5);
    for file in files {
        let all = queries(&fs::read_to_string(&file).unwrap().parse().unwrap());
        assert!(all.len() > 10, "{file:?}: {all:?}");
        for query in all {
            let query = ["$rollout", "$cluster"].iter().fold(query, |query, name| query.replace(name, ".*"));
            let spans = ["$__rate_interval", "$__interval", "$__range"];
            prometheus
                .wait_for_data_since(&spans.iter().fold(query, |query, name| query.replace(name, "5m")), since)
                .await;
        }
    }
    // Waits until the demo has started its second release.
    prometheus.wait_for_value(r#"count(fleetup_version_info{version="1.5.0"}) > bool 0"#, "1").await;
}

#[tokio::test]
async fn dashboards_count_each_attempt_once_across_leader_changes() {
    let results: Value = include_str!("../../../dashboards/results.json").parse().unwrap();
    let case = |title: &str, labels: &str| {
        let panel = items(&results["panels"]).find(|panel| panel["title"] == title).unwrap();
        let query = panel["targets"][0]["expr"].as_str().unwrap().replace("$rollout", ".*");
        let query = query.replace("$__range", "10m").replace("$__interval", "10m");
        json!({"expr": query, "eval_time": "11m", "exp_samples": [{"labels": labels, "value": 6}]})
    };
    let series = |instance: &str, values: &str| {
        let name = format!(r#"fleetup_upgrades_total{{instance="{instance}", rollout="web", result="failed"}}"#);
        json!({"series": name, "values": values})
    };
    let test = json!({
        "interval": "1m",
        "input_series": [series("a", "10 10 10 11 stale _ _ _ 15 15 16 16"), series("b", "_ _ _ _ 12 13 14 15 stale")],
        "promql_expr_test": [case("Attempts", "{}"), case("Attempts by result", r#"{result="failed"}"#)],
    });
    let env = TestEnv::empty();
    env.write("test.yml", json!({"tests": [test]}).to_string());
    let file = env.path("test.yml");
    assert_contains_all(
        programs::output("promtool", &["test", "rules", file.to_str().unwrap()], "").await,
        &["SUCCESS"],
    );
}

#[tokio::test]
async fn each_alert_passes_its_tests_and_has_a_runbook_entry() {
    assert_contains_all(
        programs::output("promtool", &["test", "rules", "config/alerts.test.yml"], "").await,
        &["SUCCESS"],
    );
    let rules: Value = serde_saphyr::from_str(include_str!("../../../config/alerts.yml")).unwrap();
    let alerts: Vec<_> =
        items(&rules["groups"]).flat_map(|group| items(&group["rules"])).map(|rule| text(&rule["alert"])).collect();
    let entries: Vec<_> =
        include_str!("../../../docs/runbook.md").lines().filter_map(|line| line.strip_prefix("## ")).collect();
    assert_eq!(alerts, entries);
    assert_contains_all(include_str!("../../../config/alerts.test.yml"), &alerts);
}

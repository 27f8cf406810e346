//! The workloads of an app move one after another, and only while that is allowed.

use fleetup::sim::workload;
use serde_json::json;

use super::{API, DB, REPORT, Shop, WEB, scaled_to_zero, wait_for_message};
use crate::support::{
    api_proxy::Intercept,
    assert_contains_all,
    targets::{images::images, rolling::add_nodes},
    test_env::{TestEnv, upgrade},
    wait_until,
};

#[tokio::test]
async fn every_kind_moves_as_one_upgrade_with_default_settings_and_other_containers_stay() {
    let shop = Shop::new(&[(DB, "corp/db:1.0.0"), (REPORT, "corp/api:1.0.0")], json!({}), json!({})).await;
    shop.env.patch_rollout(json!({"stableFor": null, "faultyFor": null}));
    let pod = json!({
        "containers": [{"name": "proxy", "image": "envoy:1.0.0"}, {"name": "main", "image": "docker.io/corp/api:1.0.0"}],
        "initContainers": [{"name": "migrate", "image": "corp/db:0.9.0"}],
    });
    add_nodes(&shop.member).await;
    shop.add(API, "", json!({"spec": {"template": {"spec": pod}}})).await;
    shop.add("daemonset/agent", "corp/api:1.0.0", json!({})).await;
    shop.add("deployment/a-batch", "corp/api:1.0.0", scaled_to_zero()).await;
    shop.add("deployment/cache", "elsewhere.test/corp/api:1.0.0", json!({})).await;
    shop.add("deployment/other", "corp/api:1.0.0", json!({"metadata": {"labels": {"part-of": "blog"}}})).await;

    let daemon = shop.env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.status().await["rollouts"][0]["upgrades"].as_array().unwrap().len(), 1);
    wait_until(async || daemon.metric("upgrades_total", &[]).await, |count| *count == Some(1.0)).await;
    assert_eq!(shop.env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(shop.image_writes().await, ["api 1.1.0", "agent 1.1.0", "db 1.1.0", "a-batch 1.1.0", "report 1.1.0"]);
    assert_eq!(images(&shop.member, API).await, ["envoy:1.0.0", "docker.io/corp/api:1.1.0", "corp/db:1.1.0"]);
    assert_eq!(images(&shop.member, REPORT).await, ["corp/api:1.1.0"]);
    assert_eq!(shop.pod_tags("agent").await, ["1.1.0"; 3]);
    shop.assert_no_upgrade_annotation(&[API, DB, REPORT, "daemonset/agent", "deployment/a-batch"]).await;
    shop.assert_untouched("deployment/cache").await;
    shop.assert_untouched("deployment/other").await;
}

#[tokio::test]
async fn listed_workloads_go_first_and_a_stateful_set_moves_by_eviction() {
    let shop = Shop::on_one_version(json!({"order": ["statefulSet/db", "web"]}), json!({})).await;
    shop.member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("db", 1)).await;
    let daemon = shop.start_and_hang("db").await;
    wait_for_message(&daemon, "pod db-1 is not ready").await;
    assert_eq!(shop.pod_tags("db").await, ["1.0.0", "1.1.0"]);
    assert_eq!(shop.tags(&[API, WEB, REPORT]).await, ["1.0.0"; 3]);

    let held = shop.proxy.intercept(("PATCH", "/deployments/web"), Intercept::HoldRequest);
    shop.member.unhang_pods();
    held.await;
    let set = shop.get(DB).await;
    assert_eq!(shop.pod_tags("db").await, ["1.1.0"; 2]);
    assert!(set["spec"]["updateStrategy"]["type"] == "RollingUpdate", "{set}");
    shop.proxy.release_request();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(shop.image_writes().await, ["db 1.1.0", "web 1.1.0", "api 1.1.0", "report 1.1.0"]);
    assert!(shop.proxy.writes().iter().any(|write| write.ends_with("/pods/db-0/eviction")));
}

#[tokio::test]
async fn a_freeze_a_pause_and_a_failing_check_each_hold_the_next_workload() {
    let check = json!({"command": {"name": "smoke", "when": ["during"], "run": ["sh", "-c", "! test -s bad"]}});
    let shop = Shop::on_one_version(json!({}), json!({"checks": [check]})).await;
    let daemon = shop.start_and_hang("api").await;
    shop.env.freeze();
    wait_until(async || shop.env.events("Edit").await, |edits| edits.iter().any(|edit| edit.contains("freeze"))).await;
    shop.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgrading Frozen").await;
    assert_eq!(shop.tags(&[API, WEB]).await, ["1.1.0", "1.0.0"]);

    shop.env.run_ok("pause cart").await;
    shop.env.unfreeze();
    daemon.wait_for_upgrade("one", "Upgrading Paused").await;
    shop.env.write("bad", "yes");
    shop.env.run_ok("resume cart").await;
    wait_for_message(&daemon, "smoke").await;
    shop.assert_untouched(WEB).await;

    shop.env.write("bad", "");
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(shop.env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
}

#[tokio::test]
async fn a_workload_whose_new_pod_has_restarted_must_stay_up_before_the_next() {
    let shop = Shop::on_one_version(json!({"order": ["db"]}), json!({"faultyFor": "1h"})).await;
    let evicted = shop.proxy.intercept(("POST", "/pods/db-0/eviction"), Intercept::HoldRequest);
    let daemon = shop.env.start_daemon(&[]).await;
    evicted.await;
    // The patch that restores the update strategy comes once the last pod is ready.
    let restoring = shop.proxy.intercept(("PATCH", "/statefulsets/db"), Intercept::HoldRequest);
    shop.proxy.release_request();
    restoring.await;
    shop.member.inject(|faults| faults.pod_restarts.extend([("db-0".into(), 1)]));
    let restarts = async || shop.member.get("api/v1/pods/db-0").await["status"]["containerStatuses"][0].take();
    wait_until(restarts, |container| container["restartCount"] == 1).await;
    shop.proxy.release_request();
    wait_for_message(&daemon, "is next, but pod db-0 has restarted").await;
    shop.assert_untouched(API).await;
}

#[tokio::test]
async fn a_daemon_that_is_killed_around_each_write_finishes_the_same_attempt() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    for (path, intercept) in [
        ("/deployments/web", Intercept::DropRequest),
        ("/deployments/web", Intercept::DropResponse),
        ("/statefulsets/db", Intercept::DropResponse),
        ("/cronjobs/report", Intercept::DropResponse),
    ] {
        let intercepted = shop.proxy.intercept(("PATCH", path), intercept);
        let daemon = shop.env.start_daemon(&[]).await;
        intercepted.await;
        daemon.kill().await;
    }
    assert_eq!(shop.run(0).await, "Upgraded");
    assert_eq!(shop.env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(shop.tags(&[API, WEB, DB, REPORT]).await, ["1.1.0"; 4]);
    shop.assert_no_upgrade_annotation(&[API, WEB, DB, REPORT]).await;
}

#[tokio::test]
async fn a_new_store_finishes_an_app_that_a_lost_store_left_half_upgraded() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let intercepted = shop.proxy.intercept(("PATCH", "/statefulsets/db"), Intercept::DropResponse);
    let daemon = shop.env.start_daemon(&[]).await;
    intercepted.await;
    daemon.kill().await;

    let new_store = TestEnv::new(&[&shop.member], json!({}));
    new_store.write("fleet.yaml", shop.env.read("fleet.yaml"));
    let daemon = new_store.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(new_store.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(shop.tags(&[API, WEB, DB, REPORT]).await, ["1.1.0"; 4]);
    assert_eq!(shop.get(DB).await["spec"]["updateStrategy"]["type"], "RollingUpdate");
    shop.assert_no_upgrade_annotation(&[API, WEB, DB, REPORT]).await;
}

#[tokio::test]
async fn an_abort_names_what_is_left_behind_and_a_rollback_takes_back_only_what_moved() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let daemon = shop.start_and_hang("api").await;
    shop.env.run_ok("abort cart").await;
    shop.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Cancelled Aborted").await;
    let held = async || upgrade(&daemon.status().await, "one")["held"].to_string();
    let held = wait_until(held, |held| held.contains("has reached")).await;
    assert_contains_all(held, &["has reached deployment/api, and not deployment/web, statefulset/db"]);

    shop.env.run_ok("rollback cart --cluster one").await;
    daemon.wait_for_upgrade("one", "RolledBack").await;
    assert_eq!(shop.pod_tags("api").await, ["1.0.0"; 2]);
    shop.assert_no_upgrade_annotation(&[API]).await;
    for id in [WEB, DB, REPORT] {
        shop.assert_untouched(id).await;
    }
}

#[tokio::test]
async fn a_workload_that_is_past_a_hop_waits_there_for_the_others() {
    let workloads = [(API, "corp/api:1.0.0"), (DB, "corp/db:1.0.7")];
    let shop = Shop::new(&workloads, json!({}), json!({"via": ["1.0.5"]})).await;
    assert_eq!(shop.run(0).await, "Upgraded");
    assert_eq!(shop.image_writes().await, ["api 1.0.5", "api 1.1.0", "db 1.1.0"]);
}

//! A failure of one workload stops the app, and all its workloads go back together.

use serde_json::{Value, json};

use super::{API, DB, REPORT, Shop, WEB, wait_for_message};
use crate::{
    drivers::workload::images::digest,
    support::{
        api_proxy::Intercept,
        assert_contains_all,
        registry::Registry,
        targets::images::images,
        test_env::{TestEnv, upgrade},
        wait_until,
        webhook::Webhook,
    },
};

const ALL: [&str; 4] = [REPORT, DB, API, WEB];
const MIXED_TAGS: [&str; 4] = ["1.0.1", "0.9.0", "1.0.0", "1.0.2"];

/// An app whose workloads move in the order of `ALL`, and start on `MIXED_TAGS`.
async fn on_mixed_versions(settings: Value) -> Shop {
    let workloads =
        [(REPORT, "corp/api:1.0.1"), (DB, "corp/db:0.9.0"), (API, "corp/api:1.0.0"), (WEB, "corp/api:1.0.2")];
    Shop::new(&workloads, json!({"order": ["report", "db"]}), settings).await
}

#[tokio::test]
async fn one_crashing_workload_stops_the_rest_and_those_before_it_go_back_in_reverse_order() {
    let shop = on_mixed_versions(json!({"rollback": "auto"})).await;
    let daemon = shop.start_until_patch("/deployments/api", async || shop.crash_new_pods()).await;
    let ended = daemon.wait_for_upgrade("one", "RolledBack PodFaulty").await;
    assert_contains_all(&ended["message"], &["/api"]);
    assert_eq!(
        shop.image_writes().await,
        ["report 1.1.0", "db 1.1.0", "api 1.1.0", "api 1.0.0", "db 0.9.0", "report 1.0.1"]
    );
    assert_eq!(shop.tags(&ALL).await, MIXED_TAGS);
    assert_eq!(shop.pod_tags("db").await, ["0.9.0"; 2]);
    assert_eq!(shop.env.attempts().await, ["0.9.0 1.1.0 rolled_back"]);
    assert_eq!(shop.get(DB).await["spec"]["updateStrategy"]["type"], "RollingUpdate");
    shop.assert_no_upgrade_annotation(&ALL).await;
    shop.assert_untouched(WEB).await;
}

#[tokio::test]
async fn a_manual_rollback_restores_each_workloads_own_image_and_leaves_one_that_was_on_the_version() {
    let shop = on_mixed_versions(json!({})).await;
    let pinned = format!("corp/api:1.0.3@{}", digest('a'));
    shop.add("cronjob/pinned", &pinned, json!({})).await;
    shop.add("deployment/early", "corp/api:1.1.0", json!({})).await;
    assert_contains_all(shop.env.plan_blockers().await, &["Invalid", "CronJob", "/pinned", "`unpin: true`"]);
    shop.env.patch_rollout(json!({"driver": {"images": {"unpin": true}}}));
    assert_eq!(shop.run(0).await, "Upgraded");
    shop.add("deployment/later", "corp/db:1.1.0", json!({})).await;

    shop.env.run_ok("rollback cart --cluster one").await;
    assert_eq!(shop.run(1).await, "RolledBack Recalled");
    assert_eq!(shop.tags(&ALL).await, MIXED_TAGS);
    assert_eq!(images(&shop.member, "cronjob/pinned").await, [pinned]);
    assert_eq!(shop.image_writes().await[6..], ["web 1.0.2", "later 0.9.0", "api 1.0.0", "db 0.9.0", "report 1.0.1"]);
    shop.assert_no_upgrade_annotation(&ALL).await;
    shop.assert_untouched("deployment/early").await;
}

#[tokio::test]
async fn a_failed_soak_takes_every_workload_back_without_waiting_for_those_that_need_the_broken_one() {
    let waves = json!([{"name": "all", "soak": "1h"}]);
    let shop = on_mixed_versions(json!({"rollback": "auto", "waves": waves, "failAfter": "1s"})).await;
    let daemon = shop.env.start_daemon(&["--probe-interval", "500ms"]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    // The old pods of `web` cannot turn ready while `db` is broken.
    shop.member.hang_pods_on("1.0.2");
    shop.member.break_pod("db-0").await;
    wait_until(async || shop.tags(&[DB]).await, |tags| tags == &["0.9.0"]).await;
    shop.member.inject(|faults| *faults = Default::default());
    daemon.wait_for_upgrade("one", "RolledBack SoakFailed").await;
    assert_eq!(shop.image_writes().await[4..], ["web 1.0.2", "api 1.0.0", "db 0.9.0", "report 1.0.1"]);
    assert_eq!(shop.pod_tags("db").await, ["0.9.0"; 2]);
}

#[tokio::test]
async fn a_failure_without_rollback_is_held_and_remembered_and_a_failed_retry_takes_everything_back() {
    let shop = on_mixed_versions(json!({})).await;
    let daemon = shop.start_until_patch("/deployments/api", async || shop.crash_new_pods()).await;
    let failed = daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    daemon.kill().await;
    assert_contains_all(&failed["held"], &["/api is paused", "and not deployment/web"]);
    shop.assert_untouched(WEB).await;

    let empty_store = TestEnv::new(&[&shop.member], json!({}));
    empty_store.write("fleet.yaml", shop.env.read("fleet.yaml"));
    assert_eq!(upgrade(&empty_store.run_once(1).await, "one")["reason"], "FailedBefore");

    shop.env.patch_rollout(json!({"rollback": "auto"}));
    shop.env.run_ok("retry cart --cluster one --allow-unhealthy").await;
    assert_eq!(shop.run(1).await, "RolledBack PodFaulty");
    assert_eq!(shop.tags(&ALL).await, MIXED_TAGS);

    shop.member.inject(|faults| faults.crashing.clear());
    shop.env.run_ok("retry cart --cluster one").await;
    assert_eq!(shop.run(0).await, "Upgraded");
    for id in ALL {
        assert!(!shop.get(id).await["metadata"]["annotations"].to_string().contains("fleetup"), "{id}");
    }
}

#[tokio::test]
async fn the_previous_version_in_the_fleet_file_takes_a_half_upgraded_app_back() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let daemon = shop.start_until_patch("/statefulsets/db", async || shop.crash_new_pods()).await;
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    shop.env.patch_rollout(json!({"version": "1.0.0"}));
    daemon.wait_for_upgrade("one", "UpToDate").await;
    assert_eq!(shop.image_writes().await[3..], ["db 1.0.0", "web 1.0.0", "api 1.0.0"]);
    assert_eq!(shop.pod_tags("db").await, ["1.0.0"; 2]);
    shop.assert_no_upgrade_annotation(&ALL).await;
}

#[tokio::test]
async fn a_rollback_to_an_earlier_version_takes_every_workload_there() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    shop.run(0).await;
    shop.env.patch_rollout(json!({"version": "1.2.0"}));
    shop.run(0).await;
    shop.env.run_ok("rollback cart --cluster one --to 1.0.0").await;
    assert_eq!(shop.run(1).await, "RolledBack Recalled");
    assert_eq!(shop.image_writes().await[8..], ["report 1.0.0", "db 1.0.0", "web 1.0.0", "api 1.0.0"]);
    shop.assert_no_upgrade_annotation(&ALL).await;
}

#[tokio::test]
async fn a_daemon_that_is_killed_in_a_rollback_finishes_it_in_a_freeze() {
    let shop = on_mixed_versions(json!({"rollback": "auto"})).await;
    let daemon = shop.start_until_patch("/deployments/api", async || shop.crash_new_pods()).await;
    shop.proxy.intercept(("PATCH", "/statefulsets/db"), Intercept::DropResponse).await;
    daemon.kill().await;
    shop.env.freeze();
    assert_eq!(shop.run(1).await, "RolledBack PodFaulty");
    assert_eq!(shop.tags(&ALL).await, MIXED_TAGS);
}

#[tokio::test]
async fn an_image_that_someone_else_sets_is_not_overwritten_before_or_after_its_turn() {
    for (id, image) in [(API, "corp/api:1.0.0"), (WEB, "corp/api:1.0.9")] {
        let shop = Shop::on_one_version(json!({}), json!({"rollback": "auto"})).await;
        let daemon = shop.start_and_hang("api").await;
        wait_for_message(&daemon, "is not ready").await;
        // A tool that replaces the whole object also removes fleetup's annotation.
        let pod = json!({"containers": [{"name": "main", "image": image}]});
        let patch =
            json!({"metadata": {"annotations": {"fleetup.io/upgrade": null}}, "spec": {"template": {"spec": pod}}});
        shop.member.patch(&format!("{}?fieldManager=gitops", super::path(id)), patch).await;
        assert_contains_all(&daemon.wait_for_upgrade("one", "Failed Reverted").await["message"], &["gitops", image]);
        assert_eq!(images(&shop.member, id).await, [image]);
        shop.assert_untouched(DB).await;
    }
}

#[tokio::test]
async fn a_workload_stays_in_the_app_when_admission_moves_its_image_to_a_mirror() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let mirror = |image: &str| format!("mirror.test/{}", image.trim_start_matches("mirror.test/"));
    let _webhook = Webhook::rewriting(&shop.member, &["deployments", "statefulsets"], mirror).await;
    for version in ["1.1.0", "1.2.0"] {
        shop.env.patch_rollout(json!({"version": version}));
        assert_eq!(shop.run(0).await, "Upgraded");
        assert_eq!(images(&shop.member, DB).await, [format!("mirror.test/corp/db:{version}")]);
    }
    shop.env.run_ok("rollback cart --cluster one").await;
    assert_eq!(shop.run(1).await, "RolledBack Recalled");
    assert_eq!(shop.tags(&ALL).await, ["1.1.0"; 4]);
}

#[tokio::test]
async fn with_pin_each_repository_gets_its_own_digest_and_a_rollback_removes_both() {
    let registry = Registry::start().await;
    let repositories = ["corp/api", "corp/db"].map(|name| format!("{}/{name}", registry.host()));
    let [api, db] = repositories.clone().map(|repository| format!("{repository}:1.0.0"));
    let shop =
        Shop::new(&[(API, &api), (DB, &db)], json!({"repositories": repositories, "pin": true}), json!({})).await;
    let digests = [registry.push("corp/api", "1.1.0").await, registry.push("corp/db", "1.1.0").await];
    let running = async || [images(&shop.member, API).await, images(&shop.member, DB).await].concat();
    assert_eq!(shop.run(0).await, "Upgraded");
    assert_eq!(running().await, [0, 1].map(|index| format!("{}:1.1.0@{}", repositories[index], digests[index])));

    shop.env.run_ok("rollback cart --cluster one").await;
    assert_eq!(shop.run(1).await, "RolledBack Recalled");
    assert_eq!(running().await, [api, db]);
}

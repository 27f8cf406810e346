//! What keeps an app's upgrade from starting, and what it costs to read an app.

use fleetup::sim::workload;
use serde_json::{Value, json};

use super::{API, DB, REPORT, Shop, WEB, scaled_to_zero};
use crate::support::{
    assert_contains_all,
    test_env::{phase_and_reason, rollout},
};

#[tokio::test]
async fn a_typo_in_the_selector_the_repositories_or_the_order_blocks_the_start() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let fleet = shop.env.read("fleet.yaml");
    for (driver, expected) in [
        (json!({"selector": "part-of=shpo"}), ["with the labels part-of=shpo", "correct `namespace` or `selector`"]),
        (json!({"repositories": ["corp/api", "corp/bd"]}), ["runs corp/bd", "they run: corp/api, corp/db"]),
        (json!({"repositories": ["corp/ipa"]}), ["runs corp/ipa", "they run: corp/api, corp/db"]),
        (json!({"order": ["deployment/db"]}), ["`order` names deployment/db", "statefulset/db"]),
    ] {
        shop.env.write("fleet.yaml", &fleet);
        shop.env.patch_rollout(json!({"driver": {"images": driver}}));
        assert_contains_all(shop.env.plan_blockers().await, &[&["Invalid"], expected.as_slice()].concat());
    }
    shop.env
        .patch_rollout(json!({"version": "1.0.0", "driver": {"images": {"repositories": ["corp/api", "corp/bd"]}}}));
    assert_eq!(shop.run(1).await, "Pending Invalid", "an app with a missing part is not up to date");
    assert_eq!(shop.proxy.writes(), [""; 0]);
}

#[tokio::test]
async fn one_workload_that_must_not_move_blocks_the_whole_app() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let owner =
        json!([{"apiVersion": "example.com/v1", "kind": "Queue", "name": "jobs", "uid": "1", "controller": true}]);
    for (image, extra, expected) in [
        ("corp/api:1.0.0", json!({"metadata": {"ownerReferences": owner}}), "is controlled by Queue jobs"),
        ("corp/api:2.0.0", json!({}), "2.0.0, which is later than 1.1.0"),
        ("corp/api:1.0.0-debug", json!({}), "would lose that variant"),
    ] {
        shop.add("cronjob/odd", image, extra).await;
        assert_contains_all(shop.env.plan_blockers().await, &["Invalid", expected]);
        shop.delete("cronjob/odd").await;
    }
    assert_eq!(shop.env.plan_blockers().await, "");
    shop.member.break_pod("db-0").await;
    assert_contains_all(shop.env.plan_blockers().await, &["Unhealthy", "db-0"]);
    shop.member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("db", 0)).await;
    assert_contains_all(shop.env.plan_blockers().await, &["DisruptionBudget", "can never allow an eviction"]);
}

#[tokio::test]
async fn the_setting_tag_keeps_a_variant_but_replaces_no_other() {
    let workloads = [(API, "corp/api:1.0.0-alpine"), (DB, "corp/db:1.0.0-alpine"), (REPORT, "corp/api:1.0.0-debug")];
    let shop = Shop::new(&workloads, json!({"tag": "{{ to }}-alpine"}), json!({})).await;
    assert_contains_all(shop.env.plan_blockers().await, &["/report runs corp/api:1.0.0-debug", "its own variant"]);
    shop.delete(REPORT).await;
    assert_eq!(shop.run(0).await, "Upgraded");
    assert_eq!(shop.tags(&[API, DB]).await, ["1.1.0-alpine"; 2]);
}

#[tokio::test]
async fn an_app_without_any_pod_waits() {
    let shop = Shop::new(&[(REPORT, "corp/api:1.0.0")], json!({}), json!({})).await;
    shop.add(DB, "corp/db:1.0.0", scaled_to_zero()).await;
    assert_contains_all(shop.env.plan_blockers().await, &["Unhealthy", "no pod can verify a version"]);
    shop.add(API, "corp/api:1.0.0", json!({})).await;
    assert_eq!(shop.run(0).await, "Upgraded");
    assert_eq!(shop.tags(&[API, DB, REPORT]).await, ["1.1.0"; 3]);
}

#[tokio::test]
async fn rollouts_conflict_only_if_they_share_a_workload() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let namespace = &shop.member.namespace;
    let app = |name: &str, selector: &str, repository: &str| {
        let driver = json!({"statefulSet": null, "images": {"namespace": namespace, "selector": selector, "repositories": [repository]}});
        rollout("1.1.0", json!({"name": name, "driver": driver}))
    };
    let driver = json!({"statefulSet": null, "deployment": {"namespace": namespace, "name": "web"}});
    let mut rollouts = vec![
        app("api", "part-of=shop", "corp/api"),
        app("db", "part-of=shop", "corp/db"),
        rollout("1.2.0", json!({"name": "web", "driver": driver})),
    ];
    let phases = |status: Value| [0, 1, 2].map(|index| phase_and_reason(&status["rollouts"][index]["upgrades"][0]));
    shop.env.write_fleet(&rollouts);
    assert_eq!(phases(shop.env.run_once(1).await), ["Pending Conflict", "Upgraded", "Pending Conflict"]);
    shop.assert_untouched(API).await;
    shop.assert_untouched(WEB).await;

    rollouts[2]["after"] = json!(["api"]);
    shop.env.write_fleet(&rollouts);
    shop.env.run_once(0).await;
    assert_eq!(shop.tags(&[API, WEB, DB]).await, ["1.1.0", "1.2.0", "1.1.0"]);
}

#[tokio::test]
async fn the_number_of_reads_does_not_grow_with_the_number_of_workloads() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let reads_of_plan = async || {
        let before = shop.proxy.requests().len();
        assert_eq!(shop.env.plan_blockers().await, "");
        shop.proxy.requests().len() - before
    };
    let few = reads_of_plan().await;
    let ids: Vec<_> = (0..10).map(|index| format!("deployment/more-{index}")).collect();
    futures::future::join_all(ids.iter().map(|id| shop.add(id, "corp/api:1.0.0", json!({})))).await;
    assert_eq!(reads_of_plan().await, few);

    let before = shop.proxy.requests().len();
    assert_eq!(shop.run(0).await, "Upgraded");
    let requests = shop.proxy.requests().split_off(before);
    let pod_reads = requests.iter().filter(|request| request.starts_with("GET") && request.ends_with("/pods")).count();
    assert!(pod_reads < 14, "{pod_reads} reads of pods for 14 workloads: {requests:#?}");
}

//! Upgrades and rollbacks of Helm releases.

use serde_json::json;

use super::{Shop, assert_no_password};
use crate::support::{
    assert_contains_all,
    helm::{self, Charts, HELM_3, HELM_4, HelmCli, PASSWORD, POST_UPGRADE_HOOK},
    member::{Backend, Member},
    registry::Registry,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

async fn assert_chart_goes_to_production_and_a_crashing_one_back(program: &'static str) {
    let charts = Charts::new(&["1.0.0", "1.1.0", "1.2.0"]);
    let registry = Registry::start().await;
    charts.push("1.1.0", &registry).await;
    charts.push("1.2.0", &registry).await;
    let dev = Member::empty(Backend::RealA, "dev").await;
    let prod = Member::empty(Backend::RealB, "prod").await;
    for member in [&dev, &prod] {
        HelmCli::new(program, member).install(&charts.path("1.0.0"), "team=shop").await;
        // As an autoscaler would. Helm 4 takes this for a conflict.
        member.patch("apis/apps/v1/deployments/cart?fieldManager=autoscaler", json!({"spec": {"replicas": 4}})).await;
        member.inject(|faults| faults.crashing = ["1.2.0".into()].into());
    }
    let settings = json!({"repo": format!("oci://{}/charts", registry.host()), "program": program, "values": ["{{ cluster.name }}.yaml"]});
    let waves = json!([{"name": "canary", "selector": "env=dev"}, {"name": "prod"}]);
    let extra = json!({"driver": helm::driver("cart", settings), "waves": waves, "rollback": "auto"});
    let mut env = TestEnv::new(&[&dev, &prod], rollout("1.1.0", extra));
    env.variables.push(("HELM_KUBECONTEXT", "another-cluster".into()));
    env.variables.push(("HELM_DRIVER", "memory".into()));
    env.write("dev.yaml", "\u{feff}tier: dev\r\n");
    env.write("prod.yaml", "tier: prod\n");

    env.run_once(0).await;
    for member in [&dev, &prod] {
        let helm = HelmCli::new(program, member);
        assert_eq!(helm.history().await, ["superseded cart-1.0.0", "deployed cart-1.1.0"]);
        assert_eq!(helm.values().await, json!({"password": PASSWORD, "team": "shop", "tier": member.name}));
        wait_until(async || member.versions().await, |versions| *versions == ["1.1.0"; 3]).await;
        assert_eq!(member.get("api/v1/configmaps").await["items"], json!([]));
    }

    env.patch_rollout(json!({"version": "1.2.0"}));
    let status = env.run_once(1).await;
    assert_eq!(phase_and_reason(&upgrade(&status, "dev")), "RolledBack PodFaulty");
    assert_eq!(HelmCli::new(program, &dev).history().await[2..], ["superseded cart-1.2.0", "deployed cart-1.1.0"]);
    assert_eq!(HelmCli::new(program, &prod).history().await.len(), 2);
    wait_until(async || dev.versions().await, |versions| *versions == ["1.1.0"; 3]).await;
    assert_no_password(&env).await;
}

#[tokio::test]
async fn helm_3_takes_a_chart_to_production_with_its_values_and_a_crashing_one_back() {
    assert_chart_goes_to_production_and_a_crashing_one_back(HELM_3).await;
}

#[tokio::test]
async fn helm_4_takes_a_chart_to_production_with_its_values_and_a_crashing_one_back() {
    assert_chart_goes_to_production_and_a_crashing_one_back(HELM_4).await;
}

#[tokio::test]
async fn helm_4_upgrades_and_rolls_back_a_release_of_helm_3_from_a_repository_with_every_default() {
    let shop = Shop::new(HELM_3, "", json!({"stableFor": null, "faultyFor": null})).await;
    shop.charts.write("v1.1.0", &[]);
    let repository = shop.charts.serve(&["v1.1.0"]).await;
    shop.patch_driver(json!({"repo": repository.url, "chart": "cart", "program": null}));
    assert_contains_all(shop.run_once(0).await, &["Upgraded"]);

    // A rollback needs no chart.
    drop(repository);
    shop.env.patch_rollout(json!({"stableFor": "100ms"}));
    shop.env.run_ok("rollback cart --cluster one").await;
    assert_contains_all(shop.run_once(1).await, &["RolledBack"]);
    assert_eq!(shop.helm().history().await[1..], ["superseded cart-v1.1.0", "deployed cart-1.0.0"]);
}

#[tokio::test]
async fn a_rollback_passes_over_a_failed_revision_and_replaces_a_stateful_sets_broken_pod() {
    let shop = Shop::new(HELM_4, "kind=StatefulSet", json!({"rollback": "auto"})).await;
    let refused = "{apiVersion: v1, kind: ConfigMap, metadata: {name: Not_A_Name}}";
    shop.charts.write("1.0.0", &[("templates/refused.yaml", refused)]);
    assert!(!shop.helm().try_run(&["upgrade", "cart", &shop.charts.path("1.0.0")]).await.0);
    shop.crash("1.1.0");
    assert_contains_all(shop.run_once(1).await, &["RolledBack PodFaulty", "StatefulSet"]);
    assert_contains_all(shop.env.read("helm.log"), &["rollback cart 1 "]);
    assert_eq!(shop.member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_rollback_keeps_the_values_that_someone_has_added_since_the_upgrade() {
    let shop = Shop::new(HELM_3, "", json!({})).await;
    shop.run_once(0).await;
    shop.helm().run(&["upgrade", "cart", &shop.charts.path("1.1.0"), "--reuse-values", "--set", "team=shop"]).await;
    shop.env.run_ok("rollback cart --cluster one").await;
    assert_contains_all(shop.run_once(1).await, &["RolledBack"]);
    assert_eq!(shop.helm().history().await[3], "deployed cart-1.0.0");
    assert_eq!(shop.helm().values().await, json!({"password": PASSWORD, "team": "shop"}));
}

#[tokio::test]
async fn a_refused_object_fails_the_upgrade_without_showing_a_value_and_a_corrected_chart_can_be_retried() {
    let shop = Shop::new(HELM_3, "", json!({})).await;
    let refused = "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Values.password }}_}}";
    shop.charts.write("1.1.0", &[("templates/extra.yaml", refused)]);
    assert_contains_all(shop.run_once(1).await, &["Failed CommandFailed", "revision 2", "\"[hidden]_\" is invalid"]);
    assert_no_password(&shop.env).await;

    shop.charts.write("1.1.0", &[("templates/extra.yaml", "")]);
    shop.env.run_ok("retry cart --cluster one").await;
    assert_contains_all(shop.run_once(0).await, &["Upgraded"]);
    assert_eq!(shop.env.attempts().await, ["1.0.0 1.1.0 failed", "1.0.0 1.1.0 succeeded"]);
}

#[tokio::test]
async fn a_failed_chart_hook_fails_the_upgrade_and_a_fix_goes_on_from_there() {
    let shop = Shop::new(HELM_4, "", json!({})).await;
    shop.charts.write("1.1.0", &[POST_UPGRADE_HOOK]);
    shop.charts.write("1.1.1", &[]);
    shop.crash("hook");
    assert_contains_all(shop.run_once(1).await, &["Failed CommandFailed", "post-upgrade"]);
    shop.env.patch_rollout(json!({"version": "1.1.1"}));
    assert_contains_all(shop.run_once(0).await, &["Upgraded"]);
    assert_eq!(shop.helm().history().await, ["superseded cart-1.0.0", "failed cart-1.1.0", "deployed cart-1.1.1"]);
}

#[tokio::test]
async fn a_deployed_revision_is_no_success_while_its_old_pods_stay() {
    let shop = Shop::new(HELM_4, "kind=StatefulSet,strategy=OnDelete", json!({"progressDeadline": "2s"})).await;
    assert_contains_all(shop.env.run_ok("plan").await, &["StatefulSet cart has OnDelete"]);
    assert_contains_all(shop.run_once(1).await, &["Failed ProgressDeadlineExceeded", "delete its old pods"]);
}

#[tokio::test]
async fn undoing_the_rollout_outside_helm_is_no_success() {
    let shop = Shop::new(HELM_3, "", json!({})).await;
    shop.member.hang_pods_on("1.1.0");
    let daemon = shop.env.start_daemon(&[]).await;
    shop.member.wait_for_pod_on("1.1.0").await;
    shop.member.kubectl(&["rollout", "undo", "deployment/cart"], "").await;
    let failed = daemon.wait_for_upgrade("one", "Failed Reverted").await;
    assert_contains_all(&failed["message"], &["runs shop/cart:1.0.0, and the chart has shop/cart:1.1.0"]);
}

#[tokio::test]
async fn a_release_that_goes_bad_in_its_soak_is_rolled_back() {
    let waves = json!([{"name": "canary", "soak": "1h"}]);
    let shop = Shop::new(HELM_3, "", json!({"waves": waves, "rollback": "auto", "failAfter": "1s"})).await;
    let daemon = shop.env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    shop.member.inject(|faults| faults.crashing_after_ms = [("1.1.0".into(), 0)].into());
    daemon.wait_for_upgrade("one", "RolledBack SoakFailed").await;
    assert_eq!(shop.helm().history().await[2], "deployed cart-1.0.0");
}

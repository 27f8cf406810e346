//! Drivers `deployment` and `daemonSet`, on the real controllers.

use serde_json::json;

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::Backend,
        targets::{
            Fixture,
            rolling::{DaemonSet, Deployment, workload},
        },
        test_env::{TestEnv, phase_and_reason, upgrade},
    },
};

const CART: &str = "apis/apps/v1/deployments/cart";

#[tokio::test]
async fn a_paused_deployment_an_unknown_container_or_an_on_delete_daemon_set_blocks_the_start() {
    let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    member.patch(CART, json!({"spec": {"paused": true}})).await;
    assert_contains_all(env.plan_blockers().await, &["Invalid", "is paused; run `kubectl rollout resume`"]);
    env.patch_rollout(json!({"driver": {"deployment": {"container": "kart"}}}));
    assert_contains_all(env.plan_blockers().await, &["Invalid", "set `container` to one of: cart"]);
    let (member, _proxy, env) = prepare::<DaemonSet>(Backend::RealB, "1.0.0", json!({})).await;
    member
        .patch(
            "apis/apps/v1/daemonsets/cart",
            json!({"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}}),
        )
        .await;
    assert_contains_all(env.plan_blockers().await, &["Invalid", "OnDelete"]);
}

#[tokio::test]
async fn a_reverted_image_fails_the_upgrade_and_names_the_field_manager() {
    let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({"rollback": "auto"})).await;
    member.hang_pods_on("1.1.0");
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    let template = workload("cart", "1.0.0", None)["spec"]["template"].take();
    member.patch(&format!("{CART}?fieldManager=gitops"), json!({"spec": {"template": template}})).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Failed Reverted").await["message"], &["gitops"]);
}

#[tokio::test]
async fn a_failed_version_is_remembered_without_the_store_and_reverting_the_file_rolls_back() {
    let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    Deployment::make_faulty(&member);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed PodFaulty");
    let empty_store_env = TestEnv::new(&[&member], json!({}));
    empty_store_env.write("fleet.yaml", env.read("fleet.yaml"));
    assert_eq!(phase_and_reason(&upgrade(&empty_store_env.run_once(1).await, "one")), "Failed FailedBefore");
    empty_store_env.patch_rollout(json!({"version": "1.0.0"}));
    empty_store_env.run_once(0).await;
    assert_eq!(empty_store_env.attempts().await, ["1.1.0 1.0.0 rolled_back"]);
}

#[tokio::test]
async fn the_deployments_own_deadline_fails_the_upgrade_and_pods_of_another_workload_do_not() {
    let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    let mut canary = workload("cart", "bad", None);
    json_patch::merge(
        &mut canary,
        &json!({"metadata": {"name": "cart-canary"}, "spec": {"template": {"metadata": {"labels": {"track": "canary"}}}}}),
    );
    member.inject(|faults| faults.crashing.extend(["bad".into()]));
    member.create("apis/apps/v1/deployments", canary).await;
    member.wait_for_pod_on("bad").await;
    member.hang_pods_on("1.1.0");
    member.patch(CART, json!({"spec": {"progressDeadlineSeconds": 2}})).await;
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed ProgressDeadlineExceeded");
    assert_contains_all(&failed["message"], &["its controller says"]);
}

#[tokio::test]
async fn preflight_warns_about_a_tool_that_manages_the_workload_without_blocking() {
    let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    let owner = |api_version, kind| json!([{"apiVersion": api_version, "kind": kind, "name": "db", "uid": "1", "controller": true}]);
    for (metadata, expected) in [
        (
            json!({"labels": {"helm.toolkit.fluxcd.io/name": "cart"}}),
            ["Flux", "verify: {helmRelease: {namespace: NAMESPACE, name: cart}}"],
        ),
        (
            json!({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}),
            ["Argo CD", "verify: {argoCd: {namespace: argocd, name: x}}"],
        ),
        (json!({"ownerReferences": owner("apps.kubeblocks.io/v1alpha1", "Cluster")}), ["Cluster db", "`kubeblocks`"]),
        (
            json!({"ownerReferences": owner("bookkeeper.pravega.io/v1alpha1", "BookkeeperCluster")}),
            ["its owner", "`bookkeeper`"],
        ),
    ] {
        member.patch(CART, json!({"metadata": metadata})).await;
        assert_contains_all(env.run(&["plan"]).await.stdout, &expected);
    }
    assert_contains_all(&upgrade(&env.run_once(0).await, "one")["warnings"], &["`bookkeeper`"]);
}

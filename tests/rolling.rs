//! Drivers `deployment` and `daemonSet`, on the real controllers.

use serde_json::json;

use crate::{
    conformance::{
        Fixture,
        rolling::{DaemonSet, Deployment, workload},
        scenarios::prepare,
    },
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, upgrade},
        member::Backend,
    },
};

const CART: &str = "apis/apps/v1/deployments/cart";

#[tokio::test]
async fn what_its_controller_would_not_roll_or_cannot_prove_does_not_start() {
    let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    member.patch(CART, json!({"spec": {"paused": true}})).await;
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "it is paused"]);
    lab.patch_rollout(json!({"driver": {"deployment": {"container": "kart"}}}));
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "set `container` to one of: cart"]);
    let (member, _tap, lab) = prepare::<DaemonSet>(Backend::RealB, "1.0.0", json!({})).await;
    member
        .patch(
            "apis/apps/v1/daemonsets/cart",
            json!({"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}}),
        )
        .await;
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "OnDelete"]);
}

#[tokio::test]
async fn an_image_that_someone_puts_back_names_them_and_is_left_alone() {
    let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({"rollback": "auto"})).await;
    member.hang_pods_on("1.1.0");
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    let template = workload("cart", "1.0.0", None)["spec"]["template"].take();
    member.patch(&format!("{CART}?fieldManager=gitops"), json!({"spec": {"template": template}})).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Failed Reverted").await["message"], &["gitops"]);
}

#[tokio::test]
async fn a_failed_version_outlives_the_store_and_a_git_revert_mends_it() {
    let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    Deployment::make_faulty(&member);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed PodFaulty");
    let amnesiac = TestEnv::new(&[&member], json!({}));
    amnesiac.write("fleet.yaml", lab.read("fleet.yaml"));
    assert_eq!(phase_and_reason(&upgrade(&amnesiac.run_once(1).await, "one")), "Failed FailedBefore");
    amnesiac.patch_rollout(json!({"version": "1.0.0"}));
    amnesiac.run_once(0).await;
    assert_eq!(amnesiac.attempts().await, ["1.1.0 1.0.0 rolled_back"]);
}

#[tokio::test]
async fn the_controllers_own_deadline_fails_it_and_another_workloads_pods_do_not() {
    let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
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
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed ProgressDeadlineExceeded");
    assert_contains_all(&failed["message"], &["its controller says"]);
}

#[tokio::test]
async fn preflight_warns_of_whoever_manages_the_object_and_holds_nothing() {
    let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    let owner = |api_version, kind| json!([{"apiVersion": api_version, "kind": kind, "name": "db", "uid": "1", "controller": true}]);
    for (metadata, said) in [
        (json!({"labels": {"helm.toolkit.fluxcd.io/name": "cart"}}), ["Flux", "`resource` on its HelmRelease"]),
        (json!({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}), ["Argo CD", "`resource` on its Application"]),
        (json!({"ownerReferences": owner("apps.kubeblocks.io/v1alpha1", "Cluster")}), ["Cluster db", "`kubeblocks`"]),
        (
            json!({"ownerReferences": owner("bookkeeper.pravega.io/v1alpha1", "BookkeeperCluster")}),
            ["its owner", "`bookkeeper`"],
        ),
    ] {
        member.patch(CART, json!({"metadata": metadata})).await;
        assert_contains_all(lab.run(&["plan"]).await.stdout, &said);
    }
    assert_contains_all(&upgrade(&lab.run_once(0).await, "one")["warnings"], &["`bookkeeper`"]);
}

//! What is found before Kubernetes is upgraded.

use fleetup::sim::{kinds, standins::nodes, workload};
use serde_json::json;

use crate::{
    conformance::{
        Fixture,
        kubernetes::{Cloud, K3s},
        scenarios::prepare,
    },
    support::{
        assert_mentions,
        lab::{Lab, rollout},
        member::{Backend, Member},
        until,
    },
};

#[tokio::test]
async fn each_finding_has_its_evidence_and_a_waiver_lifts_only_its_own() {
    let (member, tap, lab) = prepare::<Cloud>(Backend::Own, Cloud::FROM, json!({})).await;
    let all = member.remote(kinds::NODE);
    // That is within the skew of today's version, and not of the target's.
    nodes::set_version(&all, "agent-1", "v1.30.9").await.unwrap();
    all.patch("agent-1", json!({"spec": {"unschedulable": true}})).await.unwrap();
    let conditions = json!([{"type": "Ready", "status": "True"}, {"type": "DiskPressure", "status": "True"}]);
    all.patch_status("agent-2", json!({"conditions": conditions})).await.unwrap();
    all.patch_status("server-1", json!({"conditions": [{"type": "Ready", "status": "Unknown"}]})).await.unwrap();
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 2)).await;
    member.create("apis/policy/v1/poddisruptionbudgets", workload::budget("cart", 0)).await;

    let verdict = until(async || lab.verdict().await, |verdict| verdict.contains("DisruptionBudget:")).await;
    assert_mentions(
        verdict,
        &[
            "Invalid: kubeletSkew: agent-1 runs v1.30.9, more than 3 minors behind 1.34",
            "Unhealthy: nodeHealth: agent-1 is cordoned, agent-2 has DiskPressure, server-1 is not Ready",
            &format!("disruptionBudgets: {}/cart allows no eviction", member.namespace),
        ],
    );
    lab.amend(json!({"waive": [
        {"finding": "kubeletSkew", "selector": "name=another", "version": Cloud::TO, "reason": "not here"},
        {"finding": "nodeHealth", "only": ["agent-1", "server-1"], "reason": "being replaced"},
        {"finding": "disruptionBudgets", "version": Cloud::TO, "reason": "the provider forces drains"},
    ]}));
    let verdict = lab.verdict().await;
    assert_mentions(&verdict, &["kubeletSkew", "nodeHealth: agent-2 has DiskPressure\n"]);
    assert_eq!((verdict.lines().count(), tap.writes()), (2, vec![]));
    assert_mentions(lab.run(&["plan"]).await.stdout, &["disruptionBudgets is waived (the provider forces drains)"]);
}

#[tokio::test]
async fn a_refused_read_of_the_metric_is_unknown_for_a_minor_and_not_needed_for_a_patch() {
    let member = Member::empty(Backend::Own, "one").await;
    K3s::install(&member, K3s::FROM).await;
    let mut rollout = rollout(K3s::TO, json!({}));
    rollout["driver"] = K3s::driver();
    let lab = Lab::new(&[&member], rollout);
    lab.use_least_permissions(&member).await;
    let role = format!("{0}.{0}", member.namespace);
    member
        .kubectl(&["patch", "clusterrole", &role, "--type=json", "-p", r#"[{"op": "remove", "path": "/rules/0"}]"#], "")
        .await;
    let verdict = until(async || lab.verdict().await, |verdict| verdict.contains("removedApis")).await;
    assert_mentions(verdict, &["CheckUnknown: removedApis", "/metrics", "403"]);
    lab.amend(json!({"version": "v1.33.5+k3s1"}));
    assert_eq!(lab.verdict().await, "");
}

#[tokio::test]
async fn openshift_has_the_same_preflight() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let openshift = member.install_openshift("4.18.30").await;
    nodes::set_version(&openshift.nodes, "node-1", "v1.31.0").await.unwrap();
    let driver = json!({"statefulSet": null, "openshift": {"channel": "stable-4.19"}});
    let lab = Lab::new(&[&member], rollout("4.19.5", json!({"driver": driver})));
    assert_mentions(lab.verdict().await, &["kubeletSkew: node-1", "behind 1.35"]);
}

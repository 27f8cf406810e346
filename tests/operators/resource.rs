use fleetup::sim::{
    kinds::{self, Kind},
    remote::Remote,
};
use serde_json::{Value, json};

use crate::{
    conformance::{
        Fixture,
        operators::{HelmRelease, recipe},
        scenarios::prepare,
    },
    support::{
        assert_mentions, crds,
        lab::{Lab, rollout},
        lab::{standing, upgrade},
        member::Backend,
        member::Member,
        until,
    },
};

/// An object `cart` with no operator, and a rollout to `version` by a shipped recipe.
async fn by_recipe(file: &str, kind: &'static Kind, object: Value, version: &str) -> (Member, Remote, Lab) {
    let member = Member::empty(Backend::Operators, "one").await;
    member.remote(kind).create("cart", object).await.unwrap();
    let mut rollout = rollout(version, json!({}));
    rollout["driver"] = recipe(file);
    let (remote, lab) = (member.remote(kind), Lab::new(&[&member], rollout));
    (member, remote, lab)
}

#[tokio::test]
async fn the_recipe_for_argo_cd_waits_for_the_comparison_the_sync_and_health() {
    let status = |compared, sync, health| {
        let sync =
            json!({"status": sync, "revision": compared, "comparedTo": {"source": {"targetRevision": compared}}});
        json!({"sync": sync, "health": {"status": health}, "history": [{"revision": "2.3.0"}]})
    };
    let object =
        json!({"spec": {"source": {"targetRevision": "2.3.0"}}, "status": status("2.3.0", "Synced", "Healthy")});
    let (_member, remote, lab) = by_recipe("argo-cd", crds::APPLICATION, object, "2.4.0").await;
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Upgrading StaleStatus").await;
    let mut failed = status("2.4.0", "OutOfSync", "Healthy");
    failed["operationState"] = json!({"phase": "Failed", "operation": {"sync": {"revision": "2.4.0"}}});
    remote.patch_status("cart", failed).await.unwrap();
    daemon.sees("one", "Failed OperatorFailed").await;
    daemon.kill().await;
    let mut synced = status("2.4.0", "Synced", "Healthy");
    synced["operationState"] = json!({"phase": "Succeeded"});
    remote.patch_status("cart", synced).await.unwrap();
    lab.steer("retry cart --cluster one").await;
    assert_eq!(standing(&upgrade(&lab.once(0).await, "one")), "Upgraded");
}

#[tokio::test]
async fn the_recipe_for_cloudnative_pg_believes_only_the_pods() {
    let image = |tag| format!("ghcr.io/cloudnative-pg/postgresql:{tag}");
    let status = json!({"phase": "Cluster in healthy state", "readyInstances": 1, "image": image("17.5")});
    let object = json!({"spec": {"imageName": image("17.5"), "instances": 1}, "status": status});
    let (member, remote, lab) = by_recipe("cloudnative-pg", crds::POSTGRES, object, "17.6").await;
    let pod = |tag| json!({"metadata": {"labels": {"cnpg.io/cluster": "cart"}}, "spec": {"containers": [{"name": "postgres", "image": image(tag)}]}});
    member.remote(kinds::POD).create("cart-1", pod("17.5")).await.unwrap();
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Upgrading StaleStatus").await;
    remote.patch_status("cart", json!({"image": image("17.6")})).await.unwrap();
    until(
        async || upgrade(&daemon.status().await, "one"),
        |it| it["message"].to_string().contains("runs 17.5, and is not done"),
    )
    .await;
    member.remote(kinds::POD).patch("cart-1", pod("17.6")).await.unwrap();
    assert_eq!(daemon.sees("one", "Upgraded").await["from"], "17.5");
}

#[tokio::test]
async fn the_recipe_for_strimzi_takes_no_failure_from_a_stale_status() {
    let status = |generation, version, kind| json!({"observedGeneration": generation, "kafkaVersion": version, "conditions": [{"type": kind, "status": "True", "reason": "KafkaUpgradeException"}]});
    let object = json!({"spec": {"kafka": {"version": "4.0.0"}}, "status": status(1, "4.0.0", "NotReady")});
    let (_member, remote, lab) = by_recipe("strimzi", crds::KAFKA, object, "4.1.0").await;
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Pending Unhealthy").await;
    lab.steer("retry cart --cluster one --allow-unhealthy").await;
    daemon.sees("one", "Upgrading StaleStatus").await;
    remote.patch_status("cart", status(2, "4.1.0", "Ready")).await.unwrap();
    daemon.sees("one", "Upgraded").await;
}

#[tokio::test]
async fn check_compiles_the_expressions_and_preflight_lists_what_is_there() {
    let (_member, _tap, lab) = prepare::<HelmRelease>(Backend::Operators, HelmRelease::FROM, json!({})).await;
    let good = lab.read("fleet.yaml");
    for (key, value, in_file, said) in [
        ("done", "self.status.(", true, "not CEL"),
        ("ready", "status.ready", true, "no variable status"),
        ("done", "to.startWith('1')", true, "no function startWith"),
        ("failed", "self.status.phaze == 'x'", false, "`failed` cannot be evaluated"),
        ("field", "status.version", true, "field of the spec"),
        ("value", "latest", true, "{{ to }}"),
        ("field", "spec.chart.spec.verison", false, "there is no verison, but: chart, version"),
        ("kind", "Helmrelease", false, "That version has: HelmRelease"),
        ("running", "self.status.nothing", false, "CheckUnknown"),
        ("ready", "self.kind", false, "neither true nor false"),
    ] {
        lab.write("fleet.yaml", &good);
        lab.amend(json!({"driver": {"resource": {key: value}}}));
        let checked = lab.run(&["check"]).await;
        assert_eq!(checked.code, if in_file { 2 } else { 0 }, "{value}: {}", checked.stderr);
        assert_mentions(if in_file { checked.stderr } else { lab.verdict().await }, &[said]);
    }
}

#[tokio::test]
async fn a_field_that_someone_puts_back_is_not_fought_over_and_a_person_can_roll_back() {
    let (member, _tap, lab) = prepare::<HelmRelease>(Backend::Operators, HelmRelease::FROM, json!({})).await;
    lab.once(0).await;
    lab.steer("rollback cart --cluster one").await;
    lab.once(1).await;
    assert_eq!(HelmRelease::running(&member).await.as_deref(), Some(HelmRelease::FROM));
    member.hang(HelmRelease::TO);
    lab.steer("retry cart --cluster one").await;
    let daemon = lab.start(&[]).await;
    until(async || HelmRelease::running(&member).await, Option::is_none).await;
    member
        .remote(kinds::HELM_RELEASE)
        .patch("cart", json!({"spec": {"chart": {"spec": {"version": HelmRelease::FROM}}}}))
        .await
        .unwrap();
    daemon.sees("one", "Failed Reverted").await;
}

#[tokio::test]
async fn an_old_condition_is_no_success_and_a_current_one_keeps_the_deadline_running() {
    let (member, _tap, lab) =
        prepare::<HelmRelease>(Backend::Operators, HelmRelease::FROM, json!({"progressDeadline": "3s"})).await;
    member.stall(true);
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Upgrading StaleStatus").await;
    let condition = |kind, generation| json!({"type": kind, "status": "True", "observedGeneration": generation});
    let history = json!([{"chartVersion": HelmRelease::TO, "status": "deployed"}]);
    let status = json!({"observedGeneration": null, "history": history, "conditions": [condition("Ready", 1), condition("Other", 2)]});
    member.remote(kinds::HELM_RELEASE).patch_status("cart", status).await.unwrap();
    until(async || upgrade(&daemon.status().await, "one"), |it| it["message"].to_string().contains("is not done"))
        .await;
    member.remote(kinds::HELM_RELEASE).patch_status("cart", json!({"observedGeneration": 1})).await.unwrap();
    daemon.sees("one", "Failed ProgressDeadlineExceeded").await;
}

//! The driver `resource`, which upgrades any custom resource with the help of CEL expressions.

use fleetup::sim::kinds;
use serde_json::json;

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::Backend,
        targets::{Fixture, operator::HelmRelease},
        test_env::upgrade,
        wait_until,
    },
};

#[tokio::test]
async fn check_compiles_the_expressions_and_preflight_lists_the_existing_fields_and_kinds() {
    let (_member, _proxy, env) = prepare::<HelmRelease>(Backend::Operators, HelmRelease::FROM, json!({})).await;
    let good = env.read("fleet.yaml");
    for (key, value, in_file, expected) in [
        ("done", "self.status.(", true, "not CEL"),
        ("ready", "status.ready", true, "no variable status"),
        ("done", "to.startWith('1')", true, "no function startWith"),
        ("failed", "self.status.phaze == 'x'", false, "`failed` cannot be evaluated"),
        ("field", "status.version", true, "field of the spec"),
        ("value", "latest", true, "{{ to }}"),
        ("field", "spec.chart.spec.verison", false, "there is no verison; the keys at that level are: chart, version"),
        ("kind", "Helmrelease", false, "That API version has: HelmRelease"),
        ("running", "self.status.nothing", false, "CheckUnknown"),
        ("ready", "self.kind", false, "neither true nor false"),
    ] {
        env.write("fleet.yaml", &good);
        env.patch_rollout(json!({"driver": {"resource": {key: value}}}));
        let checked = env.run(&["check"]).await;
        assert_eq!(checked.code, if in_file { 2 } else { 0 }, "{value}: {}", checked.stderr);
        assert_contains_all(if in_file { checked.stderr } else { env.plan_blockers().await }, &[expected]);
    }
}

#[tokio::test]
async fn a_field_that_someone_reverts_is_not_written_again_and_a_person_can_roll_back() {
    let (member, _proxy, env) = prepare::<HelmRelease>(Backend::Operators, HelmRelease::FROM, json!({})).await;
    env.run_once(0).await;
    env.run_ok("rollback cart --cluster one").await;
    env.run_once(1).await;
    assert_eq!(HelmRelease::running(&member).await.as_deref(), Some(HelmRelease::FROM));
    member.hang_pods_on(HelmRelease::TO);
    env.run_ok("retry cart --cluster one").await;
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || HelmRelease::running(&member).await, Option::is_none).await;
    member
        .remote(kinds::HELM_RELEASE)
        .patch("cart", json!({"spec": {"chart": {"spec": {"version": HelmRelease::FROM}}}}))
        .await
        .unwrap();
    daemon.wait_for_upgrade("one", "Failed Reverted").await;
}

#[tokio::test]
async fn a_stale_condition_is_not_a_success_and_a_current_condition_keeps_the_deadline_running() {
    let (member, _proxy, env) =
        prepare::<HelmRelease>(Backend::Operators, HelmRelease::FROM, json!({"progressDeadline": "3s"})).await;
    member.set_stalled(true);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    let condition = |kind, generation| json!({"type": kind, "status": "True", "observedGeneration": generation});
    let history = json!([{"chartVersion": HelmRelease::TO, "status": "deployed"}]);
    let status = json!({"observedGeneration": null, "history": history, "conditions": [condition("Ready", 1), condition("Other", 2)]});
    member.remote(kinds::HELM_RELEASE).patch_status("cart", status).await.unwrap();
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |upgrade| upgrade["message"].to_string().contains("is not done"),
    )
    .await;
    member.remote(kinds::HELM_RELEASE).patch_status("cart", json!({"observedGeneration": 1})).await.unwrap();
    daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
}

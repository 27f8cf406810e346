use fleetup::sim::kinds;
use serde_json::json;

use crate::{
    conformance::{Fixture, operators::Bookies, scenarios::prepare},
    support::{
        assert_contains_all,
        lab::{phase_and_reason, upgrade},
        member::Backend,
        wait_until,
    },
};

#[tokio::test]
async fn only_the_version_is_written_and_unready_pods_hold_the_start() {
    let (member, tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({})).await;
    member.inject(|faults| faults.broken_pods.extend(["cart-0".into()]));
    wait_until(async || Bookies::running(&member).await, Option::is_none).await;
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Unhealthy").await;
    assert_eq!(tap.writes(), [""; 0]);
    member.inject(|faults| faults.broken_pods.clear());
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(lab.events("Write").await, ["set spec.version to 0.14.0"]);
}

#[tokio::test]
async fn a_change_that_the_operator_has_not_begun_is_put_back_when_giving_up() {
    let (member, _tap, lab) =
        prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({"progressDeadline": "2s"})).await;
    let clusters = member.remote(kinds::BOOKKEEPER);
    member.set_stalled(true);
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    crate::openshift::set_condition(&clusters, "cart", "PodsReady", false).await;
    daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
    assert_eq!(clusters.get("cart").await.unwrap()["spec"]["version"], Bookies::FROM);
}

#[tokio::test]
async fn a_person_can_go_back_from_a_failed_upgrade_and_not_from_a_finished_one() {
    let (member, _tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({})).await;
    Bookies::make_faulty(&member);
    assert_contains_all(&upgrade(&lab.run_once(1).await, "one")["message"], &["UpgradeFailed", "CrashLoopBackOff"]);
    lab.run_ok("rollback cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "RolledBack Recalled");
    assert_eq!(Bookies::running(&member).await.as_deref(), Some(Bookies::FROM));
    member.inject(|faults| faults.crashing.clear());
    lab.run_ok("retry cart --cluster one").await;
    lab.run_once(0).await;
    lab.patch_rollout(json!({"version": Bookies::FROM}));
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "goes back only from a failed upgrade"]);
}

#[tokio::test]
async fn an_unchanged_current_version_does_not_prove_a_rollback() {
    let (member, _tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({"rollback": "auto"})).await;
    member.inject(|faults| faults.crashing = [Bookies::FROM.into(), Bookies::TO.into()].into());
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "RollbackFailed OperatorFailed");
}

#[tokio::test]
async fn a_missing_object_or_crd_is_invalid() {
    let (_member, _tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({})).await;
    lab.patch_rollout(json!({"driver": {"bookkeeper": {"name": "kart"}}}));
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "/kart; the namespace has: cart"]);
    let plain = crate::support::member::Member::empty(Backend::RealA, "one").await;
    let lab = crate::support::lab::TestEnv::new(&[&plain], json!({"name": "cart", "version": "1.0.0"}));
    for driver in
        [Bookies::driver(), json!({"kubeblocks": {"namespace": "a", "name": "b"}}), json!({"embeddedCluster": {}})]
    {
        lab.edit_fleet(|fleet| fleet["rollouts"][0]["driver"] = driver);
        assert_contains_all(lab.plan_blockers().await, &["Invalid", "the cluster has no kind"]);
    }
}

use fleetup::sim::kinds;
use serde_json::json;

use crate::{
    conformance::{Fixture, operators::Bookies, scenarios::prepare},
    support::{
        assert_mentions,
        lab::{standing, upgrade},
        member::Backend,
        until,
    },
};

#[tokio::test]
async fn only_the_version_is_written_and_unready_pods_hold_the_start() {
    let (member, tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({})).await;
    member.inject(|faults| faults.broken_pods.extend(["cart-0".into()]));
    until(async || Bookies::running(&member).await, Option::is_none).await;
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Pending Unhealthy").await;
    assert_eq!(tap.writes(), [""; 0]);
    member.inject(|faults| faults.broken_pods.clear());
    daemon.sees("one", "Upgraded").await;
    assert_eq!(lab.events("Write").await, ["set spec.version to 0.14.0"]);
}

#[tokio::test]
async fn a_change_that_the_operator_has_not_begun_is_put_back_when_giving_up() {
    let (member, _tap, lab) =
        prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({"progressDeadline": "2s"})).await;
    let clusters = member.remote(kinds::BOOKKEEPER);
    member.stall(true);
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Upgrading StaleStatus").await;
    crate::openshift::set_condition(&clusters, "cart", "PodsReady", false).await;
    daemon.sees("one", "Failed ProgressDeadlineExceeded").await;
    assert_eq!(clusters.get("cart").await.unwrap()["spec"]["version"], Bookies::FROM);
}

#[tokio::test]
async fn a_person_can_go_back_from_a_failed_upgrade_and_not_from_a_finished_one() {
    let (member, _tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({})).await;
    Bookies::make_faulty(&member);
    assert_mentions(&upgrade(&lab.once(1).await, "one")["message"], &["UpgradeFailed", "CrashLoopBackOff"]);
    lab.steer("rollback cart --cluster one").await;
    assert_eq!(standing(&upgrade(&lab.once(1).await, "one")), "RolledBack Recalled");
    assert_eq!(Bookies::running(&member).await.as_deref(), Some(Bookies::FROM));
    member.inject(|faults| faults.crashing.clear());
    lab.steer("retry cart --cluster one").await;
    lab.once(0).await;
    lab.amend(json!({"version": Bookies::FROM}));
    assert_mentions(lab.verdict().await, &["Invalid", "goes back only from a failed upgrade"]);
}

#[tokio::test]
async fn an_unchanged_current_version_does_not_prove_a_rollback() {
    let (member, _tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({"rollback": "auto"})).await;
    member.inject(|faults| faults.crashing = [Bookies::FROM.into(), Bookies::TO.into()].into());
    assert_eq!(standing(&upgrade(&lab.once(1).await, "one")), "RollbackFailed OperatorFailed");
}

#[tokio::test]
async fn a_missing_object_or_crd_is_invalid() {
    let (_member, _tap, lab) = prepare::<Bookies>(Backend::Operators, Bookies::FROM, json!({})).await;
    lab.amend(json!({"driver": {"bookkeeper": {"name": "kart"}}}));
    assert_mentions(lab.verdict().await, &["Invalid", "/kart; the namespace has: cart"]);
    let plain = crate::support::member::Member::empty(Backend::A, "one").await;
    let lab = crate::support::lab::Lab::new(&[&plain], json!({"name": "cart", "version": "1.0.0"}));
    for driver in
        [Bookies::driver(), json!({"kubeblocks": {"namespace": "a", "name": "b"}}), json!({"embeddedCluster": {}})]
    {
        lab.edit(|fleet| fleet["rollouts"][0]["driver"] = driver);
        assert_mentions(lab.verdict().await, &["Invalid", "the cluster has no kind"]);
    }
}

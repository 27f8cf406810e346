//! The driver `bookkeeper`.

use fleetup::sim::kinds;
use serde_json::json;

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::Backend,
        targets::{Fixture, operator::BookkeeperFixture},
        test_env::{phase_and_reason, upgrade},
        wait_until,
    },
};

#[tokio::test]
async fn only_the_version_is_written_and_unready_pods_block_the_start() {
    let (member, proxy, env) =
        prepare::<BookkeeperFixture>(Backend::Operators, BookkeeperFixture::FROM, json!({})).await;
    member.inject(|faults| faults.broken_pods.extend(["cart-0".into()]));
    wait_until(async || BookkeeperFixture::running(&member).await, Option::is_none).await;
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Unhealthy").await;
    assert_eq!(proxy.writes(), [""; 0]);
    member.inject(|faults| faults.broken_pods.clear());
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(env.events("Write").await, ["set spec.version to 0.14.0"]);
}

#[tokio::test]
async fn a_change_that_the_operator_has_not_begun_is_reverted_at_the_deadline() {
    let (member, _proxy, env) =
        prepare::<BookkeeperFixture>(Backend::Operators, BookkeeperFixture::FROM, json!({"progressDeadline": "2s"}))
            .await;
    let clusters = member.remote(kinds::BOOKKEEPER);
    member.set_stalled(true);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    crate::drivers::cluster::openshift::set_condition(&clusters, "cart", "PodsReady", false).await;
    daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
    assert_eq!(clusters.get("cart").await.unwrap()["spec"]["version"], BookkeeperFixture::FROM);
}

#[tokio::test]
async fn a_failed_upgrade_can_be_rolled_back_but_a_finished_upgrade_cannot() {
    let (member, _proxy, env) =
        prepare::<BookkeeperFixture>(Backend::Operators, BookkeeperFixture::FROM, json!({})).await;
    BookkeeperFixture::make_faulty(&member);
    assert_contains_all(&upgrade(&env.run_once(1).await, "one")["message"], &["UpgradeFailed", "CrashLoopBackOff"]);
    env.run_ok("rollback cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RolledBack Recalled");
    assert_eq!(BookkeeperFixture::running(&member).await.as_deref(), Some(BookkeeperFixture::FROM));
    member.inject(|faults| faults.crashing.clear());
    env.run_ok("retry cart --cluster one").await;
    env.run_once(0).await;
    env.patch_rollout(json!({"version": BookkeeperFixture::FROM}));
    assert_contains_all(env.plan_blockers().await, &["Invalid", "goes back only from a failed upgrade"]);
}

#[tokio::test]
async fn an_unchanged_current_version_does_not_prove_a_rollback() {
    let (member, _proxy, env) =
        prepare::<BookkeeperFixture>(Backend::Operators, BookkeeperFixture::FROM, json!({"rollback": "auto"})).await;
    member.inject(|faults| faults.crashing = [BookkeeperFixture::FROM.into(), BookkeeperFixture::TO.into()].into());
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RollbackFailed OperatorFailed");
}

#[tokio::test]
async fn a_missing_object_or_crd_is_invalid() {
    let (_member, _proxy, env) =
        prepare::<BookkeeperFixture>(Backend::Operators, BookkeeperFixture::FROM, json!({})).await;
    env.patch_rollout(json!({"driver": {"bookkeeper": {"name": "kart"}}}));
    assert_contains_all(env.plan_blockers().await, &["Invalid", "/kart; the namespace has: cart"]);
    let plain = crate::support::member::Member::empty(Backend::RealA, "one").await;
    let env = crate::support::test_env::TestEnv::new(&[&plain], json!({"name": "cart", "version": "1.0.0"}));
    for driver in [
        BookkeeperFixture::driver(),
        json!({"kubeblocks": {"namespace": "a", "name": "b"}}),
        json!({"embeddedCluster": {}}),
    ] {
        env.edit_fleet(|fleet| fleet["rollouts"][0]["driver"] = driver);
        assert_contains_all(env.plan_blockers().await, &["Invalid", "the cluster has no kind"]);
    }
}

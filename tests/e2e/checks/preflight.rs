//! The conditions that block the start of an upgrade. A blocked upgrade must write nothing.

use fleetup::sim::workload;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::{
    api_proxy::Intercept,
    assert_contains_all,
    control_plane::GUEST_TOKEN,
    member::{Backend, Member, STATEFUL_SET_PATH},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

#[tokio::test]
async fn invalid_settings_are_reported_before_any_write() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("cart", 0)).await;
    let proxy = member.start_proxy().await;
    for (settings, expected, words) in [
        (json!({}), "Pending DisruptionBudget", ["maxUnavailable: 0", "never"]),
        (json!({"name": "kart"}), "Pending Invalid", ["no StatefulSet", "has: cart"]),
        (json!({"container": "web"}), "Pending Invalid", ["no container web", "one of: cart"]),
        (json!({"namespace": "{{ cluster.labels.team }}"}), "Pending Invalid", ["\"team\"", "add the label"]),
    ] {
        let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"driver": {"statefulSet": settings}})));
        let upgrade = upgrade(&env.run_once(1).await, "one");
        assert_eq!(phase_and_reason(&upgrade), expected);
        assert_contains_all(upgrade["message"].as_str().unwrap(), &words);
    }
    assert_eq!(proxy.writes(), [""; 0]);
}

#[tokio::test]
async fn a_downgrade_needs_allow_downgrade() {
    let member = Member::running(Backend::RealB, "one", "1.10.0").await;
    let env = TestEnv::new(&[&member], rollout("1.9.0", json!({})));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Skipped AheadOfTarget");
    member.assert_untouched().await;
    env.write_fleet(&[rollout("1.9.0", json!({"allowDowngrade": true}))]);
    env.run_once(0).await;
    assert_eq!(member.versions().await, ["1.9.0"; 3]);
}

#[tokio::test]
async fn an_unready_pod_blocks_the_start_until_it_is_ready() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.break_pod("cart-0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Pending Unhealthy").await["message"],
        &["cart-0", "CrashLoopBackOff"],
    );
    assert_eq!(daemon.metric("validation_failed", &[]).await, Some(1.0));
    member.assert_untouched().await;
    member.inject(|faults| faults.broken_pods.clear());
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.metric("validation_failed", &[]).await, Some(0.0));
}

#[tokio::test]
async fn missing_permissions_are_reported_and_the_documented_role_is_enough() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.user = json!({"token": GUEST_TOKEN});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let denied = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&denied), "Pending Forbidden");
    let patch = format!("patch, watch statefulsets.apps in namespace {}", member.namespace);
    assert_contains_all(&denied["message"], &[&patch, "create pods/eviction", "leases.coordination.k8s.io"]);

    let mut role: serde_json::Value = serde_saphyr::from_str(include_str!("../../../config/role.yaml")).unwrap();
    role["metadata"]["namespace"] = json!(member.namespace);
    member.create("apis/rbac.authorization.k8s.io/v1/roles", role).await;
    let binding = json!({
        "metadata": {"name": "fleetup"},
        "roleRef": {"kind": "Role", "name": "fleetup"},
        "subjects": [{"kind": "User", "name": "guest"}],
    });
    member.create("apis/rbac.authorization.k8s.io/v1/rolebindings", binding).await;
    env.start_daemon(&[]).await.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(member.events().await, ["UpgradeStarted", "UpgradeSucceeded"]);
}

#[tokio::test]
async fn nothing_starts_before_upgrade_at_or_after_start_within() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let late = rollout("1.1.0", json!({"upgradeAt": "2020-01-01T00:00:00Z", "startWithin": "1h"}));
    let early = TestEnv::new(&[&member], late);
    assert_eq!(phase_and_reason(&upgrade(&early.run_once(1).await, "one")), "Failed WindowBreached");
    early.patch_rollout(json!({"upgradeAt": "2999-01-01T00:00:00Z"}));
    let daemon = early.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending NotBefore").await;
    daemon.kill().await;
    member.assert_untouched().await;

    // With probes an hour apart, only the Scheduler's timer can start the upgrade on time.
    let at = Timestamp::now() + SignedDuration::from_secs(2);
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"upgradeAt": at})));
    let status = env.run_json(&["run", "--once", "--probe-interval", "1h"], 0).await;
    assert!(upgrade(&status, "one")["startedAt"].as_str().unwrap().parse::<Timestamp>().unwrap() >= at);
}

#[tokio::test]
async fn a_write_that_never_arrived_is_not_sent_again_after_a_pause() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let proxy = member.start_proxy().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let intercepted = proxy.intercept(("PATCH", "/statefulsets/"), Intercept::DropRequest);
    let daemon = env.start_daemon(&[]).await;
    intercepted.await;
    daemon.kill().await;

    env.write_fleet(&[rollout("1.1.0", json!({"paused": true}))]);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(3).await, "one")), "Pending Paused");
    member.assert_untouched().await;
    assert_eq!((env.attempts().await, member.leases().await), (vec![], vec![]));
}

#[tokio::test]
async fn a_version_that_another_store_has_failed_since_preflight_is_not_started() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let proxy = member.start_proxy().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let intercepted = proxy.intercept(("PATCH", "/statefulsets/"), Intercept::HoldRequest);
    let daemon = env.start_daemon(&[]).await;
    intercepted.await;
    // After another store has rolled an upgrade back, this annotation is the only sign of the failure.
    let failure = json!({"cart": {"version": "1.1.0", "from": "1.0.0", "store": "other", "rollout": "cart", "run": 1}});
    member
        .patch(STATEFUL_SET_PATH, json!({"metadata": {"annotations": {"fleetup.io/failed": failure.to_string()}}}))
        .await;
    proxy.release_request();

    let has_ended = |upgrade: &Value| ["Failed", "Upgraded"].iter().any(|phase| upgrade["phase"] == *phase);
    let ended = wait_until(async || upgrade(&daemon.status().await, "one"), has_ended).await;
    assert_eq!(phase_and_reason(&ended), "Failed FailedBefore");
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
    assert_eq!((env.attempts().await, member.leases().await), (vec![], vec![]));
}

#[tokio::test]
async fn a_broken_fleet_file_starts_nothing() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.break_pod("cart-0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    daemon.wait_for_upgrade("one", "Pending Unhealthy").await;
    env.write("fleet.yaml", "rolouts: []");
    member.inject(|faults| faults.broken_pods.clear());
    daemon.wait_for_upgrade("one", "Pending FleetFileStale").await;
    let status = wait_until(async || daemon.status().await, |status| status["fleetError"].is_string()).await;
    assert_contains_all(&status["fleetError"], &["did you mean `rollouts`?"]);
    assert_eq!(daemon.metric("last_reload_successful", &[]).await, Some(0.0));
    member.assert_untouched().await;

    env.write_fleet(&[rollout("1.1.0", json!({}))]);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert!(daemon.status().await["fleetError"].is_null());
}

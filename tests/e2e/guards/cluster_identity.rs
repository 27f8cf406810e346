//! Contexts that lead to a different cluster than before, and two entries that lead to one target.

use serde_json::json;

use crate::{
    conformance::scenarios::prepare,
    support::{
        control_plane::kubeconfig,
        member::{Backend, Member},
        targets::{Fixture, cluster::CommandFixture},
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    },
};

fn point_context_at(env: &TestEnv, context: &str, member: &Member) {
    env.write(&format!("{context}.kubeconfig"), kubeconfig(context, &member.cluster, &member.user).to_string());
}

/// Two real clusters with the same namespace.
async fn two_clusters_with_one_namespace() -> (Member, Member) {
    let staging = Member::running(Backend::RealA, "staging", "1.0.0").await;
    let prod = Member::in_namespace(Backend::RealB, "prod", staging.namespace.clone()).await;
    prod.deploy(fleetup::sim::workload::stateful_set("cart", "shop/cart:1.0.0", 3)).await;
    (staging, prod)
}

#[tokio::test]
async fn a_context_that_points_at_another_cluster_blocks_upgrades_until_retry() {
    let (staging, prod) = two_clusters_with_one_namespace().await;
    let env = TestEnv::new(&[&staging], rollout("1.1.0", json!({"waves": [{"name": "all", "approval": true}]})));
    env.use_least_permissions(&staging).await;
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("staging", "Pending WaitingForApproval").await;
    point_context_at(&env, "staging", &prod);
    env.run_ok("approve cart --wave all").await;
    let held = daemon.wait_for_upgrade("staging", "Pending IdentityChanged").await;
    assert_eq!(held["message"].as_str().unwrap().matches("(kube-system ").count(), 2, "{held}");
    daemon.kill().await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "staging")), "Pending IdentityChanged");
    assert_eq!(phase_and_reason(&upgrade(&env.run_json(&["plan"], 1).await, "staging")), "Pending IdentityChanged");
    assert_eq!(env.run(&["retry", "cart", "--all-clusters"]).await.code, 1);

    env.edit_fleet(|fleet| {
        fleet["clusters"][0]["context"] = "staging".into();
        fleet["clusters"][0]["name"] = "renamed".into();
    });
    assert_eq!(phase_and_reason(&upgrade(&env.run_json(&["plan"], 1).await, "renamed")), "Pending IdentityChanged");
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "renamed")), "Pending IdentityChanged");
    prod.assert_untouched().await;

    env.run_ok("retry cart --cluster renamed").await;
    env.run_once(0).await;
    assert_eq!(prod.versions().await, ["1.1.0"; 3]);
    staging.assert_untouched().await;
}

#[tokio::test]
async fn a_new_address_of_the_same_cluster_is_not_an_identity_change() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.run_once(0).await;
    let _proxy = member.start_proxy().await;
    point_context_at(&env, "one", &member);
    env.patch_rollout(json!({"version": "1.1.0"}));
    env.run_once(0).await;
}

#[tokio::test]
async fn an_attempt_in_flight_writes_nothing_to_another_cluster_after_a_restart() {
    let (staging, prod) = two_clusters_with_one_namespace().await;
    staging.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&staging], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    staging.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;
    point_context_at(&env, "staging", &prod);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("staging", "Upgrading IdentityChanged").await;
    assert!(prod.leases().await.is_empty());
    staging.unhang_pods();
    point_context_at(&env, "staging", &staging);
    daemon.wait_for_upgrade("staging", "Upgraded").await;
    prod.assert_untouched().await;
}

#[tokio::test]
async fn a_command_does_not_run_on_a_different_cluster_than_preflight_has_read() {
    let paused = json!({"paused": true, "driver": {"command": {"upgrade": ["touch", "ran"], "rollback": null}}});
    let (_member, _proxy, env) = prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({})).await;
    let (other, _other_proxy, _other_env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({})).await;
    env.patch_rollout(paused);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Paused").await;
    point_context_at(&env, "one", &other);
    env.patch_rollout(json!({"paused": false}));
    daemon.wait_for_upgrade("one", "Pending IdentityChanged").await;
    assert!(!env.path("ran").exists());
}

#[tokio::test]
async fn an_ephemeral_entry_accepts_a_new_cluster_but_not_a_known_cluster() {
    let [first, second, prod] = futures::future::join_all(["lab", "lab", "prod"].map(async |name| {
        let member = Member::in_namespace(Backend::Simulated, name, "shop".into()).await;
        member.deploy(fleetup::sim::workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
        member
    }))
    .await
    .try_into()
    .ok()
    .unwrap();
    let env = TestEnv::new(&[&first, &prod], rollout("1.1.0", json!({"selector": "env=lab"})));
    env.edit_fleet(|fleet| fleet["clusters"][0]["ephemeral"] = true.into());
    env.run_once(0).await;
    point_context_at(&env, "lab", &second);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "lab")), "Upgraded");
    assert_eq!(second.versions().await, ["1.1.0"]);
    point_context_at(&env, "lab", &prod);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "lab")), "Upgraded IdentityChanged");
    prod.assert_untouched().await;
}

#[tokio::test]
async fn two_entries_for_one_target_are_both_blocked_and_other_clusters_continue() {
    let prod = Member::running(Backend::RealA, "prod", "1.0.0").await;
    let other = Member::running(Backend::RealA, "other", "1.0.0").await;
    let mut env = TestEnv::new(&[&prod, &other], json!({}));
    env.add_cluster("dev", &prod);
    env.extra_keys =
        json!({"freezes": [{"name": "sale", "from": "2020-01-01", "to": "2100-01-01", "selector": "env=prod"}]});
    env.write_fleet(&[rollout("1.1.0", json!({}))]);
    assert_eq!(phase_and_reason(&upgrade(&env.run_json(&["plan"], 1).await, "dev")), "Pending Conflict");
    let status = env.run_once(1).await;
    assert_eq!(
        ["dev", "prod", "other"].map(|cluster| phase_and_reason(&upgrade(&status, cluster))),
        ["Pending Conflict", "Pending Conflict", "Upgraded"]
    );
    prod.assert_untouched().await;

    env.patch_rollout(json!({"version": "1.0.0", "selector": "env!=other"}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "dev")), "UpToDate");
}

#[tokio::test]
async fn two_rollouts_of_one_target_are_blocked_until_they_are_ordered() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.patch(crate::support::member::STATEFUL_SET_PATH, json!({"metadata": {"labels": {"tier": "web"}}})).await;
    let by_selector = json!({"name": "web", "driver": {"statefulSet": {"name": null, "selector": "tier=web"}}});
    let env = TestEnv::new(&[&member], json!({}));
    env.write_fleet(&[
        rollout("1.1.0", json!({"waves": [{"name": "all", "approval": true}]})),
        rollout("1.2.0", by_selector),
    ]);
    let status = env.run_once(1).await;
    for rollout in 0..2 {
        assert_eq!(phase_and_reason(&status["rollouts"][rollout]["upgrades"][0]), "Pending Conflict");
    }
    member.assert_only_read().await;

    env.edit_fleet(|fleet| fleet["rollouts"][1]["after"] = json!(["cart"]));
    env.run_ok("approve cart --wave all").await;
    env.run_once(0).await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded", "1.1.0 1.2.0 succeeded"]);
}

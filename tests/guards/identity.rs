//! Contexts that lead to another cluster than they did, and two ways to one target.

use serde_json::json;

use crate::{
    conformance::{Fixture, kubernetes::Cloud, scenarios::prepare},
    support::{
        lab::{TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
        plane::kubeconfig,
    },
};

fn point(lab: &TestEnv, context: &str, member: &Member) {
    lab.write(&format!("{context}.kubeconfig"), kubeconfig(context, &member.cluster, &member.user).to_string());
}

/// Two real clusters with the same namespace.
async fn twins() -> (Member, Member) {
    let staging = Member::running(Backend::RealA, "staging", "1.0.0").await;
    let prod = Member::in_namespace(Backend::RealB, "prod", staging.namespace.clone()).await;
    prod.deploy(fleetup::sim::workload::stateful_set("cart", "shop/cart:1.0.0", 3)).await;
    (staging, prod)
}

#[tokio::test]
async fn a_context_that_is_pointed_at_another_cluster_holds_until_retry() {
    let (staging, prod) = twins().await;
    let lab = TestEnv::new(&[&staging], rollout("1.1.0", json!({"waves": [{"name": "all", "approval": true}]})));
    lab.use_least_permissions(&staging).await;
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("staging", "Pending WaitingForApproval").await;
    point(&lab, "staging", &prod);
    lab.run_ok("approve cart --wave all").await;
    let held = daemon.wait_for_upgrade("staging", "Pending IdentityChanged").await;
    assert_eq!(held["message"].as_str().unwrap().matches("(kube-system ").count(), 2, "{held}");
    daemon.kill().await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "staging")), "Pending IdentityChanged");
    assert_eq!(phase_and_reason(&upgrade(&lab.run_json(&["plan"], 1).await, "staging")), "Pending IdentityChanged");
    assert_eq!(lab.run(&["retry", "cart", "--all-clusters"]).await.code, 1);

    lab.edit_fleet(|fleet| {
        fleet["clusters"][0]["context"] = "staging".into();
        fleet["clusters"][0]["name"] = "renamed".into();
    });
    assert_eq!(phase_and_reason(&upgrade(&lab.run_json(&["plan"], 1).await, "renamed")), "Pending IdentityChanged");
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "renamed")), "Pending IdentityChanged");
    prod.assert_untouched().await;

    lab.run_ok("retry cart --cluster renamed").await;
    lab.run_once(0).await;
    assert_eq!(prod.versions().await, ["1.1.0"; 3]);
    staging.assert_untouched().await;
}

#[tokio::test]
async fn a_new_address_of_the_same_cluster_is_no_change() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    lab.run_once(0).await;
    let _tap = member.start_proxy().await;
    point(&lab, "one", &member);
    lab.patch_rollout(json!({"version": "1.1.0"}));
    lab.run_once(0).await;
}

#[tokio::test]
async fn an_attempt_in_flight_writes_nothing_to_another_cluster_after_a_restart() {
    let (staging, prod) = twins().await;
    staging.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&staging], rollout("1.1.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    staging.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;
    point(&lab, "staging", &prod);
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("staging", "Upgrading IdentityChanged").await;
    assert!(prod.leases().await.is_empty());
    staging.unhang_pods();
    point(&lab, "staging", &staging);
    daemon.wait_for_upgrade("staging", "Upgraded").await;
    prod.assert_untouched().await;
}

#[tokio::test]
async fn a_program_is_not_given_another_cluster_than_preflight_has_read() {
    let paused = json!({"paused": true, "driver": {"command": {"upgrade": ["touch", "ran"], "rollback": null}}});
    let (_member, _tap, lab) = prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({})).await;
    let (other, _other_tap, _other_lab) = prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({})).await;
    lab.patch_rollout(paused);
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Paused").await;
    point(&lab, "one", &other);
    lab.patch_rollout(json!({"paused": false}));
    daemon.wait_for_upgrade("one", "Pending IdentityChanged").await;
    assert!(!lab.path("ran").exists());
}

#[tokio::test]
async fn an_ephemeral_entry_takes_a_cluster_that_was_never_seen_and_no_other() {
    let [first, second, prod] = futures::future::join_all(["lab", "lab", "prod"].map(async |name| {
        let member = Member::in_namespace(Backend::Simulated, name, "shop".into()).await;
        member.deploy(fleetup::sim::workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
        member
    }))
    .await
    .try_into()
    .ok()
    .unwrap();
    let lab = TestEnv::new(&[&first, &prod], rollout("1.1.0", json!({"selector": "env=lab"})));
    lab.edit_fleet(|fleet| fleet["clusters"][0]["ephemeral"] = true.into());
    lab.run_once(0).await;
    point(&lab, "lab", &second);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "lab")), "Upgraded");
    assert_eq!(second.versions().await, ["1.1.0"]);
    point(&lab, "lab", &prod);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "lab")), "Upgraded IdentityChanged");
    prod.assert_untouched().await;
}

#[tokio::test]
async fn two_entries_with_one_target_both_hold_and_others_go_on() {
    let (prod, other) = (
        Member::running(Backend::RealA, "prod", "1.0.0").await,
        Member::running(Backend::RealA, "other", "1.0.0").await,
    );
    let mut lab = TestEnv::new(&[&prod, &other], json!({}));
    lab.add_cluster("dev", &prod);
    lab.extra_keys =
        json!({"freezes": [{"name": "sale", "from": "2020-01-01", "to": "2100-01-01", "selector": "env=prod"}]});
    lab.write_fleet(&[rollout("1.1.0", json!({}))]);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_json(&["plan"], 1).await, "dev")), "Pending Conflict");
    let status = lab.run_once(1).await;
    assert_eq!(
        ["dev", "prod", "other"].map(|it| phase_and_reason(&upgrade(&status, it))),
        ["Pending Conflict", "Pending Conflict", "Upgraded"]
    );
    prod.assert_untouched().await;

    lab.patch_rollout(json!({"version": "1.0.0", "selector": "env!=other"}));
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "dev")), "UpToDate");
}

#[tokio::test]
async fn a_second_rollout_that_finds_the_target_by_selector_holds_until_the_two_are_ordered() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.patch(crate::support::member::STATEFUL_SET_PATH, json!({"metadata": {"labels": {"tier": "web"}}})).await;
    let by_selector = json!({"name": "web", "driver": {"statefulSet": {"name": null, "selector": "tier=web"}}});
    let lab = TestEnv::new(&[&member], json!({}));
    lab.write_fleet(&[
        rollout("1.1.0", json!({"waves": [{"name": "all", "approval": true}]})),
        rollout("1.2.0", by_selector),
    ]);
    let status = lab.run_once(1).await;
    for rollout in 0..2 {
        assert_eq!(phase_and_reason(&status["rollouts"][rollout]["upgrades"][0]), "Pending Conflict");
    }
    member.assert_only_read().await;

    lab.edit_fleet(|fleet| fleet["rollouts"][1]["after"] = json!(["cart"]));
    lab.run_ok("approve cart --wave all").await;
    lab.run_once(0).await;
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded", "1.1.0 1.2.0 succeeded"]);
}

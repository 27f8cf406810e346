//! Contexts that lead to another cluster than they did, and two ways to one target.

use serde_json::json;

use crate::{
    conformance::{Fixture, kubernetes::Cloud, scenarios::prepare},
    support::{
        lab::{Lab, rollout, standing, upgrade},
        member::{Backend, Member},
        plane::kubeconfig,
    },
};

fn point(lab: &Lab, context: &str, member: &Member) {
    lab.write(&format!("{context}.kubeconfig"), kubeconfig(context, &member.cluster, &member.user).to_string());
}

/// Two real clusters with the same namespace.
async fn twins() -> (Member, Member) {
    let staging = Member::running(Backend::A, "staging", "1.0.0").await;
    let prod = Member::in_namespace(Backend::B, "prod", staging.namespace.clone()).await;
    prod.deploy(fleetup::sim::workload::stateful_set("cart", "shop/cart:1.0.0", 3)).await;
    (staging, prod)
}

#[tokio::test]
async fn a_context_that_is_pointed_at_another_cluster_holds_until_retry() {
    let (staging, prod) = twins().await;
    let lab = Lab::new(&[&staging], rollout("1.1.0", json!({"waves": [{"name": "all", "approval": true}]})));
    lab.use_least_permissions(&staging).await;
    let daemon = lab.start(&[]).await;
    daemon.sees("staging", "Pending WaitingForApproval").await;
    point(&lab, "staging", &prod);
    lab.steer("approve cart --wave all").await;
    let held = daemon.sees("staging", "Pending IdentityChanged").await;
    assert_eq!(held["message"].as_str().unwrap().matches("(kube-system ").count(), 2, "{held}");
    daemon.kill().await;
    assert_eq!(standing(&upgrade(&lab.once(1).await, "staging")), "Pending IdentityChanged");
    assert_eq!(standing(&upgrade(&lab.json(&["plan"], 1).await, "staging")), "Pending IdentityChanged");
    assert_eq!(lab.run(&["retry", "cart", "--all-clusters"]).await.code, 1);

    lab.edit(|fleet| {
        fleet["clusters"][0]["context"] = "staging".into();
        fleet["clusters"][0]["name"] = "renamed".into();
    });
    assert_eq!(standing(&upgrade(&lab.json(&["plan"], 1).await, "renamed")), "Pending IdentityChanged");
    assert_eq!(standing(&upgrade(&lab.once(1).await, "renamed")), "Pending IdentityChanged");
    prod.assert_untouched().await;

    lab.steer("retry cart --cluster renamed").await;
    lab.once(0).await;
    assert_eq!(prod.versions().await, ["1.1.0"; 3]);
    staging.assert_untouched().await;
}

#[tokio::test]
async fn a_new_address_of_the_same_cluster_is_no_change() {
    let mut member = Member::running(Backend::A, "one", "1.0.0").await;
    let lab = Lab::new(&[&member], rollout("1.0.0", json!({})));
    lab.once(0).await;
    let _tap = member.tap().await;
    point(&lab, "one", &member);
    lab.amend(json!({"version": "1.1.0"}));
    lab.once(0).await;
}

#[tokio::test]
async fn an_attempt_in_flight_writes_nothing_to_another_cluster_after_a_restart() {
    let (staging, prod) = twins().await;
    staging.hang("1.1.0");
    let lab = Lab::new(&[&staging], rollout("1.1.0", json!({})));
    let daemon = lab.start(&[]).await;
    staging.has_a_pod_on("1.1.0").await;
    daemon.kill().await;
    point(&lab, "staging", &prod);
    let daemon = lab.start(&[]).await;
    daemon.sees("staging", "Upgrading IdentityChanged").await;
    assert!(prod.leases().await.is_empty());
    staging.release();
    point(&lab, "staging", &staging);
    daemon.sees("staging", "Upgraded").await;
    prod.assert_untouched().await;
}

#[tokio::test]
async fn a_program_is_not_given_another_cluster_than_preflight_has_read() {
    let paused = json!({"paused": true, "driver": {"command": {"upgrade": ["touch", "ran"], "rollback": null}}});
    let (_member, _tap, lab) = prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({})).await;
    let (other, _other_tap, _other_lab) = prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({})).await;
    lab.amend(paused);
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Pending Paused").await;
    point(&lab, "one", &other);
    lab.amend(json!({"paused": false}));
    daemon.sees("one", "Pending IdentityChanged").await;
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
    let lab = Lab::new(&[&first, &prod], rollout("1.1.0", json!({"selector": "env=lab"})));
    lab.edit(|fleet| fleet["clusters"][0]["ephemeral"] = true.into());
    lab.once(0).await;
    point(&lab, "lab", &second);
    assert_eq!(standing(&upgrade(&lab.once(0).await, "lab")), "Upgraded");
    assert_eq!(second.versions().await, ["1.1.0"]);
    point(&lab, "lab", &prod);
    assert_eq!(standing(&upgrade(&lab.once(1).await, "lab")), "Upgraded IdentityChanged");
    prod.assert_untouched().await;
}

#[tokio::test]
async fn two_entries_with_one_target_both_hold_and_others_go_on() {
    let (prod, other) =
        (Member::running(Backend::A, "prod", "1.0.0").await, Member::running(Backend::A, "other", "1.0.0").await);
    let mut lab = Lab::new(&[&prod, &other], json!({}));
    lab.add("dev", &prod);
    lab.top = json!({"freezes": [{"name": "sale", "from": "2020-01-01", "to": "2100-01-01", "selector": "env=prod"}]});
    lab.ask_for(&[rollout("1.1.0", json!({}))]);
    assert_eq!(standing(&upgrade(&lab.json(&["plan"], 1).await, "dev")), "Pending Conflict");
    let status = lab.once(1).await;
    assert_eq!(
        ["dev", "prod", "other"].map(|it| standing(&upgrade(&status, it))),
        ["Pending Conflict", "Pending Conflict", "Upgraded"]
    );
    prod.assert_untouched().await;

    lab.amend(json!({"version": "1.0.0", "selector": "env!=other"}));
    assert_eq!(standing(&upgrade(&lab.once(0).await, "dev")), "UpToDate");
}

#[tokio::test]
async fn a_second_rollout_that_finds_the_target_by_selector_holds_until_the_two_are_ordered() {
    let member = Member::running(Backend::A, "one", "1.0.0").await;
    member.patch(crate::support::member::SET, json!({"metadata": {"labels": {"tier": "web"}}})).await;
    let by_selector = json!({"name": "web", "driver": {"statefulSet": {"name": null, "selector": "tier=web"}}});
    let lab = Lab::new(&[&member], json!({}));
    lab.ask_for(&[
        rollout("1.1.0", json!({"waves": [{"name": "all", "approval": true}]})),
        rollout("1.2.0", by_selector),
    ]);
    let status = lab.once(1).await;
    for rollout in 0..2 {
        assert_eq!(standing(&status["rollouts"][rollout]["upgrades"][0]), "Pending Conflict");
    }
    member.assert_only_read().await;

    lab.edit(|fleet| fleet["rollouts"][1]["after"] = json!(["cart"]));
    lab.steer("approve cart --wave all").await;
    lab.once(0).await;
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded", "1.1.0 1.2.0 succeeded"]);
}

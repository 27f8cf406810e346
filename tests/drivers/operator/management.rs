//! The driver `resource` with `management`. A hub has a HelmRelease for each member, in a namespace that the members
//! lack, and the members do not have the kind.

use fleetup::sim::{
    kinds,
    remote::{is_true, items, text},
    standins::flux::Flux,
    workload,
};
use serde_json::{Value, json};

use crate::{
    e2e::fixtures::members,
    support::{
        assert_contains_all, control_plane,
        member::{Backend, Member},
        targets::operator::recipe,
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
        wait_until,
    },
};

/// Creates a HelmRelease on 1.0.0, with a label that names its cluster.
async fn add_release(hub: &Member, name: &str, cluster: &str) {
    let spec = json!({"chart": {"spec": {"chart": "cart", "version": "1.0.0"}}});
    let releases = hub.remote(kinds::HELM_RELEASE);
    releases.create(name, json!({"metadata": {"labels": {"cluster": cluster}}, "spec": spec})).await.unwrap();
    wait_until(async || releases.get(name).await.unwrap(), |release| is_true(&release["status"], "Ready")).await;
}

async fn wanted_version(hub: &Member, name: &str) -> String {
    text(&hub.remote(kinds::HELM_RELEASE).get(name).await.unwrap()["spec"]["chart"]["spec"]["version"]).to_owned()
}

/// A hub with the releases `one` and `two`, and a rollout to 2.0.0 for the members of those names.
async fn fleet(settings: Value) -> (Member, [Member; 2], TestEnv) {
    let hub = Member::empty(Backend::Operators, "hub").await;
    hub.spawn_reconciler(Flux(hub.remote(kinds::HELM_RELEASE)), &[kinds::HELM_RELEASE]);
    let members = members(["one", "two"]).await;
    for member in &members {
        add_release(&hub, &member.name, &member.name).await;
    }
    let mut rollout = rollout("2.0.0", json!({"selector": "name!=hub"}));
    rollout["driver"] = recipe("flux");
    let env = TestEnv::new(&[&hub, &members[0], &members[1]], rollout);
    set_driver(&env, json!({"management": "hub", "namespace": hub.namespace, "name": "{{ cluster.name }}"}));
    set_driver(&env, settings);
    (hub, members, env)
}

fn set_driver(env: &TestEnv, settings: Value) {
    env.patch_rollout(json!({"driver": {"resource": settings}}));
}

fn point_hub_at(env: &TestEnv, member: &Member) {
    env.write("hub.kubeconfig", control_plane::kubeconfig("hub", &member.cluster, &member.user).to_string());
}

#[tokio::test]
async fn the_object_lease_and_events_are_in_the_hub_and_the_checks_in_the_member_with_only_the_printed_permissions() {
    let (hub, [one, two], env) = fleet(json!({})).await;
    let check = json!({"workloads": {"namespace": "{{ cluster.labels.namespace }}", "statefulSets": ["cart"]}});
    env.patch_rollout(json!({"checks": [check], "rollback": "auto", "deferAfter": "2s"}));
    let in_member = env.run_ok("rbac --cluster one").await;
    assert!(!in_member.contains(&hub.namespace) && !in_member.contains("leases"), "{in_member}");
    for member in [&hub, &one, &two] {
        env.use_least_permissions(member).await;
    }

    hub.hang_pods_on("2.0.0");
    two.break_pod("cart-0").await;
    let daemon = env.start_daemon(&[]).await;
    let leases = wait_until(async || hub.leases().await, |leases| !leases.is_empty()).await;
    assert_eq!(leases[0]["metadata"]["name"], "fleetup-helmrelease-one");
    wait_until(async || wanted_version(&hub, "one").await, |version| version == "2.0.0").await;
    // The next daemon has to find the Lease from the stored attempt.
    daemon.kill().await;
    hub.unhang_pods();
    let status = env.run_once(3).await;
    let outcomes = ["one", "two"].map(|cluster| phase_and_reason(&upgrade(&status, cluster)));
    assert_eq!(outcomes, ["Upgraded", "Pending Unhealthy"]);
    assert_eq!((wanted_version(&hub, "two").await, hub.leases().await), ("1.0.0".into(), vec![]));
    let events = hub.get("apis/events.k8s.io/v1/events").await;
    assert!(
        items(&events["items"])
            .any(|event| event["reason"] == "UpgradeSucceeded" && event["regarding"]["name"] == "one")
    );

    env.run_ok("rollback cart --cluster one").await;
    assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
    assert_eq!(wanted_version(&hub, "one").await, "1.0.0");
}

#[tokio::test]
async fn a_selector_and_pod_label_read_the_hub_and_a_replaced_hub_holds_the_upgrades() {
    let settings = json!({"name": null, "selector": "cluster={{ cluster.name }}", "podLabel": "app"});
    let (hub, [one, _two], env) = fleet(settings).await;
    add_release(&hub, "extra", "one").await;
    hub.deploy(workload::stateful_set("extra", "shop/extra:1", 1)).await;
    let rule = "self.metadata.name != 'extra' || size(pods) == 1";
    set_driver(&env, json!({"requires": [{"rule": rule, "message": "its pod is missing"}]}));
    let status = env.run_once(0).await;
    let upgrades = items(&status["rollouts"][0]["upgrades"]);
    let upgraded: Vec<_> =
        upgrades.map(|upgrade| format!("{} {}", text(&upgrade["cluster"]), text(&upgrade["target"]))).collect();
    let expected = [("one", "extra"), ("one", "one"), ("two", "two")];
    assert_eq!(upgraded, expected.map(|(cluster, name)| format!("{cluster} helmrelease/{}/{name}", hub.namespace)));
    assert_eq!(wanted_version(&hub, "extra").await, "2.0.0");

    point_hub_at(&env, &one);
    env.patch_rollout(json!({"version": "3.0.0"}));
    assert_contains_all(env.plan_blockers().await, &["IdentityChanged", "management cluster hub"]);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "two")), "Pending IdentityChanged");
}

#[tokio::test]
async fn an_attempt_in_flight_holds_while_the_hub_is_down_or_is_another_cluster() {
    let (mut hub, [one, _two], env) = fleet(json!({})).await;
    let proxy = hub.start_proxy().await;
    point_hub_at(&env, &hub);
    hub.hang_pods_on("2.0.0");
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || upgrade(&daemon.status().await, "one").to_string(), |upgrade| upgrade.contains("is not done"))
        .await;
    proxy.set_disconnected(true);
    let message = async || upgrade(&daemon.status().await, "one")["message"].to_string();
    wait_until(message, |message| message.contains("in management cluster hub")).await;
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;
    point_hub_at(&env, &one);
    daemon.wait_for_upgrade("one", "Upgrading IdentityChanged").await;
    proxy.set_disconnected(false);
    point_hub_at(&env, &hub);
    hub.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_shared_object_bad_settings_and_missing_permissions_are_reported_before_any_write() {
    let (hub, _members, env) = fleet(json!({})).await;
    let good = env.read("fleet.yaml");
    for (settings, expected) in [
        (json!({"name": "one"}), ["Conflict", "in management cluster hub for cluster two"]),
        (json!({"name": "three"}), ["Invalid", "in hub, there is no HelmRelease"]),
        (json!({"management": "hbu"}), ["Invalid", "the fleet has no cluster \"hbu\""]),
        (json!({"management": "two"}), ["Invalid", "in two, the cluster has no kind HelmRelease"]),
    ] {
        set_driver(&env, settings);
        assert_contains_all(env.plan_blockers().await, &expected);
        env.write("fleet.yaml", &good);
    }
    env.patch_rollout(json!({"selector": "name=two"}));
    env.use_least_permissions(&hub).await;
    env.write("fleet.yaml", &good);
    assert_contains_all(env.plan_blockers().await, &["Forbidden", "in hub,", "patch"]);
    assert_eq!(wanted_version(&hub, "one").await, "1.0.0");
}

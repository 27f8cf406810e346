//! The driver `embeddedCluster`.

use fleetup::sim::{kinds, remote::name, standins::embedded_cluster::EmbeddedCluster};
use serde_json::{Value, json};

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::Backend,
        member::Member,
        targets::{Fixture, operator::Installations},
        test_env::{TestEnv, rollout},
        test_env::{phase_and_reason, upgrade},
        wait_until,
    },
};

fn env_for(member: &Member, version: &str, settings: Value) -> TestEnv {
    let mut rollout = rollout(version, json!({}));
    rollout["driver"] = json!({"embeddedCluster": settings});
    TestEnv::new(&[member], rollout)
}

async fn add_installation(member: &Member, name: &str, spec: Value, state: &str) {
    member.remote(kinds::INSTALLATION).create(name, json!({"spec": spec, "status": {"state": state}})).await.unwrap();
}

async fn installations(member: &Member) -> Vec<Value> {
    member.remote(kinds::INSTALLATION).list().await.unwrap()
}

fn start_operator(member: &Member) {
    member.spawn_reconciler(EmbeddedCluster(member.remote(kinds::INSTALLATION)), &[kinds::INSTALLATION]);
}

#[tokio::test]
async fn the_driver_waits_for_a_first_installation_and_copies_its_spec_under_a_later_name() {
    let member = Member::empty(Backend::Dedicated, "one").await;
    member.inject(|faults| faults.pod_start_ms = 2000);
    let env = env_for(&member, Installations::TO, json!({}));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending NotInstalled").await;
    assert_eq!(daemon.metric("validation_failed", &[]).await, Some(0.0));
    let mut spec = Installations::spec(Installations::FROM);
    json_patch::merge(&mut spec, &json!({"highAvailability": true, "proxy": {"httpProxy": "http://proxy.test"}}));
    add_installation(&member, "29990101000000", spec, "Installed").await;
    start_operator(&member);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let [mut old, new] = installations(&member).await.try_into().unwrap();
    old["spec"]["config"]["version"] = Installations::TO.into();
    assert_eq!((name(&new), &new["spec"]), ("29990101000001", &old["spec"]));
    assert_contains_all(
        env.events("State").await.join("\n"),
        &["01 is Enqueued", "01 is Installing", "01 is AddonsInstalling", "01 is Installed"],
    );
}

#[tokio::test]
async fn an_upgrade_works_with_the_early_crd() {
    let member = Member::empty(Backend::KubeBlocks07AndEarlyEmbeddedCluster, "one").await;
    Installations::install(&member, Installations::FROM).await;
    assert_eq!(
        phase_and_reason(&upgrade(&env_for(&member, Installations::TO, json!({})).run_once(0).await, "one")),
        "Upgraded"
    );
}

#[tokio::test]
async fn empty_fields_and_a_leading_v_are_no_change_but_a_new_config_is_a_new_run() {
    let (member, proxy, env) = prepare::<Installations>(Backend::Dedicated, "v1.7.0+k8s-1.29", json!({})).await;
    env.patch_rollout(json!({"driver": {"embeddedCluster": {"config": {"roles": {"custom": []}, "unsupportedOverrides": {"k0s": ""}}}}}));
    assert_eq!(
        (phase_and_reason(&upgrade(&env.run_once(0).await, "one")), proxy.writes()),
        ("UpToDate".into(), vec![])
    );
    env.patch_rollout(json!({"driver": {"embeddedCluster": {"config": {"unsupportedOverrides": {"k0s": "tuned"}}}}}));
    let status = env.run_once(0).await;
    assert_eq!(
        (&status["rollouts"][0]["run"], phase_and_reason(&upgrade(&status, "one"))),
        (&json!(2), "Upgraded".into())
    );
    assert_eq!(installations(&member).await[1]["spec"]["config"]["unsupportedOverrides"]["k0s"], "tuned");
}

#[tokio::test]
async fn the_driver_waits_for_checks_and_reports_the_installation_state_meanwhile() {
    let check = json!({"workloads": {"namespace": "{{ cluster.labels.namespace }}", "statefulSets": ["cart"]}});
    let (member, proxy, env) =
        prepare::<Installations>(Backend::Dedicated, Installations::FROM, json!({"checks": [check]})).await;
    let daemon = env.start_daemon(&[]).await;
    assert_eq!(
        daemon.wait_for_upgrade("one", "Pending Unhealthy").await["state"],
        "Installation 20240101000000 is Installed"
    );
    assert_eq!(proxy.writes(), [""; 0]);
    member.deploy(fleetup::sim::workload::stateful_set("cart", "cart:1", 1)).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn for_later_releases_the_driver_creates_nothing_and_follows_an_external_upgrade() {
    let member = Member::empty(Backend::Dedicated, "one").await;
    add_installation(&member, "20240101000000", Installations::spec("1.8.0+k8s-1.29"), "Installed").await;
    let env = env_for(&member, "2.1.0+k8s-1.30", json!({}));
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Pending Invalid").await["message"],
        &["would stop the operator"],
    );
    add_installation(&member, "20250101000000", Installations::spec("2.1.0+k8s-1.30"), "Installing").await;
    assert_eq!(daemon.wait_for_upgrade("one", "Upgrading").await["from"], "1.8.0+k8s-1.29");
    start_operator(&member);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(installations(&member).await.len(), 2);
}

#[tokio::test]
async fn an_installation_that_is_not_picked_up_is_deleted_unless_it_is_the_only_one_left() {
    for obsoletes in [false, true] {
        let member = Member::empty(Backend::Dedicated, "one").await;
        add_installation(&member, "20240101000000", Installations::spec(Installations::FROM), "Installed").await;
        let env = env_for(&member, Installations::TO, json!({"pickupDeadline": "3s"}));
        let daemon = env.start_daemon(&[]).await;
        wait_until(async || installations(&member).await.len(), |count| *count == 2).await;
        if obsoletes {
            member
                .remote(kinds::INSTALLATION)
                .patch_status("20240101000000", json!({"state": "Obsolete"}))
                .await
                .unwrap();
        }
        daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
        assert_eq!(installations(&member).await.len(), 1 + usize::from(obsoletes));
    }
}

#[tokio::test]
async fn a_failed_installation_is_unhealthy_and_a_kubernetes_downgrade_is_invalid() {
    let member = Member::empty(Backend::Dedicated, "one").await;
    add_installation(&member, "20240101000000", Installations::spec(Installations::TO), "Installed").await;
    assert_contains_all(
        env_for(&member, "1.7.1+k8s-1.28", json!({})).plan_blockers().await,
        &["Invalid", "from 1.29 to 1.28"],
    );
    assert_contains_all(env_for(&member, "1.7.1", json!({})).plan_blockers().await, &["Invalid", "in full"]);
    member.remote(kinds::INSTALLATION).patch_status("20240101000000", json!({"state": "Failed"})).await.unwrap();
    assert_contains_all(
        env_for(&member, Installations::TO, json!({})).plan_blockers().await,
        &["Unhealthy", "is Failed"],
    );
}

#[tokio::test]
async fn a_newer_installation_from_someone_else_fails_the_upgrade_as_reverted() {
    let (member, _proxy, env) = prepare::<Installations>(Backend::Dedicated, Installations::FROM, json!({})).await;
    member.hang_pods_on(Installations::TO);
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || installations(&member).await.len(), |count| *count == 2).await;
    add_installation(&member, "29990101000000", Installations::spec("1.6.5+k8s-1.28"), "Installed").await;
    daemon.wait_for_upgrade("one", "Failed Reverted").await;
}

#[tokio::test]
async fn a_failed_upgrade_to_a_later_release_is_not_retried_with_an_installation() {
    let member = Member::empty(Backend::Dedicated, "one").await;
    add_installation(&member, "20240101000000", Installations::spec(Installations::TO), "Obsolete").await;
    add_installation(&member, "20250101000000", Installations::spec("1.9.0+k8s-1.29"), "HelmChartUpdateFailure").await;
    assert_contains_all(
        env_for(&member, "1.9.0+k8s-1.29", json!({})).plan_blockers().await,
        &["Invalid", "would stop the operator"],
    );
}

#[tokio::test]
async fn a_failure_that_only_the_cluster_remembers_holds_the_other_clusters_until_it_is_skipped() {
    let [one, two] = [Member::empty(Backend::Simulated, "one").await, Member::empty(Backend::Simulated, "two").await];
    Installations::install(&one, Installations::FROM).await;
    Installations::make_faulty(&one);
    env_for(&one, Installations::TO, json!({})).run_once(1).await;
    let mut spec = Installations::spec(Installations::FROM);
    spec["clusterID"] = "c2".into();
    two.remote(kinds::INSTALLATION).create("20240101000000", json!({"spec": spec})).await.unwrap();
    start_operator(&two);

    let mut rollout = rollout(Installations::TO, json!({}));
    rollout["driver"] = Installations::driver();
    let with_new_store = TestEnv::new(&[&one, &two], rollout);
    let daemon = with_new_store.start_daemon(&[]).await;
    daemon.wait_for_upgrade("two", "Pending WaitingForRecovery").await;
    assert_contains_all(
        with_new_store.run_ok("status").await,
        &["Needs a person", "broken half-way to the version: one"],
    );
    one.inject(|faults| faults.down = true);
    assert_contains_all(daemon.wait_for_upgrade("one", "Pending Unreachable").await, &["ClusterFailing"]);
    assert_eq!(installations(&two).await.len(), 1);
    with_new_store.run_ok("skip cart --cluster one").await;
    daemon.wait_for_upgrade("two", "Upgraded").await;
}

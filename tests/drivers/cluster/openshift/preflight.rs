//! The conditions that block the start of an OpenShift upgrade.

use fleetup::sim::{kinds, remote::JsonApi, standins::openshift::image};
use serde_json::json;

use super::{OpenShiftEnv, rollout_to, set_condition};
use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, upgrade},
    wait_until,
};

#[tokio::test]
async fn a_release_has_to_be_offered_or_pinned() {
    let openshift = OpenShiftEnv::on("4.18.10").await;
    assert_eq!(openshift.plan_blockers("4.18.30", json!({})).await, "");
    assert_contains_all(
        openshift.plan_blockers("4.19.5", json!({})).await,
        &["Invalid", "not offered in the channel stable-4.18, which has: 4.18.30"],
    );
    assert_contains_all(
        openshift.plan_blockers("4.19.5", json!({"channel": "fast-9.9"})).await,
        &["Invalid", "but in: stable-4.18, stable-4.19"],
    );
    assert_contains_all(
        openshift.plan_blockers("4.20.2", json!({"image": image("4.20.2")})).await,
        &["Invalid", "skips a minor"],
    );
    openshift.patch_spec(json!({"channel": null})).await;
    openshift.wait_for_condition("RetrievedUpdates", false).await;
    assert_contains_all(openshift.plan_blockers("4.18.30", json!({})).await, &["Invalid", "NoChannel"]);
    openshift.assert_upgrades_to("4.18.31", json!({"image": image("4.18.31")})).await;
}

#[tokio::test]
async fn a_channel_change_waits_for_a_freeze_to_end_and_is_a_separate_write() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.write_rollout("4.19.5", json!({"channel": "stable-4.19"}));
    openshift.env.freeze();
    let daemon = openshift.env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    daemon.kill().await;
    assert_eq!(openshift.cluster_version().await["metadata"]["generation"], 1);
    openshift.env.unfreeze();
    assert_eq!(upgrade(&openshift.env.run_once(0).await, "one")["stream"], "y");
    assert_eq!(openshift.env.events("Write").await, ["set the channel to stable-4.19", "request 4.19.5"]);
}

#[tokio::test]
async fn a_release_that_the_new_channel_lacks_is_invalid_and_not_a_failure() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.env.write_fleet(&[rollout_to(
        "4.19.99",
        json!({"channel": "stable-4.19"}),
        json!({"progressDeadline": "2s"}),
    )]);
    let upgrade = upgrade(&openshift.env.run_once(1).await, "one");
    assert_eq!((phase_and_reason(&upgrade), openshift.env.attempts().await), ("Pending Invalid".into(), vec![]));
    assert_contains_all(&upgrade["message"], &["not offered in the channel stable-4.19"]);
}

#[tokio::test]
async fn the_list_of_updates_is_not_gated_on_the_observed_generation() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.set_stalled(true);
    openshift.patch_spec(json!({"upstream": "https://updates.test/graph"})).await;
    assert_eq!(openshift.plan_blockers("4.19.5", json!({})).await, "");
}

#[tokio::test]
async fn openshift_is_never_rolled_back_or_downgraded() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.assert_upgrades_to("4.19.5", json!({})).await;
    let refused = openshift.env.run(&["rollback", "cart", "--all-clusters"]).await;
    assert_contains_all(
        format!("{} {}", refused.code, refused.stderr),
        &["1 ", "the driver `openshift` cannot roll back"],
    );
    openshift.write_rollout("4.19.1", json!({}));
    assert_eq!(phase_and_reason(&upgrade(&openshift.env.run_once(1).await, "one")), "Skipped AheadOfTarget");
}

#[tokio::test]
async fn not_upgradeable_blocks_minors_and_majors_but_no_patch() {
    let openshift = OpenShiftEnv::on("4.22.3").await;
    set_condition(&openshift.cluster.operators, "etcd", "Upgradeable", false).await;
    openshift.wait_for_condition("Upgradeable", false).await;
    assert_contains_all(
        openshift.plan_blockers("5.0.1", json!({"channel": "stable-5.0"})).await,
        &["Unhealthy", "operator etcd is not upgradeable"],
    );
    assert_contains_all(
        openshift.plan_blockers("4.23.0", json!({"image": image("4.23.0")})).await,
        &["Unhealthy", "Upgradeable=False"],
    );
    assert_eq!(openshift.assert_upgrades_to("4.22.9", json!({})).await["stream"], "z");
}

#[tokio::test]
async fn a_major_upgrade_is_in_stream_x() {
    let openshift = OpenShiftEnv::on("4.22.3").await;
    assert_eq!(openshift.assert_upgrades_to("5.0.1", json!({"channel": "stable-5.0"})).await["stream"], "x");
}

#[tokio::test]
async fn admin_gates_are_reported_and_only_those_listed_are_acknowledged() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    let gates =
        json!({"ack-4.18-apis": "Some APIs go.", "ack-4.18-disks": "Disks change.", "ack-4.19-later": "Not yet."});
    openshift.cluster.managed.patch("admin-gates", json!({"data": gates})).await.unwrap();
    openshift.wait_for_condition("Upgradeable", false).await;
    let blockers =
        openshift.plan_blockers("4.19.5", json!({"channel": "stable-4.19", "acks": ["ack-4.18-apis"]})).await;
    assert_contains_all(&blockers, &["Invalid", "ack-4.18-disks", "Disks change."]);
    assert!(!blockers.contains("ack-4.18-apis") && !blockers.contains("ack-4.19"), "{blockers}");
    openshift
        .assert_upgrades_to(
            "4.19.5",
            json!({"channel": "stable-4.19", "acks": ["ack-4.18-apis", "ack-4.18-disks", "ack-4.19-later"]}),
        )
        .await;
    assert_eq!(
        openshift.cluster.settings.get("admin-acks").await.unwrap()["data"],
        json!({"ack-4.18-apis": "true", "ack-4.18-disks": "true"})
    );
}

#[tokio::test]
async fn a_conditional_update_needs_each_risk_named() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    for settings in [json!({"acceptRisks": ["SlowStorage"]}), json!({"image": image("4.19.7")})] {
        assert_contains_all(openshift.plan_blockers("4.19.7", settings).await, &["Invalid", "OldNetworkPlugin"]);
    }
    openshift.assert_upgrades_to("4.19.7", json!({"acceptRisks": ["SlowStorage", "OldNetworkPlugin"]})).await;
}

#[tokio::test]
async fn unhealthy_conditions_and_a_paused_master_pool_block_the_start() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.set_stalled(true);
    let cluster = &openshift.cluster;
    for (objects, name, kind, bad, expected) in [
        (&cluster.versions, "version", "Failing", true, "Failing=True"),
        (&cluster.operators, "ingress", "Degraded", true, "ingress is degraded"),
        (&cluster.operators, "etcd", "Available", false, "etcd is not available"),
        (&cluster.pools, "infra", "Degraded", true, "pool infra has Degraded=True"),
        (&cluster.pools, "master", "Updated", false, "pool master has"),
    ] {
        set_condition(objects, name, kind, bad).await;
        assert_contains_all(openshift.plan_blockers("4.19.5", json!({})).await, &["Unhealthy", expected]);
        set_condition(objects, name, kind, !bad).await;
    }
    assert_eq!(openshift.plan_blockers("4.19.5", json!({})).await, "");
    openshift.set_pool_paused("master", true).await;
    assert_contains_all(openshift.plan_blockers("4.19.5", json!({})).await, &["pool master is paused"]);
}

#[tokio::test]
async fn an_upgrade_in_progress_to_another_version_blocks_the_start() {
    let openshift = OpenShiftEnv::on("4.18.10").await;
    openshift.member.hang_pods_on("4.18.30");
    openshift.member.set_stalled(true);
    openshift.patch_spec(json!({"desiredUpdate": {"version": "4.18.30"}})).await;
    let settings = json!({"channel": "stable-4.19"});
    assert_contains_all(
        openshift.plan_blockers("4.19.5", settings.clone()).await,
        &["Unhealthy", "someone has requested 4.18.30"],
    );
    openshift.member.set_stalled(false);
    openshift.wait_for_condition("Progressing", true).await;
    assert_contains_all(
        openshift.plan_blockers("4.19.5", settings).await,
        &["Unhealthy", "an upgrade to 4.18.30 is in progress"],
    );
}

#[tokio::test]
async fn hosted_control_planes_and_other_distributions_are_refused() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    let hosted = json!({"spec": {}, "status": {"controlPlaneTopology": "External"}});
    JsonApi::new(&openshift.member.client, kinds::INFRASTRUCTURE, "").create("cluster", hosted).await.unwrap();
    assert_contains_all(openshift.plan_blockers("4.19.5", json!({})).await, &["Invalid", "hosted"]);
    let plain = Member::empty(Backend::RealA, "one").await;
    let env = TestEnv::new(&[&plain], rollout_to("4.19.5", json!({}), json!({})));
    assert_contains_all(&upgrade(&env.run_once(1).await, "one")["message"], &["not an OpenShift cluster"]);
}

#[tokio::test]
async fn errors_in_the_fleet_file_name_their_key() {
    let env = TestEnv::new(&[&Member::empty(Backend::Simulated, "one").await], json!({}));
    for (version, settings, extra, key) in [
        ("4.19", json!({}), json!({}), ".version"),
        ("4.19.5", json!({"image": "registry.test/release:4.19.5"}), json!({}), ".image"),
        ("4.19.5", json!({"silenceAlerts": ["Noise"]}), json!({}), ".silenceAlerts"),
        ("4.19.5", json!({"forceDrainAfter": "0s"}), json!({}), ".forceDrainAfter"),
        ("4.19.5", json!({}), json!({"allowDowngrade": true}), ".allowDowngrade"),
        ("4.19.5", json!({}), json!({"via": ["4.17.3"]}), ".via[0]"),
        ("4.19.5", json!({}), json!({"via": ["4.18.3", "4.19.5"]}), ".via[1]"),
    ] {
        env.write_fleet(&[rollout_to(version, settings, extra)]);
        let refused = env.run(&["check"]).await;
        assert!(refused.code == 2 && refused.stderr.contains(key), "{key}: {}", refused.stderr);
    }
}

#[tokio::test]
async fn updates_that_the_old_channel_offered_do_not_count_in_the_new_channel() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.patch_spec(json!({"channel": "stable-4.19"})).await;
    wait_until(
        async || openshift.cluster_version().await["status"]["availableUpdates"].to_string(),
        |updates| updates.contains("4.19.5"),
    )
    .await;
    openshift.member.set_stalled(true);
    openshift.patch_spec(json!({"channel": "stable-4.18"})).await;
    assert_contains_all(
        openshift.plan_blockers("4.19.5", json!({"channel": "stable-4.18"})).await,
        &["Invalid", "not offered"],
    );
}

#[tokio::test]
async fn a_pinned_image_waits_for_the_risks_of_a_new_channel() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.member.set_stalled(true);
    openshift.write_rollout("4.19.7", json!({"channel": "stable-4.19", "image": image("4.19.7")}));
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |upgrade| upgrade["message"].to_string().contains("may yet list"),
    )
    .await;
    openshift.member.set_stalled(false);
    assert_contains_all(&daemon.wait_for_upgrade("one", "Pending Invalid").await["message"], &["SlowStorage"]);
}

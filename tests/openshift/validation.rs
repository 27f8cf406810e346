//! What holds a start.

use fleetup::sim::{kinds, remote::JsonApi, standins::openshift::image};
use serde_json::json;

use super::{Site, set_condition, to};
use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, upgrade},
    member::{Backend, Member},
    wait_until,
};

#[tokio::test]
async fn a_release_has_to_be_offered_or_pinned() {
    let site = Site::on("4.18.10").await;
    assert_eq!(site.verdict("4.18.30", json!({})).await, "");
    assert_contains_all(
        site.verdict("4.19.5", json!({})).await,
        &["Invalid", "not offered in the channel stable-4.18, which has: 4.18.30"],
    );
    assert_contains_all(
        site.verdict("4.19.5", json!({"channel": "fast-9.9"})).await,
        &["Invalid", "but in: stable-4.18, stable-4.19"],
    );
    assert_contains_all(
        site.verdict("4.20.2", json!({"image": image("4.20.2")})).await,
        &["Invalid", "leaves out a minor"],
    );
    site.patch(json!({"channel": null})).await;
    site.shows("RetrievedUpdates", false).await;
    assert_contains_all(site.verdict("4.18.30", json!({})).await, &["Invalid", "NoChannel"]);
    site.upgrades("4.18.31", json!({"image": image("4.18.31")})).await;
}

#[tokio::test]
async fn a_channel_change_waits_for_the_window_and_is_a_write_of_its_own() {
    let site = Site::on("4.18.30").await;
    site.ask("4.19.5", json!({"channel": "stable-4.19"}));
    site.lab.freeze();
    let daemon = site.lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    daemon.kill().await;
    assert_eq!(site.version().await["metadata"]["generation"], 1);
    site.lab.unfreeze();
    assert_eq!(upgrade(&site.lab.run_once(0).await, "one")["stream"], "y");
    assert_eq!(site.lab.events("Write").await, ["set the channel to stable-4.19", "request 4.19.5"]);
}

#[tokio::test]
async fn a_release_that_the_new_channel_lacks_is_invalid_and_no_failure() {
    let site = Site::on("4.18.30").await;
    site.lab.write_fleet(&[to("4.19.99", json!({"channel": "stable-4.19"}), json!({"progressDeadline": "2s"}))]);
    let upgrade = upgrade(&site.lab.run_once(1).await, "one");
    assert_eq!((phase_and_reason(&upgrade), site.lab.attempts().await), ("Pending Invalid".into(), vec![]));
    assert_contains_all(&upgrade["message"], &["not offered in the channel stable-4.19"]);
}

#[tokio::test]
async fn the_list_of_updates_is_not_gated_on_the_observed_generation() {
    let site = Site::on("4.19.1").await;
    site.member.set_stalled(true);
    site.patch(json!({"upstream": "https://updates.test/graph"})).await;
    assert_eq!(site.verdict("4.19.5", json!({})).await, "");
}

#[tokio::test]
async fn there_is_no_way_back() {
    let site = Site::on("4.19.1").await;
    site.upgrades("4.19.5", json!({})).await;
    let refused = site.lab.run(&["rollback", "cart", "--all-clusters"]).await;
    assert_contains_all(
        format!("{} {}", refused.code, refused.stderr),
        &["1 ", "the driver openshift cannot roll back"],
    );
    site.ask("4.19.1", json!({}));
    assert_eq!(phase_and_reason(&upgrade(&site.lab.run_once(1).await, "one")), "Skipped AheadOfTarget");
}

#[tokio::test]
async fn not_upgradeable_blocks_minors_and_majors_but_no_patch() {
    let site = Site::on("4.22.3").await;
    set_condition(&site.cluster.operators, "etcd", "Upgradeable", false).await;
    site.shows("Upgradeable", false).await;
    assert_contains_all(
        site.verdict("5.0.1", json!({"channel": "stable-5.0"})).await,
        &["Unhealthy", "operator etcd is not upgradeable"],
    );
    assert_contains_all(
        site.verdict("4.23.0", json!({"image": image("4.23.0")})).await,
        &["Unhealthy", "Upgradeable=False"],
    );
    assert_eq!(site.upgrades("4.22.9", json!({})).await["stream"], "z");
}

#[tokio::test]
async fn a_major_is_a_stream_of_its_own() {
    let site = Site::on("4.22.3").await;
    assert_eq!(site.upgrades("5.0.1", json!({"channel": "stable-5.0"})).await["stream"], "x");
}

#[tokio::test]
async fn admin_gates_are_reported_and_only_those_listed_are_acknowledged() {
    let site = Site::on("4.18.30").await;
    let gates =
        json!({"ack-4.18-apis": "Some APIs go.", "ack-4.18-disks": "Disks change.", "ack-4.19-later": "Not yet."});
    site.cluster.managed.patch("admin-gates", json!({"data": gates})).await.unwrap();
    site.shows("Upgradeable", false).await;
    let said = site.verdict("4.19.5", json!({"channel": "stable-4.19", "acks": ["ack-4.18-apis"]})).await;
    assert_contains_all(&said, &["Invalid", "ack-4.18-disks", "Disks change."]);
    assert!(!said.contains("ack-4.18-apis") && !said.contains("ack-4.19"), "{said}");
    site.upgrades(
        "4.19.5",
        json!({"channel": "stable-4.19", "acks": ["ack-4.18-apis", "ack-4.18-disks", "ack-4.19-later"]}),
    )
    .await;
    assert_eq!(
        site.cluster.settings.get("admin-acks").await.unwrap()["data"],
        json!({"ack-4.18-apis": "true", "ack-4.18-disks": "true"})
    );
}

#[tokio::test]
async fn a_conditional_update_needs_each_risk_named() {
    let site = Site::on("4.19.1").await;
    for settings in [json!({"acceptRisks": ["SlowStorage"]}), json!({"image": image("4.19.7")})] {
        assert_contains_all(site.verdict("4.19.7", settings).await, &["Invalid", "OldNetworkPlugin"]);
    }
    site.upgrades("4.19.7", json!({"acceptRisks": ["SlowStorage", "OldNetworkPlugin"]})).await;
}

#[tokio::test]
async fn trouble_and_a_paused_control_plane_hold_the_start() {
    let site = Site::on("4.19.1").await;
    site.member.set_stalled(true);
    let cluster = &site.cluster;
    for (objects, name, kind, bad, said) in [
        (&cluster.versions, "version", "Failing", true, "Failing=True"),
        (&cluster.operators, "ingress", "Degraded", true, "ingress is degraded"),
        (&cluster.operators, "etcd", "Available", false, "etcd is not available"),
        (&cluster.pools, "infra", "Degraded", true, "pool infra has Degraded=True"),
        (&cluster.pools, "master", "Updated", false, "pool master has"),
    ] {
        set_condition(objects, name, kind, bad).await;
        assert_contains_all(site.verdict("4.19.5", json!({})).await, &["Unhealthy", said]);
        set_condition(objects, name, kind, !bad).await;
    }
    assert_eq!(site.verdict("4.19.5", json!({})).await, "");
    site.pause("master", true).await;
    assert_contains_all(site.verdict("4.19.5", json!({})).await, &["pool master is paused"]);
}

#[tokio::test]
async fn an_upgrade_to_another_version_holds() {
    let site = Site::on("4.18.10").await;
    site.member.hang_pods_on("4.18.30");
    site.member.set_stalled(true);
    site.patch(json!({"desiredUpdate": {"version": "4.18.30"}})).await;
    let settings = json!({"channel": "stable-4.19"});
    assert_contains_all(
        site.verdict("4.19.5", settings.clone()).await,
        &["Unhealthy", "someone has asked it for 4.18.30"],
    );
    site.member.set_stalled(false);
    site.shows("Progressing", true).await;
    assert_contains_all(site.verdict("4.19.5", settings).await, &["Unhealthy", "an upgrade to 4.18.30 is in progress"]);
}

#[tokio::test]
async fn hosted_control_planes_and_other_distributions_are_refused() {
    let site = Site::on("4.19.1").await;
    let hosted = json!({"spec": {}, "status": {"controlPlaneTopology": "External"}});
    JsonApi::new(&site.member.client, kinds::INFRASTRUCTURE, "").create("cluster", hosted).await.unwrap();
    assert_contains_all(site.verdict("4.19.5", json!({})).await, &["Invalid", "hosted"]);
    let plain = Member::empty(Backend::RealA, "one").await;
    let lab = TestEnv::new(&[&plain], to("4.19.5", json!({}), json!({})));
    assert_contains_all(&upgrade(&lab.run_once(1).await, "one")["message"], &["not an OpenShift cluster"]);
}

#[tokio::test]
async fn mistakes_in_the_file_name_their_key() {
    let lab = TestEnv::new(&[&Member::empty(Backend::Simulated, "one").await], json!({}));
    for (version, settings, more, key) in [
        ("4.19", json!({}), json!({}), ".version"),
        ("4.19.5", json!({"image": "registry.test/release:4.19.5"}), json!({}), ".image"),
        ("4.19.5", json!({"silenceAlerts": ["Noise"]}), json!({}), ".silenceAlerts"),
        ("4.19.5", json!({"forceDrainAfter": "0s"}), json!({}), ".forceDrainAfter"),
        ("4.19.5", json!({}), json!({"allowDowngrade": true}), ".allowDowngrade"),
        ("4.19.5", json!({}), json!({"via": ["4.17.3"]}), ".via[0]"),
        ("4.19.5", json!({}), json!({"via": ["4.18.3", "4.19.5"]}), ".via[1]"),
    ] {
        lab.write_fleet(&[to(version, settings, more)]);
        let refused = lab.run(&["check"]).await;
        assert!(refused.code == 2 && refused.stderr.contains(key), "{key}: {}", refused.stderr);
    }
}

#[tokio::test]
async fn the_list_of_the_old_channel_offers_nothing_in_the_new_one() {
    let site = Site::on("4.18.30").await;
    site.patch(json!({"channel": "stable-4.19"})).await;
    wait_until(
        async || site.version().await["status"]["availableUpdates"].to_string(),
        |updates| updates.contains("4.19.5"),
    )
    .await;
    site.member.set_stalled(true);
    site.patch(json!({"channel": "stable-4.18"})).await;
    assert_contains_all(site.verdict("4.19.5", json!({"channel": "stable-4.18"})).await, &["Invalid", "not offered"]);
}

#[tokio::test]
async fn a_pinned_image_waits_for_the_risks_of_a_new_channel() {
    let site = Site::on("4.18.30").await;
    site.member.set_stalled(true);
    site.ask("4.19.7", json!({"channel": "stable-4.19", "image": image("4.19.7")}));
    let daemon = site.lab.start_daemon(&[]).await;
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |it| it["message"].to_string().contains("may yet list"),
    )
    .await;
    site.member.set_stalled(false);
    assert_contains_all(&daemon.wait_for_upgrade("one", "Pending Invalid").await["message"], &["SlowStorage"]);
}

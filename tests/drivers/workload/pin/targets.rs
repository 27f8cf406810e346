//! What each driver writes with `pin: true`, and how it goes back, on the real controllers.

use serde_json::json;

use super::{CART, image_in, member_on, pinned_rollout};
use crate::{
    drivers::workload::images::{Cart, DRIVERS},
    support::{
        assert_contains_all,
        registry::Registry,
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
        webhook::Webhook,
    },
};

#[tokio::test]
async fn each_driver_pins_each_repository_and_rolls_back_without_the_registry() {
    for driver in DRIVERS {
        let mut registry = Registry::start().await;
        let host = registry.host();
        let before = [
            format!("{host}/{CART}:1.0.0-alpine@{}", registry.push(CART, "1.0.0-alpine").await),
            format!("{host}/shop/migrate:1.0.0-alpine"),
        ];
        let mut after = Vec::new();
        for repository in [CART, "shop/migrate"] {
            after.push(format!("{host}/{repository}:1.1.0-alpine@{}", registry.push(repository, "1.1.0-alpine").await));
        }
        let cart = Cart::absent(driver).await;
        let container = |name, image: &str| json!([{"name": name, "image": image}]);
        let pod =
            json!({"containers": container("cart", &before[0]), "initContainers": container("migrate", &before[1])});
        cart.install(pod).await;
        let keys = json!({"pin": true, "containers": ["cart", "migrate"], "tag": "{{ to }}-alpine"});
        let env = cart.create_env("1.1.0", keys, json!({}));
        env.run_once(0).await;
        assert_eq!(cart.images().await, after);

        registry.stop();
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
        assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
        env.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, before);
    }
}

#[tokio::test]
async fn a_target_on_the_tag_is_up_to_date_only_with_the_runs_digest() {
    let registry = Registry::start().await;
    let tagged = format!("{}/{CART}:1.1.0", registry.host());
    let old_digest = registry.push(CART, "1.1.0").await;
    let pinned = format!("{tagged}@{}", registry.push(CART, "1.1.0").await);
    let cart = Cart::on("deployment", &pinned).await;
    let env = cart.create_env("1.1.0", json!({"pin": true}), json!({}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate");
    assert_eq!(env.attempts().await, [""; 0]);

    for (driver, image, from) in [
        ("statefulSet", tagged.clone(), "1.1.0@unpinned".to_owned()),
        ("deployment", tagged.clone(), "1.1.0@unpinned".to_owned()),
        ("daemonSet", format!("{tagged}@{old_digest}"), format!("1.1.0@{old_digest}")),
    ] {
        let cart = Cart::on(driver, &image).await;
        let env = cart.create_env("1.1.0", json!({"pin": true}), json!({}));
        env.run_once(0).await;
        assert_eq!(cart.images().await, [pinned.as_str()]);
        assert_eq!(env.attempts().await, [format!("{from} 1.1.0 succeeded")]);
        env.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, [image]);
    }
}

#[tokio::test]
async fn a_bad_build_of_the_running_tag_fails_and_is_rolled_back() {
    let registry = Registry::start().await;
    let tagged = format!("{}/{CART}:1.1.0", registry.host());
    let bad_digest = registry.push(CART, "1.1.0").await;
    for driver in DRIVERS {
        let cart = Cart::on(driver, &tagged).await;
        cart.crash(&bad_digest);
        let env = cart.create_env("1.1.0", json!({"pin": true}), json!({"rollback": "auto"}));
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RolledBack PodFaulty", "{driver}");
        assert_eq!(cart.images().await, [tagged.as_str()]);
    }
}

#[tokio::test]
async fn adding_pin_restarts_the_waves_and_removing_it_changes_no_target() {
    let registry = Registry::start().await;
    let host = registry.host();
    let tagged = format!("{host}/{CART}:1.1.0");
    let pinned = format!("{tagged}@{}", registry.push(CART, "1.1.0").await);
    let member = member_on("one", &host).await;
    let keys = || json!({"waves": [{"name": "prod", "approval": true}]});
    let env = TestEnv::new(&[&member], rollout("1.1.0", keys()));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending WaitingForApproval").await;
    env.run_ok("approve cart --wave prod").await;
    daemon.wait_for_run("Completed").await;

    env.write_fleet(&[pinned_rollout("1.1.0", keys())]);
    daemon.wait_for_upgrade("one", "Pending WaitingForApproval").await;
    assert_eq!(image_in(&member).await, tagged);
    env.run_ok("approve cart --wave prod").await;
    daemon.wait_for_run("Completed").await;
    assert_eq!(image_in(&member).await, pinned);
    daemon.kill().await;

    env.write_fleet(&[rollout("1.1.0", keys())]);
    env.patch_rollout(json!({"removed": ["driver/cart"]}));
    assert_eq!(phase_and_reason(&env.run_once(0).await["rollouts"][0]), "Completed");
    assert_eq!(image_in(&member).await, pinned);
}

#[tokio::test]
async fn another_build_that_someone_sets_on_an_upgraded_target_is_a_revert() {
    let registry = Registry::start().await;
    registry.push(CART, "1.1.0").await;
    let member = member_on("one", &registry.host()).await;
    let env = TestEnv::new(&[&member], pinned_rollout("1.1.0", json!({})));
    env.run_once(0).await;
    let other_digest = registry.push("other/cart", "1.1.0").await;
    member.set_image("argocd", &format!("{}/other/cart:1.1.0@{other_digest}", registry.host())).await;
    let reverted = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&reverted), "Failed Reverted");
    assert_contains_all(&reverted["message"], &[&format!("to 1.1.0@{other_digest}")]);
    assert_eq!(registry.requests().len(), 1);
}

#[tokio::test]
async fn a_rollback_to_an_earlier_version_uses_that_runs_digest_or_needs_unpin() {
    let mut registry = Registry::start().await;
    let host = registry.host();
    let member = member_on("one", &host).await;
    let env = TestEnv::new(&[&member], json!({}));
    let mut images = Vec::new();
    for version in ["1.1.0", "1.2.0", "1.3.0"] {
        images.push(format!("{host}/{CART}:{version}@{}", registry.push(CART, version).await));
        // With `pin`, `unpin` has no say in an upgrade.
        env.write_fleet(&[pinned_rollout(version, json!({"driver": {"statefulSet": {"unpin": version == "1.2.0"}}}))]);
        if version == "1.3.0" {
            env.patch_rollout(json!({"removed": ["driver/cart"]}));
        }
        env.run_once(0).await;
        assert_eq!(Some(&image_in(&member).await), images.last());
    }
    registry.stop();
    env.run_ok("rollback cart --cluster one --to 1.1.0").await;
    assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
    assert_eq!(image_in(&member).await, images[0]);

    env.run_ok("rollback cart --cluster one --to 1.0.0").await;
    let blockers = &upgrade(&env.run_once(1).await, "one")["blockers"];
    assert_contains_all(blockers, &["Invalid", "no run has stored a digest", "unpin: true"]);
    env.patch_rollout(json!({"driver": {"statefulSet": {"unpin": true}}}));
    assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
    assert_eq!(image_in(&member).await, format!("{host}/{CART}:1.0.0"));
}

#[tokio::test]
async fn a_webhook_that_points_the_pinned_image_at_a_mirror_causes_no_second_lookup() {
    let registry = Registry::start().await;
    let digest = registry.push(CART, "1.1.0").await;
    let cart = Cart::on("deployment", &format!("{}/{CART}:1.0.0", registry.host())).await;
    let _webhook =
        Webhook::rewriting(&cart.member, &["deployments"], |image| image.replace("/shop/", "/mirror/")).await;
    let env = cart.create_env("1.1.0", json!({"pin": true}), json!({}));
    for _ in 0..2 {
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    }
    assert_eq!(cart.images().await, [format!("{}/mirror/cart:1.1.0@{digest}", registry.host())]);
    assert_eq!(registry.requests().len(), 1);
}

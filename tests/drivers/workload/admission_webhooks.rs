//! Real admission webhooks on a real API server. The webhooks rewrite images, refuse pods and evictions, and go down.

use fleetup::sim::{kinds, workload};
use serde_json::json;

use crate::{
    drivers::workload::images::{Cart, DRIVERS, digest},
    support::{
        assert_contains_all,
        member::{Backend, Member},
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
        wait_until,
        webhook::Webhook,
    },
};

const WORKLOAD_RESOURCES: [&str; 3] = ["statefulsets", "deployments", "daemonsets"];

/// The digest that a registry would have for an image. Each minor version has its own digest.
fn digest_of(image: &str) -> String {
    digest(image.split('.').rev().nth(1).and_then(|minor| minor.chars().next()).unwrap())
}

fn pin(image: &str) -> String {
    if image.contains('@') { image.into() } else { format!("{image}@{}", digest_of(image)) }
}

fn drop_tag(image: &str) -> String {
    format!("shop/cart@{}", pin(image).split_once('@').unwrap().1)
}

fn mirror(image: &str) -> String {
    format!("mirror/{}", image.trim_start_matches("mirror/"))
}

/// 1.1.0 crashes and is rolled back. Then 1.2.0 and 1.3.0 succeed.
async fn assert_rolls_back_and_upgrades(cart: &Cart, settings: serde_json::Value) {
    cart.crash("1.1.0");
    cart.crash(&digest('1'));
    let env = cart.create_env("1.1.0", settings, json!({"rollback": "auto"}));
    let before = cart.images().await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RolledBack PodFaulty");
    assert_eq!(cart.images().await, before);
    for version in ["1.2.0", "1.3.0"] {
        env.patch_rollout(json!({"version": version}));
        for _ in 0..2 {
            let ended = upgrade(&env.run_once(0).await, "one");
            assert_eq!((phase_and_reason(&ended), &ended["running"]), ("Upgraded".into(), &json!(version)));
        }
    }
    assert_eq!(env.attempts().await[1..][1], "1.2.0 1.3.0 succeeded");
}

async fn assert_works_with_rewritten_images(
    resources: &[&str],
    rewrite: fn(&str) -> String,
    settings: serde_json::Value,
) {
    for driver in DRIVERS {
        let cart = Cart::absent(driver).await;
        let _webhook = Webhook::rewriting(&cart.member, resources, rewrite).await;
        cart.install(json!({"containers": [{"name": "cart", "image": "shop/cart:1.0.0"}]})).await;
        assert_rolls_back_and_upgrades(&cart, settings.clone()).await;
    }
}

#[tokio::test]
async fn upgrades_and_rollbacks_work_when_a_webhook_adds_a_digest() {
    assert_works_with_rewritten_images(&WORKLOAD_RESOURCES, pin, json!({})).await;
}

#[tokio::test]
async fn upgrades_and_rollbacks_work_when_a_webhook_replaces_the_tag_with_a_digest() {
    assert_works_with_rewritten_images(&WORKLOAD_RESOURCES, drop_tag, json!({})).await;
}

#[tokio::test]
async fn upgrades_and_rollbacks_work_when_a_webhook_changes_the_registry() {
    assert_works_with_rewritten_images(&WORKLOAD_RESOURCES, mirror, json!({"repository": "shop/cart"})).await;
}

#[tokio::test]
async fn pods_whose_images_show_no_version_are_told_apart_by_revision() {
    assert_works_with_rewritten_images(&["pods"], drop_tag, json!({})).await;
}

#[tokio::test]
async fn an_upgrade_fails_when_a_webhook_keeps_the_old_image_in_the_template() {
    let cart = Cart::on("deployment", "shop/cart:1.0.0").await;
    let _webhook = Webhook::rewriting(&cart.member, &WORKLOAD_RESOURCES, |_| "shop/cart:1.0.0".into()).await;
    let failed = upgrade(&cart.create_env("1.1.0", json!({}), json!({})).run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed Reverted");
    assert_contains_all(&failed["message"], &["admission has changed"]);
}

#[tokio::test]
async fn an_upgrade_fails_when_a_webhook_gives_pods_the_old_image() {
    for driver in DRIVERS {
        let cart = Cart::on(driver, "shop/cart:1.0.0").await;
        let _webhook = Webhook::rewriting(&cart.member, &["pods"], |_| "shop/cart:1.0.0".into()).await;
        let env = cart.create_env("1.1.0", json!({}), json!({}));
        let failed = upgrade(&env.run_once(1).await, "one");
        assert_eq!(phase_and_reason(&failed), "Failed Reverted");
        assert_contains_all(&failed["message"], &["the image shop/cart:1.0.0 in place of shop/cart:1.1.0"]);
    }
}

#[tokio::test]
async fn an_upgrade_fails_when_a_webhook_replaces_the_requested_digest() {
    let resolve = |image: &str| pin(image.split('@').next().unwrap());
    for (driver, resources) in
        [("deployment", &WORKLOAD_RESOURCES[..]), ("deployment", &["pods"]), ("statefulSet", &["pods"])]
    {
        let cart = Cart::on(driver, "shop/cart:1.0.0").await;
        let _webhook = Webhook::rewriting(&cart.member, resources, resolve).await;
        let env = cart.create_env(&format!("1.1.0@{}", digest('a')), json!({}), json!({}));
        let failed = upgrade(&env.run_once(1).await, "one");
        assert_eq!(phase_and_reason(&failed), "Failed Reverted");
        assert_contains_all(&failed["message"], &["admission has", &digest('1')]);
    }
}

#[tokio::test]
async fn the_failure_quotes_a_webhook_that_refuses_new_pods() {
    for driver in DRIVERS {
        let cart = Cart::on(driver, "shop/cart:1.0.0").await;
        let refuse = |pod: &mut serde_json::Value| match pod["spec"].to_string().contains("1.1.0") {
            true => Err((403, "the image is not signed")),
            false => Ok(()),
        };
        let _webhook = Webhook::start(&cart.member, &["pods"], refuse).await;
        let env = cart.create_env("1.1.0", json!({}), json!({"progressDeadline": "5s"}));
        env.use_least_permissions(&cart.member).await;
        let failed = upgrade(&env.run_once(1).await, "one");
        assert_contains_all(&failed["message"], &["cannot create a pod", "the image is not signed"]);
    }
}

#[tokio::test]
async fn a_webhook_that_would_refuse_an_eviction_blocks_the_start() {
    for code in [403, 429, 500] {
        let member = Member::running(Backend::RealA, "one", "1.0.0").await;
        member.patch("api/v1/pods/cart-0", json!({"metadata": {"labels": {"role": "leader"}}})).await;
        let refuse = move |eviction: &mut serde_json::Value| match eviction["metadata"]["name"] == "cart-0" {
            true => Err((code, "the leader stays")),
            false => Ok(()),
        };
        let _webhook = Webhook::start(&member, &["pods/eviction"], refuse).await;
        let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
        assert_contains_all(env.plan_blockers().await, &["Unhealthy", "cart-0", "the leader stays"]);
        env.start_daemon(&[]).await.wait_for_upgrade("one", "Pending Unhealthy").await;
        member.assert_untouched().await;
        assert_eq!(member.versions().await, ["1.0.0"; 3]);
    }
}

#[tokio::test]
async fn a_disruption_budget_in_sync_failed_blocks_the_start_until_the_cause_is_gone() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "backup", "uid": "1", "controller": true});
    let metadata = json!({"labels": {"app": "cart"}, "ownerReferences": [owner]});
    let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "backup", "image": "backup:1"}]}});
    member.remote(kinds::POD).create("backup", pod).await.unwrap();
    member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("cart", 1)).await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let blockers = wait_until(async || env.plan_blockers().await, |blockers| blockers.contains("SyncFailed")).await;
    assert_contains_all(blockers, &["DisruptionBudget", "jobs.batch"]);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending DisruptionBudget").await;
    member.assert_untouched().await;
    member.remote(kinds::POD).delete("backup").await.unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_webhook_outage_is_reported_and_exactly_one_attempt_starts_afterwards() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let webhook = Webhook::start(&member, &WORKLOAD_RESOURCES, |_| Ok(())).await;
    webhook.set_down(true);
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    let patches = async || daemon.metric("api_requests_total", &["\"patch\""]).await;
    wait_until(patches, |count| *count >= Some(4.0)).await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Pending Unhealthy").await["message"],
        &["failed calling webhook"],
    );
    assert_eq!(daemon.metric("api_requests_total", &["\"delete\""]).await, Some(1.0), "the Lease was taken once");
    webhook.set_down(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
}

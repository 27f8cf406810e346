//! A run's digests: when they are looked up, how long they last, and what waits for them.

use fleetup::sim::{remote::items, workload};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{CART, image_in, member_on, pinned_images, pinned_rollout};
use crate::support::{
    assert_contains_all,
    http_server::{HttpServer, json_response},
    postgres::Database,
    registry::Registry,
    replicas::start_replica,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

const FAST_PROBES: &[&str] = &["--probe-interval", "500ms"];

fn with_approval() -> Value {
    json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]})
}

fn in_waves() -> Value {
    json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod"}]})
}

#[tokio::test]
async fn a_tag_that_is_pushed_again_changes_nothing_across_a_restart() {
    let registry = Registry::start().await;
    let host = registry.host();
    let pinned = format!("{host}/{CART}:1.1.0@{}", registry.push(CART, "1.1.0").await);
    let [canary, prod] = [member_on("canary", &host).await, member_on("prod", &host).await];
    let env = TestEnv::new(&[&canary, &prod], pinned_rollout("1.1.0", with_approval()));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_upgrade("prod", "Pending WaitingForApproval").await;
    registry.push(CART, "1.1.0").await;
    daemon.kill().await;

    assert_contains_all(env.run_ok("plan").await, &[&format!("Pinned: {pinned}")]);
    env.run_ok("approve cart --wave prod").await;
    assert_eq!(pinned_images(&env.run_once(0).await), [&pinned]);
    assert_eq!([&image_in(&canary).await, &image_in(&prod).await], [&pinned; 2]);
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"; 2]);
    assert_eq!(registry.requests(), ["HEAD /v2/shop/cart/manifests/1.1.0"]);

    for command in ["status", "why prod", "history --limit 1000"] {
        assert_contains_all(env.run_ok(command).await, &[&format!("Pinned: {pinned}")]);
    }
    let history = env.run_json(&["history", "--limit", "1000"], 0).await;
    let mut kinds = items(&history["events"]).map(|event| &event["kind"]);
    assert_eq!(kinds.find(|kind| *kind == "Pinned" || *kind == "Write").unwrap(), "Pinned");

    // A new name for the rollout is no reason to take the new build.
    env.patch_rollout(json!({"name": "basket", "waves": in_waves()["waves"], "removed": ["approval/prod"]}));
    assert_eq!(pinned_images(&env.run_once(0).await), [&pinned]);
    assert_eq!(env.attempts().await.len(), 2);
}

#[tokio::test]
async fn a_new_leader_finishes_the_run_and_rolls_it_back_without_the_registry() {
    let mut registry = Registry::start().await;
    let host = registry.host();
    let pinned = format!("{host}/{CART}:1.1.0@{}", registry.push(CART, "1.1.0").await);
    let [canary, prod] = [member_on("canary", &host).await, member_on("prod", &host).await];
    let database = Database::create().await;
    let mut env = TestEnv::new(&[&canary, &prod], pinned_rollout("1.1.0", with_approval()));
    env.variables.push(("FLEETUP_STATE", database.url()));
    let leader = start_replica(&env, &database.url(), FAST_PROBES).await;
    let standby = start_replica(&env, &database.url(), FAST_PROBES).await;
    leader.wait_for_upgrade("prod", "Pending WaitingForApproval").await;
    registry.stop();
    leader.kill().await;

    wait_until(async || standby.is_leader().await, |is_leader| *is_leader).await;
    env.run_ok("approve cart --wave prod").await;
    standby.wait_for_run("Completed").await;
    assert_eq!(image_in(&prod).await, pinned);
    env.run_ok("rollback cart --all-clusters").await;
    wait_until(async || standby.status().await["rollouts"][0]["phase"].take(), |phase| phase == "RolledBack").await;
    for member in [&canary, &prod] {
        assert_eq!(image_in(member).await, format!("{host}/{CART}:1.0.0"));
    }
}

#[tokio::test]
async fn two_hundred_clusters_make_one_lookup_and_plan_stores_nothing() {
    let registry = Registry::start().await;
    let host = registry.host();
    let planned = format!("{host}/{CART}:1.1.0@{}", registry.push(CART, "1.1.0").await);
    let member = member_on("one", &host).await;
    let mut env = TestEnv::empty();
    for index in 0..200 {
        env.add_cluster(&format!("prod-{index}"), &member);
    }
    env.write_fleet(&[pinned_rollout("1.1.0", json!({"paused": true}))]);
    let plan: Value = serde_json::from_str(&env.run(&["plan", "-o", "json"]).await.stdout).unwrap();
    assert_eq!(pinned_images(&plan), [planned]);
    assert!(!env.path(".fleetup").exists());
    assert_eq!(registry.requests().len(), 1);

    let pinned = format!("{host}/{CART}:1.1.0@{}", registry.push(CART, "1.1.0").await);
    let daemon = env.start_daemon(&[]).await;
    let is_settled = |status: &Value| {
        let is_read = |upgrade: &&Value| upgrade["from"] == "1.0.0" && upgrade["reason"] != "InProgress";
        items(&status["rollouts"][0]["upgrades"]).filter(is_read).count() == 200
    };
    assert_eq!(pinned_images(&wait_until(async || daemon.status().await, is_settled).await), [pinned]);
    assert_eq!(registry.requests().len(), 2);
}

#[tokio::test]
async fn no_registry_is_asked_without_pin_or_for_a_version_with_a_digest() {
    let registry = Registry::start().await;
    let host = registry.host();
    let member = member_on("one", &host).await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.run_ok("plan").await;
    env.run_once(0).await;
    let version = format!("1.2.0@{}", registry.push(CART, "1.2.0").await);
    registry.push(CART, "1.2.0").await;
    env.write_fleet(&[pinned_rollout(&version, json!({}))]);
    env.run_once(0).await;
    assert_eq!(image_in(&member).await, format!("{host}/{CART}:{version}"));
    assert_eq!(registry.requests(), [""; 0]);
}

#[tokio::test]
async fn a_tag_that_one_mirror_lacks_holds_the_whole_run_until_it_is_pushed() {
    let [main, mirror] = [Registry::start().await, Registry::start().await];
    let in_main = format!("{}/{CART}:1.1.0@{}", main.host(), main.push(CART, "1.1.0").await);
    let [canary, prod] = [member_on("canary", &main.host()).await, member_on("prod", &mirror.host()).await];
    let env = TestEnv::new(&[&canary, &prod], pinned_rollout("1.1.0", in_waves()));
    let status = env.run_once(1).await;
    assert_eq!(phase_and_reason(&status["rollouts"][0]), "Progressing WaitingForImage");
    assert_eq!(phase_and_reason(&upgrade(&status, "canary")), "Pending WaitingForImage");
    assert_eq!(phase_and_reason(&upgrade(&status, "prod")), "Pending Invalid");
    let missing = format!("{}/{CART}:1.1.0", mirror.host());
    assert_contains_all(&upgrade(&status, "prod")["message"], &[&format!("the image {missing} does not exist")]);
    assert_eq!(env.run(&["plan"]).await.code, 1);

    let asked_before = mirror.requests().len();
    let daemon = env.start_daemon(FAST_PROBES).await;
    wait_until(async || mirror.requests().len(), |asked| *asked >= asked_before + 2).await;
    canary.assert_untouched().await;
    prod.assert_untouched().await;
    let in_mirror = format!("{missing}@{}", mirror.push(CART, "1.1.0").await);
    daemon.wait_for_run("Completed").await;
    assert_eq!([image_in(&canary).await, image_in(&prod).await], [in_main, in_mirror]);
}

#[tokio::test]
async fn skipping_the_cluster_that_lacks_the_image_lets_the_run_start() {
    let [main, mirror] = [Registry::start().await, Registry::start().await];
    main.push(CART, "1.1.0").await;
    let [canary, prod] = [member_on("canary", &main.host()).await, member_on("prod", &mirror.host()).await];
    let env = TestEnv::new(&[&canary, &prod], pinned_rollout("1.1.0", in_waves()));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("prod", "Pending Invalid").await;
    env.run_ok("skip cart --cluster prod").await;
    daemon.wait_for_upgrade("canary", "Upgraded").await;
}

#[tokio::test]
async fn every_hop_and_override_is_looked_up_before_the_first_write() {
    let registry = Registry::start().await;
    let host = registry.host();
    let [canary, prod] = [member_on("canary", &host).await, member_on("prod", &host).await];
    let hop = format!("{host}/{CART}:1.1.0@{}", registry.push(CART, "1.1.0").await);
    let overridden = format!("{host}/{CART}:1.3.0@{}", registry.push(CART, "1.3.0").await);
    // Both clusters are past 0.9.0, so it does not matter that this tag is gone.
    let keys = json!({"via": ["0.9.0", "1.1.0"], "overrides": [{"selector": "env=prod", "version": "1.3.0"}]});
    let env = TestEnv::new(&[&canary, &prod], pinned_rollout("1.2.0", keys));
    assert_contains_all(&upgrade(&env.run_once(1).await, "canary")["message"], &["cart:1.2.0 does not exist"]);
    canary.assert_untouched().await;
    prod.assert_untouched().await;

    registry.push(CART, "1.1.0").await;
    let last = format!("{host}/{CART}:1.2.0@{}", registry.push(CART, "1.2.0").await);
    env.run_once(0).await;
    assert_eq!([image_in(&canary).await, image_in(&prod).await], [last, overridden]);
    let writes = env.events("Write").await;
    assert_eq!(writes.iter().filter(|write| write.contains(&hop)).count(), 2, "{writes:?}");
    let asked = |tag: &str| registry.requests().iter().filter(|request| request.ends_with(tag)).count();
    assert_eq!(["0.9.0", "1.1.0", "1.3.0"].map(asked), [0, 1, 1]);
}

#[tokio::test]
async fn a_registry_that_is_down_blocks_only_the_clusters_that_need_it() {
    let [main, mut mirror] = [Registry::start().await, Registry::start().await];
    main.push(CART, "1.1.0").await;
    let in_mirror = format!("{}/{CART}:1.1.0@{}", mirror.host(), mirror.push(CART, "1.1.0").await);
    mirror.stop();
    let [canary, prod] = [member_on("canary", &main.host()).await, member_on("prod", &mirror.host()).await];
    let env = TestEnv::new(&[&canary, &prod], pinned_rollout("1.1.0", in_waves()));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_upgrade("canary", "Upgraded").await;
    let waiting = daemon.wait_for_upgrade("prod", "Pending DigestUnknown").await;
    assert_contains_all(&waiting["message"], &["cannot look up the digest", &mirror.host(), "Connection refused"]);
    prod.assert_untouched().await;
    mirror.restart().await;
    daemon.wait_for_run("Completed").await;
    assert_eq!(image_in(&prod).await, in_mirror);
}

#[tokio::test]
async fn a_slow_registry_delays_no_other_rollout_and_run_once_waits_for_it() {
    let may_answer = watch::Sender::new(false);
    let permission = may_answer.subscribe();
    let server = HttpServer::start(false, move |_| {
        let mut permission = permission.clone();
        async move {
            permission.wait_for(|may_answer| *may_answer).await.ok();
            json_response(200, &json!({"schemaVersion": 2}))
        }
    })
    .await;
    let member = member_on("one", server.url.trim_start_matches("http://")).await;
    member.deploy(workload::stateful_set("other", "shop/other:1.0.0", 1)).await;
    let env = TestEnv::new(&[&member], json!({}));
    let other = rollout("2.0.0", json!({"name": "other", "driver": {"statefulSet": {"name": "other"}}}));
    env.write_fleet(&[pinned_rollout("1.1.0", json!({})), other]);

    let daemon = env.start_daemon(&["--once"]).await;
    let is_other_done = |status: &Value| status["rollouts"][1]["phase"] == "Completed";
    let status = wait_until(async || daemon.status().await, is_other_done).await;
    assert_contains_all(&upgrade(&status, "one")["message"], &["is being looked up"]);
    member.assert_untouched().await;
    may_answer.send_replace(true);
    assert_eq!(daemon.exit_code().await, Some(0));
    assert_contains_all(image_in(&member).await, &["cart:1.1.0@sha256:"]);
}

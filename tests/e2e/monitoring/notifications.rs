//! Webhooks and Slack, from the outbox.

use base64::{Engine, engine::general_purpose::STANDARD};
use fleetup::sim::remote::text;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    receiver::{Post, Receiver},
    test_env::{TestEnv, rollout},
    wait_until,
};

const KEY: &str = "key-to-sign-with";

fn hook(name: &str, receiver: &Receiver) -> Value {
    json!({"name": name, "webhook": {"url": receiver.url, "secretFile": "key"}})
}

fn create_env(members: &[&Member], settings: Value, receivers: Value) -> TestEnv {
    let env = TestEnv::new(members, rollout("1.1.0", settings));
    env.write("key", format!("{KEY}\n"));
    env.edit_fleet(|fleet| fleet["notifications"] = receivers);
    env
}

/// Verifies the signature of each post, and returns its event and cluster, such as `started one`.
fn verified_events(posts: &[Post]) -> Vec<String> {
    let line = |post: &Post| {
        let [id, time, signature] =
            ["id", "timestamp", "signature"].map(|name| post.headers[format!("webhook-{name}")].to_str().unwrap());
        let mac = Hmac::<Sha256>::new_from_slice(KEY.as_bytes()).unwrap();
        let expected = mac.chain_update(format!("{id}.{time}.{}", post.body)).finalize().into_bytes();
        let body = post.json();
        assert_eq!((signature, id), (format!("v1,{}", STANDARD.encode(expected)).as_str(), text(&body["id"])));
        format!("{} {}", text(&body["event"]), text(&body["cluster"])).trim().to_owned()
    };
    posts.iter().map(line).collect()
}

#[tokio::test]
async fn each_receiver_gets_the_events_that_it_subscribed_to_in_order() {
    let canary = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let prod = Member::running(Backend::RealB, "prod", "1.0.0").await;
    prod.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let all = Receiver::start(Some(204)).await;
    let urgent = Receiver::start(Some(200)).await;
    let mut filtered = hook("grave", &urgent);
    filtered["events"] = json!(["halted", "approvalNeeded"]);
    let waves = json!([{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]);
    let env = create_env(
        &[&canary, &prod],
        json!({"waves": waves, "rollback": "auto"}),
        json!([hook("all", &all), filtered]),
    );

    env.run_once(3).await;
    assert_eq!(verified_events(&all.posts()), ["started canary", "succeeded canary", "approvalNeeded"]);
    env.run_ok("approve cart --wave prod").await;
    env.run_once(1).await;
    let mut later = verified_events(&all.posts()[3..]);
    later[1..].sort();
    assert_eq!(later, ["started prod", "failed prod", "halted", "rolledBack prod"]);
    assert_eq!(verified_events(&urgent.posts()), ["approvalNeeded", "halted"]);
    let rolled_back = all.posts().iter().map(Post::json).find(|event| event["event"] == "rolledBack").unwrap();
    assert_eq!(
        ["from", "to", "reason", "wave"].map(|key| text(&rolled_back[key])),
        ["1.0.0", "1.1.0", "PodFaulty", "prod"]
    );
}

#[tokio::test]
async fn a_hung_receiver_delays_nothing_else_and_a_kill_loses_no_notification() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let hung = Receiver::start(None).await;
    let healthy = Receiver::start(Some(200)).await;
    let env = create_env(&[&member], json!({}), json!([hook("hung", &hung), hook("well", &healthy)]));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Completed").await;
    let expected = ["started one", "succeeded one", "completed"];
    assert_eq!(verified_events(&healthy.wait_for_posts(3).await), expected);
    wait_until(async || daemon.metric("notifications_pending", &[]).await, |pending| *pending == Some(3.0)).await;
    daemon.kill().await;

    hung.status.send_replace(Some(503));
    let daemon = env.start_daemon(&[]).await;
    let failures = async || daemon.metric("notifications_total", &["\"hung\"", "\"failed\""]).await;
    wait_until(failures, |failures| *failures > Some(0.0)).await;
    hung.status.send_replace(Some(200));
    wait_until(async || daemon.metric("notifications_pending", &[]).await, |pending| *pending == Some(0.0)).await;
    let mut posts = hung.posts();
    assert!(posts.len() >= 5, "{posts:?}");
    posts.dedup_by_key(|post| post.body.clone());
    assert_eq!((verified_events(&posts), healthy.posts().len()), (expected.map(String::from).into(), 3));
    assert!(!env.read("daemon.log").contains(KEY));
}

#[tokio::test]
async fn a_blocked_upgrade_sends_delayed_once_and_a_failure_sends_failed() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let mine = Receiver::start(Some(200)).await;
    let others = Receiver::start(Some(200)).await;
    let check = json!({"command": {"run": ["test", "-e", "well"], "when": ["before"]}});
    let mut filtered = hook("others", &others);
    filtered["rollouts"] = json!(["till"]);
    let env = create_env(&[&member], json!({"checks": [check]}), json!([hook("mine", &mine), filtered]));
    let till = rollout("1.0.0", json!({"name": "till", "paused": true, "driver": {"statefulSet": {"name": "till"}}}));
    env.edit_fleet(|fleet| fleet["rollouts"].as_array_mut().unwrap().push(till));
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || daemon.metric("notifications_total", &["\"mine\""]).await, |sent| *sent == Some(1.0)).await;
    daemon.kill().await;

    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("one", "Pending").await;
    env.write("well", "");
    let mut sent = verified_events(&mine.wait_for_posts(4).await);
    sent[2..].sort();
    assert_eq!(sent, ["delayed one", "started one", "failed one", "halted"]);
    wait_until(async || daemon.metric("notifications_pending", &[]).await, |pending| *pending == Some(0.0)).await;
    assert_eq!(verified_events(&others.posts()), [""; 0]);
}

#[tokio::test]
async fn slack_gets_one_message_for_a_whole_rollout_and_its_url_stays_secret() {
    let a = Member::running(Backend::RealA, "a", "1.0.0").await;
    let b = Member::running(Backend::RealB, "b", "1.0.0").await;
    let slack = Receiver::start(Some(500)).await;
    let chat = json!({"name": "chat", "slack": {"urlEnv": "CHAT", "groupFor": "1s"}});
    let mut env = create_env(&[&a, &b], json!({}), json!([chat]));
    env.variables.extend([("CHAT", slack.url.clone()), ("FLEETUP_EXTERNAL_URL", "https://example.com/fleetup".into())]);
    let daemon = env.start_daemon(&[]).await;
    slack.wait_for_posts(1).await;
    slack.status.send_replace(Some(200));
    wait_until(async || daemon.metric("notifications_total", &["\"delivered\""]).await, |sent| *sent == Some(5.0))
        .await;

    let mut posts = slack.posts();
    posts.dedup_by_key(|post| post.body.clone());
    assert_eq!(posts.len(), 1, "{posts:?}");
    assert_contains_all(&posts[0].json()["text"], &["cart 1.1.0 is complete", "succeeded on", "started on"]);
    assert_contains_all(&posts[0].json()["text"], &["<https://example.com/fleetup/#rollout=cart"]);
    assert_contains_all(env.read("daemon.log"), &["Slack answers 500"]);
    assert!(!env.read("daemon.log").contains("secret-path"));
}

#[tokio::test]
async fn an_incident_is_sent_at_once_and_is_not_batched_for_slack() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let receiver = Receiver::start(Some(200)).await;
    let slack = Receiver::start(Some(200)).await;
    let mut filtered = hook("incidents", &receiver);
    filtered["events"] = json!(["degraded"]);
    let chat = json!({"name": "chat", "slack": {"urlEnv": "CHAT", "groupFor": "1h"}});
    let mut env = create_env(&[&member], json!({}), json!([filtered, chat]));
    env.variables.push(("CHAT", slack.url.clone()));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Completed").await;

    member.break_pod("cart-1").await;
    let posts = receiver.wait_for_posts(1).await;
    assert_eq!(verified_events(&posts), ["degraded one"]);
    let sent = posts[0].json();
    assert_eq!(["phase", "reason", "to"].map(|key| text(&sent[key])), ["Upgraded", "Unhealthy", "1.1.0"]);
    assert_contains_all(&sent["message"], &["cart-1"]);
    let message = slack.wait_for_posts(1).await[0].json();
    assert_contains_all(&message["text"], &["cart 1.1.0 is UNHEALTHY after its upgrade on one", "cart-1"]);
    assert!(!text(&message["text"]).contains("succeeded"), "{message}");
}

#[tokio::test]
async fn invalid_receiver_settings_are_reported() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let signed = json!({"url": "http://127.0.0.1:1/", "secretFile": "key"});
    for (receiver, expected) in [
        (json!({"name": "a"}), "webhook"),
        (json!({"name": "a", "webhook": {"url": "http://127.0.0.1:1/"}}), "secretFile"),
        (json!({"name": "a", "webhook": {"url": "nowhere", "secretFile": "key"}}), "url"),
        (json!({"name": "a", "slack": {}}), "urlFile"),
        (json!({"name": "a", "webhook": signed, "events": ["faild"]}), "failed"),
        (json!({"name": "a", "webhook": signed, "rollouts": ["kart"]}), "cart"),
    ] {
        let refused = create_env(&[&member], json!({}), json!([receiver])).run(&["check"]).await;
        assert_eq!(refused.code, 2, "{}", refused.stdout);
        assert_contains_all(refused.stderr, &["notifications[0]", expected]);
    }
}

//! Webhooks and Slack, from the outbox.

use base64::{Engine, engine::general_purpose::STANDARD};
use fleetup::sim::remote::text;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, rollout},
    member::{Backend, Member},
    receiver::{Post, Receiver},
    wait_until,
};

const KEY: &str = "key-to-sign-with";

fn hook(name: &str, receiver: &Receiver) -> Value {
    json!({"name": name, "webhook": {"url": receiver.url, "secretFile": "key"}})
}

fn lab(members: &[&Member], settings: Value, receivers: Value) -> TestEnv {
    let lab = TestEnv::new(members, rollout("1.1.0", settings));
    lab.write("key", format!("{KEY}\n"));
    lab.edit_fleet(|fleet| fleet["notifications"] = receivers);
    lab
}

/// Each as `started one`, once its signature has been checked.
fn news(posts: &[Post]) -> Vec<String> {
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
async fn each_receiver_hears_what_it_asked_for_in_order() {
    let (canary, prod) = (
        Member::running(Backend::RealA, "canary", "1.0.0").await,
        Member::running(Backend::RealB, "prod", "1.0.0").await,
    );
    prod.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let (all, grave) = (Receiver::start(Some(204)).await, Receiver::start(Some(200)).await);
    let mut picky = hook("grave", &grave);
    picky["events"] = json!(["halted", "approvalNeeded"]);
    let waves = json!([{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]);
    let lab = lab(&[&canary, &prod], json!({"waves": waves, "rollback": "auto"}), json!([hook("all", &all), picky]));

    lab.run_once(3).await;
    assert_eq!(news(&all.posts()), ["started canary", "succeeded canary", "approvalNeeded"]);
    lab.run_ok("approve cart --wave prod").await;
    lab.run_once(1).await;
    let mut later = news(&all.posts()[3..]);
    later[1..].sort();
    assert_eq!(later, ["started prod", "failed prod", "halted", "rolledBack prod"]);
    assert_eq!(news(&grave.posts()), ["approvalNeeded", "halted"]);
    let undone = all.posts().iter().map(Post::json).find(|it| it["event"] == "rolledBack").unwrap();
    assert_eq!(["from", "to", "reason", "wave"].map(|key| text(&undone[key])), ["1.0.0", "1.1.0", "PodFaulty", "prod"]);
}

#[tokio::test]
async fn a_hung_receiver_holds_nothing_up_and_a_kill_loses_nothing() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let (hung, well) = (Receiver::start(None).await, Receiver::start(Some(200)).await);
    let lab = lab(&[&member], json!({}), json!([hook("hung", &hung), hook("well", &well)]));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_run("Completed").await;
    let story = ["started one", "succeeded one", "completed"];
    assert_eq!(news(&well.wait_for_posts(3).await), story);
    wait_until(async || daemon.metric("notifications_pending", &[]).await, |pending| *pending == Some(3.0)).await;
    daemon.kill().await;

    hung.status.send_replace(Some(503));
    let daemon = lab.start_daemon(&[]).await;
    let failures = async || daemon.metric("notifications_total", &["\"hung\"", "\"failed\""]).await;
    wait_until(failures, |failures| *failures > Some(0.0)).await;
    hung.status.send_replace(Some(200));
    wait_until(async || daemon.metric("notifications_pending", &[]).await, |pending| *pending == Some(0.0)).await;
    let mut posts = hung.posts();
    assert!(posts.len() >= 5, "{posts:?}");
    posts.dedup_by_key(|post| post.body.clone());
    assert_eq!((news(&posts), well.posts().len()), (story.map(String::from).into(), 3));
    assert!(!lab.read("daemon.log").contains(KEY));
}

#[tokio::test]
async fn a_blocked_upgrade_is_delayed_once_and_a_failure_is_told() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let (mine, others) = (Receiver::start(Some(200)).await, Receiver::start(Some(200)).await);
    let check = json!({"command": {"run": ["test", "-e", "well"], "when": ["before"]}});
    let mut picky = hook("others", &others);
    picky["rollouts"] = json!(["till"]);
    let lab = lab(&[&member], json!({"checks": [check]}), json!([hook("mine", &mine), picky]));
    let till = rollout("1.0.0", json!({"name": "till", "paused": true, "driver": {"statefulSet": {"name": "till"}}}));
    lab.edit_fleet(|fleet| fleet["rollouts"].as_array_mut().unwrap().push(till));
    let daemon = lab.start_daemon(&[]).await;
    wait_until(async || daemon.metric("notifications_total", &["\"mine\""]).await, |sent| *sent == Some(1.0)).await;
    daemon.kill().await;

    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let daemon = lab.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("one", "Pending").await;
    lab.write("well", "");
    let mut told = news(&mine.wait_for_posts(4).await);
    told[2..].sort();
    assert_eq!(told, ["delayed one", "started one", "failed one", "halted"]);
    wait_until(async || daemon.metric("notifications_pending", &[]).await, |pending| *pending == Some(0.0)).await;
    assert_eq!(news(&others.posts()), [""; 0]);
}

#[tokio::test]
async fn slack_gets_one_message_for_a_whole_rollout_and_its_url_stays_secret() {
    let (a, b) =
        (Member::running(Backend::RealA, "a", "1.0.0").await, Member::running(Backend::RealB, "b", "1.0.0").await);
    let slack = Receiver::start(Some(500)).await;
    let chat = json!({"name": "chat", "slack": {"urlEnv": "CHAT", "groupFor": "1s"}});
    let mut lab = lab(&[&a, &b], json!({}), json!([chat]));
    lab.variables.push(("CHAT", slack.url.clone()));
    let daemon = lab.start_daemon(&[]).await;
    slack.wait_for_posts(1).await;
    slack.status.send_replace(Some(200));
    wait_until(async || daemon.metric("notifications_total", &["\"delivered\""]).await, |sent| *sent == Some(5.0))
        .await;

    let mut posts = slack.posts();
    posts.dedup_by_key(|post| post.body.clone());
    assert_eq!(posts.len(), 1, "{posts:?}");
    assert_contains_all(&posts[0].json()["text"], &["cart 1.1.0 is complete", "succeeded on", "started on"]);
    assert_contains_all(lab.read("daemon.log"), &["Slack answers 500"]);
    assert!(!lab.read("daemon.log").contains("secret-path"));
}

#[tokio::test]
async fn an_incident_is_told_at_once_and_slack_does_not_hold_it() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let (receiver, slack) = (Receiver::start(Some(200)).await, Receiver::start(Some(200)).await);
    let mut picky = hook("incidents", &receiver);
    picky["events"] = json!(["degraded"]);
    let chat = json!({"name": "chat", "slack": {"urlEnv": "CHAT", "groupFor": "1h"}});
    let mut lab = lab(&[&member], json!({}), json!([picky, chat]));
    lab.variables.push(("CHAT", slack.url.clone()));
    let daemon = lab.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Completed").await;

    member.break_pod("cart-1").await;
    let posts = receiver.wait_for_posts(1).await;
    assert_eq!(news(&posts), ["degraded one"]);
    let told = posts[0].json();
    assert_eq!(["phase", "reason", "to"].map(|key| text(&told[key])), ["Upgraded", "Unhealthy", "1.1.0"]);
    assert_contains_all(&told["message"], &["cart-1"]);
    let message = slack.wait_for_posts(1).await[0].json();
    assert_contains_all(&message["text"], &["cart 1.1.0 is UNHEALTHY after its upgrade on one", "cart-1"]);
    assert!(!text(&message["text"]).contains("succeeded"), "{message}");
}

#[tokio::test]
async fn mistakes_in_a_receiver_are_named() {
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
        let refused = lab(&[&member], json!({}), json!([receiver])).run(&["check"]).await;
        assert_eq!(refused.code, 2, "{}", refused.stdout);
        assert_contains_all(refused.stderr, &["notifications[0]", expected]);
    }
}

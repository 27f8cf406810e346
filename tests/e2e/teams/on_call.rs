//! What someone on call needs: what has changed, how to undo it, and what needs a person.

use std::{
    future::ready,
    sync::{Arc, Mutex},
};

use serde_json::json;

use crate::support::{
    assert_contains_all,
    http_server::{HttpServer, json_response},
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
};

#[tokio::test]
async fn why_gives_the_command_that_undoes_a_change_and_status_opens_with_what_needs_a_person() {
    let good = Member::running(Backend::Simulated, "good", "1.0.0").await;
    let bad = Member::running(Backend::Simulated, "bad", "1.0.0").await;
    bad.inject(|faults| faults.crashing = ["1.1.0".into()].into());
    let bodies = Arc::new(Mutex::new(String::new()));
    let received = bodies.clone();
    let receiver = HttpServer::start(false, move |request| {
        received.lock().unwrap().push_str(request.body());
        ready(json_response(200, &json!({})))
    })
    .await;
    let mut env = TestEnv::new(&[&good, &bad], rollout("1.1.0", json!({})));
    env.variables.extend([("FLEETUP_EXTERNAL_URL", "https://example.com/fleetup".into()), ("HOOK", "a-secret".into())]);
    let webhook = json!({"url": receiver.url, "secretEnv": "HOOK"});
    env.edit_fleet(|file| file["notifications"] = json!([{"name": "log", "webhook": webhook}]));
    env.run_once(1).await;
    assert_contains_all(bodies.lock().unwrap().clone(), &["https://example.com/fleetup/#rollout=cart&cluster=bad"]);

    let status = env.run_ok("status").await;
    assert!(
        status.starts_with("Needs a person:\n  cart: Halted") && status.contains("Failed, PodFaulty: bad"),
        "{status}"
    );
    for (filter, expected) in [(["--phase", "failed,RolledBack"], "bad"), (["-l", "name=good"], "good")] {
        let status = env.run_json(&[&["status", "--rollout", "cart"][..], &filter].concat(), 0).await;
        let upgrades = status["rollouts"][0]["upgrades"].as_array().unwrap();
        assert_eq!(upgrades.iter().map(|upgrade| &upgrade["cluster"]).collect::<Vec<_>>(), [expected]);
    }
    assert_eq!(env.run(&["status", "--rollout", "car"]).await.code, 2);

    assert_eq!(env.run_ok("status --phase Upgrading").await.trim(), "No upgrade matches these filters.");

    for member in [&good, &bad] {
        let why = env.run_ok(&format!("why {}", member.name)).await;
        let undo = why.lines().find_map(|line| line.trim().strip_prefix("To undo: fleetup ")).expect(&why);
        let words = shlex::split(undo).unwrap();
        assert_eq!(env.run(&words.iter().map(String::as_str).collect::<Vec<_>>()).await.code, 0);
        env.run_once(1).await;
        assert_eq!(member.versions().await, ["1.0.0"; 3]);
    }
    assert_contains_all(
        env.run_ok("why good").await,
        &["from 1.1.0 to 1.0.0", "No undo: this is a rollback", "a later attempt has followed it"],
    );
    assert_contains_all(env.run_ok("why good --since 0s").await, &["has changed nothing"]);
}

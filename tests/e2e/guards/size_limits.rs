//! Clusters, hubs, checks and programs that send endless data. The daemon runs with its memory capped.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    conformance::scenarios::prepare,
    support::{
        Task, assert_contains_all,
        control_plane::kubeconfig,
        member::{Backend, Member},
        targets::{Fixture, cluster::CommandFixture},
        test_env::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
        wait_until,
    },
};

const MAX_MEMORY_GROWTH_BYTES: u64 = 200 << 20;

/// Maps a request's first line to the start of the response body, and the text that the server then repeats for ever.
type Responder = fn(&str) -> (String, String);

async fn respond(mut socket: TcpStream, respond: Responder) -> std::io::Result<()> {
    let mut request = Vec::with_capacity(8192);
    socket.read_buf(&mut request).await?;
    let (start, repeated) = respond(String::from_utf8_lossy(&request).lines().next().unwrap_or_default());
    socket.write_all(format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{start}").as_bytes()).await?;
    while !repeated.is_empty() {
        socket.write_all(repeated.as_bytes()).await?;
    }
    Ok(())
}

async fn serve(responder: Responder) -> (String, Task) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = Task::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(respond(socket, responder));
        }
    });
    (url, server)
}

fn endless_text(_: &str) -> (String, String) {
    (r#"{"gitVersion": ""#.into(), "x".repeat(1 << 16))
}

fn endless_items(_: &str) -> (String, String) {
    (r#"{"metadata": {}, "items": ["#.into(), "{},".repeat(1 << 14))
}

fn endless_pages(_: &str) -> (String, String) {
    let secret =
        |_| json!({"metadata": {"name": fastrand::u64(..).to_string(), "annotations": {"a": "x".repeat(40_000)}}});
    (
        json!({"metadata": {"continue": "more"}, "items": (0..100).map(secret).collect::<Value>()}).to_string(),
        String::new(),
    )
}

fn memory_bytes(daemon: &Daemon<'_>, key: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap() << 10
}

/// Upgrades a healthy cluster after `edit` has added a source of endless data. Asserts that the status names the size
/// limit, and that the daemon's memory stays bounded.
async fn assert_survives(edit: impl FnOnce(&TestEnv, &Member), expected: &[&str]) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Completed").await;
    let before = memory_bytes(&daemon, "VmHWM");
    let cap = memory_bytes(&daemon, "VmData") + 5 * MAX_MEMORY_GROWTH_BYTES;
    rlimit::prlimit(daemon.pid().try_into().unwrap(), rlimit::Resource::DATA, Some((cap, cap)), None).unwrap();
    env.patch_rollout(json!({"version": "1.1.0"}));
    edit(&env, &member);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let status =
        wait_until(async || daemon.status().await.to_string(), |status| status.contains("over the limit")).await;
    assert_contains_all(status, expected);
    let growth = memory_bytes(&daemon, "VmHWM") - before;
    assert!(growth < MAX_MEMORY_GROWTH_BYTES, "{} MiB", growth >> 20);
}

fn add_cluster(env: &TestEnv, cluster: &Value, user: &Value) {
    env.write("bad.kubeconfig", kubeconfig("bad", cluster, user).to_string());
    let entry = json!({"name": "bad", "kubeconfig": "bad.kubeconfig", "labels": {"namespace": "shop"}});
    env.edit_fleet(|fleet| fleet["clusters"].as_array_mut().unwrap().push(entry));
}

/// Adds the check to a second rollout, so that only that rollout waits for the check.
fn add_check(env: &TestEnv, check: Value) {
    let other = json!({"name": "checked", "driver": {"statefulSet": {"name": "other"}}, "checks": [check]});
    env.edit_fleet(|fleet| fleet["rollouts"].as_array_mut().unwrap().push(rollout("1.1.0", other)));
}

#[tokio::test]
async fn an_endless_response_fails_only_its_own_cluster() {
    let (url, _server) = serve(endless_text).await;
    assert_survives(|env, _| add_cluster(env, &json!({"server": url}), &json!({})), &["server's version", "24 MiB"])
        .await;
}

#[tokio::test]
async fn an_endless_list_fails_only_its_own_hub() {
    for (responder, limit) in [(endless_items as Responder, "20000 items"), (endless_pages, "80 MiB")] {
        let (url, _server) = serve(responder).await;
        let add_hub = |env: &TestEnv, _: &Member| {
            env.write("hub", kubeconfig("hub", &json!({"server": url}), &json!({})).to_string());
            env.edit_fleet(|fleet| fleet["discovery"] = json!([{"argoCd": {"kubeconfig": "hub", "context": "hub"}}]));
        };
        assert_survives(add_hub, &["the hub hub", limit]).await;
    }
}

#[tokio::test]
async fn endless_output_of_an_exec_plugin_fails_only_its_own_cluster() {
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "yes"}});
    assert_survives(|env, member| add_cluster(env, &member.cluster, &plugin), &["exec plugin yes", "1 MiB"]).await;
}

#[tokio::test]
async fn a_check_with_endless_output_is_unknown() {
    let (url, _server) = serve(endless_text).await;
    assert_survives(|env, _| add_check(env, json!({"http": {"url": url}})), &[&url, "8 MiB"]).await;
    assert_survives(|env, _| add_check(env, json!({"command": {"run": ["yes"]}})), &["cannot run yes", "64 MiB"]).await;
}

#[tokio::test]
async fn an_upgrade_command_with_endless_output_is_killed() {
    let (_member, _proxy, env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({"progressDeadline": "1s"})).await;
    env.patch_rollout(json!({"driver": {"command": {"upgrade": ["yes"], "rollback": null}}}));
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed CommandFailed");
    assert_contains_all(&failed["message"], &["over the limit of 64 MiB"]);
}

//! Clusters, hubs, checks and programs that send without end. Each is tried with the daemon's memory capped.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    conformance::{Fixture, kubernetes::Cloud, scenarios::prepare},
    support::{
        Task, assert_contains_all,
        lab::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
        plane::kubeconfig,
        wait_until,
    },
};

const MAX_COST: u64 = 200 << 20;

/// What a server answers to a request's first line: the start of the body, and what it then repeats for ever.
type Answer = fn(&str) -> (String, String);

async fn answer(mut socket: TcpStream, answer: Answer) -> std::io::Result<()> {
    let mut request = Vec::with_capacity(8192);
    socket.read_buf(&mut request).await?;
    let (start, repeated) = answer(String::from_utf8_lossy(&request).lines().next().unwrap_or_default());
    socket.write_all(format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{start}").as_bytes()).await?;
    while !repeated.is_empty() {
        socket.write_all(repeated.as_bytes()).await?;
    }
    Ok(())
}

async fn serve(with: Answer) -> (String, Task) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = Task::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(answer(socket, with));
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

fn bytes(daemon: &Daemon<'_>, key: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap() << 10
}

/// Upgrades a good cluster while `edit` has added a party that floods, and waits until the status names the limit.
async fn survives(edit: impl FnOnce(&TestEnv, &Member), expected: &[&str]) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_run("Completed").await;
    let (before, cap) = (bytes(&daemon, "VmHWM"), bytes(&daemon, "VmData") + 5 * MAX_COST);
    rlimit::prlimit(daemon.pid().try_into().unwrap(), rlimit::Resource::DATA, Some((cap, cap)), None).unwrap();
    lab.patch_rollout(json!({"version": "1.1.0"}));
    edit(&lab, &member);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let status =
        wait_until(async || daemon.status().await.to_string(), |status| status.contains("over the limit")).await;
    assert_contains_all(status, expected);
    let cost = bytes(&daemon, "VmHWM") - before;
    assert!(cost < MAX_COST, "{} MiB", cost >> 20);
}

fn add_cluster(lab: &TestEnv, cluster: &Value, user: &Value) {
    lab.write("bad.kubeconfig", kubeconfig("bad", cluster, user).to_string());
    let entry = json!({"name": "bad", "kubeconfig": "bad.kubeconfig", "labels": {"namespace": "shop"}});
    lab.edit_fleet(|fleet| fleet["clusters"].as_array_mut().unwrap().push(entry));
}

/// In a rollout of its own, which waits for it.
fn add_check(lab: &TestEnv, check: Value) {
    let other = json!({"name": "checked", "driver": {"statefulSet": {"name": "other"}}, "checks": [check]});
    lab.edit_fleet(|fleet| fleet["rollouts"].as_array_mut().unwrap().push(rollout("1.1.0", other)));
}

#[tokio::test]
async fn a_member_that_answers_without_end_fails_alone() {
    let (url, _server) = serve(endless_text).await;
    survives(|lab, _| add_cluster(lab, &json!({"server": url}), &json!({})), &["server's version", "24 MiB"]).await;
}

#[tokio::test]
async fn a_hub_whose_list_has_no_end_fails_alone() {
    for (with, limit) in [(endless_items as Answer, "20000 items"), (endless_pages, "80 MiB")] {
        let (url, _server) = serve(with).await;
        let add_hub = |lab: &TestEnv, _: &Member| {
            lab.write("hub", kubeconfig("hub", &json!({"server": url}), &json!({})).to_string());
            lab.edit_fleet(|fleet| fleet["discovery"] = json!([{"argoCd": {"kubeconfig": "hub", "context": "hub"}}]));
        };
        survives(add_hub, &["the hub hub", limit]).await;
    }
}

#[tokio::test]
async fn an_exec_plugin_that_prints_without_end_fails_alone() {
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "yes"}});
    survives(|lab, member| add_cluster(lab, &member.cluster, &plugin), &["exec plugin yes", "1 MiB"]).await;
}

#[tokio::test]
async fn a_check_that_sends_without_end_is_unknown() {
    let (url, _server) = serve(endless_text).await;
    survives(|lab, _| add_check(lab, json!({"http": {"url": url}})), &[&url, "8 MiB"]).await;
    survives(|lab, _| add_check(lab, json!({"command": {"run": ["yes"]}})), &["cannot run yes", "64 MiB"]).await;
}

#[tokio::test]
async fn a_program_that_prints_without_end_is_killed() {
    let (_member, _tap, lab) =
        prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({"progressDeadline": "1s"})).await;
    lab.patch_rollout(json!({"driver": {"command": {"upgrade": ["yes"], "rollback": null}}}));
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed CommandFailed");
    assert_contains_all(&failed["message"], &["over the limit of 64 MiB"]);
}

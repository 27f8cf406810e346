//! What one client can take from the daemon, and what the daemon never gives away.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{
    WAIT_TIMEOUT, assert_contains_all,
    lab::{TestEnv, http_client, rollout, upgrade},
    member::{Backend, Member},
    plane,
    server::HttpServer,
    wait_until,
};

/// All that comes back until the daemon hangs up.
async fn answer_to(address: &str, parts: &[&str]) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).await.unwrap(), Vec::new());
    for (index, part) in parts.iter().enumerate() {
        if index > 0 {
            socket.read_buf(&mut answer).await.unwrap();
        }
        socket.write_all(part.as_bytes()).await.unwrap();
    }
    tokio::time::timeout(WAIT_TIMEOUT, socket.read_to_end(&mut answer)).await.expect("the daemon should hang up").ok();
    String::from_utf8_lossy(&answer).into()
}

#[tokio::test]
async fn a_proxy_that_speaks_http_1_0_gets_the_status_without_chunks() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "UpToDate").await;
    let request = format!(
        "GET /api/v1/status HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n\r\n",
        lab.read(".fleetup/token").trim()
    );
    let answer = answer_to(&daemon.address, &[&request]).await;
    let status: serde_json::Value = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(status["clusters"][0]["name"], "one");
}

#[tokio::test]
async fn large_bodies_slow_clients_and_too_many_streams_are_turned_away() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    let (address, token) = (&daemon.address, lab.read(".fleetup/token"));
    let pause = http_client().post(format!("http://{address}/api/v1/pause")).bearer_auth(token.trim());
    let large = pause.body(json!({"reason": "x".repeat(70_000)}).to_string()).send().await.unwrap();
    assert_eq!(large.status(), 413);
    assert_contains_all(large.text().await.unwrap(), &["64 KiB"]);

    let open = async || daemon.request("/api/v1/events/stream").send().await.unwrap();
    let mut streams = futures::future::join_all((0..64).map(|_| open())).await;
    assert!(streams.iter().all(|stream| stream.status() == 200));
    assert_eq!(open().await.status(), 429);
    streams.truncate(1);
    wait_until(async || open().await.status(), |status| *status == 200).await;

    let post = format!(
        "POST /api/v1/pause HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\nContent-Length: 9\r\n\r\n{{",
        token.trim()
    );
    let (half, whole) = ("GET /healthz HTTP/1.1\r\nHost: ", "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let slow: [&[&str]; 3] = [&[half], &[&post], &[whole, half]];
    let answers = futures::future::join_all(slow.map(|parts| answer_to(address, parts))).await;
    assert_eq!(answers.iter().map(|answer| &answer[9..12]).collect::<Vec<_>>(), ["408", "408", "200"]);

    // A stream that is read outlasts them.
    assert!(daemon.status().await["paused"].is_null());
    lab.run_ok("pause --all").await;
    while !String::from_utf8_lossy(&streams[0].chunk().await.unwrap().unwrap()).contains("Pause") {}
}

#[tokio::test]
async fn no_credential_is_in_a_log_an_answer_a_metric_or_the_store() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let mut lab = TestEnv::empty();
    ["one", "echo", "plugin", "proxy", "broken"].into_iter().for_each(|name| lab.add_cluster(name, &member));
    let echo = HttpServer::start(true, |request| {
        let quoted = request.headers()["authorization"].to_str().unwrap().replace("Bearer", "authorization: ");
        std::future::ready(http::Response::builder().status(502).body(quoted).unwrap())
    })
    .await;
    lab.write("echo.crt", &echo.ca_pem);
    let printed = json!({"status": {"token": "hush-printed"}});
    lab.write(
        "plugin",
        format!(
            "#!/bin/sh\necho '{printed}'\necho \"denied hush-printed $KEY $FLEETUP_OURS $API_TOKEN\" >&2\nexit 1\n"
        ),
    );
    fs::set_permissions(lab.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": lab.path("plugin"), "env": [{"name": "KEY", "value": "hush-variable"}]});
    for (name, cluster, user) in [
        ("echo", json!({"server": echo.url, "certificate-authority": "echo.crt"}), json!({"token": "hush-echoed"})),
        ("plugin", member.cluster.clone(), json!({"exec": plugin})),
        (
            "proxy",
            json!({"server": member.cluster["server"], "proxy-url": echo.url.replace("https://", "ftp://me:hush-proxy@")}),
            json!({}),
        ),
        ("broken", member.cluster.clone(), json!({"client-key-data": "hush-key", "client-certificate-data": "AAAA"})),
    ] {
        lab.write(&format!("{name}.kubeconfig"), plane::kubeconfig(name, &cluster, &user).to_string());
    }
    let command = json!({"upgrade": ["sh", "-c", "cat $KUBECONFIG; exit 1"], "verify": "controlPlane"});
    let leaky = json!({"name": "leaky", "version": "1.35", "selector": "name=one", "driver": {"command": command}});
    lab.write_fleet(&[rollout("1.1.0", json!({})), leaky]);
    lab.variables.extend([("RUST_LOG", "debug".into()), ("FLEETUP_OURS", "hush-setting".into())]);

    let daemon = lab.start_daemon(&[]).await;
    let has_failed = |status: &serde_json::Value| status["rollouts"][1]["upgrades"][0]["reason"] == "CommandFailed";
    let status =
        wait_until(async || daemon.status().await, |it| has_failed(it) && upgrade(it, "one")["phase"] == "Upgraded")
            .await;
    assert_contains_all(
        &status,
        &["authorization:  [hidden]", "denied [hidden] [hidden]", "certificate-authority-data"],
    );
    daemon.request("/api/v1/whoami").bearer_auth("hush-guess").send().await.unwrap();
    lab.write("settings.toml", "tokens = [{name = 'ops', role = 'operator', env = 'API_TOKEN'}]");
    let planned = lab.command(&["plan", "--settings", "settings.toml"]).env("API_TOKEN", "hush-api").output().await;
    let planned = planned.map(|it| String::from_utf8([it.stdout, it.stderr].concat()).unwrap()).unwrap();
    assert_contains_all(&planned, &["denied"]);
    let mut said = vec![planned, lab.run_ok("state export").await, lab.read("daemon.log")];
    for path in ["/metrics", "/api/v1/status", "/api/v1/history?limit=1000"] {
        said.push(daemon.text(path).await);
    }
    for secret in ["hush-", member.user["token"].as_str().unwrap(), lab.read(".fleetup/token").trim()] {
        assert_eq!(said.iter().flat_map(|text| text.lines()).find(|line| line.contains(secret)), None);
    }
}

//! The limits on HTTP clients, and the redaction of credentials.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{
    WAIT_TIMEOUT, assert_contains_all, control_plane,
    http_server::HttpServer,
    member::{Backend, Member},
    test_env::{TestEnv, http_client, rollout, upgrade},
    wait_until,
};

/// Sends the parts over one connection, and returns all that the daemon sends until it closes the connection.
async fn send_raw(address: &str, parts: &[&str]) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let mut response = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        if index > 0 {
            socket.read_buf(&mut response).await.unwrap();
        }
        socket.write_all(part.as_bytes()).await.unwrap();
    }
    tokio::time::timeout(WAIT_TIMEOUT, socket.read_to_end(&mut response))
        .await
        .expect("the daemon should hang up")
        .ok();
    String::from_utf8_lossy(&response).into()
}

#[tokio::test]
async fn an_http_1_0_client_gets_the_status_without_chunked_encoding() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "UpToDate").await;
    let request = format!(
        "GET /api/v1/status HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n\r\n",
        env.read(".fleetup/token").trim()
    );
    let response = send_raw(&daemon.address, &[&request]).await;
    let status: serde_json::Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(status["clusters"][0]["name"], "one");
}

#[tokio::test]
async fn large_bodies_slow_clients_and_too_many_streams_are_rejected() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    let address = &daemon.address;
    let token = env.read(".fleetup/token");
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
    let half = "GET /healthz HTTP/1.1\r\nHost: ";
    let whole = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n";
    let slow: [&[&str]; 3] = [&[half], &[&post], &[whole, half]];
    let responses = futures::future::join_all(slow.map(|parts| send_raw(address, parts))).await;
    assert_eq!(responses.iter().map(|response| &response[9..12]).collect::<Vec<_>>(), ["408", "408", "200"]);

    // An event stream that is being read stays open for longer than the slow clients did.
    assert!(daemon.status().await["paused"].is_null());
    env.run_ok("pause --all").await;
    while !String::from_utf8_lossy(&streams[0].chunk().await.unwrap().unwrap()).contains("Pause") {}
}

#[tokio::test]
async fn no_credential_appears_in_logs_responses_metrics_or_the_store() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let mut env = TestEnv::empty();
    for name in ["one", "echo", "plugin", "proxy", "broken"] {
        env.add_cluster(name, &member);
    }
    let echo = HttpServer::start(true, |request| {
        let quoted = request.headers()["authorization"].to_str().unwrap().replace("Bearer", "authorization: ");
        std::future::ready(http::Response::builder().status(502).body(quoted).unwrap())
    })
    .await;
    env.write("echo.crt", &echo.ca_pem);
    let printed = json!({"status": {"token": "hush-printed"}});
    env.write(
        "plugin",
        format!(
            "#!/bin/sh\necho '{printed}'\necho \"denied hush-printed $KEY $FLEETUP_OURS $API_TOKEN\" >&2\nexit 1\n"
        ),
    );
    fs::set_permissions(env.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": env.path("plugin"), "env": [{"name": "KEY", "value": "hush-variable"}]});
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
        env.write(&format!("{name}.kubeconfig"), control_plane::kubeconfig(name, &cluster, &user).to_string());
    }
    let command = json!({"upgrade": ["sh", "-c", "cat $KUBECONFIG; exit 1"], "verify": "controlPlane"});
    let leaky = json!({"name": "leaky", "version": "1.35", "selector": "name=one", "driver": {"command": command}});
    env.write_fleet(&[rollout("1.1.0", json!({})), leaky]);
    env.variables.extend([("RUST_LOG", "debug".into()), ("FLEETUP_OURS", "hush-setting".into())]);

    let daemon = env.start_daemon(&[]).await;
    let has_failed = |status: &serde_json::Value| status["rollouts"][1]["upgrades"][0]["reason"] == "CommandFailed";
    let status = wait_until(
        async || daemon.status().await,
        |status| has_failed(status) && upgrade(status, "one")["phase"] == "Upgraded",
    )
    .await;
    assert_contains_all(
        &status,
        &["authorization:  [hidden]", "denied [hidden] [hidden]", "certificate-authority-data"],
    );
    daemon.request("/api/v1/whoami").bearer_auth("hush-guess").send().await.unwrap();
    env.write("settings.toml", "tokens = [{name = 'ops', role = 'operator', env = 'API_TOKEN'}]");
    let planned = env.command(&["plan", "--settings", "settings.toml"]).env("API_TOKEN", "hush-api").output().await;
    let planned = planned.map(|output| String::from_utf8([output.stdout, output.stderr].concat()).unwrap()).unwrap();
    assert_contains_all(&planned, &["denied"]);
    let mut outputs = vec![planned, env.run_ok("state export").await, env.read("daemon.log")];
    for path in ["/metrics", "/api/v1/status", "/api/v1/history?limit=1000"] {
        outputs.push(daemon.text(path).await);
    }
    for secret in ["hush-", member.user["token"].as_str().unwrap(), env.read(".fleetup/token").trim()] {
        assert_eq!(outputs.iter().flat_map(|text| text.lines()).find(|line| line.contains(secret)), None);
    }
}

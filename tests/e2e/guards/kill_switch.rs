//! `pause --all` reaches the intended daemon, and tokens are never sent in the clear.

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
    wait_until,
};

#[tokio::test]
async fn pause_all_with_listen_pauses_that_daemon_and_never_an_old_store_in_the_folder() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.run_once(0).await;
    let daemon = env.spawn_daemon(&mut env.command(&["run", "--state", "real"]));
    wait_until(async || daemon.is_ready().await, |ready| *ready).await;
    let address = daemon.address.clone();

    let refused = env.run(&["pause", "--all", "--listen", &address]).await;
    assert_eq!((refused.code, refused.stdout.as_str()), (1, ""));
    assert_contains_all(refused.stderr, &["401", "--state .fleetup"]);
    let by_variable = env.command(&["pause", "--all"]).env("FLEETUP_LISTEN", &address).output().await.unwrap();
    assert_eq!(by_variable.status.code(), Some(1));
    env.run_ok(&format!("pause --all --listen {address} --token-file real/token")).await;
    assert!(daemon.status().await["paused"].is_object());

    daemon.kill().await;
    let refused = env.run(&["pause", "--all", "--listen", &address]).await;
    assert_eq!((refused.code, refused.stderr.contains("no daemon answers")), (1, true));
    assert!(env.run_json(&["status"], 0).await["paused"].is_null());
}

#[tokio::test]
async fn idle_and_slow_clients_do_not_block_a_pause_health_probes_or_an_event_stream() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    let mut stream = daemon.request("/api/v1/events/stream").send().await.unwrap();
    let mut clients = Vec::new();
    for index in 0..400 {
        let mut socket = TcpStream::connect(&daemon.address).await.unwrap();
        socket.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
        assert!(socket.read_buf(&mut Vec::new()).await.unwrap() > 0, "client {index} got no answer");
        if index % 2 == 0 {
            socket.write_all(b"GET /healthz HT").await.unwrap();
        }
        clients.push(socket);
    }
    env.run_ok("pause --all").await;
    env.run_ok("health").await;
    while !String::from_utf8_lossy(&stream.chunk().await.unwrap().unwrap()).contains("Pause") {}
    // The last client's connection is still open, which proves that the room was not made by a timeout.
    let last = clients.last_mut().unwrap();
    last.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
    assert!(last.read_buf(&mut Vec::new()).await.unwrap() > 0);
}

#[tokio::test]
async fn a_short_token_is_refused_and_no_token_is_sent_in_the_clear() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.write("settings.toml", "tokens = [{name = 'ops', role = 'operator', file = 'token'}]");
    for token in ["x", "demo", "fifteen-letters"] {
        env.write("token", token);
        let refused = env.run(&["run", "--once", "--settings", "settings.toml"]).await;
        assert_eq!((refused.code, refused.stderr.contains("at least 16 characters")), (2, true));
    }
    let refused = env.run(&["pause", "--all", "--server", "http://fleetup.invalid", "--token-file", "token"]).await;
    assert_eq!((refused.code, refused.stderr.contains("no token is sent")), (2, true));
}

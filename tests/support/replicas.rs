//! Daemons that share a PostgreSQL, and a failover between two daemons.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{
    member::{Backend, Member},
    postgres::Database,
    tcp_proxy::TcpProxy,
    test_env::{Daemon, TestEnv, rollout},
    wait_until,
};

pub const TOKEN: &str = "an-operators-secret";

/// Writes a settings file with an operator's token, and returns the flags that every replica needs beside `--state`.
pub fn write_token_settings(env: &TestEnv) -> [&'static str; 2] {
    env.write("token", TOKEN);
    env.write("settings.toml", "tokens = [{name = 'ops', role = 'operator', file = 'token'}]");
    ["--settings", "settings.toml"]
}

pub async fn start_replica<'a>(env: &'a TestEnv, url: &str, args: &[&str]) -> Daemon<'a> {
    let daemon = env.spawn_daemon(
        env.command(&[&["run"], &write_token_settings(env)[..], args].concat()).env("FLEETUP_STATE", url),
    );
    wait_until(async || daemon.is_ready().await, |ready| *ready).await;
    daemon
}

/// A way in which the leader is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaderLoss {
    Killed,
    Frozen,
    Isolated,
    Stopped,
}

/// Loses the leader in mid-upgrade, and returns how long it took until the standby had renewed the target's Lease.
pub async fn fail_over(backend: Backend, loss: LeaderLoss) -> Duration {
    let member = Member::running(backend, "one", "1.0.0").await;
    let database = Database::create().await;
    member.hang_pods_on("1.1.0");
    let pods = member.log_pods().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let proxy = TcpProxy::start(database.port).await;
    let first = start_replica(&env, &database.url_through(proxy.port), &[]).await;
    let second = start_replica(&env, &database.url(), &[]).await;
    member.wait_for_pod_on("1.1.0").await;
    let started = second.wait_for_upgrade("one", "Upgrading").await["startedAt"].clone();
    assert_eq!([first.is_leader().await, second.is_leader().await], [true, false]);
    assert_eq!(second.metric("upgrades_total", &[]).await, None);

    let lost = Instant::now();
    match loss {
        LeaderLoss::Killed => first.signal("KILL").await,
        LeaderLoss::Frozen => first.signal("STOP").await,
        LeaderLoss::Stopped => first.signal("TERM").await,
        LeaderLoss::Isolated => proxy.set_partitioned(true),
    }
    wait_until(async || second.metric("api_requests_total", &["update", "\"ok\""]).await, |count| *count > Some(0.0))
        .await;
    let took = lost.elapsed();
    match loss {
        LeaderLoss::Frozen => first.signal("CONT").await,
        LeaderLoss::Isolated => {
            assert!(!first.is_ready().await && !first.is_leader().await);
            proxy.set_partitioned(false);
        }
        LeaderLoss::Killed | LeaderLoss::Stopped => {}
    }
    member.unhang_pods();
    assert_eq!(second.wait_for_upgrade("one", "Upgraded").await["startedAt"], started);
    assert_eq!(pods.history().await.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"]);
    assert_eq!(second.metric("upgrades_total", &[]).await, Some(1.0));
    if matches!(loss, LeaderLoss::Frozen | LeaderLoss::Isolated) {
        wait_until(async || first.is_ready().await, |ready| *ready).await;
        assert_eq!(
            first.metric("api_requests_total", &["\"evict\""]).await,
            Some(1.0),
            "the old leader must not evict another pod"
        );
        assert_eq!(first.metric("upgrades_total", &[]).await, None);
    }
    took
}

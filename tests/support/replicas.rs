//! Daemons that share a PostgreSQL, and a failover between two.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{
    cable::TcpProxy,
    lab::{Daemon, TestEnv, rollout},
    member::{Backend, Member},
    postgres::Database,
    wait_until,
};

pub const TOKEN: &str = "an-operators-secret";

/// The flags that every replica needs beside `--state`.
pub fn write_token_settings(lab: &TestEnv) -> [&'static str; 2] {
    lab.write("token", TOKEN);
    lab.write("settings.toml", "tokens = [{name = 'ops', role = 'operator', file = 'token'}]");
    ["--settings", "settings.toml"]
}

pub async fn start_replica<'a>(lab: &'a TestEnv, url: &str, args: &[&str]) -> Daemon<'a> {
    let daemon = lab.spawn_daemon(
        lab.command(&[&["run"], &write_token_settings(lab)[..], args].concat()).env("FLEETUP_STATE", url),
    );
    wait_until(async || daemon.is_ready().await, |ready| *ready).await;
    daemon
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaderLoss {
    Killed,
    Frozen,
    Isolated,
    Stopped,
}

/// Loses the leader in mid-upgrade, and returns how long it took until the other had renewed the target's Lease.
pub async fn fail_over(backend: Backend, loss: LeaderLoss) -> Duration {
    let (member, database) = (Member::running(backend, "one", "1.0.0").await, Database::create().await);
    member.hang_pods_on("1.1.0");
    let (pods, lab) = (member.log_pods().await, TestEnv::new(&[&member], rollout("1.1.0", json!({}))));
    let cable = TcpProxy::start(database.port).await;
    let first = start_replica(&lab, &database.url_through(cable.port), &[]).await;
    let second = start_replica(&lab, &database.url(), &[]).await;
    member.wait_for_pod_on("1.1.0").await;
    let started = second.wait_for_upgrade("one", "Upgrading").await["startedAt"].clone();
    assert_eq!([first.is_leader().await, second.is_leader().await], [true, false]);
    assert_eq!(second.metric("upgrades_total", &[]).await, None);

    let lost = Instant::now();
    match loss {
        LeaderLoss::Killed => first.signal("KILL").await,
        LeaderLoss::Frozen => first.signal("STOP").await,
        LeaderLoss::Stopped => first.signal("TERM").await,
        LeaderLoss::Isolated => cable.set_partitioned(true),
    }
    wait_until(async || second.metric("api_requests_total", &["update", "\"ok\""]).await, |count| *count > Some(0.0))
        .await;
    let took = lost.elapsed();
    match loss {
        LeaderLoss::Frozen => first.signal("CONT").await,
        LeaderLoss::Isolated => {
            assert!(!first.is_ready().await && !first.is_leader().await);
            cable.set_partitioned(false);
        }
        LeaderLoss::Killed | LeaderLoss::Stopped => {}
    }
    member.unhang_pods();
    assert_eq!(second.wait_for_upgrade("one", "Upgraded").await["startedAt"], started);
    assert_eq!(pods.history().await.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"]);
    assert_eq!(second.metric("upgrades_total", &[]).await, Some(1.0));
    if matches!(loss, LeaderLoss::Frozen | LeaderLoss::Isolated) {
        wait_until(async || first.is_ready().await, |ready| *ready).await;
        assert_eq!(first.metric("api_requests_total", &["\"evict\""]).await, Some(1.0), "the old leader has written");
        assert_eq!(first.metric("upgrades_total", &[]).await, None);
    }
    took
}

//! Daemons that share a PostgreSQL, and a failover between two.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{
    cable::Cable,
    lab::{Daemon, Lab, rollout},
    member::{Backend, Member},
    postgres::Database,
    until,
};

pub const TOKEN: &str = "an-operators-secret";

/// The flags that every replica needs beside `--state`.
pub fn with_tokens(lab: &Lab) -> [&'static str; 2] {
    lab.write("token", TOKEN);
    lab.write("settings.toml", "tokens = [{name = 'ops', role = 'operator', file = 'token'}]");
    ["--settings", "settings.toml"]
}

pub async fn replica<'a>(lab: &'a Lab, url: &str, args: &[&str]) -> Daemon<'a> {
    let daemon = lab.launch(lab.command(&[&["run"], &with_tokens(lab)[..], args].concat()).env("FLEETUP_STATE", url));
    until(async || daemon.is_ready().await, |ready| *ready).await;
    daemon
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Killed,
    Frozen,
    Isolated,
    Stopped,
}

/// Loses the leader in mid-upgrade, and returns how long it took until the other had renewed the target's Lease.
pub async fn fail_over(backend: Backend, loss: Loss) -> Duration {
    let (member, database) = (Member::running(backend, "one", "1.0.0").await, Database::create().await);
    member.hang("1.1.0");
    let (pods, lab) = (member.log_pods().await, Lab::new(&[&member], rollout("1.1.0", json!({}))));
    let cable = Cable::to(database.port).await;
    let first = replica(&lab, &database.url_through(cable.port), &[]).await;
    let second = replica(&lab, &database.url(), &[]).await;
    member.has_a_pod_on("1.1.0").await;
    let started = second.sees("one", "Upgrading").await["startedAt"].clone();
    assert_eq!([first.leads().await, second.leads().await], [true, false]);
    assert_eq!(second.metric("upgrades_total", &[]).await, None);

    let lost = Instant::now();
    match loss {
        Loss::Killed => first.signal("KILL").await,
        Loss::Frozen => first.signal("STOP").await,
        Loss::Stopped => first.signal("TERM").await,
        Loss::Isolated => cable.pull(true),
    }
    until(async || second.metric("api_requests_total", &["update", "\"ok\""]).await, |count| *count > Some(0.0)).await;
    let took = lost.elapsed();
    match loss {
        Loss::Frozen => first.signal("CONT").await,
        Loss::Isolated => {
            assert!(!first.is_ready().await && !first.leads().await);
            cable.pull(false);
        }
        Loss::Killed | Loss::Stopped => {}
    }
    member.release();
    assert_eq!(second.sees("one", "Upgraded").await["startedAt"], started);
    assert_eq!(pods.seen().await.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"]);
    assert_eq!(second.metric("upgrades_total", &[]).await, Some(1.0));
    if matches!(loss, Loss::Frozen | Loss::Isolated) {
        until(async || first.is_ready().await, |ready| *ready).await;
        assert_eq!(first.metric("api_requests_total", &["\"evict\""]).await, Some(1.0), "the old leader has written");
        assert_eq!(first.metric("upgrades_total", &[]).await, None);
    }
    took
}

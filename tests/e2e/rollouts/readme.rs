//! The README's fleet file, with a slow check added and every timer at its default.

use std::{fs, time::Duration};

use fleetup::sim::workload;
use tokio::time::Instant;

use crate::support::{
    WAIT_TIMEOUT, control_plane,
    member::{Backend, Member},
    programs::ROOT,
    test_env::{Daemon, TestEnv, phase_and_reason},
};

const SLOW_CHECK: &str = "    checks:\n      - command: {run: [sleep, \"8\"]}\n";

/// For a test that only waits for the soak to end. The soak is longer than a run of the slow check.
const SHORT_SOAK: &str = "15s";
/// For a test that must cause a fault, and see it noticed, before the soak ends.
const LONG_SOAK: &str = "40s";

/// The example's soak of one hour is shortened to `default`. `FLEETUP_TEST_SOAK=1h` restores the full soak.
fn soak(default: &str) -> String {
    std::env::var("FLEETUP_TEST_SOAK").unwrap_or_else(|_| default.into())
}

/// The example names one namespace, so its two clusters are two API servers.
async fn example(namespace: &str, default_soak: &str) -> (TestEnv, [Member; 2]) {
    let members = [
        Member::in_namespace(Backend::RealA, "dev-1", namespace.into()).await,
        Member::in_namespace(Backend::RealB, "prod-1", namespace.into()).await,
    ];
    let mut env = TestEnv::empty();
    for member in &members {
        member.deploy(workload::stateful_set("bookie", "pravega/bookkeeper:4.17.0", 3)).await;
        env.write(&member.name, control_plane::kubeconfig(&member.name, &member.cluster, &member.user).to_string());
    }
    env.variables.push(("KUBECONFIG", format!("{}:{}", env.path("dev-1").display(), env.path("prod-1").display())));
    let readme = fs::read_to_string(format!("{ROOT}/README.md")).unwrap();
    let file = readme.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    assert!(file.contains("soak: 1h") && file.contains("namespace: pravega"));
    let file = file
        .replace("soak: 1h", &format!("soak: {}", soak(default_soak)))
        .replace("namespace: pravega", &format!("namespace: {namespace}"));
    env.write("fleet.yaml", file + SLOW_CHECK);
    (env, members)
}

/// Like [`Daemon::wait_for_run`], with a longer timeout because the default timers are long.
async fn wait_long_for_run(daemon: &Daemon<'_>, expected: &str) {
    let deadline = Instant::now() + humantime::parse_duration(&soak(LONG_SOAK)).unwrap() + 4 * WAIT_TIMEOUT;
    while phase_and_reason(&daemon.status().await["rollouts"][0]) != expected {
        assert!(Instant::now() < deadline, "{:#}", daemon.status().await);
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn images(member: &Member) -> Vec<String> {
    member.pods().list(&Default::default()).await.unwrap().iter().map(crate::support::pod_log::tag).collect()
}

#[tokio::test]
async fn a_good_version_goes_from_the_canary_to_production() {
    let (env, [_dev, prod]) = example("pravega-good", SHORT_SOAK).await;
    let daemon = env.start_daemon(&[]).await;
    wait_long_for_run(&daemon, "Progressing WaitingForApproval").await;
    env.run_ok("approve bookies --wave prod").await;
    wait_long_for_run(&daemon, "Completed").await;
    assert_eq!(images(&prod).await, ["4.17.1"; 3]);
}

#[tokio::test]
async fn a_version_that_starts_to_crash_in_its_soak_stops_at_the_canary() {
    let (env, [dev, prod]) = example("pravega-bad", LONG_SOAK).await;
    let daemon = env.start_daemon(&[]).await;
    wait_long_for_run(&daemon, "Progressing Soaking").await;
    env.run_ok("approve bookies --wave prod").await;
    dev.inject(|faults| {
        faults.crash_every_ms.insert("4.17.1".into(), 4000);
    });
    wait_long_for_run(&daemon, "Progressing UpgradedUnhealthy").await;
    // The failure comes after the ten minutes of `failAfter`, so the test waits for it only with the full soak.
    if soak(LONG_SOAK) == "1h" {
        wait_long_for_run(&daemon, "Halted Halted").await;
        daemon.wait_for_upgrade("dev-1", "RolledBack SoakFailed").await;
    }
    assert_eq!(images(&prod).await, ["4.17.0"; 3]);
    prod.assert_only_read().await;
}

#[tokio::test]
async fn a_version_that_crashes_at_once_is_rolled_back_on_the_canary() {
    let (env, [dev, prod]) = example("pravega-crash", LONG_SOAK).await;
    dev.inject(|faults| {
        faults.crash_every_ms.insert("4.17.1".into(), 4000);
    });
    let daemon = env.start_daemon(&[]).await;
    wait_long_for_run(&daemon, "Halted Halted").await;
    daemon.wait_for_upgrade("dev-1", "RolledBack PodFaulty").await;
    assert_eq!(images(&dev).await, ["4.17.0"; 3]);
    prod.assert_only_read().await;
}

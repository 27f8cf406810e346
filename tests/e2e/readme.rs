//! The README's fleet file as it stands, with a slow check added and every timer at its default.

use std::{fs, time::Duration};

use fleetup::sim::workload;
use tokio::time::Instant;

use crate::support::{
    WAIT_TIMEOUT,
    lab::{Daemon, TestEnv, phase_and_reason},
    member::{Backend, Member},
    plane,
    programs::ROOT,
};

const SLOW_CHECK: &str = "    checks:\n      - command: {run: [sleep, \"8\"]}\n";

/// The example's hour of soak is cut short, unless `FLEETUP_TEST_SOAK=1h` gives it back.
fn soak() -> String {
    std::env::var("FLEETUP_TEST_SOAK").unwrap_or_else(|_| "40s".into())
}

/// The example names one namespace, so its two clusters are two API servers.
async fn example(namespace: &str) -> (TestEnv, [Member; 2]) {
    let members = [
        Member::in_namespace(Backend::RealA, "dev-1", namespace.into()).await,
        Member::in_namespace(Backend::RealB, "prod-1", namespace.into()).await,
    ];
    let mut lab = TestEnv::empty();
    for member in &members {
        member.deploy(workload::stateful_set("bookie", "pravega/bookkeeper:4.17.0", 3)).await;
        lab.write(&member.name, plane::kubeconfig(&member.name, &member.cluster, &member.user).to_string());
    }
    lab.variables.push(("KUBECONFIG", format!("{}:{}", lab.path("dev-1").display(), lab.path("prod-1").display())));
    let readme = fs::read_to_string(format!("{ROOT}/README.md")).unwrap();
    let file = readme.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    assert!(file.contains("soak: 1h") && file.contains("namespace: pravega"));
    let file = file
        .replace("soak: 1h", &format!("soak: {}", soak()))
        .replace("namespace: pravega", &format!("namespace: {namespace}"));
    lab.write("fleet.yaml", file + SLOW_CHECK);
    (lab, members)
}

/// Default timers outlast the patience of other tests.
async fn run_comes_to(daemon: &Daemon<'_>, expected: &str) {
    let deadline = Instant::now() + humantime::parse_duration(&soak()).unwrap() + 4 * WAIT_TIMEOUT;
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
    let (lab, [_dev, prod]) = example("pravega-good").await;
    let daemon = lab.start_daemon(&[]).await;
    run_comes_to(&daemon, "Progressing WaitingForApproval").await;
    lab.run_ok("approve bookies --wave prod").await;
    run_comes_to(&daemon, "Completed").await;
    assert_eq!(images(&prod).await, ["4.17.1"; 3]);
}

#[tokio::test]
async fn a_version_that_starts_to_crash_in_its_soak_stops_at_the_canary() {
    let (lab, [dev, prod]) = example("pravega-bad").await;
    let daemon = lab.start_daemon(&[]).await;
    run_comes_to(&daemon, "Progressing Soaking").await;
    lab.run_ok("approve bookies --wave prod").await;
    dev.inject(|faults| _ = faults.crash_every_ms.insert("4.17.1".into(), 4000));
    run_comes_to(&daemon, "Progressing UpgradedUnhealthy").await;
    // The verdict takes the ten minutes of `failAfter`, so it is awaited only in the long form.
    if soak() == "1h" {
        run_comes_to(&daemon, "Halted Halted").await;
        daemon.wait_for_upgrade("dev-1", "RolledBack SoakFailed").await;
    }
    assert_eq!(images(&prod).await, ["4.17.0"; 3]);
    prod.assert_only_read().await;
}

#[tokio::test]
async fn a_version_that_crashes_at_once_is_rolled_back_on_the_canary() {
    let (lab, [dev, prod]) = example("pravega-crash").await;
    dev.inject(|faults| _ = faults.crash_every_ms.insert("4.17.1".into(), 4000));
    let daemon = lab.start_daemon(&[]).await;
    run_comes_to(&daemon, "Halted Halted").await;
    daemon.wait_for_upgrade("dev-1", "RolledBack PodFaulty").await;
    assert_eq!(images(&dev).await, ["4.17.0"; 3]);
    prod.assert_only_read().await;
}

//! The current daemon takes over from a release that was killed with upgrades in flight.

use std::{collections::BTreeMap, fs};

use fleetup::sim::remote::{items, text};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{
    RELEASE, Release, WEBHOOK, assert_keeps_pinned_values,
    clusters::{self, Renames},
    names, stores, upgrade_of, wait_for_upgrade,
};
use crate::support::{
    member::{Backend, Member, STATEFUL_SET_PATH},
    pod_log::PodLog,
    postgres::Database,
    receiver::Receiver,
    replicas::start_replica,
    test_env::{Daemon, TestEnv, phase_and_reason},
    wait_until,
};

/// A cluster, the phase and reason that the cluster reaches, and every pod that is taken down on the way.
type Outcome = (&'static str, &'static str, &'static [&'static str]);

const ALL_OLD: &[&str] = &["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"];
const ALL_NEW: &[&str] = &["cart-2@2.0.0", "cart-1@2.0.0", "cart-0@2.0.0"];
const TWO_NEW: &[&str] = &["cart-1@2.0.0", "cart-0@2.0.0"];
const TWO_OLD: &[&str] = &["cart-1@1.0.0", "cart-0@1.0.0"];

/// Each of these clusters finishes one attempt without a steering command.
const FINISHED: [Outcome; 8] = [
    ("forward", "Upgraded", TWO_OLD),
    ("unsent", "Upgraded", ALL_OLD),
    ("unanswered", "Upgraded", ALL_OLD),
    ("stabilizing", "Upgraded", &[]),
    ("tidying", "Upgraded", &[]),
    ("back", "RolledBack PodFaulty", &["cart-2@2.0.0"]),
    ("recalling", "RolledBack", TWO_NEW),
    ("reverting", "UpToDate", TWO_NEW),
];

/// `soak-prod` was approved, and starts when the soak is over.
const AFTER_THE_SOAK: [Outcome; 4] = [
    ("soak-canary", "Upgraded", &[]),
    ("soak-prod", "Upgraded", ALL_OLD),
    ("soak-skipped", "Skipped Skipped", &[]),
    ("soak-last", "Pending WaitingForApproval", &[]),
];

const LEFT_ALONE: [Outcome; 12] = [
    ("paused", "Upgrading Paused", &[]),
    ("recalled", "RollingBack", &[]),
    ("held", "Failed PodFaulty", &[]),
    ("rolledback", "RolledBack PodFaulty", &[]),
    ("stuck", "RollbackFailed PodFaulty", &[]),
    ("soakfailed", "Failed SoakFailed", &[]),
    ("deferred", "Deferred", &[]),
    ("aborted", "Cancelled Aborted", &[]),
    ("via", "Pending Soaking", &[]),
    ("done", "Upgraded", &[]),
    ("current", "UpToDate", &[]),
    ("ahead", "Skipped AheadOfTarget", &[]),
];

const AFTER_STEERING: [Outcome; 5] = [
    ("paused", "Upgraded", TWO_OLD),
    ("recalled", "RolledBack", ALL_NEW),
    ("held", "RolledBack", &["cart-2@2.0.0"]),
    ("done", "RolledBack", ALL_NEW),
    ("deferred", "Upgraded", ALL_OLD),
];

/// In `exited` the program had exited with 0 before the new daemon started. In `running` the program still runs.
const COMMANDS: [&str; 2] = ["exited", "running"];

struct Fleet {
    env: TestEnv,
    members: BTreeMap<String, (Member, PodLog)>,
    renames: Renames,
    webhook: Receiver,
}

impl Fleet {
    async fn recreate(release: Release, backend: Backend) -> Self {
        let pinned = release.json("clusters.json");
        let recreated =
            pinned.as_object().unwrap().iter().map(|(name, recorded)| clusters::recreate(backend, name, recorded));
        let webhook = Receiver::start(Some(200)).await;
        let mut fleet = Self { env: TestEnv::empty(), members: BTreeMap::new(), renames: Renames::new(), webhook };
        for (member, renames) in join_all(recreated).await {
            clusters::write_kubeconfig(&fleet.env, &member);
            fleet.renames.extend(renames);
            let log = member.log_pods().await;
            fleet.members.insert(member.name.clone(), (member, log));
        }
        let env = &mut fleet.env;
        env.write("fleet.yaml", release.read("fleet.yaml").replace(WEBHOOK, &fleet.webhook.url));
        env.write("key", "signing-key");
        fs::create_dir(env.path("tmp")).unwrap();
        for (name, content) in release.json("command-files.json").as_object().unwrap() {
            env.write(&format!("tmp/{name}"), text(content));
        }
        env.variables.push(("TMPDIR", env.path("tmp").display().to_string()));
        env.variables.push(("FLEETUP_RETENTION", "10y".into()));
        env.variables.push(("FLEETUP_PROBE_INTERVAL", "3s".into()));
        fleet
    }

    fn member(&self, cluster: &str) -> &Member {
        &self.members[cluster].0
    }

    async fn assert_reached(&self, daemon: &Daemon<'_>, outcomes: &[Outcome]) {
        for (cluster, expected, taken_down) in outcomes {
            wait_for_upgrade(daemon, cluster, expected).await;
            assert_eq!(self.members[*cluster].1.history().await.taken_down, *taken_down, "{cluster}");
        }
    }

    /// Asserts that the StatefulSet has its own strategy again, and that the upgrade annotation and the Lease are gone.
    async fn assert_cleaned_up(&self, outcomes: &[Outcome]) {
        for (cluster, ..) in outcomes {
            let member = self.member(cluster);
            let set = member.get(STATEFUL_SET_PATH).await;
            assert_eq!(set["spec"]["updateStrategy"]["type"], "RollingUpdate", "{cluster}");
            assert_eq!(set["metadata"]["annotations"]["fleetup.io/upgrade"], Value::Null, "{cluster}");
            wait_until(async || member.leases().await, Vec::is_empty).await;
        }
    }

    /// Restores the files of `running` to their state before its program ended. The returned function ends the program.
    fn keep_program_running(&self, release: Release) -> impl FnOnce() {
        let files = release.json("command-files.json");
        let path = |end: &str| {
            let name = files.as_object().unwrap().keys().find(|name| name.ends_with(end)).unwrap();
            self.env.path(&format!("tmp/{name}"))
        };
        let exit = path("-running.exit");
        let aside = self.env.path("exit");
        fs::rename(&exit, &aside).unwrap();
        let input = fs::File::open(path("-running.in")).unwrap();
        input.lock().unwrap();
        move || {
            fs::rename(aside, exit).unwrap();
            input.unlock().unwrap();
        }
    }
}

fn soak_left(status: &Value) -> f64 {
    let rollout = items(&status["rollouts"]).find(|rollout| rollout["name"] == "soak").unwrap();
    rollout["waves"][0]["soakRemainingSeconds"].as_f64().unwrap()
}

async fn assert_soak_continues(release: Release, daemon: &Daemon<'_>) {
    let pinned = soak_left(&release.json("status.json"));
    let is_over = |left: &f64| {
        assert!(*left <= pinned, "{left} s of the soak are left, and only {pinned} s were");
        *left == 0.0
    };
    let remaining = async || {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        soak_left(&daemon.status().await)
    };
    wait_until(remaining, is_over).await;
}

/// Each attempt that was in flight adds one result, and nothing else has changed.
async fn assert_counters_kept(release: Release, daemon: &Daemon<'_>) {
    let pinned = release.json("counters.json");
    for (rollout, results) in pinned.as_object().unwrap() {
        let has_ended = rollout == "soak"
            || FINISHED.iter().map(|outcome| outcome.0).chain(COMMANDS).any(|cluster| cluster == rollout);
        let expected = results.as_f64().unwrap() + if has_ended { 1.0 } else { 0.0 };
        let label = format!("rollout=\"{rollout}\"");
        wait_until(
            async || (rollout, daemon.metric("upgrades_total", &[&label]).await),
            |observed| observed.1 == Some(expected),
        )
        .await;
    }
}

async fn take_over(release: Release, fleet: &Fleet, daemon: &Daemon<'_>, end_program: impl FnOnce()) {
    let env = &fleet.env;
    assert_soak_continues(release, daemon).await;
    fleet.assert_reached(daemon, &FINISHED).await;
    fleet.assert_cleaned_up(&FINISHED).await;
    fleet.assert_reached(daemon, &AFTER_THE_SOAK).await;
    fleet.assert_reached(daemon, &LEFT_ALONE).await;

    for cluster in ["overdue", "recheck"] {
        wait_for_upgrade(daemon, cluster, "Upgraded").await;
        assert_eq!(clusters::installations(fleet.member(cluster)).await.len(), 2, "{cluster}");
    }

    wait_for_upgrade(daemon, "exited", "Upgraded").await;
    assert_eq!(phase_and_reason(&upgrade_of(&daemon.status().await, "running")), "Upgrading InProgress");
    end_program();
    wait_for_upgrade(daemon, "running", "Upgraded").await;
    assert_eq!(env.read("launches"), "", "no program may be launched again");
    for cluster in COMMANDS {
        assert_eq!(clusters::command_annotations(fleet.member(cluster)).await["fleetup.io/upgrade"], Value::Null);
    }

    let status = daemon.status().await;
    let pinned = release.json("status.json");
    for cluster in FINISHED.iter().map(|outcome| outcome.0).chain(COMMANDS).filter(|cluster| *cluster != "unsent") {
        let started = |status| upgrade_of(status, cluster)["startedAt"].take();
        assert_eq!(started(&status), started(&pinned), "{cluster} must continue its pinned attempt");
    }
    assert_counters_kept(release, daemon).await;
    for pinned in items(&release.json("notifications.json")) {
        let find =
            async || fleet.webhook.posts().iter().map(|post| post.json()).find(|event| event["id"] == pinned["id"]);
        assert_keeps_pinned_values(&wait_until(find, Option::is_some).await.unwrap(), pinned, "notification");
    }
    names::assert_none_gone(release, "api.txt", &names::api_names(daemon).await);
    names::assert_none_gone(release, "metrics.txt", &names::metric_names(&daemon.text("/metrics").await));

    // Upgrades that had to wait can still continue, or roll back with the undo data that the release stored.
    fleet.member("held").inject(|faults| faults.broken_pods.clear());
    fleet.member("deferred").inject(|faults| faults.broken_pods.clear());
    for command in ["resume paused", "rollback held --cluster held", "rollback done --cluster done"] {
        env.run_ok(command).await;
    }
    env.edit_fleet(|file| file["freezes"] = json!([]));
    fleet.assert_reached(daemon, &AFTER_STEERING).await;
    fleet.assert_cleaned_up(&AFTER_STEERING).await;
    for (cluster, version) in [("back", "1.0.0"), ("held", "1.0.0"), ("done", "1.5.0"), ("paused", "2.0.0")] {
        assert_eq!(fleet.member(cluster).versions().await, [version; 3], "{cluster}");
    }
}

#[tokio::test]
async fn upgrades_in_flight_finish_on_the_pinned_sqlite_store() {
    let fleet = Fleet::recreate(RELEASE, Backend::RealA).await;
    stores::install_store(RELEASE, &fleet.env, &fleet.renames).await;
    names::assert_none_gone(RELEASE, "output.txt", &names::output_names(&fleet.env).await);
    let end_program = fleet.keep_program_running(RELEASE);
    let daemon = fleet.env.start_daemon(&[]).await;
    wait_until(async || daemon.is_ready().await, |ready| *ready).await;
    take_over(RELEASE, &fleet, &daemon, end_program).await;
}

#[tokio::test]
async fn upgrades_in_flight_finish_on_postgresql_after_importing_the_pinned_export() {
    let (mut fleet, database) = tokio::join!(Fleet::recreate(RELEASE, Backend::RealB), Database::create());
    fleet.env.variables.push(("FLEETUP_STATE", database.url()));
    fleet.env.write("export.jsonl", stores::fresh_export(RELEASE, &fleet.renames));
    fleet.env.run_ok("state import export.jsonl").await;
    let end_program = fleet.keep_program_running(RELEASE);
    let daemon = start_replica(&fleet.env, &database.url(), &[]).await;
    take_over(RELEASE, &fleet, &daemon, end_program).await;
}

//! Takes a released binary through every phase, kills it, and saves the data that it wrote. See README.md.

use std::{collections::BTreeMap, fs};

use fleetup::sim::remote::items;
use futures::future::join_all;
use serde_json::{Map, Value, json};
use sqlx::Connection;

use super::{
    Release, WEBHOOK,
    clusters::{self, FIRST_VERSION, KUBERNETES_FROM, KUBERNETES_TO, WORKING_DIR},
    fleet_files,
    names::{self, Names},
    stores, wait_for_upgrade,
};
use crate::support::{
    api_proxy::{ApiProxy, Intercept},
    member::{Backend, Member},
    receiver::Receiver,
    targets::{Fixture, operator::Installations},
    test_env::{Daemon, TestEnv, rollout},
    wait_until,
};

const NEW: &str = "2.0.0";
const SOAK_SECONDS: f64 = 24.0;
const SOAK_CLUSTERS: [&str; 4] = ["soak-canary", "soak-prod", "soak-skipped", "soak-last"];
const PROGRAM: &str = "echo launched >>launches; while test -e launches -a ! -e go; do sleep 0.1; done; echo upgraded";

type Members = BTreeMap<String, Member>;

/// Each rollout has one cluster of the same name, except for the rollout `soak`.
fn rollouts() -> Vec<Value> {
    let gated = json!({"waves": [{"name": "all", "approval": true}]});
    let long_soak = json!([{"name": "all", "soak": "1h"}]);
    let command = json!({"upgrade": ["sh", "-c", PROGRAM], "folder": WORKING_DIR, "timeout": "3000d"});
    let command = json!({"version": KUBERNETES_TO, "driver": {"statefulSet": null, "command": command}});
    let late = json!({
        "version": Installations::TO,
        "driver": {"statefulSet": null, "embeddedCluster": {}},
        "progressDeadline": "12s",
        "stableFor": "10s",
    });
    let soak = json!({"waves": [
        {"name": "canary", "selector": "name=soak-canary", "soak": format!("{SOAK_SECONDS}s"), "approval": true},
        {"name": "prod", "selector": "name in (soak-prod, soak-skipped)", "approval": true},
        {"name": "last", "approval": true},
    ]});
    let all = [
        ("forward", json!({"checks": [{"workloads": {"namespace": "golden-current", "statefulSets": ["cart"]}}]})),
        ("unsent", gated.clone()),
        ("unanswered", gated),
        ("stabilizing", json!({"stableFor": "10s"})),
        ("tidying", json!({})),
        ("back", json!({"rollback": "auto"})),
        ("paused", json!({})),
        ("recalled", json!({})),
        ("recalling", json!({})),
        ("reverting", json!({})),
        ("overdue", late.clone()),
        ("recheck", late),
        ("held", json!({})),
        ("rolledback", json!({"rollback": "auto"})),
        ("stuck", json!({"rollback": "auto"})),
        ("soakfailed", json!({"waves": long_soak})),
        ("deferred", json!({"maxDeferred": 1, "deferAfter": "1s"})),
        ("aborted", json!({"upgradeAt": "2100-01-01T00:00:00Z"})),
        ("via", json!({"via": ["1.5.0"], "waves": long_soak})),
        ("done", json!({"version": "1.5.0"})),
        ("current", json!({"version": FIRST_VERSION})),
        ("ahead", json!({"version": "0.9.0"})),
        ("soak", soak),
        ("exited", command.clone()),
        ("running", command),
    ];
    let named = |(name, mut extra): (&str, Value)| {
        extra["name"] = name.into();
        extra["selector"] = format!("env={name}").into();
        rollout(NEW, extra)
    };
    all.map(named).into()
}

async fn make_members(rollouts: &[Value]) -> Members {
    let drivers = rollouts.iter().map(|rollout| (rollout["name"].as_str().unwrap(), &rollout["driver"]));
    let all = drivers.filter(|(name, _)| *name != "soak").chain(SOAK_CLUSTERS.map(|name| (name, &Value::Null)));
    let make = async |(name, driver): (&str, &Value)| {
        let member = if driver["embeddedCluster"].is_object() {
            clusters::with_an_operator(name).await
        } else if driver["command"].is_object() {
            clusters::with_nodes(name, KUBERNETES_FROM).await
        } else {
            clusters::with_stateful_set(Backend::RealA, name, FIRST_VERSION).await
        };
        (name.to_owned(), member)
    };
    join_all(all.map(make)).await.into_iter().collect()
}

fn patch_rollout(env: &TestEnv, name: &str, extra: Value) {
    env.edit_fleet(|fleet| {
        let rollout = fleet["rollouts"].as_array_mut().unwrap().iter_mut().find(|rollout| rollout["name"] == name);
        json_patch::merge(rollout.unwrap(), &extra);
    });
}

async fn inject_faults(members: &Members) {
    for name in ["forward", "stabilizing", "tidying", "back", "paused"] {
        members[name].hang_pods_on(NEW);
    }
    for name in ["held", "rolledback", "stuck"] {
        members[name].inject(|faults| faults.crashing.extend([NEW.into()]));
    }
    for name in ["overdue", "recheck"] {
        members[name].hang_pods_on(Installations::TO);
    }
    members["stuck"].inject(|faults| faults.crashing.extend([FIRST_VERSION.into()]));
    members["deferred"].break_pod("cart-0").await;
}

async fn reach_lasting_states(env: &TestEnv, daemon: &Daemon<'_>, members: &Members) {
    for name in ["paused", "back"] {
        members[name].wait_for_pod_on(NEW).await;
        env.run_ok(&format!("pause {name} --reason maintenance")).await;
        members[name].unhang_pods();
        wait_for_upgrade(daemon, name, "Upgrading Paused").await;
    }
    // In `back` the first new pod is healthy and the second crashes, so the rollback has one more pod to move.
    let back = &members["back"];
    wait_until(
        async || back.get("api/v1/pods/cart-2").await,
        |pod| pod["status"]["containerStatuses"][0]["ready"] == true,
    )
    .await;
    back.inject(|faults| faults.crashing.extend([NEW.into()]));
    back.hang_pods_on(FIRST_VERSION);
    env.run_ok("resume back").await;
    wait_for_upgrade(daemon, "back", "RollingBack").await;
    wait_until(async || back.versions().await, |versions| *versions == [FIRST_VERSION, FIRST_VERSION, NEW]).await;

    for name in ["recalled", "recalling", "reverting", "done", "soakfailed"] {
        wait_for_upgrade(daemon, name, "Upgraded").await;
    }
    members["recalling"].hang_pods_on(FIRST_VERSION);
    members["reverting"].hang_pods_on(FIRST_VERSION);
    patch_rollout(env, "reverting", json!({"version": FIRST_VERSION}));
    let freeze = json!({"name": "long", "from": "2020-01-01", "to": "2100-01-01", "rollouts": ["recalled"]});
    env.edit_fleet(|fleet| fleet["freezes"] = json!([freeze]));
    patch_rollout(env, "done", json!({"version": NEW}));
    patch_rollout(env, "soakfailed", json!({"progressDeadline": "2s"}));
    wait_until(async || members["done"].versions().await, |versions| *versions == [NEW; 3]).await;
    members["soakfailed"].break_pod("cart-1").await;
    for command in [
        "rollback recalled --cluster recalled",
        "rollback recalling --all-clusters",
        "abort aborted",
        "approve soak --wave prod",
        "skip soak --cluster soak-skipped",
    ] {
        env.run_ok(command).await;
    }
    for (name, expected) in [
        ("done", "Upgraded"),
        ("recalled", "RollingBack"),
        ("held", "Failed PodFaulty"),
        ("rolledback", "RolledBack"),
        ("stuck", "RollbackFailed"),
        ("soakfailed", "Failed SoakFailed"),
        ("deferred", "Deferred"),
        ("overdue", "Failed ProgressDeadlineExceeded"),
        ("recheck", "Failed ProgressDeadlineExceeded"),
        ("via", "Pending Soaking"),
    ] {
        wait_for_upgrade(daemon, name, expected).await;
    }
    members["recalling"].wait_for_pod_on(FIRST_VERSION).await;
    members["reverting"].wait_for_pod_on(FIRST_VERSION).await;
    wait_until(async || env.read("launches"), |launches| launches.lines().count() == 2).await;
}

/// These states end within seconds, so the daemon has to be killed right afterwards.
async fn reach_transient_states(
    env: &TestEnv,
    daemon: &Daemon<'_>,
    members: &Members,
    proxies: &BTreeMap<&str, ApiProxy>,
) {
    env.run_ok("approve soak --wave canary").await;
    let soak_left = async || daemon.metric("wave_soak_remaining_seconds", &["\"soak\"", "canary"]).await.unwrap();
    wait_for_upgrade(daemon, "soak-canary", "Upgraded").await;
    wait_until(soak_left, |left| *left <= SOAK_SECONDS * 0.65).await;
    let intercept_patch = |name, intercept| proxies[name].intercept(("PATCH", "/statefulsets/cart"), intercept);
    let intercepted = [
        intercept_patch("unsent", Intercept::DropRequest),
        intercept_patch("unanswered", Intercept::DropResponse),
        intercept_patch("tidying", Intercept::DropRequest),
    ];
    members["tidying"].unhang_pods();
    members["stabilizing"].unhang_pods();
    members["recheck"].unhang_pods();
    env.run_ok("approve unsent --wave all").await;
    env.run_ok("approve unanswered --wave all").await;
    join_all(intercepted).await;
    wait_for_upgrade(daemon, "stabilizing", "Upgrading Stabilizing").await;
    let is_installed = |all: &Vec<Value>| all.last().unwrap()["status"]["state"] == "Installed";
    wait_until(async || clusters::installations(&members["recheck"]).await, is_installed).await;
    // The status does not distinguish this stage from the previous stage, so the test reads the store.
    wait_until(async || env.run_ok("state export").await.contains("Recheck"), |is_stored| *is_stored).await;
}

fn save(release: Release, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(release.path(name).parent().unwrap()).unwrap();
    fs::write(release.path(name), content).unwrap();
}

fn save_json(release: Release, name: &str, value: impl Into<Value>) {
    save(release, name, format!("{}\n", value.into()));
}

fn save_names(release: Release, file: &str, names: Names) {
    save(release, &format!("names/{file}"), names.into_iter().map(|name| name + "\n").collect::<String>());
}

/// Lets the programs exit while no daemon runs, and saves the files that they leave.
async fn save_command_files(release: Release, env: &TestEnv) {
    env.write("go", "");
    let files = async || {
        let names =
            fs::read_dir(env.path("tmp")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut files: Map<_, _> = names.map(|name| (name.clone(), env.read(&format!("tmp/{name}")).into())).collect();
        files.sort_keys();
        files
    };
    let have_ended = |files: &Map<String, Value>| {
        files.iter().filter(|(name, content)| name.ends_with(".exit") && *content != "").count() == 2
    };
    save(release, "command-files.json", format!("{:#}\n", Value::from(wait_until(files, have_ended).await)));
}

async fn save_store(release: Release, env: &TestEnv) {
    // VACUUM moves the write-ahead log into the database file, so that there is only one file to save.
    let mut store = stores::open_sqlite(env).await;
    sqlx::query("VACUUM").execute(&mut store).await.unwrap();
    store.close().await.unwrap();
    save(release, "fleetup.db", fs::read(env.path(stores::STORE)).unwrap());
    save(release, "export.jsonl", env.run_ok("state export").await);
    save_json(release, "status.json", env.run_json(&["status"], 0).await);
    save_json(release, "history.json", env.run_json(&stores::WHOLE_HISTORY, 0).await);
}

#[tokio::test]
#[ignore = "run once for each release; writes that release's folder"]
async fn pin_a_release() {
    assert!(std::env::var_os("FLEETUP_TEST_BINARY").is_some(), "set FLEETUP_TEST_BINARY to the released binary");
    let release = Release(std::env::var("FLEETUP_TEST_RELEASE").expect("set FLEETUP_TEST_RELEASE").leak());
    let rollouts = rollouts();
    let mut members = make_members(&rollouts).await;
    let mut proxies = BTreeMap::new();
    for name in ["unsent", "unanswered", "tidying"] {
        proxies.insert(name, members.get_mut(name).unwrap().start_proxy().await);
    }
    let mut env = TestEnv::empty();
    fs::create_dir(env.path("tmp")).unwrap();
    env.variables.push(("TMPDIR", env.path("tmp").display().to_string()));
    env.variables.push(("USER", "alice".into()));
    let mut listed = Vec::new();
    for (name, member) in &members {
        clusters::write_kubeconfig(&env, member);
        let labels = json!({"namespace": member.namespace, "env": name.split('-').next()});
        listed.push(json!({"name": name, "kubeconfig": format!("{WORKING_DIR}/{name}.kubeconfig"), "labels": labels}));
    }
    // The receiver refuses every request, so that notifications stay in the outbox.
    let webhook = Receiver::start(Some(503)).await;
    let receiver =
        json!({"name": "log", "webhook": {"url": webhook.url, "secretFile": "key"}, "rollouts": ["rolledback"]});
    env.write("fleet.yaml", json!({"clusters": listed, "rollouts": rollouts, "notifications": [receiver]}).to_string());

    env.write("key", "signing-key");
    env.run_ok("check").await;

    inject_faults(&members).await;
    let daemon = env.start_daemon(&["--probe-interval", "3s"]).await;
    reach_lasting_states(&env, &daemon, &members).await;
    save_names(release, "api.txt", names::api_names(&daemon).await);
    save_names(release, "metrics.txt", names::metric_names(&daemon.text("/metrics").await));
    reach_transient_states(&env, &daemon, &members, &proxies).await;
    let scrape = daemon.text("/metrics").await;
    daemon.kill().await;

    let mut recorded = Map::new();
    for (name, member) in &members {
        recorded.insert(name.clone(), clusters::record(member).await);
    }
    save(release, "clusters.json", format!("{:#}\n", Value::from(recorded)));
    let fleet: Value = serde_json::from_str(&env.read("fleet.yaml").replace(&webhook.url, WEBHOOK)).unwrap();
    save(release, "fleet.yaml", format!("{fleet:#}\n"));
    save_json(release, "counters.json", results_by_rollout(&fleet, &scrape));
    let mut notification = webhook.wait_for_posts(1).await[0].json();
    notification.as_object_mut().unwrap().remove("at");
    save_json(release, "notifications.json", [notification]);
    save_command_files(release, &env).await;
    save_store(release, &env).await;

    save_names(release, "output.txt", names::output_names(&env).await);
    save_names(release, "commands.txt", names::command_names().await);
    save_names(release, "fleet-file.txt", names::fleet_file_names().await);
    save_names(release, "outcomes.txt", names::exit_code_names().await);
    save_json(release, "fleet-files.json", fleet_files::check_all(release).await);
}

fn results_by_rollout(fleet: &Value, scrape: &str) -> Map<String, Value> {
    let mut results = Map::new();
    for name in items(&fleet["rollouts"]).map(|rollout| rollout["name"].as_str().unwrap()) {
        let label = format!("rollout=\"{name}\"");
        let samples = scrape.lines().filter(|line| line.starts_with("fleetup_upgrades_total") && line.contains(&label));
        let sum: f64 = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum();
        results.insert(name.to_owned(), sum.into());
    }
    results
}

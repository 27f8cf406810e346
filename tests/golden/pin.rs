//! Takes a released binary through every phase, kills it, and keeps what it wrote. See README.md.

use std::{collections::BTreeMap, fs};

use fleetup::sim::remote::items;
use futures::future::join_all;
use serde_json::{Map, Value, json};
use sqlx::Connection;

use super::{
    Release, WEBHOOK,
    clusters::{self, FIRST_VERSION, HERE, KUBERNETES_FROM, KUBERNETES_TO},
    fleet_files,
    names::{self, Names},
    sees, stores,
};
use crate::{
    conformance::{Fixture, operators::Installations},
    support::{
        lab::{Daemon, TestEnv, rollout},
        member::{Backend, Member},
        receiver::Receiver,
        tap::{ApiProxy, Intercept},
        wait_until,
    },
};

const NEW: &str = "2.0.0";
const SOAK_SECONDS: f64 = 24.0;
const SOAK_CLUSTERS: [&str; 4] = ["soak-canary", "soak-prod", "soak-skipped", "soak-last"];
const PROGRAM: &str = "echo launched >>launches; while test -e launches -a ! -e go; do sleep 0.1; done; echo upgraded";

type Members = BTreeMap<String, Member>;

/// Each has one cluster, of the same name, except for `soak`.
fn rollouts() -> Vec<Value> {
    let gated = json!({"waves": [{"name": "all", "approval": true}]});
    let long_soak = json!([{"name": "all", "soak": "1h"}]);
    let command = json!({"upgrade": ["sh", "-c", PROGRAM], "folder": HERE, "timeout": "3000d"});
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
    let named = |(name, mut more): (&str, Value)| {
        more["name"] = name.into();
        more["selector"] = format!("env={name}").into();
        rollout(NEW, more)
    };
    all.map(named).into()
}

async fn make_members(rollouts: &[Value]) -> Members {
    let own = rollouts.iter().map(|it| (it["name"].as_str().unwrap(), &it["driver"]));
    let all = own.filter(|(name, _)| *name != "soak").chain(SOAK_CLUSTERS.map(|name| (name, &Value::Null)));
    let make = async |(name, driver): (&str, &Value)| {
        let member = if driver["embeddedCluster"].is_object() {
            clusters::with_an_operator(name).await
        } else if driver["command"].is_object() {
            clusters::with_nodes(name, KUBERNETES_FROM).await
        } else {
            clusters::with_a_set(Backend::RealA, name, FIRST_VERSION).await
        };
        (name.to_owned(), member)
    };
    join_all(all.map(make)).await.into_iter().collect()
}

fn amend(lab: &TestEnv, name: &str, more: Value) {
    lab.edit_fleet(|fleet| {
        let rollout = fleet["rollouts"].as_array_mut().unwrap().iter_mut().find(|it| it["name"] == name);
        json_patch::merge(rollout.unwrap(), &more);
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

async fn reach_the_states_that_last(lab: &TestEnv, daemon: &Daemon<'_>, members: &Members) {
    for name in ["paused", "back"] {
        members[name].wait_for_pod_on(NEW).await;
        lab.run_ok(&format!("pause {name} --reason maintenance")).await;
        members[name].unhang_pods();
        sees(daemon, name, "Upgrading Paused").await;
    }
    // Its first new pod is well and its second crashes, so the rollback has one more pod to move.
    let back = &members["back"];
    wait_until(
        async || back.get("api/v1/pods/cart-2").await,
        |it| it["status"]["containerStatuses"][0]["ready"] == true,
    )
    .await;
    back.inject(|faults| faults.crashing.extend([NEW.into()]));
    back.hang_pods_on(FIRST_VERSION);
    lab.run_ok("resume back").await;
    sees(daemon, "back", "RollingBack").await;
    wait_until(async || back.versions().await, |versions| *versions == [FIRST_VERSION, FIRST_VERSION, NEW]).await;

    for name in ["recalled", "recalling", "reverting", "done", "soakfailed"] {
        sees(daemon, name, "Upgraded").await;
    }
    members["recalling"].hang_pods_on(FIRST_VERSION);
    members["reverting"].hang_pods_on(FIRST_VERSION);
    amend(lab, "reverting", json!({"version": FIRST_VERSION}));
    let freeze = json!({"name": "long", "from": "2020-01-01", "to": "2100-01-01", "rollouts": ["recalled"]});
    lab.edit_fleet(|fleet| fleet["freezes"] = json!([freeze]));
    amend(lab, "done", json!({"version": NEW}));
    amend(lab, "soakfailed", json!({"progressDeadline": "2s"}));
    wait_until(async || members["done"].versions().await, |versions| *versions == [NEW; 3]).await;
    members["soakfailed"].break_pod("cart-1").await;
    for command in [
        "rollback recalled --cluster recalled",
        "rollback recalling --all-clusters",
        "abort aborted",
        "approve soak --wave prod",
        "skip soak --cluster soak-skipped",
    ] {
        lab.run_ok(command).await;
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
        sees(daemon, name, expected).await;
    }
    members["recalling"].wait_for_pod_on(FIRST_VERSION).await;
    members["reverting"].wait_for_pod_on(FIRST_VERSION).await;
    wait_until(async || lab.read("launches"), |launches| launches.lines().count() == 2).await;
}

/// These pass within seconds, so the daemon has to be killed right after.
async fn reach_the_states_that_pass(
    lab: &TestEnv,
    daemon: &Daemon<'_>,
    members: &Members,
    taps: &BTreeMap<&str, ApiProxy>,
) {
    lab.run_ok("approve soak --wave canary").await;
    let soak_left = async || daemon.metric("wave_soak_remaining_seconds", &["\"soak\"", "canary"]).await.unwrap();
    sees(daemon, "soak-canary", "Upgraded").await;
    wait_until(soak_left, |left| *left <= SOAK_SECONDS * 0.65).await;
    let trap = |name, moment| taps[name].intercept(("PATCH", "/statefulsets/cart"), moment);
    let sprung = [
        trap("unsent", Intercept::DropRequest),
        trap("unanswered", Intercept::DropResponse),
        trap("tidying", Intercept::DropRequest),
    ];
    members["tidying"].unhang_pods();
    members["stabilizing"].unhang_pods();
    members["recheck"].unhang_pods();
    lab.run_ok("approve unsent --wave all").await;
    lab.run_ok("approve unanswered --wave all").await;
    join_all(sprung).await;
    sees(daemon, "stabilizing", "Upgrading Stabilizing").await;
    let is_installed = |all: &Vec<Value>| all.last().unwrap()["status"]["state"] == "Installed";
    wait_until(async || clusters::installations(&members["recheck"]).await, is_installed).await;
    // The status does not tell this stage from the one before.
    wait_until(async || lab.run_ok("state export").await.contains("Recheck"), |is_stored| *is_stored).await;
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

/// Lets the programs end with no daemon to hear of it.
async fn save_command_files(release: Release, lab: &TestEnv) {
    lab.write("go", "");
    let files = async || {
        let names = fs::read_dir(lab.path("tmp")).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
        let mut files: Map<_, _> = names.map(|name| (name.clone(), lab.read(&format!("tmp/{name}")).into())).collect();
        files.sort_keys();
        files
    };
    let have_ended = |files: &Map<String, Value>| {
        files.iter().filter(|(name, content)| name.ends_with(".exit") && *content != "").count() == 2
    };
    save(release, "command-files.json", format!("{:#}\n", Value::from(wait_until(files, have_ended).await)));
}

async fn save_store(release: Release, lab: &TestEnv) {
    // The write-ahead log goes into the file, so that there is only one to keep.
    let mut store = stores::open_sqlite(lab).await;
    sqlx::query("VACUUM").execute(&mut store).await.unwrap();
    store.close().await.unwrap();
    save(release, "fleetup.db", fs::read(lab.path(stores::STORE)).unwrap());
    save(release, "export.jsonl", lab.run_ok("state export").await);
    save_json(release, "status.json", lab.run_json(&["status"], 0).await);
    save_json(release, "history.json", lab.run_json(&stores::WHOLE_HISTORY, 0).await);
}

#[tokio::test]
#[ignore = "it is run once for each release, and writes that release's folder"]
async fn pin_a_release() {
    assert!(std::env::var_os("FLEETUP_TEST_BINARY").is_some(), "set FLEETUP_TEST_BINARY to the released binary");
    let release = Release(std::env::var("FLEETUP_TEST_RELEASE").expect("set FLEETUP_TEST_RELEASE").leak());
    let rollouts = rollouts();
    let mut members = make_members(&rollouts).await;
    let mut taps = BTreeMap::new();
    for name in ["unsent", "unanswered", "tidying"] {
        taps.insert(name, members.get_mut(name).unwrap().start_proxy().await);
    }
    let mut lab = TestEnv::empty();
    fs::create_dir(lab.path("tmp")).unwrap();
    lab.variables.push(("TMPDIR", lab.path("tmp").display().to_string()));
    lab.variables.push(("USER", "alice".into()));
    let mut listed = Vec::new();
    for (name, member) in &members {
        clusters::write_kubeconfig(&lab, member);
        let labels = json!({"namespace": member.namespace, "env": name.split('-').next()});
        listed.push(json!({"name": name, "kubeconfig": format!("{HERE}/{name}.kubeconfig"), "labels": labels}));
    }
    // It refuses everything, so that notices stay in the outbox.
    let webhook = Receiver::start(Some(503)).await;
    let receiver =
        json!({"name": "log", "webhook": {"url": webhook.url, "secretFile": "key"}, "rollouts": ["rolledback"]});
    lab.write("fleet.yaml", json!({"clusters": listed, "rollouts": rollouts, "notifications": [receiver]}).to_string());

    lab.write("key", "signing-key");
    lab.run_ok("check").await;

    inject_faults(&members).await;
    let daemon = lab.start_daemon(&["--probe-interval", "3s"]).await;
    reach_the_states_that_last(&lab, &daemon, &members).await;
    save_names(release, "api.txt", names::of_the_api(&daemon).await);
    save_names(release, "metrics.txt", names::of_the_metrics(&daemon.text("/metrics").await));
    reach_the_states_that_pass(&lab, &daemon, &members, &taps).await;
    let scrape = daemon.text("/metrics").await;
    daemon.kill().await;

    let mut recorded = Map::new();
    for (name, member) in &members {
        recorded.insert(name.clone(), clusters::record(member).await);
    }
    save(release, "clusters.json", format!("{:#}\n", Value::from(recorded)));
    let fleet: Value = serde_json::from_str(&lab.read("fleet.yaml").replace(&webhook.url, WEBHOOK)).unwrap();
    save(release, "fleet.yaml", format!("{fleet:#}\n"));
    save_json(release, "counters.json", results_by_rollout(&fleet, &scrape));
    let mut notice = webhook.wait_for_posts(1).await[0].json();
    notice.as_object_mut().unwrap().remove("at");
    save_json(release, "notifications.json", [notice]);
    save_command_files(release, &lab).await;
    save_store(release, &lab).await;

    save_names(release, "output.txt", names::of_the_output(&lab).await);
    save_names(release, "commands.txt", names::of_the_commands().await);
    save_names(release, "fleet-file.txt", names::of_the_fleet_file().await);
    save_names(release, "outcomes.txt", names::of_the_outcomes().await);
    save_json(release, "fleet-files.json", fleet_files::check_all(release).await);
}

fn results_by_rollout(fleet: &Value, scrape: &str) -> Map<String, Value> {
    let mut results = Map::new();
    for name in items(&fleet["rollouts"]).map(|it| it["name"].as_str().unwrap()) {
        let label = format!("rollout=\"{name}\"");
        let samples = scrape.lines().filter(|line| line.starts_with("fleetup_upgrades_total") && line.contains(&label));
        let sum: f64 = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum();
        results.insert(name.to_owned(), sum.into());
    }
    results
}

//! Reviewing an edit of the fleet file before it merges, and knowing its commit afterwards.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all, control_plane,
    git::{Repository, git},
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

const OLD: &str = "
clusters:
  - {name: dev_1, kubeconfig: missing.yaml, labels: {env: dev}}
  - {name: prod-1, labels: {env: prod}}
  - {name: prod-2, labels: {env: prod}}
freezes: [{name: sale, from: 2099-01-01, to: 2099-02-01, timezone: UTC}]
rollouts:
  - name: cart
    version: 1.0.0
    driver: {deployment: {namespace: shop, name: cart}}
    waves: [{name: canary, selector: env=dev}, {name: prod, approval: true}]
";

#[tokio::test]
async fn diff_puts_weakened_guards_first_and_says_whether_the_daemon_would_pause() {
    let env = TestEnv::empty();
    env.write("old/fleet.yaml", OLD);
    env.write("new/fleet.yaml", OLD.replace('\n', "  # a comment\r\n"));
    assert_eq!(env.run_ok("diff old/fleet.yaml new/fleet.yaml").await.trim(), "The two fleets mean the same.");

    let edited = OLD.replace("1.0.0", "1.1.0").replace("freezes:", "#").replace("dev_1", "dev_2");
    env.write("new/fleet.yaml", edited.replace("prod-2, labels: {env: prod}", "prod-2, labels: {env: dev}"));
    let text = env.run_ok("diff old new").await;
    assert!(text.starts_with("Weakened guards:\n  freeze sale"), "{text}");
    assert_contains_all(
        &text,
        &["would pause", "removed: [freeze/sale", "from 1.0.0 to 1.1.0", "from wave prod to wave canary: prod-2"],
    );
    assert_contains_all(&text, &["the approval of wave prod no longer holds prod-2 (confirmed)"]);
    assert_contains_all(env.run_ok("diff old new -o markdown").await, &["### Weakened guards", "dev\\_2"]);

    env.write("new/fleet.yaml", edited + "removed: [freeze/sale]\n");
    let report = env.run_json(&["diff", "old", "new"], 0).await;
    assert_eq!((&report["weakened"][0]["confirmed"], &report["pauses"]), (&json!(true), &json!({})));
    env.write("new/fleet.yaml", OLD.replace("version", "verison"));
    let refused = env.run(&["diff", "old", "new"]).await;
    assert!(refused.code == 2 && refused.stderr.contains("fleet.yaml:9"), "{}", refused.stderr);
}

#[tokio::test]
async fn a_daemon_plans_a_proposed_file_from_its_observations_and_touches_nothing_that_the_file_names() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({"waves": [{"name": "all", "soak": "1ms"}]})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Completed").await;
    // Reading a pipe that nobody writes to would hang.
    assert!(Command::new("mkfifo").arg(env.path("pipe")).status().unwrap().success());
    let pipe = env.path("pipe");
    let touch = json!(["touch", env.path("ran")]);
    let mut proposed: Value = serde_json::from_str(&env.read("fleet.yaml")).unwrap();
    proposed["clusters"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "new", "kubeconfig": pipe, "labels": {"namespace": "shop"}}));
    proposed["discovery"] = json!([{"kubeconfig": {"path": pipe}}]);
    proposed["notifications"] = json!([{"name": "chat", "slack": {"urlFile": pipe}}]);
    let keys = json!({
        "version": "1.1.0", "checks": [{"command": {"name": "touch", "run": touch}}],
        "hooks": {"before": [{"name": "job", "job": pipe}, {"name": "touch", "run": touch}]},
    });
    json_patch::merge(&mut proposed["rollouts"][0], &keys);
    let mut following =
        rollout("", json!({"name": "other", "version": null, "follow": {"command": {"run": touch}, "range": "*"}}));
    following["driver"]["statefulSet"]["name"] = json!("other");
    proposed["rollouts"].as_array_mut().unwrap().push(following);

    let reviewer = TestEnv::empty();
    reviewer.write("fleet.yaml", proposed.to_string());
    let server = format!("http://{}", daemon.address);
    let plan = reviewer.run_json(&["plan", "--server", &server], 0).await;
    let one = upgrade(&plan, "one");
    assert_eq!((&one["from"], &one["to"], &plan["rollouts"][0]["run"]), (&json!("1.0.0"), &json!("1.1.0"), &json!(2)));
    assert!(one["expectedStart"].is_string(), "{one}");
    assert_contains_all(upgrade(&plan, "new"), &["the daemon has not read this cluster"]);

    proposed["rollouts"][0]["driver"]["statefulSet"]["container"] = json!("other");
    reviewer.write("fleet.yaml", proposed.to_string());
    let plan = reviewer.run_json(&["plan", "--server", &server], 0).await;
    assert_contains_all(upgrade(&plan, "one"), &["has not read this target with these settings"]);

    proposed["rollouts"][0]["waves"] = json!([{"name": "all"}]);
    reviewer.write("fleet.yaml", proposed.to_string());
    assert_contains_all(reviewer.run_ok(&format!("plan --server {server} -o markdown")).await, &["GuardRemoved"]);
    reviewer.write("fleet.yaml", "clusters: 7");
    assert_eq!(reviewer.run(&["plan", "--server", &server]).await.code, 2);
    assert!(!env.path("ran").exists());
    assert_eq!(daemon.status().await["rollouts"][0]["run"], 1);
}

#[tokio::test]
async fn a_read_only_plan_works_with_a_role_that_cannot_write() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let account = &member.namespace;
    let role = env.run_ok(&format!("rbac --read-only --service-account {account}:{account}")).await;
    assert!(["create", "patch", "update", "delete"].iter().all(|verb| !role.contains(verb)), "{role}");
    member.kubectl(&["apply", "-f", "-"], &role).await;
    let user = json!({"token": member.kubectl(&["create", "token", account], "").await.trim()});
    env.write("one.kubeconfig", control_plane::kubeconfig("one", &member.cluster, &user).to_string());

    assert_contains_all(env.plan_blockers().await, &["Forbidden"]);
    let planned = upgrade(&env.run_json(&["plan", "--read-only"], 0).await, "one");
    assert_eq!((phase_and_reason(&planned), &planned["from"]), ("Pending".into(), &json!("1.0.0")));
}

/// Runs the chart's script once.
fn sync_fleet(repository: &Repository, folder: &Path) {
    let mut command = Command::new("sh");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/fleetup/files/sync-fleet.sh")).current_dir(folder);
    let output = command.env("REPO", &repository.path).env("BRANCH", "main").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn the_charts_script_keeps_the_fleet_file_in_step_and_each_edit_and_run_has_its_commit() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.edit_fleet(|fleet| fleet["clusters"][0]["kubeconfig"] = json!(env.path("one.kubeconfig")));
    let repository = Repository::create();
    fs::create_dir(env.path("git")).unwrap();
    let publish = || {
        repository.commit("fleet/fleet.yaml", &env.read("fleet.yaml"));
        sync_fleet(&repository, &env.path("git"));
        git(&repository.path, &["rev-parse", "main"]).trim().to_owned()
    };
    let first = publish();
    let daemon = env.start_daemon(&["-f", "git/current/fleet"]).await;
    assert_eq!(daemon.wait_for_run("Completed").await["commit"], first);

    env.patch_rollout(json!({"version": "1.1.0"}));
    let second = publish();
    wait_until(async || daemon.status().await["rollouts"][0].take(), |run| run["commit"] == second && run["run"] == 2)
        .await;
    assert_contains_all(env.run_ok("history").await, &[&format!("from 1.0.0 to 1.1.0 (commit {:.10})", second)]);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(env.run_json(&["report", "--since", "1h"], 0).await["attempts"][0]["grounds"]["commit"], second);

    // A file that differs from its commit has none.
    env.write("git/current/fleet/fleet.yaml", env.read("fleet.yaml").replace("1.1.0", "1.2.0"));
    assert!(
        wait_until(async || daemon.status().await["rollouts"][0].take(), |run| run["run"] == 3).await["commit"]
            .is_null()
    );
}

#[tokio::test]
async fn diff_names_a_changed_key_of_the_driver_a_window_that_is_always_open_and_a_new_order() {
    let env = TestEnv::empty();
    let old = format!("windows: [{{name: night, from: '22:00', to: '23:00', timezone: UTC}}]{OLD}");
    env.write("old.yaml", &old);
    let reordered = old.replace("prod-1", "x").replace("prod-2", "prod-1").replace("name: x", "name: prod-2");
    let edited = reordered.replace("from: '22:00', to: '23:00', timezone: UTC", "always: true");
    env.write("new.yaml", edited.replace("namespace: shop", "namespace: bank"));
    let report = env.run_json(&["diff", "old.yaml", "new.yaml"], 0).await;
    assert_contains_all(&report["weakened"], &["window night lets upgrades start at any time in"]);
    assert_contains_all(&report["changes"], &["driver.deployment.namespace", "start in another order"]);
}

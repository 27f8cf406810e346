//! Fleet files that have lost a guard, or whose guards select no cluster.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

const FREEZE: &str = "freezes:\n  - {name: sale, from: 2020-01-01, to: 2100-01-01}\n";

async fn dev_and_prod(extra: Value) -> (Member, Member, TestEnv) {
    let dev = Member::running(Backend::Simulated, "dev", "1.0.0").await;
    let prod = Member::running(Backend::Simulated, "prod", "1.0.0").await;
    let env = TestEnv::new(&[&prod, &dev], rollout("1.1.0", extra));
    (dev, prod, env)
}

fn waves() -> Value {
    json!([{"name": "canary", "selector": "env=dev"}, {"name": "prod", "approval": true}])
}

#[tokio::test]
async fn removing_a_freeze_pauses_the_rollout_until_the_removal_is_declared() {
    let member = Member::running(Backend::RealA, "prod", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.write("freeze.yaml", FREEZE);
    let daemon = env.start_daemon(&["-f", "."]).await;
    daemon.wait_for_upgrade("prod", "Pending Frozen").await;
    env.write("freeze.yaml", "");
    assert_contains_all(
        &daemon.wait_for_run("Paused GuardRemoved").await["message"],
        &["sale", "`removed: [freeze/sale]`"],
    );
    daemon.wait_for_upgrade("prod", "Pending GuardRemoved").await;
    assert_eq!(daemon.metric("rollout_reason", &["GuardRemoved"]).await, Some(1.0));
    env.write("freeze.yaml", FREEZE);
    daemon.wait_for_upgrade("prod", "Pending Frozen").await;
    daemon.kill().await;

    fs::remove_file(env.path("freeze.yaml")).unwrap();
    let plan = env.run_json(&["plan", "-f", "."], 0).await;
    assert_eq!(phase_and_reason(&upgrade(&plan, "prod")), "Pending GuardRemoved");
    for _ in 0..2 {
        let status = env.run_json(&["run", "--once", "-f", "."], 3).await;
        assert_eq!(phase_and_reason(&status["rollouts"][0]), "Paused GuardRemoved");
    }
    member.assert_only_read().await;
    env.write("freeze.yaml", "removed: [freeze/sale]");
    env.run_json(&["run", "--once", "-f", "."], 0).await;
    assert_contains_all(&env.events("Edit").await[0], &["freeze sale is gone"]);
}

#[tokio::test]
async fn a_new_version_whose_waves_are_missing_waits_for_resume() {
    let (dev, prod, env) = dev_and_prod(json!({"version": "1.0.0", "waves": waves()})).await;
    env.run_once(0).await;
    env.patch_rollout(json!({"version": "1.1.0", "waves": null}));
    let status = env.run_once(3).await;
    assert_contains_all(&status["rollouts"][0]["message"], &["wave canary", "wave prod", "fleetup resume cart"]);
    assert_contains_all(&env.events("Edit").await[0], &["wave canary is gone", "version changes from 1.0.0 to 1.1.0"]);
    env.run_ok("resume --all").await;
    env.run_once(3).await;
    prod.assert_untouched().await;
    dev.assert_untouched().await;
    assert_contains_all(env.run_ok("resume cart").await, &["without the guards"]);
    env.patch_rollout(json!({"version": "1.2.0"}));
    env.run_once(0).await;
}

#[tokio::test]
async fn a_guard_that_is_removed_between_two_runs_blocks_the_next_run() {
    let (_dev, prod, env) = dev_and_prod(json!({"version": "1.0.0", "waves": waves()})).await;
    env.run_once(0).await;
    env.edit_fleet(|fleet| fleet["rollouts"][0]["waves"][1] = json!({"name": "prod"}));
    assert_eq!(phase_and_reason(&env.run_once(3).await["rollouts"][0]), "Completed GuardRemoved");
    env.patch_rollout(json!({"version": "1.1.0"}));
    assert_contains_all(&env.run_once(3).await["rollouts"][0]["message"], &["`approval: false`"]);
    prod.assert_untouched().await;
}

#[tokio::test]
async fn an_exemption_applies_to_one_version_and_lifts_the_guards_that_it_names() {
    let exempt = json!({"freezes": "all", "windows": "all", "limits": ["one"], "soak": "0s", "reason": "CVE"});
    let waves = json!([{"name": "all", "soak": "1d", "maxConcurrent": 2}]);
    let (dev, prod, env) = dev_and_prod(json!({"version": "1.0.1", "exempt": exempt, "waves": waves})).await;
    env.freeze();
    env.edit_fleet(|fleet| {
        fleet["limits"] = json!([{"name": "one", "maxConcurrent": 1}]);
        fleet["windows"] = json!([{"name": "rare", "selector": "env=dev", "cron": "0 0 29 2 *", "duration": "1m"}]);
    });
    let refused = env.run(&["run", "--once"]).await;
    assert_eq!(refused.code, 2);
    assert_contains_all(refused.stderr, &["add `version: 1.0.1`"]);

    env.patch_rollout(json!({"exempt": {"version": "1.0.1"}}));
    for member in [&dev, &prod] {
        member.hang_pods_on("1.0.1");
    }
    let daemon = env.start_daemon(&[]).await;
    for member in [&dev, &prod] {
        member.wait_for_pod_on("1.0.1").await;
    }
    for member in [&dev, &prod] {
        member.unhang_pods();
    }
    daemon.wait_for_run("Completed").await;
    env.patch_rollout(json!({"version": "2.0.0"}));
    daemon.wait_for_upgrade("prod", "Pending Frozen").await;
}

#[tokio::test]
async fn a_selector_with_a_typo_is_refused_at_the_start_and_in_an_edit() {
    let (_dev, prod, env) = dev_and_prod(json!({"waves": waves()})).await;
    let good = env.read("fleet.yaml");
    let freeze = json!([{"name": "sale", "from": "2020-01-01", "to": "2100-01-01", "selector": "env=prd"}]);
    env.edit_fleet(|fleet| fleet["freezes"] = freeze.clone());
    let with_freeze = env.read("fleet.yaml");
    for (text, cause) in [(&with_freeze, "selects no cluster"), (&good.replace("env=dev", "env!=prd"), "earlier waves")]
    {
        env.write("fleet.yaml", text);
        for command in [&["check"][..], &["run", "--once"]] {
            let refused = env.run(command).await;
            assert_eq!((refused.code, refused.stderr.contains(cause)), (2, true), "{}", refused.stderr);
        }
    }
    env.write("fleet.yaml", &good);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("prod", "Pending WaitingForApproval").await;
    env.write("fleet.yaml", &with_freeze);
    wait_until(async || daemon.status().await, |status| status["fleetError"].is_string()).await;
    env.run_ok("approve cart --wave prod").await;
    daemon.wait_for_upgrade("prod", "Pending FleetFileStale").await;
    prod.assert_untouched().await;
    env.edit_fleet(|fleet| fleet["freezes"][0]["allowEmpty"] = true.into());
    daemon.wait_for_upgrade("prod", "Upgraded").await;
}

#[tokio::test]
async fn a_cluster_that_discovery_loses_does_not_invalidate_the_fleet_file() {
    let (_dev, _prod, env) = dev_and_prod(json!({})).await;
    let entry = json!({"path": "*.kubeconfig", "contexts": "(?<env>.*)"});
    env.edit_fleet(|fleet| {
        fleet["clusters"] = json!([]);
        fleet["discovery"] = json!([{"kubeconfig": entry}]);
        fleet["freezes"] = json!([{"name": "sale", "from": "2020-01-01", "to": "2100-01-01", "selector": "env=prod"}]);
        fleet["rollouts"] = json!([]);
    });
    env.run_once(0).await;
    fs::remove_file(env.path("prod.kubeconfig")).unwrap();
    env.edit_fleet(|fleet| fleet["limits"] = json!([{"maxConcurrent": 1}]));
    env.run_once(0).await;
    env.run_json(&["check"], 0).await;
    env.edit_fleet(|fleet| fleet["limits"][0]["selector"] = "env=dve".into());
    assert_eq!(env.run(&["run", "--once"]).await.code, 2);
}

#[tokio::test]
async fn a_fleet_file_in_a_subfolder_is_read_with_recursive_and_reported_without() {
    let (_dev, prod, env) = dev_and_prod(json!({})).await;
    for folder in ["teams", "_drafts", ".git", "keys"] {
        fs::create_dir(env.path(folder)).unwrap();
    }
    fs::rename(env.path("dev.kubeconfig"), env.path("keys/dev.yaml")).unwrap();
    env.edit_fleet(|fleet| fleet["clusters"][1]["kubeconfig"] = "keys/dev.yaml".into());
    for file in ["_drafts/x.yaml", ".git/x.json", "teams/notes.md"] {
        env.write(file, "not: [a fleet");
    }
    env.run_json(&["check", "-f", "."], 0).await;
    env.patch_rollout(json!({"paused": true}));
    let daemon = env.start_daemon(&["-f", "."]).await;
    daemon.wait_for_upgrade("prod", "Pending Paused").await;
    env.write("teams/pay.yaml", FREEZE);
    let status = wait_until(async || daemon.status().await, |status| status["fleetError"].is_string()).await;
    assert_contains_all(&status["fleetError"], &["teams/pay.yaml", "--recursive"]);
    assert_eq!(env.run(&["check", "-f", "."]).await.code, 2);

    fs::rename(env.path("keys"), env.path("_keys")).unwrap();
    env.edit_fleet(|fleet| fleet["clusters"][1]["kubeconfig"] = "_keys/dev.yaml".into());
    assert_eq!(env.run_json(&["check", "-f", ".", "--recursive"], 0).await["freezes"][0]["name"], "sale");
    prod.assert_untouched().await;
}

#[tokio::test]
async fn check_shows_windows_freezes_limits_and_waves() {
    let (_dev, _prod, env) = dev_and_prod(json!({"waves": waves()})).await;
    env.freeze();
    env.edit_fleet(|fleet| {
        fleet["limits"] = json!([{"per": "env", "maxConcurrent": "50%"}]);
        fleet["windows"] = json!([{"name": "nights", "selector": "env=prod", "from": "22:00", "to": "24:00"}]);
    });
    let checked = env.run_json(&["check"], 0).await;
    for (pointer, expected) in [
        ("/windows/0/clusters", json!(["prod"])),
        ("/windows/0/to", json!("24:00")),
        ("/freezes/0/to", json!("2100-01-02T00:00:00Z")),
        ("/limits/0/maxConcurrent", json!("50%")),
        ("/rollouts/0/waves/0/clusters", json!(["dev"])),
        ("/rollouts/0/waves/1/approval", json!(true)),
    ] {
        assert_eq!(checked.pointer(pointer), Some(&expected), "{pointer}");
    }
}

//! Fleet files that have lost a guard, or whose guards guard nothing.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    wait_until,
};

const FREEZE: &str = "freezes:\n  - {name: sale, from: 2020-01-01, to: 2100-01-01}\n";

async fn dev_and_prod(more: Value) -> (Member, Member, TestEnv) {
    let dev = Member::running(Backend::Simulated, "dev", "1.0.0").await;
    let prod = Member::running(Backend::Simulated, "prod", "1.0.0").await;
    let lab = TestEnv::new(&[&prod, &dev], rollout("1.1.0", more));
    (dev, prod, lab)
}

fn waves() -> Value {
    json!([{"name": "canary", "selector": "env=dev"}, {"name": "prod", "approval": true}])
}

#[tokio::test]
async fn a_file_that_is_emptied_of_its_freeze_pauses_until_the_file_says_so() {
    let member = Member::running(Backend::RealA, "prod", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    lab.write("freeze.yaml", FREEZE);
    let daemon = lab.start_daemon(&["-f", "."]).await;
    daemon.wait_for_upgrade("prod", "Pending Frozen").await;
    lab.write("freeze.yaml", "");
    assert_contains_all(
        &daemon.wait_for_run("Paused GuardRemoved").await["message"],
        &["sale", "`removed: [freeze/sale]`"],
    );
    daemon.wait_for_upgrade("prod", "Pending GuardRemoved").await;
    assert_eq!(daemon.metric("rollout_reason", &["GuardRemoved"]).await, Some(1.0));
    lab.write("freeze.yaml", FREEZE);
    daemon.wait_for_upgrade("prod", "Pending Frozen").await;
    daemon.kill().await;

    fs::remove_file(lab.path("freeze.yaml")).unwrap();
    let plan = lab.run_json(&["plan", "-f", "."], 0).await;
    assert_eq!(phase_and_reason(&upgrade(&plan, "prod")), "Pending GuardRemoved");
    for _ in 0..2 {
        let status = lab.run_json(&["run", "--once", "-f", "."], 3).await;
        assert_eq!(phase_and_reason(&status["rollouts"][0]), "Paused GuardRemoved");
    }
    member.assert_only_read().await;
    lab.write("freeze.yaml", "removed: [freeze/sale]");
    lab.run_json(&["run", "--once", "-f", "."], 0).await;
    assert_contains_all(&lab.events("Edit").await[0], &["freeze sale is gone"]);
}

#[tokio::test]
async fn the_next_release_cut_short_before_its_waves_waits_for_resume() {
    let (dev, prod, lab) = dev_and_prod(json!({"version": "1.0.0", "waves": waves()})).await;
    lab.run_once(0).await;
    lab.patch_rollout(json!({"version": "1.1.0", "waves": null}));
    let status = lab.run_once(3).await;
    assert_contains_all(&status["rollouts"][0]["message"], &["wave canary", "wave prod", "fleetup resume cart"]);
    assert_contains_all(&lab.events("Edit").await[0], &["wave canary is gone", "version changes from 1.0.0 to 1.1.0"]);
    lab.run_ok("resume --all").await;
    lab.run_once(3).await;
    prod.assert_untouched().await;
    dev.assert_untouched().await;
    assert_contains_all(lab.run_ok("resume cart").await, &["without the guards"]);
    lab.patch_rollout(json!({"version": "1.2.0"}));
    lab.run_once(0).await;
}

#[tokio::test]
async fn a_guard_that_vanishes_between_two_releases_holds_the_next() {
    let (_dev, prod, lab) = dev_and_prod(json!({"version": "1.0.0", "waves": waves()})).await;
    lab.run_once(0).await;
    lab.edit_fleet(|fleet| fleet["rollouts"][0]["waves"][1] = json!({"name": "prod"}));
    assert_eq!(phase_and_reason(&lab.run_once(3).await["rollouts"][0]), "Completed GuardRemoved");
    lab.patch_rollout(json!({"version": "1.1.0"}));
    assert_contains_all(&lab.run_once(3).await["rollouts"][0]["message"], &["`approval: false`"]);
    prod.assert_untouched().await;
}

#[tokio::test]
async fn an_exemption_is_for_one_version_and_lifts_what_it_names() {
    let exempt = json!({"freezes": "all", "windows": "all", "limits": ["one"], "soak": "0s", "reason": "CVE"});
    let waves = json!([{"name": "all", "soak": "1d", "maxConcurrent": 2}]);
    let (dev, prod, lab) = dev_and_prod(json!({"version": "1.0.1", "exempt": exempt, "waves": waves})).await;
    lab.freeze();
    lab.edit_fleet(|fleet| {
        fleet["limits"] = json!([{"name": "one", "maxConcurrent": 1}]);
        fleet["windows"] = json!([{"name": "rare", "selector": "env=dev", "cron": "0 0 29 2 *", "duration": "1m"}]);
    });
    let refused = lab.run(&["run", "--once"]).await;
    assert_eq!(refused.code, 2);
    assert_contains_all(refused.stderr, &["add `version: 1.0.1`"]);

    lab.patch_rollout(json!({"exempt": {"version": "1.0.1"}}));
    for member in [&dev, &prod] {
        member.hang_pods_on("1.0.1");
    }
    let daemon = lab.start_daemon(&[]).await;
    for member in [&dev, &prod] {
        member.wait_for_pod_on("1.0.1").await;
    }
    for member in [&dev, &prod] {
        member.unhang_pods();
    }
    daemon.wait_for_run("Completed").await;
    lab.patch_rollout(json!({"version": "2.0.0"}));
    daemon.wait_for_upgrade("prod", "Pending Frozen").await;
}

#[tokio::test]
async fn a_selector_with_a_typo_is_refused_at_the_start_and_in_an_edit() {
    let (_dev, prod, lab) = dev_and_prod(json!({"waves": waves()})).await;
    let good = lab.read("fleet.yaml");
    let freeze = json!([{"name": "sale", "from": "2020-01-01", "to": "2100-01-01", "selector": "env=prd"}]);
    lab.edit_fleet(|fleet| fleet["freezes"] = freeze.clone());
    let with_freeze = lab.read("fleet.yaml");
    for (text, cause) in [(&with_freeze, "selects no cluster"), (&good.replace("env=dev", "env!=prd"), "earlier waves")]
    {
        lab.write("fleet.yaml", text);
        for command in [&["check"][..], &["run", "--once"]] {
            let refused = lab.run(command).await;
            assert_eq!((refused.code, refused.stderr.contains(cause)), (2, true), "{}", refused.stderr);
        }
    }
    lab.write("fleet.yaml", &good);
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("prod", "Pending WaitingForApproval").await;
    lab.write("fleet.yaml", &with_freeze);
    wait_until(async || daemon.status().await, |status| status["fleetError"].is_string()).await;
    lab.run_ok("approve cart --wave prod").await;
    daemon.wait_for_upgrade("prod", "Pending FleetFileStale").await;
    prod.assert_untouched().await;
    lab.edit_fleet(|fleet| fleet["freezes"][0]["allowEmpty"] = true.into());
    daemon.wait_for_upgrade("prod", "Upgraded").await;
}

#[tokio::test]
async fn clusters_that_discovery_loses_make_no_file_invalid() {
    let (_dev, _prod, lab) = dev_and_prod(json!({})).await;
    let entry = json!({"path": "*.kubeconfig", "contexts": "(?<env>.*)"});
    lab.edit_fleet(|fleet| {
        fleet["clusters"] = json!([]);
        fleet["discovery"] = json!([{"kubeconfig": entry}]);
        fleet["freezes"] = json!([{"name": "sale", "from": "2020-01-01", "to": "2100-01-01", "selector": "env=prod"}]);
        fleet["rollouts"] = json!([]);
    });
    lab.run_once(0).await;
    fs::remove_file(lab.path("prod.kubeconfig")).unwrap();
    lab.edit_fleet(|fleet| fleet["limits"] = json!([{"maxConcurrent": 1}]));
    lab.run_once(0).await;
    lab.run_json(&["check"], 0).await;
    lab.edit_fleet(|fleet| fleet["limits"][0]["selector"] = "env=dve".into());
    assert_eq!(lab.run(&["run", "--once"]).await.code, 2);
}

#[tokio::test]
async fn a_file_in_a_subfolder_is_read_or_named() {
    let (_dev, prod, lab) = dev_and_prod(json!({})).await;
    for folder in ["teams", "_drafts", ".git", "keys"] {
        fs::create_dir(lab.path(folder)).unwrap();
    }
    fs::rename(lab.path("dev.kubeconfig"), lab.path("keys/dev.yaml")).unwrap();
    lab.edit_fleet(|fleet| fleet["clusters"][1]["kubeconfig"] = "keys/dev.yaml".into());
    for file in ["_drafts/x.yaml", ".git/x.json", "teams/notes.md"] {
        lab.write(file, "not: [a fleet");
    }
    lab.run_json(&["check", "-f", "."], 0).await;
    lab.patch_rollout(json!({"paused": true}));
    let daemon = lab.start_daemon(&["-f", "."]).await;
    daemon.wait_for_upgrade("prod", "Pending Paused").await;
    lab.write("teams/pay.yaml", FREEZE);
    let status = wait_until(async || daemon.status().await, |status| status["fleetError"].is_string()).await;
    assert_contains_all(&status["fleetError"], &["teams/pay.yaml", "--recursive"]);
    assert_eq!(lab.run(&["check", "-f", "."]).await.code, 2);

    fs::rename(lab.path("keys"), lab.path("_keys")).unwrap();
    lab.edit_fleet(|fleet| fleet["clusters"][1]["kubeconfig"] = "_keys/dev.yaml".into());
    assert_eq!(lab.run_json(&["check", "-f", ".", "--recursive"], 0).await["freezes"][0]["name"], "sale");
    prod.assert_untouched().await;
}

#[tokio::test]
async fn check_shows_windows_freezes_limits_and_waves() {
    let (_dev, _prod, lab) = dev_and_prod(json!({"waves": waves()})).await;
    lab.freeze();
    lab.edit_fleet(|fleet| {
        fleet["limits"] = json!([{"per": "env", "maxConcurrent": "50%"}]);
        fleet["windows"] = json!([{"name": "nights", "selector": "env=prod", "from": "22:00", "to": "24:00"}]);
    });
    let checked = lab.run_json(&["check"], 0).await;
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

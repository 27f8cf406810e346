//! Commits that are pushed to the branch.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use serde_json::json;

use super::{Controller, GitFleet, file_of, manifest, wait_for_message};
use crate::support::{
    assert_contains_all,
    git::{Repository, git},
    member::Backend,
    test_env::upgrade,
    wait_until,
};

fn write_script(path: &Path, text: &str) {
    fs::write(path, format!("#!/bin/sh\n{text}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// Puts the rival's commit on `main`. It renames the ref, as Git does, so that no reader finds a half-written one.
const RIVAL_LANDS: &str = "mv refs/heads/rival refs/heads/main";

#[tokio::test]
async fn clusters_that_start_together_are_each_committed_once_and_a_rival_loses_nothing() {
    let clusters = ["one", "two", "three"].map(|name| (name, Backend::Simulated));
    let fleet =
        GitFleet::new(Repository::create(), &clusters, Controller::Other, json!({}), json!({"maxConcurrent": 3})).await;
    // The rival's commit lands between fleetup's fetch and its push.
    let Repository { path, checkout, .. } = &fleet.repository;
    fs::write(checkout.join(file_of("one")), manifest("1.0.0") + "# a line of a rival\r\n").unwrap();
    git(checkout, &["commit", "--all", "-m", "A rival's change"]);
    git(checkout, &["push", "origin", "HEAD:refs/heads/rival"]);
    write_script(&path.join("hooks/pre-receive"), &format!("rm hooks/pre-receive; {RIVAL_LANDS}"));

    fleet.env.run_once(0).await;
    assert_eq!(fleet.repository.read(&file_of("one")), manifest("1.1.0") + "# a line of a rival\r\n");
    // How many commits they share depends on the machine's speed, so the benchmark measures that.
    let log = git(path, &["log", "main"]);
    assert_eq!(clusters.map(|(name, _)| log.matches(&format!("{name}: 1.0.0 to 1.1.0")).count()), [1; 3], "{log}");

    fleet.env.run_ok("rollback cart --cluster two").await;
    fleet.env.run_once(1).await;
    assert_eq!(fleet.members[1].versions().await, ["1.0.0"; 3]);
    assert_eq!(fleet.repository.read(&file_of("two")), manifest("1.0.0"));
}

#[tokio::test]
async fn a_push_whose_answer_is_lost_is_not_repeated_over_a_revert() {
    let fleet = GitFleet::simulated(json!({}), json!({})).await;
    let hook = fleet.repository.path.join("hooks/post-receive");
    write_script(&hook, "rm hooks/post-receive; sleep 15");
    let daemon = fleet.env.start_daemon(&[]).await;
    wait_until(async || hook.exists(), |exists| !exists).await;
    daemon.kill().await;
    fleet.repository.commit(&file_of("one"), &manifest("1.0.0"));
    wait_until(async || fleet.members[0].versions().await, |versions| *versions == ["1.0.0"; 3]).await;

    assert_contains_all(fleet.run(1).await, &["Failed Reverted"]);
    assert_eq!(fleet.repository.own_commits().len(), 1);
}

#[tokio::test]
async fn a_revert_after_the_success_is_reported_and_not_overwritten() {
    let fleet = GitFleet::simulated(json!({}), json!({})).await;
    fleet.run(0).await;
    fleet.repository.commit(&file_of("one"), &manifest("1.0.0"));
    assert_contains_all(fleet.run(1).await, &["Failed Reverted", "a commit set"]);
    assert_eq!(fleet.repository.own_commits().len(), 1);
}

#[tokio::test]
async fn a_refused_push_fails_with_the_servers_words_and_an_outage_only_waits() {
    let fleet = GitFleet::simulated(json!({}), json!({})).await;
    let path = &fleet.repository.path;
    write_script(&path.join("hooks/pre-receive"), "echo main is protected; exit 1");
    assert_contains_all(fleet.run(1).await, &["Failed Refused", "main is protected"]);

    fs::remove_file(path.join("hooks/pre-receive")).unwrap();
    fs::rename(path, path.with_extension("away")).unwrap();
    fleet.env.run_ok("retry cart --cluster one").await;
    let daemon = fleet.env.start_daemon(&["--probe-interval", "1s"]).await;
    assert_eq!(wait_for_message(&daemon, "one", "cannot read").await["reason"], "Unreachable");
    fs::rename(path.with_extension("away"), path).unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn ssh_gets_the_key_and_trusts_only_known_hosts() {
    let mut fleet = GitFleet::simulated(json!({}), json!({})).await;
    let repo = format!("git@git.test:{}", fleet.repository.path.display());
    fleet.env.patch_rollout(
        json!({"driver": {"git": {"repo": repo, "sshKeyFile": "deploy key", "knownHostsFile": "hosts"}}}),
    );
    let log = fleet.env.path("ssh.log");
    write_script(
        &fleet.env.path("ssh"),
        &format!("echo \"$@\" >>{}; for last; do :; done; exec sh -c \"$last\"", log.display()),
    );
    fleet.env.variables.push(("PATH", format!("{}:{}", fleet.env.path("").display(), std::env::var("PATH").unwrap())));
    assert_eq!(fleet.run(0).await, "Upgraded: ");
    assert_contains_all(
        fleet.env.read("ssh.log"),
        &["StrictHostKeyChecking=yes", "/deploy key", "/hosts", "git-receive-pack"],
    );
}

#[tokio::test]
async fn a_value_that_cannot_be_changed_alone_is_an_error_before_any_commit() {
    let fleet = GitFleet::simulated(json!({"file": "values.yaml", "field": "image.tag"}), json!({})).await;
    assert_contains_all(fleet.env.plan_blockers().await, &["Invalid", "no such file"]);
    for (content, expected) in [
        ("image: {tga: 1.0.0}", "the keys are: tga"),
        ("image: {tag: 1.0.0}\n---\nimage: {tag: 1.0.0}", "matches 2 values"),
        ("image: {tag: &v 1.0.0}\nother: *v", "an anchor or an alias"),
        ("image: {tag: '>=1.0.0'}", "more than a version"),
        ("image: {tag: 1.0.0-alpine}", "lacks its variant"),
    ] {
        fleet.repository.commit("values.yaml", content);
        assert_contains_all(fleet.env.plan_blockers().await, &["Invalid", expected]);
    }
    for (driver, expected) in [
        (json!({"file": "../values.yaml"}), "a path inside the repository"),
        (json!({"file": "values.yaml", "repo": "https://me:secret@git.test/a/b"}), "do not belong in the URL"),
        (json!({"repo": "--upload-pack=id"}), "write a URL"),
        (json!({"repo": "https://git.test/a/b", "pullRequest": {"forge": "github"}}), "tokenFile and tokenEnv"),
    ] {
        fleet.env.patch_rollout(json!({"driver": {"git": driver}}));
        assert_contains_all(fleet.env.run(&["check"]).await.stderr, &[expected]);
    }
    assert_eq!(fleet.repository.own_commits(), [""; 0]);
}

#[tokio::test]
async fn a_value_that_feeds_clusters_which_must_not_move_together_is_refused() {
    let clusters = ["one", "two"].map(|name| (name, Backend::Simulated));
    let fleet =
        GitFleet::new(Repository::create(), &clusters, Controller::Other, json!({"file": file_of("one")}), json!({}))
            .await;
    assert_contains_all(
        upgrade(&fleet.env.run_once(1).await, "two"),
        &["Invalid", "feeds the clusters one, two", "only 1 of the 2"],
    );
    assert_eq!(fleet.repository.own_commits(), [""; 0]);

    let check = async || fleet.env.run(&["check"]).await.stderr;
    fleet.env.patch_rollout(json!({"maxConcurrent": 2}));
    fleet.env.run_ok("check").await;
    fleet.env.edit_fleet(|fleet| fleet["limits"] = json!([{"name": "few", "maxConcurrent": 1}]));
    assert_contains_all(check().await, &["the limit few"]);
    let freeze =
        json!({"name": "sale", "selector": "name=two", "from": "2099-01-01", "to": "2099-02-01", "timezone": "UTC"});
    fleet.env.edit_fleet(|fleet| fleet["freezes"] = json!([freeze]));
    assert_contains_all(check().await, &["different windows or freezes"]);
    fleet.env.patch_rollout(json!({"waves": [{"name": "canary", "selector": "name=one"}, {"name": "rest"}]}));
    assert_contains_all(check().await, &["different waves"]);
}

#[tokio::test]
async fn a_gate_that_closes_while_a_push_loses_to_a_rival_holds_the_next_push() {
    let fleet = GitFleet::simulated(json!({}), json!({})).await;
    let Repository { path, checkout, .. } = &fleet.repository;
    let hook = path.join("hooks/pre-receive");
    git(checkout, &["commit", "--allow-empty", "-m", "A rival"]);
    git(checkout, &["push", "origin", "HEAD:refs/heads/rival"]);
    write_script(&hook, &format!("rm hooks/pre-receive; until [ -e paused ]; do sleep 0.1; done; {RIVAL_LANDS}"));
    let daemon = fleet.env.start_daemon(&[]).await;
    wait_until(async || hook.exists(), |exists| !exists).await;
    fleet.env.run_ok("pause --all").await;
    fs::write(path.join("paused"), "").unwrap();

    daemon.wait_for_upgrade("one", "Pending Paused").await;
    assert_eq!(fleet.repository.read(&file_of("one")), manifest("1.0.0"));
}

#[tokio::test]
async fn a_push_that_lands_after_its_deadline_is_not_withdrawn_by_a_pause() {
    let fleet = GitFleet::simulated(json!({}), json!({})).await;
    let path = &fleet.repository.path;
    let hook = path.join("hooks/pre-receive");
    write_script(&hook, "rm hooks/pre-receive; until [ -e accepted ]; do sleep 0.1; done");
    let daemon = fleet.env.start_daemon(&[]).await;
    wait_until(async || hook.exists(), |exists| !exists).await;
    fleet.env.run_ok("pause --all").await;
    wait_for_message(&daemon, "one", "no answer within").await;
    fs::write(path.join("accepted"), "").unwrap();

    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(fleet.env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(fleet.repository.own_commits().len(), 1);
}

#[tokio::test]
async fn a_shared_value_is_known_under_any_spelling_and_a_skip_holds_all_its_clusters() {
    let clusters = ["one", "two"].map(|name| (name, Backend::Simulated));
    let extra = json!({"maxConcurrent": 2, "paused": true});
    let fleet =
        GitFleet::new(Repository::create(), &clusters, Controller::Other, json!({"file": file_of("one")}), extra).await;
    fleet.env.run_once(3).await;
    fleet.env.run_ok("skip cart --cluster two").await;
    fleet.env.patch_rollout(json!({"paused": false}));
    assert_contains_all(fleet.run(1).await, &["Conflict: two reads the same value in Git, and is skipped"]);
    assert_eq!(fleet.repository.read(&file_of("one")), manifest("1.0.0"));

    fleet.env.edit_fleet(|file| {
        let rollout = &mut file["rollouts"][0];
        let mut driver = rollout["driver"].clone();
        let repo = format!("file://{}/", fleet.repository.path.display());
        json_patch::merge(
            &mut driver["git"],
            &json!({"repo": repo, "document": 0, "field": "[\"spec\"].chart.spec.version"}),
        );
        rollout["overrides"] = json!([{"selector": "name=two", "driver": driver}]);
        rollout["maxConcurrent"] = json!(1);
    });
    assert_contains_all(fleet.env.run(&["check"]).await.stderr, &["feeds the clusters one, two"]);
}

#[tokio::test]
async fn a_shared_value_is_not_committed_while_one_of_its_clusters_is_unhealthy() {
    let clusters = ["one", "two"].map(|name| (name, Backend::Simulated));
    let (driver, extra) = (json!({"file": file_of("one")}), json!({"maxConcurrent": 2}));
    let fleet = GitFleet::new(Repository::create(), &clusters, Controller::Other, driver, extra).await;
    fleet.members[1].break_pod("cart-0").await;
    let daemon = fleet.env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_for_message(&daemon, "one", "two reads the same value in Git, and waits as Unhealthy").await;
    assert_eq!(fleet.repository.own_commits(), [""; 0]);

    fleet.members[1].inject(|faults| faults.broken_pods.clear());
    fleet.members[1].pods().delete("cart-0", &Default::default()).await.unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_shared_value_is_not_committed_while_the_check_of_one_of_its_clusters_is_running() {
    let clusters = ["one", "two"].map(|name| (name, Backend::Simulated));
    let script = "test {{ cluster.name }} = one || until test -e answer; do sleep 0.1; done";
    let check = json!({"command": {"run": ["sh", "-c", script], "timeout": "3m"}});
    let (driver, extra) = (json!({"file": file_of("one")}), json!({"maxConcurrent": 2, "checks": [check]}));
    let fleet = GitFleet::new(Repository::create(), &clusters, Controller::Other, driver, extra).await;
    let daemon = fleet.env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_for_message(&daemon, "one", "two reads the same value in Git, and has a check that is still running").await;
    assert_eq!(fleet.repository.own_commits(), [""; 0]);

    fleet.env.write("answer", "");
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(fleet.repository.own_commits().len(), 1);
}

#[tokio::test]
async fn no_commit_is_made_so_close_to_a_freeze_that_it_could_be_applied_in_it() {
    let fleet = GitFleet::simulated(json!({}), json!({})).await;
    let from = format!("{:.0}", jiff::Timestamp::now() + jiff::SignedDuration::from_mins(4));
    fleet.env.edit_fleet(|file| file["freezes"] = json!([{"name": "sale", "from": from, "to": "2100-01-01"}]));
    let daemon = fleet.env.start_daemon(&[]).await;
    assert_eq!(wait_for_message(&daemon, "one", "within syncDelay").await["reason"], "Frozen");
    assert_eq!(fleet.repository.own_commits(), [""; 0]);

    fleet.env.patch_rollout(json!({"driver": {"git": {"syncDelay": "10s"}}}));
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

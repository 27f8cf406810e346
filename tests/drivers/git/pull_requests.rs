//! Pull requests, on the stand-ins for GitHub and GitLab.

use serde_json::{Value, json};

use super::{Controller, GitFleet, file_of, manifest, wait_for_message};
use crate::support::{
    assert_contains_all,
    forge::{Forge, Pull, TOKEN},
    git::Repository,
    member::Backend,
    wait_until,
};

async fn fleet_on(kind: &'static str, clusters: &[&str], merge: bool, extra: Value) -> (GitFleet, Forge) {
    let repository = Repository::create();
    let forge = Forge::start(kind, &repository).await;
    let clusters: Vec<_> = clusters.iter().map(|name| (*name, Backend::Simulated)).collect();
    let mut fleet =
        GitFleet::new(repository, &clusters, Controller::Other, json!({"pullRequest": forge.settings(merge)}), extra)
            .await;
    fleet.env.variables.push(("FORGE_TOKEN", TOKEN.into()));
    (fleet, forge)
}

async fn wait_for_pulls(forge: &Forge, is_done: impl Fn(&[Pull]) -> bool) -> Vec<Pull> {
    wait_until(async || forge.pulls(), |pulls| is_done(pulls)).await
}

async fn is_a_draft_while_a_gate_holds_it_and_is_merged_once_approved(kind: &'static str) {
    let (fleet, forge) =
        fleet_on(kind, &["one", "two"], true, json!({"maxConcurrent": 2, "progressDeadline": "10s"})).await;
    forge.state.lock().unwrap().needs_approval = true;
    forge.state.lock().unwrap().lost_answers = 2;
    let daemon = fleet.env.start_daemon(&[]).await;
    let waiting = wait_for_message(&daemon, "two", "approving review is required").await;
    assert_contains_all(&waiting, &["WaitingForReview", "https://forge.test/pull/1"]);
    assert_contains_all(&forge.pulls()[0].text, &["| one | 1.0.0 | 1.1.0 |", "| two | 1.0.0 | 1.1.0 |"]);

    fleet.env.freeze();
    assert_eq!(wait_for_message(&daemon, "one", "is a draft: freeze").await["reason"], "Frozen");
    forge.state.lock().unwrap().needs_approval = false;
    fleet.env.run_ok("pause cart").await;
    fleet.env.unfreeze();
    daemon.wait_for_upgrade("one", "Upgrading Paused").await;
    assert!(forge.pulls()[0].is_draft && forge.pulls()[0].merge_commit.is_none());

    fleet.env.run_ok("resume cart").await;
    daemon.wait_for_run("Completed").await;
    assert_eq!(forge.pulls().len(), 1);
    assert_eq!(forge.pulls()[0].title, "Upgrade cart to 1.1.0 (run 1, wave all)");
    assert_eq!(fleet.repository.branches(), ["main"]);
    assert!(!fleet.env.run_ok("state export").await.contains(TOKEN));
}

#[tokio::test]
async fn on_github_a_pull_request_is_a_draft_while_a_gate_holds_it_and_is_merged_once_approved() {
    is_a_draft_while_a_gate_holds_it_and_is_merged_once_approved("github").await;
}

#[tokio::test]
async fn on_gitlab_a_merge_request_is_a_draft_while_a_gate_holds_it_and_is_merged_once_approved() {
    is_a_draft_while_a_gate_holds_it_and_is_merged_once_approved("gitlab").await;
}

#[tokio::test]
async fn a_merge_against_a_freeze_is_followed_and_reported() {
    let (fleet, forge) = fleet_on("github", &["one"], false, json!({})).await;
    let daemon = fleet.env.start_daemon(&[]).await;
    wait_for_message(&daemon, "one", "waits for a person to merge it").await;
    fleet.env.freeze();
    daemon.wait_for_upgrade("one", "Upgrading Frozen").await;
    forge.state.lock().unwrap().merge(0);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_contains_all(fleet.env.events("Warning").await.concat(), &["merged against a gate", "Frozen"]);
    let report = fleet.env.run_json(&["report", "--since", "1h"], 0).await;
    assert_eq!(report["attempts"][0]["grounds"]["timing"], "outside");
}

#[tokio::test]
async fn a_pull_request_is_replaced_when_a_cluster_leaves_it_or_it_conflicts_and_an_abort_closes_it() {
    let (fleet, forge) = fleet_on("gitlab", &["one", "two"], false, json!({"maxConcurrent": 2})).await;
    let daemon = fleet.env.start_daemon(&[]).await;
    wait_for_message(&daemon, "two", "waits for a person to merge it").await;
    fleet.env.patch_rollout(json!({"selector": "name=one"}));
    let pulls = wait_for_pulls(&forge, |pulls| pulls.len() == 2).await;
    assert!(pulls[0].is_closed && pulls[1].text.contains("| one |") && !pulls[1].text.contains("| two |"));

    fleet.repository.commit(&file_of("one"), &manifest("1.0.0").replace("changelog", "release notes"));
    assert!(wait_for_pulls(&forge, |pulls| pulls.len() == 3).await[1].is_closed);
    wait_for_message(&daemon, "one", "pull/3 waits").await;
    fleet.env.run_ok("abort cart").await;
    daemon.wait_for_upgrade("one", "Cancelled").await;
    assert!(forge.pulls().iter().all(|pull| pull.is_closed && pull.title.ends_with("(withdrawn by fleetup)")));
    assert_eq!(fleet.env.attempts().await, [""; 0]);
}

#[tokio::test]
async fn a_pull_request_is_not_merged_while_one_of_its_clusters_is_unhealthy_or_with_someone_elses_changes() {
    let (fleet, forge) = fleet_on("github", &["one", "two"], true, json!({"maxConcurrent": 2})).await;
    forge.state.lock().unwrap().needs_approval = true;
    let daemon = fleet.env.start_daemon(&[]).await;
    wait_for_message(&daemon, "two", "approving review is required").await;
    fleet.members[1].break_pod("cart-0").await;
    wait_for_message(&daemon, "one", "is a draft: cluster two").await;

    fleet.repository.commit_on(&forge.pulls()[0].branch, &[("other.yaml".into(), "unreviewed: true".into())]);
    forge.state.lock().unwrap().needs_approval = false;
    fleet.members[1].inject(|faults| faults.broken_pods.clear());
    fleet.members[1].pods().delete("cart-0", &Default::default()).await.unwrap();
    wait_for_message(&daemon, "one", "a person has to merge it").await;
    assert!(forge.pulls()[0].merge_commit.is_none());

    fleet.env.run_ok("abort cart").await;
    for cluster in ["one", "two"] {
        daemon.wait_for_upgrade(cluster, "Cancelled").await;
    }
    assert!(fleet.repository.branches().contains(&forge.pulls()[0].branch), "someone else's commit is kept");
}

#[tokio::test]
async fn the_automatic_rollback_has_its_own_pull_request() {
    let (fleet, forge) = fleet_on("github", &["one"], true, json!({"rollback": "auto"})).await;
    fleet.members[0].inject(|faults| faults.crashing = ["1.1.0".into()].into());
    assert_contains_all(fleet.run(1).await, &["RolledBack PodFaulty"]);
    assert_eq!(forge.pulls()[1].title, "Roll back cart to 1.0.0 (run 1, wave all)");
    assert_eq!(fleet.members[0].versions().await, ["1.0.0"; 3]);
    assert_eq!(fleet.repository.branches(), ["main"]);
}

//! Three waves by pull request, on a real Gitea and real API servers.

use reqwest::Method;
use serde_json::{Value, json};

use super::{Controller, GitFleet, file_of, manifest, wait_for_message};
use crate::support::{
    assert_contains_all,
    git::{Repository, git},
    gitea::{GiteaUser, PASSWORD},
    member::Backend,
    test_env::{phase_and_reason, upgrade},
    wait_until,
};

/// A repository whose branch `main` takes only approved pull requests, and pushes from its owner.
struct ProtectedRepository {
    owner: GiteaUser,
    bot: GiteaUser,
    api: String,
}

impl ProtectedRepository {
    async fn create() -> (Self, Repository) {
        let (owner, bot) = (GiteaUser::create().await, GiteaUser::create().await);
        let api = owner.create_repository("fleet").await;
        owner.call(Method::PUT, &format!("{api}/collaborators/{}", bot.name), json!({"permission": "write"})).await;
        let protection = json!({
            "rule_name": "main", "required_approvals": 1,
            "enable_push": true, "enable_push_whitelist": true, "push_whitelist_usernames": [owner.name],
        });
        owner.call(Method::POST, &format!("{api}/branch_protections"), protection).await;
        let url =
            format!("{}/{}/fleet.git", owner.url.replace("://", &format!("://{}:{PASSWORD}@", owner.name)), owner.name);
        let repository = Repository::on_server(owner.repository_folder("fleet"), &url);
        (Self { owner, bot, api }, repository)
    }

    async fn pull(&self, number: usize) -> Value {
        let response =
            self.owner.request(Method::GET, &format!("api/v1/{}/pulls/{number}", self.api)).send().await.unwrap();
        if response.status().is_success() { response.json().await.unwrap() } else { Value::Null }
    }

    async fn approve(&self, number: usize) {
        self.owner
            .call(Method::POST, &format!("{}/pulls/{number}/reviews", self.api), json!({"event": "APPROVED"}))
            .await;
    }
}

#[tokio::test]
async fn three_waves_pass_a_protected_branch_a_closed_request_a_rival_and_a_kill_at_each_step() {
    let (gitea, repository) = ProtectedRepository::create().await;
    let clusters =
        [("one", Backend::RealA), ("stage", Backend::RealB), ("prod-1", Backend::RealA), ("prod-2", Backend::RealB)];
    let driver =
        json!({"repo": format!("{}/{}/fleet.git", gitea.owner.url, gitea.owner.name), "tokenEnv": "GIT_TOKEN"});
    let waves = json!([{"name": "canary", "selector": "name=one", "soak": "1s"}, {"name": "stage", "selector": "name=stage"}, {"name": "prod", "maxConcurrent": 2}]);
    let mut fleet = GitFleet::new(repository, &clusters, Controller::Other, driver, json!({"waves": waves})).await;
    fleet.env.variables.push(("GIT_TOKEN", gitea.bot.token.clone()));
    let GitFleet { env, repository, members } = &fleet;
    assert_contains_all(fleet.run(1).await, &["Failed Refused", "protected branch"]);
    env.patch_rollout(
        json!({"driver": {"git": {"pullRequest": {"forge": "gitea", "merge": true, "method": "squash"}}}}),
    );
    env.run_ok("retry cart --cluster one").await;

    // The canary: the daemon is killed whenever it has stored an intent, or a change shows on the server.
    let mut is_approved = false;
    let mut kills = 0;
    let progress = async || {
        let pull = gitea.pull(1).await;
        let refs = git(&repository.path, &["for-each-ref", "refs/heads"]);
        (env.events("Write").await.len(), refs, pull["title"].clone(), pull["merged"].clone(), env.attempts().await)
    };
    while !env.attempts().await.contains(&"1.0.0 1.1.0 succeeded".to_owned()) {
        let before = progress().await;
        if !before.2.is_null() && !std::mem::replace(&mut is_approved, true) {
            gitea.approve(1).await;
        }
        let daemon = env.start_daemon(&[]).await;
        wait_until(progress, |now| *now != before).await;
        daemon.kill().await;
        kills += 1;
    }
    assert!(kills >= 5, "{kills}");

    // Staging: a person closes the pull request, and no other is opened until a retry.
    let daemon = env.start_daemon(&[]).await;
    wait_for_message(&daemon, "stage", "/pulls/2 waits").await;
    assert_contains_all(
        &gitea.pull(2).await["body"],
        &["| stage | 1.0.0 | 1.1.0 |", "Wave canary: 1 of 1 on 1.1.0, healthy through a soak of 1s"],
    );
    daemon.kill().await;
    gitea.owner.call(Method::PATCH, &format!("{}/pulls/2", gitea.api), json!({"state": "closed"})).await;
    for _ in 0..2 {
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "stage")), "Failed PullRequestClosed");
    }
    assert!(gitea.pull(3).await.is_null());
    env.run_ok("retry cart --cluster stage").await;
    let daemon = env.start_daemon(&[]).await;
    wait_for_message(&daemon, "stage", "/pulls/3 waits").await;
    repository.commit("rival.yaml", "kept: true\n");
    gitea.approve(3).await;

    // Production: both clusters share a pull request, which a pause holds even once it is approved.
    wait_for_message(&daemon, "prod-2", "/pulls/4 waits").await;
    env.run_ok("pause cart").await;
    daemon.wait_for_upgrade("prod-1", "Upgrading Paused").await;
    gitea.approve(4).await;
    assert_eq!(gitea.pull(4).await["draft"], true);
    env.run_ok("resume cart").await;
    daemon.wait_for_run("Completed").await;

    for member in members {
        assert_eq!(member.versions().await, ["1.1.0"; 3]);
        assert_eq!(repository.read(&file_of(&member.name)), manifest("1.1.0"));
    }
    assert_eq!(repository.read("rival.yaml"), "kept: true\n");
    assert!(gitea.pull(5).await.is_null());
    assert_eq!(git(&repository.path, &["log", "--format=%s", "--grep=^Upgrade cart", "main"]).lines().count(), 3);
    assert!(!env.run_ok("state export").await.contains(&gitea.bot.token));
}

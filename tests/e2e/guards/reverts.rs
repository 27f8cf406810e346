//! On PostgreSQL, a fleet file that returns to earlier content is either a revert or a stale copy.

use std::fs;

use serde_json::json;

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    postgres::Database,
    replicas::{start_replica, write_token_settings},
    test_env::{TestEnv, rollout},
    wait_until,
};

async fn git(env: &TestEnv, words: &str) {
    let mut git = tokio::process::Command::new("git");
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"]).args(words.split(' '));
    let output = git.current_dir(env.path("")).env("GIT_CONFIG_GLOBAL", "/dev/null").output().await.unwrap();
    assert!(output.status.success(), "git {words}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A fleet whose kubeconfig is at one path for every copy of its file.
async fn fleet() -> (Member, TestEnv, Database) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.edit_fleet(|fleet| fleet["clusters"][0]["kubeconfig"] = json!(env.path("one.kubeconfig")));
    (member, env, Database::create().await)
}

async fn run_once_with_file(env: &TestEnv, database: &Database, file: &str, code: i32) -> String {
    let url = database.url();
    let output =
        env.run(&[&["run", "--once", "--state", &url, "-f", file], &write_token_settings(env)[..]].concat()).await;
    assert_eq!(output.code, code, "{}", output.stderr);
    output.stderr
}

#[tokio::test]
async fn a_git_revert_during_a_failover_rolls_back_and_a_clone_of_an_old_commit_does_not() {
    let (member, env, database) = fleet().await;
    for words in ["init -q", "add fleet.yaml", "commit -qm first", "branch old"] {
        git(&env, words).await;
    }
    run_once_with_file(&env, &database, "fleet.yaml", 0).await;
    env.patch_rollout(json!({"version": "1.1.0"}));
    git(&env, "commit -qam second").await;
    run_once_with_file(&env, &database, "fleet.yaml", 0).await;

    git(&env, "clone -q --branch old . stale").await;
    assert_contains_all(
        run_once_with_file(&env, &database, "stale/fleet.yaml", 3).await,
        &["older than the one last in force"],
    );
    assert_eq!(member.versions().await, ["1.1.0"; 3]);

    git(&env, "clone -q . copy").await;
    let leader = start_replica(&env, &database.url(), &[]).await;
    let _standby = start_replica(&env, &database.url(), &["-f", "copy/fleet.yaml"]).await;
    leader.kill().await;
    git(&env, "-C copy revert --no-edit HEAD").await;
    // The Git history must decide, so the file gets a date that would make it look stale.
    let copy = fs::File::options().write(true).open(env.path("copy/fleet.yaml")).unwrap();
    copy.set_modified(std::time::UNIX_EPOCH).unwrap();
    wait_until(async || member.versions().await, |versions| *versions == ["1.0.0"; 3]).await;
}

#[tokio::test]
async fn without_git_the_file_date_decides_on_a_revert_and_an_equal_date_blocks() {
    let (member, env, database) = fleet().await;
    let old = env.read("fleet.yaml");
    env.write("stale.yaml", &old);
    run_once_with_file(&env, &database, "fleet.yaml", 0).await;
    env.patch_rollout(json!({"version": "1.1.0"}));
    run_once_with_file(&env, &database, "fleet.yaml", 0).await;
    assert_contains_all(
        run_once_with_file(&env, &database, "stale.yaml", 3).await,
        &["older than the one last in force"],
    );

    let same_date = fs::metadata(env.path("fleet.yaml")).unwrap().modified().unwrap();
    fs::File::options().write(true).open(env.path("stale.yaml")).unwrap().set_modified(same_date).unwrap();
    assert_contains_all(
        run_once_with_file(&env, &database, "stale.yaml", 3).await,
        &["whether the fleet file is a revert"],
    );
    assert_eq!(member.versions().await, ["1.1.0"; 3]);

    env.write("fleet.yaml", &old);
    run_once_with_file(&env, &database, "fleet.yaml", 0).await;
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

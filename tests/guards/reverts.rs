//! On PostgreSQL, a copy of the fleet file that goes back is a revert or a stale copy.

use std::fs;

use serde_json::json;

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, rollout},
    member::{Backend, Member},
    postgres::Database,
    replicas::{start_replica, write_token_settings},
    wait_until,
};

async fn git(lab: &TestEnv, words: &str) {
    let mut git = tokio::process::Command::new("git");
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"]).args(words.split(' '));
    let output = git.current_dir(lab.path("")).env("GIT_CONFIG_GLOBAL", "/dev/null").output().await.unwrap();
    assert!(output.status.success(), "git {words}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A fleet whose kubeconfig is at one path for every copy of its file.
async fn fleet() -> (Member, TestEnv, Database) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    lab.edit_fleet(|fleet| fleet["clusters"][0]["kubeconfig"] = json!(lab.path("one.kubeconfig")));
    (member, lab, Database::create().await)
}

async fn once(lab: &TestEnv, database: &Database, file: &str, code: i32) -> String {
    let url = database.url();
    let finished =
        lab.run(&[&["run", "--once", "--state", &url, "-f", file], &write_token_settings(lab)[..]].concat()).await;
    assert_eq!(finished.code, code, "{}", finished.stderr);
    finished.stderr
}

#[tokio::test]
async fn a_git_revert_that_arrives_during_a_failover_rolls_back_and_a_fresh_clone_of_an_old_commit_does_not() {
    let (member, lab, database) = fleet().await;
    for words in ["init -q", "add fleet.yaml", "commit -qm first", "branch old"] {
        git(&lab, words).await;
    }
    once(&lab, &database, "fleet.yaml", 0).await;
    lab.patch_rollout(json!({"version": "1.1.0"}));
    git(&lab, "commit -qam second").await;
    once(&lab, &database, "fleet.yaml", 0).await;

    git(&lab, "clone -q --branch old . stale").await;
    assert_contains_all(once(&lab, &database, "stale/fleet.yaml", 3).await, &["older than the one last in force"]);
    assert_eq!(member.versions().await, ["1.1.0"; 3]);

    git(&lab, "clone -q . copy").await;
    let leader = start_replica(&lab, &database.url(), &[]).await;
    let _standby = start_replica(&lab, &database.url(), &["-f", "copy/fleet.yaml"]).await;
    leader.kill().await;
    git(&lab, "-C copy revert --no-edit HEAD").await;
    // The history decides, and not this date.
    let copy = fs::File::options().write(true).open(lab.path("copy/fleet.yaml")).unwrap();
    copy.set_modified(std::time::UNIX_EPOCH).unwrap();
    wait_until(async || member.versions().await, |versions| *versions == ["1.0.0"; 3]).await;
}

#[tokio::test]
async fn with_no_checkout_the_date_decides_and_one_that_tells_nothing_holds() {
    let (member, lab, database) = fleet().await;
    let old = lab.read("fleet.yaml");
    lab.write("stale.yaml", &old);
    once(&lab, &database, "fleet.yaml", 0).await;
    lab.patch_rollout(json!({"version": "1.1.0"}));
    once(&lab, &database, "fleet.yaml", 0).await;
    assert_contains_all(once(&lab, &database, "stale.yaml", 3).await, &["older than the one last in force"]);

    let same_date = fs::metadata(lab.path("fleet.yaml")).unwrap().modified().unwrap();
    fs::File::options().write(true).open(lab.path("stale.yaml")).unwrap().set_modified(same_date).unwrap();
    assert_contains_all(once(&lab, &database, "stale.yaml", 3).await, &["whether the fleet file is a revert"]);
    assert_eq!(member.versions().await, ["1.1.0"; 3]);

    lab.write("fleet.yaml", &old);
    once(&lab, &database, "fleet.yaml", 0).await;
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

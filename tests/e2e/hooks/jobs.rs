//! Hooks that are Jobs, under the real job controller.

use fleetup::sim::remote::{items, name};
use serde_json::{Value, json};

use super::{calls, env_with_hooks, member, shell_hook, wait_for_message};
use crate::support::{
    api_proxy::Intercept,
    assert_contains_all,
    member::Member,
    test_env::{TestEnv, phase_and_reason, upgrade},
    wait_until,
};

/// Writes the manifest of a Job whose image has the hook's name as its tag, and returns the hook.
fn job_hook(env: &TestEnv, name: &str, args: &[&str]) -> Value {
    let container = json!({"name": "main", "image": format!("tools:{name}"), "args": args});
    let job =
        json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": {"containers": [container]}}}});
    env.write(&format!("{name}.yaml"), job.to_string());
    json!({"name": name, "job": format!("{name}.yaml")})
}

async fn jobs(member: &Member) -> Vec<Value> {
    items(&member.get("apis/batch/v1/jobs").await["items"]).cloned().collect()
}

#[tokio::test]
async fn a_job_gets_earlier_output_as_text_and_its_log_is_its_output() {
    let mut member = member().await;
    let _proxy = member.start_proxy().await;
    let env = env_with_hooks(&member, json!({}));
    let ticket = job_hook(&env, "ticket", &["CHG-{{ to }}", "{{ hooks.text.output }}"]);
    env.patch_rollout(json!({"hooks": {"before": [shell_hook("text", r#"echo '"]}, kind: Pod'"#), ticket]}}));
    env.run_ok("plan").await;
    assert!(jobs(&member).await.is_empty());
    env.run_once(0).await;
    assert_eq!(calls(&env), ["smoke", r#"close|CHG-1.1.0 "]}, kind: Pod|succeeded"#]);
    let [job] = &jobs(&member).await[..] else { panic!("there should be one Job") };
    assert!(name(job).starts_with("fleetup-ticket-") && job["spec"]["ttlSecondsAfterFinished"] == 86400, "{job}");
}

#[tokio::test]
async fn a_jump_of_the_clock_does_not_delete_a_running_job() {
    let mut member = member().await;
    let proxy = member.start_proxy().await;
    let env = env_with_hooks(&member, json!({}));
    env.patch_rollout(json!({"hooks": {"before": [job_hook(&env, "backup", &[])], "finally": null}}));
    member.hang_pods_on("backup");
    env.write("clock", "+0");
    let mut command = env.command(&["run"]);
    let daemon = env.spawn_daemon(env.set_clock_by_file(&mut command));
    wait_for_message(&daemon, "hook backup is running").await;
    env.write("clock", "+3h");
    let before = proxy.requests().len();
    let job_requests = async || {
        let requests = proxy.requests().split_off(before);
        requests.into_iter().filter(|request| request.contains("/jobs/")).collect::<Vec<_>>()
    };
    let is_delete = |request: &String| request.starts_with("DELETE");
    let requests = wait_until(job_requests, |requests| requests.len() >= 6 || requests.iter().any(is_delete)).await;
    assert!(!requests.iter().any(is_delete), "{requests:?}");
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_failed_pod_is_not_run_again_and_a_hanging_one_ends_at_the_timeout() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    let mut cleanup = job_hook(&env, "cleanup", &[]);
    cleanup["timeout"] = "2s".into();
    env.patch_rollout(json!({"hooks": {"before": [job_hook(&env, "backup", &[])], "finally": [cleanup]}}));
    member.inject(|faults| faults.crashing.extend(["backup".into()]));
    member.hang_pods_on("cleanup");
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed HookFailed");
    assert_contains_all(&failed["message"], &["the before hook backup failed", "BackoffLimitExceeded"]);
    assert_contains_all(&failed["warnings"], &["the finally hook cleanup failed", "DeadlineExceeded"]);
    assert_eq!(jobs(&member).await[0]["status"]["failed"], 1);
    member.assert_untouched().await;
}

#[tokio::test]
async fn a_job_is_created_once_wherever_the_daemon_is_killed() {
    let mut member = member().await;
    let proxy = member.start_proxy().await;
    let env = env_with_hooks(&member, json!({}));
    let [before, after, finally] = ["backup", "smoke", "close"].map(|name| [job_hook(&env, name, &[])]);
    env.patch_rollout(json!({"hooks": {"before": before, "after": after, "finally": finally}}));
    for tag in ["backup", "smoke", "close"] {
        member.hang_pods_on(tag);
    }
    for (index, tag) in ["backup", "smoke", "close"].into_iter().enumerate() {
        for mode in [Intercept::DropRequest, Intercept::DropResponse] {
            let intercepted = proxy.intercept(("POST", "/jobs"), mode);
            let daemon = env.start_daemon(&[]).await;
            intercepted.await;
            daemon.kill().await;
        }
        let daemon = env.start_daemon(&[]).await;
        wait_for_message(&daemon, &format!("hook {tag} is running: Job ")).await;
        daemon.kill().await;
        member.inject(|faults| faults.hanging.retain(|hanging| hanging != tag));
        assert_eq!(jobs(&member).await.len(), index + 1);
    }
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
}

#[tokio::test]
async fn a_deleted_job_has_an_unknown_outcome_and_a_retry_creates_another() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    env.patch_rollout(json!({"hooks": {"after": [job_hook(&env, "smoke", &[])]}}));
    member.hang_pods_on("smoke");
    let daemon = env.start_daemon(&[]).await;
    wait_for_message(&daemon, "hook smoke is running").await;
    member.kubectl(&["delete", "jobs", "--all", "--wait=false"], "").await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Failed OutcomeUnknown").await["message"],
        &["has been deleted"],
    );
    assert!(jobs(&member).await.is_empty());
    member.unhang_pods();
    env.run_ok("retry cart --cluster one").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    wait_until(async || jobs(&member).await.len(), |count| *count == 1).await;
}

#[tokio::test]
async fn preflight_finds_a_refused_job_and_missing_permissions_and_rbac_grants_them() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    env.use_least_permissions(&member).await;
    env.patch_rollout(json!({"hooks": {"before": [job_hook(&env, "ticket", &[])]}}));
    let expected = ["Forbidden: for the hooks' Jobs", "create, delete, get jobs.batch", "pods/log"];
    assert_contains_all(env.plan_blockers().await, &expected);

    env.use_least_permissions(&member).await;
    let manifest = env.read("ticket.yaml");
    env.write("ticket.yaml", manifest.replace("\"args\"", "\"arguments\""));
    wait_until(async || env.plan_blockers().await, |blockers| blockers.contains("unknown field")).await;
    env.write("ticket.yaml", manifest);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
}

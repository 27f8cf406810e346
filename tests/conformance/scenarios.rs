//! The conformance scenarios. Each runs once for each driver and backend.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{
    api_proxy::{ApiProxy, Intercept},
    assert_contains_all,
    member::{Backend, Member},
    targets::Fixture,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

/// Installs a target on the version `installed` behind a proxy, and writes a rollout to `F::TO`.
pub async fn prepare<F: Fixture>(backend: Backend, installed: &str, settings: Value) -> (Member, ApiProxy, TestEnv) {
    let mut member = Member::empty(backend, "one").await;
    F::install(&member, installed).await;
    let proxy = member.start_proxy().await;
    let mut rollout = rollout(F::TO, settings);
    rollout["driver"] = F::driver();
    let env = TestEnv::new(&[&member], rollout);
    (member, proxy, env)
}

fn rollback<F: Fixture>() -> &'static str {
    if F::ROLLS_BACK { "auto" } else { "manual" }
}

async fn assert_one_attempt<F: Fixture>(env: &TestEnv, result: &str) {
    assert_eq!(env.attempts().await, [format!("{} {} {result}", F::FROM, F::TO)]);
}

async fn assert_upgraded<F: Fixture>(member: &Member, env: &TestEnv) {
    assert_one_attempt::<F>(env, "succeeded").await;
    F::assert_requested_once(member).await;
    assert_eq!(F::running(member).await.as_deref(), Some(F::TO));
    assert_eq!(member.leases().await, [Value::Null; 0]);
}

pub async fn upgrades_once_and_then_writes_nothing<F: Fixture>(backend: Backend) {
    let (member, proxy, env) = prepare::<F>(backend, F::FROM, json!({})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_upgraded::<F>(&member, &env).await;

    let writes = proxy.writes();
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(proxy.writes(), writes, "a second run must write nothing");
}

/// Covers an upgrade, and a rollback if the driver supports rollbacks.
pub async fn needs_only_the_permissions_that_rbac_prints<F: Fixture>(backend: Backend) {
    let member = Member::empty(backend, "one").await;
    F::install(&member, F::FROM).await;
    let mut rollout = rollout(F::TO, json!({"rollback": rollback::<F>()}));
    rollout["driver"] = F::driver();
    let env = TestEnv::new(&[&member], rollout);
    env.use_least_permissions(&member).await;
    if F::ROLLS_BACK {
        F::make_faulty(&member);
        assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
        member.inject(|faults| *faults = Default::default());
        env.run_ok("retry cart --cluster one").await;
    }
    let output = env.run(&["run", "--once"]).await;
    assert!(output.code == 0 && !output.stderr.contains("orbidden"), "{}{}", output.stdout, output.stderr);
    assert_eq!((F::running(&member).await.as_deref(), member.leases().await), (Some(F::TO), vec![]));
}

pub async fn plan_writes_nothing<F: Fixture>(backend: Backend) {
    let (_member, proxy, env) = prepare::<F>(backend, F::FROM, json!({})).await;
    let planned = upgrade(&env.run_json(&["plan"], 0).await, "one");
    assert_eq!((&planned["from"], &planned["blockers"], proxy.writes()), (&json!(F::FROM), &json!([]), vec![]));
}

pub async fn writes_nothing_to_an_up_to_date_target<F: Fixture>(backend: Backend) {
    let (_member, proxy, env) = prepare::<F>(backend, F::TO, json!({})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate");
    assert_eq!((proxy.writes(), env.attempts().await), (vec![], vec![]));
}

pub async fn stale_status_is_neither_success_nor_failure<F: Fixture>(backend: Backend) {
    let settings = json!({"stableFor": "0s", "progressDeadline": "6s", "rollback": rollback::<F>()});
    let (member, proxy, env) = prepare::<F>(backend, F::FROM, settings).await;
    member.set_stalled(true);
    let daemon = env.start_daemon(&[]).await;
    // The first Lease renewal comes later than the progress deadline, so waiting for it proves that the deadline is on
    // hold.
    wait_until(
        async || proxy.writes(),
        |writes| writes.iter().any(|write| write.starts_with("PUT") && write.contains("/leases/")),
    )
    .await;
    daemon.wait_for_upgrade("one", F::STALLED).await;
    assert_one_attempt::<F>(&env, "-").await;
    member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_upgraded::<F>(&member, &env).await;
}

pub async fn fails_on_a_faulty_version_and_does_not_retry<F: Fixture>(backend: Backend) {
    let (member, proxy, env) = prepare::<F>(backend, F::FROM, json!({})).await;
    F::make_faulty(&member);
    let failed = upgrade(&env.run_once(1).await, "one");
    assert!(failed["phase"] == "Failed" && failed["reason"] != "ProgressDeadlineExceeded", "{failed}");

    let writes = proxy.writes();
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), phase_and_reason(&failed));
    assert_eq!(proxy.writes(), writes, "a failed upgrade must not be retried automatically");
    assert_one_attempt::<F>(&env, "failed").await;
}

pub async fn a_retry_on_the_version_only_verifies<F: Fixture>(backend: Backend) {
    let hooks = json!({"after": [{"name": "smoke", "run": ["test", "-e", "mended"]}]});
    let (member, _proxy, env) = prepare::<F>(backend, F::FROM, json!({"hooks": hooks})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed HookFailed");

    env.write("mended", "");
    env.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    F::assert_requested_once(&member).await;
    assert_eq!(F::running(&member).await.as_deref(), Some(F::TO));
}

pub async fn fails_at_the_deadline<F: Fixture>(backend: Backend) {
    let (member, _proxy, env) = prepare::<F>(backend, F::FROM, json!({"progressDeadline": "1s"})).await;
    member.hang_pods_on(F::TO);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed ProgressDeadlineExceeded");
    assert_one_attempt::<F>(&env, "failed").await;
}

async fn assert_resumes_after_a_kill<F: Fixture>(backend: Backend, intercept: Intercept) {
    let (member, proxy, env) = prepare::<F>(backend, F::FROM, json!({})).await;
    let intercepted = proxy.intercept(F::OPENING_WRITE, intercept);
    let daemon = env.start_daemon(&[]).await;
    intercepted.await;
    daemon.kill().await;

    let status = env.run_once(0).await;
    assert_eq!(upgrade(&status, "one")["from"], F::FROM);
    assert_upgraded::<F>(&member, &env).await;
    let events = env.run_json(&["history", "--limit", "1000"], 0).await["events"].to_string();
    assert!(!events.contains("Locked"), "a restart does not wait for its own Lease: {events}");
    assert_eq!(events.contains("nothing was written"), intercept == Intercept::DropRequest, "{events}");
}

pub async fn resumes_after_a_kill_before_the_write<F: Fixture>(backend: Backend) {
    assert_resumes_after_a_kill::<F>(backend, Intercept::DropRequest).await;
}

pub async fn resumes_after_a_kill_after_the_write<F: Fixture>(backend: Backend) {
    assert_resumes_after_a_kill::<F>(backend, Intercept::DropResponse).await;
}

pub async fn an_outage_does_not_count_against_the_deadline<F: Fixture>(backend: Backend) {
    const DEADLINE: Duration = Duration::from_secs(5);
    let settings = json!({"progressDeadline": format!("{}s", DEADLINE.as_secs()), "rollback": rollback::<F>()});
    let (member, proxy, env) = prepare::<F>(backend, F::FROM, settings).await;
    member.hang_pods_on(F::TO);
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || F::running(&member).await, |running| running.as_deref() != Some(F::FROM)).await;
    proxy.set_disconnected(true);
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;

    // The outage lasts until the daemon has sent a request after the time at which the deadline would have passed.
    let cut_at = Instant::now();
    let (_, request_count) =
        wait_until(async || (cut_at.elapsed(), proxy.requests().len()), |(elapsed, _)| *elapsed > DEADLINE).await;
    wait_until(async || proxy.requests().len(), |now| *now > request_count).await;
    assert_eq!(phase_and_reason(&upgrade(&daemon.status().await, "one")), "Upgrading Unreachable");
    member.unhang_pods();
    proxy.set_disconnected(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_upgraded::<F>(&member, &env).await;
}

pub async fn rolls_back_or_rejects_the_rollback_setting<F: Fixture>(backend: Backend) {
    let (member, proxy, env) = prepare::<F>(backend, F::FROM, json!({"rollback": "auto"})).await;
    F::make_faulty(&member);
    if F::ROLLS_BACK {
        assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
        assert_one_attempt::<F>(&env, "rolled_back").await;
    } else {
        let refused = env.run(&["run", "--once"]).await;
        assert_eq!((refused.code, proxy.writes()), (2, vec![]));
        assert_contains_all(refused.stderr, &["rollouts[0].rollback"]);
    }
    assert_eq!(F::running(&member).await.as_deref(), Some(F::FROM));
}

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Fixture;
use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    tap::{ApiProxy, Intercept},
    wait_until,
};

pub async fn prepare<F: Fixture>(backend: Backend, installed: &str, settings: Value) -> (Member, ApiProxy, TestEnv) {
    let mut member = Member::empty(backend, "one").await;
    F::install(&member, installed).await;
    let tap = member.start_proxy().await;
    let mut rollout = rollout(F::TO, settings);
    rollout["driver"] = F::driver();
    let lab = TestEnv::new(&[&member], rollout);
    (member, tap, lab)
}

fn rollback<F: Fixture>() -> &'static str {
    if F::ROLLS_BACK { "auto" } else { "manual" }
}

async fn assert_one_attempt<F: Fixture>(lab: &TestEnv, result: &str) {
    assert_eq!(lab.attempts().await, [format!("{} {} {result}", F::FROM, F::TO)]);
}

async fn assert_upgraded<F: Fixture>(member: &Member, lab: &TestEnv) {
    assert_one_attempt::<F>(lab, "succeeded").await;
    F::assert_asked_once(member).await;
    assert_eq!(F::running(member).await.as_deref(), Some(F::TO));
    assert_eq!(member.leases().await, [Value::Null; 0]);
}

pub async fn succeeds<F: Fixture>(backend: Backend) {
    let (member, tap, lab) = prepare::<F>(backend, F::FROM, json!({})).await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    assert_upgraded::<F>(&member, &lab).await;

    let writes = tap.writes();
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    assert_eq!(tap.writes(), writes, "a second run has nothing to do");
}

/// Forward, and back again if the driver can.
pub async fn needs_only_what_rbac_prints<F: Fixture>(backend: Backend) {
    let member = Member::empty(backend, "one").await;
    F::install(&member, F::FROM).await;
    let mut rollout = rollout(F::TO, json!({"rollback": rollback::<F>()}));
    rollout["driver"] = F::driver();
    let lab = TestEnv::new(&[&member], rollout);
    lab.use_least_permissions(&member).await;
    if F::ROLLS_BACK {
        F::make_faulty(&member);
        assert_eq!(upgrade(&lab.run_once(1).await, "one")["phase"], "RolledBack");
        member.inject(|faults| *faults = Default::default());
        lab.run_ok("retry cart --cluster one").await;
    }
    let finished = lab.run(&["run", "--once"]).await;
    assert!(finished.code == 0 && !finished.stderr.contains("orbidden"), "{}{}", finished.stdout, finished.stderr);
    assert_eq!((F::running(&member).await.as_deref(), member.leases().await), (Some(F::TO), vec![]));
}

pub async fn plan_writes_nothing<F: Fixture>(backend: Backend) {
    let (_member, tap, lab) = prepare::<F>(backend, F::FROM, json!({})).await;
    let planned = upgrade(&lab.run_json(&["plan"], 0).await, "one");
    assert_eq!((&planned["from"], &planned["blockers"], tap.writes()), (&json!(F::FROM), &json!([]), vec![]));
}

pub async fn leaves_what_is_already_there<F: Fixture>(backend: Backend) {
    let (_member, tap, lab) = prepare::<F>(backend, F::TO, json!({})).await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "UpToDate");
    assert_eq!((tap.writes(), lab.attempts().await), (vec![], vec![]));
}

pub async fn stale_status_is_neither_success_nor_failure<F: Fixture>(backend: Backend) {
    let settings = json!({"stableFor": "0s", "progressDeadline": "6s", "rollback": rollback::<F>()});
    let (member, tap, lab) = prepare::<F>(backend, F::FROM, settings).await;
    member.set_stalled(true);
    let daemon = lab.start_daemon(&[]).await;
    // The Lease is first renewed after longer than the deadline.
    wait_until(
        async || tap.writes(),
        |writes| writes.iter().any(|it| it.starts_with("PUT") && it.contains("/leases/")),
    )
    .await;
    daemon.wait_for_upgrade("one", F::STALLED).await;
    assert_one_attempt::<F>(&lab, "-").await;
    member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_upgraded::<F>(&member, &lab).await;
}

pub async fn fails_on_a_fault<F: Fixture>(backend: Backend) {
    let (member, tap, lab) = prepare::<F>(backend, F::FROM, json!({})).await;
    F::make_faulty(&member);
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert!(failed["phase"] == "Failed" && failed["reason"] != "ProgressDeadlineExceeded", "{failed}");

    let writes = tap.writes();
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), phase_and_reason(&failed));
    assert_eq!(tap.writes(), writes, "nothing failed is tried again by itself");
    assert_one_attempt::<F>(&lab, "failed").await;
}

pub async fn fails_at_the_deadline<F: Fixture>(backend: Backend) {
    let (member, _tap, lab) = prepare::<F>(backend, F::FROM, json!({"progressDeadline": "1s"})).await;
    member.hang_pods_on(F::TO);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed ProgressDeadlineExceeded");
    assert_one_attempt::<F>(&lab, "failed").await;
}

async fn resumes<F: Fixture>(backend: Backend, moment: Intercept) {
    let (member, tap, lab) = prepare::<F>(backend, F::FROM, json!({})).await;
    let sprung = tap.intercept(F::OPENING_WRITE, moment);
    let daemon = lab.start_daemon(&[]).await;
    sprung.await;
    daemon.kill().await;

    let status = lab.run_once(0).await;
    assert_eq!(upgrade(&status, "one")["from"], F::FROM);
    assert_upgraded::<F>(&member, &lab).await;
    let events = lab.run_json(&["history", "--limit", "1000"], 0).await["events"].to_string();
    assert!(!events.contains("Locked"), "a restart does not wait for its own Lease: {events}");
    assert_eq!(events.contains("nothing was written"), moment == Intercept::DropRequest, "{events}");
}

pub async fn resumes_after_a_kill_before_the_write<F: Fixture>(backend: Backend) {
    resumes::<F>(backend, Intercept::DropRequest).await;
}

pub async fn resumes_after_a_kill_after_the_write<F: Fixture>(backend: Backend) {
    resumes::<F>(backend, Intercept::DropResponse).await;
}

pub async fn outlasts_an_outage<F: Fixture>(backend: Backend) {
    const DEADLINE: Duration = Duration::from_secs(5);
    let settings = json!({"progressDeadline": format!("{}s", DEADLINE.as_secs()), "rollback": rollback::<F>()});
    let (member, tap, lab) = prepare::<F>(backend, F::FROM, settings).await;
    member.hang_pods_on(F::TO);
    let daemon = lab.start_daemon(&[]).await;
    wait_until(async || F::running(&member).await, |running| running.as_deref() != Some(F::FROM)).await;
    tap.set_disconnected(true);
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;

    // The outage lasts until the daemon has tried again after the deadline would have passed.
    let cut_at = Instant::now();
    let (_, tries) =
        wait_until(async || (cut_at.elapsed(), tap.requests().len()), |(lasted, _)| *lasted > DEADLINE).await;
    wait_until(async || tap.requests().len(), |now| *now > tries).await;
    assert_eq!(phase_and_reason(&upgrade(&daemon.status().await, "one")), "Upgrading Unreachable");
    member.unhang_pods();
    tap.set_disconnected(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_upgraded::<F>(&member, &lab).await;
}

pub async fn rolls_back_or_refuses_to<F: Fixture>(backend: Backend) {
    let (member, tap, lab) = prepare::<F>(backend, F::FROM, json!({"rollback": "auto"})).await;
    F::make_faulty(&member);
    if F::ROLLS_BACK {
        assert_eq!(upgrade(&lab.run_once(1).await, "one")["phase"], "RolledBack");
        assert_one_attempt::<F>(&lab, "rolled_back").await;
    } else {
        let refused = lab.run(&["run", "--once"]).await;
        assert_eq!((refused.code, tap.writes()), (2, vec![]));
        assert_contains_all(refused.stderr, &["rollouts[0].rollback"]);
    }
    assert_eq!(F::running(&member).await.as_deref(), Some(F::FROM));
}

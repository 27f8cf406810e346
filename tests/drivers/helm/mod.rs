//! The driver `helm`, with real Helm 3 and 4 on real API servers.

mod interruptions;
mod preflight;
mod upgrades;

use serde_json::{Value, json};

use crate::support::{
    helm::{self, Charts, HelmCli, PASSWORD},
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

/// The cluster `one` with the release `cart` on 1.0.0, and a rollout to 1.1.0 from a folder.
struct Shop {
    program: &'static str,
    charts: Charts,
    member: Member,
    env: TestEnv,
}

impl Shop {
    /// `set` has the release's values, and `extra` is merged over the rollout.
    async fn new(program: &'static str, set: &str, extra: Value) -> Self {
        let charts = Charts::new(&["1.0.0", "1.1.0"]);
        let member = Member::empty(Backend::RealA, "one").await;
        HelmCli::new(program, &member).install(&charts.path("1.0.0"), set).await;
        let driver = helm::driver(&charts.path("{{ to }}"), json!({"program": "./helm"}));
        let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"driver": driver})));
        env.patch_rollout(extra);
        helm::write_wrapper(&env, program, "");
        Self { program, charts, member, env }
    }

    fn helm(&self) -> HelmCli<'_> {
        HelmCli::new(self.program, &self.member)
    }

    fn patch_driver(&self, settings: Value) {
        self.env.patch_rollout(json!({"driver": {"helm": settings}}));
    }

    fn crash(&self, version: &str) {
        self.member.inject(|faults| faults.crashing = [version.into()].into());
    }

    /// Runs `run --once`, and returns the upgrade's phase, reason and message.
    async fn run_once(&self, code: i32) -> String {
        let upgrade = upgrade(&self.env.run_once(code).await, "one");
        format!("{}: {}", phase_and_reason(&upgrade), upgrade["message"].as_str().unwrap())
    }
}

/// Asserts that neither the store nor the daemon's log has the password, plain or in base64.
async fn assert_no_password(env: &TestEnv) {
    env.run_ok("state export export.jsonl").await;
    let text = env.read("export.jsonl") + &env.read("daemon.log");
    std::fs::remove_file(env.path("export.jsonl")).unwrap();
    assert!(text.contains("cart") && !text.contains(PASSWORD) && !text.contains("aHVudGVyMg"), "{text}");
}

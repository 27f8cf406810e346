//! The driver `git`, with the real `git`, and stand-ins for Flux and Argo CD.

mod gitea;
mod pull_requests;
mod push;
mod verify;

use serde_json::{Value, json};

use crate::support::{
    git::Repository,
    gitops::{Controller, file_of, manifest},
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

/// Clusters whose StatefulSet `cart` a controller keeps at the version in the cluster's file.
struct GitFleet {
    repository: Repository,
    members: Vec<Member>,
    env: TestEnv,
}

impl GitFleet {
    /// `driver` and `extra` are merged over the driver's settings and the rollout.
    async fn new(
        repository: Repository,
        clusters: &[(&str, Backend)],
        controller: Controller,
        driver: Value,
        extra: Value,
    ) -> Self {
        let files: Vec<_> = clusters.iter().map(|(name, _)| (file_of(name), manifest("1.0.0"))).collect();
        repository.commit_on("main", &files);
        let mut members = Vec::new();
        for (name, backend) in clusters {
            let member = Member::running(*backend, name, "1.0.0").await;
            controller.install(&member, &repository).await;
            members.push(member);
        }
        let object = json!({"namespace": "{{ cluster.labels.namespace }}", "name": "cart"});
        let mut settings = json!({
            "repo": repository.path, "file": file_of("{{ cluster.name }}"), "field": "spec.chart.spec.version",
            "verify": {controller.verify_key(): object},
        });
        json_patch::merge(&mut settings, &driver);
        let mut rollout = rollout("1.1.0", extra);
        rollout["driver"] = json!({"git": settings});
        let env = TestEnv::new(&members.iter().collect::<Vec<_>>(), rollout);
        Self { repository, members, env }
    }

    /// The simulated cluster `one`, verified by its StatefulSet.
    async fn simulated(driver: Value, extra: Value) -> Self {
        Self::new(Repository::create(), &[("one", Backend::Simulated)], Controller::Other, driver, extra).await
    }

    /// Runs `run --once`, and returns the phase, the reason and the message of `one`.
    async fn run(&self, code: i32) -> String {
        let upgrade = upgrade(&self.env.run_once(code).await, "one");
        format!("{}: {}", phase_and_reason(&upgrade), upgrade["message"].as_str().unwrap())
    }
}

async fn wait_for_message(daemon: &Daemon<'_>, cluster: &str, part: &str) -> Value {
    wait_until(
        async || upgrade(&daemon.status().await, cluster),
        |upgrade| upgrade["message"].to_string().contains(part),
    )
    .await
}

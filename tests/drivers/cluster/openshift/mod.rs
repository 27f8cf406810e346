//! Driver `openshift`, on real API servers with stand-in operators.

mod monitoring;
mod preflight;
mod progress;
mod requests;
mod surge_and_drain;

use fleetup::sim::{
    remote::{self, JsonApi},
    standins::openshift::OpenShift,
};
use serde_json::{Value, json};

use crate::support::{
    member::{Backend, Member},
    targets::openshift::release,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

/// A rollout with these driver settings, and `extra` merged over it.
pub fn rollout_to(version: &str, settings: Value, extra: Value) -> Value {
    let mut rollout = rollout(version, extra);
    rollout["driver"] = json!({"openshift": settings});
    rollout
}

/// An OpenShift cluster named `one`, and the test environment of its daemon.
struct OpenShiftEnv {
    member: Member,
    cluster: OpenShift,
    env: TestEnv,
}

impl OpenShiftEnv {
    async fn on(release: &str) -> Self {
        let member = Member::empty(Backend::Dedicated, "one").await;
        let cluster = member.install_openshift(release).await;
        let env = TestEnv::new(&[&member], Value::Null);
        Self { member, cluster, env }
    }

    fn write_rollout(&self, version: &str, settings: Value) {
        self.env.write_fleet(&[rollout_to(version, settings, json!({}))]);
    }

    /// The blockers that `plan` reports for an upgrade to `version`. The text is empty if there are none.
    async fn plan_blockers(&self, version: &str, settings: Value) -> String {
        self.write_rollout(version, settings);
        self.env.plan_blockers().await
    }

    async fn assert_upgrades_to(&self, version: &str, settings: Value) -> Value {
        self.write_rollout(version, settings);
        let upgrade = upgrade(&self.env.run_once(0).await, "one");
        assert_eq!(
            (phase_and_reason(&upgrade), release(&self.cluster).await),
            ("Upgraded".into(), Some(version.into()))
        );
        upgrade
    }

    async fn cluster_version(&self) -> Value {
        self.cluster.versions.get("version").await.unwrap()
    }

    async fn patch_spec(&self, spec: Value) {
        self.cluster.versions.patch("version", json!({"spec": spec})).await.unwrap();
    }

    async fn wait_for_condition(&self, kind: &str, holds: bool) {
        wait_until(
            async || self.cluster_version().await["status"].take(),
            |status| remote::is_true(status, kind) == holds,
        )
        .await;
    }

    async fn paused_pools(&self) -> Vec<String> {
        let pools = self.cluster.pools.list().await.unwrap();
        pools.iter().filter(|pool| pool["spec"]["paused"] == true).map(|pool| remote::name(pool).to_owned()).collect()
    }

    async fn set_pool_paused(&self, pool: &str, paused: bool) {
        self.cluster.pools.patch(pool, json!({"spec": {"paused": paused}})).await.unwrap();
    }
}

pub async fn set_condition(objects: &JsonApi, name: &str, kind: &str, holds: bool) {
    let mut status = objects.get(name).await.unwrap()["status"].take();
    remote::set_condition(&mut status, kind, holds, "Tested", "as the test says");
    objects.patch_status(name, json!({"conditions": status["conditions"]})).await.unwrap();
}

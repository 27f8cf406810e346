//! Driver `openshift`, on real API servers with stand-in operators.

mod following;
mod help;
mod monitoring;
mod requests;
mod validation;

use fleetup::sim::{
    remote::{self, JsonApi, text},
    standins::openshift::OpenShift,
};
use serde_json::{Value, json};

use crate::support::{
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    wait_until,
};

/// The release that the control plane and every node have, read without fleetup.
pub async fn release(cluster: &OpenShift) -> Option<String> {
    let newest = cluster.versions.get("version").await.unwrap()["status"]["history"][0].take();
    let (version, nodes) = (text(&newest["version"]), cluster.nodes.list().await.unwrap());
    let has_it = |node: &Value| {
        text(&node["metadata"]["annotations"]["machineconfiguration.openshift.io/currentConfig"]).ends_with(version)
    };
    (newest["state"] == "Completed" && nodes.iter().all(has_it)).then(|| version.to_owned())
}

/// A rollout with these settings of the driver, and `more` merged over it.
pub fn to(version: &str, settings: Value, more: Value) -> Value {
    let mut rollout = rollout(version, more);
    rollout["driver"] = json!({"openshift": settings});
    rollout
}

struct Site {
    member: Member,
    cluster: OpenShift,
    lab: TestEnv,
}

impl Site {
    async fn on(release: &str) -> Self {
        let member = Member::empty(Backend::Dedicated, "one").await;
        let (cluster, lab) = (member.install_openshift(release).await, TestEnv::new(&[&member], Value::Null));
        Self { member, cluster, lab }
    }

    fn ask(&self, version: &str, settings: Value) {
        self.lab.write_fleet(&[to(version, settings, json!({}))]);
    }

    /// What `plan` has against a start, or an empty text.
    async fn verdict(&self, version: &str, settings: Value) -> String {
        self.ask(version, settings);
        self.lab.plan_blockers().await
    }

    async fn upgrades(&self, version: &str, settings: Value) -> Value {
        self.ask(version, settings);
        let upgrade = upgrade(&self.lab.run_once(0).await, "one");
        assert_eq!(
            (phase_and_reason(&upgrade), release(&self.cluster).await),
            ("Upgraded".into(), Some(version.into()))
        );
        upgrade
    }

    async fn version(&self) -> Value {
        self.cluster.versions.get("version").await.unwrap()
    }

    async fn patch(&self, spec: Value) {
        self.cluster.versions.patch("version", json!({"spec": spec})).await.unwrap();
    }

    async fn shows(&self, kind: &str, holds: bool) {
        wait_until(async || self.version().await["status"].take(), |status| remote::is_true(status, kind) == holds)
            .await;
    }

    async fn paused(&self) -> Vec<String> {
        let pools = self.cluster.pools.list().await.unwrap();
        pools.iter().filter(|pool| pool["spec"]["paused"] == true).map(|pool| remote::name(pool).to_owned()).collect()
    }

    async fn pause(&self, pool: &str, paused: bool) {
        self.cluster.pools.patch(pool, json!({"spec": {"paused": paused}})).await.unwrap();
    }
}

pub async fn set_condition(objects: &JsonApi, name: &str, kind: &str, holds: bool) {
    let mut status = objects.get(name).await.unwrap()["status"].take();
    remote::set_condition(&mut status, kind, holds, "Tested", "as the test says");
    objects.patch_status(name, json!({"conditions": status["conditions"]})).await.unwrap();
}

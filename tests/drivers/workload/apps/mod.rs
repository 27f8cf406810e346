//! The driver `images`, on the real controllers.

mod membership;
mod order;
mod preflight;
mod rollbacks;

use kube::api::ListParams;
use serde_json::{Value, json};

use crate::support::{
    api_proxy::{ApiProxy, Intercept},
    member::{Backend, Member},
    pod_log,
    targets::{
        Fixture,
        images::{App, add_workload, images, path},
    },
    test_env::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

const API: &str = "deployment/api";
const WEB: &str = "deployment/web";
const DB: &str = "statefulset/db";
const REPORT: &str = "cronjob/report";

/// An app behind a proxy, with a rollout to 1.1.0.
struct Shop {
    member: Member,
    proxy: ApiProxy,
    env: TestEnv,
}

impl Shop {
    /// `workloads` are ids with their images. `driver` and `settings` are merged over the driver and the rollout.
    async fn new(workloads: &[(&str, &str)], driver: Value, settings: Value) -> Self {
        let mut member = Member::empty(Backend::RealA, "one").await;
        let proxy = member.start_proxy().await;
        let mut rollout = rollout("1.1.0", settings);
        rollout["driver"] = App::driver();
        json_patch::merge(&mut rollout["driver"]["images"], &driver);
        let shop = Self { env: TestEnv::new(&[&member], rollout), member, proxy };
        futures::future::join_all(workloads.iter().map(|(id, image)| shop.add(id, image, json!({})))).await;
        shop
    }

    /// The workloads `API`, `WEB`, `DB` and `REPORT`, on 1.0.0.
    async fn on_one_version(driver: Value, settings: Value) -> Self {
        let api = "corp/api:1.0.0";
        Self::new(&[(API, api), (WEB, api), (DB, "corp/db:1.0.0"), (REPORT, api)], driver, settings).await
    }

    async fn add(&self, id: &str, image: &str, extra: Value) {
        add_workload(&self.member, id, image, extra).await;
    }

    async fn get(&self, id: &str) -> Value {
        self.member.get(&path(id)).await
    }

    async fn delete(&self, id: &str) {
        self.member.kubectl(&["delete", id, "--wait=false"], "").await;
    }

    /// Sets the image of a Deployment or a StatefulSet under the field manager `gitops`.
    async fn set_image(&self, id: &str, image: &str) {
        let patch = json!({"spec": {"template": {"spec": {"containers": [{"name": "main", "image": image}]}}}});
        self.member.patch(&format!("{}?fieldManager=gitops", path(id)), patch).await;
    }

    /// The tag of each workload's first container.
    async fn tags(&self, ids: &[&str]) -> Vec<String> {
        let mut tags = Vec::new();
        for id in ids {
            tags.push(images(&self.member, id).await[0].split_once(':').unwrap().1.to_owned());
        }
        tags
    }

    /// The tags of a workload's pods that are not terminating.
    async fn pod_tags(&self, name: &str) -> Vec<String> {
        let pods = self.member.pods().list(&ListParams::default().labels(&format!("app={name}"))).await.unwrap();
        pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).map(pod_log::tag).collect()
    }

    /// Runs `run --once`, and returns the upgrade's phase and reason.
    async fn run(&self, code: i32) -> String {
        phase_and_reason(&upgrade(&self.env.run_once(code).await, "one"))
    }

    /// The workloads whose images fleetup has set, in order, each as `NAME TAG`.
    async fn image_writes(&self) -> Vec<String> {
        let history = self.env.run_json(&["history", "--limit", "1000"], 0).await;
        let mut writes = Vec::new();
        for event in history["events"].as_array().unwrap() {
            let message = event["message"].as_str().unwrap_or_default();
            if let Some((title, change)) = message.split_once(": set container ") {
                let tag = change.split(',').next().unwrap().rsplit(':').next().unwrap();
                writes.push(format!("{} {tag}", title.rsplit('/').next().unwrap()));
            }
        }
        writes.dedup();
        writes
    }

    /// Starts a daemon, and runs `meanwhile` while its first patch to the object at `path` is on its way.
    async fn start_until_patch(&self, path: &'static str, meanwhile: impl AsyncFnOnce()) -> Daemon<'_> {
        let held = self.proxy.intercept(("PATCH", path), Intercept::HoldRequest);
        let daemon = self.env.start_daemon(&["--probe-interval", "500ms"]).await;
        held.await;
        meanwhile().await;
        self.proxy.release_request();
        daemon
    }

    /// Starts a daemon, and returns once the first workload has a pod on 1.1.0, which stays unready.
    async fn start_and_hang(&self, first: &str) -> Daemon<'_> {
        self.member.hang_pods_on("1.1.0");
        let daemon = self.env.start_daemon(&["--probe-interval", "500ms"]).await;
        wait_until(async || self.pod_tags(first).await, |tags| tags.iter().any(|tag| tag == "1.1.0")).await;
        daemon
    }

    /// New pods on 1.1.0 crash from now on. Those that are ready stay ready.
    fn crash_new_pods(&self) {
        self.member.inject(|faults| faults.crashing = ["1.1.0".into()].into());
    }

    async fn assert_no_upgrade_annotation(&self, ids: &[&str]) {
        for id in ids {
            let annotations = &self.get(id).await["metadata"]["annotations"];
            assert!(annotations["fleetup.io/upgrade"].is_null(), "{id}: {annotations}");
        }
    }

    async fn assert_untouched(&self, id: &str) {
        let metadata = &self.get(id).await["metadata"];
        assert!(metadata["generation"] == 1 && !metadata.to_string().contains("fleetup"), "{metadata}");
    }
}

/// Waits until the upgrade's message contains `part`.
async fn wait_for_message(daemon: &Daemon<'_>, part: &str) {
    let message = async || upgrade(&daemon.status().await, "one")["message"].to_string();
    wait_until(message, |message| message.contains(part)).await;
}

fn scaled_to_zero() -> Value {
    json!({"spec": {"replicas": 0}})
}

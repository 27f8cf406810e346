//! Scenarios with `pin: true`, whose new tag is pushed again while the rollout runs.

use fleetup::sim::{
    kinds::{self, ResourceKind},
    remote::{items, text},
};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{
    driver::Driver,
    invariants::InvariantChecker,
    scenario::Fault,
    services::{IMAGE_PATH, ProxiedRegistry},
};
use crate::support::{member::Member, wait_until};

fn kind_of(driver: Driver) -> &'static ResourceKind {
    const DAEMON_SET: &ResourceKind = &kinds::namespaced("apps/v1", "daemonsets", "DaemonSet");
    const DEPLOYMENT: &ResourceKind = &kinds::namespaced("apps/v1", "deployments", "Deployment");
    if driver == Driver::DaemonSet { DAEMON_SET } else { DEPLOYMENT }
}

/// The rollout's `driver`, with `pin: true`.
pub fn driver_settings(driver: Driver) -> Value {
    json!({if driver == Driver::DaemonSet { "daemonSet" } else { "deployment" }: {"pin": true}})
}

async fn pod_images(member: &Member) -> Vec<String> {
    let pods = member.get("api/v1/pods").await;
    items(&pods["items"]).map(|pod| text(&pod["spec"]["containers"][0]["image"]).to_owned()).collect()
}

impl ProxiedRegistry {
    /// Makes every cluster run the old version from this registry.
    pub async fn serve_clusters(&self, checker: &InvariantChecker) {
        let driver = checker.scenario.driver;
        let image = format!("{}:{}", self.repository(), driver.old_version());
        let patch = json!({"spec": {"template": {"spec": {"containers": [{"name": "cart", "image": image}]}}}});
        let switch = async |member: &Member| {
            member.remote(kind_of(driver)).patch("cart", patch.clone()).await.unwrap();
            wait_until(async || pod_images(member).await, |images| images.iter().all(|own| *own == image)).await;
        };
        join_all(checker.members.iter().map(switch)).await;
    }

    /// Pushes another build under the new tag, once the run has begun. A second store would rightly pin that build.
    pub async fn push_again(&self, checker: &InvariantChecker) {
        let scenario = &checker.scenario;
        let has_begun = !checker.state().started.is_empty();
        if has_begun && !scenario.has_fault(Fault::SecondDaemon) {
            self.server.push(IMAGE_PATH, scenario.driver.new_version()).await;
            checker.count_fault(format_args!("The pinned tag is pushed again"));
        }
    }

    /// Checks that every pod on the new version runs the build that the tag had when the run began.
    pub async fn check_digests(&self, checker: &InvariantChecker) {
        let tagged = format!("{}:{}", self.repository(), checker.scenario.driver.new_version());
        let pinned = format!("{tagged}@{}", self.first_digest);
        for member in &checker.members {
            for image in pod_images(member).await.iter().filter(|image| image.starts_with(&tagged)) {
                checker.require(*image == pinned, format!("{}: a pod runs {image}, and not {pinned}", member.name));
            }
        }
    }
}

//! The fixture for the driver `images`, and the workloads that apps are built from in tests.

use std::collections::BTreeSet;

use fleetup::sim::{
    remote::{items, text},
    workload,
};
use kube::api::ListParams;
use serde_json::{Value, json};

use super::Fixture;
use crate::support::{member::Member, pod_log, wait_until};

/// The API path of a workload such as `deployment/api`, or of a kind such as `deployment/`.
pub fn path(id: &str) -> String {
    let (kind, name) = id.split_once('/').unwrap();
    let group = if kind == "cronjob" { "batch" } else { "apps" };
    format!("apis/{group}/v1/{kind}s/{name}").trim_end_matches('/').to_owned()
}

/// Creates a workload with the app's label and two ready pods, which lack that label. Its container is `main`.
/// `extra` is merged over the object.
pub async fn add_workload(member: &Member, id: &str, image: &str, extra: Value) {
    let (kind, name) = id.split_once('/').unwrap();
    let pod = json!({"containers": [{"name": "main", "image": image}]});
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
    let mut spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
    match kind {
        "deployment" => spec["replicas"] = 2.into(),
        "statefulset" => {
            spec = workload::stateful_set(name, image, 2)["spec"].take();
            json_patch::merge(&mut spec["template"], &template);
        }
        "daemonset" => {
            let placement = json!({"nodeSelector": {"of": member.namespace}, "tolerations": [{"operator": "Exists"}]});
            json_patch::merge(&mut spec["template"]["spec"], &placement);
        }
        _ => {
            spec = json!({"schedule": "0 3 * * *", "jobTemplate": {"spec": {"template": template}}});
            spec["jobTemplate"]["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
        }
    }
    let mut object = json!({"metadata": {"name": name, "labels": {"part-of": "shop"}}, "spec": spec});
    json_patch::merge(&mut object, &extra);
    member.create(&path(&format!("{kind}/")), object).await;
    if kind != "cronjob" {
        let is_ready = |object: &Value| {
            let status = &object["status"];
            let available = status["availableReplicas"].as_u64().or(status["numberAvailable"].as_u64()).unwrap_or(0);
            status["observedGeneration"] == object["metadata"]["generation"]
                && available == object["spec"]["replicas"].as_u64().unwrap_or(3)
        };
        wait_until(async || member.get(&path(id)).await, is_ready).await;
    }
}

/// The images in a workload's template: first the containers', then the init containers'.
pub async fn images(member: &Member, id: &str) -> Vec<String> {
    let object = member.get(&path(id)).await;
    let owner = object["spec"].get("jobTemplate").unwrap_or(&object);
    let pod = &owner["spec"]["template"]["spec"];
    let containers = items(&pod["containers"]).chain(items(&pod["initContainers"]));
    containers.map(|container| text(&container["image"]).to_owned()).collect()
}

/// An app of a Deployment, a StatefulSet and a CronJob, from two repositories.
pub struct App;

impl Fixture for App {
    const FROM: &str = "1.0.0";
    const TO: &str = "1.1.0";
    const OPENING_WRITE: (&str, &str) = ("PATCH", "/deployments/api");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        json!({"images": {
            "namespace": "{{ cluster.labels.namespace }}",
            "selector": "part-of=shop",
            "repositories": ["corp/api", "corp/db"],
        }})
    }

    async fn install(member: &Member, version: &str) {
        let [api, db] = ["api", "db"].map(|name| format!("corp/{name}:{version}"));
        tokio::join!(
            add_workload(member, "deployment/api", &api, json!({})),
            add_workload(member, "statefulset/db", &db, json!({})),
            add_workload(member, "cronjob/report", &api, json!({})),
        );
    }

    async fn running(member: &Member) -> Option<String> {
        let pods = member.pods().list(&ListParams::default()).await.unwrap();
        let mut versions: BTreeSet<_> = pods.iter().map(pod_log::tag).collect();
        versions.insert(images(member, "cronjob/report").await[0].replace("corp/api:", ""));
        versions.pop_first().filter(|_| versions.is_empty() && pods.items.len() == 4)
    }
}

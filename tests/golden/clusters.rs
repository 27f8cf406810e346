//! Records the clusters of a pinned fleet, and recreates them on a test's own servers.

use fleetup::sim::{
    kinds,
    remote::{JsonApi, items, name, text},
    standins::nodes,
    workload,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::support::{
    control_plane,
    member::{Backend, Member, STATEFUL_SET_PATH},
    targets::{Fixture, operator::Installations},
    test_env::TestEnv,
    wait_until,
};

pub const FIRST_VERSION: &str = "1.0.0";
pub const KUBERNETES_FROM: &str = "v1.33.4";
pub const KUBERNETES_TO: &str = "v1.34.3";

/// The store has a hash of each cluster's paths and driver settings. This path is the same text in every test's folder.
pub const WORKING_DIR: &str = "/proc/self/cwd";

const COMMAND_CONFIG_MAP: &str = "fleetup-kubernetes";
const SYSTEM_NAMESPACE: &str = "kube-system";

/// Pairs of a pinned UID or revision, and its replacement in this test.
pub type Renames = Vec<(String, String)>;

pub fn renamed(text: &str, renames: &Renames) -> String {
    let mut text = text.to_owned();
    for (pinned, replacement) in renames {
        text = text.replace(pinned, replacement);
    }
    text
}

/// A cluster's namespace is fixed, because the namespace is part of the stored hash too.
pub fn namespace(cluster: &str) -> String {
    format!("golden-{cluster}")
}

pub fn write_kubeconfig(env: &TestEnv, member: &Member) {
    let kubeconfig = control_plane::kubeconfig(&member.name, &member.cluster, &member.user);
    env.write(&format!("{}.kubeconfig", member.name), kubeconfig.to_string());
}

fn image(version: &str) -> String {
    format!("shop/cart:{version}")
}

pub async fn with_stateful_set(backend: Backend, cluster: &str, version: &str) -> Member {
    let member = Member::in_namespace(backend, cluster, namespace(cluster)).await;
    member.deploy(workload::stateful_set("cart", &image(version), 3)).await;
    member
}

/// A member with nodes on a Kubernetes version. The member is simulated, since a real server's version cannot be
/// changed.
pub async fn with_nodes(cluster: &str, version: &str) -> Member {
    let member = Member::in_namespace(Backend::Simulated, cluster, namespace(cluster)).await;
    nodes::install(&member.remote(kinds::NODE), version, json!({})).await.unwrap();
    member
}

/// A member with an operator. An operator's work cannot be stopped, so fleetup follows a failed attempt to its end.
pub async fn with_an_operator(cluster: &str) -> Member {
    let member = Member::in_namespace(Backend::Simulated, cluster, namespace(cluster)).await;
    Installations::install(&member, Installations::FROM).await;
    member
}

pub async fn installations(member: &Member) -> Vec<Value> {
    member.remote(kinds::INSTALLATION).list().await.unwrap()
}

pub async fn command_annotations(member: &Member) -> Value {
    let object =
        JsonApi::new(&member.client, kinds::CONFIG_MAP, SYSTEM_NAMESPACE).get(COMMAND_CONFIG_MAP).await.unwrap();
    object["metadata"]["annotations"].clone()
}

async fn pods(member: &Member) -> Vec<Value> {
    member.remote(kinds::POD).list().await.unwrap()
}

fn image_of(spec: &Value) -> &str {
    text(&spec["containers"][0]["image"])
}

fn revision(pod: &Value) -> &str {
    text(&pod["metadata"]["labels"]["controller-revision-hash"])
}

fn keep_metadata(object: &mut Value, keys: &[&str]) {
    object["metadata"].as_object_mut().unwrap().retain(|key, _| keys.contains(&key.as_str()));
}

pub async fn record(member: &Member) -> Value {
    let mut leases = member.leases().await;
    for lease in &mut leases {
        keep_metadata(lease, &["name", "namespace", "labels", "annotations"]);
    }
    if member.backend == Backend::Simulated {
        let mut installations = installations(member).await;
        for installation in &mut installations {
            keep_metadata(installation, &["name", "uid", "labels", "annotations"]);
        }
        if !installations.is_empty() {
            return json!({"installations": installations, "leases": leases});
        }
        return json!({"configMapAnnotations": command_annotations(member).await, "leases": leases});
    }
    let set = member.get(STATEFUL_SET_PATH).await;
    let pod = |pod: &Value| {
        let crashes = pod["status"].to_string().contains("CrashLoopBackOff");
        json!({"name": name(pod), "image": image_of(&pod["spec"]), "revision": revision(pod), "crashes": crashes})
    };
    json!({
        "uid": set["metadata"]["uid"],
        "annotations": set["metadata"]["annotations"],
        "updateStrategy": set["spec"]["updateStrategy"],
        "image": image_of(&set["spec"]["template"]["spec"]),
        "pods": pods(member).await.iter().map(pod).collect::<Vec<_>>(),
        "leases": leases,
    })
}

/// Recreates a pinned cluster. Pods that were still starting are ready, as they would be when a new daemon starts.
pub async fn recreate(backend: Backend, cluster: &str, pinned: &Value) -> (Member, Renames) {
    let (member, renames) = if pinned["installations"].is_array() {
        recreate_installations(cluster, pinned).await
    } else if pinned["pods"].is_null() {
        let member = with_nodes(cluster, KUBERNETES_TO).await;
        let object = json!({"metadata": {"annotations": pinned["configMapAnnotations"]}});
        JsonApi::new(&member.client, kinds::CONFIG_MAP, SYSTEM_NAMESPACE)
            .create(COMMAND_CONFIG_MAP, object)
            .await
            .unwrap();
        (member, Renames::new())
    } else {
        recreate_set(backend, cluster, pinned).await
    };
    for lease in items(&pinned["leases"]) {
        let leases = JsonApi::new(&member.client, kinds::LEASE, text(&lease["metadata"]["namespace"]));
        leases.create(name(lease), lease.clone()).await.unwrap();
    }
    (member, renames)
}

/// Recreates an Embedded Cluster whose operator has finished its work while no daemon ran.
async fn recreate_installations(cluster: &str, pinned: &Value) -> (Member, Renames) {
    let member = Member::in_namespace(Backend::Simulated, cluster, namespace(cluster)).await;
    let remote = member.remote(kinds::INSTALLATION);
    let mut renames = Renames::new();
    for installation in items(&pinned["installations"]) {
        let mut object = installation.clone();
        let pinned_uid = object["metadata"]["uid"].take();
        if object["status"]["state"] != "Obsolete" {
            object["status"]["state"] = "Installed".into();
        }
        remote.create(name(installation), object).await.unwrap();
        let created = remote.get(name(installation)).await.unwrap();
        renames.push((text(&pinned_uid).to_owned(), text(&created["metadata"]["uid"]).to_owned()));
    }
    (member, renames)
}

/// The StatefulSet takes the same steps as the pinned StatefulSet did, so that its controller has the same revisions.
async fn recreate_set(backend: Backend, cluster: &str, pinned: &Value) -> (Member, Renames) {
    let first_image = text(&pinned["pods"][0]["image"]);
    let member = with_stateful_set(backend, cluster, first_image.rsplit(':').next().unwrap()).await;
    let uid = text(&member.get(STATEFUL_SET_PATH).await["metadata"]["uid"]).to_owned();
    let mut renames = vec![(text(&pinned["uid"]).to_owned(), uid)];
    member
        .patch(STATEFUL_SET_PATH, json!({"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}}))
        .await;
    for pod in items(&pinned["pods"]).filter(|pod| pod["image"] != first_image) {
        set_image(&member, text(&pod["image"])).await;
        member.pods().delete(name_of(pod), &DeleteParams::default()).await.unwrap();
        let is_replaced = |found: &Value| {
            image_of(&found["spec"]) == pod["image"] && found["status"]["containerStatuses"][0]["ready"] == true
        };
        wait_until(async || member.remote(kinds::POD).get(name_of(pod)).await.unwrap(), is_replaced).await;
    }
    set_image(&member, text(&pinned["image"])).await;
    for (pod, found) in items(&pinned["pods"]).zip(pods(&member).await) {
        renames.push((text(&pod["revision"]).to_owned(), revision(&found).to_owned()));
        if pod["crashes"] == true {
            member.break_pod(name_of(pod)).await;
        }
    }
    let annotations: Value = serde_json::from_str(&renamed(&pinned["annotations"].to_string(), &renames)).unwrap();
    let object =
        json!({"metadata": {"annotations": annotations}, "spec": {"updateStrategy": pinned["updateStrategy"]}});
    member.patch(STATEFUL_SET_PATH, object).await;
    (member, renames)
}

fn name_of(pinned_pod: &Value) -> &str {
    text(&pinned_pod["name"])
}

/// Returns once the StatefulSet controller has observed the new image.
async fn set_image(member: &Member, image: &str) {
    member.set_image("fleetup", image).await;
    let is_observed = |set: &Value| set["status"]["observedGeneration"] == set["metadata"]["generation"];
    wait_until(async || member.get(STATEFUL_SET_PATH).await, is_observed).await;
}

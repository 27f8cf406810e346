//! KubeBlocks' controllers of Clusters and OpsRequests, for every supported KubeBlocks version. No pods are created.

use serde_json::{Value, json};

use crate::{
    domain::types::version::Version,
    sim::{
        Faults,
        remote::{JsonApi, Reconcile, items, name, set_condition, text},
    },
};

/// The stand-in for the KubeBlocks controllers.
pub struct KubeBlocks {
    pub clusters: JsonApi,
    pub requests: JsonApi,
}

fn has_ended(request: &Value) -> bool {
    ["Succeed", "Failed", "Aborted"].contains(&text(&request["status"]["phase"]))
}

/// Returns the version of the Cluster's first component.
pub fn version(cluster: &Value) -> String {
    let named = cluster["spec"]["clusterVersionRef"].as_str().map(|name| Version::from(name).split_name().1.to_owned());
    named.unwrap_or(text(&cluster["spec"]["componentSpecs"][0]["serviceVersion"]).into())
}

impl Reconcile for KubeBlocks {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut requests = self.requests.list().await?;
        let mut changed = false;
        requests.retain(|request| !has_ended(request));
        requests.sort_by_key(|request| (request["spec"]["force"] != true, request["status"]["phase"] != "Running"));
        for cluster in self.clusters.list().await? {
            let mut cluster_requests = requests.iter().filter(|request| {
                request["spec"]["clusterName"] == name(&cluster) || request["spec"]["clusterRef"] == name(&cluster)
            });
            let first = cluster_requests.next();
            if let Some(request) = first {
                changed |= self.advance(request, &cluster, faults).await?;
                for other in cluster_requests {
                    changed |= self
                        .set_phase(
                            other,
                            json!({"phase": if request["spec"]["force"] == true { "Aborted" } else { "Pending" }}),
                        )
                        .await?;
                }
            }
            let is_stuck =
                [&faults.crashing, &faults.hanging].iter().any(|versions| versions.contains(&version(&cluster)));
            let is_updating = is_stuck || first.is_some_and(|request| request["status"]["phase"] == "Running");
            let phase = if is_updating {
                "Updating"
            } else if faults.broken_pods.is_empty() {
                "Running"
            } else {
                "Abnormal"
            };
            changed |= self
                .clusters
                .set_status(&cluster, json!({"phase": phase, "observedGeneration": cluster["metadata"]["generation"]}))
                .await?;
        }
        Ok(changed)
    }
}

impl KubeBlocks {
    async fn set_phase(&self, request: &Value, mut status: Value) -> kube::Result<bool> {
        status["progress"] = "-/-".into();
        self.requests.set_status(request, status).await
    }

    async fn advance(&self, request: &Value, cluster: &Value, faults: &Faults) -> kube::Result<bool> {
        let upgrade = &request["spec"]["upgrade"];
        let mut spec = cluster["spec"].clone();
        let status = match text(&request["status"]["phase"]) {
            "" if faults.unsigned.contains(name(cluster)) => {
                let mut status = json!({"phase": "Failed"});
                set_condition(&mut status, "Validated", false, "ValidateFailed", "the request is not valid");
                status
            }
            "" | "Pending" => {
                let last = items(&spec["componentSpecs"]).filter(|component| component["serviceVersion"].is_string());
                let last: serde_json::Map<_, _> = last
                    .map(|component| {
                        (text(&component["name"]).into(), json!({"serviceVersion": component["serviceVersion"]}))
                    })
                    .collect();
                let mut status = json!({"phase": "Creating", "lastConfiguration": {"clusterVersionRef": spec["clusterVersionRef"], "components": last}});
                // Older KubeBlocks releases set this wrong condition type on an upgrade.
                set_condition(&mut status, "HorizontalScaling", true, "Started", "it has started");
                status
            }
            "Creating" => {
                json_patch::merge(&mut spec, &json!({"clusterVersionRef": upgrade["clusterVersionRef"]}));
                for component in spec["componentSpecs"].as_array_mut().into_iter().flatten() {
                    if let Some(requested) =
                        items(&upgrade["components"]).find(|entry| entry["componentName"] == component["name"])
                    {
                        component["serviceVersion"] = requested["serviceVersion"].clone();
                    }
                }
                self.clusters.patch(name(cluster), json!({"spec": spec})).await?;
                json!({"phase": "Running"})
            }
            _ => progress(request, cluster, faults),
        };
        self.set_phase(request, status).await
    }
}

/// Returns the request's status after one more pod of the first component is upgraded. With a bad image, one pod fails
/// and the other pods wait forever.
fn progress(request: &Value, cluster: &Value, faults: &Faults) -> Value {
    let component = &cluster["spec"]["componentSpecs"][0];
    let version = version(cluster);
    let details = &request["status"]["components"][text(&component["name"])]["progressDetails"];
    let done = items(details).filter(|detail| detail["status"] == "Succeed").count();
    let replicas = component["replicas"].as_u64().unwrap_or(1);
    let next = if faults.crashing.contains(&version) {
        "Failed"
    } else if faults.hanging.contains(&version) {
        "Processing"
    } else {
        "Succeed"
    };
    let states = std::iter::repeat_n("Succeed", done).chain([next]).chain(std::iter::repeat("Pending"));
    let details: Vec<_> = (0..replicas)
        .zip(states)
        .map(|(pod, state)| json!({"objectKey": format!("Pod/{}-{pod}", name(cluster)), "status": state}))
        .collect();
    let phase = if done == details.len() { "Succeed" } else { "Running" };
    json!({"phase": phase, "components": {text(&component["name"]): {"progressDetails": details}}})
}

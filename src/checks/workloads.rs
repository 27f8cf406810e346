//! Check `workloads`: DaemonSets, Deployments and StatefulSets are available. The check only reads, and its conditions
//! are kept in the store, not in the cluster.

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        core::v1::Pod,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Check, CheckSettings, When};
use crate::{
    domain::health::CheckReading,
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Object, Reader},
        resources::pods,
    },
    schema::{
        scalars::or_empty,
        text::{FieldError, SelectorText, Text},
    },
};

/// Passes while the named or selected workloads are available and up to date.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct WorkloadsCheck {
    /// The component's name in `fleetup why` and in metrics. Default: the namespace.
    name: Option<Text>,
    namespace: Text,
    #[serde(default, deserialize_with = "or_empty")]
    daemon_sets: Vec<Text>,
    #[serde(default, deserialize_with = "or_empty")]
    deployments: Vec<Text>,
    #[serde(default, deserialize_with = "or_empty")]
    stateful_sets: Vec<Text>,
    /// Adds every DaemonSet, Deployment and StatefulSet of the namespace that has these labels.
    selector: Option<SelectorText>,
    /// When the check gates an upgrade. Default: always.
    when: Option<Vec<When>>,
}

/// How many faulty pods of one workload a message names. That is enough to see what is wrong.
const MAX_PODS_NAMED: usize = 3;

/// What is wrong with a pod that is not merely slow to start.
fn pod_fault(pod: &Pod) -> Option<String> {
    if let Some(fault) = pods::fault(pod) {
        return Some(fault);
    }
    pods::is_overdue(pod, Timestamp::now())
        .then(|| format!("pod {} has been unready for longer than its probes explain", pod.name_any()))
}

impl WorkloadsCheck {
    /// For each kind: its key in the settings, its resource name, and the workloads that the settings name.
    fn kinds(&self) -> [(&'static str, &'static str, &[Text]); 3] {
        [
            ("daemonSets", "daemonsets", &self.daemon_sets),
            ("deployments", "deployments", &self.deployments),
            ("statefulSets", "statefulsets", &self.stateful_sets),
        ]
    }

    /// Adds the workloads of one kind to `reading`. Returns whether the selector matched any workload of that kind.
    async fn read_kind<K: CountedWorkload>(
        &self,
        names: &[Text],
        reader: &mut Reader,
        reading: &mut CheckReading,
    ) -> Result<bool, ApiError> {
        let kind = K::kind(&());
        let namespace = &self.namespace;
        let mut workloads = match &self.selector {
            Some(selector) => reader.list::<K>(namespace, Filter::Labels(selector.to_string())).await?,
            None => Vec::new(),
        };
        let has_match = !workloads.is_empty();
        for name in names {
            match reader.get::<K>(namespace, name).await? {
                Some(workload) if workloads.iter().any(|known| known.uid() == workload.uid()) => {}
                Some(workload) => workloads.push(workload),
                None => reading.failing.push(format!("{kind} {namespace}/{name} does not exist")),
            }
        }
        for workload in workloads {
            let title = format!("{kind} {namespace}/{}", workload.name_any());
            let counts = workload.counts();
            let is_stale = counts.is_stale(workload.meta().generation);
            let Some(shortfall) = counts.shortfall(workload.meta().generation) else { continue };
            // Pods are read only for an unhealthy workload, so that dead pods left beside a healthy workload do no
            // harm.
            let pods = pods::selected(reader, namespace, &counts.selector).await?;
            let mut faults: Vec<_> = pods.iter().filter_map(|pod| pod_fault(pod)).take(MAX_PODS_NAMED).collect();
            if !is_stale {
                faults.extend(counts.stalled);
            }
            if faults.is_empty() {
                let message = format!("{title}: {shortfall}");
                if is_stale {
                    reading.stale.push(message.clone());
                }
                reading.progressing.push(message);
            }
            reading.failing.extend(faults.iter().map(|fault| format!("{title}: {fault}")));
        }
        Ok(has_match)
    }

    async fn try_read(&self, reader: &mut Reader) -> Result<CheckReading, ApiError> {
        let mut reading = CheckReading::default();
        let has_match = self.read_kind::<DaemonSet>(&self.daemon_sets, reader, &mut reading).await?
            | self.read_kind::<Deployment>(&self.deployments, reader, &mut reading).await?
            | self.read_kind::<StatefulSet>(&self.stateful_sets, reader, &mut reading).await?;
        if let Some(selector) = &self.selector
            && !has_match
        {
            reading.failing.push(format!("no workload in namespace {} matches {selector}", self.namespace));
        }
        Ok(reading)
    }
}

impl CheckSettings for WorkloadsCheck {
    fn name_mut(&mut self) -> &mut Option<Text> {
        &mut self.name
    }

    fn when(&self) -> Option<&[When]> {
        self.when.as_deref()
    }
}

#[async_trait(?Send)]
impl Check for WorkloadsCheck {
    fn name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.namespace)
    }

    fn validate(&self) -> Result<(), FieldError> {
        self.namespace.validate_name("namespace")?;
        for (key, _, names) in self.kinds() {
            for name in names {
                name.validate_name(key)?;
            }
        }
        if self.selector.is_none() && self.kinds().iter().all(|(_, _, names)| names.is_empty()) {
            return Err(FieldError::at(
                "namespace",
                "this check names no workload; add daemonSets, deployments, statefulSets or selector",
            ));
        }
        Ok(())
    }

    fn permissions(&self) -> Vec<Permission> {
        let read = |group, resource| Permission::for_verbs(&["list", "watch"], group, resource, &self.namespace);
        let used = self.kinds().into_iter().filter(|(_, _, names)| self.selector.is_some() || !names.is_empty());
        used.flat_map(|(_, resource, _)| read("apps", resource)).chain(read("", "pods")).collect()
    }

    fn is_watchable(&self) -> bool {
        true
    }

    async fn read(&self, reader: &mut Reader) -> CheckReading {
        self.try_read(reader).await.unwrap_or_else(|error| CheckReading::unknown(error.wait()))
    }
}

/// The status of a DaemonSet, a Deployment or a StatefulSet, in one shape.
#[derive(Default)]
struct WorkloadCounts {
    selector: LabelSelector,
    observed_generation: Option<i64>,
    desired: i32,
    available: i32,
    /// Pods that the controller has yet to replace by itself.
    outdated: i32,
    /// Set if the controller reports that the rollout is stuck.
    stalled: Option<String>,
}

impl WorkloadCounts {
    fn is_stale(&self, generation: Option<i64>) -> bool {
        self.observed_generation.is_none() || self.observed_generation < generation
    }

    /// Why the workload is not available and up to date.
    fn shortfall(&self, generation: Option<i64>) -> Option<String> {
        // This comes first, because the counters of a stale status describe the old spec.
        if self.is_stale(generation) {
            Some("its controller has not yet seen the latest change".into())
        } else if self.available < self.desired {
            Some(format!("{} of {} pods are available", self.available, self.desired))
        } else if self.outdated > 0 {
            Some(format!("{} pods have yet to be updated", self.outdated))
        } else {
            self.stalled.clone()
        }
    }
}

/// A kind of workload whose status counts its pods.
trait CountedWorkload: Object {
    fn counts(&self) -> WorkloadCounts;
}

impl CountedWorkload for DaemonSet {
    fn counts(&self) -> WorkloadCounts {
        let spec = self.spec.clone().unwrap_or_default();
        let status = self.status.clone().unwrap_or_default();
        let on_delete = spec.update_strategy.is_some_and(|strategy| strategy.type_.as_deref() == Some("OnDelete"));
        let desired = status.desired_number_scheduled;
        WorkloadCounts {
            selector: spec.selector,
            observed_generation: status.observed_generation,
            desired,
            available: status.number_available.unwrap_or(0),
            outdated: if on_delete { 0 } else { desired.saturating_sub(status.updated_number_scheduled.unwrap_or(0)) },
            stalled: None,
        }
    }
}

impl CountedWorkload for Deployment {
    fn counts(&self) -> WorkloadCounts {
        let spec = self.spec.clone().unwrap_or_default();
        let status = self.status.clone().unwrap_or_default();
        let desired = spec.replicas.unwrap_or(1);
        let is_status_current = status.observed_generation >= self.metadata.generation;
        let timed_out = status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.reason.as_deref() == Some("ProgressDeadlineExceeded"));
        WorkloadCounts {
            selector: spec.selector,
            observed_generation: status.observed_generation,
            desired,
            available: status.available_replicas.unwrap_or(0),
            outdated: status.replicas.unwrap_or(0).max(desired).saturating_sub(status.updated_replicas.unwrap_or(0)),
            stalled: (is_status_current && timed_out).then(|| "its rollout has exceeded its progress deadline".into()),
        }
    }
}

impl CountedWorkload for StatefulSet {
    fn counts(&self) -> WorkloadCounts {
        let spec = self.spec.clone().unwrap_or_default();
        let status = self.status.clone().unwrap_or_default();
        let desired = spec.replicas.unwrap_or(1);
        let strategy = spec.update_strategy.unwrap_or_default();
        // `currentReplicas` cannot be used: under OnDelete it ends at 0.
        let rolling_pods = match strategy.type_.as_deref() {
            Some("OnDelete") => 0,
            _ => desired.saturating_sub(strategy.rolling_update.and_then(|rolling| rolling.partition).unwrap_or(0)),
        };
        WorkloadCounts {
            selector: spec.selector,
            observed_generation: status.observed_generation,
            desired,
            available: status.available_replicas.unwrap_or(0),
            outdated: rolling_pods.saturating_sub(status.updated_replicas.unwrap_or(0)),
            stalled: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn is_healthy<K: CountedWorkload>(spec: Value, status: Value) -> bool {
        let workload: K = serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap();
        workload.counts().shortfall(Some(2)).is_none()
    }

    #[test]
    fn a_workload_is_not_healthy_until_its_generation_is_observed() {
        let status =
            |generation| json!({"observedGeneration": generation, "availableReplicas": 1, "updatedReplicas": 1});
        assert!(is_healthy::<Deployment>(json!({}), status(2)));
        assert!(!is_healthy::<Deployment>(json!({}), status(1)));
    }

    #[test]
    fn a_workload_that_wants_no_pods_is_healthy() {
        assert!(is_healthy::<Deployment>(json!({"replicas": 0}), json!({"observedGeneration": 2})));
        assert!(is_healthy::<DaemonSet>(json!({}), json!({"observedGeneration": 2})));
    }

    #[test]
    fn old_pods_count_against_a_workload_only_if_its_controller_replaces_them() {
        let status = || json!({"observedGeneration": 2, "availableReplicas": 1, "desiredNumberScheduled": 1, "numberAvailable": 1});
        let on_delete = || json!({"updateStrategy": {"type": "OnDelete"}});
        assert!(!is_healthy::<Deployment>(json!({}), status()));
        assert!(!is_healthy::<DaemonSet>(json!({}), status()) && is_healthy::<DaemonSet>(on_delete(), status()));
        assert!(!is_healthy::<StatefulSet>(json!({}), status()) && is_healthy::<StatefulSet>(on_delete(), status()));
    }
}

//! The further invariants of the driver `statefulSet`, which evicts each pod itself.

use fleetup::sim::remote::{is_true, items, text};
use serde_json::Value;

use super::{
    invariants::{InvariantChecker, TargetWrite},
    scenario::CLUSTERS,
};
use crate::support::{
    member::{Member, STATEFUL_SET_PATH},
    pod_log::PodHistory,
    targets::{Fixture, stateful_set::StatefulSet},
};

fn tag(spec: &Value) -> &str {
    text(&spec["containers"][0]["image"]).rsplit(':').next().unwrap()
}

async fn is_healthy_on(member: &Member, version: &str) -> bool {
    let is_healthy = |pod: &&Value| {
        tag(&pod["spec"]) == version
            && is_true(&pod["status"], "Ready")
            && pod["metadata"]["deletionTimestamp"].is_null()
    };
    items(&member.get("api/v1/pods").await["items"]).filter(is_healthy).count() == 3
}

impl InvariantChecker {
    /// Checks a patch or an eviction against the StatefulSet as it is before the write.
    pub(super) async fn check_stateful_set_write(&self, write: &TargetWrite<'_>, set: &Value) {
        let &TargetWrite { index, writer, ref body, .. } = write;
        let name = CLUSTERS[index];
        let is_eviction = body["deleteOptions"].is_object();
        let has_uid = body["deleteOptions"]["preconditions"]["uid"].is_string();
        self.require(!is_eviction || has_uid, format!("{name}: an eviction has no precondition"));
        let moves = is_eviction || body["spec"]["template"].is_object();
        self.require(
            !(moves && self.is_paused(writer)),
            format!("{name}: a pod or the template was changed while everything was paused"),
        );
        let current_version = tag(&set["spec"]["template"]["spec"]);
        let (holds, violation) = match tag(&body["spec"]["template"]["spec"]) {
            StatefulSet::TO if current_version == StatefulSet::FROM => (
                set["metadata"]["generation"] == 1 || self.is_interrupted(index),
                "the upgrade was started a second time",
            ),
            StatefulSet::FROM => (self.may_fail(index), "a good version was rolled back"),
            _ if body["spec"]["updateStrategy"].is_object() => (
                is_healthy_on(&self.members[index], current_version).await,
                "the update strategy was restored before the pods were healthy",
            ),
            _ => return,
        };
        self.require(holds, format!("{name}: {violation}"));
    }

    /// Checks each StatefulSet, and what has happened to its pods, after the rollout has ended.
    pub async fn check_final_stateful_sets(&self, pods: &[PodHistory]) {
        for (index, (member, history)) in self.members.iter().zip(pods).enumerate() {
            let name = member.name.as_str();
            let set = member.get(STATEFUL_SET_PATH).await;
            let (version, evicted): (_, &[&str]) = if set["metadata"]["generation"] == 1 {
                (StatefulSet::FROM, &[])
            } else if self.scenario.crashing_cluster == Some(name) {
                (StatefulSet::FROM, &["cart-2@1.0.0", "cart-2@1.1.0"])
            } else {
                (StatefulSet::TO, &["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"])
            };
            let is_restored = set["spec"]["updateStrategy"]["type"] == "RollingUpdate"
                && set["metadata"]["annotations"]["fleetup.io/upgrade"].is_null();
            for (holds, violation) in [
                (is_healthy_on(member, version).await, format!("the pods are not healthy on {version}")),
                (
                    history.taken_down == evicted || self.is_interrupted(index),
                    format!("a needless or missing eviction: {:?}", history.taken_down),
                ),
                (history.max_unavailable <= 1, format!("{} pods were down at once", history.max_unavailable)),
                (is_restored, "the update strategy or the annotation was not cleaned up".into()),
            ] {
                self.require(holds, format!("{name}: {violation}"));
            }
        }
    }
}

//! Spare workers: a copy of each MachineSet of workers, with one machine.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::json;

use super::api::{Machine, MachineSet};
use crate::{
    domain::types::{
        names::{short_list, to_label_value},
        wait::{Reason, Wait},
    },
    drivers::Action,
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader, if_served},
        write::{ObjectAddress, Write},
    },
};

const NAMESPACE: &str = "openshift-machine-api";
const SPARE: &str = "fleetup.io/spare";
const ROLE: &str = "machine.openshift.io/cluster-api-machine-role";
const SET: &str = "machine.openshift.io/cluster-api-machineset";

pub fn permissions() -> Vec<Permission> {
    let on = |verbs, resource| Permission::for_verbs(verbs, "machine.openshift.io", resource, NAMESPACE);
    [on(&["list", "watch", "create", "delete"], "machinesets"), on(&["list", "watch"], "machines")].concat()
}

pub struct SpareCapacity {
    workers: Vec<Arc<MachineSet>>,
    spares: Vec<Arc<MachineSet>>,
    machines: Vec<Arc<Machine>>,
}

fn spare_name(set: &MachineSet) -> String {
    to_label_value(&format!("{}-spare", set.name_any()))
}

impl SpareCapacity {
    pub async fn read(reader: &mut Reader) -> Result<Self, ApiError> {
        let sets = if_served(reader.list::<MachineSet>(NAMESPACE, Filter::All).await)?.unwrap_or_default();
        let (spares, mut workers): (Vec<_>, Vec<_>) =
            sets.into_iter().partition(|set| set.labels().contains_key(SPARE));
        // The role is on every installation's sets, whoever manages them.
        workers.retain(|set| set.spec["template"]["metadata"]["labels"][ROLE] == "worker" && set.spec["replicas"] != 0);
        let machines = if_served(reader.list(NAMESPACE, Filter::Labels(SPARE.into())).await)?.unwrap_or_default();
        Ok(Self { workers, spares, machines })
    }

    pub fn blocker(&self) -> Option<Wait> {
        let message = format!("capacityReservation finds no MachineSet of workers to copy in {NAMESPACE}");
        self.workers.is_empty().then(|| Wait::new(Reason::Invalid, message))
    }

    /// `None` once every set has its spare, ready.
    pub fn reserve(&self) -> Option<Action> {
        if let Some(set) =
            self.workers.iter().find(|set| self.spares.iter().all(|spare| spare.name_any() != spare_name(set)))
        {
            let (name, mut spec) = (spare_name(set), set.spec.clone());
            let labels = json!({SET: name, SPARE: "true"});
            json_patch::merge(
                &mut spec,
                &json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}),
            );
            let body = json!({"metadata": {"labels": {SPARE: "true"}}, "spec": spec});
            return Some(Action::prepare(Write::create(
                ObjectAddress::new::<MachineSet>(NAMESPACE, &name),
                body,
                format!("create MachineSet {name}"),
            )));
        }
        let spare = self.spares.iter().find(|spare| spare.status.ready_replicas == 0)?;
        let message =
            format!("the spare worker of MachineSet {} is not ready. {}", spare.name_any(), spare.status.error_message);
        Some(Action::AwaitPreparation(Wait::new(Reason::InProgress, message)))
    }

    pub fn release(&self) -> Option<Write> {
        let spare = self.spares.iter().find(|spare| spare.metadata.deletion_timestamp.is_none())?;
        Some(Write::delete(spare.as_ref(), format!("delete MachineSet {}", spare.name_any())))
    }

    pub fn lingering(&self) -> Option<Wait> {
        let names = short_list(self.machines.iter().map(|machine| machine.name_any()));
        (!self.machines.is_empty())
            .then(|| Wait::new(Reason::InProgress, format!("spare machines are being removed: {names}")))
    }
}

//! The setting `capacityReservation`: during an upgrade, each MachineSet of workers gets a copy with one spare machine.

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
const SPARE_LABEL: &str = "fleetup.io/spare";
const ROLE_LABEL: &str = "machine.openshift.io/cluster-api-machine-role";
const MACHINE_SET_LABEL: &str = "machine.openshift.io/cluster-api-machineset";

pub fn permissions() -> Vec<Permission> {
    let allow = |verbs, resource| Permission::for_verbs(verbs, "machine.openshift.io", resource, NAMESPACE);
    [allow(&["list", "watch", "create", "delete"], "machinesets"), allow(&["list", "watch"], "machines")].concat()
}

/// The cluster's MachineSets of workers, and fleetup's spare copies of them.
pub struct SpareCapacity {
    workers: Vec<Arc<MachineSet>>,
    spares: Vec<Arc<MachineSet>>,
    spare_machines: Vec<Arc<Machine>>,
}

fn spare_name(set: &MachineSet) -> String {
    to_label_value(&format!("{}-spare", set.name_any()))
}

impl SpareCapacity {
    pub async fn read(reader: &mut Reader) -> Result<Self, ApiError> {
        let sets = if_served(reader.list::<MachineSet>(NAMESPACE, Filter::All).await)?.unwrap_or_default();
        let (spares, mut workers): (Vec<_>, Vec<_>) =
            sets.into_iter().partition(|set| set.labels().contains_key(SPARE_LABEL));
        // Every kind of installation sets the role label, whichever tool manages the MachineSets.
        workers.retain(|set| {
            set.spec["template"]["metadata"]["labels"][ROLE_LABEL] == "worker" && set.spec["replicas"] != 0
        });
        let spare_machines =
            if_served(reader.list(NAMESPACE, Filter::Labels(SPARE_LABEL.into())).await)?.unwrap_or_default();
        Ok(Self { workers, spares, spare_machines })
    }

    pub fn blocker(&self) -> Option<Wait> {
        let message = format!("capacityReservation finds no MachineSet of workers to copy in {NAMESPACE}");
        self.workers.is_empty().then(|| Wait::new(Reason::Invalid, message))
    }

    /// The next action that creates the spares or waits for them. `None` once every MachineSet has a ready spare.
    pub fn reserve(&self) -> Option<Action> {
        let has_spare = |set: &MachineSet| self.spares.iter().any(|spare| spare.name_any() == spare_name(set));
        if let Some(set) = self.workers.iter().find(|set| !has_spare(set)) {
            let name = spare_name(set);
            let labels = json!({MACHINE_SET_LABEL: name, SPARE_LABEL: "true"});
            let mut spec = set.spec.clone();
            json_patch::merge(
                &mut spec,
                &json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}),
            );
            let body = json!({"metadata": {"labels": {SPARE_LABEL: "true"}}, "spec": spec});
            let address = ObjectAddress::new::<MachineSet>(NAMESPACE, &name);
            return Some(Action::prepare(Write::create(address, body, format!("create MachineSet {name}"))));
        }
        let spare = self.spares.iter().find(|spare| spare.status.ready_replicas == 0)?;
        let message =
            format!("the spare worker of MachineSet {} is not ready. {}", spare.name_any(), spare.status.error_message);
        Some(Action::AwaitPreparation(Wait::new(Reason::InProgress, message)))
    }

    /// Whether a spare MachineSet exists that is not being deleted.
    pub fn has_spares(&self) -> bool {
        self.delete_spare().is_some()
    }

    /// The write that deletes the next spare MachineSet.
    pub fn delete_spare(&self) -> Option<Write> {
        let spare = self.spares.iter().find(|spare| spare.metadata.deletion_timestamp.is_none())?;
        Some(Write::delete(spare.as_ref(), format!("delete MachineSet {}", spare.name_any())))
    }

    /// A wait until the machines of the deleted spares are gone.
    pub fn removal_wait(&self) -> Option<Wait> {
        if self.spare_machines.is_empty() {
            return None;
        }
        let names = short_list(self.spare_machines.iter().map(|machine| machine.name_any()));
        Some(Wait::new(Reason::InProgress, format!("spare machines are being removed: {names}")))
    }
}

//! The machine operator: one Machine for each MachineSet, and no node.

use serde_json::json;

use super::OpenShift;
use crate::sim::{Faults, remote::name};

impl OpenShift {
    pub(super) async fn reconcile_machines(&self, faults: &Faults) -> kube::Result<bool> {
        let sets = self.machine_sets.list().await?;
        let machines = self.machines.list().await?;
        let mut changed = false;
        for set in sets.iter().filter(|set| !faults.hanging.contains(name(set))) {
            if machines.iter().all(|machine| name(machine) != name(set)) {
                self.machines
                    .create(name(set), json!({"metadata": set["spec"]["template"]["metadata"], "spec": {}}))
                    .await?;
            }
            changed |= self.machine_sets.set_status(set, json!({"readyReplicas": set["spec"]["replicas"]})).await?;
        }
        for machine in machines.iter().filter(|machine| sets.iter().all(|set| name(set) != name(machine))) {
            self.machines.delete(name(machine)).await?;
        }
        Ok(changed)
    }
}

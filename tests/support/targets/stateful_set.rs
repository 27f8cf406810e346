//! The fixture for the driver `statefulSet`.

use fleetup::sim::workload;
use serde_json::{Value, json};

use super::Fixture;
use crate::support::{member::Member, wait_until};

/// A StatefulSet with three pods and a disruption budget.
pub struct StatefulSet;

impl Fixture for StatefulSet {
    const FROM: &str = "1.0.0";
    const TO: &str = "1.1.0";
    const OPENING_WRITE: (&str, &str) = ("PATCH", "/statefulsets/cart");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        json!({"statefulSet": {"namespace": "{{ cluster.labels.namespace }}", "name": "cart"}})
    }

    async fn install(member: &Member, version: &str) {
        member.deploy(workload::stateful_set("cart", &format!("shop/cart:{version}"), 3)).await;
        member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("cart", 1)).await;
        // A scenario may stall the controllers next, and a budget with no status would then block the start.
        let budget = async || member.get("apis/policy/v1/poddisruptionbudgets/cart").await;
        wait_until(budget, |budget| budget["status"]["disruptionsAllowed"] == 1).await;
    }

    async fn running(member: &Member) -> Option<String> {
        let versions = member.versions().await;
        versions.first().filter(|first| versions == [first.as_str(); 3]).cloned()
    }
}

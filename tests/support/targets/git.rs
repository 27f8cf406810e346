//! The fixture for the driver `git`. Its user adds the repository, and a controller that applies it.

use fleetup::sim::workload;
use serde_json::{Value, json};

use super::{Fixture, stateful_set::StatefulSet};
use crate::support::{gitops::file_of, member::Member};

/// A StatefulSet whose version is in a repository.
pub struct GitFile;

impl Fixture for GitFile {
    const FROM: &str = "1.0.0";
    const TO: &str = "1.1.0";
    /// No write to the cluster starts the upgrade.
    const OPENING_WRITE: (&str, &str) = ("", "");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        let file = file_of("{{ cluster.name }}");
        json!({"git": {"file": file, "field": "spec.chart.spec.version", "verify": StatefulSet::driver()}})
    }

    async fn install(member: &Member, version: &str) {
        member.deploy(workload::stateful_set("cart", &format!("shop/cart:{version}"), 3)).await;
    }

    async fn running(member: &Member) -> Option<String> {
        StatefulSet::running(member).await
    }
}

//! The fixture for the driver `openshift`.

use fleetup::sim::standins::openshift::OpenShift;
use serde_json::{Value, json};

use super::Fixture;
use crate::{drivers::cluster::openshift::release, support::member::Member};

/// An OpenShift cluster with stand-in operators.
pub struct ClusterVersion;

impl Fixture for ClusterVersion {
    const FROM: &str = "4.19.1";
    const TO: &str = "4.19.5";
    const OPENING_WRITE: (&str, &str) = ("PATCH", "/clusterversions/version");
    const ROLLS_BACK: bool = false;

    fn driver() -> Value {
        json!({"openshift": {}})
    }

    async fn install(member: &Member, version: &str) {
        member.install_openshift(version).await;
    }

    async fn running(member: &Member) -> Option<String> {
        release(&OpenShift::new(&member.client)).await
    }

    fn make_faulty(member: &Member) {
        member.inject(|faults| faults.unsigned = [Self::TO.into()].into());
    }
}

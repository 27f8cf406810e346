//! The fixture for the driver `helm`.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::Fixture;
use crate::support::{
    helm::{self, Charts, HELM_3, HELM_4, HelmCli},
    member::Member,
    programs::ProcessGuard,
};

static CHARTS: LazyLock<(Charts, ProcessGuard)> = LazyLock::new(|| {
    let charts = Charts::new(&["1.0.0", "1.1.0"]);
    let guard = ProcessGuard::remove_later(charts.folder());
    (charts, guard)
});

/// A release of one Deployment, for Helm with this major version.
pub struct Release<const MAJOR: u8>;

impl<const MAJOR: u8> Release<MAJOR> {
    const PROGRAM: &str = if MAJOR == 3 { HELM_3 } else { HELM_4 };
}

impl<const MAJOR: u8> Fixture for Release<MAJOR> {
    const FROM: &str = "1.0.0";
    const TO: &str = "1.1.0";
    const OPENING_WRITE: (&str, &str) = ("POST", "configmaps");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        json!({"helm": helm::driver(&CHARTS.0.path("{{ to }}"), json!({"program": Self::PROGRAM}))["helm"]})
    }

    async fn install(member: &Member, version: &str) {
        HelmCli::new(Self::PROGRAM, member).install(&CHARTS.0.path(version), "").await;
    }

    /// The release is on its earlier version until Helm has finished.
    async fn running(member: &Member) -> Option<String> {
        let versions = member.versions().await;
        if helm::has_pending_revision(member).await {
            return Some(Self::FROM.into());
        }
        versions.first().filter(|first| versions == [first.as_str(); 3]).cloned()
    }

    async fn assert_requested_once(member: &Member) {
        let revisions = member.get("api/v1/secrets?labelSelector=owner%3Dhelm").await;
        assert_eq!(revisions["items"].as_array().unwrap().len(), 2);
    }
}

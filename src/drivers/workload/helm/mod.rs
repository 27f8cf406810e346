//! The driver `helm`: upgrades a Helm release to a chart version, by running the user's `helm`.
//!
//! The release is read from its Secrets, with no process. Helm runs without `--wait` and `--atomic`, and its exit code
//! never proves a success: the release's workloads do.

mod archive;
mod chart;
mod cli;
mod crds;
mod inputs;
mod manifest;
mod next;
mod observation;
mod permissions;
mod plan;
mod preview;
mod release;
mod status;
mod values;
mod workloads;

use std::{path::Path, time::Duration};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use self::observation::HelmObservation;
pub use self::release::chart_in_secret;
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence, progress::PodsByRevision},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::error::into_observation,
    },
    k8s::{error::ApiError, rbac::Permission, read::Reader},
    schema::{
        paths::PathResolver,
        scalars::{Parsed, not_blank, or_empty},
        text::{FieldError, Text},
    },
};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(15);
/// Helm's own limit.
const MAX_RELEASE_NAME_LENGTH: usize = 53;

/// The settings of the driver `helm`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HelmDriver {
    /// The release's namespace.
    namespace: Text,
    /// The release's name. The release must be installed already.
    release: Text,
    /// The chart's name in `repo`. Without `repo`: an `oci://` reference, a folder, a `.tgz` file, or `ALIAS/NAME`.
    chart: Text,
    /// The URL of the chart repository, or an `oci://` path in a registry.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    repo: Option<Text>,
    /// Files of values, which are added to the values that the release already has.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    values: Vec<Text>,
    /// What to do with changes in the chart's `crds` folder, which Helm does not upgrade. Default: do not start.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    crds: Option<CrdPolicy>,
    /// Whether an OCI registry that is not on loopback is reached without TLS. Default: false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    plain_http: bool,
    /// How long Helm may run, including the chart's hooks. Default: 15m.
    timeout: Option<Parsed<Duration>>,
    /// The name or the path of the Helm program. Default: helm.
    program: Option<Text>,
    /// The folder that relative paths start at. Default: the fleet file's folder.
    folder: Option<Text>,
}

/// What to do with a CRD in the chart's `crds` folder that the cluster lacks, or has in another form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum CrdPolicy {
    /// Creates or updates the CRD before Helm runs. A rollback does not undo that.
    Apply,
    /// Upgrades the release without touching the CRD.
    Leave,
}

impl HelmDriver {
    fn title(&self) -> String {
        format!("Helm release {}/{}", self.namespace, self.release)
    }

    fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, |Parsed(timeout)| timeout)
    }

    fn folder(&self) -> &Path {
        Path::new(self.folder.as_deref().unwrap_or("."))
    }

    /// The ConfigMap that carries fleetup's annotations, since Helm drops annotations from its Secrets.
    fn config_map_name(&self) -> String {
        format!("fleetup-helm-{}", self.release)
    }

    fn validate_source(&self) -> Result<(), FieldError> {
        let chart = self.chart.sample();
        if chart.is_empty() || chart.starts_with('-') {
            return Err(FieldError::at("chart", format!("{chart:?} is not the name or the path of a chart")));
        }
        let Some(repo) = &self.repo else {
            return if chart.contains("://") { validate_url("chart", &self.chart) } else { Ok(()) };
        };
        if chart.contains(['/', ':']) {
            return Err(FieldError::at("chart", "with `repo`, write only the chart's name, as in cert-manager"));
        }
        validate_url("repo", repo)
    }
}

fn validate_url(key: &'static str, text: &Text) -> Result<(), FieldError> {
    // A template may stand for a port.
    let url = Url::parse(&text.sample_with("1")).ok().filter(|url| matches!(url.scheme(), "https" | "http" | "oci"));
    match url {
        None => Err(FieldError::at(key, "write a URL that starts with https://, http:// or oci://")),
        Some(url) if !url.username().is_empty() || url.password().is_some() => Err(FieldError::at(
            key,
            "the URL is stored, so it cannot have credentials; use `helm repo add` or `helm registry login`",
        )),
        Some(_) => Ok(()),
    }
}

#[async_trait(?Send)]
impl Driver for HelmDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.namespace.validate_name("namespace")?;
        self.release.validate_name("release")?;
        if self.release.sample().len() > MAX_RELEASE_NAME_LENGTH {
            let message = format!("the name of a Helm release has at most {MAX_RELEASE_NAME_LENGTH} characters");
            return Err(FieldError::at("release", message));
        }
        self.validate_source()?;
        if self.timeout().is_zero() {
            return Err(FieldError::at("timeout", "a timeout of 0 leaves Helm no time to run"));
        }
        if to.major_minor().is_none() || !to.is_safe_to_interpolate() {
            return Err(FieldError::in_version(format!("{to} is not the version of a chart, such as 1.17.2")));
        }
        Ok(())
    }

    fn resolve_paths(&mut self, resolve: &PathResolver<'_>) {
        self.folder.get_or_insert_default().resolve_path(resolve);
        for path in self.values.iter_mut().chain(&mut self.program).chain([&mut self.chart]) {
            if path.starts_with("~/") {
                path.resolve_path(resolve);
            }
        }
    }

    fn target(&self) -> TargetObject {
        TargetObject {
            api_version: "helm.sh/v3".into(),
            kind: "Release".into(),
            namespace: self.namespace.to_string(),
            name: self.release.to_string(),
        }
    }

    fn identity(&self) -> Value {
        let Self { namespace, release, chart, repo, values, folder, crds, plain_http: _, timeout: _, program: _ } =
            self;
        // `leave` writes no more than the default does.
        let applies_crds = *crds == Some(CrdPolicy::Apply);
        json!({
            "namespace": namespace, "release": release, "chart": chart, "repo": repo, "values": values,
            "folder": folder, "appliesCrds": applies_crds,
        })
    }

    fn permissions(&self) -> Vec<Permission> {
        permissions::for_release(self)
    }

    async fn rendered_permissions(&self, to: &Version, reader: Option<&mut Reader>) -> Result<Vec<Permission>, Wait> {
        permissions::for_rbac_command(self, to, reader).await
    }

    fn has_rendered_permissions(&self) -> bool {
        true
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(10)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: true, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(Box::pin(HelmObservation::read(self, context)).await)
    }
}

impl Observation for HelmObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        Ok(self.target_status(to, last_change))
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        self.next_action(context)
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn progress_epoch(&self) -> Option<&str> {
        Some(&self.workloads.templates_hash)
    }

    fn pods(&self, _: &AttemptContext<'_>) -> Option<PodsByRevision> {
        Some(self.workloads.pods_by_revision())
    }

    fn driver_state(&self) -> Option<String> {
        let latest = &self.release.latest;
        Some(format!("revision {}: {}", latest.number, latest.status))
    }

    fn warnings(&self) -> Vec<String> {
        self.release_warnings()
    }

    fn planned_changes(&self) -> Vec<String> {
        self.preview.as_ref().map(|preview| preview.changes.clone()).unwrap_or_default()
    }

    fn permissions(&self) -> Option<Vec<Permission>> {
        let for_chart = &self.preview.as_ref()?.permissions;
        Some(permissions::for_release(&self.settings).into_iter().chain(for_chart.iter().cloned()).collect())
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed).map(CleanupAction::write)
    }
}

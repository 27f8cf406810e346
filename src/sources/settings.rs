//! The settings of each kind of release source. Doc comments on keys become descriptions in the JSON Schema.

use std::{path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{SourceCredentials, github, openshift};
use crate::{
    clients::registry::RegistrySession,
    domain::types::{image_digests::ImageTag, wait::one_line},
    schema::{scalars::Parsed, text::FieldError},
};

/// A source, with everything that reading it takes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SourceSettings {
    pub kind: SourceKind,
    pub credentials: SourceCredentials,
    /// The folder in which a `command` runs.
    #[serde(skip)]
    pub folder: PathBuf,
}

/// Where a source is.
#[derive(Clone, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SourceKind {
    Image(String),
    Helm(HelmSource),
    GitHub(String),
    Url(String),
    OpenShift(OpenShiftSource),
    Command(CommandSource),
}

/// The versions of a Helm chart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HelmSource {
    /// The URL of the chart repository, or an `oci://` path in a registry.
    pub repo: String,
    /// The chart's name in the repository.
    pub chart: String,
}

/// The releases in a channel of OpenShift's update service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OpenShiftSource {
    /// The channel, such as stable-4.20.
    pub channel: String,
    /// The clusters' architecture. Default: amd64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arch: Option<String>,
    /// The URL of the update graph. Default: Red Hat's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

/// A program that prints one version on each line, in any order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandSource {
    /// The program and its arguments. No shell is involved, and the program runs in the fleet file's folder.
    pub run: Vec<String>,
    /// How long the program may run. Default: 1m.
    #[serde(skip_serializing)]
    pub timeout: Option<Parsed<Duration>>,
}

impl HelmSource {
    /// The chart as an image repository, if it is in a registry.
    pub(super) fn oci_repository(&self) -> Option<String> {
        Some(format!("{}/{}", self.repo.strip_prefix("oci://")?.trim_end_matches('/'), self.chart))
    }
}

impl SourceSettings {
    /// The source as messages and metrics name it. A URL's query is left out, because it may hold a secret.
    pub fn name(&self) -> String {
        let without_query = |url: &str| url.split(['?', '#']).next().unwrap_or_default().to_owned();
        one_line(&match &self.kind {
            SourceKind::Image(repository) => format!("image {repository}"),
            SourceKind::Helm(HelmSource { repo, chart }) => format!("chart {chart} in {}", without_query(repo)),
            SourceKind::GitHub(repository) => format!("the releases of {}", without_query(repository)),
            SourceKind::Url(url) => without_query(url),
            SourceKind::OpenShift(source) => format!("OpenShift channel {}", source.channel),
            SourceKind::Command(source) => format!("command {}", source.run.first().map_or("", String::as_str)),
        })
    }

    pub fn validate(&self) -> Result<(), FieldError> {
        let key = <&str>::from(&self.kind);
        let invalid = |message: &str| Err(FieldError::at(key, message));
        if serde_json::to_string(&self.kind).is_ok_and(|text| text.contains("{{")) && key != "command" {
            return invalid("a source serves all clusters, so it cannot have a template; use `overrides`");
        }
        let url = match &self.kind {
            SourceKind::Image(repository) => return self.validate_repository(key, repository),
            SourceKind::Helm(HelmSource { chart, .. }) if chart.is_empty() || chart.contains(['/', ':']) => {
                return invalid("write only the chart's name under `chart`, as in cert-manager");
            }
            SourceKind::Helm(source) => match source.oci_repository() {
                Some(repository) => return self.validate_repository(key, &repository),
                None => source.repo.clone(),
            },
            SourceKind::GitHub(repository) => match github::releases_url(repository) {
                Some(url) => url,
                None => {
                    return invalid(
                        "write OWNER/REPO, or the repository's URL in an API, which ends in /repos/OWNER/REPO",
                    );
                }
            },
            SourceKind::Url(url) => url.clone(),
            SourceKind::OpenShift(source) if source.channel.is_empty() => return invalid("the `channel` is empty"),
            SourceKind::OpenShift(source) => openshift::graph_url(source).to_owned(),
            SourceKind::Command(source) if source.run.first().is_none_or(String::is_empty) => {
                return invalid("`run` names no program");
            }
            SourceKind::Command(source) if source.timeout == Some(Parsed(Duration::ZERO)) => {
                return invalid("a timeout of 0 leaves the program no time to run");
            }
            SourceKind::Command(_) if self.credentials != SourceCredentials::default() => {
                return invalid("a program finds its own credentials; remove the keys for a token, a password or a CA");
            }
            SourceKind::Command(_) => return Ok(()),
        };
        self.credentials.endpoint(&url).validate().map_err(|error| match error.key {
            Some("url") => FieldError::at(key, error.message),
            _ => error,
        })
    }

    fn validate_repository(&self, key: &'static str, repository: &str) -> Result<(), FieldError> {
        if self.credentials != SourceCredentials::default() {
            let message =
                "a registry is read with Docker's credentials; remove the keys for a token, a password or a CA";
            return Err(FieldError::at(key, message));
        }
        let ImageTag { registry, path, .. } = ImageTag::new(repository, "");
        match RegistrySession::new(&registry, &path) {
            Ok(_) => Ok(()),
            Err(_) => Err(FieldError::at(
                key,
                format!("{repository:?} is not a repository; write it with no tag, as in ghcr.io/corp/shop"),
            )),
        }
    }
}

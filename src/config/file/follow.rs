//! `follow` in a rollout or an override, and the top-level `endOfLife`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    domain::types::version::VersionRange,
    schema::scalars::{Parsed, not_blank},
    sources::{CommandSource, HelmSource, OpenShiftSource, SourceCredentials, SourceKind},
};

/// Takes each new version from a source. Exactly one of `image`, `helm`, `github`, `url`, `openshift` and `command` is
/// required.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FollowEntry {
    /// Follows the tags of this image repository.
    image: Option<String>,
    /// Follows the versions of a Helm chart.
    helm: Option<HelmSource>,
    /// Follows the releases of OWNER/REPO on GitHub, or of a repository's URL in the API of another server.
    github: Option<String>,
    /// Follows a text file with one version on each line, or a channel that redirects to its release.
    url: Option<String>,
    /// Follows a channel of OpenShift's update service.
    openshift: Option<OpenShiftSource>,
    /// Follows what a program prints.
    command: Option<CommandSource>,
    /// The versions to take, such as "~1.17" or ">=1.17 <2". "*" means any.
    pub range: Parsed<VersionRange>,
    /// Takes only tags that start with this text, and removes the text: `v`, or `controller-`.
    #[serde(default, deserialize_with = "not_blank")]
    pub prefix: Option<String>,
    /// Takes only versions that end in this text, such as `-alpine` or `-gke.*`. Default: versions with no suffix.
    #[serde(default, deserialize_with = "not_blank")]
    pub suffix: Option<String>,
    /// Whether to take pre-releases, such as 1.2.0-rc.1. Default: false.
    pub prereleases: Option<bool>,
    /// How long ago fleetup must have first seen a version. Default: 0s.
    #[serde(default, deserialize_with = "not_blank")]
    pub min_age: Option<Parsed<Duration>>,
    /// How often to read the source. Default: 10m.
    pub every: Option<Parsed<Duration>>,
    /// A file that holds a bearer token.
    token_file: Option<String>,
    /// A variable that holds a bearer token.
    token_env: Option<String>,
    /// The user name, for basic authentication.
    username: Option<String>,
    /// A file that holds that user's password.
    password_file: Option<String>,
    /// A variable that holds that user's password.
    password_env: Option<String>,
    /// The only authorities to trust, in PEM. Default: the system's.
    ca_file: Option<String>,
}

impl FollowEntry {
    /// Each source that is written.
    pub fn sources(&self) -> Vec<SourceKind> {
        let sources = [
            self.image.clone().map(SourceKind::Image),
            self.helm.clone().map(SourceKind::Helm),
            self.github.clone().map(SourceKind::GitHub),
            self.url.clone().map(SourceKind::Url),
            self.openshift.clone().map(SourceKind::OpenShift),
            self.command.clone().map(SourceKind::Command),
        ];
        sources.into_iter().flatten().collect()
    }

    pub fn credentials(&self) -> SourceCredentials {
        SourceCredentials {
            token_file: self.token_file.clone(),
            token_env: self.token_env.clone(),
            username: self.username.clone(),
            password_file: self.password_file.clone(),
            password_env: self.password_env.clone(),
            ca_file: self.ca_file.clone(),
        }
    }
}

/// Where the inventory gets newer end-of-life dates than the built-in ones.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EndOfLifeEntry {
    /// The products API of endoflife.date, or of a mirror: https://endoflife.date/api/v1/products.
    pub url: String,
}

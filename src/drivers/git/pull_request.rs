//! The key `pullRequest`, and the text of a pull request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GitDriver, owned};
use crate::{
    clients::{
        HttpEndpoint,
        forge::{Forge, ForgeAddress, ForgeKind, MergeMethod},
        git::CommitMember,
    },
    domain::{admission::ReviewStatus, types::markdown::escape_markdown},
    schema::text::{FieldError, Text},
};

/// GitHub refuses a description of over 65,536 characters.
const MAX_LISTED_CLUSTERS: usize = 200;

/// Where and how to open a pull request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PullRequestSettings {
    /// The kind of server.
    forge: ForgeKind,
    /// The root of its API, such as https://git.example.com/api/v1. Default: derived from `repo`.
    url: Option<Text>,
    /// The repository's path there, such as corp/fleet. Default: derived from `repo`.
    repository: Option<Text>,
    /// A file that holds a token for the API. Default: the driver's own.
    pub token_file: Option<Text>,
    /// A variable that holds that token.
    token_env: Option<Text>,
    /// Whether fleetup merges the pull request, once the gates and the forge allow that. Default: false.
    #[serde(default)]
    pub merge: bool,
    /// How fleetup merges it. Default: merge.
    pub method: Option<MergeMethod>,
}

impl PullRequestSettings {
    /// The token's file and variable.
    pub fn own_token(&self) -> [Option<&Text>; 2] {
        [self.token_file.as_ref(), self.token_env.as_ref()]
    }

    pub fn forge(&self, driver: &GitDriver) -> Result<Forge, FieldError> {
        let [api, repository] =
            [&self.url, &self.repository].map(|text| text.as_ref().map(|text| text.sample_with("1")));
        let address =
            ForgeAddress::of(self.forge, &driver.repo.sample_with("1"), api.as_deref(), repository.as_deref());
        let message = "`repo` does not show where the forge's API is; set `url`, and `repository` as in corp/fleet";
        let [token_file, token_env] =
            if self.own_token() == [None, None] { driver.token() } else { self.own_token() }.map(owned);
        Ok(Forge {
            kind: self.forge,
            address: address.ok_or(FieldError::at("pullRequest", message))?,
            base: driver.branch().to_owned(),
            token_file,
            token_env,
            ca_file: owned(driver.ca_file.as_ref()),
        })
    }

    pub fn validate(&self, driver: &GitDriver) -> Result<(), FieldError> {
        let invalid = |message: &str| Err(FieldError::at("pullRequest", message));
        let forge = self.forge(driver)?;
        if forge.token_file.is_some() == forge.token_env.is_some() {
            return invalid("give exactly one of tokenFile and tokenEnv");
        }
        if self.method.is_some() && !self.merge {
            return invalid("`method` has an effect only with `merge: true`");
        }
        if self.forge == ForgeKind::GitLab && self.method == Some(MergeMethod::Rebase) {
            return invalid("on GitLab the project's settings decide on a rebase; use the method `merge` or `squash`");
        }
        HttpEndpoint::new(&forge.address.api).validate().or_else(|error| invalid(&format!("url: {}", error.message)))
    }

    /// The description, in Markdown.
    pub fn description(&self, members: &[CommitMember], review: &ReviewStatus) -> String {
        let mut lines = vec![
            "Merging this pull request changes these clusters:\n".to_owned(),
            "| Cluster | From | To |\n|---|---|---|".into(),
        ];
        for CommitMember { cluster, from, to, .. } in members.iter().take(MAX_LISTED_CLUSTERS) {
            lines.push(format!("| {} |", [cluster.as_str(), from, to].map(escape_markdown).join(" | ")));
        }
        if members.len() > MAX_LISTED_CLUSTERS {
            lines.push(format!("\nThe commit's message lists all {} clusters.", members.len()));
        }
        if review.earlier_waves.is_empty() {
            lines.push("\nThis is the run's first wave.".into());
        } else {
            lines.push("\nThe earlier waves have shown:\n".into());
            lines.extend(review.earlier_waves.iter().map(|wave| format!("- {}", escape_markdown(wave))));
        }
        let merge = if self.merge {
            "fleetup merges it once the branch's rules allow that."
        } else {
            "A person has to merge it."
        };
        lines.push(format!(
            "\n{merge} It is a draft while a window, a freeze, a pause, a halt or a cluster's health holds it; `fleetup status` \
             says which. If you close it, these upgrades fail, and no other is opened until `fleetup retry`."
        ));
        lines.join("\n")
    }
}

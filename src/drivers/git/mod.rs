//! The driver `git`. It changes one value in a repository, and follows that change into the cluster.
//!
//! A commit proves nothing: the object in `verify`, and its pods, decide whether the upgrade has succeeded.

mod effects;
mod next;
mod observation;
mod pull_request;
mod review;
mod status;
mod value_format;
mod verify;

use std::time::Duration;

use async_trait::async_trait;
use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{observation::GitObservation, pull_request::PullRequestSettings, verify::VerifySettings};
use crate::{
    clients::git::{BRANCH_PREFIX, GitRemote, ValueLocation},
    domain::{
        admission::ReviewMember,
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress, progress::PodsByRevision},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, ManagementAccess, Observation, ObserveContext, SharedValue,
        TargetObject, common::error::into_observation,
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::{
        paths::PathResolver,
        scalars::{Parsed, not_blank},
        text::{FieldError, Text},
        yaml_field::{DocumentChoice, YamlField, YamlPath},
    },
};

const DEFAULT_BRANCH: &str = "main";
/// GitHub, GitLab and Gitea all accept a token as the password of this user.
const DEFAULT_USERNAME: &str = "x-access-token";
const DEFAULT_AUTHOR: &str = "fleetup <fleetup@localhost>";
/// By default Argo CD reads the repository at least every three minutes, and Flux as `flux bootstrap` sets it up every minute.
const DEFAULT_SYNC_DELAY: Duration = Duration::from_mins(5);

/// The settings of the driver `git`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct GitDriver {
    /// The repository: an https:// or ssh:// URL, an address such as git@example.com:corp/fleet.git, or a folder.
    repo: Text,
    /// The branch that the cluster follows. Default: main.
    #[serde(default, deserialize_with = "not_blank", skip_serializing_if = "Option::is_none")]
    branch: Option<Text>,
    /// The YAML file's path in the repository.
    file: Text,
    /// The path to the value, such as `spec.chart.spec.version` or `images[name=cart].newTag`.
    field: Text,
    /// The document that has the value. Default: the only one in which `field` matches.
    document: Option<DocumentChoice>,
    /// The text to write, with `{{ to }}` in it. Default: the version.
    value: Option<Text>,
    /// Opens a pull request. Without this key, the commit is pushed to the branch.
    #[serde(default, deserialize_with = "not_blank", skip_serializing_if = "Option::is_none")]
    pull_request: Option<PullRequestSettings>,
    /// The object that shows whether the change has reached the cluster, and is healthy.
    verify: VerifySettings,
    /// The longest time that Flux or Argo CD takes to apply a commit. No commit is made or merged this close to the
    /// end of a window, or to the beginning of a freeze. Default: 5m.
    #[serde(default, deserialize_with = "not_blank", skip_serializing_if = "Option::is_none")]
    sync_delay: Option<Parsed<Duration>>,
    /// The commits' author, as in `Name <address>`. Default: `fleetup <fleetup@localhost>`.
    author: Option<Text>,
    /// A file that holds a token for HTTPS. Default: that of `pullRequest`.
    token_file: Option<Text>,
    /// A variable that holds that token.
    token_env: Option<Text>,
    /// The user name that goes with the token. Default: x-access-token.
    username: Option<Text>,
    /// The only authorities to trust, in PEM. Default: the system's.
    ca_file: Option<Text>,
    /// A private key for SSH, with no passphrase. Default: the keys that `ssh` finds.
    ssh_key_file: Option<Text>,
    /// The server's host keys. Default: the files that `ssh` reads.
    known_hosts_file: Option<Text>,
}

fn owned(text: Option<&Text>) -> Option<String> {
    text.map(ToString::to_string)
}

fn is_folder(repo: &str) -> bool {
    !repo.contains("://") && repo.split_once(':').is_none_or(|(host, _)| host.contains('/'))
}

/// Equal for the HTTPS and SSH addresses of one repository, and for a folder and its URL.
fn repository_key(repo: &str) -> String {
    let url = if is_folder(repo) || repo.contains("://") {
        repo.to_owned()
    } else {
        format!("ssh://{}", repo.replacen(':', "/", 1))
    };
    let url = Url::parse(&url).or_else(|_| Url::parse(&format!("file://{}", url.trim_start_matches("./"))));
    let place = url.map_or(repo.to_owned(), |url| format!("{}{}", url.host_str().unwrap_or_default(), url.path()));
    place.replace("//", "/").trim_end_matches('/').trim_end_matches(".git").to_lowercase()
}

impl GitDriver {
    fn branch(&self) -> &str {
        self.branch.as_deref().unwrap_or(DEFAULT_BRANCH)
    }

    fn author(&self) -> &str {
        self.author.as_deref().unwrap_or(DEFAULT_AUTHOR)
    }

    /// The file and the variable of the token for Git itself.
    fn token(&self) -> [Option<&Text>; 2] {
        match ([self.token_file.as_ref(), self.token_env.as_ref()], &self.pull_request) {
            ([None, None], Some(pull_request)) if self.repo.starts_with("http") => pull_request.own_token(),
            (own, _) => own,
        }
    }

    fn remote(&self) -> GitRemote {
        let [token_file, token_env] = self.token().map(owned);
        GitRemote {
            url: self.repo.to_string(),
            branch: self.branch().to_owned(),
            username: self.username.as_deref().unwrap_or(DEFAULT_USERNAME).to_owned(),
            token_file,
            token_env,
            ca_file: owned(self.ca_file.as_ref()),
            ssh_key_file: owned(self.ssh_key_file.as_ref()),
            known_hosts_file: owned(self.known_hosts_file.as_ref()),
        }
    }

    fn location(&self) -> Result<ValueLocation, FieldError> {
        let path = YamlPath::parse(&self.field.sample()).map_err(|error| FieldError::at("field", error.to_string()))?;
        let file = self.file.trim_start_matches("./").to_owned();
        Ok(ValueLocation { file, field: YamlField { path, document: self.document.clone() } })
    }

    /// The value as messages name it.
    fn title(&self) -> String {
        format!("{} in {}", self.field, self.file)
    }

    fn validate_repo(&self) -> Result<(), FieldError> {
        let repo = self.repo.sample_with("1");
        if repo.is_empty()
            || repo.starts_with('-')
            || repo.contains("::") && !repo.contains("[::")
            || repo.contains(char::is_control)
        {
            return Err(FieldError::at(
                "repo",
                "write a URL, an address such as git@example.com:corp/fleet.git, or a folder",
            ));
        }
        if repo.contains("://") {
            let url = Url::parse(&repo).ok().filter(|url| ["https", "http", "ssh", "file"].contains(&url.scheme()));
            let url = url.ok_or(FieldError::at(
                "repo",
                "this is not a URL that starts with https://, http://, ssh:// or file://",
            ))?;
            if url.password().is_some()
                || url.query().is_some()
                || (url.scheme() != "ssh" && !url.username().is_empty())
            {
                return Err(FieldError::at("repo", "credentials do not belong in the URL; use tokenFile or tokenEnv"));
            }
        }
        if self.token_file.is_some() && self.token_env.is_some() {
            return Err(FieldError::at("tokenEnv", "give tokenFile or tokenEnv, not both"));
        }
        let branch = self.branch.as_ref().map_or(DEFAULT_BRANCH.to_owned(), Text::sample);
        let is_allowed = |c: char| c.is_alphanumeric() || "._-/+@".contains(c);
        if branch.is_empty()
            || !branch.chars().all(is_allowed)
            || branch.contains("..")
            || branch.starts_with(['-', '/'])
        {
            return Err(FieldError::at("branch", "this is not the name of a branch"));
        }
        if branch.starts_with(BRANCH_PREFIX) {
            return Err(FieldError::at(
                "branch",
                format!("the branches under {BRANCH_PREFIX} are for fleetup's pull requests"),
            ));
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Driver for GitDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.validate_repo()?;
        let file = self.file.sample();
        let has_odd_part = file.trim_start_matches("./").split('/').any(|part| ["", ".", "..", ".git"].contains(&part));
        if has_odd_part || file.contains(|c: char| c.is_control() || c == '"') {
            return Err(FieldError::at("file", "write a path inside the repository, such as clusters/dev-1/cart.yaml"));
        }
        self.location()?;
        if self.value.as_ref().is_some_and(|value| !value.sample_with(to.as_str()).contains(to.as_str())) {
            return Err(FieldError::at("value", "the value would be the same for every version; put `{{ to }}` in it"));
        }
        let author = self.author().strip_suffix('>').and_then(|rest| rest.split_once(" <"));
        let is_plain = |part: &str| !part.is_empty() && !part.contains(|c: char| c.is_control() || "<>".contains(c));
        if !author.is_some_and(|(name, address)| is_plain(name) && is_plain(address)) {
            return Err(FieldError::at("author", "write the author as in `Name <address>`"));
        }
        if let Some(pull_request) = &self.pull_request {
            pull_request.validate(self)?;
        }
        self.verify.validate()
    }

    fn resolve_paths(&mut self, resolve: &PathResolver<'_>) {
        if is_folder(&self.repo) {
            self.repo.resolve_path(resolve);
        }
        let forge_token = self.pull_request.as_mut().and_then(|pull_request| pull_request.token_file.as_mut());
        let own = [&mut self.token_file, &mut self.ca_file, &mut self.ssh_key_file, &mut self.known_hosts_file];
        for file in own.into_iter().flatten().chain(forge_token) {
            file.resolve_path(resolve);
        }
    }

    fn target(&self) -> TargetObject {
        self.verify.target()
    }

    fn identity(&self) -> Value {
        let Self {
            repo,
            branch: _,
            file,
            field,
            document,
            value,
            verify,
            pull_request: _,
            sync_delay: _,
            author: _,
            token_file: _,
            token_env: _,
            username: _,
            ca_file: _,
            ssh_key_file: _,
            known_hosts_file: _,
        } = self;
        json!({
            "repo": repo, "branch": self.branch(), "file": file, "field": field, "document": document, "value": value,
            "verify": verify,
        })
    }

    fn shared_value(&self) -> Option<SharedValue> {
        let ValueLocation { file, field } = self.location().ok()?;
        Some(SharedValue {
            key: format!("{} {} {file} {:?}", repository_key(&self.repo), self.branch(), field.path),
            document: field.document,
            title: format!("{} on the branch {} of {}", self.title(), self.branch(), self.repo),
        })
    }

    fn permissions(&self) -> Vec<Permission> {
        self.verify.permissions()
    }

    fn management(&self) -> Option<ManagementAccess<'_>> {
        self.verify.management()
    }

    fn sync_delay(&self) -> Duration {
        self.sync_delay.map_or(DEFAULT_SYNC_DELAY, |Parsed(delay)| delay)
    }

    /// This also has to cover the time until Flux or Argo CD next looks at the repository.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(30)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: true, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(Box::pin(GitObservation::read(self, context)).await)
    }
}

impl Observation for GitObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to, last_change)
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let progress = if self.judges_pods(context) { self.delivery.workloads.progress() } else { Progress::default() };
        (self.next_action(context), progress)
    }

    fn review_members(&self, context: &AttemptContext<'_>) -> Option<Vec<ReviewMember>> {
        let members = self.proposal_for(context).into_iter().flat_map(|proposal| &proposal.members);
        let members =
            members.map(|member| ReviewMember { cluster: member.cluster.clone(), attempt: member.attempt.clone() });
        (self.settings.pull_request.is_some() && !context.has_started).then(|| members.collect())
    }

    fn progress_epoch(&self) -> Option<&str> {
        Some(&self.delivery.workloads.templates_hash)
    }

    fn pods(&self, context: &AttemptContext<'_>) -> Option<PodsByRevision> {
        let workloads = &self.delivery.workloads;
        (self.judges_pods(context) && !workloads.all.is_empty()).then(|| workloads.pods_by_revision())
    }

    fn warnings(&self) -> Vec<String> {
        self.verification_gaps()
    }

    fn cleanup(&self, _: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        self.cleanup_effect().map(CleanupAction::write)
    }
}

//! Reads the value in Git, the attempt's pull request, and what the cluster has made of the value.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    GitDriver,
    effects::{PROPOSAL_KEY, StoredProposal},
    value_format::ValueFormat,
    verify::Delivery,
};
use crate::{
    clients::{
        forge::{ForgeError, PullRequestReading, PullRequestState, SharedPullRequest},
        git::{CommitId, CommitMember, GitError, GitRepository, ValueError, ValueLocation},
    },
    domain::{
        types::version::Version,
        upgrade::attempt::{AttemptStage, StartWrite},
    },
    drivers::{ObserveContext, common::error::ObserveError},
    k8s::error::ApiError,
    schema::text::FieldError,
};

/// How old the last fetch may be. All clusters share each fetch.
const ATTEMPT_FETCH_AGE: Duration = Duration::from_secs(15);
const PREFLIGHT_FETCH_AGE: Duration = Duration::from_secs(5);
const ROUTINE_FETCH_AGE: Duration = Duration::from_secs(30);
/// A read that may decide the attempt's outcome needs a fetch this recent.
const FRESH_FETCH_AGE: Duration = Duration::from_secs(2);

/// Why the repository has no value that the driver can change.
#[derive(Debug, thiserror::Error)]
enum GitValueError {
    #[error("{repo}: {source}")]
    NoBranch { repo: String, source: GitError },
    #[error("{title}, on the branch {branch}: {source}")]
    Unreadable { title: String, branch: String, source: ValueError },
    #[error(
        "{title} is {found:?}, and writing {wanted:?} would change more than a version; make `value` match its format"
    )]
    Format { title: String, found: String, wanted: String },
    #[error("{0}")]
    Settings(String),
}

/// The stored plan of an attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GitPlan {
    /// The value in Git when the attempt began.
    pub previous: String,
    /// The charts and containers that had the running version. They show whether the new version has arrived.
    pub places: Vec<String>,
    pub reads_pods: bool,
}

/// The attempt's branch, and its pull request.
pub struct Proposal {
    pub stored: StoredProposal,
    pub members: Vec<CommitMember>,
    pub shared: Rc<SharedPullRequest>,
    /// `None` while the forge's answer does not matter.
    pub reading: Option<Result<PullRequestReading, ForgeError>>,
    pub branch: BranchContent,
    /// The pull request is merged, and the last fetch does not have the merge yet.
    pub is_merge_unfetched: bool,
}

/// What merging a pull request's branch would do.
#[derive(Clone, Debug, PartialEq)]
pub enum BranchContent {
    /// It would make fleetup's change and no other. The commit is the branch's latest.
    OwnChange(CommitId),
    /// Someone has added other changes.
    Modified,
    Conflicting,
    Gone,
}

/// One read of the repository and the cluster.
pub struct GitObservation {
    pub settings: GitDriver,
    pub repository: Rc<GitRepository>,
    pub location: ValueLocation,
    pub format: ValueFormat,
    /// The value on the branch, and the version in it.
    pub value: String,
    pub in_git: Version,
    pub delivery: Delivery,
    /// The version in the commit that has been applied, and in the commit that was last tried.
    pub applied: Option<Version>,
    pub attempted: Option<Version>,
    /// During an attempt: the applied commit is on the branch, and the value has not changed since.
    pub is_applied_current: bool,
    /// A commit that has been applied, and that the repository should have and does not.
    pub foreign_commit: Option<CommitId>,
    /// The answer to the attempt's push was lost, and the branch has its commit.
    pub has_landed_unseen: bool,
    pub proposal: Option<Proposal>,
}

fn ago(age: Duration) -> Instant {
    let now = Instant::now();
    now.checked_sub(age).unwrap_or(now)
}

fn observe_error(settings: &GitDriver, error: GitError) -> ObserveError {
    match error {
        GitError::NoBranch(_) => {
            ObserveError::invalid(GitValueError::NoBranch { repo: settings.repo.to_string(), source: error })
        }
        _ => ApiError::unavailable(&format!("read {}", settings.repo), error).into(),
    }
}

/// Reads the repository for one observation.
struct RepositoryRead<'a> {
    repository: &'a Rc<GitRepository>,
    tip: CommitId,
}

impl RepositoryRead<'_> {
    /// The first of `commits` that the repository has. Flux or Argo CD may know a commit before the clone does.
    async fn find(&mut self, commits: &[CommitId], max_age: Duration) -> Result<Option<CommitId>, GitError> {
        for has_fetched in [false, true] {
            if has_fetched && !commits.is_empty() {
                self.tip = self.repository.tip(ago(max_age)).await?;
            }
            for commit in commits {
                if self.repository.has_commit(commit).await? {
                    return Ok(Some(commit.clone()));
                }
            }
        }
        Ok(None)
    }

    async fn version_at(
        &self,
        commit: Option<&CommitId>,
        location: &ValueLocation,
        format: &ValueFormat,
    ) -> Result<Option<Version>, GitError> {
        let Some(commit) = commit else { return Ok(None) };
        let value = self.repository.value_at(commit, location).await?.ok();
        Ok(Some(value.and_then(|value| format.version_in(&value)).unwrap_or("unknown".into())))
    }

    async fn branch_content(&self, stored: &StoredProposal) -> Result<BranchContent, GitError> {
        let Some(head) = self.repository.head_of(&stored.pushed.branch).await? else { return Ok(BranchContent::Gone) };
        if head != stored.pushed.commit && !self.repository.has_commit(&stored.pushed.commit).await? {
            return Ok(BranchContent::Modified);
        }
        let merged = self.repository.merged_tree(&self.tip, &head).await?;
        Ok(match merged {
            None if head == stored.pushed.commit => BranchContent::Conflicting,
            Some(_) if merged == self.repository.merged_tree(&self.tip, &stored.pushed.commit).await? => {
                BranchContent::OwnChange(head)
            }
            Some(_) | None => BranchContent::Modified,
        })
    }

    /// Reads the pull request, and fetches again if it has been merged since the last fetch.
    async fn proposal(
        &mut self,
        stored: StoredProposal,
        shared: Rc<SharedPullRequest>,
        needs_forge: bool,
    ) -> Result<Proposal, GitError> {
        let reading = if needs_forge { Some(shared.read(stored.number).await) } else { None };
        let mut is_merge_unfetched = false;
        if let Some(Ok(PullRequestReading { at, pull: Some(pull), .. })) = &reading
            && let PullRequestState::Merged(landed) = &pull.state
        {
            self.tip = self.repository.tip(*at).await?;
            is_merge_unfetched = landed.is_some() && self.find(landed.as_slice(), FRESH_FETCH_AGE).await?.is_none();
        }
        let members = self.repository.members_of(&stored.pushed.commit).await?;
        Ok(Proposal {
            members,
            branch: self.branch_content(&stored).await?,
            stored,
            shared,
            reading,
            is_merge_unfetched,
        })
    }
}

impl GitObservation {
    pub async fn read(settings: &GitDriver, context: &mut ObserveContext<'_>) -> Result<Self, ObserveError> {
        let invalid_settings = |error: FieldError| ObserveError::invalid(GitValueError::Settings(error.message));
        let git_error = |error| observe_error(settings, error);
        let location = settings.location().map_err(invalid_settings)?;
        let format = ValueFormat::new(settings.value.as_deref(), context.to);
        let repository = GitRepository::shared(settings.remote());
        let max_age = match context.attempt {
            // A push that got no answer in time may still be running, and a new fetch waits for it.
            Some(attempt) if attempt.start_write == StartWrite::Sent && settings.pull_request.is_none() => {
                Duration::ZERO
            }
            Some(_) => ATTEMPT_FETCH_AGE.min(context.clients.kubernetes.created_at().elapsed() + FRESH_FETCH_AGE),
            None if context.is_waiting => PREFLIGHT_FETCH_AGE,
            None => ROUTINE_FETCH_AGE,
        };
        let mut read =
            RepositoryRead { tip: repository.tip(ago(max_age)).await.map_err(git_error)?, repository: &repository };

        let mut proposal = None;
        if let Some((pull_request, attempt)) = settings.pull_request.as_ref().zip(context.attempt)
            && let Some(Ok(stored)) = attempt.results.get(PROPOSAL_KEY).map(StoredProposal::deserialize)
            && !stored.is_cleaned_up
        {
            let shared =
                SharedPullRequest::of(&pull_request.forge(settings).map_err(invalid_settings)?, &stored.pushed.branch);
            let is_moving = matches!(attempt.stage, AttemptStage::Forward | AttemptStage::RollingBack);
            let needs_forge = is_moving && attempt.start_write != StartWrite::Applied;
            proposal = Some(read.proposal(stored, shared, needs_forge).await.map_err(git_error)?);
        }

        let mut has_landed_unseen = false;
        if let Some(attempt) = context.attempt.filter(|attempt| attempt.start_write == StartWrite::Sent) {
            let step = CommitMember::step_name(attempt.stage == AttemptStage::RollingBack, 1);
            let found = repository.has_commit_for(&read.tip, &attempt.id, &step, attempt.started_at).await;
            has_landed_unseen = found.map_err(git_error)?;
        }

        let delivery = settings.verify.read(&location.field.path, context).await?;
        // With several sources, a commit of another repository is normal, and must not cause a fetch each time.
        let max_age = if delivery.has_single_source { Duration::ZERO } else { max_age };
        let applied = read.find(&delivery.applied, max_age).await.map_err(git_error)?;
        let attempted = read.find(&delivery.attempted, max_age).await.map_err(git_error)?;
        let is_applied_current = match applied.as_ref().filter(|_| context.attempt.is_some()) {
            Some(commit) => repository.is_unchanged_since(commit, &read.tip, &location).await.map_err(git_error)?,
            None => true,
        };

        let value = repository.value_at(&read.tip, &location).await.map_err(git_error)?.map_err(|source| {
            ObserveError::invalid(GitValueError::Unreadable {
                title: settings.title(),
                branch: settings.branch().to_owned(),
                source,
            })
        })?;
        let Some(in_git) = format.version_in(&value) else {
            let wanted = format.value_for(context.to);
            return Err(ObserveError::invalid(GitValueError::Format { title: settings.title(), found: value, wanted }));
        };
        Ok(Self {
            foreign_commit: delivery
                .applied
                .first()
                .filter(|_| applied.is_none() && delivery.has_single_source)
                .cloned(),
            applied: read.version_at(applied.as_ref(), &location, &format).await.map_err(git_error)?,
            attempted: read.version_at(attempted.as_ref(), &location, &format).await.map_err(git_error)?,
            settings: settings.clone(),
            repository: repository.clone(),
            location,
            format,
            value,
            in_git,
            delivery,
            is_applied_current,
            has_landed_unseen,
            proposal,
        })
    }

    /// Each chart and container, with its version.
    pub fn running_versions(&self) -> impl Iterator<Item = (&str, Version)> {
        self.delivery
            .versions
            .iter()
            .map(|(place, tag)| (place.as_str(), self.format.version_in_tag(tag, &self.in_git)))
    }

    /// The charts and containers that have this version.
    pub fn places_with(&self, version: &Version) -> Vec<String> {
        self.running_versions()
            .filter(|(_, own)| version.is_same(own.as_str()))
            .map(|(place, _)| place.to_owned())
            .collect()
    }

    /// The version in the spec of the object in `verify`, if the file in Git is that object's manifest.
    pub fn live_version(&self) -> Option<Version> {
        let value = self.delivery.live_value.as_deref()?;
        Some(self.format.version_in(value).unwrap_or(value.into()))
    }
}

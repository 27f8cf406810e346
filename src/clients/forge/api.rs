//! The calls to a forge. GitHub and Gitea have nearly the same API, and GitLab has its own words for the same things.

use std::{
    cell::RefCell,
    collections::HashMap,
    time::{Duration, Instant},
};

use reqwest::{
    Method, StatusCode,
    header::{ACCEPT, USER_AGENT},
};
use serde_json::{Value, json};

use super::{ForgeAddress, ForgeKind, HELD_MARK, MergeMethod, PullRequest, PullRequestState, WITHDRAWN_MARK};
use crate::{
    clients::{HttpEndpoint, git::CommitId},
    util::http::rate_limit_reset,
};

/// Later versions of GitHub's API do not name the commit that a merge has made.
const GITHUB_API_VERSION: &str = "2022-11-28";
const MAX_RATE_LIMIT_DELAY: Duration = Duration::from_hours(1);

thread_local! {
    /// Until when each forge has asked for no more calls.
    static RATE_LIMITS: RefCell<HashMap<Forge, Instant>> = RefCell::default();
}

/// A repository on a forge, and where the token for it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Forge {
    pub kind: ForgeKind,
    pub address: ForgeAddress,
    /// The branch that pull requests go to.
    pub base: String,
    pub token_file: Option<String>,
    pub token_env: Option<String>,
    pub ca_file: Option<String>,
}

/// Why a call to a forge failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ForgeError {
    #[error("{0}")]
    Unavailable(String),
    /// The forge has understood the call, and does not allow it now.
    #[error("{message} ({})", status.as_u16())]
    Refused { status: StatusCode, message: String },
}

impl Forge {
    async fn call(
        &self,
        url: &str,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Value,
    ) -> Result<Value, ForgeError> {
        let rate_limited = || ForgeError::Unavailable(format!("the rate limit of {url} is used up"));
        if RATE_LIMITS.with_borrow(|limits| limits.get(self).is_some_and(|until| Instant::now() < *until)) {
            return Err(rate_limited());
        }
        let endpoint = HttpEndpoint {
            token: [self.token_file.as_deref(), self.token_env.as_deref()],
            tls: [None, None, self.ca_file.as_deref()],
            ..HttpEndpoint::new(url)
        };
        let send = endpoint.send(method, path, |request| {
            let request = request
                .query(query)
                .header(ACCEPT, "application/json")
                .header("x-github-api-version", GITHUB_API_VERSION);
            let request = request.header(USER_AGENT, concat!("fleetup/", env!("CARGO_PKG_VERSION")));
            if body.is_null() { request } else { request.json(&body) }
        });
        let response = send.await.map_err(|error| ForgeError::Unavailable(error.to_string()))?;
        let status = response.status;
        let answer: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        if status.is_success() {
            return Ok(answer);
        }
        let delay = response.retry_after.or_else(|| rate_limit_reset(&response.headers));
        if let Some(delay) = delay.or((status == StatusCode::TOO_MANY_REQUESTS).then_some(Duration::from_mins(1))) {
            RATE_LIMITS.with_borrow_mut(|limits| {
                limits.insert(self.clone(), Instant::now() + delay.min(MAX_RATE_LIMIT_DELAY))
            });
            return Err(rate_limited());
        }
        if !status.is_client_error() {
            return Err(ForgeError::Unavailable(format!("{url} answers {status}")));
        }
        let details = [&answer["message"], &answer["message"][0], &answer["errors"][0]["message"]];
        let details: Vec<_> = details.into_iter().filter_map(Value::as_str).collect();
        let message = if details.is_empty() {
            status.canonical_reason().unwrap_or_default().to_owned()
        } else {
            details.join(": ")
        };
        Err(ForgeError::Refused { status, message })
    }

    /// Calls a path below the repository's list of pull requests.
    async fn call_pulls(
        &self,
        method: Method,
        rest: &[&str],
        query: &[(&str, &str)],
        body: Value,
    ) -> Result<Value, ForgeError> {
        let ForgeAddress { api, repository } = &self.address;
        let mut path = match self.kind {
            ForgeKind::GitLab => vec!["projects", repository, "merge_requests"],
            ForgeKind::GitHub | ForgeKind::Gitea => {
                ["repos"].into_iter().chain(repository.split('/')).chain(["pulls"]).collect()
            }
        };
        path.extend(rest);
        self.call(api, method, &path, query, body).await
    }

    fn parse(&self, answer: &Value) -> Result<PullRequest, ForgeError> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let commit = |value: &Value| value.as_str().and_then(CommitId::parse);
        let (number, url, head) = match self.kind {
            ForgeKind::GitLab => (&answer["iid"], &answer["web_url"], &answer["sha"]),
            ForgeKind::GitHub | ForgeKind::Gitea => (&answer["number"], &answer["html_url"], &answer["head"]["sha"]),
        };
        let unexpected =
            || ForgeError::Unavailable(format!("{} does not answer with a pull request", self.address.api));
        let title = text(&answer["title"]);
        let is_merged = answer["state"] == "merged" || answer["merged"] == true || answer["merged_at"].is_string();
        let state = match answer["state"].as_str().ok_or_else(unexpected)? {
            _ if is_merged => {
                PullRequestState::Merged(commit(&answer["merge_commit_sha"]).or(commit(&answer["squash_commit_sha"])))
            }
            "closed" if title.ends_with(WITHDRAWN_MARK) => PullRequestState::Withdrawn,
            "closed" => PullRequestState::Declined,
            _ => PullRequestState::Open,
        };
        Ok(PullRequest {
            number: number.as_u64().ok_or_else(unexpected)?,
            url: text(url),
            state,
            is_draft: answer["draft"] == true
                || (self.kind != ForgeKind::GitHub && title.starts_with(self.draft_prefix())),
            head: commit(head),
            title,
            node_id: text(&answer["node_id"]),
        })
    }

    /// The start of a title that makes a draft.
    fn draft_prefix(&self) -> &'static str {
        match self.kind {
            ForgeKind::GitHub => "",
            ForgeKind::GitLab => "Draft: ",
            ForgeKind::Gitea => "WIP: ",
        }
    }

    pub(super) async fn get(&self, number: u64) -> Result<PullRequest, ForgeError> {
        self.parse(&self.call_pulls(Method::GET, &[&number.to_string()], &[], Value::Null).await?)
    }

    /// The pull request of `branch`, whether it is open or not. fleetup never uses a branch's name twice.
    pub(super) async fn find(&self, branch: &str) -> Result<Option<PullRequest>, ForgeError> {
        let owner = self.address.repository.split('/').next().unwrap_or_default();
        let head = format!("{owner}:{branch}");
        let query = match self.kind {
            ForgeKind::GitHub => [("head", head.as_str()), ("state", "all")],
            ForgeKind::GitLab => [("source_branch", branch), ("state", "all")],
            ForgeKind::Gitea => {
                let path: Vec<_> = [self.base.as_str()].into_iter().chain(branch.split('/')).collect();
                return match self.call_pulls(Method::GET, &path, &[], Value::Null).await {
                    Err(ForgeError::Refused { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
                    answer => self.parse(&answer?).map(Some),
                };
            }
        };
        let answer = self.call_pulls(Method::GET, &[], &query, Value::Null).await?;
        // Anyone can open a merge request from a fork's branch of the same name.
        let is_own = |found: &&Value| found["source_project_id"] == found["target_project_id"];
        answer.as_array().into_iter().flatten().find(is_own).map(|found| self.parse(found)).transpose()
    }

    pub(super) async fn open(&self, branch: &str, title: &str, text: &str) -> Result<PullRequest, ForgeError> {
        let body = match self.kind {
            ForgeKind::GitLab => {
                json!({"source_branch": branch, "target_branch": self.base, "title": title, "description": text})
            }
            ForgeKind::GitHub | ForgeKind::Gitea => {
                json!({"head": branch, "base": self.base, "title": title, "body": text})
            }
        };
        self.parse(&self.call_pulls(Method::POST, &[], &[], body).await?)
    }

    async fn edit(&self, pull: &PullRequest, body: Value) -> Result<(), ForgeError> {
        let method = if self.kind == ForgeKind::GitLab { Method::PUT } else { Method::PATCH };
        self.call_pulls(method, &[&pull.number.to_string()], &[], body).await.map(drop)
    }

    fn plain_title<'a>(&self, pull: &'a PullRequest) -> &'a str {
        let title = pull.title.strip_prefix(self.draft_prefix()).unwrap_or(&pull.title);
        title.strip_suffix(HELD_MARK).unwrap_or(title)
    }

    /// On GitHub this takes two calls. The mark is set first and removed last, so that no draft of fleetup's lacks it.
    pub(super) async fn set_draft(&self, pull: &PullRequest, is_draft: bool) -> Result<(), ForgeError> {
        let title = self.plain_title(pull);
        if is_draft {
            self.edit(pull, json!({"title": format!("{}{title}{HELD_MARK}", self.draft_prefix())})).await?;
        }
        if self.kind == ForgeKind::GitHub && pull.is_draft != is_draft {
            self.mutate(if is_draft { "convertPullRequestToDraft" } else { "markPullRequestReadyForReview" }, pull)
                .await?;
        }
        if !is_draft {
            self.edit(pull, json!({"title": title})).await?;
        }
        Ok(())
    }

    /// GitHub changes a draft only through GraphQL, which reports its errors with the status 200.
    async fn mutate(&self, mutation: &str, pull: &PullRequest) -> Result<(), ForgeError> {
        let query =
            format!("mutation($id: ID!) {{ {mutation}(input: {{pullRequestId: $id}}) {{ clientMutationId }} }}");
        let body = json!({"query": query, "variables": {"id": pull.node_id}});
        let answer = self.call(self.address.api.trim_end_matches("/v3"), Method::POST, &["graphql"], &[], body).await?;
        match answer["errors"][0]["message"].as_str() {
            Some(message) => Err(ForgeError::Refused { status: StatusCode::OK, message: message.to_owned() }),
            None => Ok(()),
        }
    }

    pub(super) async fn withdraw(&self, pull: &PullRequest) -> Result<(), ForgeError> {
        let title = format!("{}{WITHDRAWN_MARK}", self.plain_title(pull));
        let body = match self.kind {
            ForgeKind::GitLab => json!({"title": title, "state_event": "close"}),
            ForgeKind::GitHub | ForgeKind::Gitea => json!({"title": title, "state": "closed"}),
        };
        self.edit(pull, body).await
    }

    /// The forge refuses unless the pull request's latest commit is `head`.
    pub(super) async fn merge(&self, pull: &PullRequest, head: &CommitId, how: MergeMethod) -> Result<(), ForgeError> {
        let (method, body) = match self.kind {
            ForgeKind::GitHub => (Method::PUT, json!({"merge_method": how, "sha": head})),
            ForgeKind::GitLab => (Method::PUT, json!({"squash": how == MergeMethod::Squash, "sha": head})),
            ForgeKind::Gitea => (Method::POST, json!({"Do": how, "head_commit_id": head})),
        };
        self.call_pulls(method, &[&pull.number.to_string(), "merge"], &[], body).await.map(drop)
    }
}

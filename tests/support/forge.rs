//! Stand-ins for the pull requests of GitHub and GitLab, written from their API documentation. The repository is real.

use std::{
    collections::HashMap,
    future::ready,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use http::{Request, Response};
use serde_json::{Value, json};

use super::{
    git::{Repository, git, try_git},
    http_server::{HttpServer, json_response},
};

pub const TOKEN: &str = "a-token-for-the-forge";

#[derive(Clone, Debug, Default)]
pub struct Pull {
    pub branch: String,
    pub title: String,
    pub text: String,
    pub is_draft: bool,
    pub is_closed: bool,
    pub merge_commit: Option<String>,
}

#[derive(Default)]
pub struct ForgeState {
    is_gitlab: bool,
    repository: PathBuf,
    pub pulls: Vec<Pull>,
    pub needs_approval: bool,
    /// This many writes take effect, and are answered with a 502.
    pub lost_answers: usize,
}

pub struct Forge {
    pub state: Arc<Mutex<ForgeState>>,
    server: HttpServer,
    kind: &'static str,
}

impl Forge {
    pub async fn start(kind: &'static str, repository: &Repository) -> Self {
        let state =
            ForgeState { is_gitlab: kind == "gitlab", repository: repository.path.clone(), ..ForgeState::default() };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let server = HttpServer::start(false, move |request| ready(shared.lock().unwrap().respond(&request))).await;
        Self { state, server, kind }
    }

    /// The driver's key `pullRequest`.
    pub fn settings(&self, merge: bool) -> Value {
        json!({"forge": self.kind, "url": self.server.url, "repository": "corp/fleet", "tokenEnv": "FORGE_TOKEN", "merge": merge})
    }

    pub fn url(&self) -> &str {
        &self.server.url
    }

    pub fn pulls(&self) -> Vec<Pull> {
        self.state.lock().unwrap().pulls.clone()
    }
}

impl ForgeState {
    fn head(&self, pull: &Pull) -> String {
        String::from_utf8(try_git(&self.repository, &["rev-parse", "--verify", "-q", &pull.branch]).stdout)
            .unwrap()
            .trim()
            .to_owned()
    }

    fn show(&self, index: usize) -> Value {
        let (pull, number) = (&self.pulls[index], index + 1);
        let url = format!("https://forge.test/pull/{number}");
        if self.is_gitlab {
            let state = if pull.merge_commit.is_some() {
                "merged"
            } else if pull.is_closed {
                "closed"
            } else {
                "opened"
            };
            return json!({
                "id": 9000 + number, "iid": number, "web_url": url, "state": state, "title": pull.title, "draft": pull.is_draft,
                "sha": self.head(pull), "merge_commit_sha": null, "squash_commit_sha": pull.merge_commit,
                "source_project_id": 1, "target_project_id": 1,
            });
        }
        json!({
            "number": number, "node_id": format!("PR_{index}"), "html_url": url, "title": pull.title, "draft": pull.is_draft,
            "state": if pull.is_closed { "closed" } else { "open" }, "head": {"sha": self.head(pull)},
            "merged_at": pull.merge_commit.as_ref().map(|_| "2026-01-01T00:00:00Z"),
            // Before the merge, this names a trial merge.
            "merge_commit_sha": pull.merge_commit.clone().unwrap_or("f".repeat(40)),
        })
    }

    /// Squashes the pull request onto `main`.
    pub fn merge(&mut self, index: usize) {
        let tree = git(&self.repository, &["merge-tree", "--write-tree", "main", &self.pulls[index].branch]);
        let commit = git(&self.repository, &["commit-tree", tree.trim(), "-p", "main", "-m", &self.pulls[index].title]);
        git(&self.repository, &["update-ref", "refs/heads/main", commit.trim()]);
        self.pulls[index].merge_commit = Some(commit.trim().to_owned());
        self.pulls[index].is_closed = true;
    }

    fn respond(&mut self, request: &Request<String>) -> Response<String> {
        if request.headers().get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")) {
            return json_response(401, &json!({"message": "Bad credentials"}));
        }
        let (status, body) = self.handle(request);
        if request.method() != "GET" && status < 300 && self.lost_answers > 0 {
            self.lost_answers -= 1;
            return json_response(502, &json!({}));
        }
        json_response(status, &body)
    }

    fn handle(&mut self, request: &Request<String>) -> (u16, Value) {
        let body: Value = serde_json::from_str(request.body()).unwrap_or_default();
        let text = |key: &str| body[key].as_str().unwrap().to_owned();
        if request.uri().path() == "/graphql" {
            let index: usize = body["variables"]["id"].as_str().unwrap()[3..].parse().unwrap();
            self.pulls[index].is_draft = text("query").contains("convertPullRequestToDraft");
            return (200, json!({"data": {}}));
        }
        let (base, edit) = if self.is_gitlab {
            ("/projects/corp%2Ffleet/merge_requests", "PUT")
        } else {
            ("/repos/corp/fleet/pulls", "PATCH")
        };
        let rest: Vec<_> = request.uri().path().strip_prefix(base).unwrap().split('/').skip(1).collect();
        let index = rest.first().map_or(0, |number| number.parse::<usize>().unwrap() - 1);
        match (request.method().as_str(), rest.len()) {
            ("GET", 0) => {
                let query: HashMap<_, _> = form_urlencoded::parse(request.uri().query().unwrap().as_bytes()).collect();
                let branch =
                    if self.is_gitlab { &query["source_branch"] } else { query["head"].strip_prefix("corp:").unwrap() };
                (
                    200,
                    (0..self.pulls.len())
                        .filter(|index| self.pulls[*index].branch == branch)
                        .map(|index| self.show(index))
                        .collect(),
                )
            }
            ("POST", 0) => {
                let [branch, text] =
                    if self.is_gitlab { ["source_branch", "description"] } else { ["head", "body"] }.map(text);
                if self.pulls.iter().any(|pull| pull.branch == branch && !pull.is_closed) {
                    return (
                        if self.is_gitlab { 409 } else { 422 },
                        json!({"message": "A pull request already exists"}),
                    );
                }
                self.pulls.push(Pull {
                    branch,
                    text,
                    title: body["title"].as_str().unwrap().to_owned(),
                    ..Pull::default()
                });
                (201, self.show(self.pulls.len() - 1))
            }
            ("GET", 1) => (200, self.show(index)),
            (method, 1) if method == edit => {
                let pull = &mut self.pulls[index];
                pull.title = text("title");
                pull.is_draft = if self.is_gitlab { pull.title.starts_with("Draft:") } else { pull.is_draft };
                pull.is_closed |= body["state"] == "closed" || body["state_event"] == "close";
                (200, self.show(index))
            }
            ("PUT", 2) if self.needs_approval => (405, json!({"message": "At least 1 approving review is required"})),
            ("PUT", 2) if self.pulls[index].is_draft || self.pulls[index].is_closed => {
                (405, json!({"message": "Not mergeable"}))
            }
            ("PUT", 2) if text("sha") != self.head(&self.pulls[index]) => {
                (409, json!({"message": "Head branch was modified"}))
            }
            ("PUT", 2) => {
                self.merge(index);
                (200, json!({"merged": true}))
            }
            _ => (404, json!({"message": "Not Found"})),
        }
    }
}

//! The repository of the driver `git`, served over HTTP, and the invariants that can be seen from its side.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use http::{Request, Response};
use hyper::body::Bytes;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    driver::Driver,
    invariants::InvariantChecker,
    scenario::CLUSTERS,
    services::{ServiceFaults, forward},
};
use crate::support::{
    forge::Forge,
    git::{Repository, git, try_git},
    gitops::{Controller, file_of, manifest},
    http_server::HttpServer,
};

/// A repository that every cluster of the scenario follows.
pub struct GitServer {
    repository: Repository,
    server: HttpServer,
    forge: Option<(Forge, HttpServer)>,
}

/// Answers a request with Git's own CGI program.
async fn run_http_backend(repository: &Path, request: Request<Bytes>) -> Response<Bytes> {
    let body = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&body, request.body()).unwrap();
    let mut command = Command::new("git");
    command.arg("http-backend").stdin(File::open(&body).unwrap()).env("GIT_PROJECT_ROOT", repository.parent().unwrap());
    command.envs([
        ("GIT_CONFIG_GLOBAL", "/dev/null"),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "fleetup"),
        ("REQUEST_METHOD", request.method().as_str()),
        ("PATH_INFO", request.uri().path()),
        ("QUERY_STRING", request.uri().query().unwrap_or_default()),
    ]);
    for (header, variable) in [
        ("content-type", "CONTENT_TYPE"),
        ("content-encoding", "HTTP_CONTENT_ENCODING"),
        ("git-protocol", "GIT_PROTOCOL"),
    ] {
        command.envs(request.headers().get(header).map(|value| (variable, value.to_str().unwrap())));
    }
    let output = Bytes::from(command.output().await.unwrap().stdout);
    let head_length = output.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap();
    let mut response = Response::builder();
    for (name, value) in
        str::from_utf8(&output[..head_length]).unwrap().lines().filter_map(|line| line.split_once(": "))
    {
        response = if name == "Status" { response.status(&value[..3]) } else { response.header(name, value) };
    }
    response.body(output.slice(head_length + 4..)).unwrap()
}

/// Checks the start of each cluster whose file has the new version for the first time.
async fn check_new_commits(checker: &InvariantChecker, repository: PathBuf) {
    let version = checker.scenario.driver.new_version();
    let found = try_git(&repository, &["grep", "--files-with-matches", "--fixed-strings", version, "main"]);
    let files = String::from_utf8(found.stdout).unwrap();
    for (index, name) in CLUSTERS.into_iter().enumerate() {
        if files.contains(&file_of(name)) && checker.state().started.insert(index) {
            checker.check_commit(index).await;
        }
    }
}

impl GitServer {
    pub async fn start(checker: &Arc<InvariantChecker>, faults: &ServiceFaults) -> Self {
        let driver = checker.scenario.driver;
        let repository = Repository::create();
        repository.commit_on("main", &CLUSTERS.map(|name| (file_of(name), manifest(driver.old_version()))));
        for member in &checker.members {
            Controller::Other.install(member, &repository).await;
        }
        let shared = (checker.clone(), repository.path.clone());
        let serve_git = move |request: Request<Bytes>| {
            let (checker, path) = shared.clone();
            async move {
                let is_push = request.uri().path().ends_with("git-receive-pack");
                let response = run_http_backend(&path, request).await;
                if is_push {
                    check_new_commits(&checker, path).await;
                }
                response
            }
        };
        let server = faults.serve("Git server", serve_git).await;
        if driver == Driver::GitPush {
            return Self { repository, server, forge: None };
        }
        let is_github = fastrand::Rng::with_seed(checker.scenario.seed).bool();
        let forge = Forge::start(if is_github { "github" } else { "gitlab" }, &repository).await;
        let shared = (checker.clone(), repository.path.clone(), forge.url().to_owned());
        let serve_forge = move |request: Request<Bytes>| {
            let (checker, path, url) = shared.clone();
            async move {
                let is_merge = request.uri().path().ends_with("/merge");
                let response = forward(&url, request).await;
                if is_merge {
                    check_new_commits(&checker, path).await;
                }
                response
            }
        };
        let proxy = faults.serve("forge", serve_forge).await;
        Self { repository, server, forge: Some((forge, proxy)) }
    }

    /// The driver's keys for this repository.
    pub fn settings(&self) -> Value {
        let mut settings = json!({"repo": format!("{}/fleet.git", self.server.url)});
        if let Some((forge, proxy)) = &self.forge {
            settings["pullRequest"] = forge.settings(true);
            settings["pullRequest"]["url"] = proxy.url.clone().into();
        }
        settings
    }

    /// Pushes someone else's commit, which adds a file with this number.
    pub fn commit_as_colleague(&self, number: usize) {
        self.repository.commit(&format!("notes/{number}"), "note");
    }

    /// Checks the history of `main` after the rollout has ended.
    pub fn check_history(&self, checker: &InvariantChecker, colleague_commits: usize) {
        let (path, driver) = (&self.repository.path, checker.scenario.driver);
        let notes = git(path, &["ls-tree", "--name-only", "main", "notes/"]).lines().count();
        checker.require(notes == colleague_commits, "someone else's commit was lost");
        for (index, name) in CLUSTERS.into_iter().enumerate() {
            let has_started = checker.state().started.contains(&index);
            let (version, changes) = match has_started {
                false => (driver.old_version(), 0),
                true if checker.scenario.crashing_cluster == Some(name) => (driver.old_version(), 2),
                true => (driver.new_version(), 1),
            };
            let file = file_of(name);
            checker.require(
                self.repository.read(&file) == manifest(version),
                format!("{name}: the file is not as expected"),
            );
            let commits = git(path, &["log", "--format=%s", "main", "--", &file]);
            let is_once = commits.lines().count() == 1 + changes || checker.is_interrupted(index);
            checker.require(is_once, format!("{name}: the file has these commits: {commits}"));
        }
        let is_any_open = self.forge.iter().flat_map(|(forge, _)| forge.pulls()).any(|pull| !pull.is_closed);
        checker.require(!is_any_open, "a pull request is still open");
    }
}

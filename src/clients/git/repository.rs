//! The clone of one branch that all clusters share: fetching it, and reading values and history from it.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fmt,
    rc::Rc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, OnceCell, watch},
    time::timeout,
};

use super::{
    batch::PendingCommits,
    commit::{BRANCH_PREFIX, ValueLocation},
    folder::new_clone_folder,
    objects::{GitObject, ObjectReader},
    program::{BareClone, GitError, GitRemote},
};
use crate::schema::yaml_field::YamlFieldError;

/// The clone's name for the remote branch.
const TIP_REF: &str = "refs/remotes/tip";
/// The clone's prefix for the branches of pull requests.
pub(super) const PROPOSALS_REF: &str = "refs/remotes/proposals/";
const CLONE_TIMEOUT: Duration = Duration::from_mins(15);
const FETCH_TIMEOUT: Duration = Duration::from_mins(1);
/// A cache that reaches this size is emptied.
const MAX_CACHED_ANSWERS: usize = 30_000;

thread_local! {
    static REPOSITORIES: RefCell<HashMap<GitRemote, Rc<GitRepository>>> = RefCell::default();
}

/// The full ID of a commit. It is only hex digits, so `git` cannot take it for an option or a revision expression.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommitId(String);

/// Why a commit has no usable value at a location.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ValueError {
    #[error("there is no such file, or its path has a symbolic link")]
    NoFile,
    #[error(transparent)]
    Yaml(#[from] YamlFieldError),
}

/// What is known of the remote branch.
#[derive(Clone)]
struct BranchState {
    /// When the fetch or the push began that has shown this.
    as_of: Instant,
    tip: Result<CommitId, GitError>,
}

/// The shared clone of one branch.
pub struct GitRepository {
    pub(super) remote: GitRemote,
    clone: OnceCell<(BareClone, ObjectReader)>,
    /// Held during each fetch and each push, so that an older tip never replaces a newer one.
    pub(super) transfer: Mutex<()>,
    branch: watch::Sender<Option<BranchState>>,
    is_fetching: Cell<bool>,
    has_cloned: Cell<bool>,
    pub(super) pending: RefCell<PendingCommits>,
    /// By the file's object ID and the field.
    values: RefCell<HashMap<String, Result<String, ValueError>>>,
    /// The exit code and the output of commands that name only commits, and so always give the same answer.
    answers: RefCell<HashMap<String, (Option<i32>, String)>>,
}

impl CommitId {
    pub fn parse(text: &str) -> Option<Self> {
        (text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Shows the short form.
impl fmt::Display for CommitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.10}", self.0)
    }
}

impl fmt::Debug for GitRepository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.remote.fmt(f)
    }
}

fn remember<V>(cache: &RefCell<HashMap<String, V>>, key: String, value: V) {
    let mut cache = cache.borrow_mut();
    if cache.len() >= MAX_CACHED_ANSWERS {
        cache.clear();
    }
    cache.insert(key, value);
}

impl GitRepository {
    pub fn shared(remote: GitRemote) -> Rc<Self> {
        let create = |remote: &GitRemote| {
            Rc::new(Self {
                remote: remote.clone(),
                clone: OnceCell::new(),
                transfer: Mutex::default(),
                branch: watch::Sender::default(),
                is_fetching: Cell::new(false),
                has_cloned: Cell::new(false),
                pending: RefCell::default(),
                values: RefCell::default(),
                answers: RefCell::default(),
            })
        };
        REPOSITORIES.with_borrow_mut(|all| all.entry(remote).or_insert_with_key(create).clone())
    }

    async fn parts(&self) -> Result<&(BareClone, ObjectReader), GitError> {
        let create = async || {
            let folder = tokio::task::spawn_blocking(new_clone_folder).await.map_err(GitError::unavailable)?;
            let clone = BareClone(folder.map_err(GitError::unavailable)?);
            clone.read(&["init", "--quiet", "--bare", "--template="]).await?;
            Ok((clone.clone(), ObjectReader::start(clone)))
        };
        self.clone.get_or_try_init(create).await
    }

    pub(super) async fn bare_clone(&self) -> Result<&BareClone, GitError> {
        Ok(&self.parts().await?.0)
    }

    pub(super) async fn object(&self, name: String) -> Result<Option<GitObject>, GitError> {
        self.parts().await?.1.read(name).await
    }

    /// The branch's latest commit, as the server has shown it at `since` or later.
    pub async fn tip(self: &Rc<Self>, since: Instant) -> Result<CommitId, GitError> {
        let mut states = self.branch.subscribe();
        let earlier = states.borrow().clone();
        // A server that is down must not delay the other rollouts of each cluster.
        let patience = Duration::from_secs(match &earlier {
            None => 120,
            Some(BranchState { tip: Ok(_), .. }) => 20,
            Some(BranchState { tip: Err(_), .. }) => 2,
        });
        let refreshed = async {
            loop {
                if let Some(state) = states.borrow_and_update().as_ref().filter(|state| state.as_of >= since) {
                    return state.tip.clone();
                }
                self.fetch_in_background();
                states.changed().await.map_err(GitError::unavailable)?;
            }
        };
        timeout(patience, refreshed).await.unwrap_or_else(|_| {
            Err(earlier
                .and_then(|state| state.tip.err())
                .unwrap_or(GitError::unavailable("the fetch is still running")))
        })
    }

    /// The fetch outlives its caller, so that a large repository is cloned once, and to the end.
    fn fetch_in_background(self: &Rc<Self>) {
        if self.is_fetching.replace(true) {
            return;
        }
        let this = self.clone();
        tokio::task::spawn_local(async move {
            let _transfer = this.transfer.lock().await;
            this.fetch().await.ok();
            this.is_fetching.set(false);
        });
    }

    /// The caller holds [`Self::transfer`].
    pub(super) async fn fetch(&self) -> Result<CommitId, GitError> {
        let as_of = Instant::now();
        let tip = self.try_fetch().await;
        self.record_tip(as_of, tip.clone());
        tip
    }

    pub(super) fn record_tip(&self, as_of: Instant, tip: Result<CommitId, GitError>) {
        self.branch.send_replace(Some(BranchState { as_of, tip }));
    }

    /// The whole history is fetched, because a shallow clone gives wrong answers about ancestors.
    async fn try_fetch(&self) -> Result<CommitId, GitError> {
        let clone = self.bare_clone().await?;
        let branch = format!("+refs/heads/{}:{TIP_REF}", self.remote.branch);
        let proposals = format!("+refs/heads/{BRANCH_PREFIX}*:{PROPOSALS_REF}*");
        let deadline = if self.has_cloned.get() { FETCH_TIMEOUT } else { CLONE_TIMEOUT };
        let args = ["fetch", "--quiet", "--no-tags", "--prune", "--no-recurse-submodules"];
        let output = clone.call_remote(&self.remote, &args, &[&branch, &proposals], deadline).await?;
        if output.message.contains("couldn't find remote ref") {
            return Err(GitError::NoBranch(self.remote.branch.clone()));
        }
        if !output.is_success {
            return Err(GitError::Unavailable(output.message));
        }
        self.has_cloned.set(true);
        self.resolve(TIP_REF.to_owned()).await?.ok_or(GitError::NoBranch(self.remote.branch.clone()))
    }

    async fn resolve(&self, name: String) -> Result<Option<CommitId>, GitError> {
        let object = self.object(name).await?.filter(|object| object.kind == "commit");
        Ok(object.and_then(|object| CommitId::parse(&object.id)))
    }

    pub async fn has_commit(&self, commit: &CommitId) -> Result<bool, GitError> {
        Ok(self.resolve(commit.0.clone()).await?.is_some())
    }

    /// The latest commit on the branch of a pull request, as of the last fetch or push. `None` if the branch is gone.
    pub async fn head_of(&self, branch: &str) -> Result<Option<CommitId>, GitError> {
        self.resolve(format!("{PROPOSALS_REF}{}", branch.trim_start_matches(BRANCH_PREFIX))).await
    }

    pub async fn value_at(
        &self,
        commit: &CommitId,
        location: &ValueLocation,
    ) -> Result<Result<String, ValueError>, GitError> {
        let file = self.object(format!("{}:{}", commit.0, location.file)).await?;
        let Some(GitObject { id, content, .. }) = file.filter(|file| file.kind == "blob") else {
            return Ok(Err(ValueError::NoFile));
        };
        let key = format!("{id} {:?}", location.field);
        if let Some(known) = self.values.borrow().get(&key) {
            return Ok(known.clone());
        }
        let field = location.field.clone();
        let read = tokio::task::spawn_blocking(move || field.read(&content)).await.map_err(GitError::unavailable)?;
        let value = read.map_err(ValueError::from);
        remember(&self.values, key, value.clone());
        Ok(value)
    }

    async fn ask(&self, args: &[&str]) -> Result<(Option<i32>, String), GitError> {
        let key = args.join(" ");
        if let Some(known) = self.answers.borrow().get(&key) {
            return Ok(known.clone());
        }
        let output = self.bare_clone().await?.query(args).await?;
        let answer = (output.status.code(), String::from_utf8_lossy(&output.stdout).into_owned());
        remember(&self.answers, key, answer.clone());
        Ok(answer)
    }

    /// Whether `commit` is on the branch, and the value has not changed in any commit from there to `tip`.
    pub async fn is_unchanged_since(
        &self,
        commit: &CommitId,
        tip: &CommitId,
        location: &ValueLocation,
    ) -> Result<bool, GitError> {
        if commit == tip {
            return Ok(true);
        }
        if self.ask(&["merge-base", "--is-ancestor", &commit.0, &tip.0]).await?.0 != Some(0) {
            return Ok(false);
        }
        let (code, later) = self.ask(&["rev-list", "--first-parent", &format!("{}..{}", commit.0, tip.0)]).await?;
        let value = self.value_at(commit, location).await?;
        for later_commit in later.lines().filter_map(CommitId::parse) {
            if self.value_at(&later_commit, location).await? != value {
                return Ok(false);
            }
        }
        Ok(code == Some(0))
    }

    /// The ID of the tree that merging `head` into `tip` gives. `None` if they conflict.
    pub async fn merged_tree(&self, tip: &CommitId, head: &CommitId) -> Result<Option<String>, GitError> {
        match self.ask(&["merge-tree", "--write-tree", &tip.0, &head.0]).await? {
            (Some(0), tree) => Ok(Some(tree)),
            (Some(1), _) => Ok(None),
            _ => Err(GitError::unavailable("`git merge-tree` has failed; pull requests need Git 2.38 or later")),
        }
    }
}

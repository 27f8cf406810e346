//! One pull request as all its clusters see it. They share each read, and only one of them makes each change.

use std::{
    cell::RefCell,
    collections::HashMap,
    fmt,
    mem::{Discriminant, discriminant},
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::sync::Mutex;

use super::{Forge, ForgeError, MergeMethod, PullRequest, PullRequestState};
use crate::clients::git::CommitId;

/// For this long after a change, the next change is likely, so the pull request is read more often.
const ACTIVE_PERIOD: Duration = Duration::from_mins(1);
const ACTIVE_POLL_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(20);
/// A pull request that no attempt has read for this long is forgotten.
const RETENTION: Duration = Duration::from_hours(1);

/// Each pull request by its forge and branch, with the time of its last use.
type PullRequestsByBranch = HashMap<(Forge, String), (Rc<SharedPullRequest>, Instant)>;

thread_local! {
    static PULL_REQUESTS: RefCell<PullRequestsByBranch> = RefCell::default();
}

/// The pull request of one branch, which may not have been opened yet.
pub struct SharedPullRequest {
    forge: Forge,
    branch: String,
    /// Locked during each call to the forge.
    latest: Mutex<Option<PullRequestReading>>,
}

/// The result of reading a pull request.
#[derive(Clone, Debug)]
pub struct PullRequestReading {
    pub at: Instant,
    /// When a read last showed something new.
    pub changed_at: Instant,
    /// `None` if the branch has no pull request.
    pub pull: Option<PullRequest>,
    /// Why the forge has refused the last change.
    pub refusal: Option<String>,
    /// The changes that have been refused just before this read. Their next try waits for the next read.
    refused: Vec<Discriminant<PullRequestChange>>,
}

/// A change to a pull request. Each is harmless to repeat.
#[derive(Clone, Debug)]
pub enum PullRequestChange {
    Open { title: String, text: String },
    MakeDraft,
    MakeReady,
    Merge { head: CommitId, method: MergeMethod },
    Withdraw,
}

impl fmt::Debug for SharedPullRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.branch.fmt(f)
    }
}

impl PullRequestReading {
    pub fn has_just_refused(&self, change: &PullRequestChange) -> bool {
        self.refused.contains(&discriminant(change))
    }

    fn is_current(&self) -> bool {
        let is_final = self.pull.as_ref().is_some_and(|pull| matches!(pull.state, PullRequestState::Merged(_)));
        let is_active = self.changed_at.elapsed() < ACTIVE_PERIOD;
        is_final || self.at.elapsed() < if is_active { ACTIVE_POLL_INTERVAL } else { IDLE_POLL_INTERVAL }
    }
}

impl PullRequestChange {
    fn is_needed(&self, pull: Option<&PullRequest>) -> bool {
        let Some(pull) = pull else { return matches!(self, Self::Open { .. }) };
        pull.state == PullRequestState::Open
            && match self {
                Self::Open { .. } => false,
                Self::MakeDraft => !pull.is_draft,
                Self::MakeReady => pull.is_held(),
                Self::Merge { .. } => !pull.is_draft && !pull.is_held(),
                Self::Withdraw => true,
            }
    }
}

impl SharedPullRequest {
    pub fn of(forge: &Forge, branch: &str) -> Rc<Self> {
        PULL_REQUESTS.with_borrow_mut(|all| {
            all.retain(|_, (_, used_at)| used_at.elapsed() < RETENTION);
            let create = || Rc::new(Self { forge: forge.clone(), branch: branch.to_owned(), latest: Mutex::default() });
            let key = (forge.clone(), branch.to_owned());
            let shared = all.remove(&key).map_or_else(create, |(shared, _)| shared);
            all.insert(key, (shared.clone(), Instant::now()));
            shared
        })
    }

    /// Asks the forge only if the last read is too old. `number` is the pull request's, if the caller has stored it.
    pub async fn read(&self, number: Option<u64>) -> Result<PullRequestReading, ForgeError> {
        let mut latest = self.latest.lock().await;
        match latest.clone().filter(PullRequestReading::is_current) {
            Some(reading) => Ok(reading),
            None => self.refresh(&mut latest, number).await.cloned(),
        }
    }

    async fn refresh<'a>(
        &self,
        latest: &'a mut Option<PullRequestReading>,
        number: Option<u64>,
    ) -> Result<&'a mut PullRequestReading, ForgeError> {
        let known_number = latest.as_ref().and_then(|reading| reading.pull.as_ref()).map(|pull| pull.number);
        let pull = match known_number.or(number) {
            Some(number) => Some(self.forge.get(number).await?),
            None => self.forge.find(&self.branch).await?,
        };
        let at = Instant::now();
        let (changed_at, refusal) = match latest.take() {
            Some(earlier) if earlier.pull == pull => (earlier.changed_at, earlier.refusal),
            Some(_) | None => (at, None),
        };
        Ok(latest.insert(PullRequestReading { at, changed_at, pull, refusal, refused: Vec::new() }))
    }

    /// Makes the change, unless a fresh read shows that it is not needed. A refusal is part of the reading.
    pub async fn change(&self, change: &PullRequestChange) -> Result<PullRequestReading, ForgeError> {
        let asked_at = Instant::now();
        let mut latest = self.latest.lock().await;
        let is_fresh = |reading: &PullRequestReading| reading.at + ACTIVE_POLL_INTERVAL / 2 > asked_at;
        let before = match latest.clone().filter(is_fresh) {
            Some(reading) => reading,
            None => self.refresh(&mut latest, None).await?.clone(),
        };
        if !change.is_needed(before.pull.as_ref()) || before.has_just_refused(change) {
            return Ok(before);
        }
        // If this call is cancelled or its answer is lost, the reading must not pass for current.
        if let Some(reading) = latest.as_mut() {
            reading.at = asked_at.checked_sub(IDLE_POLL_INTERVAL).unwrap_or(reading.at);
        }
        let (number, refusal) = match self.send(change, before.pull.as_ref()).await {
            Ok(number) => (number, None),
            Err(refusal @ ForgeError::Refused { .. }) => (None, Some(refusal.to_string())),
            Err(error) => return Err(error),
        };
        let after = self.refresh(&mut latest, number).await?;
        after.refusal = refusal.filter(|_| change.is_needed(after.pull.as_ref()));
        if after.refusal.is_some() {
            after.refused = [before.refused, vec![discriminant(change)]].concat();
        }
        Ok(after.clone())
    }

    /// Returns the number of a pull request that this call has opened.
    async fn send(&self, change: &PullRequestChange, pull: Option<&PullRequest>) -> Result<Option<u64>, ForgeError> {
        match (change, pull) {
            (PullRequestChange::Open { title, text }, _) => {
                return Ok(Some(self.forge.open(&self.branch, title, text).await?.number));
            }
            (PullRequestChange::MakeDraft, Some(pull)) => self.forge.set_draft(pull, true).await?,
            (PullRequestChange::MakeReady, Some(pull)) => self.forge.set_draft(pull, false).await?,
            (PullRequestChange::Merge { head, method }, Some(pull)) => self.forge.merge(pull, head, *method).await?,
            (PullRequestChange::Withdraw, Some(pull)) => self.forge.withdraw(pull).await?,
            (_, None) => {}
        }
        Ok(None)
    }
}

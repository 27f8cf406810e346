//! The life of an attempt's pull request: it is opened, held as a draft, merged or closed, and its branch is deleted.

use super::{
    effects::{CleanupEffect, PullRequestEffect},
    observation::{BranchContent, GitObservation, Proposal},
};
use crate::{
    clients::{
        forge::{PullRequest, PullRequestChange, PullRequestReading, PullRequestState},
        git::Destination,
    },
    domain::{
        admission::ReviewStatus,
        types::wait::{Reason, Wait},
    },
    drivers::{Action, AttemptContext, Effect, ReviewEffect},
};

fn waiting(message: impl AsRef<str>) -> Wait {
    Wait::new(Reason::WaitingForReview, message)
}

fn wait_for(wait: Wait) -> Action {
    Action::Review { wait, effect: None }
}

/// A step toward the merge, which the gates have to allow.
fn release(wait: Wait, effect: impl Effect + 'static) -> Action {
    Action::Review { wait, effect: Some(ReviewEffect::Release(Box::new(effect))) }
}

/// A step that keeps the change from being merged.
fn restrict(wait: Wait, effect: impl Effect + 'static) -> Action {
    Action::Review { wait, effect: Some(ReviewEffect::Restrict(Box::new(effect))) }
}

impl Proposal {
    /// Asks for the change once for each read of the pull request.
    fn effect(&self, reading: &PullRequestReading, change: PullRequestChange) -> PullRequestEffect {
        let name = reading
            .pull
            .as_ref()
            .map_or(format!("the pull request of {}", self.stored.pushed.branch), |pull| pull.url.clone());
        let description = match change {
            PullRequestChange::Open { .. } => {
                format!("open a pull request from the branch {}", self.stored.pushed.branch)
            }
            PullRequestChange::MakeDraft => format!("make {name} a draft"),
            PullRequestChange::MakeReady => format!("mark {name} as ready for review"),
            PullRequestChange::Merge { .. } => format!("merge {name}"),
            PullRequestChange::Withdraw => format!("close {name}"),
        };
        PullRequestEffect {
            description,
            read_at: reading.at,
            is_too_soon: reading.has_just_refused(&change),
            shared: self.shared.clone(),
            stored: self.stored.clone(),
            change,
        }
    }
}

impl GitObservation {
    /// The proposal of the attempt's current direction.
    pub fn proposal_for(&self, context: &AttemptContext<'_>) -> Option<&Proposal> {
        self.proposal.as_ref().filter(|proposal| proposal.stored.is_rollback == context.is_rollback)
    }

    /// The value has reached the branch in some other way, and the pull request is still open.
    pub fn withdraw_needless_pull_request(&self, context: &AttemptContext<'_>) -> Option<Action> {
        let proposal = self.proposal_for(context)?;
        let reading = proposal.reading.as_ref()?.as_ref().ok().filter(|reading| reading.refusal.is_none())?;
        let pull = reading.pull.as_ref().filter(|pull| pull.state == PullRequestState::Open)?;
        // Most likely it has just been merged, which the effect finds out before it closes anything.
        let wait = waiting(format!("the branch has the change of {}", pull.url));
        Some(restrict(wait, proposal.effect(reading, PullRequestChange::Withdraw)))
    }

    /// The next step while the branch lacks the wanted value.
    pub fn review(&self, context: &AttemptContext<'_>) -> Action {
        let Some(review) = context.review else {
            return Action::AwaitPreparation(waiting("the run's waves are being read"));
        };
        let propose = |round| {
            let name = format!("{}/{}-{}", context.rollout, context.run, review.wave);
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"/_-".contains(c), "-");
            self.commit_effect(context, Destination::NewBranch { name, group: review.group.clone() }, round)
        };
        let Some(proposal) = self.proposal_for(context) else {
            // An attempt stores one branch, so the upgrade's branch goes before the rollback's is made.
            return match self.cleanup_effect() {
                Some(cleanup) => restrict(waiting("the upgrade's branch is being deleted"), cleanup),
                None => Action::prepare(propose(1)),
            };
        };
        let reading = match &proposal.reading {
            Some(Ok(reading)) => reading,
            Some(Err(error)) => {
                return wait_for(Wait::new(Reason::Unreachable, format!("cannot read the pull request: {error}")));
            }
            None => return wait_for(waiting("the pull request is being read")),
        };
        let unless_held = |action| review.hold.clone().map_or(action, wait_for);
        let replace = || {
            unless_held(release(waiting("a new pull request is being prepared"), propose(proposal.stored.round + 1)))
        };
        let open = |wait| {
            let text =
                self.settings.pull_request.as_ref().map(|settings| settings.description(&proposal.members, review));
            let change = PullRequestChange::Open { title: Self::subject(context), text: text.unwrap_or_default() };
            release(wait, proposal.effect(reading, change))
        };
        let Some(pull) = &reading.pull else {
            if proposal.branch == BranchContent::Gone || review.has_lost_member {
                return replace();
            }
            return unless_held(open(match &reading.refusal {
                Some(refusal) => {
                    Wait::new(Reason::Forbidden, format!("the forge does not open the pull request: {refusal}"))
                }
                None => waiting("the pull request is being opened"),
            }));
        };
        match &pull.state {
            PullRequestState::Merged(_) if proposal.is_merge_unfetched => {
                wait_for(waiting(format!("{} is merged, and the branch does not show that yet", pull.url)))
            }
            PullRequestState::Merged(_) => self.reverted(),
            PullRequestState::Declined => {
                let message =
                    format!("{} was closed without a merge; `fleetup retry` opens a new pull request", pull.url);
                Action::Declined(Wait::new(Reason::PullRequestClosed, message))
            }
            PullRequestState::Withdrawn => replace(),
            // Opening it again only stores its number.
            PullRequestState::Open if proposal.stored.number.is_none() && review.hold.is_none() => {
                open(waiting(&pull.url))
            }
            PullRequestState::Open => self.review_open(proposal, reading, pull, review),
        }
    }

    fn review_open(
        &self,
        proposal: &Proposal,
        reading: &PullRequestReading,
        pull: &PullRequest,
        review: &ReviewStatus,
    ) -> Action {
        let url = &pull.url;
        let effect = |change| proposal.effect(reading, change);
        let refusal =
            reading.refusal.as_ref().map(|refusal| format!("; the forge says: {refusal}")).unwrap_or_default();
        if review.has_lost_member || proposal.branch == BranchContent::Conflicting {
            return restrict(
                waiting(format!("{url} is out of date, and is being replaced{refusal}")),
                effect(PullRequestChange::Withdraw),
            );
        }
        if let Some(hold) = &review.hold {
            if pull.is_draft {
                return wait_for(Wait::new(hold.reason, format!("{url} is a draft: {}", hold.message)));
            }
            // A pull request that cannot become a draft must not stay open either.
            let change = if reading.has_just_refused(&PullRequestChange::MakeDraft) {
                PullRequestChange::Withdraw
            } else {
                PullRequestChange::MakeDraft
            };
            return restrict(
                waiting(format!("{url} has to become a draft: {}{refusal}", hold.message)),
                effect(change),
            );
        }
        if pull.is_held() {
            return release(
                waiting(format!("{url} is being marked as ready{refusal}")),
                effect(PullRequestChange::MakeReady),
            );
        }
        let Some(settings) = self.settings.pull_request.as_ref().filter(|settings| settings.merge && !pull.is_draft)
        else {
            return wait_for(waiting(format!("{url} waits for a person to merge it")));
        };
        match &proposal.branch {
            BranchContent::OwnChange(head) => {
                let change =
                    PullRequestChange::Merge { head: head.clone(), method: settings.method.unwrap_or_default() };
                release(waiting(format!("{url} waits until it may be merged{refusal}")), effect(change))
            }
            _ => wait_for(waiting(format!("someone has changed the branch of {url}, so a person has to merge it"))),
        }
    }

    /// Closes a pull request that is still open, and deletes its branch.
    pub fn cleanup_effect(&self) -> Option<CleanupEffect> {
        let Proposal { stored, shared, .. } = self.proposal.as_ref()?;
        Some(CleanupEffect {
            description: format!("clean up the branch {}", stored.pushed.branch),
            repository: self.repository.clone(),
            shared: shared.clone(),
            stored: stored.clone(),
        })
    }
}

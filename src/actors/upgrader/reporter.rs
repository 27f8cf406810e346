//! The Upgrader's side of its talk with the Cluster, which owns the attempt.

use std::sync::Arc;

use actix::{Addr, MailboxError};
use jiff::Timestamp;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::{
    actors::{
        ActorRef,
        admission::{Admission, Subscribe},
        cluster::{AttemptDecision, ClusterActor, RecordReport, RequestDecision},
    },
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{
            Upgrade,
            attempt::{Attempt, AttemptReport},
        },
    },
};

/// The attempt can no longer be reported on. A new Upgrader will ask for it again.
#[derive(Debug)]
pub struct AttemptStopped;

impl From<MailboxError> for AttemptStopped {
    fn from(_: MailboxError) -> Self {
        Self
    }
}

/// Keeps a copy of the upgrade, and applies the same reports to it as the Cluster does.
pub struct Reporter {
    cluster: Addr<ClusterActor>,
    pub upgrade: Upgrade,
    /// Stays as it last was once the attempt is withdrawn.
    pub attempt: Arc<Attempt>,
    /// A wait that only this copy has yet.
    unsent: Option<Wait>,
    admission: ActorRef<Admission>,
    subscription: Option<Subscription>,
}

/// An answer that holds until Admission says that it has changed.
struct Subscription {
    activity: Activity,
    decision: AttemptDecision,
    changed: oneshot::Receiver<()>,
}

impl Reporter {
    pub fn new(
        cluster: Addr<ClusterActor>,
        admission: ActorRef<Admission>,
        upgrade: Upgrade,
    ) -> Result<Self, AttemptStopped> {
        Ok(Self {
            cluster,
            attempt: Arc::new(upgrade.in_flight().ok_or(AttemptStopped)?.clone()),
            upgrade,
            unsent: None,
            admission,
            subscription: None,
        })
    }

    fn apply(&mut self, report: AttemptReport) {
        self.upgrade.report(report, Timestamp::now());
        if let Some(attempt) = self.upgrade.attempt() {
            if (attempt.stage, attempt.opening_write) != (self.attempt.stage, self.attempt.opening_write) {
                self.subscription = None;
            }
            self.attempt = Arc::new(attempt.clone());
        }
    }

    /// For news that no write depends on: it does not wait for the disk.
    pub fn note(&mut self, report: AttemptReport) {
        let is_known = match &report {
            AttemptReport::Progressed(progress) => self.attempt.progress == *progress,
            AttemptReport::DriverState(state) => self.upgrade.driver_state == *state,
            _ => false,
        };
        if is_known {
            return;
        }
        let before = self.upgrade.clone();
        self.apply(report.clone());
        let is_routine = |upgrade: &Upgrade| upgrade.state().cause().is_none() && upgrade.waits_for(Reason::InProgress);
        match report {
            _ if self.upgrade == before => {}
            // A pod goes through several states within milliseconds, and each would be a synced commit.
            AttemptReport::Waiting(wait) if is_routine(&before) && is_routine(&self.upgrade) => {
                self.unsent = Some(wait)
            }
            report => {
                self.unsent.take_if(|_| matches!(report, AttemptReport::Waiting(_)));
                self.cluster.do_send(RecordReport(self.attempt.id.clone(), report));
            }
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    pub fn flush(&mut self) {
        if let Some(wait) = self.unsent.take() {
            self.cluster.do_send(RecordReport(self.attempt.id.clone(), AttemptReport::Waiting(wait)));
        }
    }

    /// Returns once this report, and every one before it, is stored.
    pub async fn record(&mut self, report: AttemptReport) -> Result<(), AttemptStopped> {
        if !matches!(report, AttemptReport::WriteIntended(_) | AttemptReport::WriteLanded) {
            self.flush();
        }
        self.cluster
            .send(RecordReport(self.attempt.id.clone(), report.clone()))
            .await?
            .then_some(())
            .ok_or(AttemptStopped)?;
        self.apply(report);
        Ok(())
    }

    /// Only the answer to [`Activity::Watch`] may come from a subscription: each write is asked for anew.
    pub async fn request_decision(&mut self, activity: Activity) -> Result<AttemptDecision, AttemptStopped> {
        if activity != Activity::Watch {
            return Ok(self.cluster.send(RequestDecision(self.attempt.id.clone(), activity)).await??);
        }
        if let Some(known) = self.subscription.as_mut().filter(|known| known.activity == activity)
            && known.changed.try_recv() == Err(TryRecvError::Empty)
        {
            return Ok(known.decision.clone());
        }
        self.subscription = None;
        let answer = self.cluster.send(RequestDecision(self.attempt.id.clone(), activity)).await??;
        self.subscribe(activity, answer.clone());
        Ok(answer)
    }

    fn subscribe(&mut self, activity: Activity, answer: AttemptDecision) -> &mut Subscription {
        let (notify, changed) = oneshot::channel();
        let (upgrade, attempt) = (self.upgrade.id.clone(), self.attempt.id.clone());
        self.admission.tell(Subscribe { upgrade, attempt, activity, known: answer.clone(), notify });
        self.subscription.insert(Subscription { activity, decision: answer, changed })
    }

    /// Ends when Admission's answer changes: a hold is lifted, or one comes while nothing happens in the cluster.
    pub async fn decision_changed(&mut self, held: Option<(Activity, Wait)>) -> Result<(), AttemptStopped> {
        let (activity, known) = match held {
            Some((activity, wait)) => (activity, AttemptDecision::Hold(wait)),
            None => match self.subscription.as_ref().filter(|known| known.activity == Activity::Watch) {
                Some(known) => (Activity::Watch, known.decision.clone()),
                None => (Activity::Watch, self.request_decision(Activity::Watch).await?),
            },
        };
        if known == AttemptDecision::Ended {
            return Ok(());
        }
        loop {
            let subscription = match self.subscription.take() {
                Some(same) if same.activity == activity && same.decision == known => self.subscription.insert(same),
                Some(_) | None => self.subscribe(activity, known.clone()),
            };
            // An Admission that has died closes the channel, which also calls for a new answer.
            (&mut subscription.changed).await.ok();
            self.subscription = None;
            if self.request_decision(activity).await? != known {
                return Ok(());
            }
        }
    }
}

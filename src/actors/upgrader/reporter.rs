//! Sends an attempt's reports to the cluster's actor, which owns and stores the attempt, and asks it for decisions.

use std::sync::Arc;

use actix::{Addr, MailboxError};
use jiff::Timestamp;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::{
    actors::{
        ActorRef,
        admission::{Admission, QueryReview, Subscribe},
        cluster::{AttemptDecision, ClusterActor, FindInFlight, RecordReport, RequestDecision},
    },
    domain::{
        admission::{Activity, ReviewMember, ReviewStatus},
        types::wait::{Reason, Wait},
        upgrade::{
            Upgrade,
            attempt::{Attempt, AttemptReport},
        },
    },
};

/// The task has to stop, because its reports cannot be stored or this replica is no longer the leader. A new Upgrader
/// resumes the attempt from the store.
#[derive(Debug)]
pub struct AttemptStopped;

impl From<MailboxError> for AttemptStopped {
    fn from(_: MailboxError) -> Self {
        Self
    }
}

/// Keeps a copy of the upgrade, and applies the same reports to the copy as the cluster's actor does to the original.
pub struct Reporter {
    cluster: Addr<ClusterActor>,
    pub upgrade: Upgrade,
    /// The upgrade's attempt. It keeps its last value once the attempt is withdrawn.
    pub attempt: Arc<Attempt>,
    /// A wait that this copy has, and that has not been sent to the cluster's actor yet.
    unsent: Option<Wait>,
    admission: ActorRef<Admission>,
    subscription: Option<Subscription>,
}

/// A decision that stays valid until Admission signals that it has changed.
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
            // Admission's decision depends on how far the attempt has come.
            if attempt.stage != self.attempt.stage || attempt.start_write != self.attempt.start_write {
                self.subscription = None;
            }
            self.attempt = Arc::new(attempt.clone());
        }
    }

    pub fn is_closing(&self) -> bool {
        self.upgrade.in_flight().is_some_and(Attempt::is_closing)
    }

    /// Catches up with an attempt that the cluster's actor has ended, and that may still have hooks to run.
    pub async fn refresh(&mut self) -> Result<(), AttemptStopped> {
        if let Some(upgrade) = self.cluster.send(FindInFlight(self.attempt.id.clone())).await?
            && let Some(attempt) = upgrade.in_flight()
        {
            self.attempt = Arc::new(attempt.clone());
            self.upgrade = Upgrade::clone(&upgrade);
            self.unsent = None;
        }
        Ok(())
    }

    /// Sends a report that no write depends on, without waiting for it to be stored.
    pub fn report_later(&mut self, report: AttemptReport) {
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
        if self.upgrade == before {
            return;
        }
        let is_routine = |upgrade: &Upgrade| upgrade.state().cause().is_none() && upgrade.waits_for(Reason::InProgress);
        match report {
            // A pod goes through several states within milliseconds, and storing each would cost a synced commit.
            AttemptReport::Waiting(wait) if is_routine(&before) && is_routine(&self.upgrade) => {
                self.unsent = Some(wait);
            }
            report => {
                if matches!(report, AttemptReport::Waiting(_)) {
                    self.unsent = None;
                }
                self.cluster.do_send(RecordReport(self.attempt.id.clone(), report));
            }
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Sends the routine wait that [`Self::report_later`] has held back.
    pub fn flush(&mut self) {
        if let Some(wait) = self.unsent.take() {
            self.cluster.do_send(RecordReport(self.attempt.id.clone(), AttemptReport::Waiting(wait)));
        }
    }

    /// Sends a report, and returns once this report and every earlier report are stored.
    pub async fn report_and_commit(&mut self, report: AttemptReport) -> Result<(), AttemptStopped> {
        if !matches!(report, AttemptReport::WriteIntended(_) | AttemptReport::WriteApplied) {
            self.flush();
        }
        let is_stored = self.cluster.send(RecordReport(self.attempt.id.clone(), report.clone())).await?;
        if !is_stored {
            return Err(AttemptStopped);
        }
        self.apply(report);
        Ok(())
    }

    /// Asks whether an activity is allowed. Only [`Activity::Watch`] may be answered from a subscription: each write
    /// gets a new decision.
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
        let decision = self.cluster.send(RequestDecision(self.attempt.id.clone(), activity)).await??;
        self.subscribe(activity, decision.clone());
        Ok(decision)
    }

    pub async fn review_status(&self, members: Vec<ReviewMember>) -> Result<ReviewStatus, AttemptStopped> {
        Ok(self.admission.ask(QueryReview(Box::new(self.upgrade.clone()), members)).await?)
    }

    fn subscribe(&mut self, activity: Activity, decision: AttemptDecision) -> &mut Subscription {
        let (notify, changed) = oneshot::channel();
        let upgrade = self.upgrade.id.clone();
        let attempt = self.attempt.id.clone();
        self.admission.tell(Subscribe { upgrade, attempt, activity, known: decision.clone(), notify });
        self.subscription.insert(Subscription { activity, decision, changed })
    }

    /// Returns when Admission's decision changes: `hold` is lifted, or a new hold arrives while the cluster is quiet.
    pub async fn decision_changed(&mut self, hold: Option<(Activity, Wait)>) -> Result<(), AttemptStopped> {
        let (activity, known) = match hold {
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
            // If the Admission actor dies, the channel closes, which also calls for a new decision.
            (&mut subscription.changed).await.ok();
            self.subscription = None;
            if self.request_decision(activity).await? != known {
                return Ok(());
            }
        }
    }
}

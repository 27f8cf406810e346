//! The Upgrader's side of its talk with the Cluster, which owns the attempt.

use std::sync::Arc;

use actix::{Addr, MailboxError};
use jiff::Timestamp;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::{
    actors::{
        Link,
        admission::{Admission, Subscribe},
        cluster::{Clear, Cluster, Passage, Record},
    },
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{
            Upgrade,
            attempt::{Attempt, Report},
        },
    },
};

/// The attempt can no longer be reported on. A new Upgrader will ask for it again.
#[derive(Debug)]
pub struct Dismissed;

impl From<MailboxError> for Dismissed {
    fn from(_: MailboxError) -> Self {
        Self
    }
}

/// Keeps a copy of the upgrade, and applies the same reports to it as the Cluster does.
pub struct Reporter {
    cluster: Addr<Cluster>,
    pub upgrade: Upgrade,
    /// Stays as it last was once the attempt is withdrawn.
    pub attempt: Arc<Attempt>,
    /// A wait that only this copy has yet.
    unsent: Option<Wait>,
    admission: Link<Admission>,
    subscription: Option<Subscription>,
}

/// An answer that holds until Admission says that it has changed.
struct Subscription {
    activity: Activity,
    answer: Passage,
    changed: oneshot::Receiver<()>,
}

impl Reporter {
    pub fn new(cluster: Addr<Cluster>, admission: Link<Admission>, upgrade: Upgrade) -> Result<Self, Dismissed> {
        Ok(Self {
            cluster,
            attempt: Arc::new(upgrade.in_flight().ok_or(Dismissed)?.clone()),
            upgrade,
            unsent: None,
            admission,
            subscription: None,
        })
    }

    fn apply(&mut self, report: Report) {
        self.upgrade.report(report, Timestamp::now());
        if let Some(attempt) = self.upgrade.attempt() {
            if (attempt.stage, attempt.opening) != (self.attempt.stage, self.attempt.opening) {
                self.subscription = None;
            }
            self.attempt = Arc::new(attempt.clone());
        }
    }

    /// For news that no write depends on: it does not wait for the disk.
    pub fn note(&mut self, report: Report) {
        let is_known = match &report {
            Report::Progressed(progress) => self.attempt.progress == *progress,
            Report::State(state) => self.upgrade.target_state == *state,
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
            Report::Waiting(wait) if is_routine(&before) && is_routine(&self.upgrade) => self.unsent = Some(wait),
            report => {
                self.unsent.take_if(|_| matches!(report, Report::Waiting(_)));
                self.cluster.do_send(Record(self.attempt.id.clone(), report));
            }
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    pub fn flush(&mut self) {
        if let Some(wait) = self.unsent.take() {
            self.cluster.do_send(Record(self.attempt.id.clone(), Report::Waiting(wait)));
        }
    }

    /// Returns once this report, and every one before it, is stored.
    pub async fn record(&mut self, report: Report) -> Result<(), Dismissed> {
        if !matches!(report, Report::Intent(_) | Report::Landed) {
            self.flush();
        }
        self.cluster.send(Record(self.attempt.id.clone(), report.clone())).await?.then_some(()).ok_or(Dismissed)?;
        self.apply(report);
        Ok(())
    }

    /// Only the answer to [`Activity::Watch`] may come from a subscription: each write is asked for anew.
    pub async fn ask(&mut self, activity: Activity) -> Result<Passage, Dismissed> {
        if activity != Activity::Watch {
            return Ok(self.cluster.send(Clear(self.attempt.id.clone(), activity)).await??);
        }
        if let Some(known) = self.subscription.as_mut().filter(|known| known.activity == activity)
            && known.changed.try_recv() == Err(TryRecvError::Empty)
        {
            return Ok(known.answer.clone());
        }
        self.subscription = None;
        let answer = self.cluster.send(Clear(self.attempt.id.clone(), activity)).await??;
        self.subscribe(activity, answer.clone());
        Ok(answer)
    }

    fn subscribe(&mut self, activity: Activity, answer: Passage) -> &mut Subscription {
        let (notify, changed) = oneshot::channel();
        let (upgrade, attempt) = (self.upgrade.id.clone(), self.attempt.id.clone());
        self.admission.tell(Subscribe { upgrade, attempt, activity, known: answer.clone(), notify });
        self.subscription.insert(Subscription { activity, answer, changed })
    }

    /// Ends when Admission's answer changes: a hold is lifted, or one comes while nothing happens in the cluster.
    pub async fn answer_changed(&mut self, held: Option<(Activity, Wait)>) -> Result<(), Dismissed> {
        let (activity, known) = match held {
            Some((activity, wait)) => (activity, Passage::Held(wait)),
            None => match self.subscription.as_ref().filter(|known| known.activity == Activity::Watch) {
                Some(known) => (Activity::Watch, known.answer.clone()),
                None => (Activity::Watch, self.ask(Activity::Watch).await?),
            },
        };
        if known == Passage::Over {
            return Ok(());
        }
        loop {
            let subscription = match self.subscription.take() {
                Some(same) if same.activity == activity && same.answer == known => self.subscription.insert(same),
                Some(_) | None => self.subscribe(activity, known.clone()),
            };
            // An Admission that has died closes the channel, which also calls for a new answer.
            (&mut subscription.changed).await.ok();
            self.subscription = None;
            if self.ask(activity).await? != known {
                return Ok(());
            }
        }
    }
}

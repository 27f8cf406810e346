//! The Upgrader's side of its talk with the Cluster, which owns the attempt.

use std::{
    cell::RefCell,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Addr, MailboxError};
use jiff::Timestamp;

use crate::{
    actors::cluster::{Clear, Cluster, Passage, Record},
    domain::{
        attempt::{Attempt, Report},
        ledger::Activity,
        upgrade::Upgrade,
        wait::{Reason, Wait},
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
    /// The last answer to [`Activity::Watch`].
    watch: RefCell<Option<(Instant, Passage)>>,
}

impl Reporter {
    pub fn new(cluster: Addr<Cluster>, upgrade: Upgrade) -> Result<Self, Dismissed> {
        Ok(Self {
            cluster,
            attempt: Arc::new(upgrade.in_flight().ok_or(Dismissed)?.clone()),
            upgrade,
            unsent: None,
            watch: RefCell::default(),
        })
    }

    fn apply(&mut self, report: Report) {
        self.upgrade.apply(report, Timestamp::now());
        if let Some(attempt) = &self.upgrade.attempt {
            self.attempt = Arc::new(attempt.clone());
        }
    }

    /// For news that no write depends on: it does not wait for the disk.
    pub fn note(&mut self, report: Report) {
        let is_known = match &report {
            Report::Progressed(progress) => self.attempt.progress == *progress,
            Report::State(state) => self.upgrade.state == *state,
            _ => false,
        };
        if is_known {
            return;
        }
        let before = self.upgrade.clone();
        self.apply(report.clone());
        let is_routine = |upgrade: &Upgrade| matches!(&upgrade.waits[..], [only] if only.reason == Reason::InProgress);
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

    pub async fn ask(&self, activity: Activity) -> Result<Passage, Dismissed> {
        let passage = self.cluster.send(Clear(self.attempt.id.clone(), activity)).await??;
        self.watch.replace((activity == Activity::Watch).then(|| (Instant::now(), passage.clone())));
        Ok(passage)
    }

    /// The answer to [`Activity::Watch`], which the step may just have had.
    pub async fn standing(&self) -> Result<Passage, Dismissed> {
        match self.watch.take().filter(|(at, _)| at.elapsed() < Duration::from_millis(20)) {
            Some((_, passage)) => Ok(passage),
            None => self.ask(Activity::Watch).await,
        }
    }
}

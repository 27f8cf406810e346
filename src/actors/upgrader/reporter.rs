//! The Upgrader's side of its talk with the Cluster, which owns the attempt.

use std::sync::Arc;

use actix::{Addr, MailboxError};
use jiff::Timestamp;

use crate::{
    actors::cluster::{Clear, Cluster, Passage, Record},
    domain::{
        attempt::{Attempt, Report},
        ledger::Activity,
        upgrade::Upgrade,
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
}

impl Reporter {
    pub fn new(cluster: Addr<Cluster>, upgrade: Upgrade) -> Result<Self, Dismissed> {
        Ok(Self { cluster, attempt: Arc::new(upgrade.in_flight().ok_or(Dismissed)?.clone()), upgrade })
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
        if self.upgrade != before {
            self.cluster.do_send(Record(self.attempt.id.clone(), report));
        }
    }

    /// Returns once this report, and every one before it, is stored.
    pub async fn record(&mut self, report: Report) -> Result<(), Dismissed> {
        self.cluster.send(Record(self.attempt.id.clone(), report.clone())).await?.then_some(()).ok_or(Dismissed)?;
        self.apply(report);
        Ok(())
    }

    pub async fn ask(&self, activity: Activity) -> Result<Passage, Dismissed> {
        Ok(self.cluster.send(Clear(self.attempt.id.clone(), activity)).await??)
    }
}

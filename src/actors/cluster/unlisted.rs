//! Targets that fleetup still holds after their rollout, or their cluster, has left the fleet file.

use std::{sync::Arc, time::Duration};

use actix::{ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};
use jiff::Timestamp;
use serde::Deserialize;

use super::ClusterActor;
use crate::{
    actors::{
        admission::{Admit, AdmitResult},
        upgrader::RunAttempt,
    },
    clients::Clients,
    config::job::AttemptSpec,
    domain::{
        types::names::UpgradeId,
        upgrade::{Upgrade, UpgradeEvent},
    },
    drivers::ObserveContext,
    k8s::{connection::Connection, read::Reader},
    metrics::daemon::DaemonMetrics,
};

/// Drops the records of targets that have been gone for the whole of `retention`.
#[derive(Message)]
#[rtype("()")]
pub struct ForgetUpgrades(pub Vec<UpgradeId>);

/// What is still held, read through the settings that the attempt has kept. The outer `None` is for a failed read.
async fn read_held(upgrade: &Upgrade, own: Option<Connection>, metrics: &DaemonMetrics) -> Option<Option<String>> {
    let attempt = upgrade.holding_attempt()?;
    let job = AttemptSpec::deserialize(&*attempt.job).ok()?;
    let own = own.filter(|connection| *connection.endpoint() == job.endpoint);
    let client = own.unwrap_or_else(|| Connection::new(job.endpoint.clone(), metrics.clone())).client().await.ok()?;
    let found = client.identity(Duration::MAX).await.ok()?;
    if job.identity.as_ref().is_some_and(|identity| !identity.is_same(&found)) {
        return None;
    }
    let mut context = ObserveContext {
        clients: Clients { kubernetes: &mut Reader::new(client) },
        results: Some(&attempt.results),
        to: &attempt.to,
        final_version: &upgrade.to,
        timers: None,
        management: job.management.as_ref(),
    };
    let observation = job.driver.driver().observe(&mut context).await.ok()?;
    // A target that is gone, or that someone has set to a third version, is not held for this attempt.
    let survey = observation.status(&attempt.to, upgrade.last_change.as_ref()).ok();
    let survey = survey.filter(|it| it.uid == attempt.target_uid && [&attempt.from, &attempt.to].contains(&&it.set_to));
    Some(survey.and_then(|survey| survey.held).map(|held| held.message))
}

impl ClusterActor {
    /// Reads each such target again, and then starts a rollback that waits.
    pub(super) fn probe_unlisted(&mut self, ctx: &mut Context<Self>) {
        let upgrades: Vec<_> = self.reconciler.held_unlisted().cloned().collect();
        if upgrades.is_empty() || std::mem::replace(&mut self.is_probing_unlisted, true) {
            return;
        }
        let (connection, metrics) = (self.connection.clone(), self.services.metrics.clone());
        let reads = async move {
            let mut seen = Vec::new();
            for upgrade in upgrades {
                seen.extend(read_held(&upgrade, connection.clone(), &metrics).await.map(|held| (upgrade, held)));
            }
            seen
        };
        ctx.spawn(Box::pin(reads).into_actor(self).map(|seen: Vec<(Arc<Upgrade>, _)>, this, ctx| {
            this.is_probing_unlisted = false;
            let now = Timestamp::now();
            let mut changes = Vec::new();
            for (upgrade, held) in seen {
                changes.extend(this.reconciler.record_held(&upgrade, held, now));
            }
            changes.extend(this.record_listing(now));
            this.services.save_later(changes, ctx);
            this.start_unlisted_rollback(ctx);
            let has_rollback = this.reconciler.held_unlisted().any(|upgrade| upgrade.rollback().is_some());
            if has_rollback || this.orders.as_ref().is_some_and(|orders| orders.cluster.is_none()) {
                this.plan_probe(has_rollback, None, ctx);
            }
        }));
    }

    /// No other message is taken until Admission has answered, so the upgrade cannot change meanwhile.
    fn start_unlisted_rollback(&mut self, ctx: &mut Context<Self>) {
        let Some((upgrade, changes)) = self.reconciler.next_unlisted_rollback(Timestamp::now()) else { return };
        let verdict = self.admission.ask(Admit { upgrade: upgrade.clone(), changes });
        ctx.wait(verdict.into_actor(self).map(move |verdict, this, ctx| match verdict {
            Ok(AdmitResult::Admitted) => {
                this.reconciler.insert_stored(upgrade.clone());
                let connection = this.connection.clone();
                this.upgrader.actor_ref.tell(RunAttempt { upgrade, connection, lease: None, reader: None });
            }
            Ok(AdmitResult::Refused(waits)) => {
                let blocked = UpgradeEvent::Blocked { waits, defer: false };
                let changes = this.reconciler.transition(&upgrade.id, blocked, Timestamp::now());
                this.services.save_later(changes, ctx);
            }
            Ok(AdmitResult::Unknown) | Err(_) => ctx.stop(),
        }));
    }
}

impl Handler<ForgetUpgrades> for ClusterActor {
    type Result = ();

    fn handle(&mut self, ForgetUpgrades(ids): ForgetUpgrades, ctx: &mut Context<Self>) {
        let changes = self.reconciler.forget(ids);
        // The connection keeps a little for each target that it has read.
        if !changes.is_empty() {
            self.connection = None;
        }
        self.services.save_later(changes, ctx);
    }
}

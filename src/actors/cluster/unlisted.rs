//! Handles targets that fleetup still holds after their rollout, or their cluster, has left the fleet file.

use std::{sync::Arc, time::Duration};

use actix::{ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};
use jiff::Timestamp;

use super::ClusterActor;
use crate::{
    actors::{
        admission::{Admit, AdmitResult},
        upgrader::RunAttempt,
    },
    clients::Clients,
    config::attempt_spec::AttemptSpec,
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

/// Reads which change the target still holds, using the settings stored with the attempt.
///
/// Returns `None` if the read failed, and `Some(None)` if nothing is held.
async fn read_held(
    upgrade: &Upgrade,
    cluster_connection: Option<Connection>,
    metrics: &DaemonMetrics,
) -> Option<Option<String>> {
    let attempt = upgrade.holding_attempt()?;
    let spec: AttemptSpec = attempt.job.parse().ok()?;
    let mut connection = match cluster_connection {
        Some(connection) if *connection.endpoint() == spec.endpoint => connection,
        _ => Connection::new(spec.endpoint.clone(), metrics.clone()),
    };
    let client = connection.client().await.ok()?;

    let current_identity = client.identity(Duration::MAX).await.ok()?;
    if spec.identity.as_ref().is_some_and(|identity| !identity.is_same(&current_identity)) {
        return None;
    }
    let mut context = ObserveContext {
        clients: Clients { kubernetes: &mut Reader::new(client) },
        results: Some(&attempt.results),
        to: &attempt.to,
        final_version: &upgrade.to,
        is_waiting: false,
        attempt: None,
        is_rollback: false,
        timers: None,
        is_program_running: false,
        management: spec.management.as_ref(),
    };
    let observation = spec.driver.driver().observe(&mut context).await.ok()?;
    // A target that is gone, or that someone has set to a third version, is not held for this attempt.
    let Ok(status) = observation.status(&attempt.to, upgrade.last_change.as_ref()) else { return Some(None) };
    if status.uid != attempt.target_uid || (status.set_to != attempt.from && status.set_to != attempt.to) {
        return Some(None);
    }
    Some(status.held.map(|held| held.message))
}

impl ClusterActor {
    /// Reads each held, unlisted target again, and then starts a pending rollback if there is one.
    pub(super) fn probe_unlisted(&mut self, ctx: &mut Context<Self>) {
        let upgrades: Vec<_> = self.reconciler.held_unlisted().cloned().collect();
        if upgrades.is_empty() || self.is_probing_unlisted {
            return;
        }
        self.is_probing_unlisted = true;
        let connection = self.connection.clone();
        let metrics = self.services.metrics.clone();
        let reads = async move {
            let mut results = Vec::new();
            for upgrade in upgrades {
                if let Some(held) = read_held(&upgrade, connection.clone(), &metrics).await {
                    results.push((upgrade, held));
                }
            }
            results
        };
        ctx.spawn(Box::pin(reads).into_actor(self).map(|results: Vec<(Arc<Upgrade>, _)>, this, ctx| {
            this.is_probing_unlisted = false;
            let now = Timestamp::now();
            let mut changes = Vec::new();
            for (upgrade, held) in results {
                changes.extend(this.reconciler.record_held(&upgrade, held, now));
            }
            changes.extend(this.update_listing(now));
            this.services.save_later(changes, ctx);
            this.start_unlisted_rollback(ctx);
            let has_rollback = this.reconciler.held_unlisted().any(|upgrade| upgrade.rollback().is_some());
            if has_rollback || this.assignment.as_ref().is_some_and(|assignment| assignment.cluster.is_none()) {
                this.schedule_probe(has_rollback, None, ctx);
            }
        }));
    }

    /// The actor takes no other message until Admission has replied, so the upgrade cannot change meanwhile.
    fn start_unlisted_rollback(&mut self, ctx: &mut Context<Self>) {
        let Some((upgrade, changes)) = self.reconciler.next_unlisted_rollback(Timestamp::now()) else { return };
        let result = self.admission.ask(Admit { upgrade: upgrade.clone(), changes });
        ctx.wait(result.into_actor(self).map(move |result, this, ctx| match result {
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
        // Dropping the connection frees what it has cached for the forgotten targets.
        if !changes.is_empty() {
            self.connection = None;
        }
        self.services.save_later(changes, ctx);
    }
}

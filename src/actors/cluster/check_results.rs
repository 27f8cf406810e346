//! Probes the cluster again when a check result arrives that an upgrade waits for, or that differs from the last
//! result.

use std::collections::{BTreeSet, HashMap};

use actix::{ActorFutureExt, AsyncContext, Context, SpawnHandle, WrapFuture};

use super::ClusterActor;
use crate::{
    checks::runner::ResultSignal,
    domain::{
        reconcile::preflight_result::PreflightResult,
        types::{names::UpgradeId, wait::Reason},
    },
    preflight::ProbeContext,
    util::limiter::Priority,
};

/// A wait for new check results, from the end of one probe to the start of the next.
pub struct CheckResultWatch {
    future: SpawnHandle,
    /// The upgrades that wait for a check result.
    awaiting: BTreeSet<UpgradeId>,
    has_fired: bool,
}

impl ClusterActor {
    pub(super) fn watch_check_results(
        &mut self,
        signal: Option<ResultSignal>,
        preflights: &HashMap<UpgradeId, PreflightResult>,
        ctx: &mut Context<Self>,
    ) {
        let Some(signal) = signal else { return };
        let awaiting: BTreeSet<_> = preflights
            .iter()
            .filter(|(id, preflight)| self.awaits_check(id, preflight))
            .map(|(id, _)| id.clone())
            .collect();
        let is_awaited = !awaiting.is_empty();
        let result = async move { if is_awaited { signal.any_result().await } else { signal.changed_result().await } };
        let future = ctx.spawn(result.into_actor(self).map(move |(), this, _| {
            if let Some(watch) = &mut this.check_result_watch {
                watch.has_fired = true;
                if let Some(plan) = &mut this.probe_plan {
                    match watch.awaiting.first() {
                        Some(id) => plan.request(id.clone()),
                        None => plan.request_complete_after_rest(),
                    }
                }
                this.queue_probe(if is_awaited { Priority::Urgent } else { Priority::Normal });
            }
        }));
        self.check_result_watch = Some(Box::new(CheckResultWatch { future, awaiting, has_fired: false }));
    }

    /// Whether the upgrade waits for a check result now. An upgrade that is blocked for another reason does not wait
    /// yet.
    fn awaits_check(&self, id: &UpgradeId, preflight: &PreflightResult) -> bool {
        let Some(upgrade) = self.reconciler.get(id) else { return false };
        if preflight.awaited_check.is_none() {
            return false;
        }
        let is_on_version =
            upgrade.on_version().is_some() || preflight.status.as_ref().is_some_and(|status| status.is_on_version());
        is_on_version || upgrade.rollback().is_some() || upgrade.waits_for(Reason::CheckRunning)
    }

    /// Ends the wait for check results, and returns the context for the probe that starts now.
    pub(super) fn take_probe_context(&mut self, ctx: &mut Context<Self>) -> ProbeContext {
        let mut context = ProbeContext { probe_interval: self.services.probe_interval, ..ProbeContext::default() };
        if let Some(watch) = self.check_result_watch.take() {
            ctx.cancel_future(watch.future);
            context.is_for_result = watch.has_fired;
            context.awaiting = watch.awaiting;
        }
        context
    }
}

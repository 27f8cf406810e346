//! Probes the cluster again when a check's result arrives that an upgrade waits for, or that differs from the last.

use std::collections::HashMap;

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

/// It lasts from the end of one probe to the start of the next.
pub struct ResultWatch {
    future: SpawnHandle,
    awaiting: Vec<UpgradeId>,
    has_fired: bool,
}

impl ClusterActor {
    pub(super) fn watch_results(
        &mut self,
        signal: Option<ResultSignal>,
        findings: &HashMap<UpgradeId, PreflightResult>,
        ctx: &mut Context<Self>,
    ) {
        let Some(signal) = signal else { return };
        let awaiting: Vec<_> =
            findings.iter().filter(|(id, it)| self.awaits_check(id, it)).map(|(id, _)| id.clone()).collect();
        let is_awaited = !awaiting.is_empty();
        let result = async move { if is_awaited { signal.any_result().await } else { signal.changed_result().await } };
        let future = ctx.spawn(result.into_actor(self).map(move |(), this, _| {
            if let Some(watch) = &mut this.result_watch {
                watch.has_fired = true;
                this.request_probe(if is_awaited { Priority::Urgent } else { Priority::Normal });
            }
        }));
        self.result_watch = Some(Box::new(ResultWatch { future, awaiting, has_fired: false }));
    }

    /// An upgrade that something else holds does not wait for its check yet.
    fn awaits_check(&self, id: &UpgradeId, finding: &PreflightResult) -> bool {
        let (Some(upgrade), Some(_)) = (self.reconciler.get(id), &finding.awaited_check) else { return false };
        let is_on_version = upgrade.arrived().is_some() || finding.status.as_ref().is_some_and(|it| it.has_arrived());
        is_on_version || upgrade.rollback().is_some() || upgrade.waits_for(Reason::CheckRunning)
    }

    /// Ends the watch, for a probe that starts now.
    pub(super) fn take_occasion(&mut self, ctx: &mut Context<Self>) -> ProbeContext {
        let mut occasion = ProbeContext { probe_interval: self.services.probe_interval, ..ProbeContext::default() };
        if let Some(watch) = self.result_watch.take() {
            ctx.cancel_future(watch.future);
            occasion.is_for_result = watch.has_fired;
            occasion.awaiting = watch.awaiting;
        }
        occasion
    }
}

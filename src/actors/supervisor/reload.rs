//! Putting the fleet file in force again: when its watch says so, and on SIGHUP.

use std::sync::Arc;

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};

use super::Supervisor;
use crate::config::{self, stamp::FleetStamp};

#[derive(Message)]
#[rtype("()")]
pub struct Reload;

impl Supervisor {
    pub(super) fn poll_files(&mut self, ctx: &mut Context<Self>) {
        if let Some(stamp) = self.watch.due() {
            self.reload(stamp, ctx);
        }
    }

    pub(super) fn is_reloading(&self) -> bool {
        !self.in_force || self.watch.is_unread()
    }

    fn reload(&mut self, stamp: FleetStamp, ctx: &mut Context<Self>) {
        if std::mem::replace(&mut self.is_reading, true) {
            return;
        }
        let services = self.services.clone();
        let load =
            async move { config::load_all(&services.fleet_path, &services.exec_plugins, &services.metrics).await };
        ctx.spawn(load.into_actor(self).map(move |loaded, this, _| {
            this.is_reading = false;
            let loaded = this.watch.take(stamp, loaded, &this.services.metrics);
            this.publish();
            let Some(fleet) = loaded.filter(|fleet| *fleet != *this.mandate.borrow().fleet) else { return };
            fleet.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            tracing::info!(clusters = fleet.clusters.len(), rollouts = fleet.rollouts.len(), "the fleet has changed");
            this.mandate.borrow_mut().fleet = Arc::new(fleet);
            this.hand_down();
        }));
    }
}

impl Handler<Reload> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Reload, ctx: &mut Context<Self>) {
        self.reload(FleetStamp::of(&self.services.fleet_path), ctx);
    }
}

//! Reading the fleet file again: after a change, on SIGHUP, and for its discoveries.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};

use super::Supervisor;
use crate::config::{self, fleet::Fleet, stamp::FleetStamp};

pub const POLL_EVERY: Duration = Duration::from_millis(250);

/// A half-written file is often valid, so a change counts only once it has been still for this long.
const STILLNESS: Duration = Duration::from_secs(2);

#[derive(Message)]
#[rtype("()")]
pub struct Reload;

pub struct Watch {
    /// The files as last seen, and since when they have been so.
    seen: (FleetStamp, Instant),
    /// The files as last read, well or not, and when.
    read: (FleetStamp, Instant),
    reading: bool,
    /// Why the file on disk is not the one in force.
    pub error: Option<String>,
}

impl Watch {
    pub fn new(stamp: FleetStamp) -> Self {
        Self { seen: (stamp.clone(), Instant::now()), read: (stamp, Instant::now()), reading: false, error: None }
    }
}

impl Supervisor {
    pub(super) fn poll_files(&mut self, ctx: &mut Context<Self>) {
        let (stamp, watch) = (FleetStamp::of(&self.services.fleet_path), &mut self.watch);
        if stamp != watch.seen.0 {
            watch.seen = (stamp, Instant::now());
        }
        let due = if watch.seen.0 == watch.read.0 {
            // A kubeconfig may have been mended, or have gained a context.
            let may_differ = watch.error.is_some() || self.mandate.borrow().fleet.discovers;
            may_differ && watch.read.1.elapsed() >= self.services.probe_interval
        } else {
            watch.seen.1.elapsed() >= STILLNESS
        };
        if due {
            self.reload(ctx);
        }
    }

    pub(super) fn is_reloading(&self) -> bool {
        !self.in_force || FleetStamp::of(&self.services.fleet_path) != self.watch.read.0
    }

    fn reload(&mut self, ctx: &mut Context<Self>) {
        if std::mem::replace(&mut self.watch.reading, true) {
            return;
        }
        let (services, stamp) = (self.services.clone(), self.watch.seen.0.clone());
        let load =
            async move { config::load_all(&services.fleet_path, &services.exec_plugins, &services.metrics).await };
        ctx.spawn(load.into_actor(self).map(move |loaded, this, _| {
            this.watch.reading = false;
            // Otherwise it changed under the reader, and has to come to rest again.
            if FleetStamp::of(&this.services.fleet_path) == stamp {
                this.watch.read = (stamp, Instant::now());
                this.take(loaded.map_err(|error| error.to_string()));
            }
        }));
    }

    fn take(&mut self, loaded: Result<Fleet, String>) {
        self.services.metrics.reloaded(loaded.is_ok());
        let earlier = std::mem::replace(&mut self.watch.error, loaded.as_ref().err().cloned());
        match loaded {
            Err(error) if earlier.as_ref() != Some(&error) => {
                tracing::error!(%error, "the fleet file cannot be loaded; the last good one stays in force");
            }
            Ok(fleet) if fleet != *self.mandate.borrow().fleet => {
                fleet.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                tracing::info!(
                    clusters = fleet.clusters.len(),
                    rollouts = fleet.rollouts.len(),
                    "the fleet has changed"
                );
                self.mandate.borrow_mut().fleet = Arc::new(fleet);
                self.hand_down();
            }
            Ok(_) | Err(_) => {}
        }
    }
}

impl Handler<Reload> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Reload, ctx: &mut Context<Self>) {
        self.watch.seen = (FleetStamp::of(&self.services.fleet_path), Instant::now());
        self.reload(ctx);
    }
}

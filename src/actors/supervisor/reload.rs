//! Putting the fleet file in force again: when its watch says so, when a hub has news, and on SIGHUP.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};
use futures::FutureExt;

use super::Supervisor;
use crate::config::{
    fleet::Fleet,
    known::{HubResult, LoadContext},
    path::FleetStamp,
};

/// A hub that is down holds its clusters, so it is asked again sooner.
const RETRY_HUB_AFTER: Duration = Duration::from_secs(10);

#[derive(Message)]
#[rtype("()")]
pub struct Reload;

/// The hubs of the fleet in force, by their keys.
#[derive(Default)]
pub(super) struct Hubs {
    answers: HashMap<String, HubResult>,
    /// When each is to be asked next. `None` while it is being asked.
    due: HashMap<String, Option<Instant>>,
}

impl Supervisor {
    pub(super) fn poll_files(&mut self, ctx: &mut Context<Self>) {
        self.ask_hubs(ctx);
        if !self.is_reading
            && let Some(stamp) = self.watch.reload_due()
        {
            self.reload(stamp, ctx);
        }
    }

    pub(super) fn is_reloading(&self) -> bool {
        !self.in_force || self.watch.has_unread_changes()
    }

    /// Whether the fleet in force lacks the first answer of a hub, or its latest.
    pub(super) fn is_discovering(&self) -> bool {
        let fleet = &self.mandate.borrow().fleet;
        let is_awaited = fleet.hub_queries.iter().any(|query| !self.hubs.answers.contains_key(&query.key()));
        is_awaited || (!fleet.hub_queries.is_empty() && (self.is_reading || self.watch.is_outdated))
    }

    fn ask_hubs(&mut self, ctx: &mut Context<Self>) {
        let queries = self.mandate.borrow().fleet.hub_queries.clone();
        let is_listed = |key: &String| queries.iter().any(|query| query.key() == *key);
        self.hubs.answers.retain(|key, _| is_listed(key));
        self.hubs.due.retain(|key, due| due.is_none() || is_listed(key));
        for query in queries {
            let key = query.key();
            let due = self.hubs.due.entry(key.clone()).or_insert(Some(Instant::now()));
            if due.take_if(|due| *due <= Instant::now()).is_none() {
                continue;
            }
            let metrics = self.services.metrics.clone();
            let answer = async move { query.list_clusters(&metrics).await };
            ctx.spawn(answer.into_actor(self).map(move |answer, this, ctx| {
                let interval = this.services.probe_interval;
                let pause = if answer.is_ok() { interval } else { interval.min(RETRY_HUB_AFTER) };
                this.hubs.due.insert(key.clone(), Some(Instant::now() + pause));
                this.watch.is_outdated |= this.hubs.answers.get(&key) != Some(&answer);
                this.hubs.answers.insert(key, answer);
                this.poll_files(ctx);
            }));
        }
    }

    fn reload(&mut self, stamp: FleetStamp, ctx: &mut Context<Self>) {
        self.is_reading = true;
        let known = LoadContext {
            hub_results: self.hubs.answers.clone(),
            ..LoadContext::from_fleet(&self.mandate.borrow().fleet)
        };
        let load = self.services.loader.clone().load(known);
        ctx.spawn(load.into_actor(self).map(move |loaded, this, _| {
            this.is_reading = false;
            let loaded = this.watch.finish_reload(stamp, loaded, &this.services.metrics);
            let earlier = this.mandate.borrow().fleet.clone();
            if let Some(fleet) = loaded.filter(|fleet| *fleet != *earlier) {
                for warning in fleet.warnings.iter().filter(|warning| !earlier.warnings.contains(warning)) {
                    tracing::warn!("{warning}");
                }
                tracing::info!(
                    clusters = fleet.clusters.len(),
                    rollouts = fleet.rollouts.len(),
                    "the fleet has changed"
                );
                this.mandate.borrow_mut().fleet = Arc::new(fleet);
                this.hand_down();
            }
            this.publish();
        }));
    }

    /// Stores what discovery has found, if that is news.
    pub(super) fn store_listings(&mut self, fleet: &Fleet, ctx: &mut Context<Self>) {
        if self.stored_listings.replace(fleet.discovery_cache.clone()).as_ref() == Some(&fleet.discovery_cache)
            || !fleet.has_discovery
        {
            return;
        }
        let (journal, listings) = (self.services.writer.clone(), fleet.discovery_cache.clone());
        // If it fails, so does the journal, and with that the term.
        let write = async move {
            drop(journal.with_store(|store| async move { store.write_discovery_cache(&*listings).await }.boxed()).await)
        };
        ctx.wait(write.into_actor(self));
    }
}

impl Handler<Reload> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Reload, ctx: &mut Context<Self>) {
        for due in self.hubs.due.values_mut().flatten() {
            *due = Instant::now();
        }
        if !self.is_reading {
            self.reload(self.services.loader.path.stamp(), ctx);
        }
    }
}

//! Reloads the fleet file: when the file changes, when a hub lists different clusters, when `follow` has chosen a
//! version, and on SIGHUP.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};
use futures::FutureExt;

use super::Supervisor;
use crate::{
    config::{fleet::Fleet, fleet_files::FleetStamp, load_context::LoadContext},
    discovery::hub::HubResult,
    domain::follow::Choices,
};

/// The clusters of an unreachable hub cannot start upgrades, so that hub is queried again sooner.
const HUB_RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Reloads the fleet file and queries all hubs now.
#[derive(Message)]
#[rtype("()")]
pub struct Reload;

/// Admission needs the fleet to be built with these choices.
#[derive(Message)]
#[rtype("()")]
pub struct VersionsChosen(pub Choices);

/// The state of polling the fleet's discovery hubs, by query key.
#[derive(Default)]
pub(super) struct HubPolling {
    results: HashMap<String, HubResult>,
    /// When each hub is queried next. `None` while a query is running.
    next_query_at: HashMap<String, Option<Instant>>,
}

impl Supervisor {
    pub(super) fn poll_files(&mut self, ctx: &mut Context<Self>) {
        self.query_due_hubs(ctx);
        if !self.is_loading
            && let Some(stamp) = self.watcher.reload_due()
        {
            self.reload(stamp, ctx);
        }
    }

    pub(super) fn is_reloading(&self) -> bool {
        !self.is_in_force || self.watcher.has_unread_changes()
    }

    /// Whether a hub has not answered yet, or its latest answer is not yet part of the fleet in force.
    pub(super) fn is_discovering(&self) -> bool {
        let fleet = &self.desired_state.borrow().fleet;
        let lacks_first_result = fleet.hub_queries.iter().any(|query| !self.hubs.results.contains_key(&query.key()));
        lacks_first_result || (!fleet.hub_queries.is_empty() && (self.is_loading || self.watcher.is_outdated))
    }

    fn query_due_hubs(&mut self, ctx: &mut Context<Self>) {
        let queries = self.desired_state.borrow().fleet.hub_queries.clone();
        let is_listed = |key: &String| queries.iter().any(|query| query.key() == *key);
        self.hubs.results.retain(|key, _| is_listed(key));
        self.hubs.next_query_at.retain(|key, due| due.is_none() || is_listed(key));
        for query in queries {
            let key = query.key();
            let due = self.hubs.next_query_at.entry(key.clone()).or_insert(Some(Instant::now()));
            if due.take_if(|due| *due <= Instant::now()).is_none() {
                continue;
            }
            let metrics = self.services.metrics.clone();
            let result = async move { query.list_clusters(&metrics).await };
            ctx.spawn(result.into_actor(self).map(move |result, this, ctx| {
                let interval = this.services.probe_interval;
                let delay = if result.is_ok() { interval } else { interval.min(HUB_RETRY_INTERVAL) };
                this.hubs.next_query_at.insert(key.clone(), Some(Instant::now() + delay));
                this.watcher.is_outdated |= this.hubs.results.get(&key) != Some(&result);
                this.hubs.results.insert(key, result);
                this.poll_files(ctx);
            }));
        }
    }

    fn reload(&mut self, stamp: FleetStamp, ctx: &mut Context<Self>) {
        self.is_loading = true;
        let mut context = LoadContext::from_fleet(&self.desired_state.borrow().fleet);
        context.hub_results.clone_from(&self.hubs.results);
        if let Some(choices) = &self.new_choices {
            context.choices.clone_from(choices);
        }
        let choices = context.choices.clone();
        let load = self.services.loader.clone().load(context);
        ctx.spawn(load.into_actor(self).map(move |loaded, this, _| {
            this.is_loading = false;
            let loaded = this.watcher.finish_reload(stamp, loaded, &this.services.metrics);
            let previous = this.desired_state.borrow().fleet.clone();
            // Admission waits for an answer to its choices, even if they give the same fleet.
            let is_awaited = loaded.is_some() && this.new_choices.take_if(|new| *new == choices).is_some();
            if let Some(fleet) = loaded.filter(|fleet| is_awaited || *fleet != *previous) {
                for warning in fleet.warnings.iter().filter(|warning| !previous.warnings.contains(warning)) {
                    tracing::warn!("{warning}");
                }
                tracing::info!(
                    clusters = fleet.clusters.len(),
                    rollouts = fleet.rollouts.len(),
                    "the fleet has changed"
                );
                this.desired_state.borrow_mut().fleet = Arc::new(fleet);
                this.send_desired_state();
            }
            this.publish_status();
        }));
    }

    /// Stores the clusters that discovery has found, if they have changed.
    pub(super) fn store_discovery_cache(&mut self, fleet: &Fleet, ctx: &mut Context<Self>) {
        let previous = self.stored_discovery_cache.replace(fleet.discovery_cache.clone());
        if previous.as_ref() == Some(&fleet.discovery_cache) || !fleet.has_discovery {
            return;
        }
        let writer = self.services.writer.clone();
        let cache = fleet.discovery_cache.clone();
        // The error needs no handling here: a failed write ends the store writer, and with it the leader term.
        let write = async move {
            writer.with_store(|store| async move { store.write_discovery_cache(&*cache).await }.boxed()).await.ok();
        };
        ctx.wait(write.into_actor(self));
    }
}

impl Handler<VersionsChosen> for Supervisor {
    type Result = ();

    fn handle(&mut self, VersionsChosen(choices): VersionsChosen, ctx: &mut Context<Self>) {
        self.new_choices = Some(choices);
        self.watcher.is_outdated = true;
        self.poll_files(ctx);
    }
}

impl Handler<Reload> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Reload, ctx: &mut Context<Self>) {
        for due in self.hubs.next_query_at.values_mut().flatten() {
            *due = Instant::now();
        }
        if !self.is_loading {
            self.reload(self.services.loader.path.stamp(), ctx);
        }
    }
}

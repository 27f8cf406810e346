//! Leader election: a replica stands by, becomes the leader, and stands by again when it loses the leader's lease.
//!
//! The leader's lease is a row in the shared store (`store/election.rs`). The store writer renews the lease with every
//! commit, and on a timer while idle. With a state folder there is no lease: the folder's lock decides.
//!
//! # After a failed renewal of the leader's lease
//!
//! 1. The store writer ends, and `StoreWriter::is_leader` turns false, so nothing more is written to any cluster.
//!    The same happens if a renewal hangs until the lease is about to expire.
//! 2. [`Election::lead`] returns the error, which drops the Supervisor and all other actors.
//! 3. [`Election::step_down`] logs the error and publishes the new role.
//! 4. [`Election::wait_for_leadership`] reopens the store with backoff, and competes for the lease again.
//! 5. The next leader rebuilds the actors from the store, and resumes the attempts that were in flight.
//!
//! A full disk and a lost database take the same path.
//!
//! The Kubernetes Lease that an attempt holds on its target is a different lease: see `actors/upgrader/lease.rs`.

use std::{cell::RefCell, convert::Infallible, rc::Rc, sync::Arc, time::Duration};

use actix::Recipient;
use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};

use super::{inventory::keep_inventory, leader_tasks, store_thread::StoreThread};
use crate::{
    actors::{
        DesiredState, Services,
        leader_state::{InventoryProgress, LeaderState, LeaderTerm, ReplicaRole},
        supervisor::{IsReady, StatusReader, Supervisor},
    },
    config::{self, load_context::LoadContext, settings::Settings, watch::FleetWatcher},
    domain::events::change::Change,
    metrics::daemon::DaemonMetrics,
    store::{
        Store, StoreError,
        election::CandidateKind,
        writer::{Committed, StoreWriter},
    },
    util::backoff::Backoff,
};

/// How often a standby tries to acquire the leader's lease.
const ACQUIRE_INTERVAL: Duration = Duration::from_millis(250);
const REOPEN_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(3));

/// One replica's part in leader election.
pub struct Election {
    settings: Rc<Settings>,
    metrics: DaemonMetrics,
    leader_state: watch::Sender<LeaderState>,
    subscriber: Option<Recipient<Committed>>,
    store_thread: StoreThread,
    /// Kept across terms, so that a new term starts from the last valid fleet file even if the file on disk is broken.
    desired_state: Rc<RefCell<DesiredState>>,
}

impl Election {
    pub fn new(
        settings: Rc<Settings>,
        metrics: DaemonMetrics,
        leader_state: watch::Sender<LeaderState>,
        subscriber: Option<Recipient<Committed>>,
        store_thread: StoreThread,
    ) -> Self {
        let desired_state =
            Rc::new(RefCell::new(DesiredState { fleet: leader_state.borrow().fleet.clone(), stopping: false }));
        metrics.reloaded(true);
        Self { settings, metrics, leader_state, subscriber, store_thread, desired_state }
    }

    /// Alternates between standby and leader. Returns only if the store must not be used at all.
    pub async fn run(self, first_store: Store) {
        let mut first_store = Some(first_store);
        let mut backoff = REOPEN_BACKOFF;
        loop {
            let elected = tokio::select! {
                elected = self.wait_for_leadership(first_store.take(), &mut backoff) => elected,
                never = self.keep_fleet_current() => match never {},
            };
            let error = match elected {
                Ok(store) => {
                    let Err(error) = self.lead(store).await;
                    error
                }
                Err(error) => error,
            };
            let is_retryable = error.is_retryable();
            self.step_down(error);
            if !is_retryable {
                return;
            }
        }
    }

    fn set_role(&self, role: ReplicaRole) {
        self.leader_state.send_replace(LeaderState { role, fleet: self.desired_state.borrow().fleet.clone() });
    }

    /// Publishes that this replica is not the leader because of `error`. A repeated error is logged only once.
    fn step_down(&self, error: StoreError) {
        let is_repeated = match &self.leader_state.borrow().role {
            ReplicaRole::StoreUnavailable(previous) => previous.to_string() == error.to_string(),
            _ => false,
        };
        if !is_repeated {
            tracing::error!(%error, "nothing is written to any cluster until this daemon is the leader again");
        }
        self.set_role(match error {
            StoreError::NotLeader => ReplicaRole::Standby { is_behind: false },
            error => ReplicaRole::StoreUnavailable(error),
        });
    }

    /// Returns the store once this replica is the leader. Retries every error except those that waiting cannot fix.
    async fn wait_for_leadership(&self, mut opened: Option<Store>, backoff: &mut Backoff) -> Result<Store, StoreError> {
        loop {
            if opened.is_none() {
                sleep(backoff.next(fastrand::f64())).await;
            }
            match self.poll_for_leadership(opened.take()).await {
                Err(error) if error.is_retryable() => self.step_down(error),
                result => return result,
            }
        }
    }

    /// Opens the store unless `opened` is given, and stands by until the leader's lease is acquired.
    async fn poll_for_leadership(&self, opened: Option<Store>) -> Result<Store, StoreError> {
        let is_reopened = opened.is_none();
        let mut store = match opened {
            Some(store) => store,
            None => self.store_thread.open(self.settings.state()).await?,
        };
        loop {
            let revisions = store.config_revisions().await?;
            let is_behind =
                revisions.staleness(&self.desired_state.borrow().fleet.revision, Timestamp::now()).is_some();
            let kind = if is_behind { CandidateKind::Behind } else { CandidateKind::Current };
            if store.try_acquire_leadership(kind).await? {
                break;
            }
            let is_published = match self.leader_state.borrow().role {
                ReplicaRole::Standby { is_behind: published } => published == is_behind,
                _ => false,
            };
            if !is_published {
                tracing::info!(fleet_file_behind = is_behind, "standby: another replica is the leader");
                self.set_role(ReplicaRole::Standby { is_behind });
            }
            sleep(ACQUIRE_INTERVAL).await;
        }
        // The earlier failure may have been a full disk.
        if is_reopened {
            store.check_free_space().await?;
        }
        Ok(store)
    }

    /// Reloads the fleet file while this replica is a standby. On the leader, the Supervisor does that.
    async fn keep_fleet_current(&self) -> Infallible {
        let mut watcher = self.new_watcher();
        loop {
            sleep(config::watch::POLL_INTERVAL).await;
            self.reload_if_due(&mut watcher).await;
        }
    }

    fn new_watcher(&self) -> FleetWatcher {
        FleetWatcher::new(
            &self.settings.loader().path,
            &self.desired_state.borrow().fleet,
            self.settings.probe_interval,
        )
    }

    async fn reload_if_due(&self, watcher: &mut FleetWatcher) {
        let Some(stamp) = watcher.reload_due() else { return };
        let mut context = LoadContext::from_store(&self.settings.state()).await;
        // While the store is unreachable, keep the discovered clusters of the fleet in memory.
        if context.in_force.is_none() {
            context = LoadContext::from_fleet(&self.desired_state.borrow().fleet);
        }
        let loaded = self.settings.loader().load(context).await;
        if let Some(fleet) = watcher.finish_reload(stamp, loaded, &self.metrics).map(Arc::new) {
            self.desired_state.borrow_mut().fleet = fleet.clone();
            self.leader_state.send_modify(|state| state.fleet = fleet);
        }
    }

    /// Publishes each fleet that the Supervisor loads, so that no earlier fleet stays in memory.
    async fn publish_fleet(&self, mut status_reader: watch::Receiver<Option<StatusReader>>) -> Infallible {
        while status_reader.changed().await.is_ok() {
            self.leader_state.send_modify(|state| state.fleet = self.desired_state.borrow().fleet.clone());
        }
        std::future::pending().await
    }

    /// Runs one term as the leader, and returns the error that ended the term.
    async fn lead(&self, mut store: Store) -> Result<Infallible, StoreError> {
        store.apply_pending_commands().await?;
        let (writer, write_loop) = StoreWriter::new(store).await?;
        let write_loop = self.store_thread.spawn(write_loop);
        // Every failure during a term comes from the end of the store writer, so the writer's error is the cause.
        let error = tokio::select! {
            error = writer.leadership_lost() => error,
            Err(_) = self.run_actors(&writer) => writer.leadership_lost().await,
        };
        // A renewal may have succeeded at the last moment. A replica without actors must not keep renewing the lease.
        write_loop.abort();
        Err(error)
    }

    /// Starts the actors, publishes the term, and runs the leader's tasks. Dropping the future ends the actors.
    async fn run_actors(&self, writer: &StoreWriter) -> Result<Infallible, StoreError> {
        let services = Services::new(writer.clone(), self.metrics.clone(), &self.settings, self.store_thread.handle());
        let status_reader = services.status_reader.subscribe();
        let is_first_role = matches!(self.leader_state.borrow().role, ReplicaRole::Starting);
        if let Some(subscriber) = &self.subscriber {
            let state = writer.subscribe(subscriber.clone()).await?;
            let runs = state.runs.into_values().map(Box::new).map(Change::Run);
            subscriber.do_send(Committed(runs.chain(state.upgrades.into_values().map(Change::Upgrade)).collect()));
        }
        // The previous leader may have stored newer discovery results since this replica last read them.
        if self.desired_state.borrow().fleet.has_discovery && !is_first_role {
            let mut watcher = self.new_watcher();
            watcher.is_outdated = true;
            self.reload_if_due(&mut watcher).await;
        }
        let supervisor = Supervisor::spawn(services, self.desired_state.clone());
        while supervisor.actor_ref.ask(IsReady).await != Ok(true) {
            sleep(Duration::from_millis(5)).await;
        }
        if writer.is_shared() || !is_first_role {
            tracing::info!("leading");
        }
        let (inventory_progress, inventory) = watch::channel(InventoryProgress::default());
        let term = LeaderTerm {
            supervisor: supervisor.actor_ref.clone(),
            writer: writer.clone(),
            status_reader,
            inventory_request: Arc::default(),
            inventory,
        };
        self.set_role(ReplicaRole::Leader(term.clone()));
        tokio::select! {
            result = leader_tasks::relay_commands(&term), if writer.is_shared() => result,
            result = leader_tasks::prune(&term, self.settings.retention, self.settings.audit_retention) => result,
            never = self.publish_fleet(term.status_reader.clone()) => match never {},
            never = keep_inventory(&term, inventory_progress, &self.settings, &self.metrics) => match never {},
        }
    }
}

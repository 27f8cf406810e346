//! The daemon's life: stand by, lead, and stand by again.
//!
//! A failover, a full disk and a lost database are all the same here: the actors end, and are later built from the store.

use std::{cell::RefCell, convert::Infallible, rc::Rc, sync::Arc, time::Duration};

use actix::Recipient;
use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};

use super::{leader_tasks, store_thread::StoreThread};
use crate::{
    actors::{
        DesiredState, Services,
        leader_state::{LeaderState, LeaderTerm, ReplicaRole},
        supervisor::{IsReady, Supervisor},
    },
    config::{self, known::LoadContext, settings::Settings, watch::FleetWatcher},
    domain::events::change::Change,
    metrics::daemon::DaemonMetrics,
    store::{
        Store, StoreError,
        election::CandidateKind,
        writer::{Committed, StoreWriter},
    },
    util::backoff::Backoff,
};

const BID_EVERY: Duration = Duration::from_millis(500);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(3));

pub struct Election {
    settings: Rc<Settings>,
    metrics: DaemonMetrics,
    office: watch::Sender<LeaderState>,
    audience: Option<Recipient<Committed>>,
    scribe: StoreThread,
    /// Outlives each term, so that a broken file cannot be what the next starts from.
    mandate: Rc<RefCell<DesiredState>>,
}

impl Election {
    pub fn new(
        settings: Rc<Settings>,
        metrics: DaemonMetrics,
        office: watch::Sender<LeaderState>,
        audience: Option<Recipient<Committed>>,
        scribe: StoreThread,
    ) -> Self {
        let mandate = Rc::new(RefCell::new(DesiredState { fleet: office.borrow().fleet.clone(), stopping: false }));
        metrics.reloaded(true);
        Self { settings, metrics, office, audience, scribe, mandate }
    }

    /// It ends only on a store that must not be used.
    pub async fn run(self, first: Store) {
        let (mut first, mut retries) = (Some(first), RETRIES);
        loop {
            let elected = tokio::select! {
                elected = self.bid(first.take(), &mut retries) => elected,
                never = self.keep_fleet_current() => match never {},
            };
            let Err(error) = async { self.lead(elected?).await }.await;
            if self.suffer(error) {
                return;
            }
        }
    }

    fn take(&self, role: ReplicaRole) {
        self.office.send_replace(LeaderState { role, fleet: self.mandate.borrow().fleet.clone() });
    }

    /// True if there is no going on.
    fn suffer(&self, error: StoreError) -> bool {
        let is_known = matches!(&self.office.borrow().role, ReplicaRole::StoreUnavailable(known) if known.to_string() == error.to_string());
        if !is_known {
            tracing::error!(%error, "nothing is written to any cluster until this daemon leads again");
        }
        let is_lasting = error.is_lasting();
        self.take(if matches!(error, StoreError::NotLeader) {
            ReplicaRole::Standby { is_behind: false }
        } else {
            ReplicaRole::StoreUnavailable(error)
        });
        is_lasting
    }

    /// Returns a store that leads, or an error that lasts.
    async fn bid(&self, mut opened: Option<Store>, retries: &mut Backoff) -> Result<Store, StoreError> {
        loop {
            if opened.is_none() {
                sleep(retries.next(fastrand::f64())).await;
            }
            match self.stand_by(opened.take()).await {
                Err(error) if !error.is_lasting() => _ = self.suffer(error),
                ended => return ended,
            }
        }
    }

    async fn stand_by(&self, opened: Option<Store>) -> Result<Store, StoreError> {
        let has_failed = opened.is_none();
        let mut store = match opened {
            Some(store) => store,
            None => self.scribe.open(self.settings.state()).await?,
        };
        loop {
            let is_behind = store
                .config_revisions()
                .await?
                .staleness(&self.mandate.borrow().fleet.revision, Timestamp::now())
                .is_some();
            if store
                .try_acquire_leadership(if is_behind { CandidateKind::Behind } else { CandidateKind::Current })
                .await?
            {
                break;
            }
            if !matches!(self.office.borrow().role, ReplicaRole::Standby { is_behind: known } if known == is_behind) {
                tracing::info!(fleet_file_behind = is_behind, "standing by: the lead is taken");
                self.take(ReplicaRole::Standby { is_behind });
            }
            sleep(BID_EVERY).await;
        }
        if has_failed {
            store.check_free_space().await?;
        }
        Ok(store)
    }

    /// While there is no Supervisor to do so.
    async fn keep_fleet_current(&self) -> Infallible {
        let mut watch = self.watch();
        loop {
            sleep(config::watch::POLL_INTERVAL).await;
            self.reload_if_due(&mut watch).await;
        }
    }

    fn watch(&self) -> FleetWatcher {
        FleetWatcher::new(&self.settings.loader().path, &self.mandate.borrow().fleet, self.settings.probe_interval)
    }

    async fn reload_if_due(&self, watch: &mut FleetWatcher) {
        let Some(stamp) = watch.reload_due() else { return };
        let mut known = LoadContext::from_store(&self.settings.state()).await;
        // While the store is out of reach, discovery must not lose its clusters.
        if known.in_force.is_none() {
            known = LoadContext::from_fleet(&self.mandate.borrow().fleet);
        }
        let loaded = self.settings.loader().load(known).await;
        if let Some(fleet) = watch.finish_reload(stamp, loaded, &self.metrics).map(Arc::new) {
            self.mandate.borrow_mut().fleet = fleet.clone();
            self.office.send_modify(|office| office.fleet = fleet);
        }
    }

    async fn lead(&self, mut store: Store) -> Result<Infallible, StoreError> {
        store.apply_pending_commands().await?;
        let (journal, writer) = StoreWriter::new(store).await?;
        let writer = self.scribe.spawn(writer);
        let services = Services::new(journal.clone(), self.metrics.clone(), &self.settings, self.scribe.thread());
        let lookout = services.status_reader.subscribe();
        let serve = async {
            if let Some(audience) = &self.audience {
                let state = journal.subscribe(audience.clone()).await?;
                let runs = state.runs.into_values().map(Box::new).map(Change::Run);
                audience.do_send(Committed(runs.chain(state.upgrades.into_values().map(Change::Upgrade)).collect()));
            }
            // The last leader may have heard from a hub since this daemon read the store.
            if self.mandate.borrow().fleet.has_discovery && !matches!(self.office.borrow().role, ReplicaRole::Starting)
            {
                let mut watch = self.watch();
                watch.is_outdated = true;
                self.reload_if_due(&mut watch).await;
            }
            let supervisor = Supervisor::spawn(services, self.mandate.clone());
            while supervisor.actor_ref.ask(IsReady).await != Ok(true) {
                sleep(Duration::from_millis(5)).await;
            }
            if journal.is_shared() || !matches!(self.office.borrow().role, ReplicaRole::Starting) {
                tracing::info!("leading");
            }
            let term = LeaderTerm {
                supervisor: supervisor.actor_ref.clone(),
                writer: journal.clone(),
                status_reader: lookout,
            };
            self.take(ReplicaRole::Leader(term.clone()));
            tokio::select! {
                ended = leader_tasks::relay_commands(&term), if journal.is_shared() => ended,
                ended = leader_tasks::prune(&term, self.settings.retention) => ended,
            }
        };
        // Whatever fails in a term does so because the journal has ended, which knows why.
        let error = tokio::select! {
            error = journal.leadership_lost() => error,
            Err(_) = serve => journal.leadership_lost().await,
        };
        // A renewal may have landed at the last moment, and must not keep a lead that has no actors.
        writer.abort();
        Err(error)
    }
}

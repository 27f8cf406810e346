//! The state of an attempt's task, and the types that the parts of the task pass between them.

use std::time::Duration;

use tokio::{sync::oneshot, time::Instant};

use super::{
    checks::AttemptChecks,
    continuity::Continuity,
    hooks::HookRunner,
    lease::LeaseHolder,
    reporter::{AttemptStopped, Reporter},
    stopwatch::Stopwatch,
};
use crate::{
    checks::runner::WatchScope,
    config::attempt_spec::AttemptSpec,
    domain::{
        admission::Activity,
        types::{condition_timers::ConditionTimers, names::StoreId, step::Step, wait::Wait},
        upgrade::{
            attempt::{AttemptReport, ProgramExit},
            progress::{ProgressTracker, TargetState},
        },
    },
    drivers::Effect,
    k8s::{
        client::Client,
        connection::Connection,
        error::ApiError,
        events::Milestone,
        read::{Reader, WatchSnapshot},
    },
    preflight::identity::verify_management_cluster,
    store::writer::StoreWriter,
    util::backoff::Backoff,
};

/// Everything that the task of one attempt holds in memory. After a restart it is rebuilt from the stored attempt.
pub struct AttemptTask<'a> {
    pub store: &'a StoreId,
    pub writer: &'a StoreWriter,
    pub spec: &'a AttemptSpec,
    pub reporter: Reporter,
    pub lease: LeaseHolder,
    pub tracker: ProgressTracker,
    pub timers: ConditionTimers,
    /// The step whose deadline `tracker` is counting.
    pub tracked_step: Option<Step>,
    /// When this task began. `tracker` and `timers` count from here.
    pub began_at: Instant,
    /// Whether preflight is recent enough for the start write to rely on it.
    pub is_preflight_recent: bool,
    pub checks: AttemptChecks,
    pub continuity: Continuity,
    /// Receives the exit of the driver's program, while a program that this task launched is running.
    pub program: Option<oneshot::Receiver<ProgramExit>>,
    pub program_stopwatch: Stopwatch,
    pub hooks: HookRunner,
    pub connection: Connection,
    /// The delay before the next try while the target is unobservable.
    pub backoff: Backoff,
    /// The Kubernetes Events that this task has published.
    pub published: Vec<Milestone>,
    /// What the watches had shown when the last watch session ended. The next list shows whether they missed a change.
    pub last_snapshot: WatchSnapshot,
    /// The lists that preflight has read, for the first watch session.
    pub preflight_reader: Option<Reader>,
}

/// One read of the target, which watches then keep current.
pub struct WatchSession {
    pub reader: Reader,
    /// The checks' watches are trusted for as long as the target's are.
    pub check_watches: WatchScope,
    /// Nothing has happened since the target was listed, so success or failure may be decided on this session's data.
    pub is_fresh: bool,
    /// When the reader last caught up with the cluster.
    pub seen_at: Instant,
    /// How long it took to list the target.
    pub read_took: Duration,
    /// The last effect that was sent. The watches lag behind it, so the driver may ask for the same effect again.
    pub last_sent: Option<SentEffect>,
}

impl WatchSession {
    pub fn new(reader: Reader) -> Self {
        Self {
            seen_at: reader.created_at().into(),
            read_took: Duration::ZERO,
            reader,
            check_watches: WatchScope::default(),
            is_fresh: true,
            last_sent: None,
        }
    }

    pub fn has_sent(&self, effect: &dyn Effect) -> bool {
        self.last_sent.as_ref().is_some_and(|sent| sent.idempotency_key == effect.idempotency_key())
    }
}

/// An effect that was sent, and the state that its response left the target in.
pub struct SentEffect {
    pub idempotency_key: String,
    pub state: TargetState,
    pub at: Instant,
    /// How long until the target is read again, and the effect perhaps repeated.
    pub retry_after: Duration,
}

/// What the attempt loop does after an iteration.
pub enum Flow {
    /// Run the next iteration at once, in the same watch session.
    Proceed,
    /// Wait for a change, for this long at most.
    Await(Duration),
    /// Wait until the activity is allowed, or until the reason for the hold changes.
    Hold(Activity, Wait),
    /// List the target again, in a new watch session.
    Reread,
    /// End the watch session with this report.
    End(AttemptReport),
}

/// Why an iteration could not be completed.
pub enum Interruption {
    /// The target or a check cannot be read, or the Lease cannot be held. This stops the clocks, and fails nothing.
    Unobservable(Wait),
    /// The cluster's actor has ended the attempt.
    Ended,
    /// See [`AttemptStopped`].
    Stopped,
}

impl From<ApiError> for Interruption {
    fn from(error: ApiError) -> Self {
        Self::Unobservable(error.wait())
    }
}

impl From<AttemptStopped> for Interruption {
    fn from(_: AttemptStopped) -> Self {
        Self::Stopped
    }
}

impl AttemptTask<'_> {
    /// A client for the cluster that the attempt began in. Its identity is checked, and that of a management cluster
    /// that has the target, since a new connection may lead to another cluster.
    pub async fn client(&mut self) -> Result<Client, Interruption> {
        let client = self.connection.client().await?;
        if let Some((name, endpoint)) = self.spec.cluster_of_target() {
            let known = self.reporter.upgrade.management_cluster.as_deref();
            Box::pin(verify_management_cluster(&client, name, endpoint, known))
                .await
                .map_err(Interruption::Unobservable)?;
        }
        let Some(identity) = &self.spec.identity else { return Ok(client) };
        let title = format!("cluster {}", self.reporter.upgrade.id.cluster);
        if let Err(wait) = identity.ensure_same(&client.identity(Duration::MAX).await?, &title) {
            self.connection.reload_kubeconfig_if_changed(true).await;
            return Err(Interruption::Unobservable(wait));
        }
        Ok(client)
    }

    /// Restarts the deadline and `stableFor`, for a new stage of the attempt.
    pub fn reset_clocks(&mut self) {
        self.tracker = ProgressTracker::new(self.reporter.attempt.policy.clone());
        self.tracked_step = None;
    }

    /// Holds the Lease for a write. This waits for no renewal while the last renewal is recent enough.
    pub async fn ensure_lease(&mut self, client: &Client) -> Result<(), Interruption> {
        if self.lease.is_safe_to_write() { Ok(()) } else { self.lease.acquire_or_renew(client).await }
    }

    /// The last gate before a write. The loss of leadership takes a moment to reach every actor.
    pub fn ensure_leader(&self) -> Result<(), AttemptStopped> {
        if self.writer.is_leader() { Ok(()) } else { Err(AttemptStopped) }
    }
}

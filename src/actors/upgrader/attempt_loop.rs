//! The loop around a driver: connect, hold the Lease, observe, take a step, wait.

use std::time::Duration;

use serde::Deserialize;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::{
    RunAttempt, UpgraderPeers,
    checks::{self, AttemptChecks},
    events,
    lease::LeaseHolder,
    reporter::{AttemptStopped, Reporter},
    resume::Continuity,
    send::MAX_OBSERVATION_AGE,
};
use crate::{
    actors::{Services, cluster::AttemptDecision},
    checks::runner::WatchScope,
    clients::Clients,
    config::job::AttemptSpec,
    domain::{
        admission::Activity,
        types::{
            names::StoreId,
            step::Step,
            stopwatch::ConditionTimers,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{AttemptEnd, AttemptReport, OpeningWrite, ProgramExit},
            progress::{ProgressTracker, TargetState},
        },
    },
    drivers::{Effect, ObserveContext},
    k8s::{
        client::Client,
        connection::Connection,
        error::{ApiError, ErrorKind},
        events::{Milestone, publish},
        read::{Reader, WatchSnapshot},
    },
    store::writer::StoreWriter,
    util::backoff::Backoff,
};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// A wait that is over sooner is not stored.
const MIN_STORED_WAIT: Duration = Duration::from_millis(200);

pub struct AttemptTask<'a> {
    pub store: &'a StoreId,
    pub writer: &'a StoreWriter,
    pub spec: &'a AttemptSpec,
    pub reporter: Reporter,
    pub lease: LeaseHolder,
    pub tracker: ProgressTracker,
    pub timers: ConditionTimers,
    /// The one whose deadline the referee has.
    pub tracked_step: Option<Step>,
    pub began: Instant,
    /// Whether preflight is recent enough for the opening write to rest on it.
    pub is_preflight_recent: bool,
    pub checks: AttemptChecks,
    pub continuity: Continuity,
    /// The driver's program, while this task has one running.
    pub program: Option<oneshot::Receiver<ProgramExit>>,
    connection: Connection,
    retries: Backoff,
    published: Vec<Milestone>,
    /// What the watches had shown when the last read was given up.
    last_snapshot: WatchSnapshot,
    preflight_reader: Option<Reader>,
}

/// One read of the cluster, kept current by watches.
pub struct WatchSession {
    pub reader: Reader,
    /// The checks' watches are trusted for as long as the target's are.
    pub check_watches: WatchScope,
    /// Nothing has happened since the read, so a verdict may rest on it.
    pub is_fresh: bool,
    /// When the reader last caught up.
    pub seen_at: Instant,
    /// How long it took to list the target.
    pub read_took: Duration,
    /// The last write and how it went. The watches lag behind it, so the driver may ask for it again.
    pub last_sent: Option<SentEffect>,
}

impl WatchSession {
    pub fn has_sent(&self, write: &dyn Effect) -> bool {
        self.last_sent.as_ref().is_some_and(|sent| sent.idempotency_key == write.idempotency_key())
    }
}

pub struct SentEffect {
    pub idempotency_key: String,
    pub state: TargetState,
    pub at: Instant,
    /// How long until it is worth reading again, and perhaps repeating.
    pub retry_after: Duration,
}

pub enum Flow {
    /// Take the next step on what is known.
    Proceed,
    /// Wait for a change, for this long at most.
    Await(Duration),
    /// Wait until this is allowed, or until the reason changes.
    Hold(Activity, Wait),
    Reread,
    End(AttemptReport),
}

pub enum Interruption {
    /// The target cannot be seen or held. That stops the clocks and fails nothing.
    Unobservable(Wait),
    /// Its Cluster has ended the attempt.
    Ended,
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

pub async fn run_attempt(
    services: &Services,
    UpgraderPeers { cluster, validator, admission }: UpgraderPeers,
    RunAttempt { upgrade, connection, lease, reader }: RunAttempt,
) -> Result<(), AttemptStopped> {
    let mut reporter = Reporter::new(cluster, admission, upgrade.as_ref().clone())?;
    let job = match AttemptSpec::deserialize(&*reporter.attempt.job) {
        Ok(job) => job,
        Err(error) => {
            let wait = Wait::new(Reason::Invalid, format!("the stored attempt cannot be read: {error}"));
            reporter.record(AttemptReport::ChangedExternally(wait)).await?;
            return reporter.record(AttemptReport::Ended(AttemptEnd::default())).await;
        }
    };
    let connection = connection.filter(|connection| *connection.endpoint() == job.endpoint);
    let identity = format!("{}/{}", services.writer.id(), reporter.attempt.id);
    let is_resumed = lease.is_none();
    let lease = lease.unwrap_or_else(|| job.driver.driver().target().lease());
    let checkpoint = reporter.attempt.checkpoint.as_deref().cloned();
    let (clocks, timed) = checkpoint.map(|checkpoint| (checkpoint.clocks, checkpoint.timed)).unwrap_or_default();
    let drive = AttemptTask {
        store: services.writer.id(),
        writer: &services.writer,
        spec: &job,
        is_preflight_recent: !is_resumed,
        checks: AttemptChecks::new(validator),
        lease: LeaseHolder::new(lease, identity, services.writer.clone()),
        continuity: Continuity::new(&reporter.attempt, is_resumed),
        tracker: ProgressTracker::resume(reporter.attempt.policy.clone(), clocks),
        timers: ConditionTimers::resume(timed),
        tracked_step: None,
        program: None,
        reporter,
        began: Instant::now(),
        connection: connection.unwrap_or_else(|| Connection::new(job.endpoint.clone(), services.metrics.clone())),
        retries: RETRY_BACKOFF,
        published: Vec::new(),
        last_snapshot: WatchSnapshot::default(),
        preflight_reader: reader.filter(|reader| *reader.client().endpoint() == job.endpoint),
    };
    drive.run().await
}

impl AttemptTask<'_> {
    async fn run(mut self) -> Result<(), AttemptStopped> {
        let mut in_sight = true;
        let last = loop {
            match self.follow_watches().await {
                Ok(None) => in_sight = true,
                Ok(Some(
                    report @ (AttemptReport::Ended(AttemptEnd { is_moving: true, .. }) | AttemptReport::Withdrawing(_)),
                )) => {
                    self.reporter.record(report).await?;
                    self.reset_clocks();
                }
                Ok(Some(report)) => break Some(report),
                // A cluster that was left behind gets no write at all once its run is over, so its Lease runs out.
                Err(Interruption::Ended) if !in_sight => {
                    self.remove_stale_program_files();
                    return Ok(());
                }
                Err(Interruption::Ended) => break None,
                Err(Interruption::Stopped) => return Err(AttemptStopped),
                Err(Interruption::Unobservable(wait)) => {
                    let attempt = &self.reporter.attempt;
                    if attempt.is_starting() && attempt.opening_write == OpeningWrite::Unsent {
                        break Some(AttemptReport::Withdrawn(wait));
                    }
                    (self.is_preflight_recent, in_sight) = (false, false);
                    self.tracker.suspend();
                    self.timers.suspend();
                    self.checks.suspend();
                    self.continuity.interrupt(&wait);
                    self.reporter.note(AttemptReport::Waiting(wait));
                    sleep(self.retries.next(fastrand::f64())).await;
                }
            }
        };
        self.remove_stale_program_files();
        // Before the last report: after it, nobody would come back for the Lease.
        if let Ok(client) = self.connection.client().await {
            self.ensure_leader()?;
            self.lease.release(&client).await;
        }
        match last {
            Some(report) => self.reporter.record(report).await,
            None => Ok(()),
        }
    }

    /// Follows one read, until another is due or the attempt has its last report.
    async fn follow_watches(&mut self) -> Result<Option<AttemptReport>, Interruption> {
        self.collect_program_exit().await?;
        // Taking the Lease is a write too.
        if let AttemptDecision::Ended = self.reporter.request_decision(Activity::Watch).await? {
            return Err(Interruption::Ended);
        }
        let client = self.client().await?;
        let recent =
            self.preflight_reader.take().filter(|reader| reader.created_at().elapsed() < MAX_OBSERVATION_AGE / 2);
        let mut listing = recent.is_none();
        let reader = match recent {
            Some(reader) => reader.reuse_lists(client),
            None => Reader::new(client),
        };
        let mut sight = WatchSession {
            seen_at: reader.created_at().into(),
            read_took: Duration::ZERO,
            reader,
            check_watches: WatchScope::default(),
            is_fresh: true,
            last_sent: None,
        };
        loop {
            // The watches outlive a client whose credentials have to be fetched again.
            let client = self.client().await?;
            sight.reader.use_client(client.clone());
            self.lease.hold(&client).await?;
            self.collect_program_exit().await?;
            self.timers.advance(self.began.elapsed());
            let (attempt, end) = (&self.reporter.attempt, &self.reporter.upgrade.to);
            let mut context = ObserveContext {
                clients: Clients { kubernetes: &mut sight.reader },
                to: &attempt.to,
                final_version: end,
                timers: Some(&self.timers),
                management: self.spec.management.as_ref(),
                results: Some(&attempt.results),
            };
            let observation = self.spec.driver.driver().observe(&mut context).await?;
            self.timers.set_active(observation.timed_conditions());
            sight.reader.drop_reusable_lists();
            self.continuity.note_read();
            if std::mem::take(&mut listing) {
                self.tracker.discount_unobserved(sight.reader.missed_by(&std::mem::take(&mut self.last_snapshot)));
                sight.read_took = sight.seen_at.elapsed();
                sight.seen_at = Instant::now();
            }
            self.checks.begin_step();
            let flow = self.step(observation.as_ref(), &mut sight).await?;
            let wake = self.checks.end_step();
            self.publish_events(&client).await;
            let (within, held) = match flow {
                Flow::Proceed => continue,
                Flow::Reread => {
                    self.last_snapshot = sight.reader.snapshot();
                    return Ok(None);
                }
                Flow::End(report) => return Ok(Some(report)),
                Flow::Await(within) => (within, None),
                Flow::Hold(activity, wait) => (Duration::MAX, Some((activity, wait))),
            };
            // A quiet watch proves nothing. But the Lease's renewals show that the cluster answers, and no verdict or
            // write rests on an old read.
            let until_renewal = self.lease.until_renewal();
            let until_checkpoint = self.store_clocks();
            tokio::select! {
                biased;
                changed = sight.reader.changed() => match changed {
                    Ok(()) => sight.seen_at = Instant::now(),
                    Err(error) if error.kind == ErrorKind::Unauthorized && !sight.is_fresh => return Ok(None),
                    Err(error) => return Err(error.into()),
                },
                () = sleep(within.min(until_renewal).min(until_checkpoint)) => self.retries.reset(),
                () = checks::wait_for_wakeup(wake) => {}
                () = sleep(MIN_STORED_WAIT), if self.reporter.has_unsent() => self.reporter.flush(),
                changed = self.reporter.decision_changed(held) => return changed.map(|()| None).map_err(Into::into),
            }
            sight.is_fresh = false;
        }
    }

    /// A client for the cluster that the attempt began in. A connection that is made anew may lead to another.
    async fn client(&mut self) -> Result<Client, Interruption> {
        let client = self.connection.client().await?;
        let Some(identity) = &self.spec.identity else { return Ok(client) };
        let title = format!("cluster {}", self.reporter.upgrade.id.cluster);
        if let Err(wait) = identity.ensure_same(&client.identity(Duration::MAX).await?, &title) {
            self.connection.reload_kubeconfig_if_changed(true).await;
            return Err(Interruption::Unobservable(wait));
        }
        Ok(client)
    }

    pub fn reset_clocks(&mut self) {
        (self.tracker, self.tracked_step) = (ProgressTracker::new(self.reporter.attempt.policy.clone()), None);
    }

    /// For a write. It waits for no renewal while the last one is recent enough.
    pub async fn hold_lease(&mut self, client: &Client) -> Result<(), Interruption> {
        if self.lease.covers_a_write() { Ok(()) } else { self.lease.hold(client).await }
    }

    /// The last thing before a write. The end of a term takes a moment to reach every actor.
    pub fn ensure_leader(&self) -> Result<(), AttemptStopped> {
        self.writer.is_leader().then_some(()).ok_or(AttemptStopped)
    }

    async fn publish_events(&mut self, client: &Client) {
        let attempt = self.reporter.attempt.clone();
        for (milestone, note) in events::milestones_reached(&attempt) {
            if !self.published.contains(&milestone) {
                self.published.push(milestone);
                let target = self.spec.driver.driver().target().reference(&attempt.target_uid);
                publish(client, target, &attempt.id, milestone, &note).await;
            }
        }
    }
}

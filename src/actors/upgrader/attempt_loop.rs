//! The loop around a driver: connect, hold the Lease, observe, act, and wait for a change.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{
    RunAttempt, UpgraderPeers,
    checks::{self, AttemptChecks},
    continuity::Continuity,
    hooks::HookRunner,
    lease::LeaseHolder,
    reporter::{AttemptStopped, Reporter},
    send::MAX_OBSERVATION_AGE,
    stopwatch::Stopwatch,
    task::{AttemptTask, Flow, Interruption, WatchSession},
};
use crate::{
    actors::{Services, cluster::AttemptDecision},
    clients::Clients,
    config::attempt_spec::AttemptSpec,
    domain::{
        admission::Activity,
        types::{
            condition_timers::ConditionTimers,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{AttemptEnd, AttemptKind, AttemptReport, StartWrite},
            progress::ProgressTracker,
        },
    },
    drivers::{Observation, ObserveContext},
    k8s::{
        connection::Connection,
        error::ErrorKind,
        read::{Reader, WatchSnapshot},
    },
    util::backoff::Backoff,
};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// A routine wait that is over sooner than this is not stored.
const MIN_STORED_WAIT: Duration = Duration::from_millis(200);

/// Runs one attempt until it has ended, or until its task has to stop.
pub async fn run_attempt(
    services: &Services,
    UpgraderPeers { cluster, validator, admission }: UpgraderPeers,
    RunAttempt { upgrade, connection, lease, reader }: RunAttempt,
) -> Result<(), AttemptStopped> {
    let mut reporter = Reporter::new(cluster, admission, upgrade.as_ref().clone())?;
    let spec = match reporter.attempt.job.parse::<AttemptSpec>() {
        Ok(spec) => spec,
        Err(error) => {
            let wait = Wait::new(Reason::Invalid, format!("the stored attempt cannot be read: {error}"));
            if !reporter.is_closing() {
                reporter.report_and_commit(AttemptReport::ChangedExternally(wait)).await?;
                reporter.report_and_commit(AttemptReport::Ended(AttemptEnd::default())).await?;
            }
            return if reporter.is_closing() {
                reporter.report_and_commit(AttemptReport::Closed).await
            } else {
                Ok(())
            };
        }
    };
    let connection = connection.filter(|connection| *connection.endpoint() == spec.endpoint);
    let lease_holder = format!("{}/{}", services.writer.id(), reporter.attempt.id);
    let is_resumed = lease.is_none();
    let lease = lease.unwrap_or_else(|| spec.driver.driver().target().lease().in_cluster(spec.cluster_of_target()));
    let checkpoint = reporter.attempt.checkpoint.as_deref().cloned();
    let (clocks, timed) = checkpoint.map(|checkpoint| (checkpoint.clocks, checkpoint.timed)).unwrap_or_default();
    let task = AttemptTask {
        store: services.writer.id(),
        writer: &services.writer,
        spec: &spec,
        is_preflight_recent: !is_resumed,
        checks: AttemptChecks::new(validator),
        lease: LeaseHolder::new(lease, lease_holder, services.writer.clone()),
        continuity: Continuity::new(&reporter.attempt, is_resumed),
        tracker: ProgressTracker::resume(reporter.attempt.policy.clone(), clocks),
        timers: ConditionTimers::resume(timed),
        tracked_step: None,
        program: None,
        program_stopwatch: Stopwatch::default(),
        hooks: HookRunner::default(),
        reporter,
        began_at: Instant::now(),
        connection: connection.unwrap_or_else(|| Connection::new(spec.endpoint.clone(), services.metrics.clone())),
        backoff: RETRY_BACKOFF,
        published: Vec::new(),
        last_snapshot: WatchSnapshot::default(),
        preflight_reader: reader.filter(|reader| *reader.client().endpoint() == spec.endpoint),
    };
    task.run().await
}

impl AttemptTask<'_> {
    /// Follows the target, and then runs the last hooks. A failed target that still moves is followed after them too.
    async fn run(mut self) -> Result<(), AttemptStopped> {
        while self.reporter.upgrade.in_flight().is_some() {
            if !self.reporter.is_closing() {
                self.follow_target().await?;
            }
            if !self.reporter.is_closing() {
                break;
            }
            Box::pin(self.close()).await?;
            self.reset_clocks();
        }
        Ok(())
    }

    /// Runs one watch session after another, and then releases the Lease.
    async fn follow_target(&mut self) -> Result<(), AttemptStopped> {
        let mut is_observable = true;
        let last_report = loop {
            match self.follow_watches().await {
                Ok(None) => is_observable = true,
                // The task goes on: it watches a failed target that still moves, or undoes its preparations.
                Ok(Some(
                    report @ (AttemptReport::Ended(AttemptEnd { is_moving: true, .. }) | AttemptReport::Withdrawing(_)),
                )) => {
                    self.reporter.report_and_commit(report).await?;
                    if self.reporter.is_closing() {
                        return Ok(());
                    }
                    self.reset_clocks();
                }
                Ok(Some(report)) => break Some(report),
                // An unreachable cluster gets no write at all once its run is over, so its Lease is left to expire.
                Err(Interruption::Ended) if !is_observable => {
                    self.remove_stale_program_files();
                    return self.reporter.refresh().await;
                }
                Err(Interruption::Ended) => break None,
                Err(Interruption::Stopped) => return Err(AttemptStopped),
                Err(Interruption::Unobservable(wait)) => {
                    let attempt = &self.reporter.attempt;
                    // An attempt that has sent nothing yet gives its slot back.
                    if attempt.is_starting() && attempt.start_write == StartWrite::Unsent && !self.waits_out(&wait) {
                        break Some(AttemptReport::Withdrawn(wait));
                    }
                    is_observable = false;
                    self.is_preflight_recent = false;
                    self.tracker.suspend();
                    self.timers.suspend();
                    self.checks.suspend();
                    self.continuity.interrupt(&wait);
                    // A target that has recovered since the last checkpoint may be deferred.
                    self.checkpoint();
                    self.reporter.report_later(AttemptReport::Waiting(wait));
                    sleep(self.backoff.next(fastrand::f64())).await;
                }
            }
        };
        self.remove_stale_program_files();
        // The Lease is released before the last report, because no task would come back for it after that.
        if let Ok(client) = self.connection.client().await {
            self.ensure_leader()?;
            self.lease.release(&client).await;
        }
        match last_report {
            Some(report) => self.reporter.report_and_commit(report).await,
            None => self.reporter.refresh().await,
        }
    }

    /// Runs one watch session. Returns `None` when the target has to be listed again, or else the attempt's report.
    async fn follow_watches(&mut self) -> Result<Option<AttemptReport>, Interruption> {
        self.collect_program_exit().await?;
        // This comes before the Lease, because taking the Lease is a write too.
        if let AttemptDecision::Ended = self.reporter.request_decision(Activity::Watch).await? {
            return Err(Interruption::Ended);
        }
        self.collect_hook(false).await?;
        if let Some(report) = self.end_after_failed_before_hook() {
            return Ok(Some(report));
        }
        let client = self.client().await?;
        let recent_reader =
            self.preflight_reader.take().filter(|reader| reader.created_at().elapsed() < MAX_OBSERVATION_AGE / 2);
        let mut is_first_list = recent_reader.is_none();
        let reader = match recent_reader {
            Some(reader) => reader.reuse_lists(client),
            None => Reader::new(client),
        };
        let mut session = WatchSession::new(reader);
        loop {
            // The watches outlive a client whose credentials have to be fetched again.
            let client = self.client().await?;
            session.reader.use_client(client.clone());
            self.lease.acquire_or_renew(&client).await?;
            self.collect_program_exit().await?;
            Box::pin(self.collect_hook(true)).await?;
            if let Some(report) = self.end_after_failed_before_hook() {
                return Ok(Some(report));
            }
            let observation = self.observe(&mut session).await?;
            if is_first_list {
                is_first_list = false;
                // Time in which a dead watch hid a change does not count as observed.
                self.tracker.discount_unobserved(session.reader.missed_by(&std::mem::take(&mut self.last_snapshot)));
                session.read_took = session.seen_at.elapsed();
                session.seen_at = Instant::now();
            }
            self.checks.begin_iteration();
            let flow = self.run_iteration(observation.as_ref(), &mut session).await?;
            let wakeup = self.checks.end_iteration();
            self.publish_events(&client).await;
            let (max_wait, hold) = match flow {
                Flow::Proceed => continue,
                Flow::Reread => {
                    self.last_snapshot = session.reader.snapshot();
                    return Ok(None);
                }
                Flow::End(report) => return Ok(Some(report)),
                Flow::Await(max_wait) => (max_wait, None),
                Flow::Hold(activity, wait) => (Duration::MAX, Some((activity, wait))),
            };
            // A quiet watch proves nothing. But the Lease's renewals show that the cluster answers, and neither a write
            // nor the attempt's outcome relies on an old read.
            let until_renewal = self.lease.until_renewal();
            let until_checkpoint = self.checkpoint_if_due();
            let max_wait = max_wait.min(self.until_hook_poll());
            tokio::select! {
                biased;
                changed = session.reader.changed() => match changed {
                    Ok(()) => session.seen_at = Instant::now(),
                    // The credentials may only have expired during the watch, and a new session fetches new ones.
                    Err(error) if error.kind == ErrorKind::Unauthorized && !session.is_fresh => return Ok(None),
                    Err(error) => return Err(error.into()),
                },
                () = sleep(max_wait.min(until_renewal).min(until_checkpoint)) => self.backoff.reset(),
                () = checks::wait_for_wakeup(wakeup) => {}
                () = sleep(MIN_STORED_WAIT), if self.reporter.has_unsent() => self.reporter.flush(),
                changed = self.reporter.decision_changed(hold) => return changed.map(|()| None).map_err(Into::into),
            }
            session.is_fresh = false;
        }
    }

    async fn observe(&mut self, session: &mut WatchSession) -> Result<Box<dyn Observation>, Interruption> {
        self.timers.advance(self.began_at.elapsed());
        let attempt = &self.reporter.attempt;
        let mut context = ObserveContext {
            clients: Clients { kubernetes: &mut session.reader },
            to: &attempt.to,
            final_version: &self.reporter.upgrade.to,
            is_waiting: false,
            attempt: Some(attempt),
            is_rollback: attempt.kind == AttemptKind::ManualRollback,
            timers: Some(&self.timers),
            management: self.spec.management.as_ref(),
            results: Some(&attempt.results),
            is_program_running: self.program.is_some(),
        };
        let mut observation = self.spec.driver.driver().observe(&mut context).await?;
        if let Some(digests) = &self.spec.digests {
            observation.use_digests(digests);
        }
        self.timers.set_active(observation.timed_conditions());
        session.reader.drop_reusable_lists();
        self.continuity.record_read();
        Ok(observation)
    }
}

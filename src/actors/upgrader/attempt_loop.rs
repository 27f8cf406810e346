//! The loop around a driver: connect, hold the Lease, observe, take a step, wait.

use std::time::Duration;

use serde::Deserialize;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::{
    Follow, Peers,
    checks::{self, AttemptChecks},
    events,
    lease::LeaseHolder,
    reporter::{Dismissed, Reporter},
    resume::Continuity,
    send::STALE_AFTER,
};
use crate::{
    actors::{Services, cluster::Passage},
    checks::runner::WatchScope,
    clients::Clients,
    config::job::Job,
    domain::{
        admission::Activity,
        types::{
            names::StoreId,
            step::Segment,
            stopwatch::Stopwatches,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{Ending, Exit, Opening, Report},
            progress::{Referee, Standing},
        },
    },
    drivers::{Effect, Focus},
    k8s::{
        client::Client,
        connection::Connection,
        error::{ApiError, ErrorKind},
        events::{Milestone, publish},
        read::{Heard, Reader},
    },
    store::writer::Journal,
    util::backoff::Backoff,
};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// A wait that is over sooner is not stored.
const FLEETING: Duration = Duration::from_millis(200);

pub struct Drive<'a> {
    pub store: &'a StoreId,
    pub journal: &'a Journal,
    pub job: &'a Job,
    pub reporter: Reporter,
    pub lease: LeaseHolder,
    pub referee: Referee,
    pub stopwatches: Stopwatches,
    /// The one whose deadline the referee has.
    pub segment: Option<Segment>,
    pub began: Instant,
    /// Whether preflight is recent enough for the opening write to rest on it.
    pub may_open: bool,
    pub checks: AttemptChecks,
    pub continuity: Continuity,
    /// The driver's program, while this task has one running.
    pub program: Option<oneshot::Receiver<Exit>>,
    connection: Connection,
    retries: Backoff,
    announced: Vec<Milestone>,
    /// What the watches had shown when the last read was given up.
    heard: Heard,
    preflight: Option<Reader>,
}

/// One read of the cluster, kept current by watches.
pub struct Sight {
    pub reader: Reader,
    /// The checks' watches are trusted for as long as the target's are.
    pub check_watches: WatchScope,
    /// Nothing has happened since the read, so a verdict may rest on it.
    pub fresh: bool,
    /// When the reader last caught up.
    pub seen_at: Instant,
    /// How long it took to list the target.
    pub read_took: Duration,
    /// The last write and how it went. The watches lag behind it, so the driver may ask for it again.
    pub sent: Option<Sending>,
}

impl Sight {
    pub fn has_sent(&self, write: &dyn Effect) -> bool {
        self.sent.as_ref().is_some_and(|sent| sent.idempotency_key == write.idempotency_key())
    }
}

pub struct Sending {
    pub idempotency_key: String,
    pub standing: Standing,
    pub at: Instant,
    /// How long until it is worth reading again, and perhaps repeating.
    pub patience: Duration,
}

pub enum Flow {
    /// Take the next step on what is known.
    Proceed,
    /// Wait for a change, for this long at most.
    Await(Duration),
    /// Wait until this is allowed, or until the reason changes.
    Held(Activity, Wait),
    Reread,
    End(Report),
}

pub enum Interruption {
    /// The target cannot be seen or held. That stops the clocks and fails nothing.
    Blind(Wait),
    /// Its Cluster has ended the attempt.
    Over,
    Dismissed,
}

impl From<ApiError> for Interruption {
    fn from(error: ApiError) -> Self {
        Self::Blind(error.wait())
    }
}

impl From<Dismissed> for Interruption {
    fn from(_: Dismissed) -> Self {
        Self::Dismissed
    }
}

pub async fn drive(
    services: &Services,
    Peers { cluster, validator, admission }: Peers,
    Follow { upgrade, connection, lease, reader }: Follow,
) -> Result<(), Dismissed> {
    let mut reporter = Reporter::new(cluster, admission, upgrade.as_ref().clone())?;
    let job = match Job::deserialize(&*reporter.attempt.job) {
        Ok(job) => job,
        Err(error) => {
            let wait = Wait::new(Reason::Invalid, format!("the stored attempt cannot be read: {error}"));
            reporter.record(Report::Lost(wait)).await?;
            return reporter.record(Report::Ended(Ending::default())).await;
        }
    };
    let connection = connection.filter(|connection| *connection.endpoint() == job.endpoint);
    let identity = format!("{}/{}", services.journal.id(), reporter.attempt.id);
    let is_resumed = lease.is_none();
    let lease = lease.unwrap_or_else(|| job.driver.driver().target().lease());
    let checkpoint = reporter.attempt.checkpoint.as_deref().cloned();
    let (clocks, timed) = checkpoint.map(|checkpoint| (checkpoint.clocks, checkpoint.timed)).unwrap_or_default();
    let drive = Drive {
        store: services.journal.id(),
        journal: &services.journal,
        job: &job,
        may_open: !is_resumed,
        checks: AttemptChecks::new(validator),
        lease: LeaseHolder::new(lease, identity, services.journal.clone()),
        continuity: Continuity::new(&reporter.attempt, is_resumed),
        referee: Referee::resume(reporter.attempt.terms.clone(), clocks),
        stopwatches: Stopwatches::resume(timed),
        segment: None,
        program: None,
        reporter,
        began: Instant::now(),
        connection: connection.unwrap_or_else(|| Connection::new(job.endpoint.clone(), services.metrics.clone())),
        retries: RETRIES,
        announced: Vec::new(),
        heard: Heard::default(),
        preflight: reader.filter(|reader| *reader.client().endpoint() == job.endpoint),
    };
    drive.run().await
}

impl Drive<'_> {
    async fn run(mut self) -> Result<(), Dismissed> {
        let mut in_sight = true;
        let last = loop {
            match self.follow().await {
                Ok(None) => in_sight = true,
                Ok(Some(report @ (Report::Ended(Ending { is_moving: true, .. }) | Report::Withdrawing(_)))) => {
                    self.reporter.record(report).await?;
                    self.reset_clocks();
                }
                Ok(Some(report)) => break Some(report),
                // A cluster that was left behind gets no write at all once its run is over, so its Lease runs out.
                Err(Interruption::Over) if !in_sight => {
                    self.clean_up();
                    return Ok(());
                }
                Err(Interruption::Over) => break None,
                Err(Interruption::Dismissed) => return Err(Dismissed),
                Err(Interruption::Blind(wait)) => {
                    let attempt = &self.reporter.attempt;
                    if attempt.is_starting() && attempt.opening == Opening::Unsent {
                        break Some(Report::Withdrawn(wait));
                    }
                    (self.may_open, in_sight) = (false, false);
                    self.referee.suspend();
                    self.stopwatches.suspend();
                    self.checks.suspend();
                    self.continuity.interrupt(&wait);
                    self.reporter.note(Report::Waiting(wait));
                    sleep(self.retries.next(fastrand::f64())).await;
                }
            }
        };
        self.clean_up();
        // Before the last report: after it, nobody would come back for the Lease.
        if let Ok(client) = self.connection.client().await {
            self.ensure_lead()?;
            self.lease.release(&client).await;
        }
        match last {
            Some(report) => self.reporter.record(report).await,
            None => Ok(()),
        }
    }

    /// Follows one read, until another is due or the attempt has its last report.
    async fn follow(&mut self) -> Result<Option<Report>, Interruption> {
        self.collect().await?;
        // Taking the Lease is a write too.
        if let Passage::Over = self.reporter.ask(Activity::Watch).await? {
            return Err(Interruption::Over);
        }
        let client = self.client().await?;
        let recent = self.preflight.take().filter(|reader| reader.born().elapsed() < STALE_AFTER / 2);
        let mut listing = recent.is_none();
        let reader = match recent {
            Some(reader) => reader.lend(client),
            None => Reader::new(client),
        };
        let mut sight = Sight {
            seen_at: reader.born().into(),
            read_took: Duration::ZERO,
            reader,
            check_watches: WatchScope::default(),
            fresh: true,
            sent: None,
        };
        loop {
            // The watches outlive a client whose credentials have to be fetched again.
            let client = self.client().await?;
            sight.reader.use_client(client.clone());
            self.lease.hold(&client).await?;
            self.collect().await?;
            self.stopwatches.advance(self.began.elapsed());
            let (attempt, end) = (&self.reporter.attempt, &self.reporter.upgrade.to);
            let mut context = Focus {
                clients: Clients { kubernetes: &mut sight.reader },
                to: &attempt.to,
                end,
                flight: Some(&self.stopwatches),
                management: self.job.management.as_ref(),
                results: Some(&attempt.results),
            };
            let observation = self.job.driver.driver().observe(&mut context).await?;
            self.stopwatches.keep(observation.to_time());
            sight.reader.return_loan();
            self.continuity.note_read();
            if std::mem::take(&mut listing) {
                self.referee.disregard(sight.reader.missed_by(&std::mem::take(&mut self.heard)));
                sight.read_took = sight.seen_at.elapsed();
                sight.seen_at = Instant::now();
            }
            self.checks.begin_step();
            let flow = self.step(observation.as_ref(), &mut sight).await?;
            let wake = self.checks.end_step();
            self.announce(&client).await;
            let (within, held) = match flow {
                Flow::Proceed => continue,
                Flow::Reread => {
                    self.heard = sight.reader.heard();
                    return Ok(None);
                }
                Flow::End(report) => return Ok(Some(report)),
                Flow::Await(within) => (within, None),
                Flow::Held(activity, wait) => (Duration::MAX, Some((activity, wait))),
            };
            // A quiet watch proves nothing. But the Lease's renewals show that the cluster answers, and no verdict or
            // write rests on an old read.
            let until_renewal = self.lease.until_renewal();
            let until_checkpoint = self.store_clocks();
            tokio::select! {
                biased;
                changed = sight.reader.changed() => match changed {
                    Ok(()) => sight.seen_at = Instant::now(),
                    Err(error) if error.kind == ErrorKind::Unauthorized && !sight.fresh => return Ok(None),
                    Err(error) => return Err(error.into()),
                },
                () = sleep(within.min(until_renewal).min(until_checkpoint)) => self.retries.reset(),
                () = checks::woken(wake) => {}
                () = sleep(FLEETING), if self.reporter.has_unsent() => self.reporter.flush(),
                changed = self.reporter.answer_changed(held) => return changed.map(|()| None).map_err(Into::into),
            }
            sight.fresh = false;
        }
    }

    /// A client for the cluster that the attempt began in. A connection that is made anew may lead to another.
    async fn client(&mut self) -> Result<Client, Interruption> {
        let client = self.connection.client().await?;
        let Some(identity) = &self.job.identity else { return Ok(client) };
        let title = format!("cluster {}", self.reporter.upgrade.id.cluster);
        if let Err(wait) = identity.expect(&client.identity(Duration::MAX).await?, &title) {
            self.connection.follow_kubeconfig(true).await;
            return Err(Interruption::Blind(wait));
        }
        Ok(client)
    }

    pub fn reset_clocks(&mut self) {
        (self.referee, self.segment) = (Referee::new(self.reporter.attempt.terms.clone()), None);
    }

    /// For a write. It waits for no renewal while the last one is recent enough.
    pub async fn hold_lease(&mut self, client: &Client) -> Result<(), Interruption> {
        if self.lease.covers_a_write() { Ok(()) } else { self.lease.hold(client).await }
    }

    /// The last thing before a write. The end of a term takes a moment to reach every actor.
    pub fn ensure_lead(&self) -> Result<(), Dismissed> {
        self.journal.leads().then_some(()).ok_or(Dismissed)
    }

    async fn announce(&mut self, client: &Client) {
        let attempt = self.reporter.attempt.clone();
        for (milestone, note) in events::reached(&attempt) {
            if !self.announced.contains(&milestone) {
                self.announced.push(milestone);
                let target = self.job.driver.driver().target().reference(&attempt.target_uid);
                publish(client, target, &attempt.id, milestone, &note).await;
            }
        }
    }
}

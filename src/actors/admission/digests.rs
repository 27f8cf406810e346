//! Looks up the digests for rollouts with `pin: true`, and stores them with their runs.
//!
//! Lookups run in the background, so that a slow registry delays no probe of another rollout for long. A digest is
//! queued for the store before any cluster learns it, and so is stored before any attempt that writes it.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, fut};
use async_trait::async_trait;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::Admission;
use crate::{
    actors::{ActorRef, supervisor::WakeClusters},
    clients::registry::{LookupError, look_up_digest},
    domain::{
        admission::ClustersToWake,
        types::{
            image_digests::{ImageTag, PinnedImage},
            names::{ClusterName, RolloutName, RunNumber},
            wait::{Reason, Wait},
        },
    },
    preflight::{DigestAnswer, DigestQuery, DigestSource},
    util::backoff::Backoff,
};

/// Probes wait for a tag's first lookup until it has run for this long. After that they report that it is running.
const MAX_PROBE_DELAY: Duration = Duration::from_secs(2);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// A longer `Retry-After` is cut to this.
const MAX_RETRY_DELAY: Duration = Duration::from_mins(30);

#[derive(Clone, PartialEq, Eq, Hash)]
struct LookupKey {
    rollout: RolloutName,
    run: RunNumber,
    image: ImageTag,
}

/// The tags that have been asked for, and that have no digest yet.
#[derive(Default)]
pub struct DigestLookups(HashMap<LookupKey, DigestLookup>);

/// The attempts to look up one tag for one run.
struct DigestLookup {
    first_started_at: Instant,
    /// Set while a request is running. It is dropped at the end, which wakes the probes that wait.
    running: Option<watch::Sender<()>>,
    /// Why the last request failed.
    failure: Option<Wait>,
    retry_at: Instant,
    backoff: Backoff,
    /// The clusters to wake when there is news.
    clusters: BTreeSet<ClusterName>,
}

impl DigestLookup {
    fn new(now: Instant) -> Self {
        Self {
            first_started_at: now,
            running: None,
            failure: None,
            retry_at: now,
            backoff: RETRY_BACKOFF,
            clusters: BTreeSet::new(),
        }
    }

    /// Returns whether the failure differs from the one before.
    fn record_failure(&mut self, error: &LookupError) -> bool {
        let asked_delay = error.retry_after().unwrap_or_default().min(MAX_RETRY_DELAY);
        self.running = None;
        self.retry_at = Instant::now() + self.backoff.next(fastrand::f64()).max(asked_delay);
        let failure = Some(error.wait());
        std::mem::replace(&mut self.failure, failure.clone()) != failure
    }
}

/// Asks for a run's digests, and starts the lookups that are due. The reply does not wait for them.
#[derive(Message)]
#[rtype("Result<DigestReply, Wait>")]
struct QueryDigests(DigestQuery);

struct DigestReply {
    answer: DigestAnswer,
    /// For each first lookup that is running: until when it is worth waiting for, and a channel that closes at its end.
    first_lookups: Vec<(Instant, watch::Receiver<()>)>,
}

impl Handler<QueryDigests> for Admission {
    type Result = Result<DigestReply, Wait>;

    fn handle(&mut self, QueryDigests(query): QueryDigests, ctx: &mut Context<Self>) -> Self::Result {
        let run = query.find_run(&self.admission_state.state().runs)?;
        let mut reply = DigestReply { answer: DigestAnswer::of(run), first_lookups: Vec::new() };
        let now = Instant::now();
        for image in query.images_to_look_up(run) {
            let key = LookupKey { rollout: run.rollout.clone(), run: run.number, image: image.clone() };
            let lookup = self.digest_lookups.0.entry(key.clone()).or_insert_with(|| DigestLookup::new(now));
            lookup.clusters.insert(query.id.cluster.clone());
            if lookup.running.is_none() && lookup.retry_at <= now {
                lookup.running = Some(watch::Sender::new(()));
                spawn_lookup(key, ctx);
            }
            if let Some(failure) = &lookup.failure {
                reply.answer.blockers.push(failure.clone());
            } else if let Some(running) = &lookup.running {
                let message = format!("the digest of {image} is being looked up");
                reply.answer.blockers.push(Wait::new(Reason::InProgress, message));
                reply.first_lookups.push((lookup.first_started_at + MAX_PROBE_DELAY, running.subscribe()));
            }
        }
        Ok(reply)
    }
}

fn spawn_lookup(key: LookupKey, ctx: &mut Context<Admission>) {
    let image = key.image.clone();
    let lookup = fut::wrap_future::<_, Admission>(async move { look_up_digest(&image).await });
    ctx.spawn(lookup.map(move |result, admission, ctx| admission.finish_lookup(key, result, ctx)));
}

impl Admission {
    fn finish_lookup(&mut self, key: LookupKey, result: Result<String, LookupError>, ctx: &mut Context<Self>) {
        let runs = &self.admission_state.state().runs;
        self.digest_lookups.0.retain(|key, _| runs.get(&key.rollout).is_some_and(|run| run.number == key.run));
        let Some(lookup) = self.digest_lookups.0.get_mut(&key) else { return };
        let has_news = result.as_ref().err().is_none_or(|error| lookup.record_failure(error));
        // Until this time, the clusters' probes are still waiting, and get the result by themselves.
        let is_late = lookup.first_started_at.elapsed() >= MAX_PROBE_DELAY;
        let has_reported_wait = is_late || (result.is_ok() && lookup.failure.is_some());
        let to_refresh = if has_news && has_reported_wait { lookup.clusters.clone() } else { BTreeSet::new() };
        if let Ok(digest) = result {
            self.digest_lookups.0.remove(&key);
            let now = self.now();
            let changes = self.admission_state.pin_image(&key.rollout, PinnedImage { image: key.image, digest }, now);
            self.services.save_later(changes, ctx);
        }
        if !to_refresh.is_empty() {
            self.supervisor.do_send(WakeClusters(ClustersToWake { to_refresh, ..ClustersToWake::default() }));
        }
    }
}

#[async_trait(?Send)]
impl DigestSource for ActorRef<Admission> {
    async fn digests(&self, query: DigestQuery) -> Result<DigestAnswer, Wait> {
        let reply = ask(self, query.clone()).await?;
        if reply.first_lookups.is_empty() {
            return Ok(reply.answer);
        }
        for (deadline, mut end) in reply.first_lookups {
            timeout_at(deadline, end.changed()).await.ok();
        }
        Ok(ask(self, query).await?.answer)
    }
}

async fn ask(admission: &ActorRef<Admission>, query: DigestQuery) -> Result<DigestReply, Wait> {
    let reply = admission.ask(QueryDigests(query)).await;
    reply.unwrap_or_else(|_| Err(Wait::new(Reason::InProgress, "the run's digests are being read from the store")))
}

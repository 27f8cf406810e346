//! Reads the release sources in the background, and tells the Supervisor what `follow` has chosen from them.

use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, SpawnHandle, fut};
use jiff::Timestamp;

use super::Admission;
use crate::{
    actors::supervisor::VersionsChosen,
    domain::follow::Choices,
    sources::{FollowedSource, SourceReader},
    util::backoff::Backoff,
};

/// After a failure a source is read again sooner than `every` says, unless it has asked for a delay.
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_hours(1));

/// The polling of all sources.
#[derive(Default)]
pub struct SourcePolling {
    polls: Vec<SourcePoll>,
    /// The choices that the Supervisor has last been told about.
    announced: Option<Choices>,
}

/// The polling of the sources that share one download.
struct SourcePoll {
    sources: Vec<FollowedSource>,
    /// The wait for the next read, and that read.
    task: SpawnHandle,
    backoff: Backoff,
    is_first_read_pending: bool,
}

impl SourcePolling {
    pub fn has_pending_first_read(&self) -> bool {
        self.polls.iter().any(|poll| poll.is_first_read_pending)
    }
}

impl Admission {
    /// Starts to poll the sources that are new or have changed, and stops polling the others.
    pub(super) fn poll_sources(&mut self, sources: &[FollowedSource], ctx: &mut Context<Self>) {
        let mut old_polls = std::mem::take(&mut self.sources.polls);
        for reader in SourceReader::for_all(sources) {
            if let Some(position) = old_polls.iter().position(|poll| poll.sources == reader.sources()) {
                self.sources.polls.push(old_polls.swap_remove(position));
                continue;
            }
            // The stored listing was narrowed by the old keys, and so may lack the versions that are wanted now.
            for source in reader.sources() {
                self.admission_state.outdate_source(&source.id);
            }
            let sources = reader.sources().to_vec();
            let delay = self.rate_limit_delay(&sources);
            let task = schedule_read(reader, delay, ctx);
            self.sources.polls.push(SourcePoll {
                sources,
                task,
                backoff: RETRY_BACKOFF,
                is_first_read_pending: delay.is_zero(),
            });
        }
        for poll in old_polls {
            ctx.cancel_future(poll.task);
        }
    }

    fn rate_limit_delay(&self, sources: &[FollowedSource]) -> Duration {
        let stored = &self.admission_state.state().sources;
        let retry_at = sources.iter().filter_map(|source| stored.get(&source.id)?.retry_at).max();
        retry_at.and_then(|at| at.duration_since(Timestamp::now()).try_into().ok()).unwrap_or_default()
    }

    /// Asks the Supervisor for a fleet with the new choices, if there are any.
    pub(super) fn announce_choices(&mut self) {
        let Some(desired_state) = &self.desired_state else { return };
        if !self.admission_state.has_new_choices() {
            self.sources.announced = None;
            return;
        }
        let choices = self.admission_state.state().choices_for(&desired_state.fleet.spec);
        if self.sources.announced.as_ref() != Some(&choices) {
            self.sources.announced = Some(choices.clone());
            self.supervisor.do_send(VersionsChosen(choices));
        }
    }
}

fn schedule_read(mut reader: SourceReader, delay: Duration, ctx: &mut Context<Admission>) -> SpawnHandle {
    let read = fut::wrap_future::<_, Admission>(tokio::time::sleep(delay)).then(move |(), admission, _| {
        let ids = reader.sources().iter().map(|source| &source.id);
        let watched_tags = ids.flat_map(|id| admission.admission_state.watched_tags(id)).collect();
        fut::wrap_future(async move { (reader.read(watched_tags).await, reader) })
    });
    ctx.spawn(read.map(|(results, reader), admission: &mut Admission, ctx| {
        let has_failed = results.iter().all(|(_, result)| result.is_err());
        let now = admission.now();
        for (id, result) in results {
            admission.admission_state.record_source_read(&id, result, now);
        }
        admission.review(ctx);
        let rate_limit_delay = admission.rate_limit_delay(reader.sources());
        let Some(poll) = admission.sources.polls.iter_mut().find(|poll| poll.sources == reader.sources()) else {
            return;
        };
        let mut delay = poll.sources.iter().map(|source| source.every).min().unwrap_or_default();
        if has_failed {
            delay = delay.min(poll.backoff.next(fastrand::f64()));
        } else {
            poll.backoff.reset();
        }
        poll.is_first_read_pending = false;
        poll.task = schedule_read(reader, delay.max(rate_limit_delay), ctx);
    }))
}

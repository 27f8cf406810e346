//! Tasks that the leader runs beside its actors. Each task returns only when the store writer has ended.

use std::{convert::Infallible, time::Duration};

use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::{
    actors::{
        leader_state::LeaderTerm,
        supervisor::{Prune, Steer},
    },
    domain::schedule::time_after,
    store::{StoreError, commands, prune::Cutoffs},
};

/// Applies the steering commands that standbys and the CLI have left in the shared store.
pub async fn relay_commands(LeaderTerm { supervisor, writer, .. }: &LeaderTerm) -> Result<Infallible, StoreError> {
    loop {
        match writer.with_store(|store| store.take_command().boxed()).await? {
            Some((id, command)) => {
                let reply = supervisor.ask(Steer(command)).await.ok().flatten();
                writer.with_store(|store| store.write_command_reply(id, reply).boxed()).await?;
            }
            None => sleep(commands::POLL_INTERVAL).await,
        }
    }
}

/// Periodically deletes history that is older than its retention.
pub async fn prune(
    LeaderTerm { supervisor, writer, .. }: &LeaderTerm,
    retention: Duration,
    audit_retention: Duration,
) -> Result<Infallible, StoreError> {
    let wall_start = Timestamp::now();
    let monotonic_start = Instant::now();
    let interval = (retention.min(audit_retention) / 10).clamp(Duration::from_secs(1), Duration::from_hours(1));
    // The first pass comes early, because a daemon that only runs briefly must prune too, but after work has resumed.
    sleep(interval.min(Duration::from_secs(10))).await;
    loop {
        // The monotonic clock caps the time, so that a wall clock that jumps ahead does not delete the history.
        let now = Timestamp::now().min(time_after(wall_start, monotonic_start.elapsed()));
        let cutoff = now.checked_sub(retention).unwrap_or(Timestamp::MIN);
        let cutoffs = Cutoffs { routine: cutoff, audit: now.checked_sub(audit_retention).unwrap_or(Timestamp::MIN) };
        while writer.with_store_slowly(move |store| store.prune(cutoffs).boxed()).await? {
            sleep(Duration::from_millis(20)).await;
        }
        writer.with_store_slowly(|store| store.prune_earlier_runs().boxed()).await?;
        let state = writer.state(None).await?;
        let upgrades = state.removable_upgrades(cutoff);
        let removable_clusters = state.removable_clusters();
        drop(state);
        let clusters =
            writer.with_store_slowly(|store| store.clusters_without_events(removable_clusters).boxed()).await?;
        supervisor.tell(Prune { upgrades, clusters });
        sleep(interval).await;
    }
}

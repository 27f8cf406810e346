//! What a leader does for the store, beside its actors. Each ends only when the journal does.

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
    store::{StoreError, commands},
};

/// Obeys what other daemons and the CLI have left in the store.
pub async fn relay_commands(
    LeaderTerm { supervisor, writer: journal, .. }: &LeaderTerm,
) -> Result<Infallible, StoreError> {
    loop {
        match journal.with_store(|store| store.take_command().boxed()).await? {
            Some((slip, command)) => {
                let answer = supervisor.ask(Steer(command)).await.ok().flatten();
                journal.with_store(|store| store.write_command_reply(slip, answer).boxed()).await?;
            }
            None => sleep(commands::POLL_INTERVAL).await,
        }
    }
}

pub async fn prune(
    LeaderTerm { supervisor, writer: journal, .. }: &LeaderTerm,
    retention: Duration,
) -> Result<Infallible, StoreError> {
    let began = (Timestamp::now(), Instant::now());
    let every = (retention / 10).clamp(Duration::from_secs(1), Duration::from_hours(1));
    // A daemon that is only ever run for a short while has to prune too, but not before it has resumed its work.
    sleep(every.min(Duration::from_secs(10))).await;
    loop {
        // A clock that jumps ahead must not take the history with it.
        let now = Timestamp::now().min(time_after(began.0, began.1.elapsed()));
        let cutoff = now.checked_sub(retention).unwrap_or(Timestamp::MIN);
        while journal.with_store(move |store| store.prune(cutoff).boxed()).await? {
            sleep(Duration::from_millis(20)).await;
        }
        journal.with_store(|store| store.prune_earlier_runs().boxed()).await?;
        let state = journal.state(None).await?;
        let (upgrades, departed) = (state.removable_upgrades(cutoff), state.removable_clusters());
        drop(state);
        let clusters = journal.with_store(|store| store.clusters_without_events(departed).boxed()).await?;
        supervisor.tell(Prune { upgrades, clusters });
        sleep(every).await;
    }
}

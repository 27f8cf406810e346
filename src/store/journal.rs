//! The daemon's one way to the store. It keeps order, shares syncs, and tells followers of each commit.
//!
//! Followers hear from the journal rather than from whoever committed, so an actor's death cannot hide a commit.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use actix::{Message, Recipient};
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::{Store, StoreError};
use crate::domain::{
    change::{Change, Tally},
    names::{ClusterName, StoreId},
    state::State,
};

/// Bounds how long one commit can keep another waiting.
const MAX_BATCH: usize = 256;

#[derive(Clone, Message)]
#[rtype("()")]
pub struct Committed(pub Arc<[Change]>);

type Reply<T> = oneshot::Sender<Result<T, StoreError>>;

type Errand = Box<dyn for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, ()> + Send>;

enum Job {
    Commit(Vec<Change>, Reply<()>),
    Follow(Recipient<Committed>, Reply<(State, Vec<Tally>)>),
    State(Option<ClusterName>, Reply<State>),
    Other(Errand),
    Close(Reply<()>),
}

#[derive(Clone)]
pub struct Journal {
    id: StoreId,
    /// Unbounded, so that a commit has its place in the order at once. Writers wait for their commits, which bounds it.
    jobs: mpsc::UnboundedSender<Job>,
    failing: Arc<AtomicBool>,
}

impl Journal {
    /// The future does the work, and ends after [`Self::close`].
    pub async fn new(mut store: Store) -> Result<(Self, impl Future<Output = ()>), StoreError> {
        let (jobs, queue) = mpsc::unbounded_channel();
        let journal = Self { id: store.id().await?, jobs, failing: Arc::default() };
        let writer = Writer { store, followers: Vec::new(), failing: journal.failing.clone() };
        Ok((journal, writer.serve(queue)))
    }

    pub fn id(&self) -> &StoreId {
        &self.id
    }

    /// False from a failed commit until the next that works.
    pub fn is_healthy(&self) -> bool {
        !self.jobs.is_closed() && !self.failing.load(Ordering::Relaxed)
    }

    fn ask<T, F: FnOnce(Reply<T>) -> Job>(&self, job: F) -> impl Future<Output = Result<T, StoreError>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        self.jobs.send(job(reply)).ok();
        async { answer.await.unwrap_or(Err(StoreError::Unavailable)) }
    }

    /// Queues a transition now, whether or not the future is awaited. With no changes, it waits for earlier ones.
    pub fn commit(&self, changes: Vec<Change>) -> impl Future<Output = Result<(), StoreError>> + use<> {
        self.ask(|reply| Job::Commit(changes, reply))
    }

    /// The present and the totals; `follower` then gets every later commit.
    pub async fn follow(&self, follower: Recipient<Committed>) -> Result<(State, Vec<Tally>), StoreError> {
        self.ask(|reply| Job::Follow(follower, reply)).await
    }

    pub async fn state(&self, cluster: Option<ClusterName>) -> Result<State, StoreError> {
        self.ask(|reply| Job::State(cluster, reply)).await
    }

    /// Runs short work on the store, between two commits.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.ask(|reply| Job::Other(Box::new(|store| Box::pin(async { drop(reply.send(work(store).await)) })))).await
    }

    /// Finishes what is queued, and closes the store.
    pub async fn close(&self) -> Result<(), StoreError> {
        self.ask(Job::Close).await
    }
}

struct Writer {
    store: Store,
    followers: Vec<Recipient<Committed>>,
    failing: Arc<AtomicBool>,
}

impl Writer {
    async fn serve(mut self, mut queue: mpsc::UnboundedReceiver<Job>) {
        let (mut jobs, mut commits) = (Vec::new(), Vec::new());
        while queue.recv_many(&mut jobs, MAX_BATCH).await > 0 {
            for job in jobs.drain(..) {
                if !matches!(job, Job::Commit(..)) {
                    self.commit(std::mem::take(&mut commits)).await;
                }
                match job {
                    Job::Commit(changes, reply) => commits.push((changes, reply)),
                    Job::Follow(follower, reply) => {
                        self.followers.push(follower);
                        reply
                            .send(async { Ok((self.store.state(None).await?, self.store.totals().await?)) }.await)
                            .ok();
                    }
                    Job::State(cluster, reply) => drop(reply.send(self.store.state(cluster.as_ref()).await)),
                    Job::Other(errand) => errand(&mut self.store).await,
                    Job::Close(reply) => {
                        reply.send(self.store.close().await).ok();
                        return;
                    }
                }
            }
            self.commit(std::mem::take(&mut commits)).await;
        }
    }

    async fn commit(&mut self, commits: Vec<(Vec<Change>, Reply<()>)>) {
        let transitions: Vec<_> = commits.iter().map(|(changes, _)| changes.as_slice()).collect();
        if transitions.iter().all(|changes| changes.is_empty()) {
            return commits.into_iter().for_each(|(_, reply)| drop(reply.send(Ok(()))));
        }
        let results = self.store.commit(&transitions).await;
        self.failing.store(results.is_err(), Ordering::Relaxed);
        // Dropping the replies tells each writer that the store is unavailable.
        let Ok(results) = results.inspect_err(|error| tracing::error!(%error, "a commit failed")) else { return };
        self.followers.retain(Recipient::connected);
        for ((changes, reply), result) in commits.into_iter().zip(results) {
            if result.is_ok() && !changes.is_empty() {
                let committed = Committed(changes.into());
                self.followers.iter().for_each(|follower| follower.do_send(committed.clone()));
            }
            reply.send(result).ok();
        }
    }
}

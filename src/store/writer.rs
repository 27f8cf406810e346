//! A leader's one way to the store. It keeps order, shares syncs, and tells followers of each commit.
//!
//! Followers hear from the journal rather than from whoever committed, so an actor's death cannot hide a commit.
//! It ends with the first error: whether that commit landed is unknown, so all that rests on it has to start anew.

use std::sync::Arc;

use actix::{Message, Recipient};
use futures::future::{BoxFuture, OptionFuture};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};

use super::{Store, StoreError};
use crate::domain::{
    events::{
        change::{Change, ResultCount},
        state::State,
    },
    types::{
        cluster_identity::IdentityHistory,
        names::{ClusterName, StoreId},
    },
};

/// Bounds how long one commit can keep another waiting.
const MAX_BATCH: usize = 256;

#[derive(Clone, Message)]
#[rtype("()")]
pub struct Committed(pub Arc<[Change]>);

type Reply<T> = oneshot::Sender<Result<T, StoreError>>;

type Errand = Box<dyn for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<(), StoreError>> + Send>;

/// Until when it leads, where `None` is for ever; or why it has ended.
type Standing = Result<Option<Instant>, StoreError>;

enum Job {
    Commit(Vec<Change>, Reply<()>),
    Follow(Recipient<Committed>, Reply<State>),
    FollowTotals(Recipient<Committed>, Reply<(State, Vec<ResultCount>)>),
    State(Option<ClusterName>, Reply<State>),
    IdentitiesAt(String, Reply<Option<IdentityHistory>>),
    Other(Errand),
    Close(Reply<()>),
}

#[derive(Clone)]
pub struct StoreWriter {
    id: StoreId,
    is_shared: bool,
    /// Unbounded, so that a commit has its place in the order at once. Writers wait for their commits, which bounds it.
    jobs: mpsc::UnboundedSender<Job>,
    standing: watch::Receiver<Standing>,
}

impl StoreWriter {
    /// Takes a store that leads. The future does the work.
    pub async fn new(mut store: Store) -> Result<(Self, impl Future<Output = ()>), StoreError> {
        let (id, state, is_shared) = (store.id().await?, store.state().await?, store.database.is_shared());
        store.write(Vec::new()).await?;
        let ((jobs, queue), (publish, standing)) = (mpsc::unbounded_channel(), watch::channel(Ok(store.leads_until())));
        let work = async move {
            let writer = Writer { store, state, followers: Vec::new(), publish: &publish };
            let ended = writer.serve(queue).await;
            publish.send_replace(ended.and(Err(StoreError::Unavailable))).ok();
        };
        Ok((Self { id, is_shared, jobs, standing }, work))
    }

    pub fn id(&self) -> &StoreId {
        &self.id
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Whether clusters may be written to. It reads the clock, so it is right at once in a process that was frozen.
    pub fn is_leader(&self) -> bool {
        !self.jobs.is_closed()
            && self.standing.borrow().as_ref().is_ok_and(|until| until.is_none_or(|until| Instant::now() < until))
    }

    /// Waits until it leads no more, and says why.
    pub async fn leadership_lost(&self) -> StoreError {
        let mut standing = self.standing.clone();
        loop {
            let until = match standing.borrow_and_update().clone() {
                Ok(until) => until,
                Err(error) => return error,
            };
            tokio::select! {
                biased;
                changed = standing.changed() => if changed.is_err() { return StoreError::Unavailable },
                Some(()) = OptionFuture::from(until.map(sleep_until)) => {
                    return StoreError::Database("the lead could not be renewed in time".into());
                }
            }
        }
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

    /// The present; `follower` then gets every later commit.
    pub fn subscribe(&self, follower: Recipient<Committed>) -> impl Future<Output = Result<State, StoreError>> + use<> {
        self.ask(|reply| Job::Follow(follower, reply))
    }

    /// The whole present, or one cluster's part of it.
    pub async fn state(&self, cluster: Option<ClusterName>) -> Result<State, StoreError> {
        self.ask(|reply| Job::State(cluster, reply)).await
    }

    /// See [`State::identities_at`].
    pub async fn identities_at(&self, address: String) -> Result<Option<IdentityHistory>, StoreError> {
        self.ask(|reply| Job::IdentitiesAt(address, reply)).await
    }

    /// Runs short work on the store, between two commits.
    pub async fn with_store<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.ask(|reply| {
            Job::Other(Box::new(|store| Box::pin(async { work(store).await.map(|it| drop(reply.send(Ok(it)))) })))
        })
        .await
    }

    /// As [`Self::subscribe`], with the totals of that same moment.
    pub async fn subscribe_with_totals(
        &self,
        follower: Recipient<Committed>,
    ) -> Result<(State, Vec<ResultCount>), StoreError> {
        self.ask(|reply| Job::FollowTotals(follower, reply)).await
    }

    /// Finishes what is queued, and closes the store.
    pub async fn close(&self) -> Result<(), StoreError> {
        self.ask(Job::Close).await
    }
}

struct Writer<'a> {
    store: Store,
    /// As stored. Its records are shared with every actor that asks for them.
    state: State,
    followers: Vec<Recipient<Committed>>,
    publish: &'a watch::Sender<Standing>,
}

impl Writer<'_> {
    async fn serve(mut self, mut queue: mpsc::UnboundedReceiver<Job>) -> Result<(), StoreError> {
        let (mut jobs, mut commits) = (Vec::new(), Vec::new());
        loop {
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(self.store.renewal_due().map(sleep_until)) => {
                    self.store.write(Vec::new()).await?;
                }
                count = queue.recv_many(&mut jobs, MAX_BATCH) => if count == 0 { return self.store.close().await },
            }
            for job in jobs.drain(..) {
                if !matches!(job, Job::Commit(..)) {
                    self.commit(std::mem::take(&mut commits)).await?;
                }
                match job {
                    Job::Commit(changes, reply) => commits.push((changes, reply)),
                    Job::Follow(follower, reply) => {
                        self.followers.push(follower);
                        reply.send(Ok(self.state.clone())).ok();
                    }
                    Job::FollowTotals(follower, reply) => {
                        self.followers.push(follower);
                        reply.send(Ok((self.state.clone(), self.store.totals().await?))).ok();
                    }
                    Job::State(None, reply) => drop(reply.send(Ok(self.state.clone()))),
                    Job::State(Some(cluster), reply) => drop(reply.send(Ok(self.state.for_cluster(&cluster)))),
                    Job::IdentitiesAt(address, reply) => drop(reply.send(Ok(self.state.identities_at(&address)))),
                    Job::Other(errand) => errand(&mut self.store).await?,
                    Job::Close(reply) => {
                        reply.send(self.store.close().await).ok();
                        return Ok(());
                    }
                }
            }
            self.commit(std::mem::take(&mut commits)).await?;
        }
    }

    async fn commit(&mut self, commits: Vec<(Vec<Change>, Reply<()>)>) -> Result<(), StoreError> {
        let transitions: Vec<_> = commits.iter().map(|(changes, _)| changes.as_slice()).collect();
        let is_empty = transitions.iter().all(|changes| changes.is_empty());
        let results = if is_empty { vec![Ok(()); commits.len()] } else { self.store.commit(&transitions).await? };
        let until = self.store.leads_until();
        self.publish.send_if_modified(|standing| std::mem::replace(standing, Ok(until)).ok() != Some(until));
        let (mut landed, mut replies) = (Vec::new(), Vec::new());
        for ((changes, reply), result) in commits.into_iter().zip(results) {
            landed.extend(changes.into_iter().filter(|_| result.is_ok()));
            replies.push((reply, result));
        }
        if !landed.is_empty() {
            landed.iter().for_each(|change| self.state.apply(change));
            let committed = Committed(landed.into());
            self.followers.retain(Recipient::connected);
            self.followers.iter().for_each(|follower| follower.do_send(committed.clone()));
        }
        replies.into_iter().for_each(|(reply, result)| drop(reply.send(result)));
        Ok(())
    }
}

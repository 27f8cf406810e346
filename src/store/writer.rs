//! The leader's only access to the store. It keeps commits in order, batches them, and notifies subscribers.
//!
//! Subscribers are notified by the writer, not by the actor that committed, so an actor's crash cannot hide a commit.
//! The writer stops at its first error: whether that commit was stored is unknown, so the actors must be rebuilt.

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

/// The most requests in one batch. This bounds how long one commit can delay another.
const MAX_BATCH_SIZE: usize = 256;

/// A batch with more changes may be slow to store, as when a run begins in a large fleet.
const MAX_QUICK_CHANGES: usize = 2000;

/// The changes of one batch, sent to each subscriber after they are stored.
#[derive(Clone, Message)]
#[rtype("()")]
pub struct Committed(pub Arc<[Change]>);

type ReplySender<T> = oneshot::Sender<Result<T, StoreError>>;

type StoreFn = Box<dyn for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<(), StoreError>> + Send>;

/// The deadline of the leadership, which is `None` if it never expires; or the error that stopped the writer.
type WriterStatus = Result<Option<Instant>, StoreError>;

enum WriterRequest {
    Commit(Vec<Change>, ReplySender<()>),
    Subscribe(Recipient<Committed>, ReplySender<State>),
    SubscribeWithTotals(Recipient<Committed>, ReplySender<(State, Vec<ResultCount>)>),
    State(Option<ClusterName>, ReplySender<State>),
    IdentitiesAt(String, ReplySender<Option<IdentityHistory>>),
    WithStore(StoreFn),
    WithStoreSlowly(StoreFn),
    Close(ReplySender<()>),
}

/// A handle to the task that owns the leader's connection.
#[derive(Clone)]
pub struct StoreWriter {
    id: StoreId,
    is_shared: bool,
    /// Unbounded, so that a commit takes its position in the order at once. Callers await their commits, which limits
    /// the length of the queue.
    requests: mpsc::UnboundedSender<WriterRequest>,
    status: watch::Receiver<WriterStatus>,
}

impl StoreWriter {
    /// Takes a connection that is the leader. Returns the handle, and the task for the caller to spawn.
    pub async fn new(mut store: Store) -> Result<(Self, impl Future<Output = ()>), StoreError> {
        let id = store.id().await?;
        let state = store.state().await?;
        let is_shared = store.database.is_shared();
        store.shorten_leadership();
        store.renew_leadership().await?;
        let (requests, queue) = mpsc::unbounded_channel();
        let (status_sender, status) = watch::channel(Ok(store.leadership_deadline()));
        let task = async move {
            let task = WriterTask { store, state, subscribers: Vec::new(), status: &status_sender };
            let reason = task.run(queue).await.err().unwrap_or(StoreError::Unavailable);
            _ = status_sender.send_replace(Err(reason));
        };
        Ok((Self { id, is_shared, requests, status }, task))
    }

    pub fn id(&self) -> &StoreId {
        &self.id
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Whether this replica may write to clusters. It reads the clock, so it is correct right after a process freeze.
    pub fn is_leader(&self) -> bool {
        if self.requests.is_closed() {
            return false;
        }
        match *self.status.borrow() {
            Ok(deadline) => deadline.is_none_or(|deadline| Instant::now() < deadline),
            Err(_) => false,
        }
    }

    /// Waits until this replica is no longer the leader, and returns the reason.
    pub async fn leadership_lost(&self) -> StoreError {
        let mut status = self.status.clone();
        loop {
            let deadline = match status.borrow_and_update().clone() {
                Ok(deadline) => deadline,
                Err(error) => return error,
            };
            tokio::select! {
                biased;
                changed = status.changed() => if changed.is_err() { return StoreError::Unavailable },
                Some(()) = OptionFuture::from(deadline.map(sleep_until)) => return StoreError::LeadershipExpired,
            }
        }
    }

    /// Queues a request at once, and returns a future of its reply.
    fn request<T, F: FnOnce(ReplySender<T>) -> WriterRequest>(
        &self,
        build: F,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T, F> {
        let (sender, reply) = oneshot::channel();
        _ = self.requests.send(build(sender));
        async { reply.await.unwrap_or(Err(StoreError::Unavailable)) }
    }

    /// Queues a transition now, whether or not the future is awaited. An empty transition waits for earlier commits.
    pub fn commit(&self, changes: Vec<Change>) -> impl Future<Output = Result<(), StoreError>> + use<> {
        self.request(|reply| WriterRequest::Commit(changes, reply))
    }

    /// Returns the current state. `subscriber` then receives every later commit.
    pub fn subscribe(
        &self,
        subscriber: Recipient<Committed>,
    ) -> impl Future<Output = Result<State, StoreError>> + use<> {
        self.request(|reply| WriterRequest::Subscribe(subscriber, reply))
    }

    /// Like [`Self::subscribe`], but also returns the totals as of the same commit.
    pub async fn subscribe_with_totals(
        &self,
        subscriber: Recipient<Committed>,
    ) -> Result<(State, Vec<ResultCount>), StoreError> {
        self.request(|reply| WriterRequest::SubscribeWithTotals(subscriber, reply)).await
    }

    /// The current state of the whole fleet, or of one cluster.
    pub async fn state(&self, cluster: Option<ClusterName>) -> Result<State, StoreError> {
        self.request(|reply| WriterRequest::State(cluster, reply)).await
    }

    /// See [`State::identities_at`].
    pub async fn identities_at(&self, address: String) -> Result<Option<IdentityHistory>, StoreError> {
        self.request(|reply| WriterRequest::IdentitiesAt(address, reply)).await
    }

    /// Runs short `work` on the leader's connection, between two commits. An error in `work` stops the writer.
    pub async fn with_store<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.request(|reply| WriterRequest::WithStore(replying(work, reply))).await
    }

    /// Like [`Self::with_store`], for `work` that may take seconds in a large store.
    pub async fn with_store_slowly<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.request(|reply| WriterRequest::WithStoreSlowly(replying(work, reply))).await
    }

    /// Finishes the queued requests, and closes the store.
    pub async fn close(&self) -> Result<(), StoreError> {
        self.request(WriterRequest::Close).await
    }
}

fn replying<T: Send + 'static>(
    work: impl for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<T, StoreError>> + Send + 'static,
    reply: ReplySender<T>,
) -> StoreFn {
    Box::new(|store| {
        Box::pin(async {
            let output = work(store).await?;
            _ = reply.send(Ok(output));
            Ok(())
        })
    })
}

/// The task behind a [`StoreWriter`].
struct WriterTask<'a> {
    store: Store,
    /// A copy of the stored state. Its records are shared with every actor that asks for them.
    state: State,
    subscribers: Vec<Recipient<Committed>>,
    status: &'a watch::Sender<WriterStatus>,
}

impl WriterTask<'_> {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<WriterRequest>) -> Result<(), StoreError> {
        let mut requests = Vec::new();
        let mut commits = Vec::new();
        loop {
            tokio::select! {
                biased;
                count = queue.recv_many(&mut requests, MAX_BATCH_SIZE) => {
                    if count == 0 {
                        return self.store.close().await;
                    }
                }
                Some(()) = OptionFuture::from(self.store.next_renewal_at().map(sleep_until)) => {}
            }
            for request in requests.drain(..) {
                // Consecutive commits form one batch. Any other request must see the commits that came before it.
                if !matches!(request, WriterRequest::Commit(..)) {
                    self.commit_batch(std::mem::take(&mut commits)).await?;
                }
                match request {
                    WriterRequest::Commit(changes, reply) => commits.push((changes, reply)),
                    WriterRequest::Subscribe(subscriber, reply) => {
                        self.subscribers.push(subscriber);
                        _ = reply.send(Ok(self.state.clone()));
                    }
                    WriterRequest::SubscribeWithTotals(subscriber, reply) => {
                        self.subscribers.push(subscriber);
                        let totals = self.store.totals().await?;
                        _ = reply.send(Ok((self.state.clone(), totals)));
                    }
                    WriterRequest::State(None, reply) => _ = reply.send(Ok(self.state.clone())),
                    WriterRequest::State(Some(cluster), reply) => _ = reply.send(Ok(self.state.for_cluster(&cluster))),
                    WriterRequest::IdentitiesAt(address, reply) => {
                        _ = reply.send(Ok(self.state.identities_at(&address)))
                    }
                    WriterRequest::WithStore(work) => work(&mut self.store).await?,
                    WriterRequest::WithStoreSlowly(work) => {
                        self.extend_leadership().await?;
                        work(&mut self.store).await?;
                        self.shorten_leadership();
                    }
                    WriterRequest::Close(reply) => {
                        _ = reply.send(self.store.close().await);
                        return Ok(());
                    }
                }
            }
            self.commit_batch(std::mem::take(&mut commits)).await?;
        }
    }

    /// Renews the leadership if that is due, stores the commits, notifies the subscribers, and then replies.
    async fn commit_batch(&mut self, commits: Vec<(Vec<Change>, ReplySender<()>)>) -> Result<(), StoreError> {
        let transitions: Vec<_> = commits.iter().map(|(changes, _)| changes.as_slice()).collect();
        let count: usize = transitions.iter().map(|changes| changes.len()).sum();
        if count > MAX_QUICK_CHANGES {
            self.extend_leadership().await?;
        } else if self.store.next_renewal_at().is_some_and(|due| due <= Instant::now()) {
            // One renewal comes before each piece of work, so that neither can crowd out the other on a slow database.
            self.store.renew_leadership().await?;
            self.publish_deadline();
        }
        let results = if count == 0 { vec![Ok(()); commits.len()] } else { self.store.commit(&transitions).await? };
        self.shorten_leadership();
        let mut stored = Vec::new();
        let mut replies = Vec::new();
        for ((changes, reply), result) in commits.into_iter().zip(results) {
            if result.is_ok() {
                stored.extend(changes);
            }
            replies.push((reply, result));
        }
        if !stored.is_empty() {
            for change in &stored {
                self.state.apply(change);
            }
            let committed = Committed(stored.into());
            self.subscribers.retain(Recipient::connected);
            for subscriber in &self.subscribers {
                subscriber.do_send(committed.clone());
            }
        }
        for (reply, result) in replies {
            _ = reply.send(result);
        }
        Ok(())
    }

    async fn extend_leadership(&mut self) -> Result<(), StoreError> {
        self.store.extend_leadership().await?;
        self.publish_deadline();
        Ok(())
    }

    fn shorten_leadership(&mut self) {
        self.store.shorten_leadership();
        self.publish_deadline();
    }

    fn publish_deadline(&self) {
        let deadline = self.store.leadership_deadline();
        self.status.send_if_modified(|status| {
            let previous = std::mem::replace(status, Ok(deadline));
            previous.ok() != Some(deadline)
        });
    }
}

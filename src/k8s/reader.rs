//! Reads that turn into watches.
//!
//! The first read of a query lists it. Awaiting [`Reader::changed`] then keeps every query current, so
//! drivers and checks are written once for a single look and for following an upgrade.

use std::{
    any::{Any, TypeId},
    collections::BTreeMap,
    fmt::Debug,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;

use super::{
    client::{CALL_DEADLINE, Client},
    error::ApiError,
};

/// A watch that died in silence is noticed and opened again after about this long.
const WATCH_SECONDS: u32 = 60;

pub trait Object:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug + Send + Sync + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + DeserializeOwned
        + Debug
        + Send
        + Sync
        + 'static
{
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    All,
    Name(String),
    Labels(String),
}

pub struct Reader {
    client: Client,
    mirrors: BTreeMap<(TypeId, String, Filter), Box<dyn Followed>>,
}

impl Reader {
    pub fn new(client: Client) -> Self {
        Self { client, mirrors: BTreeMap::new() }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub async fn get<K: Object>(&mut self, namespace: &str, name: &str) -> Result<Option<Arc<K>>, ApiError> {
        Ok(self.list(namespace, Filter::Name(name.to_owned())).await?.pop())
    }

    pub async fn list<K: Object>(&mut self, namespace: &str, filter: Filter) -> Result<Vec<Arc<K>>, ApiError> {
        let key = (TypeId::of::<K>(), namespace.to_owned(), filter);
        let known = self.mirrors.get(&key).and_then(|mirror| (mirror.as_ref() as &dyn Any).downcast_ref::<Mirror<K>>());
        if let Some(mirror) = known {
            return Ok(mirror.objects.values().cloned().collect());
        }
        let mirror = Mirror::<K>::open(&self.client, namespace, &key.2).await?;
        let objects = mirror.objects.values().cloned().collect();
        self.mirrors.insert(key, Box::new(mirror));
        Ok(objects)
    }

    /// Waits until something that was read has changed. It is safe to cancel.
    /// After an error the reader is out of date for good: make a new one.
    pub async fn changed(&mut self) -> Result<(), ApiError> {
        poll_fn(|cx| {
            let mut changed = false;
            for mirror in self.mirrors.values_mut() {
                changed |= mirror.catch_up(cx)?;
            }
            if changed { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
        .inspect_err(|error| self.client.note(error))
    }
}

trait Followed: Any {
    fn catch_up(&mut self, cx: &mut Context<'_>) -> Result<bool, ApiError>;
}

struct Mirror<K> {
    what: String,
    objects: BTreeMap<String, Arc<K>>,
    events: BoxStream<'static, watcher::Result<Event<K>>>,
}

impl<K: Object> Mirror<K> {
    async fn open(client: &Client, namespace: &str, filter: &Filter) -> Result<Self, ApiError> {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        let config = match filter {
            Filter::All => config,
            Filter::Name(name) => config.fields(&format!("metadata.name={name}")),
            Filter::Labels(selector) => config.labels(selector),
        };
        let mut mirror = Self {
            what: format!("{} in namespace {namespace}", K::plural(&())),
            objects: BTreeMap::new(),
            events: watcher(Api::<K>::namespaced(client.kube(), namespace), config).boxed(),
        };
        let doing = format!("list {}", mirror.what);
        let list = async {
            loop {
                match event(mirror.events.next().await, &doing)? {
                    Event::InitApply(object) => drop(mirror.objects.insert(object.name_any(), Arc::new(object))),
                    Event::InitDone => return Ok(()),
                    _ => {}
                }
            }
        };
        client.within(CALL_DEADLINE, "list", &doing, list).await?;
        Ok(mirror)
    }
}

impl<K: Object> Followed for Mirror<K> {
    fn catch_up(&mut self, cx: &mut Context<'_>) -> Result<bool, ApiError> {
        let mut changed = false;
        while let Poll::Ready(next) = self.events.poll_next_unpin(cx) {
            let doing = format!("watch {}", self.what);
            match event(next, &doing)? {
                Event::Apply(object) => drop(self.objects.insert(object.name_any(), Arc::new(object))),
                Event::Delete(object) => drop(self.objects.remove(&object.name_any())),
                _ => return Err(ApiError::unavailable(&doing, "the watch fell behind")),
            }
            changed = true;
        }
        Ok(changed)
    }
}

fn event<K>(next: Option<watcher::Result<Event<K>>>, doing: &str) -> Result<Event<K>, ApiError> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    next.ok_or_else(|| ApiError::unavailable(doing, "the stream ended"))?.map_err(|error| match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => ApiError::new(doing, &error),
        WatchError(status) => ApiError::from_status(doing, &status),
        other => ApiError::unavailable(doing, other),
    })
}
